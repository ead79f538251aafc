"""The kernel that joins a block's runs into pieces, and paints runs, for numba.

A run is a stretch of a row. It is given by its first voxel's index in the block, and its length.
"""

from __future__ import annotations

from typing import Any

from numba import int64, njit, uint8, uint16, uint32, uint64

from chunkplan._kernels.cpu.jit import pointer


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


def run(table: Any, count: Any, itemsize: Any, _: Any) -> Any:
    """Paint runs into voxels of `itemsize` bytes or, if that is 0, join them."""
    words = pointer(table, int64)
    if itemsize == 0:
        _join(words, count)
    elif itemsize == 1:
        _paint_as(pointer(words[3], uint8), words, count)
    elif itemsize == 2:
        _paint_as(pointer(words[3], uint16), words, count)
    elif itemsize == 4:
        _paint_as(pointer(words[3], uint32), words, count)
    else:
        _paint_as(pointer(words[3], uint64), words, count)
