"""A magicgui control for each of an op's parameters."""

from __future__ import annotations

import enum
import math
import re
from pathlib import Path
from typing import Any, Literal, get_args, get_origin

from magicgui import widgets
from pydantic.fields import FieldInfo
from qtpy.QtCore import QEvent, QObject, Qt
from qtpy.QtGui import QKeyEvent, QWheelEvent
from qtpy.QtWidgets import QLineEdit

from chunkplan._pipeline.op_text import format_value, parse_value

_INT_LIMIT = 2**31 - 1
_NUMBER = re.compile(r"-?(?:\d+\.?\d*|\.\d+)(?:[eE][-+]?\d+)?")


class Control:
    """Numbers other than ints are typed as text: that also takes "1, 2, 2", "0.5 um" and 1e-5."""

    def __init__(self, name: str, field: FieldInfo, value: Any) -> None:
        kind = field.annotation
        options: dict[str, Any] = {"name": name, "tooltip": field.description}
        self._initial, self._is_parsed = value, False
        self.widget: Any
        if kind is int and abs(value or 0) <= _INT_LIMIT:
            self.widget = widgets.SpinBox(
                value=value or 0, min=-_INT_LIMIT, max=_INT_LIMIT, **options
            )
        elif value is not None and (
            kind in (bool, str) or get_origin(kind) is Literal or isinstance(value, enum.Enum)
        ):
            self.widget = widgets.create_widget(value, annotation=kind, options=options)
        elif kind is Path:
            self.widget = widgets.FileEdit(value=value, nullable=True, **options)
        elif _is_typeable(value):
            self.widget, self._is_parsed = (
                widgets.LineEdit(value=format_value(value), **options),
                True,
            )
            is_whole = int in get_args(kind) and float not in get_args(kind)
            self.widget.native.installEventFilter(_Stepper(self.widget.native, is_whole))
        else:
            self.widget = widgets.Label(value=f"<{type(value).__name__}>", **options)
            self.widget.native.setTextFormat(Qt.TextFormat.PlainText)

    @property
    def value(self) -> Any:
        if isinstance(self.widget, widgets.Label):
            return self._initial
        if self._is_parsed and self.widget.value == format_value(self._initial):
            return self._initial
        return parse_value(self.widget.value) if self._is_parsed else self.widget.value


def starting_value(field: FieldInfo) -> Any:
    if not field.is_required():
        return field.get_default(call_default_factory=True)
    return field.examples[0] if field.examples else None


def _is_typeable(value: Any) -> bool:
    items = value if isinstance(value, tuple | list) else [value]
    return all(item is None or isinstance(item, int | float | str) for item in items)


class _Stepper(QObject):
    """The arrow keys and the wheel step every number in a line, as in a spin box."""

    def __init__(self, line: Any, is_whole: bool) -> None:
        super().__init__(line)
        self._is_whole = is_whole

    def eventFilter(self, line: QObject | None, event: QEvent | None) -> bool:
        direction = 0
        if isinstance(event, QKeyEvent) and event.type() == QEvent.Type.KeyPress:
            direction = (event.key() == Qt.Key.Key_Up) - (event.key() == Qt.Key.Key_Down)
        elif isinstance(event, QWheelEvent) and isinstance(line, QLineEdit) and line.hasFocus():
            direction = (event.angleDelta().y() > 0) - (event.angleDelta().y() < 0)
        if direction and isinstance(line, QLineEdit):
            # A size with a unit is a length, even where one in voxels must be whole.
            text = line.text()
            least = int(self._is_whole and not any(map(str.isalpha, text)))
            line.setText(_NUMBER.sub(lambda m: _stepped(float(m[0]), direction, least), text))
        return bool(direction)


def _stepped(number: float, direction: int, least_step: int) -> str:
    if not math.isfinite(number):
        return str(number)
    step = 10 ** math.floor(math.log10(abs(number) / 2) - 0.5) if number else 0.1
    return f"{number + direction * max(step, least_step):.10g}"
