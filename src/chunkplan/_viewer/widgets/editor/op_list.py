"""The list of ops, with a control for each parameter."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

from magicgui.widgets import Container
from qtpy.QtCore import Qt, QTimer, Signal
from qtpy.QtWidgets import QComboBox, QHBoxLayout, QPushButton, QVBoxLayout, QWidget

from chunkplan._errors import ChunkplanError
from chunkplan._graph.op import Op
from chunkplan._pipeline.catalogue import all_ops
from chunkplan._pipeline.op_text import is_path
from chunkplan._viewer.napari_private import Layer
from chunkplan._viewer.widgets.editor.fields import Control, starting_value
from chunkplan._viewer.widgets.editor.picker import Images, Picker
from chunkplan._viewer.widgets.parts import Card, error_label, plain_label, show_message

# Long enough to skip most half-typed numbers, short enough to feel live.
_EDIT_MILLISECONDS = 120


class OpCard(Card):
    edited = Signal()
    removed = Signal(object)

    def __init__(
        self, cls: type[Op], values: dict[str, Any], images: Images, op: Op | None = None
    ) -> None:
        super().__init__()
        self._cls, self._op = cls, op
        self.controls: dict[str, Control | Picker] = {
            name: Picker(name, field, values[name], images)
            if name in cls._inputs
            else Control(name, field, values[name])
            for name, field in cls.model_fields.items()
        }
        self.remove_button = QPushButton("Remove")
        self.remove_button.clicked.connect(self._on_remove)
        self.error = error_label()
        self._form = Container(widgets=[control.widget for control in self.controls.values()])
        self._form.margins = (0, 0, 0, 0)
        self._form.native.setObjectName("bare")
        self._form.changed.connect(self._on_change)
        title = QHBoxLayout()
        title.addWidget(plain_label(_name(cls), bold=True), stretch=1)
        title.addWidget(self.remove_button)
        self.body.addLayout(title)
        self.body.addWidget(self._form.native)
        self.body.addWidget(self.error)

    def op(self) -> Op | None:
        """The op as edited; None, with the reason on show, if a value is not valid."""
        if self._op is None:
            try:
                values = {name: each.value for name, each in self.controls.items()}
                # An empty path is better called missing than invalid.
                given = {
                    k: v for k, v in values.items() if v is not None or not is_path(self._cls, k)
                }
                self._op = self._cls(**given)
            except ChunkplanError as error:
                show_message(self.error, str(error))
                return None
        show_message(self.error, "")
        return self._op

    def _on_remove(self) -> None:
        self.removed.emit(self)

    def _on_change(self) -> None:
        self._op = None
        self.edited.emit()


class OpList(QWidget):
    changed = Signal()

    def __init__(self, url_of: Callable[[Layer], str]) -> None:
        """`url_of` makes a layer the further input of an op."""
        super().__init__()
        self._images = Images([], url_of)
        self.cards: list[OpCard] = []
        self.chooser = QComboBox()
        self.add_button = QPushButton("Add op")
        self.add_button.clicked.connect(self._add_chosen)
        for cls in all_ops().values():
            self._offer(cls)
        self._pause = QTimer(self)
        self._pause.setSingleShot(True)
        self._pause.setInterval(_EDIT_MILLISECONDS)
        self._pause.timeout.connect(self.changed)
        adding = QHBoxLayout()
        adding.addWidget(self.chooser, stretch=1)
        adding.addWidget(self.add_button)
        self._column = QVBoxLayout(self)
        self._column.setContentsMargins(0, 0, 0, 0)
        self._column.setSpacing(4)
        self._column.addLayout(adding)

    def ops(self) -> list[Op] | None:
        """None while a value is not valid."""
        ops = [op for card in self.cards if (op := card.op()) is not None]
        return ops if len(ops) == len(self.cards) else None

    def set_ops(self, ops: Sequence[Op]) -> None:
        self._pause.stop()
        for card in list(self.cards):
            self._discard(card)
        for op in ops:
            self._offer(type(op))
            self._append(OpCard(type(op), dict(op), self._images, op))

    def set_layers(self, layers: Sequence[Layer]) -> None:
        self._images.layers = layers
        for card in self.cards:
            for control in card.controls.values():
                if isinstance(control, Picker):
                    control.relist()

    def _offer(self, cls: type[Op]) -> None:
        if all(self.chooser.itemData(i) is not cls for i in range(self.chooser.count())):
            self.chooser.addItem(_name(cls), cls)
            summary = (cls.__doc__ or "").strip().partition("\n")[0]
            self.chooser.setItemData(self.chooser.count() - 1, summary, Qt.ItemDataRole.ToolTipRole)

    def _add_chosen(self) -> None:
        cls = self.chooser.currentData()
        values = {name: starting_value(field) for name, field in cls.model_fields.items()}
        self._append(OpCard(cls, values, self._images))
        self.changed.emit()

    def _append(self, card: OpCard) -> None:
        card.edited.connect(self._on_edit)
        card.removed.connect(self._on_remove)
        self._column.insertWidget(len(self.cards), card)
        self.cards.append(card)

    def _on_edit(self) -> None:
        # Not restarted by each edit, so that a held arrow key shows results as it goes.
        if not self._pause.isActive():
            self._pause.start()

    def _on_remove(self, card: OpCard) -> None:
        self._discard(card)
        self.changed.emit()

    def _discard(self, card: OpCard) -> None:
        self.cards.remove(card)
        card.hide()
        card.deleteLater()


def _name(cls: type[Op]) -> str:
    return str(getattr(cls, "name", cls.__name__))
