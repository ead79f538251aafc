"""Rank filters and morphology over a box, with `scipy.ndimage`'s conventions."""

from __future__ import annotations

import math
from collections.abc import Callable, Mapping
from typing import Annotated

import numpy as np
from pydantic import Field

from chunkplan._errors import InputError
from chunkplan._graph.detail import Detail
from chunkplan._graph.kernel_op import KernelOp, Site, is_compiled
from chunkplan._graph.sizes import BoxSize
from chunkplan._graph.step import Step
from chunkplan._grid import Shape
from chunkplan._grid.info import Kind
from chunkplan._kernels.algebra import apply, cast, const, select
from chunkplan._kernels.arithmetic import is_nan
from chunkplan._kernels.image import Image, combined
from chunkplan._kernels.ir import Node
from chunkplan._kernels.library import labels
from chunkplan._kernels.library.median import MOST_VOXELS, median, mode
from chunkplan._kernels.library.separable import first_maxima, windowed
from chunkplan.ops._boxes import BoxOp, box_sides, cut_sides
from chunkplan.ops._fields import Bound, PerPlane
from chunkplan.ops._hints import Usual
from chunkplan.ops._label_closing import LabelClosing
from chunkplan.ops._pointwise import Threshold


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

    def _image(self, source: Image, site: Site) -> Image:
        sizes = self._sizes(site)
        if math.prod(sizes) > MOST_VOXELS:
            raise InputError(f"{self.name}'s box {sizes} has over {MOST_VOXELS:,} voxels")
        rank = mode if site.info.kind == "label" else median
        return rank(source, sizes, cut_sides(sizes, site))

    def _detail(self, given: Detail, site: Site) -> Detail | None:
        """It smooths an image, but changes a mask's share."""
        return Detail.ROUGH if site.info.kind == "image" else None


class Erode(BoxOp):
    """The least voxel of a box, like `scipy.ndimage.grey_erosion`.

    Of labels, each object shrinks alone, from other objects as from the background.
    """

    name = "erode"
    _chooses_voxels = True

    def _image(self, source: Image, site: Site) -> Image:
        return _eroded(source, self._sizes(site), site)


class Dilate(BoxOp):
    """The greatest voxel of a box, like `scipy.ndimage.grey_dilation`.

    Labels grow into background only. A voxel takes the nearest in its box, counted in voxels, and
    the least of those that are equally near.
    """

    name = "dilate"
    _chooses_voxels = True

    def _image(self, source: Image, site: Site) -> Image:
        return _dilated(source, self._sizes(site), site)


class Open(BoxOp):
    """Remove what is bright and smaller than a box, like `scipy.ndimage.grey_opening`.

    Of labels, each object is opened alone.
    """

    name = "open"
    _chooses_voxels = True

    def _image(self, source: Image, site: Site) -> Image:
        return _opened(source, self._sizes(site), site)


class Close(BoxOp):
    """Fill what is dark and smaller than a box, like `scipy.ndimage.grey_closing`.

    Of labels, each object is closed alone, and fills background only. Where several would fill a
    voxel, the least label does. That runs on the CPU.
    """

    name = "close"
    _chooses_voxels = True

    def _image(self, source: Image, site: Site) -> Image:
        return _closed(source, self._sizes(site), site)

    def _compiles_for(self, kind: Kind) -> bool:
        return kind != "label"

    def _step(self, site: Site, others: Mapping[str, object]) -> Step | None:
        return _label_closing(self, site, keeps_objects=True)


class TopHat(BoxOp):
    """Remove the background: keep what is smaller than a box, like `scipy.ndimage.white_tophat`.

    With `dark`, it keeps dark detail, like `black_tophat`. Integers saturate instead of wrapping.
    Of labels it gives labels: what `Open` removes, or with `dark` what `Close` adds.
    """

    name = "top_hat"
    _keeps_range = _is_difference = True

    size: BoxSize = Field(
        description="Wider than the objects to keep, in voxels or physical (5 um)",
        examples=[25],
        kw_only=False,
    )
    dark: bool = Field(
        default=False, kw_only=True, description="Keep dark detail instead of bright"
    )

    def _image(self, source: Image, site: Site) -> Image:
        if self.dark:
            return combined(_excess, _closed(source, self._sizes(site), site), source)
        return combined(_excess, source, _opened(source, self._sizes(site), site))

    def _compiles_for(self, kind: Kind) -> bool:
        return not self.dark or kind != "label"

    def _step(self, site: Site, others: Mapping[str, object]) -> Step | None:
        return _label_closing(self, site, keeps_objects=False)

    def _kind(self, site: Site) -> Kind:
        return site.info.kind

    def _keeps_dtype(self, site: Site) -> bool:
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

    def _image(self, source: Image, site: Site) -> Image:
        sizes = box_sides(self.size, site, self.name, per_plane=self.per_plane)
        if source.dtype.kind == "f":
            source = combined(_lowest_if_nan, source)
        is_faint = Threshold(-math.inf, self.threshold)._image(source, site)
        maxima = first_maxima(source, cut_sides(sizes, site), pads_zeros=site.padding == "zero")
        return combined(_without, maxima, is_faint)

    def _kind(self, site: Site) -> Kind:
        return "mask"


def _eroded(image: Image, sizes: Shape, site: Site) -> Image:
    if site.info.kind == "label":
        return _of_labels(labels.eroded, image, cut_sides(sizes, site))
    return windowed("min", image, cut_sides(sizes, site))


def _dilated(image: Image, sizes: Shape, site: Site) -> Image:
    if site.info.kind == "label":
        return _of_labels(labels.dilated, image, cut_sides(sizes, site))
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
    return LabelClosing(op, site, cut_sides(op._sizes(site), site), keeps_objects=keeps_objects)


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
