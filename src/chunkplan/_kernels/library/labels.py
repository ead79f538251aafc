"""Erosion and dilation of labels, which are unsigned here. 0 is the background."""

from __future__ import annotations

import functools
from collections.abc import Sequence

from chunkplan._grid import Shape
from chunkplan._kernels import loops
from chunkplan._kernels.algebra import apply, cast, const, load, parameter, select
from chunkplan._kernels.image import Image, Read, combined, computed
from chunkplan._kernels.ir import INT32, INT64, DType, Node
from chunkplan._kernels.library.separable import windowed
from chunkplan._kernels.template import Operand, Slot, Template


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
    roots = loops.fold_all(0, parameter(1, INT64), firsts, take)
    return [Template(root, operands, (Slot(INT64), Slot(INT64))) for root in roots]
