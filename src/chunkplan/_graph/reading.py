"""What a stage's chunks read of one input."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import cache

from chunkplan._devices import Gathering, Padding, Piece
from chunkplan._graph.regrid import Regrid
from chunkplan._graph.stage import Lookup, Stage
from chunkplan._grid import Box, Index, Shape
from chunkplan._grid.box import grow, points, whole


class Reading:
    def __init__(self, stage: Stage, regrid: Regrid, chunks: Shape, halo: Shape) -> None:
        """`chunks` and `halo` are in voxels of the reader."""
        self.stage, self._regrid, self._halo = stage, regrid, halo
        first = regrid.source_box(grow(whole(chunks), halo))
        self.most_chunks = stage.grid.most_touched(first.shape)
        self._is_regridded = regrid.changes_grid or regrid.margins is not None
        is_in_place = not regrid.changes_grid and first == whole(chunks)
        self.is_one_to_one = is_in_place and stage.grid.chunks == chunks
        # The scheduler asks for every job, so all that can be is worked out here.
        self._along = [
            (axis or 0, 0 if axis is None else chunks[axis] * regrid.factors[axis], *ends)
            for axis, *ends in zip(
                regrid.result_axes, first.start, first.stop, stage.grid.shape, strict=True
            )
        ]

    def box(self, chunk: Index) -> Box:
        start, stop = [], []
        for axis, step, low, high, length in self._along:
            low += chunk[axis] * step
            high += chunk[axis] * step
            start.append(low if low > 0 else 0)
            stop.append(high if high < length else length)
        return Box(start, stop)

    def under(self, box: Box, *, with_halo: bool) -> Box:
        """For any box of the reader. It may overhang."""
        if with_halo:
            return self._regrid.source_box(grow(box, self._halo))
        return replace(self._regrid, margins=None).source_box(box)

    def gathering(self, boxes: Sequence[Box], lookup: Lookup, padding: Padding) -> Gathering:
        stage = self.stage
        read = list(map(self._regrid.source_box, boxes)) if self._is_regridded else boxes
        shape = (len(read), *read[0].shape)
        pieces = pieces_of(stage, lookup)
        return Gathering(read, stage.grid.shape, pieces, padding, shape, stage.dtype)


def pieces_of(stage: Stage, lookup: Lookup) -> Callable[[Box], list[Piece]]:
    """A stage's held chunks, as a `Gathering` takes them."""

    @cache
    def piece(index: Index) -> Piece:
        return Piece(stage.grid.box(index), lookup(stage.key, index))

    return lambda box: list(map(piece, points(stage.grid.covering(box))))
