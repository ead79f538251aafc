"""The graph of jobs: who wants each, what it waits for, and how it ends."""

from __future__ import annotations

import math
from collections import OrderedDict
from collections.abc import Iterator, Sequence

from chunkplan._devices import Chunk, Remote, Retry
from chunkplan._errors import ChunkError, describe
from chunkplan._graph.plan import needs
from chunkplan._graph.stage import Lookup, Stage
from chunkplan._grid import Box, Index
from chunkplan._grid.box import points
from chunkplan._schedule.cache import Cache
from chunkplan._schedule.line import Lane
from chunkplan._schedule.made import Made
from chunkplan._schedule.stats import Counters
from chunkplan._schedule.work import (
    DEFERRED,
    GONE,
    READY,
    RUNNING,
    WAITING,
    Claim,
    Delivery,
    Job,
    Priority,
    Tier,
)

# Every parameter edit makes new stages, so what is remembered of old ones is bounded.
_STAGES_REMEMBERED = 1024
_FAILURES_REMEMBERED_PER_STAGE = 16_384
# A coarse chunk may be made from millions. Past this many, it is taken apart step by step.
_MOST_OP_JOBS_AT_ONCE = 4096


class Jobs:
    def __init__(self, cache: Cache) -> None:
        self._cache = cache
        self.now, self.has_lost_chunks = 0.0, False
        self.lanes: dict[str, Lane] = {}
        self.claims: dict[Tier, dict[Claim, None]] = {tier: {} for tier in Tier}
        """Exactly the claims that have jobs."""
        self.deferred: list[Job] = []
        """Holds every deferred job, the deepest last, among jobs that have moved on."""
        self.deliveries: list[Delivery] = []
        self.counters: OrderedDict[str, Counters] = OrderedDict()
        self.failures: OrderedDict[str, dict[Index, str]] = OrderedDict()
        """As text: an exception would keep the arrays of its frames."""

    def __iter__(self) -> Iterator[Job]:
        return (job for lane in self.lanes.values() for job in lane.jobs.values())

    def find(self, stage: Stage, index: Index) -> Job | None:
        lane = self.lanes.get(stage.key)
        return None if lane is None else lane.jobs.get(index)

    def create(self, stage: Stage, index: Index) -> Job:
        if (lane := self.lanes.get(stage.key)) is None:
            lane = self.lanes[stage.key] = Lane(stage, self._counters_for(stage))
        job = lane.jobs[index] = Job(lane, index, stage.chunk_bytes(index), stage.guided_bytes)
        lane.counters.jobs += 1
        self._cache.reserved_bytes += job.result_bytes + job.promised_bytes
        if self.failures and (failed := self.failures.get(stage.key)):
            failed.pop(index, None)
        return job

    def expand(self, job: Job, all_the_way: bool) -> None:
        """Pin a deferred job's held inputs and make jobs of the rest, deferred or expanded."""
        stage = job.lane.stage
        if not stage.inputs:
            self.make_ready(job)
        elif stage.is_one_to_one:
            for source in stage.inputs:
                self._need(job, source, job.index, all_the_way)
            self._wait(job)
        else:
            self._ask_for(job, self.next_needs(job), all_the_way)

    def next_needs(self, job: Job) -> list[tuple[Stage, Box]]:
        """What expanding a deferred job asks for."""
        stage = job.lane.stage
        if stage.guided is None or job.reach is None:
            return needs(stage, job.index, job.index)
        return [(stage.guided, stage.guided.covering(job.reach.box))]

    def follow(self, job: Job, lookup: Lookup) -> None:
        """Work out a job's reach from its other inputs. The job fails if that is too large."""
        try:
            job.reach = job.lane.stage.reach(job.index, lookup)
        except Retry:
            self.forget_lost()
        except ChunkError as error:
            self.fail(job, error)

    def _ask_for(self, job: Job, spans: list[tuple[Stage, Box]], all_the_way: bool) -> None:
        job.is_guided, job.needs_bytes = job.lane.stage.guided is not None, 0
        if job.reach is not None:
            self._cache.reserved_bytes -= job.promised_bytes
            job.promised_bytes = 0
        for stage, span in spans:
            for index in points(span):
                self._need(job, stage, index, all_the_way)
        self._wait(job)

    def _need(self, job: Job, stage: Stage, index: Index, all_the_way: bool) -> None:
        if (held := self._cache.get(stage.key, index)) is not None:
            self._cache.pin(held)
            job.pinned.append(held)
            return
        known = self.find(stage, index)
        needed = known or self.create(stage, index)
        needed.dependents[job] = job.waits_for[needed] = None
        for claim, priority in job.claims.items():
            self.want(needed, claim, priority)
        if known is None and all_the_way:
            self.expand(needed, all_the_way)
        elif needed.phase is DEFERRED:
            self.deferred.append(needed)

    def _wait(self, job: Job) -> None:
        job.phase = WAITING
        if not job.waits_for:
            self._move_on(job)

    def _move_on(self, job: Job) -> None:
        """All that it has asked for is held."""
        if job.is_guided and job.reach is None:
            job.phase = DEFERRED
            self.deferred.append(job)
        else:
            self.make_ready(job)

    def bytes_to_expand(self, spans: list[tuple[Stage, Box]]) -> float:
        """What asking for them all the way would newly pin or reserve; infinite if too much."""
        total, op_jobs, unseen = 0, 0, list(spans)
        seen: set[tuple[str, Index]] = set()
        while unseen:
            stage, span = unseen.pop()
            for index in points(span):
                if (stage.key, index) in seen:
                    continue
                seen.add((stage.key, index))
                if (held := self._cache.get(stage.key, index)) is not None:
                    total += 0 if held.pins else held.nbytes
                elif self.find(stage, index) is None:
                    total += stage.chunk_bytes(index) + stage.guided_bytes
                    if stage.inputs:
                        op_jobs += 1
                        unseen += needs(stage, index, index)
                    if op_jobs > _MOST_OP_JOBS_AT_ONCE:
                        return math.inf
        return total

    def bytes_of_step(self, spans: list[tuple[Stage, Box]]) -> int:
        """The most that asking for them, and for nothing further, could pin or reserve."""
        return sum(stage.span_bytes(span) + span.size * stage.guided_bytes for stage, span in spans)

    def want(self, job: Job, claim: Claim, priority: Priority) -> None:
        # A claim's chunks come in order, so the first priority that it gives a job is its best.
        if claim in job.claims:
            return
        job.claims[claim] = priority
        claim.jobs[job] = self.claims[claim.tier][claim] = None
        if job.priority is None:
            job.priority = priority
        elif priority < job.priority:
            self._prioritise(job, priority)
        for needed in job.waits_for:
            self.want(needed, claim, priority)

    def release(self, claim: Claim) -> None:
        """Withdraw a claim, dropping the waiting jobs that only it wanted."""
        wanted, claim.jobs, claim.outstanding = claim.jobs, {}, 0
        self.claims[claim.tier].pop(claim, None)
        for job in wanted:
            del job.claims[claim]
            if job.claims:
                self._prioritise(job, min(job.claims.values()))
            elif job.phase is RUNNING:
                job.priority = None
            else:
                self.drop(job)

    def take_back(self, claim: Claim) -> list[Index]:
        """Withdraw a claim from its waiting jobs. Returns its own chunks among them, in order."""
        waiting = [job for job in claim.jobs if job.phase is not RUNNING]
        own = [job.index for job in waiting if job.lane.stage.key == claim.stage.key]
        claim.outstanding -= len(own)
        for job in waiting:
            del job.claims[claim]
            self._unlist(job, claim)
            if job.claims:
                self._prioritise(job, min(job.claims.values()))
            else:
                self._remove(job, None)
        return own

    def make_ready(self, job: Job) -> None:
        lane, job.phase, job.ready_at = job.lane, READY, self.now
        lane.ready += 1
        lane.enqueue(job)

    def requeue(self, jobs: Sequence[Job]) -> None:
        """The jobs of a call that gave no result."""
        for job in jobs:
            if not job.claims:
                self.drop(job)
            elif job.has_lost_input:
                self._expand_again(job)
            else:
                self.make_ready(job)

    def forget_lost(self) -> None:
        """Take a lost GPU's chunks out of the cache, pinned or not. They are computed again."""
        lost = {h for h in self._cache if isinstance(h.chunk, Remote) and h.chunk.is_lost}
        self.has_lost_chunks |= bool(lost)
        readers = [job for job in self if not lost.isdisjoint(job.pinned)] if lost else []
        for job in readers:
            for held in lost.intersection(job.pinned):
                job.pinned.remove(held)
                self._cache.unpin(held)
            job.has_lost_input = True
        for held in lost:
            self._cache.discard(held)
        for job in readers:
            if job.phase is not RUNNING:
                self._expand_again(job)

    def finish(self, job: Job, chunk: Chunk, seconds_per_byte: float, made: Made) -> None:
        stage, readers = job.lane.stage, job.dependents
        if not stage.is_cached or (not readers and _is_used_once(job)):
            self._remove(job, chunk)
            return
        held = self._cache.add(stage, job.index, chunk, seconds_per_byte, made, len(readers))
        # Deferred jobs are taken up last first.
        for dependent in reversed(readers):
            dependent.pinned.append(held)
            del dependent.waits_for[job]
            if not dependent.waits_for:
                self._move_on(dependent)
        readers.clear()
        self._remove(job, chunk)

    def fail(self, job: Job, error: BaseException) -> None:
        job.lane.counters.failed += 1
        failed = self.failures.setdefault(job.lane.stage.key, {})
        failed[job.index] = describe(error)
        if len(failed) > _FAILURES_REMEMBERED_PER_STAGE:
            del failed[next(iter(failed))]
        if len(self.failures) > _STAGES_REMEMBERED:
            self.failures.popitem(last=False)
        while job.dependents:
            self.fail(next(iter(job.dependents)), error)
        self._remove(job, error)

    def drop(self, job: Job) -> None:
        job.lane.counters.dropped += 1
        self._remove(job, None)

    def _expand_again(self, job: Job) -> None:
        job.lane.ready -= job.phase is READY
        job.has_lost_input = False
        self._unpin_inputs(job)
        spans = needs(job.lane.stage, job.index, job.index)
        if job.reach is not None:
            spans += self.next_needs(job)
        self._ask_for(job, spans, all_the_way=False)

    def _unpin_inputs(self, job: Job) -> None:
        for held in job.pinned:
            self._cache.unpin(held)
        job.pinned.clear()

    def _remove(self, job: Job, outcome: Chunk | BaseException | None) -> None:
        lane = job.lane
        lane.ready -= job.phase is READY
        job.phase = GONE
        for claim in job.claims:
            self._unlist(job, claim)
            if outcome is not None and claim.stage.key == lane.stage.key:
                claim.outstanding -= 1
                self.deliveries.append((claim, job.index, outcome))
        job.claims.clear()
        if job.waits_for:
            for needed in job.waits_for:
                needed.dependents.pop(job, None)
            job.waits_for.clear()
        if job.pinned:
            self._unpin_inputs(job)
        self._cache.reserved_bytes -= job.result_bytes + job.promised_bytes
        lane.counters.jobs -= 1
        del lane.jobs[job.index]
        if not lane.jobs:
            del self.lanes[lane.stage.key]

    def _unlist(self, job: Job, claim: Claim) -> None:
        del claim.jobs[job]
        if not claim.jobs:
            del self.claims[claim.tier][claim]

    def _prioritise(self, job: Job, priority: Priority) -> None:
        if priority != job.priority:
            job.priority = priority
            if job.phase is READY:
                job.lane.enqueue(job)

    def _counters_for(self, stage: Stage) -> Counters:
        counters = self.counters.setdefault(stage.lineage, Counters())
        self.counters.move_to_end(stage.lineage)
        if len(self.counters) > _STAGES_REMEMBERED:
            oldest = next(iter(self.counters))
            if self.counters[oldest].jobs:
                self.counters.move_to_end(oldest)
            else:
                del self.counters[oldest]
        return counters


def _is_used_once(job: Job) -> bool:
    for claim in job.claims:
        if claim.keeps:
            return False
    return bool(job.claims)
