"""An op with `overlap`: a stage of its blocks, and one that blends them."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from chunkplan._devices import Array, Chunk, Piece, Session, gpus_have
from chunkplan._devices.blending import Blending
from chunkplan._digest import digest
from chunkplan._errors import InputError
from chunkplan._graph import tiling
from chunkplan._graph.device_work import RoutineWork
from chunkplan._graph.limits import check_halo
from chunkplan._graph.mapping import Halo
from chunkplan._graph.node import Builder, Node, Settings
from chunkplan._graph.op import Op
from chunkplan._graph.op_node import OpNode
from chunkplan._graph.op_stage import OpSetup, OpWork
from chunkplan._graph.stage import Input, Stage
from chunkplan._graph.work import Batch, Resources
from chunkplan._grid import ArrayInfo, Box, Index, Shape
from chunkplan._grid.box import at, grow, intersect, slices_within, whole
from chunkplan._grid.info import whole_per_axis

# Of a block that takes its shape from storage, which may keep whole planes.
_MAX_SIDE = 256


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
        sides = tiling.coarsened(tuple(min(s, _MAX_SIDE) for s in storage), steps[0].regrid.factors)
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
        key = digest(blocks.key, "blend")
        work = BlendWork(key, self.name, blocks, blocks.overlap, builder.resources)
        return Stage(self.name, key, self.lineage, level, blocks.info, blocks.grid, work, reads)


class BlendWork(RoutineWork):
    _routine: Blending
    chooses_batch = True

    def __init__(
        self, key: str, name: str, blocks: Stage, overlap: Shape, resources: Resources
    ) -> None:
        super().__init__(key, name, resources, [gpus_have(blocks.dtype)])
        self._blocks_key = blocks.key
        self._routine = Blending(blocks.grid, overlap, blocks.dtype)
        voxels = math.prod(blocks.grid.chunks)
        self.chunk_bytes = voxels * blocks.dtype.itemsize
        # The sums, and one block's terms.
        self.block_bytes = 2 * voxels * np.promote_types(blocks.dtype, np.float64).itemsize

    def _chunks(self, batch: Batch, session: Session) -> Sequence[Chunk]:
        def block_at(index: Index) -> Piece:
            (block,) = batch.lookup(self._blocks_key, at(index))
            return block

        return self._routine.run(
            session, batch.chunks, block_at, to_host=batch.to_host, stays=batch.stays
        )
