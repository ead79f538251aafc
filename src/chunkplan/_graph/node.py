"""A pipeline's graph. A node is a stage before its level and tiling are chosen."""

from __future__ import annotations

import itertools
import math
from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from chunkplan._devices import Padding
from chunkplan._errors import InputError
from chunkplan._graph import tiling
from chunkplan._graph.chain import Chain
from chunkplan._graph.group import OpGroup, cut
from chunkplan._graph.kernel_op import KernelOp, Site, is_compiled
from chunkplan._graph.levels import levels_of
from chunkplan._graph.op import Op
from chunkplan._graph.op_stage import OpStage
from chunkplan._graph.opaque_step import OpaqueStep
from chunkplan._graph.source import Source
from chunkplan._graph.source_stage import SourceStage
from chunkplan._graph.stage import Resources, Stage
from chunkplan._graph.step import Step, block_work_bytes, most_input_chunks, total_halo
from chunkplan._grid import ArrayInfo, Shape
from chunkplan._grid.info import unchecked_replace, whole_per_axis

# A storage chunk past either limit is held in parts.
_MOST_SOURCE_CHUNK_BYTES = 64 * 2**20
_MOST_SOURCE_CHUNK_SHARE = 1 / 8
# One chunk's block and inputs may take this share of the budget, so that several run at once.
_TILE_SHARE = 1 / 3
_MOST_BLOCK_SHARE = 0.9
# A block that outgrows the budget runs alone, but past this size it is refused.
_MOST_BLOCK_BYTES_OVER_BUDGET = 2**30


class Node(ABC):
    name: str
    lineage: str
    inputs: tuple[Node, ...] = ()
    num_levels: int

    def __init__(self) -> None:
        self._stages: dict[tuple[int, Shape, Resources], Stage] = {}

    @abstractmethod
    def info(self, level: int) -> ArrayInfo: ...

    @abstractmethod
    def _build(self, level: int, tile: Shape, resources: Resources) -> Stage: ...

    def stage(self, level: int, tile: Shape, resources: Resources) -> Stage:
        """This node's stage for a reader that would like chunks of shape `tile`."""
        key = (level, tile, resources)
        if key not in self._stages:
            self._stages[key] = self._build(*key)
        return self._stages[key]

    @property
    def upstream(self) -> tuple[Node, ...]:
        """This node and all that feed it, each once and after its inputs."""
        found = {node.lineage: node for each in self.inputs for node in each.upstream}
        return (*found.values(), self)


class SourceNode(Node):
    name = SourceStage.name

    def __init__(self, source: Source) -> None:
        super().__init__()
        self._source, self._levels = source, levels_of(source)
        self.lineage = source._token
        self.num_levels = len(self._levels)

    def info(self, level: int) -> ArrayInfo:
        return self._levels[level].info

    def split_to_fit(
        self, stage: Stage, needs_bytes: Callable[[Stage], int], resources: Resources
    ) -> Stage:
        """Hold storage chunks in parts if those that one block reads would not fit whole."""

        def held_in(chunks: Shape) -> Stage:
            return SourceStage(self._source, stage.level, self._levels[stage.level], chunks)

        limit = int(resources.budget_bytes * _MOST_BLOCK_SHARE)
        if needs_bytes(stage) <= limit:
            return stage
        chunks = tiling.shrunk(stage.grid.chunks, lambda each: needs_bytes(held_in(each)), limit)
        return held_in(chunks) if needs_bytes(held_in(chunks)) <= limit else stage

    def _build(self, level: int, tile: Shape, resources: Resources) -> Stage:
        info = self.info(level)
        limit = min(_MOST_SOURCE_CHUNK_BYTES, resources.budget_bytes * _MOST_SOURCE_CHUNK_SHARE)
        chunks = tiling.shrunk(
            tuple(map(min, info.chunks, info.shape)),
            lambda chunks: math.prod(chunks) * info.dtype.itemsize,
            int(limit),
        )
        return SourceStage(self._source, level, self._levels[level], chunks)


@dataclass(frozen=True)
class Settings:
    """What a pipeline says of all its stages."""

    chunks: Mapping[str, int] | None
    """By the axis's letter."""
    padding: Padding
    fuses: bool


class OpNode(Node):
    def __init__(self, upstream: Node, group: OpGroup, settings: Settings) -> None:
        super().__init__()
        self.group, self.settings = group, settings
        self._steps: dict[int, list[Step]] = {}
        self._infos: dict[int, ArrayInfo] = {}
        self.inputs, self.lineage = (upstream,), group.lineage
        self.num_levels = upstream.num_levels
        taken = {node.name for node in upstream.upstream}
        self.name, repeat = group.name, 1
        while self.name in taken:
            repeat += 1
            self.name = f"{group.name} ({repeat})"
        group.name = self.name

    def info(self, level: int) -> ArrayInfo:
        if level not in self._infos:
            info = self.steps_at(level)[-1].gives
            chunks = self._fixed_chunks(info)
            if chunks is None and self.group.has_fixed_grid:
                stored = self.upstream[0].info(level)
                chunks = tiling.like_storage(info, stored.axes, stored.chunks)
            chunks = chunks or tiling.tile_for(info, info.shape)
            self._infos[level] = unchecked_replace(info, chunks=chunks)
        return self._infos[level]

    def steps_at(self, level: int) -> list[Step]:
        if level not in self._steps:
            site = Site(self.inputs[0].info(level), self.inputs[0].info(0), self.group.padding)
            finest = self.info(0) if level else None
            steps: list[Step] = []
            for are_compiled, run in itertools.groupby(self.group.ops, is_compiled):
                ops: list[Any] = list(run)
                for op in ops[:1] if are_compiled else ops:
                    if are_compiled:
                        steps.append(Chain(ops, site, finest, fuses=self.settings.fuses))
                    else:
                        steps.append(OpaqueStep(op, site))
                    site = Site(steps[-1].gives, finest or steps[-1].gives, site.padding)
            self._steps[level] = steps
        return self._steps[level]

    def _fixed_chunks(self, info: ArrayInfo) -> Shape | None:
        """The grid that the op or the user dictates."""
        if self.group.block is not None:
            return whole_per_axis(self.group.block, info.axes, 1, f"{self.name}'s block")
        if (chunks := self.settings.chunks) is None:
            return None
        return tuple(map(min, (chunks[letter] for letter in info.axes), info.shape))

    def _build(self, level: int, tile: Shape, resources: Resources) -> Stage:
        steps, (before,) = self.steps_at(level), self.inputs
        info, regrid = steps[-1].gives, steps[0].regrid

        def upstream_for(tile: Shape) -> Stage:
            wanted = map(min, regrid.source_shape(tile), before.info(level).shape)
            return before.stage(level, tuple(wanted), resources)

        if (chunks := self._fixed_chunks(info)) is not None:
            upstream = upstream_for(chunks)
        else:
            if self.group.has_fixed_grid:
                root = self.upstream[0]
                storage = root.stage(level, tile, resources).grid.chunks
                tile = tiling.like_storage(info, root.info(level).axes, storage)
            tile = wanted = tiling.coarsened(tile, regrid.factors)
            if not self.group.has_fixed_grid:
                wanted = tiling.widened(tile, total_halo(steps), info.shape)
            upstream = upstream_for(tile)
            chunks = tiling.shrunk(
                wanted,
                lambda chunks: _bytes_to_compute(steps, chunks, upstream),
                int(resources.budget_bytes * _TILE_SHARE),
                regrid.factors,
            )
        if isinstance(before, SourceNode):
            upstream = before.split_to_fit(
                upstream, lambda source: _bytes_to_compute(steps, chunks, source), resources
            )
        stage = self._stage(steps, upstream, chunks, resources)
        if stage.work_bytes > max(resources.budget_bytes, _MOST_BLOCK_BYTES_OVER_BUDGET):
            raise InputError(
                f"one block of {self.name} needs {stage.work_bytes / 1e9:,.1f} GB, more than the "
                f"memory budget: its chunks are {chunks} and its halo is {total_halo(steps)}"
            )
        return stage

    def _stage(self, steps: list[Step], upstream: Stage, chunks: Shape, use: Resources) -> Stage:
        return OpStage(self.group, steps, upstream, chunks, use)


def _bytes_to_compute(steps: Sequence[Step], chunks: Shape, upstream: Stage) -> int:
    inputs = most_input_chunks(steps, chunks, upstream.grid)
    return block_work_bytes(steps, chunks) + inputs * upstream.full_chunk_bytes


def extended(node: Node, ops: Sequence[Op], settings: Settings) -> Node:
    """The node that applies `ops` to `node`."""
    first = node
    for members in cut(ops):
        if isinstance(node, OpNode) and node is not first and _can_lead(node, members[0]):
            members, node = [*node.group.ops, *members], node.inputs[0]
        node = OpNode(node, OpGroup(members, settings.padding, node.lineage), settings)
    return node


def _can_lead(node: OpNode, op: Op) -> bool:
    """An op that changes the grid needs no new stage if it, or all before it, does nothing."""
    if not (node.group.is_open and isinstance(op, KernelOp) and op._changes_grid):
        return False
    first, *rest = node.steps_at(0)
    if op.batch or op.buckets or op.slots or first.regrid.changes_grid or not is_compiled(op):
        return False
    if not op._regrid(Site(node.info(0), node.info(0), node.group.padding)).changes_grid:
        return True
    return (
        isinstance(first, Chain)
        and not rest
        and first.is_unchanged
        and all(link.op._is_pointwise for link in first.links)
    )
