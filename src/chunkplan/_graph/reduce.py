"""A stage that ends in a reduction. Each of its chunks is a partial result."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Sequence
from typing import Any

from chunkplan._devices import Chunk, Session
from chunkplan._digest import digest
from chunkplan._graph.chain import Chain
from chunkplan._graph.kernel_op import KernelOp, Site
from chunkplan._graph.node import Node, Settings
from chunkplan._graph.op_node import OpNode
from chunkplan._graph.op_stage import OpStage, Work
from chunkplan._graph.stage import Batch
from chunkplan._grid import Box, Index, Shape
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

    def _stage(self, work: Work) -> OpStage:
        return ReduceStage(work, self._box)


class ReduceStage(OpStage):
    is_cached = False

    def __init__(self, work: Work, box: Box) -> None:
        super().__init__(work)
        last = work.steps[-1]
        assert isinstance(last, Chain)
        self._box, self.key = box, digest(self.key, box)
        self.full_chunk_bytes = last.program.bins * self.dtype.itemsize

    def chunk_bytes(self, chunk: Index) -> int:
        return self.full_chunk_bytes

    @property
    def buckets(self) -> Shape:
        return ()

    def reads(self, chunk: Index) -> tuple[Box, ...]:
        """Only for its part of the box, which may be far smaller than a chunk."""
        return self._reads_for(intersect(self.grid.box(chunk), self._box))

    def _chunks(self, batch: Batch, session: Session) -> Sequence[Chunk]:
        # Padding would be counted, so only parts of one shape go together.
        alike: dict[Shape, dict[Index, Box]] = defaultdict(dict)
        for chunk in batch.chunks:
            part = intersect(self.grid.box(chunk), self._box)
            alike[part.shape][chunk] = part
        partials: dict[Index, Chunk] = {}
        for parts in alike.values():
            bins = session.to_host(self._compute(list(parts.values()), batch, session)[0])
            partials.update(zip(parts, (each.copy() for each in bins), strict=True))
        return [partials[chunk] for chunk in batch.chunks]
