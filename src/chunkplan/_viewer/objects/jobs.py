"""Background work of which only the latest request counts."""

from __future__ import annotations

from collections.abc import Callable
from contextlib import suppress
from typing import Any, Generic, TypeVar

from numpy.typing import NDArray
from qtpy.QtCore import QObject

from chunkplan._errors import Cancelled
from chunkplan._graph.stage import Stage
from chunkplan._grid import Box
from chunkplan._pipeline.backend import Backend, Tier
from chunkplan._viewer.background import in_background

_T = TypeVar("_T")
_POLL_SECONDS = 0.05


class Ticket:
    """What a piece of work and the GUI thread have in common."""

    def __init__(self) -> None:
        self.is_cancelled = False
        self.on_cancel: Callable[[], None] = lambda: None
        self.progress: Callable[[], tuple[str, float]] = lambda: ("", 0.0)
        """The work may set this, to give a line of text and the share that is done."""

    def check(self) -> None:
        if self.is_cancelled:
            raise Cancelled("the work is no longer wanted")

    def cancel(self) -> None:
        self.is_cancelled = True
        self.on_cancel()

    def read(self, backend: Backend, stage: Stage, box: Box) -> NDArray[Any]:
        """Read a box as urgently as the screen does, unless the work is cancelled."""
        self.check()
        request = backend.read(stage, box, tier=Tier.SCREEN)
        try:
            while True:
                with suppress(TimeoutError):
                    return request.result(_POLL_SECONDS)
                self.check()
        finally:
            request.cancel()


class Latest(Generic[_T]):
    """Runs the work that was last asked for, and keeps its result until there is a newer one."""

    def __init__(self, owner: QObject, on_done: Callable[[], None]) -> None:
        self.key: Any = None
        """What was last asked for."""
        self.value: _T | None = None
        self.value_key: Any = None
        self.error: Exception | None = None
        """Why the work for `key` has failed."""
        self.ticket: Ticket | None = None
        """That of the work under way."""
        self._owner = owner
        self._on_done = on_done

    @property
    def current(self) -> _T | None:
        """The result, if it is that of the last request."""
        return self.value if self.value_key == self.key else None

    def want(self, key: object, work: Callable[[Ticket], _T]) -> None:
        """Start the work, unless `key` is that of the last request or of the result."""
        if key == self.key:
            return
        self.stop()
        self.key = key
        if key == self.value_key:
            return
        self.ticket = ticket = Ticket()

        def finish(outcome: _T | Exception) -> None:
            if ticket is not self.ticket:
                return
            self.ticket = None
            if isinstance(outcome, Exception):
                self.error = outcome
            else:
                self.value = outcome
                self.value_key = key
            self._on_done()

        in_background(self._owner, lambda: work(ticket), finish)

    def stop(self) -> None:
        """Forget the last request, and keep the result."""
        if self.ticket is not None:
            self.ticket.cancel()
        self.ticket = None
        self.key = None
        self.error = None

    def expire(self) -> None:
        """Keep the result, but as the answer to no request."""
        if self.value_key is not None and self.key == self.value_key:
            self.stop()
        self.value_key = None

    def clear(self) -> None:
        self.stop()
        self.value = None
        self.value_key = None
