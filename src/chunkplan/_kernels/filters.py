"""Filters and pooling, written in the IR so that each exists once for both devices.

Each public function turns images into an image. The private ones build its templates, in which
sizes are launch arguments unless a fixed size is much faster.
"""

from __future__ import annotations

import functools
import itertools
import math
import operator
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, TypeAlias

import numpy as np
from numpy.typing import NDArray

from chunkplan._grid import Shape
from chunkplan._kernels import arithmetic, ir
from chunkplan._kernels.ir import INT32, INT64, UINT8, DType, Node, apply, cast, const, load, select
from chunkplan._kernels.program import Image, Operand, Read, Slot, Template, combined, computed

MAX_VOXELS = 2**16 - 1
"""The largest box that a median can count."""
# A sorting network is several times faster than bisection, but is compiled for each shape of box.
_MAX_VOXELS_OF_NETWORK = 27
# Sums of this many 16-bit voxels fit in an int32.
_MAX_NARROW_VOXELS = 2**15
# Every pyramid halves, so that has templates of its own, with no loops.
_MAX_HALVED_AXES = 3

_Step: TypeAlias = Callable[[Sequence[Node], Node, Node], Sequence[Node]]
"""A function from a state, a voxel and how many times that counts, to the next state."""


# Filters that go along one axis at a time


@dataclass(frozen=True)
class Taps:
    """Weights that are symmetric about the centre, or antisymmetric."""

    weights: NDArray[Any]
    """The weights from the centre forwards."""
    total: float
    """The sum of all of them, on both sides."""
    is_odd: bool = False


def correlated(image: Image, taps: Mapping[int, Taps]) -> Image:
    """Correlate with the `taps` of each axis. The result is real, unless there are none."""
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
    """Sum differences from the centre, so that a flat region keeps its exact value.

    An even filter weighs the centre less the mean of each pair: twice the centre might overflow.
    """
    real = arithmetic.real_for(voxel)
    radius = ir.parameter(0, INT64)
    centre = base = cast(load(0, voxel), real)
    first = const(0, real)
    if not (is_finite or is_odd):
        # Differences from an infinite centre would be NaN, so they are from a bound.
        bound = float(np.finfo(real).max) / (1 if is_mean else 8)
        base = centre.at_least(-bound).at_most(bound)
        if not is_mean:
            # What lies past the bound counts with the centre's weight, not with the total.
            first = (centre - base) * (ir.table(1, real, const(0)) * -0.5)
            centre = base

    def add_pair(so_far: Node, turn: Node) -> Node:
        distance = radius - turn
        ahead = cast(load(0, voxel, distance), real)
        behind = cast(load(0, voxel, -distance), real)
        pair = ahead - behind if is_odd else apply("fma", ahead + behind, -0.5, base)
        return apply("fma", ir.table(1, real, distance), pair, so_far)

    root = apply("fma", centre, ir.parameter(2, real), ir.fold(0, radius, first, add_pair))
    return Template(root, (Operand(voxel, 1),), (Slot(INT64), Slot(real, True), Slot(real)))


def windowed(op: str, image: Image, sizes: Shape, *, is_mirrored: bool = False) -> Image:
    """Take the "min" or "max" of a box.

    An even side has more voxels behind the centre than ahead, unless it `is_mirrored`.
    """
    for number, axis in enumerate(_long_axes(sizes)):
        size = sizes[axis]
        template = _window(op, image.dtype, image.dtype)
        read = Read(image, (axis,), (size // 2,), sees_border=number == 0)
        image = computed(template, (read,), (-((size - is_mirrored) // 2), size - 1))
    return image


@functools.cache
def _window(op: str, voxel: DType, dtype: DType) -> Template:
    first = ir.parameter(0, INT64)
    others = ir.parameter(1, INT64)

    def take(so_far: Node, turn: Node) -> Node:
        value = cast(load(0, voxel, first + 1 + turn), dtype)
        return so_far + value if op == "add" else arithmetic.extreme(op, so_far, value)

    root = ir.fold(0, others, cast(load(0, voxel, first), dtype), take)
    return Template(root, (Operand(voxel, 1),), (Slot(INT64), Slot(INT64)))


def summed(image: Image, sizes: Shape, cut: Shape, dtype: DType) -> Image:
    """Sum a box in `dtype`, reading only the box `cut`: see `_repeats`."""
    for number, axis in enumerate(_long_axes(sizes)):
        side = cut[axis]
        reads = (Read(image, (axis,), (side // 2,), sees_border=number == 0),)
        if side == sizes[axis]:
            image = computed(_window("add", image.dtype, dtype), reads, (-(side // 2), side - 1))
        else:
            values = (-(side // 2), side, _repeats(sizes[axis], side))
            image = computed(_weighted_sum(image.dtype, dtype), reads, values)
    return image


def _repeats(size: int, cut: int) -> NDArray[np.int64]:
    """Count the voxels of a box's side that each voxel of a shorter side stands for.

    From anywhere in the volume the shorter one must end in the padding, or on what it repeats.
    """
    counts = np.ones(cut, np.int64)
    counts[0] += size // 2 - cut // 2
    counts[-1] += (size - 1) // 2 - (cut - 1) // 2
    return counts


@functools.cache
def _weighted_sum(voxel: DType, dtype: DType) -> Template:
    def take(so_far: Node, turn: Node) -> Node:
        value = cast(load(0, voxel, ir.parameter(0, INT64) + turn), dtype)
        return so_far + value * ir.table(2, dtype, turn)

    root = ir.fold(0, ir.parameter(1, INT64), const(0, dtype), take)
    return Template(root, (Operand(voxel, 1),), (Slot(INT64), Slot(INT64), Slot(dtype, True)))


def first_maxima(image: Image, sizes: Shape, *, pads_zeros: bool) -> Image:
    """Mark, in uint8, the voxels that are the greatest in their box, and the first that is.

    What comes before a voxel in its box is the start of its row, the rows before that in its
    plane, and so on. The maximum of each is one step of the box's own, from the last axis on.
    """
    greatest = image
    firsts = []
    for axis in reversed(_long_axes(sizes)):
        half = sizes[axis] // 2
        template = _window("max", image.dtype, image.dtype)
        reads = (Read(greatest, (axis,), (half,), sees_border=greatest is image),)
        first = combined(_exceeds, image, computed(template, reads, (-half, half - 1)))
        if not pads_zeros:
            # At the start of an axis the padding repeats a voxel, which is no tie.
            is_inside = Read(combined(_one, image), (axis,), (1,), sees_zeros=True)
            first = computed(_or_at_start(), (Read(first), is_inside))
        firsts.append(first)
        greatest = computed(template, reads, (-half, sizes[axis] - 1))
    return combined(_is_first_maximum, image, greatest, *firsts)


def _exceeds(a: Node, b: Node) -> Node:
    return cast(a > b, UINT8)


def _one(_: Node) -> Node:
    return const(1, UINT8)


@functools.cache
def _or_at_start() -> Template:
    is_at_start = load(1, UINT8, const(-1)) ^ 1
    return Template(load(0, UINT8) | is_at_start, (Operand(UINT8), Operand(UINT8, 1)))


def _is_first_maximum(x: Node, greatest: Node, *firsts: Node) -> Node:
    return functools.reduce(operator.and_, firsts, cast(x.eq(greatest), UINT8))


# Pooling: one voxel from each box of a grid, which the program's `factors` give


def sum_dtype(voxel: DType, count: int) -> DType:
    """Return a dtype that sums integers exactly, so that every device rounds a mean alike."""
    return INT32 if voxel.itemsize <= 2 and count <= _MAX_NARROW_VOXELS else ir.FLOAT64


def divided(total: Node, count: Node, dtype: DType) -> Node:
    return cast(cast(total, ir.FLOAT64) / count, dtype)


def pooled(image: Image, factors: Shape, *, by_mode: bool, real: DType | None = None) -> Image:
    """Take each box's mode or mean. `real` is the dtype of a mean, if not the usual one."""
    axes = _long_axes(factors)
    sides = [factors[axis] for axis in axes]
    if not axes:
        return image
    count = math.prod(sides)
    real = arithmetic.real_for(image.dtype) if real is None else real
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
    """Pool, and keep the dtype of `image`, as every level of a pyramid does."""
    result = pooled(image, factors, by_mode=by_mode, real=arithmetic.exact_real_for(image.dtype))
    return result if result.dtype == image.dtype else combined(ir.saturate, result, image.dtype)


def _corners(voxel: DType, directions: int) -> list[Node]:
    offsets = itertools.product((const(0), const(1)), repeat=directions)
    return [load(0, voxel, *each) for each in offsets]


@functools.cache
def _halving_mean(voxel: DType, directions: int, real: DType) -> Template:
    """Match `_mean` to the bit: a power of two divides exactly, and float32 holds a narrow sum."""
    is_narrow = voxel.itemsize <= 2
    total = const(0, np.dtype(f"i{2 * voxel.itemsize}") if is_narrow else ir.FLOAT64)
    for corner in _corners(voxel, directions):
        total += cast(corner, total.dtype)
    mean = cast(total, real if is_narrow else ir.FLOAT64) * 0.5**directions
    return Template(cast(mean, real), (Operand(voxel, directions, True, is_paired=True),))


@functools.cache
def _halving_mode(voxel: DType, directions: int) -> Template:
    """Match `_mode`. Each corner counts its equals among the earlier ones, so the last has all."""
    corners = _corners(voxel, directions)
    best = corners[0]
    most = const(0, arithmetic.signed_like(voxel))
    for number, value in enumerate(corners[1:], 1):
        matches = (cast(value.eq(other), most.dtype) for other in corners[:number])
        count = functools.reduce(operator.add, matches)
        best = select(most < count, value, select(most.eq(count), best.at_most(value), best))
        most = most.at_least(count)
    return Template(best, (Operand(voxel, directions, True, is_paired=True),))


@functools.cache
def _mean(voxel: DType, directions: int, dtype: DType, real: DType) -> Template:
    def add(state: Sequence[Node], offsets: Sequence[Node]) -> list[Node]:
        return [state[0] + cast(load(0, voxel, *offsets), dtype)]

    sides = [ir.parameter(i, INT64) for i in range(directions)]
    (total,) = ir.fold_box(0, sides, [const(0, dtype)], add)
    root = divided(total, ir.parameter(directions, ir.FLOAT64), real)
    slots = (*[Slot(INT64)] * directions, Slot(ir.FLOAT64))
    return Template(root, (Operand(voxel, directions, is_strided=True),), slots)


@functools.cache
def _mode(voxel: DType, directions: int) -> Template:
    sides = [ir.parameter(i, INT64) for i in range(directions)]

    def scan(firsts: Sequence[Node], step: _Step) -> Sequence[Node]:
        once = const(1, INT32)
        return ir.fold_box(1, sides, firsts, lambda s, at: step(s, load(0, voxel, *at), once))

    root = _commonest(voxel, ir.parameter(directions, INT64), scan)
    return Template(root, (Operand(voxel, directions, True),), (Slot(INT64),) * (directions + 1))


def _commonest(
    voxel: DType, size: Node, scan: Callable[[Sequence[Node], _Step], Sequence[Node]]
) -> Node:
    """Find the commonest value of the box that `scan` folds, and the least of those that tie.

    Each scan of the box counts one value and finds the next greater one, until too few voxels
    are left to win. So the time follows the number of distinct values, with no scratch memory.
    """
    least = const(np.iinfo(voxel).min, voxel)
    greatest = const(np.iinfo(voxel).max, voxel)
    firsts = (least, least, const(0, INT32), ir.saturate(size, INT32))
    best, value, most, left = (ir.carried(0, i, each.dtype) for i, each in enumerate(firsts))

    def step(state: Sequence[Node], other: Node, weight: Node) -> list[Node]:
        count = state[0] + cast(other.eq(value), INT32) * weight
        return [count, state[1].at_most(select(value < other, other, greatest))]

    count, following = scan([const(0, INT32), greatest], step)
    best = select(most < count, value, best)
    most = most.at_least(count)
    left -= count
    nexts = (best, following, most, left)
    return ir.Loop(0, size + 1, ir.TRUE, most < left, firsts, nexts).results()[0]


# The median and the mode of a box


def median(image: Image, sizes: Shape, cut: Shape) -> Image:
    """Take the voxel of rank ``n // 2`` in a box. A large box reads only `cut`: see `_repeats`."""
    axes = _long_axes(sizes)
    sides = tuple(sizes[axis] for axis in axes)
    if not axes:
        return image
    if image.dtype.kind == "f":
        # As integers, floats compare faster, and NaN has a rank.
        return combined(
            arithmetic.float_from_key, median(combined(arithmetic.order_key, image), sizes, cut)
        )
    if math.prod(sides) <= _MAX_VOXELS_OF_NETWORK:
        reads = (Read(image, axes, tuple(side // 2 for side in sides)),)
        return computed(_network(image.dtype, sides), reads)
    template = _bisection(image.dtype, len(axes), is_cut=cut != sizes)
    return _over_box(template, image, sizes, cut, math.prod(sizes) // 2)


def mode(labels: Image, sizes: Shape, cut: Shape) -> Image:
    """Take the commonest label, and the least of those that tie, reading only the box `cut`."""
    if not (directions := sum(size > 1 for size in sizes)):
        return labels
    template = _median_mode(labels.dtype, directions, is_cut=cut != sizes)
    return _over_box(template, labels, sizes, cut, math.prod(sizes))


def _over_box(template: Template, image: Image, sizes: Shape, cut: Shape, count: int) -> Image:
    """Bind a `_box_template`. Its slots are the sides, `count`, and any cut side's repeats."""
    axes = _long_axes(sizes)
    sides = [cut[axis] for axis in axes]
    tables = [_repeats(sizes[axis], cut[axis]) for axis in axes if cut != sizes]
    reads = (Read(image, axes, tuple(side // 2 for side in sides)),)
    return computed(template, reads, (*sides, count, *tables))


def _box_template(root: Node, directions: int, counter: DType, is_cut: bool) -> Template:
    tables = [Slot(counter, is_table=True)] * directions * is_cut
    slots = (*[Slot(INT64)] * directions, Slot(counter), *tables)
    return Template(root, (Operand(root.dtype, directions),), slots)


def _scan(
    voxel: DType, directions: int, is_cut: bool, firsts: Sequence[Node], step: _Step
) -> Sequence[Node]:
    """Fold a box: ``state = step(state, voxel, repeats)``. The state starts with a counter."""
    sides = [ir.parameter(i, INT64) for i in range(directions)]

    def take(state: Sequence[Node], turns: Sequence[Node]) -> Sequence[Node]:
        offsets = (turn - (side >> 1) for turn, side in zip(turns, sides, strict=True))
        weight = const(1, firsts[0].dtype)
        for slot, turn in enumerate(turns if is_cut else (), directions + 1):
            weight *= ir.table(slot, weight.dtype, turn)
        return step(state, load(0, voxel, *offsets), weight)

    return ir.fold_box(1, sides, firsts, take)


@functools.cache
def _median_mode(voxel: DType, directions: int, is_cut: bool) -> Template:
    scan = functools.partial(_scan, voxel, directions, is_cut)
    root = _commonest(voxel, cast(ir.parameter(directions, INT32), INT64), scan)
    return _box_template(root, directions, INT32, is_cut)


@functools.cache
def _network(voxel: DType, sides: Shape) -> Template:
    """Write a whole sort. All that its middle does not depend on falls away."""
    spans = (range(-(side // 2), side - side // 2) for side in sides)
    wires = [load(0, voxel, *map(const, offsets)) for offsets in itertools.product(*spans)]
    for i, j in _merge_exchange(len(wires)):
        wires[i], wires[j] = wires[i].at_most(wires[j]), wires[i].at_least(wires[j])
    return Template(wires[len(wires) // 2], (Operand(voxel, len(sides)),))


def _merge_exchange(count: int) -> Iterator[tuple[int, int]]:
    """Yield the pairs that Batcher's sort puts in order."""
    top = 1 << (count - 1).bit_length() - 1
    for stride in (top >> shift for shift in range(top.bit_length())):
        reach = top
        side = 0
        distance = stride
        while distance:
            yield from ((i, i + distance) for i in range(count - distance) if i & stride == side)
            distance = reach - stride
            reach //= 2
            side = stride


@functools.cache
def _bisection(voxel: DType, directions: int, is_cut: bool) -> Template:
    """Find, bit by bit, the greatest value that no more than `rank` voxels are below.

    It needs no scratch memory, and its time is linear in the size of the box.
    """
    counter = np.dtype(f"u{max(voxel.itemsize, 2)}")
    rank = ir.parameter(directions, counter)
    bits = 8 * voxel.itemsize

    def try_bit(so_far: Node, turn: Node) -> Node:
        candidate = so_far + cast(const(1) << (const(bits - 1) - turn), voxel)

        def count_below(state: Sequence[Node], other: Node, weight: Node) -> list[Node]:
            return [state[0] + cast(other < candidate, counter) * weight]

        (below,) = _scan(voxel, directions, is_cut, [const(0, counter)], count_below)
        return select(below <= rank, candidate, so_far)

    root = ir.fold(0, const(bits), const(np.iinfo(voxel).min, voxel), try_bit)
    return _box_template(root, directions, counter, is_cut)


# Erosion and dilation of labels, which are unsigned here, with 0 for the background


def eroded(labels: Image, sizes: Shape) -> Image:
    """Keep the voxels whose box holds their label alone."""
    return combined(_if_equal, windowed("min", labels, sizes), windowed("max", labels, sizes))


def _if_equal(a: Node, b: Node) -> Node:
    return select(a.eq(b), a, 0)


def dilated(labels: Image, sizes: Shape) -> Image:
    """Take the nearest label in each mirrored box, and the least of those that are equally near."""
    square = INT32 if sum(size**2 for size in sizes) < 2**31 else INT64
    images: Sequence[Image] = [labels]
    for axis in _long_axes(sizes):
        size = sizes[axis]
        is_first = len(images) == 1
        reads = tuple(Read(each, (axis,), (size // 2,), is_first) for each in images)
        templates = _nearest(labels.dtype, square, is_first)
        images = [computed(each, reads, (-((size - 1) // 2), size)) for each in templates]
    return images[0]


@functools.cache
def _nearest(voxel: DType, square: DType, is_first: bool) -> list[Template]:
    """Find, along one more axis, the nearest label and the square of its distance."""

    def take(state: Sequence[Node], turn: Node) -> list[Node]:
        best, least = state
        offset = ir.parameter(0, INT64) + turn
        label = load(0, voxel, offset)
        distance = cast(offset * offset, square)
        if not is_first:
            distance += load(1, square, offset)
        wins = label.ne(0) & ((distance < least) | (distance.eq(least) & (label < best)))
        return [select(wins, label, best), select(wins, distance, least)]

    firsts = [const(0, voxel), const(2 ** (8 * square.itemsize - 1) - 1, square)]
    operands = (Operand(voxel, 1), Operand(square, 1))[: 2 - is_first]
    roots = ir.fold_all(0, ir.parameter(1, INT64), firsts, take)
    return [Template(root, operands, (Slot(INT64), Slot(INT64))) for root in roots]


def _long_axes(sizes: Shape) -> tuple[int, ...]:
    return tuple(axis for axis, size in enumerate(sizes) if size > 1)
