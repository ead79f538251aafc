"""The card of one step."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass

from qtpy.QtCore import QEvent, Qt, Signal
from qtpy.QtWidgets import QCheckBox, QHBoxLayout, QLineEdit, QPushButton, QVBoxLayout, QWidget

from chunkplan._grid import ArrayInfo
from chunkplan._pipeline.op_text import format_value
from chunkplan._viewer.napari_private import Layer
from chunkplan._viewer.widgets.editor.auto import USUAL_PERCENTILES, has_auto, uses_percentiles
from chunkplan._viewer.widgets.editor.draft import Problem, Step
from chunkplan._viewer.widgets.editor.families import summary_of, title_of
from chunkplan._viewer.widgets.editor.fields import Control, is_typeable, plain_control
from chunkplan._viewer.widgets.editor.history_keys import leave_history_to_tab
from chunkplan._viewer.widgets.editor.icon_button import FLAT, IconButton
from chunkplan._viewer.widgets.editor.number import Number
from chunkplan._viewer.widgets.editor.picker import Picker
from chunkplan._viewer.widgets.editor.scales import Span
from chunkplan._viewer.widgets.editor.traits import Traits
from chunkplan._viewer.widgets.parts import (
    Card,
    ElidedLabel,
    changing_label,
    error_label,
    plain_label,
    restyle,
    show_message,
    tip,
)

_DIM = "color: rgb(128, 128, 128);"
_AUTO_WIDTH, _PERCENTILES_WIDTH = 52, 70


@dataclass(frozen=True)
class Standing:
    """What the rest of the tab knows of a step."""

    number: int
    is_last: bool
    is_viewed: bool
    is_on_screen: bool
    is_finding: bool
    problem: Problem | None
    complaint: str
    """Of the step as a whole, though it runs."""
    info: ArrayInfo | None
    span: Span | None


class OpCard(Card):
    approached = Signal()
    """The pointer or the focus has come to it."""

    def __init__(self, step: Step) -> None:
        super().__init__()
        self.step = step
        self._standing: Standing | None = None
        self.enable_box, self.title = QCheckBox(), ElidedLabel(bold=True)
        self.view_button = IconButton("eye", "View the result after this step")
        self.up_button = IconButton("up", "Move it earlier")
        self.down_button = IconButton("down", "Move it later")
        self.remove_button = IconButton("cross", "Remove it")
        self.more_button, self._folded = QPushButton(), QWidget()
        self.auto_button, self.percentiles = QPushButton("Auto"), QLineEdit()
        self.note, self.error = changing_label(wraps=True), error_label()
        self._traits = {name: Traits.of(step.cls, name, v) for name, v in step.values.items()}
        self.controls = {name: self._control(name) for name in step.values}
        self._lay_out_title()
        self._lay_out_controls()
        self.more_button.clicked.connect(self._on_more)
        self._unfold(any(self._is_unusual(name) for name in self.controls))

    def show_step(self, step: Step, standing: Standing) -> None:
        if step is self.step and standing == self._standing:
            return
        self.step, self._standing, problem = step, standing, standing.problem or Problem("")
        self.title.setText(f"{standing.number}. {title_of(step.cls)}")
        self.title.setToolTip(tip(title_of(step.cls), summary_of(step.cls)))
        restyle(self.title, self._title_style + _DIM * (not standing.is_on_screen))
        self.enable_box.setChecked(step.is_enabled)
        self.view_button.setChecked(standing.is_viewed)
        self.up_button.setEnabled(standing.number > 1)
        self.down_button.setEnabled(not standing.is_last)
        self.auto_button.setText("…" if standing.is_finding else "Auto")
        for name, control in self.controls.items():
            control.show_value(step.values[name])
            control.mark(problem.text if name == problem.field else "")
            if isinstance(control, Number):
                control.set_surroundings(standing.info, standing.span)
        if problem.field in self._traits and self._traits[problem.field].is_folded:
            self._unfold(True)
        show_message(
            self.error, (problem.text if problem.field is None else "") or standing.complaint
        )
        show_message(self.note, _note(step, standing))

    def set_layers(self, layers: Sequence[Layer]) -> None:
        for control in self.controls.values():
            if isinstance(control, Picker):
                control.set_layers(layers)

    def enterEvent(self, event: QEvent | None) -> None:
        self.approached.emit()

    def _control(self, name: str) -> Control:
        cls, value, traits = self.step.cls, self.step.values[name], self._traits[name]
        field = cls.model_fields[name]
        if name in cls._inputs:
            control: Control = Picker(name, field, traits.is_optional)
        elif traits.is_per_channel or (traits.is_number and is_typeable(value)):
            control = Number(name, field, traits)
        else:
            control = plain_control(name, field, value, traits.is_optional)
        control.show_value(value)
        return control

    def _lay_out_title(self) -> None:
        self._title_style = self.title.styleSheet()
        self.enable_box.setToolTip("Untick to skip this step")
        self.enable_box.setAccessibleName("Enabled")
        self.view_button.setCheckable(True)
        line = QHBoxLayout()
        line.setSpacing(0)
        line.addWidget(self.enable_box)
        line.addWidget(self.title, stretch=1)
        for each in (self.view_button, self.up_button, self.down_button, self.remove_button):
            line.addWidget(each)
        self.body.addLayout(line)

    def _lay_out_controls(self) -> None:
        self._folded.setObjectName("clear")
        folded, footer = QVBoxLayout(self._folded), QHBoxLayout()
        folded.setContentsMargins(0, 0, 0, 0)
        folded.setSpacing(2)
        for name, control in self.controls.items():
            (folded if self._traits[name].is_folded else self.body).addWidget(control)
        self.more_button.setStyleSheet(FLAT + "QPushButton { padding: 1px 2px; }")
        self.more_button.setFocusPolicy(Qt.FocusPolicy.TabFocus)
        self.percentiles.setText(format_value(USUAL_PERCENTILES))
        self.percentiles.setToolTip("The percentiles that Auto takes for low and high")
        self.percentiles.setFixedWidth(_PERCENTILES_WIDTH)
        leave_history_to_tab(self.percentiles)
        takes_percentiles, sign = uses_percentiles(self.step.cls), plain_label("%")
        how = "from these percentiles of" if takes_percentiles else "by Otsu's method, from"
        self.auto_button.setToolTip(f"Set it {how} each channel of this step's input on screen")
        self.auto_button.setFixedWidth(_AUTO_WIDTH)
        self.body.addLayout(footer)
        footer.addWidget(self.more_button)
        footer.addStretch()
        for each in (self.percentiles, sign, self.auto_button):
            footer.addWidget(each)
            each.setVisible(
                has_auto(self.step.cls) if each is self.auto_button else takes_percentiles
            )
        self.more_button.setVisible(folded.count() > 0)
        for widget in (self._folded, self.error, self.note):
            self.body.addWidget(widget)
        self.note.hide()

    def _is_unusual(self, name: str) -> bool:
        value, field = self.step.values[name], self.step.cls.model_fields[name]
        return self._traits[name].is_folded and is_typeable(value) and value != field.default

    def _on_more(self) -> None:
        self._unfold(self._folded.isHidden())

    def _unfold(self, is_open: bool) -> None:
        self._folded.setVisible(is_open)
        self.more_button.setText("▾ More" if is_open else "▸ More")


def _note(step: Step, standing: Standing) -> str:
    if step.is_starting and standing.is_finding:
        return "Finding first values in the image…"
    return "Shown up to here" if standing.is_viewed and not standing.is_last else ""
