"""The block matching kernel, for numba. `matching.py` describes its table and what it gives.

A window and its search region are copied to scratch memory, centred, with rows padded by zeros to
whole vectors. Products are then summed for 3 × 3 shifts at once, which takes six loads for nine
multiplications.
"""

from __future__ import annotations

import math
from typing import Any

from numba import float32, float64, int64, njit

from chunkplan._kernels import matching
from chunkplan._kernels.cpu import jit
from chunkplan._kernels.cpu.jit import LANES, fma, load, pointer, store


def run(table_address: int, addresses: int, first: int, last: int) -> None:
    """Match the windows from `first` up to `last`.

    At `addresses` are those of the fixed and the moving blocks, of the zeroed results, and then
    of five zeroed pieces of scratch memory.
    """
    table = pointer(table_address, int64)
    arrays = pointer(addresses, int64)
    depth, height, width = _zyx(table, matching.NODES)
    for number in range(first, last):
        node = (number // (width * height) % depth, number // width % height, number % width)
        block = number // (width * height * depth)
        fixed = arrays[0] + _corner(table, matching.FIXED_SHAPE, block, node)
        moving = arrays[1] + _corner(table, matching.MOVING_SHAPE, block, node)
        found = pointer(arrays[2] + 4 * number * matching.FOUND_WORDS, float32)
        _match(table, fixed, moving, pointer(addresses + 24, int64), found)


@njit
def _match(table: Any, fixed: Any, moving: Any, scratch: Any, found: Any) -> None:
    """Search one window, and then score the shifts around the best."""
    window = _zyx(table, matching.WINDOW)
    rz, ry, rx = _zyx(table, matching.SEARCH)
    mz, my, mx = _zyx(table, matching.MARGIN)
    shape = window[0] + 2 * mz, window[1] + 2 * my, window[2] + 2 * mx
    spare = scratch[0]
    template = scratch[1]
    region = scratch[2]
    sums = pointer(scratch[3], float64)
    voxels = float64(window[0] * window[1] * window[2])
    pitch = _padded(window[2])
    strides = (shape[1] * _padded(shape[2]), _padded(shape[2]))
    inside = template + 8 * pitch
    plane = (window[1] + 2) * pitch
    own = _copy(fixed, _strides(table, matching.FIXED_SHAPE), window, inside, plane, spare)
    if own[1] == 0:
        return
    other = _copy(moving, _strides(table, matching.MOVING_SHAPE), shape, region, strides[0], spare)
    if other[1] == 0:
        return
    _box_sums(region, shape, window, sums, scratch[4])
    best = 0.0
    best_shift = (0, 0, 0)
    for z in range(mz - rz, mz + rz + 1):
        for top in range(my - ry, my + ry + 1, 3):
            for left in range(mx - rx, mx + rx + 1, 3):
                corner = region + 4 * (z * strides[0] + top * strides[1] + left)
                _products(template, window, corner, strides, spare)
                for y in range(top, min(top + 3, my + ry + 1)):
                    for x in range(left, min(left + 3, mx + rx + 1)):
                        at = (z * (2 * my + 1) + y) * (2 * mx + 1) + x
                        score = _correlation(spare, 3 * (y - top) + x - left, own, sums, at, voxels)
                        score -= matching.NEARNESS * ((z - mz) ** 2 + (y - my) ** 2 + (x - mx) ** 2)
                        if score > best:
                            best = score
                            best_shift = (z, y, x)
    if best == 0:
        return
    bz, by, bx = best_shift
    found[matching.SHIFT] = bz - mz
    found[matching.SHIFT + 1] = by - my
    found[matching.SHIFT + 2] = bx - mx
    sz = mz - rz
    sy = my - ry
    sx = mx - rx
    for words in (matching.AROUND, matching.OWN):
        if words == matching.OWN:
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
def _zyx(table: Any, entry: Any) -> Any:
    return table[entry], table[entry + 1], table[entry + 2]


@njit(inline="always")
def _strides(table: Any, shape: Any) -> Any:
    return table[shape + 1] * table[shape + 2], table[shape + 2]


@njit(inline="always")
def _corner(table: Any, shape: Any, block: Any, node: Any) -> Any:
    """Return the byte at which a node's window starts, in a batch of blocks of that shape."""
    plane, row = _strides(table, shape)
    steps = _zyx(table, matching.STRIDE)
    z = block * table[shape] + node[0] * steps[0]
    return 4 * (z * plane + node[1] * steps[1] * row + node[2] * steps[2])


@njit(inline="always")
def _padded(width: Any) -> Any:
    return (width + LANES - 1) // LANES * LANES


@njit(inline="always")
def _all(value: Any) -> Any:
    return jit.splat(float32(value))


@njit
def _folded(vector: Any, spare: Any) -> Any:
    """Return the sum, the least and the greatest of a vector's lanes."""
    store(spare, 0, vector, LANES)
    lanes = pointer(spare, float32)
    total = 0.0
    least = lanes[0]
    most = lanes[0]
    for i in range(LANES):
        total += lanes[i]
        least = min(least, lanes[i])
        most = max(most, lanes[i])
    return total, least, most


@njit(inline="always")
def _usable(first: Any, offset: Any, left: Any) -> Any:
    """Load a vector, and mark the lanes that are finite and among the `left` of the row."""
    values = load(first, offset, float32)
    is_finite = jit.equal(values - values, _all(0))
    return (values, is_finite & jit.first_lanes(left))


@njit
def _copy(source: Any, strides: Any, shape: Any, target: Any, plane: Any, spare: Any) -> Any:
    """Copy a patch, centred and scaled, and return the sum of the copy and of its squares."""
    depth, height, width = shape
    zero = total = count = _all(0)
    low = _all(math.inf)
    high = _all(-math.inf)
    for z in range(depth):
        for y in range(height):
            for x in range(0, width, LANES):
                values, is_in = _usable(source, z * strides[0] + y * strides[1] + x, width - x)
                total += jit.select(is_in, values, zero)
                count += jit.select(is_in, _all(1), zero)
                low = jit.minimum(low, jit.select(is_in, values, _all(math.inf)))
                high = jit.maximum(high, jit.select(is_in, values, _all(-math.inf)))
    mean = float32(_folded(total, spare)[0] / max(_folded(count, spare)[0], 1.0))
    span = _folded(high, spare)[2] - _folded(low, spare)[1]
    if not (matching.MIN_RANGE < span < math.inf and abs(mean) < math.inf):
        return 0.0, 0.0
    means = _all(mean)
    scales = _all(1 / span)
    plain = 0.0
    squares = 0.0
    for z in range(depth):
        total = energy = zero
        for y in range(height):
            for x in range(0, width, LANES):
                values, is_in = _usable(source, z * strides[0] + y * strides[1] + x, width - x)
                values = jit.select(is_in, (values - means) * scales, zero)
                store(target, z * plane + y * _padded(width) + x, values, LANES)
                total += values
                energy = fma(values, values, energy)
        plain += _folded(total, spare)[0]
        squares += _folded(energy, spare)[0]
    return plain, squares


@njit
def _box_sums(region: Any, shape: Any, window: Any, sums: Any, work: Any) -> None:
    """Write the sum of the voxels under the window, and of their squares, for every shift."""
    depth, height, width = shape
    pitch = _padded(width)
    voxels = pointer(region, float32)
    plane = height * pitch
    slab = pointer(work, float64)
    slab_squares = pointer(work + 8 * plane, float64)
    line = pointer(work + 16 * plane, float64)
    line_squares = pointer(work + 16 * plane + 8 * pitch, float64)
    for i in range(plane):
        slab[i] = slab_squares[i] = 0.0
    at = 0
    for z in range(depth):
        for i in range(plane):
            value = float64(voxels[z * plane + i])
            slab[i] += value
            slab_squares[i] += value * value
        if z + 1 < window[0]:
            continue
        for i in range(pitch):
            line[i] = line_squares[i] = 0.0
        for y in range(height):
            for i in range(pitch):
                line[i] += slab[y * pitch + i]
                line_squares[i] += slab_squares[y * pitch + i]
            if y + 1 < window[1]:
                continue
            plain = squares = 0.0
            for x in range(width):
                plain += line[x]
                squares += line_squares[x]
                if x + 1 >= window[2]:
                    sums[at] = plain
                    sums[at + 1] = squares
                    at += 2
                    plain -= line[x + 1 - window[2]]
                    squares -= line_squares[x + 1 - window[2]]
            old = (y + 1 - window[1]) * pitch
            for i in range(pitch):
                line[i] -= slab[old + i]
                line_squares[i] -= slab_squares[old + i]
        for i in range(plane):
            value = float64(voxels[(z + 1 - window[0]) * plane + i])
            slab[i] -= value
            slab_squares[i] -= value * value


@njit
def _products(template: Any, window: Any, corner: Any, strides: Any, spare: Any) -> None:
    """Leave in `spare` nine vectors, for the shifts of 0 to 2 along y and x from `corner`.

    The template has two rows of zeros before and after each plane.
    """
    pitch = _padded(window[2])
    a0 = a1 = a2 = b0 = b1 = b2 = c0 = c1 = c2 = _all(0)
    for z in range(window[0]):
        for x in range(0, pitch, LANES):
            own = (z * (window[1] + 2) + 2) * pitch + x
            other = z * strides[0] + x
            b = c = _all(0)
            for _ in range(window[1] + 2):
                a = load(template, own, float32)
                values = load(corner, other, float32)
                a0 = fma(a, values, a0)
                b0 = fma(b, values, b0)
                c0 = fma(c, values, c0)
                values = load(corner, other + 1, float32)
                a1 = fma(a, values, a1)
                b1 = fma(b, values, b1)
                c1 = fma(c, values, c1)
                values = load(corner, other + 2, float32)
                a2 = fma(a, values, a2)
                b2 = fma(b, values, b2)
                c2 = fma(c, values, c2)
                c = b
                b = a
                own += pitch
                other += strides[1]
    for i, each in enumerate((a0, a1, a2, b0, b1, b2, c0, c1, c2)):
        store(spare, i * LANES, each, LANES)


@njit(inline="always")
def _spread(plain: Any, squares: Any, voxels: Any) -> Any:
    variation = squares - plain * plain / voxels
    is_varied = variation > matching.FLAT_SHARE * squares + matching.FLAT_FLOOR * voxels
    return variation if is_varied else 0.0


@njit
def _correlation(spare: Any, tile: Any, own: Any, sums: Any, at: Any, voxels: Any) -> Any:
    lanes = pointer(spare + 4 * LANES * tile, float32)
    products = 0.0
    for i in range(LANES // 2):
        products += lanes[i] + lanes[i + LANES // 2]
    both = _spread(own[0], own[1], voxels) * _spread(sums[2 * at], sums[2 * at + 1], voxels)
    return (products - own[0] * sums[2 * at] / voxels) / math.sqrt(both) if both > 0 else 0.0
