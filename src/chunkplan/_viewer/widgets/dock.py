"""The dock widget: its tabs, and the view that they follow."""

from __future__ import annotations

from qtpy.QtCore import QSize, Qt, QTimer
from qtpy.QtWidgets import QPushButton, QScrollArea, QTabWidget, QVBoxLayout, QWidget

from chunkplan._viewer.napari_private import Layer, Viewer, unwrapped
from chunkplan._viewer.view import View
from chunkplan._viewer.widgets.editor.panel import Editor
from chunkplan._viewer.widgets.parts import changing_label, show_message
from chunkplan._viewer.widgets.plan_panel import PlanPanel

_WIDTH = 300
# Other code may use the engine too, which a view at rest would not notice.
_POLL_MILLISECONDS = 1000


class ChunkplanWidget(QWidget):
    def __init__(self, napari_viewer: Viewer) -> None:
        super().__init__()
        self._viewer = unwrapped(napari_viewer)
        self.view: View | None = None
        self.editor, self.plan_panel, self.tabs = Editor(self._viewer), PlanPanel(), QTabWidget()
        self.question, self.confirm_button = changing_label(wraps=True), QPushButton("Compute")
        self._lay_out()
        self.editor.view_changed.connect(self._follow)
        self.confirm_button.clicked.connect(self._on_confirm)
        poll = QTimer(self)
        poll.timeout.connect(self._poll)
        poll.start(_POLL_MILLISECONDS)
        self._follow()

    def sizeHint(self) -> QSize:
        return QSize(_WIDTH, 2 * _WIDTH)

    def choose(self, layer: Layer) -> None:
        self.editor.choose(layer)

    def _lay_out(self) -> None:
        for title, panel in (("Pipeline", self.editor), ("Plan", self.plan_panel)):
            self.tabs.addTab(_scrolling(panel), title)
        column = QVBoxLayout(self)
        column.setContentsMargins(4, 2, 4, 2)
        column.setSpacing(4)
        for widget in (self.editor.header, self.tabs, self.question, self.confirm_button):
            column.addWidget(widget)
        self.setMinimumWidth(_WIDTH)

    def _follow(self) -> None:
        if self.view is not None:
            self.view._pulse.surveyed.disconnect(self._show_survey)
        self.view = self.editor.view
        if self.view is not None:
            self.view._pulse.surveyed.connect(self._show_survey)
        self._show_survey()

    def _show_survey(self) -> None:
        view = self.view
        self.plan_panel.set_survey(view._survey if view else None)
        show_message(self.question, (view and view.question) or "")
        self.confirm_button.setVisible(bool(view and view.question))

    def _poll(self) -> None:
        if self.view is not None and self.isVisible():
            self.view._pulse.survey_now()

    def _on_confirm(self) -> None:
        if self.view is not None:
            self.view.confirm()


def _scrolling(panel: QWidget) -> QScrollArea:
    area = QScrollArea()
    area.setWidget(panel)
    area.setWidgetResizable(True)
    area.setHorizontalScrollBarPolicy(Qt.ScrollBarPolicy.ScrollBarAlwaysOff)
    return area
