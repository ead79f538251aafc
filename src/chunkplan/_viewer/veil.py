"""A layer over what a zoomed-out view has not computed: the source, dimmed and hatched."""

from __future__ import annotations

import time
from typing import Any

import numpy as np
from napari.utils import Colormap
from numpy.typing import NDArray

from chunkplan._grid import Index
from chunkplan._viewer.napari_private import Layer, Viewer
from chunkplan._viewer.overlay.layers import Image, insert_above, move, remove, spanning
from chunkplan._viewer.panes import LiveLayer, Panes
from chunkplan._viewer.target import Backdrop

# A view that is done sooner is left alone. An earlier picture may stand in for longer than a gap.
_BLANK_SECONDS = 0.25
_STAND_IN_SECONDS = 1.0
_REDRAW_SECONDS = 0.1

_CLEAR = 0
_DARKEST = 1
_BRIGHTEST = 254
_HATCH = 255
_HATCH_LINES = 40
_PERCENTILES = (0.3, 99.7)


class Veil:
    def __init__(self, viewer: Viewer, panes: Panes) -> None:
        self.layer: Layer | None = None
        self._viewer = viewer
        self._panes = panes
        self._waits_since: float | None = None
        self._lineage = ""
        self._drawn: object = None
        self._drawn_at = 0.0
        self._dimmed: tuple[object, NDArray[np.uint8]] | None = None

    @property
    def is_shown(self) -> bool:
        return self.layer is not None and self.layer in self._viewer.layers

    def catch_up(self, title: str) -> bool:
        """False if it has more to draw later."""
        waiting = [each for each in self._panes.shown if _backdrop_of(each) is not None]
        backdrop = _backdrop_of(waiting[0]) if waiting else None
        if backdrop is None:
            self._waits_since = None
            self.lift()
            return True
        now = time.monotonic()
        lineage = backdrop.frame.stage.lineage
        if self._waits_since is None or lineage != self._lineage:
            self._waits_since = now
            self._lineage = lineage
        patience = _BLANK_SECONDS if backdrop.frame.blank else _STAND_IN_SECONDS
        if self.layer is None and now - self._waits_since < patience:
            return False
        frames = [target.frame for each in waiting if (target := each.screen.target) is not None]
        state = backdrop, backdrop.version, [each.version for each in frames]
        # If the user has removed the layer, it stays away until the view is complete.
        if state == self._drawn or (self.layer is not None and not self.is_shown):
            return True
        if now - self._drawn_at < _REDRAW_SECONDS:
            return False
        pending: set[Index] = set()
        for frame in (each for each in frames if each.stage is backdrop.frame.stage):
            with frame.lock:
                pending |= frame.pending
        self._draw(backdrop, self._picture(backdrop) * _covered(backdrop, pending), title)
        self._drawn = state
        self._drawn_at = time.monotonic()
        return True

    def lift(self) -> None:
        """It comes back, right above the view's layers, if it is still needed."""
        if (layer := self.forget()) is not None:
            remove(self._viewer, layer)

    def forget(self) -> Layer | None:
        """Returns the layer, if any, for the caller to remove."""
        layer = self.layer
        self.layer = self._drawn = self._dimmed = None
        return layer

    def redraw(self) -> None:
        self._drawn = None

    def _picture(self, backdrop: Backdrop) -> NDArray[np.uint8]:
        key = backdrop, backdrop.version
        if self._dimmed is None or self._dimmed[0] != key:
            self._dimmed = key, _dimmed(backdrop.pixels)
        return self._dimmed[1]

    def _draw(self, backdrop: Backdrop, picture: NDArray[Any], title: str) -> None:
        frame = backdrop.frame
        anchor = self._panes.anchor
        shown = list(backdrop.axes)
        axes = [anchor.kept.index(axis) for axis in shown]
        ratio = np.divide(frame.window.pipeline.info().shape, frame.stage.grid.shape)[shown]
        step = np.take(frame.box.shape, shown) * ratio / picture.shape
        origin = np.take(frame.box.start, shown) * ratio + (step - 1) / 2
        placement = spanning(anchor.layer, axes, origin, step)
        data = np.expand_dims(picture, [a for a in range(anchor.layer.ndim) if a not in axes])
        # In 3D an opaque veil would hide what has been computed.
        blending = "translucent_no_depth" if len(axes) == 2 else "additive"
        if self.layer is not None:
            move(self.layer, placement, data)
            self.layer.blending = blending
            return
        self.layer = Image(
            data,
            name=f"not computed: {title}",
            rgb=False,
            colormap=_colormap(),
            contrast_limits=(_CLEAR, _HATCH),
            blending=blending,
            projection_mode="none",
            **placement,
        )
        top = max((each.layer for each in self._panes.all), key=self._viewer.layers.index)
        insert_above(self._viewer, self.layer, top)


def _backdrop_of(live: LiveLayer) -> Backdrop | None:
    """If it has chunks on screen that are not computed."""
    screen = live.screen
    if not live.layer.visible or screen.is_computed or screen.backdrop is None:
        return None
    return screen.backdrop if screen.backdrop.axes == live.axes else None


def _covered(backdrop: Backdrop, pending: set[Index]) -> NDArray[np.bool_]:
    """Which of its pixels lie in those chunks."""
    frame = backdrop.frame
    shown = list(backdrop.axes)
    span = frame.stage.covering(frame.box)
    first = np.take(span.start, shown)
    shape = np.take(span.shape, shown)
    cells = np.array(list(pending), int).reshape(-1, len(span.shape))[:, shown] - first
    is_pending = np.zeros(shape, bool)
    is_pending[tuple(cells[((cells >= 0) & (cells < shape)).all(1)].T)] = True
    for number, (axis, places) in enumerate(zip(shown, backdrop.places, strict=True)):
        is_pending = is_pending.take(
            places // frame.stage.grid.chunks[axis] - first[number], number
        )
    return is_pending


def _dimmed(pixels: NDArray[np.float32]) -> NDArray[np.uint8]:
    sample = pixels.ravel()[:: pixels.size // 20_000 | 1]
    sample = sample[np.isfinite(sample)]
    low, high = np.percentile(sample, _PERCENTILES) if len(sample) else (0, 1)
    with np.errstate(over="ignore"):
        shades = (pixels - np.float32(low)) * np.float32(_BRIGHTEST / ((high - low) or 1))
    # fmax also takes what has not been read for the darkest.
    picture: NDArray[np.uint8] = np.fmin(np.fmax(shades, _DARKEST), _BRIGHTEST).astype(np.uint8)
    if picture.ndim == 2:
        rows, columns = (np.arange(side, dtype=np.int16) for side in picture.shape)
        spacing = max(max(picture.shape) // _HATCH_LINES, 8)
        picture[(rows[:, None] - columns) % spacing == 0] = _HATCH
    return picture


def _colormap() -> Colormap:
    colours = np.ones((_HATCH + 1, 4))
    colours[:, :3] = np.linspace(0.06, 0.42, _HATCH + 1)[:, None]
    colours[_CLEAR] = 0
    colours[_HATCH, :3] = (0.2, 0.3, 0.45)
    return Colormap(colours, name="not computed", interpolation="zero")
