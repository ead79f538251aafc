"""Keep napari's controls for our layers from taking the image's room."""

from __future__ import annotations

from qtpy.QtWidgets import QComboBox

from chunkplan._viewer.napari_private import Layer, Viewer, layer_controls

_LEAST_LETTERS = 8
_SCROLL_BAR_PIXELS = 24


def slim_controls(viewer: Viewer, layer: Layer) -> None:
    """A list is as wide as its longest entry, and the levels of a huge volume have long names."""
    controls = layer_controls(viewer, layer)
    for combo in () if controls is None else controls.findChildren(QComboBox):
        combo.view().setMinimumWidth(max(combo.view().sizeHintForColumn(0), 0) + _SCROLL_BAR_PIXELS)
        combo.setSizeAdjustPolicy(QComboBox.SizeAdjustPolicy.AdjustToMinimumContentsLengthWithIcon)
        combo.setMinimumContentsLength(_LEAST_LETTERS)
