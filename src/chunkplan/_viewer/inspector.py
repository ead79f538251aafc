"""Keep a view's snapshot, overlay and layers up to date, a little in each frame."""

from __future__ import annotations

import contextlib
import gc
import time
from collections.abc import Callable
from dataclasses import replace
from typing import Any

from qtpy.QtCore import QObject, Qt, QTimer, Signal

from chunkplan._pipeline.pipeline import Pipeline
from chunkplan._viewer.napari_private import Layer, Viewer
from chunkplan._viewer.overlay.drawing import Canvas, Drawing, Painter
from chunkplan._viewer.overlay.layers import Overlay, VectorOverlay
from chunkplan._viewer.panes import Panes
from chunkplan._viewer.screen import TaskQueue
from chunkplan._viewer.snapshot import PlanOptions, PlanSnapshot, Run, take_snapshot

# --- Paces a view's work on the GUI thread, and stops when there is none.

_TICK_MILLISECONDS = 20
_SNAPSHOT_SECONDS = 0.15
# A snapshot of a large region is slow, and holds the GIL. It gets at most one part in this many.
_SNAPSHOT_SHARE = 5


class RefreshTimer(QObject):
    """Once woken, it ticks until `tick` says that all is shown and a last snapshot has landed.

    `start_snapshot` is given a function to call with its result, always from the same thread.
    """

    surveyed = Signal(object)
    _woke = Signal()
    _delivered = Signal(object, float)

    def __init__(
        self,
        tick: Callable[[], bool],
        start_snapshot: Callable[[Callable[[PlanSnapshot | None], None]], None],
    ) -> None:
        super().__init__()
        self.is_ticking = False
        self._handlers: tuple[Callable[[], bool], Callable[..., None]] | None = tick, start_snapshot
        self._is_surveying = self._wants_snapshot = False
        self._is_woken = self._answers_waking = False
        self._surveyed_at = self._rests_until = self._thread_seconds = 0.0
        self._timer = QTimer(self)
        self._timer.setInterval(_TICK_MILLISECONDS)
        self._timer.timeout.connect(self._beat)
        self._woke.connect(self._start, Qt.ConnectionType.QueuedConnection)
        self._delivered.connect(self._on_delivery, Qt.ConnectionType.QueuedConnection)

    @property
    def is_awake(self) -> bool:
        """Whether the latest snapshot is older than the latest `wake`."""
        return self._is_woken or self._answers_waking

    def wake(self) -> None:
        """Any thread may call this, as often as it likes."""
        self._is_woken = True
        self.nudge()

    def nudge(self) -> None:
        """Like `wake`, for work that the view does not wait for."""
        self._wants_snapshot = True
        if not self.is_ticking and self._handlers is not None:
            self.is_ticking = True
            # Qt may have gone down before the last worker has.
            with contextlib.suppress(RuntimeError):
                self._woke.emit()

    def snapshot_now(self) -> None:
        """For what the user has just asked to see."""
        self._surveyed_at = self._rests_until = 0.0
        self.wake()

    def stop(self) -> None:
        self._handlers = None

    def _start(self) -> None:
        self._timer.start()

    def _beat(self) -> None:
        if self._handlers is None:
            self._timer.stop()
            return
        is_done = self._handlers[0]()
        now = time.monotonic()
        if self._is_surveying or self._handlers is None:
            return
        if is_done and not self._wants_snapshot:
            self._timer.stop()
            self.is_ticking = False
            if self._wants_snapshot:
                self.nudge()
        elif now >= max(self._surveyed_at + _SNAPSHOT_SECONDS, self._rests_until):
            self._is_surveying = True
            self._wants_snapshot = False
            self._surveyed_at = now
            self._answers_waking = self._is_woken or not is_done
            self._is_woken = False
            self._handlers[1](self._deliver)

    def _deliver(self, snapshot: PlanSnapshot | None) -> None:
        with contextlib.suppress(RuntimeError):
            self._delivered.emit(snapshot, time.thread_time())

    def _on_delivery(self, snapshot: PlanSnapshot | None, thread_seconds: float) -> None:
        took = thread_seconds - self._thread_seconds
        self._thread_seconds = thread_seconds
        self._rests_until = time.monotonic() + took * (_SNAPSHOT_SHARE - 1)
        self._is_surveying = self._answers_waking = False
        if self._handlers is not None and snapshot is not None:
            self.surveyed.emit(snapshot)


# --- What a view says about its work: surveys, and the overlay and arrows that are drawn from them.


class Inspector:
    def __init__(
        self, viewer: Viewer, panes: Panes, refresh_timer: RefreshTimer, pipeline: Pipeline
    ) -> None:
        self.plan_options = PlanOptions()
        self.snapshot: PlanSnapshot | None = None
        self.run: Run | None = None
        """The latest, for the plan_options's region."""
        self.overlay: Overlay | None = None
        self.vectors: VectorOverlay | None = None
        self._viewer = viewer
        self._panes = panes
        self._refresh_timer = refresh_timer
        self._pipeline = pipeline
        self._painter = Painter()
        self._has_failed = False
        self._drawn: Drawing | None = None
        # Not the screen's, whose claims must not wait for a snapshot.
        self._tasks = TaskQueue("chunkplan-snapshot")
        refresh_timer.surveyed.connect(self._on_snapshot)

    @property
    def companions(self) -> list[Overlay | VectorOverlay]:
        return [each for each in (self.overlay, self.vectors) if each is not None]

    @property
    def depths(self) -> dict[int, int]:
        """Of the view, on each axis that is not displayed."""
        live = self._panes.shown[0]
        count = len(self._pipeline.info().shape)
        shape = (1,) * count if (target := live.screen.target) is None else target.frame.box.shape
        return {axis: side for axis, side in enumerate(shape) if axis not in live.axes}

    def look(self, **changes: Any) -> None:
        """Change fields of the plan_options."""
        old = self.plan_options
        self.plan_options = replace(self.plan_options, **changes)
        if self.plan_options.region != old.region:
            self.stop_run("")
            self.run = None
        self._refresh_timer.snapshot_now()

    def follow(self, pipeline: Pipeline) -> None:
        old = self._pipeline
        self._pipeline = pipeline
        name = self.plan_options.stage_name
        region = self.plan_options.region
        if region and (
            old.info().shape != pipeline.info().shape or region.level >= pipeline.num_levels
        ):
            region = None
        if pipeline.node.lineage != old.node.lineage:
            self.stop_run("the pipeline was edited")
            if self.run is not None and self.run.stopped is None:
                self.run = None
        is_there = name in pipeline.node.names.values()
        self.snapshot = self.snapshot and replace(self.snapshot, drawing=self._drawn, painted=None)
        self.look(stage_name=name if is_there else None, region=region, selected=None)

    def start_run(self) -> None:
        if (region := self.plan_options.region) is not None:
            self.stop_run("")
            pipeline = self._pipeline
            stage = region.stage(pipeline, self.depths)
            box = region.at_level(pipeline)
            self.run = Run(pipeline.engine.backend, stage, box, self._refresh_timer.nudge)
            self._tasks.run(self.run.catch_up)

    def stop_run(self, why: str) -> None:
        if self.run is not None:
            self.run.stop(why)
            self._tasks.run(self.run.catch_up)

    def set_overlay(self, is_shown: bool) -> None:
        old = self.overlay
        anchor = self._panes.anchor
        if is_shown != (old is not None):
            self.overlay = self._drawn = None
            self.snapshot = self.snapshot and replace(self.snapshot, drawing=None, painted=None)
            if old is not None:
                old.remove()
            else:
                self.overlay = Overlay(self._viewer, anchor.layer, anchor.kept, self._title)
                self._bring_to_front(self.overlay.layer)
            self._refresh_timer.wake()

    def set_vectors(self, is_shown: bool) -> None:
        old = self.vectors
        anchor = self._panes.anchor
        if is_shown != (old is not None):
            self.vectors = None
            if old is not None:
                old.remove()
            else:
                self.vectors = VectorOverlay(self._viewer, anchor.layer, anchor.kept, self._title)
                self._bring_to_front(self.vectors.layer)
            self._refresh_timer.wake()

    def follow_anchor(self) -> None:
        for each in self.companions:
            if each.image is not (layer := self._panes.anchor.layer):
                each.image = layer
                each.follow_image()

    def follow_name(self) -> None:
        for each in self.companions:
            each.retitle(self._title)

    @property
    def _title(self) -> str:
        return self._panes.title(self._pipeline)

    @property
    def is_behind(self) -> bool:
        """Whether the latest snapshot has a drawing that is not on the canvas yet."""
        if self.overlay is None or self.snapshot is None or self.snapshot.drawing is self._drawn:
            return False
        drawing = self.snapshot.drawing
        return drawing is None or drawing.scene.sheet.axes == self._panes.shown[0].axes

    def catch_up(self) -> None:
        if self.is_behind and self.overlay is not None and self.snapshot is not None:
            self._drawn = self.snapshot.drawing
            self.overlay.draw(self._drawn)

    def wipe(self) -> None:
        """What is drawn is for other axes."""
        if self.overlay is not None and self._drawn is not None:
            self._drawn = None
            self.overlay.draw(None)
        if self.vectors is not None:
            self.vectors.draw(None)

    def start_snapshot(self, deliver: Callable[[PlanSnapshot | None], None]) -> None:
        shown = self._panes.shown
        canvas = None
        if self.overlay is not None and shown[0].layer.visible:
            canvas = Canvas(shown[0].axes, shown[0].voxels_per_pixel)
        screens = [each.screen for each in shown]
        arguments = screens, self._pipeline, self.plan_options, self.depths, canvas, self._painter

        def task() -> None:
            snapshot = None
            try:
                snapshot = take_snapshot(*arguments)
            except Exception as error:
                # Told once: telling wakes the view, and so starts another snapshot.
                if not self._has_failed:
                    self._has_failed = True
                    screens[0].fail(error)
            deliver(snapshot)

        self._tasks.run(task)

    def close(self) -> None:
        self.stop_run("")
        self._tasks.close()
        self.overlay = self.vectors = self.snapshot = self.run = None
        self.plan_options = PlanOptions()

    def _bring_to_front(self, layer: Layer) -> None:
        """Of the view's other channels."""
        listed = self._viewer.layers
        top = max(listed.index(each.layer) for each in self._panes.all)
        if top > listed.index(layer):
            listed.move(listed.index(layer), top + 1)

    def _on_snapshot(self, snapshot: PlanSnapshot) -> None:
        if snapshot.pipeline is not self._pipeline:
            return
        self.snapshot = snapshot
        live = self._panes.shown[0]
        if self.vectors is not None:
            fits = snapshot.quiver is not None and snapshot.quiver.axes == live.axes
            self.vectors.draw(snapshot.quiver if fits and live.layer.visible else None)
        if self.overlay is not None and self.overlay.is_recolouring(snapshot.drawing):
            self.catch_up()


# --- Put off Python's full garbage collections until the user rests.
#
# One goes through all of napari's objects, and stops every thread for about 0.2 s. Collections of
# young objects carry on.

_REST_SECONDS = 3.0
_COLLECT_EVERY_SECONDS = 60.0
_LONGEST_SECONDS = 300.0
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


# --- Bring a view's layers and overlay up to date, a little in each frame.

# A hidden window never draws, so a camera move is not waited for past this.
_DRAW_SECONDS = 0.25
# A slice, a refresh and a move of the overlay each take much of a frame, so they take turns.
_FRAME_SECONDS = 0.05
_OVERDUE_SECONDS = 0.5


class Redraws:
    def __init__(self, panes: Panes, inspector: Inspector) -> None:
        self._panes = panes
        self._inspector = inspector
        self._moved_at = self._redrawn_at = self._up_to_date_at = 0.0

    def camera_moved(self) -> None:
        self._moved_at = time.monotonic()
        for each in self._panes.all:
            each.has_moved = True

    def catch_up(self, pipeline: Pipeline) -> None:
        panes = self._panes
        inspector = self._inspector
        inspector.follow_anchor()
        lead = panes.shown[0]
        now = time.monotonic()
        busy_at = max(self._redrawn_at, *(each.screen.sliced_at for each in panes.all))
        if now - max(busy_at, self._moved_at) < _DRAW_SECONDS:
            put_off_full_collections()
        is_calm = now - busy_at > _FRAME_SECONDS
        if not inspector.is_behind:
            self._up_to_date_at = now
        elif is_calm or now - self._up_to_date_at > _OVERDUE_SECONDS:
            inspector.catch_up()
            self._redrawn_at = time.monotonic()
            is_calm = False
        for each in panes.all:
            if now - self._moved_at > _DRAW_SECONDS:
                each.has_moved = False
            each.want_arrows(inspector.vectors is not None and each is lead)
            each.catch_up(pipeline, is_calm=is_calm)
