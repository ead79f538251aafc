"""Keep dask's profiler from deadlocking Python 3.11.0 to 3.11.8.

There, `sys._current_frames` can collect garbage while it holds the lock on the list of threads.
If a finalizer releases the GIL, a thread that starts or ends waits for that lock with the GIL
held, and the process hangs for good. dask.distributed calls the function a hundred times a second
while a task runs. Later Pythons never collect inside it, and this is the same repair.
"""

from __future__ import annotations

import functools
import gc
import operator
import sys
import threading
from types import FrameType
from typing import Any

_FIXED_IN = (3, 11, 9)


def guard_current_frames() -> None:
    """Replace `sys._current_frames` with one that collects no garbage, if this Python needs it."""
    if sys.version_info >= _FIXED_IN:
        return
    unguarded = sys._current_frames  # noqa: SLF001

    @functools.wraps(unguarded)
    def guarded() -> dict[int, FrameType]:
        results: list[Any] = []
        try:
            # No bytecode runs between the three, so no other thread can turn collection back on.
            results.extend(map(operator.call, (gc.isenabled, gc.disable, unguarded)))
        finally:
            if results and results[0]:
                gc.enable()
        # This frame must not be in the result, which is one of its own locals.
        frames: dict[int, FrameType] = results[-1]
        frames[threading.get_ident()] = sys._getframe(1)  # noqa: SLF001
        return frames

    sys._current_frames = guarded  # noqa: SLF001
