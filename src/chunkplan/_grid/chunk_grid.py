"""A regular grid of chunks over an array."""

from __future__ import annotations

import math
import operator
from collections.abc import Iterator
from dataclasses import dataclass
from itertools import product

from chunkplan._grid.box import Box, Index, Shape


@dataclass(frozen=True, slots=True)
class ChunkGrid:
    """A *span* is a box of chunk indices; every other box is in voxels."""

    shape: Shape
    chunks: Shape

    def box(self, index: Index) -> Box:
        start = tuple(map(operator.mul, index, self.chunks))
        return Box(start, tuple(map(min, map(operator.add, start, self.chunks), self.shape)))

    def cells(self, span: Box) -> Box:
        """The chunks at their full size, which may reach past the array."""
        return Box(
            tuple(map(operator.mul, span.start, self.chunks)),
            tuple(map(operator.mul, span.stop, self.chunks)),
        )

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
