"""Where the chunks of a stage lie on the displayed axes."""

from __future__ import annotations

import itertools
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from chunkplan._grid import ArrayInfo, Box, ChunkSet, Shape
from chunkplan._grid.box import intersect

# Chunks that would be drawn narrower than this, or in greater number, are drawn merged.
# In 3D one looks through many at once. Both are by the number of axes shown.
_LEAST_CELL_PIXELS = {2: 12, 3: 90}
_MOST_CELLS = {2: 1500, 3: 500}


@dataclass(frozen=True)
class Lattice:
    """A stage's chunks, in voxels of the finest level of the result. It is per axis of that."""

    stage_axes: tuple[int | None, ...]
    """None for an axis that the stage does not have."""
    sides: tuple[float, ...]

    @classmethod
    def of(cls, stage: ArrayInfo, chunks: Shape, level: ArrayInfo, finest: ArrayInfo) -> Lattice:
        """`level` is the result at the level that the stage serves."""
        axes = [stage.axes.index(each) if each in stage.axes else None for each in finest.axes]
        sides = [
            length if own is None else chunks[own] * length / _length(stage, own, level, axis)
            for axis, (own, length) in enumerate(zip(axes, finest.shape, strict=True))
        ]
        return cls(tuple(axes), tuple(sides))

    def flat(self, chunks: ChunkSet, axes: Sequence[int]) -> ChunkSet:
        """As seen along all but `axes`."""
        own = [self.stage_axes[axis] for axis in axes]
        return ChunkSet.of_spans(
            {
                Box(
                    [0 if a is None else span.start[a] for a in own],
                    [1 if a is None else span.stop[a] for a in own],
                )
                for span in chunks.spans()
            }
        )


class Patch(NamedTuple):
    """Cells of one look, as their low and high corners in the layer's voxels."""

    look: int
    low: NDArray[Any]
    high: NDArray[Any]


@dataclass(frozen=True)
class Marks:
    """Chunks of one stage, by look. Where they lie behind one another, a later look shows."""

    lattice: Lattice
    chunks: tuple[tuple[int, ChunkSet], ...]


def cells(
    marks: Marks, axes: Sequence[int], voxels_per_pixel: Sequence[float], within: NDArray[Any]
) -> Iterator[Patch]:
    """`within` is the low and the high corner of what can be seen."""
    chunk = np.take(marks.lattice.sides, axes)
    window = Box(
        (within[0] // chunk).astype(int).tolist(), (within[1] // chunk + 1).astype(int).tolist()
    )
    shown: list[tuple[int, ChunkSet]] = []
    for look, chunks in reversed(marks.chunks):
        flat = marks.lattice.flat(chunks, axes)
        flat = ChunkSet.of_spans(intersect(span, window) for span in flat.spans())
        for _, in_front in shown:
            flat = flat.without(in_front)
        if flat:
            shown.append((look, flat))
    chunk_pixels = chunk / voxels_per_pixel
    merged = np.ceil(_LEAST_CELL_PIXELS[len(axes)] / chunk_pixels).astype(int)
    while sum(len(flat) for _, flat in shown) / merged.prod(dtype=float) > _MOST_CELLS[len(axes)]:
        merged[np.argmin(merged * chunk_pixels)] *= 2
    for look, flat in reversed(shown):
        corners = np.concatenate([_cut(span, merged) for span in flat.spans()])
        yield Patch(look, *(corners * chunk - 0.5).transpose(1, 0, 2))


def _length(stage: ArrayInfo, axis: int, level: ArrayInfo, level_axis: int) -> float:
    """How many of a stage's voxels span the level, of which a coarser grid's last may overhang."""
    ratio = level.voxel_size[level_axis] / stage.voxel_size[axis]
    length = level.shape[level_axis] * ratio
    # A field may have other units, or no calibration.
    return length if abs(length - stage.shape[axis]) <= max(ratio, 1) else stage.shape[axis]


def _cut(span: Box, merged: NDArray[Any]) -> NDArray[Any]:
    """(cell, start or stop, axis), in chunks."""
    along = [
        itertools.pairwise([start, *range((start // step + 1) * step, stop, step), stop])
        for start, stop, step in zip(span.start, span.stop, merged.tolist(), strict=True)
    ]
    return np.array(list(itertools.product(*along))).transpose(0, 2, 1)
