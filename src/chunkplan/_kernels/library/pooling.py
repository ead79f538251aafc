"""One voxel from each box of a grid of boxes. The program's `factors` give the grid."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable, Sequence

from chunkplan._grid import Shape
from chunkplan._kernels import algebra
from chunkplan._kernels.algebra import TRUE, apply, cast, const, fold, load, parameter, select
from chunkplan._kernels.arithmetic import real_for
from chunkplan._kernels.image import Image, Read, computed
from chunkplan._kernels.ir import FLOAT64, INT32, INT64, DType, Loop, Node
from chunkplan._kernels.template import Operand, Slot, Template

# Sums of this many 16-bit voxels fit in an int32.
_MOST_NARROW_VOXELS = 2**15


def sum_dtype(voxel: DType, count: int) -> DType:
    """Exact for integers, so that a mean is rounded once and every device agrees on ties."""
    return INT32 if voxel.itemsize <= 2 and count <= _MOST_NARROW_VOXELS else FLOAT64


def divided(total: Node, count: Node, dtype: DType) -> Node:
    return cast(apply("div", cast(total, FLOAT64), count), dtype)


def pooled(image: Image, factors: Shape, *, by_mode: bool) -> Image:
    axes = tuple(axis for axis, factor in enumerate(factors) if factor > 1)
    sides = [factors[axis] for axis in axes]
    if not axes:
        return image
    count = math.prod(sides)
    if by_mode:
        template = _mode(image.dtype, len(axes))
    else:
        template = _mean(image.dtype, len(axes), sum_dtype(image.dtype, count))
    return computed(template, (Read(image, axes, (0,) * len(axes)),), (*sides, count))


def _over_box(
    depth: int, sides: Sequence[Node], first: Node, take: Callable[..., Node], *offsets: Node
) -> Node:
    if not sides:
        return take(first, offsets)
    return fold(
        depth,
        sides[0],
        first,
        lambda so_far, turn: _over_box(depth + 1, sides[1:], so_far, take, *offsets, turn),
    )


@functools.cache
def _mean(voxel: DType, directions: int, dtype: DType) -> Template:
    def add(total: Node, offsets: Sequence[Node]) -> Node:
        return apply("add", total, cast(load(0, voxel, *offsets), dtype))

    sides = [parameter(i, INT64) for i in range(directions)]
    total = _over_box(0, sides, const(0, dtype), add)
    root = divided(total, parameter(directions, FLOAT64), real_for(voxel))
    slots = (*[Slot(INT64)] * directions, Slot(FLOAT64))
    return Template(root, (Operand(voxel, directions, is_strided=True),), slots)


@functools.cache
def _mode(voxel: DType, directions: int) -> Template:
    """The commonest value, and the least of those that tie. A majority ends the search."""
    sides = [parameter(i, INT64) for i in range(directions)]
    size = parameter(directions, INT64)
    best, most = algebra.carried(0, 0, voxel), algebra.carried(0, 1, INT32)
    rest = algebra.index(0, size)
    offsets: list[Node] = []
    for side in reversed(sides):
        offsets.insert(0, apply("fmod", rest, side))
        rest = apply("quotient", rest, side)
    candidate = load(0, voxel, *offsets)

    def add_match(count: Node, others: Sequence[Node]) -> Node:
        return apply("add", count, cast(apply("eq", load(0, voxel, *others), candidate), INT32))

    count = _over_box(1, sides, const(0, INT32), add_match)
    wins_tie = apply("and", apply("eq", count, most), apply("lt", candidate, best))
    wins = apply("or", apply("lt", most, count), wins_tie)
    nexts = (select(wins, candidate, best), apply("max", count, most))
    go_on = apply("le", count, cast(apply("shr", size, 1), INT32))
    loop = Loop(size, TRUE, go_on, (const(0, voxel), const(0, INT32)), nexts)
    slots = (Slot(INT64),) * (directions + 1)
    return Template(algebra.results(loop, 0)[0], (Operand(voxel, directions, True),), slots)
