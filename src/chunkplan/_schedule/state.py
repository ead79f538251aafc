"""The scheduler's state machine. It has no threads, no clock and no I/O.

The events are `submit`, `release`, `call_finished`, `call_raised` and `set_blocked`. After any
of them, `advance` gives the instructions: calls to start and chunks to deliver.
"""

from __future__ import annotations

from bisect import bisect_right
from collections import Counter
from collections.abc import Sequence, Set
from typing import Any, NamedTuple

from numpy.typing import NDArray

from chunkplan._errors import ChunkError, describe
from chunkplan._graph.stage import Stage
from chunkplan._grid import Index
from chunkplan._schedule.admission import Admission, is_nested
from chunkplan._schedule.cache import Cache
from chunkplan._schedule.jobs import Jobs
from chunkplan._schedule.line import Lane
from chunkplan._schedule.stats import Counters, StageStats
from chunkplan._schedule.work import Call, Claim, Job, Outcome


class Instructions(NamedTuple):
    calls: list[Call]
    deliveries: list[tuple[Claim, Index, Outcome]]
    has_more: bool
    """Call `advance` again without waiting for an event."""


class State:
    def __init__(self, budget_bytes: int, workers: int) -> None:
        self.workers = workers
        self.cache = Cache(budget_bytes)
        self.jobs = Jobs(self.cache)
        self.admission = Admission(self.cache, self.jobs)
        self.calls: set[Call] = set()
        self.busy_workers = 0
        """The calls that need a core and are not blocked."""
        self.blocked_calls = 0
        self.busy_slots: Counter[str] = Counter()

    def submit(self, claim: Claim) -> None:
        self.admission.add(claim)

    def release(self, claim: Claim) -> None:
        self.admission.remove(claim)
        self.jobs.release(claim)

    def call_finished(self, call: Call, arrays: Sequence[NDArray[Any]], seconds: float) -> None:
        counters = self._end(call, seconds)
        if call.was_told_to_stop:
            # An op that was told to stop may have returned half a result.
            self._requeue(call.jobs)
            return
        counters.measure(seconds, sum(job.result_bytes for job in call.jobs))
        for job, array in zip(call.jobs, arrays, strict=True):
            self.jobs.finish(job, array)

    def call_raised(self, call: Call, error: BaseException, seconds: float) -> None:
        self._end(call, seconds)
        if call.was_told_to_stop:
            self._requeue(call.jobs)
        elif len(call.jobs) > 1:
            for job in call.jobs:
                job.most_in_call = (len(call.jobs) + 1) // 2
            self._requeue(call.jobs)
        else:
            self.jobs.fail(call.jobs[0], _located(error, call.stage, call.jobs[0].index))

    def set_blocked(self, call: Call, is_blocked: bool) -> None:
        change = is_blocked - call.is_blocked
        call.is_blocked = is_blocked
        self.blocked_calls += change
        self.busy_workers -= change * call.stage.needs_core

    def advance(self) -> Instructions:
        calls: list[Call] = []
        while True:
            has_more = self.admission.admit()
            while (call := self._start_next()) is not None:
                calls.append(call)
            if has_more or len(self.calls) > self.blocked_calls:
                break
            if not self.admission.force(only_nested=self.blocked_calls > 0):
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

    def seconds_for(self, stage: Stage, chunks: int) -> float | None:
        counters = self.jobs.counters.get(stage.lineage)
        if stage.cost is not None:
            seconds = stage.cost[0] * -(-chunks // stage.batch) + stage.cost[1] * chunks
        elif counters is not None and counters.seconds_per_byte is not None:
            seconds = counters.seconds_per_byte * stage.full_chunk_bytes * chunks
        else:
            return None
        at_once = stage.slots or self.workers
        return seconds / min(chunks, at_once, self.workers if stage.needs_core else at_once)

    def stats(self, lineage: str) -> StageStats:
        return self.jobs.counters.get(lineage, Counters()).snapshot()

    def can_start(self, job: Job) -> bool:
        stage = job.lane.stage
        if stage.needs_core and self.busy_workers >= self.workers:
            return False
        busy = self.busy_slots[stage.slot_key]
        if self.blocked_calls and is_nested(job):
            # The call that holds the slot may be the one that is waiting for this job.
            busy -= sum(c.is_blocked and c.stage.slot_key == stage.slot_key for c in self.calls)
        return stage.slots is None or busy < stage.slots

    def _start_next(self) -> Call | None:
        firsts = [
            first
            for lane in self.jobs.lanes.values()
            if (first := lane.first()) is not None and self.can_start(first[2])
        ]
        if not firsts:
            return None
        job = min(firsts, key=lambda first: first[0])[2]
        stage, free_bytes = job.lane.stage, max(self.cache.free_bytes, 0)
        most = bisect_right(range(1, stage.batch + 1), free_bytes, key=stage.call_bytes)
        if not most:
            # Wait for memory if a call will free some. Otherwise the block runs alone.
            if len(self.calls) > self.blocked_calls or (self.calls and not is_nested(job)):
                return None
            most = 1
        return self._begin(job.lane, job.lane.take(most))

    def _begin(self, lane: Lane, jobs: list[Job]) -> Call:
        call = Call(lane.stage, jobs, lane.stage.call_bytes(len(jobs)))
        self.calls.add(call)
        self.cache.working_bytes += call.working_bytes
        self.busy_workers += call.stage.needs_core
        self.busy_slots[call.stage.slot_key] += 1
        lane.counters.running += len(jobs)
        return call

    def _end(self, call: Call, seconds: float) -> Counters:
        self.set_blocked(call, False)
        self.calls.remove(call)
        self.cache.working_bytes -= call.working_bytes
        self.busy_workers -= call.stage.needs_core
        self.busy_slots[call.stage.slot_key] -= 1
        if not self.busy_slots[call.stage.slot_key]:
            del self.busy_slots[call.stage.slot_key]
        lane = call.jobs[0].lane
        lane.running.difference_update(job.index for job in call.jobs)
        lane.counters.running -= len(call.jobs)
        lane.counters.batch_sizes[len(call.jobs)] += 1
        lane.counters.seconds += seconds
        return lane.counters

    def _requeue(self, jobs: Sequence[Job]) -> None:
        for job in jobs:
            if job.claims:
                self.jobs.make_ready(job)
            else:
                self.jobs.drop(job)


def _located(error: BaseException, stage: Stage, index: Index) -> ChunkError:
    located = ChunkError(f"{describe(error)} (chunk {index} of {stage.name}, level {stage.level})")
    located.__cause__ = error.__cause__ if isinstance(error, ChunkError) else error
    return located
