"""What each plot shows, as values that compare equal while there is nothing new to draw."""

from __future__ import annotations

from collections.abc import Iterable
from typing import NamedTuple

from chunkplan._schedule.cost import Cost
from chunkplan._schedule.stats import (
    INTERVAL_SECONDS,
    INTERVALS_KEPT,
    EngineStats,
    StageStats,
    TimedCall,
    Times,
)


class CallCosts(NamedTuple):
    calls: tuple[TimedCall, ...]
    cost: Cost | None
    is_declared: bool


class CacheUse(NamedTuple):
    held_bytes: int
    peak_bytes: int
    budget_bytes: int


def average_call(stats: StageStats) -> Times | None:
    return Times(*(total / stats.calls for total in stats.times)) if stats.calls else None


def throughput(stats: StageStats, stages: Iterable[StageStats]) -> tuple[float, ...]:
    """Blocks per second in each interval, oldest first; empty before the first call.

    It ends at the latest work of any of `stages`, so their plots line up, and stand still
    while the engine rests.
    """
    done = stats._blocks_by_interval
    if not done:
        return ()
    last = max(max(each._blocks_by_interval) for each in stages if each._blocks_by_interval)
    first = max(min(done), last + 1 - INTERVALS_KEPT)
    return tuple(done.get(number, 0.0) / INTERVAL_SECONDS for number in range(first, last + 1))


def interval_edges(count: int) -> list[float]:
    """Of the last `count` intervals, in seconds up to 0."""
    return [number * INTERVAL_SECONDS for number in range(-count, 1)]


def call_costs(stats: StageStats) -> CallCosts | None:
    cost = None if stats.cost is None else Cost(*stats.cost)
    return CallCosts(stats._recent_calls, cost, stats._is_cost_declared) if stats.calls else None


def cache_use(stats: EngineStats) -> CacheUse:
    return CacheUse(stats.held_bytes, stats.peak_bytes, stats.budget_bytes)
