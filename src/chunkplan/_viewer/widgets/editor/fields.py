"""A row with a magicgui control, for each of an op's fields."""

from __future__ import annotations

import enum
from pathlib import Path
from typing import Any, Literal, get_args, get_origin

from magicgui import widgets
from pydantic.fields import FieldInfo
from qtpy.QtCore import Qt, Signal
from qtpy.QtWidgets import QHBoxLayout, QSizePolicy, QVBoxLayout, QWidget

from chunkplan._pipeline.op_text import format_value, parse_value
from chunkplan._viewer.overlay.looks import FAILED, LOOKS
from chunkplan._viewer.widgets.editor.history_keys import leave_history_to_tab
from chunkplan._viewer.widgets.editor.pacer import Pace
from chunkplan._viewer.widgets.manners import give_manners
from chunkplan._viewer.widgets.parts import ElidedLabel, error_label, restyle, show_message, tip

_MARK = f"QLineEdit, QComboBox {{ border: 1px solid {LOOKS[FAILED].colour}; }}"


class Control(QWidget):
    edited = Signal(str, object, object)
    """With the field's name, the value and its `Pace`."""
    finished = Signal()
    """A run of edits is over."""

    def __init__(self, name: str, field: FieldInfo, widget: Any, share: int = 1) -> None:
        """The magicgui `widget` is `share` times as wide as the label."""
        super().__init__()
        self.name, self.widget, self.error = name, widget, error_label()
        self.value: Any = self
        self.setObjectName("clear")
        label = ElidedLabel()
        label.setText(title := field.title or name.replace("_", " "))
        for each in (self, label):
            each.setToolTip(tip(title, field.description))
        widget.native.setAccessibleName(title)
        self.line, self.column = QHBoxLayout(), QVBoxLayout(self)
        self.line.setSpacing(3)
        self.line.addWidget(label, stretch=1)
        self.line.addWidget(widget.native, stretch=share)
        if share:
            widget.native.setSizePolicy(QSizePolicy.Policy.Ignored, QSizePolicy.Policy.Fixed)
        self.column.setContentsMargins(0, 0, 0, 0)
        self.column.setSpacing(1)
        self.column.addLayout(self.line)
        self.column.addWidget(self.error)
        give_manners(widget.native)
        leave_history_to_tab(widget.native)
        widget.changed.connect(self._on_change)

    def show_value(self, value: Any) -> None:
        """What it has just sent is left as the user typed it."""
        if value is not self.value:
            self.value = value
            with self.widget.changed.blocked():
                self._show()

    def mark(self, problem: str) -> None:
        restyle(self.widget.native, _MARK if problem else "")
        show_message(self.error, problem)

    def _show(self) -> None:
        self.widget.value = self.value

    def _on_change(self) -> None:
        self._send(self.widget.value, Pace.NOW)

    def _send(self, value: Any, pace: Pace) -> None:
        self.value = value
        self.edited.emit(self.name, value, pace)


class Line(Control):
    """As text it also takes "1, 2, 2", "0.5 um" and 1e-5."""

    def __init__(self, name: str, field: FieldInfo, is_optional: bool) -> None:
        super().__init__(name, field, widgets.LineEdit())
        self._is_text = set(get_args(field.annotation) or [field.annotation]) <= {str, type(None)}
        self._is_optional = is_optional
        self.widget.native.setPlaceholderText("none" if is_optional else "")
        self.widget.native.editingFinished.connect(self.finished)

    def _show(self) -> None:
        self.widget.value = format_value(self.value)
        self.widget.native.setCursorPosition(0)

    def _on_change(self) -> None:
        text = self.widget.value
        value = (
            (text or (None if self._is_optional else "")) if self._is_text else self._parsed(text)
        )
        self._send(value, Pace.TYPED)

    def _parsed(self, text: str) -> Any:
        return parse_value(text)


class _File(Control):
    def __init__(self, name: str, field: FieldInfo) -> None:
        super().__init__(name, field, widgets.FileEdit(nullable=True), share=4)
        self.widget.native.setObjectName("clear")
        self.widget.choose_btn.text, self.widget.choose_btn.tooltip = " … ", "Choose a file"
        leave_history_to_tab(self.widget.line_edit.native)
        self.widget.line_edit.native.editingFinished.connect(self.finished)

    def _show(self) -> None:
        self.widget.line_edit.value = str(self.value or "")

    def _on_change(self) -> None:
        self._send(self.widget.value, Pace.TYPED)


class _Fixed(Control):
    """A value that cannot be typed, such as an array."""

    def __init__(self, name: str, field: FieldInfo) -> None:
        super().__init__(name, field, widgets.Label())
        self.widget.native.setTextFormat(Qt.TextFormat.PlainText)

    def _show(self) -> None:
        self.widget.value = f"<{type(self.value).__name__}>"


class _Choice(Control):
    def __init__(self, name: str, field: FieldInfo, options: list[Any]) -> None:
        titles = [
            o.name if isinstance(o, enum.Enum) else format_value(o) or "none" for o in options
        ]
        choices = [(title, number) for number, title in enumerate(titles)]
        super().__init__(name, field, widgets.ComboBox(choices=choices))
        self._options = options

    def _show(self) -> None:
        is_known = self.value in self._options
        self.widget.native.setCurrentIndex(self._options.index(self.value) if is_known else -1)

    def _on_change(self) -> None:
        self._send(self._options[self.widget.value], Pace.NOW)


def plain_control(name: str, field: FieldInfo, value: Any, is_optional: bool) -> Control:
    """For what is neither a number nor an image."""
    if field.annotation is bool and value is not None:
        return Control(name, field, widgets.CheckBox(text=""), share=0)
    if options := _options(field.annotation):
        return _Choice(name, field, options)
    if Path in (field.annotation, *get_args(field.annotation)):
        return _File(name, field)
    return Line(name, field, is_optional) if is_typeable(value) else _Fixed(name, field)


def is_typeable(value: Any) -> bool:
    if isinstance(value, tuple | list):
        return all(map(is_typeable, value))
    return value is None or isinstance(value, int | float | str)


def _options(annotation: Any) -> list[Any]:
    """Empty unless it allows only a few values."""
    if get_origin(annotation) is Literal:
        return list(get_args(annotation))
    if isinstance(annotation, enum.EnumType):
        return list(annotation)
    if annotation is bool:
        return [False, True]
    others = [each for each in get_args(annotation) if each is not type(None)]
    is_optional = len(others) == 1 < len(get_args(annotation))
    return [None, *rest] if is_optional and (rest := _options(others[0])) else []
