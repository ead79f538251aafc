"""What a coarse level still says about full resolution, which decides whether an op may run on it.

A threshold of averaged voxels loses every small object, but a threshold of sampled ones, or of an
image with no small objects, is right. An op that cannot use what a level has runs at a finer one.
"""

from __future__ import annotations

import enum


class Detail(enum.Enum):
    FULL = enum.auto()
    """The image is so smooth that the level has lost nothing."""
    AVERAGED = enum.auto()
    """Each voxel is the mean of those that it covers."""
    SAMPLED = enum.auto()
    """Each voxel is one of those that it covers."""
    ROUGH = enum.auto()
    """A fair picture, but nothing to compute on."""

    def shared_with(self, other: Detail) -> Detail:
        """What holds of two images."""
        if self is other or other is Detail.FULL:
            return self
        return other if self is Detail.FULL else Detail.ROUGH


def detail_after(
    given: Detail, *, is_pointwise: bool, is_linear: bool, any_level: bool
) -> Detail | None:
    """That of an op's result, or None if the op needs a finer level."""
    if is_pointwise and given in (Detail.FULL, Detail.SAMPLED):
        return given if is_linear else Detail.SAMPLED
    if is_linear and given in (Detail.FULL, Detail.AVERAGED):
        return Detail.AVERAGED
    return Detail.ROUGH if is_linear or any_level else None
