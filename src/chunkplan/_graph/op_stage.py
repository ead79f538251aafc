"""A stage of consecutive ops that share one padded read."""

from __future__ import annotations

import math
import sys
import time
from collections.abc import Hashable, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import NamedTuple

import numpy as np

from chunkplan._devices import (
    CPU,
    Array,
    Borders,
    Chunk,
    Device,
    Gathering,
    Session,
    on_host,
)
from chunkplan._digest import digest
from chunkplan._graph.chain import Chain
from chunkplan._graph.device_work import DeviceWork, device_key
from chunkplan._graph.group import OpGroup
from chunkplan._graph.keys import op_key
from chunkplan._graph.mapping import Chained, Halo, Mapping
from chunkplan._graph.regrid import Regrid
from chunkplan._graph.stage import Input, Stage
from chunkplan._graph.step import Step, block_work_bytes, total_halo
from chunkplan._graph.user_kernel import FormulaOp
from chunkplan._graph.work import Batch, Lookup, Overdue, Resources
from chunkplan._grid import Box, ChunkGrid, Shape
from chunkplan._grid.box import at, grow, grow_all, points, whole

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
    """An input of a step, and the halo that the steps from there on need."""

    stage: Stage
    regrid: Regrid
    halo: Shape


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
        self.block_shape = self._block_shape(chunks)
        keys = list(dict.fromkeys(each.key for each in setup.sources))
        key = digest(keys, group.lineage, setup.level, chunks, variant)
        self.key = device_key(key, setup.resources)
        on_gpu = [step.can_use_gpu for step in steps]
        super().__init__(self.key, group.name, setup.resources, on_gpu)

    def stage(self, outer: Mapping | None = None) -> Stage:
        """`outer` turns a box of its grid into the box that is computed for it."""
        reads = []
        for stage, regrid, halo in self.operands:
            mapping: Mapping = Halo(halo) if regrid.is_identity else Chained(Halo(halo), regrid)
            reads.append(Input(stage, mapping if outer is None else Chained(outer, mapping)))
        group, level = self.setup.group, self.setup.level
        return Stage(group.name, self.key, group.lineage, level, self.info, self.grid, self, reads)

    def _operands(self) -> list[Operand]:
        stages, halo, steps = iter(self.setup.sources), self._halo, self.setup.steps
        operands = [Operand(next(stages), steps[0].regrid, halo)]
        for step in steps:
            halo = tuple(map(int.__sub__, halo, step.halo))
            operands += [Operand(next(stages), each.regrid, halo) for each in step.others]
        return operands

    def _block_shape(self, result: Shape) -> Shape:
        return self.setup.steps[0].regrid.input_box(grow(whole(result), self._halo)).shape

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
            return self.block_bytes + box.size * self.info.dtype.itemsize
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
        return max(math.prod(self._block_shape(result)) - bare, 0) / bare

    def run(self, batch: Batch) -> Sequence[Chunk]:
        if not (self.is_blockwise and batch.is_region):
            return super().run(batch)
        (span,) = batch.spans
        deadline = time.perf_counter() + _OVERDUE_SECONDS
        lone = replace(batch, size=1, stays=False, to_host=True)
        for index in points(span):
            if batch.done and time.perf_counter() > deadline:
                raise Overdue
            lone.spans = (at(index),)
            batch.done += super().run(lone)
        box = self.grid.span_box(span)
        region = np.empty(box.shape, self.info.dtype)
        for (_, _, place), chunk in zip(self.grid.pieces(box, box), batch.done, strict=True):
            region[place] = on_host(chunk)
        batch.done.clear()
        return [region]

    def _is_ready(self, device: Device) -> bool:
        return all(s.is_ready(device if s.can_use_gpu else CPU) for s in self.setup.steps)

    def _prepare(self, device: Device) -> None:
        for step in self.setup.steps:
            step.prepare(device if step.can_use_gpu else CPU)

    def _claim_compile_seconds(self, device: Device) -> float:
        steps = self.setup.steps
        return sum(s.claim_compile_seconds(device if s.can_use_gpu else CPU) for s in steps)

    def _chunks(self, batch: Batch, session: Session) -> Sequence[Chunk]:
        inside = list(map(self.grid.span_box, batch.spans))
        # A chunk at the volume's edge is padded to full size so that it batches with the rest.
        is_padded = len(inside) > 1 or self.setup.group.needs_full_blocks
        boxes = list(map(self.grid.cells, batch.spans)) if is_padded else inside
        if self.buckets:
            boxes = boxes + boxes[-1:] * (batch.size - len(boxes))
        blocks, where = self._compute(boxes, batch.lookup, session)
        return self._split(blocks, inside, batch, where)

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
        operands, steps, padding = iter(self.operands), self.setup.steps, self.setup.group.padding

        def gathering() -> Gathering:
            stage, regrid, _ = next(operands)
            return stage.gathering(list(map(regrid.input_box, boxes)), lookup, padding)

        boxes = grow_all(boxes, self._halo)
        blocks: Array = gathering()
        where = session
        for step in steps:
            boxes = grow_all(boxes, tuple(map(int.__neg__, step.halo)))
            if step.can_use_gpu or session.device is CPU:
                where = session
            else:
                where, blocks = session.host, session.to_host(blocks)
            blocks = step.run(blocks, boxes, where, [gathering() for _ in step.others])
            if step is steps[-1]:
                break
            if step.is_opaque:
                # The op may still own what it returned, and the next one may write to it.
                blocks = where.device.xp.array(blocks, order="C")
            # Each op sees the borders of its own input, as it would on the whole array.
            where.pad(blocks, Borders(boxes, self.info.shape, padding))
        return blocks, where


def setup_of(stage: Stage) -> OpSetup:
    """Of a stage of ops."""
    assert isinstance(stage.work, OpWork)
    return stage.work.setup
