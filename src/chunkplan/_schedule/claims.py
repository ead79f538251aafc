"""The scheduler's records: claims, the jobs that they want, and the calls that run those.

A claim asks for chunks of one stage, and its backlog says in which order. A job computes one
region, and waits in its stage's lane. A call runs a batch of jobs. The comment on a field states
what is true of it between any two events of the state machine.
"""

from __future__ import annotations

import enum
import heapq
import itertools
import operator
from collections import deque
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple, Protocol, TypeAlias

from numpy.typing import NDArray

from chunkplan._devices import Piece
from chunkplan._graph.stage import Batch, Reach, Stage, ancestry_bytes
from chunkplan._grid import Box, Index, SpanMap
from chunkplan._grid.box import halves
from chunkplan._schedule.cache import HeldRegion

# Past this many chunks a box is no view, and rings around its centre would be long.
_MAX_CHUNKS_CENTRE_FIRST = 4096


class Tier(enum.IntEnum):
    """How urgent a claim is. Lower goes first."""

    NESTED = enum.auto()
    """A read that a running call is blocked on."""
    PREVIEW = enum.auto()
    SCREEN = enum.auto()
    READ = enum.auto()
    PREFETCH = enum.auto()
    BACKGROUND = enum.auto()

    @property
    def is_idle(self) -> bool:
        """Whether nobody waits for this tier's work."""
        return self >= Tier.PREFETCH

    @property
    def is_view(self) -> bool:
        """Whether this tier's work is for a window, or runs behind one, and so must be short."""
        return self not in (Tier.NESTED, Tier.READ)


Priority: TypeAlias = tuple[Tier, int, int, int]
"""The tier, the level, the claim's number, and the span's rank in the claim."""

JobSet: TypeAlias = dict["Job", None]
"""An ordered set, so that the same events always give the same instructions."""

Outcome: TypeAlias = NDArray[Any] | BaseException


class Receiver(Protocol):
    """Gets each of a claim's chunks once, on any thread and outside the scheduler's lock."""

    def receive(self, span: Box, outcome: Outcome) -> None:
        """Take the read-only voxels of `Stage.held_box(span)`, or the error in their place."""

    def abort(self, error: BaseException) -> None:
        """Learn that no more chunks will come, and why."""


@dataclass(slots=True, eq=False, repr=False)
class Claim:
    """A request for chunks of one stage, and through them for all that they are made from."""

    stage: Stage
    backlog: Backlog
    """The chunks that have not been admitted yet, in the order in which they are wanted."""
    tier: Tier
    receiver: Receiver
    shown: Box | None = None
    """A span that is on screen until the claim is released. Idle work never evicts its chunks."""
    keeps: bool = True
    """False if its chunks are used once, so that holding them would only push out their inputs."""
    is_shard: bool = False
    """Whether it is an export's shard. Many run at once, so it is not cut up among the workers."""
    stays: bool = False
    """Whether its receiver goes on with its chunks on the GPU."""
    order: tuple[Tier, int, int] = (Tier.READ, 0, 0)
    """The first three parts of its jobs' priority."""
    depth: int = 0
    """How many calls wait for it, each through the read of the one before."""
    admitted_spans: int = 0
    owed_chunks: int = 0
    """The number of chunks in all the `Job.owed` entries for this claim."""
    owing_jobs: int = 0
    """The number of jobs that have such an entry."""
    jobs: JobSet = field(default_factory=dict)
    """Exactly the jobs that list this claim."""
    needs_bytes: float = 0
    """What admitting its next span was last found to take; 0 if it has not been held back."""
    protected_bytes: int = 0
    """The size of the costlier held chunks that its lookahead and batches should not evict."""
    is_released: bool = False


class Delivery(NamedTuple):
    """A span for a claim's receiver: a piece that covers the span, or the span's error."""

    claim: Claim
    span: Box
    given: Piece | BaseException


class Phase(enum.Enum):
    """Where a job is in its life. A failed call or a guided input can send it back."""

    DEFERRED = enum.auto()
    """Its inputs, or the one that the others guide, have not been asked for yet."""
    WAITING = enum.auto()
    READY = enum.auto()
    RUNNING = enum.auto()
    GONE = enum.auto()
    """It was finished, failed, split or dropped."""


# Python 3.11 takes long to find a member in its enum, and each job asks a dozen times.
DEFERRED, WAITING, READY, RUNNING, GONE = Phase


@dataclass(slots=True, eq=False, repr=False)
class Job:
    """A `Job` computes one region: a span of one or more chunks of one stage."""

    lane: Lane
    span: Box
    size: int
    """The number of chunks in `span`."""
    result_bytes: int
    guided_bytes: int
    """The memory reserved for its guided input, until that is asked for."""
    phase: Phase = DEFERRED
    claims: dict[Claim, Priority] = field(default_factory=dict)
    """Empty only while it runs. Each job in `waits_for` has all of these claims too."""
    priority: Priority | None = None
    """The best priority in `claims`."""
    owed: dict[Claim, list[Box]] = field(default_factory=dict)
    """For those of `claims` that are on its own stage, the disjoint parts that they wait for."""
    waits_for: JobSet = field(default_factory=dict)
    """The jobs that compute its inputs. There are some exactly while it is WAITING."""
    dependents: JobSet = field(default_factory=dict)
    """Exactly the jobs that wait for this one."""
    pinned: list[HeldRegion] = field(default_factory=list)
    """The inputs that are held already. With `waits_for`, they cover each input chunk once."""
    is_guided: bool = False
    """Whether it has a guided input, and has asked for all the others."""
    reach: Reach | None = None
    """What it reads of the guided input, once the others have been held."""
    needs_bytes: float = 0
    """What expanding it was last found to take; 0 if it has not been held back."""
    max_jobs_in_call: int | None = None
    """A limit that is halved each time that a call with this job in it raises."""
    ready_at: float = 0.0
    has_lost_input: bool = False
    """Whether a chunk that it had pinned was lost with a GPU. It is true only while it runs."""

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
    """A `Call` runs a batch of one stage's jobs, on a worker thread."""

    stage: Stage
    jobs: list[Job]
    batch: Batch
    blocks: int
    """The blocks without padding. Of a region that stopped part-way, those that were begun."""
    working_bytes: int
    started_at: float
    number: int = 0
    """Its place, from 1, in the order in which an engine's calls start."""
    is_prefetch: bool = False
    bucket: int | None = None
    is_warm: bool = False
    """Whether a call like it had finished when it started."""
    awaited: dict[Claim, bool] = field(default_factory=dict)
    """The nested reads that it waits for, and whether each wait is certain."""
    is_blocked: bool = False
    """Whether `awaited` has any. It has then lent its worker."""
    was_told_to_stop: bool = False
    has_raised: bool = False

    @property
    def op_calls(self) -> int:
        """How many calls it is to the op, and so to the costs and the statistics."""
        return self.blocks if self.stage.work.is_blockwise else 1

    @property
    def padded_size(self) -> int:
        """The blocks in each call to the op, with the padding that fills a bucket."""
        return self.bucket or self.blocks // self.op_calls

    def should_stop(self) -> bool:
        """Return whether nothing wants the call's results. It needs no lock."""
        if not any(job.claims for job in self.jobs):
            self.was_told_to_stop = True
        return self.was_told_to_stop


class Lane:
    """The jobs of one stage, with the ready ones in a queue. It exists only while it has some."""

    def __init__(self, stage: Stage) -> None:
        self.stage = stage
        self.jobs: SpanMap[Job] = SpanMap()
        self.ready_chunks = 0
        self.running_chunks = 0
        # An entry is stale, and skipped, once its job has another priority or is not ready.
        self._heap: list[tuple[Priority, int, Job]] = []
        self._arrivals = itertools.count(1)

    def enqueue(self, job: Job, *, is_first: bool = False) -> None:
        """Queue a job that has become ready, or a ready job whose priority has changed."""
        assert job.priority is not None
        arrival = next(self._arrivals)
        heapq.heappush(self._heap, (job.priority, -arrival if is_first else arrival, job))
        if len(self._heap) > 4 * len(self.jobs) + 64:
            live = {entry[2]: entry for entry in self._heap if _is_live(entry)}
            self._heap = sorted(live.values())

    def first(self) -> Job | None:
        """Return the ready job with the best priority."""
        while self._heap and not _is_live(self._heap[0]):
            heapq.heappop(self._heap)
        return self._heap[0][2] if self._heap else None

    def take(self, max_blocks: int) -> list[Job]:
        """Start the first ready job, and those after it that can share its call."""
        taken: list[Job] = []
        blocks = 0
        max_jobs = max_blocks
        while (job := self.first()) is not None:
            max_jobs = min(max_jobs, job.max_jobs_in_call or max_jobs)
            # Only a storage read takes boxes of different shapes.
            if job.extra_bytes or (job.size > 1 and self.stage.inputs):
                max_jobs = 1
            if taken and (len(taken) >= max_jobs or blocks + job.size > max_blocks):
                break
            job.phase = RUNNING
            taken.append(job)
            blocks += job.size
        self.ready_chunks -= blocks
        self.running_chunks += blocks
        return taken


def _is_live(entry: tuple[Priority, int, Job]) -> bool:
    return entry[2].phase is READY and entry[2].priority == entry[0]


class Backlog:
    """The chunks that a claim has yet to ask for. They are cut into regions on demand.

    Spans go nearest to the centre of the voxels `towards` first or, without that, half by half.
    """

    def __init__(
        self,
        stage: Stage,
        spans: Iterable[Box],
        towards: Box | None = None,
        weights: Sequence[float] | None = None,
    ) -> None:
        self._sides = stage.grid.chunks
        self._weights = weights or stage.cut_weights
        self._twice_centre = (
            () if towards is None else tuple(map(operator.add, towards.start, towards.stop))
        )
        self._next: deque[Box] = deque()
        self._heap: list[tuple[int, Index, Index]] = []
        """The spans that come after `_next`, by their distance from the centre."""
        spans = [span for span in spans if span.size]
        self.total = sum(span.size for span in spans)
        """The number of chunks that it had at first."""
        self.extend(spans)

    @classmethod
    def of_box(cls, stage: Stage, box: Box, budget_bytes: int | None = None) -> Backlog:
        """Order a box's chunks centre first, unless rings of them would outgrow the cache."""
        span = stage.covering(box)
        if budget_bytes is not None and span.size and ancestry_bytes(stage, span) > budget_bytes:
            return cls.streamed(stage, [span])
        return cls(stage, [span], box if span.size <= _MAX_CHUNKS_CENTRE_FIRST else None)

    @classmethod
    def streamed(cls, stage: Stage, spans: Iterable[Box]) -> Backlog:
        """Order spans half by half, so that storage chunks and halos are soon finished with."""
        return cls(stage, spans, weights=_lengths_in_storage(stage))

    def __bool__(self) -> bool:
        return bool(self._next or self._heap)

    def peek(self, max_chunks: int) -> Box:
        """Return the next span, after halving it for good until it is small enough."""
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
        """Remove the span that `peek` returned."""
        self._next.popleft()

    def put_back(self, spans: Sequence[Box]) -> None:
        self._next.extendleft(reversed(spans))

    def drain(self) -> list[Box]:
        spans = [*self._next, *(Box(start, stop) for _, start, stop in self._heap)]
        self._next.clear()
        self._heap.clear()
        return spans

    def extend(self, spans: Iterable[Box]) -> None:
        if not self._twice_centre:
            self._next.extend(spans)
            return
        for span in spans:
            heapq.heappush(self._heap, (self._distance(span), span.start, span.stop))

    def _distance(self, span: Box) -> int:
        """Return the squared distance from the centre to a span's nearest chunk, in half voxels."""
        total = 0
        for first, stop, side, middle in zip(
            span.start, span.stop, self._sides, self._twice_centre, strict=False
        ):
            nearest = min(max(middle // (2 * side), first), stop - 1)
            total += ((2 * nearest + 1) * side - middle) ** 2
        return total


def _lengths_in_storage(stage: Stage) -> list[float]:
    """Return a chunk's sides in storage chunks. An op may drop an axis, or make voxels larger."""
    root = stage.upstream[0]
    counts = dict(
        zip(root.axes, map(operator.truediv, root.grid.shape, root.grid.chunks), strict=True)
    )
    shares = map(operator.truediv, stage.grid.chunks, stage.grid.shape)
    return list(map(operator.mul, (counts.get(letter, 1) for letter in stage.axes), shares))
