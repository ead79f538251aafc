"""One voxel from each box of a grid of boxes. The program's `factors` give the grid."""

from __future__ import annotations

import functools
import math
from collections.abc import Sequence

import numpy as np

from chunkplan._grid import Shape
from chunkplan._kernels import loops
from chunkplan._kernels.algebra import TRUE, apply, cast, const, load, parameter, saturate, select
from chunkplan._kernels.arithmetic import exact_real_for, real_for
from chunkplan._kernels.image import Image, Read, combined, computed
from chunkplan._kernels.ir import FLOAT64, INT32, INT64, DType, Loop, Node
from chunkplan._kernels.loops import fold_box
from chunkplan._kernels.template import Operand, Slot, Template

# Sums of this many 16-bit voxels fit in an int32.
_MOST_NARROW_VOXELS = 2**15


def sum_dtype(voxel: DType, count: int) -> DType:
    """Exact for integers, so that a mean is rounded once and every device agrees on ties."""
    return INT32 if voxel.itemsize <= 2 and count <= _MOST_NARROW_VOXELS else FLOAT64


def divided(total: Node, count: Node, dtype: DType) -> Node:
    return cast(apply("div", cast(total, FLOAT64), count), dtype)


def pooled(image: Image, factors: Shape, *, by_mode: bool, real: DType | None = None) -> Image:
    """`real` is the dtype of a mean, if not the usual one."""
    axes = tuple(axis for axis, factor in enumerate(factors) if factor > 1)
    sides = [factors[axis] for axis in axes]
    if not axes:
        return image
    count = math.prod(sides)
    if by_mode:
        template = _mode(image.dtype, len(axes))
    else:
        real = real_for(image.dtype) if real is None else real
        template = _mean(image.dtype, len(axes), sum_dtype(image.dtype, count), real)
    return computed(template, (Read(image, axes, (0,) * len(axes)),), (*sides, count))


def pooled_alike(image: Image, factors: Shape, *, by_mode: bool) -> Image:
    """In the dtype of `image`, as every level of a pyramid is."""
    result = pooled(image, factors, by_mode=by_mode, real=exact_real_for(image.dtype))
    return result if result.dtype == image.dtype else combined(saturate, result, image.dtype)


@functools.cache
def _mean(voxel: DType, directions: int, dtype: DType, real: DType) -> Template:
    def add(state: Sequence[Node], offsets: Sequence[Node]) -> list[Node]:
        return [apply("add", state[0], cast(load(0, voxel, *offsets), dtype))]

    sides = [parameter(i, INT64) for i in range(directions)]
    (total,) = fold_box(0, sides, [const(0, dtype)], add)
    root = divided(total, parameter(directions, FLOAT64), real)
    slots = (*[Slot(INT64)] * directions, Slot(FLOAT64))
    return Template(root, (Operand(voxel, directions, is_strided=True),), slots)


@functools.cache
def _mode(voxel: DType, directions: int) -> Template:
    """The commonest value, and the least of those that tie.

    Each scan of the box counts one value and finds the next greater one, until too few voxels
    are left to win. So the time follows the number of distinct values, with no scratch memory.
    """
    sides, size = [parameter(i, INT64) for i in range(directions)], parameter(directions, INT64)
    least, greatest = (const(end, voxel) for end in (np.iinfo(voxel).min, np.iinfo(voxel).max))
    firsts = (least, least, const(0, INT32), saturate(size, INT32))
    best, value, most, left = (loops.carried(0, i, each.dtype) for i, each in enumerate(firsts))

    def scan(state: Sequence[Node], offsets: Sequence[Node]) -> list[Node]:
        other = load(0, voxel, *offsets)
        return [
            apply("add", state[0], cast(apply("eq", other, value), INT32)),
            apply("min", state[1], select(apply("lt", value, other), other, greatest)),
        ]

    count, following = fold_box(1, sides, [const(0, INT32), greatest], scan)
    best = select(apply("lt", most, count), value, best)
    most, left = apply("max", most, count), apply("sub", left, count)
    loop = Loop(
        apply("add", size, 1), TRUE, apply("lt", most, left), firsts, (best, following, most, left)
    )
    slots = (Slot(INT64),) * (directions + 1)
    return Template(loops.results(loop, 0)[0], (Operand(voxel, directions, True),), slots)
