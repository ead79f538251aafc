"""Ctrl+Z and Ctrl+Shift+Z, which act on the steps wherever in the tab the focus is."""

from __future__ import annotations

from qtpy.QtCore import QEvent, QObject, Qt
from qtpy.QtGui import QKeyEvent
from qtpy.QtWidgets import QWidget


def history_direction(event: QKeyEvent) -> int:
    """-1 for undo and 1 for redo. Ctrl+Y is napari's, for 3D."""
    keys, modifiers = Qt.KeyboardModifier, event.modifiers()
    if event.key() != Qt.Key.Key_Z or modifiers & ~keys.ShiftModifier != keys.ControlModifier:
        return 0
    return 1 if modifiers & keys.ShiftModifier else -1


def leave_history_to_tab(control: QWidget) -> None:
    """A line of text has an undo of its own, which would take the keys."""
    control.installEventFilter(_PassOn(control))


class _PassOn(QObject):
    def eventFilter(self, control: QObject | None, event: QEvent | None) -> bool:
        if isinstance(event, QKeyEvent) and history_direction(event):
            event.ignore()
            return True
        return False
