"""The work of a stage of ops: gather padded blocks, run the steps on them, and cut out chunks."""

from __future__ import annotations

import math
import sys
import time
from collections.abc import Hashable, Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from chunkplan._devices import CPU, Array, Borders, Chunk, Session
from chunkplan._digest import digest
from chunkplan._graph.geometry import BoxMapping, Chained, Regrid
from chunkplan._graph.kernel_op import FormulaOp
from chunkplan._graph.keys import identity, op_key
from chunkplan._graph.node import Node, Settings
from chunkplan._graph.op import Op
from chunkplan._graph.stage import (
    Batch,
    DeviceWork,
    Input,
    Lookup,
    Overdue,
    Resources,
    Stage,
    device_key,
)
from chunkplan._graph.steps import CompiledStep, Step, block_work_bytes, total_halo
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
    """The first step's input, and then the further inputs of each step."""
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
    """The work of consecutive ops that share one padded read.

    A call enters at `DeviceWork.run`, which picks the device and then calls `_chunks`.
    """

    def __init__(
        self, setup: OpSetup, variant: object = None, overlap: Shape | None = None
    ) -> None:
        """`variant` goes into the key. With `overlap`, blocks reach that far past their cells."""
        group = setup.group
        steps = setup.steps
        chunks = setup.chunks
        self.setup = setup
        self.info = steps[-1].gives
        self.grid = ChunkGrid(self.info.shape, chunks)
        self._overlap = overlap or (0,) * len(chunks)
        self._halo = tuple(map(int.__add__, total_halo(steps), self._overlap))
        self._chains = [step for step in steps if isinstance(step, CompiledStep)]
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
        super().__init__(self.key, group.name, setup.resources, steps)

    def stage(self, outer: BoxMapping | None = None) -> Stage:
        """Make the stage. `outer` maps a box of its grid to the box that is computed for it."""
        reads = [
            Input(each.stage, each if outer is None else Chained(outer, each))
            for each in self.operands
        ]
        group = self.setup.group
        level = self.setup.level
        passes = [each for step in self.setup.steps for each in step.passes]
        names = (group.name, self.key, group.lineage)
        return Stage(*names, level, self.info, self.grid, self, reads, own_passes=passes)

    def _operands(self) -> list[Operand]:
        stages = iter(self.setup.sources)
        halo = self._halo
        steps = self.setup.steps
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
        group = self.setup.group
        chunks = self.grid.chunks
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
            limit = self._placement.max_batch(self.block_bytes)
            return min(limit, self._placement.max_blocks or limit)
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

    def _compute(
        self, boxes: Sequence[Box], lookup: Lookup, session: Session
    ) -> tuple[Array, Session]:
        """Compute boxes of one shape from held inputs. Return the blocks, and where they are."""
        padding = self.setup.group.padding
        inputs = (
            each.stage.gathering(list(map(each.input_box, boxes)), lookup, padding)
            for each in self.operands
        )
        return self._run_steps(boxes, inputs, session)

    def _run_steps(
        self, boxes: Sequence[Box], inputs: Iterator[Array], session: Session
    ) -> tuple[Array, Session]:
        """Run each step in turn. `inputs` yields the blocks of each operand as they are needed."""
        steps = self.setup.steps
        blocks = next(inputs)
        where = session
        grown = grow_all(boxes, self._halo)
        for step in steps:
            grown = grow_all(grown, tuple(map(int.__neg__, step.halo)))
            if step.can_use_gpu or session.device is CPU:
                where = session
            else:
                where = session.host
                blocks = session.to_host(blocks)
            blocks = step.run(blocks, grown, where, [next(inputs) for _ in step.others])
            if step is steps[-1]:
                break
            if step.is_opaque:
                # The op may still own what it returned, and the next one may write to it.
                blocks = where.device.xp.array(blocks, order="C")
            # Each op sees the borders of its own input, as it would on the whole array.
            where.pad(blocks, Borders(grown, self.info.shape, self.setup.group.padding))
        return blocks, where

    def _split(
        self, blocks: Array, boxes: Sequence[Box], batch: Batch, session: Session
    ) -> Sequence[Chunk]:
        """Cut the chunks out of a batch. Each of `boxes` is the corner of its block."""
        shapes = [box.shape for box in boxes]
        is_ours = not self.setup.steps[-1].is_opaque
        return session.split(
            blocks, shapes, is_ours=is_ours, to_host=batch.to_host, stays=batch.stays
        )

    def _block_by_block(self, batch: Batch, session: Session) -> NDArray[Any]:
        """Compute a region with a call of the op for each block, but gather its inputs once."""
        box = self.grid.span_box(batch.spans[0])
        deadline = time.perf_counter() + _OVERDUE_SECONDS
        gathered = []
        for each in self.operands:
            read = each.input_box(box)
            gathering = each.stage.gathering([read], batch.lookup, self.setup.group.padding)
            gathered.append((each, read, session.read(gathering)[0]))

        region = session.empty(box.shape, self.info.dtype)
        places: list[tuple[slice, ...]] = []
        try:
            for index, _, place in self.grid.pieces(box, box):
                if places and time.perf_counter() > deadline:
                    raise Overdue
                chunk = self.grid.box(index)
                inputs = (
                    voxels[slices_within(each.input_box(chunk), read)][None].copy()
                    for each, read, voxels in gathered
                )
                region[place] = self._run_steps([chunk], inputs, session)[0][0]
                places.append(place)
        except BaseException:
            batch.done = [region[place].copy() for place in places]
            raise
        return region


def setup_of(stage: Stage) -> OpSetup:
    """Return the setup of a stage of ops."""
    assert isinstance(stage.work, OpWork)
    return stage.work.setup


class OpGroup:
    """The ops of one stage, with their key and how they ask to be scheduled."""

    def __init__(self, ops: Sequence[Op], settings: Settings, upstream_lineage: str) -> None:
        last = ops[-1]  # Only a group's last op can have any of these settings.
        self.ops = tuple(ops)
        self.padding = settings.padding
        self.name = "+".join(op.name for op in ops)
        keys = [op_key(op, {k: n.lineage for k, n in settings.others_of(op).items()}) for op in ops]
        # Blocks that overlap give another result on another grid.
        grid = settings.chunks if has_overlap(last) and last.block is None else None
        self.op_keys = keys
        self.lineage = digest(upstream_lineage, keys, self.padding, grid)
        # By class: an edit must not start a second call on a model that allows one.
        self.slot_key = f"{identity(type(last))} {last.name}"
        self.pinned_level = None if last.pinned_level is None else int(last.pinned_level)
        self.buckets = tuple(sorted(map(int, last.buckets)))
        self.batch = batch_limit(last.batch, last.buckets)
        self.slots = last.slots or (1 if self.batch and not last.op_uses_all_workers else None)
        self.cost = last.cost if len(ops) == 1 else None
        self.needs_full_blocks = (
            self.batch is not None or last.block is not None or has_overlap(last)
        )
        self.has_fixed_grid = self.needs_full_blocks or last.cache or self.pinned_level is not None
        self.is_open = not (self.has_fixed_grid or stands_alone(last))


def has_overlap(op: Op) -> bool:
    return op.overlap is not Op.overlap and bool(np.any(op.overlap))


def stands_alone(op: Op) -> bool:
    """Return whether the op must be a stage by itself."""
    is_scheduled = op.batch or op.buckets or op.slots or op.pinned_level is not None
    return bool(is_scheduled or has_overlap(op) or isinstance(op, MakesNode))


class MakesNode:
    """A mixin for a built-in op that has a kind of `Node` of its own."""

    def op_node(self, before: Node, settings: Settings) -> Node:
        raise NotImplementedError


def batch_limit(batch: int | None, buckets: Sequence[int]) -> int | None:
    """Return the most blocks in a call: the largest bucket within `batch`, or else `batch`."""
    return max((size for size in buckets if size <= (batch or size)), default=batch)
