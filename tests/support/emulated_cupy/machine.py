"""The emulated GPU's memory and health, and a record of what it was asked to do."""

import contextlib
import mmap
import threading
import weakref

import numpy as np

TOTAL_BYTES = 8 * 2**30


class CUDARuntimeError(RuntimeError):
    def __init__(self, status):
        super().__init__({2: "cudaErrorMemoryAllocation", 719: "cudaErrorLaunchFailure"}[status])
        self.status = status


class OutOfMemoryError(MemoryError):
    pass


class Gpu:
    """It is also the memory pool."""

    def __init__(self):
        self.launches = []
        """The source of each generated kernel launched."""
        self.live = {}
        """The end of each allocation that kernels may still use, by its start."""
        self.pinned = {}
        """Likewise for the host's pinned memory, which is also in `live`."""
        self._used = 0
        self._counting = threading.RLock()
        self.reset()

    def reset(self):
        self.launches.clear()
        self.log = []
        """Each copy and launch: its kind, its stream, and its bytes or kernel."""
        self.host_ends = []
        """Each copy: its kind, its address on the host, and its bytes."""
        self.pinned_allocations = 0
        self.is_lost = False
        self._limit = 0
        self.does_work = True
        """If not, launches and copies are only logged, so that what is left is the host's time."""

    def count(self, kind):
        return sum(entry[0] == kind for entry in self.log)

    def is_pinned(self, address, size):
        spans = self.pinned.copy().items()
        return any(start <= address and address + size <= stop for start, stop in spans)

    def allocate(self, size):
        """Idle memory is only addresses, since malloc would touch a huge page of each block."""
        if self.does_work or not size:
            return np.full(size, 77, np.uint8)
        return np.frombuffer(mmap.mmap(-1, size), np.uint8)

    def check(self):
        if self.is_lost:
            raise CUDARuntimeError(719)

    def charge(self, size):
        with self._counting:
            if size > 0 and self._used + size > (self._limit or TOTAL_BYTES):
                raise OutOfMemoryError(f"Out of memory allocating {size:,} bytes")
            self._used += size

    def free_and_total(self):
        self.check()
        return TOTAL_BYTES - self._used, TOTAL_BYTES

    def used_bytes(self):
        return self._used

    def free_bytes(self):
        return 0

    def free_all_blocks(self):
        self.check()

    def get_limit(self):
        return self._limit

    def set_limit(self, size):
        self._limit = size


gpu = Gpu()


def device(number):
    return contextlib.nullcontext()


def pinned_memory(size):
    gpu.check()
    gpu.pinned_allocations += 1
    memory = np.full(size, 55, np.uint8) if gpu.does_work else np.empty(size, np.uint8)
    start = memory.ctypes.data
    for spans in (gpu.pinned, gpu.live):
        spans[start] = start + size
        weakref.finalize(memory, spans.pop, start)
    return memory
