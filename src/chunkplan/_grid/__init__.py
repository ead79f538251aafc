"""Boxes, chunk grids, sets of chunks and the description of an array."""

from chunkplan._grid.box import Box, BoxLike, Index, Shape, as_box
from chunkplan._grid.chunks import ChunkGrid, ChunkSet, SpanMap
from chunkplan._grid.info import ArrayInfo, Kind, default_axes

__all__ = [
    "ArrayInfo",
    "Box",
    "BoxLike",
    "ChunkGrid",
    "ChunkSet",
    "Index",
    "Kind",
    "Shape",
    "SpanMap",
    "as_box",
    "default_axes",
]
