"""One napari layer that shows a pipeline without ever waiting for it."""

from __future__ import annotations

import math
import time
import warnings
from collections.abc import Sequence
from contextlib import AbstractContextManager
from typing import Any

import numpy as np
from napari.layers import Image, Labels
from numpy.typing import NDArray

from chunkplan._grid import Box
from chunkplan._pipeline.pipeline import Pipeline
from chunkplan._viewer import layers, napari_private
from chunkplan._viewer.contrast import AutoContrast
from chunkplan._viewer.napari_private import Layer, Viewer
from chunkplan._viewer.screen import Screen

# Labels gives this one another colour than the 1 of a mask.
_FAILED_LABEL = 127
_REFRESH_SECONDS = 0.07
# Of an octave: a zoom of exactly 1 must not lie on the edge between two steps.
_SLACK = 0.2


def new_layer(
    pipeline: Pipeline,
    channel: int | None,
    changes: dict[str, Any],
    part: tuple[int, Box] | None = None,
) -> Layer:
    """A hidden layer, not yet hooked."""
    cls = Image if layers.layer_type(pipeline.info()) == "image" else Labels
    arguments = layers.layer_arguments(pipeline, channel) | changes
    return cls(layers.layer_data(pipeline, channel, part), **arguments)


class LiveLayer:
    def __init__(
        self,
        viewer: Viewer,
        layer: Layer,
        screen: Screen,
        part: tuple[int, Box] | None = None,
    ) -> None:
        self.layer, self.screen, self.part = layer, screen, part
        picks = layers.windows_of(layer)[0].picks
        self.channel = next((pick for pick in picks if isinstance(pick, int)), None)
        self.kept = [axis for axis, pick in enumerate(picks) if isinstance(pick, range)]
        """The pipeline's axis for each of the layer's."""
        self.voxels_per_pixel: dict[int, float] = {}
        self.has_moved = False
        """The camera has moved, and napari has not yet drawn to say where."""
        self._dims, self._wants_arrows = viewer.dims, False
        self._contrast = AutoContrast(layer) if isinstance(layer, Image) else None
        if not napari_private.install_hooks(
            layer, self._around_slice, screen.moving, self._on_draw
        ):
            warnings.warn(
                "This version of napari slices layers in a way that chunkplan does not know. "
                "Results stay exact, but the window will wait for them.",
                RuntimeWarning,
                stacklevel=1,
            )
        layer.events.visible.connect(self._on_visible)
        layer.events.set_data.connect(self._on_sliced)
        self._choose_stripes()

    @property
    def axes(self) -> tuple[int, ...]:
        """The pipeline's axes that are displayed."""
        # napari lines layers up with the viewer by their last axes.
        extra = self._dims.ndim - self.layer.ndim
        order = [axis - extra for axis in self._dims.order if axis >= extra]
        return tuple(self.kept[axis] for axis in sorted(order[-self._dims.ndisplay :]))

    @property
    def is_coarse(self) -> bool:
        return (target := self.screen.target) is not None and target.frame.level > 0

    @property
    def is_up_to_date(self) -> bool:
        """Whether the canvas shows all that has been painted."""
        return bool(not self.has_moved and self.layer.loaded and not self.screen.has_news)

    @property
    def is_done(self) -> bool:
        return not self.layer.visible or (self.screen.is_complete and self.is_up_to_date)

    def want_arrows(self, is_wanted: bool) -> None:
        if is_wanted != self._wants_arrows:
            self._wants_arrows = is_wanted
            self.screen.want_arrows(is_wanted)

    def swap(self, pipeline: Pipeline, *, resets_contrast: bool) -> None:
        """Show another pipeline of the same outline, over the old picture."""
        napari_private.swap_data(self.layer, layers.layer_data(pipeline, self.channel, self.part))
        if resets_contrast and self._contrast is not None and self._contrast.is_in_charge:
            self._contrast = AutoContrast(self.layer)

    def appearance(self) -> dict[str, Any]:
        """What the user may have chosen, to give to a later layer of the same type."""
        names = ["colormap", "opacity", "blending"]
        if self._contrast is not None:
            names += ["gamma", "projection_mode", "rendering"]
            names += ["contrast_limits"] * (not self._contrast.is_in_charge)
        return {name: getattr(self.layer, name) for name in names}

    def catch_up(self, pipeline: Pipeline, *, is_calm: bool) -> None:
        """Put what has been painted on the canvas, unless this frame has had enough to do."""
        screen, target = self.screen, self.screen.target
        is_complete = screen.is_complete
        if target is None or not self.layer.visible:
            return
        # With async slicing, the frame may still be that of the pipeline before an edit.
        if self._contrast is not None and target.frame.window.pipeline is pipeline:
            self._contrast.update(target.frame, is_complete)
            self._choose_stripes()
        # While the user drags, napari's own slices show the progress.
        is_due = is_complete or time.monotonic() - screen.sliced_at >= _REFRESH_SECONDS
        if screen.has_news and is_due and is_calm:
            self.layer.refresh(extent=False, thumbnail=is_complete)

    def close(self) -> None:
        self.layer.events.visible.disconnect(self._on_visible)
        self.layer.events.set_data.disconnect(self._on_sliced)
        self.screen.close()

    def _choose_stripes(self) -> None:
        limits = getattr(self.layer, "contrast_limits", (0, _FAILED_LABEL))
        self.screen.stripes = (limits[0], limits[1])

    def _around_slice(self) -> AbstractContextManager[None]:
        return self.screen.slicing(self.axes)

    def _on_draw(self, corners: NDArray[Any], pixels: NDArray[Any], axes: Sequence[int]) -> None:
        visible: dict[int, tuple[int, int]] = {}
        scales: dict[int, float] = {}
        is_whole = self.part is not None or self.layer.locked_data_level is not None
        if len(axes) == 2 and self._dims.ndisplay == 2 and not is_whole:
            for axis, first, last, length in zip(
                map(self.kept.__getitem__, axes), *corners, np.maximum(pixels, 1), strict=True
            ):
                visible[axis] = (int(first), int(last))
                # Coarse steps, so that a pan or a small zoom does not move the overlay's raster.
                scales[axis] = 2 ** math.ceil(math.log2(max(last - first, 1) / length) - _SLACK)
        is_news = self.has_moved or scales != self.voxels_per_pixel
        self.has_moved, self.voxels_per_pixel = False, scales
        self.screen.look_at(visible)
        if is_news:
            self.screen.on_change()

    def _on_sliced(self) -> None:
        if self.screen.target is not None and napari_private.shows_nothing(self.layer):
            self.screen.clear()

    def _on_visible(self) -> None:
        self.screen.pause(not self.layer.visible)
        self.screen.on_change()
