"""The Export tab: what to write and where, its plan, and the exports of this window."""

from __future__ import annotations

import functools
import html
from dataclasses import replace
from pathlib import Path

import numpy as np
from napari.utils.history import get_save_history
from qtpy.QtCore import QObject, Qt, QTimer, Signal
from qtpy.QtGui import QHideEvent, QShowEvent
from qtpy.QtWidgets import (
    QCheckBox,
    QFormLayout,
    QLineEdit,
    QProgressBar,
    QPushButton,
    QVBoxLayout,
    QWidget,
)

from chunkplan._errors import Cancelled, ChunkplanError, Occupied, describe
from chunkplan._export.job import Export
from chunkplan._export.options import Options, Outline
from chunkplan._files import names_tiff
from chunkplan._graph.source import Source
from chunkplan._grid import Box, Shape
from chunkplan._pipeline.pipeline import Pipeline
from chunkplan._viewer.background import in_background
from chunkplan._viewer.export import (
    STEPS,
    TIFF_ENDING,
    ZARR_ENDING,
    Order,
    Task,
    calibration_of,
    checked_path,
    default_name,
    folder_beside,
    in_two_lines,
    labels_folder,
    pipeline_from,
    tasks_in,
    with_ending,
)
from chunkplan._viewer.layers import outline_of
from chunkplan._viewer.napari_private import Layer, Viewer
from chunkplan._viewer.reader import show_target
from chunkplan._viewer.snapshot import Region
from chunkplan._viewer.view import View, view_of
from chunkplan._viewer.widgets.parts import (
    Card,
    ElidedLabel,
    ask_for_folder,
    button,
    changing_label,
    column_in,
    combo_box,
    error_label,
    row,
    show_message,
    tip,
)
from chunkplan._viewer.widgets.what_if import NOTHING_THERE, BoxEditor, box_in_view, list_levels

# --- The name, the folder and the format of an export.

_FORMATS = ("OME-Zarr 0.5", "OME-Zarr 0.4, for older readers", "OME-TIFF")
_OLD_ZARR = 1
_TIFF = 2


class DestinationForm(Card):
    changed = Signal()

    def __init__(self) -> None:
        super().__init__()
        self.is_looking = False
        """For a folder to suggest."""
        self._source: Source | None = None
        self._suggested_name = self._suggested_folder = ""
        self.name = QLineEdit()
        self.folder = QLineEdit()
        self.format = combo_box()
        self.browse_button = button("Browse", "Choose the folder to put it in")
        self.format.addItems(_FORMATS)
        self.checks_seams = QCheckBox("Check for seams")
        self.checks_seams.setToolTip("Try functions, op classes and models under two chunkings")
        self.checks_seams.setChecked(True)
        self.as_labels = QCheckBox("Into the image, as labels")
        self.as_labels.setToolTip("The OME-Zarr image then opens with them. It is not changed")
        self._labels_folder: Path | None = None
        self._form = form = QFormLayout()
        form.setVerticalSpacing(2)
        form.addRow("Name", self.name)
        form.addRow("Folder", row(self.folder, self.browse_button))
        form.addRow("Format", self.format)
        form.addRow("", self.as_labels)
        form.addRow("", self.checks_seams)
        self.body.addLayout(form)
        self.name.textEdited.connect(self._on_edit)
        self.name.textChanged.connect(self._on_renamed)
        self.folder.textEdited.connect(self._on_edit)
        self.folder.textChanged.connect(self.folder.setToolTip)
        self.format.activated.connect(self._on_format)
        self.as_labels.toggled.connect(self._on_labels)
        self.checks_seams.toggled.connect(self._on_edit)
        self.browse_button.clicked.connect(self._browse)

    @property
    def path(self) -> Path:
        folder = str(self._labels_folder) if self.as_labels.isChecked() else self.folder.text()
        return checked_path(folder, self.name.text(), ending=self._ending)

    @property
    def version(self) -> str:
        """Of OME-Zarr."""
        return "0.4" if self.format.currentIndex() == _OLD_ZARR else "0.5"

    @property
    def _ending(self) -> str:
        if self.as_labels.isChecked():
            return ""
        return TIFF_ENDING if self.format.currentIndex() == _TIFF else ZARR_ENDING

    def suggest(self, name: str, source: Source) -> None:
        """A typed name is kept until another is suggested, and a chosen folder for good."""
        if name != self._suggested_name:
            self._suggested_name = name
            self.name.setText(with_ending(name, self._ending))
            self.name.setCursorPosition(0)
        if source is not self._source and self.folder.text() == self._suggested_folder:
            self._source = source
            self.is_looking = True
            find = functools.partial(folder_beside, source)
            in_background(self, find, functools.partial(self._on_found, source))

    def offer_labels(self, folder: Path | None) -> None:
        """`folder` is for the labels of the result's image, if it can have any."""
        self._labels_folder = folder
        self._form.setRowVisible(self.as_labels, folder is not None)
        if folder is None:
            self.as_labels.setChecked(False)

    def _on_labels(self, is_checked: bool) -> None:
        for widget in (self.folder, self.browse_button, self.format):
            widget.setEnabled(not is_checked)
        self._on_format()

    def _on_found(self, source: Source, folder: Path | Exception | None) -> None:
        if source is not self._source:
            return
        self.is_looking = False
        if self.folder.text() == self._suggested_folder:
            is_found = isinstance(folder, Path)
            self._suggested_folder = str(folder) if is_found else get_save_history()[0]
            self.folder.setText(self._suggested_folder)
        self.changed.emit()

    def _on_edit(self) -> None:
        self.changed.emit()

    def _on_format(self) -> None:
        self.name.setText(with_ending(self.name.text().strip(), self._ending))
        self.changed.emit()

    def _on_renamed(self, name: str) -> None:
        """The format follows the name's ending."""
        self.name.setToolTip(tip(name, "A name with no ending gets that of the format"))
        if self._ending and with_ending(name := name.strip(), self._ending) != name:
            self.format.setCurrentIndex(_TIFF if names_tiff(name) else 0)

    def _browse(self) -> None:
        ask_for_folder(self, "Export into", self.folder.text(), self._on_chosen)

    def _on_chosen(self, chosen: str) -> None:
        """To choose an earlier export is to resume or to replace it."""
        folder = Path(chosen)
        name = folder.name.removesuffix(".partial")
        if name.endswith(".zarr") or (name != folder.name and names_tiff(name)):
            self.name.setText(name)
            folder = folder.parent
        self.folder.setText(str(folder))
        self.changed.emit()


# --- The box and the level of an export.


class RegionForm(Card):
    changed = Signal()

    def __init__(self) -> None:
        super().__init__()
        self.region = Region(Box((), ()))
        self._pipeline: Pipeline | None = None
        self._view: View | None = None
        self._shape: Shape = ()
        self.whole_button = button("Whole", "The whole volume")
        self.view_button = button("In view", "What is on screen now, as deep as it is wide")
        self.what_if_button = button("What-if box", "The box and the level of the Plan tab")
        self.box = BoxEditor()
        self.error = error_label()
        self.level = combo_box("The ops are applied to this level")
        self.body.addLayout(row(self.whole_button, self.view_button, self.what_if_button))
        for widget in (self.box, self.level, self.error):
            self.body.addWidget(widget)
        self.whole_button.clicked.connect(self._take_whole)
        self.view_button.clicked.connect(self._take_view)
        self.what_if_button.clicked.connect(self._take_what_if)
        self.box.edited.connect(self._take)
        self.level.activated.connect(self._on_level)

    def set_pipeline(self, pipeline: Pipeline, view: View | None) -> None:
        """The region stays for as long as it fits."""
        shape = pipeline.info().shape
        if shape != self._shape or self.region.level >= pipeline.num_levels:
            self.region = Region(Box([0] * len(shape), shape))
        self._pipeline = pipeline
        self._view = view
        self._shape = shape
        self.view_button.setEnabled(view is not None)
        self.what_if_button.setEnabled(bool(view and view.inspector.plan_options.region))
        self._show()

    def _show(self) -> None:
        show_message(self.error, "")
        if self._pipeline is not None:
            self.box.set_box(self.region.box, self._pipeline.info())
            list_levels(self.level, self._pipeline, self.region)

    def _choose(self, region: Region) -> None:
        self.region = region
        self._show()
        self.changed.emit()

    def _take(self, box: Box) -> None:
        self._choose(replace(self.region, box=box))

    def _take_whole(self) -> None:
        self._take(Box([0] * len(self._shape), self._shape))

    def _take_view(self) -> None:
        if self._view is not None and (box := box_in_view(self._view, {})) is not None:
            self._take(box)
        else:
            show_message(self.error, NOTHING_THERE)

    def _take_what_if(self) -> None:
        if (
            self._view is not None
            and (region := self._view.inspector.plan_options.region) is not None
        ):
            self._choose(region)

    def _on_level(self, level: int) -> None:
        self._choose(replace(self.region, level=level))


# --- What an export would do, and the button that starts it.

_IN_THE_WAY = "There is already an export of this name. Choose another name, or replace it."
# It reads on both of napari's themes.
_AMBER = "#c8860a"


class PlanCard(Card):
    """The tab gives `start_button` its place."""

    def __init__(self) -> None:
        super().__init__()
        self.note, self.rows, self.warnings = (changing_label(wraps=True) for _ in range(3))
        self.error = error_label()
        self.start_button = QPushButton("Export")
        self.rows.setTextFormat(Qt.TextFormat.RichText)
        self.warnings.setStyleSheet(f"color: {_AMBER};")
        for widget in (self.note, self.error, self.warnings, self.rows):
            self.body.addWidget(widget)

    def tell(self, note: str) -> None:
        """With nothing to start. With no note either, the card is hidden."""
        for label in (self.rows, self.warnings, self.error):
            show_message(label, "")
        show_message(self.note, note)
        self.start_button.setText("Export")
        self.start_button.setEnabled(False)
        self.setVisible(bool(note))

    def refuse(self, error: Exception) -> None:
        self.tell("")
        show_message(self.error, describe(error))
        self.show()

    def offer(self, order: Order, outline: Outline) -> None:
        self.tell("")
        cells = (
            f"<tr><td style='white-space: nowrap'>{html.escape(label)}&nbsp;&nbsp;</td>"
            f"<td>{html.escape(text)}</td></tr>"
            for label, text in outline.rows
        )
        self.rows.setText(f"<table>{''.join(cells)}</table>")
        self.rows.show()
        replaces = order.options.overwrite
        warnings = outline.warnings or [_IN_THE_WAY] * replaces
        show_message(self.warnings, "\n".join(warnings))
        verb = "Resume" if outline.is_resumed else "Export"
        self.start_button.setText("Replace" if replaces else verb)
        self.start_button.setEnabled(True)
        self.show()


# --- Work out what an export would do, off the GUI thread, once the user's choices have settled.

_SETTLE_MILLISECONDS = 250


class Planner(QObject):
    changed = Signal()

    def __init__(self, parent: QObject) -> None:
        super().__init__(parent)
        self.order: Order | None = None
        """It overwrites only if something is in its way."""
        self.outcome: Outline | Exception | None = None
        """For the order, and never for an earlier one."""
        self._export: Export | None = None
        self._settled = QTimer(self)
        self._settled.setSingleShot(True)
        self._settled.setInterval(_SETTLE_MILLISECONDS)
        self._settled.timeout.connect(self._start)

    def plan(self, order: Order | None) -> None:
        if self._export is not None:
            self._export.cancel()
        self.order = order
        self.outcome = None
        self._export = None
        self._settled.stop() if order is None else self._settled.start()

    def _start(self) -> None:
        if self.order is None:
            return
        try:
            self._export = export = self.order.export()
        except Exception as error:
            self._on_done(self._export, error)
        else:
            in_background(self, export.outline, functools.partial(self._on_done, export))

    def _on_done(self, export: Export | None, outcome: Outline | Exception) -> None:
        if export is not self._export or self.order is None:
            return
        self._export = None
        if isinstance(outcome, Occupied) and not self.order.options.overwrite:
            self.order = self.order.replacing()
            self._start()
        else:
            self.outcome = outcome
            self.changed.emit()


# --- One export, under way or ended.


class TaskCard(Card):
    def __init__(self, task: Task) -> None:
        super().__init__()
        self.task = task
        self.title = ElidedLabel(bold=True, keeps_end=True)
        self.done = ElidedLabel()
        self.pace = ElidedLabel()
        self.bar = QProgressBar()
        self.note = changing_label(wraps=True)
        self.error = error_label()
        self.cancel_button = button("Cancel", "What is written is kept, to be resumed")
        self.open_button = button("Open result", "Add it to the viewer")
        self._problem = ""
        self.bar.setRange(0, STEPS)
        self.note.hide()
        heading = row(self.title, self.cancel_button, self.open_button)
        heading.setStretch(0, 1)
        self.body.addLayout(heading)
        for widget in (self.bar, self.done, self.pace, self.note, self.error):
            self.body.addWidget(widget)
        self.cancel_button.clicked.connect(self._on_cancel)
        self.open_button.clicked.connect(self._on_open)

    def refresh(self) -> None:
        task = self.task
        outcome = self.task.outcome
        progress = self.task.progress
        for widget in (self.bar, self.done, self.pace, self.cancel_button):
            widget.setVisible(outcome is None)
        self.cancel_button.setEnabled(not task.is_stopping)
        self.open_button.setVisible(isinstance(outcome, Path))
        done, pace = in_two_lines(progress)
        if task.is_stopping:
            pace = "Stopping…"
        elif task.order.pipeline.engine.backend.settings.is_paused:
            pace = "Paused, in the Plan tab"
        self.title.setText(task.order.path.name)
        self.done.setText(done)
        self.pace.setText(pace)
        self.bar.setValue(int(STEPS * progress.share))
        has_failed = isinstance(outcome, Exception) and not isinstance(outcome, Cancelled)
        ending = "Finished." if isinstance(outcome, Path) else "Cancelled."
        show_message(self.note, "" if outcome is None or has_failed else ending)
        show_message(self.error, task.summary if has_failed else self._problem)

    def _on_cancel(self) -> None:
        self.task.cancel()
        self.refresh()

    def _on_open(self) -> None:
        self._problem = ""
        try:
            show_target(str(self.task.outcome), self.task.viewer)
        except ChunkplanError as error:
            self._problem = str(error)


# --- The Export tab: what to write and where, its plan, and the exports of this window.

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
        self.title = ElidedLabel(bold=True, keeps_end=True)
        self.plan = PlanCard()
        self.destination = DestinationForm()
        self.region = RegionForm()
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
        self._view = view
        self._layer = layer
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
        return [each.layer for each in self._view.panes.whole] if self._view.layers else []

    def _catch_up(self) -> None:
        tasks = tasks_in(self._viewer)
        self._show_tasks(tasks)
        under_way = self._under_way
        self._under_way = [t for t in tasks if t.outcome is None]
        seen = self._seen
        self._seen = [_state_of(each) for each in self._shown]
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
                self._pipeline = pipeline_from(layer) if view is None else view.shown
        except ChunkplanError as error:
            self.plan.refuse(error)
        for widget in self._form:
            widget.setVisible(self._pipeline is not None)
        if (pipeline := self._pipeline) is not None and layer is not None:
            title = layer.name if view is None else view.panes.title(pipeline)
            self.title.setText(f"Export {title}")
            self.destination.suggest(default_name(title, is_copy=not pipeline.ops), pipeline.root)
            self.region.set_pipeline(pipeline, view or view_of(layer))
            is_image = pipeline.info().kind == "image"
            self.destination.offer_labels(None if is_image else labels_folder(pipeline.root))
            self._replan()

    def _replan(self) -> None:
        self._planner.plan(None)
        if (pipeline := self._pipeline) is None or not self._shown:
            return
        try:
            path = self.destination.path
            region = self.region.region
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
        order = self._planner.order
        outcome = self._planner.outcome
        if order is None or outcome is None:
            is_paused = order is not None and order.pipeline.engine.backend.settings.is_paused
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
