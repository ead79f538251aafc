"""The scheduler's nouns: claims, jobs and calls."""

from __future__ import annotations

import enum
import heapq
import operator
from collections import deque
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any, NamedTuple, Protocol, TypeAlias

from numpy.typing import NDArray

from chunkplan._devices import Piece
from chunkplan._graph.plan import ancestry_bytes
from chunkplan._graph.stage import Batch, Reach, Stage
from chunkplan._grid import Box, ChunkSet, Index
from chunkplan._grid.box import halves
from chunkplan._schedule.cache import Held

if TYPE_CHECKING:
    from chunkplan._schedule.jobs import Lane

# --- The chunks that a claim has yet to ask for, in order. They are cut into regions on demand.

# Past this many chunks a box is no view, and rings around its centre would be long.
_MAX_CHUNKS_CENTRE_FIRST = 4096


class Backlog:
    """Its spans go nearest to the centre of `towards` first or, without that, half by half."""

    def __init__(
        self,
        stage: Stage,
        spans: Iterable[Box],
        towards: Box | None = None,
        weights: Sequence[float] | None = None,
    ) -> None:
        self._sides = stage.grid.chunks
        self._weights = weights or stage.cut_weights
        self._centre = (
            () if towards is None else tuple(map(operator.add, towards.start, towards.stop))
        )
        """In half voxels."""
        self._next: deque[Box] = deque()
        self._heap: list[tuple[int, Index, Index]] = []
        """What comes after `_next`."""
        spans = [span for span in spans if span.size]
        self.total = sum(span.size for span in spans)
        """The chunks that it had at first."""
        self.extend(spans)

    @classmethod
    def of_box(cls, stage: Stage, box: Box, budget_bytes: int | None = None) -> Backlog:
        """Centre first, unless it is large or streams: rings would outgrow the cache."""
        span = stage.covering(box)
        if budget_bytes is not None and span.size and ancestry_bytes(stage, span) > budget_bytes:
            return cls(stage, [span], weights=_lengths_in_storage(stage))
        return cls(stage, [span], box if span.size <= _MAX_CHUNKS_CENTRE_FIRST else None)

    @classmethod
    def of_chunks(cls, stage: Stage, chunks: Iterable[Index], towards: Box) -> Backlog:
        return cls(stage, ChunkSet.of_indices(chunks).spans(), towards)

    def __bool__(self) -> bool:
        return bool(self._next or self._heap)

    def peek(self, max_chunks: int) -> Box:
        """The next span, cut down to that size. It stays so."""
        while not self._next:
            _, start, stop = heapq.heappop(self._heap)
            if (span := Box(start, stop)).size <= max_chunks:
                self._next.append(span)
            else:
                self.extend(halves(span, self._weights))
        while self._next[0].size > max_chunks:
            self._next.extendleft(reversed(halves(self._next.popleft(), self._weights)))
        return self._next[0]

    def pop(self) -> None:
        """The span that was peeked at."""
        self._next.popleft()

    def put_back(self, spans: Sequence[Box]) -> None:
        self._next.extendleft(reversed(spans))

    def drain(self) -> list[Box]:
        spans = [*self._next, *(Box(start, stop) for _, start, stop in self._heap)]
        self._next.clear()
        self._heap.clear()
        return spans

    def extend(self, spans: Iterable[Box]) -> None:
        if not self._centre:
            self._next.extend(spans)
            return
        for span in spans:
            heapq.heappush(self._heap, (self._distance(span), span.start, span.stop))

    def _distance(self, span: Box) -> int:
        """Of its nearest chunk, squared."""
        total = 0
        for first, stop, side, middle in zip(
            span.start, span.stop, self._sides, self._centre, strict=False
        ):
            nearest = min(max(middle // (2 * side), first), stop - 1)
            total += ((2 * nearest + 1) * side - middle) ** 2
        return total


def _lengths_in_storage(stage: Stage) -> list[float]:
    """Of a chunk, in storage chunks. An op may have dropped an axis, or made voxels larger."""
    root = stage.upstream[0]
    counts = dict(
        zip(root.axes, map(operator.truediv, root.grid.shape, root.grid.chunks), strict=True)
    )
    shares = map(operator.truediv, stage.grid.chunks, stage.grid.shape)
    return list(map(operator.mul, (counts.get(letter, 1) for letter in stage.axes), shares))


# --- The scheduler's nouns: claims, jobs and calls.


class Tier(enum.IntEnum):
    """Lower goes first."""

    NESTED = enum.auto()
    """A read that a running call is blocked on."""
    PREVIEW = enum.auto()
    SCREEN = enum.auto()
    READ = enum.auto()
    PREFETCH = enum.auto()
    BACKGROUND = enum.auto()

    @property
    def is_idle(self) -> bool:
        """Whether nobody waits for its work."""
        return self >= Tier.PREFETCH

    @property
    def is_view(self) -> bool:
        """Whether its work is for a window, or runs behind one, and so must be short."""
        return self not in (Tier.NESTED, Tier.READ)


Priority: TypeAlias = tuple[Tier, int, int, int]
"""Tier, level, the claim's number, and the span's rank in the claim."""

JobSet: TypeAlias = dict["Job", None]
"""Ordered, so that the same events always give the same instructions."""

Outcome: TypeAlias = NDArray[Any] | BaseException


class Receiver(Protocol):
    """Gets each of a claim's chunks once, on any thread and outside the scheduler's lock."""

    def receive(self, span: Box, outcome: Outcome) -> None:
        """The voxels of `Stage.held_box(span)`, not to be written to, or why there are none."""

    def abort(self, error: BaseException) -> None:
        """No more chunks will come."""


@dataclass(slots=True, eq=False, repr=False)
class Claim:
    """Wants chunks of one stage, in order, and through them the chunks that they are made from."""

    stage: Stage
    backlog: Backlog
    tier: Tier
    receiver: Receiver
    shown: Box | None = None
    """A span that is on screen until the claim is released. Idle work never evicts its chunks."""
    keeps: bool = True
    """False if its chunks are used once, so that holding them would only push out their inputs."""
    is_shard: bool = False
    """It is one of many at once, and so is not cut up to be shared among the workers."""
    stays: bool = False
    """Whether its receiver goes on with its chunks on the GPU."""
    order: tuple[Tier, int, int] = (Tier.READ, 0, 0)
    """The first three parts of its jobs' priority."""
    depth: int = 0
    """How many calls wait for it, each through the read of the one before."""
    admitted: int = 0
    outstanding: int = 0
    """How many chunks its jobs owe it."""
    regions: int = 0
    """How many jobs owe it any."""
    jobs: JobSet = field(default_factory=dict)
    """Exactly the jobs that list this claim."""
    needs_bytes: float = 0
    """What admitting its next span was last found to take; 0 if it has not been held back."""
    spared_bytes: int = 0
    """Of dearer chunks, which its lookahead and its batches should not push out."""
    is_released: bool = False


class Delivery(NamedTuple):
    claim: Claim
    span: Box
    given: Piece | BaseException
    """A piece may have more than the span."""


class Phase(enum.Enum):
    DEFERRED = enum.auto()
    """Its inputs, or the one that the others guide, have not been asked for yet."""
    WAITING = enum.auto()
    READY = enum.auto()
    RUNNING = enum.auto()
    GONE = enum.auto()
    """Held, failed, split or dropped."""


# Python 3.11 takes long to find a member in its enum, and each job asks a dozen times.
DEFERRED, WAITING, READY, RUNNING, GONE = Phase


@dataclass(slots=True, eq=False, repr=False)
class Job:
    """Computes one region: a span of one or more chunks of one stage."""

    lane: Lane
    span: Box
    size: int
    """In chunks."""
    result_bytes: int
    promised_bytes: int
    """Reserved for its guided input until that is asked for."""
    phase: Phase = Phase.DEFERRED
    claims: dict[Claim, Priority] = field(default_factory=dict)
    """Empty only while it runs. Each job in `waits_for` has all of these claims too."""
    priority: Priority | None = None
    """The best of `claims`."""
    owed: dict[Claim, list[Box]] = field(default_factory=dict)
    """For those of `claims` that are on its own stage, the disjoint parts that they wait for."""
    waits_for: JobSet = field(default_factory=dict)
    dependents: JobSet = field(default_factory=dict)
    """Exactly the jobs that wait for this one."""
    pinned: list[Held] = field(default_factory=list)
    """The inputs that are held already."""
    is_guided: bool = False
    """Whether it has asked for all inputs but the guided one."""
    reach: Reach | None = None
    """What it reads of that one, once the others have been held."""
    needs_bytes: float = 0
    """What expanding it was last found to take; 0 if it has not been held back."""
    most_in_call: int | None = None
    """Jobs. It is halved each time that a call with this job in it raises."""
    ready_at: float = 0.0
    has_lost_input: bool = False
    """Only while it runs: a chunk that it had pinned went with a GPU."""

    @property
    def extra_bytes(self) -> int:
        return 0 if self.reach is None else self.reach.extra_bytes

    @property
    def is_idle(self) -> bool:
        return self.priority is not None and self.priority[0].is_idle

    @property
    def is_nested(self) -> bool:
        return self.priority is not None and self.priority[0] is Tier.NESTED

    @property
    def is_for_view(self) -> bool:
        return self.priority is None or self.priority[0].is_view


@dataclass(slots=True, eq=False, repr=False)
class Call:
    """Runs a batch of jobs of one stage."""

    stage: Stage
    jobs: list[Job]
    batch: Batch
    blocks: int
    """Without padding. Of a region that stopped part-way, those that were begun."""
    working_bytes: int
    started_at: float
    number: int = 0
    """From 1, in the order in which an engine's calls start."""
    is_prefetch: bool = False
    bucket: int | None = None
    is_warm: bool = False
    """Whether a call like it had finished when it started."""
    awaited: dict[Claim, bool] = field(default_factory=dict)
    """The nested reads that it waits for, and whether that is sure."""
    is_blocked: bool = False
    """It has some, and so has lent its worker."""
    was_told_to_stop: bool = False
    has_raised: bool = False

    @property
    def is_surely_blocked(self) -> bool:
        return any(self.awaited.values())

    @property
    def op_calls(self) -> int:
        """How many calls it is to the op, and so to the costs and the statistics."""
        return self.blocks if self.stage.work.is_blockwise else 1

    @property
    def padded_size(self) -> int:
        """Of each of those."""
        return self.bucket or self.blocks // self.op_calls

    def should_stop(self) -> bool:
        """Safe to call with no lock."""
        if not any(job.claims for job in self.jobs):
            self.was_told_to_stop = True
        return self.was_told_to_stop
