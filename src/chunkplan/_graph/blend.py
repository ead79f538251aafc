"""An op with `overlap`: a stage of its blocks, and one that blends them."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from chunkplan._devices import Chunk, on_host
from chunkplan._digest import digest
from chunkplan._errors import InputError
from chunkplan._graph import tiling
from chunkplan._graph.limits import check_halo
from chunkplan._graph.node import Builder, Node, Settings
from chunkplan._graph.op import Op
from chunkplan._graph.op_node import OpNode
from chunkplan._graph.op_stage import OpStage, Work
from chunkplan._graph.stage import Batch, Stage
from chunkplan._grid import ArrayInfo, Box, Index, Shape
from chunkplan._grid.box import grow, intersect, points, slices_within, whole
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

    def _stage(self, work: Work) -> OpStage:
        return BlocksStage(work, self.overlap_at(work.level))


class BlocksStage(OpStage):
    def __init__(self, work: Work, overlap: Shape) -> None:
        super().__init__(work, overlap)
        self.name, self.overlap = f"blocks:{self.name}", overlap
        self.full_chunk_bytes = self.chunk_bytes((0,) * len(overlap))

    def chunk_bytes(self, chunk: Index) -> int:
        return grow(self.grid.box(chunk), self.overlap).size * self.dtype.itemsize

    def span_bytes(self, span: Box) -> int:
        sides = zip(self.grid.span_box(span).shape, span.shape, self.overlap, strict=True)
        return math.prod(side + 2 * n * overlap for side, n, overlap in sides) * self.dtype.itemsize


class BlendNode(Node):
    def __init__(self, blocks: BlocksNode) -> None:
        super().__init__()
        self.name, self.lineage = blocks.group.name, digest(blocks.lineage, "blend")
        self.inputs, self.num_levels = (blocks,), blocks.num_levels

    def info(self, level: int) -> ArrayInfo:
        return self.inputs[0].info(level)

    def build(self, level: int, tile: Shape, builder: Builder) -> Stage:
        blocks = builder.stage(self.inputs[0], level, tile)
        assert isinstance(blocks, BlocksStage)
        return BlendStage(self, blocks)


class BlendStage(Stage):
    chooses_batch = True

    def __init__(self, node: BlendNode, blocks: BlocksStage) -> None:
        self.name, self.lineage, self.slot_key = node.name, node.lineage, node.lineage
        self.key, self.inputs = digest(blocks.key, "blend"), (blocks,)
        self.level, self.grid, self.info = blocks.level, blocks.grid, blocks.info
        self._overlap, self._sums = blocks.overlap, np.promote_types(self.dtype, np.float64)
        self.most_inputs = math.prod(
            1 + 2 * -(-overlap // side)
            for overlap, side in zip(self._overlap, self.grid.chunks, strict=True)
        )
        self.work_bytes = 2 * math.prod(self.grid.chunks) * self._sums.itemsize

    @property
    def batch(self) -> int:
        return max(1, _BLEND_CALL_BYTES // self.work_bytes)

    def reads(self, chunk: Index) -> tuple[Box, ...]:
        # A block reaches this chunk if this chunk, grown as blocks are, reaches its cell.
        return (intersect(grow(self.grid.box(chunk), self._overlap), whole(self.grid.shape)),)

    def run(self, batch: Batch) -> list[Chunk]:
        with np.errstate(invalid="ignore", over="ignore"):
            return [self._blended(chunk, batch) for chunk in batch.chunks]

    def _blended(self, chunk: Index, batch: Batch) -> NDArray[Any]:
        box, span = self.grid.box(chunk), self.grid.covering(self.reads(chunk)[0])
        shares = [self._shares(axis, box, span) for axis in range(len(chunk))]
        total = np.zeros(box.shape, self._sums)
        # Always in the same order, so that sums round alike.
        for index in points(span):
            reach = grow(self.grid.box(index), self._overlap)
            place = slices_within(part := intersect(reach, box), box)
            *outer, inner = np.ix_(
                *(s[i][at] for s, i, at in zip(shares, index, place, strict=True))
            )
            block = on_host(batch.lookup(self.inputs[0].key, index))
            weighted = block[slices_within(part, reach)] * inner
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
