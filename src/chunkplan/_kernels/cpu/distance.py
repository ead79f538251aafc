"""The kernel of one axis of a Euclidean distance transform, for numba.

Each voxel looks further and further along the axis, until nothing can be nearer. Unlike an envelope
of parabolas, that rounds alike and settles ties alike wherever a block starts.
"""

from __future__ import annotations

from typing import Any

from numba import float64, int64, njit

from chunkplan._kernels.cpu.jit import pointer

# This many neighbours in memory go on for as long as any of them must.
_SEGMENT = 64


@njit
def sweep(arrays: Any, shape: Any, crop: Any, reach: Any, step: Any) -> Any:
    """Lower each squared distance to the least that a voxel within `reach` on one axis offers.

    `arrays` are the addresses of the squares and their result, and of labels that follow them and
    their result, or 0. `shape` is (before, along, after) the axis, whose voxels are `step` long.
    The results leave out `crop` voxels at each end of the axis.
    """
    squares = pointer(arrays[0], float64)
    least = pointer(arrays[1], float64)
    labels = pointer(arrays[2], int64)
    nearest = pointer(arrays[3], int64)
    has_labels = arrays[2] != 0
    outer, length, stride = shape
    kept = (length - 2 * crop) * stride
    for line in range(outer):
        low = line * length * stride
        high = low + length * stride
        own = low + crop * stride - line * kept
        for first in range(line * kept, (line + 1) * kept, _SEGMENT):
            last = min(first + _SEGMENT, (line + 1) * kept)
            for i in range(first, last):
                least[i] = squares[i + own]
            if has_labels:
                for i in range(first, last):
                    nearest[i] = labels[i + own]
            for away in range(1, reach + 1):
                added = (away * step) * (away * step)
                is_open = False
                for i in range(first, last):
                    is_open |= least[i] > added
                if not is_open:
                    break
                for shift in (own - away * stride, own + away * stride):
                    start = max(first, low - shift)
                    stop = min(last, high - shift)
                    if has_labels:
                        for i in range(start, stop):
                            is_nearer = squares[i + shift] + added < least[i]
                            other = labels[i + shift]
                            nearest[i] = other if is_nearer else nearest[i]
                    for i in range(start, stop):
                        offered = squares[i + shift] + added
                        least[i] = offered if offered < least[i] else least[i]


def run(table: Any, step: Any, crop: Any, reach: Any) -> Any:
    words = pointer(table, int64)
    arrays = (words[0], words[1], words[2], words[3])
    sweep(arrays, (words[4], words[5], words[6]), crop, reach, pointer(step, float64)[0])
