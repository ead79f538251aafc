"""Ops that read only the voxel that they write. Their formulas are kernels like a user's."""

from __future__ import annotations

import math
from typing import TYPE_CHECKING, Annotated, Any, Literal, Self

import numpy as np
from numpy.typing import NDArray
from pydantic import BeforeValidator, Field, model_validator

from chunkplan._graph.kernel_op import KernelOp, Site
from chunkplan._graph.user_kernel import by_formula
from chunkplan._grid import BoxLike
from chunkplan._grid.info import Kind
from chunkplan._kernels.algebra import apply, const, saturate
from chunkplan._kernels.image import Image, combined
from chunkplan._kernels.ir import UINT8, DType, Node
from chunkplan.ops._fields import Bound, Finite, Intensity
from chunkplan.ops._hints import Usual
from chunkplan.ops._statistics import otsu, percentile_range, values_in

if TYPE_CHECKING:
    from chunkplan._pipeline.pipeline import Pipeline


class _Pointwise(KernelOp):
    name = "op"
    _is_pointwise = True


def _scale(x: float, gain: float, offset: float) -> float:
    return x * gain + offset


class Scale(_Pointwise):
    """Multiply by a number and add another: ``x * gain + offset``."""

    name = "scale"

    gain: Annotated[Finite, Usual(0.01, 100, is_log=True)] = Field(
        default=1.0, kw_only=False, description="Each voxel is multiplied by it"
    )
    offset: Annotated[Finite, Usual(-1000, 1000)] = Field(
        default=0.0, kw_only=False, description="Then this is added"
    )

    def _image(self, source: Image, site: Site) -> Image:
        return by_formula(_scale, source, self.gain, self.offset)


def _clip(x: float, low: float, high: float) -> float:
    return min(max(float(x), low), high)


class Clip(_Pointwise):
    """Keep values between `low` and `high`. None is no limit, and NaN stays NaN."""

    name = "clip"

    low: Bound | None = Field(default=None, kw_only=False, description="Empty for no limit")
    high: Bound | None = Field(default=None, kw_only=False, description="Empty for no limit")

    @model_validator(mode="after")
    def _check_order(self) -> Self:
        _check_order(self.low, self.high)
        return self

    def _image(self, source: Image, site: Site) -> Image:
        low = -math.inf if self.low is None else float(self.low)
        high = math.inf if self.high is None else float(self.high)
        if source.dtype.kind != "f":
            # A bound that no voxel can pass is none, and the op may then be dropped.
            low = -math.inf if low <= np.iinfo(source.dtype).min else low
            high = math.inf if high >= np.iinfo(source.dtype).max else high
        return by_formula(_clip, source, low, high)


def _gamma(x: float, gamma: float) -> float:
    return math.copysign(math.pow(abs(x), gamma), x)


class Gamma(_Pointwise):
    """Brighten or darken faint detail: ``x ** gamma``. A negative voxel keeps its sign."""

    name = "gamma"

    gamma: Annotated[Finite, Usual(0.1, 10, is_log=True)] = Field(
        gt=0, examples=[0.5], kw_only=False, description="Below 1 brings out faint detail"
    )

    def _image(self, source: Image, site: Site) -> Image:
        return by_formula(_gamma, source, self.gamma)


def _subtracted_from(x: float, maximum: float) -> float:
    return maximum - x


def _is_zero(x: float) -> bool:
    return x == 0


def _complement(x: Node) -> Node:
    return apply("xor", x, const(-1, x.dtype))


class Invert(_Pointwise):
    """Swap dark and bright: ``maximum - x``.

    With no `maximum`, integers are mirrored within their dtype and keep it, floats give
    ``1 - x``, and a mask gives the opposite mask.
    """

    name = "invert"

    maximum: Intensity | None = Field(
        default=None, kw_only=False, description="Such as 4095; empty for the dtype's own"
    )

    def _image(self, source: Image, site: Site) -> Image:
        if self._kind(site) == "mask":
            return by_formula(_is_zero, source)
        if self.maximum is None and source.dtype.kind != "f":
            return combined(_complement, source)
        return by_formula(_subtracted_from, source, 1.0 if self.maximum is None else self.maximum)

    def _kind(self, site: Site) -> Kind:
        is_mask = site.info.kind == "mask" or site.info.dtype.kind == "b"
        return "mask" if is_mask and self.maximum is None else "image"

    def _keeps_dtype(self, site: Site) -> bool:
        return self.maximum is None and site.info.dtype.kind != "f"


def _dtype_name(value: Any) -> Any:
    if value is None:
        return value
    try:
        return np.dtype(value.lower() if isinstance(value, str) else value).name
    except (TypeError, ValueError):
        return value


_DTypeName = Literal[
    "uint8", "uint16", "uint32", "uint64", "int8", "int16", "int32", "int64", "float32", "float64"
]


class Cast(_Pointwise):
    """Convert to `dtype`, saturating: round to the nearest, ties to even, and clamp.

    As an integer, NaN is 0.
    """

    name = "cast"

    dtype: Annotated[_DTypeName, BeforeValidator(_dtype_name)] = Field(
        examples=["uint8"], kw_only=False, description="Values outside its range are clamped"
    )

    def _image(self, source: Image, site: Site) -> Image:
        return combined(saturate, source, np.dtype(self.dtype))

    def _kind(self, site: Site) -> Kind:
        return "image" if self.dtype.startswith("float") else site.info.kind


def _in_range(x: float, low: float, high: float) -> bool:
    return low <= x <= high


class Threshold(_Pointwise):
    """A uint8 mask of ``low <= x <= high``. NaN is outside every range.

    Parameters
    ----------
    low : float
    high : float or None, default None
        None for no upper bound.
    """

    name = "threshold"

    low: Bound = Field(
        description="The lowest value inside the mask", examples=[100.0], kw_only=False
    )
    high: Bound | None = Field(
        default=None,
        kw_only=False,
        description="The highest value inside the mask; empty for no limit",
    )

    @classmethod
    def otsu(cls, pipeline: Pipeline, *, level: int = 0, box: BoxLike = None) -> Self:
        """The threshold that Otsu's method finds in `box` of a pipeline's result, read now."""
        return cls(otsu(values_in(pipeline, level, box)))

    @model_validator(mode="after")
    def _check_order(self) -> Self:
        _check_order(self.low, self.high)
        return self

    def _image(self, source: Image, site: Site) -> Image:
        bounds = self._bounds(site.info.dtype).astype(source.dtype)
        return by_formula(_in_range, source, *bounds)

    def _kind(self, site: Site) -> Kind:
        return "mask"

    def _bounds(self, dtype: DType) -> NDArray[Any]:
        """The range in the voxels' own type, comparing as NumPy would."""
        low, high = self.low, math.inf if self.high is None else self.high
        if dtype.kind == "f":
            with np.errstate(over="ignore"):
                return np.array([low, high], dtype)
        limits = np.iinfo(UINT8 if dtype.kind == "b" else dtype)
        low, high = max(low, limits.min), min(high, limits.max)
        if low > high:
            return np.array([1, 0], limits.dtype)
        return np.array([math.ceil(low), math.floor(high)], limits.dtype)


def _normalize(x: float, low: float, high: float, clips: bool) -> float:
    share = (x - low) / (high - low)
    return min(max(share, 0), 1) if clips else share


class Normalize(_Pointwise):
    """Map `low` to 0 and `high` to 1. With `clip`, nothing goes outside 0 to 1.

    The values are fixed, so that chunks agree. `from_percentiles` finds them in the data.
    """

    name = "normalize"

    low: Intensity = Field(examples=[0.0], kw_only=False, description="The value that becomes 0")
    high: Intensity = Field(examples=[255.0], kw_only=False, description="The value that becomes 1")
    clip: bool = Field(default=False, kw_only=True, description="Keep the result between 0 and 1")

    @classmethod
    def from_percentiles(
        cls,
        pipeline: Pipeline,
        low: float = 1.0,
        high: float = 99.0,
        *,
        level: int = 0,
        box: BoxLike = None,
        clip: bool = False,
    ) -> Self:
        """Normalise between two percentiles of `box` of a pipeline's result, read now.

        They are exact, and leave out NaN and infinity. 0 and 100 give the minimum and maximum.
        """
        return cls(*percentile_range(values_in(pipeline, level, box), low, high), clip=clip)

    @model_validator(mode="after")
    def _check_order(self) -> Self:
        if self.high <= self.low:
            raise ValueError(f"high ({self.high:g}) must be above low ({self.low:g})")
        return self

    def _image(self, source: Image, site: Site) -> Image:
        return by_formula(_normalize, source, self.low, self.high, self.clip)


def _check_order(low: float | None, high: float | None) -> None:
    if low is not None and high is not None and high < low:
        raise ValueError(f"high ({high:g}) is below low ({low:g})")
