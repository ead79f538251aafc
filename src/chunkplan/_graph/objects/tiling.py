"""The fixed grid of tiles in which objects are found, and where a tile's voxels lie."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from chunkplan._graph.objects.runs import Integers, Runs
from chunkplan._grid import ArrayInfo, Box, ChunkGrid, ChunkSet, Shape
from chunkplan._grid.box import whole
from chunkplan._grid.info import length_ratio, spatial_axes

# By the number of axes that objects extend along. No budget changes it, so that every process of a
# cluster has the same tiles.
_TILES = {0: (), 1: (2**20,), 2: (1024, 1024), 3: (64, 256, 256)}


def object_axes(info: ArrayInfo, *, per_plane: bool) -> tuple[int, ...]:
    """Return the axes that objects extend along. One with a single voxel has no faces either."""
    letters = "yx" if per_plane else "zyx"
    return tuple(i for i, each in enumerate(info.axes) if each in letters and info.shape[i] > 1)


def common_voxel_size(info: ArrayInfo) -> tuple[tuple[float, ...], str | None]:
    """Return the voxel size with all spatial axes in one unit, the last one's, and that unit."""
    unit = next((info.units[axis] for axis in spatial_axes(info.axes)[::-1]), None)
    ratios = (length_ratio(each, unit) for each in info.units)
    return tuple(size * ratio for size, ratio in zip(info.voxel_size, ratios, strict=True)), unit


class Tiling:
    """A volume's tiles. Each is one voxel thick on the axes that objects do not extend along.

    The kernels see a block as 3D, with the objects' axes last. A *group* is one time point of one
    channel, or one plane of that. A voxel's *key* is its index among all, counted group by group
    and then in C order.
    """

    def __init__(
        self,
        info: ArrayInfo,
        chunks: Shape | None = None,
        per_plane: bool = False,
        *,
        planes_are_groups: bool = False,
    ) -> None:
        self.axes = object_axes(info, per_plane=per_plane)
        usual = dict(zip(self.axes, _TILES[len(self.axes)], strict=True))
        sides = (
            min(chunks[axis] if chunks else usual[axis], length) if axis in usual else 1
            for axis, length in enumerate(info.shape)
        )
        self.grid = ChunkGrid(info.shape, tuple(sides))
        self.span = self.grid.covering(whole(info.shape))
        self.tiles = ChunkSet.of_spans([self.span])
        spatial = self.axes if planes_are_groups else spatial_axes(info.axes)
        self.key = (self.axes, self.grid, planes_are_groups)
        self.group_voxels = math.prod(info.shape[axis] for axis in spatial)
        order = sorted(range(len(info.shape)), key=spatial.__contains__)
        strides = {a: math.prod(info.shape[b] for b in order[i + 1 :]) for i, a in enumerate(order)}
        self._strides = [strides[axis] for axis in range(len(order))]
        self.key_strides = self.in_3d(self._strides, 0)
        self._faced = object_axes(info, per_plane=False)

    def in_3d(self, values: Sequence[Any], others: Any = 1) -> tuple[Any, ...]:
        """Pick the values of the objects' axes, and fill them up to three with `others`."""
        return (*[others] * (3 - len(self.axes)), *(values[axis] for axis in self.axes))

    def as_3d(self, block: NDArray[Any]) -> NDArray[Any]:
        return block.reshape(self.in_3d(block.shape))

    def key_of(self, position: Sequence[int]) -> int:
        return sum(at * stride for at, stride in zip(position, self._strides, strict=True))

    def group_of(self, box: Box) -> int:
        return self.key_of(box.start) // self.group_voxels

    def keys(self, box: Box, corners: Integers) -> Integers:
        """Return the keys of positions in a box's 3D block, which have a row for each axis."""
        keys: Integers = self.key_of(box.start) + np.array(self.key_strides) @ corners
        return keys

    def places(self, box: Box, keys: Integers) -> Integers:
        """Return the index in a box's block of the voxels with these keys."""
        rest = keys - self.key_of(box.start)
        places = np.zeros_like(keys)
        for axis in self.axes:
            along, rest = np.divmod(rest, self._strides[axis])
            places = places * box.shape[axis] + along
        return places

    def faces(self, box: Box, runs: Runs, groups: Integers, count: int) -> NDArray[np.uint8]:
        """Return, for groups of a box's runs, a bit for each axis whose face they touch."""
        bits = np.zeros(count, np.uint8)
        rows = {axis: row for row, axis in enumerate(self.in_3d(range(len(box.start)), None))}
        for axis in self._faced:
            ends = [0] * (box.start[axis] == 0)
            ends += [box.shape[axis] - 1] * (box.stop[axis] == self.grid.shape[axis])
            for at in ends:
                touching = groups[runs.crossing(rows[axis], at)] if axis in rows else groups
                bits[touching] |= 1 << axis
        return bits

    @property
    def face_bits(self) -> int:
        """The bits of `faces` for the objects' own axes."""
        return sum(1 << axis for axis in self.axes)
