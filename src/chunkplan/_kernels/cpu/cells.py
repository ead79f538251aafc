"""The kernel that draws ``synthetic://cells``, for numba.

Space is laid with bricks, each of which may hold the centre of one nucleus, and a slow wave sets
how many do. Every voxel is a function of its position alone, so chunks agree wherever they are cut.
"""

from __future__ import annotations

import math
from typing import Any

from numba import float32, int32, int64, njit, uint8, uint32

from chunkplan._kernels.cpu.jit import pointer

_BRICK_Z = 30
_BRICK_Y = 36
_BRICK_X = 36
# No nucleus reaches further than this from its centre in y or x.
_REACH = 19
_BACKGROUND = 10.0
# From this factor on, a nucleus is smaller than a voxel and only their density shows.
_HAZE_FACTOR = 16


@njit(inline="always")
def _mix(value: Any) -> Any:
    bits = uint32(value)
    bits = uint32((bits ^ (bits >> uint32(16))) * uint32(0x7FEB352D))
    bits = uint32((bits ^ (bits >> uint32(15))) * uint32(0x846CA68B))
    return uint32(bits ^ (bits >> uint32(16)))


@njit(inline="always")
def _hash(a: Any, b: Any, c: Any) -> Any:
    return _mix(_mix(_mix(a) + uint32(b)) + uint32(c))


@njit(inline="always")
def _unit(bits: Any, byte: Any) -> Any:
    return ((bits >> uint32(8 * byte)) & uint32(255)) / 255.0


@njit
def _density(z: Any, y: Any, x: Any) -> Any:
    folds = math.sin(x / 610 + 2 * math.sin(y / 930 + z / 1300)) + math.sin(y / 470 + x / 2100)
    return min(0.97, max(0.12, 0.68 + 0.3 * folds))


@njit
def _draw_nucleus(plane: Any, z: Any, window: Any, factor: Any, corner: Any, bits: Any) -> Any:
    y0, x0, height, width = window
    sizes = _mix(bits + uint32(1))
    places = _mix(bits + uint32(2))
    rz = 10 + 4 * _unit(sizes, 0)
    ry = 9 + 5 * _unit(sizes, 1)
    rx = 9 + 5 * _unit(sizes, 2)
    cz = corner[0] + rz + (_BRICK_Z - 2 * rz) * _unit(places, 0)
    depth = ((z - cz) / rz) ** 2
    if depth >= 1:
        return
    lean = 0.6 * _unit(places, 3) - 0.3
    cy = corner[1] + _BRICK_Y * (0.08 + 0.84 * _unit(places, 1))
    cx = corner[2] + _BRICK_X * (0.2 + 0.6 * _unit(places, 2))
    bright = 130 + 85 * _unit(sizes, 3)
    spot_y = cy + ry * (_unit(bits, 1) - 0.5)
    spot_x = cx + rx * (_unit(bits, 2) - 0.5)
    first = math.ceil((cy - ry) / factor)
    last = math.floor((cy + ry) / factor)
    for row in range(max(first, y0), min(last + 1, y0 + height)):
        y = row * factor
        inside = 1 - depth - ((y - cy) / ry) ** 2
        if inside <= 0:
            continue
        middle = cx + lean * (y - cy)
        half = rx * math.sqrt(inside)
        left = math.ceil((middle - half) / factor)
        right = math.floor((middle + half) / factor)
        flatness = 1 / (rx * rx)
        off_spot = (y - spot_y) ** 2 + (z - cz) ** 2 / 4
        for column in range(max(left, x0), min(right + 1, x0 + width)):
            x = column * factor
            rim = min(1.0, max(0.0, 3.5 * (inside - (x - middle) ** 2 * flatness)))
            nucleolus = max(0.0, 0.55 - 0.04 * (off_spot + (x - spot_x) ** 2))
            value = _BACKGROUND + bright * rim * (1 - nucleolus)
            at = (row - y0) * width + column - x0
            plane[at] = uint8(max(plane[at], value))


def run(voxels: int, place: int, factor: int, seed: int) -> None:
    """Fill a box of the level `factor` times coarser. At `place` are its shape and its start."""
    box = pointer(place, int64)
    depth = box[0]
    height = box[1]
    width = box[2]
    z0 = box[3]
    y0 = box[4]
    x0 = box[5]
    for k in range(depth):
        first = voxels + k * height * width
        z = (z0 + k) * factor
        plane = pointer(first, uint8)
        for i in range(height * width):
            plane[i] = uint8(_BACKGROUND)
        if factor >= _HAZE_FACTOR:
            for j in range(height):
                for i in range(width):
                    haze = 45 * _density(z, (y0 + j) * factor, (x0 + i) * factor)
                    plane[j * width + i] = uint8(_BACKGROUND + haze)
        else:
            top = (y0 * factor - _REACH) // _BRICK_Y
            bottom = ((y0 + height) * factor + _REACH) // _BRICK_Y
            for by in range(top, bottom + 1):
                # Courses are shifted along x and columns along z, so that no lattice shows.
                shift = _hash(seed, by, 0) % _BRICK_X
                left = (x0 * factor + shift - _REACH) // _BRICK_X
                right = ((x0 + width) * factor + shift + _REACH) // _BRICK_X
                for bx in range(left, right + 1):
                    column = _hash(seed + 1, by, bx)
                    lift = column % _BRICK_Z
                    bz = (z + lift) // _BRICK_Z
                    corner = (bz * _BRICK_Z - lift, by * _BRICK_Y, bx * _BRICK_X - shift)
                    bits = _mix(column + uint32(bz))
                    if _unit(bits, 0) < _density(corner[0], corner[1], corner[2]):
                        _draw_nucleus(plane, z, (y0, x0, height, width), factor, corner, bits)
        for j in range(height):
            row = pointer(first + j * width, uint8)
            start = _hash(seed + 2 + factor, z0 + k, y0 + j) + uint32(x0)
            for i in range(width):
                noise = _mix(start + uint32(i))
                both = int32(noise & uint32(255)) + int32(noise >> uint32(24))
                value = float32(row[i])
                # Noise grows with the signal, as shot noise does.
                spread = float32(0.035) + float32(0.0007) * value
                noisy = value + float32(int32(both - 255)) * spread
                row[i] = uint8(int32(min(float32(255), max(float32(0), noisy))))
