"""Parameter values that are found in the data, once: Otsu's threshold, and percentiles."""

from __future__ import annotations

import functools
import math
import numbers
from collections.abc import Callable, Iterator, Sequence
from typing import Any, Protocol, TypeVar, runtime_checkable

import numpy as np
from numpy.typing import NDArray

from chunkplan._errors import InputError
from chunkplan._graph.kernel_op import channel_keys, stored_as
from chunkplan._grid import ArrayInfo, Box, BoxLike
from chunkplan._grid.info import channel_names, value_range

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


def otsu(values: Values) -> float:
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
