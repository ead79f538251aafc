"""Turn claims into jobs, no faster than memory allows.

A chunk is admitted together with everything that it is made from, and all of that is paid for
at once, so an admitted job can always finish. That is how a request larger than the budget
streams through it. A chunk whose whole ancestry cannot fit is taken apart depth first.
Where what a job reads depends on values, the usual amount is paid for until it is known.
"""

from __future__ import annotations

import itertools
from bisect import insort

from chunkplan._graph.plan import needs
from chunkplan._graph.stage import Lookup, Stage
from chunkplan._grid import Index
from chunkplan._schedule.cache import Cache
from chunkplan._schedule.jobs import Jobs
from chunkplan._schedule.turns import Turn, Turns
from chunkplan._schedule.work import Claim, Job, Phase, Tier

# A claim's chunks in flight: enough to fill batches, few enough that no event takes long.
_WINDOW_CHUNKS = 256
_WINDOW_BATCHES = 4
# Idle claims share one, since all of it is taken back whenever the view moves.
_IDLE_WINDOW_CHUNKS = 128
# Left for the blocks of running calls, or a full cache would squeeze every batch to one.
_WORKING_SHARE = 4


class Admission:
    def __init__(self, cache: Cache, jobs: Jobs, lookup: Lookup) -> None:
        self._cache, self._jobs, self._lookup = cache, jobs, lookup
        self._numbers = itertools.count()
        self.feeding: list[Claim] = []
        """Exactly the live claims with chunks still to admit, best first."""
        self.turns = Turns(jobs, self.feeding)

    def add(self, claim: Claim) -> None:
        claim.order = (claim.tier, claim.stage.level, next(self._numbers))
        self._feed(claim)
        if self.turns.is_paused:
            self.deliver_held(claim)

    def remove(self, claim: Claim) -> None:
        if claim.upcoming is not None:
            claim.upcoming = None
            self.feeding.remove(claim)

    def take_back(self, claim: Claim) -> None:
        """Drop a claim's waiting jobs, to admit them again later."""
        self._postpone_upcoming(claim)
        claim.postponed.extendleft(reversed(self._jobs.take_back(claim)))
        self._feed(claim)

    def deliver_held(self, claim: Claim) -> None:
        """In a pause, a screen's held chunks must not wait behind those to compute."""
        if claim.tier not in (Tier.PREVIEW, Tier.SCREEN):
            return
        self._postpone_upcoming(claim)
        chunks = [*claim.postponed, *claim.chunks]
        claim.postponed.clear()
        for index in chunks:
            if not self._deliver_if_held(claim, index):
                claim.postponed.append(index)
        self._feed(claim)

    def next_turn(self) -> Turn:
        """It also clears the line of the jobs whose turn it is not."""
        turn = self.turns.current()
        for claim in self.turns.out_of_turn(turn):
            self.take_back(claim)
        return turn

    def admit(self, turn: Turn) -> bool:
        """Admit what fits. True if it stopped only to keep this event short."""
        stuck, at = self._expand_deferred(), 0
        while at < len(self.feeding):
            claim = self.feeding[at]
            if self.turns.of(claim.tier) is not turn:
                at += 1
                continue
            # A job that is being taken apart may take long, and must not hold up better claims.
            if stuck is not None and stuck.priority and claim.order >= stuck.priority[:3]:
                return False
            window, sure = self._window(claim), 0
            while claim.upcoming is not None and claim.outstanding < window:
                if len(self._jobs.deliveries) >= _WINDOW_CHUNKS:
                    return True
                sure = sure - 1 if sure > 1 else self._sure_to_fit(claim)
                if not self._admit_next(claim, claim.upcoming, is_sure=sure > 0):
                    return False
                if stuck is None and self._jobs.deferred:
                    sure = 0
                    if self._expand_deferred() is not None:
                        return False
            at += claim.upcoming is not None
        return False

    def _window(self, claim: Claim) -> int:
        if not claim.tier.is_idle:
            batch = max(stage.batch for stage in claim.stage.upstream)
            window = max(_WINDOW_CHUNKS, _WINDOW_BATCHES * batch)
            # Topped up one by one, it would have its inputs read one by one too.
            return window if claim.outstanding <= window - window // _WINDOW_BATCHES else 0
        others = (each for each in self._jobs.claims[claim.tier] if each is not claim)
        taken = sum(each.outstanding for each in others)
        return max(_IDLE_WINDOW_CHUNKS, _WINDOW_BATCHES * claim.stage.most_declared_batch) - taken

    def _expand_deferred(self) -> Job | None:
        """As far as they fit. Returns the one that does not."""
        while (job := self._deepest_deferred()) is not None:
            room = self._room(job.lane.stage, is_idle=is_idle(job))
            room += job.promised_bytes * (job.reach is not None)
            if job.needs_bytes <= room:
                job.needs_bytes = self._jobs.bytes_to_expand(self._jobs.next_needs(job))
            if job.needs_bytes > room:
                return job
            self._jobs.expand(job, all_the_way=True)
        return None

    def force(self, turn: Turn, *, only_nested: bool) -> bool:
        """With nothing running, take one step although it may not fit. False if there is none."""
        if turn in (Turn.PREFETCH, Turn.PAUSED):
            return False
        # Background work may go as far as a read would, unless that evicts what is on screen.
        is_free = turn is Turn.AWAITED or not self._cache.screens
        job = self._deepest_deferred(only_nested=only_nested)
        if job is not None:
            step = self._jobs.bytes_of_step(self._jobs.next_needs(job))
            if not is_free and step > self._cache.idle_bytes:
                return False
            self._jobs.expand(job, all_the_way=False)
            return True
        for claim in self.feeding:
            stage, index = claim.stage, claim.upcoming
            if index is not None and not claim.outstanding and self.turns.of(claim.tier) is turn:
                if only_nested and claim.tier is not Tier.NESTED:
                    return False
                step = self._jobs.bytes_of_step(needs(stage, index, index))
                step += stage.chunk_bytes(index) + stage.guided_bytes
                if not is_free and step > self._cache.idle_bytes:
                    return False
                return self._admit_next(claim, index, is_sure=True, all_the_way=False)
        return False

    def admit_again(self, claim: Claim, index: Index) -> None:
        self._postpone_upcoming(claim)
        claim.postponed.appendleft(index)
        self._feed(claim)

    def _feed(self, claim: Claim) -> None:
        """Of a claim that is not among `feeding`."""
        claim.upcoming, claim.needs_bytes = _next_chunk(claim), 0
        if claim.upcoming is not None:
            insort(self.feeding, claim, key=lambda each: each.order)

    def _postpone_upcoming(self, claim: Claim) -> None:
        if claim.upcoming is not None:
            claim.postponed.appendleft(claim.upcoming)
            self.remove(claim)

    def _admit_next(
        self, claim: Claim, index: Index, *, is_sure: bool, all_the_way: bool = True
    ) -> bool:
        """Unless it `is_sure`, only if it fits."""
        if not self._deliver_if_held(claim, index):
            jobs = self._jobs
            known = jobs.find(claim.stage, index)
            if known is None and not is_sure and not self._fits(claim, index):
                return False
            job = known or jobs.create(claim.stage, index)
            jobs.want(job, claim, (*claim.order, claim.admitted))
            claim.outstanding += 1
            if known is None:
                jobs.expand(job, all_the_way)
        claim.admitted += 1
        claim.needs_bytes = 0
        claim.upcoming = _next_chunk(claim)
        if claim.upcoming is None:
            self.feeding.remove(claim)
        return True

    def _deliver_if_held(self, claim: Claim, index: Index) -> bool:
        if (held := self._cache.get(claim.stage.key, index)) is not None:
            self._cache.touch(held)
            self._jobs.deliveries.append((claim, index, held.chunk))
        return held is not None

    def _sure_to_fit(self, claim: Claim) -> int:
        """How many more of its chunks, whatever they are made from."""
        stage = claim.stage
        if stage.is_pooled_upstream:
            return 0
        room = self._room(stage, is_idle=claim.tier.is_idle) - claim.spared_bytes
        return room // max(stage.most_ancestry_bytes, 1)

    def _fits(self, claim: Claim, index: Index) -> bool:
        stage, room = claim.stage, self._room(claim.stage, is_idle=claim.tier.is_idle)
        if claim.outstanding:
            room -= claim.spared_bytes
        if stage.most_ancestry_bytes <= room and not stage.is_pooled_upstream:
            return True
        if claim.needs_bytes <= room:
            own = stage.chunk_bytes(index) + stage.guided_bytes
            claim.needs_bytes = own + self._jobs.bytes_to_expand(needs(stage, index, index))
        return claim.needs_bytes <= room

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
            if (job := next(filter(is_nested, waiting) if only_nested else waiting, None)) is None:
                return None
            if not job.is_guided or job.reach is not None:
                return job
            self._jobs.follow(job, self._lookup)


def _next_chunk(claim: Claim) -> Index | None:
    return claim.postponed.popleft() if claim.postponed else next(claim.chunks, None)


def is_idle(job: Job) -> bool:
    return job.priority is not None and job.priority[0] >= Tier.PREFETCH


def is_nested(job: Job) -> bool:
    return job.priority is not None and job.priority[0] == Tier.NESTED
