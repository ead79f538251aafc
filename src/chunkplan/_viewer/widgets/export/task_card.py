"""One export, under way or ended."""

from __future__ import annotations

from pathlib import Path

from qtpy.QtWidgets import QProgressBar

from chunkplan._errors import Cancelled, ChunkplanError
from chunkplan._viewer.export.activity import STEPS, in_two_lines
from chunkplan._viewer.export.task import Task
from chunkplan._viewer.reader import show_target
from chunkplan._viewer.widgets.parts import (
    Card,
    ElidedLabel,
    button,
    changing_label,
    error_label,
    row,
    show_message,
)


class TaskCard(Card):
    def __init__(self, task: Task) -> None:
        super().__init__()
        self.task = task
        self.title = ElidedLabel(bold=True, keeps_end=True)
        self.done, self.pace = ElidedLabel(), ElidedLabel()
        self.bar, self.note, self.error = QProgressBar(), changing_label(wraps=True), error_label()
        self.cancel_button = button("Cancel", "What is written is kept, to be resumed")
        self.open_button = button("Open result", "Add it to the viewer")
        self._problem = ""
        self.bar.setRange(0, STEPS)
        self.note.hide()
        heading = row(self.title, self.cancel_button, self.open_button)
        heading.setStretch(0, 1)
        self.body.addLayout(heading)
        for widget in (self.bar, self.done, self.pace, self.note, self.error):
            self.body.addWidget(widget)
        self.cancel_button.clicked.connect(self._on_cancel)
        self.open_button.clicked.connect(self._on_open)

    def refresh(self) -> None:
        task, outcome, progress = self.task, self.task.outcome, self.task.progress
        for widget in (self.bar, self.done, self.pace, self.cancel_button):
            widget.setVisible(outcome is None)
        self.cancel_button.setEnabled(not task.is_stopping)
        self.open_button.setVisible(isinstance(outcome, Path))
        done, pace = in_two_lines(progress)
        if task.is_stopping:
            pace = "Stopping…"
        elif task.order.pipeline.engine._driver.is_paused:
            pace = "Paused, in the Plan tab"
        self.title.setText(task.order.path.name)
        self.done.setText(done)
        self.pace.setText(pace)
        self.bar.setValue(int(STEPS * progress.share))
        has_failed = isinstance(outcome, Exception) and not isinstance(outcome, Cancelled)
        ending = "Finished." if isinstance(outcome, Path) else "Cancelled."
        show_message(self.note, "" if outcome is None or has_failed else ending)
        show_message(self.error, task.summary if has_failed else self._problem)

    def _on_cancel(self) -> None:
        self.task.cancel()
        self.refresh()

    def _on_open(self) -> None:
        self._problem = ""
        try:
            show_target(str(self.task.outcome), self.task.viewer)
        except ChunkplanError as error:
            self._problem = str(error)
