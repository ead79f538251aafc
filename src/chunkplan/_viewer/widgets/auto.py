"""What suits an op's parameters: their kind of control, their sliders' stops and Auto's values.

Nothing here needs Qt. The functions from `on_screen` down read voxels, so the GUI thread must not
call them.
"""

from __future__ import annotations

import contextlib
import math
import threading
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from decimal import ROUND_CEILING, ROUND_FLOOR, Decimal
from numbers import Real
from types import NoneType
from typing import Any, NamedTuple, Self, get_args

import numpy as np
from numpy.typing import NDArray
from pydantic.fields import FieldInfo

from chunkplan import ops
from chunkplan._errors import Cancelled, InputError
from chunkplan._graph.kernel_op import in_channel_order, is_per_channel
from chunkplan._graph.objects.tiling import object_axes
from chunkplan._graph.op import Op
from chunkplan._graph.plan import Plan
from chunkplan._grid import ArrayInfo, Box
from chunkplan._grid.info import (
    channel_count,
    length_ratio,
    per_axis,
    short_unit,
    spatial_axes,
    split_length,
)
from chunkplan._pipeline.backend import Request
from chunkplan._pipeline.pipeline import Pipeline
from chunkplan._pipeline.reducer import is_faithful, read_sample
from chunkplan._viewer.sampling import provisional_values
from chunkplan.ops._fields import OTSU, BoxSize, Hint, Length, Size, Usual, split_amount
from chunkplan.ops._objects import Amount as ObjectSize
from chunkplan.ops._statistics import (
    AtHand,
    Values,
    channels_in,
    check_percentiles,
    otsu,
    percentile_range,
    plain_if_one,
    values_in,
)

DEFAULT_PERCENTILES = (1, 99)
USUAL_WORDS = (OTSU, "0.1%", "1%", "50%", "90%", "99%", "99.8%", "100%")
# Optional parameters past this many are shown only under More.
_MAX_UNFOLDED = 4
# A bound past this is a dtype's, and says nothing of usual values.
_MAX_BOUND = 1e9
_STOPS = 200
# With more, every whole number would be a stop, and the scale no longer logarithmic.
_WHOLE_LOG_STOPS = 40
_USUAL_SIZE = Usual(0.3, 30, is_log=True)
_USUAL_BOX = Usual(1, 101, is_log=True, is_odd=True)
# More are reduced by the engine, in bounded memory, at the price of a compile.
_MAX_VOXELS_AT_HAND = 2**23
_POLL_SECONDS = 0.05


class Parameter:
    """What the type and the constraints of an op's field say about the control that suits it."""

    def __init__(self, op_class: type[Op], name: str, value: Any) -> None:
        """`value` stands in for the type of a field that has none."""
        field = op_class.model_fields[name]
        parts = list(_annotation_parts(field))
        if field.annotation is Any and value is not None:
            parts += map(type, value if isinstance(value, tuple) else [value])

        def has(wanted: object) -> bool:
            return any(part is wanted for part in parts)

        def bounds(*names: str) -> list[float]:
            given = (getattr(part, each, None) for part in parts for each in names)
            return [float(b) for b in given if isinstance(b, Real) and abs(float(b)) < _MAX_BOUND]

        is_late = list(op_class.model_fields).index(name) >= _MAX_UNFOLDED
        self.name = name
        self.field = field
        self.is_image = name in op_class.op_inputs
        self.is_number = has(int) or has(float)
        self.is_whole = has(int) and not has(float)
        self.is_distance = has(get_args(Length)[1])
        """Whether it is one length for all axes. In voxels, it counts their shortest side."""
        self.is_size = self.is_distance or any(has(get_args(each)[1]) for each in (Size, BoxSize))
        self.is_object_size = has(get_args(ObjectSize)[1])
        """Whether it is a number of voxels, an area or a volume."""
        self.is_intensity = has(Hint.INTENSITY)
        self.is_channel = has(Hint.CHANNEL)
        self.is_per_channel = is_per_channel(op_class, name)
        self.is_optional = has(NoneType)
        self.is_folded = has(Hint.RARE) or (is_late and not field.is_required())
        self.usual = next((part for part in parts if isinstance(part, Usual)), None)
        self.min_value = max(bounds("ge", "gt"), default=-math.inf)
        self.max_value = min(bounds("le", "lt"), default=math.inf)
        self.excluded_bounds = bounds("gt", "lt")
        self.multiple_of = next(iter(bounds("multiple_of")), None)


def _annotation_parts(annotation: Any) -> Iterator[Any]:
    """Yield every type and every piece of metadata in an annotation, however deep."""
    yield annotation
    is_field = isinstance(annotation, FieldInfo)
    for part in (annotation.annotation, *annotation.metadata) if is_field else get_args(annotation):
        yield from _annotation_parts(part)


# Sliders


class ValueRange(NamedTuple):
    """The range of the voxels that reach an op."""

    low: float
    high: float
    is_whole: bool


@dataclass(frozen=True)
class Amount:
    """A number, a length, an area or a volume, or one for each axis or channel."""

    parts: tuple[tuple[float, str], ...]
    """The numbers, each with its unit. The unit of voxels is empty."""
    is_per_axis: bool
    channels: tuple[int | str, ...] = ()

    @classmethod
    def of(cls, value: Any) -> Self | None:
        """Read a parameter's value, or return None if it is not made of numbers and lengths."""
        is_per_axis = isinstance(value, tuple | list)
        channels = tuple(value) if isinstance(value, dict) else ()
        given = value.values() if channels else value if is_per_axis else [value]
        parts = [_number_and_unit(each) for each in given]
        known = tuple(part for part in parts if part is not None)
        return cls(known, is_per_axis, channels) if known and len(known) == len(parts) else None

    @property
    def unit(self) -> str:
        return self.parts[-1][1]

    @property
    def largest(self) -> float:
        """The largest number, which is the one that a slider shows."""
        return max((number for number, unit in self.parts if unit == self.unit), key=abs)

    def scaled_to(self, largest: float, parameter: Parameter) -> Any:
        """Return the value with this largest number and the same ratios. A side of 1 stays 1."""
        is_box = parameter.is_size and parameter.is_whole
        values = []
        for number, unit in self.parts:
            if number == self.largest and unit == self.unit:
                number = largest
            elif self.largest and not (is_box and (number, unit) == (1, "")):
                scaled = _significant(number * largest / self.largest, 3)
                is_odd = is_box and not unit and number % 2 and largest % 2
                number = 2 * (scaled // 2) + 1 if is_odd else scaled
            values.append(_as_value(number, unit, parameter))
        if self.channels:
            return dict(zip(self.channels, values, strict=True))
        return tuple(values) if self.is_per_axis else values[0]

    def converted(self, info: ArrayInfo, parameter: Parameter, *, per_plane: bool = False) -> Any:
        """Return a size in voxels as a length, or the reverse. One number of voxels is x's."""
        if (length := length_unit(info)) is None:
            raise InputError("the image has no unit of length; set its voxel size under Source")
        target = "" if self.unit else length
        spatial = spatial_axes(info.axes)
        if parameter.is_object_size or parameter.is_distance:
            axes = object_axes(info, per_plane=per_plane)
            if parameter.is_object_size and len(axes) < 2:
                raise InputError("these objects have no area or volume; give the size in voxels")
            unit = self.unit or (length if parameter.is_distance else f"{length}^{len(axes)}")
            voxel = _voxel_in(unit, info, axes)
            number = self.largest / voxel if self.unit else self.largest * voxel
            return _as_value(_significant(number, 3), target and unit, parameter)
        given = self.parts if self.is_per_axis else self.parts * len(spatial)
        parts = per_axis(given, info.axes, (0.0, ""), "the size")
        values = []
        for axis in spatial if self.is_per_axis or self.unit else spatial[-1:]:
            number, unit = parts[axis]
            side = info.voxel_size[axis]
            if unit:
                number *= length_ratio(unit, info.units[axis]) / side
            if target:
                number *= side * length_ratio(info.units[axis], target)
            values.append(_as_value(_significant(number, 3), target, parameter))
        return values[0] if len(set(values)) == 1 else tuple(values)


def length_unit(info: ArrayInfo | None) -> str | None:
    """Return the unit of x, or None unless every spatial axis has a unit of length."""
    units = [short_unit(info.units[axis]) for axis in spatial_axes(info.axes)] if info else []
    return units[-1] if units and all(units) else None


def _voxel_in(unit: str, info: ArrayInfo, axes: Sequence[int]) -> float:
    """Return a voxel's shortest side on some axes, or its area or volume if the unit is one."""
    length, _, power = unit.partition("^")
    if not axes or (power and len(axes) != int(power)):
        axes = spatial_axes(info.axes)[-int(power or 0) :]
    sides = [info.voxel_size[axis] * length_ratio(info.units[axis], length) for axis in axes]
    return math.prod(sides) if power else min(sides)


def slider_stops(
    parameter: Parameter, amount: Amount | None, info: ArrayInfo | None, values: ValueRange | None
) -> list[float]:
    """Return the rising, round numbers that a slider stops at, given the value last typed."""
    is_whole = parameter.is_whole
    usual = parameter.usual
    if parameter.is_size:
        usual = usual or (_USUAL_BOX if is_whole else _USUAL_SIZE)
        if amount is not None and amount.unit:
            side = amount.largest / math.sqrt(usual.low * usual.high) or 1
            if info is not None and length_unit(info):
                axis = spatial_axes(info.axes)[-1]
                side = info.voxel_size[axis] * length_ratio(info.units[axis], amount.unit)
            usual = Usual(usual.low * side, usual.high * side, is_log=True)
            is_whole = False
    elif parameter.is_object_size and usual is not None:
        if amount is not None and amount.unit and info is not None and length_unit(info):
            voxel = _voxel_in(amount.unit, info, object_axes(info, per_plane=False))
            usual = Usual(usual.low * voxel, usual.high * voxel, is_log=True)
        else:
            return sorted(set(map(round, _stops_across(usual, is_whole=False))))
    elif parameter.is_intensity and values is not None:
        usual = Usual(values.low, values.high)
        is_whole = values.is_whole
    elif parameter.is_channel and info is not None:
        usual = Usual(0, channel_count(info) - 1)
    stops = _stops_across(
        usual or _guessed_range(parameter, amount.largest if amount else 0), is_whole
    )
    if step := parameter.multiple_of:
        stops = [_significant(round(each / step) * step, 12) for each in stops]
    valid = {each for each in stops if parameter.min_value <= each <= parameter.max_value}
    return sorted(valid.difference(parameter.excluded_bounds))


def _guessed_range(parameter: Parameter, number: float) -> Usual:
    """Guess a range from the field's bounds, or else from the value's order of magnitude."""
    least = parameter.min_value
    most = parameter.max_value
    magnitude = max(abs(each) for each in (number, least, most) if math.isfinite(each))
    reach = 10.0 ** math.ceil(math.log10(2 * min(magnitude, 1e300))) if magnitude else 1.0
    reach = max(reach, 10) if parameter.is_whole else reach
    high = most if math.isfinite(most) else reach
    if least == 0 and 0 in parameter.excluded_bounds and not math.isfinite(most):
        return Usual(high / 1000, high, is_log=True)
    low = least if math.isfinite(least) else -reach if min(number, most) <= 0 else 0
    return Usual(low, high, is_log=low > 0 and high >= 100 * low)


def _stops_across(usual: Usual, is_whole: bool) -> list[float]:
    low = usual.low
    high = usual.high
    if not (rough := high / _STOPS - low / _STOPS) > 1e-300:
        return [low]
    if usual.is_log:
        count = _WHOLE_LOG_STOPS if is_whole else _STOPS
        stops = [_significant(each, 2) for each in np.geomspace(low, high, count)]
    else:
        power = 10.0 ** math.floor(math.log10(rough))
        step = max(next(n * power for n in (1, 2, 5, 10) if n * power >= rough), is_whole)
        counts = range(math.floor(low / step), math.ceil(high / step) + 1)
        stops = [_significant(each * step, 14) for each in counts]
    stops = [each for each in stops if math.isfinite(each)]
    if usual.is_odd:
        return [2 * (each // 2) + 1 for each in stops]
    return [round(each) for each in stops] if is_whole else stops


def _number_and_unit(value: Any) -> tuple[float, str] | None:
    if isinstance(value, str):
        part = split_length(value)
        if amount := split_amount(value):
            part = amount[0], f"{amount[1]}^{amount[2]}"
    else:
        part = (value, "") if isinstance(value, int | float) else None
    return part if part is not None and abs(part[0]) < 1e300 else None


def _as_value(number: float, unit: str, parameter: Parameter) -> Any:
    if unit:
        return f"{number:.6g} {unit}"
    if parameter.is_whole:
        return max(round(number), 1) if parameter.is_size else round(number)
    return float(number)


def _significant(number: float, digits: int) -> float:
    return float(f"{number:.{digits}g}")


# Values from the voxels on screen


def uses_percentiles(cls: type[Op]) -> bool:
    return issubclass(cls, ops.Normalize | ops.Clip)


def has_auto(cls: type[Op]) -> bool:
    return uses_percentiles(cls) or issubclass(
        cls, ops.Threshold | ops.Hysteresis | ops.LocalMaxima
    )


def on_screen(pipeline: Pipeline, plan: Plan | None) -> tuple[int, Box]:
    """Return the level and the box of `pipeline` under a plan, which may be on another grid."""
    if plan is None or not plan.box.size:
        raise InputError("nothing of the result is on screen")
    level = min(plan.level, pipeline.num_levels - 1)
    own = pipeline.info(level)
    shown = plan.stages[-1].info
    start = [0] * len(own.shape)
    stop = list(own.shape)
    for axis, (letter, length) in enumerate(zip(own.axes, own.shape, strict=True)):
        if letter in shown.axes:
            at = shown.axes.index(letter)
            if letter != "c" or shown.shape[at] == length:
                start[axis] = plan.box.start[at] * length // shown.shape[at]
                stop[axis] = -(-plan.box.stop[at] * length // shown.shape[at])
    return level, Box(start, stop)


def read_values(
    pipeline: Pipeline,
    level: int,
    box: Box,
    cancelled: threading.Event,
    *,
    any_level: bool = False,
) -> Values:
    """Return the values of a box, or of a sample if it is large or its level hides detail.

    With `any_level`, the level's own voxels will do even if they are means.
    """
    is_large = box.size > _MAX_VOXELS_AT_HAND
    samples = is_large or not (any_level or is_faithful(pipeline, level))
    is_provisional = pipeline.awaits_census
    if not is_provisional and ((is_large and not level) or pipeline.info().dtype.kind == "c"):
        return values_in(pipeline, level, box)

    def wait(request: Request) -> NDArray[Any]:
        while not cancelled.is_set():
            with contextlib.suppress(TimeoutError):
                return request.result(_POLL_SECONDS)
        request.cancel()
        raise Cancelled

    def read(part: Box) -> NDArray[Any]:
        if is_provisional:
            return provisional_values(pipeline, level, part, wait)
        if samples:
            return read_sample(pipeline, level, part, wait)
        return wait(pipeline.request(level, part))

    return AtHand(pipeline.info(level), box, read)


def range_of(values: Values) -> ValueRange:
    """Return the range for a slider, cut short so that a few hot voxels do not get most of it."""
    least, most = values.finite_range()
    low, high = values.percentiles((0.1, 99.9))
    if slack := high / 2 - low / 2:
        least = max(least, low - slack)
        most = min(most, high + slack)
    return ValueRange(least, most, values.info.dtype.kind != "f")


def auto_values(
    cls: type[Op], present: Mapping[str, Any], values: Values, percentiles: Any
) -> tuple[dict[str, Any], str]:
    """Return the parameters that Auto sets, and a note on any channels that it could not set.

    A channel that is blank on screen keeps its `present` values, so it does not block the rest.
    """
    if uses_percentiles(cls):
        if not isinstance(percentiles, tuple) or len(percentiles) != 2:
            raise InputError("give two percentiles, such as 1, 99")
        check_percentiles(*percentiles)
    channels: dict[int | str, dict[str, Any]] = {}
    failures: dict[int | str, InputError] = {}
    for index, (key, each) in enumerate(channels_in(values, joins_colours=uses_percentiles(cls))):
        channels[key] = own = {k: _of_channel(v, index, values.info) for k, v in present.items()}
        try:
            own.update(changes := _channel_values(cls, own, each, percentiles))
        except InputError as error:
            failures[key] = error
    if len(failures) == len(channels):
        raise next(iter(failures.values()))
    found = {}
    for name in changes:
        column = {key: each[name] for key, each in channels.items()}
        if all(each == present.get(name) for each in column.values()):
            continue
        no_limit = math.inf if name == "high" else -math.inf
        limits = {key: no_limit if each is None else each for key, each in column.items()}
        found[name] = None if set(column.values()) == {None} else plain_if_one(limits)
    return found, "; ".join(f"channel {k!r} is not set, as {e}" for k, e in failures.items())


def _of_channel(value: Any, index: int, info: ArrayInfo) -> Any:
    """Return one channel's value, or None if the values per channel do not suit the image."""
    try:
        return in_channel_order(value, info)[index] if isinstance(value, dict) else value
    except InputError:
        return None


def _channel_values(
    cls: type[Op], present: Mapping[str, Any], values: Values, percentiles: Any
) -> dict[str, Any]:
    """Return the parameters that Auto sets for one channel."""
    if uses_percentiles(cls):
        low, high = percentile_range(values, *percentiles)
        span = high - low
        return {
            "low": _rounded(low, span, ROUND_FLOOR),
            "high": _rounded(high, span, ROUND_CEILING),
        }
    least, most = values.finite_range()
    # Upwards, since the dark class may end just below.
    low = _rounded(otsu(values), most - least, ROUND_CEILING)
    if issubclass(cls, ops.LocalMaxima):
        return {"threshold": low - (values.info.dtype.kind != "f")}
    if issubclass(cls, ops.Hysteresis):
        # Objects reach the threshold, and end halfway down to the background.
        (median,) = values.percentiles([50])
        halfway = low / 2 + (median if median < low else least) / 2
        return {"low": min(_rounded(halfway, most - least, ROUND_CEILING), low), "high": low}
    is_in_the_way = isinstance(present["high"], int | float) and present["high"] < low
    return {"low": low, "high": None if is_in_the_way else present["high"]}


def briefly(value: Any) -> Any:
    """Round a number that was found, or one for each channel, to what a card has room for."""
    if isinstance(value, dict):
        return {key: briefly(each) for key, each in value.items()}
    return value if value % 1 == 0 else _significant(value, 5)


def _rounded(number: float, span: float, rounding: str) -> float:
    """Round a number to the digits that matter among values that are `span` apart."""
    if number % 1 == 0:
        return number
    last_digit = math.floor(math.log10(min(abs(number), span))) - 3
    return float(Decimal(repr(number)).quantize(Decimal(1).scaleb(last_digit), rounding))
