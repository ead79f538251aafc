"""Measures the inputs of steps in the background."""

from __future__ import annotations

import functools
import threading
from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass, field
from typing import Any

from qtpy.QtCore import QObject, QTimer

from chunkplan._graph.op import Op
from chunkplan._grid.info import channel_count
from chunkplan._viewer.survey import Read
from chunkplan._viewer.view import View
from chunkplan._viewer.widgets.background import in_background
from chunkplan._viewer.widgets.editor.auto import on_screen, read_values
from chunkplan._viewer.widgets.editor.draft import are_same
from chunkplan.ops._statistics import Values, with_channels

_POLL_MILLISECONDS = 30


@dataclass(eq=False)
class Reading:
    view: View
    ops: Sequence[Op]
    """They make the input."""
    compute: Callable[[Values], Any]
    on_done: Callable[[Any], None]
    """It gets the result or the exception, on the GUI thread."""
    is_urgent: bool = False
    """Otherwise it waits until the view is done, and so takes nothing from the picture."""
    is_repeatable: bool = False
    """Of the same voxels, it gives the same result."""
    sets_values: bool = False
    """It then needs hidden channels too, and a level that hides no detail."""
    has_started: bool = False
    is_unwanted: threading.Event = field(default_factory=threading.Event)


class Meter(QObject):
    """A reading replaces the one of its name that has not finished."""

    def __init__(self, parent: QObject) -> None:
        super().__init__(parent)
        self.readings: dict[Hashable, Reading] = {}
        self._last: dict[Hashable, tuple[object, Any]] = {}
        """Where each name was last read, and its result."""
        self._poll = QTimer(self)
        self._poll.setInterval(_POLL_MILLISECONDS)
        self._poll.timeout.connect(self._start_those_due)

    def ask(self, name: Hashable, reading: Reading) -> None:
        self.cancel(name)
        self.readings[name] = reading
        self._poll.start()

    def cancel(self, name: Hashable) -> None:
        if (reading := self.readings.pop(name, None)) is not None:
            reading.is_unwanted.set()

    def clear(self) -> None:
        for name in list(self.readings):
            self.cancel(name)
        self._last = {}

    def _start_those_due(self) -> None:
        for name, reading in list(self.readings.items()):
            # In a pause the view may never be done.
            is_paused = reading.view.pipeline.engine._driver.is_paused
            if not reading.has_started and is_paused and reading.is_repeatable:
                self.cancel(name)
            elif not reading.has_started and (reading.is_urgent or is_paused or reading.view.done):
                reading.has_started = True
                last = self._last.get(name) if reading.is_repeatable else None
                finish = functools.partial(self._finish, name, reading)
                in_background(self, functools.partial(_read, reading, last), finish)
        if all(reading.has_started for reading in self.readings.values()):
            self._poll.stop()

    def _finish(self, name: Hashable, reading: Reading, outcome: Any) -> None:
        if self.readings.get(name) is reading:
            del self.readings[name]
            if not isinstance(outcome, Exception):
                self._last[name], outcome = outcome, outcome[1]
            reading.on_done(outcome)


def _read(reading: Reading, last: tuple[object, Any] | None) -> tuple[object, Any]:
    pipeline = reading.view.pipeline
    if not are_same(pipeline.ops, reading.ops):
        pipeline = pipeline._with_ops(reading.ops)
    pipeline = pipeline._frozen()
    read = Read.on([each.screen for each in reading.view._panes.shown])
    level, box = on_screen(pipeline, read.solid.plan() if read else None)
    if reading.sets_values:
        info = pipeline.info(level)
        box = with_channels(box, info, 0, channel_count(info))
    place = (pipeline._node.lineage, level, box)
    if last is not None and last[0] == place:
        return last
    # A slider's span costs no finer level than the view itself does.
    shown = reading.view.pipeline._node
    is_direct = level < shown.num_levels and shown.true_level(level) == level
    any_level = is_direct and not reading.sets_values
    values = read_values(pipeline, level, box, reading.is_unwanted, any_level=any_level)
    return place, reading.compute(values)
