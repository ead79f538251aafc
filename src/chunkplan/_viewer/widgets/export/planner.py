"""Work out what an export would do, off the GUI thread, once the user's choices have settled."""

from __future__ import annotations

import functools

from qtpy.QtCore import QObject, QTimer, Signal

from chunkplan._errors import Occupied
from chunkplan._export.job import Export
from chunkplan._export.values import Outline
from chunkplan._viewer.export.order import Order
from chunkplan._viewer.widgets.background import in_background

_SETTLE_MILLISECONDS = 250


class Planner(QObject):
    changed = Signal()

    def __init__(self, parent: QObject) -> None:
        super().__init__(parent)
        self.order: Order | None = None
        """It overwrites only if something is in its way."""
        self.outcome: Outline | Exception | None = None
        """For the order, and never for an earlier one."""
        self._export: Export | None = None
        self._settled = QTimer(self)
        self._settled.setSingleShot(True)
        self._settled.setInterval(_SETTLE_MILLISECONDS)
        self._settled.timeout.connect(self._start)

    def plan(self, order: Order | None) -> None:
        if self._export is not None:
            self._export.cancel()
        self.order, self.outcome, self._export = order, None, None
        self._settled.stop() if order is None else self._settled.start()

    def _start(self) -> None:
        if self.order is None:
            return
        try:
            self._export = export = self.order.export()
        except Exception as error:
            self._on_done(self._export, error)
        else:
            in_background(self, export.outline, functools.partial(self._on_done, export))

    def _on_done(self, export: Export | None, outcome: Outline | Exception) -> None:
        if export is not self._export or self.order is None:
            return
        self._export = None
        if isinstance(outcome, Occupied) and not self.order.options.overwrite:
            self.order = self.order.replacing()
            self._start()
        else:
            self.outcome = outcome
            self.changed.emit()
