"""The Batches tab: a table of the stages, the time that batching saved, plots, and a CSV file."""

from __future__ import annotations

import csv
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Mapping
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple

from qtpy.QtCore import QEvent, QSignalBlocker, Qt, Signal
from qtpy.QtGui import QFontInfo
from qtpy.QtWidgets import (
    QGridLayout,
    QHeaderView,
    QSizePolicy,
    QTableWidget,
    QTableWidgetItem,
    QVBoxLayout,
    QWidget,
)

from chunkplan._errors import describe
from chunkplan._pipeline.backend import StageStats
from chunkplan._viewer.background import in_background
from chunkplan._viewer.napari_private import Viewer
from chunkplan._viewer.snapshot import PlanSnapshot
from chunkplan._viewer.widgets.parts import (
    ElidedLabel,
    Tab,
    add,
    ask_where_to_save,
    brief_duration,
    button,
    changing_label,
    column_in,
    debouncer,
    error_label,
    plain_label,
    show_message,
    tip,
)

if TYPE_CHECKING:
    from chunkplan._viewer.widgets.plots import Plot

# One section is redrawn at a time, with this pause between; or just over a frame if the user waits.
_PAUSE_MILLISECONDS = 60
_HURRIED_MILLISECONDS = 20
_RIGHT = Qt.AlignmentFlag.AlignRight | Qt.AlignmentFlag.AlignVCenter
_LEFT = Qt.AlignmentFlag.AlignLeft | Qt.AlignmentFlag.AlignVCenter
_WIDEST_CELLS = ("99,999", "Batch", "999 min")
_CELL_MARGIN_PIXELS = 10
_DETAIL_ROWS = 4
_CSV_COLUMNS = ("stage", "plot", "quantity", "batch_size", "time_s", "value", "unit")
_FORMULA_STARTS = ("=", "+", "-", "@", "\t", "\r")


class Metric(NamedTuple):
    """A single number that describes a stage."""

    name: str
    unit: str
    of: Callable[[StageStats], float]
    meaning: str

    def text(self, stats: StageStats) -> str:
        value = self.of(stats)
        if self.unit == "s":
            return brief_duration(value)
        if self.unit == "%":
            return f"{value:,.0f}%"
        if value >= 100_000:
            return f"{value / 1e3:.0f}k" if value < 999_500 else f"{value / 1e6:,.1f}M"
        return f"{value:,}" if isinstance(value, int) else f"{value:,.1f}"


_IN_TABLE = (
    Metric("Calls", "calls", lambda s: s.calls, "How many times the stage has run"),
    Metric("Batch", "blocks/call", lambda s: s.mean_batch, "The mean number of blocks in a call"),
    Metric("Time", "s", lambda s: s.seconds, "Input, compute and output, summed over all calls"),
)
_IN_DETAILS = (
    Metric("Blocks", "blocks", lambda s: s.blocks, "Blocks in all finished calls"),
    Metric("Queued", "blocks", lambda s: s.queued, "Blocks now waiting for input or their turn"),
    Metric("Dropped", "blocks", lambda s: s.dropped, "Blocks that left the view before they ran"),
    Metric("Failed", "blocks", lambda s: s.failed, "Blocks that gave an error, or whose input did"),
    Metric("Halo", "%", lambda s: 100 * s.halo_overhead, "Extra voxels read around each block"),
    Metric("Padding", "%", lambda s: 100 * s.padding_waste, "Blocks run only to fill up a batch"),
    Metric("Compiling", "s", lambda s: s.compile_seconds, "Time spent building the stage's code"),
    Metric(
        "Out of view",
        "blocks",
        lambda s: s.unwanted_blocks,
        "Blocks that finished after they had left the view",
    ),
)


class BatchesTab(Tab):
    """Shows a snapshot's statistics, in sections that are redrawn in different frames.

    A section has `values_of(snapshot, stage_name)`, which is quick, and `draw(values)`, which is
    called only when they have changed.
    """

    title = "Batches"

    def __init__(self, viewer: Viewer) -> None:
        super().__init__()
        self.plots: dict[str, Plot] = {}
        """Empty until the tab is first shown, since pyqtgraph is slow to import."""
        self.chosen = ""
        """The name of the stage that is plotted."""
        self.timer = debouncer(self, _PAUSE_MILLISECONDS, self._draw_next)
        self._viewer = viewer
        self._stage_names: list[str] = []
        self._csv_path = Path("batches.csv")
        self.table = StageTable()
        self.table.chosen.connect(self._on_row_chosen)
        self.savings = Savings()
        self.details = Details()
        self._sections: deque[Any] = deque([self.table, self.savings, self.details])
        self._drawn: dict[QWidget, object] = {}
        self._style: object = None
        self._hurried_sections = 0

        self.hint = changing_label(
            "Choose a layer in the Pipeline tab to see how its ops batch.", wraps=True
        )
        self.save_button = button(
            "Save as CSV…", "Save every number and plot here, for all stages", self._ask_for_path
        )
        self.saved = changing_label(wraps=True)
        self.saved.hide()
        self.error = error_label()
        self._plot_column = QVBoxLayout()
        self._plot_column.setSpacing(3)
        self._content = QWidget()
        content = column_in(self._content, spacing=4)
        add(content, self.table, self.savings, self._plot_column, self.details)
        add(content, self.save_button, self.saved, self.error)
        column = column_in(self, spacing=4)
        add(column, self.hint, self._content)
        column.addStretch()

    def refresh(self) -> None:
        _, _, view, snapshot = self.state
        names = list(snapshot.stats) if snapshot else []
        chosen = view.inspector.plan_options.stage_name if view else None
        if chosen is None or chosen not in names:
            chosen = names[-1] if names else ""
        is_other = (chosen, names) != (self.chosen, self._stage_names)
        self.chosen = chosen
        self._stage_names = names
        self.hint.setVisible(not names)
        self._content.setVisible(bool(names))
        if is_other:
            self._hurry()
        elif self.isVisible() and not self.timer.isActive():
            self.timer.start(_PAUSE_MILLISECONDS)

    def showEvent(self, event: object) -> None:
        if not self.plots:
            from chunkplan._viewer.widgets import plots

            self.plots.update((cls.name, cls()) for cls in plots.PLOTS)
            add(self._plot_column, *self.plots.values())
            self._sections += self.plots.values()
            self._restyle()
        self._hurry()

    def hideEvent(self, event: object) -> None:
        self.timer.stop()

    def changeEvent(self, event: QEvent | None) -> None:
        # napari changes its theme and its font size by setting a style sheet.
        if event is not None and event.type() in (QEvent.Type.StyleChange, QEvent.Type.FontChange):
            self._hurry()

    def _hurry(self) -> None:
        if self.isVisible():
            self._hurried_sections = len(self._sections)
            self.timer.start(_HURRIED_MILLISECONDS)

    def _restyle(self) -> None:
        if (style := (self._viewer.theme, QFontInfo(self.font()).pixelSize())) != self._style:
            self._style = style
            self._drawn.pop(self.table, None)
            for plot in self.plots.values():
                plot.restyle(self._viewer.theme)

    def _draw_next(self) -> None:
        """Draw the next section that is out of date. The timer rests if there is none."""
        if (snapshot := self.state.snapshot) is None:
            return
        self._restyle()
        for _ in range(len(self._sections)):
            section = self._sections[0]
            # They take turns, so that one that always changes cannot starve the rest.
            self._sections.rotate(-1)
            self._hurried_sections = max(self._hurried_sections - 1, 0)
            values = section.values_of(snapshot, self.chosen)
            if section not in self._drawn or values != self._drawn[section]:
                self._drawn[section] = values
                section.draw(values)
                is_hurried = self._hurried_sections > 0
                self.timer.start(_HURRIED_MILLISECONDS if is_hurried else _PAUSE_MILLISECONDS)
                return

    def _on_row_chosen(self, name: str) -> None:
        if (view := self.state.view) is not None:
            view.inspector.set_options(stage_name=name)
            self._drawn.pop(self.table, None)
            self.refresh()

    def _ask_for_path(self) -> None:
        kinds = "CSV tables (*.csv)"
        ask_where_to_save(self, "Save batch statistics", self._csv_path, kinds, "csv", self._save)

    def _save(self, name: str) -> None:
        if (snapshot := self.state.snapshot) is not None:
            self._csv_path = path = Path(name)
            rows = _csv_rows(snapshot, self.plots)
            in_background(self, partial(_write_csv, path, rows), partial(self._on_saved, path))

    def _on_saved(self, path: Path, error: Exception | None) -> None:
        problem = ""
        if error is not None:
            reason = getattr(error, "strerror", None) or describe(error)
            problem = f"Cannot save {path.name}: {reason}."
        if isinstance(error, PermissionError):
            problem += " Close it in other programs, or choose another folder."
        show_message(self.saved, "" if problem else f"Saved {path.name}")
        show_message(self.error, problem)


class StageTable(QTableWidget):
    """A row for each stage. It is as tall as its rows, so it never scrolls."""

    chosen = Signal(str)

    def __init__(self) -> None:
        super().__init__(0, 1 + len(_IN_TABLE))
        self._names: list[str] = []
        self._header = QHeaderView(Qt.Orientation.Horizontal)
        self._rows = QHeaderView(Qt.Orientation.Vertical)
        self.setHorizontalHeader(self._header)
        self.setVerticalHeader(self._rows)
        self._rows.hide()
        self._rows.setMinimumSectionSize(1)
        self._header.setMinimumSectionSize(1)
        self._header.setSectionResizeMode(QHeaderView.ResizeMode.Fixed)
        self._header.setSectionResizeMode(0, QHeaderView.ResizeMode.Stretch)
        self.setHorizontalHeaderItem(0, _item("Stage", 0, "Click a stage to plot it"))
        for column, metric in enumerate(_IN_TABLE, 1):
            self.setHorizontalHeaderItem(column, _item(metric.name, column, metric.meaning))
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

    def values_of(self, snapshot: PlanSnapshot, chosen: str) -> tuple[list[list[str]], str]:
        stages = snapshot.stats.items()
        return [[name, *(each.text(stats) for each in _IN_TABLE)] for name, stats in stages], chosen

    def draw(self, values: tuple[list[list[str]], str]) -> None:
        rows, chosen = values
        self._names = [texts[0] for texts in rows]
        with QSignalBlocker(self):
            self.setRowCount(len(rows))
            for row, texts in enumerate(rows):
                for column, text in enumerate(texts):
                    if (item := self.item(row, column)) is None or item.text() != text:
                        self.setItem(row, column, _item(text, column, "" if column else tip(text)))
            if self._selected() != chosen:
                self.setCurrentCell(self._names.index(chosen), 0)
                self.selectRow(self._names.index(chosen))
        metrics = self.fontMetrics()
        height = metrics.height() + 4
        for column, text in enumerate(_WIDEST_CELLS, 1):
            self.setColumnWidth(column, metrics.horizontalAdvance(text) + _CELL_MARGIN_PIXELS)
        if height != self._rows.defaultSectionSize():
            self._rows.setDefaultSectionSize(height)
        self._header.setFixedHeight(height)
        self.setFixedHeight((1 + len(rows)) * height + 2 * self.frameWidth())

    def _selected(self) -> str | None:
        return next((self._names[each.row()] for each in self.selectedIndexes()), None)

    def _on_selection(self) -> None:
        if (name := self._selected()) is not None:
            self.chosen.emit(name)


def _item(text: str, column: int, hint: str) -> QTableWidgetItem:
    item = QTableWidgetItem(text)
    item.setTextAlignment(_RIGHT if column else _LEFT)
    item.setToolTip(hint)
    return item


class Savings(QWidget):
    """The time that batching saved, in all and for the chosen stage."""

    def __init__(self) -> None:
        super().__init__()
        self.total = ElidedLabel(bold=True)
        self.own = ElidedLabel()
        add(column_in(self, spacing=0), self.total, self.own)
        self.setToolTip(
            "What the same blocks would have cost at one to a call, less the time\n"
            "that their calls took. Stages whose cost is not known yet are left out."
        )

    def values_of(self, snapshot: PlanSnapshot, chosen: str) -> tuple[str, str]:
        stats = snapshot.stats[chosen]
        in_all = "Time saved: not known yet"
        if (total := total_saved(snapshot.stats.values())) is not None:
            in_all = f"Batching {saving_text(total)} in all"
        if (saved := stats.saved_seconds) is None:
            return in_all, "This stage's cost is not known yet"
        share = f", or {saved / (saved + stats.seconds):.0%}" if saved > 0 else ""
        return in_all, f"This stage {saving_text(saved)}{share}"

    def draw(self, values: tuple[str, str]) -> None:
        self.total.setText(values[0])
        self.own.setText(values[1])


def total_saved(stages: Iterable[StageStats]) -> float | None:
    """Return the seconds that batching saved in the stages whose cost is known, if any is."""
    known = [stats.saved_seconds for stats in stages if stats.saved_seconds is not None]
    return sum(known) if known else None


def saving_text(seconds: float) -> str:
    return f"{'lost' if seconds < 0 else 'saved'} {brief_duration(abs(seconds))}"


class Details(QWidget):
    """The chosen stage's other numbers, in two columns."""

    def __init__(self) -> None:
        super().__init__()
        self.labels = {metric.name: changing_label() for metric in _IN_DETAILS}
        grid = QGridLayout(self)
        grid.setContentsMargins(0, 0, 0, 0)
        grid.setSpacing(0)
        grid.setColumnMinimumWidth(2, 8)
        for number, metric in enumerate(_IN_DETAILS):
            half, row = divmod(number, _DETAIL_ROWS)
            value = self.labels[metric.name]
            value.setAlignment(_RIGHT)
            value.setIndent(0)
            grid.setColumnStretch(3 * half + 1, 1)
            for column, label in enumerate((plain_label(metric.name), value)):
                label.setToolTip(metric.meaning)
                grid.addWidget(label, row, 3 * half + column)

    def values_of(self, snapshot: PlanSnapshot, chosen: str) -> dict[str, str]:
        return {metric.name: metric.text(snapshot.stats[chosen]) for metric in _IN_DETAILS}

    def draw(self, values: dict[str, str]) -> None:
        for name, text in values.items():
            self.labels[name].setText(text)


def _csv_rows(snapshot: PlanSnapshot, plots: Mapping[str, Plot]) -> Iterator[tuple[Any, ...]]:
    """Yield the stage, plot, quantity, batch size, time, value and unit of every number."""
    for stage, stats in snapshot.stats.items():
        for metric in (*_IN_TABLE, *_IN_DETAILS):
            quantity = metric.name.lower().replace(" ", "_")
            yield stage, "summary", quantity, None, None, metric.of(stats), metric.unit
        if stats.saved_seconds is not None:
            yield stage, "summary", "saved", None, None, stats.saved_seconds, "s"
        for name, plot in plots.items():
            if values := plot.values_of(snapshot, stage):
                yield from ((stage, name, *row) for row in plot.csv_rows(values))
    if (total := total_saved(snapshot.stats.values())) is not None:
        yield "", "summary", "saved", None, None, total, "s"
    for quantity in ("held", "peak", "budget"):
        count = getattr(snapshot.engine, f"{quantity}_bytes")
        yield "", "cache", quantity, None, None, count, "bytes"


def _write_csv(path: Path, rows: Iterable[tuple[Any, ...]]) -> None:
    # Excel takes a file for UTF-8 only if it starts with a byte order mark.
    with path.open("w", newline="", encoding="utf-8-sig") as file:
        table = csv.writer(file)
        table.writerow(_CSV_COLUMNS)
        for stage, *keys, value, unit in rows:
            # A spreadsheet would run a name such as "-log" as a formula.
            name = f"'{stage}" if stage.startswith(_FORMULA_STARTS) else stage
            table.writerow([name, *keys, value if isinstance(value, int) else f"{value:.9g}", unit])
