"""Any image layer as ``dataset://name``, which follows the layer."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from chunkplan._errors import ChunkplanError
from chunkplan._pipeline.datasets import SCHEME
from chunkplan._pipeline.engine import Engine
from chunkplan._pipeline.pipeline import Pipeline
from chunkplan._viewer import layers
from chunkplan._viewer.napari_private import Layer, Viewer, qt_window
from chunkplan._viewer.notices import show_error
from chunkplan._viewer.view import view_of
from chunkplan._viewer.watch import Watch
from chunkplan.ops import SelectChannel

_named: dict[tuple[Layer, Engine], _NamedLayer] = {}


def url_of(layer: Layer, viewer: Viewer, engine: Engine) -> str:
    view = view_of(layer)
    if view is not None and view._input_channel(layer) is None:
        return view._link.url_in(engine, layer.name)
    if (layer, engine) not in _named:
        _named[layer, engine] = _NamedLayer(layer, viewer, engine)
    return SCHEME + _named[layer, engine].name


def layer_named(name: str, among: Sequence[Layer]) -> Layer | None:
    own = {layer for (layer, _), each in _named.items() if each.name == name}
    shown = (each for each in among if (view := view_of(each)) and view._link.is_read_as(name))
    return next((each for each in among if each in own), next(shown, None))


class _NamedLayer:
    """An ordinary layer, or a channel. What reads it keeps its last voxels once it is gone."""

    def __init__(self, layer: Layer, viewer: Viewer, engine: Engine) -> None:
        self._layer, self._engine, self.name = layer, engine, engine._datasets.unused(layer.name)
        self._pipeline = self._published()
        self._watch, self._removals = Watch(layer, self._reopen), viewer.layers.events.removed
        self._removals.connect(self._on_removed)
        if (window := qt_window(viewer)) is not None:
            window.destroyed.connect(self._close)

    def _published(self) -> Pipeline:
        layer, engine = self._layer, self._engine
        view = view_of(layer)
        if view is None or (channel := view._input_channel(layer)) is None:
            return Pipeline(layers.source_of(layer), name=self.name, engine=engine)
        whole = view._link.url_in(engine, view._panes.title(view.pipeline))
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
            self._watch.stop()
            self._removals.disconnect(self._on_removed)
            self._engine._datasets.let_go(self._pipeline)
