"""Watch the user's own ops in the background: for seams, and for values that change under them."""

from __future__ import annotations

import contextlib
import threading
import time
from collections.abc import Callable
from dataclasses import dataclass, field

from qtpy.QtCore import QTimer

from chunkplan._errors import Cancelled, ChunkplanError
from chunkplan._export.seam_check import OVERRIDE, Finding, QuickCheck, has_doubtful_ops
from chunkplan._export.stream import wait_for
from chunkplan._grid.box import at
from chunkplan._pipeline.backend import Tier
from chunkplan._pipeline.pipeline import Pipeline
from chunkplan._viewer.frame import Viewport
from chunkplan._viewer.live_layers import LiveLayers
from chunkplan._viewer.notices import show_info, show_warning

INTERVAL_MILLISECONDS = 500
# Hashing a large network's weights takes at most this share of one core.
_MAX_HASHING_SHARE = 0.02


class OpCheck:
    """Runs a `_Check` of a view's pipeline now and then, and acts on what it finds."""

    def __init__(
        self,
        pipeline: Pipeline,
        live_layers: LiveLayers,
        on_change: Callable[[Pipeline], None],
        on_seams: Callable[[], None],
    ) -> None:
        """`on_change` gets the pipeline with its ops' present values, when those are others."""
        self.ops_with_seams: list[str] = []
        self._live_layers = live_layers
        self._on_change = on_change
        self._on_seams = on_seams
        self._check = _Check(pipeline, pipeline.frozen(), is_after_a_change=False)
        self._thread: threading.Thread | None = None
        self._told: set[tuple[str, bool]] = set()
        self._timer = QTimer()
        self._timer.timeout.connect(self._tick)
        self._timer.start(INTERVAL_MILLISECONDS)

    def follow(self, pipeline: Pipeline, shown: Pipeline) -> None:
        """Check `pipeline` from now on. `shown` is its frozen copy on screen."""
        self._check.is_wanted = False
        self._check = _Check(pipeline, shown, is_after_a_change=shown is self._check.fresh)
        self.ops_with_seams = []
        self._timer.start(INTERVAL_MILLISECONDS)

    def close(self) -> None:
        self._check.is_wanted = False
        # Qt may have gone down before the window has.
        with contextlib.suppress(RuntimeError):
            self._timer.stop()
            self._timer.timeout.disconnect(self._tick)

    def _tick(self) -> None:
        check = self._check
        is_running = self._thread is not None and self._thread.is_alive()
        self._tell(check.findings)
        if is_running:
            return
        if check.fresh is not None:
            self._on_change(check.fresh)
            # If it could not be shown, the view has said why, and this check is still its own.
            check.fresh = None
            check.follows_values = False
            return
        live = self._live_layers.shown[0]
        viewport = live.screen.viewport if live.is_done else None
        if viewport is not None and viewport.frame.pipeline is not check.shown:
            viewport = None
        has_own_code = check.shown.bound.parts.has_own_code
        if has_own_code or (viewport and has_doubtful_ops(viewport.frame.stage)):
            # It is a daemon, since it may wait for a paused engine while Python exits.
            self._thread = threading.Thread(
                target=check.run, args=[viewport], name="chunkplan-op-check", daemon=True
            )
            self._thread.start()
        elif viewport is not None:
            self._timer.stop()

    def _tell(self, findings: list[Finding]) -> None:
        # An op gets one notification, whatever its sliders do. The note on the canvas follows them.
        for each in findings:
            if (each.op, each.is_fault) in self._told:
                continue
            self._told.add((each.op, each.is_fault))
            if each.is_fault:
                show_warning(f"{each.text} {OVERRIDE}")
            else:
                show_info(each.text)
        if (names := [each.op for each in findings if each.is_fault]) != self.ops_with_seams:
            self.ops_with_seams = names
            self._on_seams()


@dataclass
class _Check:
    """The check of one pipeline on screen. It has no Qt, and one thread at a time calls `run`."""

    pipeline: Pipeline
    shown: Pipeline
    is_after_a_change: bool
    """Whether it is on screen because the check before found other values."""
    is_wanted: bool = True
    follows_values: bool = True
    fresh: Pipeline | None = None
    """`pipeline` with its present values, if those differ from `shown`."""
    findings: list[Finding] = field(default_factory=list)
    _settled: set[str] = field(default_factory=set)
    _checked: Viewport | None = None
    _rests_until: float = 0.0

    def run(self, viewport: Viewport | None) -> None:
        """Look for changed values, and for seams in a complete `viewport`."""
        # What fails here fails on screen too.
        with contextlib.suppress(ChunkplanError):
            if self.follows_values and time.monotonic() >= self._rests_until:
                self._look_for_changes()
            if self.fresh is None and viewport is not None and viewport != self._checked:
                self._checked = viewport
                self._look_for_seams(viewport)

    def _look_for_changes(self) -> None:
        began = time.thread_time()
        fresh = self.pipeline.fresh()
        self._rests_until = time.monotonic() + (time.thread_time() - began) / _MAX_HASHING_SHARE
        if fresh is self.shown:
            return
        if self.is_after_a_change and self._changes_itself():
            # Following such an op would never end.
            self.follows_values = False
        else:
            self.fresh = fresh

    def _changes_itself(self) -> bool:
        """Return whether computing a voxel changes the key twice. Once might be the user."""
        for _ in range(2):
            before = self.pipeline.fresh()
            voxel = at(tuple(side // 2 for side in before.info().shape))
            stage, _ = before.stage_for(0, voxel, provisional=True)
            request = before.engine.backend.read(stage, voxel, tier=Tier.BACKGROUND)
            wait_for(request, self._raise_if_unwanted)
            if self.pipeline.fresh() is before:
                return False
        return True

    def _look_for_seams(self, viewport: Viewport) -> None:
        check = QuickCheck(viewport.frame.backend, Tier.BACKGROUND, self._raise_if_unwanted)
        for finding in check.findings(viewport.frame.stage, viewport.box, self._settled):
            # A value that changed between the two chunkings would look like a seam.
            if self.follows_values and self.pipeline.fresh() is not self.shown:
                self._checked = None
                self._settled.clear()
                return
            self.findings = [*self.findings, finding]

    def _raise_if_unwanted(self) -> None:
        if not self.is_wanted:
            raise Cancelled
