"""Resample a batch of blocks, on either device."""

from __future__ import annotations

from typing import Any

import numpy as np
from numpy.typing import NDArray

from chunkplan._devices.blocks import Array
from chunkplan._devices.cpu import CPU, address
from chunkplan._devices.cuda.device import Cuda
from chunkplan._devices.cuda.script import launch_geometry
from chunkplan._devices.device import Session
from chunkplan._devices.routine import Routine
from chunkplan._kernels import warping
from chunkplan._kernels.cpu.build import hand_written
from chunkplan._kernels.ir import DType


class Warping(Routine):
    variant: tuple[str, str, str, bool, bool]

    def __init__(
        self, voxel: DType, node: DType, result: DType, *, nearest: bool, is_plain: bool
    ) -> None:
        """The dtypes are those of the image, the field and the result, as kernels have them.

        A plain warp has no affine.
        """
        self.voxel, self.node, self.result, self._is_nearest = voxel, node, result, nearest
        self.variant = (voxel.name, node.name, result.name, nearest, is_plain)

    def run(self, session: Session, table: NDArray[Any], images: Array, fields: Array) -> Array:
        """A ``(n, z, y, x)`` batch, from arrays of its dtypes. `_kernels.warping` has the table."""
        xp, kernel, count = session.device.xp, self.kernels(session.device), images.shape[0]
        depth, height, width = map(int, table[warping.RESULT_SHAPE :][:3])
        results = xp.empty((count, depth, height, width), self.result)
        arrays = [results, images, fields]
        if session.device is not CPU:
            geometry = launch_geometry(count, depth * height, width)
            kernel.launch(*geometry, session.table(table), *arrays)
            return results
        addresses = np.array([address(each) for each in arrays])
        scratch = np.zeros(13 * (width + 8))
        for block in range(count):
            kernel.run(address(table), address(addresses), block, address(scratch))
        return results

    def _cpu_kernels(self) -> Any:
        return hand_written("warp", *self.variant)

    def _cuda_kernels(self, cuda: Cuda) -> Any:
        source = warping.cuda_source(self.voxel, self.node, self.result, nearest=self._is_nearest)
        return cuda.hand_written("warp", source)
