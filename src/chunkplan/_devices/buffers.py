"""Host buffers for large arrays, reused so that a long run faults in and pins no new pages.

With a GPU in use they are pinned, so that the bus reads and writes them where they are. Otherwise
they lie in huge pages, since a fault per small page costs half as much as a Gaussian.
"""

from __future__ import annotations

import math
import mmap
import os
import sys
import time
from collections.abc import Callable
from contextlib import suppress
from typing import Any, NamedTuple, TypeAlias

import numpy as np
from numpy.typing import DTypeLike, NDArray

from chunkplan._grid import Shape

MIN_PINNED_BYTES = 2**18
"""A smaller array costs less to copy than to pin."""

_HUGE_PAGE_BYTES = 2 * 2**20
_IDLE_SHARE = 8
_MAX_IDLE_BYTES = 512 * 2**20
# Pinning is slow, so `trim` keeps enough for the next edit or pan.
_MAX_TRIMMED_PINNED_BYTES = 32 * 2**20
# The cache evicts in bursts, to make room for regions that need those buffers a moment later.
_GRACE_SECONDS = 1.0
# The cache counts an array's `nbytes`, so its buffer may be only this share larger.
_SPARE_SHARE = 8
# Each buffer in huge pages takes two of the 65,530 mappings that Linux allows a process.
_MAX_LEASES = 8192

Pin: TypeAlias = Callable[[int], NDArray[np.uint8] | None]
"""A function that allocates that many pinned bytes, or returns None if it cannot."""


class _Memory(NamedTuple):
    data: NDArray[np.uint8]
    is_pinned: bool


class BufferPool:
    """Hands out large arrays, and keeps their buffers for the next when they die.

    It takes no lock, since a buffer can come back on any thread, inside a garbage collection.
    Whoever pops a buffer from `_idle`, which is atomic, owns it.
    """

    def __init__(self, budget_bytes: int) -> None:
        self.pin: Pin | None = None
        self._pid = os.getpid()
        self._idle: dict[int, tuple[_Memory, float]] = {}
        """Each idle buffer and the time when it came back, by id. The longest idle is first."""
        self._leased: dict[int, int] = {}
        """The bytes of each buffer that is in use, by id."""
        self.set_budget(budget_bytes)

    @property
    def idle_bytes(self) -> int:
        return sum(memory.data.nbytes for memory, _ in self._idle.copy().values())

    def empty(self, shape: Shape, dtype: DTypeLike) -> NDArray[Any]:
        """Return an array as `numpy.empty` does. Its buffer is reused once no view has it."""
        dtype = np.dtype(dtype)
        size = math.prod(shape) * dtype.itemsize
        # malloc reuses warm pages by itself for what is under a huge page.
        smallest = _HUGE_PAGE_BYTES if self.pin is None else MIN_PINNED_BYTES
        is_full = len(self._leased) >= _MAX_LEASES
        if size < smallest or is_full or dtype.hasobject or self._is_pinned_by_parent():
            return np.empty(shape, dtype)
        memory = self._pinned(size) or self._reused(size, is_pinned=False)
        memory = memory or _Memory(_ordinary(size), is_pinned=False)
        self._leased[id(memory)] = memory.data.nbytes
        return np.asarray(_Lease(self, memory, size)).view(dtype).reshape(shape)

    def give_back(self, memory: _Memory) -> None:
        del self._leased[id(memory)]
        if self.max_idle_bytes or self._is_pinned_by_parent():
            self._idle[id(memory)] = (memory, time.monotonic())
            # Unpinning waits for the GPU, which a thread that merely drops an array must not do.
            if self.pin is None:
                self.shrink()

    def set_budget(self, budget_bytes: int) -> None:
        self._budget_bytes = budget_bytes
        self.max_idle_bytes = min(budget_bytes // _IDLE_SHARE, _MAX_IDLE_BYTES)
        self.shrink()

    def trim(self) -> None:
        """Free the idle buffers, but for a few pinned ones."""
        self.shrink(0 if self.pin is None else _MAX_TRIMMED_PINNED_BYTES)

    def shrink(self, idle_bytes: int = _MAX_IDLE_BYTES) -> None:
        """Free the idle buffers that are over this size, or over the pool's own limit."""
        self._free_down_to(min(idle_bytes, self.max_idle_bytes))

    def expire(self) -> None:
        """Free the idle buffers over the pool's limit, except those that have just come back."""
        self._free_down_to(self.max_idle_bytes, time.monotonic() - _GRACE_SECONDS)

    def _free_down_to(self, idle_bytes: int, idle_since: float = math.inf) -> None:
        if self._is_pinned_by_parent():
            return
        excess = self.idle_bytes - idle_bytes
        for key, (memory, since) in self._idle.copy().items():
            if excess <= 0 or since > idle_since:
                break
            if self._idle.pop(key, None) is not None:
                excess -= memory.data.nbytes

    def _pinned(self, size: int) -> _Memory | None:
        if self.pin is None:
            return None
        if (memory := self._reused(size, is_pinned=True)) is not None:
            return memory
        # Beyond their limit, idle buffers may take only the budget that the others leave.
        unused_bytes = self._budget_bytes - sum(self._leased.copy().values()) - size
        self._free_down_to(self.max_idle_bytes + max(unused_bytes, 0))
        data = self.pin(size)
        return None if data is None else _Memory(data, is_pinned=True)

    def _reused(self, size: int, *, is_pinned: bool) -> _Memory | None:
        """Take the fitting idle buffer that was used last, whose pages are the warmest."""
        largest = size + size // _SPARE_SHARE
        for key, (memory, _) in reversed(self._idle.copy().items()):
            fits = memory.is_pinned == is_pinned and size <= memory.data.nbytes <= largest
            if fits and self._idle.pop(key, None) is not None:
                return memory
        return None

    def _is_pinned_by_parent(self) -> bool:
        """Return whether this is a forked child, which can neither use nor free pinned memory."""
        return self.pin is not None and os.getpid() != self._pid


class _Lease:
    """The base of every view of a buffer, so that it dies with the last of them."""

    def __init__(self, pool: BufferPool, memory: _Memory, size: int) -> None:
        self._pool = pool
        self.memory = memory
        self.__array_interface__ = memory.data[:size].__array_interface__

    def __del__(self, is_finalizing: Callable[[], bool] = sys.is_finalizing) -> None:
        if not is_finalizing():
            self._pool.give_back(self.memory)


def is_pinned(array: NDArray[Any]) -> bool:
    """Return whether an array is a contiguous part of one of a pool's pinned buffers."""
    base: object = array
    while isinstance(base, np.ndarray):
        base = base.base
    return isinstance(base, _Lease) and base.memory.is_pinned and array.flags.c_contiguous


def _ordinary(size: int) -> NDArray[np.uint8]:
    """Allocate unpinned bytes in whole huge pages. NumPy's start and end in the middle of one."""
    if sys.platform == "linux" and size >= _HUGE_PAGE_BYTES:
        with suppress(OSError):
            pages = mmap.mmap(-1, size + _HUGE_PAGE_BYTES, mmap.MAP_PRIVATE)
            data = np.frombuffer(pages, np.uint8)
            start = -data.ctypes.data % _HUGE_PAGE_BYTES
            # Or, where they are the default, its end would take a whole one.
            pages.madvise(mmap.MADV_NOHUGEPAGE)
            pages.madvise(mmap.MADV_HUGEPAGE, start, size - size % _HUGE_PAGE_BYTES)
            return data[start : start + size]
    return np.empty(size, np.uint8)
