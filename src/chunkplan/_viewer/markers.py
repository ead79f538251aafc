"""The napari layers that mark objects: points of a constant size, and a raster of colours."""

from __future__ import annotations

import functools
from collections.abc import Mapping
from typing import Any, NamedTuple

import napari.layers
import numpy as np
from napari.utils import Colormap
from napari.utils.colormaps import ensure_colormap
from numpy.typing import NDArray

from chunkplan._viewer.layers import Placement, placement_of
from chunkplan._viewer.napari_private import (
    HasNoThumbnail,
    Layer,
    SurvivesFewerPoints,
    without_point_events,
    without_refresh,
)
from chunkplan._viewer.overlay.layers import Image, insert_above, move, remove, spanning
from chunkplan._viewer.sight import Site

MAX_POINTS = 5000
"""napari goes over its points in Python at each redraw."""
_MAX_QUICK_POINTS = 300
REST_SECONDS = 0.2
"""More points than are quick to draw wait until the view has been still for this long."""
# vispy gives a point of a fixed size a border of half that, so the border takes the colour.
_POINT_PIXELS = 5

# A *shade* is a row of `colours`.
CLEAR = 0
FIRST_SHADE = 1
LAST_SHADE = 251
NO_VALUE = 252
PLAIN = 253
SELECTED = 254
SELECTED_RIM = 255


@functools.cache
def colours() -> NDArray[Any]:
    """Return the RGBA colour of each shade."""
    table = np.zeros((256, 4))
    # The darkest end of viridis would be lost on a dark image.
    along = np.linspace(0.1, 1, LAST_SHADE - FIRST_SHADE + 1)
    table[FIRST_SHADE : LAST_SHADE + 1] = ensure_colormap("viridis").map(along)
    table[NO_VALUE] = (0.42, 0.42, 0.42, 1)
    table[PLAIN] = (1, 0.62, 0, 1)
    table[SELECTED] = (1, 0.1, 0.75, 1)
    table[SELECTED_RIM] = (1, 1, 1, 1)
    return table


class Dots(NamedTuple):
    """Points to draw."""

    positions: Mapping[str, NDArray[Any]]
    """In level-0 voxels, by the letter of the axis. On any other they lie where the slider is."""
    shades: NDArray[np.uint8]
    total: int
    """How many there were before they were thinned."""


class Raster(NamedTuple):
    """A plane of shades to draw."""

    shades: NDArray[np.uint8]
    letters: tuple[str, ...]
    origin: NDArray[Any]
    """This and `step` are in level-0 voxels."""
    step: NDArray[Any]


def thinned(count: int) -> NDArray[np.intp]:
    """Return as many evenly spread indices below `count` as can be drawn."""
    shown = min(count, MAX_POINTS)
    return np.arange(shown) * count // max(shown, 1)


def is_quick(dots: Dots | None) -> bool:
    """Return whether some points can be drawn during a pan, without holding that up."""
    return dots is None or len(dots.shades) <= _MAX_QUICK_POINTS


def thinning_note(dots: Dots | None, noun: str) -> str:
    if dots is None or dots.total <= MAX_POINTS:
        return ""
    return f"Showing {MAX_POINTS:,} of {dots.total:,} {noun}: zoom in for all"


class Companion:
    """A layer that lies over another. It is added when it is first drawn."""

    def __init__(self, site: Site, prefix: str, below: Companion | None = None) -> None:
        self.site = site
        self.layer: Layer | None = None
        self._prefix = prefix
        self._below = below
        self._drawn: tuple[object, object] | None = None
        self._title = ""

    @property
    def was_removed(self) -> bool:
        """Whether the user has removed its layer."""
        return self.layer is not None and self.layer not in self.site.viewer.layers

    def draw(self, drawing: Any) -> None:
        """Show a drawing, or nothing. It costs little if neither that nor the image has changed."""
        image = self.site.layer
        if self.was_removed or (drawing is None and self.layer is None):
            return
        place = (image.extent.world.tolist(), image.units)
        if self.layer is None:
            self.layer = self._new_layer()
            self._retitle()
            own = self.site.live_layers.all if self.site.live_layers else []
            stack = [image, *(each.layer for each in own), self._below and self._below.layer]
            stack = [each for each in stack if each in self.site.viewer.layers]
            insert_above(
                self.site.viewer, self.layer, max(stack, key=self.site.viewer.layers.index)
            )
        if self._drawn is None or self._drawn[0] is not drawing or self._drawn[1] != place:
            self._drawn = (drawing, place)
            self._show(self.layer, drawing)
        self._retitle()

    def remove(self) -> None:
        layer = self.layer
        self.layer = None
        self._drawn = None
        self._title = ""
        if layer is not None:
            remove(self.site.viewer, layer)

    def _retitle(self) -> None:
        if self.layer is not None and self._title != self.site.layer.name:
            self._title = self.site.layer.name
            self.layer.name = f"{self._prefix} of {self._title}"

    def _new_layer(self) -> Layer:
        raise NotImplementedError

    def _show(self, layer: Layer, drawing: Any) -> None:
        raise NotImplementedError


class DotsLayer(Companion):
    """Shows `Dots`. The layer's data are their voxels."""

    _was_plain = True

    def _new_layer(self) -> Layer:
        layer = Points(
            ndim=len(self.site.letters),
            size=1,
            canvas_size_limits=(_POINT_PIXELS, _POINT_PIXELS),
            face_color="white",
            border_color=colours()[PLAIN],
            border_width=0.5,
            blending="translucent_no_depth",
            projection_mode="none",
            **placement_of(self.site.layer),
        )
        layer.editable = False
        return layer

    def _show(self, layer: Layer, drawing: Dots | None) -> None:
        site = self.site
        data = np.zeros((0 if drawing is None else len(drawing.shades), len(site.letters)))
        if drawing is not None:
            sliders = site.voxel_at(site.viewer.dims.point)
            for axis, letter in enumerate(site.letters):
                data[:, axis] = drawing.positions.get(letter, round(sliders[letter]))
        # Each of these would have napari redraw every point.
        with without_refresh(layer), without_point_events(layer):
            move(layer, placement_of(site.layer), data)
            if drawing is not None and len(data):
                # Points that are all plain keep any colour that the user has given them.
                is_plain = bool((drawing.shades == PLAIN).all())
                if not (is_plain and self._was_plain):
                    layer.border_color = colours()[drawing.shades]
                self._was_plain = is_plain
        layer.editable = False
        layer.refresh(thumbnail=False, highlight=False)


class RasterLayer(Companion):
    """Shows a `Raster`."""

    def _new_layer(self) -> Layer:
        placement, data = self._placed(None)
        return Image(
            data,
            rgb=False,
            colormap=Colormap(colours(), name="objects", interpolation="zero"),
            contrast_limits=(0, 255),
            blending="translucent_no_depth",
            projection_mode="none",
            **placement,
        )

    def _show(self, layer: Layer, drawing: Raster | None) -> None:
        move(layer, *self._placed(drawing))

    def _placed(self, raster: Raster | None) -> tuple[Placement, NDArray[np.uint8]]:
        letters = self.site.letters
        if raster is None:
            return spanning(self.site.layer), np.full((1,) * len(letters), CLEAR, np.uint8)
        axes = [letters.index(each) for each in raster.letters]
        data = np.expand_dims(raster.shades, [a for a in range(len(letters)) if a not in axes])
        return spanning(self.site.layer, axes, raster.origin, raster.step), data


# napari takes a layer's type from the name of its class.
class Points(SurvivesFewerPoints, HasNoThumbnail, napari.layers.Points):  # type: ignore[misc]
    pass
