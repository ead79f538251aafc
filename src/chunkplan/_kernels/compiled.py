"""Kernels that this process has ready to launch."""

from __future__ import annotations

import threading
from collections.abc import Callable, Hashable
from typing import Any, TypeAlias

Kernel: TypeAlias = Callable[..., Any]

spares_interpreter = threading.Event()
"""Set once a window is open. numba's compiler holds the GIL for seconds, and the GUI thread
would queue for it at every call into Qt, so from then on a child process compiles."""

_ready: dict[Hashable, Kernel] = {}
_building = threading.Lock()


def kernel_for(key: Hashable, build: Callable[[], Kernel]) -> Kernel:
    """Build a kernel once, however many workers ask for it at the same time."""
    if key not in _ready:
        with _building:
            if key not in _ready:
                _ready[key] = build()
    return _ready[key]


def compile_count() -> int:
    """How many kernels have been compiled or loaded from disk."""
    return len(_ready)
