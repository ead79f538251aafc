"""Show the spots of a pipeline that ends in `LocalMaxima` as points.

A coarse level would lose single voxels, so the view is searched at full resolution, from its centre
outwards. A zoomed-out search stops to ask when it proves costly, as a costly view does.
"""

from __future__ import annotations

import threading
import time
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray
from qtpy.QtCore import QTimer

from chunkplan._graph.stage import Stage
from chunkplan._grid import Box, Index
from chunkplan._grid.box import intersect, points
from chunkplan._kernels.cache import is_compiling
from chunkplan._pipeline.backend import Backend, Claim, Outcome, Tier, claim_on_chunks
from chunkplan._pipeline.pipeline import Pipeline
from chunkplan._viewer.frame import ASK_AFTER_SECONDS
from chunkplan._viewer.live_layers import LiveLayer, LiveLayers
from chunkplan._viewer.markers import (
    PLAIN,
    REST_SECONDS,
    Dots,
    DotsLayer,
    is_quick,
    thinned,
    thinning_note,
)
from chunkplan._viewer.napari_private import Viewer
from chunkplan._viewer.notices import ask, badge_of
from chunkplan._viewer.screen import TaskQueue
from chunkplan._viewer.sight import Sight, Site
from chunkplan._wording import duration_text
from chunkplan.ops import LocalMaxima

# Past either limit, a search does not cover all of the view.
_MAX_CHUNKS = 2**16
_MAX_SPOTS = 2**22
_REDRAW_SECONDS = 0.25


def ends_in_spots(pipeline: Pipeline) -> bool:
    last = pipeline.node.ops[-1:]
    return bool(last) and isinstance(last[0], LocalMaxima)


class Spots:
    """The points of one view, with a layer for each channel. No method waits."""

    def __init__(self, viewer: Viewer, live_layers: LiveLayers, wake: Callable[[], None]) -> None:
        self.notes: list[str] = []
        self._viewer = viewer
        self._live_layers = live_layers
        self._wake = wake
        self._channels: dict[LiveLayer, _Channel] = {}
        self._has_caught_up = True
        self._lineage = ""
        self._confirmed = ""
        """The lineage that the user has agreed to search at any cost."""
        self._asked = ""

    @property
    def layers(self) -> list[Any]:
        return [each.dots.layer for each in self._channels.values() if each.dots.layer is not None]

    @property
    def is_done(self) -> bool:
        return self._has_caught_up and all(each.loaded for each in self.layers)

    @property
    def question(self) -> str | None:
        """Why a costly search has stopped, and waits for `confirm`."""
        return next(filter(None, (each.question for each in self._channels.values())), None)

    def confirm(self, lineage: str | None = None) -> None:
        self._confirmed = lineage or self._lineage
        self._wake()

    def catch_up(self, pipeline: Pipeline) -> bool:
        """Follow the view, and draw what has been found. Return False if there is more to come."""
        wanted = self._live_layers.whole if ends_in_spots(pipeline) else []
        self._lineage = pipeline.node.lineage
        for live in [each for each in self._channels if each not in wanted]:
            gone = self._channels.pop(live)
            gone.close()
            gone.dots.remove()
        is_done = True
        for live in wanted:
            if live not in self._channels:
                site = Site.of_live(self._viewer, self._live_layers, live, pipeline.info())
                self._channels[live] = _Channel(site, live, self._wake)
            shown = (each for each in self._live_layers.shown if each.channel == live.channel)
            lead = next(shown, live)
            is_done &= self._channels[live].catch_up(
                pipeline, lead, self._confirmed == self._lineage
            )
        self._show_notes([note for each in self._channels.values() for note in each.notes])
        is_view_asking = any(each.screen.question for each in wanted)
        if (question := self.question) and not is_view_asking and self._asked != self._lineage:
            self._asked = self._lineage
            ask(f"{wanted[0].layer.name}: {question}", "Compute", self.confirm, self._lineage)
        self._has_caught_up = is_done
        return is_done

    def close(self, *, has_window: bool) -> None:
        for each in self._channels.values():
            each.close()
            if has_window:
                # The list may be in the middle of removing several layers, this one among them.
                QTimer.singleShot(0, lambda dots=each.dots: dots.remove())
        self._channels = {}
        if has_window:
            self._show_notes([])

    def _show_notes(self, notes: list[str]) -> None:
        if notes != self.notes and (badge := badge_of(self._viewer)) is not None:
            self.notes = notes
            badge.set_notes(self, notes)


class _Target(NamedTuple):
    """What is to be searched."""

    pipeline: Pipeline
    box: Box
    may_ask: bool
    attempt: object
    """It differs when the view computes its chunks anew."""


class _Found(NamedTuple):
    target: _Target
    dots: Dots
    share_searched: float
    is_over: bool
    question: str | None = None


class _Channel:
    """The points of one layer. Its search runs on a thread of its own."""

    def __init__(self, site: Site, live: LiveLayer, wake: Callable[[], None]) -> None:
        self.dots = DotsLayer(site, "spots")
        self._channel = live.channel
        self._wake = wake
        self._search = _Search(wake)
        self._tasks = TaskQueue("chunkplan-spots", live.screen.fail)
        self._target: _Target | None = None
        self._found: _Found | None = None
        self._is_gathering = False
        self._gathered_at = 0.0
        self._moved_at = 0.0

    @property
    def question(self) -> str | None:
        found = self._found
        return found.question if found is not None and found.target == self._target else None

    @property
    def notes(self) -> list[str]:
        if (found := self._found) is None or self._target is None:
            return []
        notes = [thinning_note(found.dots, "spots")]
        if found.share_searched < 1:
            notes.append(f"Spots: {int(100 * found.share_searched)}% of the view searched")
        return list(filter(None, notes))

    def catch_up(self, pipeline: Pipeline, lead: LiveLayer, is_confirmed: bool) -> bool:
        target = self._target_for(pipeline, lead, is_confirmed)
        now = time.monotonic()
        if target != self._target:
            self._target = target
            self._moved_at = now
            self._tasks.run(lambda: self._search.start(target))
        if target is None:
            self._found = None
            self.dots.draw(None)
            return True
        found = self._found
        is_current = found is not None and found.target == target
        if found is not None and not is_quick(found.dots) and now - self._moved_at < REST_SECONDS:
            return False
        if found is not None and found.target.pipeline is pipeline:
            self.dots.draw(found.dots)
            if self.dots.layer is not None:
                # Connecting it again does nothing.
                self.dots.layer.events.visible.connect(self._on_visible)
        if found is not None and is_current and found.is_over:
            return True
        is_due = now - self._gathered_at > _REDRAW_SECONDS or self._search.has_ended(target)
        if is_due and not self._is_gathering:
            self._is_gathering = True
            self._gathered_at = now
            self._tasks.run(self._gather)
        # Nothing moves in a pause, and resuming wakes the view.
        is_paused = pipeline.engine.backend.settings.is_paused
        return (is_paused and is_current) or lead.screen.problem is not None

    def close(self) -> None:
        # Calls that are still running must not keep the view alive.
        self._wake = self._search.on_change = lambda: None
        self._tasks.run(lambda: self._search.start(None))
        self._tasks.close()

    def _target_for(
        self, pipeline: Pipeline, lead: LiveLayer, is_confirmed: bool
    ) -> _Target | None:
        viewport = lead.screen.viewport
        is_hidden = self.dots.layer is not None and not self.dots.layer.visible
        if viewport is None or not lead.layer.visible or is_hidden or self.dots.was_removed:
            return None
        sight = self.dots.site.sight()
        if self._channel is not None:
            sight = Sight({**sight.ends, "c": (self._channel, self._channel + 1)}, sight.displayed)
        if not (box := sight.box_in(pipeline.info())).size:
            return None
        frame = viewport.frame
        may_ask = frame.level > 0 and not is_confirmed
        return _Target(pipeline, box, may_ask, (frame.stage.key, frame.retries))

    def _on_visible(self) -> None:
        self._wake()

    def _gather(self) -> None:
        try:
            self._found = self._search.gather()
        finally:
            self._is_gathering = False
            self._wake()


class _Search:
    """Collects the spots of a box, chunk by chunk. One thread starts it and gathers from it."""

    def __init__(self, on_change: Callable[[], None]) -> None:
        self.on_change = on_change
        self._target: _Target | None = None
        self._stage: Stage | None = None
        self._claims: dict[Backend, list[Claim]] = {}
        self._started_at = 0.0
        self._claimed_chunks = 0
        self._lock = threading.Lock()
        self._spots: dict[Index, NDArray[np.uint32]] = {}
        """The flat indices of the spots in each chunk that has been searched."""
        self._awaited: set[Index] = set()

    def has_ended(self, target: _Target) -> bool:
        return self._target == target and not self._awaited

    def start(self, target: _Target | None) -> None:
        """Search another box. Chunks that it shares with the one before are not searched again."""
        old = self._claims
        self._claims = {}
        try:
            stage = None
            chunks: list[Index] = []
            if target is not None:
                stage, _ = target.pipeline.stage_for(0, target.box, provisional=True)
                chunks = list(points(_middle(stage.covering(target.box))))
            with self._lock:
                is_same = stage and self._stage and stage.key == self._stage.key
                known = self._spots if is_same else {}
                self._spots = {index: known[index] for index in chunks if index in known}
                missing = [index for index in chunks if index not in known]
                self._awaited = set(missing)
                self._stage = stage
                self._target = target
            self._started_at = time.monotonic()
            self._claimed_chunks = len(missing)
            if target is not None and stage is not None and missing:
                backend = target.pipeline.engine.backend
                new = [claim_on_chunks(stage, missing, target.box, Tier.SCREEN, _Sink(self, stage))]
                backend.claim(new, replacing=old.pop(backend, []))
                self._claims = {backend: new}
        finally:
            for backend, claims in old.items():
                backend.release(claims)

    def take(self, stage: Stage, span: Box, outcome: Outcome) -> None:
        """Note the spots of a region. A chunk that has failed stays unsearched."""
        box = stage.grid.span_box(span)
        found = {}
        if not isinstance(outcome, BaseException):
            for index, _, place in stage.grid.pieces(box, box):
                found[index] = np.flatnonzero(outcome[place]).astype(np.uint32)
        with self._lock:
            if self._stage is not None and stage.key == self._stage.key:
                self._spots |= {index: found[index] for index in found.keys() & self._awaited}
                self._awaited.difference_update(points(span))
            has_ended = not self._awaited
        if has_ended:
            self.on_change()

    def give_up(self) -> None:
        with self._lock:
            self._awaited = set()

    def gather(self) -> _Found | None:
        """Return the spots so far, and stop the search if it is too costly."""
        target = self._target
        stage = self._stage
        if target is None or stage is None:
            return None
        with self._lock:
            spots = dict(self._spots)
            awaited = len(self._awaited)
        question = self._question(target, awaited)
        is_stopped = question is not None or sum(map(len, spots.values())) > _MAX_SPOTS
        if is_stopped:
            self.give_up()
            for backend, claims in self._claims.items():
                backend.release(claims)
            self._claims = {}
        dots, searched_voxels = _dots_in(target.box, stage, spots)
        share = searched_voxels / target.box.size
        return _Found(target, dots, share, is_stopped or not awaited, question)

    def _question(self, target: _Target, awaited: int) -> str | None:
        now = time.monotonic()
        if is_compiling() or target.pipeline.engine.backend.settings.is_paused:
            self._started_at = now
            self._claimed_chunks = awaited
        seconds = now - self._started_at
        seconds_left = seconds * awaited / max(self._claimed_chunks - awaited, 1)
        if not target.may_ask or min(seconds, seconds_left) <= ASK_AFTER_SECONDS:
            return None
        return (
            "Only the middle of the view has been searched for spots. Zoom in, or press Compute: "
            f"the rest takes about {duration_text(seconds_left)}."
        )


class _Sink(NamedTuple):
    """Receives the chunks of one stage for a search, on a worker's thread."""

    search: _Search
    stage: Stage

    def receive(self, span: Box, outcome: Outcome) -> None:
        self.search.take(self.stage, span, outcome)

    def abort(self, error: BaseException) -> None:
        self.search.give_up()


def _middle(span: Box) -> Box:
    """Return a span, or as much of its middle as a search may hold."""
    start = list(span.start)
    stop = list(span.stop)
    while (span := Box(start, stop)).size > _MAX_CHUNKS:
        axis = int(np.argmax(span.shape))
        rim = max(span.shape[axis] // 8, 1)
        start[axis] += rim
        stop[axis] -= rim
    return span


def _dots_in(box: Box, stage: Stage, spots: dict[Index, NDArray[np.uint32]]) -> tuple[Dots, int]:
    """Return the spots that lie in a box, and the number of its voxels that have been searched."""
    voxels = [np.empty((len(box.shape), 0), np.int64)]
    searched_voxels = 0
    for index in sorted(spots):
        chunk = stage.grid.box(index)
        searched_voxels += intersect(chunk, box).size
        if len(spots[index]):
            voxels.append(
                (np.transpose(np.unravel_index(spots[index], chunk.shape)) + chunk.start).T
            )
    found = np.concatenate(voxels, axis=1).T
    found = found[((found >= box.start) & (found < box.stop)).all(axis=1)]
    shown = found[thinned(len(found))]
    positions = dict(zip(stage.axes, shown.T, strict=True))
    return Dots(positions, np.full(len(shown), PLAIN, np.uint8), len(found)), searched_voxels
