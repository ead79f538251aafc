"""An op with `overlap`: a stage of its blocks, and one that blends them."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import numpy as np
from numpy.typing import NDArray

from chunkplan._devices import Array, Chunk, Session, on_host
from chunkplan._digest import digest
from chunkplan._errors import InputError
from chunkplan._graph import tiling
from chunkplan._graph.limits import check_halo
from chunkplan._graph.mapping import Halo
from chunkplan._graph.node import Builder, Node, Settings
from chunkplan._graph.op import Op
from chunkplan._graph.op_node import OpNode
from chunkplan._graph.op_stage import OpSetup, OpWork
from chunkplan._graph.stage import Input, Stage
from chunkplan._graph.work import Batch, Work
from chunkplan._grid import ArrayInfo, Box, Index, Shape
from chunkplan._grid.box import at, grow, intersect, points, slices_within, whole
from chunkplan._grid.info import whole_per_axis

# Of a block that takes its shape from storage, which may keep whole planes.
_MOST_SIDE = 256
# Enough that Python's part in a call does not show.
_BLEND_CALL_BYTES = 2 * 2**20


class BlocksNode(OpNode):
    def __init__(self, upstream: Node, ops: Sequence[Op], settings: Settings) -> None:
        super().__init__(upstream, ops, settings)
        self.name = f"blocks:{self.name}"
        if (kind := self.info(0).kind) != "image":
            raise InputError(
                f"{self.group.name} sets overlap, but gives a {kind}, and labels cannot be "
                "blended; drop the overlap, or declare an image and threshold it afterwards"
            )
        self.overlap_at(0)

    def overlap_at(self, level: int) -> Shape:
        step = self.steps_at(level)[-1]
        overlap = whole_per_axis(step.op.overlap, step.gives.axes, 0, f"{step.op.name}'s overlap")
        check_halo(overlap, step.op.name, "overlap")
        return step.regrid.spanning(overlap, (0,) * len(overlap))

    def _fixed_chunks(self, level: int) -> Shape:
        """The result depends on them, so they follow neither the request nor the budget."""
        if (chunks := super()._fixed_chunks(level)) is not None:
            return chunks
        (root, stored), steps = self.root_at(level), self.steps_at(level)
        storage = self._like_storage(level, root.info(stored).chunks)
        sides = tiling.coarsened(
            tuple(min(s, _MOST_SIDE) for s in storage), steps[0].regrid.factors
        )
        sides = tuple(map(max, sides, (2 * each for each in self.overlap_at(level))))
        return tuple(map(min, sides, steps[-1].gives.shape))

    def _stage(self, setup: OpSetup) -> Stage:
        overlap = self.overlap_at(setup.level)
        return replace(BlocksWork(setup, None, overlap).stage(), name=self.name, overlap=overlap)


class BlocksWork(OpWork):
    def max_region(self, *, is_view: bool) -> int:
        return 1

    def _split(
        self, blocks: Array, boxes: Sequence[Box], batch: Batch, session: Session
    ) -> Sequence[Chunk]:
        """What a block has outside the volume is dropped."""
        grown = [grow(box, self._overlap) for box in boxes]
        kept = [intersect(box, whole(self.info.shape)) for box in grown]
        if all(a.start == b.start for a, b in zip(grown, kept, strict=True)):
            return super()._split(blocks, kept, batch, session)
        chunks: list[Chunk] = []
        for i, (box, part) in enumerate(zip(grown, kept, strict=True)):
            block = blocks[(slice(i, i + 1), *slices_within(part, box))]
            chunks += session.split(
                block, [part.shape], is_ours=False, to_host=batch.to_host, stays=batch.stays
            )
        return chunks


class BlendNode(Node):
    def __init__(self, blocks: BlocksNode) -> None:
        super().__init__()
        self.name, self.lineage = blocks.group.name, digest(blocks.lineage, "blend")
        self.inputs, self.num_levels = (blocks,), blocks.num_levels

    def info(self, level: int) -> ArrayInfo:
        return self.inputs[0].info(level)

    def build(self, level: int, tile: Shape, builder: Builder) -> Stage:
        blocks = builder.stage(self.inputs[0], level, tile)
        assert blocks.overlap is not None
        # A block reaches a chunk if that chunk, grown as blocks are, reaches the block's cell.
        reads = [Input(blocks, Halo(blocks.overlap))]
        key, work = digest(blocks.key, "blend"), BlendWork(blocks, blocks.overlap)
        return Stage(self.name, key, self.lineage, level, blocks.info, blocks.grid, work, reads)


class BlendWork(Work):
    chooses_batch = True

    def __init__(self, blocks: Stage, overlap: Shape) -> None:
        self._blocks = blocks
        self._overlap = overlap
        self.grid = blocks.grid
        self.dtype = blocks.dtype
        self._sums = np.promote_types(self.dtype, np.float64)
        self.block_bytes = 2 * math.prod(self.grid.chunks) * self._sums.itemsize

    @property
    def batch(self) -> int:
        return max(1, _BLEND_CALL_BYTES // self.block_bytes)

    def run(self, batch: Batch) -> list[Chunk]:
        with np.errstate(invalid="ignore", over="ignore"):
            return [self._blended(chunk, batch) for chunk in batch.chunks]

    def _blended(self, chunk: Index, batch: Batch) -> NDArray[Any]:
        box = self.grid.box(chunk)
        span = self.grid.covering(intersect(grow(box, self._overlap), whole(self.grid.shape)))
        shares = [self._shares(axis, box, span) for axis in range(len(chunk))]
        total = np.zeros(box.shape, self._sums)
        # Always in the same order, so that sums round alike.
        for index in points(span):
            ((reach, block),) = batch.lookup(self._blocks.key, at(index))
            place = slices_within(part := intersect(reach, box), box)
            *outer, inner = np.ix_(
                *(s[i][own] for s, i, own in zip(shares, index, place, strict=True))
            )
            weighted = on_host(block)[slices_within(part, reach)] * inner
            weighted *= math.prod(outer)
            total[place] += weighted
        if self.dtype.kind in "iu":
            # As a float, the greatest 64-bit integer rounds up to one that would wrap.
            limits = np.iinfo(self.dtype)
            total = total.clip(limits.min, math.nextafter(limits.max, 0))
        return (np.rint(total) if self.dtype.kind in "biu" else total).astype(self.dtype)

    def _shares(self, axis: int, box: Box, span: Box) -> dict[int, NDArray[Any]]:
        """Each block's weights along `box`. They fall to zero across twice the overlap."""
        side, overlap = self.grid.chunks[axis], self._overlap[axis]
        blocks = np.arange(span.start[axis], span.stop[axis])
        centres = np.arange(box.start[axis], box.stop[axis]) + 0.5 - blocks[:, None] * side
        depths = np.minimum(centres, side - centres) + overlap
        weights = np.clip(depths, 0, max(2 * overlap, 0.5))
        return dict(zip(blocks.tolist(), weights / weights.sum(axis=0), strict=True))
