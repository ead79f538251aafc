"""The single numbers that describe a stage, for the panel and for the CSV file."""

from __future__ import annotations

from collections.abc import Callable, Iterable
from typing import NamedTuple

from chunkplan._schedule.stats import StageStats
from chunkplan._wording import duration_text


def brief_duration(seconds: float) -> str:
    """No wider than "999 min", to fit a column."""
    if 0 < seconds < 0.0009995:
        return f"{1e6 * seconds:.0f} µs"
    if seconds < 100:
        return duration_text(seconds)
    unit, size = ("s", 1) if seconds < 600 else ("min", 60) if seconds < 36_000 else ("h", 3600)
    return f"{seconds / size:,.0f} {unit}"


def total_saved(stages: Iterable[StageStats]) -> float | None:
    """Over the stages whose cost is known; None if there is no such stage."""
    known = [stats.saved_seconds for stats in stages if stats.saved_seconds is not None]
    return sum(known) if known else None


def saving_text(seconds: float) -> str:
    return f"{'lost' if seconds < 0 else 'saved'} {brief_duration(abs(seconds))}"


class Figure(NamedTuple):
    name: str
    unit: str
    of: Callable[[StageStats], float]
    meaning: str

    def text(self, stats: StageStats) -> str:
        value = self.of(stats)
        if self.unit == "s":
            return brief_duration(value)
        if self.unit == "%":
            return f"{value:,.0f}%"
        if value >= 100_000:
            return f"{value / 1e3:.0f}k" if value < 999_500 else f"{value / 1e6:,.1f}M"
        return f"{value:,}" if isinstance(value, int) else f"{value:,.1f}"


COMPARED = (
    Figure("Calls", "calls", lambda s: s.calls, "How many times the stage has run"),
    Figure("Batch", "blocks/call", lambda s: s.mean_batch, "The mean number of blocks in a call"),
    Figure("Time", "s", lambda s: s.seconds, "Input, compute and output, summed over all calls"),
)
DETAILED = (
    Figure("Blocks", "blocks", lambda s: s.blocks, "Blocks in all finished calls"),
    Figure("Queued", "blocks", lambda s: s.queued, "Blocks now waiting for input or their turn"),
    Figure("Dropped", "blocks", lambda s: s.dropped, "Blocks that left the view before they ran"),
    Figure("Failed", "blocks", lambda s: s.failed, "Blocks that gave an error, or whose input did"),
    Figure("Halo", "%", lambda s: 100 * s.halo_overhead, "Extra voxels read around each block"),
    Figure("Padding", "%", lambda s: 100 * s.padding_waste, "Blocks run only to fill up a batch"),
    Figure("Compiling", "s", lambda s: s.compile_seconds, "Time spent building the stage's code"),
    Figure(
        "Out of view",
        "blocks",
        lambda s: s.unwanted_blocks,
        "Blocks that finished after they had left the view",
    ),
)
