"""The CPU kernels, for numba. `gpu.cu` does the same arithmetic in the same order."""

from __future__ import annotations

from typing import Any

from numba import uint64
from numba.extending import intrinsic
from numpy.typing import NDArray

# Sums of this many voxels stay in the first-level cache between groups of taps.
_STRIP = 1024


@intrinsic
def _multiply_add(context: Any, a: Any, b: Any, c: Any) -> Any:
    """a * b + c, rounded alike in vector and scalar code: bits cannot depend on chunk shape."""

    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        from llvmlite import ir

        real = arguments[0].type
        prototype = ir.FunctionType(real, [real] * 3)
        function = builder.module.declare_intrinsic("llvm.fmuladd", [real], prototype)
        return builder.call(function, arguments)

    return a(a, a, a), generate


def smooth(
    source: NDArray[Any], target: NDArray[Any], weights: NDArray[Any], distances: NDArray[Any]
) -> None:
    """Correlate each row with symmetric taps that sum to one, computing only the valid part.

    `weights` and `distances` run from the centre tap outwards. Sums are of differences from the
    centre voxel, so a flat region keeps its exact value. A new radius compiles nothing.

    The loops vectorise only because indices are unsigned, and because distances come from an
    array: were they computed, LLVM would hoist its overlap check and then always fail it.
    """
    real = target.dtype.type
    zero, huge = real(0), real(1e37)
    radius = len(weights) - 1
    centre = distances[radius]
    for row in range(target.shape[0]):
        voxels, sums = source[row], target[row]
        for first in range(0, len(sums), _STRIP):
            start, stop = uint64(first), uint64(min(first + _STRIP, len(sums)))
            for x in range(start, stop):
                sums[x] = zero
            for tap in range(radius, 3, -4):
                w0, w1, w2, w3 = weights[tap], weights[tap - 1], weights[tap - 2], weights[tap - 3]
                d0, d1 = distances[tap], distances[tap - 1]
                d2, d3 = distances[tap - 2], distances[tap - 3]
                for x in range(start, stop):
                    at = x + centre
                    middle = real(voxels[at])
                    both = middle + middle if abs(middle) < huge else zero
                    pair0 = real(voxels[at - d0]) + real(voxels[at + d0]) - both
                    pair1 = real(voxels[at - d1]) + real(voxels[at + d1]) - both
                    pair2 = real(voxels[at - d2]) + real(voxels[at + d2]) - both
                    pair3 = real(voxels[at - d3]) + real(voxels[at + d3]) - both
                    total = _multiply_add(w1, pair1, _multiply_add(w0, pair0, sums[x]))
                    sums[x] = _multiply_add(w3, pair3, _multiply_add(w2, pair2, total))
            for tap in range(radius % 4, 0, -1):
                w0, d0 = weights[tap], distances[tap]
                for x in range(start, stop):
                    at = x + centre
                    middle = real(voxels[at])
                    both = middle + middle if abs(middle) < huge else zero
                    pair0 = real(voxels[at - d0]) + real(voxels[at + d0]) - both
                    sums[x] = _multiply_add(w0, pair0, sums[x])
            w0 = weights[0]
            for x in range(start, stop):
                middle = real(voxels[x + centre])
                # Differences from an infinite or huge centre would be NaN, so none were taken.
                sums[x] += middle * (real(1) if abs(middle) < huge else w0)


def in_range(source: NDArray[Any], target: NDArray[Any], bounds: NDArray[Any]) -> None:
    low, high = bounds[0], bounds[1]
    for x in range(len(source)):
        target[x] = (source[x] >= low) & (source[x] <= high)
