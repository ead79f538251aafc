"""Notice when an ordinary napari layer has new voxels or a new place."""

from __future__ import annotations

from collections.abc import Callable

from qtpy.QtCore import QTimer

from chunkplan._viewer.napari_private import Layer, history_position
from chunkplan._viewer.placement import PLACEMENT


class Watch:
    def __init__(self, layer: Layer, on_change: Callable[[], None]) -> None:
        self._layer, self._history = layer, history_position(layer)
        # Labels announces a stroke before it has written it.
        self._soon = QTimer()
        self._soon.setSingleShot(True)
        self._soon.timeout.connect(on_change)
        events = layer.events
        events.set_data.connect(self._on_sliced)
        self._events = [getattr(events, n) for n in ("data", "paint", *PLACEMENT) if n in events]
        for event in self._events:
            event.connect(self._on_changed)

    def stop(self) -> None:
        self._soon.stop()
        self._soon.timeout.disconnect()
        self._layer.events.set_data.disconnect(self._on_sliced)
        for event in self._events:
            event.disconnect(self._on_changed)

    def _on_sliced(self) -> None:
        if history_position(self._layer) != self._history:
            self._on_changed()

    def _on_changed(self) -> None:
        self._history = history_position(self._layer)
        self._soon.start(0)
