"""Set an image layer's contrast from real values, until the user takes over."""

from __future__ import annotations

from typing import Any

import numpy as np

from chunkplan._viewer.channels import window_of
from chunkplan._viewer.frame import Frame
from chunkplan._viewer.napari_private import Layer

# A few hot voxels must not darken everything else.
_PERCENTILES = (0.3, 99.7)
_MOST_SAMPLES = 50_000


def first_guess(dtype: np.dtype[Any]) -> tuple[float, float]:
    """Limits for a source of `dtype` before any of it has been read."""
    if dtype.kind in "iu" and dtype.itemsize <= 2:
        return float(np.iinfo(dtype).min), float(np.iinfo(dtype).max)
    return 0.0, 1.0


class AutoContrast:
    """Follows the first view, then only widens, once for each finer level.

    Coarse levels average bright details away, so limits taken from them alone would saturate.
    Where a slider steps through the channels, each has limits of its own. A window that the
    source's file gives is used instead, while the ops keep its values.
    """

    def __init__(self, layer: Layer) -> None:
        self._layer = layer
        self._set = tuple(layer.contrast_limits)
        self._settled_level: int | None = None
        self._last_seen: tuple[int, int, bool] | None = None
        self._channel: int | None = None

    @property
    def is_in_charge(self) -> bool:
        return tuple(self._layer.contrast_limits) == self._set

    def update(self, frame: Frame, is_complete: bool) -> None:
        if not self.is_in_charge:
            return
        axes = frame.stage.axes
        if "c" in axes and self._channel != (channel := frame.box.start[axes.index("c")]):
            self._channel, self._settled_level = channel, None
        if self._settled_level is None:
            window = window_of(frame.window.pipeline, None if self._layer.rgb else self._channel)
            if window is not None:
                self._use(window, first_guess(frame.pixels.dtype))
                self._settled_level = 0
        if not frame.samples:
            return
        if self._settled_level is not None and (
            frame.level >= self._settled_level or not is_complete
        ):
            return
        seen, self._last_seen = self._last_seen, (id(frame), len(frame.samples), is_complete)
        if seen == self._last_seen:
            return
        values = np.concatenate(list(frame.samples.values()))
        values = values[:: len(values) // _MOST_SAMPLES + 1].astype(float)
        values = values[np.isfinite(values)]
        if not len(values) or values.min() == values.max():
            return
        low, high = np.percentile(values, _PERCENTILES)
        least, most = values.min(), values.max()
        if low == high:
            low, high = least, most
        if self._settled_level is not None:
            low, high = min(low, self._set[0]), max(high, self._set[1])
        if frame.pixels.dtype.kind in "iu" and frame.pixels.dtype.itemsize == 1:
            least, most = first_guess(frame.pixels.dtype)
        self._use((low, high), (least, most))
        if is_complete:
            self._settled_level = frame.level

    def _use(self, limits: tuple[float, float], extremes: tuple[float, float]) -> None:
        self._layer.contrast_limits_range = (min(*limits, *extremes), max(*limits, *extremes))
        self._layer.contrast_limits = limits
        self._set = tuple(self._layer.contrast_limits)
