"""The Export tab: what to write and where, its plan, and the exports of this window."""

from __future__ import annotations

import html
import os
import re
from functools import partial
from pathlib import Path

import numpy as np
from napari.utils.history import get_save_history
from qtpy.QtCore import Qt, QTimer, Signal
from qtpy.QtWidgets import QCheckBox, QFormLayout, QLineEdit, QProgressBar, QVBoxLayout

from chunkplan._errors import Cancelled, ChunkplanError, Occupied, describe
from chunkplan._export.destination import FOLDER
from chunkplan._export.job import Export
from chunkplan._export.options import ExportPlan, Options, progress_text
from chunkplan._files import names_tiff
from chunkplan._formats.place import local_path
from chunkplan._graph.source import Selection, Source
from chunkplan._grid.box import whole
from chunkplan._pipeline.pipeline import Pipeline
from chunkplan._viewer.background import in_background
from chunkplan._viewer.export import (
    PROGRESS_STEPS,
    TIFF_ENDING,
    ZARR_ENDING,
    ExportRequest,
    ExportTask,
    calibration_of,
    checked_path,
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
    RegionCard,
    Tab,
    add,
    ask_for_folder,
    button,
    changing_label,
    column_in,
    combo_box,
    debouncer,
    error_label,
    row,
    show_message,
    tip,
)

_POLL_MILLISECONDS = 200
# A plan is worked out once the user's choices have settled for this long.
_SETTLE_MILLISECONDS = 250
_FORMATS = ("OME-Zarr 0.5", "OME-Zarr 0.4, for older readers", "OME-TIFF")
_ZARR, _OLD_ZARR, _TIFF = range(len(_FORMATS))
_SOURCE_ENDINGS = r"(?i)(\.ome)?\.(zarr|n5|tiff?|h5|hdf5|ims|nd2|czi|lif|mrc|nii(\.gz)?)\b"
_STORE_FILES = ("zarr.json", ".zgroup", ".zarray", "attributes.json", "info")
_MAX_NAME_LETTERS = 80
_IN_THE_WAY = "There is already an export of this name. Choose another name, or replace it."
# It reads on both of napari's themes.
_WARNING_COLOUR = "#c8860a"


class ExportTab(Tab):
    """Exports the chosen result, or the chosen layer if that is no result.

    While it is showing it polls the layers and the exports, which no snapshot tells of.
    """

    title = "Export"

    def __init__(self, viewer: Viewer) -> None:
        super().__init__()
        self.cards: dict[ExportTask, TaskCard] = {}
        self._viewer = viewer
        self._pipeline: Pipeline | None = None
        self._fingerprints: object = None
        self._under_way: list[ExportTask] = []
        self._poll = QTimer(self)
        self._poll.timeout.connect(self._on_poll)
        self.heading = ElidedLabel(bold=True, keeps_end=True)
        self.destination = DestinationForm()
        self.destination.changed.connect(self._replan)
        self.region = RegionForm()
        self.region.chosen.connect(self._replan)
        self.plan = PlanCard()
        self.plan.start_button.clicked.connect(self._on_start)
        self._form = (self.heading, self.destination, self.region, self.plan.start_button)
        self._task_column = QVBoxLayout()
        column = column_in(self, spacing=4)
        # What changes in height comes after the button, which so stays under the pointer.
        add(column, *self._form, self._task_column, self.plan)
        column.addStretch()

    def refresh(self) -> None:
        if not self.isVisible():
            return
        layers = self._layers
        fingerprints = [_fingerprint(layer) for layer in layers]
        if fingerprints != self._fingerprints:
            self._fingerprints = fingerprints
            self._follow(layers[0] if layers else None)

    def showEvent(self, event: object) -> None:
        self._poll.start(_POLL_MILLISECONDS)
        self._on_poll()

    def hideEvent(self, event: object) -> None:
        self._poll.stop()
        self.plan.tell("")
        self._pipeline = self._fingerprints = None

    @property
    def _layers(self) -> list[Layer]:
        """The layers of what is to be exported."""
        _, layer, view, _ = self.state
        if view is None:
            return [layer] if layer in self._viewer.layers else []
        return [each.layer for each in view.live_layers.whole] if view.layers else []

    def _on_poll(self) -> None:
        tasks = tasks_in(self._viewer)
        for task in set(self.cards) - set(tasks):
            self.cards[task].hide()
            self.cards.pop(task).deleteLater()
        for task in tasks:
            if task not in self.cards:
                self.cards[task] = TaskCard(task)
                self._task_column.insertWidget(0, self.cards[task])
            self.cards[task].refresh()
        before = self._under_way
        self._under_way = [task for task in tasks if task.status.outcome is None]
        self.refresh()
        if before != self._under_way:
            self._replan()
        self.plan.show_waiting()

    def _follow(self, layer: Layer | None) -> None:
        view = self.state.view
        self._pipeline = None
        try:
            if layer is None:
                self.plan.tell("Open an image, and choose it or its result under Layer.")
            else:
                self._pipeline = pipeline_from(layer) if view is None else view.shown
        except ChunkplanError as error:
            self.plan.tell(error=error)
        for widget in self._form:
            widget.setVisible(self._pipeline is not None)
        if (pipeline := self._pipeline) is not None and layer is not None:
            title = layer.name if view is None else view.live_layers.title(pipeline)
            self.heading.setText(f"Export {title}")
            self.region.set_pipeline(pipeline, view or view_of(layer))
            self.destination.suggest(title, pipeline)
            self._replan()

    def _replan(self) -> None:
        if (pipeline := self._pipeline) is None or (region := self.region.region) is None:
            return
        self.plan.tell("")
        if not (layers := self._layers):
            return
        try:
            path = self.destination.path
            calibration = calibration_of(layers, pipeline)
        except ChunkplanError as error:
            self.plan.tell(error=error)
            return
        if any(task.request.path == path for task in self._under_way):
            return
        options = Options(
            region.level,
            region.at_level(pipeline),
            version=self.destination.version,
            verify_chunks=None if self.destination.checks_seams.isChecked() else 0,
            calibration=calibration,
        )
        request = ExportRequest(pipeline, path, options)
        self.plan.work_out(request, is_final=not self.destination.is_looking)

    def _on_start(self) -> None:
        # The layer may have changed since the last poll, which drops its plan.
        self._on_poll()
        if (request := self.plan.offered) is None:
            return
        if self.state.view is None:
            # The plan's chunks are held, and the layer may have been painted since.
            request = request._replace(pipeline=pipeline_from(self.state.layer))
        ExportTask(request, self._viewer)
        self._on_poll()


def _fingerprint(layer: Layer) -> object:
    """Return a value that changes whenever an export of the layer would."""
    matrices = (layer.rotate, layer.shear, layer.affine.affine_matrix)
    numbers = [np.ravel(each).tolist() for each in (layer.scale, layer.translate, *matrices)]
    calibration = (numbers, layer.units, layer.axis_labels)
    return layer, layer.name, id(layer.data), outline_of(layer), calibration


class DestinationForm(Card):
    """The name, the folder and the format of an export."""

    changed = Signal()

    def __init__(self) -> None:
        super().__init__()
        self.is_looking = False
        """Whether it is looking on disk for a folder to suggest."""
        self._source: Source | None = None
        self._suggested_name = ""
        self._suggested_folder = ""
        self._labels_folder: Path | None = None
        self.name = QLineEdit()
        self.name.textEdited.connect(self.changed)
        self.name.textChanged.connect(self._on_renamed)
        self.folder = QLineEdit()
        self.folder.textEdited.connect(self.changed)
        self.folder.textChanged.connect(self._on_moved)
        self.browse_button = button("Browse", "Choose the folder to put it in", self._browse)
        self.format = combo_box()
        self.format.addItems(_FORMATS)
        self.format.activated.connect(self._on_format)
        self.as_labels = QCheckBox("Into the image, as labels")
        self.as_labels.setToolTip("The OME-Zarr image then opens with them. It is not changed")
        self.as_labels.toggled.connect(self._on_format)
        self.checks_seams = QCheckBox("Check for seams")
        self.checks_seams.setToolTip("Try functions, op classes and models under two chunkings")
        self.checks_seams.setChecked(True)
        self.checks_seams.toggled.connect(self.changed)
        self._form = form = QFormLayout()
        form.setVerticalSpacing(2)
        form.addRow("Name", self.name)
        form.addRow("Folder", row(self.folder, self.browse_button))
        form.addRow("Format", self.format)
        form.addRow("", self.as_labels)
        form.addRow("", self.checks_seams)
        self.body.addLayout(form)

    @property
    def path(self) -> Path:
        folder = str(self._labels_folder) if self.as_labels.isChecked() else self.folder.text()
        return checked_path(folder, self.name.text(), ending=self._ending)

    @property
    def version(self) -> str:
        """The version of OME-Zarr."""
        return "0.4" if self.format.currentIndex() == _OLD_ZARR else "0.5"

    @property
    def _ending(self) -> str:
        if self.as_labels.isChecked():
            return ""
        return TIFF_ENDING if self.format.currentIndex() == _TIFF else ZARR_ENDING

    def suggest(self, title: str, pipeline: Pipeline) -> None:
        """Fill the form in. A typed name stays until the title changes, and a folder for good."""
        source = pipeline.root
        if (name := default_name(title, is_copy=not pipeline.ops)) != self._suggested_name:
            self._suggested_name = name
            self.name.setText(with_ending(name, self._ending))
            self.name.setCursorPosition(0)
        if source is not self._source and self.folder.text() == self._suggested_folder:
            self._source = source
            self.is_looking = True
            in_background(self, partial(folder_beside, source), partial(self._on_found, source))
        self._labels_folder = None if pipeline.info().kind == "image" else _labels_folder(source)
        self._form.setRowVisible(self.as_labels, self._labels_folder is not None)
        if self._labels_folder is None:
            self.as_labels.setChecked(False)

    def _on_found(self, source: Source, folder: Path | Exception | None) -> None:
        if source is not self._source:
            return
        self.is_looking = False
        if self.folder.text() == self._suggested_folder:
            is_found = isinstance(folder, Path)
            self._suggested_folder = str(folder) if is_found else get_save_history()[0]
            self.folder.setText(self._suggested_folder)
        self.changed.emit()

    def _on_format(self) -> None:
        for widget in (self.folder, self.browse_button, self.format):
            widget.setEnabled(not self.as_labels.isChecked())
        self.name.setText(with_ending(self.name.text().strip(), self._ending))
        self.changed.emit()

    def _on_renamed(self, name: str) -> None:
        self.name.setToolTip(tip(name, "A name with no ending gets that of the format"))
        if self._ending and with_ending(name := name.strip(), self._ending) != name:
            self.format.setCurrentIndex(_TIFF if names_tiff(name) else _ZARR)

    def _on_moved(self, folder: str) -> None:
        self.folder.setToolTip(folder and tip(folder))

    def _browse(self) -> None:
        ask_for_folder(self, "Export into", self.folder.text(), self._on_browsed)

    def _on_browsed(self, chosen: str) -> None:
        folder = Path(chosen)
        name = folder.name.removesuffix(".partial")
        # To choose an earlier export is to resume or to replace it.
        if name.endswith(".zarr") or (name != folder.name and names_tiff(name)):
            self.name.setText(name)
            folder = folder.parent
        self.folder.setText(str(folder))
        self.changed.emit()


def default_name(title: str, *, is_copy: bool) -> str:
    """Return a name for the export of a layer. A copy must not take the name of its source."""
    words = re.findall(r"\w+", re.sub(_SOURCE_ENDINGS, "", title))
    return ("-".join(words)[:_MAX_NAME_LETTERS] or "export") + "-copy" * is_copy + ZARR_ENDING


def folder_beside(source: Source) -> Path | None:
    """Return the folder that holds a source's file or its whole store, if that is writable."""
    target = source.origin and source.origin.target
    if isinstance(target, Selection):
        return folder_beside(target.source)
    if not target or (path := local_path(target if isinstance(target, str) else target[0])) is None:
        return None
    if isinstance(target, tuple):
        # The folder of a stack of files is the source.
        path = path.parent
    try:
        # What follows is a member of a file, or a pattern.
        found = next(each for each in (path, *path.parents) if each.exists())
        outermost = [found, *filter(_is_store, found.parents)][-1]
    except (OSError, StopIteration):
        return None
    return outermost.parent if os.access(outermost.parent, os.W_OK) else None


def _is_store(folder: Path) -> bool:
    return folder.suffix in (".zarr", ".n5") or any((folder / n).is_file() for n in _STORE_FILES)


def _labels_folder(source: Source) -> Path | None:
    """Return where a local OME-Zarr image keeps its labels, without looking at the disk."""
    target = source.origin and source.origin.target
    if isinstance(target, Selection):
        return _labels_folder(target.source)
    if not source.format.startswith("OME-Zarr") or not source.files.around:
        return None
    image = source.files.around[0]
    return image.parent if image.parent.name == FOLDER else image / FOLDER


class RegionForm(RegionCard):
    """The box and the level of an export."""

    def __init__(self) -> None:
        super().__init__(
            "What is on screen now, as deep as it is wide", "The ops are applied to this level"
        )
        self.what_if_button = button(
            "What-if box", "The box and the level of the Plan tab", self._take_what_if
        )
        add(self.body, row(self.whole_button, self.view_button, self.what_if_button))
        add(self.body, self.box, self.level, self.error)
        self._pipeline: Pipeline | None = None
        self.chosen.connect(self._on_chosen)

    def set_pipeline(self, pipeline: Pipeline, view: View | None) -> None:
        """Keep the region if it fits the pipeline, and otherwise take the whole volume."""
        region = self.region
        shape = pipeline.info().shape
        is_resized = self._pipeline is None or self._pipeline.info().shape != shape
        if region is None or is_resized or region.level >= pipeline.num_levels:
            region = Region(whole(shape))
        self._pipeline = pipeline
        self.view = view
        self.view_button.setEnabled(view is not None)
        self.what_if_button.setEnabled(bool(view and view.inspector.plan_options.region))
        show_message(self.error, "")
        self.show_region(region, pipeline)

    def _on_chosen(self, region: Region) -> None:
        if self._pipeline is not None:
            self.show_region(region, self._pipeline)

    def _take_what_if(self) -> None:
        if self.view is not None and (region := self.view.inspector.plan_options.region):
            self.choose(region)


class PlanCard(Card):
    """Works out what an export would do, off the GUI thread. The tab places `start_button`."""

    def __init__(self) -> None:
        super().__init__()
        self.offered: ExportRequest | None = None
        """The request whose plan is shown. It overwrites only if something is in its way."""
        self._pending: ExportRequest | None = None
        self._export: Export | None = None
        self._settled = debouncer(self, _SETTLE_MILLISECONDS, self._start)
        self.start_button = button("Export", "")
        self.note = changing_label(wraps=True)
        self.error = error_label()
        self.warnings = changing_label(wraps=True)
        self.warnings.setStyleSheet(f"color: {_WARNING_COLOUR};")
        self.rows = changing_label(wraps=True)
        self.rows.setTextFormat(Qt.TextFormat.RichText)
        add(self.body, self.note, self.error, self.warnings, self.rows)

    def tell(self, note: str = "", error: Exception | None = None) -> None:
        """Drop any plan, and show a note or an error in its place. With neither, hide."""
        if self._export is not None:
            self._export.cancel()
        self.offered = self._pending = self._export = None
        self._settled.stop()
        show_message(self.note, note)
        show_message(self.error, "" if error is None else describe(error))
        show_message(self.warnings, "")
        show_message(self.rows, "")
        self.start_button.setText("Export")
        self.start_button.setEnabled(False)
        self.setVisible(bool(note) or error is not None)

    def work_out(self, request: ExportRequest, *, is_final: bool) -> None:
        """Plan a request and offer to start it. If it is not final, only say that a plan comes."""
        self.tell("")
        self._pending = request
        self.show_waiting()
        if is_final:
            self._settled.start()

    def show_waiting(self) -> None:
        """Say why there is no plan yet, if one is pending."""
        if self._pending is not None:
            is_paused = self._pending.pipeline.engine.backend.settings.is_paused
            note = "Paused, in the Plan tab." if is_paused else "Working out the plan…"
            show_message(self.note, note)
            self.show()

    def _start(self) -> None:
        if (request := self._pending) is None:
            return
        try:
            self._export = export = request.new_export()
        except Exception as error:
            self.tell(error=error)
        else:
            in_background(self, export.dry_run, partial(self._on_planned, request, export))

    def _on_planned(
        self, request: ExportRequest, export: Export, outline: ExportPlan | Exception
    ) -> None:
        if export is not self._export:
            return
        self._export = None
        if isinstance(outline, Occupied) and not request.options.overwrite:
            self._pending = request.replacing()
            self._start()
        elif isinstance(outline, Exception):
            self.tell(error=outline)
        else:
            self._offer(request, outline)

    def _offer(self, request: ExportRequest, outline: ExportPlan) -> None:
        self.offered = request
        self._pending = None
        cells = (
            f"<tr><td style='white-space: nowrap'>{html.escape(label)}&nbsp;&nbsp;</td>"
            f"<td>{html.escape(text)}</td></tr>"
            for label, text in outline.rows
        )
        self.rows.setText(f"<table>{''.join(cells)}</table>")
        self.rows.show()
        replaces = request.options.overwrite
        show_message(self.note, "")
        show_message(self.warnings, "\n".join(outline.warnings or [_IN_THE_WAY] * replaces))
        verb = "Resume" if outline.is_resumed else "Export"
        self.start_button.setText("Replace" if replaces else verb)
        self.start_button.setEnabled(True)


class TaskCard(Card):
    """One export, under way or ended."""

    def __init__(self, task: ExportTask) -> None:
        super().__init__()
        self.task = task
        self._open_error = ""
        title = ElidedLabel(bold=True, keeps_end=True)
        title.setText(task.request.path.name)
        self.cancel_button = button(
            "Cancel", "What is written is kept, to be resumed", self._cancel
        )
        self.open_button = button("Open result", "Add it to the viewer", self._open)
        self.bar = QProgressBar()
        self.bar.setRange(0, PROGRESS_STEPS)
        self.done = ElidedLabel()
        self.pace = ElidedLabel()
        self.note = changing_label(wraps=True)
        self.error = error_label()
        add(self.body, row(title, self.cancel_button, self.open_button, stretch=0))
        add(self.body, self.bar, self.done, self.pace, self.note, self.error)

    def refresh(self) -> None:
        progress, outcome, is_stopping = self.task.status
        for widget in (self.bar, self.done, self.pace, self.cancel_button):
            widget.setVisible(outcome is None)
        self.cancel_button.setEnabled(not is_stopping)
        self.open_button.setVisible(isinstance(outcome, Path))
        done, _, pace = progress_text(progress).partition(", ")
        if is_stopping:
            pace = "Stopping…"
        elif self.task.request.pipeline.engine.backend.settings.is_paused:
            pace = "Paused, in the Plan tab"
        self.done.setText(done)
        self.pace.setText(pace)
        self.bar.setValue(int(PROGRESS_STEPS * progress.share))
        has_failed = isinstance(outcome, Exception) and not isinstance(outcome, Cancelled)
        ending = "Finished." if isinstance(outcome, Path) else "Cancelled."
        show_message(self.note, "" if outcome is None or has_failed else ending)
        show_message(self.error, self.task.summary if has_failed else self._open_error)

    def _cancel(self) -> None:
        self.task.cancel()
        self.refresh()

    def _open(self) -> None:
        self._open_error = ""
        try:
            show_target(str(self.task.status.outcome), self.task.viewer)
        except ChunkplanError as error:
            self._open_error = str(error)
