"""A stage of consecutive ops that share one padded read."""

from __future__ import annotations

import math
from collections.abc import Hashable, Iterable, Sequence
from dataclasses import dataclass
from functools import cached_property

from chunkplan._devices import CPU, Array, Borders, Chunk, Device, HostSession, Session
from chunkplan._digest import digest
from chunkplan._graph.chain import Chain
from chunkplan._graph.device_stage import DeviceStage
from chunkplan._graph.group import OpGroup
from chunkplan._graph.keys import op_key
from chunkplan._graph.reading import Reading
from chunkplan._graph.stage import Batch, Resources, Stage
from chunkplan._graph.step import Step, block_work_bytes, total_halo
from chunkplan._graph.user_kernel import FormulaOp
from chunkplan._grid import Box, ChunkGrid, Index, Shape
from chunkplan._grid.box import grow, grow_all, hull, intersect, whole


@dataclass(frozen=True)
class Work:
    """What a stage of ops is made of."""

    group: OpGroup
    steps: Sequence[Step]
    sources: Sequence[Stage]
    """The first step's input, and then the others of each step."""
    level: int
    chunks: Shape
    resources: Resources


class OpStage(DeviceStage):
    def __init__(self, work: Work, overlap: Shape | None = None) -> None:
        """With `overlap`, each chunk reaches that far past its cell."""
        group, steps, chunks = work.group, work.steps, work.chunks
        self.work, self._group, self._steps = work, group, tuple(steps)
        self._overlap = overlap or (0,) * len(chunks)
        self._halo = tuple(map(int.__add__, total_halo(steps), self._overlap))
        self._chains = [step for step in steps if isinstance(step, Chain)]
        self._is_built_in = len(self._chains) == len(steps)
        self.chooses_batch = self._is_built_in and group.batch is None
        self.takes_streaks = not self._is_built_in and group.batch is None
        self.name, self.lineage, self.cost = group.name, group.lineage, group.cost
        self.slots, self.slot_key = group.slots, group.slot_key
        self.level, self.info = work.level, steps[-1].gives
        self.grid = ChunkGrid(self.info.shape, chunks)
        self._readings = self._readings_of(work.sources)
        self.inputs = tuple({each.key: each for each in work.sources}.values())
        self.work_bytes = block_work_bytes(steps, grow(whole(chunks), self._overlap).shape)
        self.block_shape = steps[0].regrid.source_box(grow(whole(chunks), self._halo)).shape
        read, bare = math.prod(self.block_shape), math.prod(steps[0].regrid.source_tile(chunks))
        self.halo_voxels = max(read - bare, 0) * math.prod(chunks) // bare
        self.most_inputs = max(reading.most_chunks for reading in self._readings)
        self.is_one_to_one = all(reading.is_one_to_one for reading in self._readings)
        self.key = digest([each.key for each in self.inputs], group.lineage, self.level, chunks)
        super().__init__(work.resources, group.batch, [step.can_use_gpu for step in steps])

    def _readings_of(self, sources: Sequence[Stage]) -> list[Reading]:
        stages, halo, chunks = iter(sources), self._halo, self.grid.chunks
        readings = [Reading(next(stages), self._steps[0].regrid, chunks, halo)]
        for step in self._steps:
            halo = tuple(map(int.__sub__, halo, step.halo))
            readings += [Reading(next(stages), each.regrid, chunks, halo) for each in step.others]
        return readings

    @property
    def buckets(self) -> Shape:
        return self._group.buckets

    @cached_property
    def cost_key(self) -> Hashable:
        if not self._is_built_in:
            return self.lineage, self.grid.chunks, self.work_bytes
        # An edit keeps what has been measured, unless it may change how often a user's loop turns.
        code = (
            *(each.template.key for chain in self._chains for each in chain.program.passes),
            *(op_key(op) for op in self._group.ops if isinstance(op, FormulaOp)),
        )
        factors = self._steps[0].regrid.factors
        return code, self._halo, factors, self.grid.chunks, self.inputs[0].grid.chunks

    def reads(self, chunk: Index) -> tuple[Box, ...]:
        if len(self._readings) == 1:
            return (self._readings[0].box(chunk),)
        return _by_input((each.stage, each.box(chunk)) for each in self._readings)

    def _reads_for(self, box: Box) -> tuple[Box, ...]:
        """Like `reads`, for any box of its result."""
        made_from = self.made_from(box, with_halo=True)
        return _by_input((s, intersect(read, whole(s.grid.shape))) for s, read in made_from)

    def made_from(self, box: Box, *, with_halo: bool) -> list[tuple[Stage, Box]]:
        """What any box of its result reads. That may overhang, and an input may come twice."""
        return [(each.stage, each.under(box, with_halo=with_halo)) for each in self._readings]

    def _is_ready(self, device: Device) -> bool:
        return all(step.is_ready(device if step.can_use_gpu else CPU) for step in self._steps)

    def _prepare(self, device: Device) -> None:
        for step in self._steps:
            step.prepare(device if step.can_use_gpu else CPU)

    def _claim_compile_seconds(self, device: Device) -> float:
        return sum(s.claim_compile_seconds(device if s.can_use_gpu else CPU) for s in self._steps)

    def _chunks(self, batch: Batch, session: Session) -> Sequence[Chunk]:
        # A chunk at the volume's edge is padded to full size so that it batches with the rest.
        is_padded = batch.size > 1 or self._group.needs_full_blocks
        boxes = list(map(self.grid.cell if is_padded else self.grid.box, batch.chunks))
        boxes += boxes[-1:] * (batch.size - len(boxes))
        blocks, where = self._compute(boxes, batch, session)
        shapes = list(map(self.grid.shape_of, batch.chunks))
        if any(self._overlap):
            shapes = [grow(whole(shape), self._overlap).shape for shape in shapes]
        is_ours = not self._steps[-1].is_opaque
        return where.split(
            blocks, shapes, is_ours=is_ours, to_host=batch.to_host, stays=batch.stays
        )

    def _compute(
        self, boxes: Sequence[Box], batch: Batch, session: Session
    ) -> tuple[Array, Session]:
        """The result for boxes of one shape, and where it is."""
        readings, padding = iter(self._readings), self._group.padding
        boxes = grow_all(boxes, self._halo)
        blocks: Array = next(readings).gathering(boxes, batch.lookup, padding)
        where = session
        for step in self._steps:
            boxes = grow_all(boxes, tuple(map(int.__neg__, step.halo)))
            if step.can_use_gpu or session.device is CPU:
                where = session
            else:
                where, blocks = HostSession(batch.report), session.to_host(blocks)
            others = [next(readings).gathering(boxes, batch.lookup, padding) for _ in step.others]
            blocks = step.run(blocks, boxes, where, others)
            if step is self._steps[-1]:
                break
            if step.is_opaque:
                # The op may still own what it returned, and the next one may write to it.
                blocks = where.device.xp.array(blocks, order="C")
            # Each op sees the borders of its own input, as it would on the whole array.
            where.pad(blocks, Borders(boxes, self.info.shape, padding))
        return blocks, where


def _by_input(reads: Iterable[tuple[Stage, Box]]) -> tuple[Box, ...]:
    """An input that comes twice is read once, around both boxes."""
    boxes: dict[str, Box] = {}
    for stage, box in reads:
        boxes[stage.key] = hull(box, boxes.get(stage.key, box))
    return tuple(boxes.values())
