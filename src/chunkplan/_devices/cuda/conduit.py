"""A stream, and the pinned buffer through which its copies go."""

from __future__ import annotations

import time
from collections.abc import Callable, Sequence
from typing import Any, TypeVar

import numpy as np
from numpy.typing import NDArray

from chunkplan._devices.blocks import Array
from chunkplan._devices.device import Report

_T = TypeVar("_T")
_LEAST_PINNED_BYTES = 2**16


class Conduit:
    """One thread has it at a time. It is handed on only when its stream is idle."""

    def __init__(self, cupy: Any) -> None:
        self._cupy = cupy
        self.stream = cupy.cuda.Stream(non_blocking=True)
        self.most_pinned_bytes = 0
        """Larger copies go straight from and to ordinary memory, which is slower."""
        self.report = Report()
        """Of the call that has it, and is charged for its copies."""
        self._pinned: NDArray[np.uint8] = np.empty(0, np.uint8)
        self._began, self._ended = cupy.cuda.Event(), cupy.cuda.Event()
        self._uploading: list[NDArray[Any]] = []
        """What an upload may still be reading. It must be neither freed nor written to."""

    def upload(self, target: Array, parts: Sequence[tuple[int, NDArray[Any]]]) -> None:
        """Start copying each part to its offset, in bytes, in `target`."""
        self._wait_for_upload()
        start = time.perf_counter()
        if (pinned := self._pinned_for(target.nbytes)) is not None:
            for offset, part in parts:
                np.ndarray(part.shape, part.dtype, pinned, offset)[...] = part
            parts = [(0, pinned)]
        self._uploading = [np.ascontiguousarray(part) for _, part in parts]
        self._began.record(self.stream)
        for (offset, _), part in zip(parts, self._uploading, strict=True):
            (target.data + offset).copy_from_host_async(part.ctypes.data, part.nbytes, self.stream)
        self._ended.record(self.stream)
        self.report.input_seconds += time.perf_counter() - start

    def download(self, source: Array, count: int, use: Callable[[NDArray[Any]], _T]) -> _T:
        """The first `count` blocks of a contiguous batch. `use` must copy what it keeps."""
        self._wait_for_upload()
        size = source.nbytes // source.shape[0] * count
        if (landing := self._pinned_for(size)) is None:
            landing = np.empty(size, np.uint8)
        self._began.record(self.stream)
        source.data.copy_to_host_async(landing.ctypes.data, size, self.stream)
        self._ended.record(self.stream)
        self.stream.synchronize()
        start = time.perf_counter()
        result = use(landing.view(source.dtype).reshape(count, *source.shape[1:]))
        self.report.output_seconds += self._copy_seconds() + time.perf_counter() - start
        return result

    def finish(self) -> None:
        self.stream.synchronize()
        self._wait_for_upload()

    def unpin(self) -> None:
        self._pinned = np.empty(0, np.uint8)

    def _wait_for_upload(self) -> None:
        if self._uploading:
            self._ended.synchronize()
            self._uploading = []
            self.report.input_seconds += self._copy_seconds()

    def _copy_seconds(self) -> float:
        return float(self._cupy.cuda.get_elapsed_time(self._began, self._ended)) / 1000

    def _pinned_for(self, size: int) -> NDArray[np.uint8] | None:
        if size > len(self._pinned):
            most = max(self.most_pinned_bytes, _LEAST_PINNED_BYTES)
            if size > most:
                return None
            cuda = self._cupy.cuda
            grown = min(max(1 << size.bit_length(), _LEAST_PINNED_BYTES), most)
            self.unpin()
            try:
                # Not from CuPy's pool, which would keep every size that was outgrown.
                memory = cuda.PinnedMemoryPointer(cuda.PinnedMemory(grown), 0)
            except cuda.runtime.CUDARuntimeError:
                return None
            self._pinned = np.frombuffer(memory, np.uint8)
        return self._pinned[:size]
