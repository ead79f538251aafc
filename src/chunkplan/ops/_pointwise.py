"""Ops that read only the voxel that they write."""

from __future__ import annotations

import math
import numbers
from dataclasses import replace
from typing import Annotated, Any, Self

import numpy as np
from numpy.typing import NDArray
from pydantic import Field, ValidatorFunctionWrapHandler, WrapValidator, model_validator

from chunkplan._devices import Array, device_of
from chunkplan._errors import InputError
from chunkplan._graph.op import KernelOp
from chunkplan._grid import ArrayInfo


def _checked_bound(value: Any, as_float: ValidatorFunctionWrapHandler) -> Any:
    bound = as_float(value)
    if math.isnan(bound):
        raise ValueError("a bound must be a number")
    # A 64-bit label may be no float at all.
    return int(value) if isinstance(value, numbers.Integral) and int(value) != bound else bound


Bound = Annotated[float, WrapValidator(_checked_bound)]


class Threshold(KernelOp):
    """A uint8 mask of ``low <= x <= high``. NaN is outside every range.

    Parameters
    ----------
    low : float
    high : float or None, default None
        None for no upper bound.
    """

    name = "threshold"

    low: Bound = Field(
        description="The lowest value inside the mask", examples=[100.0], kw_only=False
    )
    high: Bound | None = Field(
        default=None,
        kw_only=False,
        description="The highest value inside the mask; empty for no limit",
    )

    @model_validator(mode="after")
    def _check_order(self) -> Self:
        if self.high is not None and self.high < self.low:
            raise ValueError(f"high ({self.high:g}) is below low ({self.low:g})")
        return self

    def apply(self, block: Array) -> Array:
        return device_of(block).in_range(block, self._bounds(block.dtype))

    def output_info(self, info: ArrayInfo) -> ArrayInfo:
        if info.dtype.kind == "c":
            raise InputError(f"{self.name} needs real voxels, not {info.dtype}")
        return replace(info, dtype=np.dtype(np.uint8), kind="mask")

    def _bounds(self, dtype: np.dtype[Any]) -> NDArray[Any]:
        """The range in the voxels' own type, comparing as NumPy would."""
        low, high = self.low, math.inf if self.high is None else self.high
        if dtype.kind == "f":
            with np.errstate(over="ignore"):
                return np.array([low, high], dtype)
        limits = np.iinfo(np.uint8 if dtype.kind == "b" else dtype)
        low, high = max(low, limits.min), min(high, limits.max)
        if low > high:
            return np.array([1, 0], limits.dtype)
        return np.array([math.ceil(low), math.floor(high)], limits.dtype)
