"""The Plan tab: the overlay's controls, the stages, and the scheduler's controls."""

from __future__ import annotations

import html
import threading
from collections.abc import Iterator, Sequence
from functools import partial

from qtpy.QtCore import QObject, QPointF, QRectF, Qt, Signal
from qtpy.QtGui import (
    QColor,
    QHideEvent,
    QKeyEvent,
    QMouseEvent,
    QPainter,
    QPainterPath,
    QPaintEvent,
    QPen,
)
from qtpy.QtWidgets import QCheckBox, QHBoxLayout, QLabel, QSizePolicy, QVBoxLayout, QWidget

from chunkplan._graph.node import SourceNode
from chunkplan._graph.op_stage import pyramid_name
from chunkplan._graph.plan import StagePlan
from chunkplan._pipeline.engine import Engine
from chunkplan._viewer.background import in_background
from chunkplan._viewer.napari_private import Viewer
from chunkplan._viewer.overlay import colouring as looks
from chunkplan._viewer.overlay.colouring import HELD, STATES, TO_COMPUTE, Colouring, Pick
from chunkplan._viewer.preferences import viewer_engine
from chunkplan._viewer.snapshot import PlanOptions, PlanSnapshot, Run
from chunkplan._viewer.view import View, views_in, views_on
from chunkplan._viewer.widgets.parts import (
    Card,
    ElidedLabel,
    button,
    changing_label,
    column_in,
    combo_box,
    plain_label,
    row,
    show_message,
)
from chunkplan._viewer.widgets.what_if import Pointer, WhatIf
from chunkplan._wording import duration_text, shape_text, size_text

# --- The graph of stages: a card for each, joined to its inputs.

_TRACK = QColor(128, 128, 128, 70)
_GUTTER = 16
_DOT_RADIUS = 4
_DOT_DEPTH = 13
_LANE = 5


class StateBar(QWidget):
    """The share of some chunks in each state."""

    def __init__(self) -> None:
        super().__init__()
        self.counts: Sequence[int] = ()
        self.setFixedHeight(7)

    def set_counts(self, counts: Sequence[int]) -> None:
        if counts != self.counts:
            self.counts = counts
            self.update()

    def paintEvent(self, event: QPaintEvent | None) -> None:
        painter = QPainter(self)
        painter.fillRect(self.rect(), _TRACK)
        left = 0.0
        for look, count in zip(STATES, self.counts, strict=False):
            width = self.width() * count / max(sum(self.counts), 1)
            painter.fillRect(QRectF(left, 0, width, self.height()), QColor(look.colour))
            left += width


class StageCard(Card):
    clicked = Signal(str)

    def __init__(self, name: str) -> None:
        super().__init__()
        self.name = name
        self.is_chosen = False
        self.title = ElidedLabel(bold=True)
        self.chunks = plain_label()
        self.bar = StateBar()
        self.counts = ElidedLabel()
        self.to_go = ElidedLabel()
        self.dispatches = changing_label(wraps=True)
        self.title.setText(name)
        self.setToolTip(f"Click to show the chunks of {html.escape(name)} over the image")
        self.dispatches.setToolTip("Each numbered dispatch runs with no buffer between its ops")
        self.chunks.setToolTip("The shape of a chunk")
        self.setFocusPolicy(Qt.FocusPolicy.TabFocus)
        self.setCursor(Qt.CursorShape.PointingHandCursor)
        heading = QHBoxLayout()
        heading.addWidget(self.title, stretch=1)
        heading.addWidget(self.chunks)
        self.body.addLayout(heading)
        for widget in (self.dispatches, self.bar, self.counts, self.to_go):
            self.body.addWidget(widget)

    def set_plan(self, plan: StagePlan | None, counts: Sequence[int], *, is_known: bool) -> None:
        self.bar.set_counts(counts)
        if plan is None:
            self.counts.setText("not needed" if is_known else "not known to be needed")
            self.to_go.setText("later stages hold all that is asked" * is_known)
            return
        self.chunks.setText(shape_text(plan.chunks))
        self.counts.setText(
            ", ".join(
                f"{count:,} {look.label}"
                for state, (count, look) in enumerate(zip(counts, STATES, strict=True))
                if count or (state in (HELD, TO_COMPUTE) and sum(map(bool, counts)) < 2)
            )
        )
        takes = f", {duration_text(plan.seconds)}" if plan.seconds else ""
        self.to_go.setText(
            f"{size_text(plan.compute_bytes)}{takes} to go" if plan.compute else "done"
        )

    def mousePressEvent(self, event: QMouseEvent | None) -> None:
        self.clicked.emit(self.name)

    def keyPressEvent(self, event: QKeyEvent | None) -> None:
        if event is not None and event.key() in (Qt.Key.Key_Space, Qt.Key.Key_Return):
            self.clicked.emit(self.name)
        else:
            super().keyPressEvent(event)


class StageGraph(QWidget):
    stage_chosen = Signal(str)

    def __init__(self) -> None:
        super().__init__()
        self.cards: dict[str, StageCard] = {}
        self.edges: list[tuple[str, str]] = []
        """From an input to the stage that reads it."""
        self._column = QVBoxLayout(self)
        self._column.setSpacing(4)

    def set_snapshot(self, snapshot: PlanSnapshot | None) -> None:
        if snapshot is None:
            self._set_stages([], [])
            return
        output = snapshot.pipeline.node
        plan = snapshot.plan
        names = output.names
        nodes = output.upstream
        edges = [(names[i.lineage], names[node.lineage]) for node in nodes for i in node.inputs]
        plans = {stage.name: stage for stage in plan.stages} if plan else {}
        cards = list(names.values())
        for own in names.values():
            if (pooled := pyramid_name(own)) in plans:
                cards.insert(cards.index(own) + 1, pooled)
                edges = [(pooled if each == own else each, reader) for each, reader in edges]
                edges.append((own, pooled))
        self._set_stages(cards, edges)
        sources = {names[n.lineage]: n.source.name for n in nodes if isinstance(n, SourceNode)}
        chosen = snapshot.plan_options.stage_name or cards[-1]
        for name, card in self.cards.items():
            is_known = plan is not None and not plan.stops
            card.set_plan(plans.get(name), snapshot.counts.get(name, ()), is_known=is_known)
            groups = enumerate(snapshot.explanation.groups, 1)
            reports = "\n".join(g.report(n) for n, g in groups if g.stage == name)
            show_message(
                card.dispatches, sources.get(name, reports) if len(sources) > 1 else reports
            )
            if card.is_chosen != (name == chosen):
                card.is_chosen = name == chosen
                self.update()

    def paintEvent(self, event: QPaintEvent | None) -> None:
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
        for name, card in self.cards.items():
            painter.setBrush(ink if card.is_chosen else self.palette().window())
            painter.drawEllipse(dots[name], _DOT_RADIUS, _DOT_RADIUS)
            if card.is_chosen:
                painter.setBrush(Qt.BrushStyle.NoBrush)
                painter.drawRoundedRect(
                    QRectF(card.geometry()).adjusted(0.5, 0.5, -0.5, -0.5), 4, 4
                )

    def _lanes(self) -> list[int]:
        """How far aside each edge runs, to pass the stages between its ends."""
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


# --- The plan of a view: the overlay's controls, the stages, and the scheduler's controls.

_COLOURING_TIPS = {
    Colouring.STATE: "Held, to compute, running or failed",
    Colouring.CALL: "Chunks that ran in the same call share a colour",
    Colouring.COVERAGE: "Zoom out to see where full-resolution results are held",
}


class PlanPanel(QWidget):
    def __init__(self, viewer: Viewer) -> None:
        super().__init__()
        self._view: View | None = None
        self._viewer, self._pauses = viewer, _Pauses(self)
        self.pointer = Pointer(viewer, self)
        self.overlay_box = QCheckBox("Overlay")
        self.colouring = combo_box()
        self.vectors_box = QCheckBox("Show the field as vectors")
        self.legend, self.graph, self.what_if = QLabel(), StageGraph(), WhatIf(self.pointer)
        self.selection = changing_label(wraps=True)
        self.stops = changing_label(wraps=True)
        self.pause_button = button("Pause", "Start no more work for now", is_checkable=True)
        self.retry_button = button("Retry failed", "Compute the failed chunks again")
        self.clear_button = button("Clear cache", "Drop every held chunk")
        self._lay_out()
        self.overlay_box.clicked.connect(self._on_overlay_clicked)
        self.vectors_box.clicked.connect(self._on_vectors_clicked)
        self.colouring.activated.connect(self._on_colouring)
        self.graph.stage_chosen.connect(self._on_stage_chosen)
        self.pointer.clicked.connect(self._on_chunk_clicked)
        self.what_if.outcome_shown.connect(self._enable_retry)
        self.pause_button.clicked.connect(self._on_pause)
        self.retry_button.clicked.connect(self._on_retry)
        self.clear_button.clicked.connect(self._on_clear)

    @property
    def engine(self) -> Engine:
        """The chosen result's. With none, a paused one, so that the pause can be ended."""
        if self._view is not None:
            return self._view.pipeline.engine
        shown = (view.pipeline.engine for view in views_in(self._viewer))
        return next(self._pauses.engines(), None) or next(shown, None) or viewer_engine()

    def set_view(self, view: View | None) -> None:
        self._view = self.pointer.view = view
        self.what_if.set_view(view)
        self.refresh()

    def refresh(self) -> None:
        view = self._view
        snapshot, plan_options = (
            (view.inspector.snapshot, view.inspector.plan_options)
            if view
            else (None, PlanOptions())
        )
        for widget in (self.overlay_box, self.colouring, self.what_if):
            widget.setEnabled(view is not None)
        self.overlay_box.setChecked(view is not None and view.overlay)
        self.vectors_box.setVisible(view is not None and view.has_field)
        self.vectors_box.setChecked(view is not None and view.vectors)
        self.colouring.setCurrentIndex(list(Colouring).index(plan_options.colouring))
        self.legend.setText(_legend(plan_options))
        self.pause_button.setChecked(self._pauses.holds(self.engine))
        plan = snapshot.plan if snapshot else None
        self.graph.set_snapshot(snapshot)
        show_message(self.selection, "\n".join(snapshot.selection) if snapshot else "")
        show_message(
            self.stops, f"The plan stops short: {plan.stops}" if plan and plan.stops else ""
        )
        self.what_if.refresh()

    def hideEvent(self, event: QHideEvent | None) -> None:
        self.what_if.draw_button.setChecked(False)

    def _enable_retry(self) -> None:
        """It follows each outcome that is shown, or one could tell of failures too early."""
        run = self._view.inspector.run if self._view else None
        targets = (p.screen.target for each in views_on(self.engine) for p in each.panes.all)
        has_failed = any(target is not None and target.frame.failed for target in targets)
        self.retry_button.setEnabled(has_failed or _has_ended_in_failures(run))

    def _lay_out(self) -> None:
        self.overlay_box.setToolTip("Paint the plan over the image. Point at a chunk, or click it")
        for at, (colouring, tip) in enumerate(_COLOURING_TIPS.items()):
            self.colouring.addItem(colouring.value)
            self.colouring.setItemData(at, tip, Qt.ItemDataRole.ToolTipRole)
        self.legend.setWordWrap(True)
        self.legend.setSizePolicy(QSizePolicy.Policy.Ignored, QSizePolicy.Policy.Preferred)
        self.selection.setTextInteractionFlags(Qt.TextInteractionFlag.TextSelectableByMouse)
        column = column_in(self, spacing=4)
        column.addLayout(row(self.pause_button, self.retry_button, self.clear_button))
        column.addLayout(row(self.overlay_box, self.colouring))
        for widget in (self.vectors_box, self.legend, self.graph, self.stops, self.selection):
            column.addWidget(widget)
        column.addWidget(self.what_if)
        column.addStretch()

    def _look(self, **changes: object) -> None:
        if self._view is not None:
            self._view.inspector.look(**changes)
            self._view.overlay = True
            self.refresh()

    def _on_overlay_clicked(self, is_checked: bool) -> None:
        if self._view is not None:
            self._view.inspector.look(selected=None)
            self._view.overlay = is_checked

    def _on_vectors_clicked(self, is_checked: bool) -> None:
        if self._view is not None:
            self._view.vectors = is_checked

    def _on_colouring(self, at: int) -> None:
        self._look(colouring=list(Colouring)[at])

    def _on_stage_chosen(self, name: str) -> None:
        self._look(stage_name=name)

    def _on_chunk_clicked(self, pick: Pick | None) -> None:
        if self._view is not None and self._view.overlay and self.isVisible():
            self._look(
                selected=None if pick == self._view.inspector.plan_options.selected else pick
            )

    def _on_pause(self, is_paused: bool) -> None:
        self._pauses.set(self.engine, is_paused)

    def _on_retry(self) -> None:
        for view in views_on(self.engine):
            for each in view.panes.all:
                each.screen.retry()
        if self._view is not None and _has_ended_in_failures(self._view.inspector.run):
            self._view.inspector.start_run()

    def _on_clear(self) -> None:
        engine = self.engine
        in_background(self, engine.backend.clear, lambda _: recompute(engine))


class _Pauses:
    """The engines that the user has paused. They go on when the widget is closed."""

    def __init__(self, owner: QObject) -> None:
        self._wanted: dict[Engine, bool] = {}
        self._lock = threading.Lock()
        owner.destroyed.connect(partial(_Pauses._resume_all, self))

    def engines(self) -> Iterator[Engine]:
        return (engine for engine, is_paused in list(self._wanted.items()) if is_paused)

    def holds(self, engine: Engine) -> bool:
        return self._wanted.get(engine, engine.backend.settings.is_paused)

    def set(self, engine: Engine, is_paused: bool) -> None:
        self._wanted[engine] = is_paused
        threading.Thread(target=self._apply, args=[engine], name="chunkplan-pause").start()

    def _apply(self, engine: Engine) -> None:
        # The latest wish wins, in whatever order these threads run.
        with self._lock:
            engine.backend.pause(self._wanted[engine])
        for view in views_on(engine):
            view.refresh_timer.wake()

    def _resume_all(self, *_: object) -> None:
        for engine in self.engines():
            self.set(engine, False)


def recompute(engine: Engine) -> None:
    """Every view of an engine whose chunks are gone, or whose device is another."""
    for view in views_on(engine):
        view.follow_names()
        for each in view.panes.all:
            each.screen.recompute()
            if each.screen.problem is not None:
                # What was too large to show may fit now.
                each.layer.refresh()
        view.inspector.look(selected=None)


def _has_ended_in_failures(run: Run | None) -> bool:
    return run is not None and run.stopped is None and run.failed > 0


def _legend(plan_options: PlanOptions) -> str:
    shown = {
        Colouring.STATE: list(range(len(looks.STATES))),
        Colouring.CALL: [looks.NO_CALL],
        Colouring.COVERAGE: [looks.COVERED, looks.ELSEWHERE],
    }[plan_options.colouring] + [looks.READ] * (plan_options.selected is not None)
    entries = [(_swatches([look]), looks.LOOKS[look].label) for look in shown]
    if plan_options.colouring is Colouring.CALL:
        entries.insert(0, (_swatches(looks.CALLS[:4]), "a colour for each call"))
    return "&nbsp; ".join(swatch + f" {label}".replace(" ", "&nbsp;") for swatch, label in entries)


def _swatches(shown: list[int]) -> str:
    return "".join(f'<font color="{looks.LOOKS[look].colour}">■</font>' for look in shown)
