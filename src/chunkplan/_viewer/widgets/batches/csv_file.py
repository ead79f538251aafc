"""A survey's statistics as a tidy table: one value to a row, each with its unit."""

from __future__ import annotations

import csv
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import NamedTuple

from chunkplan._schedule.stats import EngineStats, StageStats, Times
from chunkplan._viewer.widgets.batches import series
from chunkplan._viewer.widgets.batches.figures import COMPARED, DETAILED, total_saved

COLUMNS = ("stage", "plot", "quantity", "batch_size", "time_s", "value", "unit")
_FORMULA_STARTS = ("=", "+", "-", "@", "\t", "\r")


class _Row(NamedTuple):
    plot: str
    quantity: str
    value: float
    unit: str
    batch_size: int | None = None
    time_s: float | None = None


def write_csv(path: Path, stages: dict[str, StageStats], engine: EngineStats) -> None:
    rows = [(name, row) for name, stats in stages.items() for row in _rows(stats, stages.values())]
    if (total := total_saved(stages.values())) is not None:
        rows.append(("", _Row("summary", "saved", total, "s")))
    for name, count in series.cache_use(engine)._asdict().items():
        rows.append(("", _Row("cache", name.removesuffix("_bytes"), count, "bytes")))
    # Excel takes a file for UTF-8 only if it starts with a byte order mark.
    with path.open("w", newline="", encoding="utf-8-sig") as file:
        table = csv.DictWriter(file, COLUMNS)
        table.writeheader()
        for stage, row in rows:
            value = row.value if isinstance(row.value, int) else f"{row.value:.9g}"
            table.writerow(row._asdict() | {"stage": _as_text(stage), "value": value})


def _rows(stats: StageStats, stages: Iterable[StageStats]) -> Iterator[_Row]:
    for figure in (*COMPARED, *DETAILED):
        name = figure.name.lower().replace(" ", "_")
        yield _Row("summary", name, figure.of(stats), figure.unit)
    if stats.saved_seconds is not None:
        yield _Row("summary", "saved", stats.saved_seconds, "s")
    for size, calls in stats.batch_sizes.items():
        yield _Row("batch_sizes", "calls", calls, "calls", batch_size=size)
    if (times := series.average_call(stats)) is not None:
        for phase, seconds in zip(Times._fields, times, strict=True):
            yield _Row("time_split", phase, seconds, "s/call")
    rates = series.throughput(stats, stages)
    for start, rate in zip(series.interval_edges(len(rates))[:-1], rates, strict=True):
        yield _Row("throughput", "rate", rate, "blocks/s", time_s=start)
    if (costs := series.call_costs(stats)) is None:
        return
    for call in costs.calls:
        yield _Row("call_time", "call", call.seconds, "s", batch_size=call.size)
    if costs.cost is not None:
        origin = "declared" if costs.is_declared else "fitted"
        yield _Row("call_time", f"{origin}_overhead", costs.cost.overhead, "s/call")
        yield _Row("call_time", f"{origin}_per_block", costs.cost.per_block, "s/block")


def _as_text(name: str) -> str:
    """A spreadsheet would run a name such as "-log" as a formula."""
    return f"'{name}" if name.startswith(_FORMULA_STARTS) else name
