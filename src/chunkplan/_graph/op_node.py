"""The nodes of ops: how a list of ops is cut into nodes, and how each node builds its stage.

A plain `OpNode` has one stage. An op with `overlap` has a stage of its blocks and one that blends
them. A reduction is a stage whose jobs give partial results.
"""

from __future__ import annotations

import math
from collections import defaultdict
from collections.abc import Hashable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import replace
from functools import cached_property

import numpy as np

from chunkplan._devices import Array, Chunk, Piece, Session, gpus_have
from chunkplan._devices.routines import Blending
from chunkplan._digest import digest
from chunkplan._errors import InputError
from chunkplan._graph import geometry
from chunkplan._graph.geometry import (
    MAX_STAGES_IN_A_ROW,
    Halo,
    Regrid,
    Within,
    ceiling_bytes,
    check_halo,
    checked_sides,
)
from chunkplan._graph.kernel_op import KernelOp, is_compiled, left_to_data
from chunkplan._graph.keys import fresh_token
from chunkplan._graph.node import Node, Settings, SourceNode, StageBuilder
from chunkplan._graph.op import Detail, Op, Site
from chunkplan._graph.op_stage import MakesNode, OpGroup, OpSetup, OpWork, has_overlap, stands_alone
from chunkplan._graph.resample import ComputedNode, aligned
from chunkplan._graph.sample import Finding, Sample
from chunkplan._graph.stage import Batch, DeviceWork, Input, Part, Resources, Stage
from chunkplan._graph.steps import CompiledStep, Step, block_work_bytes, steps_for, total_halo
from chunkplan._grid import ArrayInfo, Box, Index, Shape
from chunkplan._grid.box import at, grow, intersect, slices_within, whole
from chunkplan._grid.info import unchecked_replace, whole_per_axis
from chunkplan._kernels.program import Image
from chunkplan._kernels.reductions import Reduction
from chunkplan._wording import size_text

# The longest side of a blended block that takes its shape from storage, which may keep planes.
_MAX_SIDE = 256

_tuned: ContextVar[Op | None] = ContextVar("tuned", default=None)


def extended(node: Node, ops: Sequence[Op], settings: Settings) -> Node:
    """Return the node that applies `ops` to `node`, with a node before it for each other stage."""
    first = node
    groups = list(_groups(ops))[::-1]
    while groups:
        members = groups.pop()
        before = node
        if isinstance(node, OpNode) and node is not first and _can_join(node, members[0]):
            members = [*node.group.ops, *members]
            before = node.inputs[0]
        if (at := _first_to_regrid(before, members, settings)) is None:
            node = _node_for(before, members, settings)
            if node.depth > MAX_STAGES_IN_A_ROW:
                raise InputError(
                    f"the pipeline has over {MAX_STAGES_IN_A_ROW} stages in a row; export its "
                    "first part, and open that"
                )
        else:
            node = before
            groups += filter(None, (members[at + 1 :], members[at : at + 1], members[:at]))
    return node


def _groups(ops: Sequence[Op]) -> Iterator[list[Op]]:
    """Cut a list of ops into the groups that become stages."""
    group: list[Op] = []
    for op in ops:
        if group and (stands_alone(op) or _is_tuned(op) or _needs_new_stage(op, group[0])):
            yield group
            group = []
        group.append(op)
        if stands_alone(op) or op.cache or op.block is not None:
            yield group
            group = []
    if group:
        yield group


def _needs_new_stage(op: Op, first: Op) -> bool:
    if isinstance(op, KernelOp) and op.op_changes_grid:
        return True
    is_pointwise = is_compiled(op) and op.op_is_pointwise
    return isinstance(first, KernelOp) and first.op_pools and not is_pointwise


def _can_join(node: OpNode, op: Op) -> bool:
    """Return whether an op that may change the grid can join the node before it.

    It can if it keeps the grid after all, or if the node's ops do nothing.
    """
    if not (node.is_open and is_compiled(op) and op.op_changes_grid):
        return False
    first, *rest = node.steps_at(0)
    if stands_alone(op) or _is_tuned(op) or first.regrid.changes_grid:
        return False
    if not op.op_regrid(Site(node.info(0), node.info(0), node.group.padding)).changes_grid:
        return True
    return (
        isinstance(first, CompiledStep)
        and not rest
        and first.is_unchanged
        and all(link.op.op_is_pointwise for link in first.links)
    )


def _first_to_regrid(before: Node, ops: Sequence[Op], settings: Settings) -> int | None:
    """Return the position of the first opaque op that changes the grid, among several ops.

    Such an op is a stage of its own, but only its input can tell whether it is one.
    """
    for position, op in enumerate(ops if len(ops) > 1 else ()):
        may_regrid = op.mixes_channels or type(op).output_info is not Op.output_info
        may_regrid = may_regrid and not is_compiled(op)
        if may_regrid and OpNode(before, ops[: position + 1], settings).changes_grid_last:
            return position
    return None


def _node_for(before: Node, ops: Sequence[Op], settings: Settings) -> Node:
    last = ops[-1]
    if isinstance(last, MakesNode):
        return last.op_node(before, settings)
    if has_overlap(last):
        return _BlendNode(BlocksNode(before, ops, settings))
    return OpNode(before, ops, settings)


@contextmanager
def tuning(op: Op | None) -> Iterator[None]:
    """Start a stage at `op` in pipelines made meanwhile, so its next values find its input held.

    Unlike `cache`, this fixes no grid: a plane on screen would then cost a whole slab.
    """
    token = _tuned.set(op)
    try:
        yield
    finally:
        _tuned.reset(token)


def _is_tuned(op: Op) -> bool:
    return op is _tuned.get()


class OpNode(ComputedNode):
    """The node of a group of ops, which has their steps at each level and chooses their chunks."""

    def __init__(
        self,
        upstream: Node,
        ops: Sequence[Op],
        settings: Settings,
        sampled: Mapping[int, Node] | None = None,
    ) -> None:
        """`sampled` spares the node of a group's first ops from making those before it again."""
        super().__init__()
        group = OpGroup(ops, settings, upstream.lineage)
        self.group = group
        self.ops = group.ops
        self.name = group.name
        self.lineage = group.lineage
        self.settings = settings
        self._steps: dict[int, list[Step]] = {}
        self._infos: dict[int, ArrayInfo] = {}
        others = (settings.others_of(op).get(name) for op in ops for name in op.op_inputs)
        self.inputs = (upstream, *filter(None, others))
        if (group.pinned_level or 0) >= upstream.num_levels:
            raise InputError(
                f"{self.name} is pinned to level {group.pinned_level}, but the last level of its "
                f"input is {upstream.num_levels - 1}"
            )
        self.num_levels = upstream.num_levels
        self._shrinks: list[dict[str, int]] = []
        """The factors of a pinned op's coarser levels, which are those of its input's levels."""
        if group.pinned_level is not None:
            self._shrinks = _whole_shrinks(upstream, group.pinned_level)
            self.num_levels = 1 + len(self._shrinks)
        self._sampled = _sampled_inputs(upstream, ops, settings) if sampled is None else sampled
        self._findings: dict[tuple[Resources, Hashable], list[Finding]] = {}

    @cached_property
    def uncut_key(self) -> str:
        """Like `lineage`, but the same wherever the ops up to here are cut into stages."""
        key = _uncut_key(self.inputs[0])
        for each in self.group.op_keys:
            key = digest(key, each, self.group.padding)
        return key

    def findings(self, builder: StageBuilder) -> list[Finding]:
        """Return a finding for each of its ops that leaves values to the data, first to last."""
        key = (builder.resources, builder.for_sample().variant)
        if self._sampled and key not in self._findings:
            findings = []
            for position, node in self._sampled.items():
                op = self.group.ops[position]
                assert isinstance(op, KernelOp)
                name = self.name if position == max(self._sampled) else op.name
                sample = Sample(node, _uncut_key(node))
                findings.append(Finding(op, sample, name, self.lineage, builder))
            self._findings[key] = findings
        return self._findings.get(key, [])

    @property
    def changes_grid_last(self) -> bool:
        """Whether its last op is opaque, and changes the grid."""
        last = self.steps_at(0)[-1]
        return last.is_opaque and last.regrid.changes_grid

    @property
    def is_open(self) -> bool:
        """Whether a further op would join it."""
        return self.group.is_open and not self.changes_grid_last

    def _input_level(self, level: int) -> int:
        return level if self.group.pinned_level is None else self.group.pinned_level

    def root_at(self, level: int) -> tuple[SourceNode, int]:
        return self.inputs[0].root_at(self._input_level(level))

    def info(self, level: int) -> ArrayInfo:
        if level not in self._infos:
            is_pooled = level and self._shrinks
            self._infos[level] = self._pooled_info(level) if is_pooled else self._own_info(level)
        return self._infos[level]

    def _own_info(self, level: int) -> ArrayInfo:
        steps = self.steps_at(level)
        info = steps[-1].gives
        chunks = self._fixed_chunks(level)
        if chunks is None and self.group.has_fixed_grid:
            chunks = self._like_storage(level)
        chunks = chunks or geometry.tile_for(info, info.shape)
        return unchecked_replace(info, chunks=steps[0].regrid.spanning(chunks, info.shape))

    def _pooled_info(self, level: int) -> ArrayInfo:
        """Describe a coarser level of an op that is pinned to one."""
        finer = self.info(level - 1)
        factors = tuple(self._shrinks[level - 1].get(letter, 1) for letter in finer.axes)
        info = Regrid(factors).result_info(finer)
        # A plane of a coarse level should ask for no more planes than it is made from.
        thin = (
            -(-side // factor) if letter == "z" else side
            for letter, side, factor in zip(finer.axes, finer.chunks, factors, strict=True)
        )
        return unchecked_replace(info, chunks=tuple(map(min, thin, info.shape)))

    def _detail(self, level: int) -> Detail | None:
        if self.group.pinned_level is not None or not (detail := self.inputs[0].detail(level)):
            return None
        for step in self.steps_at(level):
            detail = detail and step.detail(detail)
        return detail

    def steps_at(self, level: int) -> list[Step]:
        if level not in self._steps:
            before = self.inputs[0]
            site = Site(
                before.info(self._input_level(level)), before.info(0), self.settings.padding
            )
            finest = self.info(0) if level else None
            self._steps[level] = steps_for(self.group.ops, site, finest, self.settings)
        return self._steps[level]

    def _fixed_chunks(self, level: int) -> Shape | None:
        """Return the chunk shape that the op or the user dictates, if either does."""
        last = self.steps_at(level)[-1]
        if last.op.block is not None:
            return checked_sides(last.op.block, last.gives.axes, f"{last.op.name}'s block")
        return self.settings.chunks_for(last.gives) or last.usual_chunks

    def _like_storage(self, level: int, resources: Resources | None = None) -> Shape:
        """Return chunks like the source's: as stored, or as they are held with `resources`."""
        root, stored = self.root_at(level)
        info = root.info(stored)
        storage = info.chunks if resources is None else root.chunks_at(stored, resources)
        return geometry.like_storage(self.steps_at(level)[-1].gives, info.axes, storage)

    def _build(self, level: int, tile: Shape, builder: StageBuilder) -> Stage:
        resources = builder.resources
        findings = iter(self.findings(builder))
        steps = [step.with_findings(findings) for step in self.steps_at(level)]
        shape = steps[-1].gives.shape
        regrid = steps[0].regrid
        has_fixed_grid = self.group.has_fixed_grid

        # The inputs are asked for in chunks like those that this stage would like.
        chunks = self._fixed_chunks(level)
        if chunks is None and has_fixed_grid:
            tile = self._like_storage(level, resources)
        tile = regrid.spanning(chunks or geometry.coarsened(tile, regrid.factors), shape)
        before = self.inputs[0]
        at = self._input_level(level)
        upstream = builder.stage(before, at, regrid.source_tile(tile, before.info(at).shape))
        others = [
            aligned(other, other.regrid.source_tile(tile, other.site.info.shape), builder)
            for step in steps
            for other in step.others
        ]

        # Its own chunks are then fitted to the halo and the budget, unless they are dictated.
        if chunks is None:
            chunks = geometry.shrunk(
                tile if has_fixed_grid else geometry.widened(tile, total_halo(steps), shape),
                lambda each: bytes_to_compute(steps, regrid.spanning(each, shape), upstream),
                int(resources.budget_bytes * geometry.TILE_SHARE / (1 + len(others))),
                regrid.factors,
            )
        chunks = regrid.spanning(chunks, shape)
        parts = builder.fitted(before, upstream, lambda each: bytes_to_compute(steps, chunks, each))
        sources = [parts if each is upstream else each for each in (upstream, *others)]
        stage = self._stage(OpSetup(self.group, steps, sources, level, chunks, resources))
        _check_call_fits(stage, resources.budget_bytes)
        return stage

    def _stage(self, setup: OpSetup) -> Stage:
        return OpWork(setup).stage()


def _sampled_inputs(upstream: Node, ops: Sequence[Op], settings: Settings) -> dict[int, Node]:
    """Return the input of each op that leaves values to the data, by its position in a group."""
    inputs: dict[int, Node] = {}
    for position, op in enumerate(ops):
        if fields := left_to_data(op):
            if not is_compiled(op):
                raise InputError(f"{op.name} is not compiled, so its {fields[0]} must be a number")
            before = ops[:position]
            inputs[position] = (
                OpNode(upstream, before, settings, {**inputs}) if before else upstream
            )
    return inputs


def _uncut_key(node: Node) -> str:
    return node.uncut_key if isinstance(node, OpNode) else node.lineage


def bytes_to_compute(steps: Sequence[Step], chunks: Shape, upstream: Stage) -> int:
    """Return the memory for one block and the chunks of `upstream` that it may touch."""
    block = grow(whole(chunks), total_halo(steps))
    inputs = upstream.grid.max_touched(steps[0].regrid.source_shape(block.shape))
    return block_work_bytes(steps, chunks) + inputs * upstream.full_chunk_bytes


def _check_call_fits(stage: Stage, budget_bytes: int) -> None:
    work = stage.work
    if (size := work.call_bytes(1)) <= ceiling_bytes(budget_bytes):
        return
    assert isinstance(work, OpWork)
    chunks = stage.grid.chunks
    blocks = work.bucket_for(1)
    bucket = f", and its smallest bucket is {blocks:,} blocks" if blocks > 1 else ""
    raise InputError(
        f"one call of {stage.name} needs {size_text(size)}, more than the memory budget: its "
        f"chunks are {chunks} voxels of its result, its halo is {total_halo(work.setup.steps)}, "
        f"each block is {work.block_shape(chunks)} voxels{bucket}"
    )


def _whole_shrinks(node: Node, first: int) -> list[dict[str, int]]:
    """Return the whole factors from each level to the next after `first`, by axis letter."""
    shrinks = []
    for level in range(first + 1, node.num_levels):
        finer = node.info(level - 1)
        sizes = zip(finer.axes, finer.voxel_size, node.info(level).voxel_size, strict=True)
        ratios = {letter: max(round(b / a), 1) for letter, a, b in sizes if letter in "zyx"}
        if max(ratios.values(), default=1) > 1:
            shrinks.append(ratios)
    return shrinks


class BlocksNode(OpNode):
    """The blocks of an op with `overlap`. Each reaches into its neighbours."""

    def __init__(self, upstream: Node, ops: Sequence[Op], settings: Settings) -> None:
        super().__init__(upstream, ops, settings)
        self.name = f"blocks:{self.name}"
        if (kind := self.info(0).kind) != "image":
            raise InputError(
                f"{self.group.name} sets overlap, but gives a {kind}, and labels cannot be "
                "blended; drop the overlap, or declare an image and threshold it afterwards"
            )
        self._overlap_at(0)

    def _overlap_at(self, level: int) -> Shape:
        step = self.steps_at(level)[-1]
        overlap = whole_per_axis(step.op.overlap, step.gives.axes, 0, f"{step.op.name}'s overlap")
        check_halo(overlap, step.op.name, "overlap")
        return step.regrid.spanning(overlap, (0,) * len(overlap))

    def _fixed_chunks(self, level: int) -> Shape:
        # The result depends on them, so they follow neither the request nor the budget.
        if (chunks := super()._fixed_chunks(level)) is not None:
            return chunks
        steps = self.steps_at(level)
        storage = tuple(min(side, _MAX_SIDE) for side in self._like_storage(level))
        sides = geometry.coarsened(storage, steps[0].regrid.factors)
        sides = tuple(map(max, sides, (2 * each for each in self._overlap_at(level))))
        return tuple(map(min, sides, steps[-1].gives.shape))

    def _stage(self, setup: OpSetup) -> Stage:
        overlap = self._overlap_at(setup.level)
        return replace(_BlocksWork(setup, None, overlap).stage(), name=self.name, overlap=overlap)


class _BlocksWork(OpWork):
    def max_region(self, *, is_view: bool) -> int:
        return 1

    def _split(
        self, blocks: Array, boxes: Sequence[Box], batch: Batch, session: Session
    ) -> Sequence[Chunk]:
        """Keep each block with its overlap, less what it has outside the volume."""
        grown = [grow(box, self._overlap) for box in boxes]
        kept = [intersect(box, whole(self.info.shape)) for box in grown]
        if all(a.start == b.start for a, b in zip(grown, kept, strict=True)):
            return super()._split(blocks, kept, batch, session)
        chunks: list[Chunk] = []
        for i, (box, part) in enumerate(zip(grown, kept, strict=True)):
            block = blocks[(slice(i, i + 1), *slices_within(part, box))]
            chunks += session.split(
                block, [part.shape], is_ours=False, to_host=batch.to_host, stays=batch.stays
            )
        return chunks


class _BlendNode(ComputedNode):
    """The result of an op with `overlap`: its blocks, blended where they meet."""

    def __init__(self, blocks: BlocksNode) -> None:
        super().__init__()
        self.name = blocks.group.name
        self.lineage = digest(blocks.lineage, "blend")
        self.inputs = (blocks,)
        self.num_levels = blocks.num_levels

    def info(self, level: int) -> ArrayInfo:
        return self.inputs[0].info(level)

    def _build(self, level: int, tile: Shape, builder: StageBuilder) -> Stage:
        blocks = builder.stage(self.inputs[0], level, tile)
        assert blocks.overlap is not None
        # A block reaches a chunk if that chunk, grown as blocks are, reaches the block's cell.
        reads = [Input(blocks, Halo(blocks.overlap))]
        key = digest(blocks.key, "blend")
        work = BlendWork(key, self.name, blocks, blocks.overlap, builder.resources)
        return Stage(self.name, key, self.lineage, level, blocks.info, blocks.grid, work, reads)


class BlendWork(DeviceWork):
    """The work that blends the held blocks around each chunk."""

    chooses_batch = True

    def __init__(
        self, key: str, name: str, blocks: Stage, overlap: Shape, resources: Resources
    ) -> None:
        self._routine = Blending(blocks.grid, overlap, blocks.dtype)
        super().__init__(key, name, resources, [Part(gpus_have(blocks.dtype), [self._routine])])
        self._blocks_key = blocks.key
        voxels = math.prod(blocks.grid.chunks)
        self.chunk_bytes = voxels * blocks.dtype.itemsize
        # The sums, and one block's terms.
        self.block_bytes = 2 * voxels * np.promote_types(blocks.dtype, np.float64).itemsize

    def _chunks(self, batch: Batch, session: Session) -> Sequence[Chunk]:
        def block_at(index: Index) -> Piece:
            (block,) = batch.lookup(self._blocks_key, at(index))
            return block

        return self._routine.run(
            session, batch.chunks, block_at, to_host=batch.to_host, stays=batch.stays
        )


class _Reduce(KernelOp):
    name = "reduce"

    reduction: Reduction

    def op_image(self, source: Image, site: Site) -> Image:
        return self.reduction.image(source)


class ReduceNode(OpNode):
    """A reduction of a box of a node. Each of its jobs gives a partial result."""

    def __init__(
        self, output: Node, reduction: Reduction, box: Box, settings: Settings, *, joins: bool
    ) -> None:
        """If it `joins` the stage of `output`, that stage's result is never stored."""
        ops: list[Op] = [_Reduce(reduction=reduction)]
        if joins and isinstance(output, OpNode) and output.is_open:
            ops = [*output.group.ops, *ops]
            settings = output.settings
            output = output.inputs[0]
        super().__init__(output, ops, settings)
        self._box = box

    def _detail(self, level: int) -> Detail:
        # It reduces the level as it is, pooled or not.
        return Detail.ROUGH

    def _stage(self, setup: OpSetup) -> Stage:
        # It reads only for the box, which may be far smaller than a chunk.
        return _ReduceWork(setup, self._box).stage(Within(self._box))


class _ReduceWork(OpWork):
    """The work of a reduction, whose result for each span is its bins."""

    def __init__(self, setup: OpSetup, box: Box) -> None:
        # No two requests share a job: one could want only part of the other's region.
        super().__init__(setup, fresh_token())
        last = setup.steps[-1]
        assert isinstance(last, CompiledStep)
        self._box = box
        self.chunk_bytes = last.program.bins * self.info.dtype.itemsize
        self.summary_bytes = self.chunk_bytes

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
