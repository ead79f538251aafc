"""The Batches tab."""

from __future__ import annotations

from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any

from qtpy.QtCore import QEvent, Signal
from qtpy.QtGui import QHideEvent, QShowEvent
from qtpy.QtWidgets import QPushButton, QVBoxLayout, QWidget

from chunkplan._errors import describe
from chunkplan._schedule.stats import EngineStats, StageStats
from chunkplan._viewer.napari_private import Viewer, unwrapped
from chunkplan._viewer.survey import Survey
from chunkplan._viewer.widgets.background import in_background
from chunkplan._viewer.widgets.batches import series
from chunkplan._viewer.widgets.batches.colours import colours_of
from chunkplan._viewer.widgets.batches.csv_file import write_csv
from chunkplan._viewer.widgets.batches.pacer import Pacer
from chunkplan._viewer.widgets.batches.tables import Details, Savings, StageTable
from chunkplan._viewer.widgets.file_dialogs import ask_where_to_save
from chunkplan._viewer.widgets.parts import changing_label, column_in, error_label, show_message

if TYPE_CHECKING:
    from chunkplan._viewer.widgets.batches.plot import Plot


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
        self.table, self.details = StageTable(), Details()
        self.savings = Savings()
        self.save_button = QPushButton("Save as CSV…")
        self.hint, self.saved = changing_label(wraps=True), changing_label(wraps=True)
        self.error, self._content = error_label(), QWidget()
        self._plot_column = QVBoxLayout()
        self._lay_out()

        self.pacer = Pacer(self)
        self.pacer.add([self._update_table, self._update_savings, self._update_details])
        self.table.chosen.connect(self._on_row_chosen)
        self.save_button.clicked.connect(self._ask_for_path)
        self._viewer.events.theme.connect(self._on_theme)

    def set_survey(self, survey: Survey | None, chosen: str | None = None) -> None:
        """`chosen` is the stage to plot; None for the output."""
        stages, engine = (survey.stats, survey.engine) if survey else ({}, None)
        if chosen is None or chosen not in stages:
            chosen = next(reversed(stages), "")
        is_other = (chosen, list(stages)) != (self._chosen, list(self._stages))
        if not is_other and (stages, engine) == (self._stages, self._engine_stats):
            return
        self._stages, self._engine_stats, self._chosen = stages, engine, chosen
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
        from chunkplan._viewer.widgets.batches import plots

        made: dict[str, tuple[Plot, Callable[[StageStats], Any]]] = {
            "batch_sizes": (plots.SizesPlot(), lambda stats: stats.batch_sizes),
            "time_split": (plots.SplitPlot(), series.average_call),
            "throughput": (plots.ThroughputPlot(), self._throughput),
            "call_time": (plots.CostPlot(), series.call_costs),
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
        return series.throughput(stats, self._stages.values())

    def _cache_use(self, _: StageStats) -> series.CacheUse | None:
        return series.cache_use(self._engine_stats) if self._engine_stats else None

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
