"""The table of all stages, the time that batching saved, and the chosen stage's numbers."""

from __future__ import annotations

from qtpy.QtCore import Qt, Signal
from qtpy.QtWidgets import (
    QGridLayout,
    QHeaderView,
    QSizePolicy,
    QTableWidget,
    QTableWidgetItem,
    QWidget,
)

from chunkplan._schedule.stats import StageStats
from chunkplan._viewer.widgets.batches.figures import COMPARED, DETAILED, saving_text, total_saved
from chunkplan._viewer.widgets.parts import ElidedLabel, changing_label, column_in, plain_label, tip

_RIGHT = Qt.AlignmentFlag.AlignRight | Qt.AlignmentFlag.AlignVCenter
_LEFT = Qt.AlignmentFlag.AlignLeft | Qt.AlignmentFlag.AlignVCenter
_WIDEST = ("99,999", "Batch", "999 min")
_CELL_MARGINS = 10
_DETAIL_ROWS = 4


class StageTable(QTableWidget):
    """As tall as its rows, so it never scrolls."""

    chosen = Signal(str)

    def __init__(self) -> None:
        super().__init__(0, 1 + len(COMPARED))
        self._names: list[str] = []
        self._texts: dict[tuple[int, int], str] = {}
        self._header, self._rows = (
            QHeaderView(Qt.Orientation.Horizontal),
            QHeaderView(Qt.Orientation.Vertical),
        )
        self.setHorizontalHeader(self._header)
        self.setVerticalHeader(self._rows)
        self._rows.hide()
        self._rows.setMinimumSectionSize(1)
        self._header.setMinimumSectionSize(1)
        self._header.setSectionResizeMode(QHeaderView.ResizeMode.Fixed)
        self._header.setSectionResizeMode(0, QHeaderView.ResizeMode.Stretch)
        headings = [("Stage", "Click a stage to plot it"), *((f.name, f.meaning) for f in COMPARED)]
        for column, (name, meaning) in enumerate(headings):
            self.setHorizontalHeaderItem(column, _item(name, column, meaning))
        self.setSelectionBehavior(QTableWidget.SelectionBehavior.SelectRows)
        self.setSelectionMode(QTableWidget.SelectionMode.SingleSelection)
        self.setEditTriggers(QTableWidget.EditTrigger.NoEditTriggers)
        self.setTabKeyNavigation(False)
        self.setShowGrid(False)
        self.setWordWrap(False)
        self.setVerticalScrollBarPolicy(Qt.ScrollBarPolicy.ScrollBarAlwaysOff)
        self.setHorizontalScrollBarPolicy(Qt.ScrollBarPolicy.ScrollBarAlwaysOff)
        self.setSizePolicy(QSizePolicy.Policy.Ignored, QSizePolicy.Policy.Fixed)
        self.setStyleSheet("QTableView, QHeaderView { padding: 0; outline: 0; }")
        self.itemSelectionChanged.connect(self._on_selection)

    def catch_up(self, stages: dict[str, StageStats], chosen: str) -> bool:
        """False if it shows these already."""
        has_changed = self._set_rows(list(stages))
        for row, stats in enumerate(stages.values()):
            for column, figure in enumerate(COMPARED, 1):
                text = figure.text(stats)
                if text != self._texts.get((row, column)):
                    self._texts[row, column], has_changed = text, True
                    self.setItem(row, column, _item(text, column))
        if self._selected() != chosen:
            self.blockSignals(True)
            self.setCurrentCell(self._names.index(chosen), 0)
            self.selectRow(self._names.index(chosen))
            self.blockSignals(False)
            has_changed = True
        return has_changed

    def _set_rows(self, names: list[str]) -> bool:
        metrics = self.fontMetrics()
        height = metrics.height() + 4
        if names == self._names and height == self._rows.defaultSectionSize():
            return False
        self._names, self._texts = names, {}
        self.blockSignals(True)
        self.setRowCount(len(names))
        self.blockSignals(False)
        for row, name in enumerate(names):
            self.setItem(row, 0, _item(name, 0, tip(name)))
        for column, text in enumerate(_WIDEST, 1):
            self.setColumnWidth(column, metrics.horizontalAdvance(text) + _CELL_MARGINS)
        self._rows.setDefaultSectionSize(height)
        self._header.setFixedHeight(height)
        self.setFixedHeight((1 + len(names)) * height + 2 * self.frameWidth())
        return True

    def _selected(self) -> str | None:
        return next((self._names[each.row()] for each in self.selectedIndexes()), None)

    def _on_selection(self) -> None:
        if (name := self._selected()) is not None:
            self.chosen.emit(name)


class Savings(QWidget):
    def __init__(self) -> None:
        super().__init__()
        self.total = ElidedLabel(bold=True)
        self.own = ElidedLabel()
        self.setToolTip(
            "What the same blocks would have cost at one to a call, less the time\n"
            "that their calls took. Stages whose cost is not known yet are left out."
        )
        column = column_in(self, spacing=0)
        column.addWidget(self.total)
        column.addWidget(self.own)

    def catch_up(self, stages: dict[str, StageStats], chosen: str) -> bool:
        """False if it shows these already."""
        before = (self.total.text(), self.own.text())
        if (total := total_saved(stages.values())) is None:
            self.total.setText("Time saved: not known yet")
        else:
            self.total.setText(f"Batching {saving_text(total)} in all")
        self.own.setText(_own_saving(stages[chosen]))
        return before != (self.total.text(), self.own.text())


def _own_saving(stats: StageStats) -> str:
    if (saved := stats.saved_seconds) is None:
        return "This stage's cost is not known yet"
    if saved <= 0:
        return f"This stage {saving_text(saved)}"
    return f"This stage {saving_text(saved)}, or {saved / (saved + stats.seconds):.0%}"


class Details(QWidget):
    def __init__(self) -> None:
        super().__init__()
        self.values = {figure.name: changing_label() for figure in DETAILED}
        grid = QGridLayout(self)
        grid.setContentsMargins(0, 0, 0, 0)
        grid.setSpacing(0)
        grid.setColumnMinimumWidth(2, 8)
        for number, figure in enumerate(DETAILED):
            half, row = divmod(number, _DETAIL_ROWS)
            self.values[figure.name].setAlignment(_RIGHT)
            self.values[figure.name].setIndent(0)
            grid.setColumnStretch(3 * half + 1, 1)
            for column, label in enumerate((plain_label(figure.name), self.values[figure.name])):
                label.setToolTip(figure.meaning)
                grid.addWidget(label, row, 3 * half + column)

    def catch_up(self, stats: StageStats) -> bool:
        """False if it shows these already."""
        has_changed = False
        for figure in DETAILED:
            if (text := figure.text(stats)) != self.values[figure.name].text():
                self.values[figure.name].setText(text)
                has_changed = True
        return has_changed


def _item(text: str, column: int, hint: str = "") -> QTableWidgetItem:
    item = QTableWidgetItem(text)
    item.setTextAlignment(_RIGHT if column else _LEFT)
    item.setToolTip(hint)
    return item
