"""Drop stored regions once every shard that is made from them has been written."""

from __future__ import annotations

import functools
from bisect import bisect_left, bisect_right
from collections.abc import Callable
from itertools import product

from chunkplan._export.feed import Feed
from chunkplan._graph.stage import Stage
from chunkplan._grid import Box, ChunkGrid, Index
from chunkplan._grid.box import whole

_REMEMBERED = 4096


class SpentInput:
    """Its memory is then used again, which is quicker than the system's giving more."""

    def __init__(self, feed: Feed, shards: ChunkGrid, is_written: Callable[[Index], bool]) -> None:
        self._feed = feed
        self._shards = shards
        self._is_written = is_written
        self._counts = shards.covering(whole(shards.shape)).stop
        self._ranges: dict[tuple[str, int, int, int], range] = {}

    def drop_around(self, shard: Index) -> None:
        for source, span in self._feed.stored_spans(self._shards.box(shard)).items():
            self._feed.driver.forget(source.key, span, functools.partial(self._is_spent, source))

    def _is_spent(self, source: Stage, span: Box) -> bool:
        # The last of them first, as that is seldom written yet.
        readers = (self._readers(source, span, axis)[::-1] for axis in range(len(self._counts)))
        return all(map(self._is_written, product(*readers)))

    def _readers(self, source: Stage, span: Box, axis: int) -> range:
        """The shards along an axis that are made from a span."""
        every, letter = range(self._counts[axis]), self._feed.stage.axes[axis]
        if letter not in source.axes:
            return every
        own = source.axes.index(letter)
        key = source.key, axis, span.start[own], span.stop[own]
        if key not in self._ranges:
            if len(self._ranges) >= _REMEMBERED:
                self._ranges.clear()

            def read_by(position: int) -> Box:
                shard = tuple(position * (each == axis) for each in range(len(self._counts)))
                return self._feed.stored_spans(self._shards.box(shard))[source]

            first = bisect_right(every, span.start[own], key=lambda i: read_by(i).stop[own])
            stop = bisect_left(every, span.stop[own], key=lambda i: read_by(i).start[own])
            self._ranges[key] = range(first, stop)
        return self._ranges[key]
