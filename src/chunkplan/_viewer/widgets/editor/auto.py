"""Values found in an op's input, over what is on screen. All of it may wait."""

from __future__ import annotations

import contextlib
import math
import threading
from collections.abc import Mapping, Sequence
from decimal import ROUND_CEILING, ROUND_FLOOR, Decimal
from typing import Any

import numpy as np
from numpy.typing import NDArray

from chunkplan import ops
from chunkplan._errors import Cancelled, InputError
from chunkplan._graph.kernel_op import stored_as
from chunkplan._graph.op import Op
from chunkplan._graph.plan import Plan
from chunkplan._grid import ArrayInfo, Box
from chunkplan._pipeline.pipeline import Pipeline
from chunkplan._viewer.question import question_for
from chunkplan._viewer.widgets.editor.scales import Span
from chunkplan.ops._statistics import Values, otsu, percentile_range, values_in

USUAL_PERCENTILES = (1, 99)
# More are reduced by the engine, in bounded memory, at the price of a compile.
_MOST_VOXELS_AT_HAND = 2**23
_POLL_SECONDS = 0.05


def uses_otsu(cls: type[Op]) -> bool:
    return issubclass(cls, ops.Threshold | ops.LocalMaxima)


def uses_percentiles(cls: type[Op]) -> bool:
    return issubclass(cls, ops.Normalize | ops.Clip)


def has_auto(cls: type[Op]) -> bool:
    return uses_otsu(cls) or uses_percentiles(cls)


def on_screen(pipeline: Pipeline, plan: Plan | None) -> tuple[int, Box]:
    """The level and the box of `pipeline` that lie under a plan, which may be on another grid."""
    if plan is None or not plan.box.size:
        raise InputError("nothing of the result is on screen")
    level = min(plan.level, pipeline.num_levels - 1)
    own, shown = pipeline.info(level), plan.stages[-1]._info
    start, stop = [0] * len(own.shape), list(own.shape)
    for axis, (letter, length) in enumerate(zip(own.axes, own.shape, strict=True)):
        if letter in shown.axes:
            at = shown.axes.index(letter)
            if letter != "c" or shown.shape[at] == length:
                start[axis] = plan.box.start[at] * length // shown.shape[at]
                stop[axis] = -(-plan.box.stop[at] * length // shown.shape[at])
    return level, Box(start, stop)


def read_values(pipeline: Pipeline, level: int, box: Box, is_unwanted: threading.Event) -> Values:
    stage, _ = pipeline._stage_for(level, box)
    if stage.is_pooled_upstream and question_for(pipeline.plan(level, box)):
        raise InputError("its input would take long to compute for this view; zoom in")
    if box.size > _MOST_VOXELS_AT_HAND or pipeline.info().dtype.kind == "c":
        return values_in(pipeline, level, box)
    request = pipeline.request(level, box)
    while not is_unwanted.is_set():
        with contextlib.suppress(TimeoutError):
            return _AtHand(request.result(_POLL_SECONDS), pipeline.info(level))
    request.cancel()
    raise Cancelled


def span_of(values: Values) -> Span:
    """A few hot voxels do not get most of the slider."""
    least, most = values.finite_range()
    low, high = values.percentiles((0.1, 99.9))
    if slack := high / 2 - low / 2:
        least, most = max(least, low - slack), min(most, high + slack)
    return Span(least, most, values.info.dtype.kind != "f")


def found_values(
    cls: type[Op], present: Mapping[str, Any], values: Values, percentiles: Any
) -> dict[str, Any]:
    """The fields that Auto sets, with no more digits than matter."""
    if uses_percentiles(cls):
        if not isinstance(percentiles, tuple) or len(percentiles) != 2:
            raise InputError("give two percentiles, such as 1, 99")
        low, high = percentile_range(values, *percentiles)
        span = high - low
        return {"low": _short(low, span, ROUND_FLOOR), "high": _short(high, span, ROUND_CEILING)}
    least, most = values.finite_range()
    # Upwards, since the dark class may end just below.
    low = _short(otsu(values), most - least, ROUND_CEILING)
    if issubclass(cls, ops.LocalMaxima):
        return {"threshold": low - (values.info.dtype.kind != "f")}
    is_in_the_way = isinstance(present["high"], int | float) and present["high"] < low
    return {"low": low, "high": None} if is_in_the_way else {"low": low}


def _short(number: float, span: float, rounding: str) -> float:
    if number % 1 == 0:
        return number
    last_digit = math.floor(math.log10(min(abs(number), span))) - 3
    return float(Decimal(repr(number)).quantize(Decimal(1).scaleb(last_digit), rounding))


class _AtHand:
    def __init__(self, array: NDArray[Any], info: ArrayInfo) -> None:
        self.info = info
        self._voxels = array[np.isfinite(array)].astype(stored_as(array.dtype), copy=False)
        if not self._voxels.size:
            raise InputError("no voxel on screen is finite")

    def finite_range(self) -> tuple[Any, Any]:
        return self._voxels.min().item(), self._voxels.max().item()

    def counts_between(self, edges: NDArray[Any]) -> NDArray[Any]:
        return np.histogram(self._voxels, edges)[0]

    def percentiles(self, percents: Sequence[float]) -> list[float]:
        return [float(each) for each in np.percentile(self._voxels.astype(float), percents)]
