"""The control for a parameter that is another image."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from magicgui import widgets
from pydantic.fields import FieldInfo

from chunkplan._pipeline.derived import name_in
from chunkplan._viewer.named_layers import layer_named
from chunkplan._viewer.napari_private import Layer
from chunkplan._viewer.widgets.editor.fields import Control
from chunkplan._viewer.widgets.editor.pacer import Pace
from chunkplan._viewer.widgets.parts import tip


class Picker(Control):
    """It sends a layer. A value that is none, from a script say, has an entry of its own."""

    # magicgui asks for the choices before there are any.
    _entries: Sequence[tuple[str, Any]] = ()

    def __init__(self, name: str, field: FieldInfo, is_optional: bool) -> None:
        super().__init__(name, field, widgets.ComboBox(choices=self._choices), share=3)
        self._is_optional = is_optional
        self._layers: Sequence[Layer] = []

    def set_layers(self, layers: Sequence[Layer]) -> None:
        self._layers = layers
        with self.widget.changed.blocked():
            self._show()

    def _choices(self, _: object) -> list[tuple[str, int]]:
        return [(title, number) for number, (title, _) in enumerate(self._entries)]

    def _show(self) -> None:
        name = name_in(self.value)
        present = layer_named(name, self._layers) if name else None
        # Choices of one title would merge, so those that are no layer have a blank after them.
        entries: list[tuple[str, Any]] = []
        if self.value is None or self._is_optional:
            entries.append(("none " if self._is_optional else "choose a layer ", None))
        if self.value is not None and present is None:
            entries.append((f"{_title(self.value)} ", self.value))
        at = len(entries) - 1 if present is None else len(entries) + self._layers.index(present)
        self._entries = [*entries, *((layer.name, layer) for layer in self._layers)]
        if [title for title, _ in self._entries] != list(self._titles):
            self.widget.choices = ()
            self.widget.reset_choices()
        self.widget.value = at
        self.widget.native.setToolTip(tip(self._entries[at][0]))

    @property
    def _titles(self) -> list[str]:
        combo = self.widget.native
        return [combo.itemText(number) for number in range(combo.count())]

    def _on_change(self) -> None:
        self._send(self._entries[self.widget.value][1], Pace.NOW)


def _title(value: Any) -> str:
    if (name := name_in(value)) is not None:
        return f"{name} (not a layer)"
    own = value if isinstance(value, str) else getattr(value, "_name", None)
    return str(own or f"<{type(value).__name__}>")
