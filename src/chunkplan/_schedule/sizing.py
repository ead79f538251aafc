"""How large a region or a batch is: what the costs ask for, within the memory that there is."""

from __future__ import annotations

import math
from bisect import bisect_right

from chunkplan._devices import CPU
from chunkplan._graph.stage import Stage
from chunkplan._schedule.batching import SHORT_SECONDS
from chunkplan._schedule.cache import Cache
from chunkplan._schedule.costs import Costs
from chunkplan._schedule.job import Claim, Job

# A region is pinned and evicted whole, so it is a small share of the budget.
_MAX_REGION_BYTES = 64 * 2**20
_REGION_SHARE = 32
# Of what one region's result may take: for the new chunks that it is made from, and for its call.
_ANCESTRY_FACTOR = 6
_WORKING_FACTOR = 4
# A read is cut into this many regions for each call that can run at once, or for two, so that
# reading, computing and copying overlap. But into none smaller than this.
_REGIONS_PER_CALL = 4
_MIN_REGION_VOXELS = 2**18
# A GPU is far quicker than a view's storage, and a call there is mostly overhead.
_GPU_VIEW_REGIONS = 2
_MIN_GPU_REGION_VOXELS = 2**20
# With no window open, only Ctrl-C waits for a call.
_LONG_SECONDS = 1.0
# A shard in parts has to be copied together, so it is shared out only if it is slow.
_SHARD_SECONDS = 0.2
# An op that takes one block a call gets regions only where scheduling would outlast it.
_QUICK_SECONDS = 0.002
_BLOCKWISE_SECONDS = 0.01
# A read of more chunks than this admits lone jobs a group at a time, and their inputs as regions.
_GROUP_CHUNKS = 128


class Sizing:
    def __init__(self, cache: Cache, costs: Costs) -> None:
        self._cache = cache
        self._costs = costs

    @property
    def region_bytes(self) -> int:
        """The most that a region's result may take."""
        return min(_MAX_REGION_BYTES, self._cache.budget_bytes // _REGION_SHARE)

    @property
    def ancestry_bytes(self) -> int:
        """The most that a region may reserve, with all that it is made from."""
        return _ANCESTRY_FACTOR * self.region_bytes

    def max_region(self, stage: Stage, *, is_view: bool) -> int:
        """The most chunks in a new job."""
        most = stage.work.max_region(is_view=is_view)
        if most > 1 and stage.work.is_blockwise:
            seconds = self._costs.seconds_per_block(stage)
            most = int(_BLOCKWISE_SECONDS / seconds) if 0 < seconds < _QUICK_SECONDS else 1
        return max(1, min(most, self.region_bytes // stage.full_chunk_bytes))

    def claimed_region(self, claim: Claim) -> int:
        """The most chunks in one of a claim's own jobs."""
        stage, total, is_view = claim.stage, claim.backlog.total, claim.tier.is_view
        if stage.work.is_blockwise and total <= _GROUP_CHUNKS:
            return 1
        if claim.is_shard:
            return self.max_region(stage, is_view=is_view)
        return self._shared_region(stage, total, is_view=is_view)

    def claimed_group(self, claim: Claim) -> int:
        """The most chunks of a claim to admit together."""
        stage, most = claim.stage, self.claimed_region(claim)
        is_long = claim.is_shard or claim.backlog.total > _GROUP_CHUNKS
        if most > 1 or not is_long or claim.tier.is_view or stage.is_pooled_upstream:
            return most
        return max(1, min(_GROUP_CHUNKS // 2, self.region_bytes // stage.full_chunk_bytes))

    def _shared_region(self, stage: Stage, total: int, *, is_view: bool) -> int:
        if (most := self.max_region(stage, is_view=is_view)) == 1:
            return 1
        count = _REGIONS_PER_CALL * max(self._costs.at_once(stage), 2)
        # A server's chunks come one by one, and are then better painted as they do.
        has_quick_source = stage.upstream[0].work.max_region(is_view=False) > 0
        voxels = _MIN_REGION_VOXELS
        if stage.work.device is not CPU and has_quick_source:
            count = _GPU_VIEW_REGIONS if is_view else count // 2
            voxels = _MIN_GPU_REGION_VOXELS
        least = voxels // math.prod(stage.grid.chunks)
        return min(most, max(-(-total // count), least))

    def is_too_large(self, job: Job) -> bool:
        """Whether a region that is about to start should be halved first."""
        stage, work = job.lane.stage, job.lane.stage.work
        is_watched = job.is_for_view or bool(self._cache.screens)
        if job.size > work.max_region(is_view=False):
            return True
        free_bytes = self._free_bytes(job) - self._spared_bytes(job)
        share = max(_WORKING_FACTOR * self.region_bytes, work.call_bytes(1))
        if work.region_bytes(job.span) > min(free_bytes, share):
            return True
        if not stage.inputs:
            # Storage may be slow for each read rather than each byte, so a view's size always goes.
            longer = 0 if is_watched else self._costs.blocks_within(stage, _LONG_SECONDS)
            return job.size > max(work.max_region(is_view=True), longer)
        seconds = SHORT_SECONDS if is_watched else _LONG_SECONDS
        if job.size > self._costs.blocks_within(stage, seconds):
            return True
        pending = job.lane.ready + job.lane.running
        if any(claim.is_shard for claim in job.claims):
            if job.size <= self._costs.blocks_within(stage, _SHARD_SECONDS):
                return False
            # Those that wait for their input will soon keep the other workers busy.
            pending = len(job.lane.jobs)
        return work.device is CPU and job.size > self._costs.share(stage, pending)

    def working_bytes(self, jobs: list[Job]) -> int:
        first, work = jobs[0], jobs[0].lane.stage.work
        if first.size > 1:
            return work.region_bytes(first.span)
        return work.call_bytes(len(jobs)) + first.extra_bytes

    def can_fit(self, job: Job) -> bool:
        """Whether its smallest call can."""
        least = job.lane.stage.work.call_bytes(1) + job.extra_bytes
        return least <= max(self._free_bytes(job), 0)

    def usual_call(self, stage: Stage, chunks: int) -> int:
        """The blocks in each call of a read of so many."""
        most = self._most_within(stage, stage.work.batch, self._cache.budget_bytes)
        most = min(most, self._costs.wanted_batch(stage, chunks))
        if stage.work.is_blockwise:
            return most
        region = self._shared_region(stage, chunks, is_view=bool(self._cache.screens))
        if stage.inputs:
            region = min(region, self._costs.blocks_within(stage, _LONG_SECONDS))
        return region if region > 1 else most

    def next_call(self, job: Job) -> int:
        """The most blocks for the call that `job` leads."""
        lane, stage = job.lane, job.lane.stage
        most = self._costs.wanted_batch(stage, lane.ready, lane.running)
        most = min(most, job.most_in_call or most)
        most = self._most_within(stage, most, self._free_bytes(job) - self._spared_bytes(job))
        if stage.work.buckets:
            most = min(most, self._costs.next_bucket(stage, lane.ready, most))
        return most

    def _free_bytes(self, job: Job) -> int:
        cache = self._cache
        return cache.idle_bytes if cache.shown and job.is_idle else cache.free_bytes

    def _most_within(self, stage: Stage, most: int, free_bytes: int) -> int:
        """At least the smallest call, whether or not that fits."""
        work = stage.work
        if work.call_bytes(most) <= max(free_bytes, 0):
            return most
        if work.block_bytes > self._cache.budget_bytes:
            return 1
        # The smallest bucket is as large empty as full.
        least = min(work.bucket_for(1), most)
        return max(least, bisect_right(range(1, most), free_bytes, key=work.call_bytes))

    def _spared_bytes(self, job: Job) -> int:
        """A model's full batch is worth more than the chunks that it pushes out."""
        claim, stage = next(iter(job.claims)), job.lane.stage
        if not claim.spared_bytes or stage.work.chooses_batch:
            return claim.spared_bytes
        own, asked = map(self._costs.seconds_per_byte, (stage, claim.stage))
        return 0 if own > asked else claim.spared_bytes
