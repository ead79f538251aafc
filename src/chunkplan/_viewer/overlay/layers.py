"""The napari layers that lie over an image: its plan, and a field's arrows."""

from __future__ import annotations

from collections.abc import Sequence
from contextlib import ExitStack
from typing import Any

import napari.layers
import numpy as np
from napari.utils import Colormap

from chunkplan._viewer.layers import PLACEMENT, Placement, placement_of, resampled
from chunkplan._viewer.napari_private import (
    HasNoThumbnail,
    IgnoresSliders,
    Layer,
    PermutesVertices,
    Viewer,
    make_canvas_current,
    repaint,
    without_refresh,
)
from chunkplan._viewer.overlay.colouring import CLEAR, SHADE_LIMITS, Drawing, colour_table
from chunkplan._viewer.sampling import Quiver

_ARROW_WIDTH_PER_SPACING = 0.07


class Overlay:
    """The layer that shows a `Drawing`: an Image in 2D and a Surface in 3D.

    It lies inside the image's extent, so the sliders and Reset View do not notice it. `kept` is the
    pipeline's axis for each of the image's.
    """

    def __init__(self, viewer: Viewer, image: Layer, kept: Sequence[int], title: str) -> None:
        self.image = image
        self.drawing: Drawing | None = None
        self._viewer = viewer
        self._kept = kept
        self._name = f"plan of {title}"
        self.layer = self._add_layer(Image, np.full((1,) * image.ndim, CLEAR, np.uint8), image)

    def only_recolours(self, drawing: Drawing | None) -> bool:
        """Return whether a drawing is a raster in the same place, which is quick to show."""
        if self.drawing is None or drawing is None or not isinstance(self.layer, Image):
            return False
        return _place(self.drawing) == _place(drawing)

    def draw(self, drawing: Drawing | None) -> None:
        only_recolours = self.only_recolours(drawing)
        self.drawing = drawing
        cls = Surface if len(self._axes) > 2 else Image
        if only_recolours:
            self.layer.data[...] = self._data()
            repaint(self._viewer, self.layer)
        elif drawing is None or isinstance(self.layer, cls):
            move(self.layer, self._placement(), self._data())
        else:
            old = self.layer
            self.layer = self._add_layer(cls, self._data(), old)
            remove(self._viewer, old)
            self.layer.name = old.name
            self.layer.opacity = old.opacity
            self.layer.visible = old.visible

    def follow_image(self) -> None:
        move(self.layer, self._placement(), self.layer.data)

    def retitle(self, title: str) -> None:
        self.layer.name = self._name = f"plan of {title}"

    def _add_layer(self, cls: type, data: Any, above: Layer) -> Layer:
        options = {"rgb": False, "projection_mode": "none"} if cls is Image else {"shading": "none"}
        layer = cls(
            data,
            name=self._name,
            colormap=Colormap(colour_table(), name="chunk states", interpolation="zero"),
            contrast_limits=SHADE_LIMITS,
            blending="translucent_no_depth",
            **options,
            **self._placement(),
        )
        insert_above(self._viewer, layer, above)
        return layer

    @property
    def _axes(self) -> list[int]:
        """The image's axes that the drawing spans."""
        return [*map(self._kept.index, self.drawing.scene.area.axes)] if self.drawing else []

    def _placement(self) -> Placement:
        if self.drawing is None:
            return spanning(self.image)
        area = self.drawing.scene.area
        return spanning(self.image, self._axes, area.origin, area.step)

    def _data(self) -> Any:
        ndim = self.image.ndim
        axes = self._axes
        if self.drawing is None:
            if isinstance(self.layer, Image):
                return np.full((1,) * ndim, CLEAR, np.uint8)
            return np.zeros((3, ndim)), np.array([[0, 1, 2]]), np.full(3, CLEAR, np.float32)
        data = self.drawing.data
        if len(axes) == 2:
            return np.expand_dims(data[0], [axis for axis in range(ndim) if axis not in axes])
        vertices = np.zeros((len(data[0]), ndim))
        vertices[:, axes] = data[0]
        return vertices, *data[1:]


class VectorOverlay:
    """The layer that shows a field's arrows. It takes the same arguments as `Overlay`."""

    def __init__(self, viewer: Viewer, image: Layer, kept: Sequence[int], title: str) -> None:
        self.image = image
        self._kept = kept
        self._quiver: Quiver | None = None
        self.layer = napari.layers.Vectors(
            ndim=image.ndim,
            edge_color="yellow",
            vector_style="arrow",
            opacity=1.0,
            blending="translucent_no_depth",
            projection_mode="none",
            **spanning(image),
        )
        self.retitle(title)
        insert_above(viewer, self.layer, image)

    def draw(self, quiver: Quiver | None) -> None:
        old = self._quiver
        if quiver is not old and not (quiver and old and quiver.looks_like(old)):
            self._quiver = quiver
            self.follow_image()
            self.retitle(self._title)

    def follow_image(self) -> None:
        quiver = self._quiver
        axes = [] if quiver is None else [*map(self._kept.index, quiver.axes)]
        count = 0 if quiver is None else len(quiver.vectors)
        # An async slice that is still under way would index past fewer, so the rest are empty.
        vectors = np.zeros((max(count, len(self.layer.data)), 2, self.image.ndim))
        if quiver is not None:
            vectors[:count, :, axes] = quiver.vectors
            vectors[count:, 0] = vectors[:1, 0]
            if self.layer.edge_width != (width := quiver.spacing * _ARROW_WIDTH_PER_SPACING):
                self.layer.edge_width = width
        move(self.layer, spanning(self.image, axes), vectors)

    def retitle(self, title: str) -> None:
        self._title = title
        gain = 1 if self._quiver is None else self._quiver.gain
        self.layer.name = f"field of {title}" + f" × {gain}" * (gain > 1)


# napari takes a layer's type from the name of its class.
class Image(IgnoresSliders, HasNoThumbnail, napari.layers.Image):  # type: ignore[misc]
    """A raster whose fine pixels do not make the sliders' steps finer."""

    @property
    def extent(self) -> Any:
        extent = napari.layers.Image.extent.func(self)
        return extent._replace(step=np.full_like(extent.step, 1e30))


class Surface(PermutesVertices, napari.layers.Surface):  # type: ignore[misc]
    pass


def is_picture(layer: Layer) -> bool:
    """Return whether a layer is an Image or Labels layer, other than an overlay."""
    is_raster = isinstance(layer, napari.layers.Image | napari.layers.Labels)
    return is_raster and not isinstance(layer, Image)


def spanning(image: Layer, axes: Sequence[int] = (), origin: Any = 0, step: Any = 1) -> Placement:
    """Place a layer on an image. One step spans each axis but `axes`, so no slider hides it."""
    steps = np.array(image.data.shape[: image.ndim], float)
    origins = (steps - 1) / 2
    origins[list(axes)] = origin
    steps[list(axes)] = step
    return resampled(placement_of(image), origins, steps)


def move(layer: Layer, placement: Placement, data: Any) -> None:
    """Give a layer another place and other data, in one redraw."""
    with ExitStack() as quiet:
        # Each event would have the viewer work its extent out again, to the same result.
        for name in ("data", *PLACEMENT):
            quiet.enter_context(getattr(layer.events, name).blocker())
        with without_refresh(layer):
            for name, value in placement.items():
                now = getattr(layer, name)
                if not np.array_equal(getattr(now, "affine_matrix", now), value):
                    setattr(layer, name, value)
        layer.data = data


def insert_above(viewer: Viewer, layer: Layer, image: Layer) -> None:
    """Add a layer just above an image, and leave the selection as it is."""
    selected = set(viewer.layers.selection)
    viewer.layers.insert(viewer.layers.index(image) + 1, layer)
    viewer.layers.selection = selected


def remove(viewer: Viewer, layer: Layer) -> None:
    if layer in viewer.layers:
        make_canvas_current(viewer)
        viewer.layers.remove(layer)


def _place(drawing: Drawing) -> object:
    area = drawing.scene.area
    return area.axes, area.origin, area.step, area.size
