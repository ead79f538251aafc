"""A view that is fed by an ordinary napari layer, and follows it."""

from __future__ import annotations

import functools
from collections.abc import Sequence

from napari.layers import Image
from qtpy.QtCore import QTimer

from chunkplan._errors import ChunkplanError
from chunkplan._graph.op import Op
from chunkplan._pipeline.engine import Engine
from chunkplan._pipeline.pipeline import Pipeline
from chunkplan._viewer import layers
from chunkplan._viewer.channels import layer_channels, layer_info
from chunkplan._viewer.named_layers import url_of
from chunkplan._viewer.napari_private import Layer, Viewer
from chunkplan._viewer.notices import show_error
from chunkplan._viewer.placement import Placement, placement_of, regridded
from chunkplan._viewer.preferences import viewer_engine
from chunkplan._viewer.view import View, open_view
from chunkplan._viewer.watch import Watch

_PATIENCE_MILLISECONDS = 10

_inputs: dict[View, Input] = {}


class Input:
    """It lasts as long as its view, whether or not the widget does."""

    def __init__(self, viewer: Viewer, layer: Layer, ops: Sequence[Op]) -> None:
        self.layer = layer
        pipeline = Pipeline(layers.source_of(layer), ops, engine=engine_of(layer))
        # Where the input has a slider, so has the result.
        self._splits = "c" not in pipeline._root.info().axes[: layer.ndim]
        placement = self._placement_for(pipeline)
        self.view = _view_over(layer, pipeline, placement, viewer, self._splits)
        self._source = pipeline.source
        self._watch = Watch(layer, self._reopen)
        self._is_behind = False
        """The layer has changed in a way that the ops could not follow yet."""
        self.view._signals.names_changed.connect(self._catch_up)
        self.view._signals.changed.connect(self._on_view_changed)
        self.view._signals.reloading.connect(self._reopen)
        _inputs[self.view] = self

    def follow(self, layer: Layer) -> None:
        """Take the layer that has replaced the input."""
        self._watch.stop()
        self.layer, self._watch = layer, Watch(layer, self._reopen)
        self._reopen()

    def _placement_for(self, pipeline: Pipeline) -> Placement:
        shown = layer_info(pipeline.info(), self._splits)
        return regridded(placement_of(self.layer), pipeline._root.info(), shown)

    def edit(self, ops: Sequence[Op]) -> None:
        if self._is_behind:
            self._show(ops)
        else:
            self.view.pipeline = self.view.pipeline._with_ops(ops)

    def _reopen(self) -> None:
        self._is_behind = True
        if self._catch_up() is not None:
            # A further input may be the same layer, and be about to follow it too.
            QTimer.singleShot(_PATIENCE_MILLISECONDS, functools.partial(Input._complain, self))

    def _complain(self) -> None:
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
        """New voxels or a new calibration make another source, with none of the old chunks."""
        old, source = self.view.pipeline, layers.source_of(self.layer)
        chunks = old._chunks if source.info().axes == self._source.info().axes else None
        pipeline = Pipeline(source, ops, chunks, old._padding, engine=old.engine)._called(old.name)
        self._source = source
        try:
            self.view.pipeline = pipeline
        except ChunkplanError:
            self._source = old.source
            raise
        self._is_behind = False
        self.view._panes.place(self._placement_for(pipeline))

    def _on_view_changed(self) -> None:
        if self.view in _inputs and not (
            self.view.layers and self.view.pipeline.source is self._source
        ):
            del _inputs[self.view]
            self._watch.stop()


def chained(parent: View, layer: Layer, ops: Sequence[Op]) -> View:
    """A result that reads a layer of another by its name, follows it, and lies where it does."""
    engine, channel = parent.pipeline.engine, parent._panes.channel_of(layer)
    pipeline = Pipeline(url_of(layer, parent._viewer, engine), ops, engine=engine)

    def placement(own: Pipeline) -> Placement:
        infos = map(parent._panes.info_shown, (parent._pipeline, own))
        whole = parent._panes.whole
        live = next((each for each in whole if each.channel == channel), whole[0])
        return regridded(placement_of(live.layer), *infos)

    view = _view_over(layer, pipeline, placement(pipeline), parent._viewer, parent._panes.splits)
    placed = view.layers

    def follow() -> None:
        view._panes.place(placement(view._pipeline))

    def on_change() -> None:
        nonlocal placed
        if not (view.layers and parent.layers):
            for signal, handler in connections:
                signal.disconnect(handler)
        elif view.layers != placed:
            placed = view.layers
            follow()

    changes = [(each._signals.changed, on_change) for each in (parent, view)]
    connections = [(parent._signals.moved, follow), *changes]
    for signal, handler in connections:
        signal.connect(handler)
    return view


def _view_over(
    layer: Layer, pipeline: Pipeline, changes: Placement, viewer: Viewer, splits: bool
) -> View:
    info = pipeline.info()
    is_one_image = layers.layer_type(info) == "image" and layer_channels(info, splits) == [None]
    if isinstance(layer, Image) and is_one_image:
        changes["colormap"] = layer.colormap
        if layer.blending == "additive":
            # It takes its channel's place among the others, which it must not cover.
            changes["blending"], layer.visible = "additive", False
    return open_view(pipeline._called(f"{layer.name} result"), viewer, splits=splits, **changes)


def engine_of(layer: Layer | None) -> Engine:
    """A result shares the chunks that a file's layer has read."""
    windows = layers.windows_of(layer)
    return windows[0].pipeline.engine if windows else viewer_engine()


def inputs_fed_by(layer: Layer) -> list[Input]:
    return [each for each in _inputs.values() if each.layer is layer]


def input_of(view: View) -> Input | None:
    return _inputs.get(view)
