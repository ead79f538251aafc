"""A pipeline in a viewer, which is what `show` returns.

A `View` owns the layers (`live_layers.py`), the overlay and its snapshots (`inspector.py`) and what
is said about them (`status.py`). A timer brings them all up to date, in `View._tick`, whenever a
screen has news. `screen.py` tells how a pan becomes work for the engine.
"""

from __future__ import annotations

import functools
from collections.abc import Callable, Mapping, Sequence
from typing import Any, TypeAlias

import napari
from qtpy.QtCore import QObject, QTimer, Signal
from qtpy.QtWidgets import QApplication

from chunkplan._errors import ChunkplanError, InputError
from chunkplan._graph.plan import Plan
from chunkplan._kernels.cache import spares_interpreter
from chunkplan._pipeline.binding import SCHEME, Datasets, listeners
from chunkplan._pipeline.display import styled_channels
from chunkplan._pipeline.engine import Engine
from chunkplan._pipeline.pipeline import Pipeline, reopened
from chunkplan._public import Public
from chunkplan._viewer import layers, napari_private
from chunkplan._viewer.inspector import Inspector, Redraws, RefreshTimer
from chunkplan._viewer.live_layers import CloseUp, LiveLayer, LiveLayers
from chunkplan._viewer.napari_private import Layer, Viewer
from chunkplan._viewer.op_check import OpCheck
from chunkplan._viewer.overlay.layers import remove
from chunkplan._viewer.passes import Passes
from chunkplan._viewer.preferences import remembered
from chunkplan._viewer.sampling import field_in, is_matched
from chunkplan._viewer.screen import Screen
from chunkplan._viewer.snapshot import StageBoxes
from chunkplan._viewer.spots import Spots
from chunkplan._viewer.status import Status

LayerData: TypeAlias = tuple[Any, dict[str, Any], str]
"""What napari makes a layer from: its data, its arguments and its type."""

_views: list[View] = []


class Signals(QObject):
    """The Qt signals of a view."""

    changed = Signal()
    """Its pipeline, its layers or its overlay is another, or it has closed."""
    moved = Signal()
    names_changed = Signal()
    """A ``dataset://`` name that it reads means something else, and it is about to follow."""
    reloading = Signal()
    """It is about to open its source again, which the file that it shows may do for it."""
    window_closed = Signal()


class View(Public):
    """A pipeline shown in a viewer. Removing its layers closes it."""

    __all__ = ("confirm", "done", "layers", "overlay", "pipeline", "plan", "question", "vectors")

    def __init__(
        self, pipeline: Pipeline, viewer: Viewer, *shown: Layer, splits: bool = True
    ) -> None:
        spares_interpreter.set()
        self.shown = pipeline.frozen()
        """The pipeline on screen, frozen. `pipeline` may have moved on from it."""
        self.viewer = viewer
        self.signals = Signals()
        self.refresh_timer = RefreshTimer(self._tick, self._start_snapshot)
        self.live_layers = LiveLayers(
            viewer, splits, self._new_screen, self._on_layer_moved, self._on_layer_renamed
        )
        self.inspector = Inspector(viewer, self.live_layers, self.refresh_timer, self.shown)
        self.close_up = CloseUp(viewer, self.live_layers)
        self.spots = Spots(viewer, self.live_layers, self.refresh_timer.wake)
        self.link = DatasetLink(pipeline, self.refresh_timer.wake)
        self.passes = Passes(self.shown, self.live_layers, self.refresh_timer.nudge)
        self._is_closed = False
        self._prefetches = remembered().prefetch
        self._redraws = Redraws(self.live_layers, self.inspector)
        self._status = Status(viewer, self.live_layers)
        self._op_check = OpCheck(pipeline, self.live_layers, self._follow, self.refresh_timer.nudge)
        self._connections = [
            (viewer.layers.events.inserted, self._on_layer_inserted),
            (viewer.layers.events.removing, self._on_layer_removing),
            (viewer.layers.events.removed, self._on_layer_removed),
            (viewer.dims.events.ndisplay, self._on_axes_changed),
            (viewer.dims.events.order, self._on_axes_changed),
            (viewer.scene.camera.events.center, self._on_camera_moved),
            (viewer.scene.camera.events.zoom, self._on_camera_moved),
        ]
        for event, handler in self._connections:
            event.connect(handler)
        _views.append(self)
        self.live_layers.adopt(shown, len(viewer.layers))
        if (window := napari_private.qt_window(viewer)) is not None:
            window.destroyed.connect(self.signals.window_closed)
        self.signals.window_closed.connect(self._on_window_closed)

    @property
    def layers(self) -> list[Layer]:
        """A layer for each channel of the result. Their data are exact dask arrays, by level."""
        return [] if self._is_closed else [each.layer for each in self.live_layers.all]

    @property
    def pipeline(self) -> Pipeline:
        """Set it to show another. The camera stays, and so does the picture until replaced."""
        return self.link.pipeline

    @pipeline.setter
    def pipeline(self, pipeline: Pipeline) -> None:
        self._check_open()
        self.link.check(checked_to_show(pipeline))
        self._show(pipeline.frozen())
        self._op_check.follow(pipeline, self.shown)
        self.link.set(pipeline)
        self.signals.changed.emit()

    @property
    def plan(self) -> Plan | None:
        """The plan of what is on screen, as of now; None if nothing is."""
        read = StageBoxes.on_screens([each.screen for each in self.live_layers.shown])
        return None if read is None else read.plan()

    @property
    def done(self) -> bool:
        """Whether every chunk on screen is computed, is marked as failed, or awaits `confirm`."""
        is_drawn = all(each.layer.loaded for each in self.inspector.companions)
        is_drawn &= self.spots.is_done
        is_shown = (
            all(each.is_done for each in self.live_layers.all) and not self.inspector.is_behind
        )
        is_resting = not self.refresh_timer.is_awake and self.passes.is_settled
        return self._is_closed or (is_shown and is_drawn and is_resting)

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
            self._status.dimming.remove()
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
        questions = (each.screen.question for each in self.live_layers.shown)
        return next(filter(None, questions), self.spots.question)

    def confirm(self) -> None:
        """Compute this level and finer ones whatever they cost, until the pipeline changes."""
        asking = (each.screen.viewport for each in self.live_layers.shown if each.screen.question)
        if (viewport := next(asking, None)) is not None:
            self.live_layers.confirm(viewport.lineage, viewport.frame.level)
        if self.spots.question:
            self.spots.confirm()

    @property
    def live(self) -> LiveLayer:
        """The first layer that is shown."""
        return self.live_layers.shown[0]

    @property
    def has_field(self) -> bool:
        return field_in(self.shown.node) is not None

    def input_channel(self, layer: Layer) -> int | None:
        """Return the channel that a layer stands for as an input. A field stays whole: None."""
        return None if is_matched(self.shown.node) else self.live_layers.live_of(layer).channel

    def set_prefetching(self, is_on: bool) -> None:
        self._prefetches = is_on
        for each in self.live_layers.all:
            each.screen.prefetches = is_on

    def follow_names(self) -> None:
        """Show the pipeline with what its ``dataset://`` names mean now."""
        self._follow(None)

    def _tick(self) -> bool:
        """Put what is new on the canvas. Return True if the timer can rest until it is woken."""
        if self.link.take_news():
            self.signals.names_changed.emit()
            self.follow_names()
        self._redraws.catch_up(self.shown)
        self.passes.watch()
        is_told = self._status.catch_up(self.shown, self._op_check.ops_with_seams, self.passes.note)
        is_told &= self.spots.catch_up(self.shown)
        self._status.offer_reload(self.shown, self._reload_every_view)
        # Nothing moves in a pause, and resuming wakes the view.
        is_paused = self.shown.engine.backend.settings.is_paused
        is_done = all(
            each.is_done or (is_paused and each.is_up_to_date) for each in self.live_layers.all
        )
        return is_done and is_told and not self.inspector.is_behind

    def _show(self, pipeline: Pipeline) -> None:
        """Put a frozen pipeline on screen, in the same layers if it fits them."""
        old = self.shown
        inspector = self.inspector
        has_overlay = self.overlay
        has_vectors = self.vectors and field_in(pipeline.node) is not None
        if layers.fits_same_layers(old, pipeline):
            has_same_ops = list(map(type, pipeline.ops)) == list(map(type, old.ops))
            is_edit = pipeline.root is old.root and has_same_ops
            for each in self.live_layers.all:
                each.swap(pipeline, resets_contrast=not is_edit)
        else:
            # What napari cannot show is refused before any layer is changed.
            layers.layer_data(pipeline)
            inspector.set_vectors(False)
            inspector.set_overlay(False)
            self._status.dimming.remove()
            self.shown = pipeline
            self.live_layers.replace(old, pipeline)
        self.shown = pipeline
        self._status.reset()
        self.passes.follow(pipeline)
        inspector.follow(pipeline)
        inspector.set_overlay(has_overlay)
        inspector.set_vectors(has_vectors)
        try:
            self.close_up.follow(pipeline, inspector.plan_options.region)
        except InputError as error:
            self._status.tell(f"the 3D view has ended. {error}")

    def _follow(self, fresh: Pipeline | None) -> None:
        """Show the same pipeline as it is now, or `fresh` if that has been worked out already."""
        try:
            if (pipeline := fresh or self.pipeline.frozen()) is not self.shown:
                self._show(checked_to_show(pipeline))
                self._op_check.follow(self.pipeline, pipeline)
                self.signals.changed.emit()
        except ChunkplanError as error:
            self._status.tell(f"it keeps its last result, because now {error}")

    def _reload_every_view(self) -> None:
        # The earlier views feed the later.
        for view in every_view():
            view.reload()

    def reload(self) -> None:
        """Open the source again, if it has changed since it was opened."""
        try:
            if not self._is_closed and self.pipeline.node.ended is not None:
                self.signals.reloading.emit()
            if not self._is_closed and self.pipeline.node.ended is not None:
                self.pipeline = reopened(self.pipeline)
        except ChunkplanError as error:
            self._status.tell(f"it cannot be reloaded: {error}")

    def _new_screen(self) -> Screen:
        screen = Screen(self.refresh_timer.wake, self.refresh_timer.nudge)
        screen.prefetches = self._prefetches
        return screen

    def _start_snapshot(self, deliver: Callable[[Any], None]) -> None:
        self.inspector.start_snapshot(deliver)

    def _on_camera_moved(self) -> None:
        self._redraws.camera_moved()
        self.refresh_timer.wake()

    def _on_axes_changed(self) -> None:
        self.inspector.wipe()
        if self.close_up.is_on and self.viewer.dims.ndisplay == 2:
            # napari is still going through its layers.
            QTimer.singleShot(0, self._end_abandoned_close_up)
        self.refresh_timer.wake()

    def _end_abandoned_close_up(self) -> None:
        if self.close_up.is_abandoned:
            self.close_up.end()
            self.signals.changed.emit()

    def _on_layer_moved(self) -> None:
        for companion in self.inspector.companions:
            companion.follow_image()
        self.live_layers.move_close_ups(self.shown)
        self._status.dimming.redraw()
        self.refresh_timer.nudge()
        self.signals.moved.emit()

    def _on_layer_renamed(self) -> None:
        self.inspector.follow_name()

    def _on_layer_inserted(self, event: Any) -> None:
        # A duplicate of a layer would block the window, so it gets a view of its own.
        if view_of(event.value) is not None:
            return
        shown = layers.outline_of(event.value)
        for each in self.live_layers.all:
            if layers.outline_of(each.layer) == shown:
                twin = View(self.pipeline, self.viewer, event.value, splits=self.live_layers.splits)
                twin.live.part = each.part
                if self.shown.awaits_census:
                    # It was made hidden, or napari would have read it.
                    event.value.visible = each.layer.visible
                event.value.refresh()
                return

    def _on_layer_removing(self) -> None:
        napari_private.make_canvas_current(self.viewer)

    def _on_layer_removed(self, event: Any) -> None:
        layer = event.value
        inspector = self.inspector
        if inspector.overlay is not None and layer is inspector.overlay.layer:
            self.overlay = False
        elif inspector.vectors is not None and layer is inspector.vectors.layer:
            self.vectors = False
        elif layer in self.layers and not self.live_layers.let_go(layer):
            if self.shown.awaits_census and napari_private.is_converting():
                # The new layer's read will be refused, and the pipeline must not be lost for that.
                QTimer.singleShot(0, functools.partial(open_view, self.pipeline, self.viewer))
            self._close(has_window=True)
        elif self.close_up.is_on:
            QTimer.singleShot(0, self._end_abandoned_close_up)
        self.refresh_timer.wake()

    def _on_window_closed(self) -> None:
        if not self._is_closed:
            self.close_up.forget()
            self._close(has_window=False)

    def _close(self, *, has_window: bool) -> None:
        self._is_closed = True
        self.refresh_timer.stop()
        for event, handler in self._connections:
            event.disconnect(handler)
        _views.remove(self)
        self.link.close()
        self._op_check.close()
        self.passes.close()
        self.spots.close(has_window=has_window)
        for live in self.live_layers.all:
            live.close()
        if has_window:
            self._status.show_notes([])
            extras = [
                each.layer for each in (*self.inspector.companions, *self.live_layers.close_ups)
            ]
            for layer in filter(None, (*extras, self._status.dimming.layer)):
                # The list may be in the middle of removing several layers, this one among them.
                layer.visible = False
                QTimer.singleShot(0, functools.partial(remove, self.viewer, layer))
        self.live_layers.close_ups = []
        if self.close_up.is_on:
            QTimer.singleShot(0, functools.partial(CloseUp.end, self.close_up))
        self.inspector.close()
        self.signals.changed.emit()

    def _check_open(self) -> None:
        if self._is_closed:
            raise ChunkplanError("this view is closed, because its layer was removed")


class DatasetLink:
    """A view's part in ``dataset://`` names: it follows those it reads, and may be read by one."""

    def __init__(self, pipeline: Pipeline, wake: Callable[[], None]) -> None:
        """`wake` is called, from any thread, when `take_news` has some."""
        self.pipeline = pipeline
        self._wake = wake
        self._names: dict[Datasets, str] = {}
        """The name by which each engine's pipelines read whatever the view shows."""
        self._has_news = False
        listeners.append(self._on_replaced)

    def url_in(self, engine: Engine, title: str) -> str:
        """Publish the pipeline under its own name or else one like `title`, and return the URL."""
        names = engine.datasets
        if names not in self._names:
            self._names[names] = self._own_name(names) or names.unused(title)
            names.publish(self._names[names], self.pipeline)
        return SCHEME + self._names[names]

    def is_read_as(self, name: str) -> bool:
        return name in self._names.values() or name == self._own_name(self.pipeline.engine.datasets)

    def check(self, pipeline: Pipeline) -> None:
        """Raise if `pipeline` could not take over the view's names."""
        for names, name in self._names_for(pipeline):
            names.check(name, pipeline)

    def set(self, pipeline: Pipeline) -> None:
        published = self._names_for(pipeline)
        self.pipeline = pipeline
        for names, name in published:
            names.publish(name, pipeline)

    def take_news(self) -> bool:
        """Return whether a name that it reads may mean something else since it was last asked."""
        has_news = self._has_news
        self._has_news = False
        return has_news

    def close(self) -> None:
        listeners.remove(self._on_replaced)
        for names in {self.pipeline.engine.datasets, *self._names}:
            names.let_go(self.pipeline)

    def _own_name(self, names: Datasets) -> str | None:
        name = self.pipeline.name
        return name if name and names.get(name) is self.pipeline else None

    def _names_for(self, pipeline: Pipeline) -> list[tuple[Datasets, str]]:
        names = self.pipeline.engine.datasets
        # An edit of a named pipeline takes its name.
        is_edit = pipeline.name and pipeline.name == self._own_name(names)
        return list({*self._names.items(), *([(names, str(pipeline.name))] if is_edit else ())})

    def _on_replaced(self) -> None:
        if self.pipeline.last_bound.names:
            self._has_news = True
            self._wake()


def open_view(
    pipeline: Pipeline, viewer: Viewer | None, *, splits: bool = True, **changes: Any
) -> View:
    """Add a pipeline's layers to a viewer. `changes` override the layers' arguments."""
    checked_to_show(pipeline)
    if viewer is None:
        viewer = napari.current_viewer() or napari.Viewer()
    if QApplication.instance() is None:
        raise InputError("show needs a napari.Viewer with a window, not a bare ViewerModel")
    channels = layers.layer_channels(pipeline.info(), splits)
    made = [layers.new_layer(pipeline, channel, changes) for channel in channels]
    view = View(pipeline, napari_private.unwrapped(viewer), *made, splits=splits)
    for layer, channel in zip(made, channels, strict=True):
        layer.visible = changes.get("visible", layers.is_active(styled_channels(pipeline), channel))
    view.viewer.layers.selection.active = made[0]
    return view


def layers_for_napari(
    changes: Mapping[Pipeline, dict[str, Any]],
    viewers: Sequence[Viewer],
    on_view: Callable[[View], None] = lambda view: None,
) -> list[LayerData]:
    """Return what a reader or a sample gives napari, which builds the layers itself.

    Each pipeline gets one layer, with its `changes` to the arguments. A view takes the layer over
    when it is added to one of `viewers`. With no viewer there is no window to keep moving, and the
    layers are ordinary dask layers.
    """
    waiting = {pipeline.frozen(): pipeline for pipeline in changes}
    handlers: list[tuple[Any, Callable[[Any], None]]] = []

    def take_over(viewer: Viewer, event: Any) -> None:
        if (frozen := layers.pipeline_of(event.value)) is not None and frozen in waiting:
            pipeline = waiting.pop(frozen)
            on_view(View(pipeline, viewer, event.value))
            event.value.visible = changes[pipeline].get("visible", True)
        while handlers and not waiting:
            inserted, handler = handlers.pop()
            inserted.disconnect(handler)

    for viewer in viewers:
        handlers.append((viewer.layers.events.inserted, functools.partial(take_over, viewer)))
        viewer.layers.events.inserted.connect(handlers[-1][1], position="last")
    made = []
    for pipeline, own in changes.items():
        arguments = layers.layer_arguments(pipeline) | own
        arguments["visible"] = own.get("visible", True) and not viewers
        made.append((layers.layer_data(pipeline), arguments, layers.layer_type(pipeline.info())))
    return made


def checked_to_show(pipeline: Pipeline) -> Pipeline:
    """Return the pipeline, or raise what would otherwise be a notification later."""
    if not isinstance(pipeline, Pipeline):
        raise InputError(f"only a Pipeline can be shown, not a {type(pipeline).__name__}")
    # This refuses a halo that is too large.
    pipeline.stage_for(0, (0,) * max(len(pipeline.info().shape) - 2, 0))
    return pipeline


def every_view() -> list[View]:
    return list(_views)


def views_in(viewer: Viewer) -> list[View]:
    return [view for view in _views if view.viewer is viewer]


def views_on(engine: Engine) -> list[View]:
    return [view for view in every_view() if view.shown.engine is engine]


def view_of(layer: Layer | None) -> View | None:
    return next((view for view in _views if layer in view.layers), None)
