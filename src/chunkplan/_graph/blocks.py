"""Assemble blocks from chunks, and pad them past the volume's borders."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, Literal, TypeAlias

from numpy.typing import NDArray

from chunkplan._devices import Array
from chunkplan._graph.stage import Lookup, Stage
from chunkplan._grid import Box, Shape
from chunkplan._grid.box import intersect, whole

Padding: TypeAlias = Literal["edge", "zero"]


def gather(block: NDArray[Any], box: Box, stage: Stage, lookup: Lookup) -> None:
    """Fill the part of `block`, which lies at `box`, that is inside the volume."""
    inside = intersect(box, whole(stage.grid.shape))
    for index, part, place in stage.grid.pieces(inside, box):
        block[place] = lookup(stage.key, index)[part]


def pad_all(blocks: Array, boxes: Sequence[Box], shape: Shape, padding: Padding) -> None:
    """Overwrite the part of each block that is outside a volume of `shape`."""
    for i, box in enumerate(boxes):
        if min(box.start) < 0 or any(map(int.__gt__, box.stop, shape)):
            _pad(blocks[i], box, shape, padding)


def _pad(block: Array, box: Box, shape: Shape, padding: Padding) -> None:
    for axis, (start, stop, length) in enumerate(zip(box.start, box.stop, shape, strict=True)):
        before = (slice(None),) * axis
        first, last = -start, length - start - 1
        if start < 0:
            edge = block[(*before, slice(first, first + 1))]
            block[(*before, slice(None, first))] = edge if padding == "edge" else 0
        if stop > length:
            edge = block[(*before, slice(last, last + 1))]
            block[(*before, slice(last + 1, None))] = edge if padding == "edge" else 0
