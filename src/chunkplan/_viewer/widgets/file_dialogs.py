"""Ask for a path. The window goes on meanwhile, and `then` is not called after Cancel."""

from __future__ import annotations

from collections.abc import Callable
from pathlib import Path

from qtpy.QtWidgets import QFileDialog, QWidget

Then = Callable[[str], None]


def ask_for_file(owner: QWidget, title: str, folder: str, kinds: str, then: Then) -> None:
    dialog = QFileDialog(owner, title, folder, kinds)
    dialog.setFileMode(QFileDialog.FileMode.ExistingFile)
    _open(dialog, then)


def ask_for_folder(owner: QWidget, title: str, folder: str, then: Then) -> None:
    dialog = QFileDialog(owner, title, folder)
    dialog.setFileMode(QFileDialog.FileMode.Directory)
    dialog.setOption(QFileDialog.Option.ShowDirsOnly)
    _open(dialog, then)


def ask_where_to_save(
    owner: QWidget, title: str, suggested: Path, kinds: str, suffix: str, then: Then
) -> None:
    """`suffix` is added to a name that has none."""
    dialog = QFileDialog(owner, title, str(suggested.parent), kinds)
    dialog.setAcceptMode(QFileDialog.AcceptMode.AcceptSave)
    dialog.setDefaultSuffix(suffix)
    dialog.selectFile(suggested.name)
    _open(dialog, then)


def _open(dialog: QFileDialog, then: Then) -> None:
    dialog.fileSelected.connect(then)
    dialog.finished.connect(dialog.deleteLater)
    dialog.open()
