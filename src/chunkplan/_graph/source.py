"""The contract that every source follows, its levels, and the version of it that is read.

What is read of a source is kept to one version of it. A reader that notices a change raises
`Changed`, which ends the version. Nothing more is read for it, and the source has to be opened
again, under a new token.
"""

from __future__ import annotations

import functools
import math
import operator
import threading
import time
from abc import ABC, abstractmethod
from collections import OrderedDict, deque
from collections.abc import Callable, Hashable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, NamedTuple, TypeAlias, TypeVar

import numpy as np
from numpy.typing import NDArray

from chunkplan._errors import Changed, InputError
from chunkplan._grid import ArrayInfo, Box, Shape
from chunkplan._grid.box import hull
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
class Level:
    """A level of a source: every `steps`-th voxel of the stored level `stored`."""

    info: ArrayInfo
    stored: int
    steps: Shape


def levels_of(source: Source) -> tuple[Level, ...]:
    """Return the stored levels, and then subsampled ones until the volume is small."""
    coarsest = source.info(source.num_levels - 1)
    steps = (1,) * len(coarsest.shape)
    levels = [Level(source.info(i), i, steps) for i in range(source.num_levels)]
    while halved := _axes_to_halve(levels[-1].info):
        steps = tuple(step * 2 if axis in halved else step for axis, step in enumerate(steps))
        levels.append(Level(_subsampled(coarsest, steps), source.num_levels - 1, steps))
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
