"""The scheduler's state machine. It has no threads, no clock and no I/O.

The events are `submit`, `release`, `call_finished`, `call_raised`, `set_blocked`, `chunks_lost`,
`pause`, `clear`, `forget`, `lend`, `set_budget` and `set_epoch`. Set `now` before any of them.
Afterwards `advance` gives the instructions: calls to start, chunks to deliver and claims to abort.
"""

from __future__ import annotations

import itertools
from collections.abc import Iterable, Mapping, Sequence, Set
from typing import NamedTuple

from chunkplan._devices import CPU, Chunk, Retry
from chunkplan._errors import ChunkError, ChunkplanError, describe
from chunkplan._graph.plan import Forecast
from chunkplan._graph.stage import Batch, Stage
from chunkplan._grid import Index
from chunkplan._schedule.admission import Admission, is_idle, is_nested
from chunkplan._schedule.cache import Cache, MadeView
from chunkplan._schedule.costs import Costs
from chunkplan._schedule.jobs import Jobs
from chunkplan._schedule.made import Made, Tiling
from chunkplan._schedule.sizing import Sizing
from chunkplan._schedule.slots import Slots
from chunkplan._schedule.stats import Counters, StageStats
from chunkplan._schedule.turns import Turn
from chunkplan._schedule.work import Call, Claim, Delivery, Job, Tier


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
        self.jobs = Jobs(self.cache)
        self.admission = Admission(self.cache, self.jobs, self.lookup)
        self.slots, self.costs = Slots(workers), Costs(workers)
        self._sizing = Sizing(self.cache, self.costs)
        self._call_numbers = itertools.count(1)
        self._aborts: list[tuple[Claim, ChunkplanError]] = []
        self._epoch, self._has_stale_chunks = 0, False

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

    def forget(self, stage_key: str, indices: Iterable[Index]) -> None:
        """Those of them that are held, unless a job is about to read them or they are on screen."""
        for index in indices:
            held = self.cache.get(stage_key, index)
            if held is not None and not held.pins and held not in self.cache.shown:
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
        self._epoch, self._has_stale_chunks = epoch, True
        for claim in self.claims:
            self._abort_if_stale(claim)

    def call_finished(self, call: Call, chunks: Sequence[Chunk]) -> None:
        self._cut_short(call, len(chunks))
        if not call.was_told_to_stop:
            self.costs.measure(call, self.now)
        self._end(call)
        if call.was_told_to_stop:
            # An op that was told to stop may have returned half a result.
            self.jobs.requeue(call.jobs)
        else:
            self._finish(call, call.jobs, chunks)

    def call_raised(self, call: Call, error: BaseException) -> None:
        call.has_raised = True
        done = call.batch.streak or ()
        self._cut_short(call, len(done) + 1)
        self._end(call)
        if isinstance(error, Retry):
            self.jobs.forget_lost()
        elif len(call.jobs) > call.op_calls and not call.was_told_to_stop:
            for job in call.jobs:
                job.most_in_call = (len(call.jobs) + 1) // 2
        elif not call.was_told_to_stop:
            self._finish(call, call.jobs[:-1], done)
            self.jobs.fail(call.jobs[-1], self._located(error, call))
            return
        self.jobs.requeue(call.jobs)

    def set_blocked(self, call: Call, is_blocked: bool) -> None:
        self.slots.set_blocked(call, is_blocked)

    def chunks_lost(self, deliveries: Sequence[Delivery]) -> None:
        """They could not be fetched from their GPU, and are to be computed again."""
        self.jobs.forget_lost()
        for claim, index, _ in deliveries:
            if not claim.is_released:
                self.admission.admit_again(claim, index)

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
        deliveries, self.jobs.deliveries = self.jobs.deliveries, []
        aborts, self._aborts = self._aborts, []
        return Instructions(calls, deliveries, aborts, has_more)

    @property
    def claims(self) -> list[Claim]:
        """Those that are owed chunks."""
        with_jobs = itertools.chain.from_iterable(self.jobs.claims.values())
        return list(dict.fromkeys([*with_jobs, *self.admission.feeding]))

    def held(self, stage: Stage | Tiling) -> Set[Index]:
        return self.cache.indices(stage.key)

    def made(self, stage: Stage | Tiling) -> Mapping[Index, Made]:
        return MadeView(self.cache, stage.key)

    def stages_held(self, lineage: str, level: int) -> list[Tiling]:
        """Each tiling of a node and level that holds chunks."""
        tilings = self.cache.tilings.values()
        alike = (each for each in tilings if (each.lineage, each.level) == (lineage, level))
        return [each for each in alike if not self._is_stale(each)]

    def running_call(self, stage: Stage, index: Index) -> Call | None:
        if index not in self.running(stage):
            return None
        own = (call for call in self.slots.calls if call.stage.key == stage.key)
        return next(call for call in own if index in call.batch.chunks)

    def error(self, stage: Stage, index: Index) -> str | None:
        return self.jobs.failures.get(stage.key, {}).get(index)

    def running(self, stage: Stage) -> Set[Index]:
        lane = self.jobs.lanes.get(stage.key)
        return frozenset() if lane is None else lane.running

    def failed(self, stage: Stage) -> Set[Index]:
        return self.jobs.failures.get(stage.key, {}).keys()

    def forecast(self, stage: Stage, chunks: int, waits: bool) -> Forecast | None:
        return self.costs.forecast(stage, chunks, self._sizing.most_ever(stage), waits)

    def stats(self, lineage: str) -> StageStats:
        return self.jobs.counters.get(lineage, Counters()).snapshot()

    def lookup(self, stage_key: str, index: Index) -> Chunk:
        """For running calls, with no lock."""
        if (held := self.cache.get(stage_key, index)) is None:
            # Only the loss of a GPU removes a pinned chunk. Any other retry would go on for ever.
            raise Retry if self.jobs.has_lost_chunks else ChunkError(f"input {index} is not held")
        return held.chunk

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
        firsts = filter(None, (lane.first() for lane in self.jobs.lanes.values()))
        line = [job for _, _, job in sorted(firsts, key=lambda first: first[0])]
        if (job := self.slots.first_to_start(line)) is None:
            return None
        may_wait = self.slots.has_active_calls or (self.slots.calls and not is_nested(job))
        must_fit = self.cache.screens and is_idle(job)
        if (may_wait or must_fit) and not self._sizing.can_fit(job):
            # Wait for the memory that a call will free. With none running, the block runs alone.
            return None
        return self._begin(job.lane.stage, job.lane.take(self._sizing.next_call(job)))

    def _begin(self, stage: Stage, jobs: list[Job]) -> Call:
        batch = Batch([job.index for job in jobs], stage.bucket_for(len(jobs)), self.lookup)
        batch.reaches = [job.reach for job in jobs if job.reach is not None]
        if stage.takes_streaks and len(jobs) > 1:
            batch.streak = []
        if stage.device is not CPU:
            batch.gpu_use = stage.gpu_use
            readers = {
                each.lane.stage.gathers_on_gpu(stage) for job in jobs for each in job.dependents
            }
            is_asked = any(claim.stage.key == stage.key for job in jobs for claim in job.claims)
            batch.stays, batch.to_host = True in readers, is_asked or readers != {True}
        call = Call(stage, jobs, batch, stage.call_bytes(len(jobs)) + jobs[0].extra_bytes, self.now)
        call.number = next(self._call_numbers)
        call.is_prefetch = min(claim.tier for claim in jobs[0].claims) is Tier.PREFETCH
        call.bucket = batch.size if stage.buckets else None
        call.is_warm = self.costs.fit(stage, stage.device.name).is_warm(call.bucket)
        self.slots.take(call)
        self.cache.working_bytes += call.working_bytes
        self.cache.landing_bytes += sum(job.result_bytes for job in jobs)
        jobs[0].lane.counters.running += len(jobs)
        return call

    def _cut_short(self, call: Call, started: int) -> None:
        """The jobs that a streak did not get to go back in line."""
        if call.batch.streak is None or not (rest := call.jobs[started:]):
            return
        del call.jobs[started:]
        call.batch.chunks, call.batch.size = call.batch.chunks[:started], started
        self.cache.landing_bytes -= sum(job.result_bytes for job in rest)
        rest[0].lane.running.difference_update(job.index for job in rest)
        rest[0].lane.counters.running -= len(rest)
        self.jobs.requeue(rest)

    def _finish(self, call: Call, jobs: Sequence[Job], chunks: Sequence[Chunk]) -> None:
        seconds_per_byte, report = self.costs.seconds_per_byte(call.stage), call.batch.report
        size = len(call.jobs) // call.op_calls
        seconds = (report.seconds - report.setup_seconds) / call.op_calls
        made = Made(call.number, size, seconds, report.device, call.is_prefetch)
        for job, chunk in zip(jobs, chunks, strict=True):
            self.jobs.finish(job, chunk, seconds_per_byte, made)
        self._has_stale_chunks |= self._is_stale(call.stage)

    def _end(self, call: Call) -> None:
        if call.stage.takes_streaks:
            self._sizing.pace_streaks(call)
        self.slots.free(call)
        self.cache.working_bytes -= call.working_bytes
        self.cache.landing_bytes -= sum(job.result_bytes for job in call.jobs)
        call.jobs[0].lane.running.difference_update(call.batch.chunks)
        call.jobs[0].lane.counters.record(call, self.costs.known_cost(call.stage))

    def _located(self, error: BaseException, call: Call) -> ChunkError:
        stage, budget = call.stage, self.cache.budget_bytes
        text = (
            f"{describe(error)} (chunk {call.jobs[-1].index} of {stage.name}, level {stage.level})"
        )
        if call.working_bytes > budget:
            text += (
                f"; its call needs {call.working_bytes:,} bytes, and the memory budget is "
                f"{budget:,}: use smaller chunks or more memory"
            )
        located = ChunkError(text)
        located.__cause__ = error.__cause__ if isinstance(error, ChunkError) else error
        return located
