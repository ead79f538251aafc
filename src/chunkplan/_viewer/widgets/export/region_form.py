"""The box and the level of an export."""

from __future__ import annotations

from dataclasses import replace

from qtpy.QtCore import Signal

from chunkplan._grid import Box, Shape
from chunkplan._pipeline.pipeline import Pipeline
from chunkplan._viewer.region import Region
from chunkplan._viewer.view import View
from chunkplan._viewer.widgets.manners import combo_box
from chunkplan._viewer.widgets.parts import Card, button, error_label, row, show_message
from chunkplan._viewer.widgets.region_controls import (
    NOTHING_THERE,
    BoxEditor,
    box_in_view,
    list_levels,
)


class RegionForm(Card):
    changed = Signal()

    def __init__(self) -> None:
        super().__init__()
        self.region = Region(Box((), ()))
        self._pipeline: Pipeline | None = None
        self._view: View | None = None
        self._shape: Shape = ()
        self.whole_button = button("Whole", "The whole volume")
        self.view_button = button("In view", "What is on screen now, as deep as it is wide")
        self.what_if_button = button("What-if box", "The box and the level of the Plan tab")
        self.box, self.error = BoxEditor(), error_label()
        self.level = combo_box("The ops are applied to this level")
        self.body.addLayout(row(self.whole_button, self.view_button, self.what_if_button))
        for widget in (self.box, self.level, self.error):
            self.body.addWidget(widget)
        self.whole_button.clicked.connect(self._take_whole)
        self.view_button.clicked.connect(self._take_view)
        self.what_if_button.clicked.connect(self._take_what_if)
        self.box.edited.connect(self._take)
        self.level.activated.connect(self._on_level)

    def set_pipeline(self, pipeline: Pipeline, view: View | None) -> None:
        """The region stays for as long as it fits."""
        shape = pipeline.info().shape
        if shape != self._shape or self.region.level >= pipeline.num_levels:
            self.region = Region(Box([0] * len(shape), shape))
        self._pipeline, self._view, self._shape = pipeline, view, shape
        self.view_button.setEnabled(view is not None)
        self.what_if_button.setEnabled(bool(view and view._inspector.wish.region))
        self._show()

    def _show(self) -> None:
        show_message(self.error, "")
        if self._pipeline is not None:
            self.box.set_box(self.region.box, self._pipeline.info())
            list_levels(self.level, self._pipeline, self.region)

    def _choose(self, region: Region) -> None:
        self.region = region
        self._show()
        self.changed.emit()

    def _take(self, box: Box) -> None:
        self._choose(replace(self.region, box=box))

    def _take_whole(self) -> None:
        self._take(Box([0] * len(self._shape), self._shape))

    def _take_view(self) -> None:
        if self._view is not None and (box := box_in_view(self._view, {})) is not None:
            self._take(box)
        else:
            show_message(self.error, NOTHING_THERE)

    def _take_what_if(self) -> None:
        if self._view is not None and (region := self._view._inspector.wish.region) is not None:
            self._choose(region)

    def _on_level(self, level: int) -> None:
        self._choose(replace(self.region, level=level))
