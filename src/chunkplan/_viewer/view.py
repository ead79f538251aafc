"""A pipeline in a viewer: what `show` returns."""

from __future__ import annotations

import functools
import math
import time
import weakref
from collections.abc import Callable
from typing import Any

import napari
from qtpy.QtCore import QObject, QTimer, Signal
from qtpy.QtWidgets import QApplication

from chunkplan._errors import ChunkplanError, InputError, describe
from chunkplan._graph.plan import Plan
from chunkplan._graph.source import Version
from chunkplan._kernels.cache import spares_interpreter
from chunkplan._pipeline.display import styled_channels
from chunkplan._pipeline.engine import Engine
from chunkplan._pipeline.pipeline import Pipeline
from chunkplan._pipeline.worker import reopened
from chunkplan._public import Public
from chunkplan._viewer import layers
from chunkplan._viewer.close_up import CloseUp
from chunkplan._viewer.inspector import Inspector, Redraws, RefreshTimer
from chunkplan._viewer.layers import is_active, layer_channels
from chunkplan._viewer.napari_private import (
    Layer,
    Viewer,
    make_canvas_current,
    qt_window,
    unwrapped,
)
from chunkplan._viewer.notices import Notes, ask, show_error
from chunkplan._viewer.op_check import Link, OpCheck
from chunkplan._viewer.overlay.layers import remove
from chunkplan._viewer.panes import LiveLayer, Panes, new_layer
from chunkplan._viewer.preferences import remembered
from chunkplan._viewer.screen import Screen
from chunkplan._viewer.snapshot import Read
from chunkplan._viewer.target import field_in, is_matched
from chunkplan._viewer.veil import Veil

# --- The notifications about one pipeline in one view. Each is given once.

# A new layer starts zoomed out until its first draw, and that is nothing to ask about.
_ASK_AFTER_SECONDS = 0.25
# A notification fades, and takes its button with it.
_OFFER_AGAIN_SECONDS = 30
_offered_at: weakref.WeakKeyDictionary[Version, float] = weakref.WeakKeyDictionary()
"""The views of a file's channels and results share a version, and so one offer."""


class Reporter:
    def __init__(self) -> None:
        self._told: set[str] = set()
        self._asked_level = -1
        self._asking_since: dict[int | None, float] = {}

    def catch_up(
        self, live: LiveLayer, pipeline: Pipeline, confirm: Callable[[str, int], None]
    ) -> bool:
        """False if it has something that it is too soon to say."""
        screen = live.screen
        target = live.screen.target
        # With async slicing, the frame may still be that of the pipeline before an edit.
        failure = target and target.frame.window.pipeline is pipeline and target.frame.failure
        if failure and pipeline.node.ended is None:
            self.tell(live, describe(failure), "chunks")
        if (problem := screen.problem) is not None:
            self.tell(live, describe(problem))
        question = screen.question
        if question is None or target is None or target.frame.level <= self._asked_level:
            self._asking_since.pop(live.channel, None)
            return True
        since = self._asking_since.setdefault(live.channel, time.monotonic())
        if time.monotonic() - since < _ASK_AFTER_SECONDS:
            return False
        self._asked_level = level = target.frame.level
        ask(f"{live.layer.name}: {question}", "Compute", confirm, target.lineage, level)
        return True

    def offer_reload(self, live: LiveLayer, pipeline: Pipeline, reload: Callable[[], None]) -> None:
        if (version := pipeline.node.ended) is None:
            return
        if time.monotonic() > _offered_at.get(version, -math.inf) + _OFFER_AGAIN_SECONDS:
            _offered_at[version] = time.monotonic()
            ask(f"Changed since it was opened: the source of {live.layer.name}", "Reload", reload)

    def tell(self, live: LiveLayer, message: str, subject: str | None = None) -> None:
        if (subject or message) not in self._told:
            self._told.add(subject or message)
            show_error(f"{live.layer.name}: {message}")


# --- A pipeline in a viewer: what `show` returns.

_views: list[View] = []


class Signals(QObject):
    window_closed = Signal()
    moved = Signal()
    names_changed = Signal()
    """Before the view follows them."""
    reloading = Signal()
    """Before the view opens a source again, which the file that it shows may do for it."""
    changed = Signal()
    """The view's pipeline, layer or overlay is another, or it has closed."""


class View(Public):
    """A pipeline shown in a viewer. Removing its layers closes it."""

    __all__ = ("confirm", "done", "layers", "overlay", "pipeline", "plan", "question", "vectors")

    def __init__(
        self, pipeline: Pipeline, viewer: Viewer, *shown: Layer, splits: bool = True
    ) -> None:
        spares_interpreter.set()
        self.shown = pipeline.frozen()
        self.viewer = viewer
        """What is on screen, which the link's pipeline may have moved on from."""
        self.reporter = Reporter()
        self._notes = Notes(viewer)
        self.is_closed = False
        self._prefetches = remembered().prefetch
        self.signals, self.refresh_timer = Signals(), RefreshTimer(self._tick, self._start_snapshot)
        self.panes = Panes(
            viewer, splits, self._new_screen, self._on_layer_moved, self._on_layer_renamed
        )
        self.inspector = Inspector(viewer, self.panes, self.refresh_timer, self.shown)
        self._redraws = Redraws(self.panes, self.inspector)
        self._veil = Veil(viewer, self.panes)
        self.close_up = CloseUp(viewer, self.panes)
        self.link = Link(pipeline, self.refresh_timer.wake)
        self._op_check = OpCheck(
            self.panes, self.link, self._follow_values, self.refresh_timer.nudge
        )
        camera = viewer.scene.camera.events
        self._connections = [
            (viewer.layers.events.inserted, self._on_layer_inserted),
            (viewer.layers.events.removing, self._on_layer_removing),
            (viewer.layers.events.removed, self._on_layer_removed),
            (viewer.dims.events.ndisplay, self._on_axes_changed),
            (viewer.dims.events.order, self._on_axes_changed),
            (camera.center, self._on_camera_moved),
            (camera.zoom, self._on_camera_moved),
        ]
        for event, handler in self._connections:
            event.connect(handler)
        _views.append(self)
        self.panes.adopt(shown, len(viewer.layers))
        if (window := qt_window(viewer)) is not None:
            window.destroyed.connect(self.signals.window_closed)
        self.signals.window_closed.connect(self._on_window_closed)

    @property
    def layers(self) -> list[Layer]:
        """A layer for each channel of the result. Their data are exact dask arrays, by level."""
        return [] if self.is_closed else [each.layer for each in self.panes.all]

    @property
    def pipeline(self) -> Pipeline:
        """Set it to show another. The camera stays, and so does the picture until replaced."""
        return self.link.pipeline

    @pipeline.setter
    def pipeline(self, pipeline: Pipeline) -> None:
        self._check_open()
        self.link.check(checked_to_show(pipeline))
        self._show(pipeline.frozen())
        self.link.set(pipeline)
        self.signals.changed.emit()

    @property
    def plan(self) -> Plan | None:
        """The plan of what is on screen, as of now; None if nothing is."""
        read = Read.on([each.screen for each in self.panes.shown])
        return None if read is None else read.plan()

    @property
    def done(self) -> bool:
        """Whether every chunk on screen is exact, is marked as failed, or awaits `confirm`."""
        is_drawn = all(each.layer.loaded for each in self.inspector.companions)
        is_shown = all(each.is_done for each in self.panes.all) and not self.inspector.is_behind
        return self.is_closed or (is_shown and is_drawn and not self.refresh_timer.is_awake)

    @property
    def overlay(self) -> bool:
        """Whether the plan is painted over the image."""
        return self.inspector.overlay is not None

    @overlay.setter
    def overlay(self, is_shown: bool) -> None:
        if bool(is_shown) == self.overlay:
            return
        if is_shown:
            self._check_open()
            self._veil.lift()
        self.inspector.set_overlay(bool(is_shown))
        self.signals.changed.emit()

    @property
    def vectors(self) -> bool:
        """Whether arrows show the result, if that is a field, or else the field that warps it."""
        return self.inspector.vectors is not None

    @vectors.setter
    def vectors(self, is_shown: bool) -> None:
        if bool(is_shown) == self.vectors:
            return
        if is_shown:
            self._check_open()
            if not self.has_field:
                raise InputError("there is no field to show: the result is none, and has no Warp")
        self.inspector.set_vectors(bool(is_shown))
        self.signals.changed.emit()

    @property
    def question(self) -> str | None:
        """Why a costly zoomed-out view has stopped and waits for `confirm`; else None."""
        return next(filter(None, (each.screen.question for each in self.panes.shown)), None)

    def confirm(self) -> None:
        """Compute this level and finer ones whatever they cost, until the pipeline changes."""
        asking = (each.screen.target for each in self.panes.shown if each.screen.question)
        if (target := next(asking, None)) is not None:
            self._confirm(target.lineage, target.frame.level)

    def _confirm(self, lineage: str, level: int) -> None:
        for each in self.panes.all:
            each.screen.confirm(lineage, level)

    @property
    def live(self) -> LiveLayer:
        return self.panes.shown[0]

    @property
    def has_field(self) -> bool:
        return field_in(self.shown.node) is not None

    def input_channel(self, layer: Layer) -> int | None:
        """What one of its layers stands for as an input. A field's components stay together."""
        return None if is_matched(self.shown.node) else self.panes.channel_of(layer)

    def set_prefetching(self, is_on: bool) -> None:
        self._prefetches = is_on
        for each in self.panes.all:
            each.screen.prefetches = is_on

    def _new_screen(self) -> Screen:
        screen = Screen(self.refresh_timer.wake, self.refresh_timer.nudge)
        screen.prefetches = self._prefetches
        return screen

    def _show(self, pipeline: Pipeline) -> None:
        old = self.shown
        inspector = self.inspector
        has_overlay = self.overlay
        has_vectors = self.vectors and field_in(pipeline.node) is not None
        if layers.outline(pipeline) == layers.outline(old):
            is_edit = pipeline.root is old.root and _kinds(pipeline) == _kinds(old)
            for each in self.panes.all:
                each.swap(pipeline, resets_contrast=not is_edit)
        else:
            # What napari cannot show is refused before any layer is changed.
            layers.layer_data(pipeline)
            inspector.set_vectors(False)
            inspector.set_overlay(False)
            self._veil.lift()
            self.shown = pipeline
            self.panes.replace(old, pipeline)
        self.shown = pipeline
        self.reporter = Reporter()
        self._op_check.follow(pipeline)
        inspector.follow(pipeline)
        inspector.set_overlay(has_overlay)
        inspector.set_vectors(has_vectors)
        try:
            self.close_up.follow(pipeline, inspector.plan_options.region)
        except InputError as error:
            self.reporter.tell(self.live, f"the 3D view has ended. {error}")

    def follow_names(self) -> None:
        try:
            if (pipeline := self.link.pipeline.frozen()) is not self.shown:
                self._show(checked_to_show(pipeline))
                self.signals.changed.emit()
        except ChunkplanError as error:
            self.reporter.tell(self.live, f"it keeps its last result, because now {error}")

    def _follow_values(self, pipeline: Pipeline) -> None:
        try:
            self._show(checked_to_show(pipeline))
            self.signals.changed.emit()
        except ChunkplanError as error:
            self.reporter.tell(self.live, f"it keeps its last result, because now {error}")

    def _reload(self) -> None:
        """Every view whose source has changed. The earlier ones feed the later."""
        for view in every_view():
            try:
                if not view.is_closed and view.pipeline.node.ended is not None:
                    view.signals.reloading.emit()
                if not view.is_closed and view.pipeline.node.ended is not None:
                    view.pipeline = reopened(view.pipeline)
            except ChunkplanError as error:
                view.reporter.tell(view.live, f"it cannot be reloaded: {error}")

    def _tick(self) -> bool:
        if self.link.take_news():
            self.signals.names_changed.emit()
            self.follow_names()
        self._redraws.catch_up(self.shown)
        lead = self.live
        has_told = True
        for each in self.panes.all:
            has_told &= self.reporter.catch_up(each, self.shown, self._confirm)
        self.reporter.offer_reload(lead, self.shown, self._reload)
        has_told &= self._veil.catch_up(self.panes.title(self.shown))
        is_preview = lead.layer.visible and lead.is_coarse and bool(self.shown.ops)
        is_paused = self.shown.engine.backend.settings.is_paused
        self._notes.show(
            is_preview=is_preview,
            is_veiled=self._veil.is_shown,
            is_paused=is_paused,
            with_seams=self._op_check.with_seams,
        )
        # Nothing moves in a pause, and resuming wakes the view.
        is_drawn = has_told and not self.inspector.is_behind
        return is_drawn and all(
            each.is_done or (is_paused and each.is_up_to_date) for each in self.panes.all
        )

    def _start_snapshot(self, deliver: Callable[[Any], None]) -> None:
        self.inspector.start_snapshot(deliver)

    def _on_camera_moved(self) -> None:
        self._redraws.camera_moved()
        self.refresh_timer.wake()

    def _on_axes_changed(self) -> None:
        self.inspector.wipe()
        if self.close_up.is_on and self.viewer.dims.ndisplay == 2:
            # napari is still going through its layers.
            QTimer.singleShot(0, self._end_close_up)
        self.refresh_timer.wake()

    def _end_close_up(self) -> None:
        """Unless another has begun since."""
        if self.close_up.is_left:
            self.close_up.end()
            self.signals.changed.emit()

    def _on_layer_moved(self) -> None:
        for companion in self.inspector.companions:
            companion.follow_image()
        self.panes.move_close_ups(self.shown)
        self._veil.redraw()
        self.refresh_timer.nudge()
        self.signals.moved.emit()

    def _on_layer_renamed(self) -> None:
        self.inspector.follow_name()

    def _on_layer_inserted(self, event: Any) -> None:
        """A duplicate of a layer would block the window, so it gets a view of its own."""
        if any(event.value in view.layers for view in _views):
            return
        shown = layers.outline_of(event.value)
        for each in self.panes.all:
            if layers.outline_of(each.layer) == shown:
                twin = View(self.pipeline, self.viewer, event.value, splits=self.panes.splits)
                twin.live.part = each.part
                event.value.refresh()
                return

    def _on_window_closed(self) -> None:
        if not self.is_closed:
            self.inspector.overlay = self.inspector.vectors = None
            self.close_up.forget()
            self._veil.forget()
            self._notes.forget()
            self.panes.whole = self.panes.all
            self.panes.close_ups = []
            self._close()

    def _on_layer_removing(self) -> None:
        make_canvas_current(self.viewer)

    def _on_layer_removed(self, event: Any) -> None:
        layer = event.value
        inspector = self.inspector
        if inspector.overlay is not None and layer is inspector.overlay.layer:
            self.overlay = False
        elif inspector.vectors is not None and layer is inspector.vectors.layer:
            self.vectors = False
        elif layer in self.layers and not self.panes.let_go(layer):
            self._close()
        elif self.close_up.is_on:
            QTimer.singleShot(0, self._end_close_up)
        self.refresh_timer.wake()

    def _close(self) -> None:
        self.is_closed = True
        self.refresh_timer.stop()
        for event, handler in self._connections:
            event.disconnect(handler)
        _views.remove(self)
        self.link.close()
        self._op_check.close()
        self._notes.show()
        for live in self.panes.all:
            live.close()
        extras = [each.layer for each in (*self.inspector.companions, *self.panes.close_ups)]
        for layer in filter(None, (*extras, self._veil.forget())):
            # The list may be in the middle of removing several layers, this one among them.
            layer.visible = False
            QTimer.singleShot(0, functools.partial(remove, self.viewer, layer))
        if self.close_up.is_on:
            self.panes.close_ups = []
            QTimer.singleShot(0, functools.partial(CloseUp.end, self.close_up))
        self.inspector.close()
        self.signals.changed.emit()

    def _check_open(self) -> None:
        if self.is_closed:
            raise ChunkplanError("this view is closed, because its layer was removed")


def open_view(
    pipeline: Pipeline, viewer: Viewer | None, *, splits: bool = True, **changes: Any
) -> View:
    """`changes` override the layer's arguments."""
    checked_to_show(pipeline)
    viewer = unwrapped(viewer) if viewer is not None else napari.current_viewer() or napari.Viewer()
    if QApplication.instance() is None:
        raise InputError("show needs a napari.Viewer with a window, not a bare ViewerModel")
    channels = layer_channels(pipeline.info(), splits)
    view = View(
        pipeline, viewer, *(new_layer(pipeline, c, changes) for c in channels), splits=splits
    )
    for layer, channel in zip(view.layers, channels, strict=True):
        layer.visible = is_active(styled_channels(pipeline), channel)
    viewer.layers.selection.active = view.layers[0]
    return view


def views_in(viewer: Viewer) -> list[View]:
    return [view for view in _views if view.viewer is viewer]


def every_view() -> list[View]:
    return list(_views)


def views_on(engine: Engine) -> list[View]:
    return [view for view in every_view() if view.shown.engine is engine]


def view_of(layer: Layer | None) -> View | None:
    return next((view for view in _views if layer in view.layers), None)


def checked_to_show(pipeline: Pipeline) -> Pipeline:
    if not isinstance(pipeline, Pipeline):
        raise InputError(f"only a Pipeline can be shown, not a {type(pipeline).__name__}")
    # A halo that is too large is the caller's error, not a notification later.
    pipeline.stage_for(0, (0,) * max(len(pipeline.info().shape) - 2, 0))
    return pipeline


def _kinds(pipeline: Pipeline) -> list[type]:
    return [type(op) for op in pipeline.ops]
