"""Streams that do nothing until they are waited for."""

import threading
import time
from collections import deque

from tests.support.emulated_cupy.machine import gpu

_local = threading.local()


class Stream:
    def __init__(self, non_blocking=False):
        self.queue = deque()

    def __enter__(self):
        vars(_local).setdefault("stack", []).append(self)
        return self

    def __exit__(self, *exception):
        _local.stack.pop()

    def add(self, work, *, is_event=False):
        gpu.check()
        if gpu.does_work or is_event:
            self.queue.append(work)
        if self is NULL:
            self.synchronize()

    def synchronize(self, until=lambda: False):
        gpu.check()
        while self.queue and not until():
            try:
                self.queue[0]()
            finally:
                self.queue.popleft()


NULL = Stream()


def current():
    return (getattr(_local, "stack", None) or [NULL])[-1]


class Event:
    def record(self, stream):
        self._stream = stream
        self.reached = []
        reached = self.reached
        stream.add(lambda: reached.append(time.perf_counter()), is_event=True)

    def synchronize(self):
        self._stream.synchronize(until=lambda: self.reached)


def elapsed_milliseconds(start, end):
    gpu.check()
    assert start.reached, "the first event has not been reached"
    assert end.reached, "the second event has not been reached"
    return 1000 * (end.reached[0] - start.reached[0])
