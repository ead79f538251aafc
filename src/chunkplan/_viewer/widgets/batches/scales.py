"""Axes that end on round numbers. They seldom change, and so are seldom laid out again."""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import NamedTuple


class Scale(NamedTuple):
    low: float
    high: float
    ticks: tuple[tuple[float, str], ...] = ()


def from_zero(
    most: float, text: Callable[[float], str], *, steps: int = 3, least_step: float = 1.0
) -> Scale:
    """It reaches `most` in at most `steps` steps of 1, 2 or 5 times a power of ten."""
    wanted = max(most / steps, least_step)
    power = 10.0 ** math.floor(math.log10(wanted))
    step = next(power * factor for factor in (1, 2, 5, 10) if power * factor >= wanted)
    values = [step * number for number in range(max(math.ceil(most / step), 1) + 1)]
    return Scale(0, values[-1], tuple((value, text(value) if value else "0") for value in values))


def batch_sizes(largest: int) -> Scale:
    """Marked at powers of two, which is what batches tend to be."""
    top = 1 << max(largest - 1, 3).bit_length()
    marks = sorted({1, *range(max(top // 8, 1), top + 1, max(top // 8, 1))})
    marks = marks if top < 128 else marks[::2]
    return Scale(0, top + max(0.6, top / 40), tuple((mark, str(mark)) for mark in marks))


def recent_seconds(seconds: float) -> Scale:
    span = next((each for each in (15, 30) if each >= seconds), 60)
    marks = [(mark, f"\N{MINUS SIGN}{-mark} s") for mark in range(-span, 0, span // 3)]
    return Scale(-span, 0, (*marks, (0, "latest")))


def short_count(count: float) -> str:
    for suffix, size in (("M", 1e6), ("k", 1e3)):
        if count >= size:
            return f"{count / size:g}{suffix}"
    return f"{count:g}"


def short_time(seconds: float) -> str:
    for unit, size in (("s", 1.0), ("ms", 1e-3)):
        if seconds >= 0.999 * size:
            return f"{seconds / size:g} {unit}"
    return f"{seconds * 1e6:g} µs"
