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
from chunkplan._schedule.work import Claim, Job, Phase, Tier

# A claim's chunks in flight: enough to fill batches, few enough that no event takes long.
_WINDOW_CHUNKS = 256
_WINDOW_BATCHES = 4
# Left for the blocks of running calls, or a full cache would squeeze every batch to one.
_WORKING_SHARE = 4


class Admission:
    def __init__(self, cache: Cache, jobs: Jobs, lookup: Lookup) -> None:
        self._cache, self._jobs, self._lookup = cache, jobs, lookup
        self._numbers = itertools.count()
        self.feeding: list[Claim] = []
        """Exactly the live claims with chunks still to admit, best first."""

    def add(self, claim: Claim) -> None:
        claim.order = (claim.tier, claim.stage.level, next(self._numbers))
        claim.upcoming = next(claim.chunks, None)
        if claim.upcoming is not None:
            insort(self.feeding, claim, key=lambda each: each.order)

    def remove(self, claim: Claim) -> None:
        if claim.upcoming is not None:
            claim.upcoming = None
            self.feeding.remove(claim)

    def admit(self) -> bool:
        """Admit what fits. True if it stopped only to keep this event short."""
        stuck, at = self._expand_deferred(), 0
        while at < len(self.feeding):
            claim = self.feeding[at]
            # A job that is being taken apart may take long, and must not hold up better claims.
            if stuck is not None and stuck.priority and claim.order >= stuck.priority[:3]:
                return False
            batch = max(stage.batch for stage in claim.stage.upstream)
            window = max(_WINDOW_CHUNKS, _WINDOW_BATCHES * batch)
            while claim.upcoming is not None and claim.outstanding < window:
                if len(self._jobs.deliveries) >= _WINDOW_CHUNKS:
                    return True
                if not self._admit_next(claim, claim.upcoming, force=False):
                    return False
                if stuck is None and self._expand_deferred() is not None:
                    return False
            at += claim.upcoming is not None
        return False

    def _expand_deferred(self) -> Job | None:
        """As far as they fit. Returns the one that does not."""
        while (job := self._deepest_deferred()) is not None:
            room = self._room(job.lane.stage) + job.promised_bytes * (job.reach is not None)
            if job.needs_bytes <= room:
                job.needs_bytes = self._jobs.bytes_to_expand(self._jobs.next_needs(job))
            if job.needs_bytes > room:
                return job
            self._jobs.expand(job, all_the_way=True)
        return None

    def force(self, *, only_nested: bool) -> bool:
        """With nothing running, take one step although it may not fit. False if there is none."""
        job = self._deepest_deferred(only_nested=only_nested)
        if job is not None:
            self._jobs.expand(job, all_the_way=False)
            return True
        for claim in self.feeding:
            if claim.upcoming is not None and not claim.outstanding:
                if only_nested and claim.tier is not Tier.NESTED:
                    return False
                return self._admit_next(claim, claim.upcoming, force=True)
        return False

    def admit_again(self, claim: Claim, index: Index) -> None:
        self._admit(claim, index, force=True)

    def _admit_next(self, claim: Claim, index: Index, *, force: bool) -> bool:
        if not self._admit(claim, index, force=force):
            return False
        claim.admitted += 1
        claim.needs_bytes = 0
        claim.upcoming = next(claim.chunks, None)
        if claim.upcoming is None:
            self.feeding.remove(claim)
        return True

    def _admit(self, claim: Claim, index: Index, *, force: bool) -> bool:
        stage = claim.stage
        if (held := self._cache.get(stage.key, index)) is not None:
            self._cache.touch(held)
            self._jobs.deliveries.append((claim, index, held.chunk))
        else:
            known = self._jobs.find(stage, index)
            if known is None and not force and not self._fits(claim, index):
                return False
            job = known or self._jobs.create(stage, index)
            self._jobs.want(job, claim, (*claim.order, claim.admitted))
            claim.outstanding += 1
            if known is None:
                self._jobs.expand(job, all_the_way=not force)
        return True

    def _fits(self, claim: Claim, index: Index) -> bool:
        stage, room = claim.stage, self._room(claim.stage)
        if claim.outstanding:
            room -= claim.spared_bytes
        if stage.most_ancestry_bytes <= room and not stage.is_pooled_upstream:
            return True
        if claim.needs_bytes <= room:
            own = stage.chunk_bytes(index) + stage.guided_bytes
            claim.needs_bytes = own + self._jobs.bytes_to_expand(needs(stage, index, index))
        return claim.needs_bytes <= room

    def _room(self, stage: Stage) -> int:
        cache = self._cache
        for_calls = max(
            cache.budget_bytes // _WORKING_SHARE,
            cache.working_bytes,
            stage.least_call_bytes,
            *[lane.stage.least_call_bytes for lane in self._jobs.lanes.values()],
        )
        return cache.free_bytes + cache.working_bytes - for_calls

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


def is_nested(job: Job) -> bool:
    return job.priority is not None and job.priority[0] == Tier.NESTED
