"""The contract that every source follows, and the first stage of a pipeline, which reads one.

What is read of a source is kept to one version of it. A reader that notices a change raises
`Changed`, which ends the version. Nothing more is read for it, and the source has to be opened
again, under a new token.
"""

from __future__ import annotations

import functools
import itertools
import math
import operator
import threading
import time
from abc import ABC, abstractmethod
from collections import OrderedDict, defaultdict, deque
from collections.abc import Callable, Hashable, Iterable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple, TypeAlias, TypeVar

import numpy as np
from numpy.typing import NDArray

from chunkplan._digest import digest
from chunkplan._errors import Cancelled, Changed, ChunkError, InputError, describe
from chunkplan._graph.op import cancelled
from chunkplan._graph.stage import Batch, Resources, Stage, Work, ancestry
from chunkplan._grid import ArrayInfo, Box, ChunkGrid, Index, Shape
from chunkplan._grid.box import cut_slice, hull, overlaps, whole
from chunkplan._grid.info import spatial_axes, unchecked_replace
from chunkplan._public import Public

_T = TypeVar("_T")

_MAX_REMEMBERED = 2**14
"""A version remembers this many things of each kind. The oldest go first."""
_MAX_INDEX_BYTES = 32 * 2**20
_ENTRY_BYTES = 1024

_evidence: ContextVar[Evidence | None] = ContextVar("evidence", default=None)
Allocator: TypeAlias = Callable[[Shape, np.dtype[Any]], NDArray[Any]]
"""A function like `numpy.empty`."""

# napari shows the coarsest level whole, as a plane or as a volume.
_SMALL_SIDE = 512
_SMALL_VOLUME = 2**25
# A subsampled chunk is at least this wide in y and x, or a plane would be a job per voxel.
_MIN_CHUNK_SIDE = 64
# Where chunks are smaller than what is decoded for them, several are read together.
# Such a read is a box of storage chunks, within these limits unless it is only one.
_MAX_CHUNKS_PER_READ_SIDE = 8
_MAX_READ_BYTES = 16 * 2**20
# The parts of a large storage chunk come in one call, so that it is decoded once for all.
_MAX_PARTS_PER_CALL = 64
_SLAB_BYTES = 2 * 2**20
# Of the chunks that are held from a server, a read asks about this many, in one round trip.
_MAX_REQUESTS = 32
SOURCE_NAME = "source"

_Region: TypeAlias = tuple[slice, ...]
_Checksum: TypeAlias = tuple[Index, Index, int]
"""The start and the stop of some voxels, and their checksum."""
_Checks: TypeAlias = dict[Hashable, Callable[[], None]]
_Record: TypeAlias = tuple[_Checks, _Checks, tuple[_Checksum, ...]]
"""One call's checks of files and of servers, and its checksums of an array in memory."""


class Channel(NamedTuple):
    """What a file says of one channel.

    Attributes
    ----------
    name : str or None
    color : str or None
        As ``"#rrggbb"``.
    """

    name: str | None = None
    color: str | None = None


class StyledChannel(Channel):
    """A channel, with how its file says to show it. As a tuple it is still a name and a colour."""

    window: tuple[float, float] | None
    """The values that are black and full colour."""
    is_active: bool

    def __new__(
        cls,
        name: str | None = None,
        color: str | None = None,
        window: tuple[float, float] | None = None,
        is_active: bool = True,
    ) -> StyledChannel:
        channel = super().__new__(cls, name, color)
        channel.window = window
        channel.is_active = is_active
        return channel


class Member(NamedTuple):
    """An image inside a container, or beside another."""

    name: str
    target: str
    """The text that `open` takes for it."""
    detail: str = ""


class Selection(NamedTuple):
    """Part of a source, with its axes in another order."""

    source: Source
    axes: tuple[str, ...]
    channel: int | None


class Origin(NamedTuple):
    """How a source can be made again."""

    target: str | tuple[str, ...] | Selection | None
    """What was opened, with absolute paths; None for voxels that only this process has."""
    infos: tuple[ArrayInfo, ...]
    """What the target alone gives. Wherever the source differs, the user has said so."""


class Files(NamedTuple):
    """Where on disk some voxels are."""

    paths: tuple[Path, ...] = ()
    """Files, and folders that count with all that is in them. Their order matters."""
    part: str = ""
    """Which image in the files is meant. Unfinished exports keep this, so its spelling stays."""
    around: tuple[Path, ...] = ()
    """The store that holds them. It must not be written over, but may gain other things."""
    linked: Callable[[], Iterable[Path]] | None = None
    """A function that finds further files which these refer to. It has to open them."""


class Pace(NamedTuple):
    """How a source is best read."""

    batch: int = 1
    """The most separate chunks in one read."""
    call_bytes: int = 4 * 2**20
    """The most bytes in such a read, and in a view's region, unless one chunk is larger."""
    slots: int | None = 4
    """The most reads at once; None for a source that computes and so needs a core."""
    region_bytes: int = 0
    """The most bytes in any region. With none, each chunk is asked for on its own."""


class Source(Public, ABC):
    """A stored volume and its pyramid, as `open` returns it. It is not for subclassing."""

    __all__ = ("channels", "info", "num_levels")

    name: str
    token: str
    """A key that is equal only for sources with equal voxels."""
    infos: tuple[ArrayInfo, ...]
    pace = Pace()
    storage: tuple[Shape | None, ...]
    """For each level, the shape that is decoded whole to touch one voxel; None if there is none."""
    format: str
    channels: tuple[Channel, ...] = ()
    """The `name` and `color` of each channel; empty if the file gives neither."""
    labels: tuple[Member, ...] = ()
    notes: tuple[str, ...] = ()
    """What the file says that was left out, or that the user should know."""
    guess = ""
    """The note, if any, which says that its files may as well be separate samples."""
    is_remote = False
    server: Any = None
    """The `Server` that its chunks are fetched from, if any."""
    forbidden_is_empty = False
    origin: Origin | None = None
    files = Files()
    opened_ns = 0
    """The wall-clock time of opening. Files that changed later may differ from held chunks."""
    version: Version | None = None
    """The version that is read; None if the voxels cannot change."""
    is_in_memory = False
    """Whether it is an array in memory, where nothing but the voxels shows a change."""

    @property
    def num_levels(self) -> int:
        """The number of stored levels."""
        return len(self.infos)

    def info(self, level: int = 0) -> ArrayInfo:
        """Describe a stored level; 0 is full resolution."""
        return self.infos[checked_level(level, self.num_levels)]

    @abstractmethod
    def read_regions(
        self, level: int, regions: Sequence[tuple[slice, ...]], empty: Allocator = np.empty
    ) -> list[NDArray[Any]]:
        """Read each region, which may be strided, into an array that shares no memory.

        The arrays come from `empty`, unless that would cost a copy.
        """

    def __repr__(self) -> str:
        info = self.info()
        return f"<Source {self.name}: {info.shape} {info.dtype}, {self.num_levels} level(s)>"


def checked_level(level: int, count: int) -> int:
    try:
        number = operator.index(level)
    except TypeError:
        raise InputError(f"a level is a whole number, not {level!r}") from None
    if not 0 <= number < count:
        levels = "the only level is 0" if count == 1 else f"the levels are 0 to {count - 1}"
        raise InputError(f"there is no level {number}; {levels}")
    return number


@dataclass(frozen=True)
class SourceLevel:
    """A level of a source: every `steps`-th voxel of the stored level `stored`."""

    info: ArrayInfo
    stored: int
    steps: Shape


def levels_of(source: Source) -> tuple[SourceLevel, ...]:
    """Return the stored levels, and then subsampled ones until the volume is small."""
    coarsest = source.info(source.num_levels - 1)
    steps = (1,) * len(coarsest.shape)
    levels = [SourceLevel(source.info(i), i, steps) for i in range(source.num_levels)]
    while halved := _axes_to_halve(levels[-1].info):
        steps = tuple(step * 2 if axis in halved else step for axis, step in enumerate(steps))
        levels.append(SourceLevel(_subsampled(coarsest, steps), source.num_levels - 1, steps))
    return tuple(levels)


def _axes_to_halve(info: ArrayInfo) -> set[int]:
    sides = {axis: info.shape[axis] for axis in spatial_axes(info.axes)}
    longest = max(sides.values(), default=0)
    if longest <= _SMALL_SIDE and math.prod(sides.values()) <= _SMALL_VOLUME:
        return set()
    # A thin stack keeps all its planes, and y and x go together so that pixels stay square.
    halved = {axis for axis, side in sides.items() if 2 * side > longest}
    plane = {axis for axis, side in sides.items() if info.axes[axis] != "z" and side > 1}
    return halved | plane if halved & plane else halved


def _subsampled(stored: ArrayInfo, steps: Shape) -> ArrayInfo:
    shape = tuple(-(-side // step) for side, step in zip(stored.shape, steps, strict=True))
    chunks = tuple(
        min(side, max(-(-chunk // step), _MIN_CHUNK_SIDE if letter in "yx" else 1))
        for side, chunk, step, letter in zip(shape, stored.chunks, steps, stored.axes, strict=True)
    )
    sizes = tuple(size * step for size, step in zip(stored.voxel_size, steps, strict=True))
    return unchecked_replace(stored, shape=shape, chunks=chunks, voxel_size=sizes)


def source_stage(
    source: Source, number: int, level: SourceLevel, chunks: Shape, resources: Resources
) -> Stage:
    """Make the stage that holds level `number` of a source in `chunks`."""
    grid = ChunkGrid(level.info.shape, chunks)
    key = digest(source.token, level.stored, level.steps, chunks)
    work = _SourceWork(source, key, level, grid, resources)
    info = unchecked_replace(level.info, source_channels=source.channels)
    return Stage(SOURCE_NAME, key, source.token, number, info, grid, work)


def source_checks(stage: Stage, box: Box, *, asks_servers: bool) -> list[Callable[[], None]]:
    """Return checks that raise `Changed` if a source under `box` differs from what was read.

    With `asks_servers`, they take in all that a summary was made from.
    """
    if not box.size:
        return []
    spans = {} if asks_servers and stage.passes else dict(ancestry(stage, stage.covering(box)))
    return [
        # Where a warp reads is not known yet.
        each.work.check_of(spans.get(each) or each.covering(whole(each.grid.shape)), asks_servers)
        for each in stage.with_passes
        if isinstance(each.work, _SourceWork)
    ]


class _SourceWork(Work):
    """The work that reads chunks, and records how to tell later whether they are still so."""

    def __init__(
        self, source: Source, key: str, level: SourceLevel, grid: ChunkGrid, resources: Resources
    ) -> None:
        self._source = source
        self._version = source.version
        self._key = key
        self._level = level
        self._grid = grid
        self._dtype = level.info.dtype
        self._chunk_bytes = math.prod(map(min, grid.chunks, grid.shape)) * self._dtype.itemsize
        # On a GPU these are the buffers that are uploaded from.
        self._empty = resources.device.empty
        self.slot_key = source.token
        self.slots = source.pace.slots
        self.needs_core = self.slots is None
        self._read_shape: Shape | None = None
        self._decoding_bytes = 0
        if (storage := source.storage[level.stored]) is not None:
            self._choose_read_shape(storage, source.info(level.stored).shape)

    def _choose_read_shape(self, storage: Shape, shape: Shape) -> None:
        stored_bytes = math.prod(map(min, storage, shape)) * self._dtype.itemsize
        self.stored_per_voxel = math.prod(map(min, self._level.steps, storage))
        if stored_bytes > max(_MAX_READ_BYTES, self._chunk_bytes):
            # As it was read, and as it is decoded.
            self._read_shape = storage
            self._decoding_bytes = 2 * stored_bytes
        elif max(self._level.steps) > 1:
            count = min(math.isqrt(_MAX_READ_BYTES // stored_bytes), _MAX_CHUNKS_PER_READ_SIDE)
            self._read_shape = tuple(
                max(side, step) * (max(count, 1) if letter in "yx" else 1)
                for side, step, letter in zip(
                    storage, self._level.steps, self._level.info.axes, strict=True
                )
            )

    @property
    def batch(self) -> int:
        if self._read_shape is not None:
            return _MAX_PARTS_PER_CALL if self._decoding_bytes else 1
        pace = self._source.pace
        return max(1, min(pace.batch, pace.call_bytes // self._chunk_bytes))

    def max_region(self, *, is_view: bool) -> int:
        pace = self._source.pace
        if self._read_shape is not None:
            return 1
        size = min(pace.call_bytes, pace.region_bytes) if is_view else pace.region_bytes
        return size // self._chunk_bytes

    def call_bytes(self, blocks: int) -> int:
        return self._decoding_bytes

    def region_bytes(self, span: Box) -> int:
        """Count the region once more: some readers hold it twice, to convert it or to copy it."""
        return span.size * self._chunk_bytes

    def run(self, batch: Batch) -> list[NDArray[Any]]:
        start = time.perf_counter()
        try:
            if self._version is None:
                return self._read_spans(batch.spans)
            return self._read_version(batch.spans, self._version)
        finally:
            batch.report.input_seconds = time.perf_counter() - start

    def check_of(self, span: Box, asks_servers: bool) -> Callable[[], None]:
        if self._version and asks_servers:
            self._version.doubted_at = time.monotonic()
        found = self._version.records_under(self._key, span) if self._version else []
        return partial(self._check, self._grid.span_box(span), found, asks_servers)

    def _check(self, box: Box, found: list[_Record], asks_servers: bool) -> None:
        if self._version is None:
            return
        with self._version.guarding():
            for check in {k: c for files, _, _ in found for k, c in files.items()}.values():
                check()
            for start, stop, was in (each for _, _, checksums in found for each in checksums):
                slab = Box(start, stop)
                if overlaps(slab, box) and _checksum(self._read([slab], np.empty)[0]) != was:
                    raise Changed(f"{self._source.name} has been edited since it was first read")
            if not asks_servers:
                return
            if requests := {k: c for _, asked, _ in found for k, c in asked.items()}:
                with ThreadPoolExecutor(_MAX_REQUESTS, "chunkplan-checker") as pool:
                    list(pool.map(operator.call, spread(list(requests.values()), _MAX_REQUESTS)))

    def _read_version(self, spans: Sequence[Box], version: Version) -> list[NDArray[Any]]:
        with version.guarding(), collecting(version) as evidence:
            arrays = self._read_spans(spans)
            for check in evidence.files.values():
                check()
        checksums: list[_Checksum] = []
        if self._source.is_in_memory:
            for span, array in zip(spans, arrays, strict=True):
                checksums += _checksums(array, self._grid.span_box(span))
        version.remember(self._key, spans, (evidence.files, evidence.requests, tuple(checksums)))
        return arrays

    def _read_spans(self, spans: Sequence[Box]) -> list[NDArray[Any]]:
        boxes = list(map(self._grid.span_box, spans))
        if self._read_shape is not None:
            return self._read_in_parts(boxes, self._read_shape)
        return self._read(boxes, self._empty)

    def _region(self, box: Box) -> _Region:
        """Return the slices of the stored level that hold `box`."""
        return tuple(map(_stored, box.start, box.stop, self._level.steps))

    def _read(self, boxes: Sequence[Box], empty: Allocator) -> list[NDArray[Any]]:
        try:
            arrays = self._source.read_regions(
                self._level.stored, list(map(self._region, boxes)), empty
            )
        except Exception as error:
            if isinstance(error, Cancelled) and cancelled():
                raise
            kind = Changed if isinstance(error, Changed) else ChunkError
            raise kind(f"cannot read {self._source.name}: {describe(error)}") from error
        for array, box in zip(arrays, boxes, strict=True):
            if array.shape != box.shape:
                region = self._region(box)
                stored = Box([axis.start for axis in region], [axis.stop for axis in region])
                raise ChunkError(f"{self._source.name} gave shape {array.shape} for {stored}")
        if self._dtype.kind == "b":
            # Pillow's True is 255, and a GPU takes the bytes as they are.
            return [array.view(np.uint8) != 0 for array in arrays]
        return arrays

    def _read_in_parts(self, boxes: Sequence[Box], read_shape: Shape) -> list[NDArray[Any]]:
        """Bound what is decoded at once, and stop early when the view moves on."""
        arrays = [np.empty(box.shape, self._dtype) for box in boxes]
        pieces: dict[Index, dict[Box, NDArray[Any]]] = defaultdict(dict)
        for box, array in zip(boxes, arrays, strict=True):
            for cuts in itertools.product(*map(cut_slice, self._region(box), read_shape)):
                index, _, place = zip(*cuts, strict=True)
                start = [corner + axis.start for corner, axis in zip(box.start, place, strict=True)]
                stop = [corner + axis.stop for corner, axis in zip(box.start, place, strict=True)]
                pieces[index][Box(start, stop)] = array[place]
        for places in pieces.values():
            if cancelled():
                raise Cancelled
            read = self._read(list(places), np.empty)
            for place, voxels in zip(places.values(), read, strict=True):
                place[...] = voxels
        return arrays


def _checksums(array: NDArray[Any], box: Box) -> Iterator[_Checksum]:
    """Yield a checksum for each slab of the array, so that a small read has little to check."""
    axis = next((axis for axis, side in enumerate(box.shape) if side > 1), 0)
    rows = array.reshape(box.shape[axis], -1)
    count = max(1, _SLAB_BYTES // rows[0].nbytes)
    start = list(box.start)
    stop = list(box.stop)
    for first in range(0, len(rows), count):
        start[axis] = box.start[axis] + first
        stop[axis] = min(start[axis] + count, box.stop[axis])
        yield tuple(start), tuple(stop), _checksum(rows[first : first + count])


def _checksum(array: NDArray[Any]) -> int:
    return checksum(np.ascontiguousarray(array).reshape(-1).view(np.uint8))


def _stored(start: int, stop: int, step: int) -> slice:
    return slice(start * step, (stop - 1) * step + 1, step if step > 1 else None)


class Version:
    """A source as it has been since it was opened. Sources that show the same voxels share one."""

    def __init__(self) -> None:
        self.since_ns = time.time_ns()
        self.ending: str | None = None
        """The message of the change that ended the version; None while it lasts."""
        self.doubted_at = 0.0
        """The monotonic time when a read last began, which has a server's metadata checked."""
        self.receipts: deque[Any] = deque(maxlen=_MAX_REMEMBERED)
        """The receipts for what servers have sent. An export takes them out."""
        self._lock = threading.Lock()
        self._firsts: OrderedDict[Hashable, Any] = OrderedDict()
        self._indexes: OrderedDict[Hashable, _IndexEntry] = OrderedDict()
        self._index_bytes = 0
        self._logs: dict[str, _CallLog] = {}

    def __reduce__(self) -> tuple[type[Version], tuple[()]]:
        """Start afresh in another process, which holds none of this version's chunks."""
        return Version, ()

    @contextmanager
    def guarding(self) -> Iterator[None]:
        """Raise if the version has ended, and end it if a change is noticed inside."""
        if self.ending is not None:
            raise Changed(self.ending)
        try:
            yield
        except Changed as error:
            self.ending = self.ending or str(error)
            raise

    def first_seen(self, key: Hashable, value: _T) -> _T:
        """Return the first value that was given for `key`, which may be this one."""
        with self._lock:
            first: _T = self._firsts.setdefault(key, value)
            if len(self._firsts) > _MAX_REMEMBERED:
                self._firsts.popitem(last=False)
        return first

    def remember(self, stage_key: str, spans: Sequence[Box], record: Any) -> None:
        """Keep the record of a call that has read these spans."""
        with self._lock:
            if stage_key not in self._logs:
                self._logs[stage_key] = _CallLog(len(spans[0].start))
            self._logs[stage_key].add(spans, record)

    def records_under(self, stage_key: str, span: Box) -> list[Any]:
        """Return the records of the calls that have read part of `span`."""
        with self._lock:
            return self._logs[stage_key].under(span) if stage_key in self._logs else []

    def shard_index(self, key: Hashable, load: Callable[[], _T]) -> tuple[_T, Evidence]:
        """Return what `load` gives and its evidence. It runs once, however many threads ask."""
        with self._lock:
            entry = self._indexes.setdefault(key, _IndexEntry())
            self._indexes.move_to_end(key)
        with entry.lock:
            if entry.evidence is None:
                with collecting(self) as evidence:
                    entry.value = load()
                entry.evidence = evidence
                self._count(entry)
        return entry.value, entry.evidence

    def _count(self, entry: _IndexEntry) -> None:
        """Count a new index's memory, and drop the least recently used ones past the limit."""
        with self._lock:
            entry.nbytes = getattr(entry.value, "nbytes", 0) + _ENTRY_BYTES
            self._index_bytes += entry.nbytes
            while self._index_bytes > _MAX_INDEX_BYTES and len(self._indexes) > 1:
                self._index_bytes -= self._indexes.popitem(last=False)[1].nbytes


@dataclass(eq=False)
class Evidence:
    """The checks that tell whether what one call read is still so. A check raises if it is not."""

    version: Version
    files: dict[Hashable, Callable[[], None]] = field(default_factory=dict)
    """The quick checks, of files."""
    requests: dict[Hashable, Callable[[], None]] = field(default_factory=dict)
    """The checks that ask a server."""

    def cached(self, key: Hashable, load: Callable[[], _T]) -> _T:
        """Load a shard's index once for a version, and add the checks of that to this evidence."""
        value, evidence = self.version.shard_index(key, load)
        self.files |= evidence.files
        self.requests |= evidence.requests
        return value


@dataclass
class _IndexEntry:
    lock: threading.Lock = field(default_factory=threading.Lock)
    value: Any = None
    evidence: Evidence | None = None
    nbytes: int = 0


class _CallLog:
    """A ring with a record for each of a stage's latest calls. A repeated call keeps its first."""

    def __init__(self, ndim: int) -> None:
        self._bounds = np.empty((_MAX_REMEMBERED, 2, ndim), np.int64)
        self._records: dict[int, Any] = {}
        self._slots: OrderedDict[Hashable, int] = OrderedDict()

    def add(self, spans: Sequence[Box], record: Any) -> None:
        if (key := tuple((each.start, each.stop) for each in spans)) in self._slots:
            return
        is_full = len(self._slots) == _MAX_REMEMBERED
        slot = self._slots.popitem(last=False)[1] if is_full else len(self._slots)
        around = functools.reduce(hull, spans)
        self._slots[key] = slot
        self._bounds[slot] = around.start, around.stop
        self._records[slot] = record

    def under(self, span: Box) -> list[Any]:
        bounds = self._bounds[: len(self._slots)]
        overlap = ((bounds[:, 0] < span.stop) & (bounds[:, 1] > span.start)).all(1)
        return [self._records[slot] for slot in np.flatnonzero(overlap).tolist()]


@contextmanager
def collecting(version: Version) -> Iterator[Evidence]:
    """Collect the checks of the readers that run inside."""
    token = _evidence.set(evidence := Evidence(version))
    try:
        yield evidence
    finally:
        _evidence.reset(token)


def current_evidence() -> Evidence:
    """Return the evidence being collected. Outside a read it is one that nobody keeps."""
    return _evidence.get() or Evidence(Version())


def is_collecting() -> bool:
    return _evidence.get() is not None


def checksum(content: Any) -> int:
    # It is several times as fast as zlib's.
    from imagecodecs import deflate_crc32

    return int(deflate_crc32(content))


def spread(items: Sequence[_T], count: int) -> Sequence[_T]:
    """Pick at most `count` of the items, evenly, with the first and the last."""
    if len(items) <= count:
        return items
    return [items[step * (len(items) - 1) // (count - 1)] for step in range(count)]
