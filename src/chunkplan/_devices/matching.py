"""Match the windows of a batch of blocks, on either device."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterable, Iterator
from typing import Any

import numpy as np
from numpy.typing import NDArray

from chunkplan._devices.blocks import Array
from chunkplan._devices.cpu import CPU, address
from chunkplan._devices.cuda.device import Cuda
from chunkplan._devices.cuda.tables import flat_geometry
from chunkplan._devices.device import Session
from chunkplan._devices.routine import Routine
from chunkplan._errors import Cancelled
from chunkplan._grid import Shape
from chunkplan._kernels import matching, peaks
from chunkplan._kernels.cpu.build import hand_written
from chunkplan._kernels.matching import FOUND_WORDS, SHIFTS_PER_THREAD
from chunkplan._kernels.peaks import Field, displacements

# Multiplications between two looks at whether the result is still wanted: some milliseconds.
_CPU_PORTION = 2 * 10**8
_GPU_PORTION = 5 * 10**10
# The CPU's kernel reads whole vectors, and so up to this many values past a row.
_SLACK = 16


class Matching(Routine):
    """Its shapes are z, y and x."""

    variant = ()

    def __init__(self, window: Shape, search: Shape, stride: Shape) -> None:
        self.window, self.search, self.stride = window, search, stride
        self.margin = tuple(radius + (radius > 0) for radius in search)
        """A peak at the end of the search needs a neighbour beyond it."""
        self._shifts = [2 * radius + 1 for radius in search]

    @property
    def scratch_bytes(self) -> int:
        return sum(self._scratch_sizes())

    def run(
        self,
        session: Session,
        fixed: Array,
        moving: Array,
        nodes: Shape,
        field: Field,
        stops: Callable[[], bool],
    ) -> Array:
        """The displacement of each window, as ``(-1, components, field.run)``. It polls `stops`."""
        shapes = (self.window, self.search, self.margin, self.stride, nodes)
        table = np.array([*shapes, fixed.shape[1:], moving.shape[1:]], np.int64).reshape(-1)
        count = fixed.shape[0] * math.prod(nodes)
        is_cpu = session.device is CPU
        work = math.prod(self.window) * math.prod(self._shifts)
        size = max(1, (_CPU_PORTION if is_cpu else _GPU_PORTION) // work)

        def portions() -> Iterator[range]:
            for first in range(0, count, size):
                if stops():
                    raise Cancelled
                yield range(first, min(first + size, count))

        results = session.device.xp.empty(
            (count // field.run, len(field.voxel), field.run), np.float32
        )
        if is_cpu:
            found = self._found_on_cpu(table, fixed, moving, count, portions())
            shifts = displacements(found, self.search, field).reshape(
                len(field.voxel), -1, field.run
            )
            results[...] = shifts.swapaxes(0, 1)
        else:
            self._on_gpu(session, table, (fixed, moving), field, portions(), results)
        return results

    def _found_on_cpu(
        self,
        table: NDArray[Any],
        fixed: Array,
        moving: Array,
        count: int,
        portions: Iterable[range],
    ) -> NDArray[Any]:
        kernel = self.kernels(CPU)
        found = np.zeros((count, FOUND_WORDS), np.float32)
        arrays = [_as_float32(fixed), _as_float32(moving), found]
        arrays += map(_aligned_zeros, self._scratch_sizes())
        addresses = np.array([address(each) for each in arrays])
        for windows in portions:
            kernel.run(address(table), address(addresses), windows.start, windows.stop)
        return found

    def _on_gpu(
        self,
        session: Session,
        table: NDArray[Any],
        batches: tuple[Array, Array],
        field: Field,
        portions: Iterable[range],
        results: Array,
    ) -> None:
        xp = session.device.xp
        describe, search, refine, fit = self.kernels(session.device)
        blocks = [xp.ascontiguousarray(each, np.float32) for each in batches]
        searchers = math.prod(self._shifts[:2]) * -(-self._shifts[2] // SHIFTS_PER_THREAD)
        settings = session.table(field.words())
        for windows in portions:
            count = len(windows)
            words = session.table(np.append(table, [windows.start, count]))
            scalings = xp.empty(4 * count, np.float32)
            best = xp.full(count, 0, np.int64)
            found = xp.full((count, FOUND_WORDS), 0, np.float32)
            describe.launch(*flat_geometry(2 * count), words, scalings, *blocks)
            search.launch(*flat_geometry(searchers * count), words, best, scalings, *blocks)
            refine.launch(*flat_geometry(18 * count), words, found, best, scalings, *blocks)
            fit.launch(*flat_geometry(count), words, results, found, settings)
            if windows.stop * len(field.voxel) < results.size:
                # Or every portion would be queued before anyone could stop it.
                xp.cuda.get_current_stream().synchronize()

    def _scratch_sizes(self) -> list[int]:
        """In bytes: nine vectors, the template, the region, the sums by shift, and a slab's."""
        depth, height, width = self.window
        region = [side + 2 * margin for side, margin in zip(self.window, self.margin, strict=True)]
        pitch = region[2] + 8
        return [
            4 * 9 * 8,
            4 * (depth * (height + 2) + 2) * (width + 8),
            4 * (region[0] * region[1] + 4) * pitch + 4 * _SLACK,
            16 * math.prod(2 * margin + 1 for margin in self.margin),
            16 * (region[1] + 1) * pitch,
        ]

    def _cpu_kernels(self) -> Any:
        return hand_written("match")

    def _cuda_kernels(self, cuda: Cuda) -> Any:
        names = ("describe", "search", "refine")
        kernels = [cuda.hand_written(name, matching.CUDA_SOURCE) for name in names]
        return [*kernels, cuda.hand_written("fit", peaks.CUDA_SOURCE)]


def _as_float32(blocks: NDArray[Any]) -> NDArray[Any]:
    copy = np.empty(blocks.size + _SLACK, np.float32)
    with np.errstate(over="ignore"):
        copy[: blocks.size] = blocks.reshape(-1)
    return copy


def _aligned_zeros(size: int) -> NDArray[Any]:
    """A vector that straddles two cache lines loads at half the speed."""
    memory = np.zeros(size + 64, np.uint8)
    return memory[-address(memory) % 64 :]
