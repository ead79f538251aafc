"""A box of a pipeline's level, asked for in an export's own coordinates."""

from __future__ import annotations

import functools
import operator
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from chunkplan._export.order import Footprint
from chunkplan._graph.plan import Plan, ancestry, ancestry_bytes, plan_read
from chunkplan._graph.stage import Stage
from chunkplan._grid import Box, BoxLike, ChunkGrid, ChunkSet, Index, Shape
from chunkplan._grid.box import intersect, whole
from chunkplan._pipeline.pipeline import Pipeline
from chunkplan._pipeline.request import Mosaic, Request
from chunkplan._schedule.work import Tier

POLL_SECONDS = 0.1
# Wider tiles are for a budget of this many times what the workers' calls would take.
_ROOM = 16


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
        self.pipeline, self.level, self.tier = pipeline, level, tier
        self.stage, self.box = pipeline._stage_for(level, box)
        self.driver, self.check_stopped = pipeline.engine._driver, check_stopped
        # Behind the screen, calls had better be short.
        if not tier.is_idle:
            self.stage = self._widened()

    def _widened(self) -> Stage:
        """Less of a wider tile is halo. Built-in ops give the same bits on any."""
        usual, pipeline = self.stage, self.pipeline
        if not all(each.chooses_batch for each in usual.upstream if each.inputs):
            return usual
        # Off the grid, more of a wider tile would fall outside each shard.
        if any(map(operator.mod, self.box.start, usual.grid.chunks)):
            return usual
        with self.driver.inspect() as state:
            if any(state.held(each) for each in usual.upstream if each.inputs):
                return usual
        sides = zip(usual.axes, usual.grid.chunks, self.box.shape, strict=True)
        tile = tuple(2 * side if a in "yx" and n >= 4 * side else side for a, side, n in sides)
        wide = pipeline._node.stage(self.level, tile, pipeline.engine._resources)
        is_roomy = wide.least_call_bytes * self.driver.workers * _ROOM <= self.driver.budget_bytes
        # To fit large storage chunks, it may have been shrunk instead.
        is_wider = all(map(operator.ge, wide.grid.chunks, usual.grid.chunks))
        return wide if is_roomy and is_wider else usual

    @property
    def threads(self) -> int:
        """For compressing. The scheduler cannot hold that back, so the screen keeps some cores."""
        return max(1, self.driver.workers // (2 if self.tier.is_idle else 1))

    def plan(self) -> Plan:
        with self.driver.inspect() as state:
            return plan_read(self.stage, self.box, state, self.pipeline._node.names)

    def placed(self, part: Box) -> Box:
        """In the pipeline's voxels."""
        return Box(
            *(list(map(operator.add, end, self.box.start)) for end in (part.start, part.stop))
        )

    def request(
        self, part: Box, on_voxels: Callable[[int], None] | None = None, *, keeps: bool = True
    ) -> Request:
        box = self.placed(part)
        mosaic = _Counting(self.stage, box, on_voxels) if on_voxels else Mosaic(self.stage, box)
        return Request(self.driver, self.stage, box, mosaic, self.tier, keeps=keeps)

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

    def forget_input(self, part: Box, waiting: Sequence[Box]) -> None:
        """Drop the stored chunks of `part` that none of the `waiting` parts is made from."""
        kept = [self._stored_spans(each) for each in waiting]
        for key, span in self._stored_spans(part).items():
            spent = ChunkSet.of_spans([span]).without(ChunkSet.of_spans(k[key] for k in kept))
            self.driver.forget(key, list(spent))

    def _stored_spans(self, part: Box) -> dict[str, Box]:
        spans = ancestry(self.stage, self.stage.covering(self.placed(part)))
        return {stage.key: span for stage, span in spans if not stage.inputs}

    def is_aligned(self, shards: Shape) -> bool:
        """Whether each of the stage's chunks lies in one shard."""
        sides = zip(self.box.start, self.box.shape, shards, self.stage.grid.chunks, strict=True)
        return all(n <= side or not (at % chunk or side % chunk) for at, n, side, chunk in sides)

    def footprint(self, shards: ChunkGrid) -> Footprint:
        counts, is_aligned = (
            shards.covering(whole(shards.shape)).stop,
            self.is_aligned(shards.chunks),
        )

        @functools.cache
        def of(shape: Shape) -> int:
            # Away from the volume's edge where it can be, so that it has both of its halos.
            first = [min(1, n - side) for n, side in zip(counts, shape, strict=True)]
            part = shards.span_box(Box(first, list(map(operator.add, first, shape))))
            span = self.stage.covering(self.placed(part))
            unheld = is_aligned * span.size * self.stage.full_chunk_bytes
            return max(ancestry_bytes(self.stage, span) - unheld, 1)

        return of


def storable(voxels: NDArray[Any]) -> NDArray[Any]:
    return voxels.view(np.uint8) if voxels.dtype.kind == "b" else voxels


class _Counting(Mosaic):
    def __init__(self, stage: Stage, box: Box, on_voxels: Callable[[int], None]) -> None:
        super().__init__(stage, box)
        self._on_voxels = on_voxels

    def take(self, index: Index, chunk: NDArray[Any]) -> None:
        super().take(index, chunk)
        self._on_voxels(intersect(self._grid.box(index), self._box).size)
