"""The tables that tell the gather and pad kernels where a batch lies."""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple, TypeAlias

import numpy as np
from numpy.typing import NDArray

from chunkplan._devices.blocks import Borders, Gathering, Piece
from chunkplan._grid import Box, Index, Shape
from chunkplan._grid.box import intersect, whole
from chunkplan._kernels.cuda_blocks import GATHER_THREADS, MAX_MOVE_BYTES, MOVES_PER_THREAD, header
from chunkplan._kernels.ir import DType

Words: TypeAlias = NDArray[np.int64]

_MAX_NARROW_BYTES = 2**31
_THREADS = 256
# Enough to fill any GPU several times. Threads stride over the rest.
_MAX_THREAD_BLOCKS = 8192


def flat_geometry(threads: int, blocks: int = 1) -> tuple[Shape, Shape]:
    """The grid and the thread block for `threads` along x, for each of `blocks` along z."""
    across = min(-(-threads // _THREADS), _MAX_THREAD_BLOCKS)
    return (across, 1, min(blocks, _MAX_THREAD_BLOCKS // across)), (_THREADS, 1, 1)


class Place(NamedTuple):
    """Where a kernel finds a piece: in a C-ordered array of this shape, of voxels from `start`."""

    address: int
    start: Index
    shape: Shape


class GatherTable:
    """The strided copies that make a batch: one for each piece of each block, and its padding."""

    def __init__(self, gathering: Gathering) -> None:
        self._gathering = gathering
        self.pieces: list[Piece] = []
        """Those that the batch reads, once each."""
        numbers: dict[tuple[int, Index], int] = {}
        volume = whole(gathering.volume)
        needed = [intersect(box, volume) for box in gathering.needed or gathering.boxes]
        sources = []
        counts = []
        for box in needed:
            pieces = gathering.pieces(box)
            counts.append(len(pieces))
            for piece in pieces:
                number = numbers.setdefault((id(piece.chunk), piece.box.start), len(numbers))
                if number == len(self.pieces):
                    self.pieces.append(piece)
                sources.append(number)
        # From here on there is a row for each copy.
        self._sources = np.array(sources, np.intp)
        self._blocks = np.repeat(np.arange(len(needed)), counts)
        held = _words([(box.start, box.stop) for box, _ in self.pieces])[self._sources]
        wanted = _words([(box.start, box.stop) for box in needed])[self._blocks]
        self._starts = np.maximum(held[:, 0], wanted[:, 0])
        self._extents = np.maximum(np.minimum(held[:, 1], wanted[:, 1]) - self._starts, 0)

    def read_boxes(self) -> list[Box]:
        """For each piece, the box around all that the batch reads of it."""
        starts = _words([box.stop for box, _ in self.pieces])
        stops = _words([box.start for box, _ in self.pieces])
        np.minimum.at(starts, self._sources, self._starts)
        np.maximum.at(stops, self._sources, self._starts + self._extents)
        return list(map(Box, starts.tolist(), stops.tolist()))

    def launch(self, places: Sequence[Place]) -> tuple[Words, tuple[Shape, Shape]]:
        """The gather kernel's words, grid and thread block, given where each piece is."""
        gathering = self._gathering
        voxel_bytes = gathering.dtype.itemsize
        block = gathering.boxes[0].shape
        shapes = _words([place.shape for place in places])
        strides = strides_of(shapes, voxel_bytes)[self._sources]
        addresses = _words([place.address for place in places])[self._sources]
        origins = _words([place.start for place in places])[self._sources]
        addresses += ((self._starts - origins) * strides).sum(axis=1)
        block_bytes, *steps = strides_of(_words([(1, *block)]), voxel_bytes)[0].tolist()
        corners = self._starts - _words([box.start for box in gathering.boxes])[self._blocks]
        offsets = self._blocks * block_bytes + corners @ steps

        copies = np.column_stack([offsets, addresses, self._extents, strides])
        before = np.where(self._starts == 0, corners, 0)
        is_last = self._starts + self._extents == gathering.volume
        after = np.where(is_last, block - corners - self._extents, 0)
        copies = _with_padding(copies, before, after, steps, gathering.padding == "zero")

        offsets, addresses = copies[:, :2].T
        extents, strides = np.hsplit(copies[:, 2:], 2)
        widths = _widest_moves(copies, steps)
        extents[:, -1] = extents[:, -1] * voxel_bytes // widths
        strides[:, -1] = np.where(strides[:, -1], widths, 0)
        ends = extents.prod(axis=1).cumsum()
        largest = max(block_bytes * len(gathering.boxes), shapes.prod(axis=1).max() * voxel_bytes)
        opening = [largest >= _MAX_NARROW_BYTES, len(block), len(copies), *steps]
        words = np.concatenate([opening, ends, np.column_stack([widths, copies]).reshape(-1)])
        thread_blocks = -(-int(ends[-1]) // (GATHER_THREADS * MOVES_PER_THREAD))
        return words, ((thread_blocks, 1, 1), (GATHER_THREADS, 1, 1))


def _with_padding(
    copies: Words, before: Words, after: Words, steps: Sequence[int], pads_zeros: bool
) -> Words:
    """Add copies that repeat each copy's faces, `before` and `after` times on each axis.

    A copy is its target's offset, its source's address, its extents and its source's strides.
    """
    for axis, step in enumerate(steps):
        if not (before[:, axis].any() or after[:, axis].any()):
            continue
        extent = 2 + axis
        stride = extent + len(steps)
        first = np.flatnonzero(before[:, axis])
        last = np.flatnonzero(after[:, axis])
        low = copies[first]
        low[:, extent] = before[first, axis]
        low[:, 0] -= low[:, extent] * step
        high = copies[last]
        high[:, 0] += high[:, extent] * step
        high[:, 1] += (high[:, extent] - 1) * high[:, stride]
        high[:, extent] = after[last, axis]
        faces = np.concatenate([low, high])
        faces[:, stride] = 0
        if pads_zeros:
            faces[:, 1] = 0
        copies = np.concatenate([copies, faces])
        before = np.concatenate([before, before[first], before[last]])
        after = np.concatenate([after, after[first], after[last]])
    return copies


def _widest_moves(copies: Words, steps: Sequence[int]) -> Words:
    """In bytes, for each copy: what its addresses and its rows are all multiples of."""
    extents, strides = np.hsplit(copies[:, 2:], 2)
    voxel_bytes = steps[-1]
    between_rows = np.where(extents > 1, strides | _words(steps), 0)[:, :-1]
    bits = copies[:, 0] | copies[:, 1] | extents[:, -1] * voxel_bytes | MAX_MOVE_BYTES
    bits |= np.bitwise_or.reduce(between_rows, axis=1)
    repeats_a_voxel = (strides[:, -1] == 0) & (copies[:, 1] != 0)
    return np.where(repeats_a_voxel, voxel_bytes, bits & -bits)


def strides_of(shapes: Words, voxel_bytes: int) -> Words:
    """In bytes, of C-ordered arrays."""
    strides = np.full(shapes.shape, voxel_bytes, np.int64)
    strides[:, :-1] *= shapes[:, :0:-1].cumprod(axis=1)[:, ::-1]
    return strides


def _words(values: object) -> Words:
    return np.array(values, np.int64)


def pad_table(borders: Borders, shape: Shape, dtype: DType) -> Words | None:
    """For a batch of this shape. None if it is all inside the volume."""
    starts = np.array([box.start for box in borders.boxes], np.int64) - borders.margin(shape[1:])
    low, high = -starts, np.array(borders.volume, np.int64) - 1 - starts
    if (low <= 0).all() and (high + 1 >= shape[1:]).all():
        return None
    opening = header(shape, dtype, borders.padding == "zero", 2 * starts.shape[1])
    return np.concatenate([opening, np.hstack([low, high]).reshape(-1)])
