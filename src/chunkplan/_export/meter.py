"""Progress and its rate. Any thread adds to it, and reading it takes no lock."""

from __future__ import annotations

import threading
import time
from dataclasses import replace

from chunkplan._export.values import Progress

# The rate is that of the last one to two such spans.
_SPAN_SECONDS = 20.0
_LEAST_SECONDS = 0.5


class Meter:
    def __init__(self) -> None:
        self._latest, self._lock = Progress(), threading.Lock()
        self._marks: tuple[tuple[float, int], ...] = ()
        """Up to two times, with the bytes that were done then."""

    @property
    def progress(self) -> Progress:
        latest, marks = self._latest, self._marks
        if not marks or (seconds := time.monotonic() - marks[0][0]) < _LEAST_SECONDS:
            return latest
        return replace(latest, bytes_per_second=max(latest.done_bytes - marks[0][1], 0) / seconds)

    def begin(self, done_bytes: int, total_bytes: int) -> None:
        with self._lock:
            self._latest = Progress(self._latest.step, done_bytes, total_bytes)
            self._marks = ()

    def announce(self, step: str) -> None:
        with self._lock:
            self._latest = replace(self._latest, step=step)

    def add(self, size_bytes: float) -> None:
        with self._lock:
            done = min(self._latest.done_bytes + round(size_bytes), self._latest.total_bytes)
            self._latest, now = replace(self._latest, done_bytes=done), time.monotonic()
            # The first mark comes after the wait for a compile, which says nothing of the rest.
            if not self._marks or now - self._marks[-1][0] > _SPAN_SECONDS:
                self._marks = (*self._marks[-1:], (now, done))
