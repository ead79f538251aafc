"""The round numbers that a slider stops at, and the values that they stand for."""

from __future__ import annotations

import math
from dataclasses import dataclass
from typing import Any, NamedTuple, Self

import numpy as np

from chunkplan._errors import InputError
from chunkplan._graph.sizes import length_ratio, short_unit, split_length
from chunkplan._grid import ArrayInfo
from chunkplan._grid.info import channel_count, per_axis, spatial_axes
from chunkplan._viewer.widgets.editor.traits import Traits
from chunkplan.ops._hints import Hint, Usual

_STOPS = 200
# With more, every whole number would be one, and the scale no longer logarithmic.
_WHOLE_LOG_STOPS = 40
_USUAL_SIZE = Usual(0.3, 30, is_log=True)
_USUAL_BOX = Usual(1, 101, is_log=True, is_odd=True)


class Span(NamedTuple):
    """Of the voxels that reach an op."""

    low: float
    high: float
    is_whole: bool


@dataclass(frozen=True)
class Amount:
    """A number or a length, or one for each axis or channel."""

    parts: tuple[tuple[float, str], ...]
    """Each with its unit, which is empty for voxels."""
    is_per_axis: bool
    channels: tuple[int | str, ...] = ()

    @classmethod
    def of(cls, value: Any) -> Self | None:
        is_per_axis = isinstance(value, tuple | list)
        channels = tuple(value) if isinstance(value, dict) else ()
        given = value.values() if channels else value if is_per_axis else [value]
        parts = [_part(each) for each in given]
        known = tuple(part for part in parts if part is not None)
        return cls(known, is_per_axis, channels) if known and len(known) == len(parts) else None

    @property
    def unit(self) -> str:
        return self.parts[-1][1]

    @property
    def lead(self) -> float:
        """The number that the slider shows."""
        return max((number for number, unit in self.parts if unit == self.unit), key=abs)

    def led_by(self, lead: float, traits: Traits) -> Any:
        """The value with the same ratios. An axis that is left alone stays so."""
        is_box, values = traits.is_size and traits.is_whole, []
        for number, unit in self.parts:
            if number == self.lead and unit == self.unit:
                number = lead
            elif self.lead and not (is_box and (number, unit) == (1, "")):
                scaled = _significant(number * lead / self.lead, 3)
                is_odd = is_box and not unit and number % 2 and lead % 2
                number = 2 * (scaled // 2) + 1 if is_odd else scaled
            values.append(_value(number, unit, traits))
        if self.channels:
            return dict(zip(self.channels, values, strict=True))
        return tuple(values) if self.is_per_axis else values[0]

    def converted(self, info: ArrayInfo, traits: Traits) -> Any:
        """Voxels as a length, which is the same on every axis if they are; or the reverse."""
        if (length := length_unit(info)) is None:
            raise InputError("the image has no unit of length; set its voxel size under Source")
        target = "" if self.unit else length
        spatial = spatial_axes(info.axes)
        given = self.parts if self.is_per_axis else self.parts * len(spatial)
        parts, values = per_axis(given, info.axes, (0.0, ""), "the size"), []
        for axis in spatial if self.is_per_axis or self.unit else spatial[-1:]:
            (number, unit), side = parts[axis], info.voxel_size[axis]
            if unit:
                number *= length_ratio(unit, info.units[axis]) / side
            if target:
                number *= side * length_ratio(info.units[axis], target)
            values.append(_value(_significant(number, 3), target, traits))
        return values[0] if len(set(values)) == 1 else tuple(values)


def length_unit(info: ArrayInfo | None) -> str | None:
    """None unless every spatial axis is in a unit of length."""
    units = [short_unit(info.units[axis]) for axis in spatial_axes(info.axes)] if info else []
    return units[-1] if units and all(units) else None


def stops_for(
    traits: Traits, amount: Amount | None, info: ArrayInfo | None, span: Span | None
) -> list[float]:
    """Rising. `amount` is the value as it was last typed, and `info` describes the image."""
    is_whole, usual = traits.is_whole, traits.usual
    if traits.is_size:
        usual = usual or (_USUAL_BOX if is_whole else _USUAL_SIZE)
        if amount is not None and amount.unit:
            side = amount.lead / math.sqrt(usual.low * usual.high) or 1
            if info is not None and length_unit(info):
                axis = spatial_axes(info.axes)[-1]
                side = info.voxel_size[axis] * length_ratio(info.units[axis], amount.unit)
            usual, is_whole = Usual(usual.low * side, usual.high * side, is_log=True), False
    elif traits.is_intensity and span is not None:
        usual, is_whole = Usual(span.low, span.high), span.is_whole
    elif Hint.CHANNEL in traits.hints and info is not None:
        usual = Usual(0, channel_count(info) - 1)
    stops = _spread(usual or _guess(traits, amount.lead if amount else 0), is_whole)
    if step := traits.multiple_of:
        stops = [_significant(round(each / step) * step, 12) for each in stops]
    valid = {each for each in stops if traits.least <= each <= traits.most}
    return sorted(valid.difference(traits.excluded))


def _guess(traits: Traits, number: float) -> Usual:
    """From the field's bounds, and where it has none from the value's order of magnitude."""
    least, most = traits.least, traits.most
    largest = max(abs(each) for each in (number, least, most) if math.isfinite(each))
    reach = 10.0 ** math.ceil(math.log10(2 * min(largest, 1e300))) if largest else 1.0
    reach = max(reach, 10) if traits.is_whole else reach
    high = most if math.isfinite(most) else reach
    if least == 0 and 0 in traits.excluded and not math.isfinite(most):
        return Usual(high / 1000, high, is_log=True)
    low = least if math.isfinite(least) else -reach if min(number, most) <= 0 else 0
    return Usual(low, high, is_log=low > 0 and high >= 100 * low)


def _spread(usual: Usual, is_whole: bool) -> list[float]:
    low, high = usual.low, usual.high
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


def _part(value: Any) -> tuple[float, str] | None:
    if isinstance(value, str):
        part = split_length(value)
    else:
        part = (value, "") if isinstance(value, int | float) else None
    return part if part is not None and abs(part[0]) < 1e300 else None


def _value(number: float, unit: str, traits: Traits) -> Any:
    if unit:
        return f"{number:.6g} {unit}"
    if traits.is_whole:
        return max(round(number), 1) if traits.is_size else round(number)
    return float(number)


def _significant(number: float, digits: int) -> float:
    return float(f"{number:.{digits}g}")
