"""An engine's threads. They start with it, and hold no reference to it while they are idle."""

from __future__ import annotations

import queue
import threading
import time
from collections.abc import Callable

_IDLE_SECONDS = 1.0


class Threads:
    """A task never waits for a thread: if all are busy, as behind a slow server, one is added."""

    def __init__(self, count: int, on_idle: Callable[[], None]) -> None:
        """`on_idle` is called once all have been without a task for a while."""
        self._on_idle = on_idle
        self._tasks: queue.SimpleQueue[Callable[[], None] | None] = queue.SimpleQueue()
        self._lock = threading.Lock()
        self._threads: list[threading.Thread] = []
        self._unfinished = 0
        self._finished_at = 0.0
        for _ in range(count):
            self._add()

    def submit(self, task: Callable[[], None]) -> None:
        with self._lock:
            if self._unfinished == len(self._threads):
                self._add()
            self._unfinished += 1
        self._tasks.put(task)

    def stop(self) -> None:
        """Once the tasks so far are done. It takes no lock, so a finalizer may call it."""
        self._tasks.put(None)

    def join(self, deadline: float) -> None:
        for thread in list(self._threads):
            if thread is not threading.current_thread():
                thread.join(max(0.0, deadline - time.monotonic()))

    def _add(self) -> None:
        thread = threading.Thread(target=self._serve, name="chunkplan-worker", daemon=True)
        thread.start()
        self._threads.append(thread)

    def _serve(self) -> None:
        timeout = None
        while True:
            try:
                task = self._tasks.get(timeout=timeout)
            except queue.Empty:
                timeout = None
                if not self._unfinished and time.monotonic() - self._finished_at >= _IDLE_SECONDS:
                    self._on_idle()
                continue
            if task is None:
                self.stop()
                return
            try:
                task()
            finally:
                del task
                with self._lock:
                    self._unfinished -= 1
                    self._finished_at = time.monotonic()
            timeout = _IDLE_SECONDS
