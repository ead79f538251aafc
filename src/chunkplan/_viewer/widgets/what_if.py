"""Choose a box and a level, see what it would cost, and compute it or see it in 3D."""

from __future__ import annotations

import contextlib
import html
from collections.abc import Iterator
from dataclasses import replace
from typing import Any

import numpy as np
from qtpy.QtCore import QObject, QPoint, QRect, Qt, QTimer, Signal
from qtpy.QtWidgets import (
    QAbstractSpinBox,
    QComboBox,
    QGridLayout,
    QProgressBar,
    QPushButton,
    QRubberBand,
    QSpinBox,
    QToolTip,
    QWidget,
)

from chunkplan._errors import ChunkplanError
from chunkplan._graph.plan import Plan
from chunkplan._grid import ArrayInfo, Box
from chunkplan._pipeline.pipeline import Pipeline
from chunkplan._viewer.background import in_background
from chunkplan._viewer.napari_private import Viewer, canvas_widget
from chunkplan._viewer.overlay.colouring import Pick, facts_about
from chunkplan._viewer.snapshot import PlanSnapshot, Read, Region, Run, drawn_box
from chunkplan._viewer.view import View
from chunkplan._viewer.widgets.parts import (
    Card,
    button,
    changing_label,
    combo_box,
    error_label,
    give_manners,
    plain_label,
    row,
    show_message,
)
from chunkplan._wording import count_text, duration_text, shape_text, size_text

# --- The mouse on the canvas: resting on a chunk, clicking one, and drawing a box.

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
        self._viewer = viewer
        self._is_drawing = False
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
            self._is_drawing = is_drawing
            self._viewer.scene.camera.mouse_pan = not is_drawing
            shapes = Qt.CursorShape
            canvas.setCursor(shapes.CrossCursor if is_drawing else shapes.ArrowCursor)

    def _on_move(self, viewer: Viewer, event: Any) -> None:
        self._place = None
        if self.view is not None and self.view.overlay and not event.is_dragging:
            self._place = _pixel(event), event.position, event.view_direction
            self._rest.start()

    def _on_rest(self) -> None:
        place = self._place
        view = self.view
        canvas = canvas_widget(self._viewer)
        if place is None or view is None or (pick := self._pick(*place[1:])) is None:
            return

        def show(lines: list[str] | Exception) -> None:
            if place is self._place and isinstance(lines, list) and canvas.underMouse():
                text = "<br>".join(map(html.escape, lines))
                # The tip goes when the pointer leaves this square.
                near = QRect(place[0], place[0]).adjusted(*[-_TIP_PIXELS] * 2, *[_TIP_PIXELS] * 2)
                QToolTip.showText(canvas.mapToGlobal(place[0]), f"<nobr>{text}", canvas, near)

        backend = view.pipeline.engine.backend
        in_background(self, lambda: facts_about(pick, backend), show)

    def _on_press(self, viewer: Viewer, event: Any) -> Iterator[None]:
        if event.button != 1:
            return
        start = _pixel(event)
        first = event.position
        direction = event.view_direction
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
        corners = np.array([first, first, last, last], float)
        axis = self._viewer.dims.displayed[0]
        corners[1, axis], corners[2, axis] = last[axis], first[axis]
        points = [_voxel(view, corner) for corner in corners]
        return {a: (min(p[a] for p in points), max(p[a] for p in points)) for a in points[0]}

    def _pick(self, position: Any, direction: Any) -> Pick | None:
        view = self.view
        snapshot = view.inspector.snapshot if view is not None and view.overlay else None
        if view is None or snapshot is None or snapshot.painted is None:
            return None
        point = _voxel(view, position)
        if len(point) < 3 or direction is None:
            return snapshot.painted.pick([point])
        return snapshot.painted.pick_along(point, _voxel(view, np.add(position, direction)))


def _pixel(event: Any) -> QPoint:
    return QPoint(int(event.pos[0]), int(event.pos[1]))


def _voxel(view: View, position: Any) -> dict[int, float]:
    """On each displayed axis of the pipeline."""
    whole = view.panes.anchor
    voxel = whole.layer.world_to_data(position)
    return {axis: float(voxel[whole.kept.index(axis)]) for axis in whole.axes}


# --- The controls for a box and a level, which the Plan and Export tabs share.

NOTHING_THERE = "There is none of the volume there."
_MOST = 2**31 - 1


class _Voxel(QSpinBox):
    def __init__(self, tip: str) -> None:
        super().__init__()
        self.setButtonSymbols(QAbstractSpinBox.ButtonSymbols.NoButtons)
        self.setKeyboardTracking(False)
        give_manners(self)
        self.setToolTip(tip)


class BoxEditor(QWidget):
    """A box as its first and last voxel on each axis."""

    edited = Signal(object)

    def __init__(self) -> None:
        super().__init__()
        self.ends: dict[str, tuple[QSpinBox, QSpinBox]] = {}
        self.setObjectName("clear")
        self._rows: dict[str, list[QWidget]] = {}
        self._axes: tuple[str, ...] = ()
        grid = QGridLayout(self)
        grid.setContentsMargins(0, 0, 0, 0)
        grid.setVerticalSpacing(1)
        for line, letter in enumerate("tczyx"):
            first, last = (
                _Voxel(f"The {end} voxel, at full resolution") for end in ("first", "last")
            )
            self.ends[letter] = first, last
            self._rows[letter] = [plain_label(letter), first, plain_label("to"), last]
            for column, widget in enumerate(self._rows[letter]):
                grid.addWidget(widget, line, column)
                grid.setColumnStretch(column, column % 2)
            first.valueChanged.connect(self._on_edit)
            last.valueChanged.connect(self._on_edit)

    def set_box(self, box: Box, info: ArrayInfo) -> None:
        self._axes = info.axes
        for letter, line in self._rows.items():
            for widget in line:
                widget.setVisible(letter in info.axes)
        for letter, start, stop, side in zip(
            info.axes, box.start, box.stop, info.shape, strict=True
        ):
            for spin, value in zip(self.ends[letter], (start, stop - 1), strict=True):
                spin.blockSignals(True)
                spin.setRange(0, min(side - 1, _MOST))
                spin.setValue(min(value, _MOST))
                spin.blockSignals(False)

    def _on_edit(self) -> None:
        """An end that passes the other takes it along."""
        start = []
        stop = []
        for first, last in map(self.ends.__getitem__, self._axes):
            low = first.value()
            high = last.value()
            if low > high:
                low = high = high if self.sender() is last else low
            start.append(low)
            stop.append(high + 1)
        self.edited.emit(Box(start, stop))


def box_in_view(view: View, bounds: dict[int, tuple[float, float]]) -> Box | None:
    """What is on screen, or `bounds` of it, as deep as it is wide. None if that is nothing."""
    read = Read.on([each.screen for each in view.panes.shown])
    info = view.shown.info()
    box = drawn_box(info, read.solid.finest_box, view.live.axes, bounds) if read else None
    return box if box is not None and box.size else None


def list_levels(combo: QComboBox, pipeline: Pipeline, region: Region) -> None:
    combo.clear()
    for level in range(pipeline.num_levels):
        shape = replace(region, level=level).at_level(pipeline).shape
        combo.addItem(f"Level {level}: {shape_text(shape)}")
    combo.setCurrentIndex(region.level)


# --- Choose a region and a level, see what it would cost, and compute it or see it in 3D.

_PROGRESS_STEPS = 1000


class WhatIf(Card):
    region_chosen = Signal()
    outcome_shown = Signal()

    def __init__(self, pointer: Pointer) -> None:
        super().__init__()
        self._pointer = pointer
        self._view: View | None = None
        self._listed: object = None
        self.draw_button = button("Draw a box", "Drag over the image, in 2D", is_checkable=True)
        self.view_button = button("In view", "Start from what is on screen")
        self.whole_button = button("Whole", "The whole volume")
        self.done_button = button("Close", "Go back to the plan of what is on screen")
        self.box = BoxEditor()
        self.level = combo_box("The level to plan, compute or show")
        self.cost = changing_label(wraps=True)
        self.outcome = changing_label(wraps=True)
        self.compute_button = button("Compute", "In the background, into the cache")
        self.close_up_button = button(
            "Show in 3D", "Render just this box, at this level", is_checkable=True
        )
        self.progress = QProgressBar()
        self.cancel_button = QPushButton("Cancel")
        self.error = error_label()
        self._lay_out()
        self.draw_button.toggled.connect(pointer.set_drawing)
        pointer.boxed.connect(self._on_boxed)
        self.view_button.clicked.connect(self._take_view)
        self.whole_button.clicked.connect(self._take_whole)
        self.done_button.clicked.connect(self._on_done)
        self.box.edited.connect(self._take)
        self.level.activated.connect(self._on_level)
        self.compute_button.clicked.connect(self._on_compute)
        self.cancel_button.clicked.connect(self._on_cancel)
        self.close_up_button.clicked.connect(self._on_close_up)

    def set_view(self, view: View | None) -> None:
        self._view = view
        self.draw_button.setChecked(False)
        show_message(self.error, "")
        self.refresh()

    def refresh(self) -> None:
        view = self._view
        region, run = (
            (view.inspector.plan_options.region, view.inspector.run) if view else (None, None)
        )
        is_running = run is not None and run.is_under_way
        for widget in (self.done_button, self.box, self.level, self.cost, self.close_up_button):
            widget.setVisible(region is not None)
        self.compute_button.setVisible(region is not None and not is_running)
        self.cancel_button.setVisible(is_running)
        self.progress.setVisible(is_running)
        # Another region would end the run.
        for widget in (self.box, self.level, self.view_button, self.whole_button, self.done_button):
            widget.setEnabled(not is_running)
        is_flat = view is not None and len(view.live.axes) == 2
        self.draw_button.setEnabled(is_flat and not is_running)
        if not self.draw_button.isEnabled():
            self.draw_button.setChecked(False)
        show_message(self.outcome, "" if run is None else _outcome(run))
        self.outcome_shown.emit()
        if run is not None:
            self.progress.setValue(_PROGRESS_STEPS * run.finished // run.total)
        if view is None or region is None:
            return
        self.close_up_button.setChecked(view.close_up.is_on)
        self._show_region(view, region)
        snapshot = view.inspector.snapshot
        if (
            snapshot is not None
            and snapshot.plan is not None
            and snapshot.plan_options.region == region
        ):
            self.cost.setText(_cost(snapshot.plan, snapshot))

    def _lay_out(self) -> None:
        self.progress.setRange(0, _PROGRESS_STEPS)
        heading = row(plain_label("What if", bold=True), self.done_button)
        heading.setStretch(0, 1)
        self.body.addLayout(heading)
        self.body.addLayout(row(self.draw_button, self.view_button, self.whole_button))
        for widget in (self.box, self.level, self.cost):
            self.body.addWidget(widget)
        self.body.addLayout(row(self.compute_button, self.cancel_button, self.close_up_button))
        for report in (self.progress, self.outcome, self.error):
            self.body.addWidget(report)

    def _show_region(self, view: View, region: Region) -> None:
        pipeline = view.shown
        # What is being typed stays.
        if (listed := (region, pipeline.info(), pipeline.num_levels)) != self._listed:
            self._listed = listed
            self.box.set_box(region.box, pipeline.info())
            list_levels(self.level, pipeline, region)

    def _take(self, box: Box) -> None:
        if (view := self._view) is not None:
            old = view.inspector.plan_options.region
            self._ask(view, Region(box, 0 if old is None else old.level))

    def _ask(self, view: View, region: Region | None) -> None:
        show_message(self.error, "")
        view.inspector.look(region=region, selected=None)
        if region is not None:
            view.overlay = True
        if region is None:
            view.close_up.end()
        elif view.close_up.is_on:
            self._on_close_up(True)
        self.refresh()
        if region is not None:
            self.region_chosen.emit()

    def _take_whole(self) -> None:
        if self._view is not None:
            shape = self._view.shown.info().shape
            self._take(Box([0] * len(shape), shape))

    def _take_view(self) -> None:
        self._on_boxed({})

    def _on_boxed(self, bounds: dict[int, tuple[float, float]]) -> None:
        self.draw_button.setChecked(False)
        if (view := self._view) is None:
            return
        if (box := box_in_view(view, bounds)) is None:
            show_message(self.error, NOTHING_THERE)
        else:
            self._take(box)

    def _on_level(self, level: int) -> None:
        if (
            self._view is not None
            and (region := self._view.inspector.plan_options.region) is not None
        ):
            self._ask(self._view, replace(region, level=level))

    def _on_done(self) -> None:
        if self._view is not None:
            self._ask(self._view, None)

    def _on_compute(self) -> None:
        if self._view is not None:
            self._view.inspector.start_run()
            self.refresh()

    def _on_cancel(self) -> None:
        if self._view is not None:
            self._view.inspector.stop_run("cancelled")
            self.refresh()

    def _on_close_up(self, is_wanted: bool) -> None:
        if (view := self._view) is None or (region := view.inspector.plan_options.region) is None:
            return
        try:
            show_message(self.error, "")
            view.close_up.show(view.shown, region) if is_wanted else view.close_up.end()
        except ChunkplanError as error:
            show_message(self.error, str(error))
        self.refresh()


def _cost(plan: Plan, snapshot: PlanSnapshot) -> str:
    output = plan.stages[-1]
    if not output.compute:
        return f"All held: {count_text(len(output.asked), 'chunk')}."
    at_least = "at least " * bool(plan.stops)
    takes = "The time is not known yet."
    if plan.seconds is not None:
        takes = f"Takes {at_least or 'about '}{duration_text(plan.seconds)}."
    text = (
        f"{len(output.compute):,} of {count_text(len(output.asked), 'chunk')} to compute "
        f"({size_text(output.compute_bytes)}), reading {at_least}{size_text(plan.read_bytes)}. "
        f"{takes}"
    )
    if output.compute_bytes > snapshot.engine.budget_bytes:
        text += (
            f" The budget is {size_text(snapshot.engine.budget_bytes)}, so only a part stays held."
        )
    return text


def _outcome(run: Run) -> str:
    text = f"{run.finished - run.failed:,} of {count_text(run.total, 'chunk')} done"
    if run.failed:
        text += f"; {run.failed:,} failed: {run.error}"
    return text if run.stopped is None else f"{text}; stopped: {run.stopped}"
