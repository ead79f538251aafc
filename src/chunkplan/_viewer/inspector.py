"""Keep a view's layers, snapshot and overlay up to date, a little in each frame.

A `RefreshTimer` ticks while there is news. Each tick has `Redraws` update the layers, and now and
then the `Inspector` takes a snapshot on its own thread, which the overlay and the tabs then show.
"""

from __future__ import annotations

import contextlib
import threading
import time
from collections.abc import Callable
from typing import Any, NamedTuple, TypeVar

from qtpy.QtCore import QObject, Qt, QTimer, Signal

from chunkplan._errors import describe
from chunkplan._grid import Box
from chunkplan._pipeline.backend import Claim, Outcome, Tier, claim_on_box
from chunkplan._pipeline.pipeline import Pipeline
from chunkplan._viewer.live_layers import LiveLayers
from chunkplan._viewer.napari_private import Viewer
from chunkplan._viewer.overlay.colouring import Canvas
from chunkplan._viewer.overlay.layers import Overlay, VectorOverlay, remove
from chunkplan._viewer.screen import TaskQueue
from chunkplan._viewer.snapshot import PlanOptions, PlanSnapshot, Sampler, StageBoxes, stage_names

_TICK_MILLISECONDS = 20
_SNAPSHOT_SECONDS = 0.15
# A snapshot of a large region is slow, and holds the GIL. The next waits this many times as long.
_REST_FACTOR = 4
# A hidden window never draws, so a camera move is not waited for past this.
_DRAW_SECONDS = 0.25
# A slice, a refresh and a move of the overlay each take much of a frame, so they take turns.
_FRAME_SECONDS = 0.05
_OVERDUE_SECONDS = 0.5

_Deliver = Callable[[PlanSnapshot | None], None]
_Companion = TypeVar("_Companion", Overlay, VectorOverlay)


class Inspector:
    """What one view shows of its plan: the user's options, the latest snapshot and the overlays."""

    def __init__(
        self,
        viewer: Viewer,
        live_layers: LiveLayers,
        refresh_timer: RefreshTimer,
        pipeline: Pipeline,
    ) -> None:
        self.plan_options = PlanOptions()
        self.snapshot: PlanSnapshot | None = None
        self.overlay: Overlay | None = None
        self.vectors: VectorOverlay | None = None
        self._viewer = viewer
        self._live_layers = live_layers
        self._refresh_timer = refresh_timer
        self._pipeline = pipeline
        self._sampler = Sampler()
        self._run: _Run | None = None
        self._has_failed = False
        # The screens have their own queues, since their claims must not wait for a snapshot.
        self._tasks = TaskQueue("chunkplan-snapshot")
        refresh_timer.snapshot_taken.connect(self._on_snapshot)

    def set_options(self, **changes: Any) -> None:
        """Change fields of `plan_options`, and take a snapshot soon."""
        old = self.plan_options
        self.plan_options = old._replace(**changes)
        if self.plan_options.region != old.region:
            self.stop_run("")
            self._run = None
        self._refresh_timer.snapshot_now()

    def follow(self, pipeline: Pipeline) -> None:
        """Inspect another pipeline, and keep the options that still apply to it."""
        old = self._pipeline
        self._pipeline = pipeline
        name, _, region, _ = self.plan_options
        is_resized = old.info().shape != pipeline.info().shape
        if region and (is_resized or region.level >= pipeline.num_levels):
            region = None
        if name not in stage_names(pipeline).values():
            name = None
        if pipeline.node.lineage != old.node.lineage:
            self.stop_run("the pipeline was edited")
            if (run := self.run) is not None and run.stopped is None:
                self._run = None
        self._forget_drawing()
        self.set_options(stage_name=name, region=region, selected=None)

    def close(self) -> None:
        self.stop_run("")
        self._tasks.close()
        self.overlay = self.vectors = self.snapshot = self._run = None
        self.plan_options = PlanOptions()

    # Snapshots

    def start_snapshot(self, deliver: _Deliver) -> None:
        """Take a snapshot on another thread, and call `deliver` there with it, or with None."""
        shown = self._live_layers.shown
        canvas = None
        if self.overlay is not None and shown[0].layer.visible:
            canvas = Canvas(shown[0].axes, shown[0].voxels_per_pixel)
        screens = [each.screen for each in shown]
        arguments = screens, self._pipeline, self.plan_options, self._depths(), canvas

        def task() -> None:
            snapshot = None
            try:
                snapshot = self._sampler.snapshot(*arguments)
            except Exception as error:
                # It is told once, since telling wakes the view and so starts another snapshot.
                if not self._has_failed:
                    self._has_failed = True
                    screens[0].fail(error)
            deliver(snapshot)

        self._tasks.run(task)

    def _depths(self) -> dict[int, int]:
        """Return the view's depth, in voxels, on each axis that is not displayed."""
        live = self._live_layers.shown[0]
        count = len(self._pipeline.info().shape)
        shape = (1,) * count if (target := live.screen.viewport) is None else target.frame.box.shape
        return {axis: side for axis, side in enumerate(shape) if axis not in live.axes}

    def _on_snapshot(self, snapshot: PlanSnapshot) -> None:
        if snapshot.pipeline is not self._pipeline:
            return
        self.snapshot = snapshot
        live = self._live_layers.shown[0]
        if self.vectors is not None:
            fits = snapshot.quiver is not None and snapshot.quiver.axes == live.axes
            self.vectors.draw(snapshot.quiver if fits and live.layer.visible else None)
        if self.overlay is not None and self.overlay.only_recolours(snapshot.drawing):
            self.draw_overlay()

    # Computing the options' region

    @property
    def run(self) -> RunProgress | None:
        """The progress of the latest run over the options' region, if there has been one."""
        return None if self._run is None else self._run.progress

    def start_run(self) -> None:
        if (region := self.plan_options.region) is not None:
            self.stop_run("")
            self._run = _Run(region.read(self._pipeline, self._depths()), self._refresh_timer.nudge)
            self._tasks.run(self._run.claim)

    def stop_run(self, reason: str) -> None:
        if self._run is not None:
            self._run.stop(reason)
            self._tasks.run(self._run.release)

    # The layers over the image

    @property
    def companions(self) -> list[Overlay | VectorOverlay]:
        return [each for each in (self.overlay, self.vectors) if each is not None]

    @property
    def is_behind(self) -> bool:
        """Whether the latest snapshot has a drawing that is not on the canvas yet."""
        if self.overlay is None or self.snapshot is None:
            return False
        drawing = self.snapshot.drawing
        fits = drawing is None or drawing.scene.area.axes == self._live_layers.shown[0].axes
        return fits and drawing is not self.overlay.drawing

    def set_overlay(self, is_shown: bool) -> None:
        old = self.overlay
        if is_shown != (old is not None):
            self.overlay = None
            self._forget_drawing()
            self.overlay = self._toggle(Overlay, old)

    def set_vectors(self, is_shown: bool) -> None:
        old = self.vectors
        if is_shown != (old is not None):
            self.vectors = None
            self.vectors = self._toggle(VectorOverlay, old)

    def draw_overlay(self) -> None:
        if self.is_behind and self.overlay is not None and self.snapshot is not None:
            self.overlay.draw(self.snapshot.drawing)

    def wipe(self) -> None:
        """Clear the overlays, which were drawn for other axes."""
        if self.overlay is not None and self.overlay.drawing is not None:
            self.overlay.draw(None)
        if self.vectors is not None:
            self.vectors.draw(None)

    def follow_anchor(self) -> None:
        for each in self.companions:
            if each.image is not (layer := self._live_layers.anchor.layer):
                each.image = layer
                each.follow_image()

    def follow_name(self) -> None:
        for each in self.companions:
            each.retitle(self._live_layers.title(self._pipeline))

    def _toggle(self, cls: type[_Companion], old: _Companion | None) -> _Companion | None:
        """Remove the `old` layer, or else add one in front of all of the view's channels.

        The caller lets go of `old` first, or the view would take its removal for the user's.
        """
        self._refresh_timer.wake()
        if old is not None:
            remove(self._viewer, old.layer)
            return None
        anchor = self._live_layers.anchor
        new = cls(
            self._viewer,
            anchor.layer,
            anchor.pipeline_axes,
            self._live_layers.title(self._pipeline),
        )
        listed = self._viewer.layers
        top = max(listed.index(each.layer) for each in self._live_layers.all)
        if top > listed.index(new.layer):
            listed.move(listed.index(new.layer), top + 1)
        return new

    def _forget_drawing(self) -> None:
        """Keep the snapshot's drawing off the canvas, and its chunks from being picked."""
        if self.snapshot is not None:
            drawn = None if self.overlay is None else self.overlay.drawing
            self.snapshot = self.snapshot._replace(drawing=drawn, painted=None)


class RunProgress(NamedTuple):
    """How far the computing of a region has got, in chunks."""

    total: int
    finished: int = 0
    """Those that failed are included."""
    failed: int = 0
    error: str | None = None
    """The error of the first chunk that failed."""
    stopped: str | None = None
    """Why the run ended early."""

    @property
    def is_under_way(self) -> bool:
        return self.stopped is None and self.finished < self.total

    @property
    def can_be_retried(self) -> bool:
        return self.stopped is None and self.failed > 0


class _Run:
    """Computes a box into the cache, behind all that is on screen.

    `claim` and `release` take the scheduler's lock, so the GUI thread leaves them to another.
    """

    def __init__(self, read: StageBoxes, on_progress: Callable[[], None]) -> None:
        self.progress = RunProgress(read.stage.covering(read.box).size)
        self._read = read
        self._on_progress = on_progress
        self._lock = threading.Lock()
        self._claims: list[Claim] = []

    def claim(self) -> None:
        if self.progress.is_under_way:
            self._claims = [claim_on_box(self._read.stage, self._read.box, Tier.BACKGROUND, self)]
            try:
                self._read.pipeline.engine.backend.claim(self._claims)
            except Exception as error:
                self.abort(error)
        self._on_progress()

    def release(self) -> None:
        self._read.pipeline.engine.backend.release(self._claims)
        self._claims = []
        self._on_progress()

    def stop(self, reason: str) -> None:
        with self._lock:
            if self.progress.is_under_way:
                self.progress = self.progress._replace(stopped=reason)

    def receive(self, span: Box, outcome: Outcome) -> None:
        with self._lock:
            total, finished, failed, error, stopped = self.progress
            if isinstance(outcome, BaseException):
                failed += span.size
                error = error or describe(outcome)
            self.progress = RunProgress(total, finished + span.size, failed, error, stopped)
        self._on_progress()

    def abort(self, error: BaseException) -> None:
        self._claims = []
        self.stop(describe(error))
        self._on_progress()


class RefreshTimer(QObject):
    """Once woken, it ticks until `tick` returns that all is shown and a last snapshot has landed.

    `start_snapshot` is given a function to call with its result, always from the same thread.
    """

    snapshot_taken = Signal(object)
    _woken = Signal()
    _delivered = Signal(object, float)

    def __init__(self, tick: Callable[[], bool], start_snapshot: Callable[[_Deliver], None]):
        super().__init__()
        self.is_ticking = False
        self._handlers: tuple[Callable[[], bool], Callable[..., None]] | None = tick, start_snapshot
        self._wants_snapshot = False
        self._is_taking_snapshot = False
        self._has_news = False
        """Whether `wake` has been called since the latest snapshot began."""
        self._snapshot_has_news = False
        """Whether the view waits for the snapshot that is being taken."""
        self._next_snapshot_at = 0.0
        self._rests_until = 0.0
        self._thread_seconds = 0.0
        self._timer = QTimer(self)
        self._timer.setInterval(_TICK_MILLISECONDS)
        self._timer.timeout.connect(self._on_tick)
        self._woken.connect(self._start, Qt.ConnectionType.QueuedConnection)
        self._delivered.connect(self._on_delivery, Qt.ConnectionType.QueuedConnection)

    @property
    def is_awake(self) -> bool:
        """Whether the latest snapshot is older than the latest `wake`."""
        return self._has_news or self._snapshot_has_news

    def wake(self) -> None:
        """Start to tick. Any thread may call this, as often as it likes."""
        self._has_news = True
        self.nudge()

    def nudge(self) -> None:
        """Start to tick, for work that the view does not wait for."""
        self._wants_snapshot = True
        if not self.is_ticking and self._handlers is not None:
            self.is_ticking = True
            # Qt may have gone down before the last worker has.
            with contextlib.suppress(RuntimeError):
                self._woken.emit()

    def snapshot_now(self) -> None:
        """Take a snapshot at the next tick, for what the user has just asked to see."""
        self._next_snapshot_at = self._rests_until = 0.0
        self.wake()

    def stop(self) -> None:
        self._handlers = None

    def _start(self) -> None:
        self._timer.start()

    def _on_tick(self) -> None:
        if self._handlers is None:
            self._timer.stop()
            return
        tick, start_snapshot = self._handlers
        is_done = tick()
        now = time.monotonic()
        if self._is_taking_snapshot or self._handlers is None:
            return
        if is_done and not self._wants_snapshot:
            self._timer.stop()
            self.is_ticking = False
            # Another thread may have nudged just before that.
            if self._wants_snapshot:
                self.nudge()
        elif now >= max(self._next_snapshot_at, self._rests_until):
            self._is_taking_snapshot = True
            self._wants_snapshot = False
            self._next_snapshot_at = now + _SNAPSHOT_SECONDS
            self._snapshot_has_news = self._has_news or not is_done
            self._has_news = False
            start_snapshot(self._deliver)

    def _deliver(self, snapshot: PlanSnapshot | None) -> None:
        with contextlib.suppress(RuntimeError):
            self._delivered.emit(snapshot, time.thread_time())

    def _on_delivery(self, snapshot: PlanSnapshot | None, thread_seconds: float) -> None:
        seconds = thread_seconds - self._thread_seconds
        self._thread_seconds = thread_seconds
        self._rests_until = time.monotonic() + seconds * _REST_FACTOR
        self._is_taking_snapshot = self._snapshot_has_news = False
        if self._handlers is not None and snapshot is not None:
            self.snapshot_taken.emit(snapshot)


class Redraws:
    """Gives a view's layers and its overlay their turns to be redrawn, one in a frame."""

    def __init__(self, live_layers: LiveLayers, inspector: Inspector) -> None:
        self._live_layers = live_layers
        self._inspector = inspector
        self._moved_at = 0.0
        self._redrawn_at = 0.0
        self._up_to_date_at = 0.0

    def camera_moved(self) -> None:
        self._moved_at = time.monotonic()
        for each in self._live_layers.all:
            each.has_moved = True

    def catch_up(self, pipeline: Pipeline) -> None:
        live_layers = self._live_layers
        inspector = self._inspector
        inspector.follow_anchor()
        lead = live_layers.shown[0]
        now = time.monotonic()
        busy_at = max(self._redrawn_at, *(each.screen.sliced_at for each in live_layers.all))
        is_calm = now - busy_at > _FRAME_SECONDS
        if not inspector.is_behind:
            self._up_to_date_at = now
        elif is_calm or now - self._up_to_date_at > _OVERDUE_SECONDS:
            inspector.draw_overlay()
            self._redrawn_at = time.monotonic()
            is_calm = False
        for each in live_layers.all:
            if now - self._moved_at > _DRAW_SECONDS:
                each.has_moved = False
            each.screen.want_arrows(inspector.vectors is not None and each is lead)
            each.catch_up(pipeline, is_calm=is_calm)
