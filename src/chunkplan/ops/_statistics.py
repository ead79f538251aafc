"""Parameter values that are found in the data, once."""

from __future__ import annotations

import functools
import math
import numbers
from collections.abc import Callable, Iterator, Sequence
from typing import TYPE_CHECKING, Any, Protocol, TypeVar

import numpy as np
from numpy.typing import NDArray

from chunkplan._errors import InputError
from chunkplan._graph.kernel_op import channel_keys, stored_as
from chunkplan._grid import ArrayInfo, Box, BoxLike
from chunkplan._grid.info import channel_names, value_range

if TYPE_CHECKING:
    from chunkplan._pipeline.pipeline import Pipeline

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
    """Each channel of the box, under the key that a parameter has for it."""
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
    ends = zip(info.axes, box.start, box.stop, strict=True)
    return Box(*zip(*((first, stop) if a == "c" else (i, j) for a, i, j in ends), strict=True))


def _is_colour(info: ArrayInfo) -> bool:
    """Interleaved samples. Three dyes stored last have other names, or were not bytes."""
    names = channel_names(info)
    are_bytes = not any(names) and len(names) in (3, 4) and value_range(info)[:2] == (0, 255)
    return info.axes[-1] == "c" and (are_bytes or names[:3] == ["red", "green", "blue"])


def for_each_channel(
    find: Callable[[Values], Sequence[float]], values: Values, *, joins_colours: bool = False
) -> list[Any]:
    """The parameters that `find` gives: each a number for one channel, and a dict for several."""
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
    least, most = values.finite_range() if high - low == 100 else values.percentiles((low, high))
    if least == most:
        raise InputError(f"the percentiles {low:g} and {high:g} are both {least:g}")
    return least, most


def otsu(values: Values) -> float:
    """The least value of the bright class."""
    least, most = values.finite_range()
    if least == most:
        raise InputError(f"every voxel is {least:g}, so no threshold divides them")
    if isinstance(least, int) and most - least < _OTSU_BINS:
        edges = np.arange(most - least + 2, dtype=float) + least
    else:
        # In halves, since the whole range may be more than a float holds.
        steps = (most / 2 - least / 2) / math.ulp(max(abs(least), abs(most))) / 2
        edges = 2 * np.linspace(least / 2, most / 2, int(np.clip(steps, 2, _OTSU_BINS)) + 1)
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


def values_in(pipeline: Pipeline, level: int, box: BoxLike) -> Values:
    if not hasattr(pipeline, "reducer"):
        raise InputError(f"statistics come from a Pipeline, not from a {type(pipeline).__name__}")
    return pipeline.reducer(level, box).for_statistics()
