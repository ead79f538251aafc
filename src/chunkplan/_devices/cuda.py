"""An NVIDIA GPU, through CuPy."""

from __future__ import annotations

import functools
from collections import deque
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import numpy as np
from numpy.typing import NDArray

from chunkplan._devices.device import Array, Device
from chunkplan._errors import DeviceError
from chunkplan._kernels.compiled import Kernel, kernel_for
from chunkplan._kernels.gpu import cuda_source

_THREADS_PER_BLOCK = 256
_WARP = 32
# CUDA's limit on a grid's y. The kernels stride over whatever a grid does not reach.
_MOST_BLOCKS = 65_535


class Cuda(Device):
    def __init__(self, number: int) -> None:
        import cupy

        self.xp = cupy
        self.name = f"cuda:{number}"
        self._number = number
        # CuPy pools memory per stream, so streams are reused rather than tied to threads.
        self._free_streams: deque[Any] = deque()
        self._weights_on_device = functools.lru_cache(maxsize=256)(self._upload_weights)

    def probe(self) -> str:
        """Run a real kernel, since a device can be present while compiling fails."""
        runtime = self.xp.cuda.runtime
        count = runtime.getDeviceCount()
        if self._number >= count:
            raise DeviceError(f"there is no {self.name}; this machine has {count} CUDA device(s)")
        with self.session():
            voxels = self.take(np.arange(4, dtype=np.uint8))
            mask = self.in_range(voxels, np.array([1, 2])).get()
        if mask.tolist() != [0, 1, 1, 0]:
            raise DeviceError("a test kernel gave a wrong result")
        return str(runtime.getDeviceProperties(self._number)["name"].decode())

    @contextmanager
    def session(self) -> Iterator[None]:
        with self.xp.cuda.Device(self._number):
            try:
                stream = self._free_streams.pop()
            except IndexError:
                stream = self.xp.cuda.Stream(non_blocking=True)
            try:
                with stream:
                    yield
            finally:
                stream.synchronize()
                self._free_streams.append(stream)

    def take(self, array: Array) -> Array:
        return self.xp.asarray(array)

    def _smooth(self, source: Array, target: Array, weights: NDArray[Any], step: int) -> None:
        rows, length = target.shape
        wide = min(_THREADS_PER_BLOCK, -(-length // _WARP) * _WARP)
        tall = _THREADS_PER_BLOCK // wide
        taps = self._weights_on_device(weights.tobytes(), weights.dtype)
        sizes = (np.int32(len(weights) - 1), np.int64(step), np.int64(rows), np.int64(length))
        self._kernel("smooth", source.dtype, target.dtype)(
            (_blocks(length, wide), _blocks(rows, tall)),
            (wide, tall),
            (source, target, taps, *sizes),
        )

    def _in_range(self, source: Array, target: Array, bounds: NDArray[Any]) -> None:
        self._kernel("in_range", source.dtype, np.dtype(np.float32))(
            (_blocks(source.size, _THREADS_PER_BLOCK),),
            (_THREADS_PER_BLOCK,),
            (source, target, bounds[0], bounds[1], np.int64(source.size)),
        )

    def _upload_weights(self, raw: bytes, dtype: np.dtype[Any]) -> Array:
        weights = self.xp.asarray(np.frombuffer(raw, dtype))
        # Other streams will read them.
        self.xp.cuda.get_current_stream().synchronize()
        return weights

    def _kernel(self, name: str, voxel: np.dtype[Any], real: np.dtype[Any]) -> Kernel:
        def build() -> Kernel:
            kernel = self.xp.RawKernel(cuda_source(name, voxel, real), name)
            kernel.compile()
            return kernel  # type: ignore[no-any-return]

        return kernel_for((self, name, voxel, real), build)


@functools.cache
def cuda_device(number: int) -> Cuda:
    return Cuda(number)


def _blocks(threads: int, per_block: int) -> int:
    return min(-(-threads // per_block), _MOST_BLOCKS)
