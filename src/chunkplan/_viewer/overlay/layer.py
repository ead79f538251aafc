"""The layer that shows a drawing over its image."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import napari.layers
import numpy as np
from napari.utils import Colormap

from chunkplan._viewer.napari_private import (
    HasNoThumbnail,
    IgnoresSliders,
    Layer,
    PermutesVertices,
    Viewer,
    repaint,
)
from chunkplan._viewer.overlay.companion import insert_above, move, remove, spanning
from chunkplan._viewer.overlay.drawing import Drawing
from chunkplan._viewer.overlay.looks import CLEAR, SHADE_LIMITS, colour_table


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
        self._viewer, self.image, self._kept = viewer, image, kept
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
        is_recolouring, self._drawing = self.is_recolouring(drawing), drawing
        if is_recolouring:
            self.layer.data[...] = self._data(drawing)
            repaint(self._viewer, self.layer)
            return
        cls = Surface if drawing is not None and len(drawing.scene.sheet.axes) > 2 else Image
        if drawing is None or isinstance(self.layer, cls):
            self.follow_image(self._data(drawing))
            return
        old, self.layer = self.layer, self._added(cls, self._data(drawing), self.layer)
        remove(self._viewer, old)
        self.layer.name, self.layer.opacity, self.layer.visible = old.name, old.opacity, old.visible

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
