"""A part of a level that NumPy can read, with no dask."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any, Generic

import numpy as np
from numpy.typing import DTypeLike, NDArray

from chunkplan._grid import Box, Shape
from chunkplan._grid.box import spelled_out
from chunkplan._pipeline.binding import P


@dataclass(frozen=True, eq=False)
class Window(Generic[P]):
    """A box of one level of a pipeline. Slicing it is free, and converting it reads it."""

    pipeline: P
    level: int
    dtype: np.dtype[Any]
    """The pipeline's dtype, or uint8 for bool."""
    picks: tuple[range | int, ...]
    """The positions that it has along each axis of the volume. An int drops its axis."""

    @property
    def shape(self) -> Shape:
        return tuple(len(pick) for pick in self.picks if isinstance(pick, range))

    @property
    def ndim(self) -> int:
        return len(self.shape)

    @property
    def box(self) -> Box:
        spans = [pick if isinstance(pick, range) else range(pick, pick + 1) for pick in self.picks]
        return Box([span.start for span in spans], [span.start + len(span) for span in spans])

    def narrowed(self, key: Any) -> Window[P] | None:
        """Return the window that `key` picks, or None unless that is ints and plain slices."""
        items = list(key) if isinstance(key, tuple) else [key]
        named = spelled_out(items, 0)
        if len(named) > self.ndim or not all(map(_is_basic, named)):
            return None
        remaining = iter(spelled_out(items, self.ndim - len(named)))
        try:
            picks = tuple(p[next(remaining)] if isinstance(p, range) else p for p in self.picks)
        except IndexError:
            raise IndexError(f"the index {key!r} is outside the shape {self.shape}") from None
        return Window(self.pipeline, self.level, self.dtype, picks)

    def __getitem__(self, key: Any) -> Any:
        return np.asarray(self)[key] if (window := self.narrowed(key)) is None else window

    def __array__(self, dtype: DTypeLike | None = None, copy: bool | None = None) -> NDArray[Any]:
        # Unlike `read` it keeps to one version of the sources, as an array's blocks must.
        array = self.pipeline.fresh().start_read(self.level, self.box).wait().reshape(self.shape)
        return np.asarray(array.view(self.dtype), dtype)


def split_key(key: Any, shape: Shape) -> tuple[tuple[slice, ...] | None, Any]:
    """Split an index into plain slices that keep every axis, and the index to apply after."""
    items = list(key) if isinstance(key, tuple) else [key]
    if not all(item is None or item is ... or _takes_one_axis(item) for item in items):
        return None, key
    unnamed = len(shape) - sum(map(_takes_one_axis, items))
    items = spelled_out(items, unnamed)
    if unnamed < 0 or any(item is Ellipsis for item in items):
        return None, key
    basic: list[slice] = []
    for i, item in enumerate(items):
        if item is None:
            continue
        length = shape[len(basic)]
        if isinstance(item, slice) and (picks := range(length)[item]):
            basic.append(slice(min(picks[0], picks[-1]), max(picks[0], picks[-1]) + 1))
            items[i] = slice(None, None, item.step)
        elif _is_basic(item) and not isinstance(item, slice) and -length <= item < length:
            basic.append(slice(item % length, item % length + 1))
            items[i] = 0
        else:
            basic.append(slice(None))
    return tuple(basic), tuple(items)


def _takes_one_axis(item: Any) -> bool:
    if isinstance(item, slice):
        return all(end is None or _is_basic(end) for end in (item.start, item.stop, item.step))
    return _is_basic(item) or (isinstance(item, list | np.ndarray) and np.ndim(item) == 1)


def _is_basic(item: Any) -> bool:
    if isinstance(item, slice):
        return item.step in (None, 1) and all(
            end is None or _is_basic(end) for end in (item.start, item.stop)
        )
    return isinstance(item, int | np.integer) and not isinstance(item, bool)
