"""The scheduler's nouns: claims, jobs and calls."""

from __future__ import annotations

import enum
from collections import deque
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any, Protocol, TypeAlias

from numpy.typing import NDArray

from chunkplan._devices import Chunk
from chunkplan._graph.stage import Batch, Reach, Stage
from chunkplan._grid import Box, Index
from chunkplan._schedule.cache import Held

if TYPE_CHECKING:
    from chunkplan._schedule.line import Lane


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


Priority: TypeAlias = tuple[int, int, int, int]
"""Tier, level, the claim's number, and the chunk's rank from the claim's centre."""

JobSet: TypeAlias = dict["Job", None]
"""Ordered, so that the same events always give the same instructions."""

Outcome: TypeAlias = NDArray[Any] | BaseException


class Receiver(Protocol):
    """Gets a claim's chunks, on any thread and outside the scheduler's lock."""

    def receive(self, index: Index, outcome: Outcome) -> None: ...

    def abort(self, error: BaseException) -> None:
        """No more chunks will come."""


@dataclass(slots=True, eq=False, repr=False)
class Claim:
    """Wants chunks of one stage, in order, and through them the chunks that they are made from."""

    stage: Stage
    chunks: Iterator[Index]
    tier: Tier
    receiver: Receiver
    shown: Box | None = None
    """A span that is on screen until the claim is released. Idle work never evicts its chunks."""
    keeps: bool = True
    """False if its chunks are used once, so that holding them would only push out their inputs."""
    order: tuple[int, int, int] = (0, 0, 0)
    """The first three parts of its jobs' priority."""
    upcoming: Index | None = None
    """The next chunk to admit; None once all are."""
    postponed: deque[Index] = field(default_factory=deque)
    """Taken from `chunks` already. They come after `upcoming` and before the rest."""
    admitted: int = 0
    outstanding: int = 0
    """How many of `jobs` belong to its own stage."""
    jobs: JobSet = field(default_factory=dict)
    """Exactly the jobs that list this claim."""
    needs_bytes: float = 0
    """What admitting `upcoming` was last found to take; 0 if it has not been held back."""
    spared_bytes: int = 0
    """Of dearer chunks, which its lookahead and its batches should not push out."""
    is_released: bool = False


Delivery: TypeAlias = tuple[Claim, Index, Chunk | BaseException]


class Phase(enum.Enum):
    DEFERRED = enum.auto()
    """Its inputs, or the one that the others guide, have not been asked for yet."""
    WAITING = enum.auto()
    READY = enum.auto()
    RUNNING = enum.auto()
    GONE = enum.auto()
    """Held, failed or dropped."""


# Python 3.11 takes long to find a member in its enum, and each job asks a dozen times.
DEFERRED, WAITING, READY, RUNNING, GONE = Phase


@dataclass(slots=True, eq=False, repr=False)
class Job:
    """Computes one chunk of one stage."""

    lane: Lane
    index: Index
    result_bytes: int
    promised_bytes: int
    """Reserved for its guided input until that is asked for."""
    phase: Phase = Phase.DEFERRED
    claims: dict[Claim, Priority] = field(default_factory=dict)
    """Empty only while it runs. Each job in `waits_for` has all of these claims too."""
    priority: Priority | None = None
    """The best of `claims`."""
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
    """Halved each time that a call with this job in it raises."""
    ready_at: float = 0.0
    has_lost_input: bool = False
    """Only while it runs: a chunk that it had pinned went with a GPU."""

    @property
    def extra_bytes(self) -> int:
        return 0 if self.reach is None else self.reach.extra_bytes


@dataclass(slots=True, eq=False, repr=False)
class Call:
    """Runs a batch of jobs of one stage."""

    stage: Stage
    jobs: list[Job]
    batch: Batch
    working_bytes: int
    started_at: float
    number: int = 0
    """From 1, in the order in which an engine's calls start."""
    is_prefetch: bool = False
    bucket: int | None = None
    is_warm: bool = False
    """Whether a call like it had finished when it started."""
    is_blocked: bool = False
    """It waits for a nested read, and has lent its worker."""
    was_told_to_stop: bool = False
    has_raised: bool = False

    @property
    def op_calls(self) -> int:
        """How many calls it is to the op, and so to the costs and the statistics."""
        return 1 if self.batch.streak is None else len(self.jobs)

    def should_stop(self) -> bool:
        """Safe to call with no lock."""
        if not any(job.claims for job in self.jobs):
            self.was_told_to_stop = True
        return self.was_told_to_stop
