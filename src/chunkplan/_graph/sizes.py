"""Sizes as users give them: in level-0 voxels or physical, for all axes or for each."""

from __future__ import annotations

import math
import numbers
import re
from typing import Annotated, Any, TypeAlias

import numpy as np
from pydantic import PlainValidator

from chunkplan._errors import InputError
from chunkplan._grid import ArrayInfo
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
        1e9: "m meter",
    }.items()
    for name in names.split()
}
_PHYSICAL = re.compile(r"\s*((?:\d+\.?\d*|\.\d+)(?:[eE][-+]?\d+)?)\s*(\S+)\s*")


def _nanometres_per(unit: str | None) -> float | None:
    name = (unit or "").lower().replace("metre", "meter")
    return _NANOMETRES.get(name.removesuffix("s") if len(name) > 3 else name)


def _nanometres(text: str) -> float:
    match = _PHYSICAL.fullmatch(text)
    if match is None or (unit := _nanometres_per(match[2])) is None:
        raise ValueError("a size is a number of voxels, or a length such as '0.5 um'")
    return float(match[1]) * unit


def _checked_length(value: Any) -> float | str:
    if isinstance(value, bool) or not isinstance(value, str | numbers.Real):
        raise ValueError("a size is a number of voxels, or a length such as '0.5 um'")
    try:
        amount = float(value)
        length: float | str = amount
    except ValueError:
        amount, length = _nanometres(str(value)), str(value).strip()
    if not 0 <= amount < math.inf:
        raise ValueError("a size must be finite and not negative")
    return length


def _checked_size(value: Any) -> float | str | tuple[float | str, ...]:
    if isinstance(value, tuple | list | np.ndarray) and len(value):
        return tuple(map(_checked_length, value))
    return _checked_length(value)


Size: TypeAlias = Annotated[float | str | tuple[float | str, ...], PlainValidator(_checked_size)]


def in_voxels(size: Size, info: ArrayInfo, finest: ArrayInfo, what: str) -> tuple[float, ...]:
    """The size on every axis of the level that `info` describes; 0 on time and channels."""
    voxels = []
    for axis, length in enumerate(per_axis(size, info.axes, 0.0, what)):
        letter = info.axes[axis]
        if letter in "tc" and length:
            raise InputError(f"{what} must be 0 on the {letter} axis, which is not spatial")
        if not isinstance(length, str):
            voxels.append(length * (finest.voxel_size[axis] / info.voxel_size[axis]))
        elif (unit := _nanometres_per(info.units[axis])) is None:
            raise InputError(
                f"{what} is {length!r}, but the {letter} axis has no unit of length: "
                "give the size in voxels, or open the source with voxel_size and units"
            )
        else:
            voxels.append(_nanometres(length) / (info.voxel_size[axis] * unit))
    # Metadata is decimal: a ratio that is off in its last bits must not change a radius.
    return tuple(float(f"{value:.13g}") for value in voxels)
