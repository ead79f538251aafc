"""The layers of one view, which show a pipeline without ever waiting for it."""

from __future__ import annotations

import math
import time
import warnings
from collections import defaultdict
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager
from typing import Any

import numpy as np
from napari.layers import Image, Labels
from numpy.typing import NDArray

from chunkplan._grid import ArrayInfo, Box
from chunkplan._pipeline.pipeline import Pipeline
from chunkplan._viewer import layers, napari_private
from chunkplan._viewer.layers import (
    PLACEMENT,
    AutoContrast,
    Placement,
    layer_channels,
    layer_info,
    placement_of,
    regridded,
    resampled,
    take_units,
)
from chunkplan._viewer.napari_private import Layer, Viewer, slim_controls
from chunkplan._viewer.overlay.layers import remove
from chunkplan._viewer.screen import Screen

# --- One napari layer that shows a pipeline without ever waiting for it.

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
        self.layer = layer
        self.screen = screen
        self.part = part
        picks = layers.windows_of(layer)[0].picks
        self.channel = next((pick for pick in picks if isinstance(pick, int)), None)
        self.kept = [axis for axis, pick in enumerate(picks) if isinstance(pick, range)]
        """The pipeline's axis for each of the layer's."""
        self.voxels_per_pixel: dict[int, float] = {}
        self.has_moved = False
        """The camera has moved, and napari has not yet drawn to say where."""
        self._dims = viewer.dims
        self._wants_arrows = False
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
        screen = self.screen
        target = self.screen.target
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
        self.has_moved = False
        self.voxels_per_pixel = scales
        self.screen.look_at(visible)
        if is_news:
            self.screen.on_change()

    def _on_sliced(self) -> None:
        if self.screen.target is not None and napari_private.shows_nothing(self.layer):
            self.screen.clear()

    def _on_visible(self) -> None:
        self.screen.pause(not self.layer.visible)
        self.screen.on_change()


# --- The layers of one view: one for each channel, and those of a close-up.


class Panes:
    def __init__(
        self,
        viewer: Viewer,
        splits: bool,
        new_screen: Callable[[], Screen],
        on_moved: Callable[[], None],
        on_renamed: Callable[[], None],
    ) -> None:
        """If it `splits`, channels get a layer each."""
        self.splits = splits
        self.whole: list[LiveLayer] = []
        """Never empty: the last one stays here, closed."""
        self.close_ups: list[LiveLayer] = []
        self._viewer = viewer
        self._new_screen = new_screen
        self._on_moved = on_moved
        self._on_renamed = on_renamed
        self._appearances: dict[tuple[type, int | None], dict[str, Any]] = defaultdict(dict)

    @property
    def all(self) -> list[LiveLayer]:
        return [*self.whole, *self.close_ups]

    @property
    def shown(self) -> list[LiveLayer]:
        """Those that the plan is of."""
        close_ups, whole = (
            [each for each in group if each.layer.visible] for group in (self.close_ups, self.whole)
        )
        return close_ups or whole or self.whole[:1]

    @property
    def anchor(self) -> LiveLayer:
        """The layer whose place the overlay and the pointer go by."""
        channel = self.shown[0].channel
        return next((each for each in self.whole if each.channel == channel), self.whole[0])

    def adopt(self, new: Sequence[Layer], position: int) -> None:
        self.whole = []
        for number, layer in enumerate(new):
            self._bring_in(self.whole, layer, position + number)

    def let_go(self, layer: Layer) -> bool:
        """Of a layer that has been removed. False if the view has none left."""
        gone = next(each for each in self.all if each.layer is layer)
        if self.whole == [gone]:
            return False
        (self.close_ups if gone in self.close_ups else self.whole).remove(gone)
        gone.close()
        return True

    def info_shown(self, pipeline: Pipeline) -> ArrayInfo:
        """The result, with the axes that its layers have or would have."""
        return layer_info(pipeline.info(), self.splits)

    def channel_of(self, layer: Layer) -> int | None:
        return next(each.channel for each in self.all if each.layer is layer)

    def title(self, pipeline: Pipeline) -> str:
        """Of all the channels together."""
        first = self.whole[0]
        return str(first.layer.name if first.channel is None else layers.default_name(pipeline))

    def replace(self, old: Pipeline, new: Pipeline) -> None:
        """For a pipeline that cannot take its turn in the same layers."""
        self.drop_close_ups()
        viewer = self._viewer
        before = self.whole
        first = self.whole[0].layer
        is_in_place = layers.position(old.info()) == layers.position(new.info())
        placement = {}
        if is_in_place or new.root is old.root:
            placement = regridded(placement_of(first), self.info_shown(old), self.info_shown(new))
        channels = layer_channels(new.info(), self.splits)
        title = self.title(new)
        is_alike = channels == layer_channels(old.info(), self.splits)
        heirs = {each.channel: each.layer for each in before} if is_alike else {}
        made = [new_layer(new, channel, placement) for channel in heirs or channels]
        for each in before:
            take_units(each.layer, made[0].units)
            self._appearances[type(each.layer), each.channel] = each.appearance()
        # The new layers come before the old go, or an empty viewer would reset its camera.
        self.adopt(made, viewer.layers.index(first))
        for each in before:
            viewer.layers.remove(each.layer)
            each.close()
        for each in self.whole:
            kept = {"name": layers.layer_name(new, each.channel, title)}
            kept |= self._appearances[type(each.layer), each.channel]
            if (was := heirs.get(each.channel)) is not None:
                kept["name"] = was.name
                if is_in_place and was.locked_data_level is not None:
                    kept["locked_data_level"] = was.locked_data_level
            is_visible = any(p.layer.visible for p in before) if was is None else was.visible
            for name, value in (kept | {"visible": is_visible}).items():
                setattr(each.layer, name, value)
        viewer.layers.selection.active = made[0]

    def place(self, placement: Placement) -> None:
        for each in self.whole:
            for name, value in placement.items():
                setattr(each.layer, name, value)

    def add_close_up(self, whole: LiveLayer, pipeline: Pipeline, level: int, box: Box) -> None:
        """It starts hidden."""
        looks = whole.appearance() | {"name": f"close-up of {whole.layer.name}"}
        looks |= _placement_of_part(whole, pipeline, level, box)
        layer = new_layer(pipeline, whole.channel, looks, (level, box))
        position = self._viewer.layers.index(whole.layer) + 1
        self._bring_in(self.close_ups, layer, position, (level, box))

    def drop_close_ups(self) -> None:
        close_ups = self.close_ups
        self.close_ups = []
        for each in close_ups:
            remove(self._viewer, each.layer)
            each.close()

    def move_close_ups(self, pipeline: Pipeline) -> None:
        wholes = {each.channel: each for each in self.whole}
        for each in self.close_ups:
            if each.part is not None and (whole := wholes.get(each.channel)) is not None:
                for name, value in _placement_of_part(whole, pipeline, *each.part).items():
                    setattr(each.layer, name, value)

    def _bring_in(
        self,
        group: list[LiveLayer],
        layer: Layer,
        position: int,
        part: tuple[int, Box] | None = None,
    ) -> None:
        group.append(LiveLayer(self._viewer, layer, self._new_screen(), part))
        if layer not in self._viewer.layers:
            # Inserting mid-list makes Qt warn, if the layer changes the viewer's extent.
            self._viewer.layers.append(layer)
            self._viewer.layers.move(len(self._viewer.layers) - 1, position)
        slim_controls(self._viewer, layer)
        if part is None:
            for name in PLACEMENT:
                getattr(layer.events, name).connect(self._on_moved)
            layer.events.name.connect(self._on_renamed)


def _placement_of_part(whole: LiveLayer, pipeline: Pipeline, level: int, box: Box) -> Placement:
    axes = whole.kept[: whole.layer.ndim]
    step = np.divide(pipeline.info().shape, pipeline.info(level).shape)[axes]
    origin = np.take(box.start, axes) * step + (step - 1) / 2
    return resampled(placement_of(whole.layer), origin, step)
