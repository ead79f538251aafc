"""What is asked of an export, and what it reports: its plan and its progress."""

from __future__ import annotations

import threading
import time
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import TYPE_CHECKING

from chunkplan._formats.overrides import Overrides
from chunkplan._grid import ArrayInfo, BoxLike
from chunkplan._wording import duration_text, printable, size_text

if TYPE_CHECKING:
    from rich.console import Console, RenderableType

TIFF = "tiff"
"""The format OME-TIFF, where the other formats are the versions of OME-Zarr."""
LITTER = r"\.DS_Store|\._.*|\.AppleDouble|(?i:Thumbs\.db|desktop\.ini)|\.directory|@eaDir"
"""The names of what file managers and network drives leave in a folder, which is nobody's work."""

# The rate is that of the last one to two such spans.
_RATE_SPAN_SECONDS = 20.0
_MIN_RATE_SECONDS = 0.5
_BAR_COLUMNS = 20
_LOG_SECONDS = 30


@dataclass(frozen=True)
class Options:
    """The arguments of `chunkplan.export` that have these names, and a layer's calibration."""

    level: int = 0
    box: BoxLike = None
    overwrite: bool = False
    version: str = "0.5"
    levels: int | None = None
    chunks: int | Sequence[int] | None = None
    shards: int | Sequence[int] | None = None
    verify_chunks: int | None = None
    calibration: Overrides = field(default_factory=Overrides)
    """Level 0's axes, voxel size, offset and units to store, in place of the pipeline's own."""
    replaces_any_file: bool = False
    """With `overwrite`, a TIFF takes the place of a file that is no export too, as Save does."""
    image_levels: tuple[ArrayInfo, ...] = ()
    """For labels inside an image, its levels along their axes."""


@dataclass(frozen=True)
class ExportPlan:
    """The plan of an export, in words."""

    path: Path
    rows: tuple[tuple[str, str], ...]
    """Labels and their texts: the result, passes, chunks, bytes, time and free disk."""
    warnings: tuple[str, ...]
    is_resumed: bool
    is_done: bool = False
    """Whether this same export is there already, finished."""


@dataclass(frozen=True)
class Progress:
    """How far an export is, in bytes of the voxels of all levels before they are compressed.

    A pass has a progress of its own, in the bytes that it is made from.
    """

    step: str = "Checking"
    """Such as "Exporting" or "Pyramid"."""
    done_bytes: int = 0
    total_bytes: int = 0
    """0 until it is known."""
    bytes_per_second: float | None = None

    @property
    def share(self) -> float:
        return self.done_bytes / (self.total_bytes or 1)

    @property
    def seconds_left(self) -> float | None:
        rate = self.bytes_per_second
        return (self.total_bytes - self.done_bytes) / rate if rate else None


class ProgressMeter:
    """Keeps an export's `Progress`. Any thread adds to it, and reading it takes no lock."""

    def __init__(self) -> None:
        self._latest = Progress()
        self._lock = threading.Lock()
        self._marks: tuple[tuple[float, int], ...] = ()
        """Up to two times, with the bytes that were done then."""

    @property
    def progress(self) -> Progress:
        latest = self._latest
        marks = self._marks
        if not marks or (seconds := time.monotonic() - marks[0][0]) < _MIN_RATE_SECONDS:
            return latest
        return replace(latest, bytes_per_second=max(latest.done_bytes - marks[0][1], 0) / seconds)

    def begin(self, done_bytes: int, total_bytes: int) -> None:
        with self._lock:
            self._latest = Progress(self._latest.step, done_bytes, total_bytes)
            self._marks = ()

    def announce(self, step: str) -> None:
        with self._lock:
            self._latest = replace(self._latest, step=step)

    def add(self, size_bytes: float) -> None:
        with self._lock:
            done = min(self._latest.done_bytes + round(size_bytes), self._latest.total_bytes)
            self._latest = replace(self._latest, done_bytes=done)
            now = time.monotonic()
            # The first mark comes after the wait for a compile, which says nothing of the rest.
            if not self._marks or now - self._marks[-1][0] > _RATE_SPAN_SECONDS:
                self._marks = (*self._marks[-1:], (now, done))


def progress_text(progress: Progress) -> str:
    if not progress.total_bytes:
        return progress.step
    parts = [f"{size_text(progress.done_bytes)} of {size_text(progress.total_bytes)}"]
    if progress.bytes_per_second and (left := progress.seconds_left):
        parts += [
            f"{size_text(progress.bytes_per_second)}/s",
            f"{duration_text(max(left, 1))} left",
        ]
    return f"{progress.step}: {', '.join(parts)}"


def open_console(*, stderr: bool) -> Console:
    from rich.console import Console

    return Console(stderr=stderr, markup=False, highlight=False, emoji=False, soft_wrap=True)


def is_watched(console: Console) -> bool:
    return console.is_terminal or console.is_jupyter


def print_plan(plan: ExportPlan, console: Console) -> None:
    title = f"{'Resume' if plan.is_resumed else 'Export to'} {plan.path}"
    print_rows(title, plan.rows, plan.warnings, console)


def print_rows(
    title: str, rows: Sequence[tuple[str, str]], warnings: Sequence[str], console: Console
) -> None:
    console.print(printable(title))
    width = max(len(label) for label, _ in rows)
    for label, text in rows:
        console.print(printable(f"  {label:<{width}}  {text}"))
    for warning in warnings:
        console.print(printable(warning), style="yellow")


@contextmanager
def showing_progress(meter: ProgressMeter, console: Console) -> Iterator[None]:
    """Show a bar in a terminal or a notebook. A log gets a line now and then instead."""
    from rich.live import Live
    from rich.progress_bar import ProgressBar
    from rich.table import Table
    from rich.text import Text

    def bar() -> RenderableType:
        progress = meter.progress
        row = Table.grid(padding=(0, 1))
        share = ProgressBar(1 if progress.total_bytes else None, progress.share, _BAR_COLUMNS)
        row.add_row(share, Text(progress_text(progress)))
        return row

    def log() -> None:
        while not ended.wait(_LOG_SECONDS):
            console.print(progress_text(meter.progress))

    if is_watched(console):
        with Live(console=console, get_renderable=bar, transient=True):
            yield
        return
    ended = threading.Event()
    threading.Thread(target=log, name="chunkplan-progress", daemon=True).start()
    try:
        yield
    finally:
        ended.set()
