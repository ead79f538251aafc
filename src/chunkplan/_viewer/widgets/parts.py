"""Small pieces that the panels share."""

from __future__ import annotations

import napari
from qtpy.QtCore import Qt
from qtpy.QtWidgets import QFrame, QLabel, QVBoxLayout, QWidget

from chunkplan._viewer.napari_private import qt_window
from chunkplan._viewer.overlay.looks import LOOKS

# Grey at low opacity suits both of napari's themes.
_CARD_STYLE = """
#card { background: rgba(128, 128, 128, 30); border-radius: 4px; }
#bare, #bare > QWidget, #clear, #clear > QCheckBox, #card QLabel, #card QRadioButton {
    background: transparent;
}
"""


class Card(QFrame):
    def __init__(self) -> None:
        super().__init__()
        self.setObjectName("card")
        self.setStyleSheet(_CARD_STYLE)
        self.body = QVBoxLayout(self)
        self.body.setContentsMargins(6, 4, 6, 4)
        self.body.setSpacing(2)


def main_window() -> QWidget | None:
    """A dialog's parent, for its theme. The window that a file is dropped on may not be active."""
    window: QWidget | None = qt_window(napari.current_viewer())
    return window


def plain_label(text: str = "", *, bold: bool = False) -> QLabel:
    """Names come from files and from users, so they are never taken for markup."""
    label = QLabel(text)
    label.setTextFormat(Qt.TextFormat.PlainText)
    if bold:
        label.setStyleSheet("font-weight: bold;")
    return label


def error_label() -> QLabel:
    label = plain_label()
    label.setWordWrap(True)
    label.setStyleSheet(f"color: {LOOKS[-1].colour};")
    label.hide()
    return label


def show_message(label: QLabel, text: str) -> None:
    label.setText(text)
    label.setVisible(bool(text))
