"""Turn the edits of the Pipeline tab into a view's pipeline, and sample the inputs of its steps.

An edit is committed to the draft at once. After any delay, `Controller._load` reads what files the
ops need, off the GUI thread, and `Controller._apply` gives the view its new pipeline.
"""

from __future__ import annotations

import contextlib
import enum
import functools
import os
import re
import threading
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import napari.layers
from qtpy.QtCore import QObject, QTimer, Signal

from chunkplan._errors import ChunkplanError, InputError, describe
from chunkplan._graph.kernel_op import left_to_data
from chunkplan._graph.op import Op
from chunkplan._graph.op_node import tuning
from chunkplan._graph.sample import Finding
from chunkplan._grid.info import channel_count
from chunkplan._pipeline.binding import name_in
from chunkplan._pipeline.engine import Engine
from chunkplan._pipeline.pipeline import Pipeline
from chunkplan._pipeline.reducer import findings_of
from chunkplan._viewer import layers
from chunkplan._viewer.background import in_background
from chunkplan._viewer.files import file_of
from chunkplan._viewer.inputs import LayerInput, chained, engine_of, input_of, url_of
from chunkplan._viewer.napari_private import Layer, Viewer
from chunkplan._viewer.snapshot import StageBoxes
from chunkplan._viewer.view import View, checked_to_show, view_of
from chunkplan._viewer.widgets import auto
from chunkplan._viewer.widgets.auto import Amount, Parameter, ValueRange
from chunkplan._viewer.widgets.draft import (
    Draft,
    EditState,
    Problem,
    Step,
    are_same,
    edit_states,
    ops_of,
)
from chunkplan._viewer.widgets.parts import debouncer
from chunkplan.ops import SelectChannel
from chunkplan.ops._statistics import with_channels

# Long enough to skip most half-typed numbers, short enough to feel live.
_TYPING_MILLISECONDS = 250
# A slider that has come to rest no longer waits for a slow result that it has left behind.
_REST_MILLISECONDS = 400
_DRAG_POLL_MILLISECONDS = 10
_SAMPLE_POLL_MILLISECONDS = 30
_FOUND_POLL_MILLISECONDS = 100
_RETRY_MILLISECONDS = 1000


class EditKind(enum.Enum):
    """How an edit was made, which decides how soon the view gets it."""

    CLICK = "at once"
    TYPING = "after a pause"
    DRAG = "once the last result is on screen, or each would be cancelled by the next"


class Controller(QObject):
    """Edits the pipeline of `view`. With no view, the first step makes one that reads `layer`."""

    changed = Signal()
    """There is something else to show of the steps."""
    view_changed = Signal()

    def __init__(self, parent: QObject, viewer: Viewer) -> None:
        super().__init__(parent)
        self.viewer = viewer
        self.layer: Layer | None = None
        self.view: View | None = None
        self.state = EditState(Draft())
        self.fault: Problem | None = None
        """Why valid steps make no pipeline. With no `step_key`, the input is at fault."""
        self.sampler = Sampler(self)
        self.found = FoundNumbers(self)
        self._warnings: dict[object, tuple[object, str]] = {}
        """By a step's key, the values that a warning is about, and its text."""
        self._dataset_changes = 0
        self._file_task: object = None
        """The reading of files that is under way. An earlier one's outcome is ignored."""
        self._delay = debouncer(self, _TYPING_MILLISECONDS, self._load)
        self._drag_poll = QTimer(self)
        self._drag_poll.timeout.connect(self._load_if_view_is_done)
        retry = QTimer(self)
        retry.timeout.connect(self._retry)
        retry.start(_RETRY_MILLISECONDS)

    @property
    def draft(self) -> Draft:
        return self.state.draft

    @property
    def has_input(self) -> bool:
        return self.view is not None or self.layer is not None

    @property
    def is_busy(self) -> bool:
        return self._delay.isActive() or self._file_task is not None or bool(self.sampler.tasks)

    def follow(self, layer: Layer | None, view: View | None) -> None:
        """Edit another view, or a new result of a layer."""
        self.end_gesture()
        if self.view is not None:
            self.view.signals.changed.disconnect(self._on_view_changed)
        self.layer = layer
        self.view = view
        self.fault = None
        self._file_task = None
        self._warnings = {}
        if view is None:
            self.state = EditState(Draft())
        else:
            self.state = edit_states.get(view) or EditState(Draft.of(view.pipeline))
        self._watch_view()
        self._on_view_changed()
        # What did not fit when the view was left is marked again.
        self._load()

    def commit(self, draft: Draft, kind: EditKind = EditKind.CLICK, gesture: object = None) -> None:
        self.state.commit(draft, gesture)
        if kind is EditKind.CLICK:
            self._load()
        elif kind is EditKind.TYPING:
            self._drag_poll.stop()
            self._delay.start(_TYPING_MILLISECONDS)
        else:
            self._delay.start(_REST_MILLISECONDS)
            if not self._drag_poll.isActive():
                self._drag_poll.start(_DRAG_POLL_MILLISECONDS)

    def amend(self, step: Step) -> None:
        self.state.amend(self.draft.replacing(step))
        self._load()

    def end_gesture(self) -> None:
        """End a drag or a run of typing, and apply any edit that is waiting."""
        self.state.gesture = None
        if self._delay.isActive():
            self._load()

    def undo(self) -> None:
        self.state.undo()
        self._load()

    def redo(self) -> None:
        self.state.redo()
        self._load()

    def add(self, cls: type[Op]) -> None:
        step = replace(Step.new(cls), is_starting=auto.has_auto(cls))
        self.state.viewed_key = None
        self.commit(replace(self.draft, steps=(*self.draft.steps, step)))

    def toggle_viewed(self, step: Step) -> None:
        """Show the result after a step, or the last result if that step's is shown already."""
        self.state.viewed_key = None if step.key is self.state.viewed_key else step.key
        self._load()

    def set_value(self, step: Step, name: str, value: Any, kind: EditKind) -> None:
        """Set a parameter. A layer becomes a URL that follows it."""
        try:
            if isinstance(value, napari.layers.Layer):
                value = url_of(value, self.viewer, self._engine)
        except ChunkplanError as error:
            self.warn(step, str(error))
        else:
            gesture = None if kind is EditKind.CLICK else (step.key, name)
            self.commit(self.draft.replacing(step.with_values({name: value})), kind, gesture)

    def switch_unit(self, step: Step, name: str) -> None:
        """Give a size in voxels as a length, or the reverse."""
        value = step.values[name]
        ops = self.draft.ops_before(step)
        if ops is None or (amount := Amount.of(value)) is None:
            return
        try:
            # An earlier step may have made the voxels larger.
            info = self.pipeline_with(ops).info()
            per_plane = step.values.get("per_plane") is True
            value = amount.converted(info, Parameter(step.cls, name, value), per_plane=per_plane)
        except ChunkplanError as error:
            self.warn(step, str(error))
        else:
            self.set_value(step, name, value, EditKind.CLICK)

    def warn(self, step: Step, text: str) -> None:
        """Show a text on a step's card until its values change. The step still runs."""
        self._warnings[step.key] = (step.values, text)
        self.changed.emit()

    def warning_for(self, step: Step) -> str:
        values, text = self._warnings.get(step.key, (None, ""))
        return text if values is step.values else ""

    def pipeline_with(self, ops: Sequence[Op]) -> Pipeline:
        """Return a pipeline of the same input with other ops, without showing it."""
        if self.view is not None:
            return self.view.pipeline.with_ops(ops)
        if (upstream := self._upstream) is None:
            return Pipeline(layers.source_of(self.layer), ops, engine=self._engine)
        source = upstream.pipeline
        if (channel := upstream.input_channel(self.layer)) is not None:
            source = Pipeline(source, [SelectChannel(channel=channel)])
        return Pipeline(source, ops, engine=self._engine)

    @property
    def _engine(self) -> Engine:
        return self.view.pipeline.engine if self.view else engine_of(self.layer)

    @property
    def _upstream(self) -> View | None:
        """The view whose result is the input layer, if it is a result."""
        return None if file_of(self.layer) else view_of(self.layer)

    def _load_if_view_is_done(self) -> None:
        # `View.done` would wait for the overlay too.
        if self.view is None or all(each.is_done for each in self.view.live_layers.all):
            self._load()

    def _retry(self) -> None:
        # A further input that did not fit may have been put right.
        if self.fault is not None and self._dataset_changes != self._engine.datasets.changes:
            self._load()

    def _load(self) -> None:
        """Apply the draft, once any weights and further inputs have been read in the background."""
        self._delay.stop()
        self._drag_poll.stop()
        self._file_task = None
        steps = self.state.active_steps
        if (ops := ops_of(steps)) is None or self._is_shown(ops):
            self.fault = None
            self.sampler.catch_up()
            self.changed.emit()
            return
        inputs = self.view.pipeline.inputs if self.view else None
        targets = (getattr(op, name) for op in ops for name in op.op_inputs)
        paths = [t for t in targets if isinstance(t, str | os.PathLike) and not name_in(t)]
        unopened = [path for path in paths if inputs and inputs.known(path) is None]
        if not unopened and all(type(op).op_loaded is Op.op_loaded for op in ops):
            self._apply(steps, ops)
            return

        def read() -> list[object]:
            opened = [inputs.open(path) for path in unopened if inputs]
            return [*opened, *(op.op_loaded("cpu") for op in ops)]

        # The outcome keeps what was read alive. Making the pipeline meets any error again.
        def on_done(outcome: object) -> None:
            if self._file_task is read:
                self._file_task = None
                self._apply(steps, ops)

        self._file_task = read
        in_background(self, read, on_done)
        self.changed.emit()

    def _is_shown(self, ops: Sequence[Op]) -> bool:
        if self.view is None:
            # A step needs a view even before it runs, to find its first values in.
            return not self.draft.steps
        layout = (self.draft.chunks, self.draft.padding)
        return are_same(ops, self.state.shown_ops) and layout == self.state.shown_layout

    def _apply(self, steps: Sequence[Step], ops: list[Op]) -> None:
        """Show the ops, or else keep the last good pipeline and set `fault`."""
        state = self.state
        had_view = self.view is not None
        self._dataset_changes = self._engine.datasets.changes
        state.is_applying = True
        try:
            with tuning(next((step.op for step in steps if step.key is state.tuned_key), None)):
                self._show(ops)
            self.fault = None
        except ChunkplanError as error:
            self.fault = self._locate(str(error), steps, ops)
        finally:
            state.is_applying = False
        if self.view is not None and not had_view:
            self._watch_view()
        self.sampler.catch_up()
        self.changed.emit()

    def _show(self, ops: list[Op]) -> None:
        layout = (self.draft.chunks, self.draft.padding)
        has_new_layout = layout != self.state.shown_layout
        if self.view is None:
            first = [] if has_new_layout else ops
            if (upstream := self._upstream) is None:
                self.view = LayerInput(self.viewer, self.layer, first).view
            else:
                self.view = chained(upstream, self.layer, first)
            self.view.overlay = True
        elif not has_new_layout and (feed := input_of(self.view)) is not None:
            feed.edit(ops)
        elif not has_new_layout:
            self.view.pipeline = self.view.pipeline.with_ops(ops)
        if has_new_layout:
            old = self.view.pipeline
            new = Pipeline(old.source, ops, *layout, engine=old.engine)
            self.view.pipeline = new.named(old.name)
        self.state.shown_ops = ops
        self.state.shown_layout = layout

    def _locate(self, message: str, steps: Sequence[Step], ops: Sequence[Op]) -> Problem:
        """Put an error down to the first step that cannot be built, and to one of its fields."""
        failing = next((n for n in range(len(ops) + 1) if not self._can_show(ops[:n])), None)
        if failing == 0 or not steps:
            return Problem(message)
        tuned = next((step for step in steps if step.key is self.state.tuned_key), None)
        step = (tuned or steps[-1]) if failing is None else steps[failing - 1]
        suspects = [name for name in step.values if re.search(rf"'s {re.escape(name)}\b", message)]
        if step is tuned and self.state.tuned_field:
            suspects.append(self.state.tuned_field)
        if "halo" in message:
            suspects += [k for k, v in step.values.items() if Parameter(step.cls, k, v).is_size]
        return Problem(message, next(iter(suspects), None), step.key)

    def _can_show(self, ops: Sequence[Op]) -> bool:
        try:
            pipeline = checked_to_show(self.pipeline_with(ops))
            if self.view is not None:
                self.view.link.check(pipeline)
        except ChunkplanError:
            return False
        return True

    def _watch_view(self) -> None:
        if self.view is not None:
            edit_states[self.view] = self.state
            self.view.signals.changed.connect(self._on_view_changed)
        self.sampler.reset()
        self.view_changed.emit()

    def _on_view_changed(self) -> None:
        if self.view is None or self.state.is_applying:
            return
        if not self.view.layers:
            self._delay.stop()
            self.follow(self.layer, None)
            return
        if not are_same(self.state.shown_ops, self.view.pipeline.ops):
            self.state.adopt(self.view.pipeline)
            self.fault = None
            self._file_task = None
        elif self.fault is not None:
            # The input may have been given the units or the axes that were missing.
            self._drag_poll.stop()
            self._delay.start(_TYPING_MILLISECONDS)
        self.changed.emit()


class FoundNumbers(QObject):
    """Learns the numbers that the view's passes find for "otsu" and percentiles. It starts none."""

    def __init__(self, controller: Controller) -> None:
        super().__init__(controller)
        self._controller = controller
        self._outcomes: dict[Finding, Mapping[str, Any] | Exception | None] = {}
        """None while the numbers are being worked out."""
        self._findings: dict[int, Finding] = {}
        """Those of the view's pipeline, by the id of their op."""
        self._poll = QTimer(self)
        self._poll.timeout.connect(self._collect)
        controller.changed.connect(self._follow_view)

    def of(self, step: Step) -> Mapping[str, Any] | Exception:
        """Return a step's numbers by field, why it has none, or text on what they wait for."""
        if (finding := self._findings.get(id(step.op))) is None:
            return {}
        if (outcome := self._outcomes.get(finding)) is not None:
            return outcome
        text = "Provisional until the objects are counted" if finding.awaits_census else "Sampling…"
        return dict.fromkeys(left_to_data(finding.op), text)

    def _follow_view(self) -> None:
        self._findings = {}
        if (view := self._controller.view) is not None:
            # If the ops no longer suit their input, the view says so.
            with contextlib.suppress(ChunkplanError):
                findings = findings_of(view.shown).items()
                self._findings = {id(view.shown.ops[at]): each for at, each in findings}
        self._outcomes = {k: v for k, v in self._outcomes.items() if k in self._findings.values()}
        self._collect()

    def _collect(self) -> None:
        self._poll.stop()
        for finding in set(self._findings.values()).difference(self._outcomes):
            if finding.stage.is_pending:
                self._poll.start(_FOUND_POLL_MILLISECONDS)
            else:
                self._outcomes[finding] = None
                in_background(self, finding.numbers, functools.partial(self._on_done, finding))

    def _on_done(self, finding: Finding, outcome: Any) -> None:
        self._outcomes[finding] = outcome
        self._controller.changed.emit()


@dataclass(eq=False)
class _SampleTask:
    """One reading of a step's input under the view, for Auto or for the range of its sliders."""

    view: View
    step: Step
    ops_before: Sequence[Op]
    is_auto: bool
    percentiles: Any = None
    has_started: bool = False
    cancelled: threading.Event = field(default_factory=threading.Event)
    voxels: object = None
    """What identifies the voxels that it read, once it has run."""

    def run(self, last_range: tuple[object, ValueRange] | None) -> Any:
        """Return Auto's values, or the range. That is the last one if the voxels are the same."""
        pipeline = self.view.pipeline
        if not are_same(pipeline.ops, self.ops_before):
            pipeline = pipeline.with_ops(self.ops_before)
        pipeline = pipeline.frozen()
        read = StageBoxes.on_screens([each.screen for each in self.view.live_layers.shown])
        level, box = auto.on_screen(pipeline, read.solid.plan() if read else None)
        if self.is_auto:
            # Hidden channels need values too.
            info = pipeline.info(level)
            box = with_channels(box, info, 0, channel_count(info))
            values = auto.read_values(pipeline, level, box, self.cancelled)
            return auto.auto_values(self.step.cls, self.step.values, values, self.percentiles)
        self.voxels = (pipeline.node.lineage, level, box)
        if last_range is not None and last_range[0] == self.voxels:
            return last_range[1]
        # A slider's range costs no finer level than the view itself does.
        shown = self.view.pipeline.node
        is_direct = level < shown.num_levels and shown.true_level(level) == level
        values = auto.read_values(pipeline, level, box, self.cancelled, any_level=is_direct)
        return auto.range_of(values)


class Sampler(QObject):
    """Reads the inputs of steps in the background, for Auto and for the ranges of sliders."""

    def __init__(self, controller: Controller) -> None:
        super().__init__(controller)
        self.tasks: dict[tuple[object, bool], _SampleTask] = {}
        """The unfinished tasks, by their step's key and `is_auto`."""
        self.ranges: dict[object, ValueRange] = {}
        """The range of each step's input, by the step's key."""
        self._controller = controller
        self._last_ranges: dict[object, tuple[object, ValueRange]] = {}
        self._draft = controller.draft
        self._poll = QTimer(self)
        self._poll.timeout.connect(self._start_tasks)

    def is_auto_running(self, step: Step) -> bool:
        return (step.key, True) in self.tasks

    def start_auto(self, step: Step, percentiles: Any = auto.DEFAULT_PERCENTILES) -> None:
        view = self._controller.view
        ops = self._controller.draft.ops_before(step)
        if view is None or ops is None:
            self._on_auto_done(step, InputError("put right the steps before it first"))
        else:
            self._submit(_SampleTask(view, step, ops, is_auto=True, percentiles=percentiles))
            self._controller.warn(step, "")

    def measure_range(self, step: Step) -> None:
        """Measure a step's input if the step is on screen, so that its input is computed anyway."""
        view = self._controller.view
        ops = self._controller.draft.ops_before(step)
        if view is None or ops is None or step not in self._controller.state.active_steps:
            return
        under_way = self.tasks.get((step.key, False))
        if under_way is not None and are_same(under_way.ops_before, ops):
            return
        if any(Parameter(step.cls, k, v).is_intensity for k, v in step.values.items()):
            self._submit(_SampleTask(view, step, ops, is_auto=False))

    def catch_up(self) -> None:
        """Cancel the tasks that an edit has outdated, and start those that it calls for."""
        controller = self._controller
        draft = controller.draft
        for task in list(self.tasks.values()):
            step = draft.find(task.step.key)
            ops = draft.ops_before(task.step)
            has_same_input = ops is not None and are_same(ops, task.ops_before)
            is_current = step is not None and step.values is task.step.values and has_same_input
            if step is None or (task.is_auto and not is_current):
                self._cancel(task)
        # A view that is only looked at computes nothing for its sliders.
        is_edit = draft is not self._draft
        self._draft = draft
        can_start = controller.fault is None and controller.view is not None
        for step in draft.steps:
            if not step.is_starting:
                if is_edit and controller.state.gesture is None:
                    self.measure_range(step)
            elif can_start and not (self.is_auto_running(step) or draft.ops_before(step) is None):
                self.start_auto(step)

    def reset(self) -> None:
        for task in list(self.tasks.values()):
            self._cancel(task)
        self.ranges = {}
        self._last_ranges = {}
        self._draft = self._controller.draft

    def _submit(self, task: _SampleTask) -> None:
        self._cancel(task)
        self.tasks[task.step.key, task.is_auto] = task
        self._poll.start(_SAMPLE_POLL_MILLISECONDS)

    def _cancel(self, task: _SampleTask) -> None:
        """Cancel the unfinished task of the same step and kind, if there is one."""
        if (unfinished := self.tasks.pop((task.step.key, task.is_auto), None)) is not None:
            unfinished.cancelled.set()

    def _start_tasks(self) -> None:
        """Start a click on Auto at once. The rest wait, so as to take nothing from the picture."""
        for task in [each for each in self.tasks.values() if not each.has_started]:
            # In a pause the view may never be done.
            is_paused = task.view.pipeline.engine.backend.settings.is_paused
            if is_paused and not task.is_auto:
                self._cancel(task)
            elif is_paused or (task.is_auto and not task.step.is_starting) or task.view.done:
                task.has_started = True
                run = functools.partial(task.run, self._last_ranges.get(task.step.key))
                in_background(self, run, functools.partial(self._on_done, task))
        if all(task.has_started for task in self.tasks.values()):
            self._poll.stop()

    def _on_done(self, task: _SampleTask, outcome: Any) -> None:
        if task.cancelled.is_set():
            return
        del self.tasks[task.step.key, task.is_auto]
        if task.is_auto:
            self._on_auto_done(task.step, outcome)
        elif isinstance(outcome, ValueRange):
            self._last_ranges[task.step.key] = (task.voxels, outcome)
            # With no values to go by, the slider keeps the range that it has.
            if outcome.low < outcome.high:
                self.ranges[task.step.key] = outcome
        self._controller.changed.emit()

    def _on_auto_done(self, asked: Step, outcome: Any) -> None:
        controller = self._controller
        step = controller.draft.find(asked.key)
        if step is None or step.values is not asked.values:
            return
        if isinstance(outcome, Exception):
            controller.warn(step, f"Auto: {describe(outcome)}")
            if step.is_starting:
                controller.amend(replace(step, is_starting=False))
            return
        values, note = outcome
        new = step.with_values(values)
        if step.is_starting:
            controller.amend(new)
        else:
            controller.commit(controller.draft.replacing(new))
        controller.warn(new, note and f"Auto: {note}")
