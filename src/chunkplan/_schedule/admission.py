"""Turn claims into jobs, no faster than memory allows."""

from __future__ import annotations

import enum
import itertools
import math
from bisect import insort
from collections.abc import Iterator, Sequence

from chunkplan._graph.stage import Stage
from chunkplan._grid import Box
from chunkplan._grid.box import at, contains, intersect, points
from chunkplan._schedule.cache import Cache, Held
from chunkplan._schedule.claims import Claim, Delivery, Job, Phase, Tier
from chunkplan._schedule.costs import Costs, Sizing
from chunkplan._schedule.jobs import Found, Jobs, Needs

# --- Whose turn it is. Work that nobody waits for goes on only while no better work is waiting.
#
# Claims whose turn it is not have running jobs only. So they take no place in the line or in a
# batch, and no memory beyond that of their calls.


class Turn(enum.IntEnum):
    """Lower goes first."""

    AWAITED = enum.auto()
    PREFETCH = enum.auto()
    BACKGROUND = enum.auto()
    PAUSED = enum.auto()
    """Its jobs may stand in line, but none starts."""


_RUNNING = dict.fromkeys(Tier, Turn.AWAITED) | {
    Tier.PREFETCH: Turn.PREFETCH,
    Tier.BACKGROUND: Turn.BACKGROUND,
}
# A program that waits for a read may be on the GUI thread, which alone could end the pause.
_PAUSED = dict.fromkeys(Tier, Turn.PAUSED) | dict.fromkeys((Tier.NESTED, Tier.READ), Turn.AWAITED)


class Turns:
    def __init__(self, jobs: Jobs, feeding: Sequence[Claim]) -> None:
        self._claims = jobs.claims
        self._feeding = feeding
        self.is_paused = False

    def of(self, tier: Tier) -> Turn:
        return (_PAUSED if self.is_paused else _RUNNING)[tier]

    @property
    def is_contested(self) -> bool:
        """Whether any claim may have to wait for its turn."""
        is_feeding = bool(self._feeding) and self._feeding[-1].tier.is_idle
        has_jobs = bool(self._claims[Tier.PREFETCH] or self._claims[Tier.BACKGROUND])
        return self.is_paused or is_feeding or has_jobs

    def current(self) -> Turn:
        """The best that has work waiting, to be admitted or to start."""
        if not self.is_contested:
            return Turn.AWAITED
        turns = (self.of(claim.tier) for claim in self._feeding)
        best = next((turn for turn in turns if turn is not Turn.PAUSED), Turn.PAUSED)
        for tier, claims in self._claims.items():
            if self.of(tier) < best and any(map(_has_waiting_jobs, claims)):
                best = self.of(tier)
        return best

    def out_of_turn(self, turn: Turn) -> Iterator[Claim]:
        """Those that have jobs waiting although they come after `turn`."""
        if self.is_contested:
            for tier, claims in self._claims.items():
                if self.of(tier) > turn:
                    yield from filter(_has_waiting_jobs, list(claims))


def _has_waiting_jobs(claim: Claim) -> bool:
    return any(job.phase is not Phase.RUNNING for job in claim.jobs)


# --- Turn claims into jobs, no faster than memory allows.
#
# A region is admitted together with everything that it is made from, and all of that is paid for at
# once, so an admitted job can always finish. That is how a request larger than the budget streams
# through it. A region that cannot fit is halved, and a chunk whose whole ancestry cannot is taken
# apart depth first. Where what a job reads depends on values, the usual amount is paid for until it
# is known.

# A claim's chunks in flight: enough to fill batches, few enough that no event takes long.
_WINDOW_CHUNKS = 256
_WINDOW_BATCHES = 4
# However large its regions, it may have this many more than can run, whose inputs are being read.
_REGIONS_AHEAD = 2
# Idle claims share one, since all of it is taken back whenever the view moves.
_IDLE_WINDOW_CHUNKS = 128
_IDLE_WINDOW_VOXELS = 2**23
# A region is halved if it is made from more chunks that are each a job, as a server's are.
_MAX_LONE_JOBS = 1024
# So is a span of which so many separate parts are held, queued or missing.
_MAX_FRAGMENTS = 64
# Left for the blocks of running calls, or a full cache would squeeze every batch to one.
_WORKING_SHARE = 4


class Admission:
    def __init__(self, cache: Cache, jobs: Jobs, sizing: Sizing, costs: Costs) -> None:
        self._cache = cache
        self._jobs = jobs
        self._sizing = sizing
        self._costs = costs
        self._numbers = itertools.count()
        self.feeding: list[Claim] = []
        """Exactly the live claims with chunks still to admit, best first."""
        self.turns = Turns(jobs, self.feeding)

    def add(self, claim: Claim) -> None:
        # Nested reads go depth first, so that few calls are blocked at once.
        claim.order = (claim.tier, -claim.depth or claim.stage.level, next(self._numbers))
        self._feed(claim)
        if self.turns.is_paused:
            self.deliver_held(claim)

    def remove(self, claim: Claim) -> None:
        if claim in self.feeding:
            self.feeding.remove(claim)

    def nest(self, claim: Claim) -> None:
        """A call turns out to wait for a claim that was made elsewhere."""
        self.remove(claim)
        self._jobs.move(claim, Tier.NESTED)
        self._feed(claim)

    def take_back(self, claim: Claim) -> None:
        """Drop a claim's waiting jobs, to admit them again later."""
        self.admit_again(claim, self._jobs.take_back(claim))

    def admit_again(self, claim: Claim, spans: list[Box]) -> None:
        self.remove(claim)
        claim.backlog.put_back(spans)
        self._feed(claim)

    def deliver_held(self, claim: Claim) -> None:
        """In a pause, a screen's held chunks must not wait behind those to compute."""
        if claim.tier not in (Tier.PREVIEW, Tier.SCREEN):
            return
        self.remove(claim)
        for span in claim.backlog.drain():
            held, jobs, missing = self._jobs.find(claim.stage, span)
            self._deliver(claim, span, held)
            claim.backlog.extend([*(intersect(job.span, span) for job in jobs), *missing])
        self._feed(claim)

    def next_turn(self) -> Turn:
        """It also clears the line of the jobs whose turn it is not."""
        turn = self.turns.current()
        for claim in self.turns.out_of_turn(turn):
            self.take_back(claim)
        return turn

    def admit(self, turn: Turn) -> bool:
        """Admit what fits. True if it stopped only to keep this event short."""
        stuck = self._expand_deferred()
        place = 0
        while place < len(self.feeding):
            claim = self.feeding[place]
            if self.turns.of(claim.tier) is not turn:
                place += 1
                continue
            # A job that is being taken apart may take long, and must not hold up better claims.
            if stuck is not None and stuck.priority and claim.order >= stuck.priority[:3]:
                return False
            chunks, regions = self._window(claim)
            most = 0
            while claim.backlog and (claim.outstanding < chunks or claim.regions < regions):
                if len(self._jobs.deliveries) >= _WINDOW_CHUNKS:
                    return True
                most = most or self._sizing.claimed_group(claim)
                if not self._admit_if_it_fits(claim, most):
                    return False
                if stuck is None and self._jobs.deferred and self._expand_deferred() is not None:
                    return False
            place += bool(claim.backlog)
        return False

    def _window(self, claim: Claim) -> tuple[int, int]:
        """It is fed until it has so many chunks in flight, and so many regions."""
        if not claim.tier.is_idle:
            batch = max(stage.work.batch for stage in claim.stage.upstream)
            window = max(_WINDOW_CHUNKS, _WINDOW_BATCHES * batch)
            # Topped up one by one, it would have its inputs read one by one too.
            is_low = claim.outstanding <= window - window // _WINDOW_BATCHES
            return window * is_low, self._costs.at_once(claim.stage) + _REGIONS_AHEAD
        others = (each for each in self._jobs.claims[claim.tier] if each is not claim)
        stage = claim.stage
        window = min(_IDLE_WINDOW_CHUNKS, _IDLE_WINDOW_VOXELS // math.prod(stage.grid.chunks))
        busy = max(stage.most_declared_batch, self._costs.at_once(stage))
        window = max(window, _WINDOW_BATCHES * busy)
        return window - sum(each.outstanding for each in others), 0

    def _expand_deferred(self) -> Job | None:
        """As far as they fit. Returns the one that does not."""
        while (job := self._deepest_deferred()) is not None:
            stage = job.lane.stage
            room = self._room(stage, is_idle=job.is_idle)
            room += job.promised_bytes * (job.reach is not None)
            if job.needs_bytes <= room:
                job.needs_bytes = self._jobs.expansion(
                    stage, self._jobs.next_needs(job)
                ).total_bytes
            if job.needs_bytes > room:
                return job
            self._jobs.expand(job, all_the_way=True)
        return None

    def force(self, turn: Turn, *, only_nested: bool) -> bool:
        """With nothing running, take one step although it may not fit. False if there is none."""
        if turn in (Turn.PREFETCH, Turn.PAUSED):
            return self._halve_next(turn)
        # Background work may go as far as a read would, unless that evicts what is on screen.
        is_free = turn is Turn.AWAITED or not self._cache.screens
        job = self._deepest_deferred(only_nested=only_nested)
        if job is not None:
            if job.size > 1:
                self._jobs.split(job)
            elif self._clear_the_way(job.lane.stage, self._jobs.next_needs(job), 0, is_free):
                self._jobs.expand(job, all_the_way=False)
            else:
                return False
            return True
        if (claim := self._first_unserved(turn)) is None:
            return False
        if only_nested and claim.tier is not Tier.NESTED:
            return False
        if self._halve_next(turn):
            return True
        stage = claim.stage
        span = claim.backlog.peek(1)
        own = stage.reserved_bytes(span)
        if not self._clear_the_way(stage, stage.needs(span), own, is_free):
            return False
        self._admit(claim, span, self._jobs.find(stage, span), all_the_way=False)
        return True

    def _first_unserved(self, turn: Turn) -> Claim | None:
        own = (claim for claim in self.feeding if self.turns.of(claim.tier) is turn)
        return next((claim for claim in own if not claim.outstanding), None)

    def _halve_next(self, turn: Turn) -> bool:
        """False if the claim that is held back wants only one chunk."""
        if turn is Turn.PAUSED or (claim := self._first_unserved(turn)) is None:
            return False
        if (size := claim.backlog.peek(self._sizing.claimed_group(claim)).size) > 1:
            claim.backlog.peek(size - 1)
            claim.needs_bytes = 0
        return size > 1

    def _clear_the_way(self, stage: Stage, needs: Needs, own_bytes: int, is_free: bool) -> bool:
        """For a forced step. Where a whole region cannot be pinned, its part is made again."""
        cache = self._cache
        step = own_bytes + self._jobs.bytes_of_step(needs)
        if not is_free and step > cache.idle_bytes:
            return False
        overhanging = [
            held
            for source, span in needs
            for held in cache.overlapping(source.key, span)
            if not (held.pins or contains(span, held.span)) and (is_free or held not in cache.shown)
        ]
        if step + sum(held.nbytes for held in overhanging) > self._room(stage, is_idle=not is_free):
            for held in overhanging:
                cache.discard(held)
        return True

    def _feed(self, claim: Claim) -> None:
        """Of a claim that is not among `feeding`."""
        claim.needs_bytes = 0
        if claim.backlog:
            insort(self.feeding, claim, key=lambda each: each.order)

    def _admit_if_it_fits(self, claim: Claim, most: int) -> bool:
        stage = claim.stage
        room = self._room(stage, is_idle=claim.tier.is_idle)
        room -= claim.spared_bytes * bool(claim.outstanding)
        while True:
            span = claim.backlog.peek(most)
            found = self._jobs.find(stage, span)
            if len(found.held) + len(found.jobs) + len(found.missing) > _MAX_FRAGMENTS:
                most = span.size - 1
                continue
            if not found.missing:
                break
            if claim.needs_bytes > max(room, 0):
                return False
            own = sum(map(stage.reserved_bytes, found.missing))
            needs = [each for part in found.missing for each in stage.needs(part)]
            more = self._jobs.expansion(stage, needs)
            is_heavy = own + more.reserved_bytes > self._sizing.ancestry_bytes
            if span.size > 1 and (is_heavy or more.lone_jobs > _MAX_LONE_JOBS):
                most = span.size - 1
                continue
            claim.needs_bytes = own + more.total_bytes
            if claim.needs_bytes > room:
                return False
            break
        self._admit(claim, span, found, all_the_way=True)
        return True

    def _admit(self, claim: Claim, span: Box, found: Found, *, all_the_way: bool) -> None:
        """The span that the claim's backlog has next."""
        jobs = self._jobs
        priority = (*claim.order, claim.admitted)
        self._deliver(claim, span, found.held)
        for job in found.jobs:
            jobs.owe(job, claim, intersect(job.span, span), priority)
        for part in found.missing:
            is_group = part.size > 1 and self._sizing.claimed_region(claim) == 1
            if is_group:
                jobs.read_ahead(claim, part, priority)
            for each in map(at, points(part)) if is_group else [part]:
                jobs.owe(job := jobs.create(claim.stage, each), claim, each, priority)
                jobs.expand(job, all_the_way)
        claim.admitted += 1
        claim.needs_bytes = 0
        claim.backlog.pop()
        if not claim.backlog:
            self.feeding.remove(claim)

    def _deliver(self, claim: Claim, span: Box, held: list[Held]) -> None:
        for each in held:
            self._cache.touch(each)
            self._jobs.deliveries.append(Delivery(claim, intersect(each.span, span), each.piece))

    def _room(self, stage: Stage, *, is_idle: bool) -> int:
        cache = self._cache
        for_calls = max(
            cache.budget_bytes // _WORKING_SHARE,
            cache.working_bytes,
            stage.least_call_bytes,
            *[lane.stage.least_call_bytes for lane in self._jobs.lanes.values()],
        )
        return (cache.idle_bytes if is_idle else cache.free_bytes) + cache.working_bytes - for_calls

    def _deepest_deferred(self, *, only_nested: bool = False) -> Job | None:
        """Its reach is known by then, if that is what it waits with."""
        deferred = self._jobs.deferred
        while True:
            while deferred and deferred[-1].phase is not Phase.DEFERRED:
                deferred.pop()
            waiting = (job for job in reversed(deferred) if job.phase is Phase.DEFERRED)
            job = next((each for each in waiting if each.is_nested or not only_nested), None)
            if job is None or not job.is_guided or job.reach is not None:
                return job
            self._jobs.follow(job)
