"""Grids of chunks, and sets and maps of chunks whose cost follows their outline, not their size."""

from __future__ import annotations

import itertools
import math
import operator
from bisect import bisect_right
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence, Set
from dataclasses import dataclass
from itertools import groupby, pairwise, product
from typing import Any, Generic, Protocol, TypeAlias, TypeVar

from chunkplan._grid.box import Box, Index, Shape, overlaps, points

# Sorted, disjoint (start, stop, the runs of the remaining axes); None when no axis remains.
# Touching runs always differ in their remainder, so equal sets have equal runs.
_Runs: TypeAlias = tuple[tuple[int, int, "_Runs"], ...] | None

# Testing an item takes about as long as looking in this many cells.
_CELLS_PER_ITEM = 8


@dataclass(frozen=True, slots=True)
class ChunkGrid:
    """A regular grid of chunks over an array.

    A *span* is a box of chunk indices. Every other box is in voxels.
    """

    shape: Shape
    chunks: Shape

    def box(self, index: Index) -> Box:
        """Return the voxels of one chunk, clipped to the array."""
        start = tuple(map(operator.mul, index, self.chunks))
        return Box(start, tuple(map(min, map(operator.add, start, self.chunks), self.shape)))

    def cells(self, span: Box) -> Box:
        """Return the voxels of a span with its chunks at full size, even past the array's end."""
        return Box(
            tuple(map(operator.mul, span.start, self.chunks)),
            tuple(map(operator.mul, span.stop, self.chunks)),
        )

    def span_box(self, span: Box) -> Box:
        """Return the voxels of a span, clipped to the array."""
        return Box(
            tuple(map(operator.mul, span.start, self.chunks)),
            tuple(map(min, map(operator.mul, span.stop, self.chunks), self.shape)),
        )

    def covering(self, box: Box) -> Box:
        """Return the span of the chunks that `box` touches."""
        first = tuple(map(operator.floordiv, box.start, self.chunks))
        if any(map(operator.ge, box.start, box.stop)):
            return Box(first, first)
        return Box(first, [-(-b // c) for b, c in zip(box.stop, self.chunks, strict=True)])

    def max_touched(self, extent: Shape) -> int:
        """Return how many chunks a box of this shape can touch, wherever it lies."""
        return math.prod(
            min((side + chunk - 2) // chunk + 1, -(-length // chunk))
            for side, chunk, length in zip(extent, self.chunks, self.shape, strict=True)
        )

    def pieces(
        self, box: Box, within: Box
    ) -> Iterator[tuple[Index, tuple[slice, ...], tuple[slice, ...]]]:
        """Yield each chunk under `box`, its part of `box`, and that part's place in `within`."""
        indices = []
        parts = []
        places = []
        for start, stop, origin, side in zip(
            box.start, box.stop, within.start, self.chunks, strict=True
        ):
            along = range(start // side, -(-stop // side) if stop > start else 0)
            ends = [(i * side, max(start, i * side), min(stop, (i + 1) * side)) for i in along]
            indices.append(along)
            parts.append([slice(a - edge, b - edge) for edge, a, b in ends])
            places.append([slice(a - origin, b - origin) for _, a, b in ends])
        return zip(product(*indices), product(*parts), product(*places), strict=True)


class ChunkSet(Set[Index]):
    """An immutable set of chunk indices, which iterates in C order.

    It stores runs of indices, so time and memory follow its outline and not its size.
    """

    __slots__ = ("_runs",)

    def __init__(self, runs: _Runs = ()) -> None:
        self._runs = runs

    @classmethod
    def of_spans(cls, spans: Iterable[Box]) -> ChunkSet:
        parts = []
        lone = []
        for span in spans:
            if (size := span.size) == 1:
                lone.append(span.start)
            elif size:
                parts.append(_span_runs(span))
        if lone:
            parts.append(_index_runs(sorted(lone), 0))
        while len(parts) > 1:
            pairs = zip(parts[::2], [*parts[1::2], ()], strict=False)
            parts = [_combine(a, b, operator.or_) for a, b in pairs]
        return cls(parts[0] if parts else ())

    @classmethod
    def of_indices(cls, indices: Iterable[Index]) -> ChunkSet:
        ordered = sorted(indices)
        return cls(_index_runs(ordered, 0) if ordered else ())

    def without(self, other: ChunkSet) -> ChunkSet:
        return ChunkSet(_combine(self._runs, other._runs, operator.gt))

    def within(self, other: ChunkSet) -> ChunkSet:
        return ChunkSet(_combine(self._runs, other._runs, operator.and_))

    def among(self, indices: Set[Index]) -> ChunkSet:
        """Return the members that are in `indices`, at the cost of the smaller of the two sets."""
        if len(self) <= len(indices):
            return ChunkSet.of_indices(filter(indices.__contains__, self))
        return ChunkSet.of_indices(filter(self.__contains__, indices))

    def spans(self) -> Iterator[Box]:
        """Yield disjoint boxes of indices that make up the set."""
        return (Box(start, stop) for start, stop in _spans(self._runs))

    def __len__(self) -> int:
        return _count(self._runs)

    def __bool__(self) -> bool:
        return self._runs != ()

    def __iter__(self) -> Iterator[Index]:
        return _walk(self._runs, ())

    def __contains__(self, index: object) -> bool:
        if not isinstance(index, tuple):
            return False
        runs = self._runs
        for position in index:
            if not runs:
                return False
            at = bisect_right(runs, position, key=operator.itemgetter(0)) - 1
            if at < 0 or position >= runs[at][1]:
                return False
            runs = runs[at][2]
        return runs is None

    def __eq__(self, other: object) -> bool:
        if isinstance(other, ChunkSet):
            return self._runs == other._runs
        return super().__eq__(other)

    def __repr__(self) -> str:
        return f"<{len(self)} chunks>"

    @classmethod
    def _from_iterable(cls, indices: Iterable[Any]) -> Any:
        return cls.of_indices(indices)


def _span_runs(span: Box) -> _Runs:
    runs: _Runs = None
    for start, stop in zip(reversed(span.start), reversed(span.stop), strict=True):
        runs = ((start, stop, runs),)
    return runs


def _index_runs(ordered: Sequence[Index], axis: int) -> _Runs:
    is_last = axis + 1 == len(ordered[0])
    runs: list[tuple[int, int, _Runs]] = []
    for position, group in groupby(ordered, operator.itemgetter(axis)):
        rest = None if is_last else _index_runs(list(group), axis + 1)
        _append(runs, position, position + 1, rest)
    return tuple(runs)


def _append(runs: list[tuple[int, int, _Runs]], start: int, stop: int, rest: _Runs) -> None:
    if runs and runs[-1][1] == start and runs[-1][2] == rest:
        start = runs.pop()[0]
    runs.append((start, stop, rest))


def _combine(a: _Runs, b: _Runs, keeps: Callable[[bool, bool], bool]) -> _Runs:
    """Return the runs of the indices for which ``keeps(is in a, is in b)`` holds."""
    if a is None or b is None:
        return None if keeps(a is None, b is None) else ()
    if not a or not b:
        return (a or b) if keeps(bool(a), bool(b)) else ()
    edges = sorted({edge for start, stop, _ in a + b for edge in (start, stop)})
    runs: list[tuple[int, int, _Runs]] = []
    i = j = 0
    for start, stop in pairwise(edges):
        i += i < len(a) and a[i][1] <= start
        j += j < len(b) and b[j][1] <= start
        rest_a = a[i][2] if i < len(a) and a[i][0] <= start else ()
        rest_b = b[j][2] if j < len(b) and b[j][0] <= start else ()
        rest = _combine(rest_a, rest_b, keeps)
        if rest != ():
            _append(runs, start, stop, rest)
    return tuple(runs)


def _count(runs: _Runs) -> int:
    if runs is None:
        return 1
    return sum((stop - start) * _count(rest) for start, stop, rest in runs)


def _walk(runs: _Runs, prefix: Index) -> Iterator[Index]:
    for start, stop, rest in runs or ():
        for position in range(start, stop):
            if rest is None:
                yield (*prefix, position)
            else:
                yield from _walk(rest, (*prefix, position))


def _spans(runs: _Runs) -> Iterator[tuple[Index, Index]]:
    if runs is None:
        yield (), ()
        return
    for start, stop, rest in runs:
        for starts, stops in _spans(rest):
            yield (start, *starts), (stop, *stops)


class Spanning(Protocol):
    @property
    def span(self) -> Box: ...


_T = TypeVar("_T", bound=Spanning)


class SpanMap(Mapping[Index, _T]):
    """A spatial index of items whose spans are disjoint, which maps a chunk to its item.

    Its cost follows the number of items, and not of their chunks. One thread may change it while
    others call `get` or `overlapping`.
    """

    def __init__(self, items: Iterable[_T] = ()) -> None:
        self._count = 0
        self._tables: dict[int, _Table[_T]] = {}
        """The key shifts a chunk's index into a cell's. Larger spans have larger cells."""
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
        """Return each item once."""
        return [item for table in self._tables.values() for item in table.items]

    def overlapping(self, span: Box) -> list[_T]:
        """Return the items that share a chunk with `span`."""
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
        """Return those of `chunks` that belong to an item."""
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
    """The items of one size class, listed under each cell of chunks that they touch."""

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
