"""What a call costs, fitted to the calls that have run."""

from __future__ import annotations

import math
from collections.abc import Hashable
from typing import NamedTuple

# Each call weighs this much less than the next, so the last twenty or so decide.
_DECAY = 0.95
# A call counts as at most this many times its fit, unless as many in a row have stalled.
_STALL = 3
# Sizes that differ by less than this share cannot tell the overhead from noise.
_LEAST_SPREAD = 0.15


class Cost(NamedTuple):
    """In seconds."""

    overhead: float
    per_block: float

    def of(self, size: float) -> float:
        return self.overhead + self.per_block * size


GUESS = Cost(4.0, 1.0)
"""Until sizes have differed, a call's overhead is taken to equal four blocks."""


class Line:
    """Least squares of seconds on batch size, forgetting the past.

    Larger calls are noisier, so a call weighs one over its size. The fit's total then equals
    the calls' total, which is what a plan needs.
    """

    def __init__(self, *, counts_all: bool = False) -> None:
        """If it `counts_all`, it forgets no call and cuts no stall short."""
        self._decay = 1.0 if counts_all else _DECAY
        self._stall = math.inf if counts_all else _STALL
        self.cost = GUESS
        self.is_resolved = False
        """Whether the sizes have ever differed enough to tell the overhead."""
        self.largest = 0
        self._sums, self._stalls = [0.0] * 5, 0

    @property
    def mean_size(self) -> float:
        return self._sums[2] / self._sums[1]

    @property
    def seconds_per_block(self) -> float:
        return self._sums[4] / self._sums[2]

    def add(self, size: int, seconds: float) -> None:
        is_foreseen = self.largest and (self.is_resolved or size == round(self.mean_size))
        most = (
            self._stall * self.cost.of(size) if is_foreseen and size <= self.largest else math.inf
        )
        self._stalls = self._stalls + 1 if seconds > most else 0
        seconds = max(seconds if self._stalls > _STALL else min(seconds, most), 1e-9)
        self.largest = max(self.largest, size)
        terms = (1 / size, 1.0, size, seconds / size, seconds)
        self._sums = [self._decay * old + new for old, new in zip(self._sums, terms, strict=True)]
        x, xx, y, xy = (each / self._sums[0] for each in self._sums[1:])
        if (variance := xx - x * x) >= (_LEAST_SPREAD * x) ** 2:
            per_block = min(max((xy - x * y) / variance, 0.0), y / x)
            self.cost, self.is_resolved = Cost(max(y - per_block * x, 0.0), per_block), True
        scale = self._sums[4] / self._sums[1] / self.cost.of(self.mean_size)
        self.cost = Cost(self.cost.overhead * scale, self.cost.per_block * scale)


class Fit:
    """Of one stage, on one device, at one shape of block.

    An op's first calls load weights and fill caches, and one with buckets may compile for each.
    Such calls stand in only until a warm one has finished.
    """

    def __init__(self) -> None:
        self._cold, self._warm = Line(), Line()
        self._warmed: set[Hashable] = set()

    @property
    def line(self) -> Line | None:
        return self._warm if self._warm.largest else self._cold if self._cold.largest else None

    @property
    def only_size(self) -> float | None:
        """The size of its warm calls, if they have had just one."""
        return self._warm.mean_size if self._warm.largest and not self._warm.is_resolved else None

    def is_warm(self, bucket: int | None) -> bool:
        """Ask when a call starts."""
        return bucket in self._warmed

    def add(self, size: int, bucket: int | None, seconds: float, *, was_warm: bool) -> None:
        self._warmed.add(bucket)
        (self._warm if was_warm else self._cold).add(size, seconds)
