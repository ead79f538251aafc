"""A stage: one node of a pipeline at one level and chunk shape.

Its geometry (`Stage.needs`) is all that the plan and the scheduler walk. Its `Work` computes the
chunks, and says how calls should be batched and where they run.
"""

from __future__ import annotations

import enum
import math
import time
from abc import ABC, abstractmethod
from collections.abc import Callable, Hashable, Iterator, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any, NamedTuple, Protocol, TypeAlias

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
from chunkplan._digest import digest
from chunkplan._graph.geometry import BoxMapping
from chunkplan._graph.summaries import Summaries, Summary
from chunkplan._grid import ArrayInfo, Box, ChunkGrid, Index, Shape
from chunkplan._grid.box import grow, hull, intersect, whole

Lookup: TypeAlias = Callable[[str, Box], Sequence[Piece]]
"""A function that gives the held regions under a span, given the key of their stage."""

# Nothing is shared between time points or channels, so a region is cut across those first.
_APART_WEIGHT = 2.0**40
# The working memory of a built-in op's call until its cost is known, and on the CPU at most.
_FIRST_CPU_CALL_BYTES = 2 * 2**20
_FIRST_GPU_CALL_BYTES = 128 * 2**20
_MAX_CPU_CALL_BYTES = 64 * 2**20
# Cutting chunks this large out of a batch costs the CPU more than a call of their own.
_LONE_CPU_CHUNK_BYTES = 2 * 2**20
_MAX_BLOCKS = 128
POOLED_PREFIX = "pyramid:"
"""It starts the name of a stage that makes a coarse level from a finer one."""


@dataclass(frozen=True, eq=False, repr=False)
class Stage:
    """A grid of chunks, with the inputs that they are made from and the work that makes them."""

    name: str
    key: str
    """The key of its chunks in the cache. It is equal only for stages with equal chunks."""
    lineage: str
    """A key that is the same at every level and chunk shape. Statistics are kept under it."""
    level: int
    info: ArrayInfo
    """The result's description. Its `chunks` do not count: those of `grid` do."""
    grid: ChunkGrid
    work: Work
    reads: Sequence[Input] = ()
    """What it reads. One stage may be listed several times, with different mappings."""
    guided: GuidedInput | None = None
    overlap: Shape | None = None
    """If its chunks are to be blended, how far each reaches into its neighbours."""
    own_passes: Sequence[Stage] = ()
    """The passes whose summaries its work reads. The engine finishes them first."""

    @property
    def axes(self) -> tuple[str, ...]:
        return self.info.axes

    @property
    def dtype(self) -> np.dtype[Any]:
        return self.info.dtype

    def covering(self, box: Box) -> Box:
        """Return the span of the chunks that a read of `box` takes."""
        return self.grid.covering(box)

    def needs(self, span: Box) -> list[tuple[Stage, Box]]:
        """Return the span of each input that `span` is made from, leaving out a guided input.

        This is the one step of the walk, for the plan and the scheduler alike.
        """
        # A chunk at the volume's edge may be padded to full size.
        cells = self.grid.cells(span)
        spans: dict[str, tuple[Stage, Box]] = {}
        for stage, mapping in self.reads:
            needed = stage.covering(intersect(mapping.input_box(cells), stage.volume))
            known = spans.get(stage.key)
            spans[stage.key] = stage, needed if known is None else hull(needed, known[1])
        return list(spans.values())

    def held_box(self, span: Box) -> Box:
        """Return the voxels that a job gives. They never overhang the volume."""
        box = self.grid.span_box(span)
        return box if self.overlap is None else intersect(grow(box, self.overlap), self.volume)

    def span_bytes(self, span: Box) -> int:
        """Return the size of the results of a span's chunks."""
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
        """Return what a span's jobs set aside: their results, and their usual guided reads."""
        return self.span_bytes(span) + span.size * self.guided_bytes

    def pieces(self, lookup: Lookup) -> Pieces:
        """Return a function that gives the stage's held voxels under a box."""
        return lambda box: lookup(self.key, self.grid.covering(box))

    def gathering(self, boxes: Sequence[Box], lookup: Lookup, padding: Padding) -> Gathering:
        """Describe a batch of blocks of the stage's held voxels. The boxes have one shape."""
        shape = (len(boxes), *boxes[0].shape)
        return Gathering(boxes, self.grid.shape, self.pieces(lookup), padding, shape, self.dtype)

    @cached_property
    def inputs(self) -> tuple[Stage, ...]:
        """The stages that it reads, each once. The first is the one that its op is applied to."""
        stages = [each.stage for each in filter(None, (self.guided, *self.reads))]
        return tuple({each.key: each for each in stages}.values())

    @property
    def upstream(self) -> tuple[Stage, ...]:
        """This stage and all that feed it, each once and after its inputs."""
        return (*self._ancestors, self)

    @property
    def with_passes(self) -> tuple[Stage, ...]:
        """`upstream`, with the passes that those stages need and all that feeds these."""
        return (*self._needed, self)

    @cached_property
    def passes(self) -> tuple[Stage, ...]:
        """All the passes that it needs, each after those that it needs in turn."""
        return tuple(each for each in self._needed if each.work.summary is not None)

    @property
    def pending_passes(self) -> list[Stage]:
        return [each for each in self.passes if each.is_pending]

    @property
    def is_pending(self) -> bool:
        """Whether it is a pass that has not been finished."""
        return self.work.summary is not None and not self.work.summary.is_ready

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
        """The weight of each axis when a span is halved into regions with little halo."""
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
    def is_provisional(self) -> bool:
        """Whether its voxels only stand in, on screen, for those that a pass will give."""
        return any(stage.work.is_provisional for stage in self.with_passes)

    @cached_property
    def min_call_bytes(self) -> int:
        """The most memory that a call of one block needs, in this stage or any before it."""
        return max(stage.work.call_bytes(1) for stage in self.upstream)

    @property
    def max_declared_batch(self) -> int:
        """The largest batch that an op up to this one asks for."""
        works = (stage.work for stage in self.upstream if stage.inputs)
        return max((work.batch for work in works if not work.chooses_batch), default=1)

    @cached_property
    def _ancestors(self) -> tuple[Stage, ...]:
        return tuple({s.key: s for each in self.inputs for s in each.upstream}.values())

    @cached_property
    def _needed(self) -> tuple[Stage, ...]:
        before = (*self.inputs, *self.own_passes)
        return tuple({s.key: s for each in before for s in each.with_passes}.values())

    @cached_property
    def volume(self) -> Box:
        return whole(self.grid.shape)


class Input(NamedTuple):
    """An input of a stage, and how boxes of the result map to it."""

    stage: Stage
    mapping: BoxMapping


class GuidedInput(ABC):
    """An input whose mapping is known only once the other inputs are held."""

    stage: Stage
    usual_bytes: int
    """The size of what a chunk usually reads of the input."""

    @abstractmethod
    def reach(self, chunk: Index, lookup: Lookup) -> Reach:
        """Return what a chunk reads, or raise `ChunkError` if that would be too much."""


class Reach(NamedTuple):
    """What one chunk reads of a guided input."""

    box: Box
    block: Box
    """The box with any padding beyond the volume."""
    extra_bytes: int
    """Working memory beyond the stage's usual. A job that needs any has a call to itself."""


def ancestry(stage: Stage, span: Box) -> Iterator[tuple[Stage, Box]]:
    """Yield each stage with a span around all that `span` is made from, except guided inputs."""
    spans = {stage.key: span}
    for each in reversed(stage.upstream):
        if (own := spans.get(each.key)) is not None:
            yield each, own
            for source, needed in each.needs(own):
                spans[source.key] = hull(needed, spans.get(source.key, needed))


def ancestry_bytes(stage: Stage, span: Box) -> int:
    return sum(each.reserved_bytes(own) for each, own in ancestry(stage, span))


@dataclass(frozen=True)
class Resources:
    """What stages need to know of the engine that runs them."""

    budget_bytes: int
    device: DeviceChoice
    placements: Placements
    summaries: Summaries
    epoch: int = 0
    """How often the engine's device has been changed."""


class GpuUse(enum.Enum):
    """How much of a stage's work runs on the GPU."""

    NONE = enum.auto()
    PARTLY = enum.auto()
    """The stage has a step on the CPU too, and so as many calls at once as there are workers."""
    WHOLLY = enum.auto()
    ALONE = enum.auto()
    """A call needs the GPU memory that any other call would take."""


@dataclass(slots=True)
class Batch:
    """What one call computes: one region, or several single chunks. A source takes any spans."""

    spans: Sequence[Box]
    size: int
    """The number of blocks, with the padding that fills the bucket."""
    lookup: Lookup
    reaches: Sequence[Reach] = ()
    """What each chunk reads of the guided input, if there is one."""
    gpu_use: GpuUse = GpuUse.NONE
    """The stage's use of the GPU when the call was scheduled."""
    stays: bool = False
    """Whether a stage on the GPU will read the results."""
    to_host: bool = True
    """Whether anything else will read them."""
    report: Report = field(default_factory=Report)
    done: list[Chunk] = field(default_factory=list)
    """The chunks that were finished, in C order, if a block-by-block region stopped early."""

    @property
    def chunks(self) -> list[Index]:
        """The index of each chunk, for a batch that is not a region."""
        return [span.start for span in self.spans]

    @property
    def is_region(self) -> bool:
        return self.spans[0].size > 1


class Work(ABC):
    """How a stage's chunks are computed, and what the scheduler must know about that."""

    slots: int | None = None
    """The most calls at once, among all stages with this `slot_key`."""
    slot_key = ""
    needs_core = True
    """Whether a call takes one of the engine's workers. One that waits for storage does not."""
    block_bytes = 0
    """The memory that a call needs for each block, besides its inputs and its result."""
    summary_bytes: int | None = None
    """If a job gives a summary in place of voxels, its size. That is delivered, and never held."""
    summary: Summary | None = None
    """What its jobs add to, if its stage is a pass."""
    cost: tuple[float, float] | None = None
    """The seconds per call and per block, if the op declares them."""
    chooses_batch = False
    """Whether its batch size is left to the cost model, and `batch` is only a limit."""
    is_blockwise = False
    """Whether its op is called once for each block, in a region too."""
    is_pooled = False
    """Whether it is made from a finer level, and so costs as much as that."""
    is_provisional = False
    """Whether it does without a pass that the exact result needs."""
    is_cheap = False
    """Whether it makes a chunk from a smaller input about as fast as the chunk is copied."""
    stored_per_voxel = 1
    """How many voxels of storage are read for each of its own, if it has no inputs."""
    epoch: int | None = None
    """The epoch of the `Resources` that compute it; None if its values depend on no device."""

    @abstractmethod
    def run(self, batch: Batch) -> Sequence[Chunk]:
        """Compute each span into an array of its own."""

    def preparation(self) -> Callable[[], None] | None:
        """Return work, such as compiling, that can be done while inputs load; only once."""
        return None

    @property
    def batch(self) -> int:
        """The most blocks in a call that is made of several jobs."""
        return 1

    @property
    def first_batch(self) -> int:
        """The batch size until the cost is known, if `chooses_batch` is set."""
        return self.batch

    @property
    def buckets(self) -> Shape:
        """The only sizes that a call may have, in order. With none, it may have any."""
        return ()

    def max_region(self, *, is_view: bool) -> int:
        """Return the most chunks in one job. A view's jobs are small, so a pan can drop them."""
        return 1

    @property
    def device(self) -> Device:
        """The device that the next call would run on. Asking never waits."""
        return CPU

    @property
    def gpu_use(self) -> GpuUse:
        return GpuUse.NONE

    def gathers_on_gpu(self, input_key: str) -> bool:
        """Return whether the chunks of this input are best kept on the GPU."""
        return False

    @property
    def cost_key(self) -> Hashable | None:
        """A key shared by stages whose calls cost the same on one device; None to share none."""
        return None

    def bucket_for(self, blocks: int) -> int:
        return next((size for size in self.buckets if size >= blocks), blocks)

    def call_bytes(self, blocks: int) -> int:
        """Return the working memory of a call of separate chunks."""
        return self.bucket_for(blocks) * self.block_bytes

    def region_bytes(self, span: Box) -> int:
        """Return the working memory of a call of one region."""
        return self.call_bytes(span.size)

    def halo_share(self, span: Box) -> float:
        """Return the voxels of halo that a job reads for each voxel of its result."""
        return 0.0


class Overdue(Exception):
    """A region of an op that takes one block a call proved slow, and was left unfinished."""


class DeviceWork(Work):
    """Work whose calls run on the engine's device, in batches that suit that device."""

    max_blocks: int | None = None
    """The most blocks in a call, if the op declares that."""
    chunk_bytes: int

    def __init__(self, key: str, name: str, resources: Resources, parts: Sequence[Part]) -> None:
        """`key` and `name` are the stage's, and `parts` are what each call runs, in order."""
        self.epoch = resources.epoch
        self._parts = parts
        self._on_gpu = [part.can_use_gpu for part in parts]
        self._was_offered = False
        self._placement = resources.placements.of(key, name, can_use_gpu=any(self._on_gpu))

    @property
    def device(self) -> Device:
        return self._placement.device

    @property
    def batch(self) -> int:
        limit = self.max_blocks or 1
        if self.chooses_batch and self.device is CPU:
            if self.chunk_bytes >= _LONE_CPU_CHUNK_BYTES:
                return 1
            limit = max(1, min(_MAX_CPU_CALL_BYTES // self.block_bytes, _MAX_BLOCKS))
        elif self.chooses_batch:
            limit = min(self._placement.max_batch(self.block_bytes), _MAX_BLOCKS)
        return min(limit, self._placement.max_blocks or limit)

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
        return lambda: self._compile(self._placement.wait())

    def run(self, batch: Batch) -> Sequence[Chunk]:
        def work(session: Session) -> Sequence[Chunk]:
            start = time.perf_counter()
            if not self._is_ready(session.device):
                self._compile(session.device)
            batch.report.setup_seconds += time.perf_counter() - start
            for routine, device in self._routines(session.device):
                batch.report.compile_seconds += routine.claim_compile_seconds(device)
            return self._chunks(batch, session)

        halved = batch.size // 2 if batch.size > min(self.buckets, default=1) else None
        is_alone = batch.gpu_use is GpuUse.ALONE
        return self._placement.run(work, batch.report, halved, is_alone=is_alone)

    @abstractmethod
    def _chunks(self, batch: Batch, session: Session) -> Sequence[Chunk]:
        """Compute the batch in a session on the chosen device. Its kernels are compiled."""

    def _routines(self, device: Device) -> list[tuple[Compilable, Device]]:
        """Return each routine with the device that it runs on, if the stage is on `device`."""
        return [
            (routine, device if part.can_use_gpu else CPU)
            for part in self._parts
            for routine in part.routines
        ]

    def _is_ready(self, device: Device) -> bool:
        return all(routine.is_ready(own) for routine, own in self._routines(device))

    def _compile(self, device: Device) -> None:
        for routine, own in self._routines(device):
            routine.kernels(own)


@dataclass(eq=False)
class Part:
    """A part of a call, which runs on one device."""

    can_use_gpu: bool
    routines: Sequence[Compilable] = ()


class Compilable(Protocol):
    """Code that is compiled for a device before it runs there."""

    def kernels(self, device: Device) -> object:
        """Compile or load the kernels, the first time."""

    def is_ready(self, device: Device) -> bool:
        """Return whether `kernels` has nothing to do. This never waits."""

    def claim_compile_seconds(self, device: Device) -> float:
        """Return the time that compiling took, to the first caller only."""


def _overlapping_length(first: int, stop: int, side: int, overlap: int, length: int) -> int:
    """Add up the lengths of the chunks from `first` to `stop`, each grown and then clipped."""
    # These grow by the whole overlap on both sides. Only the few at either end do not.
    inner = range(max(first, -(-overlap // side)), min(stop, (length - overlap) // side))
    outer = [range(first, inner.start), range(inner.stop, stop)] if inner else [range(first, stop)]
    return len(inner) * (side + 2 * overlap) + sum(
        min((i + 1) * side + overlap, length) - max(i * side - overlap, 0)
        for ends in outer
        for i in ends
    )


def device_key(key: str, resources: Resources) -> str:
    """Tie a key to the engine's device. Devices round differently, so they share no chunks."""
    return digest(key, resources.epoch) if resources.epoch else key


def pyramid_name(name: str) -> str:
    return POOLED_PREFIX + name
