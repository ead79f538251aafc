"""Figures and names as people read them."""

from __future__ import annotations

from collections.abc import Iterable

from chunkplan._secrets import redacted


def size_text(count: float) -> str:
    """Bytes, in the decimal units that a memory budget is given in."""
    for unit, size in (("PB", 1e15), ("TB", 1e12), ("GB", 1e9), ("MB", 1e6), ("kB", 1e3)):
        if count >= 0.9995 * size:
            return f"{_rounded(count / size)} {unit}"
    return f"{count:.0f} B"


def duration_text(seconds: float) -> str:
    for unit, size in (("days", 86_400), ("hours", 3600), ("minutes", 60)):
        if seconds >= 2 * size:
            return f"{seconds / size:,.0f} {unit}"
    return f"{_rounded(seconds)} s" if seconds >= 0.9995 else f"{_rounded(1000 * seconds)} ms"


def count_text(number: int, noun: str) -> str:
    return f"{number:,} {noun}{'s' * (number != 1)}"


def shape_text(sides: Iterable[int]) -> str:
    return " × ".join(map(str, sides))


def printable(text: str) -> str:
    """Names come from files, and must not control the terminal. Nor may it show a secret."""
    return "".join(c if c.isprintable() or c == "\n" else repr(c)[1:-1] for c in redacted(text))


def _rounded(number: float) -> str:
    return f"{number:,.0f}" if number >= 9.95 else f"{number:.2g}"
