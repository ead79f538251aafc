"""The table that the warp kernels take, and the CUDA kernel. `cpu/warp.py` is the CPU's.

The table is float64. It has a header, and then a record per block. Every entry but the first few
is three values, for z, y and x. Positions are in voxels of the level, counted from the volume's
corner, so a voxel's arithmetic is the same in every block.
"""

from __future__ import annotations

from chunkplan._kernels.cuda.blocks import prelude
from chunkplan._kernels.cuda.source import c_type
from chunkplan._kernels.ir import DType

COUNT, FIELD_BLOCK = range(2)
"""How many blocks there are, and the values in each block of the field."""
RESULT_SHAPE, IMAGE_SHAPE, COMPONENTS, FIELD_STRIDES = range(2, 14, 3)
NODES_PER_VOXEL, FIRST_NODE, LAST_NODE, GAINS, MATRIX = range(14, 29, 3)
SHIFT = MATRIX + 9
HEADER_WORDS = SHIFT + 3
"""A voxel ``x`` lies at the node ``x * NODES_PER_VOXEL + FIRST_NODE`` of the field, which gives
``d``. Its value is at ``MATRIX @ (x + d * GAINS) + SHIFT``, kept inside the image's block.
`COMPONENTS` are offsets into a block of the field."""
START, SHAPE, IMAGE_START, IMAGE_STOP, FIELD_START, RECORD_WORDS = range(0, 18, 3)

FARTHEST = 2.0**40
"""A displacement is cut to this, so that an infinite one leads to the border and not to NaN."""

_PRELUDE = prelude(vars())

_SOURCE = r"""
#define AXES(axis) for (int axis = 0; axis < 3; ++axis)

__device__ inline double clamped(double at, double low, double high) {
    return at < low ? low : at > high ? high : at;
}

// With no weight on it, not even a NaN in the second value may show.
template <class T> __device__ inline T between(T a, T b, T weight) {
    return weight == 0 ? a : a + weight * (b - a);
}

template <class T, class Read>
__device__ inline T trilinear(Read read, Word at, const Word* steps, const T* weights) {
    T planes[2];
    for (int z = 0; z < 2; ++z) {
        T rows[2];
        for (int y = 0; y < 2; ++y) {
            const Word row = at + z * steps[0] + y * steps[1];
            rows[y] = between(read(row), read(row + steps[2]), weights[2]);
        }
        planes[z] = between(rows[0], rows[1], weights[1]);
    }
    return between(planes[0], planes[1], weights[0]);
}

extern "C" __global__ void warp(const double* __restrict__ table, Result* __restrict__ results,
                                const Voxel* __restrict__ images, const Node* __restrict__ fields) {
    const double *sides = table + RESULT_SHAPE, *extent = table + IMAGE_SHAPE;
    const Word height = sides[1], width = sides[2], rows = (Word)sides[0] * height;
    const Word strides[3] = {(Word)(extent[1] * extent[2]), (Word)extent[2], 1};
    STRIDED(block, z, (Word)table[COUNT]) STRIDED(row, y, rows) STRIDED(x, x, width) {
        const double* own = table + HEADER_WORDS + block * RECORD_WORDS;
        double place[3] = {(double)(row / height), (double)(row % height), (double)x};
        if (place[0] >= own[SHAPE] || place[1] >= own[SHAPE + 1] || place[2] >= own[SHAPE + 2])
            continue;
        Word at = block * (Word)table[FIELD_BLOCK], steps[3];
        double shares[3];
        AXES(a) {
            place[a] += own[START + a];
            const double node = place[a] * table[NODES_PER_VOXEL + a] + table[FIRST_NODE + a];
            const double inside = clamped(node, 0, table[LAST_NODE + a]), below = floor(inside);
            shares[a] = inside - below;
            steps[a] = shares[a] > 0 ? (Word)table[FIELD_STRIDES + a] : 0;
            at += (Word)(below - own[FIELD_START + a]) * (Word)table[FIELD_STRIDES + a];
        }
        const auto displacement = [fields](Word i) {
            const double value = fields[i];
            return value == value ? clamped(value, -FARTHEST, FARTHEST) : 0.0;
        };
        AXES(a) {
            const Word first = at + (Word)table[COMPONENTS + a];
            place[a] += trilinear(displacement, first, steps, shares) * table[GAINS + a];
        }
        Real weights[3];
        at = block * (Word)extent[0] * strides[0];
        AXES(a) {
            const double* line = table + MATRIX + 3 * a;
            double to = line[0] * place[0] + line[1] * place[1] + line[2] * place[2];
            to += table[SHIFT + a];
            if (NEAREST) to = floor(to + 0.5);
            to = clamped(to, own[IMAGE_START + a], own[IMAGE_STOP + a] - 1);
            const double below = floor(to);
            weights[a] = (Real)(to - below);
            steps[a] = to > below ? strides[a] : 0;
            at += (Word)(below - own[IMAGE_START + a]) * strides[a];
        }
        Result* result = results + (block * rows + row) * width + x;
#if NEAREST
        *result = images[at];
#else
        *result = trilinear([images](Word i) { return (Real)images[i]; }, at, steps, weights);
#endif
    }
}
"""


def cuda_source(voxel: DType, node: DType, result: DType, *, nearest: bool) -> str:
    types = {"Voxel": voxel, "Node": node, "Result": result}
    lines = [f"typedef {c_type(dtype)} {name};" for name, dtype in types.items()]
    real = "float" if nearest else c_type(result)
    lines += [f"#define NEAREST {nearest:d}", f"typedef {real} Real;"]
    return "\n".join([_PRELUDE, *lines, _SOURCE])
