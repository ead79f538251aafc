"""What is asked of an export, and what it reports."""

from __future__ import annotations

import threading
import time
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path

from chunkplan._formats.overrides import Overrides
from chunkplan._graph.kernel_op import spelt_unit
from chunkplan._grid import ArrayInfo, BoxLike
from chunkplan._wording import duration_text, size_text

# --- What is asked of an export, and what it reports.

TIFF = "tiff"
"""In place of a version of OME-Zarr."""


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
class Outline:
    """What an export would do."""

    path: Path
    rows: tuple[tuple[str, str], ...]
    """Labels and their texts: the result, chunks, bytes, time and free disk."""
    warnings: tuple[str, ...]
    is_resumed: bool
    is_done: bool = False
    """This same export is there, finished."""


@dataclass(frozen=True)
class Progress:
    """Bytes are those of the voxels of all levels, before they are compressed."""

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


# --- Progress and its rate. Any thread adds to it, and reading it takes no lock.

# The rate is that of the last one to two such spans.
_SPAN_SECONDS = 20.0
_MIN_SECONDS = 0.5


class Meter:
    def __init__(self) -> None:
        self._latest = Progress()
        self._lock = threading.Lock()
        self._marks: tuple[tuple[float, int], ...] = ()
        """Up to two times, with the bytes that were done then."""

    @property
    def progress(self) -> Progress:
        latest = self._latest
        marks = self._marks
        if not marks or (seconds := time.monotonic() - marks[0][0]) < _MIN_SECONDS:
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
            if not self._marks or now - self._marks[-1][0] > _SPAN_SECONDS:
                self._marks = (*self._marks[-1:], (now, done))


# --- What file managers and network drives leave in a folder that they have shown.

LITTER = r"\.DS_Store|\._.*|\.AppleDouble|(?i:Thumbs\.db|desktop\.ini)|\.directory|@eaDir"
"""A pattern for a whole name. It is nobody's work, and goes with an export that is replaced."""


# --- Units as OME-Zarr spells them. Readers such as Neuroglancer refuse an image with any other.

_PREFIXES = {
    "y": "yocto",
    "z": "zepto",
    "a": "atto",
    "f": "femto",
    "p": "pico",
    "n": "nano",
    "u": "micro",
    "µ": "micro",
    "\N{GREEK SMALL LETTER MU}": "micro",
    "m": "milli",
    "c": "centi",
    "d": "deci",
    "": "",
    "h": "hecto",
    "k": "kilo",
    "M": "mega",
    "G": "giga",
    "T": "tera",
    "P": "peta",
    "E": "exa",
    "Z": "zetta",
    "Y": "yotta",
}


def _table(
    symbol: str, base: str, others: dict[str, tuple[str, float]]
) -> dict[str, tuple[str, float]]:
    """For each spelling, the spec's unit and how many of those it is."""
    table = {name: unit for names, unit in others.items() for name in names.split()}
    for short, long in _PREFIXES.items():
        table[short + symbol] = table[long + base] = (long + base, 1.0)
    return table


_LENGTHS = _table(
    "m",
    "meter",
    {
        "foot feet ft": ("foot", 1),
        "inches": ("inch", 1),
        "yard yd": ("yard", 1),
        "mile mi": ("mile", 1),
        "parsec pc": ("parsec", 1),
        "decameter dam": ("meter", 10),
        "thou mil": ("micrometer", 25.4),
        "point pt": ("millimeter", 25.4 / 72),
        "line li": ("millimeter", 25.4 / 12),
    },
)
_TIMES = _table(
    "s",
    "second",
    {
        "sec": ("second", 1),
        "msec": ("millisecond", 1),
        "usec µsec": ("microsecond", 1),
        "nsec": ("nanosecond", 1),
        "minute min": ("minute", 1),
        "hour h hr": ("hour", 1),
        "day d": ("day", 1),
        "decasecond das": ("second", 10),
        "week wk": ("day", 7),
        "year yr": ("day", 365.25),
    },
)


def spec_unit(letter: str, unit: str | None) -> tuple[str | None, float]:
    """An axis's unit, or None if the spec has none like it, and the factor for its numbers."""
    if unit is None or letter == "c":
        return None, 1.0
    if letter != "t" and (spelt := spelt_unit(unit)):
        return spelt, 1.0
    table = _TIMES if letter == "t" else _LENGTHS
    # As for lengths, "MS" and "Ms" are milliseconds.
    name = unit.strip().lower().replace("metre", "meter")
    singular = name.removesuffix("s") if len(name) > 2 else name
    return table.get(name) or table.get(singular) or (None, 1.0)
