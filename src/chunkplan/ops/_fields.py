"""Parameters that several families of ops share."""

from __future__ import annotations

import math
import numbers
from typing import Annotated, Any

from pydantic import Field, PlainValidator, ValidatorFunctionWrapHandler, WrapValidator

from chunkplan._errors import InputError
from chunkplan._graph.kernel_op import KernelOp, Site
from chunkplan._graph.op import Op
from chunkplan._graph.sizes import BoxSize, in_voxels
from chunkplan._grid import Shape
from chunkplan.ops._hints import Hint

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


Bound = Annotated[float, WrapValidator(_checked_bound), Hint.INTENSITY]
Intensity = Annotated[Finite, Hint.INTENSITY]


def _checked_input(value: Any) -> Any:
    if value is None or (isinstance(value, str) and not value.strip()):
        raise ValueError("choose an image")
    if isinstance(value, numbers.Number):
        raise ValueError("it must be an image; for a number, use Scale")
    return value


Input = Annotated[Any, PlainValidator(_checked_input)]
"""A pipeline, or anything that `open` takes."""
Level = Annotated[Annotated[int, Field(ge=0)] | None, Hint.RARE]


class InPipelines(Op):
    """A built-in op that has no meaning for a block alone."""

    name = "op"

    def apply(self, block: Any, *_: Any, **others: Any) -> Any:
        raise InputError(f"{self.name} cannot take this block alone; use a Pipeline")


class BoxOp(KernelOp):
    """An op over a box around each voxel.

    Parameters
    ----------
    size : int, str or tuple
        The box's side in level-0 voxels (``3``, ``(1, 5, 5)``) or physical (``"1 um"``). A side
        that comes to no whole number of voxels is taken to the nearest odd one.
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

    def _sizes(self, site: Site) -> Shape:
        return box_sides(self.size, site, self.name, per_plane=self.per_plane)


def box_sides(size: BoxSize, site: Site, name: str, *, per_plane: bool) -> Shape:
    sides = in_voxels(size, site, f"{name}'s size", per_plane=per_plane, untouched=1)
    # Along an axis of one voxel, edge padding would only repeat that voxel.
    lengths = [2 if site.padding == "zero" else length for length in site.info.shape]
    return tuple(
        1 if length == 1 else int(side) if side >= 1 and side % 1 == 0 else 2 * int(side / 2) + 1
        for side, length in zip(sides, lengths, strict=True)
    )
