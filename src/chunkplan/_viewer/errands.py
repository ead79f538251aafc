"""A thread for what the GUI thread must not wait for, such as the scheduler's lock."""

from __future__ import annotations

import contextlib
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor


class Errands:
    """They run one at a time, in order."""

    def __init__(self, name: str, on_error: Callable[[BaseException], None] | None = None) -> None:
        self._thread, self._on_error = ThreadPoolExecutor(1, name), on_error

    def run(self, errand: Callable[[], None]) -> None:
        """It is dropped after `close`, and once Python is exiting, which a window may outlast."""
        with contextlib.suppress(RuntimeError):
            self._thread.submit(errand).add_done_callback(self._report)

    def close(self) -> None:
        """Those that are waiting still run."""
        self._on_error = None
        self._thread.shutdown(wait=False)

    def _report(self, errand: Future[None]) -> None:
        if (error := errand.exception()) is not None and (on_error := self._on_error) is not None:
            on_error(error)
