"""The CUDA kernels that move voxels: one gathers a batch from pieces, one pads its borders.

Each takes a table of int64 words and the batch.
"""

from __future__ import annotations

from typing import Any

import numpy as np

from chunkplan._grid import Shape
from chunkplan._kernels.cuda_prelude import prelude

GATHER = "gather"
PAD = "pad"
GATHER_THREADS = 256
MOVES_PER_THREAD = 8
MAX_MOVE_BYTES = 16


def header(shape: Shape, dtype: np.dtype[Any], pads_zeros: bool, record_words: int) -> list[int]:
    """What a table of padding starts with. `shape` is the batch's."""
    return [dtype.itemsize, pads_zeros, record_words, len(shape) - 1, *shape]


SOURCE = prelude({"GATHER_THREADS": GATHER_THREADS, "MOVES_PER_THREAD": MOVES_PER_THREAD})
SOURCE += r"""
struct alignas(16) Sixteen { Word low, high; };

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

template <class Unit>
__device__ inline void move(char* target, const char* source) {
    if (source) *(Unit*)target = *(const Unit*)source;
    else *(Unit*)target = Unit{};
}

#define MAX_AXES 5
#define EACH_AXIS(i) _Pragma("unroll") for (int i = 0; i < MAX_AXES; ++i) if (i < axes)

// The table says whether 32 bits are too few, and has the numbers of axes and of copies, the
// batch's strides, the count of moves up to the end of each copy, and a record for each copy:
// the bytes of a move, the target's offset, the source's address (0 for zeros), the extents in
// moves, and the source's strides. Threads share out the moves, whatever the copies' sizes.
template <class Index>
__device__ void copy_boxes(const Word* __restrict__ table, char* batch) {
    const int axes = table[1], count = table[2];
    const Word *steps = table + 3, *ends = steps + axes, *records = ends + count;
    const Index moves = ends[count - 1];
    Index at = (Index)blockIdx.x * (GATHER_THREADS * MOVES_PER_THREAD) + threadIdx.x;
    // A copy's record stays in registers, with its last axis first, until the thread leaves it.
    int copy = -1;
    const char* address;
    Index begin, end = 0, width, offset, extents[MAX_AXES], strides[MAX_AXES], step[MAX_AXES];
    EACH_AXIS(i) if (i) step[i] = steps[axes - 1 - i];
    #pragma unroll 1
    for (int turn = 0; turn < MOVES_PER_THREAD && at < moves; ++turn, at += GATHER_THREADS) {
        if (end <= at) {
            ++copy;
            for (int last = count - 1; copy < last;) {
                const int middle = (copy + last) / 2;
                if ((Index)ends[middle] <= at) copy = middle + 1;
                else last = middle;
            }
            const Word* record = records + copy * (3 + 2 * axes);
            begin = copy ? ends[copy - 1] : 0, end = ends[copy];
            step[0] = width = record[0], offset = record[1], address = (const char*)record[2];
            EACH_AXIS(i) extents[i] = record[2 + axes - i], strides[i] = record[2 + 2 * axes - i];
        }
        Index rest = at - begin, to = offset, from = 0;
        EACH_AXIS(i) {
            const Index outer = i + 1 < axes ? rest / extents[i] : 0;
            const Index along = rest - outer * extents[i];
            to += along * step[i], from += along * strides[i], rest = outer;
        }
        const char* source = address ? address + from : nullptr;
        switch (width) {
            case 1: move<unsigned char>(batch + to, source); break;
            case 2: move<unsigned short>(batch + to, source); break;
            case 4: move<unsigned int>(batch + to, source); break;
            case 8: move<Word>(batch + to, source); break;
            default: move<Sixteen>(batch + to, source);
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
            // Of a row that is inside the volume, only the two ends are visited.
            const Word first = clamped(low[last], 0, shape[last]);
            const Word inside = clamped(high[last] + 1, first, shape[last]) - first;
            const Word skipped = nearest == row ? inside : 0;
            STRIDED(i, x, shape[last] - skipped) {
                const Word x = i < first ? i : i + skipped;
                const Word at = clamped(x, low[last], high[last]);
                if (pads_zeros) voxels[row * shape[last] + x] = Voxel{};
                else voxels[row * shape[last] + x] = voxels[nearest * shape[last] + at];
            }
        }
    }
}

extern "C" __global__ void gather(const Word* __restrict__ table, void* batch) {
    if (table[0]) copy_boxes<unsigned long long>(table, (char*)batch);
    else copy_boxes<unsigned>(table, (char*)batch);
}

extern "C" __global__ void pad(const Word* __restrict__ table, void* batch) {
    BY_WIDTH(pad_voxels)
}
"""
