"""Figures as text, for the terminal and for the docs."""

import os
import platform
import re
from pathlib import Path

from benchmarks.harness.figure import MeasurementError, interval

HEADINGS = ("", "Median", "95% interval", "Range", "Times", "Target")


def rounded(value):
    """To three figures, and never with an exponent."""
    return f"{value:,.0f}" if abs(value) >= 100 else f"{round(value, 4):.3g}"


def duration(seconds):
    return f"{rounded(seconds)} s" if seconds >= 1 else f"{rounded(1000 * seconds)} ms"


def cells(figure):
    def between(ends):
        return " to ".join(map(rounded, ends or ()))

    samples = figure.samples
    return (
        figure.what,
        rounded(figure.value) + figure.unit,
        between(interval(samples)),
        between((min(samples), max(samples))) if len(samples) > 1 else "",
        " / ".join(map(duration, figure.seconds or ())),
        figure.target + ", **missed**" * figure.is_missed,
    )


def line(figure):
    what, value, likely, spread, times, target = cells(figure)
    notes = [likely and f"95% {likely}", spread and f"range {spread}", times, target]
    return f"  {what:<64}{value:>10}  {'; '.join(filter(None, notes))}".rstrip()


def markdown(figures):
    columns = [each for each in zip(HEADINGS, *map(cells, figures), strict=True) if any(each[1:])]
    headings, *rows = zip(*columns, strict=True)
    return "\n".join(f"| {' | '.join(row)} |" for row in (headings, ["---"] * len(columns), *rows))


def machine():
    info = Path("/proc/cpuinfo")
    text = info.read_text() if info.exists() else ""
    model = found[1] if (found := re.search(r"model name\s*: (.*)", text)) else platform.processor()
    vectors = ", AVX-512" if " avx512f" in text else ", AVX2" if " avx2" in text else ""
    return f"{os.cpu_count()} cores of {model}{vectors}, Python {platform.python_version()}"


def write(page, name, figures):
    """Replace what stands between a benchmark's two marks in a page."""
    start, end = f"<!-- {name} -->", f"<!-- /{name} -->"
    before, _, rest = page.read_text("utf-8").partition(start)
    _, found, after = rest.partition(end)
    if not found:
        raise MeasurementError(f"{page} has no place for the figures: it needs {start} and {end}")
    table = f"{markdown(figures)}\n\nOn {machine()}."
    page.write_text(f"{before}{start}\n\n{table}\n\n{end}{after}", "utf-8")
