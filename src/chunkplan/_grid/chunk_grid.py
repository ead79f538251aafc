"""A regular grid of chunks over an array."""

from __future__ import annotations

import functools
import math
import operator
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from itertools import product

from chunkplan._grid.box import Box, Index, Shape, points

# Sorting costs time per chunk, and past this size a box is no view.
_MOST_CHUNKS_SORTED = 4096
_MOST_CHUNKS_IN_PATTERN = 128


@dataclass(frozen=True, slots=True)
class ChunkGrid:
    """A *span* is a box of chunk indices; every other box is in voxels."""

    shape: Shape
    chunks: Shape
    _full_counts: Shape = field(init=False, repr=False, compare=False)

    def __post_init__(self) -> None:
        counts = tuple(map(operator.floordiv, self.shape, self.chunks))
        object.__setattr__(self, "_full_counts", counts)

    def shape_of(self, index: Index) -> Shape:
        if all(map(operator.lt, index, self._full_counts)):
            return self.chunks
        return self.box(index).shape

    def cell(self, index: Index) -> Box:
        """The chunk at its full size, which may reach past the array."""
        start = tuple(map(operator.mul, index, self.chunks))
        return Box(start, tuple(map(operator.add, start, self.chunks)))

    def box(self, index: Index) -> Box:
        start = tuple(map(operator.mul, index, self.chunks))
        return Box(start, tuple(map(min, map(operator.add, start, self.chunks), self.shape)))

    def span_box(self, span: Box) -> Box:
        return Box(
            tuple(map(operator.mul, span.start, self.chunks)),
            tuple(map(min, map(operator.mul, span.stop, self.chunks), self.shape)),
        )

    def covering(self, box: Box) -> Box:
        """The span of the chunks that `box` touches."""
        first = tuple(map(operator.floordiv, box.start, self.chunks))
        if any(map(operator.ge, box.start, box.stop)):
            return Box(first, first)
        return Box(first, [-(-b // c) for b, c in zip(box.stop, self.chunks, strict=True)])

    def most_touched(self, extent: Shape) -> int:
        """How many chunks a box of this shape can touch, wherever it lies."""
        return math.prod(
            min((side + chunk - 2) // chunk + 1, -(-length // chunk))
            for side, chunk, length in zip(extent, self.chunks, self.shape, strict=True)
        )

    def chunk_at(self, start: Index) -> Index | None:
        """The full chunk that starts there, if one does."""
        if any(map(operator.mod, start, self.chunks)):
            return None
        index = tuple(map(operator.floordiv, start, self.chunks))
        return (
            index if min(index) >= 0 and all(map(operator.lt, index, self._full_counts)) else None
        )

    def piece(self, index: Index, box: Box) -> tuple[tuple[slice, ...], tuple[slice, ...]]:
        """A chunk's part of `box`, and that part's place in `box`."""
        part, place = [], []
        for i, side, start, stop in zip(index, self.chunks, box.start, box.stop, strict=False):
            edge = i * side
            first, last = edge if edge > start else start, edge + side
            if last > stop:
                last = stop
            part.append(slice(first - edge, last - edge))
            place.append(slice(first - start, last - start))
        return tuple(part), tuple(place)

    def pieces(
        self, box: Box, within: Box
    ) -> Iterator[tuple[Index, tuple[slice, ...], tuple[slice, ...]]]:
        """Each chunk under `box`, its part of `box`, and that part's place in `within`."""
        indices, parts, places = [], [], []
        for start, stop, origin, side in zip(
            box.start, box.stop, within.start, self.chunks, strict=True
        ):
            along = range(start // side, -(-stop // side) if stop > start else 0)
            ends = [(i * side, max(start, i * side), min(stop, (i + 1) * side)) for i in along]
            indices.append(along)
            parts.append([slice(a - edge, b - edge) for edge, a, b in ends])
            places.append([slice(a - origin, b - origin) for _, a, b in ends])
        return zip(product(*indices), product(*parts), product(*places), strict=True)

    def centre_first(self, box: Box) -> Iterator[Index]:
        """The chunks under `box`, nearest its centre first; a great many come `nearby`."""
        span = self.covering(box)
        if span.size > _MOST_CHUNKS_SORTED:
            return nearby(span, self.chunks)
        squares = [
            [((2 * i + 1) * side - start - stop) ** 2 for i in range(first, last)]
            for first, last, side, start, stop in zip(
                span.start, span.stop, self.chunks, box.start, box.stop, strict=True
            )
        ]
        by_distance = sorted(zip(map(sum, product(*squares)), points(span), strict=True))
        return (index for _, index in by_distance)


def nearby(span: Box, weights: Sequence[float]) -> Iterator[Index]:
    """A span's chunks, half by half, so that each has most of its inputs from those just before.

    It is cut across the axis on which its length, times that axis's weight, is greatest.
    """
    weights, pending = tuple(weights), [(span.start, span.shape)] if span.size else []
    while pending:
        start, shape = pending.pop()
        if math.prod(shape) <= _MOST_CHUNKS_IN_PATTERN:
            yield from _moved(_pattern(shape, weights), start)
        else:
            first, offset, second = _halves(shape, weights)
            pending += [(tuple(map(operator.add, start, offset)), second), (start, first)]


@functools.lru_cache(256)
def _pattern(shape: Shape, weights: tuple[float, ...]) -> tuple[Index, ...]:
    """The order within a span depends on its shape alone."""
    if math.prod(shape) == 1:
        return ((0,) * len(shape),)
    first, offset, second = _halves(shape, weights)
    return (*_pattern(first, weights), *_moved(_pattern(second, weights), offset))


def _halves(shape: Shape, weights: Sequence[float]) -> tuple[Shape, Index, Shape]:
    """The first half's shape, and the second's start and shape."""
    lengths = [(side > 1) * side * weight for side, weight in zip(shape, weights, strict=True)]
    axis = lengths.index(max(lengths))
    offset = tuple(side // 2 if i == axis else 0 for i, side in enumerate(shape))
    first = (*shape[:axis], offset[axis], *shape[axis + 1 :])
    return first, offset, tuple(map(operator.sub, shape, offset))


def _moved(indices: Sequence[Index], by: Index) -> Iterator[Index]:
    columns = zip(zip(*indices, strict=True), by, strict=True)
    return zip(*[map(step.__add__, column) for column, step in columns], strict=True)
