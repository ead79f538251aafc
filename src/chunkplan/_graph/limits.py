"""The limits on what can be asked. Each is checked before anything is read or allocated."""

from __future__ import annotations

from typing import Any

from chunkplan._errors import InputError
from chunkplan._grid import Box, Shape
from chunkplan._grid.info import whole_per_axis

# Work that outgrows the budget runs alone, but past this size it is refused.
MAX_BYTES_OVER_BUDGET = 2**30
# They all become jobs in one event, and a job is about a kilobyte of Python's objects.
MAX_INPUT_CHUNKS = 2**18
MAX_BLOCKS_PER_CALL = 2**16
# Stages are built, and their jobs made, by recursion.
MAX_STAGES_IN_A_ROW = 100
# `len` gives no more than a machine word.
MAX_CHUNKS_PLANNED = 2**62
_MAX_HALO = 2**20
_MAX_CHUNK_SIDE = 2**31
# Positions and counts pass through floats, which are exact up to here.
_MAX_VOXELS = 2**53


def ceiling_bytes(budget_bytes: int) -> int:
    """Return the most memory that one indivisible piece of work may take."""
    return max(budget_bytes, MAX_BYTES_OVER_BUDGET)


def check_halo(halo: Shape, name: str, what: str = "halo") -> None:
    if max(halo) > _MAX_HALO:
        raise InputError(f"{name}'s {what} is over {_MAX_HALO:,} voxels")


def checked_sides(given: Any, axes: tuple[str, ...], what: str) -> Shape:
    """Check the shape of a block, a chunk or a shard, and spread it over all axes."""
    sides = whole_per_axis(given, axes, 1, what)
    if max(sides) > _MAX_CHUNK_SIDE:
        raise InputError(f"a side of {what} is over {_MAX_CHUNK_SIDE:,} voxels")
    return sides


def check_volume(shape: Shape) -> None:
    if max(shape) > _MAX_VOXELS:
        raise InputError("a side of the volume is over 2^53 voxels")


def check_streamed(box: Box, verb: str) -> None:
    """Refuse a box that is too large to go through even piece by piece."""
    if box.size > _MAX_VOXELS:
        raise InputError(
            f"the box {box} has over 2^53 voxels; {verb} a smaller box or a coarser level"
        )
