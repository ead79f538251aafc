"""The CPU. Its kernels release the GIL, so the engine's workers use every core."""

from __future__ import annotations

from contextlib import AbstractContextManager, nullcontext
from typing import Any

import numpy as np
from numpy.typing import NDArray

from chunkplan._devices.device import Array, Device


class Cpu(Device):
    name = "cpu"
    xp = np

    def session(self) -> AbstractContextManager[object]:
        return nullcontext()

    def take(self, array: Array) -> Array:
        return array.get() if is_on_gpu(array) else np.asarray(array)

    def _smooth(self, source: Array, target: Array, weights: NDArray[Any], step: int) -> None:
        from chunkplan._kernels import cpu, jit

        distances = np.arange(0, len(weights) * step, step, dtype=np.uint64)
        jit.launch(cpu.smooth, source, target, weights, distances)

    def _in_range(self, source: Array, target: Array, bounds: NDArray[Any]) -> None:
        from chunkplan._kernels import cpu, jit

        jit.launch(cpu.in_range, source, target, bounds)


def is_on_gpu(array: Array) -> bool:
    return type(array).__module__.partition(".")[0] == "cupy"


CPU = Cpu()
