"""Compute an export's shards on an engine, pool their coarser levels, and write them.

Memory is bounded: a few shards are open at a time, in the order in which least input is read twice.
"""

from __future__ import annotations

import functools
import itertools
import math
import operator
import tempfile
import threading
from bisect import bisect_left, bisect_right
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import FIRST_COMPLETED, Future, ThreadPoolExecutor, wait
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import Any, TypeAlias, TypeVar

import numpy as np
from numpy.typing import NDArray

from chunkplan._devices import Borders, Gathering, Piece, Report, Retry, Session, gpus_have, on_host
from chunkplan._export.layout import ExportLevel, Layout, Round, Writer
from chunkplan._export.ome_tiff import OmeTiffWriter
from chunkplan._export.ome_zarr import OmeZarrWriter
from chunkplan._export.options import TIFF, ProgressMeter
from chunkplan._export.passes import make_passes, pending_of
from chunkplan._export.workspace import Journal, ReadLog, Token
from chunkplan._graph.geometry import Regrid
from chunkplan._graph.kernel_op import stored_as
from chunkplan._graph.keys import fresh_token
from chunkplan._graph.plan import Plan
from chunkplan._graph.source import Allocator, Pace, Source
from chunkplan._graph.stage import Resources, Stage, ancestry, ancestry_bytes
from chunkplan._grid import Box, BoxLike, ChunkGrid, Index, Shape
from chunkplan._grid.box import contains, intersect, points, slices_within, whole
from chunkplan._kernels.filters import pooled_alike
from chunkplan._kernels.program import Image, Program
from chunkplan._pipeline.backend import Request, Tier
from chunkplan._pipeline.memory import Trimmer
from chunkplan._pipeline.pipeline import Pipeline

_T = TypeVar("_T")
Footprint: TypeAlias = Callable[[Shape], int]
"""Gives the bytes of input that so many shards on each axis are made from."""

POLL_SECONDS = 0.1
# A shard's voxels, their compressed copy and the level that is pooled from them.
_COPIES = 2.5
_BUFFER_SHARE = 1 / 4
# What is left beside the buffers also holds running calls, and keeps dear chunks longer.
_INPUT_SHARE = 0.7
# Beside those that are being computed, one is written and one waits for its input.
_SPARE_OPEN = 2
_MAX_OPEN = 64
_MAX_CACHED_RANGES = 4096
# A slab whose input does not fit is narrowed by this factor at a time.
_SLAB_NARROWING = 0.8
_MIN_SHARDS_HELD = 1.1
# Making a region of a level reads eight times as much of the one before.
_MAX_REGION_BYTES = 2 * 2**20
_REGIONS_PER_BUDGET = 256
# The kernels sum eight voxels in a float64.
_MAX_EXACT_VALUE = 2**50


def open_writer(
    place: Path | None, layout: Layout, threads: int = 1, *, writes: bool = False
) -> Writer:
    """Return the writer of a layout's format. Set `writes` if it is to be given shards."""
    writer = OmeTiffWriter if layout.format == TIFF else OmeZarrWriter
    return writer(place, layout, threads, writes)


class LocalRunner:
    """A runner does an export's computing: here, or on dask's workers if a `ClusterRunner`."""

    def __init__(self, reader: ResultReader, meter: ProgressMeter) -> None:
        self.reader = reader
        self._meter = meter

    @property
    def held_bytes(self) -> int:
        """How much of what one pass reads can be held for the next."""
        return self.reader.backend.settings.budget_bytes

    def make_passes(
        self,
        image: Path | None = None,
        token: Token | None = None,
        on_made: Callable[[], None] = lambda: None,
    ) -> None:
        """Make the passes that the result needs. What they read joins the read log of `image`."""
        reader = self.reader
        log = None if image is None else ReadLog(reader.pipeline, image)

        def poll() -> None:
            reader.check_cancelled()
            if log is not None:
                log.save()

        make_passes(
            pending_of(reader.stage), reader.backend, reader.tier, self._meter, poll, None, on_made
        )

    def engine_count(self) -> int:
        return 1

    def call(self, function: Callable[..., _T], *arguments: Any) -> _T:
        """Call a function where the engine is, with a reader of the result before `arguments`."""
        return function(self.reader, *arguments)

    def write_shards(
        self, round_: Round, journal: Journal, token: Token, on_voxels: Callable[[int], None]
    ) -> None:
        """Write the shards that are not finished, and enter them in the journal."""
        stream = ShardStream(self.reader, journal.writer.place, journal.writer.layout, round_)
        is_finished = partial(journal.is_finished, round_)
        stream.write(round_.span, is_finished, partial(journal.finish, round_), on_voxels)


class ShardStream:
    """A `ShardStream` computes and writes the shards of one round.

    The first round reads `result`. A later one reads a `PooledSource` over the level before.
    `sharers` is how many streams use the engine at once, and so divide its budget and its workers.
    """

    def __init__(
        self, result: ResultReader, folder: Path, layout: Layout, round_: Round, sharers: int = 1
    ) -> None:
        self.writer = open_writer(folder, layout, max(1, result.threads // sharers), writes=True)
        self._round = round_
        self._shards = round_.levels[0].shard_grid
        self._read_log = ReadLog(result.pipeline, folder)
        self._pooling = Pooling(result.backend.resources, round_.levels[0].info.dtype)
        self._reader = result
        if number := round_.numbers[0]:
            source = PooledSource(self.writer, number, self._pooling)
            pipeline = Pipeline(source, engine=result.pipeline.engine)
            self._reader = ResultReader(pipeline, 0, None, result.tier, result.check_cancelled)
        self.footprint = self._reader.footprint(self._shards)
        stage = self._reader.stage
        settings = result.backend.settings
        shard = self._shards.box((0,) * len(stage.axes))
        shard_bytes = int(_COPIES * shard.size * stage.dtype.itemsize)
        # Enough chunks to fill every batch, and to keep every core compressing.
        for_batches = 2 * stage.max_declared_batch / stage.covering(shard).size
        wanted = _SPARE_OPEN + math.ceil(max(for_batches, settings.workers) / sharers)
        budget_bytes = settings.budget_bytes / sharers
        buffer_bytes = int(budget_bytes * _BUFFER_SHARE)
        self._max_open = max(1, min(wanted, _MAX_OPEN, buffer_bytes // shard_bytes))
        self._lent_bytes = min(self._max_open * shard_bytes, buffer_bytes)
        self._held_bytes = _INPUT_SHARE * (budget_bytes - self._lent_bytes)

    def write(
        self,
        span: Box,
        is_finished: Callable[[Index], bool],
        on_written: Callable[[Index, int], None],
        on_voxels: Callable[[int], None] = lambda _: None,
    ) -> None:
        """Write the unfinished shards of a span.

        `on_written` gets each shard and its bytes on disk, on this thread, even while it stops.
        """

        def report(shard: Index, size_bytes: int) -> None:
            self._read_log.save()
            on_written(shard, size_bytes)

        reader = self._reader
        with reader.backend.lending(self._lent_bytes):
            if depth := _planes_per_read(reader, self._shards, self._held_bytes):
                for boxes in _shards_sharing_planes(reader.stage, self._shards, span, is_finished):
                    slab = _through_file(reader, boxes, depth, self.writer.place, on_voxels)
                    for shard, voxels in slab:
                        report(shard, self._store(shard, voxels))
            else:
                self._sweep(span, is_finished, report, on_voxels)

    def _sweep(
        self,
        span: Box,
        is_finished: Callable[[Index], bool],
        on_written: Callable[[Index, int], None],
        on_voxels: Callable[[int], None],
    ) -> None:
        """Request a few shards at a time, each with a thread that waits for it and writes it.

        After a failure it requests no more, lets those under way finish, and then raises.
        """
        reader = self._reader
        order = sweep_order(span, self.footprint, self._held_bytes)
        shards = itertools.filterfalse(is_finished, order)
        options = {
            "keeps": not reader.is_aligned(self._shards.chunks),
            "is_shard": True,
            "stays": len(self._round.levels) > 1,
        }
        # On a worker, `is_finished` hears of a shard only a little later.
        latest: deque[Index] = deque(maxlen=_MAX_OPEN)
        evict_input = _input_evictor(reader, self._shards, lambda s: s in latest or is_finished(s))
        trimmer = Trimmer()
        under_way: dict[Future[int], tuple[Index, Request]] = {}
        failure = None
        threads = ThreadPoolExecutor(self._max_open, "chunkplan-writer")
        try:
            while True:
                reader.check_cancelled()
                trimmer.trim_if_grown()
                self._read_log.save()
                has_room = failure is None and len(under_way) < self._max_open
                if has_room and (shard := next(shards, None)) is not None:
                    request = reader.request(self._round.box(shard), on_voxels, **options)
                    under_way[threads.submit(self._store_result, shard, request)] = shard, request
                    # It would keep the shard's voxels after they are written.
                    del request
                    continue
                if not under_way:
                    break
                for future in wait(under_way, POLL_SECONDS, FIRST_COMPLETED).done:
                    shard = under_way[future][0]
                    if future.exception() is None:
                        on_written(shard, future.result())
                        latest.appendleft(shard)
                        # A viewer may come back to those chunks.
                        if not reader.tier.is_idle:
                            evict_input(shard)
                    failure = failure or future.exception()
                    del under_way[future]
        finally:
            for _, request in under_way.values():
                request.cancel()
            threads.shutdown()
            for future, (shard, _) in under_way.items():
                if future.exception() is None:
                    on_written(shard, future.result())
        if failure is not None:
            raise failure

    def _store_result(self, shard: Index, request: Request) -> int:
        return self._store(shard, _storable(request.result()))

    def _store(self, shard: Index, voxels: NDArray[Any]) -> int:
        """Write a shard at each level of the round, and return its bytes on disk."""
        levels = self._round.levels
        # All are pooled before the first is written, while a GPU still has the shard.
        arrays = list(itertools.accumulate(levels[1:], self._pooling.pooled, initial=voxels))
        for number, level, array in zip(self._round.numbers, levels, arrays, strict=True):
            box = level.shard_grid.box(shard)
            # Labels follow their image, whose levels may leave out an odd last row.
            self.writer.write(number, box, array[whole(box.shape).slices])
        return self.writer.bytes_on_disk(self._round, shard)


class ResultReader:
    """Reads parts of a box of a pipeline's level, in voxels from the box's corner.

    `check_cancelled` raises once the work is not wanted.
    """

    def __init__(
        self,
        pipeline: Pipeline,
        level: int,
        box: BoxLike,
        tier: Tier,
        check_cancelled: Callable[[], None],
    ) -> None:
        self.pipeline = pipeline
        self.level = level
        self.tier = tier
        self.stage, self.box = pipeline.stage_for(level, box)
        self.backend = pipeline.engine.backend
        self.check_cancelled = check_cancelled

    @property
    def threads(self) -> int:
        """How many may compress. The scheduler cannot hold that back, so the screen keeps cores."""
        return max(1, self.backend.settings.workers // (2 if self.tier.is_idle else 1))

    def plan(self) -> Plan:
        return self.backend.plan(self.stage, self.box, self.pipeline.node.names)

    def placed(self, part: Box) -> Box:
        """Return a part in the voxels of the pipeline's level."""
        return shifted(part, self.box.start)

    def request(
        self, part: Box, on_voxels: Callable[[int], None] = lambda _: None, **options: Any
    ) -> Request:
        """Start to read a part. Its array may be the cache's own, so do not write to it.

        `options` are fields of `Claim`.
        """
        box = self.placed(part)
        collector = _ShardCollector(self.stage, box, self.backend.resources.device.empty, on_voxels)
        return self.backend.read(self.stage, box, collector, self.tier, **options)

    def read(self, part: Box) -> NDArray[Any]:
        return _storable(wait_for(self.request(part), self.check_cancelled))

    def stored_spans(self, part: Box) -> dict[Stage, Box]:
        """Return the span of each source that a part is made from."""
        spans = ancestry(self.stage, self.stage.covering(self.placed(part)))
        return {stage: span for stage, span in spans if not stage.inputs}

    def is_aligned(self, shards: Shape) -> bool:
        """Return whether each of the stage's chunks lies in one shard."""
        sides = zip(self.box.start, self.box.shape, shards, self.stage.grid.chunks, strict=True)
        return all(n <= side or not (at % chunk or side % chunk) for at, n, side, chunk in sides)

    def footprint(self, shards: ChunkGrid) -> Footprint:
        """Return a function that gives the bytes held while a box of such shards is computed."""
        counts = shards.covering(whole(shards.shape)).stop
        is_aligned = self.is_aligned(shards.chunks)

        @functools.cache
        def of(shape: Shape) -> int:
            # Away from the volume's edge where it can be, so that it has both of its halos.
            # The last shard may be cut short, and would say too little.
            first = [int(n - side > 1) for n, side in zip(counts, shape, strict=True)]
            part = shards.span_box(Box(first, list(map(operator.add, first, shape))))
            span = self.stage.covering(self.placed(part))
            unheld = is_aligned * span.size * self.stage.full_chunk_bytes
            return max(ancestry_bytes(self.stage, span) - unheld, 1)

        return of


def wait_for(request: Request, check_cancelled: Callable[[], None]) -> NDArray[Any]:
    """Return a request's result, or cancel it if `check_cancelled` raises meanwhile."""
    try:
        while True:
            check_cancelled()
            with suppress(TimeoutError):
                return request.result(POLL_SECONDS)
    finally:
        request.cancel()


class _ShardCollector:
    """A collector that assembles a box from regions, with no copy if one region covers it."""

    def __init__(
        self, stage: Stage, box: Box, empty: Allocator, on_voxels: Callable[[int], None]
    ) -> None:
        self._stage = stage
        self._box = box
        self._empty = empty
        self._on_voxels = on_voxels
        self._lock = threading.Lock()
        self.array: NDArray[Any] = np.empty(0)

    def take(self, span: Box, voxels: NDArray[Any]) -> None:
        given = self._stage.grid.span_box(span)
        box = self._box
        part = intersect(given, box)
        if given == box:
            # The very array, by which a GPU knows its copy.
            self.array = voxels
        elif contains(given, box):
            self.array = voxels[slices_within(box, given)]
        else:
            with self._lock:
                if not self.array.size:
                    self.array = self._empty(box.shape, self._stage.dtype)
            self.array[slices_within(part, box)] = voxels[slices_within(part, given)]
        self._on_voxels(part.size)


# The pyramid


class Pooling:
    """Makes a level from the one before on the engine's device: by the mean, or by a sample."""

    def __init__(self, resources: Resources, dtype: np.dtype[Any]) -> None:
        self.budget_bytes = resources.budget_bytes
        self._placement = resources.placements.of(
            f"pyramid {dtype}", "the export's pyramid", can_use_gpu=gpus_have(dtype)
        )

    def pooled(self, voxels: NDArray[Any], level: ExportLevel) -> NDArray[Any]:
        """Pool voxels of the level before. At an odd end only those that exist count."""
        if level.sampled_at is not None:
            return _sample(voxels, level.factors, level.sampled_at)
        if voxels.dtype.kind == "c":
            parts = [self.pooled(part.copy(), level) for part in (voxels.real, voxels.imag)]
            return np.stack(parts, -1).view(voxels.dtype)[..., 0]
        is_wide = voxels.dtype.kind in "iu" and voxels.itemsize == 8 and level.info.kind == "image"
        if is_wide and max(int(voxels.max()), -int(voxels.min())) > _MAX_EXACT_VALUE:
            return _wide_mean(voxels, level.factors)
        by_mode = level.info.kind != "image"
        program = _pooling_program(stored_as(voxels.dtype), level.factors, by_mode)
        shape = tuple(-(-side // f) for side, f in zip(voxels.shape, level.factors, strict=True))
        block = Regrid(level.factors).input_box(whole(shape))
        pieces = [Piece(whole(voxels.shape), np.ascontiguousarray(voxels))]
        gathering = Gathering(
            [block], voxels.shape, lambda _: pieces, "edge", (1, *block.shape), voxels.dtype
        )

        def work(session: Session) -> NDArray[Any]:
            session.device.prepare(program)
            blocks = session.run(program, gathering, Borders([whole(shape)], shape, "edge"))
            (chunk,) = session.split(blocks, [shape], is_ours=True, to_host=True, stays=False)
            return np.asarray(on_host(chunk), voxels.dtype)

        while True:
            # It is raised only once the pooling has moved to the CPU.
            with suppress(Retry):
                return self._placement.run(work, Report(), None, is_alone=True)


class PooledSource(Source):
    """A level that is still to be written. As a source it takes its turn in the scheduler."""

    format = "export"

    def __init__(self, writer: Writer, number: int, pooling: Pooling) -> None:
        region_bytes = min(_MAX_REGION_BYTES, pooling.budget_bytes // _REGIONS_PER_BUDGET)
        self.pace = Pace(slots=None, region_bytes=region_bytes)
        self.name = f"level {number - 1} of the export"
        self.token = fresh_token()
        self._pooling = pooling
        self._read_finer = partial(writer.read, number - 1)
        self._finer_box = whole(writer.layout.levels[number - 1].info.shape)
        self._level = writer.layout.levels[number]
        self.infos = (self._level.info,)
        self.storage = (None,)

    def read_regions(
        self, level: int, regions: Sequence[tuple[slice, ...]], empty: Allocator = np.empty
    ) -> list[NDArray[Any]]:
        boxes = (Box([a.start for a in each], [a.stop for a in each]) for each in regions)
        return list(map(self.pooled, boxes))

    def pooled(self, box: Box) -> NDArray[Any]:
        finer = intersect(Regrid(self._level.factors).input_box(box), self._finer_box)
        return self._pooling.pooled(self._read_finer(finer), self._level)


def _sample(voxels: NDArray[Any], factors: Shape, sampled_at: Shape) -> NDArray[Any]:
    for axis, (factor, first) in enumerate(zip(factors, sampled_at, strict=True)):
        if factor > 1:
            positions = np.arange(0, voxels.shape[axis], factor) + first
            voxels = voxels.take(positions, axis, mode="clip")
    return voxels


def _wide_mean(voxels: NDArray[Any], factors: Shape) -> NDArray[Any]:
    """Average integers exactly, rounded to even. Quotients and remainders are summed apart."""
    ends = [(0, -side % factor) for side, factor in zip(voxels.shape, factors, strict=True)]
    padded = np.pad(voxels, ends, "edge")
    boxes = padded.reshape(
        [n for s, f in zip(padded.shape, factors, strict=True) for n in (s // f, f)]
    )
    inner = tuple(range(1, boxes.ndim, 2))
    count = math.prod(factors)
    carry, rest = np.divmod((boxes % count).sum(inner), count)
    floor = (boxes // count).sum(inner) + carry
    return np.asarray(floor + (2 * rest + floor % 2 > count))


@functools.lru_cache(maxsize=32)
def _pooling_program(dtype: np.dtype[Any], factors: Shape, by_mode: bool) -> Program:
    source = Image(dtype)
    return Program(source, pooled_alike(source, factors, by_mode=by_mode), factors)


# The order of shards, and their input


def sweep_order(span: Box, footprint: Footprint, held_bytes: float) -> Iterator[Index]:
    """Yield a span's shards column by column, and slab by slab along each.

    A slab is one shard deep, and as wide as fits in `held_bytes`. So only the halos between columns
    are read twice.
    """
    counts = span.shape
    # What one shard needs is read anyway, and whole planes then serve all the shards beside it.
    held_bytes = max(held_bytes, _MIN_SHARDS_HELD * footprint((1,) * len(counts)))
    slabs = [_slab_shape(counts, axis, footprint, held_bytes) for axis in range(len(counts))]
    costs = [
        (_bytes_per_shard(slab, axis, counts, footprint), footprint(slab))
        for axis, slab in enumerate(slabs)
    ]
    axis = costs.index(min(costs))
    columns = ChunkGrid(counts, with_axis(slabs[axis], axis, counts[axis]))
    for column in map(columns.box, points(columns.covering(whole(counts)))):
        for step in range(counts[axis]):
            slab = Box(with_axis(column.start, axis, step), with_axis(column.stop, axis, step + 1))
            yield from points(shifted(slab, span.start))


def _slab_shape(counts: Shape, along: int, footprint: Footprint, held_bytes: float) -> Shape:
    """Return the shape of a slab across an axis, narrowed until its input fits."""
    cost = partial(_bytes_per_shard, along=along, counts=counts, footprint=footprint)

    def narrower(axis: int) -> Shape:
        columns = -(-counts[axis] // int(_SLAB_NARROWING * slab[axis]))
        return with_axis(slab, axis, -(-counts[axis] // columns))

    def price(cut: Shape) -> float:
        """Return how much more is read, for the memory that is saved."""
        return (cost(cut) - cost(slab)) / (math.log(footprint(slab) / footprint(cut)) + 1e-9)

    slab = with_axis(counts, along, 1)
    while footprint(slab) > held_bytes:
        slab = min((narrower(axis) for axis, side in enumerate(slab) if side > 1), key=price)
    return slab


def _bytes_per_shard(slab: Shape, along: int, counts: Shape, footprint: Footprint) -> float:
    """Return the input that is read for each shard of a column of such slabs."""
    column = with_axis(slab, along, counts[along])
    return footprint(column) / math.prod(column)


def _input_evictor(
    reader: ResultReader, shards: ChunkGrid, is_written: Callable[[Index], bool]
) -> Callable[[Index], None]:
    """Return a function that drops a shard's input from the cache, once no other shard needs it.

    That memory is then used again, which is quicker than getting more from the system.
    """
    counts = shards.covering(whole(shards.shape)).stop

    @functools.lru_cache(_MAX_CACHED_RANGES)
    def users_along(source: Stage, axis: int, own: int, start: int, stop: int) -> range:
        """Return the shards along an axis that need these chunks along the source's `own` axis."""

        def read_by(position: int) -> Box:
            shard = with_axis((0,) * len(counts), axis, position)
            return reader.stored_spans(shards.box(shard))[source]

        every = range(counts[axis])
        first = bisect_right(every, start, key=lambda i: read_by(i).stop[own])
        return range(first, bisect_left(every, stop, key=lambda i: read_by(i).start[own]))

    def is_spent(source: Stage, span: Box) -> bool:
        users = [range(count) for count in counts]
        for axis, letter in enumerate(reader.stage.axes):
            if letter in source.axes:
                own = source.axes.index(letter)
                users[axis] = users_along(source, axis, own, span.start[own], span.stop[own])
        # The last of them first, as that is seldom written yet.
        return all(map(is_written, itertools.product(*map(reversed, users))))

    def evict_input(shard: Index) -> None:
        for source, span in reader.stored_spans(shards.box(shard)).items():
            reader.backend.forget(source.key, span, partial(is_spent, source))

    return evict_input


def _planes_per_read(reader: ResultReader, shards: ChunkGrid, held_bytes: float) -> int | None:
    """Return how many planes to compute at a time, or None if whole shards are no worse.

    Where the budget cannot hold the planes of one shard, each shard would read all of them again.
    """
    axes = reader.stage.axes
    one = (1,) * len(shards.shape)
    if "z" not in axes:
        return None
    z = axes.index("z")
    footprint = reader.footprint(shards)
    counts = shards.covering(whole(shards.shape)).stop
    neighbours = tuple(
        min(n, 2) if letter in "yx" else 1 for letter, n in zip(axes, counts, strict=True)
    )
    shares_input = neighbours != one and footprint(neighbours) < 1.5 * footprint(one)
    if footprint(one) <= held_bytes or not shares_input:
        return None
    depth = reader.stage.grid.chunks[z]

    def needs(planes: int) -> int:
        return reader.footprint(ChunkGrid(shards.shape, with_axis(shards.chunks, z, planes)))(one)

    while 2 * depth < shards.chunks[z] and needs(2 * depth) <= held_bytes / 2:
        depth *= 2
    return depth if depth < shards.chunks[z] and needs(depth) < footprint(one) else None


def _shards_sharing_planes(
    stage: Stage, shards: ChunkGrid, span: Box, is_finished: Callable[[Index], bool]
) -> Iterator[dict[Index, Box]]:
    """Yield the unfinished shards of a span, with their boxes, in groups that share planes."""
    # Colours that are stored together are read together.
    sides = [
        stop if letter in "yx" or (letter == "c" and tile > 1) else 1
        for letter, stop, tile in zip(stage.axes, span.stop, stage.grid.chunks, strict=True)
    ]
    slabs = ChunkGrid(span.stop, tuple(sides))
    for slab in map(slabs.box, points(slabs.covering(span))):
        if boxes := {s: shards.box(s) for s in points(intersect(slab, span)) if not is_finished(s)}:
            yield boxes


def _through_file(
    reader: ResultReader,
    boxes: dict[Index, Box],
    depth: int,
    folder: Path,
    on_voxels: Callable[[int], None],
) -> Iterator[tuple[Index, NDArray[Any]]]:
    """Compute shards `depth` planes at a time into a temporary file, and then yield each."""
    z = reader.stage.axes.index("z")
    first = next(iter(boxes.values()))
    cuts = [*range(first.start[z], first.stop[z], depth), first.stop[z]]
    parts: dict[Index, list[tuple[Box, int]]] = {shard: [] for shard in boxes}
    with tempfile.TemporaryFile(dir=folder) as file:
        for (start, stop), (shard, box) in itertools.product(
            itertools.pairwise(cuts), boxes.items()
        ):
            part = Box(with_axis(box.start, z, start), with_axis(box.stop, z, stop))
            voxels = np.ascontiguousarray(reader.read(part))
            parts[shard].append((part, file.tell()))
            file.write(voxels.data)
            on_voxels(part.size)
        for shard, box in boxes.items():
            reader.check_cancelled()
            array = np.empty(box.shape, voxels.dtype)
            for part, position in parts[shard]:
                file.seek(position)
                content = np.frombuffer(file.read(part.size * array.itemsize), array.dtype)
                array[slices_within(part, box)] = content.reshape(part.shape)
            yield shard, array


def _storable(voxels: NDArray[Any]) -> NDArray[Any]:
    return voxels.view(np.uint8) if voxels.dtype.kind == "b" else voxels


def shifted(box: Box, by: Sequence[int]) -> Box:
    return Box(*(list(map(operator.add, end, by)) for end in (box.start, box.stop)))


def with_axis(values: Index, axis: int, value: int) -> Index:
    return (*values[:axis], value, *values[axis + 1 :])
