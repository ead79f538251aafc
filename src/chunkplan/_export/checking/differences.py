"""Compare readings of a box, a piece at a time."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import reduce
from typing import Any, TypeAlias

import numpy as np
from numpy.typing import NDArray

from chunkplan._grid import Box, ChunkGrid, Kind, Shape
from chunkplan._grid.box import hull, in_halves, intersect, slices_within

Reader: TypeAlias = Callable[[Box], NDArray[Any]]

# A voxel takes some tens of bytes while its error is worked out.
_MOST_VOXELS_AT_ONCE = 2**18
_MOST_PIECE_BYTES, _MOST_PIECE_SHARE = 32 * 2**20, 1 / 16
# Sums in another order differ by up to about this many steps of their largest value.
_ROUNDING_STEPS = 64
# Of the values' range. A network's floats depend on the size of its block and its batch.
_ALLOWED_SHARE = 1e-4
# Over a smaller range, a step of one is no rounding.
_MIN_ROUNDED_RANGE = 16


@dataclass
class Differences:
    tolerance: float
    max_error: float = 0.0
    count: int = 0
    """Of voxels beyond the tolerance, as is `where`."""
    where: Box | None = None
    worst: Box | None = None
    """The voxel with the largest error."""
    is_rounding: bool = True
    """Whether every error is as small as the dtype's own."""
    is_flat: bool = True
    """Whether the first reading has one value all over."""

    def add(self, box: Box, first: NDArray[Any], others: Sequence[NDArray[Any]]) -> None:
        errors = reduce(np.maximum, (errors_between(first, other) for other in others))
        largest = float(errors.max())
        self.is_rounding = self.is_rounding and largest <= _rounding(first)
        if largest > self.max_error:
            at = np.add(np.unravel_index(errors.argmax(), box.shape), box.start)
            self.max_error, self.worst = largest, Box(at.tolist(), (at + 1).tolist())
        if largest > self.tolerance:
            found = np.argwhere(errors > self.tolerance) + box.start
            around = Box(found.min(0).tolist(), (found.max(0) + 1).tolist())
            self.count, self.where = self.count + len(found), hull(around, self.where or around)


def compare(
    readers: Sequence[Reader], box: Box, piece: Shape, tolerance: float = 0.0
) -> Differences:
    """The first reader against each of the others."""
    differences, corner = Differences(tolerance), None
    for read in _pieces(box, piece):
        arrays = [reader(read) for reader in readers]
        for part in _pieces(read, _halved(read.shape)):
            first, *others = (each[slices_within(part, read)] for each in arrays)
            corner = first.flat[:1] if corner is None else corner
            differences.is_flat = differences.is_flat and bool(_same(first, corner).all())
            if not all(np.array_equal(first, other) for other in others):
                differences.add(part, first, others)
    return differences


def piece_for(chunks: Shape, box: Box, dtype: np.dtype[Any], budget_bytes: int) -> Shape:
    """Whole chunks, and enough of them to keep the workers busy."""
    most = min(_MOST_PIECE_BYTES, budget_bytes * _MOST_PIECE_SHARE) / dtype.itemsize
    sides, extent = list(chunks), box.shape
    while 2 * math.prod(map(min, sides, extent)) <= most:
        if not (short := [axis for axis, side in enumerate(sides) if side < extent[axis]]):
            break
        sides[min(short, key=sides.__getitem__)] *= 2
    return tuple(sides)


def errors_between(a: NDArray[Any], b: NDArray[Any]) -> NDArray[Any]:
    dtype = np.result_type(a, b, np.uint8)
    a, b = a.astype(dtype, copy=False), b.astype(dtype, copy=False)
    with np.errstate(invalid="ignore", over="ignore"):
        if dtype.kind == "c":
            errors = np.hypot(errors_between(a.real, b.real), errors_between(a.imag, b.imag))
        elif dtype.kind == "f":
            errors = np.abs(np.subtract(a, b, dtype=np.promote_types(dtype, np.float64)))
            errors[np.isnan(errors)] = np.inf
            errors[_same(a, b)] = 0
        else:
            # It may wrap, but is right when unsigned. Floats would lose the last bits.
            errors = (np.maximum(a, b) - np.minimum(a, b)).view(f"u{dtype.itemsize}").astype(float)
    return np.asarray(errors)


def value_range(values: NDArray[Any]) -> float:
    """Of the finite ones."""
    values = np.abs(values) if values.dtype.kind == "c" else values
    values = values[np.isfinite(values)] if values.dtype.kind == "f" else values
    return float(values.max()) - float(values.min()) if values.size else 0.0


def allowance(values: NDArray[Any], kind: Kind) -> float:
    """The largest difference from these values that rounding explains."""
    if kind != "image":
        return 0.0
    spread = value_range(values)
    is_rounded = values.dtype.kind in "iu" and spread >= _MIN_ROUNDED_RANGE
    return max(_ALLOWED_SHARE * spread, _rounding(values), float(is_rounded))


def _same(a: NDArray[Any], b: NDArray[Any]) -> NDArray[np.bool_]:
    same: NDArray[np.bool_] = a == b
    return same | (np.isnan(a) & np.isnan(b)) if a.dtype.kind in "fc" else same


def _rounding(values: NDArray[Any]) -> float:
    if values.dtype.kind not in "fc":
        return 0.0
    largest = float(np.abs(values[np.isfinite(values)]).max(initial=0))
    steps = _ROUNDING_STEPS if values.dtype.itemsize > 2 else 2
    return steps * float(np.finfo(values.dtype).eps) * largest


def _pieces(box: Box, sides: Shape) -> Iterator[Box]:
    grid = ChunkGrid(box.stop, sides)
    return (intersect(grid.span_box(span), box) for span in in_halves(grid.covering(box), sides, 1))


def _halved(shape: Shape) -> Shape:
    sides = list(shape)
    while math.prod(sides) > _MOST_VOXELS_AT_ONCE:
        axis = next(axis for axis, side in enumerate(sides) if side > 1)
        sides[axis] = -(-sides[axis] // 2)
    return tuple(sides)
