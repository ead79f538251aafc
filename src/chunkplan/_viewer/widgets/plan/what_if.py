"""Choose a region and a level, see what it would cost, and compute it or see it in 3D."""

from __future__ import annotations

from dataclasses import replace

from qtpy.QtCore import Signal
from qtpy.QtWidgets import QProgressBar, QPushButton

from chunkplan._errors import ChunkplanError
from chunkplan._graph.plan import Plan
from chunkplan._grid import Box
from chunkplan._viewer.region import Region, Run
from chunkplan._viewer.survey import Survey
from chunkplan._viewer.view import View
from chunkplan._viewer.widgets.manners import combo_box
from chunkplan._viewer.widgets.parts import (
    Card,
    button,
    changing_label,
    error_label,
    plain_label,
    row,
    show_message,
)
from chunkplan._viewer.widgets.plan.pointer import Pointer
from chunkplan._viewer.widgets.region_controls import (
    NOTHING_THERE,
    BoxEditor,
    box_in_view,
    list_levels,
)
from chunkplan._wording import count_text, duration_text, size_text

_PROGRESS_STEPS = 1000


class WhatIf(Card):
    region_chosen = Signal()

    def __init__(self, pointer: Pointer) -> None:
        super().__init__()
        self._pointer = pointer
        self._view: View | None = None
        self._listed: object = None
        self.draw_button = button("Draw a box", "Drag over the image, in 2D", is_checkable=True)
        self.view_button = button("In view", "Start from what is on screen")
        self.whole_button = button("Whole", "The whole volume")
        self.done_button = button("Close", "Go back to the plan of what is on screen")
        self.box, self.level = BoxEditor(), combo_box("The level to plan, compute or show")
        self.cost, self.outcome = changing_label(wraps=True), changing_label(wraps=True)
        self.compute_button = button("Compute", "In the background, into the cache")
        self.close_up_button = button(
            "Show in 3D", "Render just this box, at this level", is_checkable=True
        )
        self.progress, self.cancel_button = QProgressBar(), QPushButton("Cancel")
        self.error = error_label()
        self._lay_out()
        self.draw_button.toggled.connect(pointer.set_drawing)
        pointer.boxed.connect(self._on_boxed)
        self.view_button.clicked.connect(self._take_view)
        self.whole_button.clicked.connect(self._take_whole)
        self.done_button.clicked.connect(self._on_done)
        self.box.edited.connect(self._take)
        self.level.activated.connect(self._on_level)
        self.compute_button.clicked.connect(self._on_compute)
        self.cancel_button.clicked.connect(self._on_cancel)
        self.close_up_button.clicked.connect(self._on_close_up)

    def set_view(self, view: View | None) -> None:
        self._view = view
        self.draw_button.setChecked(False)
        show_message(self.error, "")
        self.refresh()

    def refresh(self) -> None:
        view = self._view
        region, run = (view._inspector.wish.region, view._inspector.run) if view else (None, None)
        is_running = run is not None and run.is_under_way
        for widget in (self.done_button, self.box, self.level, self.cost, self.close_up_button):
            widget.setVisible(region is not None)
        self.compute_button.setVisible(region is not None and not is_running)
        self.cancel_button.setVisible(is_running)
        self.progress.setVisible(is_running)
        # Another region would end the run.
        for widget in (self.box, self.level, self.view_button, self.whole_button, self.done_button):
            widget.setEnabled(not is_running)
        is_flat = view is not None and len(view._live.axes) == 2
        self.draw_button.setEnabled(is_flat and not is_running)
        if not self.draw_button.isEnabled():
            self.draw_button.setChecked(False)
        show_message(self.outcome, "" if run is None else _outcome(run))
        if run is not None:
            self.progress.setValue(_PROGRESS_STEPS * run.finished // run.total)
        if view is None or region is None:
            return
        self.close_up_button.setChecked(view._close_up.is_on)
        self._show_region(view, region)
        survey = view._inspector.survey
        if survey is not None and survey.plan is not None and survey.wish.region == region:
            self.cost.setText(_cost(survey.plan, survey))

    def _lay_out(self) -> None:
        self.progress.setRange(0, _PROGRESS_STEPS)
        heading = row(plain_label("What if", bold=True), self.done_button)
        heading.setStretch(0, 1)
        self.body.addLayout(heading)
        self.body.addLayout(row(self.draw_button, self.view_button, self.whole_button))
        for widget in (self.box, self.level, self.cost):
            self.body.addWidget(widget)
        self.body.addLayout(row(self.compute_button, self.cancel_button, self.close_up_button))
        for report in (self.progress, self.outcome, self.error):
            self.body.addWidget(report)

    def _show_region(self, view: View, region: Region) -> None:
        pipeline = view._pipeline
        # What is being typed stays.
        if (listed := (region, pipeline.info(), pipeline.num_levels)) != self._listed:
            self._listed = listed
            self.box.set_box(region.box, pipeline.info())
            list_levels(self.level, pipeline, region)

    def _take(self, box: Box) -> None:
        if (view := self._view) is not None:
            old = view._inspector.wish.region
            self._ask(view, Region(box, 0 if old is None else old.level))

    def _ask(self, view: View, region: Region | None) -> None:
        show_message(self.error, "")
        view._inspector.look(region=region, selected=None)
        if region is not None:
            view.overlay = True
        if region is None:
            view._close_up.end()
        elif view._close_up.is_on:
            self._on_close_up(True)
        self.refresh()
        if region is not None:
            self.region_chosen.emit()

    def _take_whole(self) -> None:
        if self._view is not None:
            shape = self._view._pipeline.info().shape
            self._take(Box([0] * len(shape), shape))

    def _take_view(self) -> None:
        self._on_boxed({})

    def _on_boxed(self, bounds: dict[int, tuple[float, float]]) -> None:
        self.draw_button.setChecked(False)
        if (view := self._view) is None:
            return
        if (box := box_in_view(view, bounds)) is None:
            show_message(self.error, NOTHING_THERE)
        else:
            self._take(box)

    def _on_level(self, level: int) -> None:
        if self._view is not None and (region := self._view._inspector.wish.region) is not None:
            self._ask(self._view, replace(region, level=level))

    def _on_done(self) -> None:
        if self._view is not None:
            self._ask(self._view, None)

    def _on_compute(self) -> None:
        if self._view is not None:
            self._view._inspector.start_run()
            self.refresh()

    def _on_cancel(self) -> None:
        if self._view is not None:
            self._view._inspector.stop_run("cancelled")
            self.refresh()

    def _on_close_up(self, is_wanted: bool) -> None:
        if (view := self._view) is None or (region := view._inspector.wish.region) is None:
            return
        try:
            show_message(self.error, "")
            view._close_up.show(view._pipeline, region) if is_wanted else view._close_up.end()
        except ChunkplanError as error:
            show_message(self.error, str(error))
        self.refresh()


def _cost(plan: Plan, survey: Survey) -> str:
    output = plan.stages[-1]
    if not output.compute:
        return f"All held: {count_text(len(output.asked), 'chunk')}."
    at_least = "at least " * bool(plan.stops)
    takes = "The time is not known yet."
    if plan.seconds is not None:
        takes = f"Takes {at_least or 'about '}{duration_text(plan.seconds)}."
    text = (
        f"{len(output.compute):,} of {count_text(len(output.asked), 'chunk')} to compute "
        f"({size_text(output.compute_bytes)}), reading {at_least}{size_text(plan.read_bytes)}. "
        f"{takes}"
    )
    if output.compute_bytes > survey.engine.budget_bytes:
        text += (
            f" The budget is {size_text(survey.engine.budget_bytes)}, so only a part stays held."
        )
    return text


def _outcome(run: Run) -> str:
    text = f"{run.finished - run.failed:,} of {count_text(run.total, 'chunk')} done"
    if run.failed:
        text += f"; {run.failed:,} failed: {run.error}"
    return text if run.stopped is None else f"{text}; stopped: {run.stopped}"
