"""The control for a parameter that is another image."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

from magicgui import widgets
from pydantic.fields import FieldInfo
from qtpy.QtWidgets import QComboBox

from chunkplan._pipeline.derived import name_in
from chunkplan._viewer.named_layers import layer_named
from chunkplan._viewer.napari_private import Layer


@dataclass
class Images:
    """What a picker offers."""

    layers: Sequence[Layer]
    url_of: Callable[[Layer], str]


class Picker:
    """The first entry stands for the op's present value, which may have come from a script."""

    def __init__(self, name: str, field: FieldInfo, value: Any, images: Images) -> None:
        self._value, self._images = value, images
        self._listed: list[Layer] = []
        self._picked: Layer | None = None
        self.widget = widgets.ComboBox(name=name, choices=self._choices, tooltip=field.description)
        policy = QComboBox.SizeAdjustPolicy.AdjustToMinimumContentsLengthWithIcon
        self.widget.native.setSizeAdjustPolicy(policy)
        self.widget.changed.connect(self._on_pick)

    @property
    def value(self) -> Any:
        if self._picked is not None:
            self._value, self._picked = self._images.url_of(self._picked), None
        return self._value

    def relist(self) -> None:
        with self.widget.changed.blocked():
            self.widget.choices = ()
            self.widget.reset_choices()
            self.widget.value = 0

    def _choices(self, _: object) -> list[tuple[str, int]]:
        self._listed = list(self._images.layers)
        # Choices of one title would merge, so the present value has a blank after it.
        return [(f"{self._title} ", 0), *((e.name, i) for i, e in enumerate(self._listed, 1))]

    def _on_pick(self, number: int) -> None:
        if number:
            self._picked = self._listed[number - 1]
            self.relist()

    @property
    def _title(self) -> str:
        value, name = self._value, name_in(self._value)
        if layer := self._picked or (name and layer_named(name, self._listed)):
            return str(layer.name)
        if value is None:
            return "choose a layer"
        if name is not None:
            return f"{name} (not a layer)"
        own = value if isinstance(value, str) else getattr(value, "_name", None)
        return str(own or f"<{type(value).__name__}>")
