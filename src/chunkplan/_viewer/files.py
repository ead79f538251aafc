"""A file in the viewer: a layer for each of its channels and label images."""

from __future__ import annotations

import functools
from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from contextlib import suppress
from typing import Any, NamedTuple

import numpy as np

from chunkplan._errors import ChunkplanError, SourceError
from chunkplan._formats.overrides import Overrides, Rearranged
from chunkplan._graph.source import Channel, Source
from chunkplan._grid import ArrayInfo
from chunkplan._grid.info import channel_count
from chunkplan._pipeline.display import is_colour
from chunkplan._pipeline.engine import Engine
from chunkplan._pipeline.open import Named, open_with
from chunkplan._pipeline.pipeline import Pipeline
from chunkplan._pipeline.worker import reopened
from chunkplan._viewer import layers
from chunkplan._viewer.inputs import input_of, inputs_fed_by
from chunkplan._viewer.layers import (
    MAX_CHANNEL_LAYERS,
    channel_title,
    colouring,
    is_active,
    take_units,
)
from chunkplan._viewer.napari_private import Layer, Viewer
from chunkplan._viewer.notices import ask, plain, show_warning
from chunkplan._viewer.preferences import viewer_engine
from chunkplan._viewer.view import View, open_view, view_of, views_in

# --- A file in the viewer: a layer for each of its channels and label images.

_files: dict[View, OpenFile] = {}


class Labelling(NamedTuple):
    name: str
    source: Source | ChunkplanError


class _Part(NamedTuple):
    pipeline: Pipeline
    looks: dict[str, Any]
    is_visible: bool = True


def labels_of(source: Source) -> list[Labelling]:
    """It reads metadata. Labels that are broken do not keep the image from opening."""
    found = []
    for member in source.labels:
        try:
            overrides = Overrides(forbidden_is_empty=source.forbidden_is_empty)
            found.append(Labelling(member.name, open_with(member.target, overrides)))
        except SourceError as error:
            found.append(Labelling(member.name, error))
    return found


class OpenFile:
    """It lasts as long as any of its layers."""

    def __init__(
        self,
        source: Source,
        labels: Sequence[Labelling],
        engine: Engine | None = None,
        show_singly: Callable[[Source, Viewer], None] | None = None,
    ) -> None:
        self.source = source
        self._engine = engine or viewer_engine()
        self._labels = {name: each for name, each in labels if isinstance(each, Source)}
        self._parts = self._parts_of(source, self._labels)
        self._views: dict[object, View] = {}
        for note in (*source.notes, *(each for _, each in labels if not isinstance(each, Source))):
            if note == source.guess and show_singly is not None:
                ask(f"{source.name}: {note}", "Open singly", self._offer_singly, show_singly)
            else:
                show_warning(f"{source.name}: {note}")

    def _offer_singly(self, show_singly: Callable[[Source, Viewer], None]) -> None:
        if self._views:
            show_singly(self.source, next(iter(self._views.values())).viewer)

    def show_in(self, viewer: Viewer) -> list[View]:
        return [self._show(key, viewer) for key in self._parts]

    def layer_data_for(self, viewers: Sequence[Viewer]) -> list[tuple[Any, dict[str, Any], str]]:
        """For layers that come alive when napari adds them to one of `viewers`.

        With no viewer there is no window to keep moving, and they are ordinary dask layers.
        """
        waiting = {part.pipeline: key for key, part in self._parts.items()}
        handlers: list[tuple[Any, Callable[[Any], None]]] = []

        def take_over(viewer: Viewer, event: Any) -> None:
            if (pipeline := layers.pipeline_of(event.value)) is not None and pipeline in waiting:
                self._keep(key := waiting.pop(pipeline), View(pipeline, viewer, event.value))
                event.value.visible = self._parts[key].is_visible
            while handlers and not waiting:
                inserted, handler = handlers.pop()
                inserted.disconnect(handler)

        for viewer in viewers:
            handlers.append((viewer.layers.events.inserted, functools.partial(take_over, viewer)))
            viewer.layers.events.inserted.connect(handlers[-1][1], position="last")
        return [
            (
                layers.layer_data(pipeline),
                layers.layer_arguments(pipeline) | looks | {"visible": is_visible and not viewers},
                layers.layer_type(pipeline.info()),
            )
            for pipeline, looks, is_visible in self._parts.values()
        ]

    def override(self, overrides: Overrides) -> None:
        """Show it under other axes or another voxel size. Results follow their layers."""
        source = overrides.over(self.source)
        if source is self.source:
            return
        labels = {
            name: _like(each, self.source.info(), source) for name, each in self._labels.items()
        }
        self._replace(source, labels)

    def _reload(self) -> None:
        # The view tries for itself next, and says why it cannot.
        with suppress(ChunkplanError):
            source, *labels = (
                reopened(Pipeline(each, engine=self._engine)).root
                for each in (self.source, *self._labels.values())
            )
            self._replace(source, dict(zip(self._labels, labels, strict=True)))

    def _replace(self, source: Source, labels: dict[str, Source]) -> None:
        parts = self._parts_of(source, labels)
        before = self._parts
        self.source = source
        self._labels = labels
        self._parts = parts
        views = dict(self._views)
        viewer = next(iter(views.values())).viewer
        fed = {key: inputs_fed_by(view.layers[0]) for key, view in views.items()}
        units = layers.own_placement(next(iter(parts.values())).pipeline.info())["units"]
        for key, view in views.items():
            for each in (view, *(feed.view for feed in fed[key])):
                take_units(each.layers[0], units)
        for key, part in parts.items():
            if key in views:
                views[key].pipeline = part.pipeline
            elif key not in before:
                self._show(key, viewer)
        first = next(view for key, view in self._views.items() if key in parts)
        for key, view in views.items():
            for feed in fed[key]:
                feed.follow((view if key in parts else first).layers[0])
            if key not in parts:
                viewer.layers.remove(view.layers[0])

    def _show(self, key: object, viewer: Viewer) -> View:
        pipeline, looks, is_visible = self._parts[key]
        view = open_view(pipeline, viewer, **looks)
        view.layers[0].visible = is_visible
        return self._keep(key, view)

    def _keep(self, key: object, view: View) -> View:
        def on_changed() -> None:
            is_ours = view.layers and key in self._parts and not view.pipeline.ops
            if not is_ours and _files.pop(view, None) is not None:
                del self._views[key]

        self._views[key], _files[view] = view, self
        view.signals.changed.connect(on_changed)
        view.signals.reloading.connect(lambda: self._reload() if view in _files else None)
        return view

    def _parts_of(self, source: Source, labels: dict[str, Source]) -> dict[object, _Part]:
        """By what each shows: a channel's number, a label image's name, or None for all."""
        info = source.info()
        name = plain(source.name)
        count = channel_count(info)
        channels = source.channels or [Channel()] * count
        axes = [letter for letter in "tzyx" if letter in info.axes]
        parts: dict[object, _Part] = {}
        if is_colour(source):
            parts[None] = self._part(source, [*axes, "c"], name)
        elif count > MAX_CHANNEL_LAYERS:
            axes = [letter for letter in "tczyx" if letter in info.axes]
            parts[None] = self._part(source, axes, name)
        else:
            for number, channel in enumerate(channels):
                title = name if count == 1 else channel_title(channel, number, name)
                part = self._part(source, axes, title, number)
                part = part._replace(is_visible=is_active(channels, number))
                parts[number if count > 1 else None] = part
                if info.kind == "image":
                    part.looks.update(colouring(channel, number, count))
        for title, labelled in labels.items():
            axes = [each for each in "tzyx" if each in (*info.axes, *labelled.info().axes)]
            parts[title] = self._part(labelled, axes, plain(title), like=info)
        return parts

    def _part(
        self,
        source: Source,
        axes: Sequence[str],
        name: str,
        channel: int = 0,
        like: ArrayInfo | None = None,
    ) -> _Part:
        if tuple(axes) != source.info().axes:
            source = Rearranged(source, axes, channel, like)
        pipeline = Pipeline(source, engine=self._engine).named(name)
        # What napari cannot show is refused before any layer is made or changed.
        layers.layer_data(pipeline)
        return _Part(pipeline, {})


def file_of(layer: Layer | None) -> OpenFile | None:
    return next((file for view, file in _files.items() if layer in view.layers), None)


def _like(labels: Source, old: ArrayInfo, image: Source) -> Source:
    """Labels, stretched and renamed as their image has been."""
    own = labels.info()
    new = image.info()
    axes = list(own.axes)
    sizes = list(own.voxel_size)
    units = list(own.units)
    for axis, letter in enumerate(own.axes):
        if letter in old.axes:
            at = old.axes.index(letter)
            axes[axis] = new.axes[at]
            units[axis] = new.units[at]
            sizes[axis] *= new.voxel_size[at] / old.voxel_size[at]
    return Overrides(axes, sizes, units, forbidden_is_empty=image.forbidden_is_empty).over(labels)


# --- Whose axes and voxel size a layer has: a file's, an ordinary layer's or a pipeline's source's.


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
            if parent.link.is_read_as(source.name):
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
        return self._view.pipeline.root

    def override(self, overrides: Overrides) -> None:
        self._view.pipeline = self._view.pipeline.on_source(overrides.over(self.source))


class _Ordinary(Subject):
    def __init__(self, layer: Layer) -> None:
        self._layer = layer

    @property
    def source(self) -> Source:
        return layers.source_of(self._layer)

    def override(self, overrides: Overrides) -> None:
        layer = self._layer
        info = overrides.over(self.source).info()
        # Whether its last axis is colours is the layer's own affair.
        placement = layers.own_placement(info, layer.ndim)
        layer.axis_labels = placement["axis_labels"]
        layer.units = placement["units"]
        layer.scale = np.copysign(placement["scale"], layer.scale)
