"""The cost model, and the sizes of batches and regions that follow from it.

A call costs an overhead plus a time for each block. `Costs` fits both to the calls that have run,
and `Sizing` chooses sizes from those fits and from the memory that is free.
"""

from __future__ import annotations

import functools
import heapq
import math
import operator
from bisect import bisect_right
from collections import Counter, OrderedDict
from collections.abc import Hashable, Sequence
from typing import NamedTuple

from chunkplan._devices import CPU, STREAMS
from chunkplan._graph.plan import Forecast
from chunkplan._graph.stage import GpuUse, Stage
from chunkplan._schedule.cache import Cache
from chunkplan._schedule.claims import Call, Claim, Job

_MAX_FITS = 1024
# Each call weighs this much less than the next, so the last twenty or so decide.
_DECAY = 0.95
# A call counts as at most this many times its fit, unless as many in a row have stalled.
_STALL_RATIO = 3
# Sizes that differ by less than this fraction cannot tell the overhead from noise.
_MIN_SPREAD = 0.15
# Python's part in any call. Noise can fit less, and a batch of one would never find that out.
_MIN_OVERHEAD_SECONDS = 100e-6

# A launch cannot be interrupted, so this is how long a pan may wait for one.
_SHORT_SECONDS = 0.05
# With no window open, only Ctrl-C waits for a call.
_LONG_SECONDS = 1.0
# A call's work should be this many times its overhead.
_WORK_PER_OVERHEAD = 20
# A fit is trusted up to this many times the largest batch that has run.
_MAX_GROWTH = 4
# Two sizes this far apart can tell the overhead. A bucket this much too large is wasteful.
_DISTINCT_RATIO = 1.5
_WASTEFUL_RATIO = 1.3

# A region is pinned and evicted whole, so it is a small share of the budget.
_MAX_REGION_BYTES = 64 * 2**20
_REGION_SHARE = 32
# Times a region's largest result: for the new chunks that it is made from, and for its call.
_ANCESTRY_FACTOR = 6
_WORKING_FACTOR = 4
# A read is cut into this many regions for each call that can run at once, or for two, so that
# reading, computing and copying overlap. But into none smaller than this.
_REGIONS_PER_CALL = 4
_MIN_REGION_VOXELS = 2**18
# A GPU is far quicker than a view's storage, and a call there is mostly overhead.
_GPU_VIEW_REGIONS = 2
_MIN_GPU_REGION_VOXELS = 2**20
# A shard in parts has to be copied together, so it is shared out only if it is slow.
_SHARD_SECONDS = 0.2
# An op that takes one block a call gets regions only where scheduling would outlast it.
_QUICK_SECONDS = 0.002
_BLOCKWISE_SECONDS = 0.01
# A read of more chunks than this admits lone jobs a group at a time, and their inputs as regions.
_GROUP_CHUNKS = 128


class Cost(NamedTuple):
    """The cost of a call, in seconds."""

    overhead: float
    per_block: float

    def of(self, size: float) -> float:
        """Return the seconds that a call of this many blocks takes."""
        return self.overhead + self.per_block * size


# Until sizes have differed, a call's overhead is taken to equal four blocks.
_GUESS = Cost(4.0, 1.0)
_ALL_OVERHEAD = Cost(1.0, 0.0)
_NO_OVERHEAD = Cost(0.0, 1.0)


class Costs:
    """The costs of an engine's stages, declared or measured, and forecasts from them."""

    def __init__(self, workers: int) -> None:
        self._workers = workers
        self._timings: OrderedDict[tuple[Hashable, str], Timings] = OrderedDict()

    def timings(self, stage: Stage, device: str) -> Timings:
        """Return the timings of a stage on a device, which stages of equal cost share."""
        key = (stage.cost_key, device)
        if (timings := self._timings.get(key)) is None:
            timings = self._timings[key] = Timings()
            if len(self._timings) > _MAX_FITS:
                self._timings.popitem(last=False)
        self._timings.move_to_end(key)
        return timings

    def measure(self, call: Call, now: float) -> None:
        """Record how long a call kept its slot, the scheduler's work around it included."""
        report = call.batch.report
        timings = self.timings(call.stage, report.device)
        # A compile on another thread can hold the GIL, and so delay the start of the call.
        seconds = report.seconds if report.compile_seconds else now - call.started_at
        is_warm = call.is_warm and call.bucket in timings.warmed and not report.compile_seconds
        timings.warmed.add(call.bucket)
        fit = timings.warm if is_warm else timings.cold
        fit.add(call.padded_size, (seconds - report.setup_seconds) / call.op_calls)

    def fit(self, stage: Stage) -> LinearFit | None:
        """Return the best fit for where a stage runs now, or None before its first call."""
        if (timings := self._timings.get((stage.cost_key, stage.work.device.name))) is None:
            return None
        fit = timings.warm if timings.warm.largest else timings.cold
        return fit if fit.largest else None

    def known_cost(self, stage: Stage) -> Cost | None:
        """Return a stage's declared cost, or its fit once that has told the overhead."""
        if stage.work.cost is not None:
            return Cost(*stage.work.cost)
        fit = self.fit(stage)
        return fit.cost if fit is not None and fit.is_resolved else None

    def seconds_per_block(self, stage: Stage) -> float:
        """Return the measured time of a block, or 0 before the first call."""
        fit = self.fit(stage)
        return 0.0 if fit is None else fit.seconds_per_block

    def seconds_per_byte(self, stage: Stage) -> float:
        """Return what a stage's chunks would cost to compute again, or 0 until that is known."""
        work = stage.work
        if work.cost is not None:
            return Cost(*work.cost).of(work.batch) / work.batch / stage.full_chunk_bytes
        return self.seconds_per_block(stage) / stage.full_chunk_bytes

    def calls_at_once(self, stage: Stage) -> int:
        """Return how many of a stage's calls can run together."""
        on_gpu = {GpuUse.WHOLLY: STREAMS, GpuUse.ALONE: 1}.get(stage.work.gpu_use)
        return min(filter(None, [stage.work.slots, self._workers * stage.work.needs_core, on_gpu]))

    def calls_for(self, stage: Stage, blocks: int, max_blocks: int) -> Counter[int]:
        """Return `cheapest_calls` at the best guess of a stage's cost."""
        # A built-in op's call is mostly overhead.
        cost = self.known_cost(stage) or (_ALL_OVERHEAD if stage.work.chooses_batch else _GUESS)
        return cheapest_calls(blocks, max_blocks, stage.work.buckets, cost)

    def forecast(self, stage: Stage, blocks: int, max_blocks: int, waits: bool) -> Forecast | None:
        """Predict the time of some blocks. If they wait for input, the first call is not full."""
        work = stage.work
        if work.cost is not None:
            cost = Cost(*work.cost)
        elif (fit := self.fit(stage)) is not None:
            cost = fit.cost
        else:
            return None
        at_once = self.calls_at_once(stage)
        full = max((size for size in work.buckets if size <= max_blocks), default=max_blocks)
        # All but the last few rounds are of full calls, however many blocks there are.
        rounds = max(blocks // (full * at_once) - 2, 0)
        last = self.calls_for(stage, blocks - rounds * full * at_once, max_blocks)
        ends = [rounds * cost.of(work.bucket_for(full))] * at_once
        extra = [0] * (waits and min(blocks, max_blocks) > 1)
        for size in sorted([*last.elements(), *extra], reverse=True):
            heapq.heapreplace(ends, ends[0] + cost.of(size))
        core_seconds = math.fsum(ends) / self._workers if work.needs_core else 0.0
        # A stage that keeps up with its input has little left to do when that ends.
        smallest = work.bucket_for(1) if waits else min(last)
        return Forecast(max(ends), core_seconds, cost.of(smallest))


class Timings:
    """The fits of one stage, on one device, at one shape of block.

    An op's first calls load weights and fill caches, and one with buckets may compile for each.
    Such cold calls stand in only until a warm one has finished.
    """

    def __init__(self) -> None:
        self.cold = LinearFit()
        self.warm = LinearFit()
        self.warmed: set[int | None] = set()
        """The buckets that have finished a call. None stands for an op with no buckets."""


class LinearFit:
    """Least squares of seconds on batch size, which forgets old calls and cuts stalls short.

    Larger calls are noisier, so a call weighs one over its size. The fit's total then equals
    the calls' total, which is what a plan needs. With `counts_all`, every call counts in full.
    """

    def __init__(self, *, counts_all: bool = False) -> None:
        self.cost = _GUESS
        self.is_resolved = False
        """Whether the sizes have ever differed enough to tell the overhead."""
        self.largest = 0
        """The largest size so far; 0 before the first call."""
        self._decay = 1.0 if counts_all else _DECAY
        self._stall_ratio = math.inf if counts_all else _STALL_RATIO
        self._sums = [0.0] * 5
        """The weighted sums of 1, x, x², y and xy, for sizes x and seconds y."""
        self._stalls = 0

    @property
    def mean_size(self) -> float:
        return self._sums[2] / self._sums[1]

    @property
    def seconds_per_block(self) -> float:
        return self._sums[4] / self._sums[2]

    @property
    def break_even(self) -> float:
        """The size up to which the overhead is most of a call."""
        return max(self.cost.overhead, _MIN_OVERHEAD_SECONDS) / max(self.cost.per_block, 1e-9)

    def add(self, size: int, seconds: float) -> None:
        is_foreseen = size <= self.largest and (self.is_resolved or size == round(self.mean_size))
        limit = self._stall_ratio * self.cost.of(size) if is_foreseen else math.inf
        self._stalls = self._stalls + 1 if seconds > limit else 0
        seconds = max(seconds if self._stalls > _STALL_RATIO else min(seconds, limit), 1e-9)
        self.largest = max(self.largest, size)
        terms = (1 / size, 1.0, size, seconds / size, seconds)
        self._sums = [self._decay * old + new for old, new in zip(self._sums, terms, strict=True)]
        x, xx, y, xy = (each / self._sums[0] for each in self._sums[1:])
        if (variance := xx - x * x) >= (_MIN_SPREAD * x) ** 2:
            per_block = min(max((xy - x * y) / variance, 0.0), y / x)
            self.cost = Cost(max(y - per_block * x, 0.0), per_block)
            self.is_resolved = True
        scale = self._sums[4] / self._sums[1] / self.cost.of(self.mean_size)
        self.cost = Cost(self.cost.overhead * scale, self.cost.per_block * scale)


class Sizing:
    """Chooses how large regions and batches are: what the costs ask for, within the memory."""

    def __init__(self, cache: Cache, costs: Costs) -> None:
        self._cache = cache
        self._costs = costs

    @property
    def max_region_bytes(self) -> int:
        """The most that a region's result may take."""
        return min(_MAX_REGION_BYTES, self._cache.budget_bytes // _REGION_SHARE)

    @property
    def max_ancestry_bytes(self) -> int:
        """The most that a region may reserve, with all that it is made from."""
        return _ANCESTRY_FACTOR * self.max_region_bytes

    def max_region(self, stage: Stage, *, is_view: bool) -> int:
        """Return the most chunks in any new job of a stage."""
        chunks = stage.work.max_region(is_view=is_view)
        if chunks > 1 and stage.work.is_blockwise:
            seconds = self._costs.seconds_per_block(stage)
            chunks = int(_BLOCKWISE_SECONDS / seconds) if 0 < seconds < _QUICK_SECONDS else 1
        return max(1, min(chunks, self.max_region_bytes // stage.full_chunk_bytes))

    def claimed_region(self, claim: Claim) -> int:
        """Return the most chunks in one of a claim's own jobs."""
        if claim.stage.work.is_blockwise and claim.backlog.total <= _GROUP_CHUNKS:
            return 1
        if claim.is_shard:
            return self.max_region(claim.stage, is_view=claim.tier.is_view)
        return self._shared_region(claim.stage, claim.backlog.total, is_view=claim.tier.is_view)

    def claimed_group(self, claim: Claim) -> int:
        """Return the most chunks of a claim to admit together."""
        stage = claim.stage
        chunks = self.claimed_region(claim)
        is_long = claim.is_shard or claim.backlog.total > _GROUP_CHUNKS
        if chunks > 1 or not is_long or claim.tier.is_view or stage.is_pooled_upstream:
            return chunks
        return max(1, min(_GROUP_CHUNKS // 2, self.max_region_bytes // stage.full_chunk_bytes))

    def is_too_large(self, job: Job) -> bool:
        """Return whether a region that is about to start should be halved first."""
        stage = job.lane.stage
        work = stage.work
        is_watched = job.is_for_view or bool(self._cache.screens)
        if job.size > work.max_region(is_view=False):
            return True
        free_bytes = self._free_bytes(job) - self._protected_bytes(job)
        max_bytes = max(_WORKING_FACTOR * self.max_region_bytes, work.call_bytes(1))
        if work.region_bytes(job.span) > min(free_bytes, max_bytes):
            return True
        if not stage.inputs:
            # Storage may be slow for each read rather than each byte, so a view's size always goes.
            longer = 0 if is_watched else self._blocks_within(stage, _LONG_SECONDS)
            return job.size > max(work.max_region(is_view=True), longer)
        if job.size > self._blocks_within(stage, _SHORT_SECONDS if is_watched else _LONG_SECONDS):
            return True
        pending = job.lane.ready_chunks + job.lane.running_chunks
        if any(claim.is_shard for claim in job.claims):
            if job.size <= self._blocks_within(stage, _SHARD_SECONDS):
                return False
            # Those that wait for their input will soon keep the other workers busy.
            pending = len(job.lane.jobs)
        fit = self._costs.fit(stage) if work.device is CPU else None
        return fit is not None and job.size > self._fair_share(stage, fit, pending)

    def working_bytes(self, jobs: list[Job]) -> int:
        """Return the working memory of a call of these jobs."""
        first = jobs[0]
        if first.size > 1:
            return first.lane.stage.work.region_bytes(first.span)
        return first.lane.stage.work.call_bytes(len(jobs)) + first.extra_bytes

    def can_fit(self, job: Job) -> bool:
        """Return whether a job's smallest call fits in the free memory."""
        return job.lane.stage.work.call_bytes(1) + job.extra_bytes <= max(self._free_bytes(job), 0)

    def usual_call(self, stage: Stage, chunks: int) -> int:
        """Return the blocks in each call of a read of this many chunks."""
        blocks = self._largest_that_fits(stage, stage.work.batch, self._cache.budget_bytes)
        blocks = min(blocks, self._wanted_batch(stage, chunks))
        if stage.work.is_blockwise:
            return blocks
        region = self._shared_region(stage, chunks, is_view=bool(self._cache.screens))
        if stage.inputs:
            region = min(region, self._blocks_within(stage, _LONG_SECONDS))
        return region if region > 1 else blocks

    def next_call(self, job: Job) -> int:
        """Return the most blocks for the call that a job leads."""
        lane = job.lane
        blocks = self._wanted_batch(lane.stage, lane.ready_chunks, lane.running_chunks)
        blocks = min(blocks, job.max_jobs_in_call or blocks)
        free_bytes = self._free_bytes(job) - self._protected_bytes(job)
        blocks = self._largest_that_fits(lane.stage, blocks, free_bytes)
        if lane.stage.work.buckets:
            blocks = min(blocks, self._next_bucket(lane.stage, lane.ready_chunks, blocks))
        return blocks

    def _shared_region(self, stage: Stage, total: int, *, is_view: bool) -> int:
        """Return a size of region that gives each worker a few of a read's `total` chunks."""
        if (max_chunks := self.max_region(stage, is_view=is_view)) == 1:
            return 1
        count = _REGIONS_PER_CALL * max(self._costs.calls_at_once(stage), 2)
        # A server's chunks come one by one, and are then better painted as they do.
        has_quick_source = stage.upstream[0].work.max_region(is_view=False) > 0
        min_voxels = _MIN_REGION_VOXELS
        if stage.work.device is not CPU and has_quick_source:
            count = _GPU_VIEW_REGIONS if is_view else count // 2
            min_voxels = _MIN_GPU_REGION_VOXELS
        return min(max_chunks, max(-(-total // count), min_voxels // math.prod(stage.grid.chunks)))

    def _blocks_within(self, stage: Stage, seconds: float) -> int:
        """Return the most blocks that take no longer, or as long as a longer overhead."""
        if (fit := self._costs.fit(stage)) is None:
            # On the CPU it may be very slow, and one more call costs little.
            return 1 if stage.work.device is CPU else stage.work.first_batch
        blocks = seconds / fit.seconds_per_block
        if fit.is_resolved:
            overhead, per_block = fit.cost
            fitted = max(seconds - overhead, overhead) / max(per_block, 1e-9)
            # Noise can fit all of the time to the overhead.
            blocks = min(fitted, max(blocks, _MAX_GROWTH * fit.largest))
        return max(1, int(blocks))

    def _wanted_batch(self, stage: Stage, ready: int, running: int = 0) -> int:
        """Return the batch size that an op declares, or the best one for a built-in op."""
        work = stage.work
        if not work.chooses_batch:
            return work.batch
        if (fit := self._costs.fit(stage)) is not None:
            size = self._fitted_batch(stage, fit, ready + running)
        elif work.device is CPU:
            # It may be very slow, and one more call costs little here.
            return 1
        else:
            size = work.first_batch
        # What could be padded up to a bucket need not be cut down to the one below.
        return min(work.batch, work.bucket_for(size) if size >= ready else size)

    def _fitted_batch(self, stage: Stage, fit: LinearFit, pending: int) -> int:
        """Return a batch size that amortises the overhead, is short, and idles no worker."""
        first = stage.work.first_batch
        if not fit.is_resolved:
            # Try another size, which will tell the overhead.
            size = fit.mean_size
            short = _SHORT_SECONDS / fit.seconds_per_block
            leaves_work = 2 * size <= pending or self._costs.calls_at_once(stage) == 1
            if size < 2 or (2 * size <= short and leaves_work):
                return round(max(2 * size, min(first, short)))
            return max(1, int(min(size / 2, short)))
        overhead = max(fit.cost.overhead, _MIN_OVERHEAD_SECONDS)
        per_block = max(fit.cost.per_block, 1e-9)
        amortised = _WORK_PER_OVERHEAD * (overhead / per_block)
        short = max(_SHORT_SECONDS - overhead, overhead) / per_block
        trusted = max(_MAX_GROWTH * fit.largest, first)
        return max(1, int(min(amortised, short, trusted, self._fair_share(stage, fit, pending))))

    def _fair_share(self, stage: Stage, fit: LinearFit, pending: int) -> float:
        """Return the most blocks that leave work for the other slots, where that pays."""
        return max(math.ceil(pending / self._costs.calls_at_once(stage)), 2 * fit.break_even)

    def _next_bucket(self, stage: Stage, ready: int, max_blocks: int) -> int:
        """Return the largest of the cheapest calls, or a size that will tell the overhead.

        Another size is tried only if all calls so far had one, and the answer could save much.
        """
        work = stage.work
        size = max(self._costs.calls_for(stage, ready, max_blocks))
        fit = self._costs.timings(stage, work.device.name).warm
        if fit.is_resolved or not fit.largest or work.cost is not None or work.chooses_batch:
            return size
        if not fit.mean_size / _DISTINCT_RATIO < size < fit.mean_size * _DISTINCT_RATIO:
            return size
        larger = max(cheapest_calls(ready, max_blocks, work.buckets, _ALL_OVERHEAD))
        if larger >= size * _DISTINCT_RATIO:
            return larger
        smaller = max(cheapest_calls(ready, max_blocks, work.buckets, _NO_OVERHEAD))
        is_wasteful = size >= ready * _WASTEFUL_RATIO and size >= smaller * _DISTINCT_RATIO
        return smaller if is_wasteful else size

    def _largest_that_fits(self, stage: Stage, max_blocks: int, free_bytes: int) -> int:
        """Return the largest batch that fits, or the smallest call if none does."""
        work = stage.work
        if work.call_bytes(max_blocks) <= max(free_bytes, 0):
            return max_blocks
        if work.block_bytes > self._cache.budget_bytes:
            return 1
        # The smallest bucket is as large empty as full.
        min_blocks = min(work.bucket_for(1), max_blocks)
        return max(min_blocks, bisect_right(range(1, max_blocks), free_bytes, key=work.call_bytes))

    def _free_bytes(self, job: Job) -> int:
        cache = self._cache
        return cache.idle_bytes if cache.shown and job.is_idle else cache.free_bytes

    def _protected_bytes(self, job: Job) -> int:
        claim = next(iter(job.claims))
        stage = job.lane.stage
        if not claim.protected_bytes or stage.work.chooses_batch:
            return claim.protected_bytes
        # A model's full batch is worth more than the chunks that it pushes out.
        is_costlier = self._costs.seconds_per_byte(stage) > self._costs.seconds_per_byte(
            claim.stage
        )
        return 0 if is_costlier else claim.protected_bytes


def cheapest_calls(count: int, limit: int, buckets: Sequence[int], cost: Cost) -> Counter[int]:
    """Return the cheapest calls for `count` blocks, as the number of calls of each size.

    No call is larger than `limit`, unless even the smallest bucket is. Blocks fill the largest
    calls first, so only the last call is padded.
    """
    if not buckets:
        return +Counter({limit: count // limit, count % limit: int(count % limit > 0)})
    if not (sizes := sorted({size for size in buckets if size <= limit})):
        return Counter({min(buckets): -(-count // limit)})
    if (unit := math.gcd(*sizes)) > 1:
        units = [size // unit for size in sizes]
        unit_cost = Cost(cost.overhead, cost.per_block * unit)
        calls = cheapest_calls(-(-count // unit), limit // unit, units, unit_cost)
        return Counter({size * unit: number for size, number in calls.items()})
    largest = sizes[-1]
    # Smaller calls that add up to a multiple of the largest bucket are never cheaper than it.
    in_smaller = sum(math.lcm(size, largest) - size for size in sizes)
    in_smaller = min(in_smaller, (largest - 1) * max(sizes[:-1], default=0))
    whole = max(count - in_smaller - 1, 0) // largest
    calls = _search_calls(count - whole * largest, sizes, cost)
    calls[largest] += whole
    return +calls


def _search_calls(count: int, sizes: Sequence[int], cost: Cost) -> Counter[int]:
    """Try each number of calls. For any one, the least total that holds the blocks is best."""
    # Bit t of totals[n] is set if n buckets can add up to t.
    totals = [1]
    best = (math.inf, 0, 0)
    while cost.overhead * len(totals) + cost.per_block * count < best[0]:
        too_few = totals[-1] & ((1 << count) - 1)
        if not too_few:
            break
        calls = len(totals)
        totals.append(functools.reduce(operator.or_, (too_few << size for size in sizes)))
        if enough := totals[calls] >> count:
            total = count + (enough & -enough).bit_length() - 1
            best = min(best, (cost.overhead * calls + cost.per_block * total, calls, total))
    _, calls, total = best
    chosen: Counter[int] = Counter()
    for before in reversed(totals[:calls]):
        size = next(s for s in reversed(sizes) if s <= total and before >> (total - s) & 1)
        chosen[size] += 1
        total -= size
    return chosen
