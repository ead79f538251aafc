"""Values found in an op's input, over what is on screen. All of it may wait."""

from __future__ import annotations

import contextlib
import math
import threading
from collections.abc import Mapping
from decimal import ROUND_CEILING, ROUND_FLOOR, Decimal
from typing import Any

from numpy.typing import NDArray

from chunkplan import ops
from chunkplan._errors import Cancelled, InputError
from chunkplan._graph.op import Op
from chunkplan._graph.per_channel import in_channel_order
from chunkplan._graph.plan import Plan
from chunkplan._grid import ArrayInfo, Box
from chunkplan._pipeline.pipeline import Pipeline
from chunkplan._pipeline.request import Request
from chunkplan._pipeline.sample import is_faithful, read_sample
from chunkplan._viewer.widgets.editor.scales import Span
from chunkplan.ops._statistics import (
    AtHand,
    Values,
    channels_in,
    check_percentiles,
    otsu,
    percentile_range,
    plain_if_one,
    values_in,
)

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


def read_values(
    pipeline: Pipeline,
    level: int,
    box: Box,
    is_unwanted: threading.Event,
    *,
    any_level: bool = False,
) -> Values:
    """With `any_level`, the level's own voxels will do even if they are means."""
    is_large = box.size > _MOST_VOXELS_AT_HAND
    samples = is_large or not (any_level or is_faithful(pipeline, level))
    if (is_large and not level) or pipeline.info().dtype.kind == "c":
        return values_in(pipeline, level, box)

    def wait(request: Request) -> NDArray[Any]:
        while not is_unwanted.is_set():
            with contextlib.suppress(TimeoutError):
                return request.result(_POLL_SECONDS)
        request.cancel()
        raise Cancelled

    def read(part: Box) -> NDArray[Any]:
        if samples:
            return read_sample(pipeline, level, part, wait)
        return wait(pipeline.request(level, part))

    return AtHand(pipeline.info(level), box, read)


def span_of(values: Values) -> Span:
    """A few hot voxels do not get most of the slider."""
    least, most = values.finite_range()
    low, high = values.percentiles((0.1, 99.9))
    if slack := high / 2 - low / 2:
        least, most = max(least, low - slack), min(most, high + slack)
    return Span(least, most, values.info.dtype.kind != "f")


class Found(dict[str, Any]):
    """The fields that Auto sets."""

    note = ""
    """Of channels that have kept their values."""


def found_values(
    cls: type[Op], present: Mapping[str, Any], values: Values, percentiles: Any
) -> Found:
    """A channel that is blank on screen keeps what it has, so that it does not block the rest."""
    if uses_percentiles(cls):
        if not isinstance(percentiles, tuple) or len(percentiles) != 2:
            raise InputError("give two percentiles, such as 1, 99")
        check_percentiles(*percentiles)
    channels: dict[int | str, dict[str, Any]] = {}
    failures: dict[int | str, InputError] = {}
    for index, (key, each) in enumerate(channels_in(values, joins_colours=uses_percentiles(cls))):
        channels[key] = own = {k: _of_channel(v, index, values.info) for k, v in present.items()}
        try:
            own.update(changes := _channel_values(cls, own, each, percentiles))
        except InputError as error:
            failures[key] = error
    if len(failures) == len(channels):
        raise next(iter(failures.values()))
    found = Found()
    for name in changes:
        column = {key: each[name] for key, each in channels.items()}
        if all(each == present.get(name) for each in column.values()):
            continue
        no_limit = math.inf if name == "high" else -math.inf
        limits = {key: no_limit if each is None else each for key, each in column.items()}
        found[name] = None if set(column.values()) == {None} else plain_if_one(limits)
    found.note = "; ".join(f"channel {k!r} is not set, as {e}" for k, e in failures.items())
    return found


def _of_channel(value: Any, index: int, info: ArrayInfo) -> Any:
    """None for values per channel that do not suit the image."""
    try:
        return in_channel_order(value, info)[index] if isinstance(value, dict) else value
    except InputError:
        return None


def _channel_values(
    cls: type[Op], present: Mapping[str, Any], values: Values, percentiles: Any
) -> dict[str, Any]:
    """With no more digits than matter."""
    if uses_percentiles(cls):
        low, high = percentile_range(values, *percentiles)
        span = high - low
        return {"low": _short(low, span, ROUND_FLOOR), "high": _short(high, span, ROUND_CEILING)}
    least, most = values.finite_range()
    # Upwards, since the dark class may end just below.
    low = _short(otsu(values), most - least, ROUND_CEILING)
    if issubclass(cls, ops.LocalMaxima):
        return {"threshold": low - (values.info.dtype.kind != "f")}
    is_in_the_way = isinstance(present["high"], int | float) and present["high"] < low
    return {"low": low, "high": None if is_in_the_way else present["high"]}


def _short(number: float, span: float, rounding: str) -> float:
    if number % 1 == 0:
        return number
    last_digit = math.floor(math.log10(min(abs(number), span))) - 3
    return float(Decimal(repr(number)).quantize(Decimal(1).scaleb(last_digit), rounding))
