"""Tables for the terminal."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from pathlib import Path

from rich import box
from rich.console import Console
from rich.table import Table

from chunkplan._graph.plan import Plan
from chunkplan._pipeline.pipeline import Pipeline
from chunkplan._schedule.stats import Times
from chunkplan._wording import printable, shape_text, size_text

# In a pipe or a log nothing needs to be wrapped.
_UNLIMITED_COLUMNS = 200


def print_plan(pipeline: Pipeline, plan: Plan) -> None:
    info = pipeline.info(plan.level)
    print_table(
        f"Level {plan.level} of {shape_text(info.shape)} {''.join(info.axes)}, box {plan.box}",
        ("stage", "chunk shape", "asked", "held", "to compute"),
        (
            (s.name, shape_text(s.chunks), *(f"{len(c):,}" for c in (s.asked, s.held, s.compute)))
            for s in plan.stages
        ),
    )
    read, held = size_text(plan.read_bytes), size_text(plan.hold_bytes)
    print(f"It reads {read}, and its chunks take {held}.")
    if plan.stops:
        print(printable(f"The plan stops short: {plan.stops}."))


def print_stats(pipeline: Pipeline, screenshot: Path) -> None:
    by_stage = pipeline.stats()
    print_table(
        f"Wrote {screenshot}. Batch statistics on {pipeline.engine._resources.device.summary}:",
        ("stage", "calls", "blocks", "mean batch", "dropped", "unwanted", "failed", "size×calls"),
        (
            (
                name,
                f"{stats.calls:,}",
                f"{stats.blocks:,}",
                f"{stats.mean_batch:.1f}",
                *(f"{count:,}" for count in (stats.dropped, stats.unwanted_blocks, stats.failed)),
                " ".join(f"{size}×{calls}" for size, calls in stats.batch_sizes.items()),
            )
            for name, stats in by_stage.items()
        ),
    )
    print_table(
        "Seconds, summed over calls, and work beyond the chunks themselves:",
        ("stage", *Times._fields, "compile", "padding", "halo"),
        (
            (
                name,
                *(f"{seconds:,.2f}" for seconds in (*stats.times, stats.compile_seconds)),
                f"{stats.padding_waste:.0%}",
                f"+{stats.halo_overhead:,.0%}",
            )
            for name, stats in by_stage.items()
        ),
    )


def print_table(
    title: str, headings: Sequence[str], rows: Iterable[Sequence[str]], text_columns: int = 1
) -> None:
    console = Console(markup=False, highlight=False, emoji=False)
    if not console.is_terminal:
        console.width = _UNLIMITED_COLUMNS
    table = Table(box=box.SIMPLE_HEAD, show_edge=False)
    for number, heading in enumerate(headings):
        table.add_column(
            heading, justify="left" if number < text_columns else "right", overflow="fold"
        )
    for row in rows:
        table.add_row(*map(printable, row))
    console.print(printable(title))
    console.print(table)
