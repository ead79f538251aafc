"""Rank filters and morphology over a box, with `scipy.ndimage`'s conventions."""

from __future__ import annotations

import math
from typing import Annotated

import numpy as np
from pydantic import Field

from chunkplan._errors import InputError
from chunkplan._graph.kernel_op import KernelOp, Site
from chunkplan._graph.sizes import BoxSize
from chunkplan._grid import Shape
from chunkplan._grid.info import Kind
from chunkplan._kernels.algebra import apply, cast, const, select
from chunkplan._kernels.image import Image, combined
from chunkplan._kernels.ir import UINT8, Node
from chunkplan._kernels.library.median import MOST_VOXELS, median
from chunkplan._kernels.library.separable import windowed
from chunkplan.ops._boxes import BoxOp, box_sides
from chunkplan.ops._fields import Bound, PerPlane
from chunkplan.ops._hints import Usual
from chunkplan.ops._pointwise import Threshold


class Median(BoxOp):
    """The median of a box, like `scipy.ndimage.median_filter`. NaN ranks above every number."""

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
        return median(source, sizes)


class Erode(BoxOp):
    """The least voxel of a box, like `scipy.ndimage.grey_erosion`."""

    name = "erode"
    _chooses_voxels = True

    def _image(self, source: Image, site: Site) -> Image:
        return _eroded(source, self._sizes(site))


class Dilate(BoxOp):
    """The greatest voxel of a box, like `scipy.ndimage.grey_dilation`."""

    name = "dilate"
    _chooses_voxels = True

    def _image(self, source: Image, site: Site) -> Image:
        return _dilated(source, self._sizes(site))


class Open(BoxOp):
    """Remove what is bright and smaller than a box, like `scipy.ndimage.grey_opening`."""

    name = "open"
    _chooses_voxels = True

    def _image(self, source: Image, site: Site) -> Image:
        return _opened(source, self._sizes(site))


class Close(BoxOp):
    """Fill what is dark and smaller than a box, like `scipy.ndimage.grey_closing`."""

    name = "close"
    _chooses_voxels = True

    def _image(self, source: Image, site: Site) -> Image:
        return _closed(source, self._sizes(site))


class TopHat(BoxOp):
    """Remove the background: keep what is smaller than a box, like `scipy.ndimage.white_tophat`.

    With `dark`, it keeps dark detail, like `black_tophat`. Integers saturate instead of wrapping.
    """

    name = "top_hat"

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
            return combined(_excess, _closed(source, self._sizes(site)), source)
        return combined(_excess, source, _opened(source, self._sizes(site)))

    def _kind(self, site: Site) -> Kind:
        return "mask" if site.info.kind == "mask" else "image"

    def _keeps_dtype(self, site: Site) -> bool:
        # The difference of two halves may be no half.
        return site.info.dtype.kind != "f"


class LocalMaxima(KernelOp):
    """A uint8 mask of spots: the voxels above `threshold` that none in their box exceeds.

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
        is_faint = Threshold(-math.inf, self.threshold)._image(source, site)
        return combined(_is_spot, source, windowed("max", source, sizes), is_faint)

    def _kind(self, site: Site) -> Kind:
        return "mask"


def _eroded(image: Image, sizes: Shape) -> Image:
    return windowed("min", image, sizes)


def _dilated(image: Image, sizes: Shape) -> Image:
    return windowed("max", image, sizes, is_mirrored=True)


def _opened(image: Image, sizes: Shape) -> Image:
    return _dilated(_eroded(image, sizes), sizes)


def _closed(image: Image, sizes: Shape) -> Image:
    return _eroded(_dilated(image, sizes), sizes)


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


def _is_spot(x: Node, greatest: Node, is_faint: Node) -> Node:
    return cast(apply("and", apply("eq", x, greatest), apply("eq", is_faint, 0)), UINT8)
