"""Ops that combine each voxel with that of another pipeline. They fuse like any pointwise op."""

from __future__ import annotations

import sys
from typing import ClassVar

import numpy as np
from pydantic import Field

from chunkplan._errors import InputError
from chunkplan._graph.kernel_op import KernelOp, Site
from chunkplan._graph.per_channel import PerChannel
from chunkplan._kernels.algebra import apply, cast, select
from chunkplan._kernels.arithmetic import exact_real_for, real_for
from chunkplan._kernels.image import Image, combined
from chunkplan._kernels.ir import DType, Node
from chunkplan.ops._fields import Input


class _Arithmetic(KernelOp):
    name = "op"
    _is_pointwise = True
    _inputs = ("other",)
    _instruction: ClassVar[str]

    other: Input = Field(kw_only=False, description="Another image on the same grid")

    def _image(self, source: Image, site: Site) -> Image:
        (other,) = site.others
        return combined(self._formula, source, other)

    @classmethod
    def _formula(cls, x: Node, other: Node) -> Node:
        exact = np.promote_types(exact_real_for(x.dtype), exact_real_for(other.dtype))
        real = np.promote_types(real_for(x.dtype), real_for(other.dtype))
        return cast(apply(cls._instruction, cast(x, exact), cast(other, exact)), real)


class Add(_Arithmetic):
    """Add another image: ``x + other``, in floats."""

    name, _instruction = "add", "add"
    _is_linear = True


class Subtract(_Arithmetic):
    """Subtract another image: ``x - other``, in floats."""

    name, _instruction = "subtract", "sub"
    _keeps_range = _is_difference = True
    _is_linear = True


class Multiply(_Arithmetic):
    """Multiply by another image: ``x * other``, in floats."""

    name, _instruction = "multiply", "mul"
    any_level = True


class Divide(_Arithmetic):
    """Divide by another image: ``x / other``, in floats.

    Dividing by zero gives infinity or NaN, as in NumPy.
    """

    name, _instruction = "divide", "div"
    any_level = True


def _can_hold(dtype: DType, value: float) -> bool:
    if dtype.kind == "f":
        return isinstance(value, float) or abs(value) <= sys.float_info.max
    low, high = (0, 1) if dtype.kind == "b" else (np.iinfo(dtype).min, np.iinfo(dtype).max)
    return low <= value <= high and not value % 1


def _masked(x: Node, mask: Node, fill: Node) -> Node:
    return select(apply("eq", mask, 0), fill, x)


class Mask(KernelOp):
    """Keep the voxels where `mask` is not zero, and give the rest the value `fill`."""

    name = "mask"
    any_level = True
    _is_pointwise = _chooses_voxels = True
    _inputs = ("mask",)

    mask: Input = Field(kw_only=False, description="A mask or labels on the same grid")
    fill: PerChannel[int | float] = Field(
        default=0, kw_only=False, description="The value outside the mask"
    )

    def _image(self, source: Image, site: Site) -> Image:
        dtype, fill = site.info.dtype, self.fill
        if not _can_hold(dtype, fill):
            raise InputError(f"{self.name}'s fill is {fill}, which {dtype} cannot hold")
        with np.errstate(over="ignore"):
            rounded = source.dtype.type(dtype.type(fill))
        return combined(_masked, source, *site.others, rounded)
