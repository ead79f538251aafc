"""The CUDA kernel that blends overlapping blocks. It adds as its NumPy twin does, in float64.

Its table is int64. It starts with the number of chunks, and then has for each axis the shape of a
block of the result, the grid's side and the overlap. A record for each chunk follows, and then one
for each block that reaches each chunk, in C order.

Positions count from the cell of the first block that reaches the chunk. A chunk's record has its
start, its shape and its number of blocks on each axis, and the number of its first block's record.
A block's has the address that position 0 would have, and its strides in bytes.
"""

from __future__ import annotations

import math

import numpy as np

from chunkplan._kernels.cuda_prelude import prelude
from chunkplan._kernels.ir import FLOAT64, DType

_TYPES = {
    "b1": "unsigned char",
    "u1": "unsigned char",
    "u2": "unsigned short",
    "u4": "unsigned int",
    "u8": "unsigned long long",
    "i1": "signed char",
    "i2": "short",
    "i4": "int",
    "i8": "long long",
    "f2": "Half",
    "f4": "float",
    "f8": "double",
    "c8": "float",
    "c16": "double",
}


def result_dtype(dtype: DType) -> DType:
    """The kernel reads halves, but leaves the rounding to them to its caller."""
    return FLOAT64 if dtype == np.float16 else dtype


def whole_range(dtype: DType) -> tuple[float, float]:
    """As a float, the greatest 64-bit integer rounds up to one that would wrap."""
    if dtype.kind == "b":
        return 0.0, 1.0
    limits = np.iinfo(dtype)
    return float(limits.min), math.nextafter(limits.max, 0)


def cuda_source(dtype: DType, axes: int) -> str:
    constants: dict[str, object] = {"AXES": axes, "PARTS": 2 if dtype.kind == "c" else 1}
    if dtype.kind in "biu":
        constants["LOWEST"], constants["HIGHEST"] = whole_range(dtype)
    types = f"#define Voxel {_TYPES[dtype.str[1:]]}\n"
    types += f"#define Result {_TYPES[result_dtype(dtype).str[1:]]}\n"
    return prelude(constants) + types + _SOURCE


_SOURCE = r"""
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
