"""A pipeline's graph. A node is a stage before its level and tiling are chosen."""

from __future__ import annotations

import math
from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from dataclasses import replace

from chunkplan._errors import InputError
from chunkplan._graph import tiling
from chunkplan._graph.blocks import Padding
from chunkplan._graph.group import OpGroup, cut
from chunkplan._graph.levels import levels_of
from chunkplan._graph.op import Op
from chunkplan._graph.op_stage import OpStage, block_work_bytes, most_input_chunks, total_halo
from chunkplan._graph.source import Source
from chunkplan._graph.source_stage import SourceStage
from chunkplan._graph.stage import Resources, Stage
from chunkplan._graph.step import Step
from chunkplan._grid import ArrayInfo, Shape
from chunkplan._grid.info import whole_per_axis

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


class OpNode(Node):
    def __init__(self, upstream: Node, group: OpGroup, chunks: Shape | None) -> None:
        super().__init__()
        self._group, self._chunks = group, chunks
        self._steps: dict[int, list[Step]] = {}
        self.inputs, self.lineage = (upstream,), group.lineage
        self.num_levels = upstream.num_levels
        taken = {node.name for node in upstream.upstream}
        self.name, repeat = group.name, 1
        while self.name in taken:
            repeat += 1
            self.name = f"{group.name} ({repeat})"
        group.name = self.name

    def info(self, level: int) -> ArrayInfo:
        info = self._steps_at(level)[-1].gives
        chunks = self._fixed_chunks(level)
        if chunks is None and self._group.has_fixed_grid:
            chunks = tiling.like_storage(info, self.upstream[0].info(level).chunks)
        return replace(info, chunks=chunks or tiling.tile_for(info, info.shape))

    def _steps_at(self, level: int) -> list[Step]:
        if level not in self._steps:
            info, finest = self.inputs[0].info(level), self.inputs[0].info(0)
            steps = []
            for op in self._group.ops:
                steps.append(Step.of(op, info, finest, self._group.padding))
                info = steps[-1].gives
            self._steps[level] = steps
        return self._steps[level]

    def _fixed_chunks(self, level: int) -> Shape | None:
        """The grid that the op or the user dictates."""
        info = self.inputs[0].info(level)
        if self._group.block is not None:
            return whole_per_axis(self._group.block, info.axes, 1, f"{self.name}'s block")
        return None if self._chunks is None else tuple(map(min, self._chunks, info.shape))

    def _build(self, level: int, tile: Shape, resources: Resources) -> Stage:
        steps, chunks = self._steps_at(level), self._fixed_chunks(level)
        if chunks is not None:
            upstream = self.inputs[0].stage(level, chunks, resources)
        else:
            info = steps[0].takes
            if self._group.has_fixed_grid:
                storage = self.upstream[0].stage(level, tile, resources).grid.chunks
                tile = wanted = tiling.like_storage(info, storage)
            else:
                wanted = tiling.widened(tile, total_halo(steps), info.shape)
            upstream = self.inputs[0].stage(level, tile, resources)
            chunks = tiling.shrunk(
                wanted,
                lambda chunks: _bytes_to_compute(steps, chunks, upstream),
                int(resources.budget_bytes * _TILE_SHARE),
            )
        if isinstance(self.inputs[0], SourceNode):
            upstream = self.inputs[0].split_to_fit(
                upstream, lambda source: _bytes_to_compute(steps, chunks, source), resources
            )
        stage = OpStage(self._group, steps, upstream, chunks, resources)
        if stage.work_bytes > max(resources.budget_bytes, _MOST_BLOCK_BYTES_OVER_BUDGET):
            raise InputError(
                f"one block of {self.name} needs {stage.work_bytes / 1e9:,.1f} GB, more than the "
                f"memory budget: its chunks are {chunks} and its halo is {total_halo(steps)}"
            )
        return stage


def _bytes_to_compute(steps: Sequence[Step], chunks: Shape, upstream: Stage) -> int:
    inputs = most_input_chunks(steps, chunks, upstream)
    return block_work_bytes(steps, chunks) + inputs * upstream.full_chunk_bytes


def extended(node: Node, ops: Sequence[Op], chunks: Shape | None, padding: Padding) -> Node:
    """The node that applies `ops` to `node`."""
    for members in cut(ops):
        node = OpNode(node, OpGroup(members, padding, node.lineage), chunks)
    return node
