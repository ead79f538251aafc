"""Linear filters, with `scipy.ndimage`'s conventions."""

from __future__ import annotations

import functools
import math
from typing import Annotated

import numpy as np
from pydantic import Field

from chunkplan._errors import InputError
from chunkplan._graph.kernel_op import KernelOp, Site
from chunkplan._graph.limits import check_halo
from chunkplan._graph.per_channel import PerChannel
from chunkplan._graph.sizes import Size, in_voxels
from chunkplan._kernels.algebra import apply, cast
from chunkplan._kernels.arithmetic import real_for
from chunkplan._kernels.image import Image, combined
from chunkplan._kernels.ir import FLOAT64, Node
from chunkplan._kernels.library.pooling import divided, sum_dtype
from chunkplan._kernels.library.separable import Taps, correlated, summed
from chunkplan.ops._boxes import BoxOp, cut_sides
from chunkplan.ops._fields import Finite, PerPlane
from chunkplan.ops._hints import Hint, Usual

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
    _keeps_range = True

    def _image(self, source: Image, site: Site) -> Image:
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

    def _image(self, source: Image, site: Site) -> Image:
        if self.high_sigma is None:
            wide = _Bell(self, self.low_sigma, site, stretch=1.6)
        else:
            wide = _Bell(self, self.high_sigma, site)
        narrow = _Bell(self, self.low_sigma, site)
        return combined(_difference, narrow.applied(source), wide.applied(source))


class LaplacianOfGaussian(_SigmaOp):
    """Second derivatives, negative in bright blobs, like `scipy.ndimage.gaussian_laplace`.

    The parameters are those of `Gaussian`. Derivatives are per voxel.
    """

    name = "laplacian_of_gaussian"
    _is_difference = True

    def _image(self, source: Image, site: Site) -> Image:
        return combined(_total, *_Bell(self, self.sigma, site).derivatives(source, 2))


class GradientMagnitude(_SigmaOp):
    """The strength of edges, like `scipy.ndimage.gaussian_gradient_magnitude`.

    The parameters are those of `Gaussian`. Derivatives are per voxel.
    """

    name = "gradient_magnitude"
    _is_difference = True

    sigma: _Sigma = Field(examples=[1.5], kw_only=False)

    def _image(self, source: Image, site: Site) -> Image:
        return combined(_length, *_Bell(self, self.sigma, site).derivatives(source, 1))


class UnsharpMask(KernelOp):
    """Sharpen: ``x + amount * (x - gaussian(x))``.

    The other parameters are those of `Gaussian`.
    """

    name = "unsharp_mask"
    _keeps_range = True

    sigma: _Sigma = Field(examples=[2.0], kw_only=False)
    amount: Annotated[PerChannel[Finite], Usual(0, 5)] = Field(
        default=1.0, kw_only=False, description="How much detail is added"
    )
    truncate: _Truncate = Field(default=4.0, kw_only=False)
    per_plane: PerPlane = False

    def _image(self, source: Image, site: Site) -> Image:
        smooth = _Bell(self, self.sigma, site).applied(source)
        return combined(_sharpened, source, smooth, np.float64(self.amount))


class Mean(BoxOp):
    """The mean of a box, like `scipy.ndimage.uniform_filter`."""

    name = "mean"
    _keeps_range = True

    def _image(self, source: Image, site: Site) -> Image:
        sizes, real = self._sizes(site), real_for(source.dtype)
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
        self._name, self._truncate, self._site = op.name, op.truncate, site

    def applied(self, source: Image, along: int | None = None, order: int = 0) -> Image:
        """Smoothed, and differentiated `order` times along one axis."""
        taps = {}
        for axis, sigma in self._sigmas.items():
            radius = int(self._truncate * sigma + 0.5)
            check_halo((radius,), self._name)
            each = _taps(sigma, radius, order if axis == along else 0)
            if self._site.info.shape[axis] == 1 and self._site.padding == "edge":
                # Every tap would read the same voxel.
                each = Taps(np.array([each.total]), each.total, each.is_odd)
            if len(each.weights) > 1 or axis == along:
                taps[axis] = each
        return correlated(source, taps) if taps else combined(cast, source, real_for(source.dtype))

    def derivatives(self, source: Image, order: int) -> list[Image]:
        if not self._sigmas:
            raise InputError(f"{self._name}'s sigma must be above 0 on some spatial axis")
        return [self.applied(source, axis, order) for axis in self._sigmas]


@functools.lru_cache(maxsize=256)
def _taps(sigma: float, radius: int, order: int) -> Taps:
    with np.errstate(over="ignore", under="ignore"):
        spread = np.arange(radius + 1) / sigma
        bell = np.exp(-0.5 * spread**2)
        bell /= 2 * bell.sum() - bell[0]
        if order == 0:
            return Taps(bell, 1.0)
        if order == 1:
            return Taps(bell * spread / sigma, 0.0, is_odd=True)
        weights = bell * (spread**2 - 1) / sigma / sigma
    return Taps(weights, float(weights[0] + 2 * weights[1:].sum()))


def _difference(a: Node, b: Node) -> Node:
    return apply("sub", a, b)


def _total(*terms: Node) -> Node:
    return functools.reduce(functools.partial(apply, "add"), terms)


def _length(*components: Node) -> Node:
    """In float64, where the square of any float32 fits."""
    wide = [cast(each, FLOAT64) for each in components]
    return cast(apply("sqrt", _total(*(apply("mul", w, w) for w in wide))), components[0].dtype)


def _sharpened(x: Node, smooth: Node, amount: Node) -> Node:
    x, amount = cast(x, smooth.dtype), cast(amount, smooth.dtype)
    return apply("add", x, apply("mul", amount, apply("sub", x, smooth)))
