"""The first stage, which holds decoded storage chunks."""

from __future__ import annotations

import math
import time
from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from chunkplan._digest import digest
from chunkplan._errors import Cancelled, ChunkError, describe
from chunkplan._graph.cancel import cancelled
from chunkplan._graph.levels import Level
from chunkplan._graph.source import Source
from chunkplan._graph.stage import Batch, Stage
from chunkplan._grid import Box, ChunkGrid, Index, Shape
from chunkplan._grid.box import slices_within, whole

# A subsampled chunk is read in parts that each touch about this many storage chunks per axis.
_STORAGE_CHUNKS_PER_PART = 8


class SourceStage(Stage):
    name = "source"

    def __init__(self, source: Source, number: int, level: Level, chunks: Shape) -> None:
        self._source, self._level = source, level
        self.level = number
        self.grid = ChunkGrid(level.info.shape, chunks)
        self.axes, self.dtype = level.info.axes, level.info.dtype
        self.lineage = self.slot_key = source._token
        self.key = digest(source._token, level.stored, level.steps, chunks)
        self.slots = source._slots
        self.needs_core = source._slots is None
        self._reads_in_parts = source._is_chunked and max(level.steps) > 1
        if self._reads_in_parts:
            self.stored_per_voxel = math.prod(
                map(min, level.steps, source.info(level.stored).chunks)
            )

    @property
    def batch(self) -> int:
        if self._reads_in_parts:
            return 1
        return max(1, min(self._source._batch, self._source._call_bytes // self.full_chunk_bytes))

    def reads(self, chunk: Index) -> tuple[Box, ...]:
        return ()

    def run(self, batch: Batch) -> list[NDArray[Any]]:
        boxes, start = [self.grid.box(chunk) for chunk in batch.chunks], time.perf_counter()
        try:
            if self._reads_in_parts:
                return [self._read_in_parts(box) for box in boxes]
            return self._read(boxes)
        finally:
            batch.report.input_seconds = time.perf_counter() - start

    def _read(self, boxes: Sequence[Box]) -> list[NDArray[Any]]:
        regions = [
            tuple(
                slice(start * step, (stop - 1) * step + 1, step if step > 1 else None)
                for start, stop, step in zip(box.start, box.stop, self._level.steps, strict=True)
            )
            for box in boxes
        ]
        try:
            arrays = self._source._read(self._level.stored, regions)
        except Exception as error:
            raise ChunkError(f"cannot read {self._source._name}: {describe(error)}") from error
        for array, box in zip(arrays, boxes, strict=True):
            if array.shape != box.shape:
                raise ChunkError(f"{self._source._name} gave shape {array.shape} for {box}")
        return arrays

    def _read_in_parts(self, box: Box) -> NDArray[Any]:
        """Bound the storage chunks decoded at once, and stop early when the view moves on."""
        storage = self._source.info(self._level.stored).chunks
        part = tuple(
            max(1, chunk // step) * _STORAGE_CHUNKS_PER_PART
            for chunk, step in zip(storage, self._level.steps, strict=True)
        )
        array = np.empty(box.shape, self.dtype)
        origin = whole(self.grid.shape)
        for _, _, place in ChunkGrid(self.grid.shape, part).pieces(box, origin):
            if cancelled():
                raise Cancelled
            piece = Box([s.start for s in place], [s.stop for s in place])
            array[slices_within(piece, box)] = self._read([piece])[0]
        return array
