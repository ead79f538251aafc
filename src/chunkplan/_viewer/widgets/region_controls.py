"""The controls for a box and a level, which the Plan and Export tabs share."""

from __future__ import annotations

from dataclasses import replace

from qtpy.QtCore import Signal
from qtpy.QtWidgets import QAbstractSpinBox, QComboBox, QGridLayout, QSpinBox, QWidget

from chunkplan._grid import ArrayInfo, Box
from chunkplan._pipeline.pipeline import Pipeline
from chunkplan._viewer.region import Region, drawn_box
from chunkplan._viewer.survey import Read
from chunkplan._viewer.view import View
from chunkplan._viewer.widgets.manners import give_manners
from chunkplan._viewer.widgets.parts import plain_label
from chunkplan._wording import shape_text

NOTHING_THERE = "There is none of the volume there."
_MOST = 2**31 - 1


class _Voxel(QSpinBox):
    def __init__(self, tip: str) -> None:
        super().__init__()
        self.setButtonSymbols(QAbstractSpinBox.ButtonSymbols.NoButtons)
        self.setKeyboardTracking(False)
        give_manners(self)
        self.setToolTip(tip)


class BoxEditor(QWidget):
    """A box as its first and last voxel on each axis."""

    edited = Signal(object)

    def __init__(self) -> None:
        super().__init__()
        self.ends: dict[str, tuple[QSpinBox, QSpinBox]] = {}
        self.setObjectName("clear")
        self._rows: dict[str, list[QWidget]] = {}
        self._axes: tuple[str, ...] = ()
        grid = QGridLayout(self)
        grid.setContentsMargins(0, 0, 0, 0)
        grid.setVerticalSpacing(1)
        for row, letter in enumerate("tczyx"):
            first, last = (
                _Voxel(f"The {end} voxel, at full resolution") for end in ("first", "last")
            )
            self.ends[letter] = first, last
            self._rows[letter] = [plain_label(letter), first, plain_label("to"), last]
            for column, widget in enumerate(self._rows[letter]):
                grid.addWidget(widget, row, column)
                grid.setColumnStretch(column, column % 2)
            first.valueChanged.connect(self._on_edit)
            last.valueChanged.connect(self._on_edit)

    def set_box(self, box: Box, info: ArrayInfo) -> None:
        self._axes = info.axes
        for letter, row in self._rows.items():
            for widget in row:
                widget.setVisible(letter in info.axes)
        for letter, start, stop, side in zip(
            info.axes, box.start, box.stop, info.shape, strict=True
        ):
            for spin, value in zip(self.ends[letter], (start, stop - 1), strict=True):
                spin.blockSignals(True)
                spin.setRange(0, min(side - 1, _MOST))
                spin.setValue(min(value, _MOST))
                spin.blockSignals(False)

    def _on_edit(self) -> None:
        """An end that passes the other takes it along."""
        start, stop = [], []
        for first, last in map(self.ends.__getitem__, self._axes):
            low, high = first.value(), last.value()
            if low > high:
                low = high = high if self.sender() is last else low
            start.append(low)
            stop.append(high + 1)
        self.edited.emit(Box(start, stop))


def box_in_view(view: View, bounds: dict[int, tuple[float, float]]) -> Box | None:
    """What is on screen, or `bounds` of it, as deep as it is wide. None if that is nothing."""
    read = Read.on([each.screen for each in view._panes.shown])
    info = view._pipeline.info()
    box = drawn_box(info, read.solid.finest_box, view._live.axes, bounds) if read else None
    return box if box is not None and box.size else None


def list_levels(combo: QComboBox, pipeline: Pipeline, region: Region) -> None:
    combo.clear()
    for level in range(pipeline.num_levels):
        shape = replace(region, level=level).at_level(pipeline).shape
        combo.addItem(f"Level {level}: {shape_text(shape)}")
    combo.setCurrentIndex(region.level)
