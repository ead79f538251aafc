"""A pipeline's stages again, computed from other blocks."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from chunkplan._devices import Chunk, Session
from chunkplan._digest import digest
from chunkplan._export.checking.seams import Cut
from chunkplan._graph.node import Builder, Node
from chunkplan._graph.op_stage import OpSetup, OpWork, setup_of
from chunkplan._graph.stage import Input, Stage
from chunkplan._graph.warp import WarpNode
from chunkplan._graph.work import Batch, Resources, Work
from chunkplan._grid import Box, ChunkGrid, Shape
from chunkplan._grid.box import hull, intersect, slices_within, whole


def can_be_wrong(stage: Stage) -> bool:
    """Whether it runs code that is not ours, and promises a result that no grid changes."""
    if not isinstance(stage.work, OpWork) or stage.overlap is not None:
        return False
    return any(step.is_opaque for step in stage.work.setup.steps)


class Recutter(Builder):
    def __init__(self, resources: Resources, cuts: Mapping[tuple[str, int], Cut]) -> None:
        """There is a cut for each stage that `can_be_wrong`, by its lineage and level."""
        super().__init__(resources)
        self._cuts = cuts

    def stage(self, node: Node, level: int, tile: Shape) -> Stage:
        if (node.lineage, level) not in self._built:
            tile = _smaller(tile) if isinstance(node, WarpNode) else tile
            stage = self.build(node, level, tile)
            self._built[node.lineage, level] = stage if stage.work.is_pooled else self._recut(stage)
        return self._built[node.lineage, level]

    def _recut(self, stage: Stage) -> Stage:
        if can_be_wrong(stage):
            return recut_stage(setup_of(stage), self._cuts[stage.lineage, stage.level])
        if type(stage.work) is not OpWork:
            return stage
        setup = stage.work.setup
        chunks = setup.steps[0].regrid.spanning(_smaller(stage.grid.chunks), stage.info.shape)
        return OpWork(replace(setup, chunks=chunks)).stage()


def _smaller(tile: Shape) -> Shape:
    return tuple(side - max(side // 4, side > 1) for side in tile)


def recut_stage(setup: OpSetup, cut: Cut) -> Stage:
    """The result of a cut's blocks, on a grid that other stages can read."""
    shifted = _ShiftedWork(setup, cut)
    # With a lineage of its own, its calls stay out of the pipeline's statistics.
    blocks = replace(shifted.stage(shifted), lineage=digest(setup.group.lineage, "shifted"))
    grid = ChunkGrid(blocks.info.shape, tuple(map(min, setup.chunks, cut.sides)))
    read = Input(blocks, _Shift(cut.lead, whole(grid.shape)))
    key, lineage = digest(blocks.key, grid.chunks), digest(blocks.lineage, "recut")
    work = RecutWork(read, grid)
    return Stage(blocks.name, key, lineage, blocks.level, blocks.info, grid, work, [read])


class _Shift(NamedTuple):
    lead: Shape
    volume: Box

    def input_box(self, box: Box) -> Box:
        return _moved(intersect(box, self.volume), self.lead)


class RecutWork(Work):
    def __init__(self, read: Input, grid: ChunkGrid) -> None:
        self.read = read
        self._grid = grid

    def run(self, batch: Batch) -> list[Chunk]:
        box = self.read.mapping.input_box(self._grid.span_box(batch.spans[0]))
        return [self.read.stage.gathering([box], batch.lookup, "edge").on_host()[0]]


class _ShiftedWork(OpWork):
    """The blocks of a cut. Its grid starts with the cut's lead, and what that holds is unused."""

    def __init__(self, setup: OpSetup, cut: Cut) -> None:
        self._is_widened = [own == 1 for own in setup.chunks]
        variant = cut.lead, len(setup.steps), self._is_widened
        super().__init__(replace(setup, chunks=cut.sides), variant)
        self._back = [-each for each in cut.lead]
        self._volume = whole(self.info.shape)
        self.grid = ChunkGrid(_moved(self._volume, cut.lead).stop, cut.sides)

    def max_region(self, *, is_view: bool) -> int:
        return 1

    def input_box(self, box: Box) -> Box:
        """What is computed for whole cells of its grid."""
        sides = self.grid.chunks
        first = Box(box.start, list(map(int.__add__, box.start, sides)))
        last = Box(list(map(int.__sub__, box.stop, sides)), box.stop)
        return hull(self._block(first), self._block(last))

    def _block(self, cell: Box) -> Box:
        cell = _moved(cell, self._back)
        # An op that took one time point or channel at a time has never met one that is padding.
        inward = [
            max(-start, 0) + min(length - stop, 0) if is_widened else 0
            for start, stop, length, is_widened in zip(
                cell.start, cell.stop, self.info.shape, self._is_widened, strict=True
            )
        ]
        cell = _moved(cell, inward)
        return cell if self.setup.group.needs_full_blocks else intersect(cell, self._volume)

    def _chunks(self, batch: Batch, session: Session) -> Sequence[Chunk]:
        boxes = [self._block(self.grid.cells(span)) for span in batch.spans]
        padded = boxes + boxes[-1:] * (batch.size - len(boxes))
        blocks, where = self._compute(padded, batch.lookup, session)
        chunks = []
        for span, box, block in zip(batch.spans, boxes, where.to_host(blocks), strict=False):
            place = _moved(self.grid.span_box(span), self._back)
            part, chunk = intersect(place, self._volume), np.zeros(place.shape, self.info.dtype)
            chunk[slices_within(part, place)] = block[slices_within(part, box)]
            chunks.append(chunk)
        return chunks


def _moved(box: Box, by: Sequence[int]) -> Box:
    return Box(*(list(map(int.__add__, end, by)) for end in (box.start, box.stop)))
