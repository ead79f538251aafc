"""The Engine tab: the device, the memory budget and prefetch, all remembered."""

from __future__ import annotations

import contextlib
import itertools
from dataclasses import replace
from functools import partial
from typing import Any

from qtpy.QtCore import Signal
from qtpy.QtGui import QShowEvent
from qtpy.QtWidgets import QCheckBox, QLineEdit, QWidget

from chunkplan._devices.cuda_device import cuda_device
from chunkplan._errors import InputError, describe
from chunkplan._pipeline.engine import Engine
from chunkplan._pipeline.memory import memory_limit, parse_bytes
from chunkplan._viewer import preferences
from chunkplan._viewer.background import in_background
from chunkplan._viewer.snapshot import PlanSnapshot
from chunkplan._viewer.widgets.parts import (
    changing_label,
    column_in,
    combo_box,
    error_label,
    plain_label,
    show_message,
)
from chunkplan._wording import size_text

_GAP = 10


class EnginePanel(QWidget):
    reconfigured = Signal(object)
    """With the engine, once a change has been applied to it."""
    prefetch_changed = Signal(bool)

    def __init__(self) -> None:
        super().__init__()
        self._engine: Engine | None = None
        self._changes: list[tuple[Engine, str, Any]] = []
        """Each with its preference's name and value. The first is being applied."""
        self._budget_shown = ""
        self._has_asked_for_gpus = False
        self.device_chooser = combo_box("Automatic takes a GPU that works, and otherwise the CPU")
        self.memory_field = QLineEdit()
        self.prefetch_box = QCheckBox("Prefetch")
        self.device = changing_label(wraps=True)
        self.usage = changing_label(wraps=True)
        self.device_error = error_label()
        self.notices = error_label()
        self.memory_error = error_label()
        self.file_error = error_label()
        self._lay_out()

        self.device_chooser.activated.connect(self._on_device_chosen)
        self.memory_field.editingFinished.connect(self._on_memory_entered)
        self.prefetch_box.clicked.connect(self._on_prefetch_clicked)
        self.prefetch_box.setChecked(preferences.remembered().prefetch)

    @property
    def is_applying(self) -> bool:
        return bool(self._changes)

    def set_engine(self, engine: Engine) -> None:
        if engine is not self._engine:
            self._engine = engine
            for label in (self.device_error, self.memory_error, self.usage):
                show_message(label, "")
            self.device_chooser.setEnabled(True)
            self.memory_field.setEnabled(True)
            self.memory_field.setModified(False)
            self._watch(engine)
        self._show_engine()

    def set_snapshot(self, snapshot: PlanSnapshot | None) -> None:
        usage = ""
        if snapshot is not None:
            usage = f"Held now: {size_text(snapshot.engine.held_bytes)}"
            if snapshot.engine.device_bytes:
                usage += f"; on the GPU: {size_text(snapshot.engine.device_bytes)}"
        show_message(self.usage, usage)
        self._show_engine()

    def showEvent(self, event: QShowEvent | None) -> None:
        self._show_engine()
        if not self._has_asked_for_gpus:
            self._has_asked_for_gpus = True
            in_background(self, _gpus, self._list_gpus)

    def _lay_out(self) -> None:
        chooser = self.device_chooser
        chooser.addItem("Automatic", "auto")
        chooser.addItem("CPU", "cpu")
        chooser.setEnabled(False)
        self.memory_field.setPlaceholderText("such as 8 GB")
        self.memory_field.setToolTip("Type a size such as 8 GB or 500 MB, and press Enter")
        self.memory_field.setEnabled(False)
        self.usage.hide()
        note = partial(changing_label, wraps=True)
        sections: list[list[QWidget]] = [
            [
                plain_label("Device", bold=True),
                chooser,
                self.device_error,
                self.device,
                self.notices,
            ],
            [
                plain_label("Memory budget", bold=True),
                self.memory_field,
                self.memory_error,
                note(f"napari can use {size_text(memory_limit().bytes)} of RAM in all."),
                self.usage,
            ],
            [self.prefetch_box, note("Compute just beyond the view, so that panning is quicker.")],
            [note("These settings are remembered for next time."), self.file_error],
        ]
        column = column_in(self, spacing=3)
        for section in sections:
            for widget in section:
                column.addWidget(widget)
            column.addSpacing(_GAP)
        column.addStretch()

    def _list_gpus(self, gpus: dict[str, str]) -> None:
        for name, model in gpus.items():
            self.device_chooser.setItemText(self._item_for(name), f"{_gpu_title(name)}: {model}")

    def _item_for(self, device: str) -> int:
        """A GPU may be in use before the GPUs have been listed."""
        device = "cuda:0" if device == "cuda" else device
        if self.device_chooser.findData(device) < 0:
            self.device_chooser.addItem(_gpu_title(device), device)
        return self.device_chooser.findData(device)

    def _watch(self, engine: Engine) -> None:
        """No snapshot announces that an engine at rest has settled on its device."""
        was_changing = preferences.is_taking_preferences(engine)

        def wait() -> None:
            preferences.wait_for_preferences(engine)
            engine.backend.resources.device.wait()

        def on_settled(_: object) -> None:
            self._show_engine()
            if was_changing:
                self.reconfigured.emit(engine)

        if was_changing or not engine.backend.resources.device.is_settled:
            in_background(self, wait, on_settled)

    def _show_engine(self) -> None:
        if (engine := self._engine) is None:
            return
        choice = engine.backend.resources.device
        budget = engine.backend.resources.budget_bytes
        coming = {name for each, name, _ in self._changes if each is engine}
        is_switching = "device" in coming or preferences.is_taking_preferences(engine)
        self.device.setText("Switching…" if is_switching else f"In use: {choice.summary}")
        show_message(self.notices, "\n".join(choice.notices))
        if "device" not in coming and not self._is_choosing():
            self.device_chooser.setCurrentIndex(
                self._item_for(engine.backend.settings.wanted_device)
            )
        # What is being typed stays, and so does what was refused.
        if "memory" not in coming and not self.memory_field.isModified():
            self._budget_shown = _budget_text(budget)
            if self.memory_field.text() != self._budget_shown:
                self.memory_field.setText(self._budget_shown)

    def _is_choosing(self) -> bool:
        popup = self.device_chooser.view()
        return popup is not None and popup.isVisible()

    def _on_device_chosen(self, index: int) -> None:
        self._change("device", self.device_chooser.itemData(index))

    def _on_memory_entered(self) -> None:
        if not self.memory_field.isModified():
            return
        try:
            budget = _parse_budget(self.memory_field.text())
        except InputError as error:
            show_message(self.memory_error, f"{error} The budget stays at {self._budget_shown}.")
        else:
            self.memory_field.setModified(False)
            self._change("memory", budget)

    def _on_prefetch_clicked(self, is_checked: bool) -> None:
        self._remember("prefetch", is_checked)
        self.prefetch_changed.emit(is_checked)

    def _change(self, name: str, value: Any) -> None:
        if self._engine is not None:
            self._changes.append((self._engine, name, value))
            self._show_engine()
            if len(self._changes) == 1:
                self._apply_next()

    def _apply_next(self) -> None:
        in_background(self, partial(_configure, *self._changes[0]), self._on_applied)

    def _on_applied(self, error: Exception | None) -> None:
        engine, name, value = self._changes.pop(0)
        if self._changes:
            self._apply_next()
        label = self.device_error if name == "device" else self.memory_error
        show_message(label, "" if error is None else f"Not changed: {describe(error)}")
        self._show_engine()
        if error is None:
            self._remember(name, value)
            self._watch(engine)
            self.reconfigured.emit(engine)

    def _remember(self, name: str, value: Any) -> None:
        problem = preferences.remember(replace(preferences.remembered(), **{name: value}))
        show_message(
            self.file_error, f"This change lasts until you quit: {problem}" * bool(problem)
        )


def _configure(engine: Engine, name: str, value: Any) -> None:
    # Or a remembered GPU that is slow to start would undo the user's choice.
    preferences.wait_for_preferences(engine)
    engine.backend.configure(**{name: value})


def _gpus() -> dict[str, str]:
    """Models by device name. It imports CuPy, which takes seconds."""
    found = {}
    with contextlib.suppress(Exception, SystemExit):
        for gpu in map(cuda_device, itertools.count()):
            found[gpu.name] = gpu.model
    return found


def _gpu_title(device: str) -> str:
    return f"GPU {device.removeprefix('cuda:')}"


def _parse_budget(text: str) -> int:
    least = preferences.MIN_BYTES
    most = preferences.MAX_BYTES
    with contextlib.suppress(InputError):
        if least <= (budget := parse_bytes(text)) <= most:
            return budget
    span = f"from {size_text(least)} to {size_text(most)}"
    raise InputError(f"Type a size {span} with its unit, such as 8 GB.")


def _budget_text(budget: int) -> str:
    """With more digits than `size_text`, so that what was typed comes back."""
    unit, size = ("GB", 1e9) if budget >= 1e9 else ("MB", 1e6)
    return f"{budget / size:.3f}".rstrip("0").rstrip(".") + f" {unit}"
