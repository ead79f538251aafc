"""A stage at one level and tiling: its geometry, for the plan and the scheduler, and its work."""

from __future__ import annotations

import math
from abc import ABC, abstractmethod
from collections.abc import Hashable, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np

from chunkplan._devices import Gathering, Padding, Pieces
from chunkplan._graph.mapping import Mapping
from chunkplan._graph.work import Lookup, Reach, Work
from chunkplan._grid import ArrayInfo, Box, ChunkGrid, Index, Shape
from chunkplan._grid.box import grow, hull, intersect, whole

# Nothing is shared between time points or channels, so a region is cut across those first.
_APART_WEIGHT = 2.0**40


class Input(NamedTuple):
    stage: Stage
    mapping: Mapping


class GuidedInput(ABC):
    """An input whose mapping is known only once the other inputs are held."""

    stage: Stage
    usual_bytes: int
    """What a chunk usually reads of it."""

    @abstractmethod
    def reach(self, chunk: Index, lookup: Lookup) -> Reach:
        """Raises `ChunkError` if it would be too much."""


@dataclass(frozen=True, eq=False, repr=False)
class Stage:
    name: str
    key: str
    """Equal only for stages with equal chunks."""
    lineage: str
    """Like `key`, but the same at every level and tiling. Statistics are kept under it."""
    level: int
    info: ArrayInfo
    """Its chunks are those of `grid`, whatever this says."""
    grid: ChunkGrid
    work: Work
    reads: Sequence[Input] = ()
    """A stage may be read in several ways."""
    guided: GuidedInput | None = None
    overlap: Shape | None = None
    """If its chunks are to be blended, how far each reaches into its neighbours."""

    @property
    def axes(self) -> tuple[str, ...]:
        return self.info.axes

    @property
    def dtype(self) -> np.dtype[Any]:
        return self.info.dtype

    def covering(self, box: Box) -> Box:
        """The span of the chunks that a read of `box` takes."""
        return self.grid.covering(box)

    def needs(self, span: Box) -> list[tuple[Stage, Box]]:
        """The span of each input that a span is made from, but for a guided one.

        This is the one step of the walk, for the plan and the scheduler alike.
        """
        # A chunk at the volume's edge may be padded to full size.
        cells = self.grid.cells(span)
        spans: dict[str, tuple[Stage, Box]] = {}
        for stage, mapping in self.reads:
            needed = stage.covering(intersect(mapping.input_box(cells), stage._volume))
            known = spans.get(stage.key)
            spans[stage.key] = stage, needed if known is None else hull(needed, known[1])
        return list(spans.values())

    def held_box(self, span: Box) -> Box:
        """The voxels that a job gives. They never overhang the volume."""
        box = self.grid.span_box(span)
        return box if self.overlap is None else intersect(grow(box, self.overlap), self._volume)

    def span_bytes(self, span: Box) -> int:
        """Of the results of its chunks."""
        if self.work.summary_bytes is not None:
            return self.work.summary_bytes
        if self.overlap is None:
            return self.grid.span_box(span).size * self.dtype.itemsize
        sides = map(
            _overlapping_length,
            span.start,
            span.stop,
            self.grid.chunks,
            self.overlap,
            self.grid.shape,
        )
        return math.prod(sides) * self.dtype.itemsize

    def reserved_bytes(self, span: Box) -> int:
        """What its jobs set aside: their results, and what they usually read of a guided input."""
        return self.span_bytes(span) + span.size * self.guided_bytes

    def pieces(self, lookup: Lookup) -> Pieces:
        """Its held voxels."""
        return lambda box: lookup(self.key, self.grid.covering(box))

    def gathering(self, boxes: Sequence[Box], lookup: Lookup, padding: Padding) -> Gathering:
        """Blocks of its held voxels, all of one shape."""
        shape = (len(boxes), *boxes[0].shape)
        return Gathering(boxes, self.grid.shape, self.pieces(lookup), padding, shape, self.dtype)

    @cached_property
    def inputs(self) -> tuple[Stage, ...]:
        """Each only once. The first is the one that its op is applied to."""
        stages = [each.stage for each in filter(None, (self.guided, *self.reads))]
        return tuple({each.key: each for each in stages}.values())

    @property
    def upstream(self) -> tuple[Stage, ...]:
        """This stage and all that feed it, each once and after its inputs."""
        return (*self._ancestors, self)

    @property
    def guided_bytes(self) -> int:
        return 0 if self.guided is None else self.guided.usual_bytes

    @property
    def cost_key(self) -> Hashable:
        return self.work.cost_key or self.key

    @cached_property
    def full_chunk_bytes(self) -> int:
        overlap = self.overlap or (0,) * len(self.axes)
        sides = map(min, grow(whole(self.grid.chunks), overlap).shape, self.grid.shape)
        return math.prod(sides) * self.dtype.itemsize

    @cached_property
    def cut_weights(self) -> tuple[float, ...]:
        """For halving a span into regions with little halo."""
        sides = zip(self.axes, self.grid.chunks, strict=True)
        return tuple(side * (1.0 if letter in "zyx" else _APART_WEIGHT) for letter, side in sides)

    @cached_property
    def epoch(self) -> int | None:
        return next((s.work.epoch for s in self.upstream[::-1] if s.work.epoch is not None), None)

    @cached_property
    def is_pooled_upstream(self) -> bool:
        """Whether one of its chunks may be made from any number of others."""
        return any(stage.work.is_pooled for stage in self.upstream)

    @cached_property
    def least_call_bytes(self) -> int:
        """What the smallest call of any stage up to this one may need."""
        return max(stage.work.call_bytes(1) for stage in self.upstream)

    @property
    def most_declared_batch(self) -> int:
        """The largest batch that an op up to this one asks for."""
        works = (stage.work for stage in self.upstream if stage.inputs)
        return max((work.batch for work in works if not work.chooses_batch), default=1)

    @cached_property
    def _ancestors(self) -> tuple[Stage, ...]:
        return tuple({s.key: s for each in self.inputs for s in each.upstream}.values())

    @cached_property
    def _volume(self) -> Box:
        return whole(self.grid.shape)


def _overlapping_length(first: int, stop: int, side: int, overlap: int, length: int) -> int:
    """Of the chunks from `first` to `stop` on one axis, each grown and clipped, added up."""
    # These grow by the whole overlap on both sides. Only the few at either end do not.
    inner = range(max(first, -(-overlap // side)), min(stop, (length - overlap) // side))
    outer = [range(first, inner.start), range(inner.stop, stop)] if inner else [range(first, stop)]
    return len(inner) * (side + 2 * overlap) + sum(
        min((i + 1) * side + overlap, length) - max(i * side - overlap, 0)
        for ends in outer
        for i in ends
    )
