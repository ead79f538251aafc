"""Spreads the parts of a redraw over frames, and stops when all are up to date."""

from __future__ import annotations

from collections import deque
from collections.abc import Callable, Sequence

from qtpy.QtCore import QObject, QTimer

_PAUSE_MILLISECONDS = 60
# Just over a frame.
_HURRIED_MILLISECONDS = 20


class Pacer(QObject):
    """Each step brings one part up to date, and returns whether that changed anything."""

    def __init__(self, parent: QObject) -> None:
        super().__init__(parent)
        self._steps: deque[Callable[[], bool]] = deque()
        self._unchecked = self._hurried = 0
        """How many of the next steps may be out of date, and how many the user is waiting for."""
        self._timer = QTimer(self)
        self._timer.setSingleShot(True)
        self._timer.timeout.connect(self._step)

    @property
    def is_idle(self) -> bool:
        return not self._timer.isActive()

    def add(self, steps: Sequence[Callable[[], bool]]) -> None:
        self._steps.extend(steps)

    def wake(self, *, hurries: bool = False) -> None:
        self._unchecked = len(self._steps)
        self._hurried = self._unchecked if hurries else self._hurried
        if hurries or self.is_idle:
            self._wait()

    def stop(self) -> None:
        self._timer.stop()

    def _wait(self) -> None:
        self._timer.start(_HURRIED_MILLISECONDS if self._hurried else _PAUSE_MILLISECONDS)

    def _step(self) -> None:
        while self._unchecked:
            step = self._steps[0]
            # Taking turns, so that a part that always changes cannot starve the rest.
            self._steps.rotate(-1)
            self._unchecked, self._hurried = self._unchecked - 1, max(self._hurried - 1, 0)
            if step():
                self._wait()
                return
