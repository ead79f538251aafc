"""The triangles that draw one stage of a plan: tinted rectangles in 2D, box edges in 3D."""

from __future__ import annotations

import itertools
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from chunkplan._graph.plan import StagePlan
from chunkplan._grid import Box, ChunkSet, Shape


@dataclass(frozen=True)
class Look:
    label: str
    colour: str
    fill_opacity: float
    line_opacity: float


# Okabe and Ito's palette, which stays distinct with colour blindness. Least urgent first.
LOOKS = (
    Look("held", "#009E73", 0.05, 0.75),
    Look("to compute", "#56B4E9", 0.22, 0.8),
    Look("running", "#F0E442", 0.35, 0.95),
    Look("failed", "#D55E00", 0.45, 1.0),
)
_LINE_PIXELS = 1.25
# Chunks that would be drawn narrower than this, or in greater number, are drawn merged.
_LEAST_CELL_PIXELS = 12
_MOST_CELLS = 1500


@dataclass(frozen=True)
class Geometry:
    """How a stage's chunks map to the layer's voxels. All but `axes` is per displayed axis."""

    axes: tuple[int, ...]
    level_shape: Shape
    shape: Shape
    voxels_per_pixel: tuple[float, ...]


def quads(stage: StagePlan, geometry: Geometry) -> tuple[NDArray[Any], NDArray[Any]]:
    """Corners as (quad, 4, axis), and each quad's colour: 2 * look for fills, +1 for lines."""
    extent = np.array(geometry.shape, float)
    chunk = np.take(stage.chunks, geometry.axes) * extent / geometry.level_shape
    pixel = np.array(geometry.voxels_per_pixel)
    states = _states(stage, geometry.axes)
    merged = np.ceil(_LEAST_CELL_PIXELS * pixel / chunk).astype(int)
    while sum(map(len, states)) / merged.prod(dtype=float) > _MOST_CELLS:
        merged[np.argmin(merged * chunk / pixel)] *= 2

    corners, colours = [np.empty((0, 4, len(chunk)))], [np.empty(0)]
    for look, chunks in enumerate(states):
        if not chunks:
            continue
        cells = np.concatenate([_cells(span, merged) for span in chunks.spans()])
        # Voxel centres bound the layer's extent, which the overlay must not change.
        low, high = np.clip(cells * chunk - 0.5, 0, extent - 1).transpose(1, 0, 2)
        width = np.minimum(_LINE_PIXELS * pixel, (high - low) / 2)
        parts = [_fills(low, high), _lines(low, high, width)]
        for is_line, part in enumerate(parts):
            if is_line or len(chunk) == 2:
                corners.append(part)
                colours.append(np.full(len(part), 2 * look + is_line))
            elif look:
                # Faces are in the way of a volume, so they mark only what is not finished.
                corners.append(part)
                colours.append(np.zeros(len(part)) + 2 * len(LOOKS) + look - 1)
    return np.concatenate(corners), np.concatenate(colours)


def colour_table() -> NDArray[Any]:
    """RGBA for each of the colours that `quads` gives."""
    entries = [(look, alpha) for look in LOOKS for alpha in (look.fill_opacity, look.line_opacity)]
    entries += [(look, look.fill_opacity / 6) for look in LOOKS[1:]]
    return np.array([[*(v / 255 for v in bytes.fromhex(k.colour[1:])), a] for k, a in entries])


def _states(stage: StagePlan, axes: Sequence[int]) -> list[ChunkSet]:
    """Where chunks lie behind one another, the most urgent state shows."""
    states: list[ChunkSet] = []
    for chunks in (stage.failed, stage.running, stage.compute, stage.held):
        flat = ChunkSet.of_spans(
            Box([span.start[a] for a in axes], [span.stop[a] for a in axes])
            for span in chunks.spans()
        )
        for more_urgent in states:
            flat = flat.without(more_urgent)
        states.append(flat)
    return states[::-1]


def _cells(span: Box, merged: NDArray[Any]) -> NDArray[Any]:
    """(cell, start or stop, axis), in chunks."""
    along = [
        itertools.pairwise([start, *range((start // step + 1) * step, stop, step), stop])
        for start, stop, step in zip(span.start, span.stop, merged.tolist(), strict=True)
    ]
    return np.array(list(itertools.product(*along))).transpose(0, 2, 1)


def _rectangles(low: NDArray[Any], high: NDArray[Any], a: int, b: int) -> NDArray[Any]:
    """From `low` to `high` on the axes `a` and `b`, and at `low` on any other."""
    corners = np.repeat(low[:, None], 4, axis=1)
    corners[:, 1:3, a] = high[:, None, a]
    corners[:, 2:, b] = high[:, None, b]
    return corners


def _faces(low: NDArray[Any], high: NDArray[Any]) -> list[tuple[NDArray[Any], int, int]]:
    """Each face of the boxes, as its low corner and the two axes that it spans."""
    if low.shape[1] == 2:
        return [(low, 0, 1)]
    faces = []
    for a, b, across in ((0, 1, 2), (0, 2, 1), (1, 2, 0)):
        far = low.copy()
        far[:, across] = high[:, across]
        faces += [(low, a, b), (far, a, b)]
    return faces


def _fills(low: NDArray[Any], high: NDArray[Any]) -> NDArray[Any]:
    return np.concatenate([_rectangles(start, high, a, b) for start, a, b in _faces(low, high)])


def _lines(low: NDArray[Any], high: NDArray[Any], width: NDArray[Any]) -> NDArray[Any]:
    """A thin strip inside each edge of each face, so that neighbours' outlines do not overlap."""
    strips = []
    for start, a, b in _faces(low, high):
        for axis in (a, b):
            near_stop, far_start = high.copy(), start.copy()
            near_stop[:, axis] = start[:, axis] + width[:, axis]
            far_start[:, axis] = high[:, axis] - width[:, axis]
            strips += [_rectangles(start, near_stop, a, b), _rectangles(far_start, high, a, b)]
    return np.concatenate(strips)
