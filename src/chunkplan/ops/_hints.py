"""Marks for an op's fields, which only the widget reads. They restrict no value."""

from __future__ import annotations

import enum
from dataclasses import dataclass


class Hint(enum.Enum):
    INTENSITY = enum.auto()
    """It is compared with the voxels that reach the op."""
    CHANNEL = enum.auto()
    RARE = enum.auto()


@dataclass(frozen=True)
class Usual:
    """The span of its slider; for a size, in voxels."""

    low: float
    high: float
    is_log: bool = False
    is_odd: bool = False
