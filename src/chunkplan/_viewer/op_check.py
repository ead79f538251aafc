"""Watch a view's named inputs and its own ops in the background."""

from __future__ import annotations

import contextlib
import threading
import time
from collections.abc import Callable
from dataclasses import dataclass, field

from qtpy.QtCore import QTimer

from chunkplan._errors import Cancelled, ChunkplanError
from chunkplan._export.seam_check import OVERRIDE, Finding, QuickCheck, has_doubtful_ops
from chunkplan._export.stream import Feed
from chunkplan._grid.box import at
from chunkplan._pipeline.backend import (
    Tier,
)
from chunkplan._pipeline.engine import SCHEME, Datasets, Engine, listeners
from chunkplan._pipeline.pipeline import Pipeline
from chunkplan._viewer.notices import show_info, show_warning
from chunkplan._viewer.panes import Panes
from chunkplan._viewer.target import Target

# --- A view's part in named pipelines: it follows the names that it reads, and may be read by one.


class Link:
    def __init__(self, pipeline: Pipeline, wake: Callable[[], None]) -> None:
        """`wake` is called, from any thread, when `take_news` has some."""
        self.pipeline = pipeline
        self._wake = wake
        self._names: dict[Datasets, str] = {}
        """Under which others read whatever the view shows."""
        self._has_news = False
        listeners.append(self._on_replaced)

    def url_in(self, engine: Engine, title: str) -> str:
        """By its pipeline's own name if it has one, and else by a name like `title`."""
        names = engine.datasets
        if names not in self._names:
            self._names[names] = self._own_name(names) or names.unused(title)
            names.publish(self._names[names], self.pipeline)
        return SCHEME + self._names[names]

    def is_read_as(self, name: str) -> bool:
        return name in self._names.values() or name == self._own_name(self.pipeline.engine.datasets)

    def check(self, pipeline: Pipeline) -> None:
        for names, name in self._names_for(pipeline):
            names.check(name, pipeline)

    def set(self, pipeline: Pipeline) -> None:
        published = self._names_for(pipeline)
        self.pipeline = pipeline
        for names, name in published:
            names.publish(name, pipeline)

    def take_news(self) -> bool:
        """Whether a name that it reads may mean something else since it was last asked."""
        has_news = self._has_news
        self._has_news = False
        return has_news

    def close(self) -> None:
        listeners.remove(self._on_replaced)
        for names in {self.pipeline.engine.datasets, *self._names}:
            names.let_go(self.pipeline)

    def _own_name(self, names: Datasets) -> str | None:
        name = self.pipeline.name
        return name if name and names.get(name) is self.pipeline else None

    def _names_for(self, pipeline: Pipeline) -> list[tuple[Datasets, str]]:
        """An edit of a named pipeline takes its name."""
        names = self.pipeline.engine.datasets
        is_edit = pipeline.name and pipeline.name == self._own_name(names)
        return list({*self._names.items(), *([(names, str(pipeline.name))] if is_edit else ())})

    def _on_replaced(self) -> None:
        if self.pipeline.last_bound.names:
            self._has_news = True
            self._wake()


# --- Watches a view's own ops in the background: for seams, and for values that change under them.

INTERVAL_MILLISECONDS = 500
# Hashing a large network's weights gets at most one part in this many of a core.
_HASHING_SHARE = 50


class OpCheck:
    def __init__(
        self, panes: Panes, link: Link, show: Callable[[Pipeline], None], wake: Callable[[], None]
    ) -> None:
        """`show` puts the link's pipeline on screen as it is now. `wake` tells of `with_seams`."""
        self._panes = panes
        self._link = link
        self._show = show
        self._wake = wake
        self._watch = _Watch(link.pipeline, link.pipeline.frozen())
        self._thread: threading.Thread | None = None
        self._told: set[tuple[str, bool]] = set()
        self._timer = QTimer()
        self._timer.timeout.connect(self._tick)
        self._timer.start(INTERVAL_MILLISECONDS)

    @property
    def with_seams(self) -> list[str]:
        """The names of the ops on screen that leave some."""
        return [each.op for each in self._watch.findings if each.is_fault]

    def follow(self, shown: Pipeline) -> None:
        before = self._watch
        before.is_wanted = False
        self._watch = _Watch(self._link.pipeline, shown, follows_a_change=shown is before.fresh)
        self._timer.start(INTERVAL_MILLISECONDS)

    def close(self) -> None:
        self._watch.is_wanted = False
        # Qt may have gone down before the window has.
        with contextlib.suppress(RuntimeError):
            self._timer.stop()
            self._timer.timeout.disconnect(self._tick)

    def _tick(self) -> None:
        watch = self._watch
        self._tell(watch.findings)
        if self._thread is not None and self._thread.is_alive():
            return
        if (fresh := watch.fresh) is not None:
            self._show(fresh)
            # If it could not be shown, the view has said why.
            watch.fresh = None
            watch.is_followed = False
            return
        live = self._panes.shown[0]
        target = live.screen.target if live.is_done else None
        if target is not None and target.frame.window.pipeline is not watch.shown:
            target = None
        if watch.shown.bound.parts.has_own_code or (
            target and has_doubtful_ops(target.frame.stage)
        ):
            watch.pipeline = self._link.pipeline
            # A daemon, since it may wait for a paused engine while Python exits.
            self._thread = threading.Thread(
                target=watch.look, args=[target], name="chunkplan-op-check", daemon=True
            )
            self._thread.start()
        elif target is not None:
            self._timer.stop()

    def _tell(self, findings: list[Finding]) -> None:
        # Not at each value of a slider: the note on the canvas follows those.
        for each in findings:
            if (each.op, each.is_fault) in self._told:
                continue
            self._told.add((each.op, each.is_fault))
            if each.is_fault:
                show_warning(f"{each.text} {OVERRIDE}")
            else:
                show_info(each.text)
        if len(findings) > self._watch.shown_findings:
            self._watch.shown_findings = len(findings)
            self._wake()


@dataclass
class _Watch:
    """Of one pipeline on screen. It has no Qt, and one thread at a time calls `look`."""

    pipeline: Pipeline
    shown: Pipeline
    """`pipeline`, frozen when it was put on screen."""
    follows_a_change: bool = False
    is_wanted: bool = True
    is_followed: bool = True
    fresh: Pipeline | None = None
    """`pipeline` with the values of now, if those are others."""
    findings: list[Finding] = field(default_factory=list)
    shown_findings: int = 0
    _settled: set[str] = field(default_factory=set)
    _checked: Target | None = None
    _rests_until: float = 0.0

    def look(self, target: Target | None) -> None:
        """`target` is given once it is complete. What fails here fails on screen too."""
        with contextlib.suppress(ChunkplanError):
            if self.is_followed and time.monotonic() >= self._rests_until:
                self._look_for_changes()
            if self.fresh is None and target is not None and target != self._checked:
                self._checked = target
                self._look_for_seams(target)

    def _look_for_changes(self) -> None:
        began = time.thread_time()
        fresh = self.pipeline.fresh()
        self._rests_until = time.monotonic() + (time.thread_time() - began) * _HASHING_SHARE
        if fresh is self.shown:
            return
        if self.follows_a_change and self._changes_itself():
            # Following such an op would never end.
            self.is_followed = False
        else:
            self.fresh = fresh

    def _changes_itself(self) -> bool:
        """Whether computing a voxel changes its key. Twice, since the user might do that once."""
        for _ in range(2):
            before = self.pipeline.fresh()
            voxel = at(tuple(side // 2 for side in before.info().shape))
            feed = Feed(before, 0, voxel, Tier.BACKGROUND, self._check_wanted)
            feed.read(at((0,) * len(voxel.shape)))
            if self.pipeline.fresh() is before:
                return False
        return True

    def _look_for_seams(self, target: Target) -> None:
        frame = target.frame
        check = QuickCheck(frame.backend, Tier.BACKGROUND, self._check_wanted)
        for finding in check.findings(frame.stage, target.box, self._settled):
            # A value that changed between the two chunkings would look like a seam.
            if self.is_followed and self.pipeline.fresh() is not self.shown:
                self._checked = None
                self._settled.clear()
                return
            self.findings = [*self.findings, finding]

    def _check_wanted(self) -> None:
        if not self.is_wanted:
            raise Cancelled
