"""Whose axes and voxel size a layer has: a file's, an ordinary layer's or a pipeline's source's."""

from __future__ import annotations

from abc import ABC, abstractmethod

import numpy as np

from chunkplan._formats.overrides import Overrides
from chunkplan._graph.source import Source
from chunkplan._pipeline.derived import Named
from chunkplan._viewer import layers
from chunkplan._viewer.files import OpenFile, file_of
from chunkplan._viewer.inputs import input_of
from chunkplan._viewer.napari_private import Layer, Viewer
from chunkplan._viewer.view import View, view_of, views_in


class Subject(ABC):
    @property
    @abstractmethod
    def source(self) -> Source: ...

    @abstractmethod
    def override(self, overrides: Overrides) -> None: ...


def subject_of(layer: Layer, viewer: Viewer) -> Subject:
    if (file := file_of(layer)) is not None:
        return _File(file)
    if (view := view_of(layer)) is None:
        return _Ordinary(layer)
    if isinstance(source := view.pipeline.source, Named):
        for parent in views_in(viewer):
            if parent._link.is_read_as(source._name):
                return subject_of(parent.layers[0], viewer)
    feed = input_of(view)
    return _Shown(view) if feed is None else subject_of(feed.layer, viewer)


class _File(Subject):
    def __init__(self, file: OpenFile) -> None:
        self._file = file

    @property
    def source(self) -> Source:
        return self._file.source

    def override(self, overrides: Overrides) -> None:
        self._file.override(overrides)


class _Shown(Subject):
    def __init__(self, view: View) -> None:
        self._view = view

    @property
    def source(self) -> Source:
        return self._view.pipeline._root

    def override(self, overrides: Overrides) -> None:
        self._view.pipeline = self._view.pipeline._on(overrides.over(self.source))


class _Ordinary(Subject):
    def __init__(self, layer: Layer) -> None:
        self._layer = layer

    @property
    def source(self) -> Source:
        return layers.source_of(self._layer)

    def override(self, overrides: Overrides) -> None:
        layer, info = self._layer, overrides.over(self.source).info()
        # Whether its last axis is colours is the layer's own affair.
        placement = layers.own_placement(info, layer.ndim)
        layer.axis_labels, layer.units = placement["axis_labels"], placement["units"]
        layer.scale = np.copysign(placement["scale"], layer.scale)
