"""A stage at one level and tiling: what the plan and the scheduler work with."""

from __future__ import annotations

import enum
import math
from abc import ABC, abstractmethod
from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any, NamedTuple, TypeAlias

import numpy as np

from chunkplan._devices import CPU, Chunk, Device, DeviceChoice, Placements, Report
from chunkplan._grid import ArrayInfo, Box, ChunkGrid, Index, Shape

STREAK_SECONDS = 0.004
"""After this long a streak starts no further block."""

Lookup: TypeAlias = Callable[[str, Index], Chunk]
"""Gives a held chunk, by its stage's key and its index."""


@dataclass(frozen=True)
class Resources:
    """What stages need to know of the engine that runs them."""

    budget_bytes: int
    device: DeviceChoice
    placements: Placements
    epoch: int = 0
    """How often the engine's device has been changed."""


class GpuUse(enum.Enum):
    NONE = enum.auto()
    PARTLY = enum.auto()
    """It has a step on the CPU too, and so as many calls at once as there are workers."""
    WHOLLY = enum.auto()
    ALONE = enum.auto()
    """It needs the memory that any other call would take."""


class Reach(NamedTuple):
    """What a chunk reads of the input that is guided by the others' values."""

    box: Box
    block: Box
    """The same, with any padding."""
    extra_bytes: int
    """Working memory beyond the stage's usual. A job that needs any has a call to itself."""


@dataclass(slots=True)
class Batch:
    """What one call is to compute."""

    chunks: Sequence[Index]
    size: int
    """With the padding that fills its bucket."""
    lookup: Lookup
    reaches: Sequence[Reach] = ()
    """What each chunk reads of the guided input, if there is one."""
    gpu_use: GpuUse = GpuUse.NONE
    """As it was scheduled."""
    stays: bool = False
    """Whether a stage on the GPU will read the results."""
    to_host: bool = True
    """Whether anything else will."""
    report: Report = field(default_factory=Report)
    streak: list[Chunk] | None = None
    """If the op is to be called once for each block: the results so far. See `takes_streaks`."""


class Stage(ABC):
    name: str
    key: str
    """Equal only for stages with equal chunks."""
    lineage: str
    """Like `key`, but the same at every level and tiling. Statistics are kept under it."""
    level: int
    grid: ChunkGrid
    info: ArrayInfo
    """Its chunks are those of `grid`, whatever this says."""
    inputs: tuple[Stage, ...] = ()
    """Each only once."""
    guided: Stage | None = None
    """The input whose reads are known only once the others are held. See `reach`."""
    guided_bytes: int = 0
    """What a chunk usually reads of that input."""
    is_one_to_one: bool = False
    """Whether each chunk reads just the chunk of the same index, of every input."""
    is_pooled: bool = False
    """Whether it is made from a finer level, and so costs as much as that."""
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
    halo_voxels: int = 0
    """Of one block."""
    cost: tuple[float, float] | None = None
    """As its op declares it."""
    chooses_batch: bool = False
    """Whether its batch size is left to the cost model, and `batch` is only a limit."""
    takes_streaks: bool = False
    """Whether calls of one block each may be started together. It may leave the last undone."""
    stored_per_voxel: int = 1
    """How many voxels of storage are read for each of its own, if it has no inputs."""

    @property
    def axes(self) -> tuple[str, ...]:
        return self.info.axes

    @property
    def dtype(self) -> np.dtype[Any]:
        return self.info.dtype

    @property
    @abstractmethod
    def batch(self) -> int:
        """The most blocks per call. Any of the stage's chunks can share a call."""

    @property
    def first_batch(self) -> int:
        """If it chooses its batch size, the size until its cost is known."""
        return self.batch

    @property
    def buckets(self) -> Shape:
        """The only sizes that a call may have, in order. With none, it may have any."""
        return ()

    @property
    def device(self) -> Device:
        """Where its next call would run. It never waits."""
        return CPU

    @property
    def gpu_use(self) -> GpuUse:
        return GpuUse.NONE

    def gathers_on_gpu(self, source: Stage) -> bool:
        """Whether it would best find the chunks of this input on the GPU."""
        return False

    @property
    def cost_key(self) -> Hashable:
        """Equal for stages whose calls cost the same on any one device."""
        return self.key

    def covering(self, box: Box) -> Box:
        """The span of the chunks that a read of `box` takes."""
        return self.grid.covering(box)

    @abstractmethod
    def reads(self, chunk: Index) -> tuple[Box, ...]:
        """The box of each input that computing `chunk` reads. It is empty for a guided one."""

    def reach(self, chunk: Index, lookup: Lookup) -> Reach:
        """Given that all of `reads` is held. Raises `ChunkError` if it would be too much."""
        raise NotImplementedError

    @abstractmethod
    def run(self, batch: Batch) -> Sequence[Chunk]:
        """Compute the chunks, each into an array of its own."""

    def preparation(self) -> Callable[[], None] | None:
        """Work, such as compiling, that can be done while inputs load. It is given only once."""
        return None

    def bucket_for(self, blocks: int) -> int:
        return next((size for size in self.buckets if size >= blocks), blocks)

    def call_bytes(self, blocks: int) -> int:
        """The working memory of a call."""
        return self.bucket_for(blocks) * self.work_bytes

    def chunk_bytes(self, chunk: Index) -> int:
        return math.prod(self.grid.shape_of(chunk)) * self.info.dtype.itemsize

    def span_bytes(self, span: Box) -> int:
        return self.grid.span_box(span).size * self.dtype.itemsize

    @cached_property
    def full_chunk_bytes(self) -> int:
        return math.prod(map(min, self.grid.chunks, self.grid.shape)) * self.dtype.itemsize

    @cached_property
    def upstream(self) -> tuple[Stage, ...]:
        """This stage and all that feed it, each once and after its inputs."""
        found = {stage.key: stage for each in self.inputs for stage in each.upstream}
        return (*found.values(), self)

    @property
    def most_declared_batch(self) -> int:
        """The largest batch that an op up to this one asks for."""
        return max((s.batch for s in self.upstream if s.inputs and not s.chooses_batch), default=1)

    @cached_property
    def epoch(self) -> int | None:
        """That of the `Resources` that compute it; None if its values depend on no device."""
        return next((each.epoch for each in self.inputs if each.epoch is not None), None)

    @cached_property
    def is_pooled_upstream(self) -> bool:
        """Whether one of its chunks may be made from any number of others."""
        return any(stage.is_pooled for stage in self.upstream)

    @cached_property
    def least_call_bytes(self) -> int:
        """What the smallest call of any stage up to this one may need."""
        return max(stage.call_bytes(1) for stage in self.upstream)

    @cached_property
    def most_ancestry_bytes(self) -> int:
        """A loose bound on one chunk together with all that it is made from."""
        inputs = sum(s.most_ancestry_bytes for s in self.inputs if s is not self.guided)
        return self.full_chunk_bytes + self.guided_bytes + self.most_inputs * inputs
