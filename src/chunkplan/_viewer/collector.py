"""Put off Python's full garbage collections until the user rests.

One goes through all of napari's objects, and stops every thread for about 0.2 s. Collections of
young objects carry on.
"""

from __future__ import annotations

import gc
import time

from qtpy.QtCore import QTimer

_REST_SECONDS = 3.0
_COLLECT_EVERY_SECONDS, _LONGEST_SECONDS = 60.0, 300.0
_NEVER = 2**30


class _Collector:
    def __init__(self) -> None:
        self._threshold: int | None = None
        """Python's own, while ours is in its place."""
        self._moved_at = self._collected_at = time.monotonic()
        self._since = 0.0

    def put_off(self) -> None:
        """On the GUI thread, whenever the view moves."""
        self._moved_at = time.monotonic()
        if self._threshold is None and gc.isenabled():
            young, middle, self._threshold = gc.get_threshold()
            gc.set_threshold(young, middle, _NEVER)
            self._since = self._moved_at
            self._look_again()

    def _look_again(self) -> None:
        QTimer.singleShot(round(1000 * _REST_SECONDS / 3), self._end_if_rested)

    def _end_if_rested(self) -> None:
        now = time.monotonic()
        if now - self._moved_at < _REST_SECONDS and now - self._since < _LONGEST_SECONDS:
            self._look_again()
            return
        young, middle, full = gc.get_threshold()
        if full == _NEVER and self._threshold is not None:
            gc.set_threshold(young, middle, self._threshold)
        self._threshold = None
        # Nothing is allocated at rest, so Python would not get to it.
        if now - self._collected_at >= _COLLECT_EVERY_SECONDS:
            self._collected_at = now
            gc.collect()


put_off_full_collections = _Collector().put_off
