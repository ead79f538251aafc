"""The scheduler's state machine. It has no threads, no clock and no I/O.

The events are `submit`, `release`, `call_finished`, `call_raised`, `set_blocked` and
`chunks_lost`. Set `now` before any of them. Afterwards `advance` gives the instructions: calls to
start and chunks to deliver.
"""

from __future__ import annotations

from collections.abc import Sequence, Set
from typing import NamedTuple

from chunkplan._devices import CPU, Chunk, Retry
from chunkplan._errors import ChunkError, describe
from chunkplan._graph.plan import Forecast
from chunkplan._graph.stage import Batch, Stage
from chunkplan._grid import Index
from chunkplan._schedule.admission import Admission, is_nested
from chunkplan._schedule.cache import Cache
from chunkplan._schedule.costs import Costs
from chunkplan._schedule.jobs import Jobs
from chunkplan._schedule.sizing import Sizing
from chunkplan._schedule.slots import Slots
from chunkplan._schedule.stats import Counters, StageStats
from chunkplan._schedule.work import Call, Claim, Delivery, Job


class Instructions(NamedTuple):
    calls: list[Call]
    deliveries: list[Delivery]
    has_more: bool
    """Call `advance` again without waiting for an event."""


class State:
    def __init__(self, budget_bytes: int, workers: int) -> None:
        self.cache = Cache(budget_bytes)
        self.jobs = Jobs(self.cache)
        self.admission = Admission(self.cache, self.jobs, self.lookup)
        self.slots, self.costs = Slots(workers), Costs(workers)
        self._sizing = Sizing(self.cache, self.costs)

    @property
    def now(self) -> float:
        return self.jobs.now

    @now.setter
    def now(self, seconds: float) -> None:
        self.jobs.now = seconds

    def submit(self, claim: Claim) -> None:
        claim.spared_bytes = self.cache.spared_bytes(self.costs.seconds_per_byte(claim.stage))
        self.admission.add(claim)

    def release(self, claim: Claim) -> None:
        claim.is_released = True
        self.admission.remove(claim)
        self.jobs.release(claim)

    def call_finished(self, call: Call, chunks: Sequence[Chunk]) -> None:
        if not call.was_told_to_stop:
            self.costs.measure(call, self.now)
        self._end(call)
        if call.was_told_to_stop:
            # An op that was told to stop may have returned half a result.
            self.jobs.requeue(call.jobs)
            return
        seconds_per_byte = self.costs.seconds_per_byte(call.stage)
        for job, chunk in zip(call.jobs, chunks, strict=True):
            self.jobs.finish(job, chunk, seconds_per_byte)

    def call_raised(self, call: Call, error: BaseException) -> None:
        self._end(call)
        if isinstance(error, Retry):
            self.jobs.forget_lost()
        elif len(call.jobs) > 1 and not call.was_told_to_stop:
            for job in call.jobs:
                job.most_in_call = (len(call.jobs) + 1) // 2
        elif not call.was_told_to_stop:
            self.jobs.fail(call.jobs[0], self._located(error, call))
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
        while True:
            has_more = self.admission.admit()
            while (call := self._start_next()) is not None:
                calls.append(call)
            if has_more or self.slots.has_active_calls:
                break
            if not self.admission.force(only_nested=self.slots.blocked_calls > 0):
                break
        self.cache.make_room()
        deliveries, self.jobs.deliveries = self.jobs.deliveries, []
        return Instructions(calls, deliveries, has_more)

    def held(self, stage: Stage) -> Set[Index]:
        return self.cache.indices(stage.key)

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
            # It was pinned, so only the loss of a GPU can have removed it.
            raise Retry
        return held.chunk

    def _start_next(self) -> Call | None:
        firsts = filter(None, (lane.first() for lane in self.jobs.lanes.values()))
        line = [job for _, _, job in sorted(firsts, key=lambda first: first[0])]
        if (job := self.slots.first_to_start(line)) is None:
            return None
        may_wait = self.slots.has_active_calls or (self.slots.calls and not is_nested(job))
        if may_wait and not self._sizing.can_fit(job):
            # Wait for the memory that a call will free. With none running, the block runs alone.
            return None
        return self._begin(job.lane.stage, job.lane.take(self._sizing.next_call(job)))

    def _begin(self, stage: Stage, jobs: list[Job]) -> Call:
        batch = Batch([job.index for job in jobs], stage.bucket_for(len(jobs)), self.lookup)
        batch.reaches = [job.reach for job in jobs if job.reach is not None]
        if stage.device is not CPU:
            batch.gpu_use = stage.gpu_use
            readers = {
                each.lane.stage.gathers_on_gpu(stage) for job in jobs for each in job.dependents
            }
            is_asked = any(claim.stage.key == stage.key for job in jobs for claim in job.claims)
            batch.stays, batch.to_host = True in readers, is_asked or readers != {True}
        call = Call(stage, jobs, batch, stage.call_bytes(len(jobs)) + jobs[0].extra_bytes, self.now)
        call.bucket = batch.size if stage.buckets else None
        call.is_warm = self.costs.fit(stage, stage.device.name).is_warm(call.bucket)
        self.slots.take(call)
        self.cache.working_bytes += call.working_bytes
        self.cache.landing_bytes += sum(job.result_bytes for job in jobs)
        jobs[0].lane.counters.running += len(jobs)
        return call

    def _end(self, call: Call) -> None:
        self.slots.free(call)
        self.cache.working_bytes -= call.working_bytes
        self.cache.landing_bytes -= sum(job.result_bytes for job in call.jobs)
        call.jobs[0].lane.running.difference_update(call.batch.chunks)
        call.jobs[0].lane.counters.record(call, self.costs.known_cost(call.stage))

    def _located(self, error: BaseException, call: Call) -> ChunkError:
        stage, budget = call.stage, self.cache.budget_bytes
        text = (
            f"{describe(error)} (chunk {call.jobs[0].index} of {stage.name}, level {stage.level})"
        )
        if call.working_bytes > budget:
            text += (
                f"; its call needs {call.working_bytes:,} bytes, and the memory budget is "
                f"{budget:,}: use smaller chunks or more memory"
            )
        located = ChunkError(text)
        located.__cause__ = error.__cause__ if isinstance(error, ChunkError) else error
        return located
