"""The control for a number or a size: a line to type in, over a slider."""

from __future__ import annotations

import math
import re
from typing import Any

from magicgui import widgets
from pydantic.fields import FieldInfo
from qtpy.QtCore import QEvent, QObject, Qt, Signal
from qtpy.QtGui import QKeyEvent, QMouseEvent
from qtpy.QtWidgets import QPushButton, QSlider, QStyle

from chunkplan._grid import ArrayInfo
from chunkplan._pipeline.op_text import format_value, parse_channels, parse_value
from chunkplan._viewer.widgets.editor.fields import Line
from chunkplan._viewer.widgets.editor.pacer import Pace
from chunkplan._viewer.widgets.editor.scales import Amount, Span, length_unit, stops_for
from chunkplan._viewer.widgets.editor.traits import Traits
from chunkplan._viewer.widgets.manners import give_manners
from chunkplan._viewer.widgets.parts import restyle, tip
from chunkplan.ops._hints import Hint

_NUMBER = re.compile(r"-?(?:\d+\.?\d*|\.\d+)(?:[eE][-+]?\d+)?")
_HANDLE_WIDTH, _UNIT_WIDTH = 16, 32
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
        self._traits, self._is_held = traits, False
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
            self._info, self._span = info, span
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
        amount, unit = Amount.of(self.value), self._anchor.unit if self._anchor else ""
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
        self._is_held, slider = True, self.slider
        last, room = slider.maximum(), slider.width() - _HANDLE_WIDTH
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
