"""A view that is fed by an ordinary napari layer, and follows it."""

from __future__ import annotations

from collections.abc import Sequence

from napari.layers import Image
from qtpy.QtCore import QTimer

from chunkplan._errors import ChunkplanError
from chunkplan._graph.op import Op
from chunkplan._pipeline.engine import Engine
from chunkplan._pipeline.pipeline import Pipeline
from chunkplan._viewer import layers
from chunkplan._viewer.napari_private import Layer, Viewer, history_position
from chunkplan._viewer.notices import show_error
from chunkplan._viewer.placement import PLACEMENT, Placement, placement_of, regridded
from chunkplan._viewer.view import View, open_view

_inputs: dict[View, Input] = {}


class Input:
    """It lasts as long as its view, whether or not the widget does."""

    def __init__(self, viewer: Viewer, layer: Layer, ops: Sequence[Op]) -> None:
        self.layer = layer
        pipeline = Pipeline(
            layers.source_of(layer), ops, name=f"{layer.name} result", engine=_engine_of(layer)
        )
        changes = self._placement_for(pipeline)
        if isinstance(layer, Image) and layers.layer_type(pipeline.info()) == "image":
            changes["colormap"] = layer.colormap
        self.view = open_view(pipeline, viewer, **changes)
        self._source = pipeline.source
        self._listen()
        # Labels announces a stroke before it has written it.
        self._soon = QTimer()
        self._soon.setSingleShot(True)
        self._soon.timeout.connect(self._reopen)
        self.view._signals.changed.connect(self._on_view_changed)
        _inputs[self.view] = self

    def follow(self, layer: Layer) -> None:
        """Take the layer that has replaced the input."""
        self._stop_listening()
        self.layer = layer
        self._listen()
        self._reopen()

    def _listen(self) -> None:
        events = self.layer.events
        self._history = history_position(self.layer)
        events.set_data.connect(self._on_layer_sliced)
        self._events = [getattr(events, n) for n in ("data", "paint", *PLACEMENT) if n in events]
        for event in self._events:
            event.connect(self._on_layer_changed)

    def _stop_listening(self) -> None:
        self.layer.events.set_data.disconnect(self._on_layer_sliced)
        for event in self._events:
            event.disconnect(self._on_layer_changed)

    def _placement_for(self, pipeline: Pipeline) -> Placement:
        return regridded(placement_of(self.layer), pipeline._root.info(), pipeline.info())

    def _on_layer_sliced(self) -> None:
        if history_position(self.layer) != self._history:
            self._on_layer_changed()

    def _on_layer_changed(self) -> None:
        self._soon.start(0)

    def _reopen(self) -> None:
        """New voxels or a new calibration make another source, with none of the old chunks."""
        old, self._history = self.view.pipeline, history_position(self.layer)
        try:
            source = layers.source_of(self.layer)
            pipeline = Pipeline(source, old.ops, name=old.name, engine=old.engine)
            self._source = source
            self.view.pipeline = pipeline
        except ChunkplanError as error:
            self._source = old.source
            show_error(f"{old.name} no longer follows {self.layer.name}: {error}")
            return
        for name, value in self._placement_for(pipeline).items():
            setattr(self.view.layers[0], name, value)

    def _on_view_changed(self) -> None:
        if self.view in _inputs and not (
            self.view.layers and self.view.pipeline.source is self._source
        ):
            del _inputs[self.view]
            self._soon.stop()
            self._stop_listening()


def _engine_of(layer: Layer) -> Engine | None:
    """A result shares the chunks that a file's layer has read."""
    shown = layers.pipeline_of(layer)
    return None if shown is None else shown.engine


def inputs_fed_by(layer: Layer) -> list[Input]:
    return [each for each in _inputs.values() if each.layer is layer]


def input_of(view: View) -> Input | None:
    return _inputs.get(view)
