"""The voxels of each stage that a box of the result comes from, whatever chunks they lie in."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, TypeAlias

from numpy.typing import NDArray

from chunkplan._graph.align import AlignedStage
from chunkplan._graph.blend import BlocksStage
from chunkplan._graph.op_stage import OpStage
from chunkplan._graph.stage import Stage
from chunkplan._graph.warp import WarpStage
from chunkplan._grid import Box, Shape
from chunkplan._grid.box import grow, hull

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
    if isinstance(stage, BlocksStage) and with_halo:
        # Each block that reaches the box may draw on all that it reads.
        reached = nearest_inside(grow(box, stage.overlap), stage.info.shape)
        box = stage.grid.span_box(stage.covering(reached))
    if isinstance(stage, OpStage):
        return stage.made_from(box, with_halo=with_halo)
    if isinstance(stage, WarpStage):
        return stage.made_from(middle_of(box, (_MOST_WARPED_SIDE,) * len(box.shape)), read)
    if isinstance(stage, AlignedStage):
        box = stage.source_box(box)
    return [(source, box) for source in stage.inputs]
