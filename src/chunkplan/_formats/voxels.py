"""The interface for reading regions of one stored array."""

from __future__ import annotations

import itertools
import math
import os
from abc import ABC, abstractmethod
from collections import defaultdict
from collections.abc import Callable, Sequence
from typing import Any, TypeAlias

import numpy as np
from numpy.typing import NDArray

from chunkplan._errors import Cancelled, ChunkError
from chunkplan._graph.cancel import cancelled
from chunkplan._graph.source import Allocator, Pace
from chunkplan._grid import Index, Shape
from chunkplan._grid.strided import cut_slice, positions

Region: TypeAlias = tuple[slice, ...]
"""Inside the array, not empty, and with a start and a stop on every axis. It may be strided."""
Fetch: TypeAlias = Callable[[Index], NDArray[Any] | None]
"""Gives a chunk, which may overhang the array, or None if it is absent."""


# Each call decodes on its own thread, so small calls share a read between the cores.
DECODED_IN_CALL = Pace(32, 2**20, min(max(4, os.cpu_count() or 1), 16), 8 * 2**20)
# With nothing to decode, opening the file is much of a call.
COPIED = DECODED_IN_CALL._replace(call_bytes=4 * 2**20, region_bytes=64 * 2**20)
# One chunk per call: a slow or failing one holds up no other.
REMOTE = Pace(1, 2**20, 32)


class Voxels(ABC):
    shape: Shape
    dtype: np.dtype[Any]
    """In native byte order."""
    chunks: Shape
    is_chunked = True
    """Whether touching a voxel costs as much as reading its whole chunk."""
    fill: Any = 0
    pace = DECODED_IN_CALL

    @abstractmethod
    def read(self, regions: Sequence[Region], empty: Allocator = np.empty) -> list[NDArray[Any]]:
        """Each region, as a C-ordered array that shares no memory. See `Source._read`."""

    def resemble(self, other: Voxels) -> None:
        self.shape, self.dtype, self.chunks = other.shape, other.dtype, other.chunks
        self.is_chunked, self.fill, self.pace = other.is_chunked, other.fill, other.pace

    def region_of(self, chunk: Index) -> Region:
        return tuple(
            slice(i * side, min((i + 1) * side, length))
            for i, side, length in zip(chunk, self.chunks, self.shape, strict=True)
        )

    def gathered(
        self, regions: Sequence[Region], fetch: Fetch, empty: Allocator, chunks: Shape | None = None
    ) -> list[NDArray[Any]]:
        """Put regions together from whole chunks, fetching each once and holding one at a time."""
        shapes = [shape_of(region) for region in regions]
        uses: dict[Index, list[tuple[int, Region, Region]]] = defaultdict(list)
        for number, region in enumerate(regions):
            for cuts in itertools.product(*map(cut_slice, region, chunks or self.chunks)):
                index, source, target = zip(*cuts, strict=True)
                uses[index].append((number, source, target))
        arrays: dict[int, NDArray[Any]] = {}
        for index, parts in uses.items():
            if cancelled():
                raise Cancelled
            chunk = fetch(index)
            for number, source, target in parts:
                if chunk is not None and chunk.shape == shapes[number] == chunk[source].shape:
                    arrays[number] = np.array(
                        chunk, self.dtype, copy=len(parts) > 1 or None, order="C"
                    )
                    continue
                if number not in arrays:
                    arrays[number] = empty(shapes[number], self.dtype)
                arrays[number][target] = self.fill if chunk is None else chunk[source]
            del chunk
        return [arrays[number] for number in range(len(regions))]


def shape_of(region: Region) -> Shape:
    return tuple(len(positions(axis)) for axis in region)


def decoded_as(data: Any, dtype: Any, shape: Shape, what: object) -> NDArray[Any]:
    """Bytes as voxels, if there are just as many as there should be."""
    size, expected = memoryview(data).nbytes, math.prod(shape) * np.dtype(dtype).itemsize
    if size != expected:
        raise ChunkError(f"{what} is corrupt: it holds {size:,} bytes of voxels, not {expected:,}")
    return np.frombuffer(data, dtype).reshape(shape)
