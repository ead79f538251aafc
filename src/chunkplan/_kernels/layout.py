"""Lay a program out for one shape of batch: the shapes of its buffers, and a frame per pass.

A pass goes over planes, rows and columns. Its frame is one int64 array with all that varies
between launches but the buffers' addresses: sizes, strides, parameter values and tables. So one
kernel serves every shape, axis, number of axes and value.
"""

from __future__ import annotations

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from chunkplan._grid import Shape
from chunkplan._kernels.program import Pass, Program
from chunkplan._kernels.template import Template

PLANES, ROWS, COLUMNS, ORIGINS = range(4)
"""The first words of a frame. `ORIGINS` says where a (plane, array) table of offsets starts."""
BUFFER, ROW_STRIDE, COLUMN_STRIDE, DIRECTIONS = range(4)
"""The words of each array, the target first. Offsets and strides count voxels."""

# Shorter rows are joined to the next axis where they can be, to fill the CPU's vectors.
_LEAST_COLUMNS = 64


def word_positions(template: Template) -> tuple[list[int], int]:
    """Where each array's words start in a frame, and where the slots' words do."""
    starts = [ORIGINS + 1]
    for directions in (0, *(operand.directions for operand in template.operands)):
        starts.append(starts[-1] + DIRECTIONS + directions)
    return starts[:-1], starts[-1]


@dataclass(frozen=True)
class Sweep:
    """Passes that take turns plane by plane, so that what they hand on stays in the cache."""

    numbers: range
    frames: tuple[NDArray[np.int64], ...]
    shapes: tuple[Shape, ...]
    """Of the buffer that each pass writes."""


class _Array(NamedTuple):
    buffer: int
    origin: int
    strides: Shape
    """From one of the pass's voxels to the next, on each axis."""
    directions: Shape


def lay_out(program: Program, given: Shape, *, interleaves: bool) -> list[Sweep]:
    """`given` is the first input's shape. Here the batch axis comes first in every shape."""
    batch = (given[0], *program.result_shape(given[1:]))
    plane_axes = _plane_axes(program, batch)
    runs = _runs(program, plane_axes) if interleaves else _alone(program)
    return [_sweep(program, run, batch, plane_axes if len(run) > 1 else None) for run in runs]


def _plane_axes(program: Program, batch: Shape) -> int:
    """How many leading axes, the batch's included, are outside a plane."""
    column = len(batch) - 1
    while column and math.prod(batch[column:]) < _LEAST_COLUMNS:
        if program.halo[column - 1] or max(program.factors) > 1:
            break
        column -= 1
    return max(column - 1, 0)


def _alone(program: Program) -> Iterator[range]:
    return (range(number, number + 1) for number in range(len(program.passes)))


def _runs(program: Program, plane_axes: int) -> Iterator[range]:
    across, start = slice(max(plane_axes - 1, 0)), 0
    for number, each in enumerate(program.passes):
        first, own = program.inputs + start, program.inputs + number
        has_same_planes = program.margins[own][across] == program.margins[first][across]
        looks_outside = any(
            buffer >= first
            and (buffer in program.padded or any(axis + 1 < plane_axes for axis in read.axes))
            for buffer, read in zip(each.buffers, each.reads, strict=True)
        )
        if number > start and (looks_outside or not has_same_planes):
            yield range(start, number)
            start = number
    if program.passes:
        yield range(start, len(program.passes))


def _sweep(program: Program, run: range, batch: Shape, plane_axes: int | None) -> Sweep:
    shapes = [(batch[0], *program.shape_of(b, batch[1:])) for b in range(len(program.dtypes))]
    stored = list(shapes)
    targets = range(program.inputs + run.start, program.inputs + run.stop)
    for target in targets:
        if plane_axes is not None and program.last_readers.get(target, -1) in run:
            stored[target] = (1,) * plane_axes + shapes[target][plane_axes:]
    if program.bins:
        stored[-1] = (batch[0], program.bins)
    frames = []
    for target in targets:
        each = program.passes[target - program.inputs]
        arrays = [_array(program, target, target, (), stored)]
        for buffer, read in zip(each.buffers, each.reads, strict=True):
            arrays.append(_array(program, target, buffer, read.axes, stored))
        frames.append(_frame(each, shapes[target], arrays, plane_axes))
    return Sweep(run, tuple(frames), tuple(stored[target] for target in targets))


def _array(
    program: Program, target: int, buffer: int, axes: Shape, stored: Sequence[Shape]
) -> _Array:
    shape, ndim = stored[buffer], len(program.factors)
    if program.bins and buffer == len(stored) - 1:
        return _Array(buffer, 0, (program.bins, *[0] * ndim), ())
    # An axis of one voxel has no stride, so a buffer of one plane serves every plane.
    own = [math.prod(shape[axis + 1 :]) * (side > 1) for axis, side in enumerate(shape)]
    strides = [own[0], *map(int.__mul__, own[1:], (1,) * ndim if buffer else program.factors)]
    spare = map(int.__sub__, program.margins[buffer], program.margins[target])
    origin = sum(map(int.__mul__, spare, strides[1:]))
    return _Array(buffer, origin, tuple(strides), tuple(own[axis + 1] for axis in axes))


def _frame(
    each: Pass, extent: Shape, arrays: Sequence[_Array], plane_axes: int | None
) -> NDArray[np.int64]:
    axes = [(side, tuple(a.strides[axis] for a in arrays)) for axis, side in enumerate(extent)]
    if plane_axes is None:
        *planes, row, column = _joined(axes, each.template)
    else:
        planes, (row, column) = axes[:plane_axes], _joined(axes[plane_axes:], each.template)
    origins = np.array([[a.origin for a in arrays]], np.int64)
    for side, strides in planes:
        origins = (origins[:, None] + np.outer(np.arange(side), strides)).reshape(-1, len(arrays))
    words = [len(origins), row[0], column[0], 0]
    for i, a in enumerate(arrays):
        words += [a.buffer, row[1][i], column[1][i], *a.directions]
    slots, tables = [], []
    end = len(words) + len(each.values)
    for slot, value in zip(each.template.slots, each.values, strict=True):
        with np.errstate(over="ignore"):
            packed = _packed(np.asarray(value, slot.dtype))
        slots.append(np.array([end]) if slot.is_table else packed)
        if slot.is_table:
            tables.append(packed)
            end += len(packed)
    words[ORIGINS] = end
    return np.concatenate([words, *slots, *tables, origins.reshape(-1)], dtype=np.int64)


def _joined(axes: list[tuple[int, Shape]], template: Template) -> list[tuple[int, Shape]]:
    """At least two axes, with neighbours joined wherever every array runs on unbroken."""
    # Kernels take columns to be adjacent, except in a strided operand and in a reduction's bins.
    steps = (int(template.root.op != "accumulate"), *[1] * len(template.operands))
    length, strides = axes[-1]
    joined = [(length, strides if length > 1 else steps)]
    for side, strides in reversed(axes[:-1]):
        length, inner = joined[0]
        if strides == tuple(length * stride for stride in inner):
            joined[0] = (side * length, inner)
        elif side > 1:
            joined.insert(0, (side, strides))
    return joined if len(joined) > 1 else [(1, joined[0][1]), *joined]


def _packed(values: NDArray[np.generic]) -> NDArray[np.int64]:
    raw = values.tobytes()
    return np.frombuffer(raw.ljust(-(-len(raw) // 8) * 8, b"\0"), np.int64)
