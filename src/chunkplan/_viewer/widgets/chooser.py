"""Choose among the images of a container."""

from __future__ import annotations

import os
from collections.abc import Sequence
from pathlib import Path

from qtpy.QtWidgets import (
    QAbstractItemView,
    QDialog,
    QDialogButtonBox,
    QLineEdit,
    QListWidget,
    QVBoxLayout,
)

from chunkplan._graph.source import Member
from chunkplan._viewer.widgets.parts import main_window, plain_label

_SIZE = (460, 380)


class Chooser(QDialog):
    def __init__(self, members: Sequence[Member]) -> None:
        super().__init__(main_window())
        self.setWindowTitle("Choose an image")
        self.resize(*_SIZE)
        self.filter, self.list = QLineEdit(), QListWidget()
        self.filter.setPlaceholderText("Filter")
        self._texts = [f"{each.name}    {each.detail}".strip() for each in members]
        self.list.addItems(self._texts)
        self.list.setSelectionMode(QAbstractItemView.SelectionMode.ExtendedSelection)
        self.list.setCurrentRow(0)
        kinds = QDialogButtonBox.StandardButton
        self.buttons = QDialogButtonBox(kinds.Open | kinds.Cancel)
        column = QVBoxLayout(self)
        heading = plain_label(f"It holds {len(members):,} images. Choose one or more.")
        for widget in (heading, self.filter, self.list, self.buttons):
            column.addWidget(widget)
        self.filter.textChanged.connect(self._narrow)
        self.list.itemDoubleClicked.connect(self.accept)
        self.buttons.accepted.connect(self.accept)
        self.buttons.rejected.connect(self.reject)

    @property
    def rows(self) -> list[int]:
        selected = (index.row() for index in self.list.selectedIndexes())
        return sorted(row for row in selected if not self.list.isRowHidden(row))

    def _narrow(self, wanted: str) -> None:
        shown = [wanted.lower() in text.lower() for text in self._texts]
        for row, is_shown in enumerate(shown):
            self.list.setRowHidden(row, not is_shown)
        if any(shown) and not self.rows:
            self.list.setCurrentRow(shown.index(True))


def choose(members: Sequence[Member]) -> list[Member]:
    """None of them, if the user cancels."""
    dialog = Chooser(members)
    rows = dialog.rows if dialog.exec() else []
    dialog.deleteLater()
    return [members[row] for row in rows]


def choose_files(paths: Sequence[Path]) -> list[Member]:
    folder = os.path.commonpath(paths)
    return choose([Member(path.relative_to(folder).as_posix(), str(path)) for path in paths])
