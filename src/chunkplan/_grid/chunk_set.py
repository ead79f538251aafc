"""Sets of chunk indices that cost what their outline costs, whatever their size."""

from __future__ import annotations

import operator
from bisect import bisect_right
from collections.abc import Callable, Iterable, Iterator, Sequence, Set
from itertools import groupby, pairwise
from typing import Any, TypeAlias

from chunkplan._grid.box import Box, Index

# Sorted, disjoint (start, stop, the runs of the remaining axes); None when no axis remains.
# Touching runs always differ in their remainder, so equal sets have equal runs.
_Runs: TypeAlias = tuple[tuple[int, int, "_Runs"], ...] | None


class ChunkSet(Set[Index]):
    """An immutable set of chunk indices, which iterates in C order."""

    __slots__ = ("_runs",)

    def __init__(self, runs: _Runs = ()) -> None:
        self._runs = runs

    @classmethod
    def of_spans(cls, spans: Iterable[Box]) -> ChunkSet:
        parts, lone = [], []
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
        """The members that are in `indices`, at the cost of the smaller of the two."""
        if len(self) <= len(indices):
            return ChunkSet.of_indices(filter(indices.__contains__, self))
        return ChunkSet.of_indices(filter(self.__contains__, indices))

    def spans(self) -> Iterator[Box]:
        """Disjoint boxes of indices that make up the set."""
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
