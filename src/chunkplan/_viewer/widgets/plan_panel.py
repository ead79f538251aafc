"""The plan and the batch statistics of each stage, and the overlay's controls."""

from __future__ import annotations

import html

from qtpy.QtCore import Qt, Signal
from qtpy.QtWidgets import (
    QButtonGroup,
    QCheckBox,
    QHBoxLayout,
    QLabel,
    QRadioButton,
    QSizePolicy,
    QVBoxLayout,
    QWidget,
)

from chunkplan._graph.node import SourceNode
from chunkplan._graph.plan import StagePlan
from chunkplan._schedule.stats import StageStats, Times
from chunkplan._viewer.overlay.looks import LOOKS
from chunkplan._viewer.survey import Survey
from chunkplan._viewer.widgets.charts import BatchHistogram, StateBar
from chunkplan._viewer.widgets.parts import Card, plain_label, show_message

_TITLE_PIXELS = 165


class StageCard(Card):
    def __init__(self, name: str) -> None:
        super().__init__()
        self.choice = QRadioButton()
        self.choice.setToolTip(f"Show the chunks of {html.escape(name)} in the overlay")
        self.choice.setStyleSheet("font-weight: bold;")
        # A long chain's name must not widen the dock.
        short = self.fontMetrics().elidedText(name, Qt.TextElideMode.ElideRight, _TITLE_PIXELS)
        self.choice.setText(short.replace("&", "&&"))
        self.chunks, self.bar, self.counts = plain_label(), StateBar(), _changing_label()
        self.stats, self.histogram = _changing_label(), BatchHistogram()
        self.dispatches = _changing_label()
        self.dispatches.setWordWrap(True)
        self.dispatches.setToolTip("Each numbered dispatch runs with no buffer between its ops")
        self.chunks.setToolTip("The shape of a chunk")
        title, bottom = QHBoxLayout(), QHBoxLayout()
        title.addWidget(self.choice, stretch=1)
        title.addWidget(self.chunks)
        bottom.addWidget(self.stats, stretch=1)
        bottom.addWidget(self.histogram)
        self.body.addLayout(title)
        self.body.addWidget(self.dispatches)
        self.body.addWidget(self.bar)
        self.body.addWidget(self.counts)
        self.body.addLayout(bottom)

    def set_plan(self, plan: StagePlan | None, *, is_known: bool) -> None:
        if plan is None:
            self.bar.set_counts(())
            self.counts.setText(
                "not needed for this view" if is_known else "not known to be needed yet"
            )
            return
        running, failed = len(plan.running), len(plan.failed)
        counts = (len(plan.held), len(plan.compute) - running - failed, running, failed)
        self.bar.set_counts(counts)
        self.chunks.setText(" × ".join(map(str, plan.chunks)))
        parts = [f"{n:,} {look.label}" for n, look in zip(counts, LOOKS, strict=True)]
        self.counts.setText(", ".join(p for i, p in enumerate(parts) if i < 2 or counts[i]))

    def set_stats(self, stats: StageStats) -> None:
        self.stats.setText(
            f"{_count(stats.calls, 'call')}, {_count(stats.blocks, 'block')}\n"
            f"mean batch {stats.mean_batch:.1f}, time {stats.seconds:,.2f} s\n"
            f"{stats.queued:,} queued, {stats.dropped:,} dropped, {stats.failed:,} failed"
        )
        self.histogram.set_sizes(stats.batch_sizes)
        self.stats.setToolTip(_details(stats) if stats.calls else "")


class PlanPanel(QWidget):
    stage_chosen = Signal(str)

    def __init__(self) -> None:
        super().__init__()
        self.cards: dict[str, StageCard] = {}
        self.overlay_box = QCheckBox("Show the plan over the image")
        self.vectors_box = QCheckBox("Show the field as vectors")
        self.legend = QLabel(
            "&nbsp; ".join(f'<font color="{look.colour}">■</font> {look.label}' for look in LOOKS)
        )
        self.summary = _changing_label()
        self._choices = QButtonGroup(self)
        self._choices.idClicked.connect(self._on_choice)
        self._column = QVBoxLayout(self)
        self._column.setContentsMargins(0, 0, 0, 0)
        self._column.setSpacing(4)
        for widget in (self.vectors_box, self.overlay_box, self.legend, self.summary):
            self._column.addWidget(widget)

    def set_survey(self, survey: Survey | None, chosen: str | None = None) -> None:
        self._set_stages(list(survey.stats) if survey else [])
        stops = survey and survey.plan and survey.plan.stops
        self.summary.setToolTip(f"The plan stops short: {html.escape(stops)}" if stops else "")
        if survey is None:
            self.summary.setText("")
            return
        plans = {stage.name: stage for stage in survey.plan.stages} if survey.plan else {}
        output = survey.pipeline._node
        sources = {
            output.names[node.lineage]: node.source._name
            for node in output.upstream
            if isinstance(node, SourceNode)
        }
        for name, card in self.cards.items():
            card.set_plan(plans.get(name), is_known=not stops)
            card.set_stats(survey.stats[name])
            groups = enumerate(survey.explanation.groups, 1)
            reports = "\n".join(g._report(n) for n, g in groups if g.stage == name)
            show_message(
                card.dispatches, sources.get(name, reports) if len(sources) > 1 else reports
            )
        if (chosen := chosen or [*(plans or self.cards)][-1]) in self.cards:
            self.cards[chosen].choice.setChecked(True)
        level = f"Level {survey.plan.level}" if survey.plan else "Nothing in view"
        held, budget = survey.engine.held_bytes / 1e6, survey.engine.budget_bytes / 1e6
        parts = [level, f"{held:,.0f} of {budget:,.0f} MB held"]
        if survey.plan and survey.plan.seconds:
            parts.append("over " * bool(stops) + f"{survey.plan.seconds:,.1f} s to go")
        self.summary.setText("; ".join(parts))

    def _set_stages(self, names: list[str]) -> None:
        if names == list(self.cards):
            return
        for card in self.cards.values():
            self._choices.removeButton(card.choice)
            card.hide()
            card.deleteLater()
        self.cards = {name: StageCard(name) for name in names}
        for number, card in enumerate(self.cards.values()):
            self._choices.addButton(card.choice, number)
            self._column.addWidget(card)

    def _on_choice(self, number: int) -> None:
        self.stage_chosen.emit(list(self.cards)[number])


def _details(stats: StageStats) -> str:
    phases = zip(Times._fields, stats.times, strict=True)
    per_call = ", ".join(f"{name} {1000 * total / stats.calls:,.1f}" for name, total in phases)
    return (
        f"An average call, in ms: {per_call}\n"
        f"Halo: +{stats.halo_overhead:,.0%}\n"
        f"Padding: {stats.padding_waste:.0%}\n"
        f"Compiling: {stats.compile_seconds:,.1f} s\n"
        f"Finished out of view: {_count(stats.unwanted_blocks, 'block')}"
    )


def _count(number: int, noun: str) -> str:
    return f"{number:,} {noun}{'s' * (number != 1)}"


def _changing_label() -> QLabel:
    """Its text must not resize the dock, and with it the canvas and the view."""
    label = plain_label()
    label.setSizePolicy(QSizePolicy.Policy.Ignored, QSizePolicy.Policy.Preferred)
    return label
