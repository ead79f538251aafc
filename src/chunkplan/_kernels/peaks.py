"""Place a correlation peak between voxels, from what the block matching kernels found."""

from __future__ import annotations

import itertools
from typing import Any

import numpy as np
from numpy.typing import NDArray

from chunkplan._grid import Shape
from chunkplan._kernels.matching import AROUND, OWN, SHIFT

# Added to each curvature, so that rounding does not decide a direction with no features.
_DAMPING = 1e-4
# If its cross terms leave less than this share, a peak is a ridge, and is fitted axis by axis.
_LEAST_DETERMINANT = 0.02


def displacements(
    found: NDArray[Any], search: Shape, min_score: float, skew: NDArray[Any]
) -> NDArray[Any]:
    """``(3, windows)``: the top of a quadratic through the 27 correlations around the best.

    `skew` is added to each match.
    """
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
    return np.where(peak > min_score, np.clip(shifts, -radii, radii) + skew[:, None], 0)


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
    is_peak = (determinant > _LEAST_DETERMINANT * a * b * c) & (adjugate[2][2] > 0)
    jointly = [x * slopes[0] + y * slopes[1] + z * slopes[2] for x, y, z in adjugate]
    together = jointly / np.where(is_peak, determinant, 1)
    return np.asarray(np.where(is_peak, together, slopes / [a, b, c]))
