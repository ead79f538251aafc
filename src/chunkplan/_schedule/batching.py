"""How many blocks a call should take."""

from __future__ import annotations

import functools
import math
import operator
from collections import Counter
from collections.abc import Sequence

from chunkplan._schedule.cost import Cost, Line

# A launch cannot be interrupted, so this is how long a pan may wait for one.
SHORT_SECONDS = 0.05
# A call's work should be this many times its overhead.
_AMORTISED = 20
# Python's part in any call. Noise can fit less, and a batch of one would never find that out.
_LEAST_OVERHEAD_SECONDS = 100e-6
# How far a fit is trusted beyond the largest batch that has run.
_GROWTH = 4
# Ratios: of two sizes that can tell the overhead, and of a bucket to its blocks.
_TELLING, _WASTEFUL = 1.5, 1.3


def chosen_batch(line: Line | None, first: int, pending: int, at_once: int) -> int:
    """The batch size of a built-in op, which is `first` until something has been measured.

    `pending` blocks are ready or running, and `at_once` calls can share them.
    """
    if line is None:
        return first
    if not line.is_resolved:
        # Try another size, which will tell the overhead.
        size, short = line.mean_size, SHORT_SECONDS / line.seconds_per_block
        if size < 2 or (2 * size <= short and (2 * size <= pending or at_once == 1)):
            return round(max(2 * size, min(first, short)))
        return max(1, int(min(size / 2, short)))
    overhead = max(line.cost.overhead, _LEAST_OVERHEAD_SECONDS)
    per_block = max(line.cost.per_block, 1e-9)
    # Up to here the overhead is most of a call, and more blocks hardly lengthen it.
    even = overhead / per_block
    short = max((SHORT_SECONDS - overhead) / per_block, even)
    share = shared_batch(line, pending, at_once)
    return max(1, int(min(_AMORTISED * even, short, share, max(_GROWTH * line.largest, first))))


def shared_batch(line: Line, pending: int, at_once: int) -> float:
    """Leave work for the other slots, so that they all finish together, if that pays."""
    even = max(line.cost.overhead, _LEAST_OVERHEAD_SECONDS) / max(line.cost.per_block, 1e-9)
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
    totals, best = [1], (math.inf, 0, 0)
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
