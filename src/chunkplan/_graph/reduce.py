"""A stage that ends in a reduction. Each of its jobs gives a partial result."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Sequence
from typing import Any

from chunkplan._devices import Chunk, Session
from chunkplan._graph.chain import Chain
from chunkplan._graph.detail import Detail
from chunkplan._graph.kernel_op import KernelOp, Site
from chunkplan._graph.keys import fresh_token
from chunkplan._graph.mapping import Within
from chunkplan._graph.node import Node, Settings
from chunkplan._graph.op_node import OpNode
from chunkplan._graph.op_stage import OpSetup, OpWork
from chunkplan._graph.stage import Stage
from chunkplan._graph.work import Batch
from chunkplan._grid import Box, Shape
from chunkplan._grid.box import intersect
from chunkplan._kernels.image import Image
from chunkplan._kernels.library.reductions import Reduction


class Reduce(KernelOp):
    reduction: Reduction

    def _image(self, source: Image, site: Site) -> Image:
        return self.reduction.image(source)


class ReduceNode(OpNode):
    def __init__(
        self, output: Node, reduction: Reduction, box: Box, settings: Settings, *, joins: bool
    ) -> None:
        """If it `joins` the output's stage, that stage's result is never stored."""
        ops: list[Any] = [Reduce(reduction=reduction)]
        if joins and isinstance(output, OpNode) and output.is_open:
            ops, settings, output = [*output.group.ops, *ops], output.settings, output.inputs[0]
        super().__init__(output, ops, settings)
        self._box = box

    def _detail(self, level: int) -> Detail:
        """It reduces the level as it is, pooled or not."""
        return Detail.ROUGH

    def _stage(self, setup: OpSetup) -> Stage:
        # It reads only for the box, which may be far smaller than a chunk.
        return ReduceWork(setup, self._box).stage(Within(self._box))


class ReduceWork(OpWork):
    def __init__(self, setup: OpSetup, box: Box) -> None:
        # No two requests share a job: one could want only part of the other's region.
        super().__init__(setup, fresh_token())
        last = setup.steps[-1]
        assert isinstance(last, Chain)
        self._box = box
        self.summary_bytes = self.chunk_bytes = last.program.bins * self.info.dtype.itemsize

    @property
    def buckets(self) -> Shape:
        return ()

    def max_region(self, *, is_view: bool) -> int:
        return 1 if self.is_blockwise else super().max_region(is_view=is_view)

    def _chunks(self, batch: Batch, session: Session) -> Sequence[Chunk]:
        # Padding would be counted, so only parts of one shape go together.
        alike: dict[Shape, dict[Box, Box]] = defaultdict(dict)
        for span in batch.spans:
            part = intersect(self.grid.span_box(span), self._box)
            alike[part.shape][span] = part
        partials: dict[Box, Chunk] = {}
        for parts in alike.values():
            bins = session.to_host(self._compute(list(parts.values()), batch.lookup, session)[0])
            partials.update(zip(parts, (each.copy() for each in bins), strict=True))
        return [partials[span] for span in batch.spans]
