"""The Pipeline tab: pick a layer and edit its ops."""

from __future__ import annotations

from qtpy.QtCore import QEvent, Qt, Signal
from qtpy.QtGui import QKeyEvent
from qtpy.QtWidgets import QApplication, QWidget

from chunkplan._graph.op import Op
from chunkplan._viewer.napari_private import Layer, Viewer
from chunkplan._viewer.view import View
from chunkplan._viewer.widgets.editor.finder import Finder
from chunkplan._viewer.widgets.editor.header import Header
from chunkplan._viewer.widgets.editor.history_keys import history_direction
from chunkplan._viewer.widgets.editor.op_list import OpList
from chunkplan._viewer.widgets.editor.outlet import Outlet
from chunkplan._viewer.widgets.editor.palette import Palette
from chunkplan._viewer.widgets.editor.registering import moving_layer, put_away, warp_along
from chunkplan._viewer.widgets.editor.toolbar import Toolbar
from chunkplan._viewer.widgets.editor.tuner import Tuner
from chunkplan._viewer.widgets.manners import scroll_area_of
from chunkplan._viewer.widgets.parts import (
    button,
    changing_label,
    column_in,
    error_label,
    show_message,
)
from chunkplan._viewer.widgets.source_panel import SourcePanel
from chunkplan.ops import Warp

_WELCOME = "Open an image or a recipe above, or drop one on the window."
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
        self.welcome, self.error = changing_label(_WELCOME, wraps=True), error_label()
        self.demo_button = button("Try the demo", "A terabyte of synthetic nuclei, processed live")
        self.warp_button = button("Warp the image along this field", "As a further result")
        self.op_palette = Palette()
        self._lay_out()
        self.header.changed.connect(self._on_layers_changed)
        self.demo_button.clicked.connect(self._open_demo)
        self.warp_button.clicked.connect(self._register)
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
        column = column_in(self, spacing=4)
        for widget in (
            self.source_panel,
            self.toolbar,
            self.welcome,
            self.demo_button,
            self.error,
            self.op_list,
            self.warp_button,
        ):
            column.addWidget(widget)
        column.addWidget(self.op_palette, stretch=1)

    def _on_layers_changed(self) -> None:
        self.op_list.set_layers(self.header.choices)
        self.source_panel.set_layer(self.header.chosen)
        self._show_state()

    def _show_state(self) -> None:
        tuner = self._tuner
        self.welcome.setVisible(not tuner.outlet.exists)
        self.demo_button.setVisible(not tuner.outlet.exists)
        self.warp_button.setVisible(moving_layer(self.view) is not None)
        self.op_palette.setEnabled(tuner.outlet.exists)
        self.op_palette.offer(step.cls for step in tuner.draft.steps)
        show_message(
            self.error, tuner.fault[1].text if tuner.fault and tuner.fault[0] is None else ""
        )

    def _open_demo(self) -> None:
        self._tuner.outlet.viewer.open_sample("napari-chunkplan", "cells")

    def _register(self) -> None:
        self._tuner.end_gesture()
        if (field := self.view) is not None and (moving := moving_layer(field)) is not None:
            draft = warp_along(field)
            put_away(field)
            self.header.start_result(moving)
            self._tuner.commit(draft)

    def _add(self, cls: type[Op]) -> None:
        # After a match, it is the image that is to be warped, not the field.
        if cls is Warp and moving_layer(self.view) is not None:
            self._register()
        else:
            self._tuner.add(cls)
        for _ in range(_NESTED_LAYOUTS):
            QApplication.sendPostedEvents(None, QEvent.Type.LayoutRequest)
        if (area := scroll_area_of(self)) is not None:
            for widget in (self.op_palette, *self.op_list.cards[-1:]):
                area.ensureWidgetVisible(widget, 0, 0)
