"""The layers that are drawn over an image: its plan, and a field's arrows."""

from __future__ import annotations

from collections.abc import Sequence
from contextlib import ExitStack
from typing import Any

import napari.layers
import numpy as np
from napari.layers import Vectors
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
from chunkplan._viewer.overlay.colouring import CLEAR, SHADE_LIMITS, colour_table
from chunkplan._viewer.overlay.drawing import Drawing
from chunkplan._viewer.target import Quiver

# --- What the layers that are drawn over an image have in common.


def spanning(image: Layer, axes: Sequence[int] = (), origin: Any = 0, step: Any = 1) -> Placement:
    """One step spans each axis but the displayed `axes`, so that no slider hides the layer."""
    steps = np.array(image.data.shape[: image.ndim], float)
    origins = (steps - 1) / 2
    origins[list(axes)], steps[list(axes)] = origin, step
    return resampled(placement_of(image), origins, steps)


def move(layer: Layer, placement: Placement, data: Any) -> None:
    with ExitStack() as quiet:
        # Each event would have the viewer work its extent out again, to the same result.
        for name in ("data", *PLACEMENT):
            quiet.enter_context(getattr(layer.events, name).blocker())
        with without_refresh(layer):
            for name, value in placement.items():
                now = getattr(layer, name)
                if not np.array_equal(getattr(now, "affine_matrix", now), value):
                    setattr(layer, name, value)
        # The canvas takes the new place together with the data.
        layer.data = data


def insert_above(viewer: Viewer, layer: Layer, image: Layer) -> None:
    selected = set(viewer.layers.selection)
    viewer.layers.insert(viewer.layers.index(image) + 1, layer)
    viewer.layers.selection = selected


def remove(viewer: Viewer, layer: Layer) -> None:
    if layer in viewer.layers:
        make_canvas_current(viewer)
        viewer.layers.remove(layer)


# --- The layer that shows a drawing over its image.


class Image(IgnoresSliders, HasNoThumbnail, napari.layers.Image):  # type: ignore[misc]
    """A raster whose fine pixels do not make the sliders' steps finer.

    napari takes a layer's type from the name of its class.
    """

    @property
    def extent(self) -> Any:
        extent = napari.layers.Image.extent.func(self)
        return extent._replace(step=np.full_like(extent.step, 1e30))


class Surface(PermutesVertices, napari.layers.Surface):  # type: ignore[misc]
    pass


def is_picture(layer: Layer) -> bool:
    """Whether it is an Image or Labels layer, other than an overlay."""
    is_raster = isinstance(layer, napari.layers.Image | napari.layers.Labels)
    return is_raster and not isinstance(layer, Image)


class Overlay:
    """It lies inside the image's extent, so the sliders and Reset View do not notice it."""

    def __init__(self, viewer: Viewer, image: Layer, kept: Sequence[int], title: str) -> None:
        """`kept` is the pipeline's axis for each of the image's."""
        self._viewer = viewer
        self.image = image
        self._kept = kept
        self._name = f"plan of {title}"
        self._drawing: Drawing | None = None
        self.layer = self._added(Image, np.full((1,) * image.ndim, CLEAR, np.uint8), image)

    def is_recolouring(self, drawing: Drawing | None) -> bool:
        """Most redraws only change colours, which is quick."""
        before = self._drawing
        if before is None or drawing is None or not isinstance(self.layer, Image):
            return False
        return _place(before) == _place(drawing)

    def draw(self, drawing: Drawing | None) -> None:
        is_recolouring = self.is_recolouring(drawing)
        self._drawing = drawing
        if is_recolouring:
            self.layer.data[...] = self._data(drawing)
            repaint(self._viewer, self.layer)
            return
        cls = Surface if drawing is not None and len(drawing.scene.sheet.axes) > 2 else Image
        if drawing is None or isinstance(self.layer, cls):
            self.follow_image(self._data(drawing))
            return
        old = self.layer
        self.layer = self._added(cls, self._data(drawing), self.layer)
        remove(self._viewer, old)
        self.layer.name = old.name
        self.layer.opacity = old.opacity
        self.layer.visible = old.visible

    def follow_image(self, data: Any = None) -> None:
        move(self.layer, self._placement(), self.layer.data if data is None else data)

    def retitle(self, title: str) -> None:
        self.layer.name = self._name = f"plan of {title}"

    def remove(self) -> None:
        remove(self._viewer, self.layer)

    def _added(self, cls: type, data: Any, above: Layer) -> Layer:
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

    def _placement(self) -> dict[str, Any]:
        if (drawing := self._drawing) is None:
            return spanning(self.image)
        sheet = drawing.scene.sheet
        return spanning(self.image, self._axes(drawing), sheet.origin, sheet.step)

    def _axes(self, drawing: Drawing) -> list[int]:
        return [self._kept.index(axis) for axis in drawing.scene.sheet.axes]

    def _data(self, drawing: Drawing | None) -> Any:
        ndim = self.image.ndim
        if drawing is None and not isinstance(self.layer, Image):
            return np.zeros((3, ndim)), np.array([[0, 1, 2]]), np.full(3, CLEAR, np.float32)
        if drawing is None:
            return np.full((1,) * ndim, CLEAR, np.uint8)
        axes = self._axes(drawing)
        if len(axes) == 2:
            return np.expand_dims(drawing.data[0], [a for a in range(ndim) if a not in axes])
        vertices = np.zeros((len(drawing.data[0]), ndim))
        vertices[:, axes] = drawing.data[0]
        return vertices, *drawing.data[1:]


def _place(drawing: Drawing) -> object:
    sheet = drawing.scene.sheet
    return sheet.axes, sheet.origin, sheet.step, sheet.size


# --- The layer that shows a field's arrows over its image.

_WIDTH_PER_SPACING = 0.07


class VectorOverlay:
    def __init__(self, viewer: Viewer, image: Layer, kept: Sequence[int], title: str) -> None:
        """`kept` is the pipeline's axis for each of the image's."""
        self._viewer = viewer
        self.image = image
        self._kept = kept
        self._title = title
        self._quiver: Quiver | None = None
        self.layer = Vectors(
            ndim=image.ndim,
            name=self._name,
            edge_color="yellow",
            vector_style="arrow",
            opacity=1.0,
            blending="translucent_no_depth",
            projection_mode="none",
            **spanning(image),
        )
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
            if self.layer.edge_width != (width := quiver.spacing * _WIDTH_PER_SPACING):
                self.layer.edge_width = width
        move(self.layer, spanning(self.image, axes, 0, 1), vectors)

    def retitle(self, title: str) -> None:
        self._title = title
        self.layer.name = self._name

    @property
    def _name(self) -> str:
        gain = 1 if self._quiver is None else self._quiver.gain
        return f"field of {self._title}" + f" × {gain}" * (gain > 1)

    def remove(self) -> None:
        remove(self._viewer, self.layer)
