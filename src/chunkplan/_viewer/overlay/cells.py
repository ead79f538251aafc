"""Where each chunk of a stage's plan lies on the displayed axes."""

from __future__ import annotations

import itertools
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from chunkplan._graph.plan import StagePlan
from chunkplan._grid import Box, ChunkSet, Shape

# Chunks that would be drawn narrower than this, or in greater number, are drawn merged.
_LEAST_CELL_PIXELS = 12
_MOST_CELLS = 1500


@dataclass(frozen=True)
class Geometry:
    """How a level maps to the layer's voxels. All but `axes` is per displayed axis."""

    axes: tuple[int, ...]
    level_shape: Shape
    shape: Shape
    voxels_per_pixel: tuple[float, ...]
    stage_axes: tuple[int, ...]
    stage_shape: tuple[float, ...]
    """A stage on another grid has its own axes, and its own count of voxels across the level."""


def cells(stage: StagePlan, geometry: Geometry) -> Iterator[tuple[int, NDArray[Any], NDArray[Any]]]:
    """For each look in use, its cells' low and high corners, in the layer's voxels."""
    extent = np.array(geometry.shape, float)
    chunk = np.take(stage.chunks, geometry.stage_axes) * extent / geometry.stage_shape
    chunk_pixels = chunk / geometry.voxels_per_pixel
    states = _states(stage, geometry.stage_axes)
    merged = np.ceil(_LEAST_CELL_PIXELS / chunk_pixels).astype(int)
    while sum(map(len, states)) / merged.prod(dtype=float) > _MOST_CELLS:
        merged[np.argmin(merged * chunk_pixels)] *= 2
    for look, chunks in enumerate(states):
        if chunks:
            corners = np.concatenate([_cut(span, merged) for span in chunks.spans()])
            # Voxel centres bound the layer's extent, which the overlay must not change.
            low, high = np.clip(corners * chunk - 0.5, 0, extent - 1).transpose(1, 0, 2)
            yield look, low, high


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


def _cut(span: Box, merged: NDArray[Any]) -> NDArray[Any]:
    """(cell, start or stop, axis), in chunks."""
    along = [
        itertools.pairwise([start, *range((start // step + 1) * step, stop, step), stop])
        for start, stop, step in zip(span.start, span.stop, merged.tolist(), strict=True)
    ]
    return np.array(list(itertools.product(*along))).transpose(0, 2, 1)
