"""The CPU time that a process's threads use while they hold the GIL. It needs Linux.

The system signals whichever thread is running, at even steps of CPU time, and a native handler
notes whether that thread holds the GIL. A profiler outside would count its waits for a core too.
"""

import ctypes
import functools
import signal
import time

import numba
import numpy as np
from numba import types

_STEP_SECONDS = 0.001
_counts = np.zeros(2, np.int64)
"""The samples without the GIL, and with it."""


@functools.cache
def _handler():
    holds_gil = ctypes.CFUNCTYPE(ctypes.c_int)(("PyGILState_Check", ctypes.pythonapi))
    as_counts = ctypes.CFUNCTYPE(ctypes.POINTER(ctypes.c_int64), ctypes.c_int64)
    # It gives back its argument, and so turns an address into a pointer.
    pointer_at, address = as_counts(("labs", ctypes.CDLL(None))), _counts.ctypes.data

    @numba.cfunc(types.void(types.intc))
    def count(_):
        pointer_at(address)[holds_gil()] += 1

    return count


def seconds_with_gil(work):
    ctypes.CDLL(None).signal(int(signal.SIGPROF), ctypes.c_void_p(_handler().address))
    _counts[:] = 0
    start = time.process_time()
    signal.setitimer(signal.ITIMER_PROF, _STEP_SECONDS, _STEP_SECONDS)
    try:
        work()
    finally:
        signal.setitimer(signal.ITIMER_PROF, 0)
    return float((time.process_time() - start) * _counts[1] / _counts.sum())
