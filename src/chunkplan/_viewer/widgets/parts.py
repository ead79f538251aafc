"""Small pieces that the panels share."""

from __future__ import annotations

import contextlib
import html
import threading
from collections.abc import Callable
from typing import Any

import napari
from qtpy.QtCore import QObject, QSize, Qt, Signal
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

    def __init__(self, *, bold: bool = False) -> None:
        super().__init__()
        self._text = ""
        self.setStyleSheet("background: transparent;" + "font-weight: bold;" * bold)
        self.setSizePolicy(QSizePolicy.Policy.Ignored, QSizePolicy.Policy.Fixed)

    def text(self) -> str:
        return self._text

    def setText(self, text: str) -> None:
        if text != self._text:
            self._text = text
            is_cut = self.fontMetrics().horizontalAdvance(text) > self.width()
            self.setToolTip(f"<qt>{html.escape(text)}" if is_cut else "")
            self.update()

    def sizeHint(self) -> QSize:
        return QSize(0, self.fontMetrics().height())

    def paintEvent(self, event: QPaintEvent | None) -> None:
        shown = self.fontMetrics().elidedText(self._text, Qt.TextElideMode.ElideRight, self.width())
        QPainter(self).drawText(self.rect(), Qt.AlignmentFlag.AlignVCenter, shown)


def button(text: str, tip: str, *, is_checkable: bool = False) -> QPushButton:
    made = QPushButton(text)
    made.setToolTip(tip)
    made.setCheckable(is_checkable)
    return made


def row(*widgets: QWidget) -> QHBoxLayout:
    layout = QHBoxLayout()
    layout.setSpacing(4)
    for widget in widgets:
        layout.addWidget(widget)
    return layout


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


def changing_label(*, wraps: bool = False) -> QLabel:
    """Its text must not resize the dock, and with it the canvas and the view."""
    label = plain_label()
    label.setSizePolicy(QSizePolicy.Policy.Ignored, QSizePolicy.Policy.Preferred)
    label.setWordWrap(wraps)
    return label


def error_label() -> QLabel:
    label = changing_label(wraps=True)
    label.setStyleSheet(f"color: {LOOKS[FAILED].colour};")
    label.hide()
    return label


def show_message(label: QLabel, text: str) -> None:
    label.setText(text)
    label.setVisible(bool(text))


class _Courier(QObject):
    arrived = Signal(object)

    def __init__(self, owner: QObject, on_done: Callable[[Any], None]) -> None:
        super().__init__(owner)
        self._on_done = [on_done]
        self.arrived.connect(self._hand_over, Qt.ConnectionType.QueuedConnection)

    def _hand_over(self, outcome: object) -> None:
        # It may hold the last reference to the owner, which must not go while this is deleted.
        on_done = self._on_done.pop()
        self.deleteLater()
        on_done(outcome)


def in_background(owner: QObject, work: Callable[[], Any], on_done: Callable[[Any], None]) -> None:
    """`on_done` gets the result or the exception, on the GUI thread, if `owner` still lives."""
    courier = _Courier(owner, on_done)

    def run() -> None:
        try:
            outcome = work()
        except Exception as error:
            outcome = error
        with contextlib.suppress(RuntimeError):
            courier.arrived.emit(outcome)

    threading.Thread(target=run, name="chunkplan-widget", daemon=True).start()
