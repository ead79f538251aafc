"""Measure the GUI thread: our share of it, and how long it goes without answering."""

import functools
import threading
import time
from unittest import mock

from qtpy.QtCore import Qt, QTimer


class Stopwatch:
    """The time in the outermost calls of some methods."""

    def __init__(self, methods, patches):
        self._seconds, self._is_inside = 0.0, False
        for cls, name in methods:
            patches.enter_context(mock.patch.object(cls, name, self._around(getattr(cls, name))))

    def lap_milliseconds(self):
        seconds, self._seconds = self._seconds, 0.0
        return 1000 * seconds

    def _around(self, function):
        @functools.wraps(function)
        def timed(*arguments, **options):
            if self._is_inside or threading.current_thread() is not threading.main_thread():
                return function(*arguments, **options)
            self._is_inside, start = True, time.perf_counter()
            try:
                return function(*arguments, **options)
            finally:
                self._is_inside = False
                self._seconds += time.perf_counter() - start

        return timed


class Heartbeat:
    """The longest that the event loop has gone without a turn, whatever kept it."""

    def __init__(self):
        self.longest_seconds, self._last = 0.0, time.perf_counter()
        self._timer = QTimer()
        self._timer.setTimerType(Qt.TimerType.PreciseTimer)
        self._timer.timeout.connect(self._beat)
        self._timer.start(5)

    def stop(self):
        self._beat()
        self._timer.stop()

    def _beat(self):
        last, self._last = self._last, time.perf_counter()
        self.longest_seconds = max(self.longest_seconds, self._last - last)
