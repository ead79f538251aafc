"""Parameters that several families of ops share."""

from __future__ import annotations

import math
import numbers
from typing import Annotated, Any

from pydantic import Field, PlainValidator, ValidatorFunctionWrapHandler, WrapValidator

from chunkplan._graph.per_channel import PerChannel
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
