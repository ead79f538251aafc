"""Keep napari's controls for our layers from taking the image's room."""

from __future__ import annotations

import contextlib
import functools
import weakref

from qtpy.QtCore import Qt, QTimer
from qtpy.QtWidgets import QComboBox, QDockWidget, QMainWindow

from chunkplan._viewer.napari_private import Layer, Viewer, layer_controls

_MOST_LETTERS = 22
_LEAST_PIXELS, _SCROLL_BAR_PIXELS = 100, 24
_LAYOUT_MILLISECONDS = 10


def slim_controls(viewer: Viewer, layer: Layer) -> None:
    """A list is as wide as its longest entry, and the levels of a huge volume have long names."""
    controls = layer_controls(viewer, layer)
    for combo in () if controls is None else controls.findChildren(QComboBox):
        if any(len(combo.itemText(at)) > _MOST_LETTERS for at in range(combo.count())):
            _slim(combo)


def _slim(combo: QComboBox) -> None:
    dock = combo.parentWidget()
    while dock is not None and not isinstance(dock, QDockWidget):
        dock = dock.parentWidget()
    # Any wider, and that was the user's choice.
    was_pushed = dock is not None and dock.width() <= dock.minimumSizeHint().width()
    if (popup := combo.view()) is not None:
        popup.setMinimumWidth(popup.sizeHintForColumn(0) + _SCROLL_BAR_PIXELS)
    combo.setMinimumWidth(_LEAST_PIXELS)
    if isinstance(dock, QDockWidget) and was_pushed:
        QTimer.singleShot(_LAYOUT_MILLISECONDS, functools.partial(_narrow, weakref.ref(dock)))


def _narrow(reference: weakref.ref[QDockWidget]) -> None:
    """The reference is weak, since Qt crashes if a window's last one goes at the wrong moment."""
    with contextlib.suppress(RuntimeError):
        if (dock := reference()) and isinstance(window := dock.parentWidget(), QMainWindow):
            window.resizeDocks([dock], [1], Qt.Orientation.Horizontal)
