"""A GPU as the whole process has it: its kernels, its streams and its health."""

from __future__ import annotations

import functools
from collections import deque
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from weakref import WeakValueDictionary

import numpy as np
from numpy.typing import NDArray

from chunkplan._devices.blocks import Array, Borders
from chunkplan._devices.buffers import BufferPool
from chunkplan._devices.cuda.kernel import Bound, CudaKernel, HandWritten, choose_cupy_cache
from chunkplan._devices.cuda.script import Script
from chunkplan._devices.cuda.stream import Stream, pinned
from chunkplan._devices.cuda.tables import pad_table
from chunkplan._devices.device import Buffer, Device, Report
from chunkplan._errors import DeviceError, describe
from chunkplan._kernels import cache, cuda_blocks
from chunkplan._kernels.cuda.arguments import launch_of
from chunkplan._kernels.cuda.groups import Group, Variant, groups_of
from chunkplan._kernels.cuda_blocks import PAD
from chunkplan._kernels.ir import DType
from chunkplan._kernels.program import Program
from chunkplan._kernels.template import Template


class Cuda(Device):
    def __init__(self, number: int) -> None:
        choose_cupy_cache()
        import cupy

        count = cupy.cuda.runtime.getDeviceCount()
        self.xp, self.name, self._number = cupy, f"cuda:{number}", number
        if number >= count:
            raise DeviceError(f"there is no {self.name}; this machine has {count} CUDA device(s)")
        self.model = str(cupy.cuda.runtime.getDeviceProperties(number)["name"].decode())
        self.loss: str | None = None
        """Why it stopped working. CUDA offers no way back within a process."""
        self._newest: WeakValueDictionary[str, CudaKernel] = WeakValueDictionary()
        """By the key of its last template."""
        # CuPy pools memory per stream, so streams are reused rather than tied to threads.
        self._idle: deque[Stream] = deque()

    @contextmanager
    def stream(
        self, buffers: BufferPool, max_staging_bytes: int, report: Report
    ) -> Iterator[Stream]:
        """It is the thread's current one, and is waited for at the end."""
        with self.xp.cuda.Device(self._number):
            try:
                stream = self._idle.pop()
            except IndexError:
                stream = Stream(self.xp)
            stream.buffers = buffers
            stream.max_staging_bytes = max_staging_bytes
            stream.report = report
            try:
                with stream.raw:
                    yield stream
            finally:
                stream.wait()
                stream.buffers = BufferPool(0)
                self._idle.append(stream)

    def pinned(self, size: int) -> NDArray[np.uint8] | None:
        """None if the system will pin no more, or if the device is lost."""
        if self.loss is None:
            with suppress(self.xp.cuda.runtime.CUDARuntimeError), self.xp.cuda.Device(self._number):
                return pinned(self.xp, size)
        return None

    def free_bytes(self) -> int:
        """What could be allocated now, were there no limit on CuPy's pool."""
        with self.xp.cuda.Device(self._number):
            pooled = self.xp.get_default_memory_pool().free_bytes()
            return int(self.xp.cuda.runtime.memGetInfo()[0] + pooled)

    def give_back(self) -> None:
        """Return to the system the memory that nothing is using."""
        with suppress(Exception), self.xp.cuda.Device(self._number):
            idle = []
            with suppress(IndexError):
                while True:
                    idle.append(self._idle.popleft())
            for stream in idle:
                stream.unpin()
            self._idle.extend(idle)
            self.xp.get_default_memory_pool().free_all_blocks()

    def is_lost_after(self, error: BaseException) -> bool:
        """An error that ruins a device comes back from every later call to it."""
        if self.loss is None:
            try:
                self.free_bytes()
                with self.stream(BufferPool(0), 0, Report()):
                    pass
            except Exception as again:
                if not is_out_of_memory(again):
                    self.loss = describe(error)
        return self.loss is not None

    def is_ready(self, program: Program) -> bool:
        return all(cache.ready((self, group.variant.key)) for group in _groups(program))

    def claim_compile_seconds(self, program: Program) -> float:
        return sum(cache.claim_seconds((self, group.variant.key)) for group in _groups(program))

    def prepare(self, program: Program) -> None:
        """Only a buffer too large for 32-bit indices needs more, which its call compiles."""
        for group in _groups(program):
            self._kernel(group.variant)

    def shared_calls(self, template: Template) -> str:
        kernel = self._newest.get(template.key)
        if kernel is None or kernel.milliseconds is None:
            return "shared or inline, whichever is faster at the first launch"
        times = ", ".join(f"{name} {time:.3g} ms" for name, time in kernel.milliseconds.items())
        return f"{kernel.winner} (timed: {times})"

    def run(self, program: Program, blocks: Array) -> Array:
        script = Script(Buffer(blocks.shape, program.dtypes[0]))
        with self.xp.cuda.Device(self._number):
            self.add_passes(script, program, None)
            words = self.xp.asarray(script.all_words())
            given = self.xp.ascontiguousarray(blocks, program.dtypes[0])
            return script.play(self.xp, words, {0: given})

    def add_passes(self, script: Script, program: Program, borders: Borders | None) -> None:
        given = script.buffers[0].shape
        groups = _groups(program)
        launches = self._laid_out(
            program, given, lambda: [launch_of(program, group, given) for group in groups]
        )
        # A buffer that stays in shared memory has no place in the script.
        numbers = {buffer: buffer for buffer in range(program.inputs)}
        for group, launch in zip(groups, launches, strict=True):
            target = launch.buffers[0]
            numbers[target] = len(script.buffers)
            fill = group.passes[-1].fill
            script.buffers.append(Buffer(launch.shape, program.dtypes[target], fill))
            kernel = Bound(self._kernel(launch.variant), launch)
            buffers = tuple(numbers[buffer] for buffer in launch.buffers)
            script.add(kernel, (launch.grid, launch.block), launch.words, buffers)
            if borders is not None and target in program.padded:
                padding = "zero" if program.padded[target] else borders.padding
                self.add_padding(script, Borders(borders.boxes, borders.volume, padding))

    def add_padding(self, script: Script, borders: Borders) -> None:
        """Of the script's newest buffer."""
        shape, dtype, _ = script.buffers[-1]
        if (table := pad_table(borders, shape, dtype)) is not None:
            script.add_by_rows(self.hand_written(PAD), table, shape, len(script.buffers) - 1)

    def hand_written(self, name: str, source: str = cuda_blocks.SOURCE) -> HandWritten:
        def build() -> HandWritten:
            with self.xp.cuda.Device(self._number):
                return HandWritten(self.xp, source, name)

        return cache.kernel_for((self, name, source), build)

    def _kernel(self, variant: Variant) -> CudaKernel:
        def build() -> CudaKernel:
            with self.xp.cuda.Device(self._number):
                kernel = CudaKernel(self.xp, self.model, variant)
            self._newest[variant.last.template.key] = kernel
            return kernel

        return cache.kernel_for((self, variant.key), build)


def _groups(program: Program) -> list[Group]:
    groups: list[Group] | None = program.launches.get(Group)
    if groups is None:
        groups = program.launches[Group] = groups_of(program)
    return groups


@functools.cache
def cuda_device(number: int) -> Cuda:
    return Cuda(number)


def gpus_have(dtype: DType) -> bool:
    """They have no extended precision."""
    return dtype.kind in "biufc" and dtype.itemsize <= (16 if dtype.kind == "c" else 8)


def is_out_of_memory(error: BaseException | None) -> bool:
    """By name, so that PyTorch's error in a user's op counts as well as CuPy's."""
    for _ in range(8):
        name = type(error).__name__
        # 2 is the status that both the runtime and the driver give for it.
        if name == "OutOfMemoryError" or ("CUDA" in name and getattr(error, "status", 0) == 2):
            return True
        error = error and error.__cause__
    return False
