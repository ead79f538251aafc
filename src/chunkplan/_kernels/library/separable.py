"""Filters that go along one axis at a time. Their sizes are launch arguments."""

from __future__ import annotations

import functools
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from chunkplan._grid import Shape
from chunkplan._kernels.algebra import apply, cast, const, load, parameter, table
from chunkplan._kernels.arithmetic import extreme, real_for
from chunkplan._kernels.image import Image, Read, combined, computed, inside
from chunkplan._kernels.ir import INT64, UINT8, DType, Node
from chunkplan._kernels.loops import fold
from chunkplan._kernels.template import Operand, Slot, Template


@dataclass(frozen=True)
class Taps:
    """Weights that are symmetric about the centre, or antisymmetric."""

    weights: NDArray[Any]
    """From the centre forwards."""
    total: float
    """The sum of all of them, on both sides."""
    is_odd: bool = False


def correlated(image: Image, taps: Mapping[int, Taps]) -> Image:
    """`taps` by axis. The result is real, unless there are none."""
    sees_border = True
    is_finite = image.dtype.kind != "f"
    for axis, each in sorted(taps.items()):
        radius = len(each.weights) - 1
        template = _correlation(image.dtype, each.is_odd, is_finite, each.total == 1)
        read = Read(image, (axis,), (radius,), sees_border)
        weights = each.weights if each.is_odd else -2 * each.weights
        image = computed(template, (read,), (radius, weights, each.total))
        sees_border &= radius == 0
    return image


@functools.cache
def _correlation(voxel: DType, is_odd: bool, is_finite: bool, is_mean: bool) -> Template:
    """Sums are of differences from the centre, so that a flat region keeps its exact value.

    An even filter weighs the centre less the mean of each pair: twice the centre might overflow.
    """
    real = real_for(voxel)
    radius = parameter(0, INT64)
    centre = base = cast(load(0, voxel), real)
    first = const(0, real)
    if not (is_finite or is_odd):
        # Differences from an infinite centre would be NaN, so they are from a bound.
        bound = float(np.finfo(real).max) / (1 if is_mean else 8)
        base = apply("min", apply("max", centre, -bound), bound)
        if not is_mean:
            # What lies past the bound counts with the centre's weight, not with the total.
            first = apply(
                "mul", apply("sub", centre, base), apply("mul", table(1, real, const(0)), -0.5)
            )
            centre = base

    def add_pair(so_far: Node, turn: Node) -> Node:
        distance = apply("sub", radius, turn)
        ahead, behind = (cast(load(0, voxel, d), real) for d in (distance, apply("neg", distance)))
        if is_odd:
            pair = apply("sub", ahead, behind)
        else:
            pair = apply("fma", apply("add", ahead, behind), -0.5, base)
        return apply("fma", table(1, real, distance), pair, so_far)

    root = apply("fma", centre, parameter(2, real), fold(0, radius, first, add_pair))
    return Template(root, (Operand(voxel, 1),), (Slot(INT64), Slot(real, True), Slot(real)))


def windowed(op: str, image: Image, sizes: Shape, *, is_mirrored: bool = False) -> Image:
    """The "min" or "max" of a box.

    An even side has more voxels behind the centre than ahead, unless it `is_mirrored`.
    """
    for number, axis in enumerate(axis for axis, size in enumerate(sizes) if size > 1):
        size = sizes[axis]
        template = _window(op, image.dtype, image.dtype)
        read = Read(image, (axis,), (size // 2,), sees_border=number == 0)
        image = computed(template, (read,), (-((size - is_mirrored) // 2), size - 1))
    return image


def summed(image: Image, sizes: Shape, cut: Shape, dtype: DType) -> Image:
    """The sum of a box, in `dtype`. It reads only the box `cut`: see `repeats`."""
    for number, axis in enumerate(axis for axis, size in enumerate(sizes) if size > 1):
        side = cut[axis]
        reads = (Read(image, (axis,), (side // 2,), sees_border=number == 0),)
        if side == sizes[axis]:
            image = computed(_window("add", image.dtype, dtype), reads, (-(side // 2), side - 1))
        else:
            values = (-(side // 2), side, repeats(sizes[axis], side))
            image = computed(_weighted_sum(image.dtype, dtype), reads, values)
    return image


def repeats(size: int, cut: int) -> NDArray[np.int64]:
    """How many voxels of a box's side each voxel of a shorter side stands for.

    From anywhere in the volume the shorter one must end in the padding, or on what it repeats.
    """
    counts = np.ones(cut, np.int64)
    counts[0] += size // 2 - cut // 2
    counts[-1] += (size - 1) // 2 - (cut - 1) // 2
    return counts


@functools.cache
def _weighted_sum(voxel: DType, dtype: DType) -> Template:
    def take(so_far: Node, turn: Node) -> Node:
        value = cast(load(0, voxel, apply("add", parameter(0, INT64), turn)), dtype)
        return apply("add", so_far, apply("mul", value, table(2, dtype, turn)))

    root = fold(0, parameter(1, INT64), const(0, dtype), take)
    return Template(root, (Operand(voxel, 1),), (Slot(INT64), Slot(INT64), Slot(dtype, True)))


def first_maxima(image: Image, sizes: Shape, *, pads_zeros: bool) -> Image:
    """A uint8 mask of the voxels that are the greatest in their box, and the first that is.

    What comes before a voxel in its box is the start of its row, the rows before that in its
    plane, and so on. The maximum of each is one step of the box's own, from the last axis on.
    """
    greatest = image
    firsts = []
    for axis in reversed([axis for axis, size in enumerate(sizes) if size > 1]):
        half = sizes[axis] // 2
        template = _window("max", image.dtype, image.dtype)
        reads = (Read(greatest, (axis,), (half,), sees_border=greatest is image),)
        first = combined(_exceeds, image, computed(template, reads, (-half, half - 1)))
        if not pads_zeros:
            # At the start of an axis the padding repeats a voxel, which is no tie.
            first = computed(_or_at_start(), (Read(first), inside(image, (axis,), (1,))))
        firsts.append(first)
        greatest = computed(template, reads, (-half, sizes[axis] - 1))
    return combined(_is_first_maximum, image, greatest, *firsts)


def _exceeds(a: Node, b: Node) -> Node:
    return cast(apply("lt", b, a), UINT8)


@functools.cache
def _or_at_start() -> Template:
    is_at_start = apply("xor", load(1, UINT8, const(-1)), 1)
    return Template(apply("or", load(0, UINT8), is_at_start), (Operand(UINT8), Operand(UINT8, 1)))


def _is_first_maximum(x: Node, greatest: Node, *firsts: Node) -> Node:
    is_greatest = cast(apply("eq", x, greatest), UINT8)
    return functools.reduce(functools.partial(apply, "and"), firsts, is_greatest)


@functools.cache
def _window(op: str, voxel: DType, dtype: DType) -> Template:
    first, others = parameter(0, INT64), parameter(1, INT64)

    def take(so_far: Node, turn: Node) -> Node:
        value = cast(load(0, voxel, apply("add", apply("add", first, 1), turn)), dtype)
        return apply(op, so_far, value) if op == "add" else extreme(op, so_far, value)

    root = fold(0, others, cast(load(0, voxel, first), dtype), take)
    return Template(root, (Operand(voxel, 1),), (Slot(INT64), Slot(INT64)))
