"""The Batches tab."""

from __future__ import annotations

import csv
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Sequence
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple

from napari.utils.theme import get_theme
from qtpy.QtCore import QEvent, QObject, Qt, QTimer, Signal
from qtpy.QtGui import QHideEvent, QShowEvent
from qtpy.QtWidgets import (
    QGridLayout,
    QHeaderView,
    QPushButton,
    QSizePolicy,
    QTableWidget,
    QTableWidgetItem,
    QVBoxLayout,
    QWidget,
)

from chunkplan._errors import describe
from chunkplan._pipeline.backend import (
    INTERVAL_SECONDS,
    INTERVALS_KEPT,
    Cost,
    EngineStats,
    StageStats,
    TimedCall,
    Times,
)
from chunkplan._viewer.background import in_background
from chunkplan._viewer.napari_private import Viewer, unwrapped
from chunkplan._viewer.snapshot import PlanSnapshot
from chunkplan._viewer.widgets.parts import (
    ElidedLabel,
    ask_where_to_save,
    changing_label,
    column_in,
    error_label,
    plain_label,
    show_message,
    tip,
)
from chunkplan._wording import duration_text

if TYPE_CHECKING:
    from chunkplan._viewer.widgets.plots import Plot

# --- The plots' colours in one of napari's themes.


class Colours(NamedTuple):
    background: str
    track: str
    axis: str
    text: str
    data: str
    accent: str


def colours_of(theme_id: str) -> Colours:
    theme = get_theme(theme_id)
    own = (theme.background, theme.foreground, theme.secondary, theme.text)
    background, track, axis, text = (each.as_hex(format="long") for each in own)
    # Okabe and Ito's blues and oranges, whichever stand out more from the background.
    data, accent = ("#56B4E9", "#E69F00") if theme.type == "dark" else ("#0072B2", "#D55E00")
    return Colours(background, track, axis, text, data, accent)


# --- The single numbers that describe a stage, for the panel and for the CSV file.


def brief_duration(seconds: float) -> str:
    """No wider than "999 min", to fit a column."""
    if 0 < seconds < 0.0009995:
        return f"{1e6 * seconds:.0f} µs"
    if seconds < 100:
        return duration_text(seconds)
    unit, size = ("s", 1) if seconds < 600 else ("min", 60) if seconds < 36_000 else ("h", 3600)
    return f"{seconds / size:,.0f} {unit}"


def total_saved(stages: Iterable[StageStats]) -> float | None:
    """Over the stages whose cost is known; None if there is no such stage."""
    known = [stats.saved_seconds for stats in stages if stats.saved_seconds is not None]
    return sum(known) if known else None


def saving_text(seconds: float) -> str:
    return f"{'lost' if seconds < 0 else 'saved'} {brief_duration(abs(seconds))}"


class Figure(NamedTuple):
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


COMPARED = (
    Figure("Calls", "calls", lambda s: s.calls, "How many times the stage has run"),
    Figure("Batch", "blocks/call", lambda s: s.mean_batch, "The mean number of blocks in a call"),
    Figure("Time", "s", lambda s: s.seconds, "Input, compute and output, summed over all calls"),
)
DETAILED = (
    Figure("Blocks", "blocks", lambda s: s.blocks, "Blocks in all finished calls"),
    Figure("Queued", "blocks", lambda s: s.queued, "Blocks now waiting for input or their turn"),
    Figure("Dropped", "blocks", lambda s: s.dropped, "Blocks that left the view before they ran"),
    Figure("Failed", "blocks", lambda s: s.failed, "Blocks that gave an error, or whose input did"),
    Figure("Halo", "%", lambda s: 100 * s.halo_overhead, "Extra voxels read around each block"),
    Figure("Padding", "%", lambda s: 100 * s.padding_waste, "Blocks run only to fill up a batch"),
    Figure("Compiling", "s", lambda s: s.compile_seconds, "Time spent building the stage's code"),
    Figure(
        "Out of view",
        "blocks",
        lambda s: s.unwanted_blocks,
        "Blocks that finished after they had left the view",
    ),
)


# --- What each plot shows, as values that compare equal while there is nothing new to draw.


class CallCosts(NamedTuple):
    calls: tuple[TimedCall, ...]
    cost: Cost | None
    is_declared: bool


class CacheUse(NamedTuple):
    held_bytes: int
    peak_bytes: int
    budget_bytes: int


def average_call(stats: StageStats) -> Times | None:
    return Times(*(total / stats.calls for total in stats.times)) if stats.calls else None


def throughput(stats: StageStats, stages: Iterable[StageStats]) -> tuple[float, ...]:
    """Blocks per second in each interval, oldest first; empty before the first call.

    It ends at the latest work of any of `stages`, so their plots line up, and stand still
    while the engine rests.
    """
    done = stats.blocks_by_interval
    if not done:
        return ()
    last = max(max(each.blocks_by_interval) for each in stages if each.blocks_by_interval)
    first = max(min(done), last + 1 - INTERVALS_KEPT)
    return tuple(done.get(number, 0.0) / INTERVAL_SECONDS for number in range(first, last + 1))


def interval_edges(count: int) -> list[float]:
    """Of the last `count` intervals, in seconds up to 0."""
    return [number * INTERVAL_SECONDS for number in range(-count, 1)]


def call_costs(stats: StageStats) -> CallCosts | None:
    cost = None if stats.cost is None else Cost(*stats.cost)
    return CallCosts(stats.recent_calls, cost, stats.is_cost_declared) if stats.calls else None


def cache_use(stats: EngineStats) -> CacheUse:
    return CacheUse(stats.held_bytes, stats.peak_bytes, stats.budget_bytes)


# --- A snapshot's statistics as a tidy table: one value to a row, each with its unit.

COLUMNS = ("stage", "plot", "quantity", "batch_size", "time_s", "value", "unit")
_FORMULA_STARTS = ("=", "+", "-", "@", "\t", "\r")


class _Row(NamedTuple):
    plot: str
    quantity: str
    value: float
    unit: str
    batch_size: int | None = None
    time_s: float | None = None


def write_csv(path: Path, stages: dict[str, StageStats], engine: EngineStats) -> None:
    rows = [(name, row) for name, stats in stages.items() for row in _rows(stats, stages.values())]
    if (total := total_saved(stages.values())) is not None:
        rows.append(("", _Row("summary", "saved", total, "s")))
    for name, count in cache_use(engine)._asdict().items():
        rows.append(("", _Row("cache", name.removesuffix("_bytes"), count, "bytes")))
    # Excel takes a file for UTF-8 only if it starts with a byte order mark.
    with path.open("w", newline="", encoding="utf-8-sig") as file:
        table = csv.DictWriter(file, COLUMNS)
        table.writeheader()
        for stage, row in rows:
            value = row.value if isinstance(row.value, int) else f"{row.value:.9g}"
            table.writerow(row._asdict() | {"stage": _as_text(stage), "value": value})


def _rows(stats: StageStats, stages: Iterable[StageStats]) -> Iterator[_Row]:
    for figure in (*COMPARED, *DETAILED):
        name = figure.name.lower().replace(" ", "_")
        yield _Row("summary", name, figure.of(stats), figure.unit)
    if stats.saved_seconds is not None:
        yield _Row("summary", "saved", stats.saved_seconds, "s")
    for size, calls in stats.batch_sizes.items():
        yield _Row("batch_sizes", "calls", calls, "calls", batch_size=size)
    if (times := average_call(stats)) is not None:
        for phase, seconds in zip(Times._fields, times, strict=True):
            yield _Row("time_split", phase, seconds, "s/call")
    rates = throughput(stats, stages)
    for start, rate in zip(interval_edges(len(rates))[:-1], rates, strict=True):
        yield _Row("throughput", "rate", rate, "blocks/s", time_s=start)
    if (costs := call_costs(stats)) is None:
        return
    for call in costs.calls:
        yield _Row("call_time", "call", call.seconds, "s", batch_size=call.size)
    if costs.cost is not None:
        origin = "declared" if costs.is_declared else "fitted"
        yield _Row("call_time", f"{origin}_overhead", costs.cost.overhead, "s/call")
        yield _Row("call_time", f"{origin}_per_block", costs.cost.per_block, "s/block")


def _as_text(name: str) -> str:
    """A spreadsheet would run a name such as "-log" as a formula."""
    return f"'{name}" if name.startswith(_FORMULA_STARTS) else name


# --- Spreads the parts of a redraw over frames, and stops when all are up to date.

_PAUSE_MILLISECONDS = 60
# Just over a frame.
_HURRIED_MILLISECONDS = 20


class Pacer(QObject):
    """Each step brings one part up to date, and returns whether that changed anything."""

    def __init__(self, parent: QObject) -> None:
        super().__init__(parent)
        self._steps: deque[Callable[[], bool]] = deque()
        self._unchecked = self._hurried = 0
        """How many of the next steps may be out of date, and how many the user is waiting for."""
        self._timer = QTimer(self)
        self._timer.setSingleShot(True)
        self._timer.timeout.connect(self._step)

    @property
    def is_idle(self) -> bool:
        return not self._timer.isActive()

    def add(self, steps: Sequence[Callable[[], bool]]) -> None:
        self._steps.extend(steps)

    def wake(self, *, hurries: bool = False) -> None:
        self._unchecked = len(self._steps)
        self._hurried = self._unchecked if hurries else self._hurried
        if hurries or self.is_idle:
            self._wait()

    def stop(self) -> None:
        self._timer.stop()

    def _wait(self) -> None:
        self._timer.start(_HURRIED_MILLISECONDS if self._hurried else _PAUSE_MILLISECONDS)

    def _step(self) -> None:
        while self._unchecked:
            step = self._steps[0]
            # Taking turns, so that a part that always changes cannot starve the rest.
            self._steps.rotate(-1)
            self._unchecked, self._hurried = self._unchecked - 1, max(self._hurried - 1, 0)
            if step():
                self._wait()
                return


# --- The table of all stages, the time that batching saved, and the chosen stage's numbers.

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
        self._header = QHeaderView(Qt.Orientation.Horizontal)
        self._rows = QHeaderView(Qt.Orientation.Vertical)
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
        self._names = names
        self._texts = {}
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


# --- The Batches tab.


class BatchesPanel(QWidget):
    stage_chosen = Signal(str)

    def __init__(self, viewer: Viewer) -> None:
        super().__init__()
        self._viewer = unwrapped(viewer)
        self._colours = colours_of(self._viewer.theme)
        self._stages: dict[str, StageStats] = {}
        self._engine_stats: EngineStats | None = None
        self._chosen = ""
        self._path = Path("batches.csv")
        self.plots: dict[str, Plot] = {}
        """Empty until the tab is first shown."""
        self.table = StageTable()
        self.details = Details()
        self.savings = Savings()
        self.save_button = QPushButton("Save as CSV…")
        self.hint = changing_label(wraps=True)
        self.saved = changing_label(wraps=True)
        self.error = error_label()
        self._content = QWidget()
        self._plot_column = QVBoxLayout()
        self._lay_out()

        self.pacer = Pacer(self)
        self.pacer.add([self._update_table, self._update_savings, self._update_details])
        self.table.chosen.connect(self._on_row_chosen)
        self.save_button.clicked.connect(self._ask_for_path)
        self._viewer.events.theme.connect(self._on_theme)

    def set_snapshot(self, snapshot: PlanSnapshot | None, chosen: str | None = None) -> None:
        """`chosen` is the stage to plot; None for the output."""
        stages, engine = (snapshot.stats, snapshot.engine) if snapshot else ({}, None)
        if chosen is None or chosen not in stages:
            chosen = next(reversed(stages), "")
        is_other = (chosen, list(stages)) != (self._chosen, list(self._stages))
        if not is_other and (stages, engine) == (self._stages, self._engine_stats):
            return
        self._stages = stages
        self._engine_stats = engine
        self._chosen = chosen
        self.hint.setVisible(not stages)
        self._content.setVisible(bool(stages))
        self._wake(hurries=is_other)

    def showEvent(self, event: QShowEvent | None) -> None:
        if not self.plots:
            self._make_plots()
        self._wake(hurries=True)

    def hideEvent(self, event: QHideEvent | None) -> None:
        self.pacer.stop()

    def changeEvent(self, event: QEvent | None) -> None:
        if event is not None and event.type() == QEvent.Type.FontChange:
            self._wake(hurries=True)

    def _lay_out(self) -> None:
        self.hint.setText("Choose a layer in the Pipeline tab to see how its ops batch.")
        self.save_button.setToolTip("Save every number and plot here, for all stages")
        self.saved.hide()
        self._content.hide()
        self._plot_column.setSpacing(3)
        content = column_in(self._content, spacing=4)
        content.addWidget(self.table)
        content.addWidget(self.savings)
        content.addLayout(self._plot_column)
        for widget in (self.details, self.save_button, self.saved, self.error):
            content.addWidget(widget)
        column = QVBoxLayout(self)
        column.setContentsMargins(0, 0, 0, 0)
        column.addWidget(self.hint)
        column.addWidget(self._content)
        column.addStretch()

    def _make_plots(self) -> None:
        from chunkplan._viewer.widgets import plots

        made: dict[str, tuple[Plot, Callable[[StageStats], Any]]] = {
            "batch_sizes": (plots.SizesPlot(), lambda stats: stats.batch_sizes),
            "time_split": (plots.SplitPlot(), average_call),
            "throughput": (plots.ThroughputPlot(), self._throughput),
            "call_time": (plots.CostPlot(), call_costs),
            "cache": (plots.CachePlot(), self._cache_use),
        }
        for name, (plot, values_of) in made.items():
            self.plots[name] = plot
            self._plot_column.addWidget(plot)
            plot.ensurePolished()
            plot.catch_up(None, self._colours)
            self.pacer.add([partial(self._update_plot, plot, values_of)])

    def _wake(self, *, hurries: bool) -> None:
        if self._stages and self.isVisible():
            self.pacer.wake(hurries=hurries)
        elif self.plots:
            self.pacer.stop()

    def _update_table(self) -> bool:
        return self.table.catch_up(self._stages, self._chosen)

    def _update_savings(self) -> bool:
        return self.savings.catch_up(self._stages, self._chosen)

    def _update_details(self) -> bool:
        return self.details.catch_up(self._stages[self._chosen])

    def _update_plot(self, plot: Plot, values_of: Callable[[StageStats], Any]) -> bool:
        return plot.catch_up(values_of(self._stages[self._chosen]), self._colours)

    def _throughput(self, stats: StageStats) -> tuple[float, ...]:
        return throughput(stats, self._stages.values())

    def _cache_use(self, _: StageStats) -> CacheUse | None:
        return cache_use(self._engine_stats) if self._engine_stats else None

    def _on_row_chosen(self, name: str) -> None:
        if name in self._stages:
            self._chosen = name
            self._wake(hurries=True)
            self.stage_chosen.emit(name)

    def _on_theme(self, event: Any) -> None:
        self._colours = colours_of(self._viewer.theme)
        try:
            self._wake(hurries=True)
        except RuntimeError:
            # The dock has been closed, and Qt has deleted the widget.
            self._viewer.events.theme.disconnect(self._on_theme)

    def _ask_for_path(self) -> None:
        kinds = "CSV tables (*.csv)"
        ask_where_to_save(self, "Save batch statistics", self._path, kinds, "csv", self._save)

    def _save(self, name: str) -> None:
        if self._engine_stats is not None:
            self._path = Path(name)
            work = partial(write_csv, self._path, self._stages, self._engine_stats)
            in_background(self, work, partial(self._on_saved, self._path))

    def _on_saved(self, path: Path, error: Exception | None) -> None:
        show_message(self.saved, "" if error else f"Saved {path.name}")
        show_message(self.error, f"Cannot save {path.name}: {_reason(error)}" if error else "")


def _reason(error: Exception) -> str:
    reason = getattr(error, "strerror", None) or describe(error)
    if isinstance(error, PermissionError):
        return f"{reason}. Close it in other programs, or choose another folder."
    return f"{reason}."
