"""One voxel from each box of a grid of boxes. The program's `factors` give the grid."""

from __future__ import annotations

import functools
import itertools
import math
from collections.abc import Callable, Sequence
from typing import TypeAlias

import numpy as np

from chunkplan._grid import Shape
from chunkplan._kernels import loops
from chunkplan._kernels.algebra import TRUE, apply, cast, const, load, parameter, saturate, select
from chunkplan._kernels.arithmetic import exact_real_for, real_for, signed_like
from chunkplan._kernels.image import Image, Read, combined, computed
from chunkplan._kernels.ir import FLOAT64, INT32, INT64, DType, Loop, Node
from chunkplan._kernels.loops import fold_box
from chunkplan._kernels.template import Operand, Slot, Template

# Sums of this many 16-bit voxels fit in an int32.
_MAX_NARROW_VOXELS = 2**15
# Every pyramid halves, so that has templates of its own, with no loops.
_MAX_HALVED_AXES = 3

_Step: TypeAlias = Callable[[Sequence[Node], Node, Node], Sequence[Node]]
"""From a state, a voxel and how many times it counts, to the next state."""


def sum_dtype(voxel: DType, count: int) -> DType:
    """Exact for integers, so that a mean is rounded once and every device agrees on ties."""
    return INT32 if voxel.itemsize <= 2 and count <= _MAX_NARROW_VOXELS else FLOAT64


def divided(total: Node, count: Node, dtype: DType) -> Node:
    return cast(apply("div", cast(total, FLOAT64), count), dtype)


def pooled(image: Image, factors: Shape, *, by_mode: bool, real: DType | None = None) -> Image:
    """`real` is the dtype of a mean, if not the usual one."""
    axes = tuple(axis for axis, factor in enumerate(factors) if factor > 1)
    sides = [factors[axis] for axis in axes]
    if not axes:
        return image
    count = math.prod(sides)
    real = real_for(image.dtype) if real is None else real
    reads = (Read(image, axes, (0,) * len(axes)),)
    if factors[-1] == max(factors) == 2 and len(axes) <= _MAX_HALVED_AXES:
        if by_mode:
            return computed(_halving_mode(image.dtype, len(axes)), reads)
        return computed(_halving_mean(image.dtype, len(axes), real), reads)
    if by_mode:
        template = _mode(image.dtype, len(axes))
    else:
        template = _mean(image.dtype, len(axes), sum_dtype(image.dtype, count), real)
    return computed(template, reads, (*sides, count))


def pooled_alike(image: Image, factors: Shape, *, by_mode: bool) -> Image:
    """In the dtype of `image`, as every level of a pyramid is."""
    result = pooled(image, factors, by_mode=by_mode, real=exact_real_for(image.dtype))
    return result if result.dtype == image.dtype else combined(saturate, result, image.dtype)


def _corners(voxel: DType, directions: int) -> list[Node]:
    offsets = itertools.product((const(0), const(1)), repeat=directions)
    return [load(0, voxel, *each) for each in offsets]


@functools.cache
def _halving_mean(voxel: DType, directions: int, real: DType) -> Template:
    """The same bits as `_mean`: a power of two divides exactly, and float32 holds a narrow sum."""
    is_narrow = voxel.itemsize <= 2
    total = const(0, np.dtype(f"i{2 * voxel.itemsize}") if is_narrow else FLOAT64)
    for corner in _corners(voxel, directions):
        total = apply("add", total, cast(corner, total.dtype))
    mean = apply("mul", cast(total, real if is_narrow else FLOAT64), 0.5**directions)
    return Template(cast(mean, real), (Operand(voxel, directions, True, is_paired=True),))


@functools.cache
def _halving_mode(voxel: DType, directions: int) -> Template:
    """As `_mode`. Each corner counts its equals among the earlier ones, so the last has all."""
    corners = _corners(voxel, directions)
    best = corners[0]
    most = const(0, signed_like(voxel))
    for number, value in enumerate(corners[1:], 1):
        matches = (cast(apply("eq", value, other), most.dtype) for other in corners[:number])
        count = functools.reduce(functools.partial(apply, "add"), matches)
        tied = select(apply("eq", most, count), apply("min", best, value), best)
        best = select(apply("lt", most, count), value, tied)
        most = apply("max", most, count)
    return Template(best, (Operand(voxel, directions, True, is_paired=True),))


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
    sides = [parameter(i, INT64) for i in range(directions)]

    def scan(firsts: Sequence[Node], step: _Step) -> Sequence[Node]:
        return fold_box(
            1, sides, firsts, lambda state, at: step(state, load(0, voxel, *at), const(1, INT32))
        )

    root = commonest(voxel, parameter(directions, INT64), scan)
    return Template(root, (Operand(voxel, directions, True),), (Slot(INT64),) * (directions + 1))


def commonest(
    voxel: DType, size: Node, scan: Callable[[Sequence[Node], _Step], Sequence[Node]]
) -> Node:
    """The commonest value of the box that `scan` folds, and the least of those that tie.

    Each scan of the box counts one value and finds the next greater one, until too few voxels
    are left to win. So the time follows the number of distinct values, with no scratch memory.
    """
    least, greatest = (const(end, voxel) for end in (np.iinfo(voxel).min, np.iinfo(voxel).max))
    firsts = (least, least, const(0, INT32), saturate(size, INT32))
    best, value, most, left = (loops.carried(0, i, each.dtype) for i, each in enumerate(firsts))

    def step(state: Sequence[Node], other: Node, weight: Node) -> list[Node]:
        return [
            apply("add", state[0], apply("mul", cast(apply("eq", other, value), INT32), weight)),
            apply("min", state[1], select(apply("lt", value, other), other, greatest)),
        ]

    count, following = scan([const(0, INT32), greatest], step)
    best = select(apply("lt", most, count), value, best)
    most, left = apply("max", most, count), apply("sub", left, count)
    loop = Loop(
        apply("add", size, 1), TRUE, apply("lt", most, left), firsts, (best, following, most, left)
    )
    return loops.results(loop, 0)[0]
