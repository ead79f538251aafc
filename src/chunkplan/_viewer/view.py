"""A pipeline in a viewer: what `show` returns."""

from __future__ import annotations

import functools
import time
from collections.abc import Callable
from typing import Any

import napari
from qtpy.QtCore import QObject, QTimer, Signal
from qtpy.QtWidgets import QApplication

from chunkplan._errors import ChunkplanError, InputError
from chunkplan._graph.plan import Plan
from chunkplan._kernels.cache import spares_interpreter
from chunkplan._pipeline.pipeline import Pipeline
from chunkplan._viewer import layers
from chunkplan._viewer.arrows import field_in
from chunkplan._viewer.link import Link
from chunkplan._viewer.live_layer import LiveLayer, new_layer
from chunkplan._viewer.napari_private import (
    Layer,
    Viewer,
    make_canvas_current,
    qt_window,
    unwrapped,
)
from chunkplan._viewer.overlay.companion import remove
from chunkplan._viewer.overlay.drawing import Drawing
from chunkplan._viewer.overlay.layer import Overlay
from chunkplan._viewer.overlay.vectors import VectorOverlay
from chunkplan._viewer.placement import PLACEMENT, placement_of, regridded, take_units
from chunkplan._viewer.pulse import Pulse
from chunkplan._viewer.reporter import Reporter
from chunkplan._viewer.survey import OverlayWish, Survey, take_survey

# A hidden window never draws, so a camera move is not waited for past this.
_DRAW_SECONDS = 0.25

_views: list[View] = []


class Signals(QObject):
    window_closed = Signal()
    moved = Signal()
    names_changed = Signal()
    """Before the view follows them."""
    changed = Signal()
    """The view's pipeline, layer or overlay is another, or it has closed."""


class View:
    """A pipeline shown in a viewer. Removing its layer closes it."""

    def __init__(self, pipeline: Pipeline, viewer: Viewer, layer: Layer) -> None:
        spares_interpreter.set()
        self._pipeline, self._viewer = pipeline._frozen(), viewer
        """What is on screen, which the link's pipeline may have moved on from."""
        self._vectors: VectorOverlay | None = None
        self._overlay: Overlay | None = None
        self._overlay_stage: str | None = None
        self._drawn: Drawing | None = None
        self._survey: Survey | None = None
        self._appearances: dict[type, dict[str, Any]] = {}
        self._reporter = Reporter()
        self._moved_at, self._is_closed = 0.0, False
        self._signals, self._pulse = Signals(), Pulse(self._tick, self._start_survey)
        self._pulse.surveyed.connect(self._on_survey)
        self._link = Link(pipeline, self._pulse.wake)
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
        self._live = LiveLayer(viewer, layer, self._pulse.wake)
        _views.append(self)
        self._insert(len(viewer.layers))
        if (window := qt_window(viewer)) is not None:
            window.destroyed.connect(self._signals.window_closed)
        self._signals.window_closed.connect(self._on_window_closed)

    @property
    def layers(self) -> list[Layer]:
        """The layers that show the result. Their data are exact dask arrays, one per level."""
        return [] if self._is_closed else [self._live.layer]

    @property
    def pipeline(self) -> Pipeline:
        """Set it to show another. The camera stays, and so does the picture until replaced."""
        return self._link.pipeline

    @pipeline.setter
    def pipeline(self, pipeline: Pipeline) -> None:
        self._check_open()
        self._link.check(_checked(pipeline))
        self._show(pipeline._frozen())
        self._link.set(pipeline)
        self._signals.changed.emit()

    @property
    def plan(self) -> Plan | None:
        """The plan of what is on screen, as of now; None if nothing is."""
        return self._live.screen.plan()

    @property
    def done(self) -> bool:
        """Whether every chunk on screen is exact, is marked as failed, or awaits `confirm`."""
        is_drawn = all(each.layer.loaded for each in self._companions)
        return self._is_closed or (self._live.is_done and is_drawn and not self._pulse.is_awake)

    @property
    def overlay(self) -> bool:
        """Whether the plan is painted over the image."""
        return self._overlay is not None

    @overlay.setter
    def overlay(self, is_shown: bool) -> None:
        if bool(is_shown) == self.overlay:
            return
        overlay, self._overlay, self._drawn = self._overlay, None, None
        if overlay is not None:
            overlay.remove()
        else:
            self._check_open()
            self._overlay = Overlay(self._viewer, self._live.layer)
        self._pulse.wake()
        self._signals.changed.emit()

    @property
    def vectors(self) -> bool:
        """Whether arrows show the result, if that is a field, or else the field that warps it."""
        return self._vectors is not None

    @vectors.setter
    def vectors(self, is_shown: bool) -> None:
        if bool(is_shown) == self.vectors:
            return
        if is_shown:
            self._check_open()
            if not self._has_field:
                raise InputError("there is no field to show: the result is none, and has no Warp")
        self._set_vectors(bool(is_shown))
        self._signals.changed.emit()

    @property
    def question(self) -> str | None:
        """Why a costly zoomed-out view waits for `confirm`; None if it does not."""
        return self._live.screen.question

    def confirm(self) -> None:
        """Compute this level and finer ones whatever they cost, until the pipeline changes."""
        if self.question is not None and (target := self._live.screen.target) is not None:
            self._live.screen.confirm(target.lineage, target.frame.level)

    @property
    def _has_field(self) -> bool:
        return field_in(self._pipeline._node) is not None

    @property
    def _companions(self) -> list[Overlay | VectorOverlay]:
        return [each for each in (self._overlay, self._vectors) if each is not None]

    @property
    def _chosen_stage(self) -> str | None:
        """For the overlay, if it still exists. With none, the overlay shows the output."""
        is_there = self._overlay_stage in self._pipeline._node.names.values()
        return self._overlay_stage if is_there else None

    def _show_stage(self, name: str) -> None:
        self._overlay_stage = name
        self._pulse.wake()

    def _show(self, pipeline: Pipeline) -> None:
        old, has_vectors = self._pipeline, self.vectors and field_in(pipeline._node) is not None
        if layers.outline(pipeline) == layers.outline(old):
            is_edit = pipeline._root is old._root and _kinds(pipeline) == _kinds(old)
            self._live.swap(pipeline, resets_contrast=not is_edit)
            self._pipeline = pipeline
        else:
            self._replace_layer(pipeline)
        self._set_vectors(has_vectors)
        self._reporter = Reporter()
        self._pulse.wake()

    def _set_vectors(self, is_shown: bool) -> None:
        if is_shown != self.vectors:
            old = self._vectors
            self._vectors = VectorOverlay(self._viewer, self._live.layer) if is_shown else None
            if old is not None:
                old.remove()
            self._live.screen.want_arrows(is_shown)
            self._pulse.wake()

    def _follow_names(self) -> None:
        try:
            if (pipeline := self._link.pipeline._frozen()) is not self._pipeline:
                self._show(_checked(pipeline))
                self._signals.changed.emit()
        except ChunkplanError as error:
            self._reporter.tell(self._live, f"it keeps its last result, because now {error}")

    def _insert(self, position: int) -> None:
        layer = self._live.layer
        if layer not in self._viewer.layers:
            # Inserting mid-list makes Qt warn, if the layer changes the viewer's extent.
            self._viewer.layers.append(layer)
            self._viewer.layers.move(len(self._viewer.layers) - 1, position)
        for name in PLACEMENT:
            getattr(layer.events, name).connect(self._on_layer_moved)
        layer.events.name.connect(self._on_layer_renamed)

    def _replace_layer(self, pipeline: Pipeline) -> None:
        old, overlay = self._live, self._overlay
        before, after = self._pipeline.info(), pipeline.info()
        is_in_place = layers.position(before) == layers.position(after)
        is_same_volume = is_in_place or pipeline._root is self._pipeline._root
        placement = regridded(placement_of(old.layer), before, after) if is_same_volume else {}
        layer = new_layer(pipeline, placement)
        self._overlay, self._drawn = None, None
        self._set_vectors(False)
        if overlay is not None:
            overlay.remove()
        take_units(old.layer, layer.units)
        self._pipeline, self._live = pipeline, LiveLayer(self._viewer, layer, self._pulse.wake)
        self._appearances[type(old.layer)] = old.appearance()
        # The new layer comes before the old one goes, or an empty viewer would reset its camera.
        self._insert(self._viewer.layers.index(old.layer))
        self._viewer.layers.remove(old.layer)
        old.close()
        kept = self._appearances.get(type(layer), {}) | {"name": old.layer.name}
        if is_in_place and old.layer.locked_data_level is not None:
            kept["locked_data_level"] = old.layer.locked_data_level
        for name, value in (kept | {"visible": old.layer.visible}).items():
            setattr(layer, name, value)
        self._viewer.layers.selection.active = layer
        if overlay is not None:
            self._overlay = Overlay(self._viewer, layer)

    def _tick(self) -> bool:
        if time.monotonic() - self._moved_at > _DRAW_SECONDS:
            self._live.has_moved = False
        if self._link.take_news():
            self._signals.names_changed.emit()
            self._follow_names()
        self._live.catch_up(self._pipeline)
        has_told = self._reporter.catch_up(self._live, self._pipeline)
        return has_told and self._live.is_done

    def _start_survey(self, deliver: Callable[[Survey | None], None]) -> None:
        screen, pipeline, wish = self._live.screen, self._pipeline, None
        if self._overlay is not None and self._live.layer.visible:
            wish = OverlayWish(self._chosen_stage, self._live.axes, self._live.voxels_per_pixel)

        def errand() -> None:
            survey = None
            try:
                survey = take_survey(screen, pipeline, wish)
            finally:
                deliver(survey)

        screen.run_errand(errand)

    def _on_survey(self, survey: Survey) -> None:
        if survey.pipeline is not self._pipeline:
            return
        self._survey = survey
        if self._vectors is not None:
            fits = survey.quiver is not None and survey.quiver.axes == self._live.axes
            self._vectors.draw(survey.quiver if fits and self._live.layer.visible else None)
        if survey.drawing is not None and survey.drawing.geometry.axes != self._live.axes:
            return
        if self._overlay is not None and survey.drawing != self._drawn:
            self._drawn = survey.drawing
            self._overlay.draw(survey.drawing)

    def _on_camera_moved(self) -> None:
        self._live.has_moved, self._moved_at = True, time.monotonic()
        self._pulse.wake()

    def _on_axes_changed(self) -> None:
        if self._overlay is not None and self._drawn is not None:
            self._drawn = None
            self._overlay.draw(None)
        if self._vectors is not None:
            self._vectors.draw(None)
        self._pulse.wake()

    def _on_layer_moved(self) -> None:
        for companion in self._companions:
            companion.follow_image()
        self._signals.moved.emit()

    def _on_layer_renamed(self) -> None:
        for companion in self._companions:
            companion.follow_name()

    def _on_layer_inserted(self, event: Any) -> None:
        """A duplicate of the layer would block the window, so it gets a view of its own."""
        is_known = any(event.value in view.layers for view in _views)
        if not is_known and layers.pipeline_of(event.value) is self._pipeline:
            View(self.pipeline, self._viewer, event.value)
            event.value.refresh()

    def _on_window_closed(self) -> None:
        if not self._is_closed:
            self._overlay = self._vectors = None
            self._close()

    def _on_layer_removing(self) -> None:
        make_canvas_current(self._viewer)

    def _on_layer_removed(self, event: Any) -> None:
        if event.value is self._live.layer:
            self._close()
        elif self._overlay is not None and event.value is self._overlay.layer:
            self.overlay = False
        elif self._vectors is not None and event.value is self._vectors.layer:
            self.vectors = False

    def _close(self) -> None:
        self._is_closed = True
        self._pulse.stop()
        self._live.close()
        for event, handler in self._connections:
            event.disconnect(handler)
        _views.remove(self)
        self._link.close()
        companions, self._overlay, self._vectors, self._survey = self._companions, None, None, None
        for each in companions:
            # The list may be in the middle of removing several layers, this one among them.
            each.layer.visible = False
            QTimer.singleShot(0, functools.partial(remove, self._viewer, each.layer))
        self._signals.changed.emit()

    def _check_open(self) -> None:
        if self._is_closed:
            raise ChunkplanError("this view is closed, because its layer was removed")


def open_view(pipeline: Pipeline, viewer: Viewer | None, **changes: Any) -> View:
    """`changes` override the layer's arguments."""
    _checked(pipeline)
    viewer = unwrapped(viewer) if viewer is not None else napari.current_viewer() or napari.Viewer()
    if QApplication.instance() is None:
        raise InputError("show needs a napari.Viewer with a window, not a bare ViewerModel")
    view = View(pipeline, viewer, new_layer(pipeline, changes))
    view.layers[0].visible = True
    return view


def views_in(viewer: Viewer) -> list[View]:
    return [view for view in _views if view._viewer is viewer]


def view_of(layer: Layer | None) -> View | None:
    return next((view for view in _views if layer in view.layers), None)


def _checked(pipeline: Pipeline) -> Pipeline:
    if not isinstance(pipeline, Pipeline):
        raise InputError(f"only a Pipeline can be shown, not a {type(pipeline).__name__}")
    # A halo that is too large is the caller's error, not a notification later.
    pipeline._stage_for(0, (0,) * max(len(pipeline.info().shape) - 2, 0))
    return pipeline


def _kinds(pipeline: Pipeline) -> list[type]:
    return [type(op) for op in pipeline.ops]
