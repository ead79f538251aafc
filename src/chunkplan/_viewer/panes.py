"""The layers of one view: one for each channel, and those of a close-up."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from chunkplan._grid import ArrayInfo, Box
from chunkplan._pipeline.pipeline import Pipeline
from chunkplan._viewer import layers
from chunkplan._viewer.channels import layer_channels, layer_info
from chunkplan._viewer.live_layer import LiveLayer, new_layer
from chunkplan._viewer.napari_private import Layer, Viewer
from chunkplan._viewer.overlay.companion import remove
from chunkplan._viewer.placement import (
    PLACEMENT,
    Placement,
    placement_of,
    regridded,
    resampled,
    take_units,
)
from chunkplan._viewer.screen import Screen
from chunkplan._viewer.slim_controls import slim_controls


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
        self._viewer, self._new_screen = viewer, new_screen
        self._on_moved, self._on_renamed = on_moved, on_renamed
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
        viewer, before, first = self._viewer, self.whole, self.whole[0].layer
        is_in_place = layers.position(old.info()) == layers.position(new.info())
        placement = {}
        if is_in_place or new._root is old._root:
            placement = regridded(placement_of(first), self.info_shown(old), self.info_shown(new))
        channels, title = layer_channels(new.info(), self.splits), self.title(new)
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
        close_ups, self.close_ups = self.close_ups, []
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
