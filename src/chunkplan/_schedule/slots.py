"""The running calls, and the workers, slots and streams that they take up."""

from __future__ import annotations

from collections import Counter

from chunkplan._devices import STREAMS
from chunkplan._schedule.admission import is_nested
from chunkplan._schedule.work import Call, Job


class Slots:
    def __init__(self, workers: int) -> None:
        self.workers = workers
        self.calls: set[Call] = set()
        self.blocked_calls = 0
        self.busy_workers = self.busy_streams = 0
        """A blocked call takes neither."""
        self.busy: Counter[str] = Counter()
        """Calls by slot key."""

    @property
    def has_active_calls(self) -> bool:
        return len(self.calls) > self.blocked_calls

    def can_start(self, job: Job) -> bool:
        stage = job.lane.stage
        if stage.needs_core and self.busy_workers >= self.workers:
            return False
        if (
            self.busy_streams
            and (streams := stage.streams)
            and self.busy_streams + streams > STREAMS
        ):
            return False
        busy = self.busy[stage.slot_key]
        if self.blocked_calls and is_nested(job):
            # The call that holds the slot may be the one that is waiting for this job.
            busy -= sum(c.is_blocked and c.stage.slot_key == stage.slot_key for c in self.calls)
        return stage.slots is None or busy < stage.slots

    def take(self, call: Call) -> None:
        self.calls.add(call)
        self.busy[call.stage.slot_key] += 1
        self._occupy(call, 1)

    def free(self, call: Call) -> None:
        self.set_blocked(call, False)
        self.calls.remove(call)
        self.busy[call.stage.slot_key] -= 1
        if not self.busy[call.stage.slot_key]:
            del self.busy[call.stage.slot_key]
        self._occupy(call, -1)

    def set_blocked(self, call: Call, is_blocked: bool) -> None:
        change = is_blocked - call.is_blocked
        call.is_blocked = is_blocked
        self.blocked_calls += change
        self._occupy(call, -change)

    def _occupy(self, call: Call, change: int) -> None:
        self.busy_workers += change * call.stage.needs_core
        self.busy_streams += change * call.batch.streams
