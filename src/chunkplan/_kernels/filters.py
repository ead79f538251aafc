"""Filters and pooling, written in the IR so that each exists once for both devices."""

from __future__ import annotations

import functools
import itertools
import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, TypeAlias

import numpy as np
from numpy.typing import NDArray

from chunkplan._grid import Shape
from chunkplan._kernels import arithmetic
from chunkplan._kernels.arithmetic import (
    exact_real_for,
    extreme,
    float_from_key,
    fold,
    fold_box,
    order_key,
    real_for,
    signed_like,
)
from chunkplan._kernels.ir import (
    FLOAT64,
    INT32,
    INT64,
    TRUE,
    UINT8,
    DType,
    Loop,
    Node,
    apply,
    cast,
    const,
    load,
    parameter,
    saturate,
    select,
    table,
)
from chunkplan._kernels.program import (
    Image,
    Operand,
    Read,
    Slot,
    Template,
    combined,
    computed,
    inside,
)

# --- Filters that go along one axis at a time. Their sizes are launch arguments.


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
    first = parameter(0, INT64)
    others = parameter(1, INT64)

    def take(so_far: Node, turn: Node) -> Node:
        value = cast(load(0, voxel, apply("add", apply("add", first, 1), turn)), dtype)
        return apply(op, so_far, value) if op == "add" else extreme(op, so_far, value)

    root = fold(0, others, cast(load(0, voxel, first), dtype), take)
    return Template(root, (Operand(voxel, 1),), (Slot(INT64), Slot(INT64)))


# --- One voxel from each box of a grid of boxes. The program's `factors` give the grid.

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
    best, value, most, left = (
        arithmetic.carried(0, i, each.dtype) for i, each in enumerate(firsts)
    )

    def step(state: Sequence[Node], other: Node, weight: Node) -> list[Node]:
        return [
            apply("add", state[0], apply("mul", cast(apply("eq", other, value), INT32), weight)),
            apply("min", state[1], select(apply("lt", value, other), other, greatest)),
        ]

    count, following = scan([const(0, INT32), greatest], step)
    best = select(apply("lt", most, count), value, best)
    most = apply("max", most, count)
    left = apply("sub", left, count)
    loop = Loop(
        apply("add", size, 1), TRUE, apply("lt", most, left), firsts, (best, following, most, left)
    )
    return arithmetic.results(loop, 0)[0]


# --- The median of a box, whose rank is half the box's size, rounded down; and its mode.

MAX_VOXELS = 2**16 - 1
# A network is several times faster, but is compiled for each shape of box.
_MAX_VOXELS_OF_NETWORK = 27


def median(image: Image, sizes: Shape, cut: Shape) -> Image:
    """A large box reads only the box `cut`: see `repeats`."""
    axes = tuple(axis for axis, size in enumerate(sizes) if size > 1)
    sides = tuple(sizes[axis] for axis in axes)
    if not axes:
        return image
    if image.dtype.kind == "f":
        # As integers, floats compare faster, and NaN has a rank.
        return combined(float_from_key, median(combined(order_key, image), sizes, cut))
    if math.prod(sides) <= _MAX_VOXELS_OF_NETWORK:
        reads = (Read(image, axes, tuple(side // 2 for side in sides)),)
        return computed(_network(image.dtype, sides), reads)
    template = _bisection(image.dtype, len(axes), is_cut=cut != sizes)
    return _over_box(template, image, sizes, cut, math.prod(sizes) // 2)


def mode(labels: Image, sizes: Shape, cut: Shape) -> Image:
    """The commonest label, and the least of those that tie. It reads only the box `cut`."""
    if not (directions := sum(size > 1 for size in sizes)):
        return labels
    template = _median_mode(labels.dtype, directions, is_cut=cut != sizes)
    return _over_box(template, labels, sizes, cut, math.prod(sizes))


def _over_box(template: Template, image: Image, sizes: Shape, cut: Shape, count: int) -> Image:
    """The template's slots are the sides, `count`, and if the box is cut each side's repeats."""
    axes = tuple(axis for axis, size in enumerate(sizes) if size > 1)
    sides = [cut[axis] for axis in axes]
    tables = [repeats(sizes[axis], cut[axis]) for axis in axes if cut != sizes]
    reads = (Read(image, axes, tuple(side // 2 for side in sides)),)
    return computed(template, reads, (*sides, count, *tables))


def _box_template(root: Node, directions: int, counter: DType, is_cut: bool) -> Template:
    tables = [Slot(counter, is_table=True)] * directions * is_cut
    slots = (*[Slot(INT64)] * directions, Slot(counter), *tables)
    return Template(root, (Operand(root.dtype, directions),), slots)


def _scan(
    voxel: DType,
    directions: int,
    is_cut: bool,
    firsts: Sequence[Node],
    step: Callable[[Sequence[Node], Node, Node], Sequence[Node]],
) -> Sequence[Node]:
    """``state = step(state, voxel, its repeats)`` over the box. The state starts with a counter."""
    sides = [parameter(i, INT64) for i in range(directions)]

    def take(state: Sequence[Node], turns: Sequence[Node]) -> Sequence[Node]:
        offsets = (apply("sub", t, apply("shr", s, 1)) for t, s in zip(turns, sides, strict=True))
        weight = const(1, firsts[0].dtype)
        for slot, turn in enumerate(turns if is_cut else (), directions + 1):
            weight = apply("mul", weight, table(slot, weight.dtype, turn))
        return step(state, load(0, voxel, *offsets), weight)

    return fold_box(1, sides, firsts, take)


@functools.cache
def _median_mode(voxel: DType, directions: int, is_cut: bool) -> Template:
    scan = functools.partial(_scan, voxel, directions, is_cut)
    root = commonest(voxel, cast(parameter(directions, INT32), INT64), scan)
    return _box_template(root, directions, INT32, is_cut)


@functools.cache
def _network(voxel: DType, sides: Shape) -> Template:
    """A whole sort is written, and all that the middle does not depend on falls away."""
    spans = (range(-(side // 2), side - side // 2) for side in sides)
    wires = [load(0, voxel, *map(const, offsets)) for offsets in itertools.product(*spans)]
    for i, j in _merge_exchange(len(wires)):
        wires[i], wires[j] = apply("min", wires[i], wires[j]), apply("max", wires[i], wires[j])
    return Template(wires[len(wires) // 2], (Operand(voxel, len(sides)),))


def _merge_exchange(count: int) -> Iterator[tuple[int, int]]:
    """The pairs that Batcher's sort puts in order."""
    top = 1 << (count - 1).bit_length() - 1
    for stride in (top >> shift for shift in range(top.bit_length())):
        reach = top
        side = 0
        distance = stride
        while distance:
            yield from ((i, i + distance) for i in range(count - distance) if i & stride == side)
            reach, side, distance = reach // 2, stride, reach - stride


@functools.cache
def _bisection(voxel: DType, directions: int, is_cut: bool) -> Template:
    """Finds the result bit by bit: the greatest value that no more than `rank` voxels are below.

    It needs no scratch memory, and its time is linear in the size of the box.
    """
    counter = np.dtype(f"u{max(voxel.itemsize, 2)}")
    rank = parameter(directions, counter)
    bits = 8 * voxel.itemsize

    def try_bit(so_far: Node, turn: Node) -> Node:
        bit = apply("shl", 1, apply("sub", bits - 1, turn))
        candidate = apply("add", so_far, cast(bit, voxel))

        def count_below(state: Sequence[Node], other: Node, weight: Node) -> list[Node]:
            is_below = cast(apply("lt", other, candidate), counter)
            return [apply("add", state[0], apply("mul", is_below, weight))]

        (below,) = _scan(voxel, directions, is_cut, [const(0, counter)], count_below)
        return select(apply("le", below, rank), candidate, so_far)

    root = fold(0, const(bits), const(np.iinfo(voxel).min, voxel), try_bit)
    return _box_template(root, directions, counter, is_cut)


# --- Erosion and dilation of labels, which are unsigned here. 0 is the background.


def eroded(labels: Image, sizes: Shape) -> Image:
    """The voxels whose box holds their label alone."""
    return combined(_if_equal, windowed("min", labels, sizes), windowed("max", labels, sizes))


def _if_equal(a: Node, b: Node) -> Node:
    return select(apply("eq", a, b), a, 0)


def dilated(labels: Image, sizes: Shape) -> Image:
    """The nearest label in each mirrored box, and the least of those that are equally near."""
    square = INT32 if sum(size**2 for size in sizes) < 2**31 else INT64
    images: Sequence[Image] = [labels]
    for axis, size in enumerate(sizes):
        if size > 1:
            is_first = len(images) == 1
            reads = tuple(Read(each, (axis,), (size // 2,), is_first) for each in images)
            templates = _nearest(labels.dtype, square, is_first)
            images = [computed(each, reads, (-((size - 1) // 2), size)) for each in templates]
    return images[0]


@functools.cache
def _nearest(voxel: DType, square: DType, is_first: bool) -> list[Template]:
    """Along one more axis: the nearest label, and the square of its distance."""

    def take(state: Sequence[Node], turn: Node) -> list[Node]:
        best, least = state
        offset = apply("add", parameter(0, INT64), turn)
        label = load(0, voxel, offset)
        distance = cast(apply("mul", offset, offset), square)
        if not is_first:
            distance = apply("add", distance, load(1, square, offset))
        wins_tie = apply("and", apply("eq", distance, least), apply("lt", label, best))
        is_nearer = apply("or", apply("lt", distance, least), wins_tie)
        wins = apply("and", apply("ne", label, 0), is_nearer)
        return [select(wins, label, best), select(wins, distance, least)]

    firsts = [const(0, voxel), const(2 ** (8 * square.itemsize - 1) - 1, square)]
    operands = (Operand(voxel, 1), Operand(square, 1))[: 2 - is_first]
    roots = arithmetic.fold_all(0, parameter(1, INT64), firsts, take)
    return [Template(root, operands, (Slot(INT64), Slot(INT64))) for root in roots]
