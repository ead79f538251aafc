"""Give freed memory back to the system.

glibc keeps what a thread allocated for that thread's later use. Chunks are decoded on many, so
in a long run the process would grow to several times what it holds.
"""

from __future__ import annotations

import ctypes
import sys
import time

_SLACK_BYTES = 64 * 2**20
_LOOK_SECONDS = 0.25


def resident_bytes() -> int:
    import psutil

    return int(psutil.Process().memory_info().rss)


def trim() -> None:
    if sys.platform == "linux" and hasattr(library := ctypes.CDLL(None), "malloc_trim"):
        library.malloc_trim(0)


class Trimmer:
    def __init__(self) -> None:
        self._trimmed_bytes = resident_bytes()
        self._looked_at = time.monotonic()

    def trim_if_grown(self) -> None:
        """Not always, since pages that are given back cost time to get again."""
        if time.monotonic() - self._looked_at < _LOOK_SECONDS:
            return
        self._looked_at = time.monotonic()
        if resident_bytes() > self._trimmed_bytes + _SLACK_BYTES:
            trim()
            self._trimmed_bytes = resident_bytes()
