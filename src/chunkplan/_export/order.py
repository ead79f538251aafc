"""The order of shards in which least of their input is read twice."""

from __future__ import annotations

import math
import operator
from collections.abc import Callable, Iterator
from typing import TypeAlias

from chunkplan._grid import Box, ChunkGrid, Index, Shape
from chunkplan._grid.box import points, whole

Footprint: TypeAlias = Callable[[Shape], int]
"""The bytes that so many shards on each axis are made from."""

_CUT = 0.8
_BEYOND_ONE_SHARD = 1.1


def swept(span: Box, footprint: Footprint, held_bytes: float) -> Iterator[Index]:
    """Column by column, and slab by slab along each.

    A slab is one shard deep, and as wide as fits in `held_bytes`. So only the halos between
    columns are read twice.
    """
    counts = span.shape
    # What one shard needs is read anyway, and whole planes then serve all the shards beside it.
    held_bytes = max(held_bytes, _BEYOND_ONE_SHARD * footprint((1,) * len(counts)))
    slabs = [_slab(counts, axis, footprint, held_bytes) for axis in range(len(counts))]

    def cost(axis: int) -> tuple[float, int]:
        return _per_shard(_with(slabs[axis], axis, counts[axis]), footprint), footprint(slabs[axis])

    axis = min(range(len(counts)), key=cost)
    columns = ChunkGrid(counts, _with(slabs[axis], axis, counts[axis]))
    for column in map(columns.box, points(columns.covering(whole(counts)))):
        for step in range(counts[axis]):
            slab = Box(_with(column.start, axis, step), _with(column.stop, axis, step + 1))
            for index in points(slab):
                yield tuple(map(operator.add, index, span.start))


def group_shape(counts: Shape, footprint: Footprint, most: int) -> Shape:
    """Up to `most` shards that share as much of their input as they can."""
    shape = (1,) * len(counts)
    while True:
        doubled = (_with(shape, axis, min(2 * shape[axis], n)) for axis, n in enumerate(counts))
        larger = [each for each in doubled if each != shape and math.prod(each) <= most]
        if not larger:
            return shape
        shape = min(larger, key=lambda each: _per_shard(each, footprint))


def _slab(counts: Shape, along: int, footprint: Footprint, held_bytes: float) -> Shape:
    def cost(slab: Shape) -> float:
        return _per_shard(_with(slab, along, counts[along]), footprint)

    def narrower(axis: int) -> Shape:
        columns = -(-counts[axis] // int(_CUT * slab[axis]))
        return _with(slab, axis, -(-counts[axis] // columns))

    def price(cut: Shape) -> float:
        """What more is read, for the memory that is saved."""
        return (cost(cut) - cost(slab)) / (math.log(footprint(slab) / footprint(cut)) + 1e-9)

    slab = _with(counts, along, 1)
    while footprint(slab) > held_bytes:
        slab = min((narrower(axis) for axis, side in enumerate(slab) if side > 1), key=price)
    return slab


def _per_shard(shape: Shape, footprint: Footprint) -> float:
    return footprint(shape) / math.prod(shape)


def _with(values: Shape, axis: int, value: int) -> Shape:
    return (*values[:axis], value, *values[axis + 1 :])
