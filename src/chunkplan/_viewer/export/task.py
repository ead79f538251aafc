"""An export on a thread of its own. It belongs to a window, and outlives layers and widgets."""

from __future__ import annotations

import atexit
import contextlib
import threading
from collections.abc import Callable
from pathlib import Path

from qtpy.QtCore import QObject, QTimer, Signal

from chunkplan._errors import Cancelled, Occupied, describe
from chunkplan._export.values import Outline, Progress
from chunkplan._viewer import notices
from chunkplan._viewer.export.activity import Activity
from chunkplan._viewer.export.order import Order
from chunkplan._viewer.napari_private import Viewer, qt_window, register_task

_TICK_MILLISECONDS = 200
_EXIT_SECONDS = 10

_tasks: list[Task] = []


class Task(QObject):
    ended = Signal()

    def __init__(
        self, order: Order, viewer: Viewer, *, tells_plan: bool = False, is_awaited: bool = False
    ) -> None:
        """If it `is_awaited`, a pause does not stop it, and the caller reports how it ended."""
        super().__init__()
        self.order, self.viewer = order, viewer
        self.outcome: Path | Exception | None = None
        """None until it has ended."""
        self.is_stopping = False
        self._is_awaited, self._export = is_awaited, order.export(is_background=not is_awaited)
        self._untold: Outline | None = None
        self._found: Path | Exception = Cancelled()
        self._activity: Activity | None = None
        self._thread = threading.Thread(
            target=self._work, args=(tells_plan,), name="chunkplan-export", daemon=True
        )
        self._timer = QTimer(self)
        self._timer.timeout.connect(self._tick)
        self._unregister: Callable[[], None] = register_task(
            viewer, f"exporting {notices.plain(order.path.name)}", self._abandon
        )
        qt_window(viewer).destroyed.connect(self._abandon)
        _tasks[:] = [each for each in _tasks if each._thread.is_alive() or each.outcome is None]
        _tasks.append(self)
        self._thread.start()
        self._timer.start(_TICK_MILLISECONDS)

    @property
    def progress(self) -> Progress:
        return self._export.progress

    @property
    def summary(self) -> str:
        """How it ended."""
        name = self.order.path.name
        if isinstance(self.outcome, Cancelled):
            return f"The export to {name} was cancelled."
        if isinstance(self.outcome, Exception):
            return f"Not exported to {name}: {describe(self.outcome)}"
        if self._export.was_done:
            return f"Nothing to do: {self.order.path} is this same export, finished."
        return f"Exported {self.order.path}"

    def cancel(self) -> None:
        self.is_stopping = True
        self._export.cancel()

    def _work(self, tells_plan: bool) -> None:
        try:
            self._found = self._export.run(self._on_outline if tells_plan else None)
        except Exception as error:
            self._found = error

    def _on_outline(self, outline: Outline) -> None:
        self._untold = None if outline.is_done else outline

    def _tick(self) -> None:
        is_over = not self._thread.is_alive()
        if (outline := self._untold) is not None:
            self._untold = None
            _tell_plan(outline)
        if is_over:
            self._end(self._found)
            self._tell()
        elif self._activity is not None:
            self._activity.show(self.progress)
        else:
            self._activity = Activity(self.order.path.name, self.cancel)
            if self.outcome is not None:
                self._activity.close()

    def _tell(self) -> None:
        if self._is_awaited:
            return
        if isinstance(self.outcome, Occupied):
            question = f"{self.order.path.name} exists already.\n{self.outcome}"
            notices.ask(question, "Replace", self._replace)
        elif isinstance(self.outcome, Path | Cancelled):
            notices.show_info(self.summary)
        else:
            notices.show_error(self.summary)

    def _replace(self) -> None:
        Task(self.order.replacing(), self.viewer, tells_plan=True)

    def _end(self, outcome: Path | Exception) -> None:
        self.outcome = outcome
        self._timer.stop()
        self._unregister()
        if self._activity is not None:
            self._activity.close()
        self.ended.emit()

    def _abandon(self) -> None:
        """Its window is closing. The thread ends by itself, with nothing more to say."""
        self.viewer = None
        if self.outcome is None:
            self.cancel()
            # As Python exits, Qt's objects go in any order.
            with contextlib.suppress(RuntimeError):
                self._end(Cancelled("the window was closed before the export had finished"))
        if self in _tasks and not self._thread.is_alive():
            _tasks.remove(self)


def _tell_plan(outline: Outline) -> None:
    """A notice shows its first line until it is unfolded."""
    warnings, takes = outline.warnings, dict(outline.rows).get("Time")
    doing = f"{'Resuming' if outline.is_resumed else 'Exporting'} {outline.path.name}"
    lines = [f"{doing}: {takes}" if takes else doing, *warnings, *map(": ".join, outline.rows)]
    (notices.show_warning if warnings else notices.show_info)("\n".join(lines))


def tasks_in(viewer: Viewer) -> list[Task]:
    """Those under way, and those that have ended since the last one started."""
    return [each for each in _tasks if each.viewer is viewer]


def _stop_all() -> None:
    # A thread inside a write must not outlive Python.
    for each in _tasks:
        each._export.cancel()
    for each in _tasks:
        each._thread.join(_EXIT_SECONDS)


# `atexit` is too late: Python first waits for the writers, which wait for their shards' voxels.
getattr(threading, "_register_atexit", atexit.register)(_stop_all)
