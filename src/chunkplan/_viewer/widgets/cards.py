"""The cards of the Pipeline tab: one for each step, with a control for each of its parameters."""

from __future__ import annotations

import enum
import itertools
import math
import re
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any, Literal, get_args, get_origin

from qtpy.QtCore import QEvent, QObject, QPointF, QSignalBlocker, Qt, Signal
from qtpy.QtGui import QKeyEvent, QPainter, QPainterPath, QPaintEvent, QPalette, QPen
from qtpy.QtWidgets import (
    QApplication,
    QCheckBox,
    QComboBox,
    QLayout,
    QLineEdit,
    QMenu,
    QPushButton,
    QSizePolicy,
    QSlider,
    QStyle,
    QWidget,
)

from chunkplan._errors import describe
from chunkplan._graph.source import Source
from chunkplan._grid import ArrayInfo
from chunkplan._pipeline.binding import name_in
from chunkplan._pipeline.catalogue import format_value, parse_channels, parse_value
from chunkplan._pipeline.pipeline import Pipeline
from chunkplan._viewer.inputs import layer_named
from chunkplan._viewer.napari_private import Layer
from chunkplan._viewer.widgets import auto
from chunkplan._viewer.widgets.auto import Amount, Parameter, ValueRange
from chunkplan._viewer.widgets.controller import Controller, EditKind
from chunkplan._viewer.widgets.draft import Problem, Step, summary_of, title_of
from chunkplan._viewer.widgets.parts import (
    ERROR_COLOUR,
    Card,
    ElidedLabel,
    add,
    ask_for_file,
    button,
    changing_label,
    column_in,
    error_label,
    ignore_wheel,
    plain_label,
    restyle,
    row,
    show_message,
    tip,
)
from chunkplan.ops._fields import OTSU, percent_in

_AUTO_PIXELS = 52
_PERCENTILES_PIXELS = 70
_UNIT_PIXELS = 32
_HANDLE_PIXELS = 16
_ICON_BUTTON_PIXELS = 22
_GLYPH_PIXELS = 16
# Strokes in a square of _GLYPH_PIXELS. Two numbers are a line's end, and six a cubic curve.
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
_FLAT = "QPushButton:!hover:!checked, QPushButton:disabled { background: transparent; border: 0; }"
_DIM = "color: rgb(128, 128, 128);"
_MARKED = f"QLineEdit, QComboBox {{ border: 1px solid {ERROR_COLOUR}; }}"
_UNSET_SLIDER = """
QSlider::handle:horizontal { background: rgba(128, 128, 128, 110); }
QSlider::sub-page:horizontal { background: transparent; }
"""
# Values for several channels get this many times the width of their label.
_CHANNELS_STRETCH = 5
# The power of a unit, as in "um^3", is no number.
_NUMBER = re.compile(r"(?<![\w^*])-?(?:\d+\.?\d*|\.\d+)(?:[eE][-+]?\d+)?")


class OpList(QWidget):
    """The column of cards. An edit updates them, and builds none again."""

    def __init__(self, controller: Controller) -> None:
        super().__init__()
        self.cards: list[OpCard] = []
        self._controller = controller
        self._layers: Sequence[Layer] = []
        self._column = column_in(self, spacing=4)
        controller.changed.connect(self._refresh)
        application: Any = QApplication.instance()
        application.focusChanged.connect(self._on_focus)

    def set_layers(self, layers: Sequence[Layer]) -> None:
        """Set the layers that can be chosen as further inputs."""
        self._layers = layers
        for control in self.findChildren(LayerControl):
            control.set_layers(layers)

    def _refresh(self) -> None:
        known = {card.step.key: card for card in self.cards}
        cards = [
            known.get(step.key) or OpCard(self._controller, step, self._layers)
            for step in self._controller.draft.steps
        ]
        for card in set(self.cards) - set(cards):
            if card.isAncestorOf(QApplication.focusWidget()) and (tab := self.parentWidget()):
                tab.setFocus()
            self._column.removeWidget(card)
            card.hide()
            card.deleteLater()
        for index, card in enumerate(cards):
            if self._column.indexOf(card) != index:
                self._column.removeWidget(card)
                self._column.insertWidget(index, card)
                card.show()
        if cards != self.cards:
            self.cards = cards
            self._order_tab_stops()
        for index, card in enumerate(cards):
            card.refresh(index)

    def _order_tab_stops(self) -> None:
        """Make Tab go from top to bottom, and not in the order that the cards were made."""
        tab = self.parentWidget()
        widgets = _widgets_in(tab.layout() if tab else None)
        stops = [each for each in widgets if each.focusPolicy() & Qt.FocusPolicy.TabFocus]
        for first, second in itertools.pairwise(stops):
            QWidget.setTabOrder(first, second)

    def _on_focus(self, _: QWidget | None, focused: QWidget | None) -> None:
        for card in self.cards:
            if card.isAncestorOf(focused):
                self._controller.sampler.measure_range(card.step)


def _widgets_in(layout: QLayout | None) -> Iterator[QWidget]:
    for item in filter(None, map(layout.itemAt, range(layout.count()))) if layout else ():
        if (widget := item.widget()) is not None:
            yield widget
        yield from _widgets_in(widget.layout() if widget else item.layout())


class OpCard(Card):
    """Shows one step, and passes its edits to the controller."""

    def __init__(self, controller: Controller, step: Step, layers: Sequence[Layer]) -> None:
        super().__init__()
        self._controller = controller
        self._first_step = step
        self._add_title()
        self.controls = {
            name: _control_for(Parameter(step.cls, name, value), value, layers)
            for name, value in step.values.items()
        }
        self._folded = QWidget()
        self._folded.setObjectName("clear")
        folded = column_in(self._folded, spacing=2)
        for control in self.controls.values():
            (folded if control.parameter.is_folded else self.body).addWidget(control)
            control.edited.connect(self._set_value)
            control.finished.connect(controller.end_gesture)
            if isinstance(control, NumberControl):
                control.unit_switched.connect(self._switch_unit)
        self._add_footer(has_more=folded.count() > 0)
        self.error = error_label()
        self.note = changing_label(wraps=True)
        add(self.body, self._folded, self.error, self.note)
        self._unfold(any(map(self._is_folded_but_set, self.controls.values())))

    @property
    def step(self) -> Step:
        """The step as it is now, which may be ahead of what the card shows."""
        return self._controller.draft.find(self._first_step.key) or self._first_step

    def refresh(self, index: int) -> None:
        controller = self._controller
        step = self.step
        is_last = index == len(controller.draft.steps) - 1
        is_viewed = step.key is controller.state.viewed_key
        is_sampling = controller.sampler.is_auto_running(step)
        self.title.setText(f"{index + 1}. {title_of(step.cls)}")
        self.title.setToolTip(self._title_tip)
        restyle(self.title, self._title_style + _DIM * (step not in controller.state.active_steps))
        self.enable_box.setChecked(step.is_enabled)
        self.view_button.setChecked(is_viewed)
        self.up_button.setEnabled(index > 0)
        self.down_button.setEnabled(not is_last)
        self.auto_button.setText("…" if is_sampling else "Auto")

        fault = controller.fault
        problem = step.problem or (fault if fault and fault.step_key is step.key else Problem(""))
        info = controller.view.shown.root.info() if controller.view else None
        found = controller.found.of(step)
        if isinstance(found, Exception):
            problem = problem if problem.text else Problem(describe(found))
            found = {}
        for name, control in self.controls.items():
            control.show_value(step.values[name])
            control.mark(problem.text if name == problem.field else "")
            if name == problem.field and control.parameter.is_folded:
                self._unfold(True)
            if isinstance(control, NumberControl):
                control.set_input(info, controller.sampler.ranges.get(step.key))
                control.show_found(found.get(name))
        general_problem = problem.text if problem.field is None else ""
        show_message(self.error, general_problem or controller.warning_for(step))
        if step.is_starting and is_sampling:
            show_message(self.note, "Finding first values in the image…")
        else:
            show_message(self.note, "Shown up to here" if is_viewed and not is_last else "")

    def enterEvent(self, event: QEvent | None) -> None:
        self._controller.sampler.measure_range(self.step)

    def _add_title(self) -> None:
        self.enable_box = QCheckBox()
        self.enable_box.setToolTip("Untick to skip this step")
        self.enable_box.setAccessibleName("Enabled")
        self.enable_box.clicked.connect(self._set_enabled)
        self.title = ElidedLabel(bold=True)
        self._title_style = self.title.styleSheet()
        self._title_tip = tip(title_of(self.step.cls), summary_of(self.step.cls))
        self.view_button = IconButton("eye", "View the result after this step", self._view)
        self.view_button.setCheckable(True)
        self.up_button = IconButton("up", "Move it earlier", self._move_up)
        self.down_button = IconButton("down", "Move it later", self._move_down)
        self.remove_button = IconButton("cross", "Remove it", self._remove)
        buttons = (self.view_button, self.up_button, self.down_button, self.remove_button)
        line = row(self.enable_box, self.title, *buttons, stretch=1)
        line.setSpacing(0)
        self.body.addLayout(line)

    def _add_footer(self, *, has_more: bool) -> None:
        self.more_button = button("", "", self._toggle_folded)
        self.more_button.setStyleSheet(_FLAT + "QPushButton { padding: 1px 2px; }")
        self.more_button.setFocusPolicy(Qt.FocusPolicy.TabFocus)
        self.percentiles = QLineEdit(format_value(auto.DEFAULT_PERCENTILES))
        self.percentiles.setToolTip("The percentiles that Auto takes for low and high")
        self.percentiles.setFixedWidth(_PERCENTILES_PIXELS)
        self.percentiles.returnPressed.connect(self._start_auto)
        pass_on_undo_keys(self.percentiles)
        sign = plain_label("%")
        uses_percentiles = auto.uses_percentiles(self.step.cls)
        how = "from these percentiles of" if uses_percentiles else "by Otsu's method, from"
        hint = f"Set it {how} each channel of this step's input on screen"
        self.auto_button = button("Auto", hint, self._start_auto)
        self.auto_button.setFixedWidth(_AUTO_PIXELS)
        line = row(self.more_button, self.percentiles, sign, self.auto_button)
        line.insertStretch(1)
        self.body.addLayout(line)
        self.more_button.setVisible(has_more)
        self.percentiles.setVisible(uses_percentiles)
        sign.setVisible(uses_percentiles)
        self.auto_button.setVisible(auto.has_auto(self.step.cls))

    def _is_folded_but_set(self, control: Control) -> bool:
        parameter = control.parameter
        value = self.step.values[parameter.name]
        return parameter.is_folded and _is_typeable(value) and value != parameter.field.default

    def _toggle_folded(self) -> None:
        self._unfold(self._folded.isHidden())

    def _unfold(self, is_open: bool) -> None:
        self._folded.setVisible(is_open)
        self.more_button.setText("▾ More" if is_open else "▸ More")

    def _set_enabled(self) -> None:
        step = replace(self.step, is_enabled=self.enable_box.isChecked())
        self._controller.commit(self._controller.draft.replacing(step))

    def _view(self) -> None:
        self._controller.toggle_viewed(self.step)

    def _move_up(self) -> None:
        self._controller.commit(self._controller.draft.moving(self.step, -1))

    def _move_down(self) -> None:
        self._controller.commit(self._controller.draft.moving(self.step, 1))

    def _remove(self) -> None:
        self._controller.commit(self._controller.draft.without(self.step))

    def _start_auto(self) -> None:
        percentiles = parse_value(self.percentiles.text().replace("%", ""))
        self._controller.sampler.start_auto(self.step, percentiles)

    def _set_value(self, name: str, value: Any, kind: EditKind) -> None:
        self._controller.set_value(self.step, name, value, kind)

    def _switch_unit(self, name: str) -> None:
        self._controller.switch_unit(self.step, name)


# Controls


def _control_for(parameter: Parameter, value: Any, layers: Sequence[Layer]) -> Control:
    annotation = parameter.field.annotation
    if parameter.is_image:
        return LayerControl(parameter, layers)
    if parameter.is_per_channel or (parameter.is_number and _is_typeable(value)):
        return NumberControl(parameter)
    if annotation is bool and value is not None:
        return CheckControl(parameter)
    if options := _options(annotation):
        return ChoiceControl(parameter, [(_option_title(each), each) for each in options])
    if Path in (annotation, *get_args(annotation)):
        return FileControl(parameter)
    return TextControl(parameter) if _is_typeable(value) else Control(parameter, plain_label())


class Control(QWidget):
    """A parameter's name, its `widget` and its error. This base class only names a value's type."""

    edited = Signal(str, object, object)
    """With the parameter's name, the value and the `EditKind`."""
    finished = Signal()
    """A drag or a run of typing is over."""

    def __init__(self, parameter: Parameter, widget: Any, stretch: int = 1) -> None:
        """`widget` is `stretch` times as wide as the name, or with 0 as wide as it needs."""
        super().__init__()
        self.parameter = parameter
        self.widget = widget
        self.error = error_label()
        # No value is this object, so the first is always shown.
        self._value: Any = object()
        self.setObjectName("clear")
        title = parameter.field.title or parameter.name.replace("_", " ")
        label = ElidedLabel()
        label.setText(title)
        for each in (self, label):
            each.setToolTip(tip(title, parameter.field.description))
        widget.setAccessibleName(title)
        if stretch:
            widget.setSizePolicy(QSizePolicy.Policy.Ignored, QSizePolicy.Policy.Fixed)
        ignore_wheel(widget)
        pass_on_undo_keys(widget)
        self._line = row(label, widget, stretch=0)
        self._line.setStretch(1, stretch)
        self._line.setSpacing(3)
        self._column = column_in(self, spacing=1)
        add(self._column, self._line, self.error)

    def show_value(self, value: Any) -> None:
        """Show a value. One that the control has just sent stays as the user typed it."""
        if value is not self._value:
            self._value = value
            with QSignalBlocker(self.widget):
                self._show()

    def mark(self, problem: str) -> None:
        restyle(self.widget, _MARKED if problem else "")
        show_message(self.error, problem)

    def _show(self) -> None:
        self.widget.setText(f"<{type(self._value).__name__}>")

    def _send(self, value: Any, kind: EditKind = EditKind.CLICK) -> None:
        self._value = value
        self.edited.emit(self.parameter.name, value, kind)


class CheckControl(Control):
    def __init__(self, parameter: Parameter) -> None:
        super().__init__(parameter, QCheckBox(), stretch=0)
        self.widget.toggled.connect(self._on_toggled)

    def _show(self) -> None:
        self.widget.setChecked(bool(self._value))

    def _on_toggled(self, is_checked: bool) -> None:
        self._send(is_checked)


class ChoiceControl(Control):
    """A list of `choices`, each a title and a value."""

    def __init__(
        self, parameter: Parameter, choices: list[tuple[str, Any]], stretch: int = 1
    ) -> None:
        super().__init__(parameter, QComboBox(), stretch)
        self._choices = choices
        self.widget.addItems([title for title, _ in choices])
        self.widget.currentIndexChanged.connect(self._on_chosen)

    def _show(self) -> None:
        values = [value for _, value in self._choices]
        self.widget.setCurrentIndex(values.index(self._value) if self._value in values else -1)

    def _on_chosen(self, index: int) -> None:
        self._send(self._choices[index][1])


class LayerControl(ChoiceControl):
    """A list of layers for a further input. A value that is no layer has an entry of its own."""

    def __init__(self, parameter: Parameter, layers: Sequence[Layer]) -> None:
        super().__init__(parameter, [], stretch=3)
        self._layers = layers

    def set_layers(self, layers: Sequence[Layer]) -> None:
        self._layers = layers
        with QSignalBlocker(self.widget):
            self._show()

    def _show(self) -> None:
        name = name_in(self._value)
        layer = layer_named(name, self._layers) if name else None
        others: list[tuple[str, Any]] = []
        if self._value is None or self.parameter.is_optional:
            others.append(("none" if self.parameter.is_optional else "choose a layer", None))
        if self._value is not None and layer is None:
            others.append((_input_title(self._value), self._value))
        old_titles = [title for title, _ in self._choices]
        self._choices = [*others, *((each.name, each) for each in self._layers)]
        if (titles := [title for title, _ in self._choices]) != old_titles:
            self.widget.clear()
            self.widget.addItems(titles)
        index = len(others) + (-1 if layer is None else self._layers.index(layer))
        self.widget.setCurrentIndex(index)
        self.widget.setToolTip(tip(titles[index]))


class TextControl(Control):
    """A line of text, which unlike a spin box also takes "1, 2, 2", "0.5 um" and 1e-5."""

    def __init__(self, parameter: Parameter, stretch: int = 1) -> None:
        super().__init__(parameter, QLineEdit(), stretch)
        self.widget.setPlaceholderText("none" if parameter.is_optional else "")
        self.widget.textChanged.connect(self._on_typed)
        self.widget.editingFinished.connect(self.finished)

    def _show(self) -> None:
        self.widget.setText(format_value(self._value))
        self.widget.setCursorPosition(0)

    def _on_typed(self, text: str) -> None:
        self._send(self._parse(text), EditKind.TYPING)

    def _parse(self, text: str) -> Any:
        annotation = self.parameter.field.annotation
        if set(get_args(annotation) or [annotation]) <= {str, type(None)}:
            return text or (None if self.parameter.is_optional else "")
        return parse_channels(text) if self.parameter.is_per_channel else parse_value(text)


class FileControl(TextControl):
    def __init__(self, parameter: Parameter) -> None:
        super().__init__(parameter, stretch=4)
        self.browse_button = button(" … ", "Choose a file", self._browse)
        self._line.addWidget(self.browse_button)

    def _parse(self, text: str) -> Path | None:
        return Path(text) if text else None

    def _browse(self) -> None:
        folder = str(Path(self.widget.text()).parent)
        ask_for_file(self, "Choose a file", folder, "", self._on_chosen)

    def _on_chosen(self, path: str) -> None:
        self.widget.setText(path)


class NumberControl(TextControl):
    """A line for a number or a size, over a slider whose positions stand for `stops`."""

    unit_switched = Signal(str)
    """With the parameter's name."""

    def __init__(self, parameter: Parameter) -> None:
        super().__init__(parameter)
        self.stops: list[float] = []
        self._typed: Amount | None = None
        """The value as it was last typed. Sliding keeps its ratios, which rounding would wear."""
        self._input: tuple[ArrayInfo | None, ValueRange | None] = (None, None)
        self._found: Any = None
        self.unit_button = button("", "", self._on_unit)
        self.unit_button.setFixedWidth(_UNIT_PIXELS)
        self.unit_button.setFocusPolicy(Qt.FocusPolicy.TabFocus)
        self._line.addWidget(self.unit_button)
        self.unit_button.setVisible(parameter.is_size or parameter.is_object_size)
        self.found_label = changing_label(wraps=True)
        self.found_label.setStyleSheet(_DIM)
        self.found_label.hide()
        self._column.insertWidget(1, self.found_label)
        if parameter.is_intensity:
            self._add_words()
        self.slider = _Slider(Qt.Orientation.Horizontal)
        self.slider.setAccessibleName(self.widget.accessibleName())
        self.slider.valueChanged.connect(self._on_slide)
        self.slider.gesture_ended.connect(self.finished)
        self.slider.gesture_ended.connect(self._update_slider)
        ignore_wheel(self.slider)
        self._column.insertWidget(1, self.slider)
        self.widget.installEventFilter(self)

    def set_input(self, info: ArrayInfo | None, values: ValueRange | None) -> None:
        """Fit the slider to the image, and to the range of the values that reach the op."""
        if (info, values) != self._input:
            self._input = (info, values)
            self._update_slider()

    def show_found(self, value: Any) -> None:
        """Show the number, or each channel's, that was found for a word, or text until then."""
        is_found = not isinstance(value, str | None)
        text = f"Found: {format_value(auto.briefly(value))}" if is_found else value or ""
        show_message(self.found_label, text)
        if value != self._found:
            self._found = value
            self._take_as_typed()

    def _add_words(self) -> None:
        self.word_menu = QMenu(self)
        for word in auto.USUAL_WORDS:
            action: Any = self.word_menu.addAction(word)
            action.triggered.connect(self._on_word)
        hint = f"Leave it to each image and channel: {OTSU}, or a percentile"
        self.word_button = IconButton("down", hint, self._show_words)
        self._line.addWidget(self.word_button)

    def _show_words(self) -> None:
        self.word_menu.popup(self.word_button.mapToGlobal(self.word_button.rect().bottomLeft()))

    def _on_word(self) -> None:
        action: Any = self.sender()
        self._show_and_send(action.text(), EditKind.CLICK)
        self._take_as_typed()

    def eventFilter(self, line: QObject | None, event: QEvent | None) -> bool:
        if not isinstance(event, QKeyEvent) or event.type() != QEvent.Type.KeyPress:
            return False
        if direction := (event.key() == Qt.Key.Key_Up) - (event.key() == Qt.Key.Key_Down):
            self._step(direction)
        return bool(direction)

    def _show(self) -> None:
        super()._show()
        self._take_as_typed()

    def _on_typed(self, text: str) -> None:
        super()._on_typed(text)
        self._take_as_typed()

    def _take_as_typed(self) -> None:
        self._typed = self._amount()
        is_long = isinstance(self._value, dict)
        self._line.setStretch(1, _CHANNELS_STRETCH if is_long else 1)
        self.widget.setToolTip(tip(format_value(self._value)) if is_long else "")
        self._update_slider()

    def _amount(self) -> Amount | None:
        """Return the value, or else what was found for it, from where a drag goes on."""
        return Amount.of(self._value) or Amount.of(self._found)

    def _update_slider(self) -> None:
        # The stops must not shift under the pointer.
        if self.slider.is_held:
            return
        info, values = self._input
        stops = self.stops = auto.slider_stops(self.parameter, self._typed, info, values)
        amount = self._amount()
        unit = self._typed.unit if self._typed else ""
        if amount is not None and stops:
            number = min(max(amount.largest, stops[0]), stops[-1])
            position = stops.index(min(stops, key=lambda stop: abs(stop - number)))
        else:
            position = len(stops) - 1 if self.parameter.name in ("high", "max") else 0
        with QSignalBlocker(self.slider):
            self.slider.setMaximum(max(len(stops) - 1, 0))
            self.slider.setValue(position)
        self.slider.setEnabled(len(stops) > 1)
        self.slider.setPageStep(max(len(stops) // 10, 1))
        restyle(self.slider, _UNSET_SLIDER if amount is None else "")
        if stops:
            ends = f"From {stops[0]:g} to {stops[-1]:g} {unit}".strip()
            self.slider.setToolTip(tip(f"{ends}. Type a value to go beyond."))
        other = "voxels" if unit else auto.length_unit(info)
        if other and not unit and self.parameter.is_object_size:
            other = f"square or cubic {other}"
        label = unit.replace("um", "µm").replace("^2", "²").replace("^3", "³")
        self.unit_button.setText(label[:3] or "px")
        self.unit_button.setEnabled(other is not None and amount is not None)
        self.unit_button.setToolTip(
            f"Give it in {other}" if other else "In voxels. For lengths, set the units under Source"
        )

    def _on_slide(self, position: int) -> None:
        number = self.stops[position]
        typed = self._typed or Amount(((number, ""),), is_per_axis=False)
        restyle(self.slider, "")
        self._show_and_send(typed.scaled_to(number, self.parameter))

    def _step(self, direction: int) -> None:
        """Step every number in the line up (1) or down (-1), as a spin box does."""
        text = self.widget.text()
        if isinstance(self._value, dict):
            value = {k: _stepped(format_value(v), direction, 0) for k, v in self._value.items()}
        elif _NUMBER.search(text) and not (
            self.parameter.is_channel and isinstance(self._value, str)
        ):
            # A size with a unit is a length, even where one in voxels must be whole.
            is_whole = self.parameter.is_whole and not any(map(str.isalpha, text))
            value = _stepped(text, direction, min_step=int(is_whole))
        else:
            return
        self._show_and_send(value)
        self._take_as_typed()

    def _show_and_send(self, value: Any, kind: EditKind = EditKind.DRAG) -> None:
        with QSignalBlocker(self.widget):
            self.widget.setText(format_value(value))
        self.widget.setCursorPosition(0)
        self._send(value, kind)

    def _on_unit(self) -> None:
        self.unit_switched.emit(self.parameter.name)


class _Slider(QSlider):
    """A slider whose handle jumps to a press beside it, and so is dragged from there."""

    gesture_ended = Signal()
    is_held = False

    def mousePressEvent(self, event: Any) -> None:
        if event.button() == Qt.MouseButton.LeftButton:
            self.gesture_ended.emit()
            self.is_held = True
            length = self.width() - _HANDLE_PIXELS
            x = round(event.position().x()) - _HANDLE_PIXELS // 2
            handle = QStyle.sliderPositionFromValue(0, self.maximum(), self.value(), length)
            if abs(x - handle) >= _HANDLE_PIXELS // 2 - 1:
                self.setValue(QStyle.sliderValueFromPosition(0, self.maximum(), x, length))
        super().mousePressEvent(event)

    def mouseReleaseEvent(self, event: Any) -> None:
        super().mouseReleaseEvent(event)
        if not self.isSliderDown():
            self.is_held = False
            self.gesture_ended.emit()

    def focusOutEvent(self, event: Any) -> None:
        super().focusOutEvent(event)
        self.gesture_ended.emit()


def _stepped(text: str, direction: int, min_step: int) -> Any:
    """Return the value of a text with each number changed by a round step, of about a tenth."""
    if (percent := percent_in(text)) is not None:
        step = 1 if 1 <= min(percent, percent + direction) <= 98 else 0.1
        return f"{min(max(round(percent + direction * step, 10), 0), 100):.10g}%"

    def step_one(match: re.Match[str]) -> str:
        if not math.isfinite(number := float(match[0])):
            return str(number)
        step = 10 ** math.floor(math.log10(abs(number) / 2) - 0.5) if number else 0.1
        return f"{number + direction * max(step, min_step):.10g}"

    return parse_value(_NUMBER.sub(step_one, text))


def _is_typeable(value: Any) -> bool:
    if isinstance(value, tuple | list):
        return all(map(_is_typeable, value))
    return value is None or isinstance(value, int | float | str)


def _options(annotation: Any) -> list[Any]:
    """Return the values that a type allows if they are few, and else an empty list."""
    if get_origin(annotation) is Literal:
        return list(get_args(annotation))
    if isinstance(annotation, enum.EnumType):
        return list(annotation)
    if annotation is bool:
        return [False, True]
    others = [each for each in get_args(annotation) if each is not type(None)]
    is_optional = len(others) == 1 < len(get_args(annotation))
    return [None, *rest] if is_optional and (rest := _options(others[0])) else []


def _option_title(option: Any) -> str:
    return option.name if isinstance(option, enum.Enum) else format_value(option) or "none"


def _input_title(value: Any) -> str:
    if (name := name_in(value)) is not None:
        return f"{name} (not a layer)"
    title = value.name if isinstance(value, Source | Pipeline) else value
    return title if isinstance(title, str) and title else f"<{type(value).__name__}>"


# What the rest of the tab uses too


class IconButton(QPushButton):
    """A small button whose glyph is drawn in the colour of text, and so follows the theme."""

    def __init__(self, glyph: str, hint: str, on_click: Callable[[], None]) -> None:
        super().__init__()
        self._path = QPainterPath()
        for (x, y), *rest in _GLYPHS[glyph]:
            self._path.moveTo(x, y)
            for each in rest:
                (self._path.lineTo if len(each) == 2 else self._path.cubicTo)(*each)
        self.setFixedSize(_ICON_BUTTON_PIXELS, _ICON_BUTTON_PIXELS)
        self.setStyleSheet(_FLAT)
        self.setToolTip(hint)
        self.setAccessibleName(hint)
        # A click leaves the focus with the tab, which then still hears Ctrl+Z if the card goes.
        self.setFocusPolicy(Qt.FocusPolicy.TabFocus)
        self.clicked.connect(on_click)

    def paintEvent(self, event: QPaintEvent | None) -> None:
        super().paintEvent(event)
        painter = QPainter(self)
        painter.setRenderHint(QPainter.RenderHint.Antialiasing)
        colour = self.palette().color(QPalette.ColorGroup.Active, QPalette.ColorRole.ButtonText)
        colour.setAlphaF(0.9 if self.isEnabled() else 0.25)
        painter.setPen(QPen(colour, 1.4, Qt.PenStyle.SolidLine, Qt.PenCapStyle.RoundCap))
        if self.hasFocus():
            painter.drawRoundedRect(self.rect().adjusted(1, 1, -1, -1), 3, 3)
        painter.translate(QPointF(1, 1) * ((_ICON_BUTTON_PIXELS - _GLYPH_PIXELS) / 2))
        painter.drawPath(self._path)


def undo_direction(event: QEvent | None) -> int:
    """Return -1 for Ctrl+Z, 1 for Ctrl+Shift+Z and else 0. Ctrl+Y is napari's, for 3D."""
    if not isinstance(event, QKeyEvent) or event.key() != Qt.Key.Key_Z:
        return 0
    control = Qt.KeyboardModifier.ControlModifier
    return {control: -1, control | Qt.KeyboardModifier.ShiftModifier: 1}.get(event.modifiers(), 0)


def pass_on_undo_keys(widget: QWidget) -> None:
    """Leave the undo keys to the tab. A line of text would take them for an undo of its own."""
    widget.installEventFilter(_UndoKeyFilter(widget))


class _UndoKeyFilter(QObject):
    def eventFilter(self, widget: QObject | None, event: QEvent | None) -> bool:
        if event is not None and undo_direction(event):
            event.ignore()
            return True
        return False
