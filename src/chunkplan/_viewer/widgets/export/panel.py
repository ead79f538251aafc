"""The Export tab: what to write and where, its plan, and the exports of this window."""

from __future__ import annotations

from dataclasses import replace

import numpy as np
from qtpy.QtCore import QTimer
from qtpy.QtGui import QHideEvent, QShowEvent
from qtpy.QtWidgets import QVBoxLayout, QWidget

from chunkplan._errors import ChunkplanError
from chunkplan._export.values import Options
from chunkplan._pipeline.pipeline import Pipeline
from chunkplan._viewer.export.destination import default_name, labels_folder
from chunkplan._viewer.export.order import Order, calibration_of, pipeline_from
from chunkplan._viewer.export.task import Task, tasks_in
from chunkplan._viewer.layers import outline_of
from chunkplan._viewer.napari_private import Layer, Viewer
from chunkplan._viewer.view import View, view_of
from chunkplan._viewer.widgets.export.destination_form import DestinationForm
from chunkplan._viewer.widgets.export.plan_card import PlanCard
from chunkplan._viewer.widgets.export.planner import Planner
from chunkplan._viewer.widgets.export.region_form import RegionForm
from chunkplan._viewer.widgets.export.task_card import TaskCard
from chunkplan._viewer.widgets.parts import ElidedLabel, column_in

_POLL_MILLISECONDS = 200
_WELCOME = "Open an image, and choose it or its result under Layer."
_PLANNING = "Working out the plan…"


class ExportPanel(QWidget):
    def __init__(self, viewer: Viewer) -> None:
        super().__init__()
        self.cards: dict[Task, TaskCard] = {}
        self._viewer, self._planner, self._poll = viewer, Planner(self), QTimer(self)
        self._view: View | None = None
        self._layer: Layer | None = None
        self._pipeline: Pipeline | None = None
        self._seen: object = None
        self._under_way: list[Task] = []
        self.title, self.plan = ElidedLabel(bold=True, keeps_end=True), PlanCard()
        self.destination, self.region = DestinationForm(), RegionForm()
        self._task_column = QVBoxLayout()
        column = column_in(self, spacing=4)
        # What changes in height comes after the button, which so stays under the pointer.
        self._form = (self.title, self.destination, self.region, self.plan.start_button)
        for widget in self._form:
            column.addWidget(widget)
        column.addLayout(self._task_column)
        column.addWidget(self.plan)
        column.addStretch()
        self.destination.changed.connect(self._replan)
        self.region.changed.connect(self._replan)
        self._planner.changed.connect(self._show_plan)
        self.plan.start_button.clicked.connect(self._on_start)
        self._poll.timeout.connect(self._catch_up)

    def set_subject(self, view: View | None, layer: Layer | None) -> None:
        """The result, or with none the chosen layer."""
        self._view, self._layer = view, layer
        if self._poll.isActive():
            self._catch_up()

    def showEvent(self, event: QShowEvent | None) -> None:
        self._poll.start(_POLL_MILLISECONDS)
        self._catch_up()

    def hideEvent(self, event: QHideEvent | None) -> None:
        self._poll.stop()
        self._planner.plan(None)
        self._pipeline = self._seen = None

    @property
    def _shown(self) -> list[Layer]:
        """The layers of what is to be exported."""
        if self._view is None:
            return [self._layer] if self._layer in self._viewer.layers else []
        return [each.layer for each in self._view._panes.whole] if self._view.layers else []

    def _catch_up(self) -> None:
        tasks = tasks_in(self._viewer)
        self._show_tasks(tasks)
        under_way, self._under_way = self._under_way, [t for t in tasks if t.outcome is None]
        seen, self._seen = self._seen, [_state_of(each) for each in self._shown]
        if seen != self._seen:
            self._follow(self._view, next(iter(self._shown), None))
        elif under_way != self._under_way:
            self._replan()
        elif self._planner.order is not None and self._planner.outcome is None:
            self._show_plan()

    def _show_tasks(self, tasks: list[Task]) -> None:
        for task in set(self.cards) - set(tasks):
            self.cards[task].hide()
            self.cards.pop(task).deleteLater()
        for task in tasks:
            if task not in self.cards:
                self.cards[task] = TaskCard(task)
                self._task_column.insertWidget(0, self.cards[task])
            self.cards[task].refresh()

    def _follow(self, view: View | None, layer: Layer | None) -> None:
        self._pipeline = None
        self._planner.plan(None)
        try:
            if layer is None:
                self.plan.tell(_WELCOME)
            else:
                self._pipeline = pipeline_from(layer) if view is None else view._pipeline
        except ChunkplanError as error:
            self.plan.refuse(error)
        for widget in self._form:
            widget.setVisible(self._pipeline is not None)
        if (pipeline := self._pipeline) is not None and layer is not None:
            title = layer.name if view is None else view._panes.title(pipeline)
            self.title.setText(f"Export {title}")
            self.destination.suggest(default_name(title, is_copy=not pipeline.ops), pipeline._root)
            self.region.set_pipeline(pipeline, view or view_of(layer))
            is_image = pipeline.info().kind == "image"
            self.destination.offer_labels(None if is_image else labels_folder(pipeline._root))
            self._replan()

    def _replan(self) -> None:
        self._planner.plan(None)
        if (pipeline := self._pipeline) is None or not self._shown:
            return
        try:
            path, region = self.destination.path, self.region.region
            calibration = calibration_of(self._shown, pipeline)
        except ChunkplanError as error:
            self.plan.refuse(error)
            return
        if any(task.order.path == path for task in self._under_way):
            self.plan.tell("")
            return
        if not self.destination.is_looking:
            options = Options(
                region.level,
                region.at_level(pipeline),
                False,
                self.destination.version,
                verify_chunks=None if self.destination.checks_seams.isChecked() else 0,
            )
            self._planner.plan(Order(pipeline, path, replace(options, calibration=calibration)))
        self._show_plan()

    def _show_plan(self) -> None:
        order, outcome = self._planner.order, self._planner.outcome
        if order is None or outcome is None:
            is_paused = order is not None and order.pipeline.engine._driver.is_paused
            self.plan.tell("Paused, in the Plan tab." if is_paused else _PLANNING)
        elif isinstance(outcome, Exception):
            self.plan.refuse(outcome)
        else:
            self.plan.offer(order, outcome)

    def _on_start(self) -> None:
        # The layer may have changed since the last poll, which drops its plan.
        self._catch_up()
        if (order := self._planner.order) is None or self._planner.outcome is None:
            return
        if self._view is None:
            # The plan's chunks are held, and the layer may have been painted since.
            order = replace(order, pipeline=pipeline_from(self._layer))
        Task(order, self._viewer)
        self._catch_up()


def _state_of(layer: Layer) -> object:
    """Another whenever an export of it would be."""
    matrices = (layer.rotate, layer.shear, layer.affine.affine_matrix)
    numbers = [np.ravel(each).tolist() for each in (layer.scale, layer.translate, *matrices)]
    calibration = (numbers, layer.units, layer.axis_labels)
    return layer, layer.name, id(layer.data), outline_of(layer), calibration
