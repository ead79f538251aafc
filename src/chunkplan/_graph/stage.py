"""A stage at one level and tiling: what the plan and the scheduler work with."""

from __future__ import annotations

import math
from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any, TypeAlias

import numpy as np
from numpy.typing import NDArray

from chunkplan._devices import DeviceChoice
from chunkplan._grid import Box, ChunkGrid, Index

Lookup: TypeAlias = Callable[[str, Index], NDArray[Any]]
"""Gives a held chunk, by its stage's key and its index."""


@dataclass(frozen=True)
class Resources:
    """What stages need to know of the engine that runs them."""

    budget_bytes: int
    device: DeviceChoice


class Stage(ABC):
    name: str
    key: str
    """Equal only for stages with equal chunks."""
    lineage: str
    """Like `key`, but the same at every level and tiling. Statistics are kept under it."""
    level: int
    grid: ChunkGrid
    axes: tuple[str, ...]
    dtype: np.dtype[Any]
    inputs: tuple[Stage, ...] = ()
    slots: int | None = None
    """The most calls at once, among all stages with this `slot_key`."""
    slot_key: str
    needs_core: bool = True
    """False if a call mostly waits for storage, and so takes none of the engine's workers."""
    is_cached: bool = True
    """False if its chunks are only delivered. No stage can then take it as an input."""
    work_bytes: int = 0
    """What a call needs per block besides its inputs and its result."""
    most_inputs: int = 0
    """The most chunks of any one input that a chunk reads."""
    cost: tuple[float, float] | None = None

    @property
    @abstractmethod
    def batch(self) -> int:
        """The most blocks per call. Any of the stage's chunks can share a call."""

    def covering(self, box: Box) -> Box:
        """The span of the chunks that a read of `box` takes."""
        return self.grid.covering(box)

    @abstractmethod
    def reads(self, chunk: Index) -> tuple[Box, ...]:
        """The box of each input that computing `chunk` reads."""

    @abstractmethod
    def run(self, chunks: Sequence[Index], lookup: Lookup) -> list[NDArray[Any]]:
        """Compute `chunks`, each into an array of its own."""

    def preparation(self) -> Callable[[], None] | None:
        """Work, such as compiling, that can be done while inputs load. It is given only once."""
        return None

    def call_bytes(self, blocks: int) -> int:
        """The working memory of a call."""
        return blocks * self.work_bytes

    def chunk_bytes(self, chunk: Index) -> int:
        size = self.dtype.itemsize
        for i, side, length in zip(chunk, self.grid.chunks, self.grid.shape, strict=True):
            size *= min(side, length - i * side)
        return size

    @cached_property
    def full_chunk_bytes(self) -> int:
        return math.prod(map(min, self.grid.chunks, self.grid.shape)) * self.dtype.itemsize

    @cached_property
    def upstream(self) -> tuple[Stage, ...]:
        """This stage and all that feed it, each once and after its inputs."""
        found = {stage.key: stage for each in self.inputs for stage in each.upstream}
        return (*found.values(), self)

    @cached_property
    def most_work_bytes(self) -> int:
        return max(stage.work_bytes for stage in self.upstream)

    @cached_property
    def most_ancestry_bytes(self) -> int:
        """A loose bound on one chunk together with all that it is made from."""
        inputs = sum(stage.most_ancestry_bytes for stage in self.inputs)
        return self.full_chunk_bytes + self.most_inputs * inputs
