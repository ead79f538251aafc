"""Blend overlapping blocks into chunks, on either device."""

from __future__ import annotations

import math
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from chunkplan._devices.blocks import Array, Chunk, Piece, on_host
from chunkplan._devices.cuda.device import Cuda
from chunkplan._devices.cuda.session import CudaSession
from chunkplan._devices.cuda.tables import flat_geometry, strides_of
from chunkplan._devices.device import Session
from chunkplan._devices.routine import Routine
from chunkplan._grid import Box, ChunkGrid, Index, Shape
from chunkplan._grid.box import grow, hull, intersect, points, slices_within, whole
from chunkplan._kernels import blending
from chunkplan._kernels.ir import DType


class Blending(Routine):
    """A block's weight falls to zero across twice the overlap, and the weights add up to one.

    Blocks are added in C order, so that sums round alike whatever the batch or the device.
    """

    def __init__(self, grid: ChunkGrid, overlap: Shape, dtype: DType) -> None:
        self._grid = grid
        self._overlap = overlap
        self._dtype = dtype
        self.variant = (dtype.str, len(overlap))

    def run(
        self,
        session: Session,
        chunks: Sequence[Index],
        block_at: Callable[[Index], Piece],
        *,
        to_host: bool,
        stays: bool,
    ) -> Sequence[Chunk]:
        """A block is a chunk grown by the overlap. It need not have what is outside the volume."""
        boxes = list(map(self._grid.box, chunks))
        volume = whole(self._grid.shape)
        # A block reaches a chunk if that chunk, grown as blocks are, reaches the block's cell.
        spans = [self._grid.covering(intersect(grow(box, self._overlap), volume)) for box in boxes]
        needed = dict.fromkeys(index for span in spans for index in points(span))
        blocks = {index: block_at(index) for index in needed}
        if isinstance(session, CudaSession):
            results = self._on_gpu(session, boxes, spans, blocks)
            shapes = [box.shape for box in boxes]
            return session.split(results, shapes, is_ours=True, to_host=to_host, stays=stays)
        with np.errstate(invalid="ignore", over="ignore"):
            return [self._on_cpu(*each, blocks) for each in zip(boxes, spans, strict=True)]

    def _on_cpu(self, box: Box, span: Box, blocks: Mapping[Index, Piece]) -> NDArray[Any]:
        shares = [self._shares(axis, box, span) for axis in range(len(self._overlap))]
        total = np.zeros(box.shape, np.promote_types(self._dtype, np.float64))
        for index in points(span):
            reach, block = blocks[index]
            part = intersect(reach, box)
            place = slices_within(part, box)
            *outer, inner = np.ix_(
                *(along[i][own] for along, i, own in zip(shares, index, place, strict=True))
            )
            weighted = on_host(block)[slices_within(part, reach)] * inner
            weighted *= math.prod(outer)
            total[place] += weighted
        if self._dtype.kind in "biu":
            total = np.rint(total.clip(*blending.whole_range(self._dtype)))
        return total.astype(self._dtype)

    def _shares(self, axis: int, box: Box, span: Box) -> dict[int, NDArray[Any]]:
        """Each block's weights along `box`."""
        side = self._grid.chunks[axis]
        overlap = self._overlap[axis]
        blocks = np.arange(span.start[axis], span.stop[axis])
        centres = np.arange(box.start[axis], box.stop[axis]) + 0.5 - blocks[:, None] * side
        depths = np.minimum(centres, side - centres) + overlap
        weights = np.clip(depths, 0, max(2 * overlap, 0.5))
        return dict(zip(blocks.tolist(), weights / weights.sum(axis=0), strict=True))

    def _on_gpu(
        self,
        session: CudaSession,
        boxes: Sequence[Box],
        spans: Sequence[Box],
        blocks: Mapping[Index, Piece],
    ) -> Array:
        """A batch, with each chunk in the corner of its block."""

        def read_boxes() -> list[Box]:
            read: dict[Index, Box] = {}
            for box, span in zip(boxes, spans, strict=True):
                for index in points(span):
                    part = intersect(blocks[index].box, box)
                    read[index] = hull(part, read.get(index, part))
            return [read[index] for index in blocks]

        places = session.places(list(blocks.values()), read_boxes, self._dtype)
        addresses, origins, stored = (
            np.array(each, np.int64) for each in zip(*places, strict=True)
        )
        numbers = {index: number for number, index in enumerate(blocks)}
        sources = [numbers[index] for span in spans for index in points(span)]
        counts = np.array([span.size for span in spans], np.int64)
        corners = np.array([span.start for span in spans], np.int64) * self._grid.chunks
        strides = strides_of(stored, self._dtype.itemsize)[sources]
        offsets = ((corners.repeat(counts, axis=0) - origins[sources]) * strides).sum(axis=1)

        shapes = [box.shape for box in boxes]
        full = tuple(map(max, zip(*shapes, strict=True)))
        starts = [box.start for box in boxes] - corners
        span_shapes = [span.shape for span in spans]
        chunk_records = np.column_stack([starts, shapes, span_shapes, counts.cumsum() - counts])
        table = np.concatenate(
            [
                [len(boxes), *full, *self._grid.chunks, *self._overlap],
                chunk_records.reshape(-1),
                np.column_stack([addresses[sources] + offsets, strides]).reshape(-1),
            ]
        )
        results = session.device.xp.empty((len(boxes), *full), blending.result_dtype(self._dtype))
        geometry = flat_geometry(math.prod(full), len(boxes))
        self.kernels(session.device).launch(*geometry, session.table(table), results)
        return results.astype(self._dtype, copy=False)

    def _cpu_kernels(self) -> Any:
        """NumPy does the work there."""
        return np

    def _cuda_kernels(self, cuda: Cuda) -> Any:
        return cuda.hand_written("blend", blending.cuda_source(self._dtype, len(self._overlap)))
