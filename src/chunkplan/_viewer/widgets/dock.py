"""The dock widget. It tells its tabs which layer is chosen, and has a status line at its foot."""

from __future__ import annotations

import contextlib

from qtpy.QtCore import QSize, Qt, QTimer
from qtpy.QtGui import QShowEvent
from qtpy.QtWidgets import QFrame, QScrollArea, QTabWidget, QVBoxLayout, QWidget

from chunkplan._devices import CPU
from chunkplan._kernels.cache import is_compiling
from chunkplan._pipeline.engine import Engine
from chunkplan._viewer.napari_private import Layer, Viewer, unwrapped
from chunkplan._viewer.preferences import viewer_engine
from chunkplan._viewer.view import View, views_in
from chunkplan._viewer.widgets.batches_tab import BatchesTab
from chunkplan._viewer.widgets.engine_tab import EngineTab
from chunkplan._viewer.widgets.export_tab import ExportTab
from chunkplan._viewer.widgets.measure_tab import MeasureTab
from chunkplan._viewer.widgets.parts import (
    DockState,
    ElidedLabel,
    add,
    button,
    changing_label,
    error_label,
    show_message,
)
from chunkplan._viewer.widgets.pipeline_tab import PipelineTab
from chunkplan._viewer.widgets.plan_tab import PlanTab
from chunkplan._wording import count_text, duration_text

_WIDTH_PIXELS = 300
# Other code may use the engine too, which a view at rest would not notice.
_POLL_MILLISECONDS = 1000


class ChunkplanWidget(QWidget):
    """The Workbench. Its first tab, the editor, chooses the layer that every `Tab` follows."""

    def __init__(self, napari_viewer: Viewer) -> None:
        super().__init__()
        self.view: View | None = None
        self._viewer = viewer = unwrapped(napari_viewer)
        self._polled: object = None
        self.editor = PipelineTab(viewer)
        self.plan_tab = PlanTab(viewer)
        self.batches_tab = BatchesTab(viewer)
        self.engine_tab = EngineTab()
        self.measure_tab = MeasureTab(viewer)
        self.export_tab = ExportTab(viewer)
        self._tabs = [
            self.plan_tab,
            self.batches_tab,
            self.engine_tab,
            self.measure_tab,
            self.export_tab,
        ]

        self.tabs = QTabWidget()
        self.tabs.setUsesScrollButtons(False)
        self.tabs.setStyleSheet("QTabBar::tab { padding-left: 2px; padding-right: 2px; }")
        self.tabs.addTab(_scrolling(self.editor), "Pipeline")
        for tab in self._tabs:
            self.tabs.addTab(_scrolling(tab), tab.title)
        self.question = changing_label(wraps=True)
        self.confirm_button = button("Compute", "", self._on_confirm)
        self.notices = error_label()
        self.status = ElidedLabel()
        column = QVBoxLayout(self)
        column.setContentsMargins(4, 2, 4, 2)
        column.setSpacing(4)
        add(column, self.editor.header, self.tabs)
        add(column, self.question, self.confirm_button, self.notices, self.status)
        self.setMinimumWidth(_WIDTH_PIXELS)

        self.editor.view_changed.connect(self._follow_editor)
        self.editor.header.changed.connect(self._follow_editor)
        self.tabs.currentChanged.connect(self._refresh)
        poll = QTimer(self)
        poll.timeout.connect(self._poll)
        poll.start(_POLL_MILLISECONDS)
        self._follow_editor()

    def choose(self, layer: Layer) -> None:
        self.editor.choose(layer)

    def sizeHint(self) -> QSize:
        return QSize(_WIDTH_PIXELS, 2 * _WIDTH_PIXELS)

    def showEvent(self, event: QShowEvent | None) -> None:
        self._refresh()

    @property
    def _engine(self) -> Engine:
        """The chosen result's engine. With no result, a paused one, so that its pause can end."""
        if self.view is not None:
            return self.view.pipeline.engine
        shown = [view.pipeline.engine for view in views_in(self._viewer)]
        return next(iter(self.plan_tab.pauses.engines() + shown), None) or viewer_engine()

    @property
    def _state(self) -> DockState:
        snapshot = self.view.inspector.snapshot if self.view else None
        return DockState(self._engine, self.editor.header.chosen, self.view, snapshot)

    def _follow_editor(self) -> None:
        if self.view is not None:
            # As Python exits, Qt's objects go in any order.
            with contextlib.suppress(RuntimeError):
                self.view.refresh_timer.snapshot_taken.disconnect(self._refresh)
                self.view.signals.changed.disconnect(self._refresh)
        self.view = self.editor.view
        if self.view is not None:
            self.view.refresh_timer.snapshot_taken.connect(self._refresh)
            self.view.signals.changed.connect(self._refresh)
        for tab in self._tabs:
            if not tab.isVisible():
                tab.set_state(self._state)
        self._refresh()

    def _refresh(self) -> None:
        state = self._state
        for tab in self._tabs:
            if tab.isVisible():
                tab.set_state(state)
        question = (self.view and self.view.question) or ""
        show_message(self.question, question)
        self.confirm_button.setVisible(bool(question))
        # The Engine tab shows them itself.
        notices = state.engine.backend.resources.device.notices
        show_message(self.notices, "" if self.engine_tab.isVisible() else "\n".join(notices))
        self.status.setText(_status(state))

    def _poll(self) -> None:
        backend = self._engine.backend
        before = self._polled
        self._polled = backend.last_event_at, backend.resources.device.summary, is_compiling()
        if before != self._polled and self.isVisible():
            self._refresh() if self.view is None else self.view.refresh_timer.nudge()

    def _on_confirm(self) -> None:
        if self.view is not None:
            self.view.confirm()


def _status(state: DockState) -> str:
    """Return which level is on screen, what the engine is doing, and on which device."""
    engine, _, view, snapshot = state
    is_paused = engine.backend.settings.is_paused
    device = "CPU" if engine.backend.resources.device.so_far is CPU else "GPU"
    if view is None or snapshot is None:
        return f"{'Paused' if is_paused else 'No result chosen'} · {device}"
    if (plan := snapshot.on_screen) is None:
        return f"Nothing in view · {device}"
    output = plan.stages[-1]
    screens = [each.screen for each in view.live_layers.all]
    if is_paused:
        doing = "paused"
    elif view.question:
        doing = "waiting for you"
    elif not all(screen.is_complete for screen in screens):
        chunks = count_text(len(output.compute), "chunk")
        rest = duration_text(plan.seconds) if plan.seconds else chunks
        doing = "compiling" if is_compiling() else f"{rest} to go"
    elif output.failed:
        doing = f"{len(output.failed):,} failed"
    elif (run := view.inspector.run) is not None and run.is_under_way:
        doing = f"computing the box, {run.finished / run.total:.0%}"
    else:
        doing = "prefetching" if any(screen.is_prefetching for screen in screens) else "done"
    level = f"Preview, level {plan.level}" if plan.level else "Full resolution"
    level = "Provisional objects" if view.shown.awaits_census else level
    return f"{level} · {doing} · {device}"


def _scrolling(tab: QWidget) -> QScrollArea:
    holder = QWidget()
    column = QVBoxLayout(holder)
    column.setContentsMargins(2, 4, 2, 2)
    column.addWidget(tab)
    area = QScrollArea()
    area.setWidget(holder)
    area.setWidgetResizable(True)
    area.setFrameShape(QFrame.Shape.NoFrame)
    area.setHorizontalScrollBarPolicy(Qt.ScrollBarPolicy.ScrollBarAlwaysOff)
    return area
