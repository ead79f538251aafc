"""Compute shards on an engine and write them, a few at a time, each by one writer."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator
from concurrent.futures import FIRST_COMPLETED, Future, ThreadPoolExecutor, wait
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

from numpy.typing import NDArray

from chunkplan._export.feed import POLL_SECONDS, Feed, storable
from chunkplan._export.layout import Layout
from chunkplan._export.order import swept
from chunkplan._export.pooling import PooledSource, Pooling
from chunkplan._export.receipts import Receipts
from chunkplan._export.spent import SpentInput
from chunkplan._export.spool import layer_depth, spooled
from chunkplan._export.store import bytes_on_disk, store_at
from chunkplan._grid import Box, Index
from chunkplan._grid.box import whole
from chunkplan._pipeline.pipeline import Pipeline
from chunkplan._pipeline.request import Request
from chunkplan._pipeline.trimming import Trimmer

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
        self._round, self._level = round_, round_.layout.levels[number := round_.levels[0]]
        self._arrays = store_at(round_.folder, round_.layout, max(1, result.threads // sharers))
        self.feed = result
        self._save_receipts = partial(Receipts(result.pipeline).save, round_.folder)
        self._pooling = Pooling(result.pipeline.engine._resources, self._level.info.dtype)
        if number:
            source = PooledSource(self._arrays, round_.layout, number, self._pooling)
            pipeline = Pipeline(source, engine=result.pipeline.engine)
            self.feed = Feed(pipeline, 0, None, result.tier, result.check_stopped)
        self.footprint = self.feed.footprint(self._level.grid)
        stage, driver = self.feed.stage, self.feed.driver
        shard = self._level.grid.box((0,) * len(stage.axes))
        shard_bytes = int(_COPIES * shard.size * stage.dtype.itemsize)
        # Enough chunks to fill every batch, and to keep every core compressing.
        for_batches = 2 * stage.most_declared_batch / stage.covering(shard).size
        wanted = _SPARE_OPEN + math.ceil(max(for_batches, driver.workers) / sharers)
        budget = driver.budget_bytes / sharers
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
                self.feed.driver.lending(self._lent_bytes),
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
        grid, folder = self._level.grid, self._round.folder
        with self.feed.driver.lending(self._lent_bytes):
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
        keeps, failure = not self.feed.is_aligned(self._level.shards), None
        trimmer, is_pooled = Trimmer(), len(self._round.levels) > 1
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
        numbers, levels = self._round.levels, self._round.layout.levels
        # All are pooled before the first is written, while a GPU still has the shard.
        arrays = [voxels]
        for number in numbers[1:]:
            arrays.append(self._pooling.pooled(arrays[-1], levels[number]))
        for number, array in zip(numbers, arrays, strict=True):
            box = levels[number].grid.box(shard)
            # Labels follow their image, whose levels may leave out an odd last row.
            self._arrays.write(number, box, array[whole(box.shape).slices])
        return self._round.bytes_on_disk(shard)
