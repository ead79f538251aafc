"""Parameters that several families of ops share."""

from __future__ import annotations

import enum
import math
import numbers
from dataclasses import dataclass
from typing import Annotated, Any

from pydantic import Field, PlainValidator, ValidatorFunctionWrapHandler, WrapValidator

from chunkplan._errors import InputError
from chunkplan._graph.kernel_op import BoxSize, KernelOp, PerChannel, Site, in_voxels, short_unit
from chunkplan._grid import Shape

# --- Marks for an op's fields, which only the widget reads. They restrict no value.


class Hint(enum.Enum):
    INTENSITY = enum.auto()
    """It is compared with the voxels that reach the op."""
    CHANNEL = enum.auto()
    RARE = enum.auto()


@dataclass(frozen=True)
class Usual:
    """The span of its slider; for a size, in voxels."""

    low: float
    high: float
    is_log: bool = False
    is_odd: bool = False


# --- Parameters that several families of ops share.

PerPlane = Annotated[
    bool, Hint.RARE, Field(kw_only=True, description="Treat each z plane on its own")
]
Finite = Annotated[float, Field(allow_inf_nan=False)]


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
"""A pipeline, or anything that `open` takes."""
Level = Annotated[Annotated[int, Field(ge=0)] | None, Hint.RARE]


# --- The sides of the box that an op works over.


class BoxOp(KernelOp):
    """An op over a box around each voxel.

    Parameters
    ----------
    size : int, str or tuple
        The box's side in level-0 voxels (``3``, ``(1, 5, 5)``) or physical (``"1 um"``). A side
        that comes to no whole number of voxels is taken to the nearest odd one. A physical size
        that comes to one voxel on every axis is refused.
    per_plane : bool, default False
        Leave z alone.
    """

    name = "op"

    size: BoxSize = Field(
        description="The box's side in voxels (3, or 1, 5, 5 per axis) or physical (1 um)",
        examples=[3],
        kw_only=False,
    )
    per_plane: PerPlane = False

    def op_sizes(self, site: Site) -> Shape:
        return box_sides(self.size, site, self.name, per_plane=self.per_plane)


def box_sides(size: BoxSize, site: Site, name: str, *, per_plane: bool) -> Shape:
    what = f"{name}'s size"
    if any(isinstance(each, str) for each in (size if isinstance(size, tuple) else (size,))):
        finest = Site(site.finest, site.finest, site.padding)
        _check_spans_voxels(size, finest, what, per_plane=per_plane)
    return _whole(in_voxels(size, site, what, per_plane=per_plane, untouched=1), site)


def _whole(sides: tuple[float, ...], site: Site) -> Shape:
    # Along an axis of one voxel, edge padding would only repeat that voxel.
    lengths = [2 if site.padding == "zero" else length for length in site.info.shape]
    return tuple(
        1 if length == 1 else int(side) if side >= 1 and side % 1 == 0 else 2 * int(side / 2) + 1
        for side, length in zip(sides, lengths, strict=True)
    )


def _check_spans_voxels(size: BoxSize, site: Site, what: str, *, per_plane: bool) -> None:
    info = site.info
    if max(_whole(in_voxels(size, site, what, per_plane=per_plane, untouched=1), site)) > 1:
        return
    letters = "yx" if per_plane else "zyx"
    axes = [i for i, letter in enumerate(info.axes) if letter in letters and info.shape[i] > 1]
    if axes:
        voxel = " x ".join(f"{info.voxel_size[axis]:g}" for axis in axes)
        unit = short_unit(info.units[axes[-1]]) or ""
        raise InputError(
            f"{what} {size!r} comes to one voxel, of {voxel} {unit}, so its box holds no "
            "neighbour: give a size of at least two voxels, such as 3"
        )


def cut_sides(sides: Shape, site: Site) -> Shape:
    """Less what lies further out in the padding than any voxel needs to see all of its axis."""
    beyond = 1 if site.padding == "zero" else -1
    return tuple(min(s, 2 * n + beyond) for s, n in zip(sides, site.info.shape, strict=True))


def unshrunk_sides(size: BoxSize, site: Site, what: str, *, per_plane: bool) -> Shape:
    """As many voxels at every level as at level 0, but no more than the level has."""
    finest = Site(site.finest, site.finest, site.padding)
    sides = in_voxels(size, finest, what, per_plane=per_plane, untouched=1)
    return tuple(map(min, (max(round(side), 1) for side in sides), site.info.shape))
