"""Where a warp takes each voxel from: the geometry of a field, an affine map and a level."""

from __future__ import annotations

import math
from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple, TypeAlias

import numpy as np
from numpy.typing import NDArray

from chunkplan._devices import Padding
from chunkplan._errors import InputError
from chunkplan._graph.align import grid_text
from chunkplan._graph.node import Node
from chunkplan._graph.sizes import length_ratio
from chunkplan._graph.step import check_real
from chunkplan._grid import ArrayInfo, Box, Shape
from chunkplan._grid.info import spatial_axes
from chunkplan._kernels import warping
from chunkplan._kernels.ir import DType

# An interpolated value may pass its nodes' range by a rounding error.
_SLACK = 1e-6

Part: TypeAlias = tuple[tuple[slice, ...], NDArray[Any]]
"""Some nodes, after their place in a box of the field."""


class FieldLayout(NamedTuple):
    """Where the values of a batch of the field lie, counted in values."""

    block: int
    components: Shape
    strides: Shape
    """On each axis of the field."""


def component_axis(field: ArrayInfo, image: ArrayInfo) -> int:
    """The axis of `field` that lists a displacement along each spatial axis of `image`."""
    letters = [letter for letter in image.axes if letter in "zyx"]
    # A bare (2, y, x) array opens as z y x.
    axis = field.axes.index("c") if "c" in field.axes else 0
    rest = {a: n for i, (a, n) in enumerate(zip(field.axes, field.shape, strict=True)) if i != axis}
    times = dict(zip(image.axes, image.shape, strict=True)).get("t")
    if (
        field.shape[axis] != len(letters)
        or rest.pop("t", 1) not in (1, times)
        or [*rest] != letters
    ):
        raise InputError(
            f"a field needs a c axis with a displacement for each of {''.join(letters)}, and then "
            f"those axes; the input is {grid_text(image)}, but the field is {grid_text(field)}"
        )
    check_real(field, "a field")
    return axis


def lattice(field: Node, level: ArrayInfo, image: Node) -> NDArray[Any]:
    """The spacing and the first node of a level of `field`, in level-0 voxels of `image`.

    A field whose source says nothing that places it on the image is spread evenly over that.
    """
    own, ruler = image.info(0), field.root_at(0)[0].info(0)
    letters = [letter for letter in own.axes if letter in "zyx"]
    (_, sizes, offsets), (_, steps, firsts) = (_along(each, letters) for each in (own, level))
    units = [[info.units[info.axes.index(a)] for a in letters] for info in (level, own)]
    lengths, marks, zeros = _along(ruler, letters)
    is_bare = (marks == 1).all() and not zeros.any() and not any(units[0])
    if is_bare or (any(units[0]) and not any(units[1])):
        # The image may have been regridded too, from a source that is the field's equal.
        whole = _along(image.root_at(0)[0].info(0), letters)
        count, size, start = whole if (whole[0] == lengths).all() else _along(own, letters)
        scale = count / lengths * size / marks
        steps, firsts = steps * scale, (firsts - zeros + marks / 2) * scale - size / 2 + start
    else:
        scale = np.array(list(map(length_ratio, *units)))
        steps, firsts = steps * scale, firsts * scale
    return _tidied(np.array([steps, firsts - offsets]) / sizes)


def _along(info: ArrayInfo, letters: Sequence[str]) -> NDArray[Any]:
    """The shape, the voxel size and the offset on these axes."""
    axes = [info.axes.index(letter) for letter in letters]
    return np.take([info.shape, info.voxel_size, info.offset], axes, axis=1)


def _tidied(values: NDArray[Any]) -> NDArray[Any]:
    """Metadata is decimal: a ratio that is off in its last bits must not ask for another node."""
    return np.where(abs(values - (near := np.rint(values * 64) / 64)) < 1e-9, near, values)


def _range(values: NDArray[Any]) -> tuple[float, float]:
    """As the kernels take them."""
    if math.isnan(least := float(values.min())):
        return _range(np.where(np.isnan(values), 0, values))
    return least, float(values.max())


class Displacement:
    """Its vectors have an entry for each spatial axis, and count voxels of one level."""

    def __init__(
        self,
        images: Node,
        level: int,
        fields: tuple[Node, int] | None,
        affine: NDArray[Any],
        padding: Padding,
    ) -> None:
        """`fields` has a level of its own. `affine` has a row per axis, in level-0 voxels."""
        image, finest = images.info(level), images.info(0)
        field = None if fields is None else fields[0].info(fields[1])
        self._image, self._field = image, field
        self.axes = list(spatial_axes(image.axes))
        sizes, ndim = np.take(finest.voxel_size, self.axes), len(self.axes)
        step = _tidied(np.take(image.voxel_size, self.axes) / sizes)
        origin = _tidied(np.subtract(image.offset, finest.offset)[self.axes] / sizes)
        self._gains, self._matrix = 1 / step, affine[:, :-1] * step / step[:, None]
        self._shift = (affine[:, :-1] @ origin - origin + affine[:, -1]) / step
        self._only_shifts = bool((affine[:, :-1] == np.eye(ndim)).all())
        self._lengths = np.take(image.shape, self.axes)
        self._beyond = int(padding == "zero")
        """How far past the volume a position can still make a difference."""
        self._nodes_per_voxel = self._first_node = self._last_node = np.zeros(ndim)
        if field is not None and fields is not None:
            self._component = component_axis(field, finest)
            self._field_axes = [field.axes.index(image.axes[axis]) for axis in self.axes]
            spacing, first = lattice(fields[0], field, images)
            self._nodes_per_voxel, self._first_node = step / spacing, (origin - first) / spacing
            self._last_node = np.take(field.shape, self._field_axes) - 1.0

    def field_box(self, box: Box) -> Box:
        """The nodes that the voxels of `box` are interpolated from."""
        field = self._field
        assert field is not None
        start, stop = [0] * len(field.shape), list(field.shape)
        for i, (axis, own) in enumerate(zip(self.axes, self._field_axes, strict=True)):
            low, high = (
                min(max(at * self._nodes_per_voxel[i] + self._first_node[i], 0), self._last_node[i])
                for at in (box.start[axis], box.stop[axis] - 1)
            )
            start[own], stop[own] = math.floor(low), math.ceil(high) + 1
        if "t" in field.axes and stop[own := field.axes.index("t")] > 1:
            start[own] = box.start[self._image.axes.index("t")]
            stop[own] = start[own] + 1
        return Box(start, stop)

    def field_extent(self, shape: Shape) -> Shape:
        """The largest `field_box` of a box of this shape."""
        field = self._field
        assert field is not None
        extent = [length if i == self._component else 1 for i, length in enumerate(field.shape)]
        for i, (axis, own) in enumerate(zip(self.axes, self._field_axes, strict=True)):
            nodes, first = self._nodes_per_voxel[i], self._first_node[i]
            spare = 1 if nodes % 1 == first % 1 == 0 else 2
            extent[own] = min(math.ceil((shape[axis] - 1) * nodes) + spare, field.shape[own])
        return tuple(extent)

    def image_extent(self, shape: Shape, margin: int) -> Shape:
        """Of what a box of this shape reads, if its displacements differ by at most `margin`."""
        spans = abs(self._matrix) @ (np.take(shape, self.axes) - 1 + margin)
        sides = np.minimum(np.ceil(spans) + 2, self._lengths + 2 * self._beyond)
        return self._placed(shape, sides)

    def image_box(self, box: Box, parts: Iterable[Part], *, nearest: bool) -> Box:
        """What `box` reads, given all of its `field_box`. It overhangs for zero padding."""
        ranges: list[list[float]] = [[] for _ in self.axes]
        for place, nodes in parts:
            components = np.moveaxis(nodes, self._component, 0)
            for known, values in zip(ranges[place[self._component]], components, strict=True):
                known += _range(values)
        ends = np.array([(min(each, default=0), max(each, default=0)) for each in ranges])
        least, most = np.clip(ends.T, -warping.FARTHEST, warping.FARTHEST)
        low = np.take(box.start, self.axes) + least * self._gains
        high = np.take(box.stop, self.axes) - 1 + most * self._gains
        ends = np.sort([self._matrix * low, self._matrix * high], axis=0).sum(axis=2) + self._shift
        is_exact = (least == most) & self._only_shifts
        ends += [[-_SLACK], [_SLACK]] * ~is_exact
        first, last = np.floor(ends + 0.5) if nearest else (np.floor(ends[0]), np.ceil(ends[1]))
        # A block is padded from the voxels that it has, so it keeps one inside the volume.
        first = np.clip(first, -self._beyond, self._lengths - 1)
        last = np.clip(last, 0, self._lengths - 1 + self._beyond)
        return Box(self._placed(box.start, first), self._placed(box.stop, last + 1))

    def _placed(self, others: Shape, spatial: NDArray[Any]) -> Shape:
        own = dict(zip(self.axes, map(int, spatial), strict=True))
        return tuple(own.get(axis, other) for axis, other in enumerate(others))

    def layout_of(self, shape: Shape) -> FieldLayout:
        """Of contiguous blocks of the field."""
        if self._field is None:
            return FieldLayout(1, (0,) * len(self.axes), (0,) * len(self._image.axes))
        strides = tuple(math.prod(shape[axis + 1 :]) for axis in range(len(shape)))
        components = tuple(i * strides[self._component] for i in range(len(self.axes)))
        return FieldLayout(math.prod(shape), components, strides)

    def layout_in_place(self, parts: Sequence[Part], dtype: DType) -> FieldLayout | None:
        """From the first part on, if each component is in one part and all are stored alike."""
        planes = [
            each
            for _, part in parts
            for each in np.split(part, part.shape[self._component], self._component)
        ]
        kinds = {(each.dtype, each.strides, each.flags.aligned) for each in planes}
        if len(planes) != len(self.axes) or kinds != {(dtype, planes[0].strides, True)}:
            return None
        offsets = ((each.ctypes.data - planes[0].ctypes.data) // dtype.itemsize for each in planes)
        return FieldLayout(0, tuple(offsets), tuple(s // dtype.itemsize for s in planes[0].strides))

    def table(
        self,
        boxes: Sequence[Box],
        images: Sequence[Box],
        fields: Sequence[Box],
        shapes: tuple[Shape, Shape],
        layout: FieldLayout,
    ) -> NDArray[Any]:
        """For the kernels. `shapes` are those of a block of the result and of the image."""
        ndim, own = len(self.axes), self.axes if self._field is None else self._field_axes
        matrix = np.eye(3)
        matrix[-ndim:, -ndim:] = self._matrix

        def zyx(values: Any, others: float = 0) -> list[float]:
            return [*[others] * (3 - ndim), *values]

        def spatial(values: Shape, others: int = 0, axes: Sequence[int] = self.axes) -> list[float]:
            return zyx((values[axis] for axis in axes), others)

        words = [len(boxes), layout.block, *spatial(shapes[0], 1), *spatial(shapes[1], 1)]
        words += zyx(layout.components) + spatial(layout.strides, 0, own)
        words += zyx(self._nodes_per_voxel) + zyx(self._first_node)
        words += [*zyx(self._last_node), *zyx(self._gains), *matrix.flat, *zyx(self._shift)]
        for box, image, nodes in zip(boxes, images, fields, strict=True):
            words += spatial(box.start) + spatial(box.shape, 1)
            words += spatial(image.start) + spatial(image.stop, 1) + spatial(nodes.start, 0, own)
        return np.array(words, np.float64)
