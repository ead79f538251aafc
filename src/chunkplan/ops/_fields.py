"""The types of fields that several families of ops share, and the marks that the widget reads.

A size is given in level-0 voxels or as a length, for all axes or for each.
"""

from __future__ import annotations

import contextlib
import enum
import math
import numbers
import re
from dataclasses import dataclass
from typing import Annotated, Any, TypeAlias

import numpy as np
from pydantic import (
    Field,
    PlainValidator,
    SerializerFunctionWrapHandler,
    ValidatorFunctionWrapHandler,
    WrapSerializer,
    WrapValidator,
)

from chunkplan._errors import InputError
from chunkplan._graph.kernel_op import PerChannel
from chunkplan._graph.op import Op, Site
from chunkplan._grid import Shape
from chunkplan._grid.info import length_ratio, nanometres_per, per_axis, split_length, unknown_unit

Finite = Annotated[float, Field(allow_inf_nan=False)]

OTSU = "otsu"
_MAX_VOXELS = 2**20
_POWER = re.compile(r"(.*?[^\W\d²³])\s*(?:\^|\*\*)?\s*([23²³])\s*")


class InPipelines(Op):
    """A built-in op that has no meaning for a block alone."""

    def apply(self, block: Any, *_: Any, **others: Any) -> Any:
        raise InputError(f"{self.name} cannot take this block alone; use a Pipeline")


class Hint(enum.Enum):
    """A mark on a field that only the widget reads. It restricts no value."""

    INTENSITY = enum.auto()
    """The value is compared with the voxels that reach the op."""
    CHANNEL = enum.auto()
    """The value chooses a channel."""
    RARE = enum.auto()
    """The field is seldom changed, and so is folded away."""


@dataclass(frozen=True)
class Usual:
    """The span of a field's slider; for a size, in voxels. It restricts no value."""

    low: float
    high: float
    is_log: bool = False
    is_odd: bool = False


PerPlane = Annotated[
    bool, Hint.RARE, Field(kw_only=True, description="Treat each z plane on its own")
]


def percent_in(value: object) -> float | None:
    """Return the number of a percentile such as "99.8%", or None for any other value."""
    if isinstance(value, str) and value.endswith("%"):
        with contextlib.suppress(ValueError):
            return float(value[:-1])
    return None


def _checked_intensity(value: Any, as_float: ValidatorFunctionWrapHandler) -> Any:
    """Return a number, or the one spelling of a word that leaves it to the data."""
    if not isinstance(value, str):
        return as_float(value)
    if (text := value.strip().lower()) == OTSU:
        return OTSU
    if (percent := percent_in(text)) is not None:
        if not 0 <= percent <= 100:
            raise ValueError("a percentile is from 0% to 100%")
        return repr(abs(percent)).removesuffix(".0") + "%"
    try:
        float(text)
    except ValueError:
        raise ValueError("give a valid number, 'otsu' or a percentile such as '99.8%'") from None
    return as_float(value)


def _dumped_intensity(value: Any, as_float: SerializerFunctionWrapHandler) -> Any:
    return value if isinstance(value, str) else as_float(value)


def _checked_bound(value: Any, as_float: ValidatorFunctionWrapHandler) -> Any:
    bound = _checked_intensity(value, as_float)
    if isinstance(bound, float) and math.isnan(bound):
        raise ValueError("a bound must be a number")
    # A 64-bit label may be no float at all.
    return int(value) if isinstance(value, numbers.Integral) and int(value) != bound else bound


# An op is traced with numbers, so a word is no part of these types.
_Bound = Annotated[float, WrapValidator(_checked_bound), WrapSerializer(_dumped_intensity)]
_Intensity = Annotated[Finite, WrapValidator(_checked_intensity), WrapSerializer(_dumped_intensity)]
Bound = Annotated[PerChannel[_Bound], Hint.INTENSITY]
Intensity = Annotated[PerChannel[_Intensity], Hint.INTENSITY]


def _checked_input(value: Any) -> Any:
    if value is None or (isinstance(value, str) and not value.strip()):
        raise ValueError("choose an image")
    if isinstance(value, numbers.Number):
        raise ValueError("it must be an image; for a number, use Scale")
    return value


Input = Annotated[Any, PlainValidator(_checked_input)]
"""A further input: a pipeline, or anything that `open` takes."""
Level = Annotated[Annotated[int, Field(ge=0)] | None, Hint.RARE]


def _nanometres(text: str) -> float:
    if (length := split_length(text)) is None:
        raise ValueError("a size is a number of voxels, or a length such as '0.5 um'")
    return length[0] * length_ratio(length[1], "nm")


def split_amount(text: str) -> tuple[float, str, int] | None:
    """Return the number, the unit and the power of an amount such as "50 um^3", or else None."""
    match = _POWER.fullmatch(text)
    if match is None or (length := split_length(match[1])) is None:
        return None
    return *length, 2 if match[2] in "2²" else 3


def _checked_length(value: Any) -> float | str:
    if isinstance(value, bool) or not isinstance(value, str | numbers.Real):
        raise ValueError("a size is a number of voxels, or a length such as '0.5 um'")
    try:
        amount = float(value)
        length: float | str = amount
    except OverflowError:
        raise ValueError("a size must be finite and not negative") from None
    except ValueError:
        amount = _nanometres(str(value))
        length = str(value).strip()
    if not 0 <= amount < math.inf:
        raise ValueError("a size must be finite and not negative")
    return length


Length: TypeAlias = Annotated[float | str, PlainValidator(_checked_length)]


def _checked_size(value: Any) -> float | str | tuple[float | str, ...]:
    value = value.tolist() if isinstance(value, np.ndarray) else value
    if isinstance(value, tuple | list) and value:
        return tuple(map(_checked_length, value))
    return _checked_length(value)


Size: TypeAlias = Annotated[float | str | tuple[float | str, ...], PlainValidator(_checked_size)]


def _checked_box(value: Any) -> int | str | tuple[int | str, ...]:
    size = _checked_size(value)
    lengths = size if isinstance(size, tuple) else (size,)
    if any(isinstance(each, float) and (each < 1 or each % 1) for each in lengths):
        raise ValueError("in voxels it must be whole and at least 1")
    whole = tuple(each if isinstance(each, str) else int(each) for each in lengths)
    return whole if isinstance(size, tuple) else whole[0]


BoxSize: TypeAlias = Annotated[int | str | tuple[int | str, ...], PlainValidator(_checked_box)]


def in_voxels(
    size: Size, site: Site, what: str, *, per_plane: bool, untouched: float = 0.0
) -> tuple[float, ...]:
    """Convert a size to voxels on every axis of the site's level.

    The axes that the op leaves alone get `untouched`. `what` names the size in errors.
    """
    info = site.info
    finest = site.finest
    voxels = []
    if per_plane and isinstance(size, tuple) and len(size) == 2 and set("zyx") <= set(info.axes):
        sides = iter(size)
        size = tuple(next(sides) if letter in "yx" else untouched for letter in info.axes)
    for axis, length in enumerate(per_axis(size, info.axes, untouched, what)):
        letter = info.axes[axis]
        if letter in "tc" and length != untouched:
            raise InputError(
                f"{what} must be {untouched:g} on the {letter} axis, which is not spatial"
            )
        if letter in "tc" or (letter == "z" and per_plane):
            voxels.append(untouched)
        elif not isinstance(length, str):
            voxels.append(length * (finest.voxel_size[axis] / info.voxel_size[axis]))
        elif (unit := nanometres_per(info.units[axis])) is None:
            if (name := info.units[axis] or "pixel") not in ("pixel", "pixels", "px"):
                error = UnknownUnit(f"{what} is {length!r}, but on {letter} {unknown_unit(name)}")
                error.unit = name
                raise error
            raise InputError(
                f"{what} is {length!r}, but the {letter} axis has no unit of length: "
                "give the size in voxels, or open the source with voxel_size and units"
            )
        else:
            voxels.append(_nanometres(length) / (info.voxel_size[axis] * unit))
    if max(voxels) > _MAX_VOXELS:
        raise InputError(f"{what} is over {_MAX_VOXELS:,} voxels")
    # Metadata is decimal: a ratio that is off in its last bits must not change a radius.
    return tuple(float(f"{value:.13g}") for value in voxels)


class UnknownUnit(InputError):
    """A physical size met an axis whose unit is no length that we know."""

    unit = ""


def unshrunk_sides(size: BoxSize, site: Site, what: str, *, per_plane: bool) -> Shape:
    """Return as many voxels at every level as at level 0, but no more than the level has."""
    sides = in_voxels(size, site.at_finest, what, per_plane=per_plane, untouched=1)
    return tuple(map(min, (max(round(side), 1) for side in sides), site.info.shape))
