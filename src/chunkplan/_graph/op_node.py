"""Turn a list of ops into nodes, and those into stages."""

from __future__ import annotations

import itertools
import math
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import replace
from typing import Any, cast

import numpy as np

from chunkplan._devices import Array, Chunk, Piece, Session, gpus_have
from chunkplan._devices.routines import Blending
from chunkplan._digest import digest
from chunkplan._errors import InputError
from chunkplan._graph import geometry
from chunkplan._graph.geometry import Halo, Regrid, Within
from chunkplan._graph.kernel_op import KernelOp, Site, is_compiled
from chunkplan._graph.keys import fresh_token
from chunkplan._graph.limits import MAX_STAGES_IN_A_ROW, ceiling_bytes, check_halo, checked_sides
from chunkplan._graph.node import Builder, Node, Settings, SourceNode
from chunkplan._graph.op import Detail, Op, Step, block_work_bytes, most_input_chunks, total_halo
from chunkplan._graph.op_stage import (
    OpGroup,
    OpSetup,
    OpWork,
    cut,
    is_tuned,
    overlaps,
    stands_alone,
)
from chunkplan._graph.stage import Batch, Input, Resources, RoutineWork, Stage
from chunkplan._graph.steps import Chain, OpaqueStep, aligned, level_on_grid
from chunkplan._grid import ArrayInfo, Box, Index, Shape
from chunkplan._grid.box import at, grow, intersect, slices_within, whole
from chunkplan._grid.info import unchecked_replace, whole_per_axis
from chunkplan._kernels.program import Image
from chunkplan._kernels.reductions import Reduction
from chunkplan._wording import size_text

# --- The node of a group of ops: their steps at each level, and the choice of their chunks.


class OpNode(Node):
    def __init__(self, upstream: Node, ops: Sequence[Op], settings: Settings) -> None:
        super().__init__()
        self.group = group = OpGroup(ops, settings, upstream.lineage)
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
        """If it is pinned, how each of its coarser levels shrinks: as those of its input do."""
        if group.pinned_level is not None:
            self._shrinks = _whole_shrinks(upstream, group.pinned_level)
            self.num_levels = 1 + len(self._shrinks)

    @property
    def changes_grid_last(self) -> bool:
        """Whether its last op is opaque, and changes the grid."""
        last = self.steps_at(0)[-1]
        return last.is_opaque and last.regrid.changes_grid

    @property
    def is_open(self) -> bool:
        """Whether a further op would join it."""
        return self.group.is_open and not self.changes_grid_last

    def input_level(self, level: int) -> int:
        return level if self.group.pinned_level is None else self.group.pinned_level

    def root_at(self, level: int) -> tuple[SourceNode, int]:
        return self.inputs[0].root_at(self.input_level(level))

    def info(self, level: int) -> ArrayInfo:
        if level not in self._infos and level and self._shrinks:
            finer = self.info(level - 1)
            factors = tuple(self._shrinks[level - 1].get(letter, 1) for letter in finer.axes)
            info = Regrid(factors).result_info(finer)
            # A plane of a coarse level should ask for no more planes than it is made from.
            thin = (
                -(-n // f) if a == "z" else n
                for a, n, f in zip(finer.axes, finer.chunks, factors, strict=True)
            )
            sides = tuple(map(min, thin, info.shape))
            self._infos[level] = unchecked_replace(info, chunks=sides)
        elif level not in self._infos:
            info = self.steps_at(level)[-1].gives
            chunks = self._fixed_chunks(level)
            if chunks is None and self.group.has_fixed_grid:
                root, stored = self.root_at(level)
                chunks = self._like_storage(level, root.info(stored).chunks)
            chunks = chunks or geometry.tile_for(info, info.shape)
            chunks = self.steps_at(level)[0].regrid.spanning(chunks, info.shape)
            self._infos[level] = unchecked_replace(info, chunks=chunks)
        return self._infos[level]

    def _detail(self, level: int) -> Detail | None:
        detail = self.inputs[0].detail(level) if self.group.pinned_level is None else None
        for step in () if detail is None else self.steps_at(level):
            detail = detail and step.detail(detail, _detail_of)
        return detail

    def steps_at(self, level: int) -> list[Step]:
        if level not in self._steps:
            before = self.inputs[0]
            settings = self.settings
            site = Site(before.info(self.input_level(level)), before.info(0), settings.padding)
            finest = self.info(0) if level else None
            steps: list[Step] = []
            ops: list[Any] = list(self.group.ops)
            while ops:
                if run := _compiled_run(ops, site):
                    steps.append(Chain(run, site, finest, settings))
                else:
                    others = settings.others_of(ops[0])
                    steps.append(ops[0].op_step(site, others) or OpaqueStep(ops[0], site, others))
                site = Site(steps[-1].gives, finest or steps[-1].gives, site.padding)
                del ops[: len(run) or 1]
            self._steps[level] = steps
        return self._steps[level]

    def _fixed_chunks(self, level: int) -> Shape | None:
        """The grid that the op or the user dictates."""
        last = self.steps_at(level)[-1]
        if last.op.block is not None:
            return checked_sides(last.op.block, last.gives.axes, f"{last.op.name}'s block")
        return self.settings.chunks_for(last.gives) or last.usual_chunks

    def _like_storage(self, level: int, storage: Shape) -> Shape:
        root, stored = self.root_at(level)
        return geometry.like_storage(
            self.steps_at(level)[-1].gives, root.info(stored).axes, storage
        )

    def build(self, level: int, tile: Shape, builder: Builder) -> Stage:
        steps = self.steps_at(level)
        before = self.inputs[0]
        resources = builder.resources
        info = steps[-1].gives
        regrid = steps[0].regrid
        at = self.input_level(level)
        if (chunks := self._fixed_chunks(level)) is not None:
            tile = chunks
        else:
            if self.group.has_fixed_grid:
                root, stored = self.root_at(level)
                tile = self._like_storage(level, root.chunks_at(stored, resources))
            tile = geometry.coarsened(tile, regrid.factors)
        tile = regrid.spanning(tile, info.shape)
        upstream = builder.stage(before, at, regrid.source_tile(tile, before.info(at).shape))
        others = [
            aligned(other, other.regrid.source_tile(tile, other.site.info.shape), builder)
            for step in steps
            for other in step.others
        ]
        if chunks is None:
            is_fixed = self.group.has_fixed_grid
            chunks = geometry.shrunk(
                tile if is_fixed else geometry.widened(tile, total_halo(steps), info.shape),
                lambda each: bytes_to_compute(steps, regrid.spanning(each, info.shape), upstream),
                int(resources.budget_bytes * geometry.TILE_SHARE / (1 + len(others))),
                regrid.factors,
            )
        chunks = regrid.spanning(chunks, info.shape)
        parts = builder.fitted(before, upstream, lambda each: bytes_to_compute(steps, chunks, each))
        sources = [parts if each is upstream else each for each in (upstream, *others)]
        setup = OpSetup(self.group, steps, sources, level, chunks, resources)
        stage = self._stage(setup)
        if (size := stage.work.call_bytes(1)) > ceiling_bytes(resources.budget_bytes):
            blocks = stage.work.bucket_for(1)
            block = cast(OpWork, stage.work).block_shape(chunks)
            bucket = f", and its smallest bucket is {blocks:,} blocks"
            raise InputError(
                f"one call of {self.name} needs {size_text(size)}, more than the memory budget: "
                f"its chunks are {chunks} voxels of its result, its halo is {total_halo(steps)}, "
                f"each block is {block} voxels{bucket * (blocks > 1)}"
            )
        return stage

    def _stage(self, setup: OpSetup) -> Stage:
        return OpWork(setup).stage()


def _compiled_run(ops: Sequence[Any], site: Site) -> list[Any]:
    """The first ops, as far as they are kernels. No kernel makes labels of an image."""
    kind = site.info.kind
    return list(itertools.takewhile(lambda op: is_compiled(op) and op.op_compiles_for(kind), ops))


def _whole_shrinks(node: Node, first: int) -> list[dict[str, int]]:
    """From each level to the next, by the axis's letter."""
    shrinks = []
    for level in range(first + 1, node.num_levels):
        finer = node.info(level - 1)
        sizes = zip(finer.axes, finer.voxel_size, node.info(level).voxel_size, strict=True)
        ratios = {letter: max(round(b / a), 1) for letter, a, b in sizes if letter in "zyx"}
        if max(ratios.values(), default=1) > 1:
            shrinks.append(ratios)
    return shrinks


def _detail_of(node: Node, site: Site) -> Detail:
    """A further input is pooled on its own, if need be."""
    level, steps = level_on_grid(node, site)
    if steps is not None:
        return Detail.ROUGH
    pooled = Detail.AVERAGED if node.info(0).kind == "image" else Detail.ROUGH
    return node.detail(level) or pooled


def bytes_to_compute(steps: Sequence[Step], chunks: Shape, upstream: Stage) -> int:
    inputs = most_input_chunks(steps, chunks, upstream.grid)
    return block_work_bytes(steps, chunks) + inputs * upstream.full_chunk_bytes


# --- An op with `overlap`: a stage of its blocks, and one that blends them.

# Of a block that takes its shape from storage, which may keep whole planes.
_MAX_SIDE = 256


class BlocksNode(OpNode):
    def __init__(self, upstream: Node, ops: Sequence[Op], settings: Settings) -> None:
        super().__init__(upstream, ops, settings)
        self.name = f"blocks:{self.name}"
        if (kind := self.info(0).kind) != "image":
            raise InputError(
                f"{self.group.name} sets overlap, but gives a {kind}, and labels cannot be "
                "blended; drop the overlap, or declare an image and threshold it afterwards"
            )
        self.overlap_at(0)

    def overlap_at(self, level: int) -> Shape:
        step = self.steps_at(level)[-1]
        overlap = whole_per_axis(step.op.overlap, step.gives.axes, 0, f"{step.op.name}'s overlap")
        check_halo(overlap, step.op.name, "overlap")
        return step.regrid.spanning(overlap, (0,) * len(overlap))

    def _fixed_chunks(self, level: int) -> Shape:
        """The result depends on them, so they follow neither the request nor the budget."""
        if (chunks := super()._fixed_chunks(level)) is not None:
            return chunks
        (root, stored), steps = self.root_at(level), self.steps_at(level)
        storage = self._like_storage(level, root.info(stored).chunks)
        sides = geometry.coarsened(
            tuple(min(s, _MAX_SIDE) for s in storage), steps[0].regrid.factors
        )
        sides = tuple(map(max, sides, (2 * each for each in self.overlap_at(level))))
        return tuple(map(min, sides, steps[-1].gives.shape))

    def _stage(self, setup: OpSetup) -> Stage:
        overlap = self.overlap_at(setup.level)
        return replace(BlocksWork(setup, None, overlap).stage(), name=self.name, overlap=overlap)


class BlocksWork(OpWork):
    def max_region(self, *, is_view: bool) -> int:
        return 1

    def _split(
        self, blocks: Array, boxes: Sequence[Box], batch: Batch, session: Session
    ) -> Sequence[Chunk]:
        """What a block has outside the volume is dropped."""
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


class BlendNode(Node):
    def __init__(self, blocks: BlocksNode) -> None:
        super().__init__()
        self.name = blocks.group.name
        self.lineage = digest(blocks.lineage, "blend")
        self.inputs = (blocks,)
        self.num_levels = blocks.num_levels

    def info(self, level: int) -> ArrayInfo:
        return self.inputs[0].info(level)

    def build(self, level: int, tile: Shape, builder: Builder) -> Stage:
        blocks = builder.stage(self.inputs[0], level, tile)
        assert blocks.overlap is not None
        # A block reaches a chunk if that chunk, grown as blocks are, reaches the block's cell.
        reads = [Input(blocks, Halo(blocks.overlap))]
        key = digest(blocks.key, "blend")
        work = BlendWork(key, self.name, blocks, blocks.overlap, builder.resources)
        return Stage(self.name, key, self.lineage, level, blocks.info, blocks.grid, work, reads)


class BlendWork(RoutineWork):
    _routine: Blending
    chooses_batch = True

    def __init__(
        self, key: str, name: str, blocks: Stage, overlap: Shape, resources: Resources
    ) -> None:
        super().__init__(key, name, resources, [gpus_have(blocks.dtype)])
        self._blocks_key = blocks.key
        self._routine = Blending(blocks.grid, overlap, blocks.dtype)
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


# --- A stage that ends in a reduction. Each of its jobs gives a partial result.


class Reduce(KernelOp):
    reduction: Reduction

    def op_image(self, source: Image, site: Site) -> Image:
        return self.reduction.image(source)


class ReduceNode(OpNode):
    def __init__(
        self, output: Node, reduction: Reduction, box: Box, settings: Settings, *, joins: bool
    ) -> None:
        """If it `joins` the output's stage, that stage's result is never stored."""
        ops: list[Any] = [Reduce(reduction=reduction)]
        if joins and isinstance(output, OpNode) and output.is_open:
            ops = [*output.group.ops, *ops]
            settings = output.settings
            output = output.inputs[0]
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


# --- Apply a list of ops to a node.


def extended(node: Node, ops: Sequence[Op], settings: Settings) -> Node:
    """The node that applies `ops` to `node`."""
    first = node
    groups = list(cut(ops))[::-1]
    while groups:
        members = groups.pop()
        before = node
        if isinstance(node, OpNode) and node is not first and _can_lead(node, members[0]):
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


def _node_for(before: Node, ops: Sequence[Op], settings: Settings) -> Node:
    last = ops[-1]
    if (own := last.op_node(before, settings)) is not None:
        return own
    if overlaps(last):
        return BlendNode(BlocksNode(before, ops, settings))
    return OpNode(before, ops, settings)


def _first_to_regrid(before: Node, ops: Sequence[Op], settings: Settings) -> int | None:
    """An opaque op that changes the grid is a stage of its own, which only its input can tell."""
    for position, op in enumerate(ops if len(ops) > 1 else ()):
        may_regrid = op.mixes_channels or type(op).output_info is not Op.output_info
        if (
            may_regrid
            and not is_compiled(op)
            and OpNode(before, ops[: position + 1], settings).changes_grid_last
        ):
            return position
    return None


def _can_lead(node: OpNode, op: Op) -> bool:
    """An op that changes the grid needs no new stage if it, or all before it, does nothing."""
    if not (node.is_open and isinstance(op, KernelOp) and op.op_changes_grid):
        return False
    first, *rest = node.steps_at(0)
    if stands_alone(op) or is_tuned(op) or first.regrid.changes_grid or not is_compiled(op):
        return False
    if not op.op_regrid(Site(node.info(0), node.info(0), node.group.padding)).changes_grid:
        return True
    return (
        isinstance(first, Chain)
        and not rest
        and first.is_unchanged
        and all(link.op.op_is_pointwise for link in first.links)
    )
