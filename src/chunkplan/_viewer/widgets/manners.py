"""How a control behaves in a narrow tab that scrolls."""

from __future__ import annotations

from typing import Any

from qtpy.QtCore import QEvent, QObject, Qt
from qtpy.QtGui import QWheelEvent
from qtpy.QtWidgets import (
    QApplication,
    QComboBox,
    QScrollArea,
    QStyle,
    QStyleOptionComboBox,
    QStylePainter,
    QWidget,
)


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
