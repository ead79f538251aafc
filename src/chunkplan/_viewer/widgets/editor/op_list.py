"""The cards of the steps. An edit updates them, and builds none again."""

from __future__ import annotations

import functools
import itertools
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from typing import Any

from napari.layers import Layer as AnyLayer
from qtpy.QtCore import Qt
from qtpy.QtWidgets import QApplication, QLayout, QWidget

from chunkplan._errors import ChunkplanError
from chunkplan._pipeline.op_text import parse_value
from chunkplan._viewer.named_layers import url_of
from chunkplan._viewer.napari_private import Layer
from chunkplan._viewer.widgets.editor.card import OpCard, Standing
from chunkplan._viewer.widgets.editor.draft import Step, ops_of
from chunkplan._viewer.widgets.editor.finder import Finder
from chunkplan._viewer.widgets.editor.number import Number
from chunkplan._viewer.widgets.editor.pacer import Pace
from chunkplan._viewer.widgets.editor.scales import Amount
from chunkplan._viewer.widgets.editor.traits import Traits
from chunkplan._viewer.widgets.editor.tuner import Tuner
from chunkplan._viewer.widgets.parts import column_in


class OpList(QWidget):
    def __init__(self, tuner: Tuner, finder: Finder) -> None:
        super().__init__()
        self._tuner, self._finder = tuner, finder
        self.cards: list[OpCard] = []
        self._layers: Sequence[Layer] = []
        self._column = column_in(self, spacing=4)
        tuner.changed.connect(self._show_steps)
        finder.changed.connect(self._show_steps)
        application: Any = QApplication.instance()
        application.focusChanged.connect(self._on_focus)

    def set_layers(self, layers: Sequence[Layer]) -> None:
        self._layers = layers
        for card in self.cards:
            card.set_layers(layers)

    def _show_steps(self) -> None:
        tuner, steps = self._tuner, self._tuner.draft.steps
        known = {card.step.key: card for card in self.cards}
        cards = [known.pop(s.key) if s.key in known else self._new_card(s) for s in steps]
        for card in known.values():
            if card.isAncestorOf(QApplication.focusWidget()) and (tab := self.parentWidget()):
                tab.setFocus()
            self._column.removeWidget(card)
            card.hide()
            card.deleteLater()
        for number, card in enumerate(cards):
            if self._column.indexOf(card) != number:
                self._column.removeWidget(card)
                self._column.insertWidget(number, card)
                card.show()
        if cards != self.cards:
            self.cards = cards
            _chain_tab_stops(self.parentWidget())
        view, active = tuner.outlet.view, tuner.session.active
        info = view._pipeline._root.info() if view else None
        for number, (card, step) in enumerate(zip(cards, steps, strict=True), 1):
            fault = tuner.fault[1] if tuner.fault and tuner.fault[0] is step.key else None
            standing = Standing(
                number=number,
                is_last=number == len(steps),
                is_viewed=step.key is tuner.session.viewed,
                is_on_screen=step in active,
                is_finding=self._finder.is_finding(step),
                problem=step.problem or fault,
                complaint=tuner.complaint_about(step),
                info=info,
                span=self._finder.spans.get(step.key),
            )
            card.show_step(step, standing)

    def _new_card(self, step: Step) -> OpCard:
        card, tuner = OpCard(step), self._tuner
        card.set_layers(self._layers)
        actions: list[tuple[Any, Callable[[Step], object]]] = [
            (card.remove_button.clicked, tuner.remove),
            (card.up_button.clicked, lambda s: tuner.commit(tuner.draft.moving(s, -1))),
            (card.down_button.clicked, lambda s: tuner.commit(tuner.draft.moving(s, 1))),
            (card.enable_box.clicked, self._toggle),
            (card.view_button.clicked, self._view_after),
            (card.auto_button.clicked, self._find_values),
            (card.percentiles.returnPressed, self._find_values),
            (card.approached, self._finder.find_span),
        ]
        for signal, action in actions:
            signal.connect(functools.partial(self._act, action, step.key, 0))
        for control in card.controls.values():
            control.edited.connect(functools.partial(self._act, self._set_value, step.key, 3))
            control.finished.connect(tuner.end_gesture)
            if isinstance(control, Number):
                switch = functools.partial(self._act, self._switch_unit, step.key, 1)
                control.unit_switched.connect(switch)
        return card

    def _act(self, action: Callable[..., object], key: object, count: int, *sent: Any) -> None:
        """On the step as it is now, with the first `count` things that the signal sent."""
        if (step := self._tuner.draft.find(key)) is not None:
            action(step, *sent[:count])

    def _toggle(self, step: Step) -> None:
        tuner = self._tuner
        tuner.commit(tuner.draft.replacing(replace(step, is_enabled=not step.is_enabled)))

    def _view_after(self, step: Step) -> None:
        self._tuner.view_after(None if step.key is self._tuner.session.viewed else step)

    def _find_values(self, step: Step) -> None:
        card = next(card for card in self.cards if card.step.key is step.key)
        self._finder.find_values(step, parse_value(card.percentiles.text().replace("%", "")))

    def _set_value(self, step: Step, name: str, value: Any, pace: Pace) -> None:
        outlet = self._tuner.outlet
        try:
            if isinstance(value, AnyLayer):
                value = url_of(value, outlet.viewer, outlet.engine)
        except ChunkplanError as error:
            self._tuner.complain(step, str(error))
        else:
            self._tuner.set_value(step, name, value, pace)

    def _switch_unit(self, step: Step, name: str) -> None:
        tuner, value = self._tuner, step.values[name]
        ops, amount = ops_of(tuner.session.before(step)), Amount.of(value)
        if ops is None or amount is None:
            return
        try:
            # An earlier step may have made the voxels larger.
            info = tuner.outlet.pipeline_with(ops).info()
            value = amount.converted(info, Traits.of(step.cls, name, value))
        except ChunkplanError as error:
            tuner.complain(step, str(error))
        else:
            tuner.set_value(step, name, value, Pace.NOW)

    def _on_focus(self, _: QWidget | None, focused: QWidget | None) -> None:
        for card in self.cards:
            if card.isAncestorOf(focused):
                card.approached.emit()


def _chain_tab_stops(tab: QWidget | None) -> None:
    """Tab goes from top to bottom, not in the order that the cards were made."""
    stops = [
        each
        for each in _in_order(tab.layout() if tab else None)
        if each.focusPolicy() & Qt.FocusPolicy.TabFocus
    ]
    for first, second in itertools.pairwise(stops):
        QWidget.setTabOrder(first, second)


def _in_order(layout: QLayout | None) -> Iterator[QWidget]:
    for item in filter(None, map(layout.itemAt, range(layout.count()))) if layout else ():
        if (widget := item.widget()) is not None:
            yield widget
        yield from _in_order(widget.layout() if widget else item.layout())
