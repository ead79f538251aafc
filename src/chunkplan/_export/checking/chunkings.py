"""A pipeline's own chunking of a box, and those that it is compared with."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from functools import partial
from typing import Any

from numpy.typing import NDArray

from chunkplan._errors import ChunkError
from chunkplan._export.checking.differences import Differences, Reader, compare, piece_for
from chunkplan._export.checking.recut import Recutter, RecutWork, can_be_wrong
from chunkplan._export.checking.regions import regions_behind
from chunkplan._export.checking.seams import Cut, cut_for
from chunkplan._graph.blend import BlocksNode
from chunkplan._graph.op_node import OpNode
from chunkplan._graph.op_stage import setup_of
from chunkplan._graph.stage import Stage
from chunkplan._grid import Box
from chunkplan._pipeline.pipeline import Pipeline
from chunkplan._pipeline.request import Mosaic, Request


class Chunkings:
    def __init__(self, frozen: Pipeline, own: Stage, level: int, box: Box) -> None:
        self._node, self._engine, self.own = frozen._node, frozen.engine, own
        self.suspects = [stage for stage in own.upstream if can_be_wrong(stage)]
        """First to output."""
        regions = regions_behind(own, box, self.read, with_halo=False) if self.suspects else {}
        nodes = {node.lineage: node for node in self._node.upstream}
        back, forth = (
            {
                (stage.lineage, stage.level): cut_for(
                    stage, regions[stage.key], nodes[stage.lineage].info(0).shape, leans_back=leans
                )
                for stage in self.suspects
            }
            for leans in (True, False)
        )
        self._cuts = [back] if back == forth else [back, forth]
        self.others = [
            Recutter(self._engine._resources, cuts).stage(self._node, level, own.grid.chunks)
            for cuts in self._cuts
        ]

    def cuts_of(self, stage: Stage) -> list[Cut]:
        return [cuts[stage.lineage, stage.level] for cuts in self._cuts]

    def read(self, stage: Stage, box: Box) -> NDArray[Any]:
        if isinstance(stage.work, RecutWork):
            # Its own chunks would take in blocks that the box does not touch.
            blocks, shift = stage.work.read
            return self.read(blocks, shift.input_box(box))
        return Request(self._engine._driver, stage, box, Mosaic(stage, box))._wait()

    def compare(
        self, first: Stage | Reader, others: Sequence[Stage], box: Box, tolerance: float = 0.0
    ) -> Differences:
        like = first if isinstance(first, Stage) else self.own
        piece = piece_for(like.grid.chunks, box, like.dtype, self._engine._resources.budget_bytes)
        reader = partial(self.read, first) if isinstance(first, Stage) else first
        again = [partial(self._read_again, stage) for stage in others]
        return compare([reader, *again], box, piece, tolerance)

    def unchecked(self) -> Iterator[str]:
        for stage in self.suspects:
            names = " and ".join(step.op.name for step in setup_of(stage).steps if step.is_opaque)
            yield from (f"{names} {each}" for each in self.cuts_of(stage)[0].unchecked)
        for node in self._node.upstream:
            if isinstance(node, BlocksNode):
                yield f"{node.group.name}, which has overlap and so keeps its block grid"
            if isinstance(node, OpNode):
                yield from (
                    f"the pipeline {field}, which {op.name} reads for itself"
                    for op in node.group.ops
                    for field in node.settings.others_of(op)
                    if field not in op._inputs
                )

    def _read_again(self, stage: Stage, box: Box) -> NDArray[Any]:
        try:
            return self.read(stage, box)
        except ChunkError as error:
            hint = (
                ". An op that takes only one shape must set block, and one that needs all "
                "channels mixes_channels"
            )
            raise ChunkError(
                f"under a second chunking, {error}{hint * bool(self.suspects)}"
            ) from error
