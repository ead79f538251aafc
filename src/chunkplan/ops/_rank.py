"""Rank filters and morphology over a box, with `scipy.ndimage`'s conventions."""

from __future__ import annotations

import math
from collections.abc import Callable, Mapping, Sequence
from typing import Annotated, Any

import numpy as np
from numpy.typing import NDArray
from pydantic import Field

from chunkplan._devices import Array, Gathering, Session
from chunkplan._errors import InputError
from chunkplan._graph.geometry import Regrid
from chunkplan._graph.kernel_op import BoxSize, KernelOp, Site, is_compiled
from chunkplan._graph.op import Detail, Op, Step
from chunkplan._grid import Box, Shape
from chunkplan._grid.box import grow, intersect, slices_within, whole
from chunkplan._grid.info import Kind
from chunkplan._kernels import filters
from chunkplan._kernels.arithmetic import is_nan
from chunkplan._kernels.filters import MAX_VOXELS, first_maxima, median, mode, windowed
from chunkplan._kernels.ir import Node, apply, cast, const, select
from chunkplan._kernels.program import Image, combined
from chunkplan.ops._fields import Bound, BoxOp, PerPlane, Usual, box_sides, cut_sides
from chunkplan.ops._pointwise import Threshold

# --- Close each object of a labelling alone.
#
# A voxel's boxes may hold any number of labels, so this is no separable filter. It goes object by
# object, on the CPU.

# For sorting a block's labels, and for their numbers.
_WORK_BYTES_PER_VOXEL = 32


class LabelClosing(Step):
    can_use_gpu = False

    def __init__(self, op: Op, site: Site, sides: Shape, *, keeps_objects: bool) -> None:
        """Unless it `keeps_objects`, it gives only what closing adds."""
        self.op = op
        self.gives = site.info
        self.halo = tuple(side - 1 for side in sides)
        self.regrid = Regrid((1,) * len(sides))
        self._sides = sides
        self._mode = "constant" if site.padding == "zero" else "nearest"
        self._keeps_objects = keeps_objects

    def work_bytes(self, result: Shape) -> int:
        block = grow(whole(result), self.halo)
        inside = math.prod(map(min, block.shape, self.gives.shape))
        return 2 * block.size * self.gives.dtype.itemsize + inside * _WORK_BYTES_PER_VOXEL

    def run(
        self,
        blocks: Array | Gathering,
        boxes: Sequence[Box],
        session: Session,
        others: Sequence[Gathering],
    ) -> Array:
        results = np.zeros((len(boxes), *boxes[0].shape), self.gives.dtype)
        volume = whole(self.gives.shape)
        for result, block, box in zip(results, session.read(blocks), boxes, strict=True):
            read = grow(box, self.halo)
            inside = intersect(read, volume)
            wanted = intersect(box, volume)
            closed = self._closed(block[slices_within(inside, read)])
            result[slices_within(wanted, box)] = closed[slices_within(wanted, inside)]
        return results

    def _closed(self, labels: NDArray[Any]) -> NDArray[Any]:
        from scipy import ndimage

        result = np.zeros_like(labels)
        ids = np.unique(labels)
        places = ndimage.find_objects(np.searchsorted(ids, labels) + 1)
        # The least label comes last, and so wins.
        for label, place in zip(ids[::-1], places[::-1], strict=True):
            if label:
                near = tuple(
                    slice(max(span.start - side, 0), span.stop + side)
                    for span, side in zip(place, self._sides, strict=True)
                )
                own = labels[near] == label
                closed = ndimage.grey_closing(own.view(np.uint8), self._sides, mode=self._mode)
                is_free = (labels[near] == 0) | (own & self._keeps_objects)
                result[near][is_free & (closed != 0)] = label
        return result


# --- Rank filters and morphology over a box, with `scipy.ndimage`'s conventions.


class Median(BoxOp):
    """The median of a box, like `scipy.ndimage.median_filter`. NaN ranks above every number.

    Of labels it is the commonest one in the box, background included, the least winning a tie.
    """

    name = "median"
    _chooses_voxels = True

    # Its cost grows with the box's volume, and that of the others with its side.
    size: Annotated[BoxSize, Usual(1, 15, is_odd=True)] = Field(
        description=BoxOp.model_fields["size"].description, examples=[3], kw_only=False
    )

    def op_image(self, source: Image, site: Site) -> Image:
        sizes = self.op_sizes(site)
        if math.prod(sizes) > MAX_VOXELS:
            raise InputError(f"{self.name}'s box {sizes} has over {MAX_VOXELS:,} voxels")
        rank = mode if site.info.kind == "label" else median
        return rank(source, sizes, cut_sides(sizes, site))

    def op_detail(self, given: Detail, site: Site) -> Detail | None:
        """It smooths an image, but changes a mask's share."""
        return Detail.ROUGH if site.info.kind == "image" else None


class Erode(BoxOp):
    """The least voxel of a box, like `scipy.ndimage.grey_erosion`.

    Of labels, each object shrinks alone, from other objects as from the background.
    """

    name = "erode"
    _chooses_voxels = True

    def op_image(self, source: Image, site: Site) -> Image:
        return _eroded(source, self.op_sizes(site), site)


class Dilate(BoxOp):
    """The greatest voxel of a box, like `scipy.ndimage.grey_dilation`.

    Labels grow into background only. A voxel takes the nearest in its box, counted in voxels, and
    the least of those that are equally near.
    """

    name = "dilate"
    _chooses_voxels = True

    def op_image(self, source: Image, site: Site) -> Image:
        return _dilated(source, self.op_sizes(site), site)


class Open(BoxOp):
    """Remove what is bright and smaller than a box, like `scipy.ndimage.grey_opening`.

    Of labels, each object is opened alone.
    """

    name = "open"
    _chooses_voxels = True

    def op_image(self, source: Image, site: Site) -> Image:
        return _opened(source, self.op_sizes(site), site)


class Close(BoxOp):
    """Fill what is dark and smaller than a box, like `scipy.ndimage.grey_closing`.

    Of labels, each object is closed alone, and fills background only. Where several would fill a
    voxel, the least label does. That runs on the CPU.
    """

    name = "close"
    _chooses_voxels = True

    def op_image(self, source: Image, site: Site) -> Image:
        return _closed(source, self.op_sizes(site), site)

    def op_compiles_for(self, kind: Kind) -> bool:
        return kind != "label"

    def op_step(self, site: Site, others: Mapping[str, object]) -> Step | None:
        return _label_closing(self, site, keeps_objects=True)


class TopHat(BoxOp):
    """Remove the background: keep what is smaller than a box, like `scipy.ndimage.white_tophat`.

    With `dark`, it keeps dark detail, like `black_tophat`. Integers saturate instead of wrapping.
    Of labels it gives labels: what `Open` removes, or with `dark` what `Close` adds.
    """

    name = "top_hat"
    op_keeps_range = _is_difference = True

    size: BoxSize = Field(
        description="Wider than the objects to keep, in voxels or physical (5 um)",
        examples=[25],
        kw_only=False,
    )
    dark: bool = Field(
        default=False, kw_only=True, description="Keep dark detail instead of bright"
    )

    def op_image(self, source: Image, site: Site) -> Image:
        if self.dark:
            return combined(_excess, _closed(source, self.op_sizes(site), site), source)
        return combined(_excess, source, _opened(source, self.op_sizes(site), site))

    def op_compiles_for(self, kind: Kind) -> bool:
        return not self.dark or kind != "label"

    def op_step(self, site: Site, others: Mapping[str, object]) -> Step | None:
        return _label_closing(self, site, keeps_objects=False)

    def op_kind(self, site: Site) -> Kind:
        return site.info.kind

    def op_keeps_dtype(self, site: Site) -> bool:
        # The difference of two halves may be no half.
        return site.info.dtype.kind != "f"


class LocalMaxima(KernelOp):
    """A uint8 mask of spots: the voxels above `threshold` that none in their box exceeds.

    A tie in a box goes to its first voxel, so a saturated spot counts once. NaN is ignored.
    `size` and `per_plane` are as for `Median`. Smooth first, or noise is full of spots.
    """

    name = "local_maxima"

    size: BoxSize = Field(
        description="The box that a spot is the brightest in, in voxels or physical (1 um)",
        examples=[9],
        kw_only=False,
    )
    threshold: Bound = Field(default=0.0, kw_only=False, description="Spots are above this")
    per_plane: PerPlane = False

    def op_image(self, source: Image, site: Site) -> Image:
        sizes = box_sides(self.size, site, self.name, per_plane=self.per_plane)
        if source.dtype.kind == "f":
            source = combined(_lowest_if_nan, source)
        is_faint = Threshold(-math.inf, self.threshold).op_image(source, site)
        maxima = first_maxima(source, cut_sides(sizes, site), pads_zeros=site.padding == "zero")
        return combined(_without, maxima, is_faint)

    def op_kind(self, site: Site) -> Kind:
        return "mask"


def _eroded(image: Image, sizes: Shape, site: Site) -> Image:
    if site.info.kind == "label":
        return _of_labels(filters.eroded, image, cut_sides(sizes, site))
    return windowed("min", image, cut_sides(sizes, site))


def _dilated(image: Image, sizes: Shape, site: Site) -> Image:
    if site.info.kind == "label":
        return _of_labels(filters.dilated, image, cut_sides(sizes, site))
    return _greatest(image, cut_sides(sizes, site))


def _opened(image: Image, sizes: Shape, site: Site) -> Image:
    eroded = _eroded(image, sizes, site)
    if site.info.kind == "label":
        # No box holds what is left of two objects.
        return _of_labels(_greatest, eroded, _second_sides(sizes, site))
    return _greatest(eroded, _second_sides(sizes, site))


def _closed(image: Image, sizes: Shape, site: Site) -> Image:
    return windowed("min", _dilated(image, sizes, site), _second_sides(sizes, site))


def _label_closing(op: BoxOp, site: Site, *, keeps_objects: bool) -> Step | None:
    if not is_compiled(op):
        return None
    return LabelClosing(op, site, cut_sides(op.op_sizes(site), site), keeps_objects=keeps_objects)


def _greatest(image: Image, sizes: Shape) -> Image:
    return windowed("max", image, sizes, is_mirrored=True)


def _second_sides(sizes: Shape, site: Site) -> Shape:
    """After a box that spans an axis from every voxel, nothing varies along that axis."""
    if site.padding == "zero":
        return cut_sides(sizes, site)
    return tuple(1 if s >= 2 * n - 1 else s for s, n in zip(sizes, site.info.shape, strict=True))


def _of_labels(function: Callable[[Image, Shape], Image], image: Image, sizes: Shape) -> Image:
    unsigned = combined(cast, image, np.dtype(f"u{image.dtype.itemsize}"))
    return combined(cast, function(unsigned, sizes), image.dtype)


def _excess(a: Node, b: Node) -> Node:
    difference = apply("sub", a, b)
    if a.dtype.kind == "f":
        return difference
    limits = np.iinfo(a.dtype)
    # Only zero padding can put `a` below `b`.
    is_below = apply("lt", a, b)
    if a.dtype.kind == "u":
        return select(is_below, 0, difference)
    has_wrapped = apply("xor", is_below, apply("lt", difference, 0))
    return select(has_wrapped, select(is_below, const(limits.min, a.dtype), limits.max), difference)


def _lowest_if_nan(x: Node) -> Node:
    return select(is_nan(x), -math.inf, x)


def _without(a: Node, b: Node) -> Node:
    return select(apply("eq", b, 0), a, 0)
