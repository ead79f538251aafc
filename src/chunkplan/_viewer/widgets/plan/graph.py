"""The graph of stages: a card for each, joined to its inputs."""

from __future__ import annotations

import html
from collections.abc import Sequence

from qtpy.QtCore import QPointF, QRectF, Qt, Signal
from qtpy.QtGui import QColor, QKeyEvent, QMouseEvent, QPainter, QPainterPath, QPaintEvent, QPen
from qtpy.QtWidgets import QHBoxLayout, QVBoxLayout, QWidget

from chunkplan._graph.node import SourceNode
from chunkplan._graph.plan import StagePlan
from chunkplan._graph.pyramid import pyramid_name
from chunkplan._viewer.overlay.looks import HELD, STATES, TO_COMPUTE
from chunkplan._viewer.survey import Survey
from chunkplan._viewer.widgets.parts import (
    Card,
    ElidedLabel,
    changing_label,
    plain_label,
    show_message,
)
from chunkplan._wording import duration_text, shape_text, size_text

_TRACK = QColor(128, 128, 128, 70)
_GUTTER, _DOT_RADIUS, _DOT_DEPTH, _LANE = 16, 4, 13, 5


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
        self.name, self.is_chosen = name, False
        self.title, self.chunks, self.bar = ElidedLabel(bold=True), plain_label(), StateBar()
        self.counts, self.to_go = ElidedLabel(), ElidedLabel()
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

    def set_survey(self, survey: Survey | None) -> None:
        if survey is None:
            self._set_stages([], [])
            return
        output, plan = survey.pipeline._node, survey.plan
        names, nodes = output.names, output.upstream
        edges = [(names[i.lineage], names[node.lineage]) for node in nodes for i in node.inputs]
        plans = {stage.name: stage for stage in plan.stages} if plan else {}
        cards = list(names.values())
        for own in names.values():
            if (pooled := pyramid_name(own)) in plans:
                cards.insert(cards.index(own) + 1, pooled)
                edges = [(pooled if each == own else each, reader) for each, reader in edges]
                edges.append((own, pooled))
        self._set_stages(cards, edges)
        sources = {names[n.lineage]: n.source._name for n in nodes if isinstance(n, SourceNode)}
        chosen = survey.wish.stage_name or cards[-1]
        for name, card in self.cards.items():
            is_known = plan is not None and not plan.stops
            card.set_plan(plans.get(name), survey.counts.get(name, ()), is_known=is_known)
            groups = enumerate(survey.explanation.groups, 1)
            reports = "\n".join(g._report(n) for n, g in groups if g.stage == name)
            show_message(
                card.dispatches, sources.get(name, reports) if len(sources) > 1 else reports
            )
            if card.is_chosen != (name == chosen):
                card.is_chosen = name == chosen
                self.update()

    def paintEvent(self, event: QPaintEvent | None) -> None:
        painter, ink = QPainter(self), self.palette().windowText().color()
        painter.setRenderHint(QPainter.RenderHint.Antialiasing)
        painter.setPen(QPen(ink, 1.2))
        dots = {
            name: QPointF(card.x() - _GUTTER / 2, card.y() + _DOT_DEPTH)
            for name, card in self.cards.items()
        }
        for (source, reader), lane in zip(self.edges, self._lanes(), strict=True):
            start, end = dots[source], dots[reader]
            aside, bend = QPointF(-_LANE * (lane + 1) * bool(lane), 0), QPointF(0, 2 * _LANE)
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
        self.cards, self.edges = {name: StageCard(name) for name in names}, edges
        for card in self.cards.values():
            card.clicked.connect(self.stage_chosen)
            self._column.addWidget(card)
        self._column.setContentsMargins(_GUTTER + _LANE * max(self._lanes(), default=0), 0, 0, 0)
        self.update()
