"""Which full-resolution voxels of a layer the canvas shows, and how to bring others onto it.

Axes go by their letters here, since a layer, its labels and an image need not have the same ones.
"""

from __future__ import annotations

import itertools
import math
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from chunkplan._grid import ArrayInfo, Box
from chunkplan._viewer.live_layers import LiveLayer, LiveLayers
from chunkplan._viewer.napari_private import Layer, Viewer
from chunkplan._viewer.snapshot import StageBoxes

# An object that is gone to is at least this large on the canvas, and at most this share of it.
_MIN_OBJECT_PIXELS = 16
_MAX_OBJECT_SHARE = 0.8
# One voxel is not blown up to that size.
_MIN_OBJECT_VOXELS = 8


class Sight(NamedTuple):
    """What the canvas shows of a layer."""

    ends: Mapping[str, tuple[int, int]]
    """The start and the stop on each axis, which may lie outside the volume."""
    displayed: tuple[str, ...]

    @property
    def plane(self) -> object:
        """A value that a pan or a zoom leaves as it is."""
        return self.displayed, [ends for a, ends in self.ends.items() if a not in self.displayed]

    def box_in(self, info: ArrayInfo) -> Box:
        """Return the voxels in sight of a volume on the layer's grid. The box may be empty."""
        ends = [self.ends.get(a, (0, n)) for a, n in zip(info.axes, info.shape, strict=True)]
        start, stop = np.clip(np.transpose(ends), 0, info.shape).tolist()
        return Box(start, stop)


class Site(NamedTuple):
    """A layer in a viewer, with the letter of each of its axes."""

    viewer: Viewer
    layer: Layer
    letters: tuple[str, ...]
    live_layers: LiveLayers | None = None
    """Those of the layer's view, if it has one."""

    @classmethod
    def of_live(
        cls, viewer: Viewer, live_layers: LiveLayers, live: LiveLayer, info: ArrayInfo
    ) -> Site:
        letters = tuple(info.axes[axis] for axis in live.pipeline_axes[: live.layer.ndim])
        return cls(viewer, live.layer, letters, live_layers)

    def voxel_at(self, world: Sequence[float]) -> dict[str, float]:
        return dict(zip(self.letters, map(float, self.layer.world_to_data(world)), strict=True))

    def sight(self) -> Sight:
        """Return what the camera and the sliders are on, even if the layer is hidden."""
        dims = self.viewer.dims
        camera = self.viewer.scene.camera
        extra = dims.ndim - self.layer.ndim
        order = [axis - extra for axis in dims.order if axis >= extra]
        displayed = tuple(self.letters[axis] for axis in sorted(order[-dims.ndisplay :]))
        point = self.voxel_at(dims.point)
        ends = {letter: (round(at), round(at) + 1) for letter, at in point.items()}
        if dims.ndisplay == 3:
            shown = self._ends_in_3d()
            ends = {a: each for a, each in ends.items() if a not in displayed}
            return Sight(ends | {a: shown[a] for a in displayed if a in shown}, displayed)
        # All four corners count, since the layer may be rotated.
        reach = np.divide(self.viewer.canvas.size, 2 * camera.zoom)
        corners = np.tile(np.array(dims.point, float), (4, 1))
        signs = np.array(list(itertools.product((-1, 1), repeat=2)))
        corners[:, list(dims.displayed)] = camera.center[-2:] + signs * reach
        voxels = [self.voxel_at(corner) for corner in corners]
        for letter in displayed:
            along = [voxel[letter] + 0.5 for voxel in voxels]
            ends[letter] = (math.floor(min(along)), math.ceil(max(along)))
        return Sight(ends, displayed)

    def go_to(self, voxel: Mapping[str, int], bounds: Mapping[str, tuple[int, int]]) -> None:
        """Put the sliders on one voxel of an object, and the camera on all of it."""
        dims = self.viewer.dims
        camera = self.viewer.scene.camera
        extra = dims.ndim - self.layer.ndim
        inside = {**self.voxel_at(dims.point), **voxel}
        world = self._world(inside)
        hidden = [axis for axis in dims.not_displayed if axis >= extra]
        if hidden:
            dims.set_point(hidden, [world[axis] for axis in hidden])
        letters = [each for each in self.sight().displayed if each in bounds]
        edges = [(bounds[each][0] - 0.5, bounds[each][1] - 0.5) for each in letters]
        corners = [dict(zip(letters, each, strict=True)) for each in itertools.product(*edges)]
        shown = np.array([self._world(inside | each) for each in corners])[:, list(dims.displayed)]
        camera.center = tuple(shown.mean(axis=0))
        if dims.ndisplay == 2:
            sides = np.ptp(shown, axis=0)
            sides = np.maximum(sides, sides.max() / 1000)
            longest_voxels = max(high - low for low, high in edges)
            size = sides.max() * max(_MIN_OBJECT_VOXELS / longest_voxels, 1)
            fitting = _MAX_OBJECT_SHARE * np.divide(self.viewer.canvas.size, sides).min()
            camera.zoom = min(max(camera.zoom, _MIN_OBJECT_PIXELS / size), fitting)

    def _world(self, voxel: Mapping[str, float]) -> list[Any]:
        own = self.layer.data_to_world([voxel[letter] for letter in self.letters])
        return [*self.viewer.dims.point[: -len(own)], *own]

    def _ends_in_3d(self) -> dict[str, tuple[int, int]]:
        """Return the box of a close-up. With none, the whole volume is shown."""
        close_ups = self.live_layers.close_ups if self.live_layers else []
        if (read := StageBoxes.on_screens([each.screen for each in close_ups])) is None:
            return {}
        return ends_of(read.finest_box, read.stage.axes)


def ends_of(box: Box, axes: Sequence[str]) -> dict[str, tuple[int, int]]:
    return dict(zip(axes, zip(box.start, box.stop, strict=True), strict=True))
