"""Notice when an ordinary napari layer has new voxels or a new place."""

from __future__ import annotations

import functools
import time
from collections.abc import Callable

import numpy as np
from qtpy.QtCore import QTimer

from chunkplan._digest import array_summary
from chunkplan._viewer.napari_private import Layer, history_position
from chunkplan._viewer.placement import PLACEMENT
from chunkplan._viewer.widgets.background import in_background

_MIN_REST_SECONDS = 0.5
# Hashing an array takes at most this share of one core.
_MAX_HASHING_SHARE = 0.02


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
        # napari does not announce a write into an array, so that is hashed now and then.
        self._hash: object = None
        self._is_hashing = self._is_hash_outdated = self._is_stopped = False
        self._rest = QTimer()
        self._rest.setSingleShot(True)
        self._rest.timeout.connect(self._start_hashing)
        self._start_hashing()

    def stop(self) -> None:
        self._is_stopped = True
        self._rest.stop()
        self._rest.timeout.disconnect()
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
        # What has been announced need not be found again.
        self._hash = None
        self._is_hash_outdated = self._is_hashing
        self._rest.start(0)

    def _start_hashing(self) -> None:
        data = self._layer.data[0] if self._layer.multiscale else self._layer.data
        if type(data) is np.ndarray and not self._is_hashing:
            self._is_hashing = True
            on_done = functools.partial(self._on_hashed, time.monotonic())
            in_background(self._rest, functools.partial(array_summary, data), on_done)

    def _on_hashed(self, started: float, found: object) -> None:
        self._is_hashing = False
        if self._is_stopped or isinstance(found, Exception):
            return
        if self._is_hash_outdated:
            self._is_hash_outdated = False
            self._start_hashing()
            return
        if self._hash not in (None, found):
            self._soon.start(0)
        self._hash = found
        seconds = max((time.monotonic() - started) / _MAX_HASHING_SHARE, _MIN_REST_SECONDS)
        self._rest.start(round(1000 * seconds))
