"""What the tabs share: the `Tab` class, small widgets, the editor of a region, and file dialogs."""

from __future__ import annotations

import html
import re
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any, ClassVar, NamedTuple

import napari
from qtpy.QtCore import QEvent, QObject, QSignalBlocker, QSize, Qt, QTimer, Signal
from qtpy.QtGui import QPainter, QPaintEvent, QWheelEvent
from qtpy.QtWidgets import (
    QApplication,
    QBoxLayout,
    QComboBox,
    QFileDialog,
    QFrame,
    QGridLayout,
    QHBoxLayout,
    QLabel,
    QLayout,
    QPushButton,
    QScrollArea,
    QSizePolicy,
    QSpinBox,
    QStyle,
    QStyleOptionComboBox,
    QStylePainter,
    QVBoxLayout,
    QWidget,
)

from chunkplan._grid import ArrayInfo, Box
from chunkplan._grid.box import whole
from chunkplan._pipeline.engine import Engine
from chunkplan._pipeline.pipeline import Pipeline
from chunkplan._viewer.napari_private import Layer, qt_window
from chunkplan._viewer.overlay.colouring import FAILED, STATES
from chunkplan._viewer.snapshot import PlanSnapshot, Region, StageBoxes
from chunkplan._viewer.view import View, views_on
from chunkplan._wording import duration_text, shape_text

ERROR_COLOUR = STATES[FAILED].colour
# Grey at low opacity suits both of napari's themes.
_CARD_STYLE = """
#card { background: rgba(128, 128, 128, 30); border-radius: 4px; }
#bare, #bare > QWidget, #clear, #clear > QCheckBox, #card QLabel, #card QRadioButton {
    background: transparent;
}
"""
_LONG_WORD = re.compile(r"\S{30,}")
_ENDING = re.compile(r"\*\.(\w+)")
_MAX_SPIN_VALUE = 2**31 - 1


class DockState(NamedTuple):
    """What the tabs show: the chosen layer, and if that is a result, its view and snapshot."""

    engine: Engine
    layer: Layer | None = None
    view: View | None = None
    snapshot: PlanSnapshot | None = None


class Tab(QWidget):
    """A tab of the dock. To add one, write a subclass and list it in `ChunkplanWidget`."""

    title: ClassVar[str]
    state: DockState

    def set_state(self, state: DockState) -> None:
        self.state = state
        self.refresh()

    def refresh(self) -> None:
        """Show `state`, without waiting for the engine.

        Every tab gets a state when another layer is chosen. The tab that is showing also gets one
        with each snapshot, which is several times a second during work.
        """
        raise NotImplementedError


def recompute(engine: Engine) -> None:
    """Have every view of an engine start again, once its chunks are gone or its settings differ."""
    for view in views_on(engine):
        view.follow_names()
        for each in view.live_layers.all:
            each.screen.recompute()
            if each.screen.problem is not None:
                # What was too large to show may fit now.
                each.layer.refresh()
        view.inspector.set_options(selected=None)


# Layout


class Card(QFrame):
    """A tinted panel. Its widgets go in the layout `body`."""

    def __init__(self) -> None:
        super().__init__()
        self.setObjectName("card")
        self.setStyleSheet(_CARD_STYLE)
        self.body = QVBoxLayout(self)
        self.body.setContentsMargins(6, 4, 6, 4)
        self.body.setSpacing(2)


def add(layout: QBoxLayout, *items: QWidget | QLayout) -> None:
    for item in items:
        layout.addLayout(item) if isinstance(item, QLayout) else layout.addWidget(item)


def row(*widgets: QWidget, stretch: int | None = None) -> QHBoxLayout:
    """Lay widgets out side by side. Spare width goes to the one at the index `stretch`."""
    layout = QHBoxLayout()
    layout.setSpacing(4)
    add(layout, *widgets)
    if stretch is not None:
        layout.setStretch(stretch, 1)
    return layout


def column_in(owner: QWidget, spacing: int) -> QVBoxLayout:
    """Give a widget a vertical layout with no margins, and return it."""
    column = QVBoxLayout(owner)
    column.setContentsMargins(0, 0, 0, 0)
    column.setSpacing(spacing)
    return column


def scroll_area_of(widget: QWidget | None) -> QScrollArea | None:
    while widget is not None and not isinstance(widget, QScrollArea):
        widget = widget.parentWidget()
    return widget


def restyle(widget: QWidget, sheet: str) -> None:
    """Set a style sheet only if it differs, since setting one is slow."""
    if sheet != widget.styleSheet():
        widget.setStyleSheet(sheet)


# Text. Names come from files and from users, so Qt must never take them for markup.


class ElidedLabel(QWidget):
    """One line that changes often. Unlike any QLabel, it does not lay its tab out again each time.

    It `keeps_end` for a result's name, which differs from its input's only there.
    """

    def __init__(self, *, bold: bool = False, keeps_end: bool = False) -> None:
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
            self.setToolTip("" if self.shown == text else tip(text))
            self.update()

    def sizeHint(self) -> QSize:
        return QSize(0, self.fontMetrics().height())

    def paintEvent(self, event: QPaintEvent | None) -> None:
        QPainter(self).drawText(self.rect(), Qt.AlignmentFlag.AlignVCenter, self.shown)


def plain_label(text: str = "", *, bold: bool = False) -> QLabel:
    label = QLabel(text)
    label.setTextFormat(Qt.TextFormat.PlainText)
    if bold:
        label.setStyleSheet("font-weight: bold;")
    return label


def changing_label(text: str = "", *, wraps: bool = False) -> QLabel:
    """Return a label whose text never resizes the dock, and with it the canvas and the view."""
    label = plain_label(text)
    label.setSizePolicy(QSizePolicy.Policy.Ignored, QSizePolicy.Policy.Preferred)
    label.setWordWrap(wraps)
    return label


def error_label() -> QLabel:
    label = changing_label(wraps=True)
    label.setStyleSheet(f"color: {ERROR_COLOUR};")
    label.hide()
    return label


def show_message(label: QLabel, text: str) -> None:
    """Set a label's text, or hide it if there is none. A long path gets places to wrap at."""
    label.setText(_LONG_WORD.sub(lambda word: "\N{ZERO WIDTH SPACE}".join(word[0]), text))
    label.setVisible(bool(text))


def tip(*paragraphs: str | None) -> str:
    """Return a tooltip of plain paragraphs, escaped into markup so that Qt wraps it."""
    return "<qt>" + "<br>".join(html.escape(each) for each in paragraphs if each)


def brief_duration(seconds: float) -> str:
    """Return a duration that is no wider than "999 min", to fit a column."""
    if 0 < seconds < 0.0009995:
        return f"{1e6 * seconds:.0f} µs"
    if seconds < 100:
        return duration_text(seconds)
    unit, size = ("s", 1) if seconds < 600 else ("min", 60) if seconds < 36_000 else ("h", 3600)
    return f"{seconds / size:,.0f} {unit}"


# Controls


def button(
    text: str, hint: str, on_click: Callable[..., None] | None = None, *, is_checkable: bool = False
) -> QPushButton:
    made = QPushButton(text)
    made.setToolTip(hint)
    made.setCheckable(is_checkable)
    if on_click is not None:
        made.clicked.connect(on_click)
    return made


def combo_box(tip: str = "") -> QComboBox:
    combo = QComboBox()
    combo.setToolTip(tip)
    ignore_wheel(combo)
    return combo


def debouncer(owner: QObject, milliseconds: int, then: Callable[[], None]) -> QTimer:
    """Return a timer that calls `then` once, so long after its latest `start`."""
    timer = QTimer(owner)
    timer.setSingleShot(True)
    timer.setInterval(milliseconds)
    timer.timeout.connect(then)
    return timer


def ignore_wheel(control: QWidget) -> None:
    """Have the wheel scroll the tab and not change the control, and elide a list's long entry."""
    control.setFocusPolicy(Qt.FocusPolicy.StrongFocus)
    control.installEventFilter(_ControlFilter(control))
    if isinstance(control, QComboBox):
        control.setSizeAdjustPolicy(
            QComboBox.SizeAdjustPolicy.AdjustToMinimumContentsLengthWithIcon
        )


class _ControlFilter(QObject):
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


# A box and a level, for the Plan and Export tabs


class RegionCard(Card):
    """The controls that choose a `Region`. A subclass lays them out, with any of its own."""

    chosen = Signal(object)
    """The user has chosen this region."""

    def __init__(self, view_hint: str, level_hint: str) -> None:
        super().__init__()
        self.view: View | None = None
        self.region: Region | None = None
        self._info: ArrayInfo | None = None
        self._shown: object = None
        self.whole_button = button("Whole", "The whole volume", self._take_whole)
        self.view_button = button("In view", view_hint, self._take_view)
        self.level = combo_box(level_hint)
        self.level.activated.connect(self._on_level)
        self.error = error_label()
        self.box = QWidget()
        self.box.setObjectName("clear")
        self.ends: dict[str, tuple[QSpinBox, QSpinBox]] = {}
        """The first and the last voxel of each axis."""
        self._rows: dict[str, list[QWidget]] = {}
        grid = QGridLayout(self.box)
        grid.setContentsMargins(0, 0, 0, 0)
        grid.setVerticalSpacing(1)
        for line, letter in enumerate("tczyx"):
            first, last = self.ends[letter] = self._spin_box("first"), self._spin_box("last")
            self._rows[letter] = [plain_label(letter), first, plain_label("to"), last]
            for column, widget in enumerate(self._rows[letter]):
                grid.addWidget(widget, line, column)
                grid.setColumnStretch(column, column % 2)

    @property
    def axes(self) -> tuple[str, ...] | None:
        """The letter of each axis of `region`."""
        return None if self._info is None else self._info.axes

    def show_region(self, region: Region | None, pipeline: Pipeline) -> None:
        """Show a region of a pipeline. If it is the same as before, what is being typed stays."""
        self.region = region
        self._info = info = pipeline.info()
        if region is None or (shown := (region, info, pipeline.num_levels)) == self._shown:
            return
        self._shown = shown
        for letter, line in self._rows.items():
            for widget in line:
                widget.setVisible(letter in info.axes)
        for axis, letter in enumerate(info.axes):
            values = region.box.start[axis], region.box.stop[axis] - 1
            for spin, value in zip(self.ends[letter], values, strict=True):
                with QSignalBlocker(spin):
                    spin.setRange(0, min(info.shape[axis] - 1, _MAX_SPIN_VALUE))
                    spin.setValue(min(value, _MAX_SPIN_VALUE))
        self.level.clear()
        for level in range(pipeline.num_levels):
            shape = Region(region.box, level).at_level(pipeline).shape
            self.level.addItem(f"Level {level}: {shape_text(shape)}")
        self.level.setCurrentIndex(region.level)

    def choose(self, region: Region | None) -> None:
        self._shown = None
        show_message(self.error, "")
        self.chosen.emit(region)

    def take_drawn(self, bounds: Mapping[int, tuple[float, float]]) -> None:
        """Choose what is on screen, within any `bounds` of its axes, as deep as it is wide."""
        if self.view is not None and (box := _box_in_view(self.view, bounds)) is not None:
            self._take(box)
        else:
            show_message(self.error, "There is none of the volume there.")

    def _take(self, box: Box) -> None:
        self.choose(Region(box, self.region.level if self.region else 0))

    def _take_view(self) -> None:
        self.take_drawn({})

    def _take_whole(self) -> None:
        if self._info is not None:
            self._take(whole(self._info.shape))

    def _on_level(self, level: int) -> None:
        if self.region is not None:
            self.choose(Region(self.region.box, level))

    def _on_typed(self) -> None:
        start = []
        stop = []
        for letter in self._info.axes if self._info else ():
            first, last = self.ends[letter]
            low = first.value()
            high = last.value()
            if low > high:
                # An end that passes the other takes it along.
                low = high = high if self.sender() is last else low
            start.append(low)
            stop.append(high + 1)
        self._take(Box(start, stop))

    def _spin_box(self, end: str) -> QSpinBox:
        spin = QSpinBox()
        spin.setButtonSymbols(QSpinBox.ButtonSymbols.NoButtons)
        spin.setKeyboardTracking(False)
        spin.setToolTip(f"The {end} voxel, at full resolution")
        spin.valueChanged.connect(self._on_typed)
        ignore_wheel(spin)
        return spin


def _box_in_view(view: View, bounds: Mapping[int, tuple[float, float]]) -> Box | None:
    if (read := StageBoxes.on_screens([each.screen for each in view.live_layers.shown])) is None:
        return None
    info = view.shown.info()
    on_screen = read.solid.finest_box
    start = list(on_screen.start)
    stop = list(on_screen.stop)
    for axis, (low, high) in bounds.items():
        start[axis] = max(round(low), 0)
        stop[axis] = min(round(high) + 1, info.shape[axis])
    width = min((stop[axis] - start[axis]) * info.voxel_size[axis] for axis in view.live.axes)
    for axis, (letter, side) in enumerate(zip(info.axes, info.shape, strict=True)):
        if letter in "zyx" and axis not in view.live.axes:
            depth = min(max(round(width / info.voxel_size[axis]), 1), side)
            start[axis] = min(max((start[axis] + stop[axis] - depth) // 2, 0), side - depth)
            stop[axis] = start[axis] + depth
    return Box(start, stop) if width > 0 else None


# File dialogs. The window goes on meanwhile, and `then` gets the path unless the user cancels.

Then = Callable[[str], None]


def main_window() -> QWidget | None:
    """Return a parent for a dialog. The window that a file is dropped on may not be active."""
    window: QWidget | None = qt_window(napari.current_viewer())
    return window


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
    """Ask for a file's name, and add `suffix`, or the chosen kind's, to one that has none."""
    dialog = QFileDialog(owner, title, str(suggested.parent), kinds)
    dialog.setAcceptMode(QFileDialog.AcceptMode.AcceptSave)
    dialog.setDefaultSuffix(suffix)
    dialog.selectFile(suggested.name)

    def on_kind(kind: str) -> None:
        dialog.setDefaultSuffix(ending[1] if (ending := _ENDING.search(kind)) else suffix)

    dialog.filterSelected.connect(on_kind)
    _open(dialog, then)


def _open(dialog: QFileDialog, then: Then) -> None:
    dialog.fileSelected.connect(then)
    dialog.finished.connect(dialog.deleteLater)
    dialog.open()
