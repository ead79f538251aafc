"""Small pieces that the panels share."""

from __future__ import annotations

import html
import re

import napari
from qtpy.QtCore import QSize, Qt
from qtpy.QtGui import QPainter, QPaintEvent
from qtpy.QtWidgets import (
    QFrame,
    QHBoxLayout,
    QLabel,
    QPushButton,
    QSizePolicy,
    QVBoxLayout,
    QWidget,
)

from chunkplan._viewer.napari_private import qt_window
from chunkplan._viewer.overlay.looks import FAILED, LOOKS

_LONG_WORD = re.compile(r"\S{30,}")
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


class ElidedLabel(QWidget):
    """One line that changes often. Unlike a label, it does not lay its tab out again each time."""

    def __init__(self, *, bold: bool = False, keeps_end: bool = False) -> None:
        """It `keeps_end` for a result's name, which differs from its input's only there."""
        super().__init__()
        self._text = ""
        self._mode = Qt.TextElideMode.ElideMiddle if keeps_end else Qt.TextElideMode.ElideRight
        self.setStyleSheet("background: transparent;" + "font-weight: bold;" * bold)
        self.setSizePolicy(QSizePolicy.Policy.Ignored, QSizePolicy.Policy.Fixed)

    @property
    def shown(self) -> str:
        return self.fontMetrics().elidedText(self._text, self._mode, self.width())

    def text(self) -> str:
        return self._text

    def setText(self, text: str) -> None:
        if text != self._text:
            self._text = text
            is_cut = self.fontMetrics().horizontalAdvance(text) > self.width()
            self.setToolTip(tip(text) if is_cut else "")
            self.update()

    def sizeHint(self) -> QSize:
        return QSize(0, self.fontMetrics().height())

    def paintEvent(self, event: QPaintEvent | None) -> None:
        QPainter(self).drawText(self.rect(), Qt.AlignmentFlag.AlignVCenter, self.shown)


def button(text: str, hint: str, *, is_checkable: bool = False) -> QPushButton:
    made = QPushButton(text)
    made.setToolTip(hint)
    made.setCheckable(is_checkable)
    return made


def row(*widgets: QWidget) -> QHBoxLayout:
    layout = QHBoxLayout()
    layout.setSpacing(4)
    for widget in widgets:
        layout.addWidget(widget)
    return layout


def column_in(owner: QWidget, spacing: int) -> QVBoxLayout:
    """Its layout, with no margins."""
    column = QVBoxLayout(owner)
    column.setContentsMargins(0, 0, 0, 0)
    column.setSpacing(spacing)
    return column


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


def changing_label(text: str = "", *, wraps: bool = False) -> QLabel:
    """Its text must not resize the dock, and with it the canvas and the view."""
    label = plain_label(text)
    label.setSizePolicy(QSizePolicy.Policy.Ignored, QSizePolicy.Policy.Preferred)
    label.setWordWrap(wraps)
    return label


def error_label() -> QLabel:
    label = changing_label(wraps=True)
    label.setStyleSheet(f"color: {LOOKS[FAILED].colour};")
    label.hide()
    return label


def show_message(label: QLabel, text: str) -> None:
    """With no text it is hidden. A label wraps only between words, so a long path gets breaks."""
    label.setText(_LONG_WORD.sub(lambda word: "\N{ZERO WIDTH SPACE}".join(word[0]), text))
    label.setVisible(bool(text))


def restyle(widget: QWidget, sheet: str) -> None:
    """Setting a style sheet is slow, even the same one."""
    if sheet != widget.styleSheet():
        widget.setStyleSheet(sheet)


def tip(*paragraphs: str | None) -> str:
    """As markup, which Qt wraps."""
    return "<qt>" + "<br>".join(html.escape(each) for each in paragraphs if each)
