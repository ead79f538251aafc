"""A region in 3D at its own level, in place of the whole volume at its coarsest."""

from __future__ import annotations

import itertools
import math
from typing import Any, NamedTuple

import numpy as np

from chunkplan._errors import InputError
from chunkplan._grid import Box
from chunkplan._grid.info import spatial_axes
from chunkplan._pipeline.display import is_rgb
from chunkplan._pipeline.pipeline import Pipeline
from chunkplan._viewer.frame import MAX_TEXTURE_SIDE_3D, most_volume_bytes
from chunkplan._viewer.napari_private import Layer, Viewer
from chunkplan._viewer.overlay.layers import is_picture
from chunkplan._viewer.panes import Panes
from chunkplan._viewer.snapshot import Region
from chunkplan._wording import shape_text, size_text

# Of the canvas, for the box's diagonal, so that it stays in view when it is turned.
_FILL = 0.9


class _Before(NamedTuple):
    """What the viewer goes back to."""

    others: list[Layer]
    channels: set[int | None]
    dims: dict[str, Any]
    camera: dict[str, Any]


class CloseUp:
    def __init__(self, viewer: Viewer, panes: Panes) -> None:
        self._viewer = viewer
        self._panes = panes
        self._before: _Before | None = None

    @property
    def is_on(self) -> bool:
        return self._before is not None

    def show(self, pipeline: Pipeline, region: Region, *, aims: bool = True) -> None:
        """It changes nothing if it raises."""
        panes = self._panes
        box = region.at_level(pipeline)
        info = pipeline.info()
        visible = {each.channel for each in panes.whole if each.layer.visible}
        visible = visible if self._before is None else self._before.channels
        in_box = [
            each for each in panes.whole if _is_in(box, pipeline, each.channel)
        ] or panes.whole
        wanted = [each for each in in_box if each.channel in visible] or in_box
        if is_rgb(info):
            box = Box((*box.start[:-1], 0), (*box.stop[:-1], info.shape[-1]))
        _check(pipeline, box, info.shape[-1] if is_rgb(info) else len(wanted))
        panes.drop_close_ups()
        self._before = self._before or self._hide_the_rest(visible)
        for each in wanted:
            panes.add_close_up(each, pipeline, region.level, box)
        if aims:
            self._aim(pipeline)
        for each in panes.close_ups:
            each.layer.visible = True

    def follow(self, pipeline: Pipeline, region: Region | None) -> None:
        """Bring back layers that a new pipeline has taken away. It has ended if it raises."""
        if self.is_on and not self._panes.close_ups:
            try:
                if region is not None:
                    self.show(pipeline, region, aims=False)
            finally:
                if not self._panes.close_ups:
                    self.end()

    @property
    def is_left(self) -> bool:
        """Whether the user has removed its layers, or gone back to 2D."""
        return self.is_on and not (self._panes.close_ups and self._viewer.dims.ndisplay == 3)

    def end(self) -> None:
        if (before := self._before) is None:
            return
        viewer = self._viewer
        panes = self._panes
        self._before = None
        panes.drop_close_ups()
        viewer.dims.ndisplay = 2
        if len(before.dims["point"]) == viewer.dims.ndim:
            for name, value in before.dims.items():
                setattr(viewer.dims, name, value)
            for name, value in before.camera.items():
                setattr(viewer.scene.camera, name, value)
        own = [each.layer for each in panes.whole if each.channel in before.channels]
        for layer in [*before.others, *(own or (each.layer for each in panes.whole))]:
            if layer in viewer.layers:
                layer.visible = True
        if not viewer.layers.selection and panes.whole[0].layer in viewer.layers:
            viewer.layers.selection.active = panes.whole[0].layer

    def forget(self) -> None:
        """The window has gone."""
        self._before = None

    def _hide_the_rest(self, channels: set[int | None]) -> _Before:
        """In 3D napari would read all of every image, on the GUI thread if it is not ours."""
        dims = self._viewer.dims
        camera = self._viewer.scene.camera
        own = [each.layer for each in self._panes.whole]
        images = [layer for layer in self._viewer.layers if layer.visible and is_picture(layer)]
        for layer in images:
            layer.visible = False
        return _Before(
            [layer for layer in images if layer not in own],
            channels,
            {"order": dims.order, "point": dims.point},
            {"center": camera.center, "zoom": camera.zoom} if dims.ndisplay == 2 else {},
        )

    def _aim(self, pipeline: Pipeline) -> None:
        viewer = self._viewer
        live = self._panes.close_ups[0]
        dims = viewer.dims
        layer = live.layer
        extra = dims.ndim - layer.ndim
        spatial = spatial_axes(pipeline.info().axes)
        sides = layer.data[0].shape[: layer.ndim]
        corners = itertools.product(*((0, side - 1) for side in sides))
        world = np.array([layer.data_to_world(corner) for corner in corners])
        shown = [extra + live.kept.index(axis) for axis in spatial]
        dims.order = sorted(dims.order, key=shown.__contains__)
        for axis in set(range(extra, dims.ndim)) - set(shown):
            along = world[:, axis - extra]
            dims.set_point(axis, np.clip(dims.point[axis], along.min(), along.max()))
        dims.ndisplay = 3
        world = world[:, [axis - extra for axis in dims.displayed]]
        diagonal = math.hypot(*np.ptp(world, axis=0)) + max(map(abs, layer.scale))
        viewer.scene.camera.center = tuple(world.mean(axis=0))
        viewer.scene.camera.zoom = _FILL * min(viewer.canvas.size) / diagonal


def _is_in(box: Box, pipeline: Pipeline, channel: int | None) -> bool:
    if channel is None:
        return True
    axis = pipeline.info().axes.index("c")
    return box.start[axis] <= channel < box.stop[axis]


def _check(pipeline: Pipeline, box: Box, channels: int) -> None:
    info = pipeline.info()
    shape = [box.shape[axis] for axis in spatial_axes(info.axes)]
    if len(shape) < 3:
        raise InputError("This result is flat, so it has no 3D view.")
    size = math.prod(shape) * channels * info.dtype.itemsize
    most = most_volume_bytes(pipeline)
    advice = "Choose a smaller box or a coarser level."
    if max(shape) > MAX_TEXTURE_SIDE_3D:
        raise InputError(
            f"A 3D texture has at most {MAX_TEXTURE_SIDE_3D:,} voxels on a side, "
            f"and this is {shape_text(shape)}. {advice}"
        )
    if size > most:
        raise InputError(
            f"A 3D view may take {size_text(most)}, and this is {size_text(size)}. {advice}"
        )
