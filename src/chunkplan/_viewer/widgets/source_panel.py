"""Open a file, a folder or a URL, and correct the chosen layer's axes and voxel size."""

from __future__ import annotations

from collections.abc import Sequence
from contextlib import suppress

from napari.utils.history import get_open_history, update_open_history
from qtpy.QtCore import Qt, QTimer
from qtpy.QtWidgets import QCheckBox, QFormLayout, QLineEdit, QToolButton, QWidget

from chunkplan._errors import ChunkplanError
from chunkplan._formats.metadata import summary
from chunkplan._formats.overrides import parse_overrides
from chunkplan._graph.source import Source
from chunkplan._viewer.files import Subject, subject_of
from chunkplan._viewer.napari_private import Layer, Viewer
from chunkplan._viewer.reader import show_singly, show_target
from chunkplan._viewer.view import view_of
from chunkplan._viewer.widgets.parts import (
    Card,
    ask_for_file,
    ask_for_folder,
    button,
    changing_label,
    error_label,
    row,
    show_message,
)
from chunkplan._wording import count_text


class SourcePanel(Card):
    def __init__(self, viewer: Viewer) -> None:
        super().__init__()
        self._viewer = viewer
        self._layer: Layer | None = None
        self._shown: tuple[str, ...] = ()
        """What the fields held before the user typed."""
        self.toggle = QToolButton()
        self._details = QWidget()
        self._chosen, self._dialog_closed = "", QTimer(self)
        self.file_button = button("Open file", "TIFF, ND2, CZI, LIF, HDF5, Imaris and more")
        self.folder_button = button("Open folder", "A zarr, an N5 or a folder of TIFF planes")
        self.address = QLineEdit()
        self.error = error_label()
        self.summary = changing_label(wraps=True)
        self.axes, self.voxel_size, self.units = self._fields = (
            QLineEdit(),
            QLineEdit(),
            QLineEdit(),
        )
        self.forbidden = QCheckBox("Take 403 as an absent chunk")
        self.guess = changing_label(wraps=True)
        self.singly_button = button("Open singly", "Choose files of this stack to open one by one")
        self._lay_out()
        self.singly_button.clicked.connect(self._open_singly)
        self.toggle.toggled.connect(self._on_toggled)
        self.address.returnPressed.connect(self._on_address)
        self.file_button.clicked.connect(self._browse_files)
        self.folder_button.clicked.connect(self._browse_folders)
        self._dialog_closed.setSingleShot(True)
        self._dialog_closed.timeout.connect(self._open_chosen)
        for field in self._fields:
            field.editingFinished.connect(self._apply)
        self.forbidden.clicked.connect(self._apply)
        self._on_toggled(False)

    def _lay_out(self) -> None:
        self.toggle.setText("Source")
        self.toggle.setCheckable(True)
        self.toggle.setToolButtonStyle(Qt.ToolButtonStyle.ToolButtonTextBesideIcon)
        self.toggle.setStyleSheet("background: transparent; border: none; font-weight: bold;")
        self.address.setPlaceholderText("Path or URL, then Enter")
        self.address.setToolTip("A file, folder, URL or glob, or a recipe")
        self.axes.setToolTip("Letters from t c z y x, in the order that the voxels are stored")
        self.voxel_size.setToolTip("One number, one per spatial axis or one per axis")
        self.units.setToolTip("Such as um: one, one per spatial axis or one per axis. - is none")
        self.forbidden.setToolTip("A server that forbids listing answers 403 for absent chunks")
        self._details.setObjectName("clear")
        form = QFormLayout(self._details)
        form.setContentsMargins(0, 0, 0, 0)
        form.addRow("Address", self.address)
        form.addRow(self.summary)
        for name, field in zip(("Axes", "Voxel size", "Units"), self._fields, strict=True):
            form.addRow(name, field)
        form.addRow(self.forbidden)
        heading = row(self.toggle, self.file_button, self.folder_button)
        heading.insertStretch(1)
        self.body.addLayout(heading)
        self.body.addWidget(self.guess)
        self.body.addWidget(self.singly_button)
        self.body.addWidget(self._details)
        self.body.addWidget(self.error)

    def set_layer(self, layer: Layer | None) -> None:
        self._layer = layer
        # It shows even while the details are folded away.
        stack = self._guessed_stack()
        count = len(stack.files.paths) if stack else 0
        text = f"That these {count:,} files are one image is a guess from their names."
        show_message(self.guess, text if stack else "")
        self.singly_button.setVisible(stack is not None)
        if self.toggle.isChecked():
            self._show_source()
        else:
            show_message(self.error, "")

    def _on_toggled(self, is_open: bool) -> None:
        self.toggle.setArrowType(Qt.ArrowType.DownArrow if is_open else Qt.ArrowType.RightArrow)
        self._details.setVisible(is_open)
        self.set_layer(self._layer)

    @property
    def _subject(self) -> Subject | None:
        return subject_of(self._layer, self._viewer) if self._layer in self._viewer.layers else None

    def _guessed_stack(self) -> Source | None:
        if self._layer is None or view_of(self._layer) is None:
            return None
        with suppress(ChunkplanError):
            if (subject := self._subject) is not None and subject.source.guess:
                return subject.source
        return None

    def _open_singly(self) -> None:
        if (stack := self._guessed_stack()) is not None:
            show_singly(stack, self._viewer)

    def _show_source(self) -> None:
        source = None
        problem = ""
        try:
            source = None if (subject := self._subject) is None else subject.source
        except ChunkplanError as error:
            problem = str(error)
        self._shown = _texts(source) if source else ("", "", "")
        for field, text in zip(self._fields, self._shown, strict=True):
            field.setText(text)
            field.setCursorPosition(0)
            field.setEnabled(source is not None)
        self.forbidden.setVisible(source is not None and source.is_remote)
        self.forbidden.setChecked(source is not None and source.forbidden_is_empty)
        show_message(self.summary, _summary(source) if source else "")
        show_message(self.error, problem)

    def _apply(self) -> None:
        if (subject := self._subject) is None:
            return
        # What was not touched keeps its digits.
        axes, sizes, units = (
            None if field.text() == shown else field.text()
            for field, shown in zip(self._fields, self._shown, strict=True)
        )
        is_lenient = self.forbidden.isChecked()
        try:
            if not (axes or sizes or units) and is_lenient == subject.source.forbidden_is_empty:
                return
            subject.override(parse_overrides(axes, sizes, units, is_lenient))
        except ChunkplanError as error:
            show_message(self.error, str(error))
            return
        if axes or sizes or units:
            self._viewer.reset_view()
        if self._layer in self._viewer.layers:
            self._show_source()

    def _on_address(self) -> None:
        if (target := self.address.text()).strip() and self._open(target):
            self.address.clear()

    def _browse_files(self) -> None:
        ask_for_file(self, "Open an image or a recipe", get_open_history()[0], "", self._on_chosen)

    def _browse_folders(self) -> None:
        ask_for_folder(self, "Open a folder", get_open_history()[0], self._on_chosen)

    def _on_chosen(self, path: str) -> None:
        # Opening runs an event loop, and may ask more, so the dialog must have closed.
        self._chosen = path
        self._dialog_closed.start(0)

    def _open_chosen(self) -> None:
        if self._open(self._chosen):
            update_open_history(self._chosen)

    def _open(self, target: str) -> bool:
        show_message(self.error, "")
        try:
            show_target(target, self._viewer)
        except ChunkplanError as error:
            show_message(self.error, str(error))
            return False
        return True


def _texts(source: Source) -> tuple[str, ...]:
    info = source.info()
    sizes = ", ".join(f"{size:.6g}" for size in info.voxel_size)
    return "".join(info.axes), sizes, _joined([unit or "-" for unit in info.units], info.axes)


def _joined(units: Sequence[str], axes: Sequence[str]) -> str:
    spatial = {unit for unit, letter in zip(units, axes, strict=True) if letter in "zyx"}
    others = {unit for unit, letter in zip(units, axes, strict=True) if letter not in "zyx"}
    return spatial.pop() if len(spatial) == 1 and others <= {"-"} else ", ".join(units)


def _summary(source: Source) -> str:
    info = source.info()
    levels = count_text(source.num_levels, "level")
    first = f"{source.format}, {summary(info.shape, info.dtype)}, {levels}"
    return "\n".join([first, *source.notes])
