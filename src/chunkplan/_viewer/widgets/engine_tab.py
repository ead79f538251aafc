"""The Engine tab: the device, the memory budget and prefetch, all remembered as preferences."""

from __future__ import annotations

import contextlib
import itertools
from dataclasses import replace
from functools import partial
from typing import Any

from qtpy.QtWidgets import QCheckBox, QLineEdit

from chunkplan._devices.cuda_device import cuda_device
from chunkplan._errors import InputError, describe
from chunkplan._pipeline.engine import Engine
from chunkplan._pipeline.memory import memory_limit, parse_bytes
from chunkplan._viewer import preferences
from chunkplan._viewer.background import in_background
from chunkplan._viewer.view import every_view
from chunkplan._viewer.widgets.parts import (
    Tab,
    add,
    changing_label,
    column_in,
    combo_box,
    error_label,
    plain_label,
    recompute,
    show_message,
)
from chunkplan._wording import size_text

_GAP_PIXELS = 10


class EngineTab(Tab):
    title = "Engine"

    def __init__(self) -> None:
        super().__init__()
        self._last_engine: Engine | None = None
        self.changes: list[tuple[Engine, str, Any]] = []
        """Preferences to apply, in order, by name and value. The first is being applied."""
        self.device_chooser = combo_box("Automatic takes a GPU that works, and otherwise the CPU")
        self.device_chooser.addItem("Automatic", "auto")
        self.device_chooser.addItem("CPU", "cpu")
        self.device_chooser.activated.connect(self._on_device_chosen)
        self.device_error = error_label()
        self.device = changing_label(wraps=True)
        self.notices = error_label()
        self.memory_field = QLineEdit()
        self.memory_field.setPlaceholderText("such as 8 GB")
        self.memory_field.setToolTip("Type a size such as 8 GB or 500 MB, and press Enter")
        self.memory_field.editingFinished.connect(self._on_memory_entered)
        self.memory_error = error_label()
        self.usage = changing_label(wraps=True)
        self.prefetch_box = QCheckBox("Prefetch")
        self.prefetch_box.setChecked(preferences.remembered().prefetch)
        self.prefetch_box.clicked.connect(self._on_prefetch_clicked)
        self.file_error = error_label()

        note = partial(changing_label, wraps=True)
        column = column_in(self, spacing=3)
        add(column, plain_label("Device", bold=True), self.device_chooser, self.device_error)
        add(column, self.device, self.notices)
        column.addSpacing(_GAP_PIXELS)
        add(column, plain_label("Memory budget", bold=True), self.memory_field, self.memory_error)
        ram = size_text(memory_limit().bytes)
        add(column, note(f"napari can use {ram} of RAM in all."), self.usage)
        column.addSpacing(_GAP_PIXELS)
        add(column, self.prefetch_box)
        add(column, note("Compute just beyond the view, so that panning is quicker."))
        column.addSpacing(_GAP_PIXELS)
        add(column, note("These settings are remembered for next time."), self.file_error)
        column.addStretch()

    def refresh(self) -> None:
        if not self.isVisible():
            return
        state = self.state
        if self._last_engine is None:
            in_background(self, _find_gpus, self._list_gpus)
        if state.engine is not self._last_engine:
            self._last_engine = state.engine
            show_message(self.device_error, "")
            show_message(self.memory_error, "")
            self.memory_field.setModified(False)
            self._wait_for_device(state.engine)
        usage = ""
        if state.snapshot is not None:
            usage = f"Held now: {size_text(state.snapshot.engine.held_bytes)}"
            if gpu_bytes := state.snapshot.engine.device_bytes:
                usage += f"; on the GPU: {size_text(gpu_bytes)}"
        show_message(self.usage, usage)
        self._show_settings()

    def _show_settings(self) -> None:
        engine = self.state.engine
        device = engine.backend.resources.device
        settings = engine.backend.settings
        pending = {name for each, name, _ in self.changes if each is engine}
        is_switching = "device" in pending or preferences.is_taking_preferences(engine)
        self.device.setText("Switching…" if is_switching else f"In use: {device.summary}")
        show_message(self.notices, "\n".join(device.notices))
        popup = self.device_chooser.view()
        if "device" not in pending and not (popup and popup.isVisible()):
            self.device_chooser.setCurrentIndex(self._item_for(settings.wanted_device))
        # What is being typed stays, and so does what was refused.
        is_typed = "memory" in pending or self.memory_field.isModified()
        budget = _budget_text(settings.budget_bytes)
        if not is_typed and self.memory_field.text() != budget:
            self.memory_field.setText(budget)

    def _list_gpus(self, models: dict[str, str]) -> None:
        for name, model in models.items():
            self.device_chooser.setItemText(self._item_for(name), f"{_gpu_title(name)}: {model}")

    def _item_for(self, device: str) -> int:
        device = "cuda:0" if device == "cuda" else device
        # A GPU may be in use before the GPUs have been listed.
        if self.device_chooser.findData(device) < 0:
            self.device_chooser.addItem(_gpu_title(device), device)
        return self.device_chooser.findData(device)

    def _wait_for_device(self, engine: Engine) -> None:
        """Refresh once an engine has settled on its device, which no snapshot tells of at rest."""
        was_changing = preferences.is_taking_preferences(engine)

        def wait() -> None:
            preferences.wait_for_preferences(engine)
            engine.backend.resources.device.wait()

        def on_settled(_: object) -> None:
            self._show_settings()
            if was_changing:
                recompute(engine)

        if was_changing or not engine.backend.resources.device.is_settled:
            in_background(self, wait, on_settled)

    def _on_device_chosen(self, index: int) -> None:
        self._change("device", self.device_chooser.itemData(index))

    def _on_memory_entered(self) -> None:
        if not self.memory_field.isModified():
            return
        with contextlib.suppress(InputError):
            budget_bytes = parse_bytes(self.memory_field.text())
            if preferences.MIN_BYTES <= budget_bytes <= preferences.MAX_BYTES:
                self.memory_field.setModified(False)
                self._change("memory", budget_bytes)
                return
        show_message(
            self.memory_error,
            f"Type a size from {size_text(preferences.MIN_BYTES)} to "
            f"{size_text(preferences.MAX_BYTES)} with its unit, such as 8 GB. "
            f"The budget stays at {_budget_text(self.state.engine.backend.settings.budget_bytes)}.",
        )

    def _on_prefetch_clicked(self, is_checked: bool) -> None:
        self._remember("prefetch", is_checked)
        for view in every_view():
            view.set_prefetching(is_checked)

    def _change(self, name: str, value: Any) -> None:
        self.changes.append((self.state.engine, name, value))
        self._show_settings()
        if len(self.changes) == 1:
            self._apply_first()

    def _apply_first(self) -> None:
        engine, name, value = self.changes[0]

        def configure() -> None:
            # Or a remembered GPU that is slow to start would undo the user's choice.
            preferences.wait_for_preferences(engine)
            engine.backend.configure(**{name: value})

        in_background(self, configure, self._on_applied)

    def _on_applied(self, error: Exception | None) -> None:
        engine, name, value = self.changes.pop(0)
        if self.changes:
            self._apply_first()
        label = self.device_error if name == "device" else self.memory_error
        show_message(label, "" if error is None else f"Not changed: {describe(error)}")
        self._show_settings()
        if error is None:
            self._remember(name, value)
            self._wait_for_device(engine)
            recompute(engine)

    def _remember(self, name: str, value: Any) -> None:
        problem = preferences.remember(replace(preferences.remembered(), **{name: value}))
        message = f"This change lasts until you quit: {problem}"
        show_message(self.file_error, message if problem else "")


def _find_gpus() -> dict[str, str]:
    """Return the GPUs' models by device name. It imports CuPy, which takes seconds."""
    models = {}
    with contextlib.suppress(Exception, SystemExit):
        for gpu in map(cuda_device, itertools.count()):
            models[gpu.name] = gpu.model
    return models


def _gpu_title(device: str) -> str:
    return f"GPU {device.removeprefix('cuda:')}"


def _budget_text(budget_bytes: int) -> str:
    """Return a size with more digits than `size_text`, so that what was typed comes back."""
    unit, size = ("GB", 1e9) if budget_bytes >= 1e9 else ("MB", 1e6)
    return f"{budget_bytes / size:.3f}".rstrip("0").rstrip(".") + f" {unit}"
