"""An NVIDIA GPU, through CuPy."""

from __future__ import annotations

import functools
from collections import deque
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import numpy as np

from chunkplan._devices.cuda_kernel import CudaKernel, allow_for_read_only_cache
from chunkplan._devices.device import Array, Device, Launch
from chunkplan._errors import DeviceError
from chunkplan._grid import Shape
from chunkplan._kernels import cache
from chunkplan._kernels.algebra import apply
from chunkplan._kernels.image import Image, combined
from chunkplan._kernels.ir import Node
from chunkplan._kernels.layout import COLUMNS, PLANES, ROWS, Sweep
from chunkplan._kernels.program import Program
from chunkplan._kernels.template import Template

_THREADS_PER_BLOCK = 256
_WARP = 32
# Enough to fill any GPU several times. Threads stride over the rest, and so read a frame less.
_MOST_BLOCKS = 8192


class Cuda(Device):
    _interleaves = False

    def __init__(self, number: int) -> None:
        allow_for_read_only_cache()
        import cupy

        self.xp = cupy
        self.name = f"cuda:{number}"
        self._number = number
        # CuPy pools memory per stream, so streams are reused rather than tied to threads.
        self._free_streams: deque[Any] = deque()

    def probe(self) -> str:
        """Run a real kernel, since a device can be present while compiling fails."""
        count = self.xp.cuda.runtime.getDeviceCount()
        if self._number >= count:
            raise DeviceError(f"there is no {self.name}; this machine has {count} CUDA device(s)")
        source = Image(np.dtype(np.uint8))
        with self.session():
            voxels = self.take(np.arange(4, dtype=np.uint8)[None])
            squares = self.run(Program(source, combined(_square, source), (1,)), voxels).get()
        if squares.tolist() != [[0, 1, 4, 9]]:
            raise DeviceError("a test kernel gave a wrong result")
        return self._model

    @functools.cached_property
    def _model(self) -> str:
        return str(self.xp.cuda.runtime.getDeviceProperties(self._number)["name"].decode())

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

    def is_ready(self, program: Program) -> bool:
        return all(cache.ready((self, each.template.key)) for each in program.passes)

    def prepare(self, program: Program) -> None:
        with self.xp.cuda.Device(self._number):
            for each in program.passes:
                self._kernel(each.template)

    def shared_calls(self, template: Template) -> str:
        kernel: CudaKernel | None = cache.ready((self, template.key))
        if kernel is None or kernel.milliseconds is None:
            return "shared or inline, whichever is faster at the first launch"
        times = ", ".join(f"{name} {time:.3g} ms" for name, time in kernel.milliseconds.items())
        return f"{kernel.winner} (timed: {times})"

    def _launch_for(self, program: Program, sweep: Sweep) -> Launch:
        (number,), (words,) = sweep.numbers, sweep.frames
        each = program.passes[number]
        kernel, frame = self._kernel(each.template), self.take(words)
        # Other streams will read it.
        self.xp.cuda.get_current_stream().synchronize()
        grid, block = _geometry(int(words[PLANES]), int(words[ROWS]), int(words[COLUMNS]))
        arrays = (number + 1, *each.buffers)
        return lambda buffers: kernel.launch(grid, block, frame, *(buffers[i] for i in arrays))

    def _kernel(self, template: Template) -> CudaKernel:
        key = (self, template.key)
        return cache.kernel_for(key, lambda: CudaKernel(self.xp, self._model, template))


@functools.cache
def cuda_device(number: int) -> Cuda:
    return Cuda(number)


def _square(x: Node) -> Node:
    return apply("mul", x, x)


def _geometry(planes: int, rows: int, columns: int) -> tuple[Shape, Shape]:
    wide = min(_THREADS_PER_BLOCK, -(-columns // _WARP) * _WARP)
    tall = min(_THREADS_PER_BLOCK // wide, rows)
    across = min(-(-columns // wide), _MOST_BLOCKS)
    down = min(-(-rows // tall), _MOST_BLOCKS // across)
    return (across, down, min(planes, _MOST_BLOCKS // (across * down))), (wide, tall, 1)
