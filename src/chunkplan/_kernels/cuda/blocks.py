"""The hand-written CUDA kernels that gather, pad and blend blocks, and what all such start with.

Each kernel takes a table of int64 words, which the comment above it describes, and the batch.
"""

from __future__ import annotations

import math
from collections.abc import Mapping

import numpy as np

from chunkplan._grid import Shape
from chunkplan._kernels.cuda.source import c_type
from chunkplan._kernels.ir import FLOAT64, DType

GATHER = "gather"
PAD = "pad"
GATHER_THREADS = 256
MOVES_PER_THREAD = 8
MAX_MOVE_BYTES = 16

_SHARED = r"""
typedef long long Word;

#define STRIDED(name, axis, count)                                            \
    for (Word name = (Word)blockIdx.axis * blockDim.axis + threadIdx.axis;    \
         name < (count); name += (Word)gridDim.axis * blockDim.axis)
"""


def prelude(namespace: Mapping[str, object]) -> str:
    """Return the start of a source, with a macro for each public constant in `namespace`."""
    names = (name for name in namespace if name.isupper() and not name.startswith("_"))
    return "".join(f"#define {name} {namespace[name]!r}\n" for name in names) + _SHARED


def header(shape: Shape, dtype: DType, pads_zeros: bool, record_words: int) -> list[int]:
    """Return the start of the pad kernel's table, for a batch of this shape."""
    return [dtype.itemsize, pads_zeros, record_words, len(shape) - 1, *shape]


SOURCE = prelude({"GATHER_THREADS": GATHER_THREADS, "MOVES_PER_THREAD": MOVES_PER_THREAD})
SOURCE += r"""
struct alignas(16) Sixteen { Word low, high; };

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
    const bool pads_zeros = table[1];
    const Word record_words = table[2], axes = table[3], count = table[4];
    const Word *shape = table + 5, last = axes - 1;
    Word rows = 1;
    for (Word axis = 0; axis < last; ++axis) rows *= shape[axis];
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
    // Voxels are only moved, so their width is all that matters.
    switch (table[0]) {
        case 1: pad_voxels(table, (unsigned char*)batch); break;
        case 2: pad_voxels(table, (unsigned short*)batch); break;
        case 4: pad_voxels(table, (unsigned int*)batch); break;
        case 8: pad_voxels(table, (Word*)batch); break;
        default: pad_voxels(table, (Sixteen*)batch);
    }
}
"""


def result_dtype(dtype: DType) -> DType:
    """Return what the blend kernel writes. It reads halves, but its caller rounds to them."""
    return FLOAT64 if dtype == np.float16 else dtype


def whole_range(dtype: DType) -> tuple[float, float]:
    """Return an integer dtype's limits as floats. The greatest int64 would round up, and wrap."""
    if dtype.kind == "b":
        return 0.0, 1.0
    limits = np.iinfo(dtype)
    return float(limits.min), math.nextafter(limits.max, 0)


def cuda_source(dtype: DType, axes: int) -> str:
    """Return the source of the blend kernel."""
    constants: dict[str, object] = {"AXES": axes, "PARTS": 2 if dtype.kind == "c" else 1}
    if dtype.kind in "biu":
        constants["LOWEST"], constants["HIGHEST"] = whole_range(dtype)
    types = f"#define Voxel {_part_type(dtype)}\n#define Result {_part_type(result_dtype(dtype))}\n"
    return prelude(constants) + types + _BLEND


def _part_type(dtype: DType) -> str:
    """Return the C type of a voxel, or of each part of a complex one."""
    if dtype.kind == "c":
        return c_type(np.finfo(dtype).dtype)
    return {"bool": "unsigned char", "float16": "Half"}.get(dtype.name) or c_type(dtype)


_BLEND = r"""
#define EACH_AXIS _Pragma("unroll") for (int axis = 0; axis < AXES; ++axis)
#define EACH_AXIS_BACK _Pragma("unroll") for (int axis = AXES - 1; axis >= 0; --axis)

struct Half {
    unsigned short bits;
    __device__ operator double() const {
        const int exponent = bits >> 10 & 31, fraction = bits & 1023;
        const int wide = exponent == 31 ? 255 : exponent + 112;
        const double size = exponent ? __int_as_float(wide << 23 | fraction << 13)
                                     : fraction / 16777216.0;
        return bits >> 15 ? -size : size;
    }
};

// Twice the weight of a block at a position, which makes it a whole number.
__device__ inline int weight(int at, int block, int side, int overlap) {
    const int centre = 2 * (at - block * side) + 1;
    const int depth = (centre < side ? centre : 2 * side - centre) + 2 * overlap;
    const int most = overlap ? 4 * overlap : 1;
    return depth < most ? depth : most;
}

// Blends overlapping blocks. It adds as its NumPy twin does, in float64.
//
// The table has the number of chunks, and then for each axis the shape of a block of the result,
// the grid's side and the overlap. A record for each chunk follows, and then one for each block
// that reaches each chunk, in C order.
//
// Positions count from the cell of the first block that reaches the chunk. A chunk's record has its
// start, its shape and its number of blocks on each axis, and the number of its first block's
// record. A block's has the address that position 0 would have, and its strides in bytes.
extern "C" __global__ void blend(const Word* __restrict__ table, void* results) {
    const Word count = table[0], *full = table + 1, *sides = full + AXES, *overlaps = sides + AXES;
    const Word *chunks = overlaps + AXES, *blocks = chunks + count * (3 * AXES + 1);
    Word voxels = 1;
    EACH_AXIS voxels *= full[axis];
    STRIDED(chunk, z, count) STRIDED(voxel, x, voxels) {
        const Word *start = chunks + chunk * (3 * AXES + 1), *shape = start + AXES;
        const Word* spans = shape + AXES;
        int at[AXES], first[AXES], reaching[AXES], weights[AXES], terms = 1;
        unsigned rest = voxel;
        bool is_inside = true;
        EACH_AXIS_BACK {
            const int side = sides[axis], overlap = overlaps[axis], span = spans[axis];
            const unsigned outer = rest / (unsigned)full[axis];
            const int along = rest - outer * (unsigned)full[axis];
            rest = outer;
            is_inside &= along < shape[axis];
            at[axis] = start[axis] + along;
            first[axis] = at[axis] > overlap ? (at[axis] - overlap) / side : 0;
            const int last = (at[axis] + overlap) / side;
            reaching[axis] = (last < span ? last + 1 : span) - first[axis];
            terms *= reaching[axis];
            weights[axis] = 0;
            for (int i = 0; i < reaching[axis]; ++i)
                weights[axis] += weight(at[axis], first[axis] + i, side, overlap);
        }
        if (!is_inside) continue;
        double totals[PARTS] = {};
        for (int term = 0; term < terms; ++term) {
            double shares[AXES];
            int later = term, number = spans[AXES], step = 1;
            EACH_AXIS_BACK {
                const int block = first[axis] + later % reaching[axis];
                later /= reaching[axis];
                number += block * step;
                step *= spans[axis];
                const int own = weight(at[axis], block, sides[axis], overlaps[axis]);
                shares[axis] = own == weights[axis] ? 1.0 : (double)own / weights[axis];
            }
            const Word* record = blocks + (Word)number * (AXES + 1);
            Word address = record[0];
            double across = 1;
            EACH_AXIS {
                address += at[axis] * record[axis + 1];
                if (axis + 1 < AXES) across *= shares[axis];
            }
            for (int part = 0; part < PARTS; ++part)
                totals[part] += (double)((const Voxel*)address)[part] * shares[AXES - 1] * across;
        }
        for (int part = 0; part < PARTS; ++part) {
            double total = totals[part];
#ifdef LOWEST
            total = rint(total < LOWEST ? LOWEST : total > HIGHEST ? HIGHEST : total);
#endif
            ((Result*)results)[(chunk * voxels + voxel) * PARTS + part] = (Result)total;
        }
    }
}
"""
