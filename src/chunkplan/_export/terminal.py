"""An export's plan and progress bar, in a terminal or a notebook."""

from __future__ import annotations

import threading
import time
from contextlib import ExitStack
from pathlib import Path

from rich.console import Console, RenderableType
from rich.live import Live
from rich.progress_bar import ProgressBar
from rich.table import Table
from rich.text import Text

from chunkplan._export.job import Export
from chunkplan._export.options import Outline, progress_text
from chunkplan._wording import duration_text, printable

_BAR_COLUMNS = 20
_LOG_SECONDS = 30


def console_for(*, stderr: bool) -> Console:
    return Console(stderr=stderr, markup=False, highlight=False, emoji=False, soft_wrap=True)


def print_outline(outline: Outline, console: Console) -> None:
    console.print(printable(f"{'Resume' if outline.is_resumed else 'Export to'} {outline.path}"))
    width = max(len(label) for label, _ in outline.rows)
    for label, text in outline.rows:
        console.print(f"  {label:<{width}}  {text}")
    for warning in outline.warnings:
        console.print(printable(warning), style="yellow")


def run_shown(export: Export, console: Console) -> Path:
    """A log gets a line now and then in place of the bar."""
    began = time.monotonic()
    ended = threading.Event()

    def bar() -> RenderableType:
        progress = export.progress
        row = Table.grid(padding=(0, 1))
        share = ProgressBar(1 if progress.total_bytes else None, progress.share, _BAR_COLUMNS)
        row.add_row(share, Text(progress_text(progress)))
        return row

    def log() -> None:
        while not ended.wait(_LOG_SECONDS):
            console.print(progress_text(export.progress))

    with ExitStack() as stack:
        if console.is_terminal or console.is_jupyter:
            stack.enter_context(Live(console=console, get_renderable=bar, transient=True))
        else:
            stack.callback(ended.set)
            threading.Thread(target=log, name="chunkplan-progress", daemon=True).start()
        path = export.run(lambda outline: print_outline(outline, console))
    wrote = f"Wrote {path} in {duration_text(time.monotonic() - began)}."
    console.print("Nothing to do." if export.was_done else printable(wrote))
    return path
