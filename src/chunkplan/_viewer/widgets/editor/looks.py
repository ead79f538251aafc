"""Small widgets that stay whole in a narrow tab, in any theme."""

from __future__ import annotations

import html
import re
from typing import Any

from qtpy.QtCore import QEvent, QObject, QPointF, Qt
from qtpy.QtGui import QKeyEvent, QPainter, QPainterPath, QPaintEvent, QPalette, QPen, QWheelEvent
from qtpy.QtWidgets import (
    QApplication,
    QComboBox,
    QLabel,
    QPushButton,
    QScrollArea,
    QStyle,
    QStyleOptionComboBox,
    QStylePainter,
    QWidget,
)

from chunkplan._viewer.widgets.parts import show_message

_SIDE, _GLYPH_SIDE = 22, 16
_LONGEST_WORD = 30
# Strokes in a square of _GLYPH_SIDE. Two numbers are a line's end, and six a cubic curve.
_GLYPHS: dict[str, list[list[tuple[float, ...]]]] = {
    "up": [[(4, 10), (8, 6), (12, 10)]],
    "down": [[(4, 6), (8, 10), (12, 6)]],
    "cross": [[(4.5, 4.5), (11.5, 11.5)], [(11.5, 4.5), (4.5, 11.5)]],
    "eye": [
        [(1.5, 8), (5, 2.5, 11, 2.5, 14.5, 8), (11, 13.5, 5, 13.5, 1.5, 8)],
        [(6.5, 8), (6.5, 6, 9.5, 6, 9.5, 8), (9.5, 10, 6.5, 10, 6.5, 8)],
    ],
    "undo": [[(6, 3), (3, 6), (6, 9)], [(3, 6), (9, 6), (14.5, 6, 14.5, 13, 9, 13), (6, 13)]],
    "redo": [[(10, 3), (13, 6), (10, 9)], [(13, 6), (7, 6), (1.5, 6, 1.5, 13, 7, 13), (10, 13)]],
}
FLAT = "QPushButton:!hover:!checked, QPushButton:disabled { background: transparent; border: 0; }"


class IconButton(QPushButton):
    """Drawn in the colour of text, and so in step with the theme."""

    def __init__(self, glyph: str, tip: str) -> None:
        super().__init__()
        self._path = QPainterPath()
        for (x, y), *rest in _GLYPHS[glyph]:
            self._path.moveTo(x, y)
            for each in rest:
                (self._path.lineTo if len(each) == 2 else self._path.cubicTo)(*each)
        self.setFixedSize(_SIDE, _SIDE)
        self.setStyleSheet(FLAT)
        self.setToolTip(tip)
        self.setAccessibleName(tip)
        # A click leaves the focus with the tab, which then still hears Ctrl+Z if the card goes.
        self.setFocusPolicy(Qt.FocusPolicy.TabFocus)

    def paintEvent(self, event: QPaintEvent | None) -> None:
        super().paintEvent(event)
        painter = QPainter(self)
        painter.setRenderHint(QPainter.RenderHint.Antialiasing)
        colour = self.palette().color(QPalette.ColorGroup.Active, QPalette.ColorRole.ButtonText)
        colour.setAlphaF(0.9 if self.isEnabled() else 0.25)
        painter.setPen(QPen(colour, 1.4, Qt.PenStyle.SolidLine, Qt.PenCapStyle.RoundCap))
        if self.hasFocus():
            painter.drawRoundedRect(self.rect().adjusted(1, 1, -1, -1), 3, 3)
        painter.translate(QPointF(1, 1) * ((_SIDE - _GLYPH_SIDE) / 2))
        painter.drawPath(self._path)


class _Manners(QObject):
    def eventFilter(self, control: Any, event: QEvent | None) -> bool:
        if isinstance(event, QWheelEvent) and not control.hasFocus():
            if (area := scroll_area_of(control)) is not None:
                QApplication.sendEvent(area.verticalScrollBar(), event)
            event.accept()
            return True
        if isinstance(event, QKeyEvent) and history_direction(event):
            # It goes on to the tab, past a line's own undo.
            event.ignore()
            return True
        if isinstance(control, QComboBox) and event and event.type() == QEvent.Type.Paint:
            _paint_elided(control)
            return True
        return False


def give_manners(control: QWidget) -> None:
    """Unless it has the focus, the wheel scrolls the tab. A list's long entry ends in dots."""
    control.setFocusPolicy(Qt.FocusPolicy.StrongFocus)
    control.installEventFilter(_Manners(control))
    if isinstance(control, QComboBox):
        control.setSizeAdjustPolicy(
            QComboBox.SizeAdjustPolicy.AdjustToMinimumContentsLengthWithIcon
        )


def history_direction(event: QKeyEvent) -> int:
    """-1 for undo and 1 for redo. Ctrl+Y is napari's, for 3D."""
    keys, modifiers = Qt.KeyboardModifier, event.modifiers()
    if event.key() != Qt.Key.Key_Z or modifiers & ~keys.ShiftModifier != keys.ControlModifier:
        return 0
    return 1 if modifiers & keys.ShiftModifier else -1


def scroll_area_of(widget: QWidget | None) -> QScrollArea | None:
    while widget is not None and not isinstance(widget, QScrollArea):
        widget = widget.parentWidget()
    return widget


def say(label: QLabel, text: str) -> None:
    """A label wraps only between words, so a long path gets places to break."""
    breakable = re.sub(
        rf"\S{{{_LONGEST_WORD},}}", lambda m: "\N{ZERO WIDTH SPACE}".join(m[0]), text
    )
    if breakable != label.text():
        show_message(label, breakable)


def restyle(widget: QWidget, sheet: str) -> None:
    """Setting a style sheet is slow, even the same one."""
    if sheet != widget.styleSheet():
        widget.setStyleSheet(sheet)


def tip(*paragraphs: str | None) -> str:
    """As markup, which Qt wraps."""
    return "<qt>" + "<br>".join(html.escape(each) for each in paragraphs if each)


def _paint_elided(combo: QComboBox) -> None:
    painter, option = QStylePainter(combo), QStyleOptionComboBox()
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
