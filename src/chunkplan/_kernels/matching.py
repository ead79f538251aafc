"""Block matching: the kernels' table, their CUDA source, and the peak between voxels.

`cpu/match.py` is the CPU's kernel. Blocks are float32 ``(n, z, y, x)``. A window of the fixed block
starts at every stride, and the moving block has `MARGIN` more on each side.

Each window gives `FOUND_WORDS` float32: its best whole shift; the correlation at the 27 shifts
around that one; and the same of the moving window at that shift with itself. All are zero if
nothing correlates. `displacements` then places the peak between voxels, and on a GPU the kernel
``fit`` does, with the same arithmetic.
"""

from __future__ import annotations

import itertools
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from chunkplan._grid import Shape
from chunkplan._kernels.cuda.blocks import prelude

WINDOW, SEARCH, MARGIN, STRIDE, NODES, FIXED_SHAPE, MOVING_SHAPE, TABLE_WORDS = range(0, 24, 3)
"""The table is int64, with three values for each."""
SHIFT = 0
AROUND = 3
OWN = 30
FOUND_WORDS = 57

NEARNESS = 1e-5
"""Taken off a correlation per squared voxel of shift, so that the least of equal shifts wins."""
FLAT_SHARE = 1e-9
FLAT_FLOOR = 1e-15
"""A window has no features if its variance is rounding error: under this share of its mean square,
or under this floor. Values are centred, and scaled to a range of 1."""
MIN_RANGE = 1e-30
SHIFTS_PER_THREAD = 4
# Added to each curvature, so that rounding does not decide a direction with no features.
DAMPING = 1e-4
# If its cross terms leave less than this share, a peak is a ridge, and is fitted axis by axis.
MIN_DETERMINANT = 0.02

_PRELUDE = prelude(vars())


class Field(NamedTuple):
    """The settings by which matches become a field."""

    min_score: float
    skew: NDArray[Any]
    """Added to each match, on z, y and x."""
    voxel: NDArray[Any]
    """The unit of each component. A plane's field has none for z."""
    run: int
    """How many windows lie side by side within each component."""

    def words(self) -> NDArray[Any]:
        """Return the settings as the kernel ``fit`` takes them."""
        return np.array([self.min_score, self.run, len(self.voxel), *self.skew, *self.voxel], float)


def displacements(found: NDArray[Any], search: Shape, field: Field) -> NDArray[Any]:
    """Return ``(components, windows)``: the top of a quadratic through each window's scores."""
    words = found.T.astype(np.float64)
    around, own = (words[at : at + 27].reshape(3, 3, 3, -1) for at in (AROUND, OWN))
    peak = around[1, 1, 1]
    moves = [radius > 0 for radius in search]
    slopes = np.zeros((3, len(found)))
    curves = np.zeros((3, 3, len(found)))
    for a in range(3):
        curves[a, a] = DAMPING
        if moves[a]:
            # A window is not quite symmetric with itself, and that slope is no displacement.
            slopes[a] = (_at(around, {a: 1}) - _at(around, {a: -1})) / 2
            slopes[a] -= peak * (_at(own, {a: 1}) - _at(own, {a: -1})) / 2
            curves[a, a] += np.maximum(2 * peak - _at(around, {a: 1}) - _at(around, {a: -1}), 0)
    for a, b in itertools.combinations(np.flatnonzero(moves).tolist(), 2):
        corners = (i * j * _at(around, {a: i, b: j}) for i in (-1, 1) for j in (-1, 1))
        curves[a, b] = curves[b, a] = -sum(corners) / 4
    shifts = words[SHIFT : SHIFT + 3] + np.clip(_solved(curves, slopes), -1, 1)
    radii = np.array(search)[:, None]
    shifts = np.clip(shifts, -radii, radii) + field.skew[:, None]
    shifts = np.where(peak > field.min_score, shifts, 0)
    return np.asarray(shifts[-len(field.voxel) :] * field.voxel[:, None])


def _at(values: NDArray[Any], steps: dict[int, int]) -> NDArray[Any]:
    picked: NDArray[Any] = values[tuple(1 + steps.get(axis, 0) for axis in range(3))]
    return picked


def _solved(curves: NDArray[Any], slopes: NDArray[Any]) -> NDArray[Any]:
    """Solve by Cramer's rule, element by element, so that no result depends on its batch."""
    (a, d, e), (_, b, f), (_, _, c) = curves
    adjugate = [
        [b * c - f * f, e * f - d * c, d * f - e * b],
        [e * f - d * c, a * c - e * e, d * e - a * f],
        [d * f - e * b, d * e - a * f, a * b - d * d],
    ]
    determinant = a * adjugate[0][0] + d * adjugate[0][1] + e * adjugate[0][2]
    is_peak = (determinant > MIN_DETERMINANT * a * b * c) & (adjugate[2][2] > 0)
    jointly = [x * slopes[0] + y * slopes[1] + z * slopes[2] for x, y, z in adjugate]
    together = jointly / np.where(is_peak, determinant, 1)
    return np.asarray(np.where(is_peak, together, slopes / [a, b, c]))


CUDA_SOURCE = _PRELUDE
CUDA_SOURCE += r"""
#define UP_TO(name, count) for (int name = 0; name < (count); ++name)

// What is not finite counts as the mean.
struct Scaling {
    float mean, scale;
    __device__ float operator()(float value) const {
        return value - value == 0 ? (value - mean) * scale : 0.0f;
    }
};

struct Patch {
    const float* first;
    int plane, row;
    __device__ const float* at(int z, int y, int x) const {
        return first + ((Word)z * plane + y * row + x);
    }
};

// After the table come the first window of this launch and the number of windows.
struct Window {
    int depth, height, width;
    Patch fixed, moving;  // Both at no shift.

    __device__ Window(const Word* table, Word number, const float* fixeds, const float* movings)
        : depth(table[WINDOW]), height(table[WINDOW + 1]), width(table[WINDOW + 2]) {
        const Word *nodes = table + NODES, *stride = table + STRIDE, *margin = table + MARGIN;
        number += table[TABLE_WORDS];
        const int x = number % nodes[2] * stride[2], y = number / nodes[2] % nodes[1] * stride[1];
        number /= nodes[2] * nodes[1];
        const int z = number % nodes[0] * stride[0];
        fixed = block(fixeds, table + FIXED_SHAPE, number / nodes[0]);
        moving = block(movings, table + MOVING_SHAPE, number / nodes[0]);
        fixed.first = fixed.at(z, y, x);
        moving.first = moving.at(z + margin[0], y + margin[1], x + margin[2]);
    }

    __device__ static Patch block(const float* batch, const Word* shape, Word number) {
        const Word plane = shape[1] * shape[2];
        return {batch + number * shape[0] * plane, (int)plane, (int)shape[2]};
    }

    __device__ double voxels() const { return (double)depth * height * width; }
};

struct Sums { double plain, squares; };

__device__ inline double spread(Sums sums, double voxels) {
    const double variation = sums.squares - sums.plain * sums.plain / voxels;
    return variation > FLAT_SHARE * sums.squares + FLAT_FLOOR * voxels ? variation : 0.0;
}

__device__ inline double correlation(double products, Sums a, Sums b, double voxels) {
    const double both = spread(a, voxels) * spread(b, voxels);
    return both > 0 ? (products - a.plain * b.plain / voxels) / sqrt(both) : 0.0;
}

__device__ Scaling scaling_of(Patch patch, const Window& window, int dz, int dy, int dx) {
    double sum = 0, count = 0;
    float low = 3.4e38f, high = -3.4e38f;
    for (int z = -dz; z < window.depth + dz; ++z) for (int y = -dy; y < window.height + dy; ++y) {
        const float* row = patch.at(z, y, 0);
        float row_sum = 0, row_count = 0;
        for (int x = -dx; x < window.width + dx; ++x) {
            const float value = row[x];
            if (value - value != 0) continue;
            row_sum += value, row_count += 1;
            low = value < low ? value : low, high = value > high ? value : high;
        }
        sum += row_sum, count += row_count;
    }
    const float mean = sum / count, range = high - low;
    const bool varies = range > MIN_RANGE && range - range == 0 && mean - mean == 0;
    return varies ? Scaling{mean, 1 / range} : Scaling{0, 0};
}

// Two threads for each window: one for the fixed side, and one for all that the search covers.
extern "C" __global__ void describe(const Word* __restrict__ table, float* __restrict__ scalings,
                                    const float* __restrict__ fixeds,
                                    const float* __restrict__ movings) {
    const Word count = table[TABLE_WORDS + 1], *margin = table + MARGIN;
    STRIDED(thread, x, 2 * count) {
        const Word number = thread % count;
        const Window window(table, number, fixeds, movings);
        ((Scaling*)scalings)[thread] = thread < count
            ? scaling_of(window.fixed, window, 0, 0, 0)
            : scaling_of(window.moving, window, margin[0], margin[1], margin[2]);
    }
}

// Correlate `a` with `b` at N adjacent shifts along x. Each voxel of `b` is loaded once, and then
// handed from register to register. `usable` of the shifts lie inside the block.
template <int N>
__device__ void correlate(const Window& window, Patch a, Scaling a_scaled, Patch b,
                          Scaling b_scaled, int usable, double* scores) {
    Sums own = {0, 0}, sums[N] = {};
    double products[N] = {};
    const int last = window.width + usable - 2;
    // Counting from a voxel of the window keeps a row's squares precise in a float.
    const float a_zero = a_scaled(*a.first), b_zero = b_scaled(b.first[usable - 1]);
    UP_TO(z, window.depth) UP_TO(y, window.height) {
        const float *a_row = a.at(z, y, 0), *b_row = b.at(z, y, 0);
        float values[N], plain[N] = {}, squares[N] = {}, row[N] = {};
        float own_plain = 0, own_squares = 0;
        UP_TO(i, N - 1) values[i + 1] = b_scaled(b_row[i < last ? i : last]) - b_zero;
#pragma unroll 4
        UP_TO(x, window.width) {
            UP_TO(i, N - 1) values[i] = values[i + 1];
            values[N - 1] = b_scaled(b_row[x + N - 1 < last ? x + N - 1 : last]) - b_zero;
            const float value = a_scaled(a_row[x]) - a_zero;
            own_plain += value, own_squares = fmaf(value, value, own_squares);
            UP_TO(i, N) {
                row[i] = fmaf(value, values[i], row[i]);
                plain[i] += values[i], squares[i] = fmaf(values[i], values[i], squares[i]);
            }
        }
        own.plain += own_plain, own.squares += own_squares;
        UP_TO(i, N) products[i] += row[i], sums[i].plain += plain[i], sums[i].squares += squares[i];
    }
    UP_TO(i, N) scores[i] = correlation(products[i], own, sums[i], window.voxels());
}

// A positive float's bits order as it does, so the best score and its shift are one word.
extern "C" __global__ void search(const Word* __restrict__ table, Word* __restrict__ best,
                                  const float* __restrict__ scalings,
                                  const float* __restrict__ fixeds,
                                  const float* __restrict__ movings) {
    const Word count = table[TABLE_WORDS + 1];
    const int rz = table[SEARCH], ry = table[SEARCH + 1], rx = table[SEARCH + 2];
    const int height = 2 * ry + 1, width = 2 * rx + 1;
    const int groups = (width + SHIFTS_PER_THREAD - 1) / SHIFTS_PER_THREAD;
    const Word per_window = (Word)(2 * rz + 1) * height * groups;
    STRIDED(thread, x, count * per_window) {
        const Word number = thread / per_window;
        const int line = thread % per_window / groups, first = thread % groups * SHIFTS_PER_THREAD;
        const int dz = line / height - rz, dy = line % height - ry;
        const int usable = width - first < SHIFTS_PER_THREAD ? width - first : SHIFTS_PER_THREAD;
        const Window window(table, number, fixeds, movings);
        const Scaling* own = (const Scaling*)scalings + number;
        if (own[0].scale == 0 || own[count].scale == 0) continue;
        Patch shifted = window.moving;
        shifted.first = shifted.at(dz, dy, first - rx);
        double scores[SHIFTS_PER_THREAD];
        correlate<SHIFTS_PER_THREAD>(window, window.fixed, own[0], shifted, own[count], usable,
                                     scores);
        Word key = 0;
        UP_TO(i, SHIFTS_PER_THREAD) {
            const int dx = first + i - rx;
            const float score = scores[i] - NEARNESS * (dz * dz + dy * dy + dx * dx);
            const unsigned place = line * width + dx + rx;
            const Word found = (Word)__float_as_int(score) << 32 | ~place;
            if (i < usable && score > 0 && found > key) key = found;
        }
        if (key) atomicMax(best + number, key);
    }
}

// A thread for each row of three around the best shift, of the correlation and of the window's own.
extern "C" __global__ void refine(const Word* __restrict__ table, float* __restrict__ found,
                                  const Word* __restrict__ best, const float* __restrict__ scalings,
                                  const float* __restrict__ fixeds,
                                  const float* __restrict__ movings) {
    const Word count = table[TABLE_WORDS + 1], *search = table + SEARCH;
    const int height = 2 * search[1] + 1, width = 2 * search[2] + 1;
    STRIDED(thread, x, count * 18) {
        const Word number = thread / 18;
        const int is_own = thread % 18 / 9, k = thread % 9 / 3 - 1, j = thread % 3 - 1;
        if (!best[number] || (k && !search[0]) || (j && !search[1])) continue;
        const int place = ~(unsigned)best[number], dx = place % width - search[2];
        const int dz = place / width / height - search[0], dy = place / width % height - search[1];
        const Window window(table, number, fixeds, movings);
        const Scaling* own = (const Scaling*)scalings + number;
        Patch at_best = window.moving, shifted = window.moving;
        const int spare = search[2] > 0;
        at_best.first = at_best.at(dz, dy, dx), shifted.first = at_best.at(k, j, -spare);
        double scores[3];
        correlate<3>(window, is_own ? at_best : window.fixed, own[is_own * count], shifted,
                     own[count], 1 + 2 * spare, scores);
        float* words = found + number * FOUND_WORDS;
        float* row = words + (is_own ? OWN : AROUND) + 9 * k + 3 * j + 13;
        if (spare) row[-1] = scores[0], row[0] = scores[1], row[1] = scores[2];
        else row[0] = scores[0];
        if (thread % 18 == 4) words[SHIFT] = dz, words[SHIFT + 1] = dy, words[SHIFT + 2] = dx;
    }
}
"""


PEAKS_CUDA_SOURCE = _PRELUDE
PEAKS_CUDA_SOURCE += r"""
#define EACH_AXIS(name, first) _Pragma("unroll") for (int name = first; name < 3; ++name)

__device__ inline double clipped(double value, double limit) {
    return value < -limit ? -limit : value > limit ? limit : value;
}

// Between neighbours along an axis, among 27 correlations.
__device__ inline int step(int axis) { return axis == 0 ? 9 : axis == 1 ? 3 : 1; }

// A thread for each window. The table is the matching kernels', and the settings are a `Field`.
extern "C" __global__ void fit(const Word* __restrict__ table, float* __restrict__ field,
                               const float* __restrict__ found,
                               const double* __restrict__ settings) {
    const Word *search = table + SEARCH, run = settings[1];
    const int components = settings[2];
    const double *skew = settings + 3, *voxel = skew + 3;
    STRIDED(number, x, table[TABLE_WORDS + 1]) {
        const float* words = found + number * FOUND_WORDS;
        const float *around = words + AROUND + 13, *own = words + OWN + 13;
        const double peak = around[0];
        double slopes[3] = {}, curves[3][3] = {};
        EACH_AXIS(a, 0) {
            curves[a][a] = DAMPING;
            if (!search[a]) continue;
            const double after = around[step(a)], before = around[-step(a)];
            slopes[a] = (after - before) / 2 - peak * ((double)own[step(a)] - own[-step(a)]) / 2;
            const double curve = 2 * peak - after - before;
            if (!(curve < 0)) curves[a][a] += curve;
            EACH_AXIS(b, a + 1) if (search[b]) {
                const int sum = step(a) + step(b), difference = step(a) - step(b);
                const double corners = (double)around[-sum] - around[-difference]
                    - around[difference] + around[sum];
                curves[a][b] = -corners / 4;
            }
        }
        const double a = curves[0][0], b = curves[1][1], c = curves[2][2];
        const double d = curves[0][1], e = curves[0][2], f = curves[1][2];
        const double adjugate[3][3] = {{b * c - f * f, e * f - d * c, d * f - e * b},
                                       {e * f - d * c, a * c - e * e, d * e - a * f},
                                       {d * f - e * b, d * e - a * f, a * b - d * d}};
        const double determinant = a * adjugate[0][0] + d * adjugate[0][1] + e * adjugate[0][2];
        const bool is_peak = determinant > MIN_DETERMINANT * a * b * c && adjugate[2][2] > 0;
        const Word window = table[TABLE_WORDS] + number;
        EACH_AXIS(axis, 0) {
            const int component = axis - (3 - components);
            if (component < 0) continue;
            const double* row = adjugate[axis];
            const double jointly = row[0] * slopes[0] + row[1] * slopes[1] + row[2] * slopes[2];
            const double part = is_peak ? jointly / determinant : slopes[axis] / curves[axis][axis];
            const double shift = clipped(words[SHIFT + axis] + clipped(part, 1), search[axis]);
            const double match = peak > settings[0] ? shift + skew[axis] : 0;
            field[(window / run * components + component) * run + window % run] =
                match * voxel[component];
        }
    }
}
"""
