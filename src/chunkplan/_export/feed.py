"""A box of a pipeline's level, asked for in an export's own coordinates."""

from __future__ import annotations

import functools
import operator
import threading
from collections.abc import Callable
from typing import Any

import numpy as np
from numpy.typing import NDArray

from chunkplan._export.order import Footprint
from chunkplan._graph.plan import Plan, ancestry, ancestry_bytes, plan_read
from chunkplan._graph.source import Allocator
from chunkplan._graph.stage import Stage
from chunkplan._grid import Box, BoxLike, ChunkGrid, Shape
from chunkplan._grid.box import contains, intersect, slices_within, whole
from chunkplan._pipeline.pipeline import Pipeline
from chunkplan._pipeline.request import Request
from chunkplan._schedule.job import Tier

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
        self.pipeline, self.level, self.tier = pipeline, level, tier
        self.stage, self.box = pipeline._stage_for(level, box)
        self.driver, self.check_stopped = pipeline.engine._driver, check_stopped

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
        self, part: Box, on_voxels: Callable[[int], None] = lambda _: None, **options: Any
    ) -> Request:
        """Its result is only to be read. `options` are fields of the `Claim`."""
        box, device = self.placed(part), self.pipeline.engine._resources.device
        collector = _Part(self.stage, box, device.empty, on_voxels)
        return Request(self.driver, self.stage, box, collector, self.tier, **options)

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
        counts, is_aligned = (
            shards.covering(whole(shards.shape)).stop,
            self.is_aligned(shards.chunks),
        )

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
        given, box = self._stage.grid.span_box(span), self._box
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
