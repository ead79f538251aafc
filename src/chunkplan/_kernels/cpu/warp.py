"""The warp kernel, for numba. `warping.py` describes its table.

The field is interpolated along z and x once for each row of its nodes, which leaves each row of
voxels one step along y. An image block has a spare voxel at the end of each axis, so that all
eight neighbours can be loaded whatever their weights are.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import numba
import numpy as np
from numba import float64, int32, int64, njit

from chunkplan._kernels import warping
from chunkplan._kernels.cpu import jit
from chunkplan._kernels.cpu.jit import LANES, fma, load, pointer, store


def run_for(
    voxel_name: str, node_name: str, result_name: str, nearest: bool, is_plain: bool
) -> Callable[..., None]:
    """Return the kernel for the dtypes with these names. A plain warp has no affine."""
    voxel, node, result = (getattr(numba, name) for name in (voxel_name, node_name, result_name))
    voxel_bytes, node_bytes, result_bytes = (each.bitwidth // 8 for each in (voxel, node, result))
    real = numba.float32 if nearest else result
    is_whole = "int" in voxel_name

    @njit
    def mixed(a: Any, b: Any, weight: Any) -> Any:
        """Interpolate, but with no weight on it not even a NaN in `b` may show."""
        if is_whole:
            return _between(a, b, weight)
        return jit.select(jit.equal(weight, jit.splat(result(0))), a, _between(a, b, weight))

    @njit(inline="always")
    def along_x(row: Any, at: Any, weight: Any) -> Any:
        a = jit.gather(row, at, voxel)
        b = jit.gather(row + voxel_bytes, at, voxel)
        return mixed(jit.cast(a, result), jit.cast(b, result), weight)

    @njit
    def interpolate(target: Any, image: Any, strides: Any, found: Any, width: Any) -> None:
        for i in range(0, width, LANES):
            at = load(found[0], i, int32)
            t = load(found[3], i, real)
            u = load(found[1], i, real)
            v = load(found[2], i, real)
            values = mixed(along_x(image, at, t), along_x(image + strides[1], at, t), v)
            if strides[0]:
                far = image + strides[0]
                behind = mixed(along_x(far, at, t), along_x(far + strides[1], at, t), v)
                values = mixed(values, behind, u)
            store(target, i, values, width - i)

    @njit
    def pick(target: Any, image: Any, strides: Any, found: Any, width: Any) -> None:
        for i in range(0, width, LANES):
            store(target, i, jit.gather(image, load(found[0], i, int32), voxel), width - i)

    sample = pick if nearest else interpolate

    @njit
    def locate(table: Any, own: Any, row: Any, moves: Any, share: Any, found: Any) -> None:
        """Write each voxel's offset in the image, and its weight on each axis, to `found`."""
        z, y, xs = row
        width = int64(own[warping.SHAPE + 2])
        pitch = width + LANES
        shares = _all(share)
        lines = _all(table[warping.IMAGE_SHAPE + 1])
        columns = _all(table[warping.IMAGE_SHAPE + 2])
        for i in range(0, width, LANES):
            x = load(xs, i, float64)
            places = (
                _moved(_all(z), moves, i, shares, table[warping.GAINS]),
                _moved(_all(y), moves, pitch + i, shares, table[warping.GAINS + 1]),
                _moved(x, moves, 2 * pitch + i, shares, table[warping.GAINS + 2]),
            )
            a, u = _source(table, own, 0, places, nearest, is_plain)
            b, v = _source(table, own, 1, places, nearest, is_plain)
            c, t = _source(table, own, 2, places, nearest, is_plain)
            store(found[0], i, jit.cast(fma(fma(a, lines, b), columns, c), int32), LANES)
            if not nearest:
                store(found[1], i, jit.cast(u, real), LANES)
                store(found[2], i, jit.cast(v, real), LANES)
                store(found[3], i, jit.cast(t, real), LANES)

    def run(header: int, addresses: int, block: int, scratch: int) -> None:
        """Warp one block. At `addresses` are those of the results, the images and the fields.

        `scratch` has 13 zeroed float64 for each voxel of a row and for 8 voxels more.
        """
        arrays = pointer(addresses, int64)
        table = pointer(header, float64)
        own = pointer(header + 8 * (warping.HEADER_WORDS + block * warping.RECORD_WORDS), float64)
        depth = int64(table[warping.RESULT_SHAPE])
        height = int64(table[warping.RESULT_SHAPE + 1])
        row_bytes = int64(table[warping.RESULT_SHAPE + 2]) * result_bytes
        planes = table[warping.IMAGE_SHAPE]
        lines = table[warping.IMAGE_SHAPE + 1]
        columns = table[warping.IMAGE_SHAPE + 2]
        image = arrays[1] + block * int64(planes * lines * columns) * voxel_bytes
        is_deep = own[warping.IMAGE_STOP] > own[warping.IMAGE_START] + 1
        line_bytes = int64(columns) * voxel_bytes
        strides = (int64(lines) * line_bytes * is_deep, line_bytes * (lines > 1))
        field = pointer(arrays[2] + block * int64(table[warping.FIELD_BLOCK]) * node_bytes, node)
        width = int64(own[warping.SHAPE + 2])
        pitch = width + LANES
        befores = pointer(scratch, int64)
        shares = pointer(scratch + 8 * pitch, float64)
        xs = scratch + 16 * pitch
        rows = (scratch + 24 * pitch, scratch + 48 * pitch)
        at = scratch + 72 * pitch
        found = (at, at + 8 * pitch, at + 16 * pitch, at + 24 * pitch)
        is_dense = table[warping.FIELD_STRIDES + 2] == 1
        for i in range(width):
            pointer(xs, float64)[i] = own[warping.START + 2] + i
            befores[i], shares[i] = _node(table, own, 2, own[warping.START + 2] + i)
            is_dense &= befores[i] == i and shares[i] == 0
        along = (befores, shares, is_dense)
        across = int64(table[warping.FIELD_STRIDES + 1])
        for k in range(int64(own[warping.SHAPE])):
            z = own[warping.START] + k
            plane, z_share = _node(table, own, 0, z)
            first = plane * int64(table[warping.FIELD_STRIDES])
            has_low = -1
            has_high = -1
            for j in range(int64(own[warping.SHAPE + 1])):
                y = own[warping.START + 1] + j
                line, y_share = _node(table, own, 1, y)
                if line == has_high:
                    rows = (rows[1], rows[0])
                    has_low = line
                    has_high = -1
                if line != has_low:
                    has_low = line
                    _field_row(table, field, first + line * across, z_share, along, width, rows[0])
                if y_share > 0 and line + 1 != has_high:
                    has_high = line + 1
                    start = first + has_high * across
                    _field_row(table, field, start, z_share, along, width, rows[1])
                target = arrays[0] + ((block * depth + k) * height + j) * row_bytes
                locate(table, own, (z, y, xs), rows, y_share, found)
                sample(target, image, strides, found, width)

    return run


@njit(inline="always")
def _all(value: Any) -> Any:
    return jit.splat(float64(value))


@njit(inline="always")
def _displacement(value: Any) -> Any:
    return min(max(float64(value), -warping.FARTHEST), warping.FARTHEST) if value == value else 0.0


@njit
def _node(table: Any, own: Any, axis: Any, place: Any) -> Any:
    """Return the block's node at or before a voxel, and the share of the next node."""
    node = place * table[warping.NODES_PER_VOXEL + axis] + table[warping.FIRST_NODE + axis]
    inside = min(max(node, 0.0), table[warping.LAST_NODE + axis])
    below = np.floor(inside)
    return int64(below - own[warping.FIELD_START + axis]), inside - below


@njit
def _field_row(
    table: Any, field: Any, first: Any, z_share: Any, along: Any, width: Any, row: Any
) -> None:
    """Write each component under every voxel of a row, from the row of nodes at `first`."""
    befores, shares, is_dense = along
    down = int64(table[warping.FIELD_STRIDES]) * (z_share > 0)
    step = int64(table[warping.FIELD_STRIDES + 2])
    for axis in range(3):
        start = first + int64(table[warping.COMPONENTS + axis])
        target = pointer(row + 8 * axis * (width + LANES), float64)
        if is_dense and down == 0:
            for i in range(width):
                target[i] = _displacement(field[start + i])
            continue
        known = -1
        low = 0.0
        high = 0.0
        for i in range(width):
            # Past the last node that the block has, the share is zero.
            pair = 2 * befores[i] + (shares[i] > 0)
            if pair != known:
                known = pair
                at = start + befores[i] * step
                low = _displacement(field[at])
                low += z_share * (_displacement(field[at + down]) - low)
                at += step * (shares[i] > 0)
                high = _displacement(field[at])
                high += z_share * (_displacement(field[at + down]) - high)
            target[i] = low + shares[i] * (high - low)


@njit(inline="always")
def _between(a: Any, b: Any, weight: Any) -> Any:
    return a + weight * (b - a)


@njit
def _moved(place: Any, rows: Any, offset: Any, share: Any, gain: Any) -> Any:
    moves = _between(load(rows[0], offset, float64), load(rows[1], offset, float64), share)
    return place + moves * _all(gain)


@njit
def _source(table: Any, own: Any, axis: Any, places: Any, nearest: Any, is_plain: Any) -> Any:
    """Return the block's voxel at or before each position, and the weight of the next."""
    to = places[axis]
    line = warping.MATRIX + 3 * axis
    if not is_plain:
        to = places[0] * _all(table[line])
        to += places[1] * _all(table[line + 1])
        to += places[2] * _all(table[line + 2])
        to += _all(table[warping.SHIFT + axis])
    if nearest:
        to = jit.floor(to + _all(0.5))
    first = _all(own[warping.IMAGE_START + axis])
    # In this order a NaN, from the unused end of a vector, gives the first voxel.
    to = jit.minimum(jit.maximum(first, to), _all(own[warping.IMAGE_STOP + axis] - 1))
    below = jit.floor(to)
    return (below - first, to - below)
