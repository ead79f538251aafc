"""The kernel that splits clumps by a watershed of their distance maps, for numba.

Each clump is drawn alone in a box of its own, which has a rim of one voxel on every axis that
objects extend along. Its parts get the index in the volume of their peak, plus one.
"""

from __future__ import annotations

import math
from typing import Any

from numba import float64, int32, int64, njit, uint32, uint64

from chunkplan._kernels.cpu.distance import sweep
from chunkplan._kernels.cpu.jit import pointer

# What a voxel of a clump's box is. One in a part has the index in the box of the peak, plus one.
_OUTSIDE = -1
_FREE = 0
_NEAR_A_PEAK = -2
_INDEX_BITS = 32


@njit(inline="always")
def _three(words: Any, first: Any) -> Any:
    return words[first], words[first + 1], words[first + 2]


@njit(inline="always")
def _place(index: Any, shape: Any) -> Any:
    row = index // shape[2]
    return row // shape[1], row % shape[1], index % shape[2]


@njit(inline="always")
def _index(z: Any, y: Any, x: Any, shape: Any) -> Any:
    return (z * shape[1] + y) * shape[2] + x


@njit(inline="always")
def _around(at: Any, reach: Any, length: Any) -> Any:
    return range(max(at - reach, 0), min(at + reach + 1, length))


@njit
def _higher_near(heights: Any, shape: Any, index: Any, window: Any) -> Any:
    """Return a voxel in the window around this one that is higher, or -1."""
    cz, cy, cx = _place(index, shape)
    for z in _around(cz, window[0], shape[0]):
        for y in _around(cy, window[1], shape[1]):
            for x in _around(cx, window[2], shape[2]):
                if heights[_index(z, y, x, shape)] > heights[index]:
                    return _index(z, y, x, shape)
    return -1


@njit(inline="always")
def _is_before(heap: Any, place: Any, height: Any, entry: Any) -> Any:
    heights, entries = heap
    return heights[place] > height or (heights[place] == height and entries[place] < entry)


@njit
def _push(heap: Any, size: Any, height: Any, entry: Any) -> Any:
    heights, entries = heap
    place = size
    while place and not _is_before(heap, (place - 1) // 2, height, entry):
        heights[place] = heights[(place - 1) // 2]
        entries[place] = entries[(place - 1) // 2]
        place = (place - 1) // 2
    heights[place] = height
    entries[place] = entry


@njit
def _drop_first(heap: Any, size: Any) -> Any:
    """Fill the first place of a heap that is to have `size` entries, one fewer than now."""
    heights, entries = heap
    height = heights[size]
    entry = entries[size]
    place = 0
    while 2 * place + 1 < size:
        child = 2 * place + 1
        child += child + 1 < size and _is_before(heap, child + 1, heights[child], entries[child])
        if not _is_before(heap, child, height, entry):
            break
        heights[place] = heights[child]
        entries[place] = entries[child]
        place = child
    heights[place] = height
    entries[place] = entry


@njit
def _find_peaks(heights: Any, parts: Any, shape: Any, strides: Any, reaches: Any, heap: Any) -> Any:
    """Start a part at each peak, put those on the heap, and return how many there are.

    Peaks in each other's window are equally high, so taking them in C order spaces them out.
    """
    window, spacing = reaches
    count = 0
    higher = -1
    for index in range(shape[0] * shape[1] * shape[2]):
        if parts[index] != _FREE:
            continue
        height = heights[index]
        is_top = True
        for stride in strides:
            is_top &= heights[index + stride] <= height
        if not is_top:
            continue
        cz, cy, cx = _place(index, shape)
        # Along a ridge, what was higher than the last candidate mostly rules out this one too.
        if higher >= 0 and heights[higher] > height:
            z, y, x = _place(higher, shape)
            if abs(z - cz) <= window[0] and abs(y - cy) <= window[1] and abs(x - cx) <= window[2]:
                continue
        higher = _higher_near(heights, shape, index, window)
        if higher >= 0:
            continue
        for z in _around(cz, spacing[0], shape[0]):
            for y in _around(cy, spacing[1], shape[1]):
                for x in _around(cx, spacing[2], shape[2]):
                    if parts[_index(z, y, x, shape)] == _FREE:
                        parts[_index(z, y, x, shape)] = _NEAR_A_PEAK
        parts[index] = index + 1
        _push(heap, count, height, index)
        count += 1
        if height == math.inf:
            # The clump fills the volume, and has no shape to split it by.
            break
    return count


@njit
def _flood(heights: Any, parts: Any, strides: Any, heap: Any, size: Any) -> Any:
    """Grow the parts downhill. Of equally high voxels, the one that was reached first goes on."""
    age = 0
    while size:
        level = heap[0][0]
        index = heap[1][0] & ((1 << _INDEX_BITS) - 1)
        size -= 1
        _drop_first(heap, size)
        for stride in strides:
            other = index + stride
            if parts[other] == _FREE or parts[other] == _NEAR_A_PEAK:
                parts[other] = parts[index]
                age += 1
                _push(heap, size, min(heights[other], level), age << _INDEX_BITS | other)
                size += 1


def run(table: Any, clumps: Any, itemsize: Any, _: Any) -> Any:
    """Split each clump, and write what lies in the tile. Positions count from the tile's corner."""
    words = pointer(table, int64)
    runs = pointer(words[0], int64)
    first_runs = pointer(words[1], int64)
    boxes = pointer(words[2], int64)
    steps = pointer(words[3], float64)
    parts = pointer(words[6], int32)
    heap = (pointer(words[7], float64), pointer(words[8], int64))
    narrow = pointer(words[9], uint32)
    wide = pointer(words[9], uint64)
    tile = _three(words, 10)
    inside_from = _three(words, 13)
    inside_to = _three(words, 16)
    rim = _three(words, 19)
    reaches = (_three(words, 22), _three(words, 25))
    id_strides = _three(words, 28)
    first_id = words[31]

    for clump in range(clumps):
        corner = _three(boxes, 6 * clump)
        shape = _three(boxes, 6 * clump + 3)
        size = shape[0] * shape[1] * shape[2]
        own = words[4]
        spare = words[5]
        heights = pointer(own, float64)
        for z in range(shape[0]):
            for y in range(shape[1]):
                is_inside = inside_from[0] <= corner[0] + z < inside_to[0]
                is_inside &= inside_from[1] <= corner[1] + y < inside_to[1]
                for x in range(shape[2]):
                    # Beyond the volume there is no background.
                    is_known = is_inside & (inside_from[2] <= corner[2] + x < inside_to[2])
                    heights[_index(z, y, x, shape)] = 0.0 if is_known else math.inf
                    parts[_index(z, y, x, shape)] = _OUTSIDE
        for each in range(first_runs[clump], first_runs[clump + 1]):
            z, y, x = _three(runs, 4 * each)
            start = _index(z - corner[0], y - corner[1], x - corner[2], shape)
            for index in range(start, start + runs[4 * each + 3]):
                heights[index] = math.inf
                parts[index] = _FREE

        outer = 1
        for axis in range(3):
            length = shape[axis]
            if rim[axis]:
                lines = (outer, length, size // outer // length)
                sweep((own, spare, int64(0), int64(0)), lines, int64(0), length - 1, steps[axis])
                own, spare = spare, own
            outer *= length
        heights = pointer(own, float64)
        for index in range(size):
            heights[index] = heights[index] if parts[index] == _FREE else 0.0

        plane = rim[0] * shape[1] * shape[2]
        row = rim[1] * shape[2]
        strides = (-plane, -row, -rim[2], rim[2], row, plane)
        peaks = _find_peaks(heights, parts, shape, strides, reaches, heap)
        only = heap[1][0] + 1
        if peaks > 1:
            _flood(heights, parts, strides, heap, peaks)

        part = 0
        label = 0
        for each in range(first_runs[clump], first_runs[clump + 1]):
            z, y, x = _three(runs, 4 * each)
            if not (0 <= z < tile[0] and 0 <= y < tile[1]):
                continue
            start = _index(z - corner[0], y - corner[1], -corner[2], shape)
            for column in range(max(x, 0), min(x + runs[4 * each + 3], tile[2])):
                found = int64(parts[start + column]) if peaks > 1 else only
                if found != part:
                    part = found
                    peak = _place(part - 1, shape)
                    label = first_id
                    for axis in range(3):
                        label += (corner[axis] + peak[axis]) * id_strides[axis]
                if itemsize == 4:
                    narrow[_index(z, y, column, tile)] = label
                else:
                    wide[_index(z, y, column, tile)] = label
