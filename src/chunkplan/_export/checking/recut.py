"""A pipeline's stages again, computed from other blocks."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import TypeGuard

import numpy as np

from chunkplan._devices import Chunk, Gathering, Session
from chunkplan._digest import digest
from chunkplan._export.checking.seams import Cut
from chunkplan._graph.blend import BlocksStage
from chunkplan._graph.node import Builder, Node
from chunkplan._graph.op_stage import OpStage, Work
from chunkplan._graph.reading import pieces_of
from chunkplan._graph.stage import Batch, Resources, Stage
from chunkplan._graph.warp import WarpNode
from chunkplan._grid import Box, ChunkGrid, Index, Shape
from chunkplan._grid.box import intersect, slices_within, whole


def can_be_wrong(stage: Stage) -> TypeGuard[OpStage]:
    """Whether it runs code that is not ours, and promises a result that no grid changes."""
    if not isinstance(stage, OpStage) or isinstance(stage, BlocksStage):
        return False
    return any(step.is_opaque for step in stage.work.steps)


class Recutter(Builder):
    def __init__(self, resources: Resources, cuts: Mapping[tuple[str, int], Cut]) -> None:
        """There is a cut for each stage that `can_be_wrong`, by its lineage and level."""
        super().__init__(resources)
        self._cuts = cuts

    def stage(self, node: Node, level: int, tile: Shape) -> Stage:
        if (node.lineage, level) not in self._built:
            tile = _smaller(tile) if isinstance(node, WarpNode) else tile
            stage = node.build(level, tile, self)
            # A pyramid passes on the stage that it is pooled from.
            is_own = stage.lineage == node.lineage and not stage.is_pooled
            self._built[node.lineage, level] = self._recut(stage) if is_own else stage
        return self._built[node.lineage, level]

    def _recut(self, stage: Stage) -> Stage:
        if can_be_wrong(stage):
            return RecutStage(stage.work, self._cuts[stage.lineage, stage.level])
        if type(stage) is not OpStage:
            return stage
        chunks = stage.work.steps[0].regrid.spanning(_smaller(stage.grid.chunks), stage.info.shape)
        return OpStage(replace(stage.work, chunks=chunks))


def _smaller(tile: Shape) -> Shape:
    return tuple(side - max(side // 4, side > 1) for side in tile)


class ShiftedStage(OpStage):
    """The blocks of a cut. Its grid starts with the cut's lead, and what that holds is unused."""

    def __init__(self, work: Work, cut: Cut) -> None:
        super().__init__(replace(work, chunks=cut.sides))
        self._lead, self._volume = cut.lead, whole(self.info.shape)
        self.is_one_to_one = False
        self._is_widened = [own == 1 for own in work.chunks]
        self.grid = ChunkGrid(self.shifted(self._volume).stop, cut.sides)
        self.key = digest(self.key, cut.lead, len(work.steps), self._is_widened)

    def shifted(self, box: Box) -> Box:
        """Where a box of the volume is in its grid."""
        return _moved(box, self._lead)

    def reads(self, chunk: Index) -> tuple[Box, ...]:
        return self._reads_for(self._block(chunk))

    def _unshifted(self, box: Box) -> Box:
        return _moved(box, [-each for each in self._lead])

    def _block(self, chunk: Index) -> Box:
        cell = self._unshifted(self.grid.cell(chunk))
        # An op that took one time point or channel at a time has never met one that is padding.
        inward = [
            max(-start, 0) + min(length - stop, 0) if is_widened else 0
            for start, stop, length, is_widened in zip(
                cell.start, cell.stop, self.info.shape, self._is_widened, strict=True
            )
        ]
        cell = _moved(cell, inward)
        return cell if self._group.needs_full_blocks else intersect(cell, self._volume)

    def _chunks(self, batch: Batch, session: Session) -> Sequence[Chunk]:
        boxes = list(map(self._block, batch.chunks))
        blocks, where = self._compute(
            boxes + boxes[-1:] * (batch.size - len(boxes)), batch, session
        )
        chunks = []
        for index, box, block in zip(batch.chunks, boxes, where.to_host(blocks), strict=False):
            place = self._unshifted(self.grid.box(index))
            part, chunk = intersect(place, self._volume), np.zeros(place.shape, self.dtype)
            chunk[slices_within(part, place)] = block[slices_within(part, box)]
            chunks.append(chunk)
        return chunks


class RecutStage(Stage):
    """The result of a cut's blocks, on a grid that other stages can read."""

    batch = 1

    def __init__(self, work: Work, cut: Cut) -> None:
        self.blocks = blocks = ShiftedStage(work, cut)
        self.name, self.level, self.info = blocks.name, blocks.level, blocks.info
        self.lineage = self.slot_key = digest(blocks.lineage, "recut")
        self.grid = ChunkGrid(self.info.shape, tuple(map(min, work.chunks, cut.sides)))
        self.key, self.inputs = digest(blocks.key, self.grid.chunks), (blocks,)
        self.most_inputs = blocks.grid.most_touched(self.grid.chunks)

    def reads(self, chunk: Index) -> tuple[Box, ...]:
        return (self.blocks.shifted(self.grid.box(chunk)),)

    def run(self, batch: Batch) -> list[Chunk]:
        (box,) = self.reads(batch.chunks[0])
        pieces = pieces_of(self.blocks, batch.lookup)
        return [
            Gathering(
                [box], self.blocks.grid.shape, pieces, "edge", box.shape, self.dtype
            ).on_host()
        ]


def _moved(box: Box, by: Sequence[int]) -> Box:
    return Box(*(list(map(int.__add__, end, by)) for end in (box.start, box.stop)))
