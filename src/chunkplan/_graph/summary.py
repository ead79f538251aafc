"""The summary stage: a *pass* that maps each chunk to something small, and merges those.

A stage that needs a fact about the whole volume lists such a stage in `Stage.passes`. The engine
finishes the pass before it starts on that stage, whose work then reads the `Summary`.
"""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from typing import Any, Generic, TypeVar

import numpy as np
from numpy.typing import NDArray

from chunkplan._devices import Chunk, Session
from chunkplan._digest import digest
from chunkplan._graph.node import PASS_PREFIX, pass_lineage
from chunkplan._graph.stage import (
    Batch,
    Compilable,
    DeviceWork,
    Input,
    Part,
    Resources,
    Stage,
    device_key,
)
from chunkplan._graph.summaries import Summary
from chunkplan._grid import ArrayInfo, Box, ChunkGrid, ChunkSet, Index
from chunkplan._grid.box import intersect

_P = TypeVar("_P")
_V = TypeVar("_V")

# Besides its blocks, the working memory of a chunk for each voxel.
_WORK_BYTES_PER_VOXEL = 4


class Survey(ABC, Generic[_P, _V]):
    """What a pass finds. Its parts and its result are arrays, or tuples of them, which pickle."""

    key: str
    """It is equal only for surveys with equal results."""
    grid: ChunkGrid
    chunks: ChunkSet
    """The chunks that the pass goes over."""
    routines: Sequence[Compilable] = ()

    @abstractmethod
    def part(self, chunk: Index, blocks: Sequence[NDArray[Any]]) -> _P:
        """Summarise a chunk. Each input's block is clipped to the volume, and is read-only."""

    @abstractmethod
    def merge(self, parts: Mapping[Index, _P]) -> _V:
        """Merge the parts of all chunks, which come in C order."""


def pass_stage(
    survey: Survey[Any, Any],
    name: str,
    lineage: str,
    info: ArrayInfo,
    reads: Sequence[Input],
    resources: Resources,
) -> Stage:
    """Return the stage of a survey, for the node with this name and lineage."""
    work = PassWork(survey, PASS_PREFIX + name, reads, resources)
    level = reads[0].stage.level
    return Stage(work.name, work.key, pass_lineage(lineage), level, info, survey.grid, work, reads)


class BlockWork(DeviceWork):
    """Work on the CPU that takes one chunk a call, with the block of each of its inputs."""

    def __init__(
        self,
        key: str,
        name: str,
        grid: ChunkGrid,
        reads: Sequence[Input],
        routines: Sequence[Compilable],
        resources: Resources,
    ) -> None:
        super().__init__(key, name, resources, [Part(False, routines)])
        self.key = key
        self.name = name
        self.grid = grid
        self.reads = reads
        box = grid.box((0,) * len(grid.shape))
        self.block_bytes = box.size * _WORK_BYTES_PER_VOXEL
        for stage, mapping in reads:
            self.block_bytes += mapping.input_box(box).size * stage.dtype.itemsize

    def _chunks(self, batch: Batch, session: Session) -> Sequence[Chunk]:
        (chunk,) = batch.chunks
        gatherings = (
            stage.gathering([box], batch.lookup, "edge")
            for (stage, _), box in zip(self.reads, self.input_boxes(chunk), strict=True)
        )
        return [self._compute(chunk, [session.read(each)[0] for each in gatherings], session)]

    def input_boxes(self, chunk: Index) -> list[Box]:
        box = self.grid.box(chunk)
        return [intersect(mapping.input_box(box), stage.volume) for stage, mapping in self.reads]

    @abstractmethod
    def _compute(
        self, chunk: Index, blocks: Sequence[NDArray[Any]], session: Session
    ) -> NDArray[Any]: ...


class PassWork(BlockWork):
    """The work of a pass. It adds each chunk's part to the engine's summary, and holds nothing."""

    summary_bytes = 0
    summary: Summary

    def __init__(
        self, survey: Survey[Any, Any], name: str, reads: Sequence[Input], resources: Resources
    ) -> None:
        self.survey = survey
        # What is found in provisional voxels must not pass for the exact summary.
        stand_ins = [each.stage.key for each in reads if each.stage.is_provisional]
        key = digest(survey.key, stand_ins) if stand_ins else survey.key
        self.summary = resources.summaries.of(
            device_key(key, resources), survey.chunks, resources.budget_bytes
        )
        # Jobs with one key are shared, so they must add to one summary.
        key = digest(self.summary.token, [each.stage.key for each in reads])
        super().__init__(key, name, survey.grid, reads, survey.routines, resources)

    @property
    def cost_key(self) -> str:
        return self.survey.key

    def merge(self) -> None:
        """Make the summary's value, once it has every part."""
        self.summary.merge(self.survey.merge)

    def _compute(
        self, chunk: Index, blocks: Sequence[NDArray[Any]], session: Session
    ) -> NDArray[Any]:
        self.summary.add(chunk, self.survey.part(chunk, blocks))
        return np.empty(0)


def pass_work(stage: Stage) -> PassWork:
    """Return the work of a stage that is a pass."""
    assert isinstance(stage.work, PassWork)
    return stage.work
