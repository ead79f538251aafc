"""Match the windows of a batch of blocks, on either device."""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import Any

import numpy as np
from numpy.typing import NDArray

from chunkplan._devices.blocks import Array
from chunkplan._devices.cpu import CPU, address
from chunkplan._devices.cuda.device import Cuda
from chunkplan._devices.cuda.script import launch_geometry
from chunkplan._devices.device import Session
from chunkplan._devices.routine import Routine
from chunkplan._errors import Cancelled
from chunkplan._grid import Shape
from chunkplan._kernels.cpu.build import hand_written
from chunkplan._kernels.matching import CUDA_SOURCE, FOUND_WORDS, SHIFTS_PER_THREAD

# Multiplications between two looks at whether the result is still wanted: some milliseconds.
_CPU_PORTION, _GPU_PORTION = 2 * 10**8, 5 * 10**10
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
        self, session: Session, fixed: Array, moving: Array, nodes: Shape, stops: Callable[[], bool]
    ) -> NDArray[Any]:
        """What `_kernels.matching` describes, for each window. It polls `stops`."""
        shapes = (self.window, self.search, self.margin, self.stride, nodes)
        table = np.array([*shapes, fixed.shape[1:], moving.shape[1:]], np.int64).reshape(-1)
        found = np.zeros((fixed.shape[0] * math.prod(nodes), FOUND_WORDS), np.float32)
        is_cpu = session.device is CPU
        match = (self._on_cpu if is_cpu else self._on_gpu)(session, table, fixed, moving, found)
        work = math.prod(self.window) * math.prod(self._shifts)
        portion = max(1, (_CPU_PORTION if is_cpu else _GPU_PORTION) // work)
        for first in range(0, len(found), portion):
            if stops():
                raise Cancelled
            match(first, min(first + portion, len(found)))
        return found

    def _on_cpu(
        self, session: Session, table: NDArray[Any], fixed: Array, moving: Array, found: Array
    ) -> Callable[[int, int], None]:
        kernel = self.kernels(CPU)
        arrays = [_as_float32(fixed), _as_float32(moving), found]
        arrays += map(_aligned_zeros, self._scratch_sizes())

        def match(first: int, last: int) -> None:
            addresses = np.array([address(each) for each in arrays])
            kernel.run(address(table), address(addresses), first, last)

        return match

    def _on_gpu(
        self, session: Session, table: NDArray[Any], fixed: Array, moving: Array, found: Array
    ) -> Callable[[int, int], None]:
        xp, (describe, search, refine) = session.device.xp, self.kernels(session.device)
        blocks = [xp.ascontiguousarray(each, np.float32) for each in (fixed, moving)]
        searchers = math.prod(self._shifts[:2]) * -(-self._shifts[2] // SHIFTS_PER_THREAD)

        def match(first: int, last: int) -> None:
            count = last - first
            words = session.table(np.append(table, [first, count]))
            scalings, best = xp.empty(4 * count, np.float32), xp.full(count, 0, np.int64)
            results = xp.full((count, FOUND_WORDS), 0, np.float32)
            for kernel, threads, arrays in (
                (describe, 2, [scalings]),
                (search, searchers, [best, scalings]),
                (refine, 18, [results, best, scalings]),
            ):
                kernel.launch(*launch_geometry(1, 1, count * threads), words, *arrays, *blocks)
            found[first:last] = session.to_host(results)

        return match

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
        return [cuda.hand_written(name, CUDA_SOURCE) for name in ("describe", "search", "refine")]


def _as_float32(blocks: NDArray[Any]) -> NDArray[Any]:
    copy = np.empty(blocks.size + _SLACK, np.float32)
    with np.errstate(over="ignore"):
        copy[: blocks.size] = blocks.reshape(-1)
    return copy


def _aligned_zeros(size: int) -> NDArray[Any]:
    """A vector that straddles two cache lines loads at half the speed."""
    memory = np.zeros(size + 64, np.uint8)
    return memory[-address(memory) % 64 :]
