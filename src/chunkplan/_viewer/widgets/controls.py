"""The controls for an op's parameters."""

from __future__ import annotations

import enum
import math
import re
from collections.abc import Sequence
from pathlib import Path
from typing import Any, Literal, get_args, get_origin

from magicgui import widgets
from pydantic.fields import FieldInfo
from qtpy.QtCore import QEvent, QObject, QPointF, Qt, Signal
from qtpy.QtGui import QKeyEvent, QMouseEvent, QPainter, QPainterPath, QPaintEvent, QPalette, QPen
from qtpy.QtWidgets import (
    QHBoxLayout,
    QPushButton,
    QSizePolicy,
    QSlider,
    QStyle,
    QVBoxLayout,
    QWidget,
)

from chunkplan._graph.source import Source
from chunkplan._grid import ArrayInfo
from chunkplan._pipeline.catalogue import format_value, parse_channels, parse_value
from chunkplan._pipeline.open import name_in
from chunkplan._pipeline.pipeline import Pipeline
from chunkplan._viewer.inputs import layer_named
from chunkplan._viewer.napari_private import Layer
from chunkplan._viewer.overlay.colouring import FAILED, LOOKS
from chunkplan._viewer.widgets.auto import Amount, Span, Traits, length_unit, stops_for
from chunkplan._viewer.widgets.draft import Pace
from chunkplan._viewer.widgets.parts import (
    ElidedLabel,
    error_label,
    give_manners,
    restyle,
    show_message,
    tip,
)
from chunkplan.ops._fields import Hint

# --- Ctrl+Z and Ctrl+Shift+Z, which act on the steps wherever in the tab the focus is.


def history_direction(event: QKeyEvent) -> int:
    """-1 for undo and 1 for redo. Ctrl+Y is napari's, for 3D."""
    keys = Qt.KeyboardModifier
    modifiers = event.modifiers()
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


# --- A small button with a drawn glyph.

_SIDE = 22
_GLYPH_SIDE = 16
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


# --- A row with a magicgui control, for each of an op's fields.

_MARK = f"QLineEdit, QComboBox {{ border: 1px solid {LOOKS[FAILED].colour}; }}"


class Control(QWidget):
    edited = Signal(str, object, object)
    """With the field's name, the value and its `Pace`."""
    finished = Signal()
    """A run of edits is over."""

    def __init__(self, name: str, field: FieldInfo, widget: Any, share: int = 1) -> None:
        """The magicgui `widget` is `share` times as wide as the label."""
        super().__init__()
        self.name = name
        self.widget = widget
        self.error = error_label()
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
        self.widget.choose_btn.text = " … "
        self.widget.choose_btn.tooltip = "Choose a file"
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


# --- The control for a number or a size: a line to type in, over a slider.

_NUMBER = re.compile(r"-?(?:\d+\.?\d*|\.\d+)(?:[eE][-+]?\d+)?")
_HANDLE_WIDTH = 16
_UNIT_WIDTH = 32
_CHANNELS_SHARE = 5
_UNSET = """
QSlider::handle:horizontal { background: rgba(128, 128, 128, 110); }
QSlider::sub-page:horizontal { background: transparent; }
"""


class Number(Line):
    unit_switched = Signal(str)
    """With the field's name."""

    def __init__(self, name: str, field: FieldInfo, traits: Traits) -> None:
        super().__init__(name, field, traits.is_optional)
        self._traits = traits
        self._is_held = False
        self._anchor: Amount | None = None
        """The value as it was last typed. Sliding keeps its ratios, which rounding would wear."""
        self._info: ArrayInfo | None = None
        self._span: Span | None = None
        self.stops: list[float] = []
        self._slider = widgets.Slider(readout=False)
        self._slider.native.setObjectName("clear")
        self.slider: QSlider = self._slider.native.findChild(QSlider)
        self.slider.setAccessibleName(self.widget.native.accessibleName())
        self.unit_button = QPushButton()
        self.unit_button.setFixedWidth(_UNIT_WIDTH)
        self.unit_button.setFocusPolicy(Qt.FocusPolicy.TabFocus)
        self.line.addWidget(self.unit_button)
        self.unit_button.setVisible(traits.is_size)
        self.column.insertWidget(1, self._slider.native)
        self._slider.changed.connect(self._on_slide)
        self.slider.sliderReleased.connect(self._on_release)
        self.unit_button.clicked.connect(self._on_unit)
        give_manners(self.slider)
        for each in (self.slider, self.widget.native):
            each.installEventFilter(self)

    def set_surroundings(self, info: ArrayInfo | None, span: Span | None) -> None:
        """The image, and the values that reach the op."""
        if (info, span) != (self._info, self._span):
            self._info = info
            self._span = span
            self._lay_stops()

    def eventFilter(self, part: QObject | None, event: QEvent | None) -> bool:
        kind = event and event.type()
        if part is self.slider:
            if isinstance(event, QMouseEvent) and kind == QEvent.Type.MouseButtonPress:
                self._grab(event)
            elif kind == QEvent.Type.FocusOut:
                self.finished.emit()
            elif kind == QEvent.Type.MouseButtonRelease and not self.slider.isSliderDown():
                self._on_release()
            return False
        direction = 0
        if isinstance(event, QKeyEvent) and kind == QEvent.Type.KeyPress:
            direction = (event.key() == Qt.Key.Key_Up) - (event.key() == Qt.Key.Key_Down)
        if direction:
            self._step(direction)
        return bool(direction)

    def _show(self) -> None:
        super()._show()
        self._take_as_anchor()

    def _on_change(self) -> None:
        super()._on_change()
        self._take_as_anchor()

    def _parsed(self, text: str) -> Any:
        return parse_channels(text) if self._traits.is_per_channel else parse_value(text)

    def _take_as_anchor(self) -> None:
        self._anchor = Amount.of(self.value)
        # Values for several channels need more room than their label.
        is_long = isinstance(self.value, dict)
        self.line.setStretch(1, _CHANNELS_SHARE if is_long else 1)
        self.widget.native.setToolTip(tip(format_value(self.value)) if is_long else "")
        self._lay_stops()

    def _lay_stops(self) -> None:
        # They must not shift under the pointer.
        if self._is_held:
            return
        stops = self.stops = stops_for(self._traits, self._anchor, self._info, self._span)
        amount = Amount.of(self.value)
        unit = self._anchor.unit if self._anchor else ""
        if amount is not None and stops:
            lead = min(max(amount.lead, stops[0]), stops[-1])
            at = stops.index(min(stops, key=lambda stop: abs(stop - lead)))
        else:
            at = len(stops) - 1 if self.name == "high" else 0
        with self._slider.changed.blocked():
            self._slider.max = max(len(stops) - 1, 0)
            self.slider.setValue(at)
        self.slider.setEnabled(len(stops) > 1)
        self.slider.setPageStep(max(len(stops) // 10, 1))
        restyle(self.slider, _UNSET if amount is None else "")
        if stops:
            ends = f"From {stops[0]:g} to {stops[-1]:g} {unit}".strip()
            self.slider.setToolTip(tip(f"{ends}. Type a value to go beyond."))
        self._show_unit(unit, has_amount=amount is not None)

    def _show_unit(self, unit: str, *, has_amount: bool) -> None:
        other = "voxels" if unit else length_unit(self._info)
        self.unit_button.setText(unit.replace("um", "µm")[:3] or "px")
        self.unit_button.setEnabled(other is not None and has_amount)
        self.unit_button.setToolTip(
            f"Give it in {other}" if other else "In voxels. For lengths, set the units under Source"
        )

    def _grab(self, press: QMouseEvent) -> None:
        """The handle jumps to a press beside it, and so is dragged from there."""
        if press.button() != Qt.MouseButton.LeftButton:
            return
        self.finished.emit()
        self._is_held = True
        slider = self.slider
        last = slider.maximum()
        room = slider.width() - _HANDLE_WIDTH
        x = round(press.position().x()) - _HANDLE_WIDTH // 2
        handle = QStyle.sliderPositionFromValue(0, last, slider.value(), room)
        if abs(x - handle) >= _HANDLE_WIDTH // 2 - 1:
            slider.setValue(QStyle.sliderValueFromPosition(0, last, x, room))

    def _on_release(self) -> None:
        self._is_held = False
        self.finished.emit()
        self._lay_stops()

    def _on_slide(self, at: int) -> None:
        anchor = self._anchor or Amount(((self.stops[at], ""),), is_per_axis=False)
        restyle(self.slider, "")
        self._send_shown(anchor.led_by(self.stops[at], self._traits))

    def _step(self, direction: int) -> None:
        """Every number in the line, as in a spin box."""
        text = self.widget.value
        if isinstance(self.value, dict):
            self._send_shown(
                {k: _with_steps(format_value(v), direction, 0) for k, v in self.value.items()}
            )
            self._take_as_anchor()
            return
        if Hint.CHANNEL in self._traits.hints and isinstance(self.value, str):
            return
        # A size with a unit is a length, even where one in voxels must be whole.
        least = int(self._traits.is_whole and not any(map(str.isalpha, text)))
        if _NUMBER.search(text):
            self._send_shown(_with_steps(text, direction, least))
            self._take_as_anchor()

    def _send_shown(self, value: Any) -> None:
        with self.widget.changed.blocked():
            self.widget.value = format_value(value)
        self.widget.native.setCursorPosition(0)
        self._send(value, Pace.SLID)

    def _on_unit(self) -> None:
        self.unit_switched.emit(self.name)


def _with_steps(text: str, direction: int, least_step: int) -> Any:
    return parse_value(_NUMBER.sub(lambda m: _stepped(float(m[0]), direction, least_step), text))


def _stepped(number: float, direction: int, least_step: int) -> str:
    if not math.isfinite(number):
        return str(number)
    step = 10 ** math.floor(math.log10(abs(number) / 2) - 0.5) if number else 0.1
    return f"{number + direction * max(step, least_step):.10g}"


# --- The control for a parameter that is another image.


class Picker(Control):
    """It sends a layer. A value that is none, from a script say, has an entry of its own."""

    # magicgui asks for the choices before there are any.
    _entries: Sequence[tuple[str, Any]] = ()

    def __init__(self, name: str, field: FieldInfo, is_optional: bool) -> None:
        super().__init__(name, field, widgets.ComboBox(choices=self._choices), share=3)
        self._is_optional = is_optional
        self._layers: Sequence[Layer] = []

    def set_layers(self, layers: Sequence[Layer]) -> None:
        self._layers = layers
        with self.widget.changed.blocked():
            self._show()

    def _choices(self, _: object) -> list[tuple[str, int]]:
        return [(title, number) for number, (title, _) in enumerate(self._entries)]

    def _show(self) -> None:
        name = name_in(self.value)
        present = layer_named(name, self._layers) if name else None
        # Choices of one title would merge, so those that are no layer have a blank after them.
        entries: list[tuple[str, Any]] = []
        if self.value is None or self._is_optional:
            entries.append(("none " if self._is_optional else "choose a layer ", None))
        if self.value is not None and present is None:
            entries.append((f"{_title(self.value)} ", self.value))
        at = len(entries) - 1 if present is None else len(entries) + self._layers.index(present)
        self._entries = [*entries, *((layer.name, layer) for layer in self._layers)]
        if [title for title, _ in self._entries] != list(self._titles):
            self.widget.choices = ()
            self.widget.reset_choices()
        self.widget.value = at
        self.widget.native.setToolTip(tip(self._entries[at][0]))

    @property
    def _titles(self) -> list[str]:
        combo = self.widget.native
        return [combo.itemText(number) for number in range(combo.count())]

    def _on_change(self) -> None:
        self._send(self._entries[self.widget.value][1], Pace.NOW)


def _title(value: Any) -> str:
    if (name := name_in(value)) is not None:
        return f"{name} (not a layer)"
    own = (
        value
        if isinstance(value, str)
        else value.name
        if isinstance(value, Source | Pipeline)
        else None
    )
    return str(own or f"<{type(value).__name__}>")
