"""Make any image layer the input of a pipeline, which then follows the layer as it changes."""

from __future__ import annotations

import functools
import time
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
from napari.layers import Image
from qtpy.QtCore import QTimer

from chunkplan._digest import array_summary
from chunkplan._errors import ChunkplanError
from chunkplan._graph.op import Op
from chunkplan._pipeline.binding import SCHEME
from chunkplan._pipeline.engine import Engine
from chunkplan._pipeline.pipeline import Pipeline
from chunkplan._viewer import layers
from chunkplan._viewer.background import in_background
from chunkplan._viewer.layers import PLACEMENT, Placement, layer_info, placement_of, regridded
from chunkplan._viewer.napari_private import Layer, Viewer, history_position, qt_window
from chunkplan._viewer.notices import show_error
from chunkplan._viewer.preferences import viewer_engine
from chunkplan._viewer.view import View, open_view, view_of
from chunkplan.ops import SelectChannel

_RETRY_MILLISECONDS = 10
_MIN_REST_SECONDS = 0.5
# Hashing an array takes at most this share of one core.
_MAX_HASHING_SHARE = 0.02

_inputs: dict[View, LayerInput] = {}
_named: dict[tuple[Layer, Engine], _NamedLayer] = {}


class LayerInput:
    """Feeds a new view from a layer that is no result, for as long as the view reads that layer."""

    def __init__(self, viewer: Viewer, layer: Layer, ops: Sequence[Op]) -> None:
        self.layer = layer
        pipeline = Pipeline(layers.source_of(layer), ops, engine=engine_of(layer))
        # Where the input has a slider for its channels, so has the result.
        self._splits = "c" not in pipeline.root.info().axes[: layer.ndim]
        self.view = _view_over(layer, pipeline, self._placement_for(pipeline), viewer, self._splits)
        self._source = pipeline.source
        self._watcher = _LayerWatcher(layer, self._reopen)
        self._is_behind = False
        """Whether the layer has changed in a way that the ops could not follow yet."""
        self.view.signals.names_changed.connect(self._catch_up)
        self.view.signals.changed.connect(self._on_view_changed)
        self.view.signals.reloading.connect(self._reopen)
        _inputs[self.view] = self

    def edit(self, ops: Sequence[Op]) -> None:
        if self._is_behind:
            self._show(ops)
        else:
            self.view.pipeline = self.view.pipeline.with_ops(ops)

    def follow(self, layer: Layer) -> None:
        """Take the layer that has replaced the input."""
        self._watcher.stop()
        self.layer = layer
        self._watcher = _LayerWatcher(layer, self._reopen)
        self._reopen()

    def _reopen(self) -> None:
        self._is_behind = True
        if self._catch_up() is not None:
            # A further input may be the same layer, and be about to follow it too.
            QTimer.singleShot(_RETRY_MILLISECONDS, functools.partial(LayerInput._retry, self))

    def _retry(self) -> None:
        if (error := self._catch_up()) is not None:
            show_error(f"{self.view.pipeline.name} no longer follows {self.layer.name}: {error}")

    def _catch_up(self) -> ChunkplanError | None:
        try:
            if self._is_behind and self.view in _inputs:
                self._show(self.view.pipeline.ops)
        except ChunkplanError as error:
            return error
        return None

    def _show(self, ops: Sequence[Op]) -> None:
        # New voxels or a new calibration make another source, with none of the old chunks.
        old = self.view.pipeline
        source = layers.source_of(self.layer)
        chunks = old.chunks if source.info().axes == self._source.info().axes else None
        pipeline = Pipeline(source, ops, chunks, old.padding, engine=old.engine).named(old.name)
        self._source = source
        try:
            self.view.pipeline = pipeline
        except ChunkplanError:
            self._source = old.source
            raise
        self._is_behind = False
        self.view.live_layers.place(self._placement_for(pipeline))

    def _placement_for(self, pipeline: Pipeline) -> Placement:
        shown = layer_info(pipeline.info(), self._splits)
        return regridded(placement_of(self.layer), pipeline.root.info(), shown)

    def _on_view_changed(self) -> None:
        is_fed = self.view.layers and self.view.pipeline.source is self._source
        if not is_fed and _inputs.pop(self.view, None) is not None:
            self._watcher.stop()


def input_of(view: View) -> LayerInput | None:
    return _inputs.get(view)


def inputs_fed_by(layer: Layer) -> list[LayerInput]:
    return [each for each in _inputs.values() if each.layer is layer]


def engine_of(layer: Layer | None) -> Engine:
    """Return the engine for a result of a layer, which shares the chunks that it has read."""
    windows = layers.windows_of(layer)
    return windows[0].pipeline.engine if windows else viewer_engine()


def chained(parent: View, layer: Layer, ops: Sequence[Op]) -> View:
    """Show a result that reads another's layer by name, follows it, and lies where it does."""
    engine = parent.pipeline.engine
    channel = parent.live_layers.live_of(layer).channel
    splits = parent.live_layers.splits
    pipeline = Pipeline(url_of(layer, parent.viewer, engine), ops, engine=engine)

    def placement(own: Pipeline) -> Placement:
        infos = (layer_info(each.info(), splits) for each in (parent.shown, own))
        return regridded(placement_of(parent.live_layers.whole_of(channel).layer), *infos)

    view = _view_over(layer, pipeline, placement(pipeline), parent.viewer, splits)
    placed = view.layers

    def follow() -> None:
        view.live_layers.place(placement(view.shown))

    def on_change() -> None:
        nonlocal placed
        if not (view.layers and parent.layers):
            parent.signals.moved.disconnect(follow)
            parent.signals.changed.disconnect(on_change)
            view.signals.changed.disconnect(on_change)
        elif view.layers != placed:
            placed = view.layers
            follow()

    parent.signals.moved.connect(follow)
    parent.signals.changed.connect(on_change)
    view.signals.changed.connect(on_change)
    return view


def _view_over(
    layer: Layer, pipeline: Pipeline, changes: Placement, viewer: Viewer, splits: bool
) -> View:
    info = pipeline.info()
    is_one_layer = layers.layer_channels(info, splits) == [None]
    if isinstance(layer, Image) and is_one_layer and layers.layer_type(info) == "image":
        changes["colormap"] = layer.colormap
        if layer.blending == "additive":
            # It takes its channel's place among the others, which it must not cover.
            changes["blending"] = "additive"
            layer.visible = False
    return open_view(pipeline.named(f"{layer.name} result"), viewer, splits=splits, **changes)


def url_of(layer: Layer, viewer: Viewer, engine: Engine) -> str:
    """Return a ``dataset://`` URL that follows an image layer."""
    view = view_of(layer)
    if view is not None and view.input_channel(layer) is None:
        return view.link.url_in(engine, layer.name)
    if (layer, engine) not in _named:
        _named[layer, engine] = _NamedLayer(layer, viewer, engine)
    return SCHEME + _named[layer, engine].name


def layer_named(name: str, among: Sequence[Layer]) -> Layer | None:
    """Return the layer that ``dataset://name`` follows."""
    own = {layer for (layer, _), each in _named.items() if each.name == name}
    shown = (each for each in among if (view := view_of(each)) and view.link.is_read_as(name))
    return next((each for each in among if each in own), next(shown, None))


class _NamedLayer:
    """Publishes an ordinary layer, or a result's channel. Readers keep its last voxels."""

    def __init__(self, layer: Layer, viewer: Viewer, engine: Engine) -> None:
        self._layer = layer
        self._engine = engine
        self.name = engine.datasets.unused(layer.name)
        self._pipeline = self._published()
        self._watcher = _LayerWatcher(layer, self._reopen)
        self._removals = viewer.layers.events.removed
        self._removals.connect(self._on_removed)
        if (window := qt_window(viewer)) is not None:
            window.destroyed.connect(self._close)

    def _published(self) -> Pipeline:
        layer = self._layer
        engine = self._engine
        view = view_of(layer)
        if view is None or (channel := view.input_channel(layer)) is None:
            return Pipeline(layers.source_of(layer), name=self.name, engine=engine)
        whole = view.link.url_in(engine, view.live_layers.title(view.pipeline))
        return Pipeline(whole, [SelectChannel(channel=channel)], name=self.name, engine=engine)

    def _reopen(self) -> None:
        if view_of(self._layer) is not None:
            # A channel follows its result by name.
            return
        try:
            self._pipeline = self._published()
        except ChunkplanError as error:
            show_error(f"results no longer follow {self._layer.name}: {error}")

    def _on_removed(self, event: Any) -> None:
        if event.value is self._layer:
            self._close()

    def _close(self) -> None:
        if _named.get(key := (self._layer, self._engine)) is self:
            del _named[key]
            self._watcher.stop()
            self._removals.disconnect(self._on_removed)
            self._engine.datasets.let_go(self._pipeline)


class _LayerWatcher:
    """Calls `on_change` soon after a layer has new voxels or a new place.

    napari does not announce a write into an array, so that is hashed now and then.
    """

    def __init__(self, layer: Layer, on_change: Callable[[], None]) -> None:
        self._layer = layer
        self._history = history_position(layer)
        # Labels announces a stroke before it has written it.
        self._change_timer = _single_shot_timer(on_change)
        self._hash_timer = _single_shot_timer(self._start_hashing)
        self._hash: object = None
        self._is_hashing = False
        self._is_hash_outdated = False
        self._is_stopped = False
        events = layer.events
        self._events = [getattr(events, n) for n in ("data", "paint", *PLACEMENT) if n in events]
        for event in self._events:
            event.connect(self._on_changed)
        events.set_data.connect(self._on_sliced)
        self._start_hashing()

    def stop(self) -> None:
        self._is_stopped = True
        for timer in (self._hash_timer, self._change_timer):
            timer.stop()
            timer.timeout.disconnect()
        self._layer.events.set_data.disconnect(self._on_sliced)
        for event in self._events:
            event.disconnect(self._on_changed)

    def _on_sliced(self) -> None:
        if history_position(self._layer) != self._history:
            self._on_changed()

    def _on_changed(self) -> None:
        self._history = history_position(self._layer)
        self._change_timer.start(0)
        # What has been announced need not be found again.
        self._hash = None
        self._is_hash_outdated = self._is_hashing
        self._hash_timer.start(0)

    def _start_hashing(self) -> None:
        data = self._layer.data[0] if self._layer.multiscale else self._layer.data
        if type(data) is np.ndarray and not self._is_hashing:
            self._is_hashing = True
            on_done = functools.partial(self._on_hashed, time.monotonic())
            in_background(self._hash_timer, functools.partial(array_summary, data), on_done)

    def _on_hashed(self, started_at: float, found: object) -> None:
        self._is_hashing = False
        if self._is_stopped or isinstance(found, Exception):
            return
        if self._is_hash_outdated:
            self._is_hash_outdated = False
            self._start_hashing()
            return
        if self._hash not in (None, found):
            self._change_timer.start(0)
        self._hash = found
        seconds = max((time.monotonic() - started_at) / _MAX_HASHING_SHARE, _MIN_REST_SECONDS)
        self._hash_timer.start(round(1000 * seconds))


def _single_shot_timer(on_timeout: Callable[[], None]) -> QTimer:
    timer = QTimer()
    timer.setSingleShot(True)
    timer.timeout.connect(on_timeout)
    return timer
