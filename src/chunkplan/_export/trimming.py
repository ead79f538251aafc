"""Give freed memory back to the system.

glibc keeps what a thread allocated for that thread's later use. Chunks are decoded on many, so
in a long run the process would grow to several times what it holds.
"""

from __future__ import annotations

import ctypes
import sys

_SLACK_BYTES = 64 * 2**20


class Trimmer:
    def __init__(self) -> None:
        import psutil

        library = ctypes.CDLL(None) if sys.platform == "linux" else None
        self._trim, self._process = getattr(library, "malloc_trim", None), psutil.Process()
        self._trimmed_bytes = self._process.memory_info().rss

    def trim_if_grown(self) -> None:
        """Not always, since pages that are given back cost time to get again."""
        if self._trim and self._process.memory_info().rss > self._trimmed_bytes + _SLACK_BYTES:
            self._trim(0)
            self._trimmed_bytes = self._process.memory_info().rss
