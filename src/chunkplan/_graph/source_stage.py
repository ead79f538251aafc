"""The first stage, which holds decoded storage chunks."""

from __future__ import annotations

import itertools
import math
import time
from collections import defaultdict
from collections.abc import Sequence
from typing import Any, TypeAlias

import numpy as np
from numpy.typing import NDArray

from chunkplan._digest import digest
from chunkplan._errors import Cancelled, ChunkError, describe
from chunkplan._graph.cancel import cancelled
from chunkplan._graph.levels import Level
from chunkplan._graph.source import Source
from chunkplan._graph.stage import Batch, Stage
from chunkplan._grid import Box, ChunkGrid, Index, Shape
from chunkplan._grid.strided import cut_slice

# Where chunks are smaller than what is decoded for them, they are read a tract at a time.
# A tract is a box of storage chunks, within these limits unless it is only one.
_MOST_CHUNKS_PER_TRACT_SIDE = 8
_MOST_TRACT_BYTES = 16 * 2**20
# The parts of a large storage chunk come in one call, so that it is decoded once for all.
_MOST_PARTS_PER_CALL = 64

Region: TypeAlias = tuple[slice, ...]


class SourceStage(Stage):
    name = "source"

    def __init__(self, source: Source, number: int, level: Level, chunks: Shape) -> None:
        self._source, self._level = source, level
        self.level = number
        self.grid = ChunkGrid(level.info.shape, chunks)
        self.info = level.info
        self.lineage = self.slot_key = source._token
        self.key = digest(source._token, level.stored, level.steps, chunks)
        self.slots = source._slots
        self.needs_core = source._slots is None
        self._tract: Shape | None = None
        self._decoding_bytes = 0
        if (storage := source._storage[level.stored]) is not None:
            self._plan_tracts(storage, source.info(level.stored).shape)

    def _plan_tracts(self, storage: Shape, shape: Shape) -> None:
        stored_bytes = math.prod(map(min, storage, shape)) * self.dtype.itemsize
        self.stored_per_voxel = math.prod(map(min, self._level.steps, storage))
        if stored_bytes > max(_MOST_TRACT_BYTES, self.full_chunk_bytes):
            # As it was read, and as it is decoded.
            self._tract, self._decoding_bytes = storage, 2 * stored_bytes
        elif max(self._level.steps) > 1:
            count = min(math.isqrt(_MOST_TRACT_BYTES // stored_bytes), _MOST_CHUNKS_PER_TRACT_SIDE)
            self._tract = tuple(
                max(side, step) * (max(count, 1) if letter in "yx" else 1)
                for side, step, letter in zip(storage, self._level.steps, self.axes, strict=True)
            )

    @property
    def batch(self) -> int:
        if self._tract is not None:
            return _MOST_PARTS_PER_CALL if self._decoding_bytes else 1
        return max(1, min(self._source._batch, self._source._call_bytes // self.full_chunk_bytes))

    def call_bytes(self, blocks: int) -> int:
        return self._decoding_bytes

    def reads(self, chunk: Index) -> tuple[Box, ...]:
        return ()

    def run(self, batch: Batch) -> list[NDArray[Any]]:
        start = time.perf_counter()
        try:
            if self._tract is not None:
                return self._read_by_tract(list(map(self.grid.box, batch.chunks)), self._tract)
            shapes = list(map(self.grid.shape_of, batch.chunks))
            return self._read(self._regions_of(batch.chunks), shapes)
        finally:
            batch.report.input_seconds = time.perf_counter() - start

    def _region(self, box: Box) -> Region:
        """The box in the stored level."""
        return tuple(map(_stored, box.start, box.stop, self._level.steps))

    def _regions_of(self, chunks: Sequence[Index]) -> list[Region]:
        """Axis by axis, since a batch's chunks share most of their slices."""
        columns = []
        for column, side, length, step in zip(
            zip(*chunks, strict=True),
            self.grid.chunks,
            self.grid.shape,
            self._level.steps,
            strict=True,
        ):
            slices = {i: _stored(i * side, min((i + 1) * side, length), step) for i in set(column)}
            columns.append(map(slices.__getitem__, column))
        return list(zip(*columns, strict=True))

    def _read(self, regions: Sequence[Region], shapes: Sequence[Shape]) -> list[NDArray[Any]]:
        try:
            arrays = self._source._read(self._level.stored, regions)
        except Exception as error:
            if isinstance(error, Cancelled) and cancelled():
                raise
            raise ChunkError(f"cannot read {self._source._name}: {describe(error)}") from error
        for array, region, shape in zip(arrays, regions, shapes, strict=True):
            if array.shape != shape:
                box = Box([axis.start for axis in region], [axis.stop for axis in region])
                raise ChunkError(f"{self._source._name} gave shape {array.shape} for {box}")
        if self.dtype.kind == "b":
            # Pillow's True is 255, and a GPU takes the bytes as they are.
            return [array.view(np.uint8) != 0 for array in arrays]
        return arrays

    def _read_by_tract(self, boxes: Sequence[Box], tract: Shape) -> list[NDArray[Any]]:
        """Bound what is decoded at once, and stop early when the view moves on."""
        arrays = [np.empty(box.shape, self.dtype) for box in boxes]
        pieces: dict[Index, dict[Box, NDArray[Any]]] = defaultdict(dict)
        for box, array in zip(boxes, arrays, strict=True):
            for cuts in itertools.product(*map(cut_slice, self._region(box), tract)):
                index, _, place = zip(*cuts, strict=True)
                start = [corner + axis.start for corner, axis in zip(box.start, place, strict=True)]
                stop = [corner + axis.stop for corner, axis in zip(box.start, place, strict=True)]
                pieces[index][Box(start, stop)] = array[place]
        for places in pieces.values():
            if cancelled():
                raise Cancelled
            read = self._read(list(map(self._region, places)), [box.shape for box in places])
            for place, voxels in zip(places.values(), read, strict=True):
                place[...] = voxels
        return arrays


def _stored(start: int, stop: int, step: int) -> slice:
    return slice(start * step, (stop - 1) * step + 1, step if step > 1 else None)
