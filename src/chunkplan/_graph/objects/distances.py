"""The step of a distance transform that stops at a limit, and so needs only a halo."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from chunkplan._devices import CPU, Array, Session
from chunkplan._devices.cpu import address
from chunkplan._devices.routines import CpuRoutine
from chunkplan._graph.geometry import Regrid, check_halo
from chunkplan._graph.objects.tiling import common_voxel_size, object_axes
from chunkplan._graph.op import Op, Site
from chunkplan._graph.steps import Step
from chunkplan._grid import Box, Shape
from chunkplan._grid.box import grow, whole
from chunkplan._grid.info import Basis, ValueRange, unchecked_replace

_DISTANCE = CpuRoutine("distance")
# A limit that is a whole number of voxels must not lose the last one to rounding.
_SLACK = 1e-9


class DistanceStep(Step):
    """Gives the distance to the background or, if it `expands`, the nearest label."""

    can_use_gpu = False
    routines = (_DISTANCE,)

    def __init__(self, op: Op, site: Site, limit: float, *, per_plane: bool, expands: bool) -> None:
        """`limit` is in the unit of `common_voxel_size`."""
        info = site.info
        self.op = op
        self._limit = limit
        self._expands = expands
        self._voxel_size = common_voxel_size(info)[0]
        self._itemsize = info.dtype.itemsize
        axes = object_axes(info, per_plane=per_plane)
        self.halo = tuple(
            int(min(limit / size + _SLACK, length)) if axis in axes else 0
            for axis, (size, length) in enumerate(zip(self._voxel_size, info.shape, strict=True))
        )
        check_halo(self.halo, op.name)
        self.regrid = Regrid((1,) * len(info.shape))
        self.gives = info
        if not expands:
            self.gives = unchecked_replace(
                info,
                dtype=np.dtype(np.float32),
                kind="image",
                tracked_range=ValueRange(0, limit, Basis.LIMIT),
            )

    def work_bytes(self, result: Shape) -> int:
        return grow(whole(result), self.halo).size * (self._itemsize + 16 * (1 + self._expands))

    def run(
        self, blocks: Array, boxes: Sequence[Box], session: Session, others: Sequence[Array]
    ) -> Array:
        voxels = session.read(blocks)
        is_source = voxels != 0 if self._expands else voxels == 0
        squares = np.ascontiguousarray(np.where(is_source, 0.0, math.inf))
        labels = np.array(voxels, np.int64, order="C") if self._expands else None
        # In SciPy's order of axes, so that the sums round as its do.
        for axis, reach in enumerate(self.halo):
            if reach:
                squares, labels = _swept(squares, labels, axis + 1, reach, self._voxel_size[axis])
        distances = np.sqrt(squares, out=squares)
        if labels is None:
            return np.minimum(distances, self._limit, out=distances).astype(np.float32)
        labels[distances > self._limit] = 0
        return labels.astype(self.gives.dtype)


def _swept(
    squares: NDArray[Any], labels: NDArray[Any] | None, axis: int, reach: int, step: float
) -> tuple[NDArray[Any], NDArray[Any] | None]:
    """Take one more axis into the squared distances, and crop its halo."""
    before = squares.shape[:axis]
    after = squares.shape[axis + 1 :]
    shape = (*before, squares.shape[axis] - 2 * reach, *after)
    least = np.empty(shape)
    nearest = None if labels is None else np.empty(shape, np.int64)
    arrays = (0 if each is None else address(each) for each in (squares, least, labels, nearest))
    words = np.array([*arrays, math.prod(before), squares.shape[axis], math.prod(after)], np.int64)
    steps = np.array([step])
    _DISTANCE.kernels(CPU).run(address(words), address(steps), reach, reach)
    return least, nearest
