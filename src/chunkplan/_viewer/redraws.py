"""Bring a view's layers and overlay up to date, a little in each frame."""

from __future__ import annotations

import time

from chunkplan._pipeline.pipeline import Pipeline
from chunkplan._viewer.collector import put_off_full_collections
from chunkplan._viewer.inspector import Inspector
from chunkplan._viewer.panes import Panes

# A hidden window never draws, so a camera move is not waited for past this.
_DRAW_SECONDS = 0.25
# A slice, a refresh and a move of the overlay each take much of a frame, so they take turns.
_FRAME_SECONDS, _OVERDUE_SECONDS = 0.05, 0.5


class Redraws:
    def __init__(self, panes: Panes, inspector: Inspector) -> None:
        self._panes, self._inspector = panes, inspector
        self._moved_at = self._redrawn_at = self._up_to_date_at = 0.0

    def camera_moved(self) -> None:
        self._moved_at = time.monotonic()
        for each in self._panes.all:
            each.has_moved = True

    def catch_up(self, pipeline: Pipeline) -> None:
        panes, inspector = self._panes, self._inspector
        inspector.follow_anchor()
        lead, now = panes.shown[0], time.monotonic()
        busy_at = max(self._redrawn_at, *(each.screen.sliced_at for each in panes.all))
        if now - max(busy_at, self._moved_at) < _DRAW_SECONDS:
            put_off_full_collections()
        is_calm = now - busy_at > _FRAME_SECONDS
        if not inspector.is_behind:
            self._up_to_date_at = now
        elif is_calm or now - self._up_to_date_at > _OVERDUE_SECONDS:
            inspector.catch_up()
            self._redrawn_at, is_calm = time.monotonic(), False
        for each in panes.all:
            if now - self._moved_at > _DRAW_SECONDS:
                each.has_moved = False
            each.want_arrows(inspector.vectors is not None and each is lead)
            each.catch_up(pipeline, is_calm=is_calm)
