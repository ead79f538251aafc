"""The types of fields that several families of ops share, and the marks that the widget reads."""

from __future__ import annotations

import enum
import math
import numbers
from dataclasses import dataclass
from typing import Annotated, Any

from pydantic import Field, PlainValidator, ValidatorFunctionWrapHandler, WrapValidator

from chunkplan._graph.kernel_op import BoxSize, PerChannel, in_voxels
from chunkplan._graph.op import Site
from chunkplan._grid import Shape

Finite = Annotated[float, Field(allow_inf_nan=False)]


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


def _checked_bound(value: Any, as_float: ValidatorFunctionWrapHandler) -> Any:
    bound = as_float(value)
    if math.isnan(bound):
        raise ValueError("a bound must be a number")
    # A 64-bit label may be no float at all.
    return int(value) if isinstance(value, numbers.Integral) and int(value) != bound else bound


Bound = Annotated[PerChannel[Annotated[float, WrapValidator(_checked_bound)]], Hint.INTENSITY]
Intensity = Annotated[PerChannel[Finite], Hint.INTENSITY]


def _checked_input(value: Any) -> Any:
    if value is None or (isinstance(value, str) and not value.strip()):
        raise ValueError("choose an image")
    if isinstance(value, numbers.Number):
        raise ValueError("it must be an image; for a number, use Scale")
    return value


Input = Annotated[Any, PlainValidator(_checked_input)]
"""A further input: a pipeline, or anything that `open` takes."""
Level = Annotated[Annotated[int, Field(ge=0)] | None, Hint.RARE]


def unshrunk_sides(size: BoxSize, site: Site, what: str, *, per_plane: bool) -> Shape:
    """Return as many voxels at every level as at level 0, but no more than the level has."""
    sides = in_voxels(size, site.at_finest, what, per_plane=per_plane, untouched=1)
    return tuple(map(min, (max(round(side), 1) for side in sides), site.info.shape))
