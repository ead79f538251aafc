"""Draw a stage's plan: tinted rectangles in 2D, boxes in 3D.

2D is a raster because vispy links a mesh's shaders anew, for 20 ms, whenever its data change.
"""

from __future__ import annotations

from dataclasses import dataclass, field
from typing import Any

import numpy as np
from numpy.typing import NDArray

from chunkplan._graph.plan import StagePlan
from chunkplan._grid import Box
from chunkplan._viewer.overlay.cells import Geometry, cells
from chunkplan._viewer.overlay.looks import CLEAR, FACE, FILL, LINE, shade

_LINE_PIXELS = 1.25
# A raster reaches this many lines' widths past the view at least, and moves in such steps.
_MARGIN_LINES = 96


@dataclass(frozen=True)
class Drawing:
    """Equal to another if it would look the same."""

    geometry: Geometry
    stage: StagePlan
    origin: tuple[float, ...]
    step: tuple[float, ...]
    """A position in `data`, times this, plus `origin`, is in the layer's voxels."""
    data: tuple[NDArray[Any], ...] = field(compare=False)
    """A raster of shades; or vertices, faces and the vertices' shades."""


def draw(stage: StagePlan, geometry: Geometry, view: Box) -> Drawing:
    """`view` is what is on screen, in voxels of the level."""
    line = _LINE_PIXELS * np.array(geometry.voxels_per_pixel)
    if len(geometry.axes) == 2:
        return _raster(stage, geometry, view, line)
    return Drawing(geometry, stage, (0.0,) * 3, (1.0,) * 3, _mesh(stage, geometry, line))


def _raster(stage: StagePlan, geometry: Geometry, view: Box, line: NDArray[Any]) -> Drawing:
    last_voxel = np.array(geometry.shape) - 1
    # A whole number of pixels spans the image, so that its border is drawn and not overshot.
    count = np.maximum(last_voxel // line, 1)
    step = np.maximum(last_voxel, 1e-3) / count
    ends = np.take([view.start, view.stop], geometry.axes, axis=1) / geometry.level_shape * count
    first, last = np.clip((ends // _MARGIN_LINES + [[-1], [2]]) * _MARGIN_LINES, 0, count)
    raster = np.full((last - first).astype(int), CLEAR, np.uint8)
    for look, low, high in cells(stage, geometry):
        corners = np.rint(np.hstack([low / step - first, high / step - first]))
        for top, left, bottom, right in np.maximum(corners, -1).astype(int).tolist():
            if bottom > 0 and right > 0:
                raster[max(top, 0) : bottom, max(left, 0) : right] = shade(look, LINE)
                raster[top + 1 : bottom - 1, left + 1 : right - 1] = shade(look, FILL)
    origin = (first + 0.5) * step
    return Drawing(geometry, stage, tuple(origin.tolist()), tuple(step.tolist()), (raster,))


def _mesh(stage: StagePlan, geometry: Geometry, line: NDArray[Any]) -> tuple[NDArray[Any], ...]:
    parts = [(CLEAR, np.zeros((1, 4, 3)))]
    for look, low, high in cells(stage, geometry):
        width = np.minimum(line, (high - low) / 2)
        for a, b, across in ((0, 1, 2), (0, 2, 1), (1, 2, 0)):
            for side in (low, high):
                start = low.copy()
                start[:, across] = side[:, across]
                # Faces are in the way of a volume, so they mark only what is not finished.
                if look:
                    parts.append((shade(look, FACE), _rectangles(start, high, a, b)))
                parts.append((shade(look, LINE), _outlines(start, high, width, a, b)))
    vertices = np.concatenate([quads for _, quads in parts]).reshape(-1, 3)
    shades = np.concatenate([np.full(4 * len(quads), value, np.float32) for value, quads in parts])
    faces = np.arange(0, len(vertices), 4)[:, None, None] + np.array([[0, 1, 2], [0, 2, 3]])
    return vertices, faces.reshape(-1, 3), shades


def _rectangles(low: NDArray[Any], high: NDArray[Any], a: int, b: int) -> NDArray[Any]:
    """From `low` to `high` on the axes `a` and `b`, and at `low` on the third."""
    corners = np.repeat(low[:, None], 4, axis=1)
    corners[:, 1:3, a] = high[:, None, a]
    corners[:, 2:, b] = high[:, None, b]
    return corners


def _outlines(
    low: NDArray[Any], high: NDArray[Any], width: NDArray[Any], a: int, b: int
) -> NDArray[Any]:
    """A thin strip inside each edge, so that neighbours' outlines do not overlap."""
    strips = []
    for axis in (a, b):
        near_high, far_low = high.copy(), low.copy()
        near_high[:, axis] = low[:, axis] + width[:, axis]
        far_low[:, axis] = high[:, axis] - width[:, axis]
        strips += [_rectangles(low, near_high, a, b), _rectangles(far_low, high, a, b)]
    return np.concatenate(strips)
