"""What the Measure tab measures, worked out from the layers that the user has chosen."""

from __future__ import annotations

import enum
from collections.abc import Callable
from dataclasses import dataclass, field

from napari.layers import Labels

from chunkplan._errors import InputError
from chunkplan._graph.source import Selection, Source
from chunkplan._grid.info import channel_count
from chunkplan._pipeline.pipeline import Pipeline
from chunkplan._viewer.files import file_of
from chunkplan._viewer.inputs import engine_of, url_of
from chunkplan._viewer.napari_private import Layer, Viewer
from chunkplan._viewer.sight import Site
from chunkplan._viewer.view import View, view_of
from chunkplan.ops import SelectChannel

NO_LAYER = "Open an image, make a mask or labels of it, and choose those under Layer."
NO_OBJECTS = (
    "This is an image, not a mask or labels. In the Pipeline tab, add Threshold to make a mask "
    "of it, or choose a mask or labels under Layer."
)


class Intensity(enum.Enum):
    """The choices of an intensity image that are not a layer."""

    SOURCE = "Source, all channels"
    NONE = "None"


@dataclass(frozen=True)
class Subject:
    """A mask or labels, and an image. Two are equal only if their tables would be."""

    objects: Pipeline = field(compare=False)
    image: Pipeline | None = field(compare=False)
    is_image_optional: bool = field(compare=False)
    """Whether the image is only the default, to be left out if it lies on another grid."""
    key: object

    @classmethod
    def of(cls, objects: Pipeline, image: Pipeline | None, is_image_optional: bool) -> Subject:
        key = [
            each and (each.node.lineage, each.info(), each.node.ended is None, id(each.engine))
            for each in (objects, image)
        ]
        return cls(objects, image, is_image_optional, key)


class SubjectFinder:
    """Finds the subject of some layers. It keeps the pipelines that it made last, to be quick."""

    def __init__(self, viewer: Viewer) -> None:
        self._viewer = viewer
        self._made: dict[object, Pipeline] = {}
        self._made_before: dict[object, Pipeline] = {}

    def find(
        self, layer: Layer | None, view: View | None, intensity: Intensity | Layer
    ) -> tuple[Site, Subject]:
        """Return where the objects are shown, and what they are. It raises if there are none."""
        self._made_before = self._made
        self._made = {}
        try:
            site, objects = self._objects(layer, view or view_of(layer))
            if not isinstance(intensity, Intensity):
                image: Pipeline | None = self._following(intensity, objects)
            elif intensity is Intensity.SOURCE and (source := _source_of(objects, site.layer)):
                image = self._kept(source, lambda: Pipeline(source, engine=objects.engine))
            else:
                image = None
        finally:
            self._made_before = {}
        return site, Subject.of(objects, image, intensity is Intensity.SOURCE)

    def forget(self) -> None:
        self._made = {}

    def _objects(self, layer: Layer | None, view: View | None) -> tuple[Site, Pipeline]:
        if view is None or not view.layers:
            if layer is None or layer not in self._viewer.layers:
                raise InputError(NO_LAYER)
            if not isinstance(layer, Labels) and layer.dtype != bool:
                raise InputError(NO_OBJECTS)
            objects = self._following(layer, None)
            site = Site(self._viewer, layer, objects.info().axes[: layer.ndim])
            channel = None
        else:
            objects = view.shown
            if objects.info().kind == "image" and objects.info().dtype != bool:
                raise InputError(NO_OBJECTS)
            lives = view.live_layers
            live = (
                lives.whole_of(lives.live_of(layer).channel)
                if layer in view.layers
                else lives.anchor
            )
            site = Site.of_live(self._viewer, lives, live, objects.info())
            channel = live.channel
        if (count := channel_count(objects.info())) == 1:
            return site, objects
        if channel is None:
            slider = site.voxel_at(self._viewer.dims.point).get("c", 0)
            channel = min(max(round(slider), 0), count - 1)
        ops = [SelectChannel(channel=channel)]
        return site, self._kept((objects, channel), lambda: Pipeline(objects, ops))

    def _following(self, layer: Layer, beside: Pipeline | None) -> Pipeline:
        """Return a layer's voxels as they are now."""
        engine = engine_of(layer) if beside is None else beside.engine
        url = url_of(layer, self._viewer, engine)
        return self._kept((url, id(engine)), lambda: Pipeline(url, engine=engine))

    def _kept(self, key: object, make: Callable[[], Pipeline]) -> Pipeline:
        self._made[key] = self._made.get(key) or self._made_before.get(key) or make()
        return self._made[key].frozen()


def _source_of(objects: Pipeline, layer: Layer) -> Source | None:
    """Return the image that objects were found in, with the channels that a file's layer lacks."""
    file = file_of(layer)
    source = objects.root if file is None else file.source
    target = source.origin and source.origin.target
    if isinstance(target, Selection) and target.channel is not None:
        source = target.source
    return source if source.info().kind == "image" else None
