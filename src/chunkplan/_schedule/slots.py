"""The running calls, and the workers, slots and streams that they take up."""

from __future__ import annotations

from collections import Counter
from collections.abc import Sequence

from chunkplan._devices import STREAMS
from chunkplan._graph.work import GpuUse
from chunkplan._schedule.job import Call, Job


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
        workers, busy = self.busy_workers, self.busy[work.slot_key]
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
