"""A view that is fed by an ordinary napari layer, and follows it."""

from __future__ import annotations

from collections.abc import Sequence

from napari.layers import Image

from chunkplan._errors import ChunkplanError
from chunkplan._graph.op import Op
from chunkplan._pipeline.engine import Engine, default_engine
from chunkplan._pipeline.pipeline import Pipeline
from chunkplan._viewer import layers
from chunkplan._viewer.napari_private import Layer, Viewer
from chunkplan._viewer.notices import show_error
from chunkplan._viewer.placement import Placement, placement_of, regridded
from chunkplan._viewer.view import View, open_view
from chunkplan._viewer.watch import Watch

_inputs: dict[View, Input] = {}


class Input:
    """It lasts as long as its view, whether or not the widget does."""

    def __init__(self, viewer: Viewer, layer: Layer, ops: Sequence[Op]) -> None:
        self.layer = layer
        pipeline = Pipeline(layers.source_of(layer), ops, engine=engine_of(layer))
        self.view = _view_over(layer, pipeline, self._placement_for(pipeline), viewer)
        self._source = pipeline.source
        self._watch = Watch(layer, self._reopen)
        self.view._signals.changed.connect(self._on_view_changed)
        _inputs[self.view] = self

    def follow(self, layer: Layer) -> None:
        """Take the layer that has replaced the input."""
        self._watch.stop()
        self.layer, self._watch = layer, Watch(layer, self._reopen)
        self._reopen()

    def _placement_for(self, pipeline: Pipeline) -> Placement:
        return regridded(placement_of(self.layer), pipeline._root.info(), pipeline.info())

    def _reopen(self) -> None:
        """New voxels or a new calibration make another source, with none of the old chunks."""
        old = self.view.pipeline
        try:
            source = layers.source_of(self.layer)
            pipeline = Pipeline(source, old.ops, engine=old.engine)._called(old.name)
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
            self._watch.stop()


def chained(parent: View, ops: Sequence[Op]) -> View:
    """A result that reads another by its name, and so follows it."""
    (layer,), engine = parent.layers, parent.pipeline.engine
    pipeline = Pipeline(parent._link.url_in(engine, layer.name), ops, engine=engine)
    placement = regridded(placement_of(layer), parent.pipeline.info(), pipeline.info())
    return _view_over(layer, pipeline, placement, parent._viewer)


def _view_over(layer: Layer, pipeline: Pipeline, changes: Placement, viewer: Viewer) -> View:
    if isinstance(layer, Image) and layers.layer_type(pipeline.info()) == "image":
        changes["colormap"] = layer.colormap
    return open_view(pipeline._called(f"{layer.name} result"), viewer, **changes)


def engine_of(layer: Layer | None) -> Engine:
    """A result shares the chunks that a file's layer has read."""
    shown = layers.pipeline_of(layer)
    return default_engine() if shown is None else shown.engine


def inputs_fed_by(layer: Layer) -> list[Input]:
    return [each for each in _inputs.values() if each.layer is layer]


def input_of(view: View) -> Input | None:
    return _inputs.get(view)
