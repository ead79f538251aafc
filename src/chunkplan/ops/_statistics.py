"""Parameter values that are found in the data, once."""

from __future__ import annotations

import math
import numbers
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any, Protocol

import numpy as np
from numpy.typing import NDArray

from chunkplan._errors import InputError
from chunkplan._grid import ArrayInfo, BoxLike

if TYPE_CHECKING:
    from chunkplan._pipeline.pipeline import Pipeline

# Enough that a few hot voxels do not squeeze the rest into one bin.
_OTSU_BINS = 2**16


class Values(Protocol):
    """Some voxels. All three leave out those that are not finite."""

    info: ArrayInfo

    def finite_range(self) -> tuple[Any, Any]: ...
    def counts_between(self, edges: NDArray[Any]) -> NDArray[Any]: ...
    def percentiles(self, percents: Sequence[float]) -> list[float]: ...


def percentile_range(values: Values, low: float, high: float) -> tuple[float, float]:
    if (
        not all(isinstance(each, numbers.Real) for each in (low, high))
        or not 0 <= low < high <= 100
    ):
        raise InputError(f"percentiles must rise within 0 to 100, unlike {low!r} and {high!r}")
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
    dark, dark_sum = np.cumsum(counts), np.cumsum(counts * np.arange(len(counts)))
    sizes = np.maximum(dark * (dark[-1] - dark), 1)
    between = (dark_sum[-1] * dark - dark_sum * dark[-1]) ** 2 / sizes
    edge, dtype = float(edges[np.argmax(between[:-1]) + 1]), values.info.dtype
    # A threshold is rounded to the voxels' dtype, which must not take it back into the dark class.
    if dtype.kind == "f" and float(dtype.type(edge)) < edge:
        return float(np.nextafter(dtype.type(edge), dtype.type(math.inf)))
    return edge


def values_in(pipeline: Pipeline, level: int, box: BoxLike) -> Values:
    if not hasattr(pipeline, "_reducer"):
        raise InputError(f"statistics come from a Pipeline, not from a {type(pipeline).__name__}")
    return pipeline._reducer(level, box)
