"""Keep the engine working on what one layer shows. Nothing here knows of Qt or napari.

This is the path of a pan:

1. napari slices the layer inside `Screen.slicing`, and gets the pixels of a `Frame` at once.
2. The screen's own thread claims the frame's pending chunks from the engine, in `Screen._claim`.
3. Workers hand each region to a `_Painter`, which paints its chunks and calls `Screen.notify`.
4. That wakes the view's timer, which has napari slice again, in `LiveLayer.catch_up`.
"""

from __future__ import annotations

import functools
import math
import threading
import time
from collections.abc import Callable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import DTypeLike, NDArray

from chunkplan._errors import ChunkplanError
from chunkplan._graph.stage import Stage
from chunkplan._grid import Box, Index
from chunkplan._grid.box import at, intersect, points
from chunkplan._kernels.cache import compile_count, is_compiling
from chunkplan._pipeline.backend import Backend, Claim, Outcome, Tier, claim_on_box, claim_on_chunks
from chunkplan._pipeline.dask_array import display_slicer
from chunkplan._pipeline.pipeline import Pipeline
from chunkplan._pipeline.window import Window
from chunkplan._viewer.frame import (
    ASK_AFTER_SECONDS,
    MAX_COLOURS,
    Frame,
    Viewport,
    check_size,
    next_frame,
    prepare_spare_buffer,
    question_for,
    rescaled,
    strided,
)
from chunkplan._viewer.prefetch import Motion, Prefetcher
from chunkplan._viewer.sampling import Arrows, Backdrop

_THUMBNAIL_SIDE = 64
# A preview is cheap if it is at most this share of the chunks that it stands in for.
_MAX_PREVIEW_SHARE = 1 / 4
# A drag shows the objects of each plane alone. Their slabs wait until it has rested for this long.
_SLAB_REST_SECONDS = 0.25


class Screen:
    """A `Screen` holds what one layer shows, and the claims that compute it.

    No method waits: whatever takes the scheduler's lock runs on the screen's own thread.
    `on_change` is called, from any thread, when there is something new to show, and `on_prefetch`
    when prefetch has got further.
    """

    def __init__(self, on_change: Callable[[], None], on_prefetch: Callable[[], None]) -> None:
        self.viewport: Viewport | None = None
        """What the layer shows, which the claims follow. None if it shows nothing."""
        self.problem: BaseException | None = None
        """Why the last slice shows nothing."""
        self.stripes: tuple[float, float] = (0, 1)
        """The two values that mark a failed chunk."""
        self.arrows: Arrows | None = None
        self.backdrop: Backdrop | None = None
        """The source under the frame, while that waits for a finer level."""
        self.is_paused = False
        self.sliced_at = 0.0
        self.lock = threading.RLock()
        """A draw holds it from `look_at` to its slice, so that the state between is not claimed."""
        self._on_change = on_change
        self._sliced: tuple[Frame, int] | None = None
        """The frame that napari last took, and its version then."""
        self._axes: tuple[int, ...] = ()
        self._visible: dict[int, tuple[int, int]] = {}
        self._motion = Motion()
        self._prefetches = True
        self._wants_arrows = False
        self._asked: tuple[Viewport, str] | None = None
        self._confirmed = ("", 0)
        """A lineage, and the coarsest costly level of it that the user has agreed to."""
        self._edited_at = -math.inf
        self._tasks = TaskQueue("chunkplan-view", self.fail)
        # Only tasks change these.
        self._claimed_for: object = None
        self._claims: dict[Backend, list[Claim]] = {}
        self._prefetcher = Prefetcher(on_prefetch, self._tasks.run_later)
        self._prefetched_from: Viewport | None = None
        self._question_timer: Future[None] | None = None
        self._defers_slabs = False
        self._slab_timer: Future[None] | None = None

    # What napari tells it

    @contextmanager
    def slicing(self, axes: tuple[int, ...]) -> Iterator[None]:
        """Serve one of napari's slices, which reads the image and then a thumbnail, from a frame.

        `axes` are the pipeline's axes that are displayed.
        """
        reads: list[NDArray[Any]] = []

        def read(window: Window[Pipeline]) -> NDArray[Any]:
            if len(reads) > 1:
                return np.asarray(window)
            reads.append(_thumbnail(reads[0]) if reads else self._pixels_for(window, axes))
            return reads[-1]

        # Anything else that is read meanwhile, by an event handler say, is exact.
        token = display_slicer.set(lambda window: StandIn(window, read) if len(reads) < 2 else None)
        try:
            yield
        finally:
            display_slicer.reset(token)
            if not reads:
                self.clear()

    def look_at(self, visible: dict[int, tuple[int, int]]) -> None:
        """Note the first and last level-0 voxel on the canvas, by axis. A missing axis is whole."""
        with self.lock:
            before = self._visible
            self._visible = visible
            if self.viewport is not None:
                self._show(self.viewport.frame)
            if visible.keys() != before.keys():
                # The visible axes decide the ring to prefetch, even if the box is the same.
                self._tasks.run(self._update_claims)

    def clear(self) -> None:
        """Show nothing, as when the sliders are outside the volume."""
        self._show(None)

    def _pixels_for(self, window: Window[Pipeline], axes: tuple[int, ...]) -> NDArray[Any]:
        if not window.box.size:
            self.clear()
            return _blank(window)
        with self.lock:
            frame = self.viewport.frame if self.viewport and axes == self._axes else None
            if frame is None or not frame.shows(window):
                if frame is not None and frame.pipeline is not window.pipeline:
                    self._edited_at = time.monotonic()
                try:
                    check_size(window, is_3d=len(axes) > 2)
                    frame = next_frame(window, frame, axes)
                except ChunkplanError as error:
                    self.clear()
                    self.fail(error)
                    return _blank(window)
                if axes != self._axes:
                    self._motion = Motion()
                self.problem = None
                self._axes = axes
                self._show(frame)
            self._sliced = (frame, frame.version)
            self.sliced_at = time.monotonic()
            return frame.pixels.reshape(window.shape)

    def _show(self, frame: Frame | None) -> None:
        with self.lock:
            before = self.viewport
            after = None if frame is None else Viewport(frame, self._box_on_canvas(frame))
            self.viewport = after
            self._motion = self._motion.after(before, after, self._axes)
        if after != before:
            self._tasks.run(self._update_claims)
            self.notify()

    def _box_on_canvas(self, frame: Frame) -> Box:
        # napari widens a slice to whole dask blocks, and does not narrow it on zooming in.
        start = list(frame.box.start)
        stop = list(frame.box.stop)
        finest = frame.pipeline.info(0).shape
        for axis, (first, last) in self._visible.items():
            if axis in self._axes:
                ratio = frame.level_shape[axis] / finest[axis]
                start[axis] = math.floor(first * ratio)
                stop[axis] = math.ceil((last + 1) * ratio)
        box = intersect(Box(start, stop), frame.box)
        return box if box.size else Box(frame.box.start, frame.box.start)

    # What its own thread tells the engine

    def _update_claims(self) -> None:
        """Replace the claims with those of the newest viewport, however many came between."""
        with self.lock:
            viewport = None if self.is_paused else self.viewport
            motion = self._motion
            axes = self._axes
            ring_axes = tuple(axis for axis in axes if axis in self._visible)
        ahead_of = viewport if self._prefetches else None
        try:
            if ahead_of is None:
                self._prefetcher.stop()
            # This comes first, so that what was being prefetched and is now on screen carries on.
            self._claim(viewport)
            if viewport is not None:
                prepare_spare_buffer(viewport.frame.pixels.nbytes)
            is_waiting = self.question or self._defers_slabs
            if ahead_of is None or len(axes) != 2 or is_waiting or not ahead_of.box.size:
                self._prefetcher.stop()
            else:
                self._prefetcher.follow(ahead_of, motion, ring_axes)
        finally:
            if ahead_of != self._prefetched_from:
                self._prefetched_from = ahead_of
                self._prefetcher.on_change()

    def _claim(self, viewport: Viewport | None) -> None:
        """Claim the chunks that a viewport lacks, and release the claims of the one before."""
        # While it asks the user about a costly view, only the backdrop is computed.
        is_asking = self.question is not None
        wanted = viewport and (
            viewport.frame,
            viewport.frame.retries,
            viewport.box if self._wants_arrows else viewport.span,
            self._wants_arrows,
            self._confirmed,
            is_asking,
        )
        if wanted == self._claimed_for:
            return
        self._claimed_for = wanted
        old = self._claims
        self._claims = {}
        arrows = None
        backdrop = None
        self._defers_slabs = False
        if self._slab_timer is not None:
            self._slab_timer.cancel()
            self._slab_timer = None
        try:
            self._restart_question_timer(None if is_asking else viewport)
            if viewport is not None:
                frame = viewport.frame
                new = [] if is_asking else self._claims_to_paint(viewport)
                if not is_asking and (arrows := self._arrows_for(viewport)):
                    new.append(arrows.claim())
                backdrop = self._backdrop_for(viewport)
                if backdrop and (backdrop.is_stored or question_for(viewport.plan())):
                    new.append(backdrop.claim())
                frame.backend.claim(new, replacing=old.pop(frame.backend, []))
                self._claims = {frame.backend: new}
                if is_asking:
                    frame.erase_placeholders()
                else:
                    frame.fill_from_coarser_levels(points(viewport.span))
            self.arrows = arrows
            self.backdrop = backdrop
            self.notify()
        finally:
            for backend, claims in old.items():
                backend.release(claims)

    def _claims_to_paint(self, viewport: Viewport) -> list[Claim]:
        """Return a claim on the pending chunks, after one on a coarser preview if that is cheap."""
        frame = viewport.frame
        pipeline = frame.pipeline
        with frame.lock:
            chunks = [index for index in points(viewport.span) if index in frame.pending]
            unseen = [index for index in chunks if index in frame.needs_preview]
        painter = _Painter(self, frame, frame.stage)
        sketch = frame.sketch_stage() if chunks and frame.lacks_slabs(viewport.span) else None
        slow = {index for index in chunks if sketch and frame.lacks_slabs(at(index))}
        unsketched = slow - frame.sketched
        rest = self._edited_at + _SLAB_REST_SECONDS - time.monotonic()
        # Slabs would take the storage and the workers that the first picture needs.
        self._defers_slabs = bool(unsketched or (slow and rest > 0))
        if self._defers_slabs:
            chunks = [index for index in chunks if index not in slow]
            if not unsketched:
                self._slab_timer = self._tasks.run_later(rest, self._claim_again)
        claim = claim_on_chunks(
            frame.stage, chunks, viewport.box, Tier.SCREEN, painter, viewport.span
        )
        if sketch and unsketched:
            then = functools.partial(self._tasks.run, self._claim_again)
            sketcher = _Sketcher(self, frame, unsketched, then)
            return [claim_on_chunks(sketch, unsketched, viewport.box, Tier.SCREEN, sketcher), claim]
        stored = range(frame.level + 1, min(pipeline.root.num_levels, pipeline.num_levels))
        for level in (stored[1:] or stored) if unseen else ():
            # A subsampled or a pooled level costs as much as the one that it is made from.
            if pipeline.node.true_level(level) < level:
                break
            shape = pipeline.info(level).shape
            there = rescaled(frame.box, frame.level_shape, shape)
            stage, _ = pipeline.stage_for(level, there, provisional=True)
            box = rescaled(frame.bounds(unseen), frame.level_shape, shape)
            is_small = stage.covering(box).size <= _MAX_PREVIEW_SHARE * len(unseen)
            if is_small and not stage.is_pooled_upstream:
                return [claim_on_box(stage, box, Tier.PREVIEW, _Painter(self, frame, stage)), claim]
        return [claim]

    def _claim_again(self) -> None:
        self._claimed_for = object()
        self._update_claims()

    def _arrows_for(self, viewport: Viewport) -> Arrows | None:
        if self._wants_arrows and viewport.box.size:
            with suppress(LookupError):
                return Arrows(viewport, self._axes, self.notify)
        return None

    def _backdrop_for(self, viewport: Viewport) -> Backdrop | None:
        if not viewport.waits_for_finer_level:
            return None
        if self.backdrop is not None and self.backdrop.frame is viewport.frame:
            return self.backdrop
        return Backdrop(viewport.frame, self._axes, self.notify)

    def _restart_question_timer(self, viewport: Viewport | None) -> None:
        """Let a viewport that is made from a finer level run a while, then ask if it is costly."""
        if self._question_timer is not None:
            self._question_timer.cancel()
            self._question_timer = None
        if viewport is None or not viewport.waits_for_finer_level:
            return
        lineage, level = self._confirmed
        if viewport.lineage == lineage and viewport.frame.level <= level:
            return
        compiles = compile_count()

        def ask() -> None:
            if not viewport.waits_for_finer_level:
                return
            has_compiled = is_compiling() or compile_count() != compiles
            if has_compiled or (question := question_for(viewport.plan())) is None:
                self._restart_question_timer(viewport)
            else:
                self._asked = (viewport, question)
                self._update_claims()

        self._question_timer = self._tasks.run_later(ASK_AFTER_SECONDS, ask)

    # What the view asks of it

    @property
    def has_news(self) -> bool:
        """Whether the frame has been painted on since napari took it."""
        viewport = self.viewport
        return viewport is not None and self._sliced != (viewport.frame, viewport.frame.version)

    @property
    def is_complete(self) -> bool:
        """Whether nothing more will be painted until the user acts."""
        viewport = self.viewport
        if viewport is None or self.is_paused or self.problem is not None:
            return True
        if self.question:
            return self.backdrop is None or self.backdrop.is_complete
        return viewport.is_computed and (self.arrows is None or self.arrows.is_complete)

    @property
    def is_outdated(self) -> bool:
        """Whether it shows provisional objects, of which a census has been taken since."""
        if (viewport := self.viewport) is None or not (
            frame := viewport.frame
        ).stage.is_provisional:
            return False
        try:
            stage, _ = frame.pipeline.stage_for(frame.level, frame.box, provisional=True)
        except ChunkplanError:
            return True
        return stage.key != frame.stage.key

    @property
    def shows_marks(self) -> bool:
        """Whether `is_unknown` applies to its pixels."""
        if (viewport := self.viewport) is None:
            return False
        return viewport.frame.has_marks or (viewport.frame.had_marks and not viewport.is_computed)

    @property
    def question(self) -> str | None:
        """Why a costly zoomed-out viewport has stopped, and waits for `confirm`."""
        viewport = self.viewport
        if viewport is None or (asked := self._asked) is None:
            return None
        about, question = asked
        return question if (about.frame, about.span) == (viewport.frame, viewport.span) else None

    @property
    def is_prefetching(self) -> bool:
        """Whether prefetch has work under way, or has yet to choose some since a move."""
        viewport = self.viewport if self._prefetches and not self.is_paused else None
        return viewport != self._prefetched_from or self._prefetcher.is_busy

    @property
    def prefetches(self) -> bool:
        return self._prefetches

    @prefetches.setter
    def prefetches(self, is_on: bool) -> None:
        self._prefetches = is_on
        self._tasks.run(self._update_claims)

    def pause(self, is_paused: bool) -> None:
        """Want no chunks while paused."""
        self.is_paused = is_paused
        self._tasks.run(self._update_claims)

    def want_arrows(self, is_wanted: bool) -> None:
        if is_wanted != self._wants_arrows:
            self._wants_arrows = is_wanted
            self._tasks.run(self._update_claims)

    def confirm(self, lineage: str, level: int) -> None:
        """Compute a lineage at this level and finer ones, whatever they cost."""
        # An answer may come late, when the view has gone on to something costlier.
        if (viewport := self.viewport) is None or viewport.lineage != lineage:
            return
        before = self._confirmed[1] if self._confirmed[0] == lineage else 0
        self._confirmed = (lineage, max(level, before))
        if viewport.frame.level <= level:
            self._asked = None
        self._tasks.run(self._update_claims)
        self.notify()

    def retry(self) -> None:
        """Compute the failed chunks on screen again."""
        if (viewport := self.viewport) is not None:
            viewport.frame.retry()
            self._tasks.run(self._update_claims)
            self.notify()

    def recompute(self) -> None:
        """Ask again for all that is on screen, after the engine was cleared or configured."""
        with self.lock:
            if self.viewport is None:
                return
            self.problem = None
            self._motion = Motion()
            try:
                self._show(self.viewport.frame.restarted())
            except ChunkplanError as error:
                self.clear()
                self.fail(error)

    def notify(self) -> None:
        """Say, from any thread, that there is something new to show."""
        self._on_change()

    def fail(self, problem: BaseException) -> None:
        self.problem = problem
        self.notify()

    def close(self) -> None:
        """Release the claims. Calls that are still running must not keep the view alive."""
        self._on_change = lambda: None
        self._prefetcher.on_change = self._on_change
        self.clear()
        self._sliced = None
        self.pause(True)
        self._tasks.close()


@dataclass(frozen=True)
class _Painter:
    """Receives the chunks of a frame's own stage, or of its preview, on a worker's thread."""

    screen: Screen
    frame: Frame
    stage: Stage

    def receive(self, span: Box, outcome: Outcome) -> None:
        grid = self.stage.grid
        box = grid.span_box(span)
        if self.stage is self.frame.stage:
            for index, _, place in grid.pieces(box, box):
                own = outcome if isinstance(outcome, BaseException) else outcome[place]
                self.frame.paint(index, own, self.screen.stripes)
        elif not isinstance(outcome, BaseException):
            self.frame.paint_preview(outcome, box, grid.shape)
        self.screen.notify()

    def abort(self, error: BaseException) -> None:
        self.screen.fail(error)


@dataclass(frozen=True)
class _Sketcher:
    """Receives the chunks of a frame's `sketch_stage`. The frame's own chunks report failures."""

    screen: Screen
    frame: Frame
    chunks: set[Index]
    on_done: Callable[[], None]

    def receive(self, span: Box, outcome: Outcome) -> None:
        grid = self.frame.stage.grid
        box = grid.span_box(span)
        for index, _, place in grid.pieces(box, box):
            voxels = None if isinstance(outcome, BaseException) else outcome[place]
            self.frame.paint_sketch(index, voxels)
        self.screen.notify()
        if self.chunks <= self.frame.sketched:
            self.on_done()

    def abort(self, error: BaseException) -> None:
        self.screen.fail(error)


@dataclass(frozen=True)
class StandIn:
    """Takes the place of a dask array while napari indexes it, to spare building a graph."""

    window: Window[Pipeline]
    read: Callable[[Window[Pipeline]], NDArray[Any]]

    @property
    def shape(self) -> tuple[int, ...]:
        return self.window.shape

    def __getitem__(self, key: Any) -> Any:
        window = self.window.narrowed(key)
        return np.asarray(self)[key] if window is None else StandIn(window, self.read)

    def __array__(self, dtype: DTypeLike | None = None, copy: bool | None = None) -> NDArray[Any]:
        return np.asarray(self.read(self.window), dtype)


class TaskQueue:
    """A thread that runs tasks one at a time, in order, so that the GUI thread need not wait."""

    def __init__(self, name: str, on_error: Callable[[BaseException], None] | None = None) -> None:
        self._thread = ThreadPoolExecutor(1, name)
        self._on_error = on_error

    def run(self, task: Callable[[], None]) -> None:
        """Queue a task. It is dropped after `close`, and once Python is exiting."""
        with suppress(RuntimeError):
            self._thread.submit(task).add_done_callback(self._report)

    def run_later(self, seconds: float, task: Callable[[], None]) -> Future[None]:
        """Queue a task after a delay. The future serves only to cancel it before it starts."""
        future: Future[None] = Future()

        def run_unless_cancelled() -> None:
            if future.set_running_or_notify_cancel():
                task()

        timer = threading.Timer(seconds, self.run, [run_unless_cancelled])
        timer.name = "chunkplan-timer"
        timer.daemon = True
        future.add_done_callback(lambda _: timer.cancel())
        timer.start()
        return future

    def close(self) -> None:
        """End the thread once the queued tasks have run."""
        self._on_error = None
        self._thread.shutdown(wait=False)

    def _report(self, task: Future[None]) -> None:
        if (error := task.exception()) is not None and (on_error := self._on_error) is not None:
            on_error(error)


def _blank(window: Window[Pipeline]) -> NDArray[Any]:
    # napari takes a slice of any size, if it has the right axes and colours.
    shape = [max(1, side) if side <= MAX_COLOURS else 1 for side in window.shape]
    return np.zeros(shape, window.dtype)


def _thumbnail(image: NDArray[Any]) -> NDArray[Any]:
    # It is the slice itself in miniature, so that it starts no work.
    return strided(image, max(1, max(image.shape) // _THUMBNAIL_SIDE))
