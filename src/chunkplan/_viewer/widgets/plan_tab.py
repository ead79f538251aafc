"""The Plan tab: the overlay's and the scheduler's controls, stages, passes and a what-if box."""

from __future__ import annotations

import contextlib
import html
from collections.abc import Iterator, Sequence
from functools import partial
from typing import Any

import numpy as np
from qtpy.QtCore import QObject, QPoint, QPointF, QRect, QRectF, Qt, Signal
from qtpy.QtGui import QColor, QKeyEvent, QPainter, QPainterPath, QPen
from qtpy.QtWidgets import QCheckBox, QProgressBar, QRubberBand, QToolTip, QVBoxLayout, QWidget

from chunkplan._errors import ChunkplanError
from chunkplan._graph.node import OBJECTS_PREFIX, PROVISIONAL_PREFIX, SourceNode
from chunkplan._graph.plan import Plan, StagePlan
from chunkplan._pipeline.engine import Engine
from chunkplan._viewer.background import in_background
from chunkplan._viewer.inspector import RunProgress
from chunkplan._viewer.napari_private import Viewer, canvas_widget
from chunkplan._viewer.overlay import colouring
from chunkplan._viewer.overlay.colouring import HELD, STATES, STYLES, TO_COMPUTE
from chunkplan._viewer.screen import TaskQueue
from chunkplan._viewer.snapshot import Colouring, Pick, PlanOptions, PlanSnapshot, Region
from chunkplan._viewer.view import View, views_on
from chunkplan._viewer.widgets.parts import (
    Card,
    ElidedLabel,
    RegionCard,
    Tab,
    add,
    button,
    changing_label,
    column_in,
    combo_box,
    debouncer,
    error_label,
    plain_label,
    recompute,
    row,
    scroll_area_of,
    show_message,
    tip,
)
from chunkplan._wording import count_text, duration_text, shape_text, size_text

_COLOURING_TIPS = {
    Colouring.STATE: "Held, to compute, running or failed",
    Colouring.CALL: "Chunks that ran in the same call share a colour",
    Colouring.COVERAGE: "Zoom out to see where full-resolution results are held",
}
_STAGE_NOTES = {
    OBJECTS_PREFIX: "Finds the objects in and around each chunk",
    PROVISIONAL_PREFIX: "Stands in for the result until the pass",
}
_PROGRESS_STEPS = 1000
# By then the first plan of a region has made its card taller.
_LAYOUT_MILLISECONDS = 150

_TRACK_COLOUR = QColor(128, 128, 128, 70)
# The graph's edges, in pixels.
_GUTTER = 16
_DOT_RADIUS = 4
_DOT_DEPTH = 13
_LANE = 5

_HOVER_MILLISECONDS = 350
# A press that moves further is a pan.
_CLICK_PIXELS = 4
_TIP_PIXELS = 12


class PlanTab(Tab):
    title = "Plan"

    def __init__(self, viewer: Viewer) -> None:
        super().__init__()
        self.pauses = Pauses(self)
        self.pointer = Pointer(viewer, self)
        self.pointer.clicked.connect(self._on_chunk_clicked)
        self.pause_button = button(
            "Pause", "Start no more work for now", self._on_pause, is_checkable=True
        )
        self.retry_button = button("Retry failed", "Compute the failed chunks again", self._retry)
        self.clear_button = button("Clear cache", "Drop every held chunk", self._clear)
        self.overlay_box = QCheckBox("Overlay")
        self.overlay_box.setToolTip("Paint the plan over the image. Point at a chunk, or click it")
        self.overlay_box.clicked.connect(self._on_overlay_clicked)
        self.colouring = combo_box()
        for at, (each, hint) in enumerate(_COLOURING_TIPS.items()):
            self.colouring.addItem(each.value)
            self.colouring.setItemData(at, hint, Qt.ItemDataRole.ToolTipRole)
        self.colouring.activated.connect(self._on_colouring)
        self.vectors_box = QCheckBox("Show the field as vectors")
        self.vectors_box.clicked.connect(self._on_vectors_clicked)
        self.legend = changing_label(wraps=True)
        self.legend.setTextFormat(Qt.TextFormat.RichText)
        self.graph = StageGraph()
        self.graph.stage_chosen.connect(self._on_stage_chosen)
        self.stops = changing_label(wraps=True)
        self.selection = changing_label(wraps=True)
        self.selection.setTextInteractionFlags(Qt.TextInteractionFlag.TextSelectableByMouse)
        self.passes = PassesCard()
        self.passes.pass_chosen.connect(self._on_stage_chosen)
        self.passes.changed.connect(self.refresh)
        self.what_if = WhatIf(self.pointer)
        self.what_if.changed.connect(self.refresh)

        column = column_in(self, spacing=4)
        add(column, row(self.pause_button, self.retry_button, self.clear_button))
        add(column, row(self.overlay_box, self.colouring), self.vectors_box, self.legend)
        add(column, self.passes, self.graph, self.stops, self.selection, self.what_if)
        column.addStretch()

    def refresh(self) -> None:
        engine, _, view, snapshot = self.state
        self.pointer.view = view
        options = view.inspector.plan_options if view else PlanOptions()
        # It is read once, so that Retry is enabled whenever the what-if card tells of failures.
        run = view.inspector.run if view else None
        viewports = (
            pane.screen.viewport for each in views_on(engine) for pane in each.live_layers.all
        )
        has_failed = any(viewport is not None and viewport.frame.failed for viewport in viewports)
        self.retry_button.setEnabled(has_failed or (run is not None and run.can_be_retried))
        self.pause_button.setChecked(self.pauses.is_paused(engine))
        for widget in (self.overlay_box, self.colouring, self.what_if):
            widget.setEnabled(view is not None)
        self.overlay_box.setChecked(view is not None and view.overlay)
        self.vectors_box.setVisible(view is not None and view.has_field)
        self.vectors_box.setChecked(view is not None and view.vectors)
        self.colouring.setCurrentText(options.colouring.value)
        self.legend.setText(_legend(options))
        self.graph.set_snapshot(snapshot)
        stops = snapshot and snapshot.plan and snapshot.plan.stops
        show_message(self.stops, f"The plan stops short: {stops}" if stops else "")
        show_message(self.selection, "\n".join(snapshot.selection) if snapshot else "")
        self.passes.refresh(view, snapshot)
        self.what_if.refresh(view, snapshot, run)

    def _show_in_overlay(self, **options: object) -> None:
        if (view := self.state.view) is not None:
            view.inspector.set_options(**options)
            view.overlay = True
            self.refresh()

    def _on_colouring(self) -> None:
        self._show_in_overlay(colouring=Colouring(self.colouring.currentText()))

    def _on_stage_chosen(self, name: str) -> None:
        self._show_in_overlay(stage_name=name)

    def _on_chunk_clicked(self, pick: Pick | None) -> None:
        if (view := self.state.view) is not None and view.overlay and self.isVisible():
            was_selected = pick == view.inspector.plan_options.selected
            self._show_in_overlay(selected=None if was_selected else pick)

    def _on_overlay_clicked(self, is_checked: bool) -> None:
        if (view := self.state.view) is not None:
            view.inspector.set_options(selected=None)
            view.overlay = is_checked

    def _on_vectors_clicked(self, is_checked: bool) -> None:
        if (view := self.state.view) is not None:
            view.vectors = is_checked

    def _on_pause(self, is_paused: bool) -> None:
        self.pauses.set(self.state.engine, is_paused)

    def _retry(self) -> None:
        for each in views_on(self.state.engine):
            for pane in each.live_layers.all:
                pane.screen.retry()
        if (view := self.state.view) and (run := view.inspector.run) and run.can_be_retried:
            view.inspector.start_run()

    def _clear(self) -> None:
        engine = self.state.engine
        in_background(self, engine.backend.clear, lambda _: recompute(engine))


def _legend(options: PlanOptions) -> str:
    styles = {
        Colouring.STATE: list(range(len(STATES))),
        Colouring.CALL: [colouring.NO_CALL],
        Colouring.COVERAGE: [colouring.COVERED, colouring.ELSEWHERE],
    }[options.colouring]
    if options.selected is not None:
        styles.append(colouring.READ)
    entries = {STYLES[style].label: [style] for style in styles}
    if options.colouring is Colouring.CALL:
        entries = {"a colour for each call": colouring.CALLS[:4], **entries}
    return "&nbsp; ".join(
        "".join(f'<font color="{STYLES[style].colour}">■</font>' for style in swatches)
        + f" {label}".replace(" ", "&nbsp;")
        for label, swatches in entries.items()
    )


class Pauses:
    """Pauses and resumes engines off the GUI thread. All are resumed when `owner` is deleted."""

    def __init__(self, owner: QObject) -> None:
        self._wanted: dict[Engine, bool] = {}
        self._tasks = TaskQueue("chunkplan-pause")
        # Qt would not keep this object alive for a bound method.
        owner.destroyed.connect(partial(Pauses._close, self))

    def engines(self) -> list[Engine]:
        """Return the engines that the user has paused."""
        return [engine for engine, is_paused in self._wanted.items() if is_paused]

    def is_paused(self, engine: Engine) -> bool:
        return self._wanted.get(engine, engine.backend.settings.is_paused)

    def set(self, engine: Engine, is_paused: bool) -> None:
        def apply() -> None:
            engine.backend.pause(is_paused)
            for view in views_on(engine):
                view.refresh_timer.wake()

        self._wanted[engine] = is_paused
        self._tasks.run(apply)

    def _close(self, *_: object) -> None:
        for engine in self.engines():
            self.set(engine, False)
        self._tasks.close()


class StageGraph(QWidget):
    """A card for each stage, joined by lines to its inputs."""

    stage_chosen = Signal(str)

    def __init__(self) -> None:
        super().__init__()
        self.cards: dict[str, StageCard] = {}
        self.edges: list[tuple[str, str]] = []
        """From an input to the stage that reads it."""
        self.chosen = ""
        self._column = column_in(self, spacing=4)

    def set_snapshot(self, snapshot: PlanSnapshot | None) -> None:
        if snapshot is None:
            self._set_stages([], [])
            return
        plan = snapshot.plan
        names = snapshot.pipeline.node.names
        nodes = snapshot.pipeline.node.upstream
        plans = {stage.name: stage for stage in plan.stages} if plan else {}
        self._set_stages(*snapshot.graph)
        sources = {names[n.lineage]: n.source.name for n in nodes if isinstance(n, SourceNode)}
        is_complete = plan is not None and not plan.stops
        for name, card in self.cards.items():
            card.set_plan(plans.get(name), snapshot.counts.get(name, ()), is_complete=is_complete)
            groups = enumerate(snapshot.explanation.groups, 1)
            text = "\n".join(group.report(n) for n, group in groups if group.stage == name)
            text = text or _STAGE_NOTES.get(name.partition(":")[0] + ":", "")
            show_message(card.dispatches, sources.get(name, text) if len(sources) > 1 else text)
        chosen = snapshot.options.stage_name
        if chosen not in (*self.cards, *(each.stages[-1].name for each in snapshot.passes)):
            chosen = snapshot.graph.names[-1]
        if chosen is not None and chosen != self.chosen:
            self.chosen = chosen
            self.update()

    def paintEvent(self, event: object) -> None:
        painter = QPainter(self)
        ink = self.palette().windowText().color()
        painter.setRenderHint(QPainter.RenderHint.Antialiasing)
        painter.setPen(QPen(ink, 1.2))
        dots = {
            name: QPointF(card.x() - _GUTTER / 2, card.y() + _DOT_DEPTH)
            for name, card in self.cards.items()
        }
        for (source, reader), lane in zip(self.edges, self._lanes(), strict=True):
            start = dots[source]
            end = dots[reader]
            aside = QPointF(-_LANE * (lane + 1) * bool(lane), 0)
            bend = QPointF(0, 2 * _LANE)
            path = QPainterPath(start)
            path.quadTo(start + aside, start + aside + bend)
            path.lineTo(end + aside - bend)
            path.quadTo(end + aside, end)
            painter.drawPath(path)
        for name, dot in dots.items():
            painter.setBrush(ink if name == self.chosen else self.palette().window())
            painter.drawEllipse(dot, _DOT_RADIUS, _DOT_RADIUS)
        if (card := self.cards.get(self.chosen)) is not None:
            painter.setBrush(Qt.BrushStyle.NoBrush)
            painter.drawRoundedRect(QRectF(card.geometry()).adjusted(0.5, 0.5, -0.5, -0.5), 4, 4)

    def _lanes(self) -> list[int]:
        """Return how far aside each edge runs, to pass the stages between its ends."""
        rows = list(self.cards)
        passes = [rows.index(reader) - rows.index(source) > 1 for source, reader in self.edges]
        return [is_passing * (1 + sum(passes[:at]) % 3) for at, is_passing in enumerate(passes)]

    def _set_stages(self, names: list[str], edges: list[tuple[str, str]]) -> None:
        if (names, edges) == (list(self.cards), self.edges):
            return
        for card in self.cards.values():
            card.hide()
            card.deleteLater()
        self.cards = {name: StageCard(name) for name in names}
        self.edges = edges
        for card in self.cards.values():
            card.clicked.connect(self.stage_chosen)
            self._column.addWidget(card)
        self._column.setContentsMargins(_GUTTER + _LANE * max(self._lanes(), default=0), 0, 0, 0)
        self.update()


class StageCard(Card):
    """One stage's dispatches, its chunks by state, and what it has to go."""

    clicked = Signal(str)

    def __init__(self, name: str) -> None:
        super().__init__()
        self.title = ElidedLabel(bold=True)
        self.title.setText(name)
        self.chunks = plain_label()
        self.chunks.setToolTip("The shape of a chunk")
        self.dispatches = changing_label(wraps=True)
        self.dispatches.setToolTip("Each numbered dispatch runs with no buffer between its ops")
        self.bar = StateBar()
        self.counts = ElidedLabel()
        self.to_go = ElidedLabel()
        heading = row(self.title, self.chunks, stretch=0)
        add(self.body, heading, self.dispatches, self.bar, self.counts, self.to_go)
        self.setToolTip(tip(f"Click to show the chunks of {name} over the image"))
        self.setFocusPolicy(Qt.FocusPolicy.TabFocus)
        self.setCursor(Qt.CursorShape.PointingHandCursor)

    def set_plan(self, plan: StagePlan | None, counts: Sequence[int], *, is_complete: bool) -> None:
        """Show the stage's plan. With none, it is not needed if the whole plan `is_complete`."""
        self.bar.set_counts(counts)
        if plan is None:
            self.counts.setText("not needed" if is_complete else "not known to be needed")
            self.to_go.setText("later stages hold all that is asked" * is_complete)
            return
        self.chunks.setText(shape_text(plan.chunks))
        states = {state for state, count in enumerate(counts) if count}
        if len(states) < 2:
            states |= {HELD, TO_COMPUTE}
        self.counts.setText(", ".join(f"{counts[s]:,} {STATES[s].label}" for s in sorted(states)))
        takes = f", {duration_text(plan.seconds)}" if plan.seconds else ""
        to_go = f"{size_text(plan.compute_bytes)}{takes} to go"
        self.to_go.setText(to_go if plan.compute else "done")

    def set_pass(self, plan: Plan, counts: Sequence[int], *, is_first: bool) -> None:
        """Show the plan of a pass, whose time includes the passes before it."""
        own = plan.stages[-1]
        self.bar.set_counts(counts)
        self.dispatches.hide()
        self.chunks.setText(shape_text(own.chunks))
        failed = f", {len(own.failed):,} failed" * bool(own.failed)
        self.counts.setText(
            f"{len(own.held):,} of {count_text(len(own.asked), 'chunk')} done{failed}"
        )
        takes = "time not known yet"
        if plan.seconds is not None:
            takes = f"{'about' if is_first else 'done in'} {duration_text(plan.seconds)}"
        self.to_go.setText(f"reads {size_text(plan.read_bytes)}, {takes}")

    def mousePressEvent(self, event: object) -> None:
        self.clicked.emit(self.title.text())

    def keyPressEvent(self, event: QKeyEvent | None) -> None:
        if event is not None and event.key() in (Qt.Key.Key_Space, Qt.Key.Key_Return):
            self.clicked.emit(self.title.text())
        else:
            super().keyPressEvent(event)


class StateBar(QWidget):
    """The share of a stage's chunks in each state."""

    def __init__(self) -> None:
        super().__init__()
        self.counts: Sequence[int] = ()
        self.setFixedHeight(7)

    def set_counts(self, counts: Sequence[int]) -> None:
        if counts != self.counts:
            self.counts = counts
            self.update()

    def paintEvent(self, event: object) -> None:
        painter = QPainter(self)
        painter.fillRect(self.rect(), _TRACK_COLOUR)
        left = 0.0
        for style, count in zip(STATES, self.counts, strict=False):
            width = self.width() * count / max(sum(self.counts), 1)
            painter.fillRect(QRectF(left, 0, width, self.height()), QColor(style.colour))
            left += width


class PassesCard(Card):
    """The passes over the volume that the final objects await, and the button that runs them."""

    pass_chosen = Signal(str)
    changed = Signal()

    def __init__(self) -> None:
        super().__init__()
        self.cards: dict[str, StageCard] = {}
        self.run_button = button("Run pass", "In the background. Views then switch", self._run)
        self.cancel_button = button("Cancel", "What has been done is kept", self._cancel)
        self.why = changing_label(
            "The objects on screen are provisional. The final ones take the whole volume.",
            wraps=True,
        )
        self.progress = QProgressBar()
        self.progress.setRange(0, _PROGRESS_STEPS)
        self.error = error_label()
        self._view: View | None = None
        self._list = QVBoxLayout()
        title = plain_label("Objects", bold=True)
        add(self.body, row(title, self.run_button, self.cancel_button, stretch=0), self.why)
        add(self.body, self._list, self.progress, self.error)
        self.hide()

    def refresh(self, view: View | None, snapshot: PlanSnapshot | None) -> None:
        self._view = view
        self.setVisible(view is not None and view.shown.awaits_census)
        if view is None:
            return
        passes = view.passes
        self.run_button.setVisible(not passes.is_running)
        self.run_button.setText("Run pass" if passes.error is None else "Retry pass")
        self.cancel_button.setVisible(passes.is_running)
        self.progress.setVisible(passes.is_running)
        self.progress.setValue(int(_PROGRESS_STEPS * passes.share_done))
        show_message(self.error, "" if passes.error is None else f"The pass failed: {passes.error}")
        if snapshot is None:
            return
        self._set_names([each.stages[-1].name for each in snapshot.passes])
        for plan, (name, card) in zip(snapshot.passes, self.cards.items(), strict=True):
            card.set_pass(plan, snapshot.counts[name], is_first=plan is snapshot.passes[0])

    def _set_names(self, names: list[str]) -> None:
        if names != list(self.cards):
            for card in self.cards.values():
                card.hide()
                card.deleteLater()
            self.cards = {name: StageCard(name) for name in names}
            for card in self.cards.values():
                card.clicked.connect(self.pass_chosen)
                self._list.addWidget(card)

    def _run(self) -> None:
        if self._view is not None:
            self._view.passes.start()
            self.changed.emit()

    def _cancel(self) -> None:
        if self._view is not None:
            self._view.passes.cancel()
            self.changed.emit()


class WhatIf(RegionCard):
    """Choose a region, see what it would cost, and compute it or see it in 3D."""

    changed = Signal()
    """The user has changed the view, so the tab must be refreshed."""

    def __init__(self, pointer: Pointer) -> None:
        super().__init__("Start from what is on screen", "The level to plan, compute or show")
        self.done_button = button("Close", "Go back to the plan of what is on screen", self._close)
        self.draw_button = button("Draw a box", "Drag over the image, in 2D", is_checkable=True)
        self.cost = changing_label(wraps=True)
        self.compute_button = button("Compute", "In the background, into the cache", self._compute)
        self.cancel_button = button("Cancel", "", self._cancel)
        self.close_up_button = button(
            "Show in 3D", "Render just this box, at this level", self._show_3d, is_checkable=True
        )
        self.progress = QProgressBar()
        self.progress.setRange(0, _PROGRESS_STEPS)
        self.outcome = changing_label(wraps=True)
        add(self.body, row(plain_label("What if", bold=True), self.done_button, stretch=0))
        add(self.body, row(self.draw_button, self.view_button, self.whole_button))
        add(self.body, self.box, self.level, self.cost)
        add(self.body, row(self.compute_button, self.cancel_button, self.close_up_button))
        add(self.body, self.progress, self.outcome, self.error)

        self._reveal = debouncer(self, _LAYOUT_MILLISECONDS, self._scroll_into_view)
        self.chosen.connect(self._on_chosen)
        self.draw_button.toggled.connect(pointer.set_drawing)
        pointer.box_drawn.connect(self._on_box_drawn)

    def refresh(
        self, view: View | None, snapshot: PlanSnapshot | None, run: RunProgress | None
    ) -> None:
        if view is not self.view:
            self.view = view
            self.draw_button.setChecked(False)
            show_message(self.error, "")
        region = view.inspector.plan_options.region if view else None
        is_running = run is not None and run.is_under_way
        for widget in (self.done_button, self.box, self.level, self.cost, self.close_up_button):
            widget.setVisible(region is not None)
        self.compute_button.setVisible(region is not None and not is_running)
        self.cancel_button.setVisible(is_running)
        self.progress.setVisible(is_running)
        # Another region would end the run.
        for widget in (self.box, self.level, self.view_button, self.whole_button, self.done_button):
            widget.setEnabled(not is_running)
        self.draw_button.setEnabled(
            view is not None and len(view.live.axes) == 2 and not is_running
        )
        if not self.draw_button.isEnabled():
            self.draw_button.setChecked(False)
        show_message(self.outcome, "" if run is None else _outcome_text(run))
        if run is not None:
            self.progress.setValue(_PROGRESS_STEPS * run.finished // run.total)
        if view is not None:
            self.show_region(region, view.shown)
            self.close_up_button.setChecked(view.close_up.is_on)
        if region and snapshot and snapshot.plan and snapshot.options.region == region:
            self.cost.setText(_cost_text(snapshot.plan, snapshot.engine.budget_bytes))

    def hideEvent(self, event: object) -> None:
        self.draw_button.setChecked(False)

    def _on_box_drawn(self, bounds: dict[int, tuple[float, float]]) -> None:
        self.draw_button.setChecked(False)
        self.take_drawn(bounds)

    def _on_chosen(self, region: Region | None) -> None:
        if (view := self.view) is None:
            return
        self.draw_button.setChecked(False)
        view.inspector.set_options(region=region, selected=None)
        if region is not None:
            view.overlay = True
            self._reveal.start()
        self._show_3d(view.close_up.is_on)

    def _close(self) -> None:
        self.choose(None)

    def _compute(self) -> None:
        if self.view is not None:
            self.view.inspector.start_run()
            self.changed.emit()

    def _cancel(self) -> None:
        if self.view is not None:
            self.view.inspector.stop_run("cancelled")
            self.changed.emit()

    def _show_3d(self, is_wanted: bool) -> None:
        if (view := self.view) is None:
            return
        show_message(self.error, "")
        try:
            if is_wanted and (region := view.inspector.plan_options.region) is not None:
                view.close_up.show(view.shown, region)
            else:
                view.close_up.end()
        except ChunkplanError as error:
            show_message(self.error, str(error))
        self.changed.emit()

    def _scroll_into_view(self) -> None:
        if (area := scroll_area_of(self)) is not None:
            area.ensureWidgetVisible(self, 0, 0)


def _cost_text(plan: Plan, budget_bytes: int) -> str:
    output = plan.stages[-1]
    chunks = count_text(len(output.asked), "chunk")
    if not output.compute:
        return f"All held: {chunks}."
    at_least = "at least " * bool(plan.stops)
    takes = "The time is not known yet."
    if plan.seconds is not None:
        takes = f"Takes {at_least or 'about '}{duration_text(plan.seconds)}."
    text = (
        f"{len(output.compute):,} of {chunks} to compute ({size_text(output.compute_bytes)}), "
        f"reading {at_least}{size_text(plan.read_bytes)}. {takes}"
    )
    if output.compute_bytes > budget_bytes:
        text += f" The budget is {size_text(budget_bytes)}, so only a part stays held."
    return text


def _outcome_text(run: RunProgress) -> str:
    text = f"{run.finished - run.failed:,} of {count_text(run.total, 'chunk')} done"
    if run.failed:
        text += f"; {run.failed:,} failed: {run.error}"
    return text if run.stopped is None else f"{text}; stopped: {run.stopped}"


class Pointer(QObject):
    """The mouse on the canvas: it hovers over a chunk, clicks one, or draws a box."""

    clicked = Signal(object)
    """The user has clicked this `Pick`, or None."""
    box_drawn = Signal(object)
    """The user has drawn these bounds of each displayed axis, in level-0 voxels."""

    def __init__(self, viewer: Viewer, parent: QObject) -> None:
        super().__init__(parent)
        self.view: View | None = None
        self._viewer = viewer
        self._is_drawing = False
        self._place: tuple[QPoint, Any, Any] | None = None
        self._hover = debouncer(self, _HOVER_MILLISECONDS, self._on_hover)
        # The viewer may have been garbage collected by the time that Qt deletes this.
        on_move = viewer.mouse_move_callbacks
        on_press = viewer.mouse_drag_callbacks
        on_move.append(self._on_move)
        on_press.append(self._on_press)

        def unhook() -> None:
            with contextlib.suppress(ValueError):
                on_move.remove(self._on_move)
                on_press.remove(self._on_press)
            self.set_drawing(False)

        self.destroyed.connect(unhook)

    def set_drawing(self, is_drawing: bool) -> None:
        """Have a drag draw a box, or else pan."""
        if is_drawing != self._is_drawing and (canvas := canvas_widget(self._viewer)) is not None:
            self._is_drawing = is_drawing
            self._viewer.scene.camera.mouse_pan = not is_drawing
            shapes = Qt.CursorShape
            canvas.setCursor(shapes.CrossCursor if is_drawing else shapes.ArrowCursor)

    def _on_move(self, viewer: Viewer, event: Any) -> None:
        self._place = None
        if self.view is not None and self.view.overlay and not event.is_dragging:
            self._place = _pixel(event), event.position, event.view_direction
            self._hover.start()

    def _on_hover(self) -> None:
        place = self._place
        if place is None or self.view is None or (pick := self._pick(*place[1:])) is None:
            return
        canvas = canvas_widget(self._viewer)

        def show(lines: list[str] | Exception) -> None:
            if place is self._place and isinstance(lines, list) and canvas.underMouse():
                text = "<br>".join(map(html.escape, lines))
                # The tip goes when the pointer leaves this square.
                reach = QPoint(_TIP_PIXELS, _TIP_PIXELS)
                square = QRect(place[0] - reach, place[0] + reach)
                QToolTip.showText(canvas.mapToGlobal(place[0]), f"<nobr>{text}", canvas, square)

        in_background(self, partial(pick.describe, self.view.pipeline.engine.backend), show)

    def _on_press(self, viewer: Viewer, event: Any) -> Iterator[None]:
        """Follow a drag. napari resumes this generator at each move, with `event` updated."""
        if event.button != 1:
            return
        start = _pixel(event)
        first = event.position
        direction = event.view_direction
        band = None
        if self._is_drawing:
            band = QRubberBand(QRubberBand.Shape.Rectangle, canvas_widget(viewer))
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
                self.box_drawn.emit(self._bounds(self.view, first, event.position))
        elif furthest <= _CLICK_PIXELS:
            self.clicked.emit(self._pick(first, direction))

    def _bounds(self, view: View, first: Any, last: Any) -> dict[int, tuple[float, float]]:
        # All four corners count, since the layer may be rotated.
        corners = np.array([first, first, last, last], float)
        axis = self._viewer.dims.displayed[0]
        corners[1:3, axis] = last[axis], first[axis]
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
    """Return a position of the world in level-0 voxels, on each displayed axis of the pipeline."""
    pane = view.live_layers.anchor
    voxel = pane.layer.world_to_data(position)
    return {axis: float(voxel[pane.pipeline_axes.index(axis)]) for axis in pane.axes}
