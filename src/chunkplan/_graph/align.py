"""Put an op's further input on the grid of its first, at every level."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from chunkplan._devices import Chunk
from chunkplan._digest import digest
from chunkplan._errors import InputError
from chunkplan._graph.kernel_op import Site
from chunkplan._graph.sizes import length_ratio
from chunkplan._graph.stage import Input, Stage
from chunkplan._graph.step import Other
from chunkplan._graph.work import Batch, Work
from chunkplan._grid import ArrayInfo, Box, ChunkGrid, Shape
from chunkplan._grid.info import unchecked_replace

if TYPE_CHECKING:
    from chunkplan._graph.node import Builder, Node

# Files round their metadata. Of a voxel's size, and of a voxel.
_SIZE_TOLERANCE, _OFFSET_TOLERANCE = 1e-4, 0.01
# A level's voxel size may come from its shape, which is rounded.
_SHRINK_TOLERANCE = 1.1


def check_same_grid(what: str, own: ArrayInfo, other: ArrayInfo) -> None:
    """The other may lack a time or channel axis, or have one voxel on it, and is then repeated."""
    shared = [a for a in own.axes if a in "zyx" or _length(other, a) > 1]
    if shared == [a for a in other.axes if a in "zyx" or _length(other, a) > 1] and all(
        _is_same_axis(own, other, letter) for letter in shared
    ):
        return
    raise InputError(
        f"the grids do not match: the input is {grid_text(own)}, but {what} is {grid_text(other)}"
    )


def grid_text(info: ArrayInfo) -> str:
    def numbers(values: Sequence[float]) -> str:
        return f"({', '.join(f'{value:.8g}' for value in values)})"

    units = "".join(f" {unit}" for unit in dict.fromkeys(info.units) if unit)
    return (
        f"{''.join(info.axes)} {info.shape} with voxel_size {numbers(info.voxel_size)}{units} "
        f"and offset {numbers(info.offset)}"
    )


def _length(info: ArrayInfo, letter: str) -> int:
    return info.shape[info.axes.index(letter)] if letter in info.axes else 1


def _is_same_axis(own: ArrayInfo, other: ArrayInfo, letter: str) -> bool:
    a, b = own.axes.index(letter), other.axes.index(letter)
    if letter in "tc" or own.shape[a] != other.shape[b]:
        return own.shape[a] == other.shape[b]
    unit, size = length_ratio(other.units[b], own.units[a]), own.voxel_size[a]
    return (
        math.isclose(other.voxel_size[b] * unit, size, rel_tol=_SIZE_TOLERANCE)
        and abs(other.offset[b] * unit - own.offset[a]) <= _OFFSET_TOLERANCE * size
    )


def shrinks(info: ArrayInfo, finest: ArrayInfo) -> dict[str, float]:
    """How many voxels of level 0 one of this level spans, along each spatial axis."""
    sizes = zip(info.axes, info.voxel_size, finest.voxel_size, strict=True)
    return {letter: size / unit for letter, size, unit in sizes if letter in "zyx"}


def level_for(node: Node, wanted: dict[str, float]) -> int:
    """The coarsest level that has shrunk no more than `wanted`."""
    best = 0
    for level in range(node.num_levels):
        shrunk = shrinks(node.info(level), node.info(0)).items()
        ratios = [own / wanted.get(letter, 1) for letter, own in shrunk]
        if max(ratios, default=1) > _SHRINK_TOLERANCE:
            break
        best = level
        if min(ratios, default=1) * _SHRINK_TOLERANCE >= 1:
            break
    return best


def level_on_grid(node: Node, site: Site) -> tuple[int, dict[str, float] | None]:
    """The level to read for a site, and its voxels per wanted one unless it has that very grid."""
    shrunk = shrinks(site.info, site.finest)
    own = node.info(level := level_for(node, shrunk))
    steps = {a: shrunk[a] / each for a, each in shrinks(own, node.info(0)).items()}
    is_as_fine = max(steps.values(), default=1) <= _SHRINK_TOLERANCE
    is_same = is_as_fine and (own.axes, own.shape) == (site.info.axes, site.info.shape)
    return level, None if is_same else steps


def aligned(other: Other, tile: Shape, builder: Builder) -> Stage:
    """Its own stage if one of its levels has the wanted grid; else the nearest voxels of one."""
    node, wanted = other.node, other.site.info
    level, steps = level_on_grid(node, other.site)
    if steps is None:
        return builder.stage(node, level, tile)
    own = node.info(level)
    sides = dict(zip(wanted.axes, tile, strict=True))
    own_tile = tuple(map(min, (sides.get(letter, 1) for letter in own.axes), own.shape))
    chunks = tuple(max(1, int(side / max(steps.get(a, 1), 1))) for a, side in sides.items())
    return nearest_stage(builder.stage(node, level, own_tile), wanted, steps, chunks)


def nearest_stage(
    source: Stage, wanted: ArrayInfo, steps: dict[str, float], chunks: Shape
) -> Stage:
    """`steps` are the source's voxels per wanted voxel."""
    own = source.info
    along = tuple(
        (wanted.axes.index(letter) if length > 1 else 0, steps.get(letter, 1.0), length)
        for letter, length in zip(own.axes, own.shape, strict=True)
    )
    grid = ChunkGrid(wanted.shape, chunks)
    mapping = Nearest(wanted.shape, along, tuple(step / 2 for _, step, _ in along))
    return Stage(
        "aligned",
        digest(source.key, wanted.axes, wanted.shape, along, chunks),
        digest(source.lineage, "aligned"),
        source.level,
        unchecked_replace(wanted, dtype=own.dtype, kind=own.kind),
        grid,
        NearestWork(source, grid, mapping),
        [Input(source, mapping)],
    )


class Nearest(NamedTuple):
    shape: Shape
    """Of the result."""
    along: tuple[tuple[int, float, int], ...]
    """For each axis of the input: the result's, the voxels per voxel of that, and the length."""
    firsts: tuple[float, ...]
    """For each axis of the input, where the result's first voxel lies from its corner."""

    def input_box(self, box: Box) -> Box:
        last = [min(stop, n) - 1 for stop, n in zip(box.stop, self.shape, strict=True)]
        picks = self.picks(list(zip(box.start, last, strict=True)))
        return Box([int(each[0]) for each in picks], [int(each[1]) + 1 for each in picks])

    def picks(self, positions: Sequence[Any]) -> list[NDArray[Any]]:
        """The input's voxels along each of its axes, for positions on each of the result's."""
        return [
            np.minimum(np.asarray(positions[axis]) * step + first, n - 1).astype(int)
            for (axis, step, n), first in zip(self.along, self.firsts, strict=True)
        ]


class NearestWork(Work):
    def __init__(self, source: Stage, grid: ChunkGrid, mapping: Nearest) -> None:
        self._source = source
        self._grid = grid
        self._mapping = mapping
        extent = (min(math.ceil(grid.chunks[a] * step) + 1, n) for a, step, n in mapping.along)
        self.block_bytes = 2 * math.prod(extent) * source.dtype.itemsize

    def run(self, batch: Batch) -> list[Chunk]:
        box, along = self._grid.span_box(batch.spans[0]), self._mapping.along
        read = self._mapping.input_box(box)
        block = self._source.gathering([read], batch.lookup, "edge").on_host()[0]
        picks = self._mapping.picks(list(map(np.arange, box.start, box.stop)))
        picks = [each if n > 1 else each[:1] for each, (_, _, n) in zip(picks, along, strict=True)]
        for axis, each in enumerate(picks):
            block = block.take(each - each[0], axis)
        sides = {axis: len(each) for (axis, _, n), each in zip(along, picks, strict=True) if n > 1}
        block = block.reshape([sides.get(axis, 1) for axis in range(len(box.shape))])
        return [np.broadcast_to(block, box.shape).copy()]
