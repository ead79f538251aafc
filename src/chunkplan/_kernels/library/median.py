"""The median of a box: the voxel whose rank is half the box's size, rounded down."""

from __future__ import annotations

import functools
import itertools
import math
from collections.abc import Iterator, Sequence

import numpy as np

from chunkplan._grid import Shape
from chunkplan._kernels.algebra import apply, cast, const, load, parameter, select
from chunkplan._kernels.arithmetic import float_from_key, order_key
from chunkplan._kernels.image import Image, Read, combined, computed
from chunkplan._kernels.ir import INT64, DType, Node
from chunkplan._kernels.loops import fold, fold_box
from chunkplan._kernels.template import Operand, Slot, Template

MOST_VOXELS = 2**16 - 1
# A network is several times faster, but is compiled for each shape of box.
_MOST_VOXELS_OF_NETWORK = 27


def median(image: Image, sizes: Shape) -> Image:
    axes = tuple(axis for axis, size in enumerate(sizes) if size > 1)
    sides = tuple(sizes[axis] for axis in axes)
    if not axes:
        return image
    if image.dtype.kind == "f":
        # As integers, floats compare faster, and NaN has a rank.
        return combined(float_from_key, median(combined(order_key, image), sizes))
    reads = (Read(image, axes, tuple(side // 2 for side in sides)),)
    if math.prod(sides) <= _MOST_VOXELS_OF_NETWORK:
        return computed(_network(image.dtype, sides), reads)
    return computed(_bisection(image.dtype, len(axes)), reads, (*sides, math.prod(sides) // 2))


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
def _bisection(voxel: DType, directions: int) -> Template:
    """Finds the result bit by bit: the greatest value that no more than `rank` voxels are below.

    It needs no scratch memory, and its time is linear in the size of the box.
    """
    sides = [parameter(i, INT64) for i in range(directions)]
    counter = np.dtype(f"u{max(voxel.itemsize, 2)}")
    rank, bits = parameter(directions, counter), 8 * voxel.itemsize

    def try_bit(so_far: Node, turn: Node) -> Node:
        bit = apply("shl", 1, apply("sub", bits - 1, turn))
        candidate = apply("add", so_far, cast(bit, voxel))

        def count_below(state: Sequence[Node], turns: Sequence[Node]) -> list[Node]:
            offsets = (
                apply("sub", t, apply("shr", s, 1)) for t, s in zip(turns, sides, strict=True)
            )
            is_below = apply("lt", load(0, voxel, *offsets), candidate)
            return [apply("add", state[0], cast(is_below, counter))]

        (below,) = fold_box(1, sides, [const(0, counter)], count_below)
        return select(apply("le", below, rank), candidate, so_far)

    root = fold(0, const(bits), const(np.iinfo(voxel).min, voxel), try_bit)
    slots = (*[Slot(INT64)] * directions, Slot(counter))
    return Template(root, (Operand(voxel, directions),), slots)
