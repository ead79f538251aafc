"""Read the files of ops, such as a model's weights, off the GUI thread."""

from __future__ import annotations

import contextlib
import threading
from collections.abc import Sequence

from qtpy.QtCore import QObject, Qt, Signal

from chunkplan._graph.op import Op


class Loader(QObject):
    loaded = Signal(object)
    """With the latest ops. While it is handled, what was read for them is still kept."""
    _finished = Signal(object, object)

    def __init__(self) -> None:
        super().__init__()
        self.pending: Sequence[Op] | None = None
        self._finished.connect(self._on_finished, Qt.ConnectionType.QueuedConnection)

    def load(self, ops: list[Op]) -> None:
        self.pending = None
        if all(type(op)._loaded is Op._loaded for op in ops):
            self.loaded.emit(ops)
            return
        self.pending = ops
        threading.Thread(
            target=self._read, args=[ops], name="chunkplan-loader", daemon=True
        ).start()

    def _read(self, ops: list[Op]) -> None:
        kept = []
        # Making the pipeline meets the same error, and reports it.
        with contextlib.suppress(Exception):
            kept = [op._loaded("cpu") for op in ops]
        with contextlib.suppress(RuntimeError):
            self._finished.emit(ops, kept)

    def _on_finished(self, ops: list[Op], kept: list[Op]) -> None:
        if ops is self.pending:
            self.pending = None
            self.loaded.emit(ops)
