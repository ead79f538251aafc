"""The voxels of each stage that a box of the result comes from, whatever chunks they lie in."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import replace
from typing import Any, TypeAlias

from numpy.typing import NDArray

from chunkplan._graph.op_stage import OpWork
from chunkplan._graph.stage import Stage
from chunkplan._graph.warp import WarpedImage
from chunkplan._grid import Box, Shape
from chunkplan._grid.box import hull

Read: TypeAlias = Callable[[Stage, Box], NDArray[Any]]

# Following a box through a warp reads its field, so only this much of it is followed.
_MOST_WARPED_SIDE = 64


def regions_behind(output: Stage, box: Box, read: Read, *, with_halo: bool) -> dict[str, Box]:
    """By each stage's key. None is empty."""
    regions = {output.key: box}
    for stage in reversed(output.upstream):
        for source, wanted in _made_from(stage, regions[stage.key], read, with_halo=with_halo):
            inside = nearest_inside(wanted, source.info.shape)
            regions[source.key] = hull(inside, regions.get(source.key, inside))
    return regions


def middle_of(box: Box, most: Shape) -> Box:
    sides = tuple(map(min, box.shape, most))
    start = [(a + b - side) // 2 for a, b, side in zip(box.start, box.stop, sides, strict=True)]
    return Box(start, list(map(int.__add__, start, sides)))


def nearest_inside(box: Box, shape: Shape) -> Box:
    """The voxels that a box reads, with those that its padding repeats."""
    start = [min(max(a, 0), length - 1) for a, length in zip(box.start, shape, strict=True)]
    return Box(start, list(map(max, map(min, box.stop, shape), (a + 1 for a in start))))


def _made_from(stage: Stage, box: Box, read: Read, *, with_halo: bool) -> list[tuple[Stage, Box]]:
    if not with_halo and isinstance(stage.work, OpWork):
        operands = stage.work.operands
        return [
            (each.stage, replace(each.regrid, margins=None).input_box(box)) for each in operands
        ]
    if stage.overlap is not None:
        # Each block that reaches the box may draw on all that it reads.
        box = stage.grid.span_box(stage.covering(box))
    if isinstance(image := stage.guided, WarpedImage):
        box = middle_of(box, (_MOST_WARPED_SIDE,) * len(box.shape))
        field = [(source, mapping.input_box(box)) for source, mapping in stage.reads]
        return [(image.stage, image.input_box(box, read)), *field]
    return [
        (source, mapping.input_box(box) if with_halo or source.overlap is None else box)
        for source, mapping in stage.reads
    ]
