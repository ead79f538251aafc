"""Fit the batch that the costs ask for into the memory that there is."""

from __future__ import annotations

from bisect import bisect_right

from chunkplan._devices import CPU
from chunkplan._graph.stage import STREAK_SECONDS, Stage
from chunkplan._schedule.admission import is_idle
from chunkplan._schedule.cache import Cache
from chunkplan._schedule.costs import Costs
from chunkplan._schedule.work import Call, Job

# With fewer blocks to do, a streak saves too little to be worth keeping them from other workers.
_LEAST_READY_FOR_STREAK, _LONGEST_STREAK = 128, 64
_QUICK_SECONDS = 0.0005


class Sizing:
    def __init__(self, cache: Cache, costs: Costs) -> None:
        self._cache, self._costs = cache, costs

    def can_fit(self, job: Job) -> bool:
        return job.lane.stage.call_bytes(1) + job.extra_bytes <= max(self._free_bytes(job), 0)

    def most_ever(self, stage: Stage) -> int:
        return self._most_within(stage, stage.batch, self._cache.budget_bytes)

    def next_call(self, job: Job) -> int:
        """The most blocks for the call that `job` leads."""
        lane, stage = job.lane, job.lane.stage
        most = self._costs.wanted_batch(stage, lane.ready, len(lane.running))
        if lane.streak > 1 and lane.ready >= _LEAST_READY_FOR_STREAK and stage.device is CPU:
            most = lane.streak
        most = min(most, job.most_in_call or most)
        most = self._most_within(stage, most, self._free_bytes(job) - self._spared_bytes(job))
        if stage.buckets:
            most = min(most, self._costs.next_bucket(stage, lane.ready, most))
        return most

    def pace_streaks(self, call: Call) -> None:
        """Scheduling a call can cost more than a quick op, so such calls start together."""
        lane, seconds = call.jobs[0].lane, max(call.batch.report.seconds, 1e-9)
        each = seconds / len(call.jobs)
        fitting = min(int(STREAK_SECONDS / 2 / each), 2 * lane.streak, _LONGEST_STREAK)
        lane.streak = fitting if each < _QUICK_SECONDS else 1

    def _free_bytes(self, job: Job) -> int:
        cache = self._cache
        return cache.idle_bytes if cache.shown and is_idle(job) else cache.free_bytes

    def _most_within(self, stage: Stage, most: int, free_bytes: int) -> int:
        """At least the smallest call, whether or not that fits."""
        if stage.call_bytes(most) <= max(free_bytes, 0):
            return most
        if stage.work_bytes > self._cache.budget_bytes:
            return 1
        # The smallest bucket is as large empty as full.
        least = min(stage.bucket_for(1), most)
        return max(least, bisect_right(range(1, most), free_bytes, key=stage.call_bytes))

    def _spared_bytes(self, job: Job) -> int:
        """A model's full batch is worth more than the chunks that it pushes out."""
        claim, stage = next(iter(job.claims)), job.lane.stage
        if not claim.spared_bytes or stage.chooses_batch:
            return claim.spared_bytes
        own, asked = map(self._costs.seconds_per_byte, (stage, claim.stage))
        return 0 if own > asked else claim.spared_bytes
