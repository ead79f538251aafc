"""A region in 3D at its own level, in place of the whole volume at its coarsest."""

from __future__ import annotations

import itertools
import math

import numpy as np

from chunkplan._errors import InputError
from chunkplan._grid import Box
from chunkplan._grid.info import spatial_axes
from chunkplan._pipeline.pipeline import Pipeline
from chunkplan._viewer.channels import is_rgb
from chunkplan._viewer.first_paint import MOST_TEXTURE_SIDE_3D, most_volume_bytes
from chunkplan._viewer.region import Region
from chunkplan._viewer.view import View
from chunkplan._viewer.wording import shape_text, size_text

# Of the canvas, for the box's diagonal, so that it stays in view when it is turned.
_FILL = 0.9


def begin(view: View, region: Region) -> None:
    pipeline, viewer = view._pipeline, view._viewer
    box, info = region.at_level(pipeline), pipeline.info()
    channels = len(view._panes.shown)
    if is_rgb(info):
        channels = info.shape[-1]
        box = Box((*box.start[:-1], 0), (*box.stop[:-1], channels))
    _check(pipeline, box, channels)
    view._panes.begin_close_up(pipeline, region.level, box)
    viewer.dims.ndisplay = 3
    for each in view._panes.close_ups:
        each.layer.visible = True
    layer, shown = view._panes.close_ups[0].layer, list(viewer.dims.displayed)
    corners = itertools.product(*((-0.5, side - 0.5) for side in layer.data[0].shape[: layer.ndim]))
    world = np.array([layer.data_to_world(corner) for corner in corners])
    world = world[:, [axis - viewer.dims.ndim for axis in shown]]
    viewer.scene.camera.center = tuple(world.mean(axis=0))
    viewer.scene.camera.zoom = _FILL * min(viewer.canvas.size) / math.hypot(*np.ptp(world, axis=0))
    view._signals.changed.emit()


def end(view: View) -> None:
    if view._panes.close_ups:
        view._viewer.dims.ndisplay = 2
        view._end_close_up()


def _check(pipeline: Pipeline, box: Box, channels: int) -> None:
    info = pipeline.info()
    shape = [box.shape[axis] for axis in spatial_axes(info.axes)]
    if len(shape) < 3:
        raise InputError("This result is flat, so it has no 3D view.")
    size, most = math.prod(shape) * channels * info.dtype.itemsize, most_volume_bytes(pipeline)
    advice = "Choose a smaller box or a coarser level."
    if max(shape) > MOST_TEXTURE_SIDE_3D:
        raise InputError(
            f"A 3D texture has at most {MOST_TEXTURE_SIDE_3D:,} voxels on a side, "
            f"and this is {shape_text(shape)}. {advice}"
        )
    if size > most:
        raise InputError(
            f"A 3D view may take {size_text(most)}, and this is {size_text(size)}. {advice}"
        )
