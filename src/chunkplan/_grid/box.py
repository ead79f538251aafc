"""Axis-aligned boxes, and the ways in which a user may write one."""

from __future__ import annotations

import itertools
import math
import operator
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from types import EllipsisType
from typing import Any, TypeAlias

from chunkplan._errors import InputError

Shape: TypeAlias = tuple[int, ...]
Index: TypeAlias = tuple[int, ...]


@dataclass(frozen=True, slots=True, init=False)
class Box:
    """The voxels from `start` up to, but not including, `stop` on each axis."""

    start: Index
    stop: Index

    def __init__(self, start: Sequence[int], stop: Sequence[int]) -> None:
        # The scheduler makes several boxes per job, so checking is left to `as_box`.
        object.__setattr__(self, "start", tuple(start))
        object.__setattr__(self, "stop", tuple(stop))

    @property
    def shape(self) -> Shape:
        """The number of voxels on each axis."""
        return tuple(map(operator.sub, self.stop, self.start))

    @property
    def size(self) -> int:
        """The number of voxels."""
        return math.prod(map(operator.sub, self.stop, self.start))

    @property
    def slices(self) -> tuple[slice, ...]:
        """The index that picks this box out of the whole array."""
        return tuple(map(slice, self.start, self.stop))

    def __str__(self) -> str:
        return ",".join(f"{a}:{b}" for a, b in zip(self.start, self.stop, strict=True))


BoxLike: TypeAlias = Box | slice | int | EllipsisType | Sequence[slice | int | EllipsisType] | None


def whole(shape: Shape) -> Box:
    return Box((0,) * len(shape), shape)


def intersect(a: Box, b: Box) -> Box:
    start = tuple(map(max, a.start, b.start))
    return Box(start, tuple(map(max, start, map(min, a.stop, b.stop))))


def overlaps(a: Box, b: Box) -> bool:
    """Return whether two boxes share a voxel. Neither may be empty."""
    return all(map(operator.lt, a.start, b.stop)) and all(map(operator.lt, b.start, a.stop))


def contains(outer: Box, inner: Box) -> bool:
    return all(map(operator.le, outer.start, inner.start)) and all(
        map(operator.ge, outer.stop, inner.stop)
    )


def at(index: Index) -> Box:
    """Return the box of one voxel, or the span of one chunk."""
    return Box(index, [i + 1 for i in index])


def halves(box: Box, weights: Sequence[float]) -> tuple[Box, Box]:
    """Cut a box in two across the axis whose length, times its weight, is greatest."""
    shape = box.shape
    lengths = [(side > 1) * side * weight for side, weight in zip(shape, weights, strict=True)]
    axis = lengths.index(max(lengths))
    middle = box.start[axis] + shape[axis] // 2
    return (
        Box(box.start, (*box.stop[:axis], middle, *box.stop[axis + 1 :])),
        Box((*box.start[:axis], middle, *box.start[axis + 1 :]), box.stop),
    )


def in_halves(box: Box, weights: Sequence[float], max_size: int) -> Iterator[Box]:
    """Halve a box until no part is over `max_size`, and yield the parts, neighbours together."""
    pending = [box] if box.size else []
    while pending:
        if (part := pending.pop()).size <= max_size:
            yield part
        else:
            pending += reversed(halves(part, weights))


def hull(a: Box, b: Box) -> Box:
    """Return the smallest box that holds both."""
    return Box(tuple(map(min, a.start, b.start)), tuple(map(max, a.stop, b.stop)))


def grow(box: Box, margin: Shape) -> Box:
    return Box(
        tuple(map(operator.sub, box.start, margin)), tuple(map(operator.add, box.stop, margin))
    )


def grow_all(boxes: Sequence[Box], margin: Shape) -> Sequence[Box]:
    return [grow(box, margin) for box in boxes] if any(margin) else boxes


def slices_within(inner: Box, outer: Box) -> tuple[slice, ...]:
    """Return the index that picks `inner` out of an array which holds `outer`."""
    return tuple(
        slice(a - origin, b - origin)
        for a, b, origin in zip(inner.start, inner.stop, outer.start, strict=True)
    )


def points(box: Box) -> Iterator[Index]:
    """Yield every index in a box, in C order."""
    return itertools.product(*map(range, box.start, box.stop))


def as_box(box: BoxLike, shape: Shape) -> Box:
    """Check a user's box against an array's shape. Unlike NumPy, it never clips."""
    if box is None:
        return whole(shape)
    if isinstance(box, Box):
        box = _checked(box)
    else:
        box = _from_slices(list(box) if isinstance(box, tuple | list) else [box], shape)
    if len(box.start) != len(shape):
        raise InputError(f"the box {box} has {len(box.start)} axes, but the shape is {shape}")
    for axis, (start, stop, length) in enumerate(zip(box.start, box.stop, shape, strict=True)):
        if not (0 <= start <= length and 0 <= stop <= length):
            raise InputError(f"the box {box} is outside the shape {shape} on axis {axis}")
        if start > stop:
            raise InputError(f"the box {box} stops before it starts on axis {axis}")
    return box


def _checked(box: Box) -> Box:
    if len(box.start) != len(box.stop):
        raise InputError(f"a box's start {box.start} and stop {box.stop} differ in length")
    try:
        return Box(list(map(operator.index, box.start)), list(map(operator.index, box.stop)))
    except TypeError:
        raise InputError(f"a box is made of whole numbers, not {box!r}") from None


def spelled_out(items: list[Any], unnamed: int) -> list[Any]:
    """Put `unnamed` full slices in place of an index's first ellipsis, or at its end."""
    at = next((i for i, item in enumerate(items) if item is Ellipsis), len(items))
    return [*items[:at], *[slice(None)] * unnamed, *items[at + 1 :]]


def _from_slices(items: list[Any], shape: Shape) -> Box:
    named = len(spelled_out(items, 0))
    if named > len(shape):
        raise InputError(f"the box has {named} axes, but the shape is {shape}")
    spans = map(_span, spelled_out(items, len(shape) - named), shape)
    return Box(*zip(*spans, strict=True))


def _span(item: Any, length: int) -> tuple[int, int]:
    def position(value: Any, default: int) -> int:
        if value is None and isinstance(item, slice):
            return default
        try:
            number = operator.index(value)
        except TypeError:
            raise InputError(f"a box is made of slices of whole numbers, not {item!r}") from None
        return number + length if -length <= number < 0 else number

    if not isinstance(item, slice):
        start = position(item, 0)
        return start, start + 1
    if item.step not in (None, 1):
        raise InputError(f"a box has no step, but {item!r} does; read a coarser level instead")
    return position(item.start, 0), position(item.stop, length)


def positions(axis: slice) -> range:
    """Return the positions that a slice picks. The slice must have a start and a stop."""
    return range(axis.start, axis.stop, axis.step or 1)


def cut_slice(axis: slice, side: int) -> Iterator[tuple[int, slice, slice]]:
    """Yield each chunk that a slice touches, with the slice's place in it and in the result."""
    wanted = positions(axis)
    done = 0
    while done < len(wanted):
        index, start = divmod(wanted[done], side)
        count = min(len(wanted) - done, len(range(start, side, wanted.step)))
        stop = start + (count - 1) * wanted.step + 1
        yield index, slice(start, stop, wanted.step), slice(done, done + count)
        done += count
