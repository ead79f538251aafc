"""What napari is handed while it slices, in place of dask arrays."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import DTypeLike, NDArray

from chunkplan._pipeline.window import Window
from chunkplan._viewer.frame import MOST_COLOURS

_THUMBNAIL_SIDE = 64


@dataclass(frozen=True)
class StandIn:
    """Takes the place of a dask array while napari indexes it, to spare building a graph."""

    window: Window
    read: Callable[[Window], NDArray[Any]]

    @property
    def shape(self) -> tuple[int, ...]:
        return self.window.shape

    def __getitem__(self, key: Any) -> Any:
        window = self.window.narrowed(key)
        return np.asarray(self)[key] if window is None else StandIn(window, self.read)

    def __array__(self, dtype: DTypeLike | None = None, copy: bool | None = None) -> NDArray[Any]:
        return np.asarray(self.read(self.window), dtype)


def blank(window: Window) -> NDArray[Any]:
    """napari takes a slice of any size, if it has the right axes and colours."""
    return np.zeros(
        [max(1, side) if side <= MOST_COLOURS else 1 for side in window.shape], window.dtype
    )


def thumbnail(image: NDArray[Any]) -> NDArray[Any]:
    """The view itself in miniature, so that a thumbnail starts no work."""
    step = max(1, max(image.shape) // _THUMBNAIL_SIDE)
    return image[
        tuple(slice(None, None, step if side > MOST_COLOURS else 1) for side in image.shape)
    ]
