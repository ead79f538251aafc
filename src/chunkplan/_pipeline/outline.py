"""What a pipeline is made of, with every name and further input resolved."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property

from chunkplan._devices import Padding
from chunkplan._digest import digest
from chunkplan._graph.op import Op
from chunkplan._graph.source import Source


@dataclass(frozen=True, eq=False)
class Outline:
    source: Source | Outline
    ops: tuple[Op, ...]
    others: Mapping[tuple[int, str], Source | Outline]
    """The fields that are images, by the position of their op and their name."""
    chunks: int | Sequence[int] | None
    padding: Padding
    name: str | None

    @cached_property
    def tiling(self) -> str:
        """A key for the chunk shapes that were asked for, which a lineage leaves out."""
        inputs = (self.source, *self.others.values())
        return digest(self.chunks, [each.tiling for each in inputs if isinstance(each, Outline)])
