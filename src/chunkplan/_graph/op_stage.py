"""A stage of consecutive ops that share one padded read."""

from __future__ import annotations

import math
import time
from collections.abc import Callable, Hashable, Sequence
from functools import cached_property, partial

from chunkplan._devices import (
    CPU,
    Array,
    Borders,
    Chunk,
    Device,
    Gathering,
    HostSession,
    Session,
)
from chunkplan._digest import digest
from chunkplan._graph.chain import Chain
from chunkplan._graph.group import OpGroup
from chunkplan._graph.keys import op_key
from chunkplan._graph.stage import Batch, GpuUse, Resources, Stage
from chunkplan._graph.step import Step, block_work_bytes, most_input_chunks, total_halo
from chunkplan._graph.user_kernel import FormulaOp
from chunkplan._grid import Box, ChunkGrid, Index, Shape
from chunkplan._grid.box import grow, intersect, whole
from chunkplan._kernels.program import Program

# The working memory of a built-in op's call until its cost is known, and on the CPU at most.
_FIRST_CPU_CALL_BYTES = 2 * 2**20
_FIRST_GPU_CALL_BYTES = 16 * 2**20
_MOST_CPU_CALL_BYTES = 64 * 2**20
# With few sizes, a GPU can reuse its allocations and replay its graphs.
_GPU_BUCKETS = (1, 2, 3, 4, 6, 8, 12, 16, 24, 32, 48, 64, 96, 128)


class OpStage(Stage):
    def __init__(
        self,
        group: OpGroup,
        steps: Sequence[Step],
        upstream: Stage,
        chunks: Shape,
        resources: Resources,
    ) -> None:
        self._group, self._steps = group, tuple(steps)
        self._halo, self._regrid = total_halo(steps), steps[0].regrid
        self._chains = [step for step in steps if isinstance(step, Chain)]
        self._is_built_in = len(self._chains) == len(steps)
        self._was_offered = not self._chains
        self.chooses_batch = self._is_built_in and group.batch is None
        self.name, self.lineage, self.cost = group.name, group.lineage, group.cost
        self.slots, self.slot_key = group.slots, group.slot_key
        self.level, self.inputs = upstream.level, (upstream,)
        self.grid = ChunkGrid(steps[-1].gives.shape, chunks)
        self.axes, self.dtype = steps[-1].gives.axes, steps[-1].gives.dtype
        self.work_bytes = block_work_bytes(steps, chunks)
        self.halo_voxels = grow(whole(chunks), self._halo).size - math.prod(chunks)
        self.most_inputs = most_input_chunks(steps, chunks, upstream.grid)
        self.key = digest(upstream.key, group.lineage, self.level, chunks)
        can_use_gpu = any(step.can_use_gpu for step in steps)
        self._placement = resources.placements.of(self.key, self.name, can_use_gpu=can_use_gpu)

    @property
    def device(self) -> Device:
        return self._placement.device

    @property
    def batch(self) -> int:
        most = self._group.batch or 1
        if self.chooses_batch and self.device is CPU:
            most = max(1, min(_MOST_CPU_CALL_BYTES // self.work_bytes, _GPU_BUCKETS[-1]))
        elif self.chooses_batch:
            most = min(self._placement.most_at(self.work_bytes), _GPU_BUCKETS[-1])
        return min(most, self._placement.most_blocks or most)

    @property
    def first_batch(self) -> int:
        call_bytes = _FIRST_CPU_CALL_BYTES if self.device is CPU else _FIRST_GPU_CALL_BYTES
        return max(1, call_bytes // self.work_bytes)

    @property
    def buckets(self) -> Shape:
        return (
            _GPU_BUCKETS if self.chooses_batch and self.device is not CPU else self._group.buckets
        )

    @property
    def gpu_use(self) -> GpuUse:
        if self.device is CPU:
            return GpuUse.NONE
        if self._placement.runs_alone:
            return GpuUse.ALONE
        return GpuUse.WHOLLY if all(step.can_use_gpu for step in self._steps) else GpuUse.PARTLY

    @property
    def gathers_on_gpu(self) -> bool:
        return self._steps[0].can_use_gpu and self.device is not CPU

    @cached_property
    def cost_key(self) -> Hashable:
        if not self._is_built_in:
            return self.lineage, self.grid.chunks
        # An edit keeps what has been measured, unless it may change how often a user's loop turns.
        code = (
            *(each.template.key for chain in self._chains for each in chain.program.passes),
            *(op_key(op) for op in self._group.ops if isinstance(op, FormulaOp)),
        )
        return code, self._halo, self._regrid.factors, self.grid.chunks, self.inputs[0].grid.chunks

    def reads(self, chunk: Index) -> tuple[Box, ...]:
        start, stop = [], []
        for i, side, halo, length in zip(
            chunk, self.grid.chunks, self._halo, self.grid.shape, strict=True
        ):
            low, high = i * side - halo, (i + 1) * side + halo
            start.append(low if low > 0 else 0)
            stop.append(high if high < length else length)
        box = Box(start, stop)
        if self._regrid.changes_grid:
            box = intersect(self._regrid.source_box(box), whole(self.inputs[0].grid.shape))
        return (box,)

    def preparation(self) -> Callable[[], None] | None:
        was_offered, self._was_offered = self._was_offered, True
        if was_offered or (self._placement.is_settled and self._is_ready(self.device)):
            return None
        return lambda: self._prepare(self._placement.wait())

    def run(self, batch: Batch) -> Sequence[Chunk]:
        def work(session: Session) -> Sequence[Chunk]:
            start = time.perf_counter()
            if not self._is_ready(session.device):
                self._prepare(session.device)
            batch.report.setup_seconds += time.perf_counter() - start
            for device, program in self._programs(session.device):
                batch.report.compile_seconds += device.claim_compile_seconds(program)
            return self._chunks(batch, session)

        halved = batch.size // 2 if batch.size > min(self.buckets, default=1) else None
        is_alone = batch.gpu_use is GpuUse.ALONE
        return self._placement.run(work, batch.report, halved, is_alone=is_alone)

    def _programs(self, device: Device) -> list[tuple[Device, Program]]:
        """Each with where it runs, in a call on `device`."""
        return [(device if chain.can_use_gpu else CPU, chain.program) for chain in self._chains]

    def _is_ready(self, device: Device) -> bool:
        return all(where.is_ready(program) for where, program in self._programs(device))

    def _prepare(self, device: Device) -> None:
        for where, program in self._programs(device):
            where.prepare(program)

    def _chunks(self, batch: Batch, session: Session) -> Sequence[Chunk]:
        kept = [self.grid.box(chunk) for chunk in batch.chunks]
        # A chunk at the volume's edge is padded to full size so that it batches with the rest.
        is_padded = batch.size > 1 or self._group.needs_full_blocks
        boxes = list(map(self.grid.cell, batch.chunks)) if is_padded else list(kept)
        boxes += boxes[-1:] * (batch.size - len(boxes))
        blocks, where = self._compute(boxes, batch, session)
        shapes, is_ours = [box.shape for box in kept], isinstance(self._steps[-1], Chain)
        return where.split(
            blocks, shapes, is_ours=is_ours, to_host=batch.to_host, stays=batch.stays
        )

    def _compute(
        self, boxes: Sequence[Box], batch: Batch, session: Session
    ) -> tuple[Array, Session]:
        """The result for boxes of one shape, and where it is."""
        (upstream,), padding = self.inputs, self._group.padding
        boxes = [grow(box, self._halo) for box in boxes]
        read = list(map(self._regrid.source_box, boxes))
        chunk, shape = partial(batch.lookup, upstream.key), (len(read), *read[0].shape)
        blocks: Array = Gathering(read, upstream.grid, chunk, padding, shape, upstream.dtype)
        where = session
        for step in self._steps:
            boxes = [grow(box, tuple(-halo for halo in step.halo)) for box in boxes]
            if step.can_use_gpu or session.device is CPU:
                where = session
            else:
                where, blocks = HostSession(batch.report), session.to_host(blocks)
            blocks = step.run(blocks, boxes, where)
            if step is self._steps[-1]:
                break
            if not isinstance(step, Chain):
                # The op may still own what it returned, and the next one may write to it.
                blocks = where.device.xp.array(blocks, order="C")
            # Each op sees the borders of its own input, as it would on the whole array.
            where.pad(blocks, Borders(boxes, self.grid.shape, padding))
        return blocks, where
