"""A measured figure, its spread and its target."""

import math
import numbers
import statistics
from dataclasses import dataclass

from scipy import stats

CONFIDENCE = 0.95


class MeasurementError(Exception):
    """A measurement is missing, empty or unreadable, or the contenders disagree."""


def number(what, value, *, above=-math.inf):
    is_real = isinstance(value, numbers.Real) and not isinstance(value, bool)
    if not (is_real and above < value < math.inf):
        raise MeasurementError(f"{what}: {value!r} is no measurement")
    return float(value)


def interval(samples):
    """Of their median, or None if there are too few to tell.

    From six samples on it lies between two of them, and assumes nothing of their distribution.
    No two of fewer reach 95%, so those are taken to be log-normal.
    """
    ordered, count = sorted(samples), len(samples)
    if beyond := int(stats.binom.ppf((1 - CONFIDENCE) / 2, count, 0.5)):
        return ordered[beyond - 1], ordered[-beyond]
    if count < 3 or ordered[0] <= 0:
        return None
    logs = list(map(math.log, ordered))
    half = stats.t.ppf((1 + CONFIDENCE) / 2, count - 1) * statistics.stdev(logs) / count**0.5
    return tuple(math.exp(statistics.mean(logs) + sign * half) for sign in (-1, 1))


@dataclass(frozen=True)
class Figure:
    what: str
    samples: tuple[float, ...]
    unit: str
    at_least: float | None = None
    under: float | None = None
    seconds: tuple[float, float] | None = None
    """For a ratio, the medians of what was divided."""

    def __post_init__(self):
        samples = tuple(number(self.what, each) for each in self.samples)
        if not samples:
            raise MeasurementError(f"{self.what}: nothing was measured")
        object.__setattr__(self, "samples", samples)

    @property
    def value(self):
        return statistics.median(self.samples)

    @property
    def target(self):
        if self.at_least is not None:
            return f"at least {round(self.at_least, 3):,g}{self.unit}"
        return "" if self.under is None else f"under {round(self.under, 3):,g}{self.unit}"

    @property
    def is_missed(self):
        if self.at_least is not None:
            return self.value < self.at_least
        return self.under is not None and self.value >= self.under
