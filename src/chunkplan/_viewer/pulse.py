"""Paces a view's work on the GUI thread, and stops when there is none."""

from __future__ import annotations

import contextlib
import time
from collections.abc import Callable

from qtpy.QtCore import QObject, Qt, QTimer, Signal

from chunkplan._viewer.survey import Survey

_TICK_MILLISECONDS = 20
_SURVEY_SECONDS = 0.15
# A survey of a large region is slow, and holds the GIL. It gets at most one part in this many.
_SURVEY_SHARE = 5


class Pulse(QObject):
    """Once woken, it ticks until `tick` says that all is shown and a last survey has landed.

    `start_survey` is given a function to call with its result, always from the same thread.
    """

    surveyed = Signal(object)
    _woke = Signal()
    _delivered = Signal(object, float)

    def __init__(
        self,
        tick: Callable[[], bool],
        start_survey: Callable[[Callable[[Survey | None], None]], None],
    ) -> None:
        super().__init__()
        self.is_ticking = False
        self._handlers: tuple[Callable[[], bool], Callable[..., None]] | None = tick, start_survey
        self._is_surveying = self._wants_survey = False
        self._is_woken = self._answers_waking = False
        self._surveyed_at = self._rests_until = self._thread_seconds = 0.0
        self._timer = QTimer(self)
        self._timer.setInterval(_TICK_MILLISECONDS)
        self._timer.timeout.connect(self._beat)
        self._woke.connect(self._start, Qt.ConnectionType.QueuedConnection)
        self._delivered.connect(self._on_delivery, Qt.ConnectionType.QueuedConnection)

    @property
    def is_awake(self) -> bool:
        """Whether the latest survey is older than the latest `wake`."""
        return self._is_woken or self._answers_waking

    def wake(self) -> None:
        """Any thread may call this, as often as it likes."""
        self._is_woken = True
        self.nudge()

    def nudge(self) -> None:
        """Like `wake`, for work that the view does not wait for."""
        self._wants_survey = True
        if not self.is_ticking and self._handlers is not None:
            self.is_ticking = True
            # Qt may have gone down before the last worker has.
            with contextlib.suppress(RuntimeError):
                self._woke.emit()

    def survey_now(self) -> None:
        """For what the user has just asked to see."""
        self._surveyed_at = self._rests_until = 0.0
        self.wake()

    def stop(self) -> None:
        self._handlers = None

    def _start(self) -> None:
        self._timer.start()

    def _beat(self) -> None:
        if self._handlers is None:
            self._timer.stop()
            return
        is_done, now = self._handlers[0](), time.monotonic()
        if self._is_surveying or self._handlers is None:
            return
        if is_done and not self._wants_survey:
            self._timer.stop()
            self.is_ticking = False
            if self._wants_survey:
                self.nudge()
        elif now >= max(self._surveyed_at + _SURVEY_SECONDS, self._rests_until):
            self._is_surveying, self._wants_survey, self._surveyed_at = True, False, now
            self._answers_waking, self._is_woken = self._is_woken or not is_done, False
            self._handlers[1](self._deliver)

    def _deliver(self, survey: Survey | None) -> None:
        with contextlib.suppress(RuntimeError):
            self._delivered.emit(survey, time.thread_time())

    def _on_delivery(self, survey: Survey | None, thread_seconds: float) -> None:
        took, self._thread_seconds = thread_seconds - self._thread_seconds, thread_seconds
        self._rests_until = time.monotonic() + took * (_SURVEY_SHARE - 1)
        self._is_surveying = self._answers_waking = False
        if self._handlers is not None and survey is not None:
            self.surveyed.emit(survey)
