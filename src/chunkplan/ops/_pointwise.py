"""Ops that read only the voxel that they write. Their formulas are kernels like a user's."""

from __future__ import annotations

import math
import sys
from typing import Annotated, Any, ClassVar, Literal, Self

import numpy as np
from numpy.typing import NDArray
from pydantic import BeforeValidator, Field, model_validator

from chunkplan._errors import InputError
from chunkplan._graph.kernel_op import Gives, KernelOp, PerChannel, by_formula, given_per_channel
from chunkplan._graph.op import Detail, Site
from chunkplan._grid import BoxLike
from chunkplan._grid.info import UNIT, UNKNOWN, Basis, Kind, ValueRange, stored_range, value_range
from chunkplan._kernels.arithmetic import exact_real_for, real_for
from chunkplan._kernels.ir import UINT8, DType, Node, apply, cast, const, saturate, select
from chunkplan._kernels.program import Image, combined
from chunkplan.ops._fields import Bound, Finite, Input, Intensity, Usual, percent_in
from chunkplan.ops._statistics import (
    Reducible,
    TakesIntensities,
    check_percentiles,
    for_each_channel,
    otsu,
    percentile_range,
    values_in,
)

# Dividing by one of these brings a camera's values to 0..1, whatever dtype holds them.
_CAMERA_MAXIMA = (1023, 4095, 16383)
# A cast must keep this share of a range that the voxels fill.
_MIN_KEPT_SHARE = 1 / 4

_DTypeName = Literal[
    "uint8", "uint16", "uint32", "uint64", "int8", "int16", "int32", "int64", "float32", "float64"
]


class _Pointwise(KernelOp):
    op_is_pointwise = True


def _scale(x: float, gain: float, offset: float) -> float:
    return x * gain + offset


class Scale(_Pointwise):
    """Multiply by a number and add another: ``x * gain + offset``."""

    name = "scale"
    _is_linear = True

    gain: Annotated[PerChannel[Finite], Usual(0.01, 100, is_log=True)] = Field(
        default=1.0, kw_only=False, description="Each voxel is multiplied by it"
    )
    offset: Annotated[PerChannel[Finite], Usual(-1000, 1000)] = Field(
        default=0.0, kw_only=False, description="Then this is added"
    )

    def op_image(self, source: Image, site: Site) -> Image:
        return by_formula(_scale, source, self.gain, self.offset)

    def op_range(self, site: Site, dtype: DType) -> ValueRange:
        given = value_range(site.info)
        gain = self.gain
        offset = self.offset
        scaled = given.moved(given.low * gain + offset, given.high * gain + offset)
        if given == UNIT:
            # Floats that are scaled down are being brought to 0..1, from wherever they were.
            if scaled.low >= 0 and scaled.high <= 1:
                return UNIT
            return UNKNOWN if offset else scaled
        is_camera = any(math.isclose(gain * each, 1, rel_tol=1e-4) for each in _CAMERA_MAXIMA)
        if is_camera and not offset and given.basis is not Basis.FILLED and scaled.high > 1:
            return given.moved(0, 1)
        return scaled


def _clip(x: float, low: float, high: float) -> float:
    return min(max(float(x), low), high)


class Clip(_Pointwise, TakesIntensities):
    """Keep values between `low` and `high`. None is no limit, and NaN stays NaN."""

    name = "clip"

    low: Bound | None = Field(default=None, kw_only=False, description="Empty for no limit")
    high: Bound | None = Field(default=None, kw_only=False, description="Empty for no limit")

    @model_validator(mode="after")
    def _check_order(self) -> Self:
        check_order(self.low, self.high)
        return self

    def op_image(self, source: Image, site: Site) -> Image:
        low = -math.inf if self.low is None else float(self.low)
        high = math.inf if self.high is None else float(self.high)
        if source.dtype.kind != "f":
            # A bound that no voxel can pass is none, and the op may then be dropped.
            low = -math.inf if low <= np.iinfo(source.dtype).min else low
            high = math.inf if high >= np.iinfo(source.dtype).max else high
        return by_formula(_clip, source, low, high)

    def op_range(self, site: Site, dtype: DType) -> ValueRange:
        given = value_range(site.info)
        # The bounds tell the range only where nothing else has.
        if self.low is None or self.high is None or given.basis > Basis.ASSUMED:
            return given if self.high is None else given.at_most(Basis.LIMIT)
        if not _are_numbers(self.low, self.high):
            return UNKNOWN
        known = given._replace(basis=Basis.LIMIT)
        is_inside = (
            given.basis is Basis.ASSUMED and given.low <= self.low <= self.high <= given.high
        )
        return known if is_inside else known.moved(self.low, self.high)


def _gamma(x: float, gamma: float) -> float:
    return math.copysign(math.pow(abs(x), gamma), x)


class Gamma(_Pointwise):
    """Brighten or darken faint detail: ``x ** gamma``. A negative voxel keeps its sign."""

    name = "gamma"
    any_level = True

    gamma: Annotated[PerChannel[Annotated[Finite, Field(gt=0)]], Usual(0.1, 10, is_log=True)] = (
        Field(examples=[0.5], kw_only=False, description="Below 1 brings out faint detail")
    )

    def op_image(self, source: Image, site: Site) -> Image:
        return by_formula(_gamma, source, self.gamma)

    def op_range(self, site: Site, dtype: DType) -> ValueRange:
        given = value_range(site.info)
        try:
            return given.moved(_gamma(given.low, self.gamma), _gamma(given.high, self.gamma))
        except OverflowError:
            return UNKNOWN


def _subtracted_from(x: float, maximum: float) -> float:
    return maximum - x


def _is_zero(x: float) -> bool:
    return x == 0


def _complement(x: Node) -> Node:
    return apply("xor", x, const(-1, x.dtype))


class Invert(_Pointwise, TakesIntensities):
    """Swap dark and bright: ``maximum - x``.

    With no `maximum`, values are mirrored within the range that they came from: ``255 - x`` for
    uint8, smoothed or not, and ``1 - x`` for stored floats. Integers keep their dtype, and a mask
    gives the opposite mask.
    """

    name = "invert"
    _is_linear = True

    maximum: Intensity | None = Field(
        default=None, kw_only=False, description="Such as 4095; empty for the image's own"
    )

    def op_image(self, source: Image, site: Site) -> Image:
        if self._kind(site) == "mask":
            return by_formula(_is_zero, source)
        if self.maximum is not None:
            return by_formula(_subtracted_from, source, self.maximum)
        if source.dtype.kind != "f":
            return combined(_complement, source)
        low, high, basis = value_range(site.info)
        fix = "give the value of white as its maximum, as in Invert(4095), or Normalize first"
        if basis is Basis.UNKNOWN:
            raise InputError(f"{self.name} cannot tell the range of its input; {fix}")
        if abs(low + high) > 2 ** (np.finfo(source.dtype).nmant + 1):
            raise InputError(
                f"{self.name}'s input ranges up to {high:g}, and {source.dtype} would lose the "
                f"detail below that; {fix}"
            )
        return by_formula(_subtracted_from, source, float(low + high))

    def op_range(self, site: Site, dtype: DType) -> ValueRange:
        given = value_range(site.info)
        if self.maximum is None:
            return given._replace(basis=Basis.FILLED) if given.basis is Basis.LIMIT else given
        if not _are_numbers(self.maximum):
            return UNKNOWN
        if self.maximum == 1 and given[:2] != (0, 1):
            # It may be a mask that is not marked as one.
            return UNIT
        basis = Basis.ASSUMED if given == UNIT and self.maximum == 1 else Basis.FILLED
        return ValueRange(0, self.maximum, basis) if self.maximum > 0 else UNKNOWN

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


def _is_lost(x: Node, dtype: DType) -> Node:
    return cast(apply("ne", cast(saturate(x, dtype), x.dtype), x), UINT8)


class Cast(_Pointwise):
    """Convert to `dtype`, saturating: round to the nearest, ties to even, and clamp.

    As an integer, NaN is 0. It rescales nothing, so it refuses an input whose range the dtype
    would flatten, such as the 0 to 1 of `Normalize`, and fails at a label that it cannot hold.
    """

    name = "cast"
    _is_linear = True

    dtype: Annotated[_DTypeName, BeforeValidator(_dtype_name)] = Field(
        examples=["uint8"], kw_only=False, description="Values outside its range are clamped"
    )

    def op_image(self, source: Image, site: Site) -> Image:
        if (dtype := np.dtype(self.dtype)).kind != "f":
            self._check_fits(value_range(site.info), stored_range(dtype))
        return combined(saturate, source, dtype)

    def _check_fits(self, given: ValueRange, room: ValueRange) -> None:
        """Refuse an input whose range the dtype's range, `room`, would flatten."""
        low, high, basis = given
        kept = high - low if basis is Basis.WIDTH else min(high, room.high) - max(low, room.low)
        top = min(room.high, 2**16 - 1)
        fix = f"put Normalize({low:g}, {high:g}) and Scale({top}) before it"
        if low == 0 < high:
            fix = f"put Scale({top / high:.5g}) before it"
        if basis >= Basis.WIDTH and kept < 1.5 and low < high:
            harm = f"leave at most two values; {fix}, or use Threshold for a mask"
        elif basis is Basis.FILLED and kept < _MIN_KEPT_SHARE * (high - low):
            harm = (
                f"clamp most of that; {fix}, or Clip({room.low}, {room.high}) to clamp. If an "
                "Invert has set that range, give it the image's white as its maximum"
            )
        else:
            return
        raise InputError(
            f"{self.name}'s input ranges from {low:g} to {high:g}, and {self.dtype} would {harm}"
        )

    def op_range(self, site: Site, dtype: DType) -> ValueRange:
        return value_range(site.info) if dtype.kind == "f" else stored_range(dtype)

    def op_misfits(self, source: Image, site: Site) -> tuple[Image, str] | None:
        if self._kind(site) != "label" or np.can_cast(source.dtype, self.dtype):
            return None
        return combined(_is_lost, source, np.dtype(self.dtype)), (
            f"{self.name}: {self.dtype} cannot hold every label's ID, and objects would merge; "
            "choose a wider dtype"
        )

    def _kind(self, site: Site) -> Kind:
        return "image" if self.dtype.startswith("float") else site.info.kind


def _in_range(x: float, low: float, high: float) -> bool:
    return low <= x <= high


class Threshold(_Pointwise, TakesIntensities):
    """A uint8 mask of ``low <= x <= high``. NaN is outside every range.

    Parameters
    ----------
    low : float, "otsu" or a percentile such as "99%", or a dict of one for each channel
        A word is found for each channel, in a sample of the op's input.
    high : the same, or None, default None
        None for no upper bound. "otsu" keeps the dark class.
    """

    name = "threshold"
    _dark_ends: ClassVar[tuple[str, ...]] = ("high",)

    low: Bound = Field(
        description="The lowest value inside the mask: a number, otsu or a percentile (99%)",
        examples=[100.0],
        kw_only=False,
    )
    high: Bound | None = Field(
        default=None,
        kw_only=False,
        description="The highest value inside the mask; empty for no limit",
    )

    @classmethod
    def otsu(cls, pipeline: Reducible, *, level: int = 0, box: BoxLike = None) -> Self:
        """The threshold of each channel in `box` of a result, by Otsu's method. It reads now.

        A coarse `level` takes a bounded sample of the chunks under `box`.
        """
        return cls(*for_each_channel(lambda each: [otsu(each)], values_in(pipeline, level, box)))

    @model_validator(mode="after")
    def _check_order(self) -> Self:
        check_order(self.low, self.high)
        return self

    def op_image(self, source: Image, site: Site) -> Image:
        bounds = self._bounds(site.info.dtype).astype(source.dtype)
        return by_formula(_in_range, source, *bounds)

    def _kind(self, site: Site) -> Kind:
        return "mask"

    def _bounds(self, dtype: DType) -> NDArray[Any]:
        """Return the bounds in the voxels' own type, so that they compare as in NumPy."""
        low = self.low
        high = math.inf if self.high is None else self.high
        if dtype.kind == "f":
            with np.errstate(over="ignore"):
                return np.array([low, high], dtype)
        limits = np.iinfo(UINT8 if dtype.kind == "b" else dtype)
        low = max(low, limits.min)
        high = min(high, limits.max)
        if low > high:
            return np.array([1, 0], limits.dtype)
        return np.array([math.ceil(low), math.floor(high)], limits.dtype)


class Grades(Threshold):
    """The first step of `Hysteresis`: 1 from `low` on, and 2 from `high` on."""

    name = "hysteresis"
    _dark_ends = ()

    def op_image(self, source: Image, site: Site) -> Image:
        weak, strong = (
            Threshold.model_construct(low=each, high=None).op_image(source, site)
            for each in (self.low, self.high)
        )
        return combined(_graded, weak, strong)


def _graded(weak: Node, strong: Node) -> Node:
    return select(apply("eq", weak, 0), weak, apply("add", weak, strong))


def _normalize(x: float, low: float, high: float, clips: bool) -> float:
    share = (x - low) / (high - low)
    return min(max(share, 0), 1) if clips else share


class Normalize(_Pointwise, TakesIntensities):
    """Map `low` to 0 and `high` to 1. With `clip`, nothing goes outside 0 to 1.

    They are numbers, or percentiles such as "1%" and "99.8%", which are found for each channel in a
    sample of the op's input. `from_percentiles` finds numbers in a box, to use on any image.
    """

    name = "normalize"
    _is_linear = True

    low: Intensity = Field(examples=[0.0], kw_only=False, description="The value that becomes 0")
    high: Intensity = Field(examples=[255.0], kw_only=False, description="The value that becomes 1")
    clip: bool = Field(default=False, kw_only=True, description="Keep the result between 0 and 1")

    @classmethod
    def from_percentiles(
        cls,
        pipeline: Reducible,
        low: float = 1.0,
        high: float = 99.0,
        *,
        level: int = 0,
        box: BoxLike = None,
        clip: bool = False,
    ) -> Self:
        """Normalise between two percentiles of `box` of a pipeline's result, read now.

        Each channel has its own, but red, green and blue share theirs, which keeps the hues. They
        leave out NaN and infinity. 0 and 100 give the minimum and maximum. A coarse `level` takes
        a bounded sample of the chunks under `box`.
        """
        check_percentiles(low, high)
        values = values_in(pipeline, level, box)
        ends = for_each_channel(
            lambda each: percentile_range(each, low, high), values, joins_colours=True
        )
        return cls(*ends, clip=clip)

    @model_validator(mode="after")
    def _check_order(self) -> Self:
        if _are_numbers(self.low, self.high) and self.high <= self.low:
            raise ValueError(f"high ({self.high:g}) must be above low ({self.low:g})")
        if self.low == self.high and not given_per_channel(self):
            raise ValueError(f"high ({self.high}) must be above low ({self.low})")
        check_order(self.low, self.high)
        return self

    def op_least_high(self, low: float) -> float:
        return low + max(abs(low), 1)

    def op_detail(self, given: Detail, site: Site) -> Detail | None:
        return Clip().op_detail(given, site) if self.clip else super().op_detail(given, site)

    def op_image(self, source: Image, site: Site) -> Image:
        return by_formula(_normalize, source, self.low, self.high, self.clip)

    def op_range(self, site: Site, dtype: DType) -> ValueRange:
        return ValueRange(0, 1, Basis.FILLED)


def _are_numbers(*values: object) -> bool:
    """Return whether none is a word or given per channel. Those are checked once they are known."""
    return all(isinstance(each, int | float) for each in values)


def check_order(low: float | None, high: float | None) -> None:
    if low is not None and high is not None and _are_numbers(low, high) and high < low:
        raise ValueError(f"high ({high:g}) is below low ({low:g})")
    first, last = map(percent_in, (low, high))
    if first is not None and last is not None and last < first:
        raise ValueError(f"high ({high}) is below low ({low})")


class _Arithmetic(_Pointwise):
    """An op that combines each voxel with that of another image. It fuses like the rest."""

    op_inputs = ("other",)
    _instruction: ClassVar[str]

    other: Input = Field(kw_only=False, description="Another image on the same grid")

    def op_image(self, source: Image, site: Site) -> Image:
        (other,) = site.others
        return combined(self._formula, source, other)

    @classmethod
    def _formula(cls, x: Node, other: Node) -> Node:
        exact = np.promote_types(exact_real_for(x.dtype), exact_real_for(other.dtype))
        real = np.promote_types(real_for(x.dtype), real_for(other.dtype))
        return cast(apply(cls._instruction, cast(x, exact), cast(other, exact)), real)


class Add(_Arithmetic):
    """Add another image: ``x + other``, in floats."""

    name = "add"
    _instruction = "add"
    _is_linear = True


class Subtract(_Arithmetic):
    """Subtract another image: ``x - other``, in floats."""

    name = "subtract"
    _instruction = "sub"
    op_gives = Gives.RESIDUES
    _is_linear = True


class Multiply(_Arithmetic):
    """Multiply by another image: ``x * other``, in floats."""

    name = "multiply"
    _instruction = "mul"
    any_level = True

    def op_range(self, site: Site, dtype: DType) -> ValueRange:
        (other,) = site.other_infos
        # A mask only blanks voxels, as in `Mask`.
        if other.kind == "mask":
            return value_range(site.info)
        if site.info.kind == "mask":
            return value_range(other)
        factors = (value_range(site.info), value_range(other))
        if all(each.basis >= Basis.LIMIT and each.low >= 0 and each.high <= 1 for each in factors):
            return ValueRange(0, factors[0].high * factors[1].high, Basis.LIMIT)
        return super().op_range(site, dtype)


class Divide(_Arithmetic):
    """Divide by another image: ``x / other``, in floats.

    Dividing by zero gives infinity or NaN, as in NumPy.
    """

    name = "divide"
    _instruction = "div"
    any_level = True


def _can_hold(dtype: DType, value: float) -> bool:
    if dtype.kind == "f":
        return isinstance(value, float) or abs(value) <= sys.float_info.max
    low, high = (0, 1) if dtype.kind == "b" else (np.iinfo(dtype).min, np.iinfo(dtype).max)
    return low <= value <= high and not value % 1


def _masked(x: Node, mask: Node, fill: Node) -> Node:
    return select(apply("eq", mask, 0), fill, x)


class Mask(_Pointwise):
    """Keep the voxels where `mask` is not zero, and give the rest the value `fill`."""

    name = "mask"
    any_level = True
    op_gives = Gives.VOXELS
    op_inputs = ("mask",)

    mask: Input = Field(kw_only=False, description="A mask or labels on the same grid")
    fill: PerChannel[int | float] = Field(
        default=0, kw_only=False, description="The value outside the mask"
    )

    def op_image(self, source: Image, site: Site) -> Image:
        dtype = site.info.dtype
        fill = self.fill
        if not _can_hold(dtype, fill):
            raise InputError(f"{self.name}'s fill is {fill}, which {dtype} cannot hold")
        with np.errstate(over="ignore"):
            rounded = source.dtype.type(dtype.type(fill))
        return combined(_masked, source, *site.others, rounded)
