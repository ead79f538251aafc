"""`Voxels`, the interface for reading one stored array, and arrays that are made of others."""

from __future__ import annotations

import itertools
import math
import os
from abc import ABC, abstractmethod
from collections import defaultdict
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple, TypeAlias

import numpy as np
from numpy.typing import NDArray

from chunkplan._errors import Cancelled, ChunkError
from chunkplan._graph.op import cancelled
from chunkplan._graph.source import Allocator, Pace
from chunkplan._grid import Box, ChunkGrid, Index, Shape
from chunkplan._grid.box import cut_slice, positions

Region: TypeAlias = tuple[slice, ...]
"""Slices of a stored array, in voxels, unlike the scheduler's regions, which are boxes of chunks.

They lie inside the array, are not empty, and have every start and stop. They may be strided.
"""
Fetch: TypeAlias = Callable[[Index], NDArray[Any] | None]
"""A function that returns a chunk, which may overhang the array, or None if it is absent."""

# Each call decodes on its own thread, so small calls share a read between the cores.
DECODING_PACE = Pace(32, 2**20, min(max(4, os.cpu_count() or 1), 16), 8 * 2**20)
# With nothing to decode, opening the file is much of a call.
UNCOMPRESSED_PACE = DECODING_PACE._replace(call_bytes=4 * 2**20, region_bytes=64 * 2**20)
# One chunk per call: a slow or failing one holds up no other.
REMOTE_PACE = Pace(1, 2**20, 32)


class ChunkFolder(NamedTuple):
    """A folder on disk with one array's metadata, and a file for each of its chunks or shards."""

    path: Path
    grid: ChunkGrid
    names_under: Callable[[Box], Iterable[str]]
    """A function that gives every name under which a file of a span of the grid may be stored."""


class Voxels(ABC):
    """`Voxels` reads regions of one stored array, in C order and native byte order."""

    shape: Shape
    dtype: np.dtype[Any]
    chunks: Shape
    is_chunked = True
    """Whether touching a voxel costs as much as reading its whole chunk."""
    fill: Any = 0
    pace = DECODING_PACE
    folders: tuple[ChunkFolder, ...] = ()
    """The folders that hold all of it, if that is known. Their axes are its last ones."""

    @abstractmethod
    def read(self, regions: Sequence[Region], empty: Allocator = np.empty) -> list[NDArray[Any]]:
        """Return each region as an array that shares no memory, from `empty` if that is free."""

    def copy_layout(self, other: Voxels) -> None:
        self.shape = other.shape
        self.dtype = other.dtype
        self.chunks = other.chunks
        self.is_chunked = other.is_chunked
        self.fill = other.fill
        self.pace = other.pace

    def region_of(self, chunk: Index) -> Region:
        return tuple(
            slice(i * side, min((i + 1) * side, length))
            for i, side, length in zip(chunk, self.chunks, self.shape, strict=True)
        )

    def gather(
        self, regions: Sequence[Region], fetch: Fetch, empty: Allocator, chunks: Shape | None = None
    ) -> list[NDArray[Any]]:
        """Assemble regions from whole chunks, fetching each once and holding one at a time."""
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


@dataclass(eq=False)
class FetchedVoxels(Voxels):
    """An array whose chunks a function fetches and decodes, one by one."""

    shape: Shape
    dtype: np.dtype[Any]
    chunks: Shape
    fetch: Fetch
    pace: Pace = DECODING_PACE
    fill: Any = 0

    def read(self, regions: Sequence[Region], empty: Allocator = np.empty) -> list[NDArray[Any]]:
        return self.gather(regions, self.fetch, empty)


class Stack(Voxels):
    """Arrays like `first` along new leading axes. `part_at` opens each when it is read."""

    def __init__(
        self, counts: Shape, first: Voxels, part_at: Callable[[Index], Voxels | None]
    ) -> None:
        self.copy_layout(first)
        self.shape = (*counts, *first.shape)
        self.chunks = (*[1] * len(counts), *first.chunks)
        self._depth = len(counts)
        self._part_at = part_at

    def read(self, regions: Sequence[Region], empty: Allocator = np.empty) -> list[NDArray[Any]]:
        depth = self._depth
        uses: dict[Index, list[tuple[int, Index]]] = defaultdict(list)
        for number, region in enumerate(regions):
            for steps in itertools.product(*(enumerate(positions(a)) for a in region[:depth])):
                place = tuple(step[0] for step in steps)
                uses[tuple(step[1] for step in steps)].append((number, place))
        arrays: dict[int, NDArray[Any]] = {}
        is_one_part = sum(map(len, uses.values())) == len(regions)
        for index, places in uses.items():
            inner = [regions[number][depth:] for number, _ in places]
            if (part := self._part_at(index)) is None:
                pieces = [np.full(shape_of(each), self.fill, self.dtype) for each in inner]
            else:
                pieces = part.read(inner, empty if is_one_part else np.empty)
            for (number, place), piece in zip(places, pieces, strict=True):
                shape = shape_of(regions[number])
                if math.prod(shape) == piece.size:
                    arrays[number] = piece.reshape(shape)
                    continue
                if number not in arrays:
                    arrays[number] = empty(shape, self.dtype)
                arrays[number][place] = piece
        return [arrays[number] for number in range(len(regions))]


class Picked(Voxels):
    """An array with its axes in another order, some of them held still and some added.

    `axes` gives the inner axis for each outer one, or None for one along which the array
    repeats `repeats[outer axis]` times. Other inner axes are held at `held[inner axis]`, or 0.
    """

    def __init__(
        self,
        inner: Voxels,
        axes: Sequence[int | None],
        held: Mapping[int, int] | None = None,
        repeats: Mapping[int, int] | None = None,
    ) -> None:
        self.copy_layout(inner)
        self._inner = inner
        self._axes = tuple(axes)
        held = held or {}
        repeats = repeats or {}
        self.shape = tuple(
            repeats.get(i, 1) if axis is None else inner.shape[axis] for i, axis in enumerate(axes)
        )
        self.chunks = tuple(1 if axis is None else inner.chunks[axis] for axis in axes)
        everywhere = range(len(inner.shape))
        self._held = [slice(held.get(axis, 0), held.get(axis, 0) + 1) for axis in everywhere]
        kept = [axis for axis in axes if axis is not None]
        self._order = [*kept, *(axis for axis in everywhere if axis not in kept)]

    def read(self, regions: Sequence[Region], empty: Allocator = np.empty) -> list[NDArray[Any]]:
        arrays = self._inner.read([self._inner_region(region) for region in regions], empty)
        return list(map(self._arranged, arrays, regions))

    def _inner_region(self, region: Region) -> Region:
        inner = list(self._held)
        for axis, wanted in zip(self._axes, region, strict=True):
            if axis is not None:
                inner[axis] = wanted
        return tuple(inner)

    def _arranged(self, array: NDArray[Any], region: Region) -> NDArray[Any]:
        once = [1 if axis is None else array.shape[axis] for axis in self._axes]
        array = array.transpose(self._order).reshape(once)
        if None in self._axes:
            array = np.broadcast_to(array, shape_of(region))
        return np.ascontiguousarray(array)


class Flipped(Voxels):
    """An array with some axes reversed."""

    def __init__(self, inner: Voxels, axes: Sequence[int]) -> None:
        self.copy_layout(inner)
        self._inner = inner
        self._axes = tuple(axes)

    def read(self, regions: Sequence[Region], empty: Allocator = np.empty) -> list[NDArray[Any]]:
        arrays = self._inner.read(list(map(self._mirrored, regions)))
        return [np.flip(array, self._axes).copy() for array in arrays]

    def _mirrored(self, region: Region) -> Region:
        inner = list(region)
        for axis in self._axes:
            wanted = positions(region[axis])
            end = self.shape[axis]
            inner[axis] = slice(end - 1 - wanted[-1], end - wanted[0], wanted.step)
        return tuple(inner)


class Converted(Voxels):
    """An array whose values go through a function, which returns them as `dtype`."""

    def __init__(self, inner: Voxels, convert: Callable[[Any], Any], dtype: np.dtype[Any]) -> None:
        self.copy_layout(inner)
        self.dtype = dtype
        self._inner = inner
        self._convert = convert

    def read(self, regions: Sequence[Region], empty: Allocator = np.empty) -> list[NDArray[Any]]:
        return list(map(self._convert, self._inner.read(regions)))


def shape_of(region: Region) -> Shape:
    return tuple(len(positions(axis)) for axis in region)


def slab(voxels: Voxels, index: int) -> Voxels:
    """Return what lies at `index` along the first axis."""
    return Picked(voxels, range(1, len(voxels.shape)), {0: index})


def check_like(part: Voxels, first: Voxels, what: object) -> Voxels:
    """Return `part`, or raise if its shape or dtype is not that of `first`."""
    if (part.shape, part.dtype) != (first.shape, first.dtype):
        raise ChunkError(
            f"{what} is {part.shape} {part.dtype}, but the first is {first.shape} {first.dtype}"
        )
    return part


def array_from_bytes(data: Any, dtype: Any, shape: Shape, what: object) -> NDArray[Any]:
    """View bytes as voxels, or raise if there are too many or too few."""
    size = memoryview(data).nbytes
    expected = math.prod(shape) * np.dtype(dtype).itemsize
    if size != expected:
        raise ChunkError(f"{what} is corrupt: it holds {size:,} bytes of voxels, not {expected:,}")
    return np.frombuffer(data, dtype).reshape(shape)
