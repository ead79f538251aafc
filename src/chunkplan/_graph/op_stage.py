"""A stage of consecutive ops that share one padded read."""

from __future__ import annotations

import math
import sys
import time
from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any, NamedTuple

from numpy.typing import NDArray

from chunkplan._devices import (
    CPU,
    Array,
    Borders,
    Chunk,
    Device,
    Gathering,
    Session,
)
from chunkplan._digest import digest
from chunkplan._graph.chain import Chain
from chunkplan._graph.device_work import DeviceWork, device_key
from chunkplan._graph.group import OpGroup
from chunkplan._graph.keys import op_key
from chunkplan._graph.mapping import Chained, Mapping
from chunkplan._graph.regrid import Regrid
from chunkplan._graph.stage import Input, Stage
from chunkplan._graph.step import Step, block_work_bytes, total_halo
from chunkplan._graph.user_kernel import FormulaOp
from chunkplan._graph.work import Batch, Lookup, Overdue, Resources
from chunkplan._grid import Box, ChunkGrid, Shape
from chunkplan._grid.box import grow, grow_all, slices_within, whole

# On the CPU a view is painted in regions of this size, as their inputs arrive.
_VIEW_REGION_VOXELS = 512 * 512
# A region that goes block by block starts no further block after this long.
_OVERDUE_SECONDS = 0.05


@dataclass(frozen=True)
class OpSetup:
    """What a stage of ops is made of."""

    group: OpGroup
    steps: Sequence[Step]
    sources: Sequence[Stage]
    """The first step's input, and then the others of each step."""
    level: int
    chunks: Shape
    resources: Resources


class Operand(NamedTuple):
    """An input of a step and its mapping, with the halo that the steps from there on need."""

    stage: Stage
    regrid: Regrid
    halo: Shape

    def input_box(self, box: Box) -> Box:
        return self.regrid.input_box(grow(box, self.halo) if any(self.halo) else box)


class OpWork(DeviceWork):
    def __init__(
        self, setup: OpSetup, variant: object = None, overlap: Shape | None = None
    ) -> None:
        """`variant` goes into the key. With `overlap`, blocks reach that far past their cells."""
        group, steps, chunks = setup.group, setup.steps, setup.chunks
        self.setup = setup
        self.info = steps[-1].gives
        self.grid = ChunkGrid(self.info.shape, chunks)
        self._overlap = overlap or (0,) * len(chunks)
        self._halo = tuple(map(int.__add__, total_halo(steps), self._overlap))
        self._chains = [step for step in steps if isinstance(step, Chain)]
        self._is_built_in = len(self._chains) == len(steps)
        self.operands = self._operands()
        self.chooses_batch = self._is_built_in and group.batch is None
        self.is_blockwise = not self._is_built_in and group.batch is None
        self.cost = group.cost
        self.slots = group.slots
        self.slot_key = group.slot_key
        self.max_blocks = group.batch
        self.chunk_bytes = math.prod(map(min, chunks, self.info.shape)) * self.info.dtype.itemsize
        self.block_bytes = block_work_bytes(steps, grow(whole(chunks), self._overlap).shape)
        keys = list(dict.fromkeys(each.key for each in setup.sources))
        key = digest(keys, group.lineage, setup.level, chunks, variant)
        self.key = device_key(key, setup.resources)
        on_gpu = [step.can_use_gpu for step in steps]
        super().__init__(self.key, group.name, setup.resources, on_gpu)

    def stage(self, outer: Mapping | None = None) -> Stage:
        """`outer` turns a box of its grid into the box that is computed for it."""
        reads = [
            Input(each.stage, each if outer is None else Chained(outer, each))
            for each in self.operands
        ]
        group, level = self.setup.group, self.setup.level
        return Stage(group.name, self.key, group.lineage, level, self.info, self.grid, self, reads)

    def _operands(self) -> list[Operand]:
        stages, halo, steps = iter(self.setup.sources), self._halo, self.setup.steps
        operands = [Operand(next(stages), steps[0].regrid, halo)]
        for step in steps:
            halo = tuple(map(int.__sub__, halo, step.halo))
            operands += [Operand(next(stages), each.regrid, halo) for each in step.others]
        return operands

    def block_shape(self, result: Shape) -> Shape:
        return self.operands[0].input_box(whole(result)).shape

    @property
    def buckets(self) -> Shape:
        return self.setup.group.buckets

    @cached_property
    def cost_key(self) -> Hashable:
        group, chunks = self.setup.group, self.grid.chunks
        if not self._is_built_in:
            return group.lineage, chunks, self.block_bytes
        # An edit keeps what has been measured, unless it may change how often a user's loop turns.
        code = (
            *(each.template.key for chain in self._chains for each in chain.program.passes),
            *(op_key(op) for op in group.ops if isinstance(op, FormulaOp)),
        )
        factors = self.setup.steps[0].regrid.factors
        return code, self._halo, factors, chunks, self.setup.sources[0].grid.chunks

    def max_region(self, *, is_view: bool) -> int:
        if self.setup.group.batch is not None or self.is_pooled:
            return 1
        if self.is_blockwise:
            return sys.maxsize if self.device is CPU else 1
        if self.device is not CPU:
            most = self._placement.most_at(self.block_bytes)
            return min(most, self._placement.most_blocks or most)
        return _VIEW_REGION_VOXELS // math.prod(self.grid.chunks) if is_view else sys.maxsize

    def region_bytes(self, span: Box) -> int:
        box = self.grid.span_box(span)
        if self.is_blockwise:
            inputs = (
                each.input_box(box).size * each.stage.dtype.itemsize for each in self.operands
            )
            # If it stops early, the blocks that are done are copied out.
            return self.block_bytes + sum(inputs) + box.size * self.info.dtype.itemsize
        return sum(chain.region_bytes(box.shape) for chain in self._chains)

    def halo_share(self, span: Box) -> float:
        if span.size == 1 or self.is_blockwise:
            return self._chunk_halo_share
        return self._halo_share(self.grid.span_box(span).shape)

    @cached_property
    def _chunk_halo_share(self) -> float:
        return self._halo_share(self.grid.chunks)

    def _halo_share(self, result: Shape) -> float:
        bare = math.prod(self.setup.steps[0].regrid.source_tile(result))
        return max(math.prod(self.block_shape(result)) - bare, 0) / bare

    def _is_ready(self, device: Device) -> bool:
        return all(s.is_ready(device if s.can_use_gpu else CPU) for s in self.setup.steps)

    def _prepare(self, device: Device) -> None:
        for step in self.setup.steps:
            step.prepare(device if step.can_use_gpu else CPU)

    def _claim_compile_seconds(self, device: Device) -> float:
        steps = self.setup.steps
        return sum(s.claim_compile_seconds(device if s.can_use_gpu else CPU) for s in steps)

    def _chunks(self, batch: Batch, session: Session) -> Sequence[Chunk]:
        if self.is_blockwise and batch.is_region:
            return [self._block_by_block(batch, session.host)]
        inside = list(map(self.grid.span_box, batch.spans))
        # A chunk at the volume's edge is padded to full size so that it batches with the rest.
        is_padded = len(inside) > 1 or self.setup.group.needs_full_blocks
        boxes = list(map(self.grid.cells, batch.spans)) if is_padded else inside
        if self.buckets:
            boxes = boxes + boxes[-1:] * (batch.size - len(boxes))
        blocks, where = self._compute(boxes, batch.lookup, session)
        return self._split(blocks, inside, batch, where)

    def _block_by_block(self, batch: Batch, session: Session) -> NDArray[Any]:
        """Its inputs are gathered once, and each block is cut from those."""
        box, deadline = self.grid.span_box(batch.spans[0]), time.perf_counter() + _OVERDUE_SECONDS
        inputs = []
        for each in self.operands:
            read = each.input_box(box)
            gathering = each.stage.gathering([read], batch.lookup, self.setup.group.padding)
            inputs.append((read, session.read(gathering)[0]))

        def block_of(number: int, boxes: Sequence[Box]) -> Array:
            read, voxels = inputs[number]
            return voxels[slices_within(boxes[0], read)][None].copy()

        region = session.empty(box.shape, self.info.dtype)
        places: list[tuple[slice, ...]] = []
        try:
            for index, _, place in self.grid.pieces(box, box):
                if places and time.perf_counter() > deadline:
                    raise Overdue
                region[place] = self._run_steps([self.grid.box(index)], block_of, session)[0][0]
                places.append(place)
        except BaseException:
            batch.done = [region[place].copy() for place in places]
            raise
        return region

    def _split(
        self, blocks: Array, boxes: Sequence[Box], batch: Batch, session: Session
    ) -> Sequence[Chunk]:
        """Each of `boxes` is the corner of its block."""
        shapes = [box.shape for box in boxes]
        is_ours = not self.setup.steps[-1].is_opaque
        return session.split(
            blocks, shapes, is_ours=is_ours, to_host=batch.to_host, stays=batch.stays
        )

    def _compute(
        self, boxes: Sequence[Box], lookup: Lookup, session: Session
    ) -> tuple[Array, Session]:
        """The result for boxes of one shape, and where it is."""

        def gathering(number: int, reads: Sequence[Box]) -> Gathering:
            return self.operands[number].stage.gathering(reads, lookup, self.setup.group.padding)

        return self._run_steps(boxes, gathering, session)

    def _run_steps(
        self,
        boxes: Sequence[Box],
        blocks_of: Callable[[int, Sequence[Box]], Array],
        session: Session,
    ) -> tuple[Array, Session]:
        """`blocks_of` gives boxes of an operand, by its number."""
        steps, padding = self.setup.steps, self.setup.group.padding
        operands = (
            blocks_of(number, list(map(each.input_box, boxes)))
            for number, each in enumerate(self.operands)
        )
        blocks = next(operands)
        where = session
        grown = grow_all(boxes, self._halo)
        for step in steps:
            grown = grow_all(grown, tuple(map(int.__neg__, step.halo)))
            if step.can_use_gpu or session.device is CPU:
                where = session
            else:
                where, blocks = session.host, session.to_host(blocks)
            blocks = step.run(blocks, grown, where, [next(operands) for _ in step.others])
            if step is steps[-1]:
                break
            if step.is_opaque:
                # The op may still own what it returned, and the next one may write to it.
                blocks = where.device.xp.array(blocks, order="C")
            # Each op sees the borders of its own input, as it would on the whole array.
            where.pad(blocks, Borders(grown, self.info.shape, padding))
        return blocks, where


def setup_of(stage: Stage) -> OpSetup:
    """Of a stage of ops."""
    assert isinstance(stage.work, OpWork)
    return stage.work.setup
