"""The layer that shows a field's arrows over its image."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np
from napari.layers import Vectors

from chunkplan._viewer.arrows import Quiver
from chunkplan._viewer.napari_private import Layer, Viewer
from chunkplan._viewer.overlay.companion import insert_above, move, remove, spanning

_WIDTH_PER_SPACING = 0.07


class VectorOverlay:
    def __init__(self, viewer: Viewer, image: Layer, kept: Sequence[int], title: str) -> None:
        """`kept` is the pipeline's axis for each of the image's."""
        self._viewer, self.image, self._kept, self._title = viewer, image, kept, title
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
