"""Place a correlation peak between voxels, from what the block matching kernels found.

NumPy does it for the CPU, and a kernel with the same arithmetic for a GPU.
"""

from __future__ import annotations

import itertools
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from chunkplan._grid import Shape
from chunkplan._kernels import matching
from chunkplan._kernels.cuda_prelude import prelude
from chunkplan._kernels.matching import AROUND, OWN, SHIFT

# Added to each curvature, so that rounding does not decide a direction with no features.
_DAMPING = 1e-4
# If its cross terms leave less than this share, a peak is a ridge, and is fitted axis by axis.
_MIN_DETERMINANT = 0.02


class Field(NamedTuple):
    """How matches become a field."""

    min_score: float
    skew: NDArray[Any]
    """Added to each match, on z, y and x."""
    voxel: NDArray[Any]
    """The unit of each component. A plane's field has none for z."""
    run: int
    """How many windows lie side by side within each component."""

    def words(self) -> NDArray[Any]:
        """For the kernel."""
        return np.array([self.min_score, self.run, len(self.voxel), *self.skew, *self.voxel], float)


def displacements(found: NDArray[Any], search: Shape, field: Field) -> NDArray[Any]:
    """``(components, windows)``: the top of a quadratic through the scores around the best."""
    words = found.T.astype(np.float64)
    around, own = (words[at : at + 27].reshape(3, 3, 3, -1) for at in (AROUND, OWN))
    peak, moves = around[1, 1, 1], [radius > 0 for radius in search]
    slopes, curves = np.zeros((3, len(found))), np.zeros((3, 3, len(found)))
    for a in range(3):
        curves[a, a] = _DAMPING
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
    """By Cramer's rule, element by element, so that no result depends on its batch."""
    (a, d, e), (_, b, f), (_, _, c) = curves
    adjugate = [
        [b * c - f * f, e * f - d * c, d * f - e * b],
        [e * f - d * c, a * c - e * e, d * e - a * f],
        [d * f - e * b, d * e - a * f, a * b - d * d],
    ]
    determinant = a * adjugate[0][0] + d * adjugate[0][1] + e * adjugate[0][2]
    is_peak = (determinant > _MIN_DETERMINANT * a * b * c) & (adjugate[2][2] > 0)
    jointly = [x * slopes[0] + y * slopes[1] + z * slopes[2] for x, y, z in adjugate]
    together = jointly / np.where(is_peak, determinant, 1)
    return np.asarray(np.where(is_peak, together, slopes / [a, b, c]))


_NAMES = ("SEARCH", "TABLE_WORDS", "SHIFT", "AROUND", "OWN", "FOUND_WORDS")
CUDA_SOURCE = prelude(
    {name: getattr(matching, name) for name in _NAMES}
    | {"DAMPING": _DAMPING, "MIN_DETERMINANT": _MIN_DETERMINANT}
)
CUDA_SOURCE += r"""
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
