"""The first stage of every pipeline, which reads a source and holds its decoded chunks."""

from __future__ import annotations

import itertools
import math
import operator
import time
from collections import defaultdict
from collections.abc import Callable, Hashable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from typing import Any, TypeAlias

import numpy as np
from numpy.typing import NDArray

from chunkplan._digest import digest
from chunkplan._errors import Cancelled, Changed, ChunkError, describe
from chunkplan._graph.op import cancelled
from chunkplan._graph.plan import ancestry
from chunkplan._graph.source import Allocator, Level, Source, Version, checksum, collecting, spread
from chunkplan._graph.stage import Batch, Resources, Stage, Work
from chunkplan._grid import Box, ChunkGrid, Index, Shape
from chunkplan._grid.box import cut_slice, overlaps, whole

# Where chunks are smaller than what is decoded for them, they are read a tract at a time.
# A tract is a box of storage chunks, within these limits unless it is only one.
_MAX_CHUNKS_PER_TRACT_SIDE = 8
_MAX_TRACT_BYTES = 16 * 2**20
# The parts of a large storage chunk come in one call, so that it is decoded once for all.
_MAX_PARTS_PER_CALL = 64
_SLAB_BYTES = 2 * 2**20
# Of the chunks that are held from a server, a read asks about this many, in one round trip.
_MAX_REQUESTS = 32
SOURCE_NAME = "source"

_Region: TypeAlias = tuple[slice, ...]
_Checksum: TypeAlias = tuple[Index, Index, int]
"""The start and the stop of some voxels, and their checksum."""
_Checks: TypeAlias = dict[Hashable, Callable[[], None]]
_Record: TypeAlias = tuple[_Checks, _Checks, tuple[_Checksum, ...]]
"""One call's checks of files and of servers, and its checksums of an array in memory."""


def source_stage(
    source: Source, number: int, level: Level, chunks: Shape, resources: Resources
) -> Stage:
    """Make the stage that holds level `number` of a source in `chunks`."""
    grid = ChunkGrid(level.info.shape, chunks)
    key = digest(source.token, level.stored, level.steps, chunks)
    work = _SourceWork(source, key, level, grid, resources)
    return Stage(SOURCE_NAME, key, source.token, number, level.info, grid, work)


def source_checks(stage: Stage, box: Box, *, asks_servers: bool) -> list[Callable[[], None]]:
    """Return checks that raise `Changed` if a source under `box` differs from what was read."""
    if not box.size:
        return []
    spans = dict(ancestry(stage, stage.covering(box)))
    return [
        # Where a warp reads is not known yet.
        each.work.check_of(spans.get(each) or each.covering(whole(each.grid.shape)), asks_servers)
        for each in stage.upstream
        if isinstance(each.work, _SourceWork)
    ]


class _SourceWork(Work):
    """The work that reads chunks, and records how to tell later whether they are still so."""

    def __init__(
        self, source: Source, key: str, level: Level, grid: ChunkGrid, resources: Resources
    ) -> None:
        self._source = source
        self._version = source.version
        self._key = key
        self._level = level
        self._grid = grid
        self._dtype = level.info.dtype
        self._chunk_bytes = math.prod(map(min, grid.chunks, grid.shape)) * self._dtype.itemsize
        # On a GPU these are the buffers that are uploaded from.
        self._empty = resources.device.empty
        self.slot_key = source.token
        self.slots = source.pace.slots
        self.needs_core = self.slots is None
        self._tract: Shape | None = None
        self._decoding_bytes = 0
        if (storage := source.storage[level.stored]) is not None:
            self._plan_tracts(storage, source.info(level.stored).shape)

    def _plan_tracts(self, storage: Shape, shape: Shape) -> None:
        stored_bytes = math.prod(map(min, storage, shape)) * self._dtype.itemsize
        self.stored_per_voxel = math.prod(map(min, self._level.steps, storage))
        if stored_bytes > max(_MAX_TRACT_BYTES, self._chunk_bytes):
            # As it was read, and as it is decoded.
            self._tract = storage
            self._decoding_bytes = 2 * stored_bytes
        elif max(self._level.steps) > 1:
            count = min(math.isqrt(_MAX_TRACT_BYTES // stored_bytes), _MAX_CHUNKS_PER_TRACT_SIDE)
            self._tract = tuple(
                max(side, step) * (max(count, 1) if letter in "yx" else 1)
                for side, step, letter in zip(
                    storage, self._level.steps, self._level.info.axes, strict=True
                )
            )

    @property
    def batch(self) -> int:
        if self._tract is not None:
            return _MAX_PARTS_PER_CALL if self._decoding_bytes else 1
        pace = self._source.pace
        return max(1, min(pace.batch, pace.call_bytes // self._chunk_bytes))

    def max_region(self, *, is_view: bool) -> int:
        pace = self._source.pace
        if self._tract is not None:
            return 1
        size = min(pace.call_bytes, pace.region_bytes) if is_view else pace.region_bytes
        return size // self._chunk_bytes

    def call_bytes(self, blocks: int) -> int:
        return self._decoding_bytes

    def region_bytes(self, span: Box) -> int:
        """Count the region once more: some readers hold it twice, to convert it or to copy it."""
        return span.size * self._chunk_bytes

    def run(self, batch: Batch) -> list[NDArray[Any]]:
        start = time.perf_counter()
        try:
            if self._version is None:
                return self._read_spans(batch.spans)
            return self._read_version(batch.spans, self._version)
        finally:
            batch.report.input_seconds = time.perf_counter() - start

    def check_of(self, span: Box, asks_servers: bool) -> Callable[[], None]:
        if self._version and asks_servers:
            self._version.doubted_at = time.monotonic()
        found = self._version.records_under(self._key, span) if self._version else []
        return partial(self._check, self._grid.span_box(span), found, asks_servers)

    def _check(self, box: Box, found: list[_Record], asks_servers: bool) -> None:
        if self._version is None:
            return
        with self._version.guarding():
            for check in {k: c for files, _, _ in found for k, c in files.items()}.values():
                check()
            for start, stop, was in (each for _, _, checksums in found for each in checksums):
                slab = Box(start, stop)
                if overlaps(slab, box) and _checksum(self._read([slab], np.empty)[0]) != was:
                    raise Changed(f"{self._source.name} has been edited since it was first read")
            if not asks_servers:
                return
            if requests := {k: c for _, asked, _ in found for k, c in asked.items()}:
                with ThreadPoolExecutor(_MAX_REQUESTS, "chunkplan-checker") as pool:
                    list(pool.map(operator.call, spread(list(requests.values()), _MAX_REQUESTS)))

    def _read_version(self, spans: Sequence[Box], version: Version) -> list[NDArray[Any]]:
        with version.guarding(), collecting(version) as evidence:
            arrays = self._read_spans(spans)
            for check in evidence.files.values():
                check()
        checksums: list[_Checksum] = []
        if self._source.is_in_memory:
            for span, array in zip(spans, arrays, strict=True):
                checksums += _checksums(array, self._grid.span_box(span))
        version.remember(self._key, spans, (evidence.files, evidence.requests, tuple(checksums)))
        return arrays

    def _read_spans(self, spans: Sequence[Box]) -> list[NDArray[Any]]:
        boxes = list(map(self._grid.span_box, spans))
        if self._tract is not None:
            return self._read_by_tract(boxes, self._tract)
        return self._read(boxes, self._empty)

    def _region(self, box: Box) -> _Region:
        """Return the slices of the stored level that hold `box`."""
        return tuple(map(_stored, box.start, box.stop, self._level.steps))

    def _read(self, boxes: Sequence[Box], empty: Allocator) -> list[NDArray[Any]]:
        try:
            arrays = self._source.read_regions(
                self._level.stored, list(map(self._region, boxes)), empty
            )
        except Exception as error:
            if isinstance(error, Cancelled) and cancelled():
                raise
            kind = Changed if isinstance(error, Changed) else ChunkError
            raise kind(f"cannot read {self._source.name}: {describe(error)}") from error
        for array, box in zip(arrays, boxes, strict=True):
            if array.shape != box.shape:
                region = self._region(box)
                stored = Box([axis.start for axis in region], [axis.stop for axis in region])
                raise ChunkError(f"{self._source.name} gave shape {array.shape} for {stored}")
        if self._dtype.kind == "b":
            # Pillow's True is 255, and a GPU takes the bytes as they are.
            return [array.view(np.uint8) != 0 for array in arrays]
        return arrays

    def _read_by_tract(self, boxes: Sequence[Box], tract: Shape) -> list[NDArray[Any]]:
        """Bound what is decoded at once, and stop early when the view moves on."""
        arrays = [np.empty(box.shape, self._dtype) for box in boxes]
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
            read = self._read(list(places), np.empty)
            for place, voxels in zip(places.values(), read, strict=True):
                place[...] = voxels
        return arrays


def _checksums(array: NDArray[Any], box: Box) -> Iterator[_Checksum]:
    """Yield a checksum for each slab of the array, so that a small read has little to check."""
    axis = next((axis for axis, side in enumerate(box.shape) if side > 1), 0)
    rows = array.reshape(box.shape[axis], -1)
    count = max(1, _SLAB_BYTES // rows[0].nbytes)
    start = list(box.start)
    stop = list(box.stop)
    for first in range(0, len(rows), count):
        start[axis] = box.start[axis] + first
        stop[axis] = min(start[axis] + count, box.stop[axis])
        yield tuple(start), tuple(stop), _checksum(rows[first : first + count])


def _checksum(array: NDArray[Any]) -> int:
    return checksum(np.ascontiguousarray(array).reshape(-1).view(np.uint8))


def _stored(start: int, stop: int, step: int) -> slice:
    return slice(start * step, (stop - 1) * step + 1, step if step > 1 else None)
