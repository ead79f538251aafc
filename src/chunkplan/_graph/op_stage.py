"""A stage of consecutive ops that share one padded read."""

from __future__ import annotations

import math
import sys
import time
from collections.abc import Callable, Hashable, Iterator, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass, replace
from functools import cached_property
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np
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
from chunkplan._graph import geometry
from chunkplan._graph.geometry import Chained, Mapping, Regrid
from chunkplan._graph.kernel_op import FormulaOp, KernelOp, Site, is_compiled
from chunkplan._graph.keys import identity, op_key
from chunkplan._graph.op import Op, Step, block_work_bytes, total_halo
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
from chunkplan._graph.steps import Chain, Nearest, NearestWork
from chunkplan._grid import ArrayInfo, Box, ChunkGrid, Shape
from chunkplan._grid.box import grow, grow_all, slices_within, whole
from chunkplan._grid.info import unchecked_replace
from chunkplan._kernels.filters import pooled_alike
from chunkplan._kernels.program import Image

if TYPE_CHECKING:
    from chunkplan._graph.node import Builder, Node, Settings

# --- Cut a list of ops into the groups that become stages.

_tuned: ContextVar[Op | None] = ContextVar("tuned", default=None)


class OpGroup:
    """The ops of one stage, and how they ask to be scheduled."""

    def __init__(self, ops: Sequence[Op], settings: Settings, upstream_lineage: str) -> None:
        last = ops[-1]  # Only a group's last op can have any of these settings.
        self.ops = tuple(ops)
        self.padding = settings.padding
        self.name = "+".join(op.name for op in ops)
        keys = [op_key(op, {k: n.lineage for k, n in settings.others_of(op).items()}) for op in ops]
        # Blocks that overlap give another result on another grid.
        grid = settings.chunks if overlaps(last) and last.block is None else None
        self.lineage = digest(upstream_lineage, keys, self.padding, grid)
        # By class: an edit must not start a second call on a model that allows one.
        self.slot_key = f"{identity(type(last))} {last.name}"
        self.pinned_level = None if last.pinned_level is None else int(last.pinned_level)
        self.buckets = tuple(sorted(map(int, last.buckets)))
        self.batch = batch_limit(last.batch, last.buckets)
        self.slots = last.slots or (1 if self.batch and not last.op_uses_all_workers else None)
        self.cost = last.cost if len(ops) == 1 else None
        self.needs_full_blocks = self.batch is not None or last.block is not None or overlaps(last)
        self.has_fixed_grid = self.needs_full_blocks or last.cache or self.pinned_level is not None
        self.is_open = not (self.has_fixed_grid or stands_alone(last))


@contextmanager
def tuning(op: Op | None) -> Iterator[None]:
    """In pipelines made meanwhile `op` starts a stage, so its next values find its input held.

    Unlike `cache`, it fixes no grid: a plane on screen would then cost a whole slab.
    """
    token = _tuned.set(op)
    try:
        yield
    finally:
        _tuned.reset(token)


def is_tuned(op: Op) -> bool:
    return op is _tuned.get()


def cut(ops: Sequence[Op]) -> Iterator[list[Op]]:
    group: list[Op] = []
    for op in ops:
        if group and (stands_alone(op) or is_tuned(op) or _needs_new_stage(op, group[0])):
            yield group
            group = []
        group.append(op)
        if stands_alone(op) or op.cache or op.block is not None:
            yield group
            group = []
    if group:
        yield group


def overlaps(op: Op) -> bool:
    return op.overlap is not Op.overlap and bool(np.any(op.overlap))


def stands_alone(op: Op) -> bool:
    is_scheduled = op.batch or op.buckets or op.slots or op.pinned_level is not None
    return bool(is_scheduled or overlaps(op) or type(op).op_node is not Op.op_node)


def _needs_new_stage(op: Op, first: Op) -> bool:
    if isinstance(op, KernelOp) and op.op_changes_grid:
        return True
    is_pointwise = isinstance(op, KernelOp) and op.op_is_pointwise and is_compiled(op)
    return isinstance(first, KernelOp) and first.op_pools and not is_pointwise


def batch_limit(batch: int | None, buckets: Sequence[int]) -> int | None:
    return max((size for size in buckets if size <= (batch or size)), default=batch)


# --- A stage of consecutive ops that share one padded read.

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
        group = setup.group
        steps = setup.steps
        chunks = setup.chunks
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
        group = self.setup.group
        level = self.setup.level
        return Stage(group.name, self.key, group.lineage, level, self.info, self.grid, self, reads)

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
        box = self.grid.span_box(batch.spans[0])
        deadline = time.perf_counter() + _OVERDUE_SECONDS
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
        steps = self.setup.steps
        padding = self.setup.group.padding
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
                where = session.host
                blocks = session.to_host(blocks)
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


# --- The levels that a node's ops do not resolve. Each is made from the one before.
#
# An image is averaged. Masks and labels are sampled, so that thin things keep their share.

# Chunks shrink with the level down to this, so that a view fills in while it is being computed.
_MIN_SIDE = 64
# A level that is smaller than the screen has few chunks, each for much of the volume.
_SMALL_LEVEL_SIDE = 512


class _Pool(KernelOp):
    name = "pyramid"
    op_changes_grid = _chooses_voxels = True

    factors: Shape

    def op_image(self, source: Image, site: Site) -> Image:
        return pooled_alike(source, self.factors, by_mode=False)

    def op_regrid(self, site: Site) -> Regrid:
        return Regrid(self.factors)


def pyramid_name(name: str) -> str:
    return f"pyramid:{name}"


def pyramid_lineage(lineage: str) -> str:
    return digest(lineage, "pyramid")


def pyramid_info(finer: ArrayInfo, info: ArrayInfo) -> ArrayInfo:
    """A mean lies in the middle of its box, even where the source's own level is subsampled."""
    if (factors := _averaged_by(finer, info)) is None:
        return info
    return unchecked_replace(info, offset=Regrid(factors).result_info(finer).offset)


def pyramid_stage(
    node: Node, level: int, tile: Shape, builder: Builder, settings: Settings
) -> Stage:
    info = node.result_info(level)
    before = node.result_info(level - 1)
    steps = _steps(before, info)
    factors = _averaged_by(before, info)
    # A sampled plane is made from one plane.
    covered = [
        1 if side == 1 and factors is None else math.ceil(side * step)
        for side, step in zip(tile, steps, strict=True)
    ]
    finer = builder.stage(node, level - 1, geometry.tile_for(before, tuple(covered)))

    true_level = node.true_level(level)
    spans = _steps(node.info(true_level), info)
    least = _MIN_SIDE if max(info.shape) > _SMALL_LEVEL_SIDE else _MIN_SIDE // 2
    chunks = tuple(
        min(side, max(int(2 * side / span), least)) for side, span in zip(tile, spans, strict=True)
    )

    def stage_in(chunks: Shape) -> Stage:
        if factors is None:
            return _sampled(finer, info, steps, chunks)
        return _averaged(finer, info, factors, chunks, builder, settings)

    def needs_bytes(chunks: Shape) -> int:
        block = tuple(math.ceil(side * step) for side, step in zip(chunks, steps, strict=True))
        inputs = finer.grid.most_touched(block) * finer.full_chunk_bytes
        return inputs + 2 * math.prod(block) * info.dtype.itemsize

    # While a chunk is made, every coarser level holds the inputs of one of its own.
    limit = (
        builder.resources.budget_bytes * geometry.TILE_SHARE / (node.num_levels - 1 - true_level)
    )
    stage = stage_in(geometry.shrunk(chunks, needs_bytes, int(limit)))
    stage.work.is_pooled = True
    lineage = pyramid_lineage(node.lineage)
    return replace(stage, name=pyramid_name(node.name), lineage=lineage, level=level)


def _steps(finer: ArrayInfo, info: ArrayInfo) -> tuple[float, ...]:
    """The voxels of `finer` that one of `info` spans."""
    return tuple(
        size / finer_size if length != finer_length else 1.0
        for size, finer_size, length, finer_length in zip(
            info.voxel_size, finer.voxel_size, info.shape, finer.shape, strict=True
        )
    )


def _averaged_by(finer: ArrayInfo, info: ArrayInfo) -> Shape | None:
    """None if it is sampled, as is a level that shrinks by no whole number."""
    factors = tuple(max(round(step), 1) for step in _steps(finer, info))
    fits = all(
        abs(length * factor - finer_length) < factor
        for length, factor, finer_length in zip(info.shape, factors, finer.shape, strict=True)
    )
    is_averaged = info.kind == "image" and info.dtype.kind not in "bc"
    return factors if is_averaged and fits and max(factors) > 1 else None


def _averaged(
    finer: Stage,
    info: ArrayInfo,
    factors: Shape,
    chunks: Shape,
    builder: Builder,
    settings: Settings,
) -> Stage:
    op = _Pool(factors=factors)
    chain = Chain([op], Site(finer.info, finer.info, "edge"), None, settings)
    # The source's levels may round their shapes down.
    chain.gives = info
    group = OpGroup([op], settings, finer.lineage)
    return OpWork(OpSetup(group, [chain], [finer], finer.level, chunks, builder.resources)).stage()


def _sampled(finer: Stage, info: ArrayInfo, steps: tuple[float, ...], chunks: Shape) -> Stage:
    """The stage's offset is where its samples lie, so that the next level does not drift."""
    own = finer.info
    firsts = tuple(
        min(max(math.ceil((wanted - at) / size - 0.5), 0), math.ceil(step) - 1)
        for wanted, at, size, step in zip(
            info.offset, own.offset, own.voxel_size, steps, strict=True
        )
    )
    offset = tuple(
        at + first * size
        for at, first, size in zip(own.offset, firsts, own.voxel_size, strict=True)
    )
    along = tuple(zip(range(len(steps)), steps, own.shape, strict=True))
    # Half a voxel more, since a step that comes from voxel sizes may fall just short.
    mapping = Nearest(info.shape, along, tuple(first + 0.5 for first in firsts))
    grid = ChunkGrid(info.shape, chunks)
    return Stage(
        finer.name,
        digest(finer.key, mapping, chunks),
        finer.lineage,
        finer.level,
        unchecked_replace(info, offset=offset),
        grid,
        NearestWork(finer, grid, mapping),
        [Input(finer, mapping)],
    )
