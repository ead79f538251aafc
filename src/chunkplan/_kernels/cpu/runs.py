"""The kernel that finds a block's runs, joins them, paints them and reads under them, for numba.

A run is a stretch of a row. It is given by its first voxel's index in the block, and its length.
"""

from __future__ import annotations

from typing import Any

from numba import int64, njit, uint8, uint16, uint32, uint64

from chunkplan._kernels.cpu.jit import equal_bytes, pointer
from chunkplan._kernels.runs import BACKGROUND, EVERYTHING, FIND, FOREGROUND, JOIN, PAINT


@njit(inline="always")
def _bits(address: Any, itemsize: Any) -> Any:
    if itemsize == 1:
        return uint64(pointer(address, uint8)[0])
    if itemsize == 2:
        return uint64(pointer(address, uint16)[0])
    if itemsize == 4:
        return uint64(pointer(address, uint32)[0])
    return pointer(address, uint64)[0]


@njit(inline="always")
def _past_equal_bytes(at: Any, end: Any, word: Any) -> Any:
    """Return the first address that differs from a repeated word, or one of the last few."""
    is_long = end - at >= 32
    while is_long and at < end:
        # The last step may go over some bytes again.
        at = min(at, end - 32)
        equal = equal_bytes(at, word)
        if equal < 32:
            return at + equal
        at += 32
    return at


@njit
def _find(words: Any, room: Any, itemsize: Any) -> Any:
    """List as many of a block's runs as there is `room` for, and count all."""
    starts = pointer(words[0], int64)
    lengths = pointer(words[1], int64)
    values = pointer(words[2], uint64)
    height = words[5]
    width = words[6]
    step = words[9]
    wanted = words[10]
    is_binary = (wanted == FOREGROUND) | (wanted == BACKGROUND)
    # Times this, a voxel fills a word.
    spread = uint64(0)
    for place in range(0, 64, 8 * itemsize):
        spread |= uint64(1) << uint64(place)
    shift = (itemsize > 1) + (itemsize > 2) + (itemsize > 4)
    count = 0
    for row in range(words[4] * height):
        first = words[3] + row // height * words[7] + row % height * words[8]
        x = 0
        last_stop = -1
        while x < width:
            start = x
            value = _bits(first + x * step, itemsize)
            x += 1
            if step == itemsize:
                at = _past_equal_bytes(first + x * step, first + width * step, value * spread)
                x = (at - first) >> shift
            while x < width and _bits(first + x * step, itemsize) == value:
                x += 1
            if wanted != EVERYTHING and (value == 0) != (wanted == BACKGROUND):
                continue
            if is_binary and start == last_stop:
                count -= 1
            elif count < room:
                starts[count] = row * width + start
                values[count] = uint64(1) if is_binary else value
            if count < room:
                lengths[count] = row * width + x - starts[count]
            count += 1
            last_stop = x
    words[11] = count


@njit(inline="always")
def _read_as(out: Any, words: Any, count: Any, scalar: Any) -> Any:
    """Copy the voxels under runs into one row."""
    starts = pointer(words[0], int64)
    lengths = pointer(words[1], int64)
    height = words[5]
    width = words[6]
    done = 0
    row = 0
    z = 0
    for run in range(count):
        while starts[run] >= (row + 1) * width:
            row += 1
            z += row >= (z + 1) * height
        first = words[3] + z * words[7] + (row - z * height) * words[8]
        first += (starts[run] - row * width) * words[9]
        for x in range(lengths[run]):
            out[done + x] = pointer(first + x * words[9], scalar)[0]
        done += lengths[run]


@njit(inline="always")
def _root(parents: Any, run: Any) -> Any:
    while parents[run] != run:
        parents[run] = parents[parents[run]]
        run = parents[run]
    return run


@njit
def _join_rows(runs: Any, rows: Any, row: Any, before: Any, width: Any, slack: Any) -> Any:
    """Join a row's runs to those of an earlier row that overlap them, or are `slack` away."""
    starts, lengths, values, parents = runs
    shift = (row - before) * width
    first = rows[before]
    last = rows[before + 1]
    for run in range(rows[row], rows[row + 1]):
        start = starts[run] - shift
        while first < last and starts[first] + lengths[first] + slack <= start:
            first += 1
        other = first
        while other < last and starts[other] < start + lengths[run] + slack:
            if values[other] == values[run]:
                one = _root(parents, run)
                two = _root(parents, other)
                parents[max(one, two)] = min(one, two)
            other += 1


@njit
def _join(words: Any, count: Any) -> Any:
    """Number each run's piece, from 0 in C order, and list each piece's first run."""
    starts = pointer(words[0], int64)
    parents = pointer(words[3], int64)
    runs = (starts, pointer(words[1], int64), pointer(words[2], int64), parents)
    firsts = pointer(words[4], int64)
    rows = pointer(words[5], int64)
    depth = words[6]
    height = words[7]
    width = words[8]
    connectivity = words[9]
    run = 0
    for row in range(depth * height + 1):
        rows[row] = run
        while run < count and starts[run] < (row + 1) * width:
            parents[run] = run
            run += 1
    for z in range(depth):
        for y in range(height):
            row = z * height + y
            if rows[row] == rows[row + 1]:
                continue
            for dz, dy in ((0, -1), (-1, 0), (-1, -1), (-1, 1)):
                steps = abs(dz) + abs(dy)
                if steps <= connectivity and z + dz >= 0 and 0 <= y + dy < height:
                    slack = int64(steps < connectivity)
                    _join_rows(runs, rows, row, row + dz * height + dy, width, slack)
    # A parent comes before its children, and so has its number by their turn.
    pieces = 0
    for run in range(count):
        if parents[run] == run:
            firsts[pieces] = run
            parents[run] = pieces
            pieces += 1
        else:
            parents[run] = parents[parents[run]]
    words[10] = pieces


@njit(inline="always")
def _paint_as(out: Any, words: Any, count: Any) -> Any:
    starts = pointer(words[0], int64)
    lengths = pointer(words[1], int64)
    values = pointer(words[2], uint64)
    done = 0
    for run in range(count):
        start = starts[run]
        value = values[run]
        for voxel in range(done, start):
            out[voxel] = 0
        done = start + lengths[run]
        for voxel in range(start, done):
            out[voxel] = value
    for voxel in range(done, words[4]):
        out[voxel] = 0


@njit(inline="always")
def _copy_as(words: Any, count: Any, task: Any, scalar: Any) -> Any:
    if task == PAINT:
        _paint_as(pointer(words[3], scalar), words, count)
    else:
        _read_as(pointer(words[2], scalar), words, count, scalar)


def run(table: Any, task: Any, count: Any, itemsize: Any) -> Any:
    words = pointer(table, int64)
    if task == FIND:
        _find(words, count, itemsize)
    elif task == JOIN:
        _join(words, count)
    elif itemsize == 1:
        _copy_as(words, count, task, uint8)
    elif itemsize == 2:
        _copy_as(words, count, task, uint16)
    elif itemsize == 4:
        _copy_as(words, count, task, uint32)
    else:
        _copy_as(words, count, task, uint64)
