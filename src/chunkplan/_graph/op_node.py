"""The node of a group of ops: their steps at each level, and the choice of their chunks."""

from __future__ import annotations

import itertools
from collections.abc import Sequence
from typing import Any, cast

from chunkplan._errors import InputError
from chunkplan._graph import tiling
from chunkplan._graph.align import aligned, level_on_grid
from chunkplan._graph.chain import Chain
from chunkplan._graph.detail import Detail
from chunkplan._graph.group import OpGroup
from chunkplan._graph.kernel_op import Site, is_compiled
from chunkplan._graph.limits import ceiling_bytes, checked_sides
from chunkplan._graph.node import Builder, Node, Settings, SourceNode
from chunkplan._graph.op import Op
from chunkplan._graph.op_stage import OpSetup, OpWork
from chunkplan._graph.opaque_step import OpaqueStep
from chunkplan._graph.regrid import Regrid
from chunkplan._graph.stage import Stage
from chunkplan._graph.step import Step, block_work_bytes, most_input_chunks, total_halo
from chunkplan._grid import ArrayInfo, Shape
from chunkplan._grid.info import unchecked_replace
from chunkplan._wording import size_text


class OpNode(Node):
    def __init__(self, upstream: Node, ops: Sequence[Op], settings: Settings) -> None:
        super().__init__()
        self.group = group = OpGroup(ops, settings, upstream.lineage)
        self.name, self.lineage, self.settings = group.name, group.lineage, settings
        self._steps: dict[int, list[Step]] = {}
        self._infos: dict[int, ArrayInfo] = {}
        others = (settings.others_of(op).get(name) for op in ops for name in op._inputs)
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
            chunks = chunks or tiling.tile_for(info, info.shape)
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
            before, settings = self.inputs[0], self.settings
            site = Site(before.info(self.input_level(level)), before.info(0), settings.padding)
            finest = self.info(0) if level else None
            steps: list[Step] = []
            ops: list[Any] = list(self.group.ops)
            while ops:
                if run := _compiled_run(ops, site):
                    steps.append(Chain(run, site, finest, settings))
                else:
                    others = settings.others_of(ops[0])
                    steps.append(ops[0]._step(site, others) or OpaqueStep(ops[0], site, others))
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
        return tiling.like_storage(self.steps_at(level)[-1].gives, root.info(stored).axes, storage)

    def build(self, level: int, tile: Shape, builder: Builder) -> Stage:
        steps, before, resources = self.steps_at(level), self.inputs[0], builder.resources
        info, regrid, at = steps[-1].gives, steps[0].regrid, self.input_level(level)
        if (chunks := self._fixed_chunks(level)) is not None:
            tile = chunks
        else:
            if self.group.has_fixed_grid:
                root, stored = self.root_at(level)
                tile = self._like_storage(level, root.chunks_at(stored, resources))
            tile = tiling.coarsened(tile, regrid.factors)
        tile = regrid.spanning(tile, info.shape)
        upstream = builder.stage(before, at, regrid.source_tile(tile, before.info(at).shape))
        others = [
            aligned(other, other.regrid.source_tile(tile, other.site.info.shape), builder)
            for step in steps
            for other in step.others
        ]
        if chunks is None:
            is_fixed = self.group.has_fixed_grid
            chunks = tiling.shrunk(
                tile if is_fixed else tiling.widened(tile, total_halo(steps), info.shape),
                lambda each: bytes_to_compute(steps, regrid.spanning(each, info.shape), upstream),
                int(resources.budget_bytes * tiling.TILE_SHARE / (1 + len(others))),
                regrid.factors,
            )
        chunks = regrid.spanning(chunks, info.shape)
        parts = builder.fitted(before, upstream, lambda each: bytes_to_compute(steps, chunks, each))
        sources = [parts if each is upstream else each for each in (upstream, *others)]
        setup = OpSetup(self.group, steps, sources, level, chunks, resources)
        stage = self._stage(setup)
        if (size := stage.work.call_bytes(1)) > ceiling_bytes(resources.budget_bytes):
            blocks, block = stage.work.bucket_for(1), cast(OpWork, stage.work).block_shape(chunks)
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
    return list(itertools.takewhile(lambda op: is_compiled(op) and op._compiles_for(kind), ops))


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
