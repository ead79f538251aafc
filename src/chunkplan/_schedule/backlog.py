"""The chunks that a claim has yet to ask for, in order. They are cut into regions on demand."""

from __future__ import annotations

import heapq
import operator
from collections import deque
from collections.abc import Iterable, Sequence

from chunkplan._graph.plan import ancestry_bytes
from chunkplan._graph.stage import Stage
from chunkplan._grid import Box, ChunkSet, Index
from chunkplan._grid.box import halves

# Past this many chunks a box is no view, and rings around its centre would be long.
_MAX_CHUNKS_CENTRE_FIRST = 4096


class Backlog:
    """Its spans go nearest to the centre of `towards` first or, without that, half by half."""

    def __init__(
        self,
        stage: Stage,
        spans: Iterable[Box],
        towards: Box | None = None,
        weights: Sequence[float] | None = None,
    ) -> None:
        self._sides = stage.grid.chunks
        self._weights = weights or stage.cut_weights
        self._centre = (
            () if towards is None else tuple(map(operator.add, towards.start, towards.stop))
        )
        """In half voxels."""
        self._next: deque[Box] = deque()
        self._heap: list[tuple[int, Index, Index]] = []
        """What comes after `_next`."""
        spans = [span for span in spans if span.size]
        self.total = sum(span.size for span in spans)
        """The chunks that it had at first."""
        self.extend(spans)

    @classmethod
    def of_box(cls, stage: Stage, box: Box, budget_bytes: int | None = None) -> Backlog:
        """Centre first, unless it is large or streams: rings would outgrow the cache."""
        span = stage.covering(box)
        if budget_bytes is not None and span.size and ancestry_bytes(stage, span) > budget_bytes:
            return cls(stage, [span], weights=_lengths_in_storage(stage))
        return cls(stage, [span], box if span.size <= _MAX_CHUNKS_CENTRE_FIRST else None)

    @classmethod
    def of_chunks(cls, stage: Stage, chunks: Iterable[Index], towards: Box) -> Backlog:
        return cls(stage, ChunkSet.of_indices(chunks).spans(), towards)

    def __bool__(self) -> bool:
        return bool(self._next or self._heap)

    def peek(self, max_chunks: int) -> Box:
        """The next span, cut down to that size. It stays so."""
        while not self._next:
            _, start, stop = heapq.heappop(self._heap)
            if (span := Box(start, stop)).size <= max_chunks:
                self._next.append(span)
            else:
                self.extend(halves(span, self._weights))
        while self._next[0].size > max_chunks:
            self._next.extendleft(reversed(halves(self._next.popleft(), self._weights)))
        return self._next[0]

    def pop(self) -> None:
        """The span that was peeked at."""
        self._next.popleft()

    def put_back(self, spans: Sequence[Box]) -> None:
        self._next.extendleft(reversed(spans))

    def drain(self) -> list[Box]:
        spans = [*self._next, *(Box(start, stop) for _, start, stop in self._heap)]
        self._next.clear()
        self._heap.clear()
        return spans

    def extend(self, spans: Iterable[Box]) -> None:
        if not self._centre:
            self._next.extend(spans)
            return
        for span in spans:
            heapq.heappush(self._heap, (self._distance(span), span.start, span.stop))

    def _distance(self, span: Box) -> int:
        """Of its nearest chunk, squared."""
        total = 0
        for first, stop, side, middle in zip(
            span.start, span.stop, self._sides, self._centre, strict=False
        ):
            nearest = min(max(middle // (2 * side), first), stop - 1)
            total += ((2 * nearest + 1) * side - middle) ** 2
        return total


def _lengths_in_storage(stage: Stage) -> list[float]:
    """Of a chunk, in storage chunks. An op may have dropped an axis, or made voxels larger."""
    root = stage.upstream[0]
    counts = dict(
        zip(root.axes, map(operator.truediv, root.grid.shape, root.grid.chunks), strict=True)
    )
    shares = map(operator.truediv, stage.grid.chunks, stage.grid.shape)
    return list(map(operator.mul, (counts.get(letter, 1) for letter in stage.axes), shares))
