"""Run work on a thread of its own, so that the GUI thread does not wait for it."""

from __future__ import annotations

import contextlib
import threading
from collections.abc import Callable
from typing import Any

from qtpy.QtCore import QObject, Qt, Signal


def in_background(owner: QObject, work: Callable[[], Any], on_done: Callable[[Any], None]) -> None:
    """Call `work` on a new thread, and `on_done` on the GUI thread with its result or exception.

    `on_done` is not called if Qt has deleted `owner`. The thread is a daemon, unlike those of Qt's
    pool, so a read that hangs does not keep the process from exiting.
    """
    callback = _Callback(owner, on_done)

    def run() -> None:
        try:
            outcome = work()
        except Exception as error:
            outcome = error
        with contextlib.suppress(RuntimeError):
            callback.finished.emit(outcome)

    threading.Thread(target=run, name="chunkplan-widget", daemon=True).start()


class _Callback(QObject):
    finished = Signal(object)

    def __init__(self, owner: QObject, on_done: Callable[[Any], None]) -> None:
        super().__init__(owner)
        self._on_done = [on_done]
        self.finished.connect(self._call, Qt.ConnectionType.QueuedConnection)

    def _call(self, outcome: object) -> None:
        # It may hold the last reference to the owner, which must not go while this is deleted.
        on_done = self._on_done.pop()
        self.deleteLater()
        on_done(outcome)
