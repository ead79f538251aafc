"""Work with hand-written kernels on each device: blending, block matching and warping."""

from __future__ import annotations

import math
from abc import ABC, abstractmethod
from collections.abc import Callable, Hashable, Iterable, Iterator, Mapping, Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from chunkplan._devices.cpu import CPU, address
from chunkplan._devices.cuda_device import Cuda, flat_geometry, strides_of
from chunkplan._devices.cuda_session import CudaSession
from chunkplan._devices.device import Array, Chunk, Device, Piece, Session, on_host
from chunkplan._errors import Cancelled
from chunkplan._grid import Box, ChunkGrid, Index, Shape
from chunkplan._grid.box import grow, hull, intersect, points, slices_within, whole
from chunkplan._kernels import cache, matching, warping
from chunkplan._kernels.cpu.build import hand_written
from chunkplan._kernels.cuda.arguments import launch_geometry
from chunkplan._kernels.cuda.blocks import cuda_source, result_dtype, whole_range
from chunkplan._kernels.ir import DType
from chunkplan._kernels.matching import FOUND_WORDS, SHIFTS_PER_THREAD, Field, displacements

# Multiplications between two looks at whether a match is still wanted: some milliseconds.
_CPU_PORTION = 2 * 10**8
_GPU_PORTION = 5 * 10**10
# The CPU's matching kernel reads whole vectors, and so up to this many values past a row.
_SLACK = 16


class Routine(ABC):
    """Work that does not fit the IR, and so has kernels of its own for each device."""

    variant: Hashable
    """All that its kernels depend on, besides its class."""

    def kernels(self, device: Device) -> Any:
        """Return the routine's kernels for a device, compiled or loaded the first time."""
        if isinstance(device, Cuda):
            return cache.kernel_for(self._key(device), lambda: self._cuda_kernels(device))
        return cache.kernel_for(self._key(device), self._cpu_kernels)

    def is_ready(self, device: Device) -> bool:
        return cache.ready(self._key(device)) is not None

    def claim_compile_seconds(self, device: Device) -> float:
        return cache.claim_seconds(self._key(device))

    @abstractmethod
    def _cpu_kernels(self) -> Any: ...

    @abstractmethod
    def _cuda_kernels(self, cuda: Cuda) -> Any: ...

    def _key(self, device: Device) -> Hashable:
        return device, type(self), self.variant


class CpuRoutine(Routine):
    """The kernel of a module in `_kernels/cpu`, for work that never runs on a GPU."""

    def __init__(self, module: str) -> None:
        self.variant = module

    def _cpu_kernels(self) -> Any:
        return hand_written(str(self.variant))

    def _cuda_kernels(self, cuda: Cuda) -> Any:
        raise AssertionError(f"{self.variant} has no kernel for a GPU")


class Blending(Routine):
    """Blends overlapping blocks into chunks.

    A block's weight falls to zero across twice the overlap, and the weights add up to one.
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
        """Blend chunks from their blocks, each a chunk grown by the overlap within the volume."""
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
            total = np.rint(total.clip(*whole_range(self._dtype)))
        return total.astype(self._dtype)

    def _shares(self, axis: int, box: Box, span: Box) -> dict[int, NDArray[Any]]:
        """Return each block's weights along one axis of `box`."""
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
        """Return a batch with each blended chunk in the corner of its block."""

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
        results = session.device.xp.empty((len(boxes), *full), result_dtype(self._dtype))
        geometry = flat_geometry(math.prod(full), len(boxes))
        self.kernels(session.device)(*geometry, session.table(table), results)
        return results.astype(self._dtype, copy=False)

    def _cpu_kernels(self) -> Any:
        # NumPy does the work there.
        return np

    def _cuda_kernels(self, cuda: Cuda) -> Any:
        return cuda.hand_written("blend", cuda_source(self._dtype, len(self._overlap)))


class Matching(Routine):
    """Matches windows of one batch of blocks in another. Its shapes are z, y and x."""

    variant = ()

    def __init__(self, window: Shape, search: Shape, stride: Shape) -> None:
        self.window = window
        self.search = search
        self.stride = stride
        self.margin = tuple(radius + (radius > 0) for radius in search)
        """The search and one voxel more, since a peak at its end needs a neighbour beyond it."""
        self._shifts = [2 * radius + 1 for radius in search]

    @property
    def scratch_bytes(self) -> int:
        return sum(self._scratch_sizes())

    def run(
        self,
        session: Session,
        fixed: Array,
        moving: Array,
        nodes: Shape,
        field: Field,
        stops: Callable[[], bool],
    ) -> Array:
        """Return each window's displacement, as ``(-1, components, field.run)``. Poll `stops`."""
        shapes = (self.window, self.search, self.margin, self.stride, nodes)
        table = np.array([*shapes, fixed.shape[1:], moving.shape[1:]], np.int64).reshape(-1)
        count = fixed.shape[0] * math.prod(nodes)
        is_cpu = session.device is CPU
        work = math.prod(self.window) * math.prod(self._shifts)
        size = max(1, (_CPU_PORTION if is_cpu else _GPU_PORTION) // work)

        def portions() -> Iterator[range]:
            for first in range(0, count, size):
                if stops():
                    raise Cancelled
                yield range(first, min(first + size, count))

        results = session.device.xp.empty(
            (count // field.run, len(field.voxel), field.run), np.float32
        )
        if is_cpu:
            found = self._found_on_cpu(table, fixed, moving, count, portions())
            shifts = displacements(found, self.search, field).reshape(
                len(field.voxel), -1, field.run
            )
            results[...] = shifts.swapaxes(0, 1)
        else:
            self._on_gpu(session, table, (fixed, moving), field, portions(), results)
        return results

    def _found_on_cpu(
        self,
        table: NDArray[Any],
        fixed: Array,
        moving: Array,
        count: int,
        portions: Iterable[range],
    ) -> NDArray[Any]:
        kernel = self.kernels(CPU)
        found = np.zeros((count, FOUND_WORDS), np.float32)
        arrays = [_as_float32(fixed), _as_float32(moving), found]
        arrays += map(_aligned_zeros, self._scratch_sizes())
        addresses = np.array([address(each) for each in arrays])
        for windows in portions:
            kernel.run(address(table), address(addresses), windows.start, windows.stop)
        return found

    def _on_gpu(
        self,
        session: Session,
        table: NDArray[Any],
        batches: tuple[Array, Array],
        field: Field,
        portions: Iterable[range],
        results: Array,
    ) -> None:
        xp = session.device.xp
        describe, search, refine, fit = self.kernels(session.device)
        blocks = [xp.ascontiguousarray(each, np.float32) for each in batches]
        searchers = math.prod(self._shifts[:2]) * -(-self._shifts[2] // SHIFTS_PER_THREAD)
        settings = session.table(field.words())
        for windows in portions:
            count = len(windows)
            words = session.table(np.append(table, [windows.start, count]))
            scalings = xp.empty(4 * count, np.float32)
            best = xp.full(count, 0, np.int64)
            found = xp.full((count, FOUND_WORDS), 0, np.float32)
            describe(*flat_geometry(2 * count), words, scalings, *blocks)
            search(*flat_geometry(searchers * count), words, best, scalings, *blocks)
            refine(*flat_geometry(18 * count), words, found, best, scalings, *blocks)
            fit(*flat_geometry(count), words, results, found, settings)
            if windows.stop * len(field.voxel) < results.size:
                # Or every portion would be queued before anyone could stop it.
                xp.cuda.get_current_stream().synchronize()

    def _scratch_sizes(self) -> list[int]:
        """Return the bytes of nine vectors, the template, the region, and two tables of sums."""
        depth, height, width = self.window
        region = [side + 2 * margin for side, margin in zip(self.window, self.margin, strict=True)]
        pitch = region[2] + 8
        return [
            4 * 9 * 8,
            4 * (depth * (height + 2) + 2) * (width + 8),
            4 * (region[0] * region[1] + 4) * pitch + 4 * _SLACK,
            16 * math.prod(2 * margin + 1 for margin in self.margin),
            16 * (region[1] + 1) * pitch,
        ]

    def _cpu_kernels(self) -> Any:
        return hand_written("match")

    def _cuda_kernels(self, cuda: Cuda) -> Any:
        names = ("describe", "search", "refine")
        kernels = [cuda.hand_written(name, matching.CUDA_SOURCE) for name in names]
        return [*kernels, cuda.hand_written("fit", matching.PEAKS_CUDA_SOURCE)]


def _as_float32(blocks: NDArray[Any]) -> NDArray[Any]:
    copy = np.empty(blocks.size + _SLACK, np.float32)
    with np.errstate(over="ignore"):
        copy[: blocks.size] = blocks.reshape(-1)
    return copy


def _aligned_zeros(size: int) -> NDArray[Any]:
    # A vector that straddles two cache lines loads at half the speed.
    memory = np.zeros(size + 64, np.uint8)
    return memory[-address(memory) % 64 :]


class Warping(Routine):
    """Resamples a batch of blocks through a field. A plain warp has no affine.

    The dtypes are those of the image, the field and the result, as kernels have them.
    """

    variant: tuple[str, str, str, bool, bool]

    def __init__(
        self, voxel: DType, node: DType, result: DType, *, nearest: bool, is_plain: bool
    ) -> None:
        self.voxel = voxel
        self.node = node
        self.result = result
        self._is_nearest = nearest
        self.variant = (voxel.name, node.name, result.name, nearest, is_plain)

    def run(self, session: Session, table: NDArray[Any], images: Array, fields: Array) -> Array:
        """Return a warped ``(n, z, y, x)`` batch. `_kernels.warping` describes the table."""
        xp = session.device.xp
        kernel = self.kernels(session.device)
        count = images.shape[0]
        depth, height, width = map(int, table[warping.RESULT_SHAPE :][:3])
        results = xp.empty((count, depth, height, width), self.result)
        arrays = [results, images, fields]
        if session.device is not CPU:
            geometry = launch_geometry(count, depth * height, width)
            kernel(*geometry, session.table(table), *arrays)
            return results
        addresses = np.array([address(each) for each in arrays])
        scratch = np.zeros(13 * (width + 8))
        for block in range(count):
            kernel.run(address(table), address(addresses), block, address(scratch))
        return results

    def _cpu_kernels(self) -> Any:
        return hand_written("warp", *self.variant)

    def _cuda_kernels(self, cuda: Cuda) -> Any:
        source = warping.cuda_source(self.voxel, self.node, self.result, nearest=self._is_nearest)
        return cuda.hand_written("warp", source)
