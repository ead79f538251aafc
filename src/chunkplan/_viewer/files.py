"""Show a file as a layer for each of its channels and label images, and correct its calibration."""

from __future__ import annotations

import functools
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from typing import Any, NamedTuple

import numpy as np

from chunkplan._errors import ChunkplanError, SourceError
from chunkplan._formats.overrides import Overrides, Rearranged
from chunkplan._graph.source import Channel, Source
from chunkplan._grid import ArrayInfo
from chunkplan._grid.info import channel_count
from chunkplan._pipeline.binding import Named
from chunkplan._pipeline.display import is_colour
from chunkplan._pipeline.engine import Engine
from chunkplan._pipeline.open import open_with
from chunkplan._pipeline.pipeline import Pipeline, reopened
from chunkplan._viewer import layers
from chunkplan._viewer.inputs import input_of, inputs_fed_by
from chunkplan._viewer.napari_private import Layer, Viewer
from chunkplan._viewer.notices import ask, plain, show_warning
from chunkplan._viewer.preferences import viewer_engine
from chunkplan._viewer.view import LayerData, View, layers_for_napari, open_view, view_of, views_in

_files: dict[View, OpenFile] = {}


class _Part(NamedTuple):
    """What one layer shows of a file, and its changes to the layer's arguments."""

    pipeline: Pipeline
    changes: dict[str, Any]


class OpenFile:
    """A file in a viewer, with a view for each part. It lasts as long as any of its layers.

    A part's key is a channel's number, a label image's name, or None for the whole image.
    """

    def __init__(
        self,
        source: Source,
        labels: Mapping[str, Source | SourceError],
        engine: Engine | None = None,
        show_singly: Callable[[Source, Viewer], None] | None = None,
    ) -> None:
        """`show_singly` is offered if it is only a guess that the source's files are one image."""
        self.source = source
        self._engine = engine or viewer_engine()
        self._labels = {name: each for name, each in labels.items() if isinstance(each, Source)}
        self._parts = self._parts_of(source, self._labels)
        self._views: dict[object, View] = {}
        errors = (each for each in labels.values() if isinstance(each, SourceError))
        for note in (*source.notes, *errors):
            if note == source.guess and show_singly is not None:
                ask(f"{source.name}: {note}", "Open singly", self._on_open_singly, show_singly)
            else:
                show_warning(f"{source.name}: {note}")

    def show_in(self, viewer: Viewer) -> list[View]:
        return [self._show(key, viewer) for key in self._parts]

    def layers_for(self, viewers: Sequence[Viewer]) -> list[LayerData]:
        """Return the layers for napari to add to one of `viewers` itself."""
        keys = {part.pipeline: key for key, part in self._parts.items()}
        changes = dict(self._parts.values())
        return layers_for_napari(changes, viewers, lambda v: self._keep(keys[v.pipeline], v))

    def override(self, overrides: Overrides) -> None:
        """Show the file under other axes or another voxel size. Results follow their layers."""
        if (source := overrides.over(self.source)) is not self.source:
            old = self.source.info()
            self._replace(source, {n: _like(each, old, source) for n, each in self._labels.items()})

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
                layers.take_units(each.layers[0], units)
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
        pipeline, changes = self._parts[key]
        view = open_view(pipeline, viewer, **changes)
        self._keep(key, view)
        return view

    def _keep(self, key: object, view: View) -> None:
        def on_changed() -> None:
            is_ours = view.layers and key in self._parts and not view.pipeline.ops
            if not is_ours and _files.pop(view, None) is not None:
                del self._views[key]

        self._views[key] = view
        _files[view] = self
        view.signals.changed.connect(on_changed)
        view.signals.reloading.connect(lambda: self._reload() if view in _files else None)

    def _on_open_singly(self, show_singly: Callable[[Source, Viewer], None]) -> None:
        if self._views:
            show_singly(self.source, next(iter(self._views.values())).viewer)

    def _parts_of(self, source: Source, labels: dict[str, Source]) -> dict[object, _Part]:
        info = source.info()
        name = plain(source.name)
        count = channel_count(info)
        channels = source.channels or [Channel()] * count
        axes = [letter for letter in "tzyx" if letter in info.axes]
        parts: dict[object, _Part] = {}
        if is_colour(source):
            parts[None] = self._part(source, [*axes, "c"], name)
        elif count > layers.MAX_CHANNEL_LAYERS:
            parts[None] = self._part(source, [a for a in "tczyx" if a in info.axes], name)
        else:
            for number, channel in enumerate(channels):
                title = name if count == 1 else layers.channel_title(channel, number, name)
                part = self._part(source, axes, title, number)
                part.changes["visible"] = layers.is_active(channels, number)
                if info.kind == "image":
                    part.changes.update(layers.colouring(channel, number, count))
                parts[number if count > 1 else None] = part
        for title, labelled in labels.items():
            axes = [letter for letter in "tzyx" if letter in (*info.axes, *labelled.info().axes)]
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
        return _Part(pipeline, {"visible": True})


def file_of(layer: Layer | None) -> OpenFile | None:
    return next((file for view, file in _files.items() if layer in view.layers), None)


def labels_of(source: Source) -> dict[str, Source | SourceError]:
    """Open an image's label images by name. A broken one gives its error, and raises nothing."""
    found: dict[str, Source | SourceError] = {}
    overrides = Overrides(forbidden_is_empty=source.forbidden_is_empty)
    for member in source.labels:
        try:
            found[member.name] = open_with(member.target, overrides)
        except SourceError as error:
            found[member.name] = error
    return found


def _like(labels: Source, old: ArrayInfo, image: Source) -> Source:
    """Return labels that are stretched and renamed as their image has been, from `old`."""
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


class CalibrationSource(NamedTuple):
    """Whatever gives a layer its axes and voxel size: a file, a pipeline's source or a layer."""

    get_source: Callable[[], Source]
    override: Callable[[Overrides], None]

    @property
    def source(self) -> Source:
        return self.get_source()


def calibration_source_of(layer: Layer, viewer: Viewer) -> CalibrationSource:
    """Return what to correct so that a layer, and all that is made from the same voxels, follow."""
    if (file := file_of(layer)) is not None:
        return CalibrationSource(lambda: file.source, file.override)
    if (view := view_of(layer)) is None:
        return CalibrationSource(
            lambda: layers.source_of(layer), functools.partial(_override_layer, layer)
        )
    if isinstance(source := view.pipeline.source, Named):
        for parent in views_in(viewer):
            if parent.link.is_read_as(source.name):
                return calibration_source_of(parent.layers[0], viewer)
    if (feed := input_of(view)) is not None:
        return calibration_source_of(feed.layer, viewer)
    return CalibrationSource(lambda: view.pipeline.root, functools.partial(_override_view, view))


def _override_view(view: View, overrides: Overrides) -> None:
    view.pipeline = view.pipeline.on_source(overrides.over(view.pipeline.root))


def _override_layer(layer: Layer, overrides: Overrides) -> None:
    # Whether its last axis is colours is the layer's own affair.
    placement = layers.own_placement(overrides.over(layers.source_of(layer)).info(), layer.ndim)
    layer.axis_labels = placement["axis_labels"]
    layer.units = placement["units"]
    layer.scale = np.copysign(placement["scale"], layer.scale)
