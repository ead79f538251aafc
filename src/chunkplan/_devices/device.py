"""What every device does."""

from __future__ import annotations

import math
from abc import ABC, abstractmethod
from contextlib import AbstractContextManager
from typing import Any, TypeAlias

import numpy as np
from numpy.typing import NDArray

Array: TypeAlias = Any
"""A NumPy array on the CPU, a CuPy array on a GPU."""


class Device(ABC):
    name: str
    xp: Any
    """The array module: numpy or cupy."""

    @abstractmethod
    def session(self) -> AbstractContextManager[object]:
        """Entered around each call, on the thread that runs it."""

    @abstractmethod
    def take(self, array: Array) -> Array:
        """The array on this device, copied only if it is elsewhere."""

    @abstractmethod
    def _smooth(self, source: Array, target: Array, weights: NDArray[Any], step: int) -> None: ...

    @abstractmethod
    def _in_range(self, source: Array, target: Array, bounds: NDArray[Any]) -> None: ...

    def smooth(self, array: Array, axis: int, weights: NDArray[Any]) -> Array:
        """Correlate along `axis` with symmetric `weights`, centre first, that sum to one.

        The result has the weights' dtype and lacks their radius at both ends of the axis.
        """
        source = self._for_kernel(array)
        shape = list(source.shape)
        shape[axis] -= 2 * (len(weights) - 1)
        target = self.xp.empty(tuple(shape), weights.dtype)
        # Flattened from `axis` on, every axis is the same problem with another step.
        rows, step = math.prod(shape[:axis]), math.prod(shape[axis + 1 :])
        if target.size:
            self._smooth(source.reshape(rows, -1), target.reshape(rows, -1), weights, step)
        return target

    def in_range(self, array: Array, bounds: NDArray[Any]) -> Array:
        """A uint8 mask of `bounds[0] <= array <= bounds[1]`."""
        source = self._for_kernel(array)
        target = self.xp.empty(source.shape, np.uint8)
        if target.size:
            self._in_range(source.reshape(-1), target.reshape(-1), bounds.astype(source.dtype))
        return target

    def _for_kernel(self, array: Array) -> Array:
        dtype = array.dtype.newbyteorder("=")
        if dtype.kind == "b":
            dtype = np.dtype(np.uint8)
        elif dtype.kind == "f" and dtype.itemsize not in (4, 8):
            dtype = np.dtype(np.float32 if dtype.itemsize < 4 else np.float64)
        return self.xp.ascontiguousarray(array, dtype)
