"""The mouse on the canvas: resting on a chunk, clicking one, and drawing a box."""

from __future__ import annotations

import contextlib
import html
from collections.abc import Iterator
from typing import Any

import numpy as np
from qtpy.QtCore import QObject, QPoint, QRect, Qt, QTimer, Signal
from qtpy.QtWidgets import QRubberBand, QToolTip

from chunkplan._viewer.chunk_facts import Pick, facts_about
from chunkplan._viewer.napari_private import Viewer, canvas_widget
from chunkplan._viewer.view import View
from chunkplan._viewer.widgets.background import in_background

_REST_MILLISECONDS = 350
# A press that moves further is a pan.
_CLICK_PIXELS = 4
_TIP_PIXELS = 12


class Pointer(QObject):
    clicked = Signal(object)
    """With the chunk there, or None."""
    boxed = Signal(object)
    """With the least and the greatest position on each displayed axis, in level-0 voxels."""

    def __init__(self, viewer: Viewer, parent: QObject) -> None:
        super().__init__(parent)
        self.view: View | None = None
        self._viewer, self._is_drawing = viewer, False
        self._place: tuple[QPoint, Any, Any] | None = None
        self._rest = QTimer(self)
        self._rest.setSingleShot(True)
        self._rest.setInterval(_REST_MILLISECONDS)
        self._rest.timeout.connect(self._on_rest)
        hooks = (
            (viewer.mouse_move_callbacks, self._on_move),
            (viewer.mouse_drag_callbacks, self._on_press),
        )
        for callbacks, handler in hooks:
            callbacks.append(handler)

        def unhook() -> None:
            for callbacks, handler in hooks:
                with contextlib.suppress(ValueError):
                    callbacks.remove(handler)
            self.set_drawing(False)

        self.destroyed.connect(unhook)

    def set_drawing(self, is_drawing: bool) -> None:
        """The next drag then draws a box, and does not pan."""
        if is_drawing != self._is_drawing and (canvas := canvas_widget(self._viewer)) is not None:
            self._is_drawing, self._viewer.scene.camera.mouse_pan = is_drawing, not is_drawing
            shapes = Qt.CursorShape
            canvas.setCursor(shapes.CrossCursor if is_drawing else shapes.ArrowCursor)

    def _on_move(self, viewer: Viewer, event: Any) -> None:
        self._place = None
        if self.view is not None and self.view.overlay and not event.is_dragging:
            self._place = _pixel(event), event.position, event.view_direction
            self._rest.start()

    def _on_rest(self) -> None:
        place, view, canvas = self._place, self.view, canvas_widget(self._viewer)
        if place is None or view is None or (pick := self._pick(*place[1:])) is None:
            return

        def show(lines: list[str] | Exception) -> None:
            if place is self._place and isinstance(lines, list) and canvas.underMouse():
                text = "<br>".join(map(html.escape, lines))
                # The tip goes when the pointer leaves this square.
                near = QRect(place[0], place[0]).adjusted(*[-_TIP_PIXELS] * 2, *[_TIP_PIXELS] * 2)
                QToolTip.showText(canvas.mapToGlobal(place[0]), f"<nobr>{text}", canvas, near)

        driver = view.pipeline.engine._driver
        in_background(self, lambda: facts_about(pick, driver), show)

    def _on_press(self, viewer: Viewer, event: Any) -> Iterator[None]:
        if event.button != 1:
            return
        start, first, direction = _pixel(event), event.position, event.view_direction
        band = None
        if self._is_drawing:
            band = QRubberBand(QRubberBand.Shape.Rectangle, canvas_widget(self._viewer))
        furthest = 0
        yield
        while event.type == "mouse_move":
            furthest = max(furthest, (_pixel(event) - start).manhattanLength())
            if band is not None:
                band.setGeometry(QRect(start, _pixel(event)).normalized())
                band.show()
            yield
        if band is not None:
            band.deleteLater()
            if furthest > _CLICK_PIXELS and self.view is not None and self.view.layers:
                self.boxed.emit(self._bounds(self.view, first, event.position))
        elif furthest <= _CLICK_PIXELS:
            self.clicked.emit(self._pick(first, direction))

    def _bounds(self, view: View, first: Any, last: Any) -> dict[int, tuple[float, float]]:
        """Of all four corners, since the layer may be rotated."""
        corners, axis = np.array([first, first, last, last], float), self._viewer.dims.displayed[0]
        corners[1, axis], corners[2, axis] = last[axis], first[axis]
        points = [_voxel(view, corner) for corner in corners]
        return {a: (min(p[a] for p in points), max(p[a] for p in points)) for a in points[0]}

    def _pick(self, position: Any, direction: Any) -> Pick | None:
        view = self.view
        survey = view._inspector.survey if view is not None and view.overlay else None
        if view is None or survey is None or survey.painted is None:
            return None
        point = _voxel(view, position)
        if len(point) < 3 or direction is None:
            return survey.painted.pick([point])
        return survey.painted.pick_along(point, _voxel(view, np.add(position, direction)))


def _pixel(event: Any) -> QPoint:
    return QPoint(int(event.pos[0]), int(event.pos[1]))


def _voxel(view: View, position: Any) -> dict[int, float]:
    """On each displayed axis of the pipeline."""
    whole = view._panes.anchor
    voxel = whole.layer.world_to_data(position)
    return {axis: float(voxel[whole.kept.index(axis)]) for axis in whole.axes}
