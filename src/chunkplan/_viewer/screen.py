"""Keeps the engine working on what one layer shows. It knows nothing of Qt or napari."""

from __future__ import annotations

import contextlib
import math
import threading
import time
from collections.abc import Callable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import DTypeLike, NDArray

from chunkplan._errors import ChunkplanError
from chunkplan._graph.plan import Plan, plan_read
from chunkplan._graph.stage import Stage
from chunkplan._grid import Box, Index
from chunkplan._grid.box import intersect, points
from chunkplan._pipeline.dask_array import display_slicer
from chunkplan._pipeline.window import Window
from chunkplan._schedule.driver import Driver
from chunkplan._schedule.work import Claim, Outcome, Tier
from chunkplan._viewer.first_paint import check_size, fill_from_coarser_levels, next_frame
from chunkplan._viewer.frame import MOST_COLOURS, Frame, rescaled

# A preview is cheap if it is at most this share of the chunks that it stands in for.
_PREVIEW_SHARE = 1 / 4
_THUMBNAIL_SIDE = 64


@dataclass(frozen=True)
class Target:
    """A frame, and the part of it that is on screen."""

    frame: Frame
    box: Box

    @property
    def span(self) -> Box:
        return self.frame.stage.covering(self.box)


class Screen:
    """Its methods never wait: whatever takes the scheduler's lock runs on a thread of its own.

    `on_change` is called, from any thread, when there is something new to show.
    """

    def __init__(self, on_change: Callable[[], None]) -> None:
        self.target: Target | None = None
        self.problem: BaseException | None = None
        """Why the last slice shows nothing."""
        self.stripes: tuple[float, float] = (0, 1)
        """The two values that mark a failed chunk."""
        self.on_change = on_change
        self.sliced_at = 0.0
        self._sliced: tuple[Frame, int] | None = None
        """The frame that napari last took, and its version then."""
        self._lock = threading.RLock()
        self._axes: tuple[int, ...] = ()
        self._visible: dict[int, tuple[int, int]] = {}
        self._is_paused = False
        self._errands: ThreadPoolExecutor | None = ThreadPoolExecutor(1, "chunkplan-view")
        # Touched only by errands.
        self._claimed: tuple[Frame, Box] | None = None
        self._claims: dict[Driver, list[Claim]] = {}

    @contextmanager
    def slicing(self, axes: tuple[int, ...]) -> Iterator[None]:
        """Around one of napari's slices, which reads the image and then a thumbnail."""
        reads: list[NDArray[Any]] = []

        def read(window: Window) -> NDArray[Any]:
            if len(reads) > 1:
                return np.asarray(window)
            reads.append(_thumbnail(reads[0]) if reads else self._show(window, axes))
            return reads[-1]

        # Anything else that is read meanwhile, by an event handler say, is exact.
        token = display_slicer.set(lambda w: _StandIn(w, read) if len(reads) < 2 else None)
        try:
            yield
        finally:
            display_slicer.reset(token)
            if not reads:
                self.clear()

    def clear(self) -> None:
        """The sliders are outside the volume."""
        self._aim(None)

    def look_at(self, visible: dict[int, tuple[int, int]]) -> None:
        """Say what the canvas covers, per axis in level-0 voxels. An axis left out is all."""
        with self._lock:
            self._visible = visible
            if self.target is not None:
                self._aim(self.target.frame)

    def pause(self, is_paused: bool) -> None:
        """A paused screen wants no chunks."""
        self._is_paused = is_paused
        self.run_errand(self._reclaim)

    def close(self) -> None:
        self.on_change = lambda: None
        self._aim(None)
        self._sliced = None
        self.pause(True)
        with self._lock:
            errands, self._errands = self._errands, None
        if errands is not None:
            errands.shutdown(wait=False)

    @property
    def is_complete(self) -> bool:
        target = self.target
        if target is None or self._is_paused or self.problem is not None:
            return True
        return target.frame.pending.isdisjoint(points(target.span))

    @property
    def has_news(self) -> bool:
        """Whether the frame has been painted on since napari took it."""
        target = self.target
        return target is not None and self._sliced != (target.frame, target.frame.version)

    def plan(self) -> Plan | None:
        """The plan of what is on screen. It takes the scheduler's lock."""
        if (target := self.target) is None:
            return None
        with target.frame.driver.inspect() as state:
            return plan_read(
                target.frame.stage, target.box, state, target.frame.window.pipeline._node.names
            )

    def run_errand(self, errand: Callable[[], None]) -> None:
        with self._lock:
            if self._errands is not None:
                # Python stops the thread as it exits, which may be before the window closes.
                with contextlib.suppress(RuntimeError):
                    self._errands.submit(errand).add_done_callback(self._report)

    def fail(self, problem: BaseException) -> None:
        self.problem = problem
        self.on_change()

    def _report(self, errand: Future[None]) -> None:
        if (error := errand.exception()) is not None:
            self.fail(error)

    def _show(self, window: Window, axes: tuple[int, ...]) -> NDArray[Any]:
        if not window.box.size:
            self._aim(None)
            return _blank(window)
        with self._lock:
            frame = self.target.frame if self.target and axes == self._axes else None
            if frame is None or not _is_same(frame.window, window):
                try:
                    check_size(window, is_3d=len(axes) > 2)
                    frame = next_frame(window, frame, axes)
                except ChunkplanError as error:
                    self._aim(None)
                    self.fail(error)
                    return _blank(window)
                self.problem, self._axes = None, axes
                self._aim(frame)
            self._sliced, self.sliced_at = (frame, frame.version), time.monotonic()
            return frame.pixels.reshape(window.shape)

    def _aim(self, frame: Frame | None) -> None:
        with self._lock:
            before = self.target
            self.target = after = None if frame is None else Target(frame, self._on_screen(frame))
        if after != before:
            self.run_errand(self._reclaim)
            self.on_change()

    def _on_screen(self, frame: Frame) -> Box:
        """napari widens a frame to whole dask blocks, and does not narrow it on zooming in."""
        start, stop = list(frame.box.start), list(frame.box.stop)
        finest = frame.window.pipeline.info(0).shape
        for axis, (first, last) in self._visible.items():
            if axis in self._axes:
                ratio = frame.stage.grid.shape[axis] / finest[axis]
                start[axis], stop[axis] = math.floor(first * ratio), math.ceil((last + 1) * ratio)
        box = intersect(Box(start, stop), frame.box)
        return box if box.size else Box(frame.box.start, frame.box.start)

    def _reclaim(self) -> None:
        """Replace the claims with those of the newest target, however many came between."""
        target = None if self._is_paused else self.target
        wanted = None if target is None else (target.frame, target.span)
        if wanted == self._claimed:
            return
        old, self._claims, self._claimed = self._claims, {}, wanted
        try:
            if target is not None:
                driver, new = target.frame.driver, self._claims_for(target)
                driver.replace(old.pop(driver, []), new)
                self._claims = {driver: new}
                fill_from_coarser_levels(target.frame, points(target.span))
                self.on_change()
        finally:
            for driver, claims in old.items():
                driver.replace(claims, [])

    def _claims_for(self, target: Target) -> list[Claim]:
        frame = target.frame
        with frame.lock:
            chunks = [i for i in frame.stage.grid.centre_first(target.box) if i in frame.pending]
            bare = [index for index in chunks if index in frame.bare]
        claims = [Claim(frame.stage, iter(chunks), Tier.SCREEN, _Painter(self, frame, frame.stage))]
        pipeline, shape = frame.window.pipeline, frame.stage.grid.shape
        stored = range(frame.level + 1, pipeline._root.num_levels)
        # A subsampled level reads as much as the level that it is taken from: it is never cheap.
        for level in (stored[1:] or stored) if bare else ():
            coarse = pipeline.info(level).shape
            stage, _ = pipeline._stage_for(level, rescaled(frame.box, shape, coarse))
            box = rescaled(frame.bounds(bare), shape, coarse)
            if stage.covering(box).size <= _PREVIEW_SHARE * len(bare):
                painter = _Painter(self, frame, stage)
                return [Claim(stage, stage.grid.centre_first(box), Tier.PREVIEW, painter), *claims]
        return claims


@dataclass(frozen=True)
class _Painter:
    """Receives a frame's own chunks, or those of its preview."""

    screen: Screen
    frame: Frame
    stage: Stage

    def receive(self, index: Index, outcome: Outcome) -> None:
        if self.stage is self.frame.stage:
            self.frame.paint(index, outcome, self.screen.stripes)
        elif not isinstance(outcome, BaseException):
            self.frame.underlay(outcome, self.stage.grid.box(index), self.stage.grid.shape)
        self.screen.on_change()

    def abort(self, error: BaseException) -> None:
        self.screen.fail(error)


@dataclass(frozen=True)
class _StandIn:
    """Takes the place of a dask array while napari indexes it, to spare building a graph."""

    window: Window
    read: Callable[[Window], NDArray[Any]]

    @property
    def shape(self) -> tuple[int, ...]:
        return self.window.shape

    def __getitem__(self, key: Any) -> Any:
        window = self.window.narrowed(key)
        return np.asarray(self)[key] if window is None else _StandIn(window, self.read)

    def __array__(self, dtype: DTypeLike | None = None, copy: bool | None = None) -> NDArray[Any]:
        return np.asarray(self.read(self.window), dtype)


def _is_same(a: Window, b: Window) -> bool:
    return a.pipeline is b.pipeline and a.level == b.level and a.box == b.box


def _blank(window: Window) -> NDArray[Any]:
    """napari takes a slice of any size, if it has the right axes and colours."""
    return np.zeros(
        [max(1, side) if side <= MOST_COLOURS else 1 for side in window.shape], window.dtype
    )


def _thumbnail(image: NDArray[Any]) -> NDArray[Any]:
    """The view itself in miniature, so that a thumbnail starts no work."""
    step = max(1, max(image.shape) // _THUMBNAIL_SIDE)
    return image[
        tuple(slice(None, None, step if side > MOST_COLOURS else 1) for side in image.shape)
    ]
