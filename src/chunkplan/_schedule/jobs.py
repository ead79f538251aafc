"""The graph of jobs: who wants each, what it waits for, and how it ends."""

from __future__ import annotations

import heapq
import itertools
import math
from collections import OrderedDict
from collections.abc import Iterable, Iterator, Sequence
from typing import NamedTuple, TypeAlias

from chunkplan._devices import Chunk, Piece, Remote, Retry
from chunkplan._errors import ChunkError, describe
from chunkplan._graph.stage import Stage
from chunkplan._grid import Box, ChunkSet, Index, SpanMap
from chunkplan._grid.box import at, halves, in_halves, intersect, overlaps, points
from chunkplan._schedule.cache import Cache, Held, Made
from chunkplan._schedule.claims import (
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
from chunkplan._schedule.costs import Sizing
from chunkplan._schedule.stats import Counters

# --- The line of jobs that are ready to run: a lane per stage.


class Lane:
    """The jobs of one stage. It exists only while it has some."""

    def __init__(self, stage: Stage, counters: Counters) -> None:
        self.stage = stage
        self.counters = counters
        self.jobs: SpanMap[Job] = SpanMap()
        self.ready = 0
        """The chunks of its jobs that are."""
        self.running = 0
        """Likewise."""
        # An entry is stale, and skipped, once its job has another priority or is not ready.
        self._heap: list[tuple[Priority, int, Job]] = []
        self._arrivals = itertools.count(1)

    def enqueue(self, job: Job, *, is_first: bool = False) -> None:
        """Call when a job becomes ready, and when a ready job's priority changes."""
        assert job.priority is not None
        arrival = next(self._arrivals)
        heapq.heappush(self._heap, (job.priority, -arrival if is_first else arrival, job))
        if len(self._heap) > 4 * len(self.jobs) + 64:
            live = {entry[2]: entry for entry in self._heap if _is_live(entry)}
            self._heap = sorted(live.values())

    def first(self) -> Job | None:
        while self._heap and not _is_live(self._heap[0]):
            heapq.heappop(self._heap)
        return self._heap[0][2] if self._heap else None

    def take(self, max_blocks: int) -> list[Job]:
        """Start the first ready job, and those after it that can share its call."""
        taken: list[Job] = []
        blocks = 0
        max_jobs = max_blocks
        while (job := self.first()) is not None:
            max_jobs = min(max_jobs, job.most_in_call or max_jobs)
            # Only a storage read takes boxes of different shapes.
            if job.extra_bytes or (job.size > 1 and self.stage.inputs):
                max_jobs = 1
            if taken and (len(taken) >= max_jobs or blocks + job.size > max_blocks):
                break
            job.phase = RUNNING
            taken.append(job)
            blocks += job.size
        self.ready -= blocks
        self.running += blocks
        return taken


def _is_live(entry: tuple[Priority, int, Job]) -> bool:
    return entry[2].phase is READY and entry[2].priority == entry[0]


# --- The graph of jobs: who wants each, what it waits for, and how it ends.

# Every parameter edit makes new stages, so what is remembered of old ones is bounded.
_STAGES_REMEMBERED = 1024
_FAILURES_REMEMBERED_PER_STAGE = 16_384
# A coarse chunk may be made from millions. Past this many, it is taken apart step by step.
_MAX_OP_CHUNKS_AT_ONCE = 4096

Needs: TypeAlias = Sequence[tuple[Stage, Box]]


class Found(NamedTuple):
    """What there is of a span."""

    held: list[Held]
    jobs: list[Job]
    missing: list[Box]


class Expansion(NamedTuple):
    """What asking for some spans, and for all that they are made from, would newly take."""

    reserved_bytes: float
    """Infinite if it would make too many jobs."""
    pinned_bytes: int
    lone_jobs: int
    """Of stages that take no regions."""

    @property
    def total_bytes(self) -> float:
        return self.reserved_bytes + self.pinned_bytes


class Jobs:
    def __init__(self, cache: Cache, sizing: Sizing) -> None:
        self._cache = cache
        self._sizing = sizing
        self.now = 0.0
        self.has_lost_chunks = False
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
        return (job for lane in self.lanes.values() for job in lane.jobs.regions())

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
        """For running calls, with no lock."""
        found = self._cache.overlapping(stage_key, span)
        size = span.size
        if (len(found) if size == 1 else sum(intersect(h.span, span).size for h in found)) != size:
            # Only the loss of a GPU removes a pinned chunk. Any other retry would go on for ever.
            raise Retry if self.has_lost_chunks else ChunkError(f"input {span} is not held")
        return [held.piece for held in found]

    def create(self, stage: Stage, span: Box) -> Job:
        if (lane := self.lanes.get(stage.key)) is None:
            lane = self.lanes[stage.key] = Lane(stage, self._counters_for(stage))
        job = Job(lane, span, span.size, stage.span_bytes(span), stage.guided_bytes)
        lane.jobs.add(job)
        lane.counters.jobs += job.size
        self._cache.reserved_bytes += job.result_bytes + job.promised_bytes
        if self.failures and (failed := self.failures.get(stage.key)):
            for index in points(span):
                failed.pop(index, None)
        return job

    def expand(self, job: Job, all_the_way: bool) -> None:
        """Pin a deferred job's held inputs and make jobs of the rest, deferred or expanded."""
        self._ask_for(job, self.next_needs(job), all_the_way)

    def next_needs(self, job: Job) -> Needs:
        """What expanding a deferred job asks for."""
        stage = job.lane.stage
        if stage.guided is None or job.reach is None:
            return stage.needs(job.span) if stage.reads else ()
        return [(stage.guided.stage, stage.guided.stage.covering(job.reach.box))]

    def follow(self, job: Job) -> None:
        """Work out a job's reach from its other inputs. The job fails if that is too large."""
        assert job.lane.stage.guided is not None
        try:
            job.reach = job.lane.stage.guided.reach(job.span.start, self.lookup)
        except Retry:
            self.forget_lost()
        except ChunkError as error:
            self.fail(job, error)

    def _all_needs(self, job: Job) -> Needs:
        """All that it has asked for."""
        first = job.lane.stage.needs(job.span)
        return first if job.reach is None else [*first, *self.next_needs(job)]

    def _ask_for(self, job: Job, needs: Needs, all_the_way: bool) -> None:
        job.is_guided = job.lane.stage.guided is not None
        job.needs_bytes = 0
        if job.reach is not None:
            self._cache.reserved_bytes -= job.promised_bytes
            job.promised_bytes = 0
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
            for needed in self._created(stage, missing, is_lone=is_lone, is_view=job.is_for_view):
                self._depend(job, needed)
                if all_the_way or not stage.inputs:
                    self.expand(needed, all_the_way)
                else:
                    self.deferred.append(needed)
        job.phase = WAITING
        if not job.waits_for:
            self._move_on(job)

    def read_ahead(self, claim: Claim, span: Box, priority: Priority) -> None:
        """Make regions of what the claim's lone jobs in a span are about to ask for."""
        for stage, needed in claim.stage.needs(span):
            missing = self.find(stage, needed).missing
            for job in self._created(stage, missing, is_lone=False, is_view=False):
                self.want(job, claim, priority)
                self.expand(job, all_the_way=True)

    def _created(
        self, stage: Stage, spans: list[Box], *, is_lone: bool, is_view: bool
    ) -> list[Job]:
        if not spans:
            return []
        parts: Iterable[Box]
        if is_lone or (most := self._sizing.max_region(stage, is_view=is_view)) == 1:
            parts = (at(index) for span in spans for index in points(span))
        else:
            parts = (part for span in spans for part in in_halves(span, stage.cut_weights, most))
        return [self.create(stage, part) for part in parts]

    def _depend(self, job: Job, needed: Job) -> None:
        needed.dependents[job] = job.waits_for[needed] = None
        for claim, priority in job.claims.items():
            self.want(needed, claim, priority)

    def _move_on(self, job: Job) -> None:
        """All that it has asked for is held."""
        if job.is_guided and job.reach is None:
            job.phase = DEFERRED
            self.deferred.append(job)
        else:
            self.make_ready(job)

    def expansion(self, output: Stage, needs: Needs) -> Expansion:
        """Of what a job of `output` needs."""
        asked: dict[str, list[Box]] = {}
        for stage, span in needs:
            asked.setdefault(stage.key, []).append(span)
        reserved = op_chunks = lone_jobs = 0
        pinned: set[Held] = set()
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

    def bytes_of_step(self, needs: Needs) -> int:
        """What the chunks that a job needs take, were none held in a larger region."""
        return sum(stage.reserved_bytes(span) for stage, span in needs)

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

    def move(self, claim: Claim, tier: Tier) -> None:
        """Give a claim and its jobs another tier."""
        if claim.jobs:
            self.claims[tier][claim] = self.claims[claim.tier].pop(claim)
        claim.tier = tier
        claim.order = (tier, *claim.order[1:])
        for job in claim.jobs:
            job.claims[claim] = (tier, *job.claims[claim][1:])
            self._prioritise(job, min(job.claims.values()))

    def owe(self, job: Job, claim: Claim, part: Box, priority: Priority) -> None:
        """A claim on the job's own stage waits for part of it."""
        self.want(job, claim, priority)
        claim.regions += claim not in job.owed
        claim.outstanding += part.size
        job.owed.setdefault(claim, []).append(part)

    def release(self, claim: Claim) -> None:
        """Withdraw a claim, dropping the waiting jobs that only it wanted."""
        for job in list(claim.jobs):
            self._withdraw(job, claim)
            if job.phase is RUNNING and not job.claims:
                job.priority = None
            elif not job.claims:
                self.drop(job)

    def take_back(self, claim: Claim) -> list[Box]:
        """Withdraw a claim from its waiting jobs. Returns what they owed it, in order."""
        waiting = [job for job in claim.jobs if job.phase is not RUNNING]
        owed = [part for job in waiting for part in job.owed.get(claim, ())]
        for job in waiting:
            self._withdraw(job, claim)
            if not job.claims:
                self._remove(job, None)
        return owed

    def make_ready(self, job: Job) -> None:
        job.phase = READY
        job.ready_at = self.now
        job.lane.ready += job.size
        job.lane.enqueue(job)

    def requeue(self, jobs: Sequence[Job]) -> None:
        """The jobs of a call that gave no result."""
        for job in jobs:
            if not job.claims:
                self.drop(job)
            elif job.has_lost_input:
                self._expand_again(job)
            else:
                self.make_ready(job)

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
            part.most_in_call = job.most_in_call
            for claim, boxes in owed.items():
                for box in boxes:
                    if overlaps(box, span):
                        self.owe(part, claim, intersect(box, span), claims[claim])
            for reader, needed in readers.items():
                if any(overlaps(each, span) for each in needed):
                    self._depend(reader, part)
            if not part.claims:
                self.drop(part)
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
                    self._move_on(dependent)
            readers.clear()
        self._remove(job, piece)

    def fail(self, job: Job, error: BaseException) -> None:
        """One chunk, and with it just those that are made from it."""
        job.lane.counters.failed += 1
        failed = self.failures.setdefault(job.lane.stage.key, {})
        failed[job.span.start] = describe(error)
        if len(failed) > _FAILURES_REMEMBERED_PER_STAGE:
            del failed[next(iter(failed))]
        if len(self.failures) > _STAGES_REMEMBERED:
            self.failures.popitem(last=False)
        while job.dependents:
            if (dependent := next(iter(job.dependents))).size > 1:
                self.split(dependent)
            else:
                self.fail(dependent, error)
        self._remove(job, error)

    def drop(self, job: Job) -> None:
        job.lane.counters.dropped += job.size
        self._remove(job, None)

    def _expand_again(self, job: Job) -> None:
        job.lane.ready -= job.size * (job.phase is READY)
        job.has_lost_input = False
        self._unpin_inputs(job)
        self._ask_for(job, self._all_needs(job), all_the_way=False)

    def _unpin_inputs(self, job: Job) -> None:
        for held in job.pinned:
            self._cache.unpin(held)
        job.pinned.clear()

    def _remove(self, job: Job, outcome: Piece | BaseException | None) -> None:
        lane = job.lane
        lane.ready -= job.size * (job.phase is READY)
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
        self._cache.reserved_bytes -= job.result_bytes + job.promised_bytes
        lane.counters.jobs -= job.size
        lane.jobs.remove(job)
        if not lane.jobs:
            del self.lanes[lane.stage.key]

    def _withdraw(self, job: Job, claim: Claim) -> None:
        del job.claims[claim]
        self._unlist(job, claim)
        if job.claims:
            self._prioritise(job, min(job.claims.values()))

    def _unlist(self, job: Job, claim: Claim) -> None:
        if (parts := job.owed.pop(claim, None)) is not None:
            claim.regions -= 1
            claim.outstanding -= sum(part.size for part in parts)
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
    return bool(job.claims) and not any(claim.keeps for claim in job.claims)
