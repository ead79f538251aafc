"""Pick a layer and edit its ops."""

from __future__ import annotations

from typing import Any

from napari.layers import Image, Labels
from qtpy.QtCore import QTimer, Signal
from qtpy.QtWidgets import QComboBox, QHBoxLayout, QPushButton, QVBoxLayout, QWidget

from chunkplan._errors import ChunkplanError
from chunkplan._graph.op import Op
from chunkplan._pipeline.engine import Engine
from chunkplan._pipeline.pipeline import Pipeline
from chunkplan._viewer.files import file_of
from chunkplan._viewer.inputs import Input, chained, engine_of, input_of
from chunkplan._viewer.named_layers import url_of
from chunkplan._viewer.napari_private import Layer, Viewer
from chunkplan._viewer.overlay import layer as overlay
from chunkplan._viewer.view import View, view_of, views_in
from chunkplan._viewer.widgets.editor.loader import Loader
from chunkplan._viewer.widgets.editor.op_list import OpList
from chunkplan._viewer.widgets.parts import error_label, plain_label, show_message
from chunkplan._viewer.widgets.source_panel import SourcePanel

_POLL_MILLISECONDS = 1000


class Editor(QWidget):
    view_changed = Signal()
    """`view` is another, or None."""

    def __init__(self, viewer: Viewer) -> None:
        super().__init__()
        self._viewer = viewer
        self._choices: list[Layer] = []
        self._known_views: list[View] = []
        self._layer: Layer | None = None
        """The chosen layer, if it is an input and not a result to edit."""
        self._chosen: Layer | None = None
        self._loader, self._names_seen, self._is_editing = Loader(), 0, False
        self.view: View | None = None
        self._edited: Pipeline | None = None
        """The pipeline that the op list was last in step with."""
        self.layer_chooser = QComboBox()
        self.source_panel = SourcePanel(self._viewer)
        self.header, self.input_button = QWidget(), QPushButton("New result")
        self.op_list, self.error = OpList(self._url_of), error_label()
        self._lay_out()

        self.layer_chooser.currentIndexChanged.connect(self._on_choice)
        self.input_button.clicked.connect(self._on_choice)
        self.op_list.changed.connect(self._on_edit)
        self._loader.loaded.connect(self._apply_ops)
        # The list of layers is in flux during its events, so it is read just afterwards.
        self._relist = QTimer(self)
        self._relist.setSingleShot(True)
        self._relist.timeout.connect(self._list_layers)
        events = self._viewer.layers.events
        for event in (events.inserted, events.removed, events.reordered, events.renamed):
            event.connect(self._on_layers_changed)
        poll = QTimer(self)
        poll.timeout.connect(self._poll)
        poll.start(_POLL_MILLISECONDS)
        self._list_layers()

    def choose(self, layer: Layer) -> None:
        self._list_layers()
        self.layer_chooser.setCurrentIndex(self._choices.index(layer))

    def _lay_out(self) -> None:
        self.layer_chooser.setToolTip("An image to process, or a result whose ops to edit")
        policy = QComboBox.SizeAdjustPolicy.AdjustToMinimumContentsLengthWithIcon
        self.layer_chooser.setSizeAdjustPolicy(policy)
        self.input_button.setCheckable(True)
        self.input_button.setToolTip("Take this layer as the input of a further result")
        choosing = QHBoxLayout(self.header)
        choosing.setContentsMargins(0, 0, 0, 0)
        choosing.addWidget(plain_label("Layer"))
        choosing.addWidget(self.layer_chooser, stretch=1)
        choosing.addWidget(self.input_button)
        column = QVBoxLayout(self)
        column.setContentsMargins(0, 0, 0, 0)
        for widget in (self.source_panel, self.op_list, self.error):
            column.addWidget(widget)
        column.addStretch()

    def _on_layers_changed(self, event: Any) -> None:
        try:
            self._relist.start(0)
        except RuntimeError:
            # The dock has been closed, and Qt has deleted the widget.
            event.source.events.disconnect(self._on_layers_changed)

    def _list_layers(self) -> None:
        views = views_in(self._viewer)
        added = [view for view in views if view not in self._known_views]
        self._known_views = views
        self._choices = [
            each
            for each in self._viewer.layers
            if isinstance(each, Image | Labels) and not isinstance(each, overlay.Image)
        ]
        current = [self._layer, *(self.view.layers if self.view else ())]
        fresh = [layer for view in added if view is not self.view for layer in view.layers]
        # Of a file, the image rather than the labels on top of it.
        fresh.sort(key=lambda layer: bool(file_of(layer)) and isinstance(layer, Labels))
        wanted = [*fresh, *current, self._viewer.layers.selection.active, *self._choices[::-1]]
        chosen = next((layer for layer in wanted if layer in self._choices), None)
        self.layer_chooser.blockSignals(True)
        self.layer_chooser.clear()
        self.layer_chooser.addItems([layer.name for layer in self._choices])
        self.layer_chooser.setCurrentIndex(-1 if chosen is None else self._choices.index(chosen))
        self.layer_chooser.blockSignals(False)
        self.op_list.set_layers(self._choices)
        self._on_choice()

    def _on_choice(self) -> None:
        at = self.layer_chooser.currentIndex()
        layer = self._choices[at] if at >= 0 else None
        views = views_in(self._viewer)
        # A file's layer stays as it is, and feeds a result as any other layer would.
        own = None if file_of(layer) else view_of(layer)
        fed = next((v for v in views if (feed := input_of(v)) and feed.layer is layer), None)
        self.input_button.setVisible((own or fed) is not None)
        if (own or fed) is None or layer is not self._chosen:
            self.input_button.setChecked(False)
        if self.input_button.isChecked():
            own = fed = None
        self._chosen = layer
        is_new_input = own is None and layer is not self._layer
        self._layer = layer if own is None else None
        if (own or fed) is not self.view or is_new_input:
            self._follow(own or fed)
        self.op_list.setEnabled(layer is not None)
        self.source_panel.set_layer(layer)
        self._show_state()

    def _follow(self, view: View | None) -> None:
        if self.view is not None:
            self.view._signals.changed.disconnect(self._show_state)
        self.view, self._loader.pending = view, None
        if view is not None:
            view._signals.changed.connect(self._show_state)
        else:
            self._edited = None
            self.op_list.set_ops([])
        show_message(self.error, "")
        self.view_changed.emit()

    def _on_edit(self) -> None:
        if (ops := self.op_list.ops()) is not None:
            self._loader.load(ops)

    def _apply_ops(self, ops: list[Op]) -> None:
        self._names_seen, self._is_editing = self._engine._datasets.changes, True
        try:
            self._show_ops(ops)
        except ChunkplanError as error:
            # The last good pipeline stays.
            show_message(self.error, str(error))
        else:
            show_message(self.error, "")
        finally:
            self._edited, self._is_editing = self.view.pipeline if self.view else None, False

    def _show_ops(self, ops: list[Op]) -> None:
        if self.view is not None and (feed := input_of(self.view)) is not None:
            feed.edit(ops)
        elif self.view is not None:
            self.view.pipeline = self.view.pipeline._with_ops(ops)
        elif self._layer is not None and ops:
            parent = None if file_of(self._layer) else view_of(self._layer)
            view = chained(parent, ops) if parent else Input(self._viewer, self._layer, ops).view
            if self.input_button.isChecked():
                self._layer = None
                self.input_button.setChecked(False)
            self._follow(view)
            view.overlay = True

    def _show_state(self) -> None:
        view = self.view
        if view is not None and not view.layers:
            self._follow(view := None)
        if view is not None and view.pipeline is not self._edited and not self._is_editing:
            self._edited = view.pipeline
            self.op_list.set_ops(view.pipeline.ops)

    def _poll(self) -> None:
        if self.error.text() and self._names_seen != self._engine._datasets.changes:
            # A further input that did not fit may have been put right.
            self._on_edit()

    @property
    def _engine(self) -> Engine:
        return self.view.pipeline.engine if self.view else engine_of(self._layer)

    def _url_of(self, layer: Layer) -> str:
        return url_of(layer, self._viewer, self._engine)
