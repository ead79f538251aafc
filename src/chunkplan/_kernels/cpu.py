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


def smooth(source: NDArray[Any], target: NDArray[Any], weights: NDArray[Any], step: int) -> None:
    """Correlate each row with symmetric taps, `step` apart, that sum to one.

    `weights` runs from the centre tap outwards. Only the valid part is computed. Sums are of
    differences from the centre voxel, so a flat region keeps its exact value. The radius is
    a run-time value: a new sigma compiles nothing. Indices are unsigned, which spares numba's
    check for negative ones and lets the loops vectorise.
    """
    real = target.dtype.type
    zero, two, huge = real(0), real(2), real(1e37)
    radius = len(weights) - 1
    one = uint64(step)
    for row in range(target.shape[0]):
        voxels, sums = source[row], target[row]
        centre = uint64(radius) * one
        for first in range(0, len(sums), _STRIP):
            start, stop = uint64(first), uint64(min(first + _STRIP, len(sums)))
            sums[first : first + _STRIP] = zero
            tap = radius
            while tap >= 4:
                w0, w1, w2, w3 = weights[tap], weights[tap - 1], weights[tap - 2], weights[tap - 3]
                d0 = uint64(tap) * one
                d1, d2, d3 = d0 - one, d0 - one - one, d0 - one - one - one
                for x in range(start, stop):
                    at = x + centre
                    middle = real(voxels[at])
                    both = two * middle if abs(middle) < huge else zero
                    pair0 = real(voxels[at - d0]) + real(voxels[at + d0]) - both
                    pair1 = real(voxels[at - d1]) + real(voxels[at + d1]) - both
                    pair2 = real(voxels[at - d2]) + real(voxels[at + d2]) - both
                    pair3 = real(voxels[at - d3]) + real(voxels[at + d3]) - both
                    total = _multiply_add(w1, pair1, _multiply_add(w0, pair0, sums[x]))
                    sums[x] = _multiply_add(w3, pair3, _multiply_add(w2, pair2, total))
                tap -= 4
            while tap >= 1:
                w0, d0 = weights[tap], uint64(tap) * one
                for x in range(start, stop):
                    at = x + centre
                    middle = real(voxels[at])
                    both = two * middle if abs(middle) < huge else zero
                    pair0 = real(voxels[at - d0]) + real(voxels[at + d0]) - both
                    sums[x] = _multiply_add(w0, pair0, sums[x])
                tap -= 1
            for x in range(start, stop):
                middle = real(voxels[x + centre])
                # Differences from an infinite or huge centre would be NaN, so none were taken.
                sums[x] += middle if abs(middle) < huge else weights[0] * middle


def in_range(source: NDArray[Any], target: NDArray[Any], bounds: NDArray[Any]) -> None:
    low, high = bounds[0], bounds[1]
    for x in range(len(source)):
        target[x] = (source[x] >= low) & (source[x] <= high)
