"""The choice of a layer, above the tabs."""

from __future__ import annotations

from typing import Any

from napari.layers import Labels
from qtpy.QtCore import QTimer, Signal
from qtpy.QtWidgets import QHBoxLayout, QWidget

from chunkplan._viewer.files import file_of
from chunkplan._viewer.inputs import input_of
from chunkplan._viewer.napari_private import Layer, Viewer
from chunkplan._viewer.overlay.layer import is_picture
from chunkplan._viewer.view import View, view_of, views_in
from chunkplan._viewer.widgets.editor.outlet import Outlet
from chunkplan._viewer.widgets.editor.tuner import Tuner
from chunkplan._viewer.widgets.manners import combo_box
from chunkplan._viewer.widgets.parts import button, plain_label


class Header(QWidget):
    """It points the tuner at the chosen layer."""

    changed = Signal()
    """`choices` or `chosen` may be others."""

    def __init__(self, viewer: Viewer, tuner: Tuner) -> None:
        super().__init__()
        self._viewer, self._tuner = viewer, tuner
        self.choices: list[Layer] = []
        self.chosen: Layer | None = None
        self._known_views: list[View] = []
        self.chooser = combo_box("An image to process, or a result whose ops to edit")
        self.input_button = button(
            "New result", "Take this layer as the input of a further result", is_checkable=True
        )
        line = QHBoxLayout(self)
        line.setContentsMargins(0, 0, 0, 0)
        line.addWidget(plain_label("Layer"))
        line.addWidget(self.chooser, stretch=1)
        line.addWidget(self.input_button)
        self.chooser.currentIndexChanged.connect(self._on_choice)
        self.input_button.clicked.connect(self._on_choice)
        tuner.followed.connect(self._on_followed)
        # The list of layers is in flux during its events, so it is read just afterwards.
        self._relist = QTimer(self)
        self._relist.setSingleShot(True)
        self._relist.timeout.connect(self.list_layers)
        events = viewer.layers.events
        for event in (events.inserted, events.removed, events.reordered, events.renamed):
            event.connect(self._on_layers_changed)

    def choose(self, layer: Layer) -> None:
        self.list_layers()
        self.chooser.setCurrentIndex(self.choices.index(layer))

    def start_result(self, layer: Layer) -> None:
        """As choosing it and pressing New result do."""
        self.choose(layer)
        self.input_button.setChecked(True)
        self._on_choice()

    def list_layers(self) -> None:
        views, outlet = views_in(self._viewer), self._tuner.outlet
        added = [view for view in views if view not in self._known_views]
        self._known_views = views
        self.choices = list(filter(is_picture, self._viewer.layers))
        own = outlet.view.layers if outlet.view else []
        current = [outlet.layer, *([self.chosen] if self.chosen in own else own)]
        fresh = [layer for view in added if view is not outlet.view for layer in view.layers]
        # Of a file, the image rather than the labels on top of it.
        fresh.sort(key=lambda layer: bool(file_of(layer)) and isinstance(layer, Labels))
        wanted = [*fresh, *current, self._viewer.layers.selection.active, *self.choices[::-1]]
        chosen = next((layer for layer in wanted if layer in self.choices), None)
        self.chooser.blockSignals(True)
        self.chooser.clear()
        self.chooser.addItems([layer.name for layer in self.choices])
        self.chooser.setCurrentIndex(-1 if chosen is None else self.choices.index(chosen))
        self.chooser.blockSignals(False)
        self._on_choice()

    def _on_layers_changed(self, event: Any) -> None:
        try:
            self._relist.start(0)
        except RuntimeError:
            # The dock has been closed, and Qt has deleted the widget.
            event.source.events.disconnect(self._on_layers_changed)

    def _on_choice(self) -> None:
        at, outlet = self.chooser.currentIndex(), self._tuner.outlet
        layer = self.choices[at] if at >= 0 else None
        views = views_in(self._viewer)
        # A file's layer stays as it is, and feeds a result as any other layer would.
        own = None if file_of(layer) else view_of(layer)
        fed = next((v for v in views if (feed := input_of(v)) and feed.layer is layer), None)
        self.input_button.setVisible((own or fed) is not None)
        if (own or fed) is None or layer is not self.chosen:
            self.input_button.setChecked(False)
        if self.input_button.isChecked():
            own = fed = None
        self.chosen, view, feeder = layer, own or fed, layer if own is None else None
        if view is not outlet.view or (view is None and feeder is not outlet.layer):
            self._tuner.follow(Outlet(self._viewer, feeder, view))
        else:
            outlet.layer = feeder
        self.changed.emit()

    def _on_followed(self) -> None:
        outlet = self._tuner.outlet
        if outlet.view is not None and self.input_button.isChecked():
            # The further result now exists, and is what the list shows from here on.
            outlet.layer = None
            self.input_button.setChecked(False)
