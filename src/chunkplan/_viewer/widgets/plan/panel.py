"""The plan of a view: the overlay's controls, the stages, and the scheduler's controls."""

from __future__ import annotations

import threading
from collections.abc import Iterator
from functools import partial

from qtpy.QtCore import QObject, Qt
from qtpy.QtGui import QHideEvent
from qtpy.QtWidgets import QCheckBox, QLabel, QSizePolicy, QWidget

from chunkplan._pipeline.engine import Engine
from chunkplan._viewer.chunk_facts import Pick
from chunkplan._viewer.napari_private import Viewer
from chunkplan._viewer.overlay import looks
from chunkplan._viewer.overlay.colouring import Colouring
from chunkplan._viewer.preferences import viewer_engine
from chunkplan._viewer.region import Run
from chunkplan._viewer.survey import Wish
from chunkplan._viewer.view import View, views_in, views_on
from chunkplan._viewer.widgets.background import in_background
from chunkplan._viewer.widgets.manners import combo_box
from chunkplan._viewer.widgets.parts import (
    button,
    changing_label,
    column_in,
    row,
    show_message,
)
from chunkplan._viewer.widgets.plan.graph import StageGraph
from chunkplan._viewer.widgets.plan.pointer import Pointer
from chunkplan._viewer.widgets.plan.what_if import WhatIf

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
        self.overlay_box, self.colouring = QCheckBox("Overlay"), combo_box()
        self.vectors_box = QCheckBox("Show the field as vectors")
        self.legend, self.graph, self.what_if = QLabel(), StageGraph(), WhatIf(self.pointer)
        self.selection, self.stops = changing_label(wraps=True), changing_label(wraps=True)
        self.pause_button = button("Pause", "Start no more work for now", is_checkable=True)
        self.retry_button = button("Retry failed", "Compute the failed chunks again")
        self.clear_button = button("Clear cache", "Drop every held chunk")
        self._lay_out()
        self.overlay_box.clicked.connect(self._on_overlay_clicked)
        self.vectors_box.clicked.connect(self._on_vectors_clicked)
        self.colouring.activated.connect(self._on_colouring)
        self.graph.stage_chosen.connect(self._on_stage_chosen)
        self.pointer.clicked.connect(self._on_chunk_clicked)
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
        survey, wish = (view._inspector.survey, view._inspector.wish) if view else (None, Wish())
        for widget in (self.overlay_box, self.colouring, self.what_if):
            widget.setEnabled(view is not None)
        self.overlay_box.setChecked(view is not None and view.overlay)
        self.vectors_box.setVisible(view is not None and view._has_field)
        self.vectors_box.setChecked(view is not None and view.vectors)
        self.colouring.setCurrentIndex(list(Colouring).index(wish.colouring))
        self.legend.setText(_legend(wish))
        self.pause_button.setChecked(self._pauses.holds(self.engine))
        plan, run = survey.plan if survey else None, view._inspector.run if view else None
        targets = (p.screen.target for each in views_on(self.engine) for p in each._panes.all)
        has_failed = any(target is not None and target.frame.failed for target in targets)
        self.retry_button.setEnabled(has_failed or _has_ended_in_failures(run))
        self.graph.set_survey(survey)
        show_message(self.selection, "\n".join(survey.selection) if survey else "")
        show_message(
            self.stops, f"The plan stops short: {plan.stops}" if plan and plan.stops else ""
        )
        self.what_if.refresh()

    def hideEvent(self, event: QHideEvent | None) -> None:
        self.what_if.draw_button.setChecked(False)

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
            self._view._inspector.look(**changes)
            self._view.overlay = True
            self.refresh()

    def _on_overlay_clicked(self, is_checked: bool) -> None:
        if self._view is not None:
            self._view._inspector.look(selected=None)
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
            self._look(selected=None if pick == self._view._inspector.wish.selected else pick)

    def _on_pause(self, is_paused: bool) -> None:
        self._pauses.set(self.engine, is_paused)

    def _on_retry(self) -> None:
        for view in views_on(self.engine):
            for each in view._panes.all:
                each.screen.retry()
        if self._view is not None and _has_ended_in_failures(self._view._inspector.run):
            self._view._inspector.start_run()

    def _on_clear(self) -> None:
        engine = self.engine
        in_background(self, engine._driver.clear, lambda _: recompute(engine))


class _Pauses:
    """The engines that the user has paused. They go on when the widget is closed."""

    def __init__(self, owner: QObject) -> None:
        self._wanted: dict[Engine, bool] = {}
        self._lock = threading.Lock()
        owner.destroyed.connect(partial(_Pauses._resume_all, self))

    def engines(self) -> Iterator[Engine]:
        return (engine for engine, is_paused in list(self._wanted.items()) if is_paused)

    def holds(self, engine: Engine) -> bool:
        return self._wanted.get(engine, engine._driver.is_paused)

    def set(self, engine: Engine, is_paused: bool) -> None:
        self._wanted[engine] = is_paused
        threading.Thread(target=self._apply, args=[engine], name="chunkplan-pause").start()

    def _apply(self, engine: Engine) -> None:
        # The latest wish wins, in whatever order these threads run.
        with self._lock:
            engine._driver.pause(self._wanted[engine])
        for view in views_on(engine):
            view._pulse.wake()

    def _resume_all(self, *_: object) -> None:
        for engine in self.engines():
            self.set(engine, False)


def recompute(engine: Engine) -> None:
    """Every view of an engine whose chunks are gone, or whose device is another."""
    for view in views_on(engine):
        view._follow_names()
        for each in view._panes.all:
            each.screen.recompute()
            if each.screen.problem is not None:
                # What was too large to show may fit now.
                each.layer.refresh()
        view._inspector.look(selected=None)


def _has_ended_in_failures(run: Run | None) -> bool:
    return run is not None and run.stopped is None and run.failed > 0


def _legend(wish: Wish) -> str:
    shown = {
        Colouring.STATE: list(range(len(looks.STATES))),
        Colouring.CALL: [looks.NO_CALL],
        Colouring.COVERAGE: [looks.COVERED, looks.ELSEWHERE],
    }[wish.colouring] + [looks.READ] * (wish.selected is not None)
    entries = [(_swatches([look]), looks.LOOKS[look].label) for look in shown]
    if wish.colouring is Colouring.CALL:
        entries.insert(0, (_swatches(looks.CALLS[:4]), "a colour for each call"))
    return "&nbsp; ".join(swatch + f" {label}".replace(" ", "&nbsp;") for swatch, label in entries)


def _swatches(shown: list[int]) -> str:
    return "".join(f'<font color="{looks.LOOKS[look].colour}">■</font>' for look in shown)
