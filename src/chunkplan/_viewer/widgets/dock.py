"""The dock widget: its tabs, its status line, and the view that they follow."""

from __future__ import annotations

import contextlib

from qtpy.QtCore import QSize, Qt, QTimer
from qtpy.QtWidgets import QFrame, QPushButton, QScrollArea, QTabWidget, QVBoxLayout, QWidget

from chunkplan._devices import CPU
from chunkplan._kernels.cache import is_compiling
from chunkplan._pipeline.engine import Engine
from chunkplan._viewer.napari_private import Layer, Viewer, unwrapped
from chunkplan._viewer.snapshot import PlanSnapshot
from chunkplan._viewer.view import View, every_view
from chunkplan._viewer.widgets.batches_tab import BatchesPanel
from chunkplan._viewer.widgets.engine_tab import EnginePanel
from chunkplan._viewer.widgets.export_tab import ExportPanel
from chunkplan._viewer.widgets.parts import ElidedLabel, changing_label, error_label, show_message
from chunkplan._viewer.widgets.pipeline_tab import Editor
from chunkplan._viewer.widgets.plan_tab import PlanPanel, recompute
from chunkplan._wording import count_text, duration_text

# --- The line at the foot of the dock.


def status_of(view: View | None, snapshot: PlanSnapshot | None, engine: Engine) -> str:
    """What the machine is doing, and where."""
    device = "CPU" if engine.backend.resources.device.so_far is CPU else "GPU"
    if view is None or snapshot is None:
        return f"{'Paused' if engine.backend.settings.is_paused else 'No result chosen'} · {device}"
    plan = snapshot.on_screen
    run = view.inspector.run
    screens = [p.screen for p in view.panes.all]
    if plan is None:
        return f"Nothing in view · {device}"
    left = len(plan.stages[-1].compute)
    failed = len(plan.stages[-1].failed)
    if engine.backend.settings.is_paused:
        doing = "paused"
    elif view.question:
        doing = "waiting for you"
    elif not all(screen.is_complete for screen in screens):
        rest = duration_text(plan.seconds) if plan.seconds else count_text(left, "chunk")
        doing = "compiling" if is_compiling() else f"{rest} to go"
    elif failed:
        doing = f"{failed:,} failed"
    elif run is not None and run.is_under_way:
        doing = f"computing the box, {run.finished / run.total:.0%}"
    else:
        doing = "prefetching" if any(screen.is_prefetching for screen in screens) else "done"
    level = f"Preview, level {plan.level}" if plan.level else "Full resolution"
    return f"{level} · {doing} · {device}"


# --- The dock widget: its tabs, and the view that they follow.

_WIDTH = 300
# Other code may use the engine too, which a view at rest would not notice.
_POLL_MILLISECONDS = 1000
# Until the first plan of a region has made its card taller.
_LAYOUT_MILLISECONDS = 150


class ChunkplanWidget(QWidget):
    def __init__(self, napari_viewer: Viewer) -> None:
        super().__init__()
        self._viewer = unwrapped(napari_viewer)
        self.view: View | None = None
        self._polled: object = None
        self.editor, self.plan_panel = Editor(self._viewer), PlanPanel(self._viewer)
        self.batches = BatchesPanel(self._viewer)
        self.engine_panel = EnginePanel()
        self.export_panel = ExportPanel(self._viewer)
        self.tabs = QTabWidget()
        self.status = ElidedLabel()
        self.notices = error_label()
        self.question = changing_label(wraps=True)
        self.confirm_button = QPushButton("Compute")
        self._panels: dict[str, QWidget] = {
            "Pipeline": self.editor,
            "Plan": self.plan_panel,
            "Batches": self.batches,
            "Engine": self.engine_panel,
            "Export": self.export_panel,
        }
        self._lay_out()
        self.editor.view_changed.connect(self._follow)
        self.editor.header.changed.connect(self._on_layer_chosen)
        self.tabs.currentChanged.connect(self._refresh)
        self.confirm_button.clicked.connect(self._on_confirm)
        self.batches.stage_chosen.connect(self._on_stage_chosen)
        self.engine_panel.reconfigured.connect(self._on_reconfigured)
        self.engine_panel.prefetch_changed.connect(self._on_prefetch_changed)
        self._reveal = QTimer(self)
        self._reveal.setSingleShot(True)
        self._reveal.setInterval(_LAYOUT_MILLISECONDS)
        self._reveal.timeout.connect(self._reveal_what_if)
        self.plan_panel.what_if.region_chosen.connect(self._reveal.start)
        poll = QTimer(self)
        poll.timeout.connect(self._poll)
        poll.start(_POLL_MILLISECONDS)
        self._follow()

    def sizeHint(self) -> QSize:
        return QSize(_WIDTH, 2 * _WIDTH)

    def choose(self, layer: Layer) -> None:
        self.editor.choose(layer)

    def _lay_out(self) -> None:
        for title, panel in self._panels.items():
            self.tabs.addTab(_scrolling(panel), title)
        self.tabs.setUsesScrollButtons(False)
        self.tabs.setStyleSheet("QTabBar::tab { padding-left: 4px; padding-right: 4px; }")
        column = QVBoxLayout(self)
        column.setContentsMargins(4, 2, 4, 2)
        column.setSpacing(4)
        for widget in (self.editor.header, self.tabs, self.question, self.confirm_button):
            column.addWidget(widget)
        column.addWidget(self.notices)
        column.addWidget(self.status)
        self.setMinimumWidth(_WIDTH)

    @property
    def _engine(self) -> Engine:
        return self.plan_panel.engine

    def _follow(self) -> None:
        if self.view is not None:
            # As Python exits, Qt's objects go in any order.
            with contextlib.suppress(RuntimeError):
                self.view.refresh_timer.surveyed.disconnect(self._refresh)
                self.view.signals.changed.disconnect(self._refresh)
        self.view = self.editor.view
        if self.view is not None:
            self.view.refresh_timer.surveyed.connect(self._refresh)
            self.view.signals.changed.connect(self._refresh)
        self.plan_panel.set_view(self.view)
        self._on_layer_chosen()
        self._refresh()

    def _on_layer_chosen(self) -> None:
        self.export_panel.set_subject(self.editor.view, self.editor.header.chosen)

    def _refresh(self) -> None:
        """Only the tab that is showing."""
        view = self.view
        snapshot = view.inspector.snapshot if view else None
        panel = list(self._panels.values())[self.tabs.currentIndex()]
        if panel is self.plan_panel:
            self.plan_panel.refresh()
        elif panel is self.batches:
            self.batches.set_snapshot(
                snapshot, view.inspector.plan_options.stage_name if view else None
            )
        elif panel is self.engine_panel:
            self.engine_panel.set_engine(self._engine)
            self.engine_panel.set_snapshot(snapshot)
        show_message(self.question, (view and view.question) or "")
        self.confirm_button.setVisible(bool(view and view.question))
        notices = (
            () if panel is self.engine_panel else self._engine.backend.resources.device.notices
        )
        show_message(self.notices, "\n".join(notices))
        self.status.setText(status_of(view, snapshot, self._engine))

    def _poll(self) -> None:
        engine = self._engine
        polled = self._polled
        self._polled = (
            engine.backend.last_event_at,
            engine.backend.resources.device.summary,
            is_compiling(),
        )
        if polled != self._polled and self.isVisible():
            self._refresh() if self.view is None else self.view.refresh_timer.nudge()

    def _reveal_what_if(self) -> None:
        if isinstance(area := self.tabs.currentWidget(), QScrollArea):
            area.ensureWidgetVisible(self.plan_panel.what_if, 0, 0)

    def _on_confirm(self) -> None:
        if self.view is not None:
            self.view.confirm()

    def _on_stage_chosen(self, name: str) -> None:
        if self.view is not None:
            self.view.inspector.look(stage_name=name)

    def _on_reconfigured(self, engine: Engine) -> None:
        recompute(engine)

    def _on_prefetch_changed(self, is_on: bool) -> None:
        for view in every_view():
            view.set_prefetching(is_on)


def _scrolling(panel: QWidget) -> QScrollArea:
    holder = QWidget()
    area = QScrollArea()
    column = QVBoxLayout(holder)
    column.setContentsMargins(2, 4, 2, 2)
    column.addWidget(panel)
    area.setWidget(holder)
    area.setWidgetResizable(True)
    area.setFrameShape(QFrame.Shape.NoFrame)
    area.setHorizontalScrollBarPolicy(Qt.ScrollBarPolicy.ScrollBarAlwaysOff)
    return area
