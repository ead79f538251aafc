"""The median of a box, whose rank is half the box's size, rounded down; and its mode."""

from __future__ import annotations

import functools
import itertools
import math
from collections.abc import Callable, Iterator, Sequence

import numpy as np

from chunkplan._grid import Shape
from chunkplan._kernels.algebra import apply, cast, const, load, parameter, select, table
from chunkplan._kernels.arithmetic import float_from_key, order_key
from chunkplan._kernels.image import Image, Read, combined, computed
from chunkplan._kernels.ir import INT32, INT64, DType, Node
from chunkplan._kernels.library.pooling import commonest
from chunkplan._kernels.library.separable import repeats
from chunkplan._kernels.loops import fold, fold_box
from chunkplan._kernels.template import Operand, Slot, Template

MOST_VOXELS = 2**16 - 1
# A network is several times faster, but is compiled for each shape of box.
_MOST_VOXELS_OF_NETWORK = 27


def median(image: Image, sizes: Shape, cut: Shape) -> Image:
    """A large box reads only the box `cut`: see `repeats`."""
    axes = tuple(axis for axis, size in enumerate(sizes) if size > 1)
    sides = tuple(sizes[axis] for axis in axes)
    if not axes:
        return image
    if image.dtype.kind == "f":
        # As integers, floats compare faster, and NaN has a rank.
        return combined(float_from_key, median(combined(order_key, image), sizes, cut))
    if math.prod(sides) <= _MOST_VOXELS_OF_NETWORK:
        reads = (Read(image, axes, tuple(side // 2 for side in sides)),)
        return computed(_network(image.dtype, sides), reads)
    template = _bisection(image.dtype, len(axes), is_cut=cut != sizes)
    return _over_box(template, image, sizes, cut, math.prod(sizes) // 2)


def mode(labels: Image, sizes: Shape, cut: Shape) -> Image:
    """The commonest label, and the least of those that tie. It reads only the box `cut`."""
    if not (directions := sum(size > 1 for size in sizes)):
        return labels
    template = _mode(labels.dtype, directions, is_cut=cut != sizes)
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
def _mode(voxel: DType, directions: int, is_cut: bool) -> Template:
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
        reach, side, distance = top, 0, stride
        while distance:
            yield from ((i, i + distance) for i in range(count - distance) if i & stride == side)
            reach, side, distance = reach // 2, stride, reach - stride


@functools.cache
def _bisection(voxel: DType, directions: int, is_cut: bool) -> Template:
    """Finds the result bit by bit: the greatest value that no more than `rank` voxels are below.

    It needs no scratch memory, and its time is linear in the size of the box.
    """
    counter = np.dtype(f"u{max(voxel.itemsize, 2)}")
    rank, bits = parameter(directions, counter), 8 * voxel.itemsize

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
