"""A block as runs along its rows, from which its pieces are found and its result is painted.

Objects are smooth, so runs are far fewer than voxels. The kernels release the GIL, which
connected-components-3d and edt do not: with those, one core would work and the window would wait.
"""

from __future__ import annotations

import math
import zlib
from typing import Any, NamedTuple, TypeAlias

import numpy as np
from numpy.typing import NDArray

from chunkplan._devices import CPU
from chunkplan._devices.cpu import address
from chunkplan._devices.routines import CpuRoutine
from chunkplan._grid import Shape
from chunkplan._kernels.runs import BACKGROUND, FIND, FOREGROUND, JOIN, LABELS, PAINT, READ

Integers: TypeAlias = NDArray[np.int64]

RUNS = CpuRoutine("runs")
# A block with more runs is gone over twice.
_USUAL_VOXELS_PER_RUN = 32


class Pieces(NamedTuple):
    """The connected parts of a block, numbered from 0 in the order of their first voxels."""

    of_runs: Integers
    first_runs: Integers


class Runs(NamedTuple):
    """The stretches of one value along the rows of a 3D block, in C order."""

    shape: Shape
    starts: Integers
    """The index in the block of each run's first voxel."""
    lengths: Integers
    values: NDArray[Any]

    @classmethod
    def of(cls, block: NDArray[Any], wanted: int = LABELS) -> Runs:
        """Find the runs of a block of integers, which may be a view."""
        count = block.size // _USUAL_VOXELS_PER_RUN + 1
        room = 0
        while count > room:
            room = count
            found = np.empty((3, room), np.int64)
            words = np.array([*map(address, found), *_layout(block), wanted, 0], np.int64)
            RUNS.kernels(CPU).run(address(words), FIND, room, block.itemsize)
            count = int(words[-1])
        starts, lengths, values = found[:, :count]
        is_binary = wanted in (FOREGROUND, BACKGROUND)
        return cls(block.shape, starts, lengths, values.astype(bool if is_binary else block.dtype))

    @property
    def checksum(self) -> int:
        return zlib.crc32(self.lengths.data, zlib.crc32(self.starts.data))

    def corners(self) -> Integers:
        """Return the position in the block of each run's first voxel, a row for each axis."""
        # `unravel_index` takes five times as long.
        _, height, width = self.shape
        corners = np.empty((3, len(self.starts)), np.int64)
        rows = self.starts // width
        np.floor_divide(rows, height, out=corners[0])
        np.subtract(rows, corners[0] * height, out=corners[1])
        np.subtract(self.starts, rows * width, out=corners[2])
        return corners

    def chosen(self, which: Any) -> Runs:
        """Return the runs that an index picks."""
        return Runs(self.shape, self.starts[which], self.lengths[which], self.values[which])

    def cropped(self, corner: Integers, shape: Shape) -> tuple[Integers, Runs]:
        """Return which runs reach into a box, and their parts as the runs of that box.

        `corner` is where the box starts in the block. The box may overhang the block.
        """
        planes = (corner[0] + np.array([0, shape[0]])) * self.shape[1] * self.shape[2]
        first, last = np.searchsorted(self.starts, planes)
        near = self.chosen(slice(first, last))
        z, y, x = near.corners() - corner[:, None]
        stops = np.minimum(x + near.lengths, shape[2])
        x = np.maximum(x, 0)
        inside = np.flatnonzero((y >= 0) & (y < shape[1]) & (x < stops))
        starts = (z * shape[1] + y) * shape[2] + x
        return first + inside, Runs(shape, starts, stops - x, near.values).chosen(inside)

    def at(self, voxels: Integers) -> Integers:
        """Return the run of each of these voxels, which must lie in one."""
        return np.searchsorted(self.starts, voxels, "right") - 1

    def crossing(self, axis: int, at: int) -> NDArray[np.bool_]:
        """Return which runs have a voxel at a position on an axis."""
        along = self.starts // math.prod(self.shape[axis + 1 :])
        along -= along // self.shape[axis] * self.shape[axis]
        is_last = axis == len(self.shape) - 1
        return (along <= at) & (at < along + (self.lengths if is_last else 1))

    def pieces(self, connectivity: int) -> Pieces:
        """Join the runs of equal value whose voxels are up to `connectivity` steps apart."""
        count = len(self.starts)
        of_runs = np.empty(count, np.int64)
        first_runs = np.empty(count, np.int64)
        rows = np.empty(math.prod(self.shape[:-1]) + 1, np.int64)
        arrays = (
            self.starts,
            self.lengths,
            self.values.astype(np.int64),
            of_runs,
            first_runs,
            rows,
        )
        words = np.array([*map(address, arrays), *self.shape, connectivity, 0], np.int64)
        RUNS.kernels(CPU).run(address(words), JOIN, count, 0)
        return Pieces(of_runs, first_runs[: words[-1]])

    def paint(self, values: NDArray[Any], out: NDArray[Any]) -> NDArray[Any]:
        """Fill a contiguous array of the block's size with each run's value, and zero between."""
        arrays = (self.starts, self.lengths, values.astype(np.int64), out)
        words = np.array([*map(address, arrays), out.size], np.int64)
        RUNS.kernels(CPU).run(address(words), PAINT, len(self.starts), out.itemsize)
        return out

    def read(self, block: NDArray[Any]) -> NDArray[Any]:
        """Return the voxels under the runs, in a row, of another block of the same shape."""
        out = np.empty(self.lengths.sum(), block.dtype)
        words = np.array(
            [*map(address, (self.starts, self.lengths, out)), *_layout(block)], np.int64
        )
        RUNS.kernels(CPU).run(address(words), READ, len(self.starts), out.itemsize)
        return out

    def bounds(self, groups: Integers, count: int) -> tuple[Integers, Integers]:
        """Return where each group of runs starts and stops in the block, a row for each axis."""
        starts = self.corners()
        stops = starts + 1
        stops[-1] = starts[-1] + self.lengths
        return least(starts, groups, count), greatest(stops, groups, count)


def _layout(block: NDArray[Any]) -> tuple[int, ...]:
    return address(block), *block.shape, *block.strides


def totals(values: NDArray[Any], groups: Integers, count: int) -> NDArray[Any]:
    """Add up the values of each of `count` groups, in order. The last axis is the groups'."""
    return _folded(np.add, values, groups, np.zeros((*values.shape[:-1], count), values.dtype))


def least(values: NDArray[Any], groups: Integers, count: int) -> NDArray[Any]:
    return _folded(np.minimum, values, groups, any_of(values, groups, count))


def greatest(values: NDArray[Any], groups: Integers, count: int) -> NDArray[Any]:
    return _folded(np.maximum, values, groups, any_of(values, groups, count))


def all_bits(values: NDArray[Any], groups: Integers, count: int) -> NDArray[Any]:
    return _folded(np.bitwise_or, values, groups, np.zeros(count, values.dtype))


def any_of(values: NDArray[Any], groups: Integers, count: int) -> NDArray[Any]:
    """Return one value of each group. None may be empty."""
    chosen = np.empty(count, np.int64)
    chosen[groups] = np.arange(len(groups))
    return values.take(chosen, axis=-1)


def _folded(
    fold: np.ufunc, values: NDArray[Any], groups: Integers, out: NDArray[Any]
) -> NDArray[Any]:
    # `at` is quick only on one axis.
    with np.errstate(invalid="ignore", over="ignore"):
        for row, result in zip(np.atleast_2d(values), np.atleast_2d(out), strict=True):
            fold.at(result, groups, row)
    return out
