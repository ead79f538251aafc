"""The CUDA kernels that move voxels: one gathers a batch from chunks, one pads its borders.

Each takes a table of int64 words and the batch. A table starts with `header`, and then has a
record per block. Blocks go along the grid's z axis, their rows along y, and columns along x.
"""

from __future__ import annotations

from typing import Any

import numpy as np

from chunkplan._grid import Shape
from chunkplan._kernels.cuda_prelude import prelude

GATHER, PAD = "gather", "pad"


def header(shape: Shape, dtype: np.dtype[Any], pads_zeros: bool, record_words: int) -> list[int]:
    """`shape` is the batch's."""
    return [dtype.itemsize, pads_zeros, record_words, len(shape) - 1, *shape]


SOURCE = prelude({})
SOURCE += r"""
struct Sixteen { Word low, high; };

#define READ_HEADER                                                           \
    const bool pads_zeros = table[1];                                         \
    const Word record_words = table[2], axes = table[3], count = table[4];    \
    const Word *shape = table + 5, last = axes - 1;                           \
    Word rows = 1;                                                            \
    for (Word axis = 0; axis < last; ++axis) rows *= shape[axis];

// Voxels are only moved, so their width is all that matters.
#define BY_WIDTH(work)                                                        \
    switch (table[0]) {                                                       \
        case 1: work(table, (unsigned char*)batch); break;                    \
        case 2: work(table, (unsigned short*)batch); break;                   \
        case 4: work(table, (unsigned int*)batch); break;                     \
        case 8: work(table, (Word*)batch); break;                             \
        default: work(table, (Sixteen*)batch);                                \
    }

__device__ inline Word least(Word a, Word b) { return a < b ? a : b; }
__device__ inline Word clamped(Word at, Word low, Word high) {
    return at < low ? low : least(at, high);
}

// The header is followed by a chunk's shape. Positions in a record count from the corner of the
// first chunk that the block touches: where the block starts, where those chunks end, and how
// many they are on each axis. Then come their addresses in C order. A chunk that the volume's edge
// cuts short is stored that short, or else at full size with its address negated.
template <class Voxel>
__device__ void gather_voxels(const Word* table, Voxel* batch) {
    READ_HEADER
    const Word* sides = shape + axes;
    STRIDED(block, z, count) STRIDED(row, y, rows) {
        const Word *start = sides + axes + block * record_words, *end = start + axes;
        const Word *spans = end + axes, *addresses = spans + axes;
        Word rest = row, chunks_after = spans[last];
        Word short_row = 0, short_rows_after = 1, full_row = 0, full_rows_after = 1;
        bool is_outside = false;
        for (Word axis = last - 1; axis >= 0; --axis) {
            const Word outer = rest / shape[axis];
            const Word wanted = start[axis] + rest - outer * shape[axis];
            const Word at = clamped(wanted, 0, end[axis] - 1);
            const Word chunk = at / sides[axis], corner = chunk * sides[axis];
            is_outside |= at != wanted;
            addresses += chunk * chunks_after;
            short_row += (at - corner) * short_rows_after;
            full_row += (at - corner) * full_rows_after;
            chunks_after *= spans[axis];
            short_rows_after *= least(sides[axis], end[axis] - corner);
            full_rows_after *= sides[axis];
            rest = outer;
        }
        Voxel* target = batch + (block * rows + row) * shape[last];
        STRIDED(x, x, shape[last]) {
            const Word wanted = start[last] + x, at = clamped(wanted, 0, end[last] - 1);
            const Word chunk = at / sides[last], corner = chunk * sides[last];
            const Word address = addresses[chunk];
            const Voxel* source = address < 0
                ? (const Voxel*)-address + full_row * sides[last]
                : (const Voxel*)address + short_row * least(sides[last], end[last] - corner);
            if (pads_zeros && (is_outside || at != wanted)) target[x] = Voxel{};
            else target[x] = source[at - corner];
        }
    }
}

// A record is the first and the last position inside the volume, on each axis. Only voxels
// inside are read and only those outside are written, so threads cannot race.
template <class Voxel>
__device__ void pad_voxels(const Word* table, Voxel* batch) {
    READ_HEADER
    STRIDED(block, z, count) {
        const Word *low = shape + axes + block * record_words, *high = low + axes;
        bool overhangs = false;
        for (Word axis = 0; axis < axes; ++axis)
            overhangs |= low[axis] > 0 || high[axis] < shape[axis] - 1;
        if (!overhangs) continue;
        Voxel* voxels = batch + block * rows * shape[last];
        STRIDED(row, y, rows) {
            Word rest = row, nearest = 0, rows_after = 1;
            for (Word axis = last - 1; axis >= 0; --axis) {
                const Word outer = rest / shape[axis];
                nearest += clamped(rest - outer * shape[axis], low[axis], high[axis]) * rows_after;
                rows_after *= shape[axis];
                rest = outer;
            }
            STRIDED(x, x, shape[last]) {
                const Word at = clamped(x, low[last], high[last]);
                if (nearest == row && at == x) continue;
                if (pads_zeros) voxels[row * shape[last] + x] = Voxel{};
                else voxels[row * shape[last] + x] = voxels[nearest * shape[last] + at];
            }
        }
    }
}

extern "C" __global__ void gather(const Word* __restrict__ table, void* batch) {
    BY_WIDTH(gather_voxels)
}

extern "C" __global__ void pad(const Word* __restrict__ table, void* batch) {
    BY_WIDTH(pad_voxels)
}
"""
