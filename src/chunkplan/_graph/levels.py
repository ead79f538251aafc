"""A source's levels: the stored ones, then subsampled ones until the volume is small."""

from __future__ import annotations

import math
from dataclasses import dataclass

from chunkplan._graph.source import Source
from chunkplan._grid import ArrayInfo, Shape
from chunkplan._grid.info import spatial_axes, unchecked_replace

# napari shows the coarsest level whole, as a plane or as a volume.
_SMALL_SIDE = 512
_SMALL_VOLUME = 2**25
# A subsampled chunk is at least this wide in y and x, or a plane would be a job per voxel.
_LEAST_CHUNK_SIDE = 64


@dataclass(frozen=True)
class Level:
    """Every `steps`-th voxel of the stored level `stored`."""

    info: ArrayInfo
    stored: int
    steps: Shape


def levels_of(source: Source) -> tuple[Level, ...]:
    coarsest = source.info(source.num_levels - 1)
    steps = (1,) * len(coarsest.shape)
    levels = [Level(source.info(i), i, steps) for i in range(source.num_levels)]
    while halved := _axes_to_halve(levels[-1].info):
        steps = tuple(step * 2 if axis in halved else step for axis, step in enumerate(steps))
        levels.append(Level(_subsampled(coarsest, steps), source.num_levels - 1, steps))
    return tuple(levels)


def _axes_to_halve(info: ArrayInfo) -> set[int]:
    sides = {axis: info.shape[axis] for axis in spatial_axes(info.axes)}
    longest = max(sides.values(), default=0)
    if longest <= _SMALL_SIDE and math.prod(sides.values()) <= _SMALL_VOLUME:
        return set()
    # A thin stack keeps all its planes, and y and x go together so that pixels stay square.
    halved = {axis for axis, side in sides.items() if 2 * side > longest}
    plane = {axis for axis, side in sides.items() if info.axes[axis] != "z" and side > 1}
    return halved | plane if halved & plane else halved


def _subsampled(stored: ArrayInfo, steps: Shape) -> ArrayInfo:
    shape = tuple(-(-side // step) for side, step in zip(stored.shape, steps, strict=True))
    chunks = tuple(
        min(side, max(-(-chunk // step), _LEAST_CHUNK_SIDE if letter in "yx" else 1))
        for side, chunk, step, letter in zip(shape, stored.chunks, steps, stored.axes, strict=True)
    )
    sizes = tuple(size * step for size, step in zip(stored.voxel_size, steps, strict=True))
    return unchecked_replace(stored, shape=shape, chunks=chunks, voxel_size=sizes)
