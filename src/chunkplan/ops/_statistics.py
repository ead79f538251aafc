"""Parameter values that are found in the data: Otsu's threshold, and percentiles.

They come from a box that is read at once, or from the sample of an op that has words for them.
"""

from __future__ import annotations

import functools
import math
import numbers
from collections.abc import Callable, Iterator, Sequence
from typing import Any, ClassVar, Protocol, TypeVar, runtime_checkable

import numpy as np
from numpy.typing import NDArray

from chunkplan._errors import InputError
from chunkplan._graph.kernel_op import KernelOp, channel_keys, channel_ops, left_to_data, stored_as
from chunkplan._graph.op import ParameterError
from chunkplan._grid import ArrayInfo, Box, BoxLike
from chunkplan._grid.info import channel_names, value_range
from chunkplan.ops._fields import percent_in

_T = TypeVar("_T")

# Enough that a few hot voxels do not squeeze the rest into one bin.
_OTSU_BINS = 2**16


class Values(Protocol):
    """The voxels of a box. Their statistics leave out those that are not finite."""

    info: ArrayInfo
    box: Box

    def part(self, box: Box) -> Values: ...
    def finite_range(self) -> tuple[Any, Any]: ...
    def counts_between(self, edges: NDArray[Any]) -> NDArray[Any]: ...
    def percentiles(self, percents: Sequence[float]) -> list[float]: ...


@runtime_checkable
class Reducible(Protocol):
    """A `Pipeline`, as far as statistics need one. Ops lie below pipelines, and cannot name it."""

    def reducer(self, level: int, box: BoxLike) -> _Reducer: ...


class _Reducer(Protocol):
    def for_statistics(self) -> Values: ...


def values_in(pipeline: Reducible, level: int, box: BoxLike) -> Values:
    """Return the voxels of a box of a pipeline, or a sample of them at a coarse level."""
    if not isinstance(pipeline, Reducible):
        raise InputError(f"statistics come from a Pipeline, not from a {type(pipeline).__name__}")
    return pipeline.reducer(level, box).for_statistics()


class AtHand:
    """Values that NumPy goes over, so that nothing is compiled. They are read when first needed."""

    def __init__(self, info: ArrayInfo, box: Box, read: Callable[[Box], NDArray[Any]]) -> None:
        self.info = info
        self.box = box
        self._read = read

    def part(self, box: Box) -> AtHand:
        return AtHand(self.info, box, self._read)

    def finite_range(self) -> tuple[Any, Any]:
        return self._voxels.min().item(), self._voxels.max().item()

    def counts_between(self, edges: NDArray[Any]) -> NDArray[Any]:
        return np.histogram(self._voxels, edges)[0]

    def percentiles(self, percents: Sequence[float]) -> list[float]:
        return [float(each) for each in np.percentile(self._voxels.astype(float), percents)]

    @functools.cached_property
    def _voxels(self) -> NDArray[Any]:
        array = self._read(self.box)
        voxels: NDArray[Any] = array[np.isfinite(array)].astype(stored_as(array.dtype), copy=False)
        if not voxels.size:
            raise InputError("there is no finite voxel")
        return voxels


def channels_in(
    values: Values, *, joins_colours: bool = False
) -> Iterator[tuple[int | str, Values]]:
    """Yield each channel of the box, under the key that a parameter has for it."""
    info = values.info
    box = values.box
    if "c" not in info.axes or not box.size:
        yield 0, values
        return
    axis = info.axes.index("c")
    keys = channel_keys(info)
    first = box.start[axis]
    stop = box.stop[axis]
    if joins_colours and first < 3 and _is_colour(info):
        yield 0, values.part(with_channels(box, info, first, min(stop, 3)))
        return
    for index in range(first, stop):
        yield keys[index], values.part(with_channels(box, info, index, index + 1))


def with_channels(box: Box, info: ArrayInfo, first: int, stop: int) -> Box:
    """Return `box` with only the channels from `first` to `stop`."""
    ends = zip(info.axes, box.start, box.stop, strict=True)
    return Box(*zip(*((first, stop) if a == "c" else (i, j) for a, i, j in ends), strict=True))


def _is_colour(info: ArrayInfo) -> bool:
    """Tell interleaved colours from three dyes stored last, which have names or were not bytes."""
    names = channel_names(info)
    are_bytes = not any(names) and len(names) in (3, 4) and value_range(info)[:2] == (0, 255)
    return info.axes[-1] == "c" and (are_bytes or names[:3] == ["red", "green", "blue"])


def for_each_channel(
    find: Callable[[Values], Sequence[float]], values: Values, *, joins_colours: bool = False
) -> list[Any]:
    """Return the parameters that `find` gives: numbers for one channel, and dicts for several."""
    found = {}
    for key, channel in channels_in(values, joins_colours=joins_colours):
        try:
            found[key] = find(channel)
        except InputError as error:
            if channel.box == values.box:
                raise
            fix = "take a box where it has detail, or put SelectChannel first"
            raise InputError(f"in channel {key!r}, {error}; {fix}") from None
    columns = zip(*found.values(), strict=True)
    return [plain_if_one(dict(zip(found, each, strict=True))) for each in columns]


def plain_if_one(values: dict[int | str, _T]) -> _T | dict[int | str, _T]:
    return next(iter(values.values())) if len(values) == 1 else values


def check_percentiles(low: Any, high: Any) -> None:
    if (
        not all(isinstance(each, numbers.Real) for each in (low, high))
        or not 0 <= low < high <= 100
    ):
        raise InputError(f"percentiles must rise within 0 to 100, unlike {low!r} and {high!r}")


def percentile_range(values: Values, low: float, high: float) -> tuple[float, float]:
    minimum, maximum = (
        values.finite_range() if high - low == 100 else values.percentiles((low, high))
    )
    if minimum == maximum:
        raise InputError(f"the percentiles {low:g} and {high:g} are both {minimum:g}")
    return minimum, maximum


def otsu(values: Values | _Sorted) -> float:
    """Return the least value of the bright class, by Otsu's method."""
    minimum, maximum = values.finite_range()
    if minimum == maximum:
        raise InputError(f"every voxel is {minimum:g}, so no threshold divides them")
    if isinstance(minimum, int) and maximum - minimum < _OTSU_BINS:
        edges = np.arange(maximum - minimum + 2, dtype=float) + minimum
    else:
        # In halves, since the whole range may be more than a float holds.
        steps = (maximum / 2 - minimum / 2) / math.ulp(max(abs(minimum), abs(maximum))) / 2
        edges = 2 * np.linspace(minimum / 2, maximum / 2, int(np.clip(steps, 2, _OTSU_BINS)) + 1)
    counts = values.counts_between(edges).astype(float)
    # Bins are even, so their numbers serve as their values.
    dark = np.cumsum(counts)
    dark_sum = np.cumsum(counts * np.arange(len(counts)))
    sizes = np.maximum(dark * (dark[-1] - dark), 1)
    between = (dark_sum[-1] * dark - dark_sum * dark[-1]) ** 2 / sizes
    edge = float(edges[np.argmax(between[:-1]) + 1])
    dtype = values.info.dtype
    # A threshold is rounded to the voxels' dtype, which must not take it back into the dark class.
    if dtype.kind == "f" and float(dtype.type(edge)) < edge:
        return float(np.nextafter(dtype.type(edge), dtype.type(math.inf)))
    return edge


# Values that are left to the data


class TakesIntensities(KernelOp):
    """An op with fields for which "otsu", or a percentile such as "99.8%", may stand."""

    _dark_ends: ClassVar[tuple[str, ...]] = ()
    """The fields for which "otsu" is the dark class's last value, not the bright one's first."""

    def op_numbers(
        self, sample: Sequence[NDArray[Any]], info: ArrayInfo, is_whole: bool
    ) -> dict[str, Any]:
        found: dict[str, dict[int | str, float]] = {name: {} for name in left_to_data(self)}
        for key, op, voxels in zip(
            channel_keys(info), channel_ops(self, info), sample, strict=True
        ):
            try:
                own = dict(op) | _numbers(op, self._dark_ends, _Sorted(info, voxels), is_whole)
            except InputError as error:
                where = f", in channel {key!r}" * (len(sample) > 1)
                raise InputError(f"{self.name}{where}: {error}") from None
            for name, column in found.items():
                column[key] = own[name]
        return {name: plain_if_one(column) for name, column in found.items()}

    def op_least_high(self, low: float) -> float:
        """Return a `high` that is in order with `low`, for a blank image."""
        return low


def _numbers(
    op: TakesIntensities, dark_ends: Sequence[str], values: _Sorted, is_whole: bool
) -> dict[str, float]:
    """Return the numbers for the words of an op that has the values of one channel."""
    if not (words := {name: getattr(op, name) for name in left_to_data(op)}):
        return {}
    given = " and ".join(f"{name} {word!r}" for name, word in words.items())
    source = "image" if is_whole else "sample"
    if not values.voxels.size:
        raise InputError(f"the {source} has no finite voxel to find {given} in; give a number")
    least, most = values.finite_range()
    # One blank image must not stop a batch. But a flat sample may have missed all that matters.
    if least == most and not is_whole:
        raise InputError(
            f"every voxel of the sample is {least:g}, so it cannot tell {given}; give a number, "
            "as Auto, Threshold.otsu and Normalize.from_percentiles find in a box with detail"
        )
    found = {}
    for name, word in words.items():
        if (percent := percent_in(word)) is not None:
            found[name] = values.percentile(percent)
        elif least == most:
            found[name] = float(least) if name in dark_ends else values.beside(least, 1)
        else:
            found[name] = values.beside(otsu(values), -1) if name in dark_ends else otsu(values)
    if least == most and "high" in found and (low := (dict(op) | found)["low"]) is not None:
        found["high"] = max(found["high"], op.op_least_high(low))
    try:
        type(op)(**(dict(op) | found))
    except ParameterError as error:
        raise InputError(
            f"{'; '.join(error.problems.values())}, with {given} found in the {source}; give "
            "values that lie further apart, or numbers"
        ) from None
    return found


class _Sorted:
    """Sorted, finite voxels. Nothing here goes over them, since every edit asks again."""

    def __init__(self, info: ArrayInfo, voxels: NDArray[Any]) -> None:
        self.info = info
        self.voxels = voxels

    def finite_range(self) -> tuple[Any, Any]:
        return self.voxels[0].item(), self.voxels[-1].item()

    def counts_between(self, edges: NDArray[Any]) -> NDArray[Any]:
        dtype = self.voxels.dtype
        inner = edges[1:-1]
        # Rounded up to the voxels' dtype they part them alike, and NumPy need not convert those.
        if dtype == np.float32:
            rounded = inner.astype(dtype)
            inner = np.nextafter(rounded, np.inf, out=rounded, where=rounded < inner)
        elif dtype.itemsize < inner.itemsize:
            inner = np.ceil(inner).astype(dtype)
        return np.diff(np.searchsorted(self.voxels, inner), prepend=0, append=self.voxels.size)

    def percentile(self, percent: float) -> float:
        """Interpolate as `numpy.percentile` does."""
        place = percent / 100 * (self.voxels.size - 1)
        # In halves, since the step between two may be more than a float holds.
        halves = self.voxels[[math.floor(place), math.ceil(place)]].astype(float) / 2
        return 2 * float(np.quantile(halves, place % 1))

    def beside(self, value: float, direction: int) -> float:
        """Return the next value that a voxel can have, above (1) or below (-1) a threshold."""
        dtype = self.info.dtype
        if dtype.kind == "f":
            real = dtype.type if dtype.itemsize < 8 else np.float64
            with np.errstate(over="ignore"):
                return float(np.nextafter(real(value), real(direction * math.inf)))
        # Past 2^53, a step of 1 would be lost in a float.
        return math.ceil(value) + direction * max(math.ulp(value), 1.0)
