"""Give freed memory back to the system.

glibc keeps what a thread allocated for that thread's later use. Chunks are decoded on many, so
in a long run the process would grow to several times what it holds.
"""

from __future__ import annotations

import ctypes
import sys

_SLACK_BYTES = 64 * 2**20


def resident_bytes() -> int:
    import psutil

    return int(psutil.Process().memory_info().rss)


def trim() -> None:
    if sys.platform == "linux" and hasattr(library := ctypes.CDLL(None), "malloc_trim"):
        library.malloc_trim(0)


class Trimmer:
    def __init__(self) -> None:
        self._trimmed_bytes = resident_bytes()

    def trim_if_grown(self) -> None:
        """Not always, since pages that are given back cost time to get again."""
        if resident_bytes() > self._trimmed_bytes + _SLACK_BYTES:
            trim()
            self._trimmed_bytes = resident_bytes()
