"""Tables for the terminal."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from pathlib import Path

from rich import box
from rich.console import Console
from rich.table import Table

from chunkplan._graph.plan import Plan
from chunkplan._pipeline.pipeline import Pipeline

# In a pipe or a log nothing needs to be wrapped.
_UNLIMITED_COLUMNS = 200


def printable(text: str) -> str:
    """Names come from files, and must not control the terminal."""
    return "".join(c if c.isprintable() or c == "\n" else repr(c)[1:-1] for c in text)


def print_plan(pipeline: Pipeline, plan: Plan) -> None:
    info = pipeline.info(plan.level)
    _print(
        f"Level {plan.level} of {_shape(info.shape)} {''.join(info.axes)}, box {plan.box}",
        ("stage", "chunk shape", "asked", "held", "to compute"),
        (
            (s.name, _shape(s.chunks), *(f"{len(c):,}" for c in (s.asked, s.held, s.compute)))
            for s in plan.stages
        ),
    )


def print_stats(pipeline: Pipeline, screenshot: Path) -> None:
    _print(
        f"Wrote {screenshot}. Batch statistics on {pipeline.engine._resources.device.summary}:",
        ("stage", "calls", "blocks", "mean batch", "dropped", "failed", "seconds", "size×calls"),
        (
            (
                name,
                f"{stats.calls:,}",
                f"{stats.blocks:,}",
                f"{stats.mean_batch:.1f}",
                f"{stats.dropped:,}",
                f"{stats.failed:,}",
                f"{stats.seconds:.2f}",
                " ".join(f"{size}×{calls}" for size, calls in stats.batch_sizes.items()),
            )
            for name, stats in pipeline.stats().items()
        ),
    )


def _shape(shape: Sequence[int]) -> str:
    return "×".join(map(str, shape))


def _print(title: str, headings: Sequence[str], rows: Iterable[Sequence[str]]) -> None:
    console = Console(markup=False, highlight=False, emoji=False)
    if not console.is_terminal:
        console.width = _UNLIMITED_COLUMNS
    table = Table(box=box.SIMPLE_HEAD, show_edge=False)
    for number, heading in enumerate(headings):
        table.add_column(heading, justify="right" if number else "left", overflow="fold")
    for row in rows:
        table.add_row(*map(printable, row))
    console.print(printable(title))
    console.print(table)
