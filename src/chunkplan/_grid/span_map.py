"""Find what lies on a span of chunks, at a cost that follows the regions and not their chunks."""

from __future__ import annotations

import itertools
import math
import operator
from collections.abc import Iterable, Iterator, Mapping
from typing import Generic, Protocol, TypeVar

from chunkplan._grid.box import Box, Index, overlaps, points
from chunkplan._grid.chunk_set import ChunkSet

# Testing an item takes about as long as looking in this many cells.
_CELLS_PER_ITEM = 8


class Spanning(Protocol):
    @property
    def span(self) -> Box: ...


_T = TypeVar("_T", bound=Spanning)


class SpanMap(Mapping[Index, _T]):
    """Items whose spans are disjoint. As a mapping, it gives the item that has a chunk.

    One thread may change it while others call `get` or `overlapping`.
    """

    def __init__(self, items: Iterable[_T] = ()) -> None:
        self._count = 0
        self._tables: dict[int, _Table[_T]] = {}
        """By the shift that turns a chunk's index into a cell's. Larger spans have larger cells."""
        for item in items:
            self.add(item)

    def add(self, item: _T) -> None:
        shift = _shift_for(size := item.span.size)
        if (table := self._tables.get(shift)) is None:
            table = _Table()
            self._tables = self._tables | {shift: table}
        self._count += size
        table.items[item] = None
        for cell in _cells(item.span, shift):
            table.cells[cell] = (*table.cells.get(cell, ()), item)

    def remove(self, item: _T) -> None:
        shift = _shift_for(size := item.span.size)
        table = self._tables[shift]
        self._count -= size
        del table.items[item]
        for cell in _cells(item.span, shift):
            if len(there := table.cells[cell]) == 1:
                del table.cells[cell]
            else:
                table.cells[cell] = tuple(each for each in there if each is not item)

    def regions(self) -> list[_T]:
        """Each item once."""
        return [item for table in self._tables.values() for item in table.items]

    def overlapping(self, span: Box) -> list[_T]:
        found: list[_T] = []
        for shift, table in self._tables.items():
            if not table.items:
                continue
            ranges = _cell_ranges(span, shift)
            if math.prod(map(len, ranges)) > _CELLS_PER_ITEM * len(table.items):
                found += [item for item in list(table.items) if overlaps(item.span, span)]
                continue
            cells = filter(None, map(table.cells.get, itertools.product(*ranges)))
            near = dict.fromkeys(itertools.chain.from_iterable(cells))
            found += [item for item in near if overlaps(item.span, span)] if shift else near
        return found

    def among(self, chunks: ChunkSet) -> ChunkSet:
        """Those of them that have an item."""
        found = {item for span in chunks.spans() for item in self.overlapping(span)}
        return chunks.within(ChunkSet.of_spans(item.span for item in found))

    def __getitem__(self, index: Index) -> _T:
        for shift, table in self._tables.items():
            for item in table.cells.get(tuple([i >> shift for i in index]), ()):
                span = item.span
                if all(map(operator.le, span.start, index)) and all(
                    map(operator.lt, index, span.stop)
                ):
                    return item
        raise KeyError(index)

    def __iter__(self) -> Iterator[Index]:
        return itertools.chain.from_iterable(points(item.span) for item in self.regions())

    def __len__(self) -> int:
        return self._count


class _Table(Generic[_T]):
    def __init__(self) -> None:
        self.items: dict[_T, None] = {}
        self.cells: dict[Index, tuple[_T, ...]] = {}
        """Tuples are replaced, never changed, so that a reader needs no lock."""


def _shift_for(size: int) -> int:
    return 0 if size <= 8 else 2 if size <= 512 else 4


def _cell_ranges(span: Box, shift: int) -> list[range]:
    sides = zip(span.start, span.stop, strict=False)
    return [range(start >> shift, (stop - 1 >> shift) + 1) for start, stop in sides]


def _cells(span: Box, shift: int) -> Iterable[Index]:
    return itertools.product(*_cell_ranges(span, shift)) if shift else points(span)
