"""Compute shards on an engine and write them, a few at a time, each by one writer."""

from __future__ import annotations

import functools
import itertools
import math
import operator
import tempfile
import threading
from bisect import bisect_left, bisect_right
from collections.abc import Callable, Iterator
from concurrent.futures import FIRST_COMPLETED, Future, ThreadPoolExecutor, wait
from dataclasses import dataclass
from functools import partial
from itertools import product
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from chunkplan._export.layout import Footprint, Layout, swept
from chunkplan._export.receipts import Receipts
from chunkplan._export.store import PooledSource, Pooling, bytes_on_disk, store_at
from chunkplan._graph.plan import Plan, ancestry, ancestry_bytes
from chunkplan._graph.source import Allocator
from chunkplan._graph.stage import Stage
from chunkplan._grid import Box, BoxLike, ChunkGrid, Index, Shape
from chunkplan._grid.box import contains, intersect, points, slices_within, whole
from chunkplan._pipeline.backend import (
    Request,
    Tier,
)
from chunkplan._pipeline.memory import Trimmer
from chunkplan._pipeline.pipeline import Pipeline

# --- A box of a pipeline's level, asked for in an export's own coordinates.

POLL_SECONDS = 0.1


class Feed:
    def __init__(
        self,
        pipeline: Pipeline,
        level: int,
        box: BoxLike,
        tier: Tier,
        check_stopped: Callable[[], None],
    ) -> None:
        """`check_stopped` raises once the work is no longer wanted."""
        self.pipeline = pipeline
        self.level = level
        self.tier = tier
        self.stage, self.box = pipeline.stage_for(level, box)
        self.backend = pipeline.engine.backend
        self.check_stopped = check_stopped

    @property
    def threads(self) -> int:
        """For compressing. The scheduler cannot hold that back, so the screen keeps some cores."""
        return max(1, self.backend.settings.workers // (2 if self.tier.is_idle else 1))

    def plan(self) -> Plan:
        return self.backend.plan(self.stage, self.box, self.pipeline.node.names)

    def placed(self, part: Box) -> Box:
        """In the pipeline's voxels."""
        return Box(
            *(list(map(operator.add, end, self.box.start)) for end in (part.start, part.stop))
        )

    def request(
        self, part: Box, on_voxels: Callable[[int], None] = lambda _: None, **options: Any
    ) -> Request:
        """Its result is only to be read. `options` are fields of the `Claim`."""
        box = self.placed(part)
        device = self.pipeline.engine.backend.resources.device
        collector = _Part(self.stage, box, device.empty, on_voxels)
        return self.backend.read(self.stage, box, collector, self.tier, **options)

    def read(self, part: Box) -> NDArray[Any]:
        request = self.request(part)
        try:
            while True:
                self.check_stopped()
                try:
                    return storable(request.result(POLL_SECONDS))
                except TimeoutError:
                    continue
        finally:
            request.cancel()

    def stored_spans(self, part: Box) -> dict[Stage, Box]:
        """The span of each source that a part is made from."""
        spans = ancestry(self.stage, self.stage.covering(self.placed(part)))
        return {stage: span for stage, span in spans if not stage.inputs}

    def is_aligned(self, shards: Shape) -> bool:
        """Whether each of the stage's chunks lies in one shard."""
        sides = zip(self.box.start, self.box.shape, shards, self.stage.grid.chunks, strict=True)
        return all(n <= side or not (at % chunk or side % chunk) for at, n, side, chunk in sides)

    def footprint(self, shards: ChunkGrid) -> Footprint:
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


def storable(voxels: NDArray[Any]) -> NDArray[Any]:
    return voxels.view(np.uint8) if voxels.dtype.kind == "b" else voxels


class _Part:
    """A region that has all of the box is used as it is. Smaller ones are put together."""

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


# --- Drop stored regions once every shard that is made from them has been written.

_REMEMBERED = 4096


class SpentInput:
    """Its memory is then used again, which is quicker than the system's giving more."""

    def __init__(self, feed: Feed, shards: ChunkGrid, is_written: Callable[[Index], bool]) -> None:
        self._feed = feed
        self._shards = shards
        self._is_written = is_written
        self._counts = shards.covering(whole(shards.shape)).stop
        self._ranges: dict[tuple[str, int, int, int], range] = {}

    def drop_around(self, shard: Index) -> None:
        for source, span in self._feed.stored_spans(self._shards.box(shard)).items():
            self._feed.backend.forget(source.key, span, functools.partial(self._is_spent, source))

    def _is_spent(self, source: Stage, span: Box) -> bool:
        # The last of them first, as that is seldom written yet.
        readers = (self._readers(source, span, axis)[::-1] for axis in range(len(self._counts)))
        return all(map(self._is_written, product(*readers)))

    def _readers(self, source: Stage, span: Box, axis: int) -> range:
        """The shards along an axis that are made from a span."""
        every = range(self._counts[axis])
        letter = self._feed.stage.axes[axis]
        if letter not in source.axes:
            return every
        own = source.axes.index(letter)
        key = source.key, axis, span.start[own], span.stop[own]
        if key not in self._ranges:
            if len(self._ranges) >= _REMEMBERED:
                self._ranges.clear()

            def read_by(position: int) -> Box:
                shard = tuple(position * (each == axis) for each in range(len(self._counts)))
                return self._feed.stored_spans(self._shards.box(shard))[source]

            first = bisect_right(every, span.start[own], key=lambda i: read_by(i).stop[own])
            stop = bisect_left(every, span.stop[own], key=lambda i: read_by(i).start[own])
            self._ranges[key] = range(first, stop)
        return self._ranges[key]


# --- Make deep shards from planes so large that the memory budget cannot hold one shard's worth.
#
# Each shard would read all of its planes again. So a slab of shards is computed a few planes at a
# time into a temporary file, from which its shards are then taken one by one.


def layer_depth(feed: Feed, shards: ChunkGrid, held_bytes: float) -> int | None:
    """How many planes to compute at a time; None if whole shards are no worse."""
    axes = feed.stage.axes
    one = (1,) * len(shards.shape)
    if "z" not in axes:
        return None
    z = axes.index("z")
    footprint = feed.footprint(shards)
    counts = shards.covering(whole(shards.shape)).stop
    neighbours = tuple(
        min(n, 2) if letter in "yx" else 1 for letter, n in zip(axes, counts, strict=True)
    )
    shares_input = neighbours != one and footprint(neighbours) < 1.5 * footprint(one)
    if footprint(one) <= held_bytes or not shares_input:
        return None
    depth = feed.stage.grid.chunks[z]

    def needs(planes: int) -> int:
        return feed.footprint(ChunkGrid(shards.shape, _with(shards.chunks, z, planes)))(one)

    while 2 * depth < shards.chunks[z] and needs(2 * depth) <= held_bytes / 2:
        depth *= 2
    return depth if depth < shards.chunks[z] and needs(depth) < footprint(one) else None


def spooled(
    feed: Feed,
    shards: ChunkGrid,
    span: Box,
    depth: int,
    folder: Path,
    is_finished: Callable[[Index], bool],
    on_voxels: Callable[[int], None],
) -> Iterator[tuple[Index, NDArray[Any]]]:
    """The shards of `span` that are not finished, each with its voxels."""
    axes = feed.stage.axes
    # Colours that are stored together are read together.
    sides = [
        stop if letter in "yx" or (letter == "c" and tile > 1) else 1
        for letter, stop, tile in zip(axes, span.stop, feed.stage.grid.chunks, strict=True)
    ]
    slabs = ChunkGrid(span.stop, tuple(sides))
    for slab in map(slabs.box, points(slabs.covering(span))):
        boxes = {s: shards.box(s) for s in points(intersect(slab, span)) if not is_finished(s)}
        if boxes:
            yield from _through_file(feed, boxes, depth, folder, on_voxels)


def _through_file(
    feed: Feed, boxes: dict[Index, Box], depth: int, folder: Path, on_voxels: Callable[[int], None]
) -> Iterator[tuple[Index, NDArray[Any]]]:
    z = feed.stage.axes.index("z")
    first = next(iter(boxes.values()))
    cuts = [*range(first.start[z], first.stop[z], depth), first.stop[z]]
    parts: dict[Index, list[tuple[Box, int]]] = {shard: [] for shard in boxes}
    with tempfile.TemporaryFile(dir=folder) as file:
        for (start, stop), (shard, box) in itertools.product(
            itertools.pairwise(cuts), boxes.items()
        ):
            part = Box(_with(box.start, z, start), _with(box.stop, z, stop))
            voxels = np.ascontiguousarray(feed.read(part))
            parts[shard].append((part, file.tell()))
            file.write(voxels.data)
            on_voxels(part.size)
        for shard, box in boxes.items():
            feed.check_stopped()
            array = np.empty(box.shape, voxels.dtype)
            for part, position in parts[shard]:
                file.seek(position)
                content = np.frombuffer(file.read(part.size * array.itemsize), array.dtype)
                array[slices_within(part, box)] = content.reshape(part.shape)
            yield shard, array


def _with(values: Index, axis: int, value: int) -> Index:
    return (*values[:axis], value, *values[axis + 1 :])


# --- Compute shards on an engine and write them, a few at a time, each by one writer.

# A shard's voxels, their compressed copy and the level that is pooled from them.
_COPIES = 2.5
_BUFFER_SHARE = 1 / 4
# What is left beside the buffers also holds running calls, and keeps dear chunks longer.
_INPUT_SHARE = 0.7
# Beside those that are being computed, one is written and one waits for its input.
_SPARE_OPEN = 2
_MAX_OPEN = 64


@dataclass(frozen=True)
class Round:
    """Levels of an export that are written together. It can be pickled."""

    folder: Path
    layout: Layout
    levels: range

    @property
    def span(self) -> Box:
        """Of all its shards."""
        return whole(self.layout.levels[self.levels[0]].counts)

    @property
    def bytes_per_voxel(self) -> float:
        """Of all its levels, per voxel of the first."""
        levels = [self.layout.levels[number] for number in self.levels]
        return sum(level.nbytes for level in levels) / math.prod(levels[0].info.shape)

    def box(self, shard: Index) -> Box:
        return self.layout.levels[self.levels[0]].grid.box(shard)

    def bytes_on_disk(self, shard: Index) -> int:
        return bytes_on_disk(self.folder, self.layout, self.levels, shard)


class Stream:
    def __init__(self, result: Feed, round_: Round, sharers: int = 1) -> None:
        """`sharers` is how many streams may use the engine at once."""
        self._round = round_
        self._level = round_.layout.levels[number := round_.levels[0]]
        self._arrays = store_at(round_.folder, round_.layout, max(1, result.threads // sharers))
        self.feed = result
        self._save_receipts = partial(Receipts(result.pipeline).save, round_.folder)
        self._pooling = Pooling(result.pipeline.engine.backend.resources, self._level.info.dtype)
        if number:
            source = PooledSource(self._arrays, round_.layout, number, self._pooling)
            pipeline = Pipeline(source, engine=result.pipeline.engine)
            self.feed = Feed(pipeline, 0, None, result.tier, result.check_stopped)
        self.footprint = self.feed.footprint(self._level.grid)
        stage = self.feed.stage
        backend = self.feed.backend
        shard = self._level.grid.box((0,) * len(stage.axes))
        shard_bytes = int(_COPIES * shard.size * stage.dtype.itemsize)
        # Enough chunks to fill every batch, and to keep every core compressing.
        for_batches = 2 * stage.most_declared_batch / stage.covering(shard).size
        wanted = _SPARE_OPEN + math.ceil(max(for_batches, backend.settings.workers) / sharers)
        budget = backend.settings.budget_bytes / sharers
        self._window = max(1, min(wanted, _MAX_OPEN, int(budget * _BUFFER_SHARE / shard_bytes)))
        self._lent_bytes = min(self._window * shard_bytes, int(budget * _BUFFER_SHARE))
        self._held_bytes = _INPUT_SHARE * (budget - self._lent_bytes)

    def pour(
        self,
        span: Box,
        is_finished: Callable[[Index], bool],
        on_written: Callable[[Index, int], None],
        on_voxels: Callable[[int], None] = lambda _: None,
    ) -> None:
        """`on_written` gets a shard and its bytes on disk, on this thread, even as it stops."""
        if depth := layer_depth(self.feed, self._level.grid, self._held_bytes):
            self._pour_spooled(span, depth, is_finished, on_written, on_voxels)
            return
        order = swept(span, self.footprint, self._held_bytes)
        under_way: dict[Future[int], tuple[Index, Request]] = {}
        # On a worker, `is_finished` hears of a shard only a little later.
        lately: dict[Index, None] = {}
        spent = SpentInput(self.feed, self._level.grid, lambda s: s in lately or is_finished(s))

        def on_next_written(shard: Index, size_bytes: int) -> None:
            self._save_receipts()
            on_written(shard, size_bytes)
            lately[shard] = None
            if len(lately) > _MAX_OPEN:
                del lately[next(iter(lately))]
            # A viewer may come back to those chunks.
            if not self.feed.tier.is_idle:
                spent.drop_around(shard)

        shards = (shard for shard in order if not is_finished(shard))
        try:
            with (
                self.feed.backend.lending(self._lent_bytes),
                ThreadPoolExecutor(self._window, "chunkplan-writer") as writers,
            ):
                try:
                    self._keep_busy(shards, writers, under_way, on_next_written, on_voxels)
                finally:
                    for _, request in under_way.values():
                        request.cancel()
        finally:
            for future, (shard, _) in under_way.items():
                if future.done() and future.exception() is None:
                    self._save_receipts()
                    on_written(shard, future.result())

    def _pour_spooled(
        self,
        span: Box,
        depth: int,
        is_finished: Callable[[Index], bool],
        on_written: Callable[[Index, int], None],
        on_voxels: Callable[[int], None],
    ) -> None:
        grid = self._level.grid
        folder = self._round.folder
        with self.feed.backend.lending(self._lent_bytes):
            for shard, voxels in spooled(
                self.feed, grid, span, depth, folder, is_finished, on_voxels
            ):
                self._save_receipts()
                on_written(shard, self._store(shard, voxels))

    def _keep_busy(
        self,
        shards: Iterator[Index],
        writers: ThreadPoolExecutor,
        under_way: dict[Future[int], tuple[Index, Request]],
        on_written: Callable[[Index, int], None],
        on_voxels: Callable[[int], None],
    ) -> None:
        """After a failure it starts no shard, but finishes those that are open."""
        keeps = not self.feed.is_aligned(self._level.shards)
        failure = None
        trimmer = Trimmer()
        is_pooled = len(self._round.levels) > 1
        while True:
            self.feed.check_stopped()
            trimmer.trim_if_grown()
            self._save_receipts()
            has_room = failure is None and len(under_way) < self._window
            if has_room and (shard := next(shards, None)) is not None:
                request = self.feed.request(
                    self._round.box(shard), on_voxels, keeps=keeps, is_shard=True, stays=is_pooled
                )
                under_way[writers.submit(self._write, shard, request)] = shard, request
                del request
                continue
            if not under_way:
                break
            for future in wait(under_way, POLL_SECONDS, FIRST_COMPLETED).done:
                if future.exception() is None:
                    on_written(under_way[future][0], future.result())
                failure = failure or future.exception()
                del under_way[future]
        if failure is not None:
            raise failure

    def _write(self, shard: Index, request: Request) -> int:
        return self._store(shard, storable(request.result()))

    def _store(self, shard: Index, voxels: NDArray[Any]) -> int:
        numbers = self._round.levels
        levels = self._round.layout.levels
        # All are pooled before the first is written, while a GPU still has the shard.
        arrays = [voxels]
        for number in numbers[1:]:
            arrays.append(self._pooling.pooled(arrays[-1], levels[number]))
        for number, array in zip(numbers, arrays, strict=True):
            box = levels[number].grid.box(shard)
            # Labels follow their image, whose levels may leave out an odd last row.
            self._arrays.write(number, box, array[whole(box.shape).slices])
        return self._round.bytes_on_disk(shard)
