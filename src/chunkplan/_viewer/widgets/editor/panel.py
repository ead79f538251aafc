"""The Pipeline tab: pick a layer and edit its ops."""

from __future__ import annotations

from qtpy.QtCore import QEvent, Qt, Signal
from qtpy.QtGui import QKeyEvent
from qtpy.QtWidgets import QApplication, QVBoxLayout, QWidget

from chunkplan._graph.op import Op
from chunkplan._viewer.napari_private import Layer, Viewer
from chunkplan._viewer.view import View
from chunkplan._viewer.widgets.editor.finder import Finder
from chunkplan._viewer.widgets.editor.header import Header
from chunkplan._viewer.widgets.editor.looks import history_direction, say, scroll_area_of
from chunkplan._viewer.widgets.editor.op_list import OpList
from chunkplan._viewer.widgets.editor.outlet import Outlet
from chunkplan._viewer.widgets.editor.palette import Palette
from chunkplan._viewer.widgets.editor.toolbar import Toolbar
from chunkplan._viewer.widgets.editor.tuner import Tuner
from chunkplan._viewer.widgets.parts import changing_label, error_label
from chunkplan._viewer.widgets.source_panel import SourcePanel

_WELCOME = "Drop an image or a recipe on the window, or open an address under Source."
# A new card's size reaches the scroll area through this many layouts.
_NESTED_LAYOUTS = 4


class Editor(QWidget):
    view_changed = Signal()
    """`view` is another, or None."""

    def __init__(self, viewer: Viewer) -> None:
        super().__init__()
        self._tuner = Tuner(self, Outlet(viewer))
        self._finder = Finder(self._tuner)
        self.header, self.source_panel = Header(viewer, self._tuner), SourcePanel(viewer)
        self.layer_chooser, self.input_button = self.header.chooser, self.header.input_button
        self.toolbar, self.op_list = Toolbar(self._tuner), OpList(self._tuner, self._finder)
        self.welcome, self.error = changing_label(wraps=True), error_label()
        self.op_palette = Palette()
        self._lay_out()
        self.header.changed.connect(self._on_layers_changed)
        self.op_palette.chosen.connect(self._add)
        self._tuner.followed.connect(self.view_changed)
        self._tuner.changed.connect(self._show_state)
        self.header.list_layers()
        self._tuner.changed.emit()

    @property
    def view(self) -> View | None:
        return self._tuner.outlet.view

    @property
    def is_busy(self) -> bool:
        """Whether an edit, a measurement or a recipe is still on its way."""
        return self._tuner.is_busy or self._finder.is_busy or self.toolbar.errand is not None

    def choose(self, layer: Layer) -> None:
        self.header.choose(layer)

    def event(self, event: QEvent | None) -> bool:
        """Ctrl+Z is the tab's only while the focus is in it. On the canvas it undoes paint."""
        if isinstance(event, QKeyEvent) and (direction := history_direction(event)):
            if event.type() == QEvent.Type.KeyPress:
                (self._tuner.undo if direction < 0 else self._tuner.redo)()
            event.accept()
            return True
        return super().event(event)

    def _lay_out(self) -> None:
        self.setFocusPolicy(Qt.FocusPolicy.ClickFocus)
        self.welcome.setText(_WELCOME)
        column = QVBoxLayout(self)
        column.setContentsMargins(0, 0, 0, 0)
        column.setSpacing(4)
        for widget in (self.source_panel, self.toolbar, self.welcome, self.error, self.op_list):
            column.addWidget(widget)
        column.addWidget(self.op_palette, stretch=1)

    def _on_layers_changed(self) -> None:
        self.op_list.set_layers(self.header.choices)
        self.source_panel.set_layer(self.header.chosen)
        self._show_state()

    def _show_state(self) -> None:
        tuner = self._tuner
        self.welcome.setVisible(not tuner.outlet.exists)
        self.op_palette.setEnabled(tuner.outlet.exists)
        self.op_palette.offer(step.cls for step in tuner.draft.steps)
        say(self.error, tuner.fault[1].text if tuner.fault and tuner.fault[0] is None else "")

    def _add(self, cls: type[Op]) -> None:
        self._tuner.add(cls)
        for _ in range(_NESTED_LAYOUTS):
            QApplication.sendPostedEvents(None, QEvent.Type.LayoutRequest)
        if (area := scroll_area_of(self)) is not None:
            for widget in (self.op_palette, *self.op_list.cards[-1:]):
                area.ensureWidgetVisible(widget, 0, 0)
