"""Linear filters, with `scipy.ndimage`'s conventions."""

from __future__ import annotations

import functools
import math
from typing import Annotated

import numpy as np
from pydantic import Field

from chunkplan._errors import InputError
from chunkplan._graph.kernel_op import (
    KernelOp,
    PerChannel,
    Site,
    Size,
    in_voxels,
    length_ratio,
    short_unit,
)
from chunkplan._graph.limits import check_halo
from chunkplan._graph.op import Detail
from chunkplan._graph.steps import shrinks
from chunkplan._kernels.arithmetic import real_for
from chunkplan._kernels.filters import Taps, correlated, divided, sum_dtype, summed
from chunkplan._kernels.ir import FLOAT64, Node, apply, cast
from chunkplan._kernels.program import Image, combined
from chunkplan.ops._fields import BoxOp, Finite, Hint, PerPlane, Usual, cut_sides

# In voxels of a level. Averaging then lowers even the peak of a point by only a few percent.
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


class _SigmaOp(KernelOp):
    name = "op"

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
    op_keeps_range = True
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
    _is_difference = True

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
    name = "op"

    def op_detail(self, given: Detail, site: Site) -> Detail | None:
        return _Bell(self, self.sigma, site).detail(given)


class LaplacianOfGaussian(_Derivative):
    """Second derivatives, negative in bright blobs, like `scipy.ndimage.gaussian_laplace`.

    The parameters are those of `Gaussian`. Derivatives are per shortest side of a level-0 voxel,
    on every axis and at every level.
    """

    name = "laplacian_of_gaussian"
    _is_difference = True

    def op_image(self, source: Image, site: Site) -> Image:
        return combined(_total, *_Bell(self, self.sigma, site).derivatives(source, 2))


class GradientMagnitude(_Derivative):
    """The strength of edges, like `scipy.ndimage.gaussian_gradient_magnitude`.

    The parameters are those of `Gaussian`. Derivatives are per shortest side of a level-0 voxel,
    on every axis and at every level.
    """

    name = "gradient_magnitude"
    _is_difference = True

    sigma: _Sigma = Field(examples=[1.5], kw_only=False)

    def op_image(self, source: Image, site: Site) -> Image:
        return combined(_length, *_Bell(self, self.sigma, site).derivatives(source, 1))


class UnsharpMask(KernelOp):
    """Sharpen: ``x + amount * (x - gaussian(x))``.

    The other parameters are those of `Gaussian`.
    """

    name = "unsharp_mask"
    op_keeps_range = True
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


class Mean(BoxOp):
    """The mean of a box, like `scipy.ndimage.uniform_filter`."""

    name = "mean"
    op_keeps_range = True
    _is_linear = True

    def op_image(self, source: Image, site: Site) -> Image:
        sizes = self.op_sizes(site)
        real = real_for(source.dtype)
        if (count := math.prod(sizes)) == 1:
            return combined(cast, source, real)
        total = summed(source, sizes, cut_sides(sizes, site), sum_dtype(source.dtype, count))
        return combined(divided, total, np.float64(count), real)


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
        """None unless it leaves nothing that is too small for the level."""
        info = self._site.info
        finest = self._site.finest
        shrunk = [axis for axis, length in enumerate(info.shape) if length < finest.shape[axis]]
        is_wide = all(self._sigmas.get(axis, 0) >= _MIN_RESOLVED_SIGMA for axis in shrunk)
        return Detail.FULL if is_wide and given in (Detail.FULL, Detail.AVERAGED) else None

    def applied(self, source: Image, derivative: tuple[int, Taps] | None = None) -> Image:
        """Smoothed, but along one axis differentiated."""
        taps = {}
        for axis, sigma in self._sigmas.items():
            if derivative is not None and axis == derivative[0]:
                taps[axis] = self._folded(derivative[1], axis)
            elif len((each := self._folded(_bell(sigma, self._radius(sigma)), axis)).weights) > 1:
                taps[axis] = each
        return correlated(source, taps) if taps else combined(cast, source, real_for(source.dtype))

    def derivatives(self, source: Image, order: int) -> list[Image]:
        """Each is per side of the finest voxel, on every axis and at every level."""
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
        """Of a level-0 voxel, in units of its shortest. 1 where an axis cannot be compared."""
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
        """Taps that reach past the volume from every voxel all read the same padding."""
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
    """SciPy's."""
    bell = _bell(sigma, radius).weights
    with np.errstate(over="ignore", under="ignore"):
        spread = np.arange(radius + 1) / sigma
        if order == 1:
            return Taps(bell * spread / sigma, 0.0, is_odd=True)
        weights = bell * (spread**2 - 1) / sigma / sigma
    return Taps(weights, float(weights[0] + 2 * weights[1:].sum()))


def _exact_derivative(sigma: float, radius: int, order: int) -> Taps:
    """Exact for a constant, a slope and a parabola, however few voxels the bell spans."""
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
    """In float64, where the square of any float32 fits."""
    wide = [cast(each, FLOAT64) for each in components]
    return cast(apply("sqrt", _total(*(apply("mul", w, w) for w in wide))), components[0].dtype)


def _sharpened(x: Node, smooth: Node, amount: Node) -> Node:
    x = cast(x, smooth.dtype)
    amount = cast(amount, smooth.dtype)
    return apply("add", x, apply("mul", amount, apply("sub", x, smooth)))
