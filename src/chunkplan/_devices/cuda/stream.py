"""A CUDA stream, and its copies to and from the host."""

from __future__ import annotations

import math
import time
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any, TypeAlias

import numpy as np
from numpy.typing import NDArray

from chunkplan._devices.blocks import Array, cut_out
from chunkplan._devices.buffers import MIN_PINNED_BYTES, BufferPool, is_pinned
from chunkplan._devices.device import Report
from chunkplan._grid import Shape

_Parts: TypeAlias = Sequence[tuple[int, NDArray[Any]]]
"""Arrays, each after its offset in bytes."""

_SCRATCH_BYTES = 2**20
# The widest voxel, and the widest load.
ALIGNMENT = 16


def aligned(size: int) -> int:
    return -(-size // ALIGNMENT) * ALIGNMENT


def pinned(cupy: Any, size: int) -> NDArray[np.uint8] | None:
    """None if the system will pin no more."""
    cuda = cupy.cuda
    try:
        # Not from CuPy's pool, which rounds up to a power of two and keeps every buffer.
        memory = cuda.PinnedMemoryPointer(cuda.PinnedMemory(size), 0)
    except cuda.runtime.CUDARuntimeError:
        return None
    return np.frombuffer(memory, np.uint8)


class Stream:
    """One thread has it at a time. It is handed on only when it is idle.

    Arrays in pinned buffers cross the bus as they are. Others are staged in pinned memory.
    """

    def __init__(self, cupy: Any) -> None:
        self._cupy = cupy
        self.raw = cupy.cuda.Stream(non_blocking=True)
        self.buffers = BufferPool(0)
        self.max_staging_bytes = 0
        """Larger copies go straight from and to ordinary memory, which is slower."""
        self.report = Report()
        """These three are of the call that has the stream."""
        self._scratch: NDArray[np.uint8] | None = None
        """Stages tables and small copies, one after another, so that none waits for the last."""
        self._scratch_used = 0
        self._staged_bytes = 0
        self._in_use: list[object] = []
        """What a copy may still be reading or writing. It must not be freed."""
        self._events: list[Any] = []
        self._timed: list[bool] = []
        """For each pair of events in use, whether it is around an upload."""

    def upload(self, target: Array, parts: _Parts) -> None:
        """Start copying each part to its place in `target`, a contiguous array."""
        start = time.perf_counter()
        is_staged = not all(is_pinned(part) for _, part in parts)
        if is_staged and (staging := self._staging(target.nbytes)) is not None:
            pack(staging, parts)
            parts = [(0, staging)]
        parts = [(offset, np.ascontiguousarray(part)) for offset, part in parts]
        self._in_use.append(parts)
        self.report.input_seconds += time.perf_counter() - start
        with self._timing(target.nbytes, is_upload=True):
            for offset, part in parts:
                (target.data + offset).copy_from_host_async(part.ctypes.data, part.nbytes, self.raw)

    def download(self, blocks: Array, shapes: Sequence[Shape]) -> list[NDArray[Any]]:
        """The corner of each of the first blocks of a contiguous batch, as an array of its own."""
        full = blocks.shape[1:]
        block_bytes = math.prod(full) * blocks.dtype.itemsize
        if block_bytes < MIN_PINNED_BYTES:
            size = block_bytes * len(shapes)
            if (landing := self._staging(size)) is None:
                landing = np.empty(size, np.uint8)
            self._download([blocks], [landing])
            start = time.perf_counter()
            chunks = cut_out(landing.view(blocks.dtype).reshape(len(shapes), *full), shapes)
            self.report.output_seconds += time.perf_counter() - start
            return chunks
        corners = [
            self._cupy.ascontiguousarray(blocks[(number, *map(slice, shape))])
            for number, shape in enumerate(shapes)
        ]
        chunks = [self.buffers.empty(shape, blocks.dtype) for shape in shapes]
        self._download(corners, chunks)
        return chunks

    def wait(self) -> None:
        self.raw.synchronize()
        for number, is_upload in enumerate(self._timed):
            began, ended = self._events[2 * number : 2 * number + 2]
            seconds = float(self._cupy.cuda.get_elapsed_time(began, ended)) / 1000
            if is_upload:
                self.report.input_seconds += seconds
            else:
                self.report.output_seconds += seconds
        self._timed.clear()
        self._in_use.clear()
        self._scratch_used = 0
        self._staged_bytes = 0

    def unpin(self) -> None:
        self._scratch = None

    def _download(self, sources: Sequence[Array], targets: Sequence[NDArray[Any]]) -> None:
        self._in_use.append(targets)
        with self._timing(sum(each.nbytes for each in targets), is_upload=False):
            for source, target in zip(sources, targets, strict=True):
                source.data.copy_to_host_async(target.ctypes.data, target.nbytes, self.raw)
        self.wait()

    @contextmanager
    def _timing(self, size: int, *, is_upload: bool) -> Iterator[None]:
        """Timing a small copy would take longer than the copy."""
        if size < MIN_PINNED_BYTES:
            yield
            return
        first = 2 * len(self._timed)
        if first == len(self._events):
            self._events += [self._cupy.cuda.Event(), self._cupy.cuda.Event()]
        self._events[first].record(self.raw)
        yield
        self._events[first + 1].record(self.raw)
        self._timed.append(is_upload)

    def _staging(self, size: int) -> NDArray[np.uint8] | None:
        """Pinned bytes that nothing else uses until the stream is next waited for."""
        if size <= _SCRATCH_BYTES:
            return self._from_scratch(size)
        if size > self.max_staging_bytes:
            return None
        # With few sizes, the pool can reuse them.
        rounded = min(1 << (size - 1).bit_length(), self.max_staging_bytes)
        if self._staged_bytes + rounded > self.max_staging_bytes:
            self.wait()
        self._staged_bytes += rounded
        staging = self.buffers.empty((rounded,), np.uint8)
        return staging[:size] if is_pinned(staging) else None

    def _from_scratch(self, size: int) -> NDArray[np.uint8] | None:
        if self._scratch is None:
            self._scratch = pinned(self._cupy, _SCRATCH_BYTES)
        if self._scratch is None:
            return None
        if self._scratch_used + size > _SCRATCH_BYTES:
            self.wait()
        start = self._scratch_used
        self._scratch_used += aligned(size)
        return self._scratch[start : start + size]


def pack(staging: NDArray[np.uint8], parts: _Parts) -> None:
    for offset, part in parts:
        np.ndarray(part.shape, part.dtype, staging, offset)[...] = part
