"""A stage's work: how its chunks are computed, and what the scheduler must know of that."""

from __future__ import annotations

import enum
from abc import ABC, abstractmethod
from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple, TypeAlias

from chunkplan._devices import CPU, Chunk, Device, DeviceChoice, Piece, Placements, Report
from chunkplan._grid import Box, Index, Shape

Lookup: TypeAlias = Callable[[str, Box], Sequence[Piece]]
"""Gives the held regions that cover a span, by its stage's key."""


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


class Overdue(Exception):
    """A region of an op that takes one block a call proved slow, and was left unfinished."""


@dataclass(slots=True)
class Batch:
    """What one call is to compute: one region, or spans of one chunk. A source takes any."""

    spans: Sequence[Box]
    size: int
    """In blocks, with the padding that fills its bucket."""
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
    done: list[Chunk] = field(default_factory=list)
    """If it stopped in a region that goes block by block, the first chunks of that, in C order."""

    @property
    def chunks(self) -> list[Index]:
        """Unless it is a region."""
        return [span.start for span in self.spans]

    @property
    def is_region(self) -> bool:
        return self.spans[0].size > 1


class Work(ABC):
    slots: int | None = None
    """The most calls at once, among all stages with this `slot_key`."""
    slot_key = ""
    needs_core = True
    """False if a call mostly waits for storage, and so takes none of the engine's workers."""
    block_bytes = 0
    """What a call needs for each block, besides its inputs and its result."""
    summary_bytes: int | None = None
    """If a job gives a summary in place of voxels, its size. That is delivered, and never held."""
    cost: tuple[float, float] | None = None
    """As its op declares it."""
    chooses_batch = False
    """Whether its batch size is left to the cost model, and `batch` is only a limit."""
    is_blockwise = False
    """Whether its op is called once for each block, in a region too."""
    is_pooled = False
    """Whether it is made from a finer level, and so costs as much as that."""
    stored_per_voxel = 1
    """How many voxels of storage are read for each of its own, if it has no inputs."""
    epoch: int | None = None
    """That of the `Resources` that compute it; None if its values depend on no device."""

    @abstractmethod
    def run(self, batch: Batch) -> Sequence[Chunk]:
        """Compute each span into an array of its own."""

    def preparation(self) -> Callable[[], None] | None:
        """Work, such as compiling, that can be done while inputs load. It is given only once."""
        return None

    @property
    def batch(self) -> int:
        """The most blocks in a call that is made of several jobs."""
        return 1

    @property
    def first_batch(self) -> int:
        """If it chooses its batch size, the size until its cost is known."""
        return self.batch

    @property
    def buckets(self) -> Shape:
        """The only sizes that a call may have, in order. With none, it may have any."""
        return ()

    def max_region(self, *, is_view: bool) -> int:
        """The most chunks in one job. A view's jobs are small, so that a pan can drop them."""
        return 1

    @property
    def device(self) -> Device:
        """Where its next call would run. It never waits."""
        return CPU

    @property
    def gpu_use(self) -> GpuUse:
        return GpuUse.NONE

    def gathers_on_gpu(self, input_key: str) -> bool:
        """Whether it would best find the chunks of this input on the GPU."""
        return False

    @property
    def cost_key(self) -> Hashable | None:
        """Equal for stages whose calls cost the same on any one device; None for no other."""
        return None

    def bucket_for(self, blocks: int) -> int:
        return next((size for size in self.buckets if size >= blocks), blocks)

    def call_bytes(self, blocks: int) -> int:
        """The working memory of a call of separate chunks."""
        return self.bucket_for(blocks) * self.block_bytes

    def region_bytes(self, span: Box) -> int:
        """The working memory of a call of one region."""
        return self.call_bytes(span.size)

    def halo_share(self, span: Box) -> float:
        """Voxels of halo for each voxel of a job's result."""
        return 0.0
