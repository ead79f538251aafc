"""Paces a view's work on the GUI thread, and stops when there is none."""

from __future__ import annotations

import contextlib
import time
from collections.abc import Callable

from qtpy.QtCore import QObject, Qt, QTimer, Signal

from chunkplan._viewer.survey import Survey

_TICK_MILLISECONDS = 20
_SURVEY_SECONDS = 0.15


class Pulse(QObject):
    """Once woken, it ticks until `tick` says that all is shown and a last survey has landed.

    `start_survey` is given a function to call, from any thread, with its result.
    """

    surveyed = Signal(object)
    _woke = Signal()
    _delivered = Signal(object)

    def __init__(
        self,
        tick: Callable[[], bool],
        start_survey: Callable[[Callable[[Survey | None], None]], None],
    ) -> None:
        super().__init__()
        self.is_awake = False
        self._handlers: tuple[Callable[[], bool], Callable[..., None]] | None = tick, start_survey
        self._is_surveying = self._wants_survey = False
        self._surveyed_at = 0.0
        self._timer = QTimer(self)
        self._timer.setInterval(_TICK_MILLISECONDS)
        self._timer.timeout.connect(self._beat)
        self._woke.connect(self._timer.start, Qt.ConnectionType.QueuedConnection)
        self._delivered.connect(self._on_delivery, Qt.ConnectionType.QueuedConnection)

    def wake(self) -> None:
        """Any thread may call this, as often as it likes."""
        self._wants_survey = True
        if not self.is_awake and self._handlers is not None:
            self.is_awake = True
            # Qt may have gone down before the last worker has.
            with contextlib.suppress(RuntimeError):
                self._woke.emit()

    def survey_now(self) -> None:
        if self._handlers is not None and not self._is_surveying:
            self._is_surveying, self._wants_survey = True, False
            self._surveyed_at = time.monotonic()
            self._handlers[1](self._deliver)

    def stop(self) -> None:
        self._handlers = None

    def _beat(self) -> None:
        if self._handlers is None:
            self._timer.stop()
            return
        is_done = self._handlers[0]()
        if self._wants_survey or not is_done:
            if time.monotonic() - self._surveyed_at >= _SURVEY_SECONDS:
                self.survey_now()
        elif not self._is_surveying:
            self._timer.stop()
            self.is_awake = False
            if self._wants_survey:
                self.wake()

    def _deliver(self, survey: Survey | None) -> None:
        with contextlib.suppress(RuntimeError):
            self._delivered.emit(survey)

    def _on_delivery(self, survey: Survey | None) -> None:
        self._is_surveying = False
        if self._handlers is not None and survey is not None:
            self.surveyed.emit(survey)
