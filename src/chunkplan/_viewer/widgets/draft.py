"""The steps as the user has them, and how edits reach a view's pipeline."""

from __future__ import annotations

import enum
import functools
import os
import re
import threading
import weakref
from collections.abc import Callable, Hashable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any, NamedTuple, Self

from qtpy.QtCore import QObject, QTimer, Signal

from chunkplan._devices import Padding
from chunkplan._errors import ChunkplanError, InputError, describe
from chunkplan._formats.place import cleaned
from chunkplan._graph.op import Op, ParameterError
from chunkplan._graph.op_stage import tuning
from chunkplan._grid.info import channel_count, spatial_axes
from chunkplan._pipeline import recipe
from chunkplan._pipeline.catalogue import is_path
from chunkplan._pipeline.engine import Engine
from chunkplan._pipeline.open import name_in
from chunkplan._pipeline.pipeline import Inputs, Pipeline
from chunkplan._viewer import layers
from chunkplan._viewer.background import in_background
from chunkplan._viewer.files import file_of
from chunkplan._viewer.inputs import Input, chained, engine_of, input_of
from chunkplan._viewer.napari_private import Layer, Viewer
from chunkplan._viewer.snapshot import Read
from chunkplan._viewer.view import View, checked_to_show, open_view, view_of
from chunkplan._viewer.widgets.auto import (
    USUAL_PERCENTILES,
    Span,
    Traits,
    found_values,
    has_auto,
    on_screen,
    read_values,
    span_of,
)
from chunkplan.ops import SelectChannel
from chunkplan.ops._statistics import Values, with_channels

# --- The steps as the user has them, valid or not, and their history. It knows nothing of Qt.

_MAX_UNDOS = 200

sessions: weakref.WeakKeyDictionary[View, Session] = weakref.WeakKeyDictionary()
"""They last as long as their views, whether or not the widget does."""


class Problem(NamedTuple):
    text: str
    field: str | None = None


@dataclass(frozen=True, eq=False)
class Step:
    cls: type[Op]
    values: Mapping[str, Any]
    op: Op | None
    """None if the values have a `problem`."""
    problem: Problem | None = None
    is_enabled: bool = True
    is_starting: bool = False
    """It is left out until its first values have been found in the data."""
    key: object = field(default_factory=object)
    """Stays the same through edits."""

    @classmethod
    def of(cls, op: Op, is_enabled: bool = True) -> Self:
        return cls(type(op), dict(op), op, is_enabled=is_enabled)

    @classmethod
    def new(cls, op_class: type[Op]) -> Self:
        values = {
            name: (each.examples or [None])[0]
            if each.is_required() or each.default_factory_takes_validated_data
            else each.get_default(call_default_factory=True)
            for name, each in op_class.model_fields.items()
        }
        return cls(op_class, {}, None).with_values(values)

    def with_values(self, changes: Mapping[str, Any]) -> Self:
        values = {**self.values, **changes}
        op = None
        problem = None
        # Values that clash are the fault of the one that has just changed.
        changed = next(iter(changes)) if len(changes) == 1 else None
        try:
            op = self.cls(**{k: v for k, v in values.items() if not self._is_left_out(k, v)})
        except ParameterError as error:
            name = changed if changed in error.problems else next(iter(error.problems))
            problem = Problem(error.problems[name], str(name) if name in values else changed)
            if name in self.cls.op_inputs and values[str(name)] is None:
                problem = problem._replace(text="choose an image")
            elif name in values and values[str(name)] is None:
                problem = problem._replace(text=f"{name} is required")
        except Exception as error:
            problem = Problem(describe(error), changed)
        return replace(self, values=values, op=op, problem=problem, is_starting=False)

    def _is_left_out(self, name: str, value: Any) -> bool:
        has_factory = self.cls.model_fields[name].default_factory is not None
        return value is None and (has_factory or is_path(self.cls, name))


class Layout(NamedTuple):
    """What a pipeline says besides its ops."""

    chunks: int | Sequence[int] | None = None
    padding: Padding = "edge"

    @classmethod
    def of(cls, pipeline: Pipeline) -> Self:
        return cls(pipeline.chunks, pipeline.padding)


@dataclass(frozen=True)
class Draft:
    steps: tuple[Step, ...] = ()
    layout: Layout = field(default_factory=Layout)

    def find(self, key: object) -> Step | None:
        return next((step for step in self.steps if step.key is key), None)

    def replacing(self, new: Step) -> Draft:
        return replace(self, steps=tuple(new if s.key is new.key else s for s in self.steps))

    def moving(self, step: Step, places: int) -> Draft:
        others = [each for each in self.steps if each is not step]
        others.insert(max(self.steps.index(step) + places, 0), step)
        return replace(self, steps=tuple(others))


class Session:
    """The editing of one view."""

    def __init__(self, draft: Draft) -> None:
        self.draft = draft
        self.viewed: object = None
        """The key of the step whose result is on screen. With none such, it is the last."""
        self.tuned: tuple[object, str | None] = (None, None)
        """The key of the step whose values changed last, and the field."""
        self.shown = ops_of(self.active) or []
        """The ops that the view was last given."""
        self.shown_layout = draft.layout
        self.is_applying = False
        """While it is, a change of the view is its own, whichever widget hears of it."""
        self._past: list[Draft] = []
        self._future: list[Draft] = []
        self._gesture: object = None

    @property
    def can_undo(self) -> bool:
        return bool(self._past)

    @property
    def can_redo(self) -> bool:
        return bool(self._future)

    @property
    def is_in_gesture(self) -> bool:
        return self._gesture is not None

    @property
    def active(self) -> list[Step]:
        """The steps whose result is to be on screen."""
        steps = self.draft.steps
        viewed = self.draft.find(self.viewed)
        return _running(steps[: steps.index(viewed) + 1] if viewed else steps)

    def before(self, step: Step) -> list[Step]:
        """The steps that make the input of `step`."""
        return _running(self.draft.steps[: self.draft.steps.index(step)])

    def commit(self, draft: Draft, gesture: object = None) -> None:
        """Changes with equal gestures are undone as one, until `end_gesture`."""
        if gesture is None or gesture != self._gesture:
            self._past = [*self._past[1 - _MAX_UNDOS :], self.draft]
        self._future = []
        self._gesture = gesture
        self.amend(draft)

    def amend(self, draft: Draft) -> None:
        """A change that is undone with the one before it."""
        changed = [
            (new.key, next((k for k, v in new.values.items() if v is not old.values[k]), None))
            for new in draft.steps
            if (old := self.draft.find(new.key)) is not None and old.values is not new.values
        ]
        self.draft = draft
        self.tuned = changed[0] if changed else self.tuned

    def end_gesture(self) -> None:
        self._gesture = None

    def undo(self) -> None:
        self._travel(self._past, self._future)

    def redo(self) -> None:
        self._travel(self._future, self._past)

    def is_in_step_with(self, pipeline: Pipeline) -> bool:
        return are_same(self.shown, pipeline.ops)

    def adopt(self, pipeline: Pipeline) -> None:
        """A script has given the view another pipeline."""
        self.commit(draft_of(pipeline))
        self.shown = list(pipeline.ops)
        self.shown_layout = self.draft.layout

    def _travel(self, origin: list[Draft], other: list[Draft]) -> None:
        if origin:
            other.append(self.draft)
            self.end_gesture()
            self.amend(origin.pop())


def session_of(view: View) -> Session:
    if view not in sessions:
        sessions[view] = Session(draft_of(view.pipeline))
    return sessions[view]


def draft_of(pipeline: Pipeline) -> Draft:
    return Draft(tuple(map(Step.of, pipeline.ops)), Layout.of(pipeline))


def ops_of(steps: Sequence[Step]) -> list[Op] | None:
    """None while a value is not valid."""
    ops = [step.op for step in steps if step.op is not None]
    return ops if len(ops) == len(steps) else None


def are_same(these: Sequence[Op], those: Sequence[Op]) -> bool:
    """By identity, since an op with an array cannot be compared."""
    return list(map(id, these)) == list(map(id, those))


def _running(steps: Iterable[Step]) -> list[Step]:
    return [step for step in steps if step.is_enabled and not step.is_starting]


# --- Chooses when a run of edits reaches the view.

# Long enough to skip most half-typed numbers, short enough to feel live.
_TYPING_MILLISECONDS = 250
# A slider that has come to rest no longer waits for a slow result that it has left behind.
_REST_MILLISECONDS = 400
_POLL_MILLISECONDS = 10


class Pace(enum.Enum):
    NOW = enum.auto()
    TYPED = enum.auto()
    SLID = enum.auto()
    """It waits for the last result to land, or each would be cancelled by the next."""


class Pacer(QObject):
    due = Signal()

    def __init__(self, parent: QObject, has_landed: Callable[[], bool]) -> None:
        super().__init__(parent)
        self._has_landed = has_landed
        self._deadline, self._poll = QTimer(self), QTimer(self)
        self._deadline.timeout.connect(self._fire)
        self._poll.setInterval(_POLL_MILLISECONDS)
        self._poll.timeout.connect(self._fire_if_landed)

    @property
    def is_waiting(self) -> bool:
        return self._deadline.isActive()

    def ask(self, pace: Pace) -> None:
        if pace is Pace.NOW:
            self._fire()
        elif pace is Pace.TYPED:
            self._poll.stop()
            self._deadline.start(_TYPING_MILLISECONDS)
        else:
            self._deadline.start(_REST_MILLISECONDS)
            if not self._poll.isActive():
                self._poll.start()

    def flush(self) -> None:
        if self.is_waiting:
            self._fire()

    def cancel(self) -> None:
        self._deadline.stop()
        self._poll.stop()

    def _fire_if_landed(self) -> None:
        if self._has_landed():
            self._fire()

    def _fire(self) -> None:
        self.cancel()
        self.due.emit()


# --- Read the files of ops, such as a model's weights or a further input, off the GUI thread.


class Loader(QObject):
    def __init__(self, parent: QObject) -> None:
        super().__init__(parent)
        self.pending: object = None

    def load(self, ops: Sequence[Op], inputs: Inputs | None, then: Callable[[], None]) -> None:
        """Only the latest `then` is called. While it runs, what was read is still kept.

        Further inputs are opened into `inputs`, where an edit of their pipeline finds them.
        """
        self.pending = None
        targets = (getattr(op, name) for op in ops for name in op.op_inputs)
        files = [
            each for each in targets if isinstance(each, str | os.PathLike) and not name_in(each)
        ]
        unopened = [each for each in files if inputs and inputs.known(each) is None]
        if not unopened and all(type(op).op_loaded is Op.op_loaded for op in ops):
            then()
            return

        def read() -> list[object]:
            opened = [inputs.open(each) for each in unopened if inputs]
            return [*opened, *(op.op_loaded("cpu") for op in ops)]

        # Making the pipeline meets any error again, and reports it.
        def on_done(kept: object) -> None:
            if self.pending is then:
                self.pending = None
                then()

        self.pending = then
        in_background(self, read, on_done)


# --- Where edited ops go, and which of them is at fault if they do not fit there.


class Outlet:
    """A view, or the layer that will feed one."""

    def __init__(
        self, viewer: Viewer, layer: Layer | None = None, view: View | None = None
    ) -> None:
        self.viewer = viewer
        self.layer = layer
        self.view = view

    @property
    def exists(self) -> bool:
        return self.view is not None or self.layer is not None

    @property
    def engine(self) -> Engine:
        return self.view.pipeline.engine if self.view else engine_of(self.layer)

    def show(self, ops: Sequence[Op], layout: Layout | None) -> None:
        """With no `layout`, the view keeps its own."""
        if self.view is None:
            parent = self._parent
            first = ops if layout is None else ()
            self.view = (
                chained(parent, self.layer, first)
                if parent
                else Input(self.viewer, self.layer, first).view
            )
            self.view.overlay = True
        elif layout is None and (feed := input_of(self.view)) is not None:
            feed.edit(ops)
        elif layout is None:
            self.view.pipeline = self.view.pipeline.with_ops(ops)
        if layout is not None:
            old = self.view.pipeline
            new = Pipeline(old.source, ops, *layout, engine=old.engine)
            self.view.pipeline = new.named(old.name)

    def pipeline_with(self, ops: Sequence[Op]) -> Pipeline:
        """It is not shown."""
        if self.view is not None:
            return self.view.pipeline.with_ops(ops)
        if (parent := self._parent) is None:
            return Pipeline(layers.source_of(self.layer), ops, engine=self.engine)
        source = parent.pipeline
        channel = parent.input_channel(self.layer)
        if channel is not None:
            source = Pipeline(source, [SelectChannel(channel=channel)])
        return Pipeline(source, ops, engine=self.engine)

    def blame(
        self, steps: Sequence[Step], error: ChunkplanError, tuned: tuple[object, str | None]
    ) -> tuple[object, Problem]:
        """The key of the first step that cannot be built, or None if the input is at fault."""
        ops = ops_of(steps) or []
        text = str(error)
        fails = next((count for count in range(len(ops) + 1) if not self._fits(ops[:count])), None)
        if fails == 0 or not steps:
            return None, Problem(text)
        suspect = next((step for step in steps if step.key is tuned[0]), steps[-1])
        step = suspect if fails is None else steps[fails - 1]
        changed = tuned[1] if step.key is tuned[0] else None
        return step.key, Problem(text, _field(step, text, changed))

    @property
    def _parent(self) -> View | None:
        return None if file_of(self.layer) else view_of(self.layer)

    def _fits(self, ops: Sequence[Op]) -> bool:
        try:
            pipeline = checked_to_show(self.pipeline_with(ops))
            if self.view is not None:
                self.view.link.check(pipeline)
        except ChunkplanError:
            return False
        return True


def _field(step: Step, message: str, changed: str | None) -> str | None:
    """The one that the message names, else the one that has just changed."""
    for name in step.values:
        if re.search(rf"'s {re.escape(name)}\b", message):
            return name
    if changed is None and "halo" in message:
        sizes = (k for k, v in step.values.items() if Traits.of(step.cls, k, v).is_size)
        return next(sizes, None)
    return changed


# --- Turns the user's edits into a view's pipeline.

_TUNER_POLL_MILLISECONDS = 1000


class Tuner(QObject):
    changed = Signal()
    """There is something else to show of the steps."""
    applied = Signal()
    """An edit has reached the view, or has been found not to."""
    followed = Signal()
    """The outlet has another view, or none."""

    def __init__(self, parent: QObject, outlet: Outlet) -> None:
        super().__init__(parent)
        self.outlet = outlet
        self.session = Session(Draft())
        self.fault: tuple[object, Problem] | None = None
        """Why the steps could not be built, and the key of the one to blame, if any."""
        self._complaints: dict[object, tuple[object, str]] = {}
        self._names_seen = 0
        self._loader, self._pacer = Loader(self), Pacer(self, self._has_landed)
        self._pacer.due.connect(self._load)
        poll = QTimer(self)
        poll.timeout.connect(self._poll)
        poll.start(_TUNER_POLL_MILLISECONDS)

    @property
    def draft(self) -> Draft:
        return self.session.draft

    @property
    def is_busy(self) -> bool:
        return self._pacer.is_waiting or self._loader.pending is not None

    def follow(self, outlet: Outlet) -> None:
        self.end_gesture()
        if self.outlet.view is not None:
            self.outlet.view.signals.changed.disconnect(self._on_view_changed)
        self.outlet = outlet
        self.fault = None
        self._loader.pending = None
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
            self.fault = None
            self._loader.pending = None
            self.applied.emit()
        else:
            inputs = self.outlet.view.pipeline.inputs if self.outlet.view else None
            self._loader.load(ops, inputs, functools.partial(self._apply, steps, ops))
        self.changed.emit()

    def _is_shown(self, ops: Sequence[Op]) -> bool:
        session = self.session
        if self.outlet.view is None:
            # Even with no op to run: a step may look there for its first values.
            return not self.draft.steps
        return are_same(ops, session.shown) and self.draft.layout == session.shown_layout

    def _apply(self, steps: Sequence[Step], ops: list[Op]) -> None:
        outlet = self.outlet
        session = self.session
        layout = self.draft.layout
        tuned = next((step.op for step in steps if step.key is session.tuned[0]), None)
        self._names_seen = outlet.engine.datasets.changes
        session.is_applying = True
        had_view = outlet.view is not None
        try:
            with tuning(tuned):
                outlet.show(ops, None if layout == session.shown_layout else layout)
        except ChunkplanError as error:
            # The last good pipeline stays.
            self.fault = outlet.blame(steps, error, session.tuned)
        else:
            self.fault = None
            session.shown = ops
            session.shown_layout = layout
        finally:
            session.is_applying = False
        if outlet.view is not None and not had_view:
            sessions[outlet.view] = session
            self._watch_view()
        self.applied.emit()
        self.changed.emit()

    def _watch_view(self) -> None:
        if self.outlet.view is not None:
            self.outlet.view.signals.changed.connect(self._on_view_changed)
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
            self.fault = None
            self._loader.pending = None
        elif self.fault is not None:
            # The input may have been given the units or the axes that were missing.
            self._pacer.ask(Pace.TYPED)
        self.changed.emit()

    def _has_landed(self) -> bool:
        # `done` would wait for the overlay too.
        return self.outlet.view is None or all(p.is_done for p in self.outlet.view.panes.all)

    def _poll(self) -> None:
        if self.fault is not None and self._names_seen != self.outlet.engine.datasets.changes:
            # A further input that did not fit may have been put right.
            self._load()


# --- Measures the inputs of steps in the background.

_METER_POLL_MILLISECONDS = 30


@dataclass(eq=False)
class Reading:
    view: View
    ops: Sequence[Op]
    """They make the input."""
    compute: Callable[[Values], Any]
    on_done: Callable[[Any], None]
    """It gets the result or the exception, on the GUI thread."""
    is_urgent: bool = False
    """Otherwise it waits until the view is done, and so takes nothing from the picture."""
    is_repeatable: bool = False
    """Of the same voxels, it gives the same result."""
    sets_values: bool = False
    """It then needs hidden channels too, and a level that hides no detail."""
    has_started: bool = False
    is_unwanted: threading.Event = field(default_factory=threading.Event)


class Meter(QObject):
    """A reading replaces the one of its name that has not finished."""

    def __init__(self, parent: QObject) -> None:
        super().__init__(parent)
        self.readings: dict[Hashable, Reading] = {}
        self._last: dict[Hashable, tuple[object, Any]] = {}
        """Where each name was last read, and its result."""
        self._poll = QTimer(self)
        self._poll.setInterval(_METER_POLL_MILLISECONDS)
        self._poll.timeout.connect(self._start_those_due)

    def ask(self, name: Hashable, reading: Reading) -> None:
        self.cancel(name)
        self.readings[name] = reading
        self._poll.start()

    def cancel(self, name: Hashable) -> None:
        if (reading := self.readings.pop(name, None)) is not None:
            reading.is_unwanted.set()

    def clear(self) -> None:
        for name in list(self.readings):
            self.cancel(name)
        self._last = {}

    def _start_those_due(self) -> None:
        for name, reading in list(self.readings.items()):
            # In a pause the view may never be done.
            is_paused = reading.view.pipeline.engine.backend.settings.is_paused
            if not reading.has_started and is_paused and reading.is_repeatable:
                self.cancel(name)
            elif not reading.has_started and (reading.is_urgent or is_paused or reading.view.done):
                reading.has_started = True
                last = self._last.get(name) if reading.is_repeatable else None
                finish = functools.partial(self._finish, name, reading)
                in_background(self, functools.partial(_read, reading, last), finish)
        if all(reading.has_started for reading in self.readings.values()):
            self._poll.stop()

    def _finish(self, name: Hashable, reading: Reading, outcome: Any) -> None:
        if self.readings.get(name) is reading:
            del self.readings[name]
            if not isinstance(outcome, Exception):
                self._last[name], outcome = outcome, outcome[1]
            reading.on_done(outcome)


def _read(reading: Reading, last: tuple[object, Any] | None) -> tuple[object, Any]:
    pipeline = reading.view.pipeline
    if not are_same(pipeline.ops, reading.ops):
        pipeline = pipeline.with_ops(reading.ops)
    pipeline = pipeline.frozen()
    read = Read.on([each.screen for each in reading.view.panes.shown])
    level, box = on_screen(pipeline, read.solid.plan() if read else None)
    if reading.sets_values:
        info = pipeline.info(level)
        box = with_channels(box, info, 0, channel_count(info))
    place = (pipeline.node.lineage, level, box)
    if last is not None and last[0] == place:
        return last
    # A slider's span costs no finer level than the view itself does.
    shown = reading.view.pipeline.node
    is_direct = level < shown.num_levels and shown.true_level(level) == level
    any_level = is_direct and not reading.sets_values
    values = read_values(pipeline, level, box, reading.is_unwanted, any_level=any_level)
    return place, reading.compute(values)


# --- Finds what steps need from the data: first values, Auto's values and the spans of sliders.

_VALUES = "values"
_SPAN = "span"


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
        view = self._tuner.outlet.view
        ops = ops_of(self._tuner.session.before(step))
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
        view = tuner.outlet.view
        ops = ops_of(tuner.session.before(step))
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
        is_edit = tuner.draft is not self._draft
        self._draft = tuner.draft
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
        self.spans = {}
        self._draft = self._tuner.draft


# --- Steps to and from recipes. All but `show` reads or writes files, and so may wait.


class Loaded(NamedTuple):
    draft: Draft
    has_source: bool


class Opened(NamedTuple):
    """A recipe as a result of its own."""

    pipeline: Pipeline
    draft: Draft

    def show(self, viewer: Viewer) -> View:
        view = open_view(self.pipeline, viewer)
        sessions[view] = Session(self.draft)
        return view


class Unsaveable(InputError):
    def __init__(self, reasons: dict[Step, str]) -> None:
        super().__init__("Not saved: the marked step cannot be written to a recipe.")
        self.reasons = reasons


def is_recipe(target: object) -> bool:
    return isinstance(target, str) and cleaned(target).lower().endswith(recipe.SUFFIXES)


def load(path: str, bare: Pipeline) -> Loaded | Opened:
    """Its steps, for the source of a pipeline with no ops.

    If it needs another channel of that file, or ops before its steps, it is a further result.
    """
    saved = recipe.read(path)
    if saved.open_source(bare.engine, bare.source) is not bare.source:
        return _opened(saved, path, bare.engine, bare.source)
    steps = tuple(Step.of(*each) for each in saved.steps(bare.engine, bare.source, "chosen"))
    # Chunks for other axes mean nothing here.
    axes = bare.info().axes
    counts = len(axes), len(spatial_axes(axes))
    fits = not isinstance(saved.chunks, tuple) or len(saved.chunks) in counts
    layout = Layout(saved.chunks if fits else None, saved.padding)
    return Loaded(Draft(steps, layout), saved.has_source)


def open_recipe(path: str, engine: Engine) -> Opened:
    if not (saved := recipe.read(path)).has_source:
        raise InputError(f"{Path(path).name} names no source; choose a layer, then press Load")
    return _opened(saved, path, engine, None)


def _opened(saved: recipe.Recipe, path: str, engine: Engine, data: object) -> Opened:
    pipeline = saved.pipeline(engine, data, "chosen")
    pipeline.named(pipeline.name or Path(path).stem)
    running = iter(pipeline.ops)
    if data is None:
        every = saved.steps(engine, pipeline.source, "own")
    else:
        every = saved.steps(engine, data, "chosen")
    steps = [Step.of(next(running) if is_on else op, is_on) for op, is_on in every]
    return Opened(pipeline, Draft(tuple(steps), Layout.of(pipeline)))


def save(path: str, pipeline: Pipeline, draft: Draft) -> str | None:
    """Every step, viewed and enabled or not. Returns why the source was left out, if it was."""
    steps = {step: recipe.Step(step.op, step.is_enabled) for step in draft.steps if step.op}
    why_left_out = recipe.why_source_unsaveable(pipeline)
    try:
        recipe.save(path, pipeline, list(steps.values()), with_source=why_left_out is None)
    except InputError as error:
        reasons = {
            step: why for step, (op, _) in steps.items() if (why := recipe.why_unsaveable(op))
        }
        if reasons:
            raise Unsaveable(reasons) from error
        raise
    return why_left_out
