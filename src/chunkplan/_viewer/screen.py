"""Keep the engine working on what one layer shows. This knows nothing of Qt or napari."""

from __future__ import annotations

import contextlib
import math
import threading
import time
from collections.abc import Callable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import AbstractContextManager, contextmanager
from typing import Any

import numpy as np
from numpy.typing import NDArray

from chunkplan._errors import ChunkplanError
from chunkplan._grid import Box
from chunkplan._grid.box import intersect, points
from chunkplan._kernels.cache import compile_count, is_compiling
from chunkplan._pipeline.backend import (
    Backend,
    Claim,
)
from chunkplan._pipeline.dask_array import display_slicer
from chunkplan._pipeline.window import Window
from chunkplan._viewer.frame import (
    Frame,
    StandIn,
    blank,
    check_size,
    fill_from_coarser_levels,
    frame_afresh,
    next_frame,
    prepare_for_next,
    thumbnail,
)
from chunkplan._viewer.prefetch import Prefetcher, Travel
from chunkplan._viewer.target import UNASKED_SECONDS, Arrows, Backdrop, Target, question_for

# --- A thread for what the GUI thread must not wait for, such as the scheduler's lock.


class TaskQueue:
    """They run one at a time, in order."""

    def __init__(self, name: str, on_error: Callable[[BaseException], None] | None = None) -> None:
        self._thread = ThreadPoolExecutor(1, name)
        self._on_error = on_error

    def run(self, task: Callable[[], None]) -> None:
        """It is dropped after `close`, and once Python is exiting, which a window may outlast."""
        with contextlib.suppress(RuntimeError):
            self._thread.submit(task).add_done_callback(self._report)

    def close(self) -> None:
        """Those that are waiting still run."""
        self._on_error = None
        self._thread.shutdown(wait=False)

    def _report(self, task: Future[None]) -> None:
        if (error := task.exception()) is not None and (on_error := self._on_error) is not None:
            on_error(error)


# --- Keeps the engine working on what one layer shows. It knows nothing of Qt or napari.


class Screen:
    """Its methods never wait: whatever takes the scheduler's lock runs on a thread of its own.

    `on_change` is called, from any thread, when there is something new to show. So is
    `on_prefetch`, by default the same, when prefetch has got further.
    """

    def __init__(
        self, on_change: Callable[[], None], on_prefetch: Callable[[], None] | None = None
    ) -> None:
        self.target: Target | None = None
        self.problem: BaseException | None = None
        """Why the last slice shows nothing."""
        self.stripes: tuple[float, float] = (0, 1)
        """The two values that mark a failed chunk."""
        self.on_change = on_change
        self.arrows: Arrows | None = None
        self.backdrop: Backdrop | None = None
        """The source, if what is on screen is made from a finer level."""
        self._wants_arrows = False
        self._asked: tuple[Target, str] | None = None
        self._allowed = ("", 0)
        """A lineage, and the coarsest costly level of it that the user has agreed to."""
        self.sliced_at = 0.0
        self._sliced: tuple[Frame, int] | None = None
        """The frame that napari last took, and its version then."""
        self._lock = threading.RLock()
        self._axes: tuple[int, ...] = ()
        self._visible: dict[int, tuple[int, int]] = {}
        self._is_paused = False
        self._prefetches = True
        self._travel = Travel()
        self._tasks = TaskQueue("chunkplan-view", self.fail)
        # Touched only by tasks.
        self._claimed: object = None
        self._claims: dict[Backend, list[Claim]] = {}
        self._prefetcher = Prefetcher(on_prefetch or on_change, self._tasks.run)
        self._guessed_from: Target | None = None
        self._timer: threading.Timer | None = None
        """Runs while a view that is made from a finer level may go on without asking."""

    @contextmanager
    def slicing(self, axes: tuple[int, ...]) -> Iterator[None]:
        """Around one of napari's slices, which reads the image and then a thumbnail."""
        reads: list[NDArray[Any]] = []

        def read(window: Window) -> NDArray[Any]:
            if len(reads) > 1:
                return np.asarray(window)
            reads.append(thumbnail(reads[0]) if reads else self._show(window, axes))
            return reads[-1]

        # Anything else that is read meanwhile, by an event handler say, is exact.
        token = display_slicer.set(lambda w: StandIn(w, read) if len(reads) < 2 else None)
        try:
            yield
        finally:
            display_slicer.reset(token)
            if not reads:
                self.clear()

    def moving(self) -> AbstractContextManager[object]:
        """Around a new view and the slice that it may bring. What is between is not claimed."""
        return self._lock

    def clear(self) -> None:
        """The sliders are outside the volume."""
        self._aim(None)

    def look_at(self, visible: dict[int, tuple[int, int]]) -> None:
        """Say what the canvas covers, per axis in level-0 voxels. An axis left out is all."""
        with self._lock:
            before = self._visible
            self._visible = visible
            if self.target is not None:
                self._aim(self.target.frame)
            if visible.keys() != before.keys():
                # They say whether there is a ring, even if the same box is on screen.
                self._tasks.run(self._reclaim)

    def pause(self, is_paused: bool) -> None:
        """A paused screen wants no chunks."""
        self._is_paused = is_paused
        self._tasks.run(self._reclaim)

    @property
    def is_paused(self) -> bool:
        return self._is_paused

    @property
    def prefetches(self) -> bool:
        return self._prefetches

    @prefetches.setter
    def prefetches(self, is_on: bool) -> None:
        self._prefetches = is_on
        self._tasks.run(self._reclaim)

    @property
    def is_prefetching(self) -> bool:
        """It also is between a move and the choice of what to prefetch from there."""
        target = self.target if self._prefetches and not self._is_paused else None
        return target != self._guessed_from or self._prefetcher.is_busy

    def retry(self) -> None:
        """Compute the failed chunks on screen again."""
        if (target := self.target) is not None:
            target.frame.forget_failures()
            self._tasks.run(self._reclaim)
            self.on_change()

    def recompute(self) -> None:
        """Ask again for all that is on screen, of the engine as it is now."""
        with self._lock:
            if self.target is not None:
                try:
                    self.problem = None
                    self._travel = Travel()
                    self._aim(frame_afresh(self.target.frame))
                except ChunkplanError as error:
                    self._aim(None)
                    self.fail(error)

    def want_arrows(self, is_wanted: bool) -> None:
        self._wants_arrows = is_wanted
        self._tasks.run(self._reclaim)

    @property
    def question(self) -> str | None:
        """What keeps the work from going on."""
        asked = self._asked
        target = self.target
        if asked is None or target is None:
            return None
        return asked[1] if (asked[0].frame, asked[0].span) == (target.frame, target.span) else None

    def confirm(self, lineage: str, level: int) -> None:
        """An answer may come late, when the view has gone on to something costlier."""
        if (target := self.target) is not None and target.lineage == lineage:
            self._allowed = lineage, max(level, self._allowed[1] * (self._allowed[0] == lineage))
            if target.frame.level <= level:
                self._asked = None
            self._tasks.run(self._reclaim)
            self.on_change()

    def close(self) -> None:
        self.on_change = self._prefetcher.on_change = lambda: None
        self._aim(None)
        self._sliced = None
        self.pause(True)
        self._tasks.close()

    @property
    def is_complete(self) -> bool:
        target = self.target
        if target is None or self._is_paused or self.problem is not None:
            return True
        if self.question:
            return self.backdrop is None or self.backdrop.is_complete
        return self.is_computed and (self.arrows is None or self.arrows.is_complete)

    @property
    def is_computed(self) -> bool:
        """Whether every chunk on screen is exact, or is marked as failed."""
        target = self.target
        return target is None or target.frame.pending.isdisjoint(points(target.span))

    @property
    def has_news(self) -> bool:
        """Whether the frame has been painted on since napari took it."""
        target = self.target
        return target is not None and self._sliced != (target.frame, target.frame.version)

    def fail(self, problem: BaseException) -> None:
        self.problem = problem
        self.on_change()

    def _show(self, window: Window, axes: tuple[int, ...]) -> NDArray[Any]:
        if not window.box.size:
            self._aim(None)
            return blank(window)
        with self._lock:
            frame = self.target.frame if self.target and axes == self._axes else None
            if frame is None or not frame.shows(window):
                try:
                    check_size(window, is_3d=len(axes) > 2)
                    frame = next_frame(window, frame, axes)
                except ChunkplanError as error:
                    self._aim(None)
                    self.fail(error)
                    return blank(window)
                if axes != self._axes:
                    self._travel = Travel()
                self.problem = None
                self._axes = axes
                self._aim(frame)
            self._sliced = (frame, frame.version)
            self.sliced_at = time.monotonic()
            return frame.pixels.reshape(window.shape)

    def _aim(self, frame: Frame | None) -> None:
        with self._lock:
            before = self.target
            self.target = after = None if frame is None else Target(frame, self._on_screen(frame))
            self._travel = self._travel.after(before, after, self._axes)
        if after != before:
            self._tasks.run(self._reclaim)
            self.on_change()

    def _on_screen(self, frame: Frame) -> Box:
        """napari widens a frame to whole dask blocks, and does not narrow it on zooming in."""
        start = list(frame.box.start)
        stop = list(frame.box.stop)
        finest = frame.window.pipeline.info(0).shape
        for axis, (first, last) in self._visible.items():
            if axis in self._axes:
                ratio = frame.stage.grid.shape[axis] / finest[axis]
                start[axis] = math.floor(first * ratio)
                stop[axis] = math.ceil((last + 1) * ratio)
        box = intersect(Box(start, stop), frame.box)
        return box if box.size else Box(frame.box.start, frame.box.start)

    def _reclaim(self) -> None:
        """Replace the claims with those of the newest target, however many came between."""
        with self._lock:
            target = None if self._is_paused else self.target
            travel = self._travel
            axes = self._axes
            visible = self._visible
        ahead_of = target if self._prefetches else None
        try:
            if ahead_of is None:
                self._prefetcher.stop()
            # First, so that what was being prefetched and is now on screen carries on.
            self._claim(target)
            if target is not None:
                prepare_for_next(target.frame.pixels.nbytes)
            if ahead_of is None or len(axes) != 2 or self.question or not ahead_of.box.size:
                self._prefetcher.stop()
            else:
                self._prefetcher.follow(ahead_of, travel, tuple(a for a in axes if a in visible))
        finally:
            if ahead_of != self._guessed_from:
                self._guessed_from = ahead_of
                self._prefetcher.on_change()

    def _claim(self, target: Target | None) -> None:
        box = target and (target.box if self._wants_arrows else target.span)
        frame = target and (target.frame, target.frame.revision)
        is_stopped = self.question is not None
        wanted = target and (frame, box, self._wants_arrows, self._allowed, is_stopped)
        if wanted == self._claimed:
            return
        old = self._claims
        self._claims = {}
        self._claimed = wanted
        arrows = backdrop = None
        try:
            self._set_timer(None if is_stopped else target)
            if target is not None:
                backend = target.frame.backend
                new = []
                if not is_stopped:
                    arrows = self._arrows_for(target)
                    new = target.claims(self) + ([arrows.claim()] if arrows else [])
                backdrop = self._backdrop_for(target)
                if backdrop and (backdrop.is_stored or question_for(target.plan())):
                    new.append(backdrop.claim())
                backend.claim(new, replacing=old.pop(backend, []))
                self._claims = {backend: new}
                if is_stopped:
                    target.frame.blank_pending()
                else:
                    fill_from_coarser_levels(target.frame, points(target.span))
            self.arrows = arrows
            self.backdrop = backdrop
            self.on_change()
        finally:
            for backend, claims in old.items():
                backend.release(claims)

    def _set_timer(self, target: Target | None) -> None:
        if self._timer is not None:
            self._timer.cancel()
            self._timer = None
        if target is None or not target.is_waiting_for_finer_level:
            return
        lineage, level = self._allowed
        if target.lineage == lineage and target.frame.level <= level:
            return

        compiles = compile_count()

        def ask() -> None:
            if self._timer is not timer or not target.is_waiting_for_finer_level:
                return
            has_compiled = is_compiling() or compile_count() != compiles
            if has_compiled or (text := question_for(target.plan())) is None:
                self._set_timer(target)
            else:
                self._asked = target, text
                self._reclaim()

        self._timer = timer = threading.Timer(UNASKED_SECONDS, self._tasks.run, [ask])
        timer.name = "chunkplan-unasked"
        timer.daemon = True
        timer.start()

    def _backdrop_for(self, target: Target) -> Backdrop | None:
        if not target.is_waiting_for_finer_level:
            return None
        if self.backdrop is not None and self.backdrop.frame is target.frame:
            return self.backdrop
        return Backdrop(target.frame, self._axes, lambda: self.on_change())

    def _arrows_for(self, target: Target) -> Arrows | None:
        with contextlib.suppress(LookupError):
            if self._wants_arrows and target.box.size:
                return Arrows(target.frame, target.box, self._axes, lambda: self.on_change())
        return None
