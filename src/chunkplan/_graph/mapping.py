"""A stage's geometry: for each input, the box of it that a box of the result is made from.

`Regrid` is the mapping of a shrink or a projection. A warp's is in `warp`.
"""

from __future__ import annotations

from typing import NamedTuple, Protocol

from chunkplan._grid import Box, Shape
from chunkplan._grid.box import grow, intersect


class Mapping(Protocol):
    def input_box(self, box: Box) -> Box:
        """Either box may overhang its volume. A larger box never reads less."""


class Halo(NamedTuple):
    margin: Shape

    def input_box(self, box: Box) -> Box:
        return grow(box, self.margin)


class Within(NamedTuple):
    """Only this part of the result is computed."""

    part: Box

    def input_box(self, box: Box) -> Box:
        return intersect(box, self.part)


class Chained(NamedTuple):
    outer: Mapping
    """The one that is nearer the result."""
    inner: Mapping

    def input_box(self, box: Box) -> Box:
        return self.inner.input_box(self.outer.input_box(box))
