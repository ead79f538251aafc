"""Work that would keep the GUI thread waiting."""

from __future__ import annotations

import contextlib
import threading
from collections.abc import Callable
from typing import Any

from qtpy.QtCore import QObject, Qt, Signal


class _Courier(QObject):
    arrived = Signal(object)

    def __init__(self, owner: QObject, on_done: Callable[[Any], None]) -> None:
        super().__init__(owner)
        self._on_done = [on_done]
        self.arrived.connect(self._hand_over, Qt.ConnectionType.QueuedConnection)

    def _hand_over(self, outcome: object) -> None:
        # It may hold the last reference to the owner, which must not go while this is deleted.
        on_done = self._on_done.pop()
        self.deleteLater()
        on_done(outcome)


def in_background(owner: QObject, work: Callable[[], Any], on_done: Callable[[Any], None]) -> None:
    """`on_done` gets the result or the exception, on the GUI thread, if `owner` still lives."""
    courier = _Courier(owner, on_done)

    def run() -> None:
        try:
            outcome = work()
        except Exception as error:
            outcome = error
        with contextlib.suppress(RuntimeError):
            courier.arrived.emit(outcome)

    threading.Thread(target=run, name="chunkplan-widget", daemon=True).start()
