"""Tell the user when a view's picture is not the finished result.

That takes notifications, a note in the corner of the canvas, and a dimmed layer over the chunks
that a zoomed-out view has not computed.
"""

from __future__ import annotations

import math
import time
import weakref
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
from napari.utils import Colormap
from numpy.typing import NDArray

from chunkplan._errors import describe
from chunkplan._graph.source import Version
from chunkplan._grid import Index
from chunkplan._grid.box import points
from chunkplan._pipeline.pipeline import Pipeline
from chunkplan._viewer.live_layers import LiveLayer, LiveLayers
from chunkplan._viewer.napari_private import Layer, Viewer
from chunkplan._viewer.notices import ask, badge_of, show_error
from chunkplan._viewer.overlay.layers import Image, insert_above, move, remove, spanning
from chunkplan._viewer.sampling import Backdrop

# A new layer starts zoomed out until its first draw, and that is nothing to ask about.
_QUESTION_DELAY_SECONDS = 0.25
# A notification fades, and takes its button with it.
_OFFER_AGAIN_SECONDS = 30
# A view that is done sooner is not dimmed. An earlier picture may stand in for longer than a gap.
_DIM_BLANK_AFTER_SECONDS = 0.25
_DIM_PLACEHOLDER_AFTER_SECONDS = 1.0
_REDRAW_SECONDS = 0.1
# The values of the dimmed layer.
_CLEAR = 0
_DARKEST = 1
_BRIGHTEST = 254
_HATCH = 255
_HATCH_LINES = 40
_PERCENTILES = (0.3, 99.7)

_offered_at: weakref.WeakKeyDictionary[Version, float] = weakref.WeakKeyDictionary()
"""The views of a file's channels and results share a version, and so one offer to reload."""


class Status:
    """What one view tells the user. Each notification is given once for a pipeline."""

    def __init__(self, viewer: Viewer, live_layers: LiveLayers) -> None:
        self.dimming = Dimming(viewer, live_layers)
        self._viewer = viewer
        self._live_layers = live_layers
        self._notes: list[str] = []
        self.reset()

    def reset(self) -> None:
        """Forget what has been said, because the view shows another pipeline."""
        self._told: set[str] = set()
        self._asked_level = -1
        self._asking_since: dict[int | None, float] = {}

    def catch_up(
        self, pipeline: Pipeline, ops_with_seams: Sequence[str], objects_note: str | None
    ) -> bool:
        """Say what is new. Return False if something is left that it is too soon to say."""
        is_told = True
        for live in self._live_layers.all:
            self._tell_errors(live, pipeline)
            is_told &= self._ask_to_compute(live)
        is_told &= self.dimming.catch_up(self._live_layers.title(pipeline))
        lead = self._live_layers.shown[0]
        notes = [f"Seams: {name} depends on where its blocks meet" for name in ops_with_seams]
        if lead.layer.visible and lead.is_coarse and pipeline.ops:
            notes.append("Preview at a coarser level")
        if objects_note is not None:
            notes.append(objects_note)
        if self.dimming.is_shown:
            notes.append("Dimmed: not computed")
        if pipeline.engine.backend.settings.is_paused:
            notes.append("Paused")
        self.show_notes(notes)
        return is_told

    def show_notes(self, notes: list[str]) -> None:
        if notes != self._notes and (badge := badge_of(self._viewer)) is not None:
            self._notes = notes
            badge.set_notes(self, notes)

    def tell(self, message: str, live: LiveLayer | None = None, topic: str | None = None) -> None:
        """Show an error about a layer, unless the same one or one on that `topic` has been."""
        if (topic or message) not in self._told:
            self._told.add(topic or message)
            show_error(f"{(live or self._live_layers.shown[0]).layer.name}: {message}")

    def offer_reload(self, pipeline: Pipeline, reload: Callable[[], None]) -> None:
        """Offer to open the pipeline's source again, if that has changed."""
        if (version := pipeline.node.ended) is None:
            return
        if time.monotonic() > _offered_at.get(version, -math.inf) + _OFFER_AGAIN_SECONDS:
            _offered_at[version] = time.monotonic()
            name = self._live_layers.shown[0].layer.name
            ask(f"Changed since it was opened: the source of {name}", "Reload", reload)

    def _tell_errors(self, live: LiveLayer, pipeline: Pipeline) -> None:
        viewport = live.screen.viewport
        # With async slicing, the frame may still be that of the pipeline before an edit.
        failure = viewport and viewport.frame.pipeline is pipeline and viewport.frame.failure
        if failure and pipeline.node.ended is None:
            self.tell(describe(failure), live, topic="chunks")
        if (problem := live.screen.problem) is not None:
            self.tell(describe(problem), live)

    def _ask_to_compute(self, live: LiveLayer) -> bool:
        """Put a screen's question to the user. Return False if it is too soon."""
        viewport = live.screen.viewport
        question = live.screen.question
        if question is None or viewport is None or viewport.frame.level <= self._asked_level:
            self._asking_since.pop(live.channel, None)
            return True
        since = self._asking_since.setdefault(live.channel, time.monotonic())
        if time.monotonic() - since < _QUESTION_DELAY_SECONDS:
            return False
        self._asked_level = viewport.frame.level
        message = f"{live.layer.name}: {question}"
        ask(message, "Compute", self._live_layers.confirm, viewport.lineage, self._asked_level)
        return True


class Dimming:
    """A layer over the chunks that a zoomed-out view lacks: the source, dimmed and hatched."""

    def __init__(self, viewer: Viewer, live_layers: LiveLayers) -> None:
        self.layer: Layer | None = None
        self._viewer = viewer
        self._live_layers = live_layers
        self._waits_since: float | None = None
        self._lineage = ""
        self._drawn: object = None
        self._drawn_at = 0.0
        self._dimmed: tuple[object, NDArray[np.uint8]] | None = None

    @property
    def is_shown(self) -> bool:
        return self.layer is not None and self.layer in self._viewer.layers

    def catch_up(self, title: str) -> bool:
        """Add, redraw or remove the layer. Return False if there is more to draw later."""
        backdrops = list(filter(None, map(_backdrop_of, self._live_layers.shown)))
        if not backdrops:
            self._waits_since = None
            self.remove()
            return True
        backdrop = backdrops[0]
        frame = backdrop.frame
        now = time.monotonic()
        if self._waits_since is None or frame.stage.lineage != self._lineage:
            self._waits_since = now
            self._lineage = frame.stage.lineage
        delay_seconds = _DIM_BLANK_AFTER_SECONDS if frame.blank else _DIM_PLACEHOLDER_AFTER_SECONDS
        if self.layer is None and now - self._waits_since < delay_seconds:
            return False
        state = (backdrop, backdrop.version, [each.frame.version for each in backdrops])
        # If the user has removed the layer, it stays away until the view is complete.
        if state == self._drawn or (self.layer is not None and not self.is_shown):
            return True
        if now - self._drawn_at < _REDRAW_SECONDS:
            return False
        pending: set[Index] = set()
        for each in backdrops:
            if each.frame.stage is frame.stage:
                with each.frame.lock:
                    pending |= each.frame.pending - each.frame.sketched
        if self._dimmed is None or self._dimmed[0] != state[:2]:
            self._dimmed = (state[:2], _dimmed(backdrop.pixels))
        self._draw(backdrop, self._dimmed[1] * backdrop.covered_by(pending), title)
        self._drawn = state
        self._drawn_at = time.monotonic()
        return True

    def remove(self) -> None:
        """Remove the layer. It comes back, right above the view's layers, if it is still needed."""
        layer = self.layer
        self.layer = None
        self._drawn = None
        self._dimmed = None
        if layer is not None:
            remove(self._viewer, layer)

    def redraw(self) -> None:
        self._drawn = None

    def _draw(self, backdrop: Backdrop, picture: NDArray[Any], title: str) -> None:
        frame = backdrop.frame
        anchor = self._live_layers.anchor
        shown = list(backdrop.axes)
        axes = [anchor.pipeline_axes.index(axis) for axis in shown]
        ratio = np.divide(frame.pipeline.info().shape, frame.level_shape)[shown]
        step = np.take(frame.box.shape, shown) * ratio / picture.shape
        origin = np.take(frame.box.start, shown) * ratio + (step - 1) / 2
        placement = spanning(anchor.layer, axes, origin, step)
        data = np.expand_dims(picture, [a for a in range(anchor.layer.ndim) if a not in axes])
        # In 3D an opaque layer would hide what has been computed.
        blending = "translucent_no_depth" if len(axes) == 2 else "additive"
        if self.layer is not None:
            move(self.layer, placement, data)
            self.layer.blending = blending
            return
        colours = np.ones((_HATCH + 1, 4))
        colours[:, :3] = np.linspace(0.06, 0.42, _HATCH + 1)[:, None]
        colours[_CLEAR] = 0
        colours[_HATCH, :3] = (0.2, 0.3, 0.45)
        self.layer = Image(
            data,
            name=f"not computed: {title}",
            rgb=False,
            colormap=Colormap(colours, name="not computed", interpolation="zero"),
            contrast_limits=(_CLEAR, _HATCH),
            blending=blending,
            projection_mode="none",
            **placement,
        )
        top = max((each.layer for each in self._live_layers.all), key=self._viewer.layers.index)
        insert_above(self._viewer, self.layer, top)


def _backdrop_of(live: LiveLayer) -> Backdrop | None:
    """Return a layer's backdrop, if it has chunks on screen that are not computed."""
    viewport = live.screen.viewport
    backdrop = live.screen.backdrop
    if backdrop is None or viewport is None or viewport.is_computed or not live.layer.visible:
        return None
    with viewport.frame.lock:
        is_sketched = (viewport.frame.pending - viewport.frame.sketched).isdisjoint(
            points(viewport.span)
        )
    return backdrop if backdrop.axes == live.axes and not is_sketched else None


def _dimmed(pixels: NDArray[np.float32]) -> NDArray[np.uint8]:
    sample = pixels.ravel()[:: pixels.size // 20_000 | 1]
    sample = sample[np.isfinite(sample)]
    low, high = np.percentile(sample, _PERCENTILES) if len(sample) else (0, 1)
    with np.errstate(over="ignore", invalid="ignore"):
        shades = (pixels - np.float32(low)) * np.float32(_BRIGHTEST / ((high - low) or 1))
    # fmax also takes NaN, which has not been read, for the darkest.
    picture: NDArray[np.uint8] = np.fmin(np.fmax(shades, _DARKEST), _BRIGHTEST).astype(np.uint8)
    if picture.ndim == 2:
        rows, columns = (np.arange(side, dtype=np.int16) for side in picture.shape)
        spacing = max(max(picture.shape) // _HATCH_LINES, 8)
        picture[(rows[:, None] - columns) % spacing == 0] = _HATCH
    return picture
