"""The block matching kernel, for numba. `matching.py` describes its table and what it gives.

A window and its search region are copied to scratch memory, centred, with rows padded by zeros to
whole vectors. Products are then summed for 3 × 3 shifts at once, which takes six loads for nine
multiplications.
"""

from __future__ import annotations

import math
from typing import Any

from numba import float32, float64, njit

from chunkplan._kernels import matching as m
from chunkplan._kernels.cpu.intrinsics import (
    lanes_between,
    load,
    ops,
    pointer,
    spread,
    store,
    vectors,
    word,
)

_LANES = 8
_V = vectors(_LANES)


@njit(inline="always")
def _padded(width: Any) -> Any:
    return (width + _LANES - 1) // _LANES * _LANES


@njit(inline="always")
def _all(value: Any) -> Any:
    return spread(float32(value), _V.float32)


@njit
def _folded(vector: Any, spare: Any) -> Any:
    """Its lanes' sum, least and greatest."""
    store(spare, 0, vector, _LANES)
    lanes = pointer(spare, float32)
    total = 0.0
    least = lanes[0]
    most = lanes[0]
    for i in range(_LANES):
        total = total + lanes[i]
        least = min(least, lanes[i])
        most = max(most, lanes[i])
    return total, least, most


@njit(inline="always")
def _usable(first: Any, offset: Any, left: Any) -> Any:
    """A vector, and which of its lanes are finite and among the `left` that the row still has."""
    values = load(first, offset, _V.float32)
    is_finite = ops.eq_(ops.sub_(values, values), _all(0))
    return values, ops.and_(is_finite, lanes_between(0, left, _V.bool))


@njit
def _copy(source: Any, strides: Any, shape: Any, target: Any, plane: Any, spare: Any) -> Any:
    """Centre and scale a patch. Returns the sum of the copy and of its squares."""
    depth, height, width = shape
    zero = total = count = _all(0)
    low = _all(math.inf)
    high = _all(-math.inf)
    for z in range(depth):
        for y in range(height):
            for x in range(0, width, _LANES):
                values, is_in = _usable(source, z * strides[0] + y * strides[1] + x, width - x)
                total = ops.add_(total, ops.select_(is_in, values, zero))
                count = ops.add_(count, ops.select_(is_in, _all(1), zero))
                low = ops.min_(low, ops.select_(is_in, values, _all(math.inf)))
                high = ops.max_(high, ops.select_(is_in, values, _all(-math.inf)))
    mean = float32(_folded(total, spare)[0] / max(_folded(count, spare)[0], 1.0))
    span = _folded(high, spare)[2] - _folded(low, spare)[1]
    if not (m.MIN_RANGE < span < math.inf and abs(mean) < math.inf):
        return 0.0, 0.0
    means = _all(mean)
    scales = _all(1 / span)
    plain = 0.0
    squares = 0.0
    for z in range(depth):
        total = energy = zero
        for y in range(height):
            for x in range(0, width, _LANES):
                values, is_in = _usable(source, z * strides[0] + y * strides[1] + x, width - x)
                values = ops.select_(is_in, ops.mul_(ops.sub_(values, means), scales), zero)
                store(target, z * plane + y * _padded(width) + x, values, _LANES)
                total = ops.add_(total, values)
                energy = ops.fma_(values, values, energy)
        plain = plain + _folded(total, spare)[0]
        squares = squares + _folded(energy, spare)[0]
    return plain, squares


@njit
def _box_sums(region: Any, shape: Any, window: Any, sums: Any, work: Any) -> None:
    """Of the voxels and of their squares, in turn, under the window at every shift."""
    depth, height, width = shape
    pitch = _padded(width)
    voxels = pointer(region, float32)
    plane = height * pitch
    slab = pointer(work, float64)
    slab2 = pointer(work + 8 * plane, float64)
    line = pointer(work + 16 * plane, float64)
    line2 = pointer(work + 16 * plane + 8 * pitch, float64)
    for i in range(plane):
        slab[i] = slab2[i] = 0.0
    at = 0
    for z in range(depth):
        for i in range(plane):
            value = float64(voxels[z * plane + i])
            slab[i], slab2[i] = slab[i] + value, slab2[i] + value * value
        if z + 1 < window[0]:
            continue
        for i in range(pitch):
            line[i] = line2[i] = 0.0
        for y in range(height):
            for i in range(pitch):
                line[i], line2[i] = line[i] + slab[y * pitch + i], line2[i] + slab2[y * pitch + i]
            if y + 1 < window[1]:
                continue
            plain = squares = 0.0
            for x in range(width):
                plain = plain + line[x]
                squares = squares + line2[x]
                if x + 1 >= window[2]:
                    sums[at], sums[at + 1], at = plain, squares, at + 2
                    plain = plain - line[x + 1 - window[2]]
                    squares = squares - line2[x + 1 - window[2]]
            old = (y + 1 - window[1]) * pitch
            for i in range(pitch):
                line[i], line2[i] = line[i] - slab[old + i], line2[i] - slab2[old + i]
        for i in range(plane):
            value = float64(voxels[(z + 1 - window[0]) * plane + i])
            slab[i], slab2[i] = slab[i] - value, slab2[i] - value * value


@njit
def _products(template: Any, window: Any, corner: Any, strides: Any, spare: Any) -> None:
    """Leave in `spare` nine vectors, for the shifts of 0 to 2 along y and x from `corner`.

    The template has two rows of zeros before and after each plane.
    """
    pitch = _padded(window[2])
    a0 = a1 = a2 = b0 = b1 = b2 = c0 = c1 = c2 = _all(0)
    for z in range(window[0]):
        for x in range(0, pitch, _LANES):
            own = (z * (window[1] + 2) + 2) * pitch + x
            other = z * strides[0] + x
            b = c = _all(0)
            for _ in range(window[1] + 2):
                a = load(template, own, _V.float32)
                values = load(corner, other, _V.float32)
                a0 = ops.fma_(a, values, a0)
                b0 = ops.fma_(b, values, b0)
                c0 = ops.fma_(c, values, c0)
                values = load(corner, other + 1, _V.float32)
                a1 = ops.fma_(a, values, a1)
                b1 = ops.fma_(b, values, b1)
                c1 = ops.fma_(c, values, c1)
                values = load(corner, other + 2, _V.float32)
                a2 = ops.fma_(a, values, a2)
                b2 = ops.fma_(b, values, b2)
                c2 = ops.fma_(c, values, c2)
                b, c, own, other = a, b, own + pitch, other + strides[1]
    for i, each in enumerate((a0, a1, a2, b0, b1, b2, c0, c1, c2)):
        store(spare, i * _LANES, each, _LANES)


@njit(inline="always")
def _spread(plain: Any, squares: Any, voxels: Any) -> Any:
    variation = squares - plain * plain / voxels
    return variation if variation > m.FLAT_SHARE * squares + m.FLAT_FLOOR * voxels else 0.0


@njit
def _correlation(spare: Any, tile: Any, own: Any, sums: Any, at: Any, voxels: Any) -> Any:
    lanes = pointer(spare + 4 * _LANES * tile, float32)
    products = 0.0
    for i in range(_LANES // 2):
        products += lanes[i] + lanes[i + _LANES // 2]
    both = _spread(own[0], own[1], voxels) * _spread(sums[2 * at], sums[2 * at + 1], voxels)
    return (products - own[0] * sums[2 * at] / voxels) / math.sqrt(both) if both > 0 else 0.0


@njit
def _match(table: Any, fixed: Any, moving: Any, scratch: Any, found: Any) -> None:
    window = word(table, m.WINDOW), word(table, m.WINDOW + 1), word(table, m.WINDOW + 2)
    rz = word(table, m.SEARCH)
    ry = word(table, m.SEARCH + 1)
    rx = word(table, m.SEARCH + 2)
    mz = word(table, m.MARGIN)
    my = word(table, m.MARGIN + 1)
    mx = word(table, m.MARGIN + 2)
    shape = window[0] + 2 * mz, window[1] + 2 * my, window[2] + 2 * mx
    spare = word(scratch, 0)
    template = word(scratch, 1)
    region = word(scratch, 2)
    sums = pointer(word(scratch, 3), float64)
    voxels = float64(window[0] * window[1] * window[2])
    pitch = _padded(window[2])
    strides = (shape[1] * _padded(shape[2]), _padded(shape[2]))
    inside = template + 8 * pitch
    plane = (window[1] + 2) * pitch
    own = _copy(fixed, _strides(table, m.FIXED_SHAPE), window, inside, plane, spare)
    if own[1] == 0:
        return
    if _copy(moving, _strides(table, m.MOVING_SHAPE), shape, region, strides[0], spare)[1] == 0:
        return
    _box_sums(region, shape, window, sums, word(scratch, 4))
    best = 0.0
    bz = 0
    by = 0
    bx = 0
    for z in range(mz - rz, mz + rz + 1):
        for top in range(my - ry, my + ry + 1, 3):
            for left in range(mx - rx, mx + rx + 1, 3):
                corner = region + 4 * (z * strides[0] + top * strides[1] + left)
                _products(template, window, corner, strides, spare)
                for y in range(top, min(top + 3, my + ry + 1)):
                    for x in range(left, min(left + 3, mx + rx + 1)):
                        at = (z * (2 * my + 1) + y) * (2 * mx + 1) + x
                        score = _correlation(spare, 3 * (y - top) + x - left, own, sums, at, voxels)
                        score -= m.NEARNESS * ((z - mz) ** 2 + (y - my) ** 2 + (x - mx) ** 2)
                        if score > best:
                            best = score
                            bz = z
                            by = y
                            bx = x
    if best == 0:
        return
    found[m.SHIFT] = bz - mz
    found[m.SHIFT + 1] = by - my
    found[m.SHIFT + 2] = bx - mx
    sz = mz - rz
    sy = my - ry
    sx = mx - rx
    for words in (m.AROUND, m.OWN):
        if words == m.OWN:
            at_best = region + 4 * (bz * strides[0] + by * strides[1] + bx)
            own = _copy(at_best, strides, window, inside, plane, spare)
        for k in range(-sz, sz + 1):
            corner = region + 4 * ((bz + k) * strides[0] + (by - sy) * strides[1] + bx - sx)
            _products(template, window, corner, strides, spare)
            for j in range(-sy, sy + 1):
                for i in range(-sx, sx + 1):
                    at = ((bz + k) * (2 * my + 1) + by + j) * (2 * mx + 1) + bx + i
                    score = _correlation(spare, 3 * (j + sy) + i + sx, own, sums, at, voxels)
                    found[words + 9 * k + 3 * j + i + 13] = score


@njit(inline="always")
def _strides(table: Any, shape: Any) -> Any:
    return word(table, shape + 1) * word(table, shape + 2), word(table, shape + 2)


@njit(inline="always")
def _corner(table: Any, shape: Any, block: Any, z: Any, y: Any, x: Any) -> Any:
    plane, row = _strides(table, shape)
    z = block * word(table, shape) + z * word(table, m.STRIDE)
    return 4 * (z * plane + y * word(table, m.STRIDE + 1) * row + x * word(table, m.STRIDE + 2))


def run(table: int, addresses: int, first: int, last: int) -> None:
    """Match the windows from `first` up to `last`.

    At `addresses` are those of the fixed and the moving blocks, of the zeroed results, and then
    of five zeroed pieces of scratch memory.
    """
    depth = word(table, m.NODES)
    height = word(table, m.NODES + 1)
    width = word(table, m.NODES + 2)
    for number in range(first, last):
        x = number % width
        y = number // width % height
        z = number // (width * height) % depth
        block = number // (width * height * depth)
        fixed = word(addresses, 0) + _corner(table, m.FIXED_SHAPE, block, z, y, x)
        moving = word(addresses, 1) + _corner(table, m.MOVING_SHAPE, block, z, y, x)
        found = pointer(word(addresses, 2) + 4 * number * m.FOUND_WORDS, float32)
        _match(table, fixed, moving, addresses + 24, found)
