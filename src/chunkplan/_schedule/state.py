"""The scheduler's state machine. It has no threads, no clock and no I/O."""

from __future__ import annotations

import itertools
from collections import Counter
from collections.abc import Callable, Sequence, Set
from typing import NamedTuple

from chunkplan._devices import CPU, STREAMS, Chunk, Piece, Retry
from chunkplan._errors import ChunkError, ChunkplanError, describe
from chunkplan._graph.plan import Forecast
from chunkplan._graph.stage import Batch, GpuUse, Overdue, Stage
from chunkplan._grid import Box, ChunkSet, Index, SpanMap
from chunkplan._grid.box import at, points
from chunkplan._schedule.admission import Admission, Turn
from chunkplan._schedule.cache import Cache, Held, Made, Tiling
from chunkplan._schedule.claims import Call, Claim, Delivery, Job, Tier
from chunkplan._schedule.costs import Costs, Sizing
from chunkplan._schedule.jobs import Jobs
from chunkplan._schedule.stats import Counters, StageStats

# --- The running calls, and the workers, slots and streams that they take up.


class Slots:
    def __init__(self, workers: int) -> None:
        self.workers = workers
        self.calls: set[Call] = set()
        self.blocked_calls = 0
        self.busy_workers = 0
        self.on_gpu: Counter[GpuUse] = Counter()
        """Neither counts a blocked call, and this has no zeros."""
        self.busy: Counter[str] = Counter()
        """Calls by slot key."""

    @property
    def has_active_calls(self) -> bool:
        return len(self.calls) > self.blocked_calls

    def first_to_start(self, line: Sequence[Job]) -> Job | None:
        """Of the first job of each lane, best first."""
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
            if call.is_surely_blocked:
                # The call that holds the slot may be the one that is waiting for this job.
                busy -= is_alike and job.is_nested
            elif call.is_blocked and (is_alike or not job.is_nested):
                # It may still be at work, so it lends only to nested jobs of other ops.
                workers += call.stage.work.needs_core
        if work.needs_core and workers >= self.workers:
            return False
        if self.on_gpu and not self._has_room_on_gpu(work.gpu_use):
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

    def _has_room_on_gpu(self, use: GpuUse) -> bool:
        if use is GpuUse.NONE:
            return True
        if use is GpuUse.ALONE or GpuUse.ALONE in self.on_gpu:
            return False
        return use is GpuUse.PARTLY or self.on_gpu[use] < STREAMS


# --- The scheduler's state machine. It has no threads, no clock and no I/O.
#
# The events are `submit`, `release`, `call_finished`, `call_raised`, `nest`, `block`, `unblock`,
# `chunks_lost`, `pause`, `clear`, `forget`, `lend`, `set_budget` and `set_epoch`. Set `now` before
# any of them. Afterwards `advance` gives the instructions: calls to start, chunks to deliver and
# claims to abort.


class Instructions(NamedTuple):
    calls: list[Call]
    deliveries: list[Delivery]
    aborts: list[tuple[Claim, ChunkplanError]]
    """Idle claims that have been released, and why."""
    has_more: bool
    """Call `advance` again without waiting for an event."""


class State:
    def __init__(self, budget_bytes: int, workers: int) -> None:
        self.cache = Cache(budget_bytes)
        self.slots = Slots(workers)
        self.costs = Costs(workers)
        self._sizing = Sizing(self.cache, self.costs)
        self.jobs = Jobs(self.cache, self._sizing)
        self.admission = Admission(self.cache, self.jobs, self._sizing, self.costs)
        self._call_numbers = itertools.count(1)
        self._aborts: list[tuple[Claim, ChunkplanError]] = []
        self._epoch = 0
        self._has_stale_chunks = False

    @property
    def now(self) -> float:
        return self.jobs.now

    @now.setter
    def now(self, seconds: float) -> None:
        self.jobs.now = seconds

    def submit(self, claim: Claim) -> None:
        self._spare(claim)
        if claim.shown is not None:
            self.cache.show(claim.stage.key, claim, claim.shown)
        self.admission.add(claim)
        self._abort_if_stale(claim)

    def release(self, claim: Claim) -> None:
        claim.is_released = True
        self.admission.remove(claim)
        self.jobs.release(claim)
        self.cache.hide(claim.stage.key, claim)

    def pause(self, is_paused: bool) -> None:
        self.admission.turns.is_paused = is_paused
        for claim in list(self.admission.feeding) if is_paused else ():
            self.admission.deliver_held(claim)

    def clear(self) -> None:
        self.cache.clear(self.cache.stages)
        self.jobs.failures.clear()

    def forget(self, stage_key: str, span: Box, is_spent: Callable[[Box], bool]) -> None:
        """The regions there that are spent, unless a job will read them or they are on screen."""
        for held in self.cache.overlapping(stage_key, span):
            if not held.pins and held not in self.cache.shown and is_spent(held.span):
                self.cache.discard(held)

    def lend(self, change_bytes: int) -> None:
        self.cache.lent_bytes += change_bytes

    def set_budget(self, budget_bytes: int) -> None:
        is_smaller = budget_bytes < self.cache.budget_bytes
        self.cache.budget_bytes = budget_bytes
        for claim in self.claims:
            self._spare(claim)
            if is_smaller:
                self.admission.take_back(claim)
        if is_smaller:
            self.cache.peak_bytes = 0

    def set_epoch(self, epoch: int) -> None:
        """The engine has another device. Work that someone waits for ends on the old one."""
        self._epoch = epoch
        self._has_stale_chunks = True
        for claim in self.claims:
            self._abort_if_stale(claim)

    def call_finished(self, call: Call, chunks: Sequence[Chunk]) -> None:
        if not call.was_told_to_stop:
            self.costs.measure(call, self.now)
        self._end(call)
        if call.was_told_to_stop:
            # An op that was told to stop may have returned half a result.
            self.jobs.requeue(call.jobs)
        else:
            self._finish(call, call.jobs, chunks)

    def call_raised(self, call: Call, error: BaseException) -> None:
        call.has_raised = not isinstance(error, Overdue)
        first = call.jobs[0]
        done = call.batch.done
        is_blockwise = call.stage.work.is_blockwise and first.size > 1
        if is_blockwise:
            call.blocks = min(len(done) + (not isinstance(error, Overdue)), first.size)
        if isinstance(error, Overdue):
            self.costs.measure(call, self.now)
        self._end(call)
        if isinstance(error, Retry):
            self.jobs.forget_lost()
        if isinstance(error, Retry) or call.was_told_to_stop:
            self.jobs.requeue(call.jobs)
        elif len(call.jobs) > 1:
            for job in call.jobs:
                job.most_in_call = (len(call.jobs) + 1) // 2
            self.jobs.requeue(call.jobs)
        elif is_blockwise:
            self._keep_done_blocks(call, error)
        elif first.size > 1:
            first.most_in_call = 1
            self.jobs.split(first)
        else:
            self.jobs.fail(first, self._located(error, call, first))

    def _keep_done_blocks(self, call: Call, error: BaseException) -> None:
        """The op is not called again for them, nor for the block at which it raised."""
        (region,) = call.jobs
        done = call.batch.done
        spans = list(map(at, points(region.span)))
        jobs = {job.span: job for job in self.jobs.split(region, spans)}
        kept = {jobs[span]: chunk for span, chunk in zip(spans, done, strict=False) if span in jobs}
        self._finish(call, list(kept), list(kept.values()))
        for span in spans[len(done) : call.blocks]:
            if span in jobs:
                self.jobs.fail(jobs[span], self._located(error, call, jobs[span]))

    def nest(self, claim: Claim) -> None:
        if claim.tier is not Tier.NESTED and not claim.is_released:
            self.admission.nest(claim)

    def block(self, call: Call, claim: Claim, *, is_sure: bool) -> None:
        """The call waits for the claim. Unless that is sure, it lends its worker but no slot."""
        if call in self.slots.calls:
            call.awaited[claim] = is_sure
            self.slots.set_blocked(call, True)

    def unblock(self, call: Call, claim: Claim) -> None:
        call.awaited.pop(claim, None)
        if not call.awaited:
            self.slots.set_blocked(call, False)

    def chunks_lost(self, deliveries: Sequence[Delivery]) -> None:
        """They could not be fetched from their GPU, and are to be computed again."""
        self.jobs.forget_lost()
        for claim, span, _ in deliveries:
            if not claim.is_released:
                self.admission.admit_again(claim, [span])

    def advance(self) -> Instructions:
        calls: list[Call] = []
        is_contested = self.admission.turns.is_contested
        while True:
            turn = self.admission.next_turn() if is_contested else Turn.AWAITED
            has_more = self.admission.admit(turn)
            while turn is not Turn.PAUSED and (call := self._start_next()) is not None:
                calls.append(call)
            if has_more:
                break
            if is_contested and self.admission.turns.current() is not turn:
                continue
            if self.slots.has_active_calls:
                break
            only_nested = self.slots.blocked_calls > 0
            if not (self.admission.force(turn, only_nested=only_nested) or self._give_up(turn)):
                break
        if self._has_stale_chunks:
            self._drop_stale_chunks()
        is_awaited = self._is_awaited() if is_contested else bool(self.jobs.lanes)
        self.cache.make_room(is_awaited=is_awaited)
        deliveries = self.jobs.deliveries
        self.jobs.deliveries = []
        aborts = self._aborts
        self._aborts = []
        return Instructions(calls, deliveries, aborts, has_more)

    @property
    def claims(self) -> list[Claim]:
        """Those that are owed chunks."""
        with_jobs = itertools.chain.from_iterable(self.jobs.claims.values())
        return list(dict.fromkeys([*with_jobs, *self.admission.feeding]))

    def held(self, stage: Stage | Tiling) -> SpanMap[Held]:
        return self.cache.stages.get(stage.key) or SpanMap()

    def held_among(self, stage: Stage, chunks: ChunkSet) -> ChunkSet:
        return self.held(stage).among(chunks)

    def is_queued(self, stage: Stage, index: Index) -> bool:
        lane = self.jobs.lanes.get(stage.key)
        return lane is not None and index in lane.jobs

    def stages_held(self, lineage: str, level: int) -> list[Tiling]:
        """Each tiling of a node and level that holds chunks."""
        tilings = self.cache.tilings.values()
        alike = (each for each in tilings if (each.lineage, each.level) == (lineage, level))
        return [each for each in alike if not self._is_stale(each)]

    def running_calls(self, stage: Stage) -> dict[Call, ChunkSet]:
        own = (call for call in self.slots.calls if call.stage.key == stage.key)
        return {call: ChunkSet.of_spans(call.batch.spans) for call in own}

    def error(self, stage: Stage, index: Index) -> str | None:
        return self.jobs.failures.get(stage.key, {}).get(index)

    def running(self, stage: Stage) -> ChunkSet:
        own = (call for call in self.slots.calls if call.stage.key == stage.key)
        return ChunkSet.of_spans(span for call in own for span in call.batch.spans)

    def failed(self, stage: Stage) -> Set[Index]:
        return self.jobs.failures.get(stage.key, {}).keys()

    def forecast(self, stage: Stage, chunks: int, waits: bool) -> Forecast | None:
        return self.costs.forecast(stage, chunks, self._sizing.usual_call(stage, chunks), waits)

    def stats(self, lineage: str) -> StageStats:
        return self.jobs.counters.get(lineage, Counters()).snapshot()

    def lookup(self, stage_key: str, span: Box) -> list[Piece]:
        return self.jobs.lookup(stage_key, span)

    def _spare(self, claim: Claim) -> None:
        claim.spared_bytes = self.cache.spared_bytes(self.costs.seconds_per_byte(claim.stage))

    def _is_awaited(self) -> bool:
        turns = self.admission.turns
        return any(turns.of(t) is Turn.AWAITED for t, claims in self.jobs.claims.items() if claims)

    def _give_up(self, turn: Turn) -> bool:
        """With nothing running, idle work that cannot go on would wait for ever."""
        if turn in (Turn.AWAITED, Turn.PAUSED) or self.slots.calls:
            return False
        own = (claim for claim in self.claims if self.admission.turns.of(claim.tier) is turn)
        claim = min(own, key=lambda each: each.order)
        self._abort(
            claim,
            f"the memory budget of {self.cache.budget_bytes:,} bytes is too small to compute "
            f"{claim.stage.name} beside what is on screen",
        )
        return True

    def _abort_if_stale(self, claim: Claim) -> None:
        if claim.tier.is_idle and self._is_stale(claim.stage):
            self._abort(claim, "the engine's device was changed")

    def _abort(self, claim: Claim, why: str) -> None:
        self.release(claim)
        self._aborts.append((claim, ChunkplanError(why)))

    def _is_stale(self, stage: Stage | Tiling) -> bool:
        return stage.epoch is not None and stage.epoch < self._epoch

    def _drop_stale_chunks(self) -> None:
        """Those of an earlier device, once no claim can use them."""
        wanted = {stage.key for claim in self.claims for stage in claim.stage.upstream}
        stale = {key for key, tiling in self.cache.tilings.items() if self._is_stale(tiling)}
        self.cache.clear(stale - wanted)
        self._has_stale_chunks = not stale.isdisjoint(self.cache.tilings)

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
                return self._begin(job.lane.stage, job.lane.take(self._sizing.next_call(job)))
            self.jobs.split(job)

    def _begin(self, stage: Stage, jobs: list[Job]) -> Call:
        work = stage.work
        blocks = sum(job.size for job in jobs)
        batch = Batch([job.span for job in jobs], work.bucket_for(blocks), self.jobs.lookup)
        batch.reaches = [job.reach for job in jobs if job.reach is not None]
        if work.device is not CPU:
            batch.gpu_use = work.gpu_use
            readers = {
                each.lane.stage.work.gathers_on_gpu(stage.key)
                for job in jobs
                for each in job.dependents
            }
            askers = [claim for job in jobs for claim in job.owed]
            batch.stays = True in readers or any(claim.stays for claim in askers)
            batch.to_host = bool(askers) or readers != {True}
        call = Call(stage, jobs, batch, blocks, self._sizing.working_bytes(jobs), self.now)
        call.number = next(self._call_numbers)
        call.is_prefetch = min(claim.tier for claim in jobs[0].claims) is Tier.PREFETCH
        call.bucket = batch.size if work.buckets else None
        call.is_warm = self.costs.fit(stage, work.device.name).is_warm(call.bucket)
        self.slots.take(call)
        self.cache.working_bytes += call.working_bytes
        self.cache.landing_bytes += sum(job.result_bytes for job in jobs)
        jobs[0].lane.counters.running += blocks
        return call

    def _finish(self, call: Call, jobs: Sequence[Job], chunks: Sequence[Chunk]) -> None:
        seconds_per_byte = self.costs.seconds_per_byte(call.stage)
        report = call.batch.report
        size = call.blocks // call.op_calls
        seconds = (report.seconds - report.setup_seconds) / call.op_calls
        made = Made(call.number, size, seconds, report.device, call.is_prefetch)
        for job, chunk in zip(jobs, chunks, strict=True):
            self.jobs.finish(job, chunk, seconds_per_byte, made)
        self._has_stale_chunks |= self._is_stale(call.stage)

    def _end(self, call: Call) -> None:
        lane = call.jobs[0].lane
        chunks = sum(job.size for job in call.jobs)
        self.slots.free(call)
        self.cache.working_bytes -= call.working_bytes
        self.cache.landing_bytes -= sum(job.result_bytes for job in call.jobs)
        lane.running -= chunks
        lane.counters.running -= chunks
        lane.counters.record(call, self.costs.known_cost(call.stage))

    def _located(self, error: BaseException, call: Call, job: Job) -> ChunkError:
        stage = call.stage
        budget = self.cache.budget_bytes
        text = f"{describe(error)} (chunk {job.span.start} of {stage.name}, level {stage.level})"
        if call.working_bytes > budget:
            text += (
                f"; its call needs {call.working_bytes:,} bytes, and the memory budget is "
                f"{budget:,}: use smaller chunks or more memory"
            )
        located = ChunkError(text)
        located.__cause__ = error.__cause__ if isinstance(error, ChunkError) else error
        return located
