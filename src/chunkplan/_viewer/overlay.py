"""The layer that shows a plan over its image."""

from __future__ import annotations

from typing import Any

import numpy as np
from napari.layers import Surface
from napari.utils import Colormap
from numpy.typing import NDArray

from chunkplan._viewer.layers import placement_of
from chunkplan._viewer.napari_private import Layer, Viewer, make_canvas_current
from chunkplan._viewer.overlay_mesh import colour_table
from chunkplan._viewer.survey import Drawing


class Overlay:
    """It lies inside the image's extent and has its step, so sliders and Reset View ignore it."""

    def __init__(self, viewer: Viewer, image: Layer) -> None:
        self._viewer, self._image = viewer, image
        self._axes: tuple[int, ...] = ()
        colours = colour_table()
        self.layer = Surface(
            self._mesh(None),
            name=f"plan of {image.name}",
            colormap=Colormap(colours, name="chunk states", interpolation="zero"),
            contrast_limits=(-0.5, len(colours) - 0.5),
            shading="none",
            blending="translucent_no_depth",
            **placement_of(image),
        )
        active = viewer.layers.selection.active
        viewer.layers.insert(viewer.layers.index(image) + 1, self.layer)
        viewer.layers.selection.active = active

    def draw(self, drawing: Drawing | None) -> None:
        # The viewer's extent cannot change, and the event would have it worked out again.
        with self.layer.events.data.blocker():
            if drawing is not None and drawing.geometry.axes != self._axes:
                self.layer.data = self._mesh(None)
                self._axes = drawing.geometry.axes
                self.follow_image()
            self.layer.data = self._mesh(drawing)

    def follow_image(self) -> None:
        """Take the image's place. One step spans each hidden axis, so no slider hides it."""
        placement = placement_of(self._image)
        hidden = np.array([axis not in self._axes for axis in range(self._image.ndim)])
        lengths = np.array(self._image.data.shape[: len(hidden)])
        centre = np.where(hidden, (lengths - 1) / 2, 0) * placement["scale"]
        placement["translate"] = placement["translate"] + placement["rotate"] @ centre
        placement["scale"] = placement["scale"] * np.where(hidden, lengths, 1)
        for name, value in placement.items():
            now = getattr(self.layer, name)
            if not np.array_equal(getattr(now, "affine_matrix", now), value):
                setattr(self.layer, name, value)

    def remove(self) -> None:
        if self.layer in self._viewer.layers:
            make_canvas_current(self._viewer)
            self._viewer.layers.remove(self.layer)

    def _mesh(self, drawing: Drawing | None) -> tuple[NDArray[Any], ...]:
        corners, colours = (drawing.corners, drawing.colours) if drawing else (np.empty(0),) * 2
        axes, count = list(self._axes), len(colours)
        # The last vertices are an invisible speck: napari cannot draw a mesh with no faces.
        vertices = np.zeros((4 * count + 3, self._image.ndim))
        vertices[:-3, axes] = corners.reshape(4 * count, len(axes))
        first = 4 * np.arange(count)[:, None, None]
        faces = (first + np.array([[0, 1, 2], [0, 2, 3]])).reshape(-1, 3)
        speck = 4 * count + np.arange(3)
        values = np.concatenate([np.repeat(colours, 4), np.zeros(3)]).astype(np.float32)
        return vertices, np.vstack([faces, speck]), values
