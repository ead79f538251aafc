"""A stage at one level and tiling: its geometry and its work."""

from __future__ import annotations

import enum
import math
import time
from abc import ABC, abstractmethod
from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any, NamedTuple, TypeAlias

import numpy as np

from chunkplan._devices import (
    CPU,
    Chunk,
    Device,
    DeviceChoice,
    Gathering,
    Padding,
    Piece,
    Pieces,
    Placements,
    Report,
    Session,
)
from chunkplan._devices.routines import Routine
from chunkplan._digest import digest
from chunkplan._graph.geometry import Mapping
from chunkplan._grid import ArrayInfo, Box, ChunkGrid, Index, Shape
from chunkplan._grid.box import grow, hull, intersect, whole

# --- A stage's work: how its chunks are computed, and what the scheduler must know of that.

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


# --- A stage at one level and tiling: its geometry, for the plan and the scheduler, and its work.

# Nothing is shared between time points or channels, so a region is cut across those first.
_APART_WEIGHT = 2.0**40


class Input(NamedTuple):
    stage: Stage
    mapping: Mapping


class GuidedInput(ABC):
    """An input whose mapping is known only once the other inputs are held."""

    stage: Stage
    usual_bytes: int
    """What a chunk usually reads of it."""

    @abstractmethod
    def reach(self, chunk: Index, lookup: Lookup) -> Reach:
        """Raises `ChunkError` if it would be too much."""


@dataclass(frozen=True, eq=False, repr=False)
class Stage:
    name: str
    key: str
    """Equal only for stages with equal chunks."""
    lineage: str
    """Like `key`, but the same at every level and tiling. Statistics are kept under it."""
    level: int
    info: ArrayInfo
    """Its chunks are those of `grid`, whatever this says."""
    grid: ChunkGrid
    work: Work
    reads: Sequence[Input] = ()
    """A stage may be read in several ways."""
    guided: GuidedInput | None = None
    overlap: Shape | None = None
    """If its chunks are to be blended, how far each reaches into its neighbours."""

    @property
    def axes(self) -> tuple[str, ...]:
        return self.info.axes

    @property
    def dtype(self) -> np.dtype[Any]:
        return self.info.dtype

    def covering(self, box: Box) -> Box:
        """The span of the chunks that a read of `box` takes."""
        return self.grid.covering(box)

    def needs(self, span: Box) -> list[tuple[Stage, Box]]:
        """The span of each input that a span is made from, but for a guided one.

        This is the one step of the walk, for the plan and the scheduler alike.
        """
        # A chunk at the volume's edge may be padded to full size.
        cells = self.grid.cells(span)
        spans: dict[str, tuple[Stage, Box]] = {}
        for stage, mapping in self.reads:
            needed = stage.covering(intersect(mapping.input_box(cells), stage._volume))
            known = spans.get(stage.key)
            spans[stage.key] = stage, needed if known is None else hull(needed, known[1])
        return list(spans.values())

    def held_box(self, span: Box) -> Box:
        """The voxels that a job gives. They never overhang the volume."""
        box = self.grid.span_box(span)
        return box if self.overlap is None else intersect(grow(box, self.overlap), self._volume)

    def span_bytes(self, span: Box) -> int:
        """Of the results of its chunks."""
        if self.work.summary_bytes is not None:
            return self.work.summary_bytes
        if self.overlap is None:
            return self.grid.span_box(span).size * self.dtype.itemsize
        sides = map(
            _overlapping_length,
            span.start,
            span.stop,
            self.grid.chunks,
            self.overlap,
            self.grid.shape,
        )
        return math.prod(sides) * self.dtype.itemsize

    def reserved_bytes(self, span: Box) -> int:
        """What its jobs set aside: their results, and what they usually read of a guided input."""
        return self.span_bytes(span) + span.size * self.guided_bytes

    def pieces(self, lookup: Lookup) -> Pieces:
        """Its held voxels."""
        return lambda box: lookup(self.key, self.grid.covering(box))

    def gathering(self, boxes: Sequence[Box], lookup: Lookup, padding: Padding) -> Gathering:
        """Blocks of its held voxels, all of one shape."""
        shape = (len(boxes), *boxes[0].shape)
        return Gathering(boxes, self.grid.shape, self.pieces(lookup), padding, shape, self.dtype)

    @cached_property
    def inputs(self) -> tuple[Stage, ...]:
        """Each only once. The first is the one that its op is applied to."""
        stages = [each.stage for each in filter(None, (self.guided, *self.reads))]
        return tuple({each.key: each for each in stages}.values())

    @property
    def upstream(self) -> tuple[Stage, ...]:
        """This stage and all that feed it, each once and after its inputs."""
        return (*self._ancestors, self)

    @property
    def guided_bytes(self) -> int:
        return 0 if self.guided is None else self.guided.usual_bytes

    @property
    def cost_key(self) -> Hashable:
        return self.work.cost_key or self.key

    @cached_property
    def full_chunk_bytes(self) -> int:
        overlap = self.overlap or (0,) * len(self.axes)
        sides = map(min, grow(whole(self.grid.chunks), overlap).shape, self.grid.shape)
        return math.prod(sides) * self.dtype.itemsize

    @cached_property
    def cut_weights(self) -> tuple[float, ...]:
        """For halving a span into regions with little halo."""
        sides = zip(self.axes, self.grid.chunks, strict=True)
        return tuple(side * (1.0 if letter in "zyx" else _APART_WEIGHT) for letter, side in sides)

    @cached_property
    def epoch(self) -> int | None:
        return next((s.work.epoch for s in self.upstream[::-1] if s.work.epoch is not None), None)

    @cached_property
    def is_pooled_upstream(self) -> bool:
        """Whether one of its chunks may be made from any number of others."""
        return any(stage.work.is_pooled for stage in self.upstream)

    @cached_property
    def least_call_bytes(self) -> int:
        """What the smallest call of any stage up to this one may need."""
        return max(stage.work.call_bytes(1) for stage in self.upstream)

    @property
    def most_declared_batch(self) -> int:
        """The largest batch that an op up to this one asks for."""
        works = (stage.work for stage in self.upstream if stage.inputs)
        return max((work.batch for work in works if not work.chooses_batch), default=1)

    @cached_property
    def _ancestors(self) -> tuple[Stage, ...]:
        return tuple({s.key: s for each in self.inputs for s in each.upstream}.values())

    @cached_property
    def _volume(self) -> Box:
        return whole(self.grid.shape)


def _overlapping_length(first: int, stop: int, side: int, overlap: int, length: int) -> int:
    """Of the chunks from `first` to `stop` on one axis, each grown and clipped, added up."""
    # These grow by the whole overlap on both sides. Only the few at either end do not.
    inner = range(max(first, -(-overlap // side)), min(stop, (length - overlap) // side))
    outer = [range(first, inner.start), range(inner.stop, stop)] if inner else [range(first, stop)]
    return len(inner) * (side + 2 * overlap) + sum(
        min((i + 1) * side + overlap, length) - max(i * side - overlap, 0)
        for ends in outer
        for i in ends
    )


# --- Work whose calls run on the engine's device, in batches that suit it.

# The working memory of a built-in op's call until its cost is known, and on the CPU at most.
_FIRST_CPU_CALL_BYTES = 2 * 2**20
_FIRST_GPU_CALL_BYTES = 128 * 2**20
_MAX_CPU_CALL_BYTES = 64 * 2**20
# Cutting chunks this large out of a batch costs the CPU more than a call of their own.
_LONE_CPU_CHUNK_BYTES = 2 * 2**20
_MAX_BLOCKS = 128


def device_key(key: str, resources: Resources) -> str:
    """Devices round differently, so their chunks must never pass for each other."""
    return digest(key, resources.epoch) if resources.epoch else key


class DeviceWork(Work):
    max_blocks: int | None = None
    """In a call, as its op declares it."""
    chunk_bytes: int

    def __init__(self, key: str, name: str, resources: Resources, on_gpu: Sequence[bool]) -> None:
        """The key and the name are its stage's. `on_gpu` says which steps a GPU can run."""
        self.epoch = resources.epoch
        self._on_gpu = on_gpu
        self._was_offered = False
        self._placement = resources.placements.of(key, name, can_use_gpu=any(on_gpu))

    @property
    def device(self) -> Device:
        return self._placement.device

    @property
    def batch(self) -> int:
        most = self.max_blocks or 1
        if self.chooses_batch and self.device is CPU:
            if self.chunk_bytes >= _LONE_CPU_CHUNK_BYTES:
                return 1
            most = max(1, min(_MAX_CPU_CALL_BYTES // self.block_bytes, _MAX_BLOCKS))
        elif self.chooses_batch:
            most = min(self._placement.most_at(self.block_bytes), _MAX_BLOCKS)
        return min(most, self._placement.most_blocks or most)

    @property
    def first_batch(self) -> int:
        call_bytes = _FIRST_CPU_CALL_BYTES if self.device is CPU else _FIRST_GPU_CALL_BYTES
        return max(1, call_bytes // self.block_bytes)

    @property
    def gpu_use(self) -> GpuUse:
        if self.device is CPU:
            return GpuUse.NONE
        if self._placement.runs_alone:
            return GpuUse.ALONE
        return GpuUse.WHOLLY if all(self._on_gpu) else GpuUse.PARTLY

    def gathers_on_gpu(self, input_key: str) -> bool:
        return self._on_gpu[0] and self.device is not CPU

    def preparation(self) -> Callable[[], None] | None:
        was_offered = self._was_offered
        self._was_offered = True
        if was_offered or (self._placement.is_settled and self._is_ready(self.device)):
            return None
        return lambda: self._prepare(self._placement.wait())

    def run(self, batch: Batch) -> Sequence[Chunk]:
        def work(session: Session) -> Sequence[Chunk]:
            start = time.perf_counter()
            if not self._is_ready(session.device):
                self._prepare(session.device)
            batch.report.setup_seconds += time.perf_counter() - start
            batch.report.compile_seconds += self._claim_compile_seconds(session.device)
            return self._chunks(batch, session)

        halved = batch.size // 2 if batch.size > min(self.buckets, default=1) else None
        is_alone = batch.gpu_use is GpuUse.ALONE
        return self._placement.run(work, batch.report, halved, is_alone=is_alone)

    @abstractmethod
    def _is_ready(self, device: Device) -> bool: ...

    @abstractmethod
    def _prepare(self, device: Device) -> None: ...

    @abstractmethod
    def _claim_compile_seconds(self, device: Device) -> float: ...

    @abstractmethod
    def _chunks(self, batch: Batch, session: Session) -> Sequence[Chunk]: ...


class RoutineWork(DeviceWork):
    """Work that is one routine, with kernels of its own."""

    _routine: Routine

    def _is_ready(self, device: Device) -> bool:
        return self._routine.is_ready(device)

    def _prepare(self, device: Device) -> None:
        self._routine.kernels(device)

    def _claim_compile_seconds(self, device: Device) -> float:
        return self._routine.claim_compile_seconds(device)
