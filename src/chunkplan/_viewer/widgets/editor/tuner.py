"""Turns the user's edits into a view's pipeline."""

from __future__ import annotations

import functools
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

from qtpy.QtCore import QObject, QTimer, Signal

from chunkplan._errors import ChunkplanError
from chunkplan._graph.group import tuning
from chunkplan._graph.op import Op
from chunkplan._viewer.widgets.editor.auto import has_auto
from chunkplan._viewer.widgets.editor.draft import (
    Draft,
    Problem,
    Session,
    Step,
    are_same,
    ops_of,
    session_of,
    sessions,
)
from chunkplan._viewer.widgets.editor.loader import Loader
from chunkplan._viewer.widgets.editor.outlet import Outlet
from chunkplan._viewer.widgets.editor.pacer import Pace, Pacer

_POLL_MILLISECONDS = 1000


class Tuner(QObject):
    changed = Signal()
    """There is something else to show of the steps."""
    applied = Signal()
    """An edit has reached the view, or has been found not to."""
    followed = Signal()
    """The outlet has another view, or none."""

    def __init__(self, parent: QObject, outlet: Outlet) -> None:
        super().__init__(parent)
        self.outlet, self.session = outlet, Session(Draft())
        self.fault: tuple[object, Problem] | None = None
        """Why the steps could not be built, and the key of the one to blame, if any."""
        self._complaints: dict[object, tuple[object, str]] = {}
        self._names_seen = 0
        self._loader, self._pacer = Loader(self), Pacer(self, self._has_landed)
        self._pacer.due.connect(self._load)
        poll = QTimer(self)
        poll.timeout.connect(self._poll)
        poll.start(_POLL_MILLISECONDS)

    @property
    def draft(self) -> Draft:
        return self.session.draft

    @property
    def is_busy(self) -> bool:
        return self._pacer.is_waiting or self._loader.pending is not None

    def follow(self, outlet: Outlet) -> None:
        self.end_gesture()
        if self.outlet.view is not None:
            self.outlet.view._signals.changed.disconnect(self._on_view_changed)
        self.outlet, self.fault, self._loader.pending = outlet, None, None
        self._complaints = {}
        self.session = Session(Draft()) if outlet.view is None else session_of(outlet.view)
        self._watch_view()
        if outlet.view is not None:
            self._on_view_changed()
        # What did not fit when the view was left is marked again.
        self._pacer.ask(Pace.NOW)

    def commit(self, draft: Draft, pace: Pace = Pace.NOW, gesture: object = None) -> None:
        self.session.commit(draft, gesture)
        self._pacer.ask(pace)

    def amend(self, step: Step) -> None:
        self.session.amend(self.draft.replacing(step))
        self._pacer.ask(Pace.NOW)

    def add(self, cls: type[Op]) -> None:
        step = replace(Step.new(cls), is_starting=has_auto(cls))
        self.session.viewed = None
        self.commit(replace(self.draft, steps=(*self.draft.steps, step)))

    def remove(self, step: Step) -> None:
        self.commit(replace(self.draft, steps=tuple(s for s in self.draft.steps if s is not step)))

    def set_value(self, step: Step, name: str, value: Any, pace: Pace) -> None:
        gesture = None if pace is Pace.NOW else (step.key, name)
        self.commit(self.draft.replacing(step.with_values({name: value})), pace, gesture)

    def end_gesture(self) -> None:
        self.session.end_gesture()
        self._pacer.flush()

    def view_after(self, step: Step | None) -> None:
        self.session.viewed = step and step.key
        self._pacer.ask(Pace.NOW)

    def complain(self, step: Step, text: str) -> None:
        """It shows on the step's card until its values change."""
        self._complaints[step.key] = step.values, text
        self.changed.emit()

    def complaint_about(self, step: Step) -> str:
        values, text = self._complaints.get(step.key, (None, ""))
        return text if values is step.values else ""

    def undo(self) -> None:
        self.session.undo()
        self._pacer.ask(Pace.NOW)

    def redo(self) -> None:
        self.session.redo()
        self._pacer.ask(Pace.NOW)

    def _load(self) -> None:
        steps = self.session.active
        if (ops := ops_of(steps)) is None or self._is_shown(ops):
            self.fault, self._loader.pending = None, None
            self.applied.emit()
        else:
            inputs = self.outlet.view.pipeline._inputs if self.outlet.view else None
            self._loader.load(ops, inputs, functools.partial(self._apply, steps, ops))
        self.changed.emit()

    def _is_shown(self, ops: Sequence[Op]) -> bool:
        session = self.session
        if self.outlet.view is None:
            # Even with no op to run: a step may look there for its first values.
            return not self.draft.steps
        return are_same(ops, session.shown) and self.draft.layout == session.shown_layout

    def _apply(self, steps: Sequence[Step], ops: list[Op]) -> None:
        outlet, session, layout = self.outlet, self.session, self.draft.layout
        tuned = next((step.op for step in steps if step.key is session.tuned[0]), None)
        self._names_seen, session.is_applying = outlet.engine._datasets.changes, True
        had_view = outlet.view is not None
        try:
            with tuning(tuned):
                outlet.show(ops, None if layout == session.shown_layout else layout)
        except ChunkplanError as error:
            # The last good pipeline stays.
            self.fault = outlet.blame(steps, error, session.tuned)
        else:
            self.fault, session.shown, session.shown_layout = None, ops, layout
        finally:
            session.is_applying = False
        if outlet.view is not None and not had_view:
            sessions[outlet.view] = session
            self._watch_view()
        self.applied.emit()
        self.changed.emit()

    def _watch_view(self) -> None:
        if self.outlet.view is not None:
            self.outlet.view._signals.changed.connect(self._on_view_changed)
        self.followed.emit()

    def _on_view_changed(self) -> None:
        if (view := self.outlet.view) is None or self.session.is_applying:
            return
        if not view.layers:
            self._pacer.cancel()
            self.follow(Outlet(self.outlet.viewer, self.outlet.layer))
            return
        if not self.session.is_in_step_with(view.pipeline):
            self.session.adopt(view.pipeline)
            self.fault, self._loader.pending = None, None
        elif self.fault is not None:
            # The input may have been given the units or the axes that were missing.
            self._pacer.ask(Pace.TYPED)
        self.changed.emit()

    def _has_landed(self) -> bool:
        # `done` would wait for the overlay too.
        return self.outlet.view is None or all(p.is_done for p in self.outlet.view._panes.all)

    def _poll(self) -> None:
        if self.fault is not None and self._names_seen != self.outlet.engine._datasets.changes:
            # A further input that did not fit may have been put right.
            self._load()
