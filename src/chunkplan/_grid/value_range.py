"""The values that stand for black and white in an image, found without reading it."""

from __future__ import annotations

import enum
import functools
import math
from typing import Any, NamedTuple

import numpy as np


class Basis(enum.IntEnum):
    """How much a range says of the voxels, from least to most."""

    UNKNOWN = enum.auto()
    ASSUMED = enum.auto()
    """By custom, as 0 to 1 is for stored floats. The voxels may lie anywhere."""
    WIDTH = enum.auto()
    """The voxels are differences: no larger than it is wide, but of either sign."""
    LIMIT = enum.auto()
    """The voxels may use only a little of it, as 12 bits do of uint16."""
    FILLED = enum.auto()
    """An op has spread the voxels over it, or moved the background to its far end."""


class ValueRange(NamedTuple):
    low: float
    high: float
    basis: Basis

    def moved(self, one_end: float, other_end: float) -> ValueRange:
        if self.basis is Basis.UNKNOWN or not math.isfinite(other_end - one_end):
            return UNKNOWN
        return ValueRange(min(one_end, other_end), max(one_end, other_end), self.basis)

    def at_most(self, basis: Basis) -> ValueRange:
        return ValueRange(self.low, self.high, min(self.basis, basis))

    @property
    def after_any_code(self) -> ValueRange:
        """A custom holds whatever has been computed, and nothing else does."""
        return self if self == UNIT else UNKNOWN


UNKNOWN = ValueRange(-math.inf, math.inf, Basis.UNKNOWN)
UNIT = ValueRange(0, 1, Basis.ASSUMED)


@functools.cache
def stored_range(dtype: np.dtype[Any]) -> ValueRange:
    if dtype.kind not in "iu":
        return UNIT
    limits = np.iinfo(dtype)
    return ValueRange(limits.min, limits.max, Basis.LIMIT)
