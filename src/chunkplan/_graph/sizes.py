"""Sizes as users give them: in level-0 voxels or physical, for all axes or for each."""

from __future__ import annotations

import math
import numbers
import re
from typing import Annotated, Any, TypeAlias

import numpy as np
from pydantic import PlainValidator

from chunkplan._errors import InputError
from chunkplan._graph.kernel_op import Site
from chunkplan._grid.info import per_axis

_NANOMETRES = {
    name: length
    for length, names in {
        1e-3: "pm picometer",
        0.1: "å angstrom",
        1.0: "nm nanometer",
        1e3: "um µm μm micron micrometer",
        1e6: "mm millimeter",
        1e7: "cm centimeter",
        2.54e7: "in inch",
        1e9: "m meter",
    }.items()
    for name in names.split()
}
_MOST_VOXELS = 2**20
_PHYSICAL = re.compile(r"\s*((?:\d+(?:\.\d*)?|\.\d+)(?:[eE][-+]?\d+)?)\s*([^\W\d]+)\s*")


class UnknownUnit(InputError):
    """A physical size met an axis whose unit is no length that we know."""

    unit = ""


def unknown_unit(unit: str) -> str:
    return f"the unit {unit!r} is not a known length: pm, angstrom, nm, um, mm, cm, m or inch"


def _nanometres_per(unit: str | None) -> float | None:
    name = (unit or "").lower().replace("metre", "meter")
    return _NANOMETRES.get(name.removesuffix("s") if len(name) > 3 else name)


def length_ratio(unit: str | None, to_unit: str | None) -> float:
    """1 unless both are known lengths."""
    given, wanted = _nanometres_per(unit), _nanometres_per(to_unit)
    return given / wanted if given and wanted else 1.0


def short_unit(unit: str | None) -> str | None:
    """Such as "um"; None unless it is a length."""
    length = _nanometres_per(unit)
    return next((name for name, each in _NANOMETRES.items() if each == length), None)


def spelt_unit(unit: str | None) -> str | None:
    """Such as "micrometer", as OME-Zarr has it; None unless it is a length."""
    length = _nanometres_per(unit)
    return next((name for name, each in reversed(_NANOMETRES.items()) if each == length), None)


def split_length(text: str) -> tuple[float, str] | None:
    """The number and the unit of a length such as "0.5 um"."""
    match = _PHYSICAL.fullmatch(text)
    return (float(match[1]), match[2]) if match and _nanometres_per(match[2]) else None


def _nanometres(text: str) -> float:
    if (length := split_length(text)) is None:
        raise ValueError("a size is a number of voxels, or a length such as '0.5 um'")
    return length[0] * length_ratio(length[1], "nm")


def _checked_length(value: Any) -> float | str:
    if isinstance(value, bool) or not isinstance(value, str | numbers.Real):
        raise ValueError("a size is a number of voxels, or a length such as '0.5 um'")
    try:
        amount = float(value)
        length: float | str = amount
    except OverflowError:
        amount = length = math.inf
    except ValueError:
        amount, length = _nanometres(str(value)), str(value).strip()
    if not 0 <= amount < math.inf:
        raise ValueError("a size must be finite and not negative")
    return length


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
    """The size on every axis of the site's level; `untouched` on the axes that it leaves alone."""
    info, finest, voxels = site.info, site.finest, []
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
        elif (unit := _nanometres_per(info.units[axis])) is None:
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
    if max(voxels) > _MOST_VOXELS:
        raise InputError(f"{what} is over {_MOST_VOXELS:,} voxels")
    # Metadata is decimal: a ratio that is off in its last bits must not change a radius.
    return tuple(float(f"{value:.13g}") for value in voxels)
