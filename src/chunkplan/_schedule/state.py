"""The scheduler's state machine. It has no threads, no clock and no I/O.

Set `State.now`, apply an event, and call `State.advance`. That admits claims as jobs, starts calls,
evicts, and returns the instructions for the driver: calls to run, chunks to deliver and claims to
abort. `tests/support/invariants.py` checks what is true between any two events.

A region is admitted together with everything that it is made from, and all of that is paid for at
once, so an admitted job can always finish. That is how a request larger than the budget streams
through it. A region that cannot fit is halved, and a chunk whose whole ancestry cannot is taken
apart depth first. Where what a job reads depends on values, the usual amount is paid for until it
is known.
"""

from __future__ import annotations

import enum
import itertools
import math
import operator
from bisect import insort
from collections import Counter
from collections.abc import Callable, Sequence, Set
from typing import NamedTuple

from chunkplan._devices import CPU, STREAMS, Chunk, Piece, Retry
from chunkplan._errors import ChunkError, ChunkplanError, describe
from chunkplan._graph.plan import Forecast
from chunkplan._graph.stage import Batch, GpuUse, Overdue, Stage
from chunkplan._grid import Box, ChunkSet, Index, SpanMap
from chunkplan._grid.box import at, contains, intersect, points
from chunkplan._schedule.cache import Cache, FinishedCall, HeldRegion, HeldStage
from chunkplan._schedule.claims import DEFERRED, RUNNING, Call, Claim, Delivery, Job, Tier
from chunkplan._schedule.costs import Costs, Sizing
from chunkplan._schedule.jobs import Found, Jobs, Needs
from chunkplan._schedule.stats import Counters, StageStats

# A claim's chunks in flight: enough to fill batches, few enough that no event takes long.
_WINDOW_CHUNKS = 256
_WINDOW_BATCHES = 4
# However large its regions, it may have this many more than can run, whose inputs are being read.
_REGIONS_AHEAD = 2
# Idle claims share one window, since all of it is taken back whenever the view moves.
_IDLE_WINDOW_CHUNKS = 128
_IDLE_WINDOW_VOXELS = 2**23
# A region is halved if it is made from more chunks that are each a job, as a server's are.
_MAX_LONE_JOBS = 1024
# So is a span of which so many separate parts are held, queued or missing.
_MAX_FRAGMENTS = 64
# This share of the budget is left for running calls, or a full cache would squeeze batches to one.
_WORKING_SHARE = 4

_ORDER = operator.attrgetter("order")


class Turn(enum.IntEnum):
    """A group of tiers that may have waiting jobs at the same time. Lower goes first.

    Claims whose turn it is not have running jobs only. So they take no place in the line or in a
    batch, and no memory beyond that of their calls.
    """

    AWAITED = enum.auto()
    PREFETCH = enum.auto()
    BACKGROUND = enum.auto()
    PAUSED = enum.auto()
    """Its jobs may stand in line, but none starts."""


_TURNS = dict.fromkeys(Tier, Turn.AWAITED) | {
    Tier.PREFETCH: Turn.PREFETCH,
    Tier.BACKGROUND: Turn.BACKGROUND,
}
# A program that waits for a read may be on the GUI thread, which alone could end the pause.
_PAUSED_TURNS = dict.fromkeys(Tier, Turn.PAUSED) | {
    Tier.NESTED: Turn.AWAITED,
    Tier.READ: Turn.AWAITED,
}


class Instructions(NamedTuple):
    """What the driver must do after an event."""

    calls: list[Call]
    deliveries: list[Delivery]
    aborts: list[tuple[Claim, ChunkplanError]]
    """Idle claims that have been released, and why."""
    has_more: bool
    """Whether to call `advance` again without waiting for an event."""


class State:
    """All that the scheduler knows. Its methods are events, then `advance`, then queries."""

    def __init__(self, budget_bytes: int, workers: int) -> None:
        self.cache = Cache(budget_bytes)
        self.slots = Slots(workers)
        self.costs = Costs(workers)
        self._sizing = Sizing(self.cache, self.costs)
        self.jobs = Jobs(self.cache, self._sizing)
        self.pending: list[Claim] = []
        """Exactly the live claims with chunks still to admit, best first."""
        self.turns = _TURNS
        """The turn of each tier. Only claims of the best turn that has work have waiting jobs."""
        self._claim_numbers = itertools.count()
        self._call_numbers = itertools.count(1)
        self._aborts: list[tuple[Claim, ChunkplanError]] = []
        self._epoch = 0
        """How often the device has changed. A stage of an earlier epoch is stale."""
        self._has_stale_chunks = False

    @property
    def now(self) -> float:
        """The time of the current event, in seconds."""
        return self.jobs.now

    @now.setter
    def now(self, seconds: float) -> None:
        self.jobs.now = seconds

    # Events: claims

    def submit(self, claim: Claim) -> None:
        """Start on a claim. `advance` admits its chunks as memory allows."""
        if claim.is_released:
            # It was given up while it waited for a pass.
            return
        self._protect_costlier_chunks(claim)
        if claim.shown is not None:
            self.cache.show(claim.stage.key, claim, claim.shown)
        # Nested reads go depth first, so that few calls are blocked at once.
        claim.order = (claim.tier, -claim.depth or claim.stage.level, next(self._claim_numbers))
        if claim.backlog:
            insort(self.pending, claim, key=_ORDER)
        if self.is_paused:
            self._deliver_all_held(claim)
        self._abort_if_stale(claim)

    def release(self, claim: Claim) -> None:
        """End a claim, and drop the waiting jobs that only it wanted."""
        claim.is_released = True
        if claim in self.pending:
            self.pending.remove(claim)
        self.jobs.release(claim)
        self.cache.hide(claim.stage.key, claim)

    def replace(self, old: Sequence[Claim], new: Sequence[Claim]) -> None:
        """Admit `new` and then release `old`, so that jobs common to both carry on."""
        for claim in new:
            self.submit(claim)
        if old:
            self._admit(self._next_turn())
        for claim in old:
            self.release(claim)

    def deliveries_lost(self, deliveries: Sequence[Delivery]) -> None:
        """Compute again the chunks that could not be fetched from a lost GPU."""
        self.jobs.forget_lost()
        for claim, span, _ in deliveries:
            if not claim.is_released:
                self._put_back(claim, [span])

    # Events: calls

    def call_finished(self, call: Call, chunks: Sequence[Chunk]) -> None:
        """End a call and finish its jobs. `chunks` has one array for each job's whole region."""
        if call.was_told_to_stop:
            # An op that was told to stop may have returned half a result.
            self._end(call)
            self.jobs.requeue(call.jobs)
        else:
            self.costs.measure(call, self.now)
            self._end(call)
            self._finish(call, call.jobs, chunks)

    def call_raised(self, call: Call, error: BaseException) -> None:
        """Retry a call in halves, until the fault lies in one chunk, which fails."""
        call.has_raised = not isinstance(error, Overdue)
        first = call.jobs[0]
        is_blockwise = call.stage.work.is_blockwise and first.size > 1
        if is_blockwise:
            call.blocks = min(len(call.batch.done) + call.has_raised, first.size)
        if not call.has_raised:
            self.costs.measure(call, self.now)
        self._end(call)
        if isinstance(error, Retry):
            self.jobs.forget_lost()
        if isinstance(error, Retry) or call.was_told_to_stop:
            self.jobs.requeue(call.jobs)
        elif len(call.jobs) > 1:
            for job in call.jobs:
                job.max_jobs_in_call = (len(call.jobs) + 1) // 2
            self.jobs.requeue(call.jobs)
        elif is_blockwise:
            self._keep_done_blocks(call, error)
        elif first.size > 1:
            first.max_jobs_in_call = 1
            self.jobs.split(first)
        else:
            self._fail(call, first, error)

    def nest(self, claim: Claim) -> None:
        """Put first a claim that was made elsewhere, since a call turns out to wait for it."""
        if claim.tier is not Tier.NESTED and not claim.is_released:
            self.jobs.change_tier(claim, Tier.NESTED)
            self._update_pending(claim)

    def block(self, call: Call, claim: Claim, *, is_sure: bool) -> None:
        """Lend the worker of a call that waits for a claim and, if that is sure, its slot."""
        if call in self.slots.calls:
            call.awaited[claim] = is_sure
            self.slots.set_blocked(call, True)

    def unblock(self, call: Call, claim: Claim) -> None:
        call.awaited.pop(claim, None)
        if not call.awaited:
            self.slots.set_blocked(call, False)

    # Events: settings and memory

    def pause(self, is_paused: bool) -> None:
        """Start no call, except for reads that a program waits for. Held chunks are delivered."""
        self.turns = _PAUSED_TURNS if is_paused else _TURNS
        for claim in list(self.pending) if is_paused else ():
            self._deliver_all_held(claim)

    def clear(self) -> None:
        """Forget failures, and every held chunk that no job is about to read."""
        self.cache.clear(self.cache.stages)
        self.jobs.failures.clear()

    def forget(self, stage_key: str, span: Box, is_spent: Callable[[Box], bool]) -> None:
        """Drop the spent regions in a span, unless a job will read them or they are on screen."""
        for held in self.cache.overlapping(stage_key, span):
            if not held.pins and held not in self.cache.shown and is_spent(held.span):
                self.cache.discard(held)

    def lend(self, change_bytes: int) -> None:
        """Leave more of the budget to buffers outside the engine, or less if this is negative."""
        self.cache.lent_bytes += change_bytes

    def configure(self, budget_bytes: int, epoch: int) -> None:
        """Change the budget or the device. Work that someone waits for ends on the old device."""
        is_smaller = budget_bytes < self.cache.budget_bytes
        self.cache.budget_bytes = budget_bytes
        self._epoch = epoch
        self._has_stale_chunks = True
        for claim in self.claims:
            self._protect_costlier_chunks(claim)
            if is_smaller:
                self._put_back(claim, self.jobs.take_back(claim))
            self._abort_if_stale(claim)
        if is_smaller:
            self.cache.peak_bytes = 0

    # What follows every event

    def advance(self) -> Instructions:
        """Admit and start all that can be, evict to make room, and return what to do."""
        calls: list[Call] = []
        is_contested = self._is_contested()
        while True:
            turn = self._next_turn() if is_contested else Turn.AWAITED
            has_more = self._admit(turn)
            while turn is not Turn.PAUSED and (call := self._start_next()) is not None:
                calls.append(call)
            if has_more:
                break
            if is_contested and self._current_turn() is not turn:
                continue
            if self.slots.has_active_calls or not (self._force(turn) or self._give_up(turn)):
                break
        if self._has_stale_chunks:
            self._drop_stale_chunks()
        is_awaited = self._has_awaited_jobs() if is_contested else bool(self.jobs.lanes)
        self.cache.make_room(is_awaited=is_awaited)
        instructions = Instructions(calls, self.jobs.deliveries, self._aborts, has_more)
        self.jobs.deliveries = []
        self._aborts = []
        return instructions

    # Taking turns

    def _is_contested(self) -> bool:
        """Return whether any claim may have to wait for its turn."""
        if self.turns is _PAUSED_TURNS or (self.pending and self.pending[-1].tier.is_idle):
            return True
        return bool(self.jobs.claims[Tier.PREFETCH] or self.jobs.claims[Tier.BACKGROUND])

    def _current_turn(self) -> Turn:
        """Return the best turn that has work waiting, to be admitted or to start."""
        if not self._is_contested():
            return Turn.AWAITED
        turns = (self.turns[claim.tier] for claim in self.pending)
        best = next((turn for turn in turns if turn is not Turn.PAUSED), Turn.PAUSED)
        for tier, claims in self.jobs.claims.items():
            if self.turns[tier] < best and any(map(_has_waiting_jobs, claims)):
                best = self.turns[tier]
        return best

    def _next_turn(self) -> Turn:
        """Return the current turn, after taking back the waiting jobs of later turns."""
        turn = self._current_turn()
        for tier, claims in self.jobs.claims.items():
            if claims and self.turns[tier] > turn:
                for claim in filter(_has_waiting_jobs, list(claims)):
                    self._put_back(claim, self.jobs.take_back(claim))
        return turn

    def _has_awaited_jobs(self) -> bool:
        tiers = (tier for tier, claims in self.jobs.claims.items() if claims)
        return any(self.turns[tier] is Turn.AWAITED for tier in tiers)

    # Admitting claims as jobs, no faster than memory allows

    def _admit(self, turn: Turn) -> bool:
        """Admit what fits, and return True if it stopped only to keep this event short."""
        stuck = self._expand_deferred()
        place = 0
        while place < len(self.pending):
            claim = self.pending[place]
            if self.turns[claim.tier] is not turn:
                place += 1
                continue
            # A job that is being taken apart may take long, and must not hold up better claims.
            if stuck is not None and stuck.priority and claim.order >= stuck.priority[:3]:
                return False
            chunks, jobs = self._window(claim)
            max_chunks = 0
            while claim.backlog and (claim.owed_chunks < chunks or claim.owing_jobs < jobs):
                if len(self.jobs.deliveries) >= _WINDOW_CHUNKS:
                    return True
                max_chunks = max_chunks or self._sizing.claimed_group(claim)
                if not self._admit_if_it_fits(claim, max_chunks):
                    return False
                if stuck is None and self.jobs.deferred and self._expand_deferred() is not None:
                    return False
            place += bool(claim.backlog)
        return False

    def _window(self, claim: Claim) -> tuple[int, int]:
        """Return how many chunks, and how many jobs, a claim should have in flight at least."""
        stage = claim.stage
        at_once = self.costs.calls_at_once(stage)
        if not claim.tier.is_idle:
            batch = max(each.work.batch for each in stage.upstream)
            window = max(_WINDOW_CHUNKS, _WINDOW_BATCHES * batch)
            # Topped up one by one, it would have its inputs read one by one too.
            is_low = claim.owed_chunks <= window - window // _WINDOW_BATCHES
            return window * is_low, at_once + _REGIONS_AHEAD
        window = min(_IDLE_WINDOW_CHUNKS, _IDLE_WINDOW_VOXELS // math.prod(stage.grid.chunks))
        window = max(window, _WINDOW_BATCHES * max(stage.max_declared_batch, at_once))
        others = (each for each in self.jobs.claims[claim.tier] if each is not claim)
        return window - sum(each.owed_chunks for each in others), 0

    def _admit_if_it_fits(self, claim: Claim, max_chunks: int) -> bool:
        stage = claim.stage
        room = self._room_bytes(stage, is_idle=claim.tier.is_idle)
        room -= claim.protected_bytes * bool(claim.owed_chunks)
        while True:
            span = claim.backlog.peek(max_chunks)
            found = self.jobs.find(stage, span)
            # Each `continue` tries half of the span.
            max_chunks = span.size - 1
            if len(found.held) + len(found.jobs) + len(found.missing) > _MAX_FRAGMENTS:
                continue
            if found.missing:
                if claim.needs_bytes > max(room, 0):
                    return False
                needs = [each for part in found.missing for each in stage.needs(part)]
                reserved, pinned, lone_jobs = self.jobs.expansion(stage, needs)
                reserved += sum(map(stage.reserved_bytes, found.missing))
                is_heavy = reserved > self._sizing.max_ancestry_bytes or lone_jobs > _MAX_LONE_JOBS
                if is_heavy and max_chunks:
                    continue
                claim.needs_bytes = reserved + pinned
                if claim.needs_bytes > room:
                    return False
            self._admit_span(claim, span, found, all_the_way=True)
            return True

    def _admit_span(self, claim: Claim, span: Box, found: Found, *, all_the_way: bool) -> None:
        """Turn the next span of a claim's backlog into deliveries and jobs."""
        jobs = self.jobs
        priority = (*claim.order, claim.admitted_spans)
        self._deliver(claim, span, found.held)
        for job in found.jobs:
            jobs.owe(job, claim, intersect(job.span, span), priority)
        for part in found.missing:
            is_group = part.size > 1 and self._sizing.claimed_region(claim) == 1
            if is_group:
                jobs.read_ahead(claim, part, priority)
            for each in map(at, points(part)) if is_group else [part]:
                job = jobs.create(claim.stage, each)
                jobs.owe(job, claim, each, priority)
                jobs.expand(job, all_the_way)
        claim.admitted_spans += 1
        claim.needs_bytes = 0
        claim.backlog.pop()
        if not claim.backlog:
            self.pending.remove(claim)

    def _expand_deferred(self) -> Job | None:
        """Expand deferred jobs, deepest first, and return the first that does not fit."""
        while (job := self._deepest_deferred()) is not None:
            stage = job.lane.stage
            room = self._room_bytes(stage, is_idle=job.is_idle)
            room += job.guided_bytes * (job.reach is not None)
            if job.needs_bytes <= room:
                reserved, pinned, _ = self.jobs.expansion(stage, self.jobs.next_needs(job))
                job.needs_bytes = reserved + pinned
            if job.needs_bytes > room:
                return job
            self.jobs.expand(job, all_the_way=True)
        return None

    def _deepest_deferred(self, *, only_nested: bool = False) -> Job | None:
        """Return the job to expand next. If it waits for a guided input, its reach is known."""
        deferred = self.jobs.deferred
        while True:
            while deferred and deferred[-1].phase is not DEFERRED:
                deferred.pop()
            waiting = (job for job in reversed(deferred) if job.phase is DEFERRED)
            job = next((each for each in waiting if each.is_nested or not only_nested), None)
            if job is None or not job.is_guided or job.reach is not None:
                return job
            self.jobs.find_reach(job)

    def _room_bytes(self, stage: Stage, *, is_idle: bool) -> int:
        """Return the memory that new jobs of a stage may take, leaving enough for calls."""
        cache = self.cache
        for_calls = max(
            cache.budget_bytes // _WORKING_SHARE,
            cache.working_bytes,
            stage.min_call_bytes,
            *[lane.stage.min_call_bytes for lane in self.jobs.lanes.values()],
        )
        return (cache.idle_bytes if is_idle else cache.free_bytes) + cache.working_bytes - for_calls

    def _deliver(self, claim: Claim, span: Box, held: list[HeldRegion]) -> None:
        for each in held:
            self.cache.touch(each)
            self.jobs.deliveries.append(Delivery(claim, intersect(each.span, span), each.piece))

    def _deliver_all_held(self, claim: Claim) -> None:
        """Deliver a screen's held chunks, which in a pause must not wait behind the others."""
        if claim.tier in (Tier.PREVIEW, Tier.SCREEN):
            for span in claim.backlog.drain():
                held, jobs, missing = self.jobs.find(claim.stage, span)
                self._deliver(claim, span, held)
                claim.backlog.extend([*(intersect(job.span, span) for job in jobs), *missing])
            self._update_pending(claim)

    def _put_back(self, claim: Claim, spans: list[Box]) -> None:
        claim.backlog.put_back(spans)
        self._update_pending(claim)

    def _update_pending(self, claim: Claim) -> None:
        """Give a claim its place in `pending`, after a change to its backlog or its order."""
        claim.needs_bytes = 0
        if claim in self.pending:
            self.pending.remove(claim)
        if claim.backlog:
            insort(self.pending, claim, key=_ORDER)

    def _protect_costlier_chunks(self, claim: Claim) -> None:
        claim.protected_bytes = self.cache.protected_bytes(self.costs.seconds_per_byte(claim.stage))

    # Making progress when nothing fits and nothing runs

    def _force(self, turn: Turn) -> bool:
        """Take one step although it may not fit, and return False if there is none."""
        if turn is Turn.PAUSED:
            return False
        if turn is Turn.PREFETCH:
            claim = self._first_unserved(turn)
            return claim is not None and self._halve_next_span(claim)
        # Background work may go as far as a read would, unless that evicts what is on screen.
        is_idle = turn is Turn.BACKGROUND and bool(self.cache.screens)
        only_nested = self.slots.blocked_calls > 0
        if (job := self._deepest_deferred(only_nested=only_nested)) is not None:
            if job.size > 1:
                self.jobs.split(job)
            elif self._clear_the_way(job.lane.stage, self.jobs.next_needs(job), 0, is_idle):
                self.jobs.expand(job, all_the_way=False)
            else:
                return False
            return True
        claim = self._first_unserved(turn)
        if claim is None or (only_nested and claim.tier is not Tier.NESTED):
            return False
        if self._halve_next_span(claim):
            return True
        stage = claim.stage
        span = claim.backlog.peek(1)
        if not self._clear_the_way(stage, stage.needs(span), stage.reserved_bytes(span), is_idle):
            return False
        self._admit_span(claim, span, self.jobs.find(stage, span), all_the_way=False)
        return True

    def _first_unserved(self, turn: Turn) -> Claim | None:
        own = (claim for claim in self.pending if self.turns[claim.tier] is turn)
        return next((claim for claim in own if not claim.owed_chunks), None)

    def _halve_next_span(self, claim: Claim) -> bool:
        """Halve the span that a claim is held back on, and return False if it is one chunk."""
        if (size := claim.backlog.peek(self._sizing.claimed_group(claim)).size) > 1:
            claim.backlog.peek(size - 1)
            claim.needs_bytes = 0
        return size > 1

    def _clear_the_way(self, stage: Stage, needs: Needs, own_bytes: int, is_idle: bool) -> bool:
        """Return whether a forced step may be taken, and drop regions too large for it to pin.

        The parts of those regions that the step needs are then made again.
        """
        cache = self.cache
        step_bytes = own_bytes + sum(source.reserved_bytes(span) for source, span in needs)
        if is_idle and step_bytes > cache.idle_bytes:
            return False
        overhanging = [
            held
            for source, span in needs
            for held in cache.overlapping(source.key, span)
            if not (held.pins or contains(span, held.span) or (is_idle and held in cache.shown))
        ]
        step_bytes += sum(held.nbytes for held in overhanging)
        if step_bytes > self._room_bytes(stage, is_idle=is_idle):
            for held in overhanging:
                cache.discard(held)
        return True

    def _give_up(self, turn: Turn) -> bool:
        """Abort the best idle claim, which would otherwise wait for ever, if there is one."""
        if turn in (Turn.AWAITED, Turn.PAUSED) or self.slots.calls:
            return False
        own = (claim for claim in self.claims if self.turns[claim.tier] is turn)
        claim = min(own, key=_ORDER)
        self._abort(
            claim,
            f"the memory budget of {self.cache.budget_bytes:,} bytes is too small to compute "
            f"{claim.stage.name} beside what is on screen",
        )
        return True

    def _abort(self, claim: Claim, why: str) -> None:
        self.release(claim)
        self._aborts.append((claim, ChunkplanError(why)))

    # Starting and ending calls

    def _start_next(self) -> Call | None:
        while True:
            firsts = filter(None, (lane.first() for lane in self.jobs.lanes.values()))
            line = sorted(firsts, key=lambda first: first.priority or ())
            if (job := self.slots.first_to_start(line)) is None:
                return None
            may_wait = self.slots.has_active_calls or (self.slots.calls and not job.is_nested)
            must_fit = self.cache.screens and job.is_idle
            if (may_wait or must_fit) and not self._sizing.can_fit(job):
                # Wait for the memory that a call will free. With none running, it runs alone.
                return None
            if job.size == 1 or not self._sizing.is_too_large(job):
                return self._start(job.lane.stage, job.lane.take(self._sizing.next_call(job)))
            self.jobs.split(job)

    def _start(self, stage: Stage, jobs: list[Job]) -> Call:
        work = stage.work
        blocks = sum(job.size for job in jobs)
        batch = Batch([job.span for job in jobs], work.bucket_for(blocks), self.jobs.lookup)
        batch.reaches = [job.reach for job in jobs if job.reach is not None]
        if work.device is not CPU:
            batch.gpu_use = work.gpu_use
            readers = (reader.lane.stage.work for job in jobs for reader in job.dependents)
            read_on_gpu = {reader.gathers_on_gpu(stage.key) for reader in readers}
            owed = [claim for job in jobs for claim in job.owed]
            batch.stays = True in read_on_gpu or any(claim.stays for claim in owed)
            batch.to_host = bool(owed) or read_on_gpu != {True}
        call = Call(stage, jobs, batch, blocks, self._sizing.working_bytes(jobs), self.now)
        call.number = next(self._call_numbers)
        call.is_prefetch = min(claim.tier for claim in jobs[0].claims) is Tier.PREFETCH
        call.bucket = batch.size if work.buckets else None
        call.is_warm = call.bucket in self.costs.timings(stage, work.device.name).warmed
        self.slots.take(call)
        self.cache.working_bytes += call.working_bytes
        self.cache.running_bytes += sum(job.result_bytes for job in jobs)
        return call

    def _end(self, call: Call) -> None:
        """Give back what `_start` took, and count the call."""
        self.slots.free(call)
        self.cache.working_bytes -= call.working_bytes
        self.cache.running_bytes -= sum(job.result_bytes for job in call.jobs)
        call.jobs[0].lane.running_chunks -= sum(job.size for job in call.jobs)
        self.jobs.counters[call.stage.lineage].record(call, self.costs.known_cost(call.stage))

    def _finish(self, call: Call, jobs: Sequence[Job], chunks: Sequence[Chunk]) -> None:
        seconds_per_byte = self.costs.seconds_per_byte(call.stage)
        report = call.batch.report
        size = call.blocks // call.op_calls
        seconds = (report.seconds - report.setup_seconds) / call.op_calls
        made = FinishedCall(call.number, size, seconds, report.device, call.is_prefetch)
        for job, chunk in zip(jobs, chunks, strict=True):
            self.jobs.finish(job, chunk, seconds_per_byte, made)
        self._has_stale_chunks |= self.is_stale(call.stage)

    def _keep_done_blocks(self, call: Call, error: BaseException) -> None:
        """End a region that stopped part-way, so that its op gets no block a second time."""
        (region,) = call.jobs
        done = call.batch.done
        spans = list(map(at, points(region.span)))
        jobs = {job.span: job for job in self.jobs.split(region, spans)}
        kept = {jobs[span]: chunk for span, chunk in zip(spans, done, strict=False) if span in jobs}
        self._finish(call, list(kept), list(kept.values()))
        for span in spans[len(done) : call.blocks]:
            if span in jobs:
                self._fail(call, jobs[span], error)

    def _fail(self, call: Call, job: Job, error: BaseException) -> None:
        stage = call.stage
        text = f"{describe(error)} (chunk {job.span.start} of {stage.name}, level {stage.level})"
        if call.working_bytes > self.cache.budget_bytes:
            text += (
                f"; its call needs {call.working_bytes:,} bytes, and the memory budget is "
                f"{self.cache.budget_bytes:,}: use smaller chunks or more memory"
            )
        located = ChunkError(text)
        located.__cause__ = error.__cause__ if isinstance(error, ChunkError) else error
        self.jobs.fail(job, located)

    # Leaving an earlier device

    def _abort_if_stale(self, claim: Claim) -> None:
        if claim.tier.is_idle and self.is_stale(claim.stage):
            self._abort(claim, "the engine's device was changed")

    def _drop_stale_chunks(self) -> None:
        wanted = {stage.key for claim in self.claims for stage in claim.stage.upstream}
        stale = {key for key, stage in self.cache.stages.items() if self.is_stale(stage)}
        self.cache.clear(stale - wanted)
        self._has_stale_chunks = not stale.isdisjoint(self.cache.stages)

    # Queries. The last five are the `Progress` from which a plan is made.

    @property
    def is_paused(self) -> bool:
        return self.turns is _PAUSED_TURNS

    @property
    def claims(self) -> list[Claim]:
        """The claims that are still to get chunks."""
        with_jobs = itertools.chain.from_iterable(self.jobs.claims.values())
        return list(dict.fromkeys([*with_jobs, *self.pending]))

    def is_stale(self, stage: Stage | HeldStage) -> bool:
        """Return whether a stage computes on a device that the engine has left."""
        return stage.epoch is not None and stage.epoch < self._epoch

    def stats(self, lineage: str) -> StageStats:
        lanes = [lane for lane in self.jobs.lanes.values() if lane.stage.lineage == lineage]
        running = sum(lane.running_chunks for lane in lanes)
        queued = sum(len(lane.jobs) for lane in lanes) - running
        return (self.jobs.counters.get(lineage) or Counters()).snapshot(queued, running)

    def held(self, stage: Stage) -> SpanMap[HeldRegion]:
        entry = self.cache.stages.get(stage.key)
        return SpanMap() if entry is None else entry.regions

    def held_among(self, stage: Stage, chunks: ChunkSet) -> ChunkSet:
        return self.held(stage).among(chunks)

    def running(self, stage: Stage) -> ChunkSet:
        own = (call for call in self.slots.calls if call.stage.key == stage.key)
        return ChunkSet.of_spans(span for call in own for span in call.batch.spans)

    def failed(self, stage: Stage) -> Set[Index]:
        return self.jobs.failures.get(stage.key, {}).keys()

    def lookup(self, stage_key: str, span: Box) -> list[Piece]:
        return self.jobs.lookup(stage_key, span)

    def forecast(self, stage: Stage, chunks: int, waits: bool) -> Forecast | None:
        return self.costs.forecast(stage, chunks, self._sizing.usual_call(stage, chunks), waits)


def _has_waiting_jobs(claim: Claim) -> bool:
    return any(job.phase is not RUNNING for job in claim.jobs)


class Slots:
    """The running calls, and the workers, slots and GPU streams that they take up."""

    def __init__(self, workers: int) -> None:
        self.workers = workers
        self.calls: set[Call] = set()
        self.blocked_calls = 0
        self.busy_workers = 0
        """The number of calls that need a core and are not blocked."""
        self.on_gpu: Counter[GpuUse] = Counter()
        """The calls that are not blocked, by their use of the GPU. It has no zeros."""
        self.busy: Counter[str] = Counter()
        """All calls, by their slot key. It has no zeros."""

    @property
    def has_active_calls(self) -> bool:
        return len(self.calls) > self.blocked_calls

    def first_to_start(self, line: Sequence[Job]) -> Job | None:
        """Return the first job in line that can start."""
        is_draining = False
        for job in line:
            use = job.lane.stage.work.gpu_use if self.on_gpu else GpuUse.NONE
            # Or a job that needs the whole GPU would wait for all that is behind it.
            if self.can_start(job) and not (is_draining and use is not GpuUse.NONE):
                return job
            is_draining |= use is GpuUse.ALONE
        return None

    def can_start(self, job: Job) -> bool:
        work = job.lane.stage.work
        workers = self.busy_workers
        busy = self.busy[work.slot_key]
        for call in self.calls if self.blocked_calls else ():
            is_alike = call.stage.work.slot_key == work.slot_key
            if any(call.awaited.values()):
                # The call that holds the slot may be the one that is waiting for this job.
                busy -= is_alike and job.is_nested
            elif call.is_blocked and (is_alike or not job.is_nested):
                # It may still be at work, so it lends only to nested jobs of other ops.
                workers += call.stage.work.needs_core
        if work.needs_core and workers >= self.workers:
            return False
        if self.on_gpu and (use := work.gpu_use) is not GpuUse.NONE:
            if use is GpuUse.ALONE or GpuUse.ALONE in self.on_gpu:
                return False
            if use is GpuUse.WHOLLY and self.on_gpu[use] >= STREAMS:
                return False
        return work.slots is None or busy < work.slots

    def take(self, call: Call) -> None:
        self.calls.add(call)
        self.busy[call.stage.work.slot_key] += 1
        self._occupy(call, 1)

    def free(self, call: Call) -> None:
        self.set_blocked(call, False)
        self.calls.remove(call)
        self.busy[call.stage.work.slot_key] -= 1
        if not self.busy[call.stage.work.slot_key]:
            del self.busy[call.stage.work.slot_key]
        self._occupy(call, -1)

    def set_blocked(self, call: Call, is_blocked: bool) -> None:
        change = is_blocked - call.is_blocked
        call.is_blocked = is_blocked
        self.blocked_calls += change
        self._occupy(call, -change)

    def _occupy(self, call: Call, change: int) -> None:
        self.busy_workers += change * call.stage.work.needs_core
        if call.batch.gpu_use is not GpuUse.NONE:
            self.on_gpu[call.batch.gpu_use] += change
            self.on_gpu = +self.on_gpu
