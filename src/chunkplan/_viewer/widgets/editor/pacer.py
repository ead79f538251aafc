"""Chooses when a run of edits reaches the view."""

from __future__ import annotations

import enum
from collections.abc import Callable

from qtpy.QtCore import QObject, QTimer, Signal

# Long enough to skip most half-typed numbers, short enough to feel live.
_TYPING_MILLISECONDS = 250
# A slider that has come to rest no longer waits for a slow result that it has left behind.
_REST_MILLISECONDS = 400
_POLL_MILLISECONDS = 10


class Pace(enum.Enum):
    NOW = enum.auto()
    TYPED = enum.auto()
    SLID = enum.auto()
    """It waits for the last result to land, or each would be cancelled by the next."""


class Pacer(QObject):
    due = Signal()

    def __init__(self, parent: QObject, has_landed: Callable[[], bool]) -> None:
        super().__init__(parent)
        self._has_landed = has_landed
        self._deadline, self._poll = QTimer(self), QTimer(self)
        self._deadline.timeout.connect(self._fire)
        self._poll.setInterval(_POLL_MILLISECONDS)
        self._poll.timeout.connect(self._fire_if_landed)

    @property
    def is_waiting(self) -> bool:
        return self._deadline.isActive()

    def ask(self, pace: Pace) -> None:
        if pace is Pace.NOW:
            self._fire()
        elif pace is Pace.TYPED:
            self._poll.stop()
            self._deadline.start(_TYPING_MILLISECONDS)
        else:
            self._deadline.start(_REST_MILLISECONDS)
            if not self._poll.isActive():
                self._poll.start()

    def flush(self) -> None:
        if self.is_waiting:
            self._fire()

    def cancel(self) -> None:
        self._deadline.stop()
        self._poll.stop()

    def _fire_if_landed(self) -> None:
        if self._has_landed():
            self._fire()

    def _fire(self) -> None:
        self.cancel()
        self.due.emit()
