"""Gaussian filters, and filters over a box, with `scipy.ndimage`'s conventions."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable, Mapping, Sequence
from typing import Annotated, Any

import numpy as np
from numpy.typing import NDArray
from pydantic import Field

from chunkplan._devices import Array, Session
from chunkplan._errors import InputError
from chunkplan._graph.geometry import Regrid, check_halo
from chunkplan._graph.kernel_op import Gives, KernelOp, PerChannel, is_compiled
from chunkplan._graph.op import Detail, Op, Site
from chunkplan._graph.steps import MakesStep, Step, shrinks
from chunkplan._grid import Box, Shape
from chunkplan._grid.box import grow, intersect, slices_within, whole
from chunkplan._grid.info import Kind, length_ratio, short_unit
from chunkplan._kernels import filters
from chunkplan._kernels.arithmetic import is_nan, real_for
from chunkplan._kernels.filters import (
    MAX_VOXELS,
    Taps,
    correlated,
    divided,
    first_maxima,
    median,
    mode,
    sum_dtype,
    summed,
    windowed,
)
from chunkplan._kernels.ir import FLOAT64, Node, apply, cast, const, select
from chunkplan._kernels.program import Image, combined
from chunkplan.ops._fields import Bound, BoxSize, Finite, Hint, PerPlane, Size, Usual, in_voxels
from chunkplan.ops._pointwise import Threshold
from chunkplan.ops._statistics import TakesIntensities

# At this many voxels of a level, averaging lowers even a point's peak by only a few percent.
_MIN_RESOLVED_SIGMA = 2
# Under this many voxels, a sampled second derivative gives mostly the negated image.
_MIN_SAMPLED_SIGMA = 0.8
# A derivative this narrow is a difference of neighbours already.
_MIN_DERIVATIVE_SIGMA = 0.2

_Sigma = Annotated[
    Size, Field(description="Width in voxels (2, or 1, 2, 2 per axis) or physical (0.5 um)")
]
_Truncate = Annotated[
    float, Field(gt=0, le=100, description="Radius, in standard deviations"), Usual(1, 8), Hint.RARE
]

# Closing labels needs this much to sort a block's labels and to number them.
_WORK_BYTES_PER_VOXEL = 32


class _SigmaOp(KernelOp):
    sigma: _Sigma = Field(examples=[2.0], kw_only=False)
    truncate: _Truncate = Field(default=4.0, kw_only=False)
    per_plane: PerPlane = False


class Gaussian(_SigmaOp):
    """Smooth the spatial axes, like `scipy.ndimage.gaussian_filter`.

    Parameters
    ----------
    sigma : float, str or tuple
        The standard deviation in level-0 voxels (``2``, ``(1, 2, 2)``) or physical
        (``"0.5 um"``). An axis with 0 is left alone.
    truncate : float, default 4.0
        The filter's radius, in standard deviations.
    per_plane : bool, default False
        Leave z alone.
    """

    name = "gaussian"
    op_gives = Gives.MEANS
    _is_linear = True

    def op_detail(self, given: Detail, site: Site) -> Detail | None:
        return _Bell(self, self.sigma, site).detail(given) or super().op_detail(given, site)

    def op_image(self, source: Image, site: Site) -> Image:
        return _Bell(self, self.sigma, site).applied(source)


class DifferenceOfGaussians(KernelOp):
    """Keep detail of one scale: a narrow Gaussian less a wide one.

    Parameters
    ----------
    low_sigma : float, str or tuple
    high_sigma : float, str, tuple or None, default None
        None for 1.6 times `low_sigma`.
    truncate, per_plane
        As for `Gaussian`.
    """

    name = "difference_of_gaussians"
    op_gives = Gives.DERIVATIVES

    low_sigma: _Sigma = Field(examples=[2.0], kw_only=False)
    high_sigma: Size | None = Field(
        default=None, kw_only=False, description="The wider one; empty for 1.6 times low sigma"
    )
    truncate: _Truncate = Field(default=4.0, kw_only=False)
    per_plane: PerPlane = False

    def op_detail(self, given: Detail, site: Site) -> Detail | None:
        sigmas = filter(None, (self.low_sigma, self.high_sigma))
        details = [_Bell(self, sigma, site).detail(given) for sigma in sigmas]
        return Detail.FULL if self.low_sigma and all(details) else None

    def op_image(self, source: Image, site: Site) -> Image:
        if self.high_sigma is None:
            wide = _Bell(self, self.low_sigma, site, stretch=1.6)
        else:
            wide = _Bell(self, self.high_sigma, site)
        narrow = _Bell(self, self.low_sigma, site)
        return combined(_difference, narrow.applied(source), wide.applied(source))


class _Derivative(_SigmaOp):
    op_gives = Gives.DERIVATIVES

    def op_detail(self, given: Detail, site: Site) -> Detail | None:
        return _Bell(self, self.sigma, site).detail(given)


class LaplacianOfGaussian(_Derivative):
    """Second derivatives, negative in bright blobs, like `scipy.ndimage.gaussian_laplace`.

    The parameters are those of `Gaussian`. Derivatives are per shortest side of a level-0 voxel,
    on every axis and at every level.
    """

    name = "laplacian_of_gaussian"

    def op_image(self, source: Image, site: Site) -> Image:
        return combined(_total, *_Bell(self, self.sigma, site).derivatives(source, 2))


class GradientMagnitude(_Derivative):
    """The strength of edges, like `scipy.ndimage.gaussian_gradient_magnitude`.

    The parameters are those of `Gaussian`. Derivatives are per shortest side of a level-0 voxel,
    on every axis and at every level.
    """

    name = "gradient_magnitude"

    sigma: _Sigma = Field(examples=[1.5], kw_only=False)

    def op_image(self, source: Image, site: Site) -> Image:
        return combined(_length, *_Bell(self, self.sigma, site).derivatives(source, 1))


class UnsharpMask(KernelOp):
    """Sharpen: ``x + amount * (x - gaussian(x))``.

    The other parameters are those of `Gaussian`.
    """

    name = "unsharp_mask"
    op_gives = Gives.MEANS
    any_level = True

    sigma: _Sigma = Field(examples=[2.0], kw_only=False)
    amount: Annotated[PerChannel[Finite], Usual(0, 5)] = Field(
        default=1.0, kw_only=False, description="How much detail is added"
    )
    truncate: _Truncate = Field(default=4.0, kw_only=False)
    per_plane: PerPlane = False

    def op_image(self, source: Image, site: Site) -> Image:
        smooth = _Bell(self, self.sigma, site).applied(source)
        return combined(_sharpened, source, smooth, np.float64(self.amount))


class _Bell:
    """A Gaussian's widths at one level."""

    def __init__(
        self,
        op: _SigmaOp | DifferenceOfGaussians | UnsharpMask,
        sigma: Size,
        site: Site,
        stretch: float = 1.0,
    ) -> None:
        widths = in_voxels(sigma, site, f"{op.name}'s sigma", per_plane=op.per_plane)
        self._sigmas = {axis: stretch * width for axis, width in enumerate(widths) if width}
        self._name = op.name
        self._truncate = op.truncate
        self._site = site

    def detail(self, given: Detail) -> Detail | None:
        """Return full detail if the filter leaves nothing too small for the level, or None."""
        info = self._site.info
        finest = self._site.finest
        shrunk = [axis for axis, length in enumerate(info.shape) if length < finest.shape[axis]]
        is_wide = all(self._sigmas.get(axis, 0) >= _MIN_RESOLVED_SIGMA for axis in shrunk)
        return Detail.FULL if is_wide and given in (Detail.FULL, Detail.AVERAGED) else None

    def applied(self, source: Image, derivative: tuple[int, Taps] | None = None) -> Image:
        """Smooth an image. `derivative` is an axis, with taps that replace the bell's along it."""
        taps = {}
        for axis, sigma in self._sigmas.items():
            if derivative is not None and axis == derivative[0]:
                taps[axis] = self._folded(derivative[1], axis)
            elif len((each := self._folded(_bell(sigma, self._radius(sigma)), axis)).weights) > 1:
                taps[axis] = each
        return correlated(source, taps) if taps else combined(cast, source, real_for(source.dtype))

    def derivatives(self, source: Image, order: int) -> list[Image]:
        """Return the derivative along each axis, per shortest side of a level-0 voxel."""
        if not self._sigmas:
            raise InputError(f"{self._name}'s sigma must be above 0 on some spatial axis")
        info = self._site.info
        shrunk = shrinks(info, self._site.finest)
        sides = self._finest_sides()
        at_finest = [sigma * shrunk[info.axes[axis]] for axis, sigma in self._sigmas.items()]
        is_sampled = order == 1 or min(at_finest) >= _MIN_SAMPLED_SIGMA
        is_like_scipy = is_sampled and all(side == 1 for side in sides.values())
        images = []
        for axis, sigma in self._sigmas.items():
            if is_like_scipy:
                taps = _sampled_derivative(sigma, self._radius(sigma), order)
            else:
                width = max(sigma, _MIN_DERIVATIVE_SIGMA)
                taps = _exact_derivative(width, max(self._radius(width), 1), order)
            scale = (sides[axis] * shrunk[info.axes[axis]]) ** -order
            taps = Taps(taps.weights * scale, taps.total * scale, taps.is_odd)
            images.append(self.applied(source, (axis, taps)))
        return images

    def _finest_sides(self) -> dict[int, float]:
        """Return a level-0 voxel's sides in units of its shortest; 1 where none can be compared."""
        finest = self._site.finest
        axes = [axis for axis in self._sigmas if finest.shape[axis] > 1]
        axes = [axis for axis in axes if short_unit(finest.units[axis])] or axes
        sides = {a: finest.voxel_size[a] * length_ratio(finest.units[a], "um") for a in axes}
        least = min(sides.values(), default=1.0)
        # Files round their metadata.
        return {axis: round(sides.get(axis, least) / least, 4) for axis in self._sigmas}

    def _radius(self, sigma: float) -> int:
        radius = int(self._truncate * sigma + 0.5)
        check_halo((radius,), self._name)
        return radius

    def _folded(self, taps: Taps, axis: int) -> Taps:
        """Add up the taps that reach past the volume from every voxel, and so read one padding."""
        reach = self._site.info.shape[axis] - (self._site.padding == "edge")
        if len(taps.weights) - 1 <= reach:
            return taps
        rest = taps.weights[reach:].sum() if reach else taps.total
        return Taps(np.append(taps.weights[:reach], rest), taps.total, taps.is_odd)


@functools.lru_cache(maxsize=256)
def _bell(sigma: float, radius: int) -> Taps:
    with np.errstate(over="ignore", under="ignore"):
        bell = np.exp(-0.5 * (np.arange(radius + 1) / sigma) ** 2)
        return Taps(bell / (2 * bell.sum() - bell[0]), 1.0)


def _sampled_derivative(sigma: float, radius: int, order: int) -> Taps:
    """Return the taps that SciPy uses."""
    bell = _bell(sigma, radius).weights
    with np.errstate(over="ignore", under="ignore"):
        spread = np.arange(radius + 1) / sigma
        if order == 1:
            return Taps(bell * spread / sigma, 0.0, is_odd=True)
        weights = bell * (spread**2 - 1) / sigma / sigma
    return Taps(weights, float(weights[0] + 2 * weights[1:].sum()))


def _exact_derivative(sigma: float, radius: int, order: int) -> Taps:
    """Return taps that are exact for a constant, a slope and a parabola, however narrow."""
    bell = _bell(sigma, radius).weights
    steps = np.arange(radius + 1.0)
    variance = 2 * bell @ steps**2
    if order == 1:
        return Taps(bell * steps / variance, 0.0, is_odd=True)
    weights = bell * (steps**2 - variance)
    return Taps(weights / (weights @ steps**2), 0.0)


def _difference(a: Node, b: Node) -> Node:
    return apply("sub", a, b)


def _total(*terms: Node) -> Node:
    return functools.reduce(functools.partial(apply, "add"), terms)


def _length(*components: Node) -> Node:
    """Return a vector's length, worked out in float64, where the square of any float32 fits."""
    wide = [cast(each, FLOAT64) for each in components]
    return cast(apply("sqrt", _total(*(apply("mul", w, w) for w in wide))), components[0].dtype)


def _sharpened(x: Node, smooth: Node, amount: Node) -> Node:
    x = cast(x, smooth.dtype)
    amount = cast(amount, smooth.dtype)
    return apply("add", x, apply("mul", amount, apply("sub", x, smooth)))


class _BoxOp(KernelOp):
    """An op over a box around each voxel.

    Parameters
    ----------
    size : int, str or tuple
        The box's side in level-0 voxels (``3``, ``(1, 5, 5)``) or physical (``"1 um"``). A side
        that comes to no whole number of voxels is taken to the nearest odd one. A physical size
        that comes to one voxel on every axis is refused.
    per_plane : bool, default False
        Leave z alone.
    """

    size: BoxSize = Field(
        description="The box's side in voxels (3, or 1, 5, 5 per axis) or physical (1 um)",
        examples=[3],
        kw_only=False,
    )
    per_plane: PerPlane = False


class Mean(_BoxOp):
    """The mean of a box, like `scipy.ndimage.uniform_filter`."""

    name = "mean"
    op_gives = Gives.MEANS
    _is_linear = True

    def op_image(self, source: Image, site: Site) -> Image:
        sizes = _box_sides(self, site)
        real = real_for(source.dtype)
        if (count := math.prod(sizes)) == 1:
            return combined(cast, source, real)
        total = summed(source, sizes, _cut_sides(sizes, site), sum_dtype(source.dtype, count))
        return combined(divided, total, np.float64(count), real)


class Median(_BoxOp):
    """The median of a box, like `scipy.ndimage.median_filter`. NaN ranks above every number.

    Of labels it is the commonest one in the box, background included, the least winning a tie.
    """

    name = "median"
    op_gives = Gives.VOXELS

    # Its cost grows with the box's volume, and that of the others with its side.
    size: Annotated[BoxSize, Usual(1, 15, is_odd=True)] = Field(
        description=_BoxOp.model_fields["size"].description, examples=[3], kw_only=False
    )

    def op_image(self, source: Image, site: Site) -> Image:
        sizes = _box_sides(self, site)
        if math.prod(sizes) > MAX_VOXELS:
            raise InputError(f"{self.name}'s box {sizes} has over {MAX_VOXELS:,} voxels")
        rank = mode if site.info.kind == "label" else median
        return rank(source, sizes, _cut_sides(sizes, site))

    def op_detail(self, given: Detail, site: Site) -> Detail | None:
        # It smooths an image, but changes a mask's share.
        return Detail.ROUGH if site.info.kind == "image" else None


class Erode(_BoxOp):
    """The least voxel of a box, like `scipy.ndimage.grey_erosion`.

    Of labels, each object shrinks alone, from other objects as from the background.
    """

    name = "erode"
    op_gives = Gives.VOXELS

    def op_image(self, source: Image, site: Site) -> Image:
        return _eroded(source, _box_sides(self, site), site)


class Dilate(_BoxOp):
    """The greatest voxel of a box, like `scipy.ndimage.grey_dilation`.

    Labels grow into background only. A voxel takes the nearest in its box, counted in voxels, and
    the least of those that are equally near.
    """

    name = "dilate"
    op_gives = Gives.VOXELS

    def op_image(self, source: Image, site: Site) -> Image:
        return _dilated(source, _box_sides(self, site), site)


class Open(_BoxOp):
    """Remove what is bright and smaller than a box, like `scipy.ndimage.grey_opening`.

    Of labels, each object is opened alone.
    """

    name = "open"
    op_gives = Gives.VOXELS

    def op_image(self, source: Image, site: Site) -> Image:
        return _opened(source, _box_sides(self, site), site)


class Close(_BoxOp, MakesStep):
    """Fill what is dark and smaller than a box, like `scipy.ndimage.grey_closing`.

    Of labels, each object is closed alone, and fills background only. Where several would fill a
    voxel, the least label does. That runs on the CPU.
    """

    name = "close"
    op_gives = Gives.VOXELS

    def op_image(self, source: Image, site: Site) -> Image:
        return _closed(source, _box_sides(self, site), site)

    def op_step(self, site: Site, others: Mapping[str, object]) -> Step | None:
        return _label_closing(self, site, keeps_objects=True)


class TopHat(_BoxOp, MakesStep):
    """Remove the background: keep what is smaller than a box, like `scipy.ndimage.white_tophat`.

    With `dark`, it keeps dark detail, like `black_tophat`. Integers saturate instead of wrapping.
    Of labels it gives labels: what `Open` removes, or with `dark` what `Close` adds.
    """

    name = "top_hat"
    op_gives = Gives.RESIDUES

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
            return combined(_excess, _closed(source, _box_sides(self, site), site), source)
        return combined(_excess, source, _opened(source, _box_sides(self, site), site))

    def op_step(self, site: Site, others: Mapping[str, object]) -> Step | None:
        return _label_closing(self, site, keeps_objects=False) if self.dark else None

    def _kind(self, site: Site) -> Kind:
        return site.info.kind

    def _keeps_dtype(self, site: Site) -> bool:
        # The difference of two halves may be no half.
        return site.info.dtype.kind != "f"


class LocalMaxima(TakesIntensities):
    """A uint8 mask of spots: the voxels above `threshold` that none in their box exceeds.

    A tie in a box goes to its first voxel, so a saturated spot counts once. NaN is ignored.
    `size` and `per_plane` are as for `Median`. Smooth first, or noise is full of spots.
    """

    name = "local_maxima"
    _dark_ends = ("threshold",)

    size: BoxSize = Field(
        description="The box that a spot is the brightest in, in voxels or physical (1 um)",
        examples=[9],
        kw_only=False,
    )
    threshold: Bound = Field(default=0.0, kw_only=False, description="Spots are above this")
    per_plane: PerPlane = False

    def op_image(self, source: Image, site: Site) -> Image:
        sizes = _box_sides(self, site)
        if source.dtype.kind == "f":
            source = combined(_lowest_if_nan, source)
        is_faint = Threshold(-math.inf, self.threshold).op_image(source, site)
        maxima = first_maxima(source, _cut_sides(sizes, site), pads_zeros=site.padding == "zero")
        return combined(_without, maxima, is_faint)

    def _kind(self, site: Site) -> Kind:
        return "mask"


def _box_sides(op: _BoxOp | LocalMaxima, site: Site) -> Shape:
    """Return the sides of the op's box, in voxels of the site's level."""
    size = op.size
    what = f"{op.name}'s size"
    if any(isinstance(each, str) for each in (size if isinstance(size, tuple) else (size,))):
        _check_spans_voxels(size, site.at_finest, what, per_plane=op.per_plane)
    return _whole(in_voxels(size, site, what, per_plane=op.per_plane, untouched=1), site)


def _whole(sides: tuple[float, ...], site: Site) -> Shape:
    """Round a box's sides: a whole number stays, and any other goes to the nearest odd one."""
    # Along an axis of one voxel, edge padding would only repeat that voxel.
    lengths = [2 if site.padding == "zero" else length for length in site.info.shape]
    return tuple(
        1 if length == 1 else int(side) if side >= 1 and side % 1 == 0 else 2 * int(side / 2) + 1
        for side, length in zip(sides, lengths, strict=True)
    )


def _check_spans_voxels(size: BoxSize, site: Site, what: str, *, per_plane: bool) -> None:
    """Refuse a physical size that comes to one voxel on every axis."""
    info = site.info
    if max(_whole(in_voxels(size, site, what, per_plane=per_plane, untouched=1), site)) > 1:
        return
    letters = "yx" if per_plane else "zyx"
    axes = [i for i, letter in enumerate(info.axes) if letter in letters and info.shape[i] > 1]
    if axes:
        voxel = " x ".join(f"{info.voxel_size[axis]:g}" for axis in axes)
        unit = short_unit(info.units[axes[-1]]) or ""
        raise InputError(
            f"{what} {size!r} comes to one voxel, of {voxel} {unit}, so its box holds no "
            "neighbour: give a size of at least two voxels, such as 3"
        )


def _cut_sides(sides: Shape, site: Site) -> Shape:
    """Shorten sides that reach further into the padding than any voxel needs to see its axis."""
    beyond = 1 if site.padding == "zero" else -1
    return tuple(min(s, 2 * n + beyond) for s, n in zip(sides, site.info.shape, strict=True))


def _second_sides(sizes: Shape, site: Site) -> Shape:
    """Return the sides for the second filter of an opening or a closing.

    After a box that spans an axis from every voxel, nothing varies along that axis.
    """
    if site.padding == "zero":
        return _cut_sides(sizes, site)
    return tuple(1 if s >= 2 * n - 1 else s for s, n in zip(sizes, site.info.shape, strict=True))


def _eroded(image: Image, sizes: Shape, site: Site) -> Image:
    if site.info.kind == "label":
        return _of_labels(filters.eroded, image, _cut_sides(sizes, site))
    return windowed("min", image, _cut_sides(sizes, site))


def _dilated(image: Image, sizes: Shape, site: Site) -> Image:
    if site.info.kind == "label":
        return _of_labels(filters.dilated, image, _cut_sides(sizes, site))
    return _greatest(image, _cut_sides(sizes, site))


def _opened(image: Image, sizes: Shape, site: Site) -> Image:
    eroded = _eroded(image, sizes, site)
    if site.info.kind == "label":
        # No box holds what is left of two objects.
        return _of_labels(_greatest, eroded, _second_sides(sizes, site))
    return _greatest(eroded, _second_sides(sizes, site))


def _closed(image: Image, sizes: Shape, site: Site) -> Image:
    return windowed("min", _dilated(image, sizes, site), _second_sides(sizes, site))


def _greatest(image: Image, sizes: Shape) -> Image:
    return windowed("max", image, sizes, is_mirrored=True)


def _of_labels(function: Callable[[Image, Shape], Image], image: Image, sizes: Shape) -> Image:
    """Apply a filter to labels as unsigned numbers, so that 0 is the least of them."""
    unsigned = combined(cast, image, np.dtype(f"u{image.dtype.itemsize}"))
    return combined(cast, function(unsigned, sizes), image.dtype)


def _excess(a: Node, b: Node) -> Node:
    """Subtract `b` from `a`. Integers saturate."""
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


def _label_closing(op: _BoxOp, site: Site, *, keeps_objects: bool) -> Step | None:
    if site.info.kind != "label" or not is_compiled(op):
        return None
    sides = _cut_sides(_box_sides(op, site), site)
    return _LabelClosing(op, site, sides, keeps_objects=keeps_objects)


class _LabelClosing(Step):
    """The step that closes each object of a labelling alone, on the CPU.

    A voxel's boxes may hold any number of labels, so this is no separable filter.
    """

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
        self, blocks: Array, boxes: Sequence[Box], session: Session, others: Sequence[Array]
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
