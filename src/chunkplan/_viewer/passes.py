"""The passes over the volume that a view's objects await: their plans, and running them.

The screen never starts one. `Passes` does, when the user asks or when they are cheap. It also
watches for passes that others finish, and then has the screens switch to the final objects.
"""

from __future__ import annotations

import contextlib
import math
import threading
import time
import weakref
from collections.abc import Callable, Sequence

from qtpy.QtCore import QTimer

from chunkplan._errors import Cancelled, ChunkplanError, describe
from chunkplan._graph.objects.node import SurveyedNode
from chunkplan._graph.stage import Stage
from chunkplan._graph.summaries import Summary
from chunkplan._graph.summary import pass_work
from chunkplan._pipeline.backend import Tier
from chunkplan._pipeline.binding import BasePipeline, read_guards
from chunkplan._pipeline.pipeline import Pipeline
from chunkplan._viewer.live_layers import LiveLayers
from chunkplan._viewer.napari_private import is_read_by_napari
from chunkplan._viewer.snapshot import pass_plans, pending_passes

_POLL_MILLISECONDS = 60
# A drag has no use for a pass over each value that it goes through.
REST_SECONDS = 0.3
MAX_CHEAP_SECONDS = 2.0
# Passes over so few voxels are cheap whatever the ops; over so many, if the ops are plain.
SMALL_VOXELS = 2**22
MAX_CHEAP_VOXELS = 2**27

_shown: weakref.WeakSet[BasePipeline] = weakref.WeakSet()


def _refuse_napari(pipeline: BasePipeline) -> None:
    """Keep napari from starting a census by reading a view's data, as a converted layer would."""
    if pipeline in _shown and is_read_by_napari():
        raise ChunkplanError(
            "napari needs this layer's final objects here, which take a pass over the volume; "
            "press Run pass in the Plan tab first"
        )


read_guards.append(_refuse_napari)


class Passes:
    """Runs a view's passes in the background, and has the view follow those that finish."""

    def __init__(
        self, pipeline: Pipeline, live_layers: LiveLayers, on_progress: Callable[[], None]
    ) -> None:
        self._live_layers = live_layers
        self._on_progress = on_progress
        self._run: _Run | None = None
        """The latest run for the present censuses, which may have ended."""
        self._censuses: list[Summary] = []
        self._seen: object = None
        self._timer = QTimer()
        self._timer.setInterval(_POLL_MILLISECONDS)
        self._timer.timeout.connect(self._poll)
        self.follow(pipeline)

    @property
    def is_running(self) -> bool:
        """Whether a run is under way that the user asked for, or that has proved cheap."""
        run = self._run
        return run is not None and run.is_alive and run.has_begun and not run.is_cancelled

    @property
    def error(self) -> str | None:
        """Why the latest run failed, if it did and its passes are still to be made."""
        return self._run.error if self._run and self._pipeline.awaits_census else None

    @property
    def share_done(self) -> float:
        return sum(each.share_done for each in self._censuses) / max(len(self._censuses), 1)

    @property
    def is_settled(self) -> bool:
        """Whether the objects on screen stay as they are, short of an edit or a long run."""
        run = self._run
        is_coming = self._may_start if run is None else run.is_alive and not run.is_asked
        return not is_coming and not any(each.screen.is_outdated for each in self._live_layers.all)

    @property
    def note(self) -> str | None:
        """What to say on the canvas about provisional objects."""
        screens = [each.screen for each in self._live_layers.shown if each.layer.visible]
        frames = [each.viewport.frame for each in screens if each.viewport is not None]
        if not any(frame.stage.is_provisional for frame in frames):
            return None
        what = "Provisional objects"
        if any(frame.has_marks for frame in frames):
            what += ". Hatched: not known whole yet"
        if self.is_running:
            return f"{what}\nThe pass for the final ones is {int(100 * self.share_done)}% done"
        if self.error is not None:
            return f"{what}\nThe pass failed; see the Plan tab"
        if not self.is_settled:
            return what
        return f"{what}\nFor the final ones and their numbers, press Run pass in the Plan tab"

    def follow(self, pipeline: Pipeline) -> None:
        """Go by another pipeline. A run carries on for as long as that needs its passes too."""
        self._pipeline = pipeline
        _shown.add(pipeline)
        self._edited_at = time.monotonic()
        if self._run is not None:
            self._run.pipeline = pipeline
        self.watch()

    def watch(self) -> None:
        """Look for progress from now on, if a census is missing. A new device has none."""
        resources = self._pipeline.engine.backend.resources
        nodes = (each for each in self._pipeline.node.upstream if isinstance(each, SurveyedNode))
        self._censuses = list(dict.fromkeys(node.summary(resources) for node in nodes))
        run = self._run
        if run is not None and not run.is_alive and run.censuses != self._censuses:
            self._run = None
        if not self._timer.isActive() and (self._pipeline.awaits_census or not self.is_settled):
            self._timer.start()

    def start(self) -> None:
        """Make the passes, or what is left of them."""
        self.cancel()
        self._run = _Run(self._pipeline, self._censuses, is_asked=True)
        self.watch()
        self._on_progress()

    def cancel(self) -> None:
        """Stop. What has been gone over is kept, and nothing starts again by itself."""
        if self._run is not None:
            self._run.is_cancelled = True
            self._on_progress()

    def close(self) -> None:
        self.cancel()
        self._run = None
        # Qt may have gone down before the window has.
        with contextlib.suppress(RuntimeError):
            self._timer.stop()
            self._timer.timeout.disconnect(self._poll)

    @property
    def _may_start(self) -> bool:
        shown = (each for each in self._live_layers.all if each.layer.visible)
        is_seen = any(each.screen.viewport is not None for each in shown)
        is_huge = math.prod(self._pipeline.info().shape) > MAX_CHEAP_VOXELS
        return is_seen and not is_huge and self._pipeline.awaits_census

    def _poll(self) -> None:
        screens = [each.screen for each in self._live_layers.all]
        for screen in screens:
            if screen.is_outdated:
                screen.recompute()
        self.watch()
        has_rested = time.monotonic() - self._edited_at > REST_SECONDS
        # A complete view has timed some of the stages.
        is_due = has_rested and all(each.is_complete for each in screens)
        if self._run is None and self._may_start and is_due:
            self._run = _Run(self._pipeline, self._censuses, is_asked=False)
        if (seen := (self.share_done, self.is_running, self.note)) != self._seen:
            self._seen = seen
            self._on_progress()
        if not self._pipeline.awaits_census and self.is_settled:
            self._timer.stop()


class _Run:
    """A thread that makes the passes which a pipeline awaits when it starts."""

    def __init__(self, pipeline: Pipeline, censuses: Sequence[Summary], *, is_asked: bool) -> None:
        """Unless it `is_asked` for, it ends at once if the passes are not cheap."""
        self.pipeline = pipeline
        """The pipeline on screen, which may have been edited since."""
        self.censuses = censuses
        self.is_asked = is_asked
        self.has_begun = is_asked
        self.is_cancelled = False
        self.is_alive = True
        self.error: str | None = None
        # It is a daemon, since it may wait for a paused engine while Python exits.
        threading.Thread(None, self._run, "chunkplan-passes", [pipeline], daemon=True).start()

    def _run(self, pipeline: Pipeline) -> None:
        try:
            if self.is_asked or _is_cheap(pipeline):
                self.has_begun = True
                for stage in pending_passes(pipeline):
                    pipeline.engine.backend.summarise([stage], Tier.BACKGROUND, self._check(stage))
        except Cancelled:
            # An edit that is undone may have it run again.
            self.censuses = self.censuses if self.is_cancelled else ()
        except Exception as error:
            self.error = describe(error) if self.has_begun else None
        finally:
            self.is_alive = False

    def _check(self, stage: Stage) -> Callable[[], None]:
        def raise_if_unwanted() -> None:
            wanted = (pass_work(each).summary for each in pending_passes(self.pipeline))
            if self.is_cancelled or (pass_work(stage).summary not in wanted and stage.is_pending):
                raise Cancelled

        return raise_if_unwanted


def _is_cheap(pipeline: Pipeline) -> bool:
    """Return whether the passes take a moment, by their size and by what has been timed."""
    passes = pending_passes(pipeline)
    voxels = sum(
        stage.grid.span_box(span).size
        for stage in passes
        for span in pass_work(stage).summary.missing().spans()
    )
    if voxels <= SMALL_VOXELS or voxels > MAX_CHEAP_VOXELS:
        return voxels <= SMALL_VOXELS
    plans = pass_plans(pipeline)
    stages = {each.key: each for plan in plans for each in plan.stages if each.compute}
    if sum(each.seconds or 0 for each in stages.values()) > MAX_CHEAP_SECONDS:
        return False
    if all(plan.seconds is not None for plan in plans):
        return True
    has_batches = any(each.max_declared_batch > 1 for each in passes)
    is_plain = not has_batches and not pipeline.bound.parts.has_own_code
    return is_plain and max(plan.read_bytes for plan in plans) <= 2 * MAX_CHEAP_VOXELS
