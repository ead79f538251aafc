"""The name, the folder and the format of an export."""

from __future__ import annotations

import functools
from pathlib import Path

from napari.utils.history import get_save_history
from qtpy.QtCore import Signal
from qtpy.QtWidgets import QCheckBox, QFormLayout, QLineEdit

from chunkplan._files import names_tiff
from chunkplan._graph.source import Source
from chunkplan._viewer.export.destination import (
    TIFF_ENDING,
    ZARR_ENDING,
    checked_path,
    folder_beside,
    with_ending,
)
from chunkplan._viewer.widgets.background import in_background
from chunkplan._viewer.widgets.file_dialogs import ask_for_folder
from chunkplan._viewer.widgets.manners import combo_box
from chunkplan._viewer.widgets.parts import Card, button, row, tip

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
        self.name, self.folder, self.format = QLineEdit(), QLineEdit(), combo_box()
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
            self._source, self.is_looking = source, True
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
