"""Finds what steps need from the data: first values, Auto's values and the spans of sliders."""

from __future__ import annotations

import functools
from dataclasses import replace
from typing import Any

from qtpy.QtCore import QObject, Signal

from chunkplan._errors import InputError, describe
from chunkplan._viewer.widgets.editor.auto import USUAL_PERCENTILES, found_values, span_of
from chunkplan._viewer.widgets.editor.draft import Step, are_same, ops_of
from chunkplan._viewer.widgets.editor.meter import Meter, Reading
from chunkplan._viewer.widgets.editor.scales import Span
from chunkplan._viewer.widgets.editor.traits import Traits
from chunkplan._viewer.widgets.editor.tuner import Tuner

_VALUES, _SPAN = "values", "span"


class Finder(QObject):
    changed = Signal()

    def __init__(self, tuner: Tuner) -> None:
        super().__init__(tuner)
        self._tuner, self._meter = tuner, Meter(self)
        self.spans: dict[object, Span] = {}
        self._draft = tuner.draft
        tuner.followed.connect(self._forget)
        tuner.applied.connect(self._catch_up)

    @property
    def is_busy(self) -> bool:
        return bool(self._meter.readings)

    def is_finding(self, step: Step) -> bool:
        return (step.key, _VALUES) in self._meter.readings

    def find_values(self, step: Step, percentiles: Any = USUAL_PERCENTILES) -> None:
        view, ops = self._tuner.outlet.view, ops_of(self._tuner.session.before(step))
        self._tuner.complain(step, "")
        if view is None or ops is None:
            self._on_values(step, InputError("put right the steps before it first"))
            return
        compute = functools.partial(found_values, step.cls, step.values, percentiles=percentiles)
        on_done = functools.partial(self._on_values, step)
        reading = Reading(
            view, ops, compute, on_done, is_urgent=not step.is_starting, sets_values=True
        )
        self._meter.ask((step.key, _VALUES), reading)
        self.changed.emit()

    def find_span(self, step: Step) -> None:
        """Only for a step on screen, whose input has to be computed anyway."""
        tuner = self._tuner
        view, ops = tuner.outlet.view, ops_of(tuner.session.before(step))
        if view is None or ops is None or step not in tuner.session.active:
            return
        under_way = self._meter.readings.get((step.key, _SPAN))
        if under_way is not None and are_same(under_way.ops, ops):
            return
        if any(Traits.of(step.cls, k, v).is_intensity for k, v in step.values.items()):
            on_done = functools.partial(self._on_span, step.key)
            self._meter.ask(
                (step.key, _SPAN), Reading(view, ops, span_of, on_done, is_repeatable=True)
            )

    def _catch_up(self) -> None:
        tuner = self._tuner
        for step in self._draft.steps:
            now = tuner.draft.find(step.key)
            reading = self._meter.readings.get((step.key, _VALUES))
            if now is None or (reading is not None and not self._still_holds(reading, step, now)):
                self._meter.cancel((step.key, _VALUES))
                self._meter.cancel((step.key, _SPAN))
        # A view that is only looked at computes nothing for its sliders.
        is_edit, self._draft = tuner.draft is not self._draft, tuner.draft
        for step in tuner.draft.steps:
            if step.is_starting:
                if self._can_start(step):
                    self.find_values(step)
            elif is_edit and not tuner.session.is_in_gesture:
                self.find_span(step)

    def _can_start(self, step: Step) -> bool:
        tuner = self._tuner
        is_sound = tuner.fault is None and ops_of(tuner.session.before(step)) is not None
        return is_sound and tuner.outlet.view is not None and not self.is_finding(step)

    def _still_holds(self, reading: Reading, then: Step, now: Step) -> bool:
        ops = ops_of(self._tuner.session.before(now))
        return then.values is now.values and ops is not None and are_same(ops, reading.ops)

    def _on_values(self, then: Step, outcome: Any) -> None:
        tuner = self._tuner
        if (step := tuner.draft.find(then.key)) is None or step.values is not then.values:
            pass
        elif isinstance(outcome, Exception):
            tuner.complain(step, f"Auto: {describe(outcome)}")
            if step.is_starting:
                tuner.amend(replace(step, is_starting=False))
        else:
            new = step.with_values(outcome)
            if step.is_starting:
                tuner.amend(new)
            else:
                tuner.commit(tuner.draft.replacing(new))
            tuner.complain(new, outcome.note and f"Auto: {outcome.note}")
        self.changed.emit()

    def _on_span(self, key: object, outcome: Any) -> None:
        # With no values to go by, the slider keeps the span that it has.
        if isinstance(outcome, Span) and outcome.low < outcome.high:
            self.spans[key] = outcome
            self.changed.emit()

    def _forget(self) -> None:
        self._meter.clear()
        self.spans, self._draft = {}, self._tuner.draft
