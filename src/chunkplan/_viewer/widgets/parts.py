"""Small pieces that the tabs share."""

from __future__ import annotations

import html
import re
from collections.abc import Callable
from pathlib import Path
from typing import Any

import napari
from qtpy.QtCore import QEvent, QObject, QSize, Qt
from qtpy.QtGui import QPainter, QPaintEvent, QWheelEvent
from qtpy.QtWidgets import (
    QApplication,
    QComboBox,
    QFileDialog,
    QFrame,
    QHBoxLayout,
    QLabel,
    QPushButton,
    QScrollArea,
    QSizePolicy,
    QStyle,
    QStyleOptionComboBox,
    QStylePainter,
    QVBoxLayout,
    QWidget,
)

from chunkplan._viewer.napari_private import qt_window
from chunkplan._viewer.overlay.colouring import FAILED, LOOKS

# --- Small pieces that the panels share.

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


# --- How a control behaves in a narrow tab that scrolls.


class _Manners(QObject):
    def eventFilter(self, control: Any, event: QEvent | None) -> bool:
        # The focus is no sign of intent: it stays on a control that has just been used.
        if isinstance(event, QWheelEvent):
            if (area := scroll_area_of(control)) is not None:
                QApplication.sendEvent(area.verticalScrollBar(), event)
            event.accept()
            return True
        if isinstance(control, QComboBox) and event and event.type() == QEvent.Type.Paint:
            _paint_elided(control)
            return True
        return False


def give_manners(control: QWidget) -> None:
    """The wheel scrolls the tab and never changes the value. A list's long entry is elided."""
    control.setFocusPolicy(Qt.FocusPolicy.StrongFocus)
    control.installEventFilter(_Manners(control))
    if isinstance(control, QComboBox):
        control.setSizeAdjustPolicy(
            QComboBox.SizeAdjustPolicy.AdjustToMinimumContentsLengthWithIcon
        )


def combo_box(tip: str = "") -> QComboBox:
    combo = QComboBox()
    combo.setToolTip(tip)
    give_manners(combo)
    return combo


def scroll_area_of(widget: QWidget | None) -> QScrollArea | None:
    while widget is not None and not isinstance(widget, QScrollArea):
        widget = widget.parentWidget()
    return widget


def _paint_elided(combo: QComboBox) -> None:
    painter = QStylePainter(combo)
    option = QStyleOptionComboBox()
    combo.initStyleOption(option)
    painter.drawComplexControl(QStyle.ComplexControl.CC_ComboBox, option)
    style: Any = combo.style()
    room = style.subControlRect(
        QStyle.ComplexControl.CC_ComboBox, option, QStyle.SubControl.SC_ComboBoxEditField, combo
    )
    # Results differ from their inputs at the end of the name.
    mode = Qt.TextElideMode.ElideMiddle
    option.currentText = combo.fontMetrics().elidedText(option.currentText, mode, room.width())
    painter.drawControl(QStyle.ControlElement.CE_ComboBoxLabel, option)


# --- Ask for a path. The window goes on meanwhile, and `then` is not called after Cancel.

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
