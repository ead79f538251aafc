"""The graph of jobs: who wants each, what it waits for, and how it ends.

To *expand* a job is to ask for its inputs: those that are held are pinned, and the rest become
jobs that it waits for. `Stage.needs` gives the inputs, as it does for a plan.
"""

from __future__ import annotations

import math
from collections import OrderedDict
from collections.abc import Iterable, Iterator, Sequence
from typing import NamedTuple, TypeAlias

from chunkplan._devices import Chunk, Piece, Remote, Retry
from chunkplan._errors import ChunkError, describe
from chunkplan._graph.stage import Stage
from chunkplan._grid import Box, ChunkSet, Index
from chunkplan._grid.box import at, halves, in_halves, intersect, overlaps, points
from chunkplan._schedule.cache import Cache, FinishedCall, HeldRegion
from chunkplan._schedule.claims import (
    DEFERRED,
    GONE,
    READY,
    RUNNING,
    WAITING,
    Claim,
    Delivery,
    Job,
    Lane,
    Priority,
    Tier,
)
from chunkplan._schedule.costs import Sizing
from chunkplan._schedule.stats import Counters

# Every parameter edit makes new stages, so what is remembered of old ones is bounded.
_MAX_STAGES_REMEMBERED = 1024
_MAX_FAILURES_PER_STAGE = 16_384
# A coarse chunk may be made from millions. Past this many, it is taken apart step by step.
_MAX_OP_CHUNKS_AT_ONCE = 4096

Needs: TypeAlias = Sequence[tuple[Stage, Box]]


class Found(NamedTuple):
    """The held regions and the jobs that overlap a span, and the rest of that span."""

    held: list[HeldRegion]
    jobs: list[Job]
    missing: list[Box]


class Expansion(NamedTuple):
    """What asking for some spans, and for all that they are made from, would newly take."""

    reserved_bytes: float
    """The results of the new jobs. It is infinite if there would be too many."""
    pinned_bytes: int
    lone_jobs: int
    """The number of new jobs in stages that take no regions."""


class Jobs:
    """All of an engine's jobs. It keeps their links, pins and reserved memory consistent."""

    def __init__(self, cache: Cache, sizing: Sizing) -> None:
        self._cache = cache
        self._sizing = sizing
        self._has_lost_chunks = False
        self.now = 0.0
        """The time of the current event."""
        self.lanes: dict[str, Lane] = {}
        """Exactly the stages that have jobs, by their key. No job overlaps a held region."""
        self.claims: dict[Tier, dict[Claim, None]] = {tier: {} for tier in Tier}
        """Exactly the claims that have jobs."""
        self.deferred: list[Job] = []
        """Every deferred job, the deepest last, among jobs that have moved on."""
        self.deliveries: list[Delivery] = []
        """The results and errors that claims have yet to be given."""
        self.counters: OrderedDict[str, Counters] = OrderedDict()
        """Statistics by lineage. The stage of every lane has some."""
        self.failures: OrderedDict[str, dict[Index, str]] = OrderedDict()
        """The errors of chunks that have no job, as text: an exception would keep its arrays."""

    def __iter__(self) -> Iterator[Job]:
        return (job for lane in self.lanes.values() for job in lane.jobs.regions())

    # Looking

    def find(self, stage: Stage, span: Box) -> Found:
        lane = self.lanes.get(stage.key)
        held = self._cache.overlapping(stage.key, span)
        jobs = [] if lane is None else lane.jobs.overlapping(span)
        there = [each.span for each in held] + [each.span for each in jobs]
        if not there:
            return Found(held, jobs, [span])
        if (size := span.size) == 1 or size == sum(intersect(each, span).size for each in there):
            return Found(held, jobs, [])
        missing = ChunkSet.of_spans([span]).without(ChunkSet.of_spans(there))
        return Found(held, jobs, list(missing.spans()))

    def lookup(self, stage_key: str, span: Box) -> list[Piece]:
        """Return the held pieces that cover a running call's input. It needs no lock."""
        found = self._cache.overlapping(stage_key, span)
        size = span.size
        if (len(found) if size == 1 else sum(intersect(h.span, span).size for h in found)) != size:
            # Only the loss of a GPU removes a pinned chunk. Any other retry would go on for ever.
            raise Retry if self._has_lost_chunks else ChunkError(f"input {span} is not held")
        return [held.piece for held in found]

    def next_needs(self, job: Job) -> Needs:
        """Return what expanding a deferred job asks for."""
        stage = job.lane.stage
        if stage.guided is None or job.reach is None:
            return stage.needs(job.span) if stage.reads else ()
        return [(stage.guided.stage, stage.guided.stage.covering(job.reach.box))]

    def expansion(self, output: Stage, needs: Needs) -> Expansion:
        """Return what it would take to expand, all the way, the needs of a job of `output`."""
        asked: dict[str, list[Box]] = {}
        for stage, span in needs:
            asked.setdefault(stage.key, []).append(span)
        reserved = op_chunks = lone_jobs = 0
        pinned: set[HeldRegion] = set()
        for stage in reversed(output.upstream[:-1]):
            spans = asked.get(stage.key, [])
            for span in ChunkSet.of_spans(spans).spans() if len(spans) > 1 else spans:
                held, _, missing = self.find(stage, span)
                pinned.update(held)
                for part in missing:
                    size = part.size
                    reserved += stage.reserved_bytes(part)
                    lone_jobs += size * (stage.work.max_region(is_view=False) <= 1)
                    op_chunks += size * bool(stage.inputs)
                    for source, needed in stage.needs(part) if stage.reads else ():
                        asked.setdefault(source.key, []).append(needed)
                if op_chunks > _MAX_OP_CHUNKS_AT_ONCE:
                    return Expansion(math.inf, 0, lone_jobs)
        return Expansion(reserved, sum(each.nbytes for each in pinned if not each.pins), lone_jobs)

    def _all_needs(self, job: Job) -> Needs:
        first = job.lane.stage.needs(job.span)
        return first if job.reach is None else [*first, *self.next_needs(job)]

    # Making and expanding jobs

    def create(self, stage: Stage, span: Box) -> Job:
        """Make a deferred job for a missing span, and reserve its memory."""
        if (lane := self.lanes.get(stage.key)) is None:
            lane = self.lanes[stage.key] = Lane(stage)
            self._keep_counters(stage.lineage)
        job = Job(lane, span, span.size, stage.span_bytes(span), stage.guided_bytes)
        lane.jobs.add(job)
        self._cache.reserved_bytes += job.result_bytes + job.guided_bytes
        if self.failures and (failed := self.failures.get(stage.key)):
            for index in points(span):
                failed.pop(index, None)
        return job

    def expand(self, job: Job, all_the_way: bool) -> None:
        """Pin a deferred job's held inputs and make jobs of the rest, deferred or expanded."""
        self._ask_for(job, self.next_needs(job), all_the_way)

    def read_ahead(self, claim: Claim, span: Box, priority: Priority) -> None:
        """Make regions of what the claim's lone jobs in a span are about to ask for."""
        for stage, needed in claim.stage.needs(span):
            missing = self.find(stage, needed).missing
            for job in self._create_all(stage, missing, is_lone=False, is_view=False):
                self._want(job, claim, priority)
                self.expand(job, all_the_way=True)

    def find_reach(self, job: Job) -> None:
        """Work out what a job reads of its guided input. The job fails if that is too much."""
        assert job.lane.stage.guided is not None
        try:
            job.reach = job.lane.stage.guided.reach(job.span.start, self.lookup)
        except Retry:
            self.forget_lost()
        except ChunkError as error:
            self.fail(job, error)

    def _ask_for(self, job: Job, needs: Needs, all_the_way: bool) -> None:
        job.is_guided = job.lane.stage.guided is not None
        job.needs_bytes = 0
        if job.reach is not None:
            self._cache.reserved_bytes -= job.guided_bytes
            job.guided_bytes = 0
        for stage, span in needs:
            held, known, missing = self.find(stage, span)
            for each in held:
                self._cache.pin(each)
            job.pinned += held
            for needed in known:
                self._depend(job, needed)
                if needed.phase is DEFERRED:
                    self.deferred.append(needed)
            # What a lone chunk reads of an op is slivers, which batch better as lone chunks too.
            is_lone = job.size == 1 and bool(stage.inputs)
            for new in self._create_all(stage, missing, is_lone=is_lone, is_view=job.is_for_view):
                self._depend(job, new)
                if all_the_way or not stage.inputs:
                    self.expand(new, all_the_way)
                else:
                    self.deferred.append(new)
        job.phase = WAITING
        if not job.waits_for:
            self._on_inputs_held(job)

    def _create_all(
        self, stage: Stage, spans: list[Box], *, is_lone: bool, is_view: bool
    ) -> list[Job]:
        if not spans:
            return []
        parts: Iterable[Box]
        if is_lone or (limit := self._sizing.max_region(stage, is_view=is_view)) == 1:
            parts = (at(index) for span in spans for index in points(span))
        else:
            parts = (part for span in spans for part in in_halves(span, stage.cut_weights, limit))
        return [self.create(stage, part) for part in parts]

    def _depend(self, job: Job, needed: Job) -> None:
        needed.dependents[job] = job.waits_for[needed] = None
        for claim, priority in job.claims.items():
            self._want(needed, claim, priority)

    def _on_inputs_held(self, job: Job) -> None:
        if job.is_guided and job.reach is None:
            job.phase = DEFERRED
            self.deferred.append(job)
        else:
            self._make_ready(job)

    def _make_ready(self, job: Job) -> None:
        job.phase = READY
        job.ready_at = self.now
        job.lane.ready_chunks += job.size
        job.lane.enqueue(job)

    def _keep_counters(self, lineage: str) -> None:
        if lineage not in self.counters:
            self.counters[lineage] = Counters()
        self.counters.move_to_end(lineage)
        if len(self.counters) > _MAX_STAGES_REMEMBERED:
            in_use = {lane.stage.lineage for lane in self.lanes.values()}
            if oldest := next((each for each in self.counters if each not in in_use), None):
                del self.counters[oldest]

    # Linking claims to jobs

    def owe(self, job: Job, claim: Claim, part: Box, priority: Priority) -> None:
        """Have a job deliver part of its span to a claim on its own stage."""
        self._want(job, claim, priority)
        claim.owing_jobs += claim not in job.owed
        claim.owed_chunks += part.size
        job.owed.setdefault(claim, []).append(part)

    def change_tier(self, claim: Claim, tier: Tier) -> None:
        if claim.jobs:
            self.claims[tier][claim] = self.claims[claim.tier].pop(claim)
        claim.tier = tier
        claim.order = (tier, *claim.order[1:])
        for job in claim.jobs:
            job.claims[claim] = (tier, *job.claims[claim][1:])
            self._prioritise(job, min(job.claims.values()))

    def release(self, claim: Claim) -> None:
        """Withdraw a claim, dropping the waiting jobs that only it wanted."""
        for job in list(claim.jobs):
            self._withdraw(job, claim)
            if job.phase is RUNNING and not job.claims:
                job.priority = None
            elif not job.claims:
                self._drop(job)

    def take_back(self, claim: Claim) -> list[Box]:
        """Withdraw a claim from its waiting jobs, and return what they owed it, in order."""
        waiting = [job for job in claim.jobs if job.phase is not RUNNING]
        owed = [part for job in waiting for part in job.owed.get(claim, ())]
        for job in waiting:
            self._withdraw(job, claim)
            if not job.claims:
                self._remove(job, None)
        return owed

    def _want(self, job: Job, claim: Claim, priority: Priority) -> None:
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
            self._want(needed, claim, priority)

    def _withdraw(self, job: Job, claim: Claim) -> None:
        del job.claims[claim]
        self._unlist(job, claim)
        if job.claims:
            self._prioritise(job, min(job.claims.values()))

    def _unlist(self, job: Job, claim: Claim) -> None:
        if (parts := job.owed.pop(claim, None)) is not None:
            claim.owing_jobs -= 1
            claim.owed_chunks -= sum(part.size for part in parts)
        del claim.jobs[job]
        if not claim.jobs:
            del self.claims[claim.tier][claim]

    def _prioritise(self, job: Job, priority: Priority) -> None:
        if priority != job.priority:
            job.priority = priority
            if job.phase is READY:
                job.lane.enqueue(job)

    # Ending jobs

    def finish(self, job: Job, chunk: Chunk, seconds_per_byte: float, made: FinishedCall) -> None:
        """Hold a job's result, pin it for the jobs that read it, and deliver it."""
        stage = job.lane.stage
        readers = job.dependents
        piece = Piece(stage.held_box(job.span), chunk)
        if stage.work.summary_bytes is None and (readers or not _is_used_once(job)):
            held = self._cache.add(stage, job.span, piece, seconds_per_byte, made, len(readers))
            # Deferred jobs are taken up last first.
            for dependent in reversed(readers):
                dependent.pinned.append(held)
                del dependent.waits_for[job]
                if not dependent.waits_for:
                    self._on_inputs_held(dependent)
            readers.clear()
        self._remove(job, piece)

    def fail(self, job: Job, error: BaseException) -> None:
        """Fail a job of one chunk, and with it just the chunks that are made from it."""
        self.counters[job.lane.stage.lineage].failed += 1
        failed = self.failures.setdefault(job.lane.stage.key, {})
        failed[job.span.start] = describe(error)
        if len(failed) > _MAX_FAILURES_PER_STAGE:
            del failed[next(iter(failed))]
        if len(self.failures) > _MAX_STAGES_REMEMBERED:
            self.failures.popitem(last=False)
        while job.dependents:
            if (dependent := next(iter(job.dependents))).size > 1:
                self.split(dependent)
            else:
                self.fail(dependent, error)
        self._remove(job, error)

    def requeue(self, jobs: Sequence[Job]) -> None:
        """Put back in line those jobs of a fruitless call that are still wanted."""
        for job in jobs:
            if not job.claims:
                self._drop(job)
            elif job.has_lost_input:
                self._expand_again(job)
            else:
                self._make_ready(job)

    def split(self, job: Job, spans: Sequence[Box] | None = None) -> list[Job]:
        """Replace a region that is in no call with its halves, or with other parts.

        They go first among their equals, so that a fault is tracked down depth first.
        """
        stage = job.lane.stage
        was_deferred = job.phase is DEFERRED
        ready_at = job.ready_at if job.phase is READY else self.now
        claims = dict(job.claims)
        owed = dict(job.owed)
        readers = {
            reader: [span for each, span in self._all_needs(reader) if each.key == stage.key]
            for reader in job.dependents
        }
        for reader in readers:
            del reader.waits_for[job]
        job.dependents.clear()
        self._remove(job, None)
        parts = []
        for span in spans or halves(job.span, stage.cut_weights):
            part = self.create(stage, span)
            part.max_jobs_in_call = job.max_jobs_in_call
            for claim, boxes in owed.items():
                for box in boxes:
                    if overlaps(box, span):
                        self.owe(part, claim, intersect(box, span), claims[claim])
            for reader, needed in readers.items():
                if any(overlaps(each, span) for each in needed):
                    self._depend(reader, part)
            if not part.claims:
                self._drop(part)
                continue
            parts.append(part)
            if was_deferred:
                self.deferred.append(part)
            else:
                self.expand(part, all_the_way=False)
        for part in reversed(parts):
            if part.phase is READY:
                part.ready_at = ready_at
                part.lane.enqueue(part, is_first=True)
        return parts

    def forget_lost(self) -> None:
        """Take a lost GPU's chunks out of the cache, pinned or not, to be computed again."""
        lost = {held for held in self._cache if _is_lost(held.piece.chunk)}
        self._has_lost_chunks |= bool(lost)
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

    def _expand_again(self, job: Job) -> None:
        job.lane.ready_chunks -= job.size * (job.phase is READY)
        job.has_lost_input = False
        self._unpin_inputs(job)
        self._ask_for(job, self._all_needs(job), all_the_way=False)

    def _drop(self, job: Job) -> None:
        self.counters[job.lane.stage.lineage].dropped += job.size
        self._remove(job, None)

    def _remove(self, job: Job, outcome: Piece | BaseException | None) -> None:
        lane = job.lane
        lane.ready_chunks -= job.size * (job.phase is READY)
        job.phase = GONE
        if outcome is not None:
            for claim, parts in job.owed.items():
                self.deliveries += [Delivery(claim, part, outcome) for part in parts]
        for claim in job.claims:
            self._unlist(job, claim)
        job.claims.clear()
        for needed in job.waits_for:
            needed.dependents.pop(job, None)
        job.waits_for.clear()
        self._unpin_inputs(job)
        self._cache.reserved_bytes -= job.result_bytes + job.guided_bytes
        lane.jobs.remove(job)
        if not lane.jobs:
            del self.lanes[lane.stage.key]

    def _unpin_inputs(self, job: Job) -> None:
        for held in job.pinned:
            self._cache.unpin(held)
        job.pinned.clear()


def _is_used_once(job: Job) -> bool:
    return bool(job.claims) and not any(claim.keeps for claim in job.claims)


def _is_lost(chunk: Chunk) -> bool:
    return isinstance(chunk, Remote) and chunk.is_lost
