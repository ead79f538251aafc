"""The cost model, and the sizes of batches and regions that follow from it."""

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

# --- What a call costs, fitted to the calls that have run.

# Each call weighs this much less than the next, so the last twenty or so decide.
_DECAY = 0.95
# A call counts as at most this many times its fit, unless as many in a row have stalled.
_STALL = 3
# Sizes that differ by less than this share cannot tell the overhead from noise.
_MIN_SPREAD = 0.15


class Cost(NamedTuple):
    """In seconds."""

    overhead: float
    per_block: float

    def of(self, size: float) -> float:
        return self.overhead + self.per_block * size


GUESS = Cost(4.0, 1.0)
"""Until sizes have differed, a call's overhead is taken to equal four blocks."""


class Line:
    """Least squares of seconds on batch size, forgetting the past.

    Larger calls are noisier, so a call weighs one over its size. The fit's total then equals
    the calls' total, which is what a plan needs.
    """

    def __init__(self, *, counts_all: bool = False) -> None:
        """If it `counts_all`, it forgets no call and cuts no stall short."""
        self._decay = 1.0 if counts_all else _DECAY
        self._stall = math.inf if counts_all else _STALL
        self.cost = GUESS
        self.is_resolved = False
        """Whether the sizes have ever differed enough to tell the overhead."""
        self.largest = 0
        self._sums = [0.0] * 5
        self._stalls = 0

    @property
    def mean_size(self) -> float:
        return self._sums[2] / self._sums[1]

    @property
    def seconds_per_block(self) -> float:
        return self._sums[4] / self._sums[2]

    def add(self, size: int, seconds: float) -> None:
        is_foreseen = self.largest and (self.is_resolved or size == round(self.mean_size))
        most = (
            self._stall * self.cost.of(size) if is_foreseen and size <= self.largest else math.inf
        )
        self._stalls = self._stalls + 1 if seconds > most else 0
        seconds = max(seconds if self._stalls > _STALL else min(seconds, most), 1e-9)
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


class Fit:
    """Of one stage, on one device, at one shape of block.

    An op's first calls load weights and fill caches, and one with buckets may compile for each.
    Such calls stand in only until a warm one has finished.
    """

    def __init__(self) -> None:
        self._cold = Line()
        self._warm = Line()
        self._warmed: set[Hashable] = set()

    @property
    def line(self) -> Line | None:
        return self._warm if self._warm.largest else self._cold if self._cold.largest else None

    @property
    def only_size(self) -> float | None:
        """The size of its warm calls, if they have had just one."""
        return self._warm.mean_size if self._warm.largest and not self._warm.is_resolved else None

    def is_warm(self, bucket: int | None) -> bool:
        """Ask when a call starts."""
        return bucket in self._warmed

    def add(self, size: int, bucket: int | None, seconds: float, *, was_warm: bool) -> None:
        self._warmed.add(bucket)
        (self._warm if was_warm else self._cold).add(size, seconds)


# --- How many blocks a call should take.

# A launch cannot be interrupted, so this is how long a pan may wait for one.
SHORT_SECONDS = 0.05
# A call's work should be this many times its overhead.
_AMORTISED = 20
# Python's part in any call. Noise can fit less, and a batch of one would never find that out.
_MIN_OVERHEAD_SECONDS = 100e-6
# How far a fit is trusted beyond the largest batch that has run.
_GROWTH = 4
# Ratios: of two sizes that can tell the overhead, and of a bucket to its blocks.
_TELLING = 1.5
_WASTEFUL = 1.3


def chosen_batch(line: Line | None, first: int, pending: int, at_once: int) -> int:
    """The batch size of a built-in op, which is `first` until something has been measured.

    `pending` blocks are ready or running, and `at_once` calls can share them.
    """
    if line is None:
        return first
    if not line.is_resolved:
        # Try another size, which will tell the overhead.
        size = line.mean_size
        short = SHORT_SECONDS / line.seconds_per_block
        if size < 2 or (2 * size <= short and (2 * size <= pending or at_once == 1)):
            return round(max(2 * size, min(first, short)))
        return max(1, int(min(size / 2, short)))
    overhead = max(line.cost.overhead, _MIN_OVERHEAD_SECONDS)
    per_block = max(line.cost.per_block, 1e-9)
    # Up to here the overhead is most of a call, and more blocks hardly lengthen it.
    even = overhead / per_block
    short = max((SHORT_SECONDS - overhead) / per_block, even)
    share = shared_batch(line, pending, at_once)
    return max(1, int(min(_AMORTISED * even, short, share, max(_GROWTH * line.largest, first))))


def shared_batch(line: Line, pending: int, at_once: int) -> float:
    """Leave work for the other slots, so that they all finish together, if that pays."""
    even = max(line.cost.overhead, _MIN_OVERHEAD_SECONDS) / max(line.cost.per_block, 1e-9)
    return max(math.ceil(pending / at_once), 2 * even)


def chosen_region(line: Line, seconds: float) -> int:
    """The most blocks that take no longer, or that take as long as the overhead if that is more."""
    blocks = seconds / line.seconds_per_block
    if line.is_resolved:
        overhead, per_block = line.cost
        fitted = max(seconds - overhead, overhead) / max(per_block, 1e-9)
        # Noise can fit all of the time to the overhead.
        blocks = min(fitted, max(blocks, _GROWTH * line.largest))
    return max(1, int(blocks))


def telling_bucket(size: int, seen: float, ready: int, most: int, buckets: Sequence[int]) -> int:
    """Instead of the only `size` that has been `seen`, one that will tell the overhead.

    It is tried only where the answer could make a cut much cheaper.
    """
    if not seen / _TELLING < size < seen * _TELLING:
        return size
    if_all_overhead = max(cut(ready, most, buckets, Cost(1.0, 0.0)))
    if if_all_overhead >= size * _TELLING:
        return if_all_overhead
    if_no_overhead = max(cut(ready, most, buckets, Cost(0.0, 1.0)))
    is_wasteful = size >= ready * _WASTEFUL and size >= if_no_overhead * _TELLING
    return if_no_overhead if is_wasteful else size


def cut(count: int, most: int, buckets: Sequence[int], cost: Cost) -> Counter[int]:
    """The cheapest calls for `count` blocks, as the number of calls of each size.

    No call is larger than `most`, unless even the smallest bucket is. Blocks fill the largest
    calls first, so only the last call is padded.
    """
    if not buckets:
        return +Counter({most: count // most, count % most: int(count % most > 0)})
    if not (sizes := sorted({size for size in buckets if size <= most})):
        return Counter({min(buckets): -(-count // most)})
    if (unit := math.gcd(*sizes)) > 1:
        in_units = Cost(cost.overhead, cost.per_block * unit)
        calls = cut(-(-count // unit), most // unit, [size // unit for size in sizes], in_units)
        return Counter({size * unit: number for size, number in calls.items()})
    largest = sizes[-1]
    # Smaller calls that add up to a multiple of the largest bucket are never cheaper than it.
    in_smaller = sum(math.lcm(size, largest) - size for size in sizes)
    in_smaller = min(in_smaller, (largest - 1) * max(sizes[:-1], default=0))
    whole = max(count - in_smaller - 1, 0) // largest
    calls = _cheapest(count - whole * largest, sizes, cost)
    calls[largest] += whole
    return +calls


def _cheapest(count: int, sizes: Sequence[int], cost: Cost) -> Counter[int]:
    """With any one number of calls, the least total that holds the blocks is best."""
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


# --- The fits of an engine's stages, and what follows from them: batch sizes and forecasts.

_FITS_REMEMBERED = 1024


class Costs:
    def __init__(self, workers: int) -> None:
        self._workers = workers
        self._fits: OrderedDict[tuple[Hashable, str], Fit] = OrderedDict()

    def fit(self, stage: Stage, device: str) -> Fit:
        key = (stage.cost_key, device)
        if (fit := self._fits.get(key)) is None:
            fit = self._fits[key] = Fit()
            if len(self._fits) > _FITS_REMEMBERED:
                self._fits.popitem(last=False)
        self._fits.move_to_end(key)
        return fit

    def measure(self, call: Call, now: float) -> None:
        """A call costs as long as it kept its slot, the scheduler's work around it included."""
        stage = call.stage
        report = call.batch.report
        fit = self.fit(stage, report.device)
        # A compile on another thread can hold the GIL, and so delay the start of the call.
        seconds = report.seconds if report.compile_seconds else now - call.started_at
        is_warm = call.is_warm and fit.is_warm(call.bucket) and not report.compile_seconds
        each = (seconds - report.setup_seconds) / call.op_calls
        fit.add(call.padded_size, call.bucket, each, was_warm=is_warm)

    def known_cost(self, stage: Stage) -> Cost | None:
        """None until calls of different sizes have told the overhead from the rest."""
        line = self._line(stage)
        return (
            self._cost(stage)
            if stage.work.cost is not None or (line and line.is_resolved)
            else None
        )

    def seconds_per_byte(self, stage: Stage) -> float:
        """What its chunks would cost to compute again; 0 until that is known."""
        if stage.work.cost is not None:
            return (
                Cost(*stage.work.cost).of(stage.work.batch)
                / stage.work.batch
                / stage.full_chunk_bytes
            )
        return self.seconds_per_block(stage) / stage.full_chunk_bytes

    def seconds_per_block(self, stage: Stage) -> float:
        """As measured; 0 until then."""
        line = self._line(stage)
        return 0.0 if line is None else line.seconds_per_block

    def blocks_within(self, stage: Stage, seconds: float) -> int:
        """The largest region that should take no longer."""
        if (line := self._line(stage)) is None:
            # On the CPU it may be very slow, and one more call costs little.
            return 1 if stage.work.device is CPU else stage.work.first_batch
        return chosen_region(line, seconds)

    def share(self, stage: Stage, pending: int) -> float:
        """The most of the `pending` blocks that one call should take."""
        line = self._line(stage)
        return pending if line is None else shared_batch(line, pending, self.at_once(stage))

    def wanted_batch(self, stage: Stage, ready: int, running: int = 0) -> int:
        if not stage.work.chooses_batch:
            return stage.work.batch
        line = self._line(stage)
        at_once = self.at_once(stage)
        if line is None and stage.work.device is CPU:
            # It may be very slow, and one more call costs little here.
            return 1
        chosen = chosen_batch(line, stage.work.first_batch, ready + running, at_once)
        # What could be padded up to a bucket need not be cut down to the one below.
        return min(stage.work.batch, stage.work.bucket_for(chosen) if chosen >= ready else chosen)

    def next_bucket(self, stage: Stage, ready: int, most: int) -> int:
        size = max(cut(ready, most, stage.work.buckets, self._cost_for_cuts(stage)))
        seen = self.fit(stage, stage.work.device.name).only_size
        if seen is None or stage.work.cost is not None or stage.work.chooses_batch:
            return size
        return telling_bucket(size, seen, ready, most, stage.work.buckets)

    def forecast(self, stage: Stage, blocks: int, most: int, waits: bool) -> Forecast | None:
        """`most` is a full call. If it `waits` for input, its first call is not full."""
        if (cost := self._cost(stage)) is None:
            return None
        at_once = self.at_once(stage)
        full = max((size for size in stage.work.buckets if size <= most), default=most)
        # All but the last few rounds are of full calls, however many blocks there are.
        rounds = max(blocks // (full * at_once) - 2, 0)
        last = cut(
            blocks - rounds * full * at_once, most, stage.work.buckets, self._cost_for_cuts(stage)
        )
        ends = [rounds * cost.of(stage.work.bucket_for(full))] * at_once
        extra = [0] * (waits and min(blocks, most) > 1)
        for size in sorted([*last.elements(), *extra], reverse=True):
            heapq.heapreplace(ends, ends[0] + cost.of(size))
        core_seconds = math.fsum(ends) / self._workers if stage.work.needs_core else 0.0
        # A stage that keeps up with its input has little left to do when that ends.
        smallest = stage.work.bucket_for(1) if waits else min(last)
        return Forecast(max(ends), core_seconds, cost.of(smallest))

    def _cost(self, stage: Stage) -> Cost | None:
        if stage.work.cost is not None:
            return Cost(*stage.work.cost)
        return None if (line := self._line(stage)) is None else line.cost

    def _cost_for_cuts(self, stage: Stage) -> Cost:
        # A built-in op's call is mostly overhead.
        return self.known_cost(stage) or (Cost(1.0, 0.0) if stage.work.chooses_batch else GUESS)

    def _line(self, stage: Stage) -> Line | None:
        fit = self._fits.get((stage.cost_key, stage.work.device.name))
        return None if fit is None else fit.line

    def at_once(self, stage: Stage) -> int:
        """How many of its calls can run together."""
        on_gpu = {GpuUse.WHOLLY: STREAMS, GpuUse.ALONE: 1}.get(stage.work.gpu_use)
        return min(filter(None, [stage.work.slots, self._workers * stage.work.needs_core, on_gpu]))


# --- How large a region or a batch is: what the costs ask for, within the memory that there is.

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
        stage = claim.stage
        total = claim.backlog.total
        is_view = claim.tier.is_view
        if stage.work.is_blockwise and total <= _GROUP_CHUNKS:
            return 1
        if claim.is_shard:
            return self.max_region(stage, is_view=is_view)
        return self._shared_region(stage, total, is_view=is_view)

    def claimed_group(self, claim: Claim) -> int:
        """The most chunks of a claim to admit together."""
        stage = claim.stage
        most = self.claimed_region(claim)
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
        stage = job.lane.stage
        work = job.lane.stage.work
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
        first = jobs[0]
        work = jobs[0].lane.stage.work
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
        lane = job.lane
        stage = job.lane.stage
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
        claim = next(iter(job.claims))
        stage = job.lane.stage
        if not claim.spared_bytes or stage.work.chooses_batch:
            return claim.spared_bytes
        own, asked = map(self._costs.seconds_per_byte, (stage, claim.stage))
        return 0 if own > asked else claim.spared_bytes
