"""A read under way, which collects its regions as they arrive, and the passes that it waits for."""

from __future__ import annotations

import contextvars
import math
import queue
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import suppress
from typing import Any, Protocol, TypeAlias

import numpy as np
from numpy.typing import NDArray

from chunkplan._errors import Cancelled, ChunkError, InputError
from chunkplan._graph.geometry import check_pass
from chunkplan._graph.op import cancel_check
from chunkplan._graph.stage import Stage
from chunkplan._graph.summary import pass_work
from chunkplan._grid import Box
from chunkplan._grid.box import intersect, slices_within
from chunkplan._pipeline.memory import memory_limit
from chunkplan._public import Public
from chunkplan._schedule.claims import Backlog, Claim, Outcome, Tier
from chunkplan._schedule.driver import Driver, NestedRead

# A read finishes its good chunks, so that a retry has only the bad ones to compute.
# Past this many bad ones it gives up.
_MAX_FAILED_CHUNKS = 256
# Waking the thread that waits for a read costs more than copying a smaller chunk.
_MIN_HANDED_BYTES = 2**20
# A Ctrl-C that comes just before a wait, or to another thread, does not end that wait.
_POLL_SECONDS = 0.2
# A call that waits for this thread is found only between waits, so the first are short.
_FIRST_POLL_SECONDS = 0.01
_PASS_POLL_SECONDS = 0.05
# Finding the limit reads several files, which a small read would notice.
_MAX_UNCHECKED_BYTES = 2**27

Check: TypeAlias = Callable[[], None]
"""A function that raises once some work is no longer wanted."""


class Request(Public):
    """What `Pipeline.request` returns. Any thread may use it."""

    __all__ = ("cancel", "done", "result")

    def __init__(
        self,
        driver: Driver,
        stage: Stage,
        backlog: Backlog,
        collector: Collector,
        tier: Tier = Tier.READ,
        **options: Any,
    ) -> None:
        self._driver = driver
        self._collector = collector
        self._lock = threading.Lock()
        self._ended = threading.Event()
        self._error: BaseException | None = None
        self._failures: list[BaseException] = []
        self._handed: queue.SimpleQueue[tuple[Box, Outcome] | None] = queue.SimpleQueue()
        """Regions for the thread in `wait` to copy. None tells it that the read has ended."""
        self._is_waiter_free = False
        """True only while `_handed` is empty, so at most one region waits outside the cache."""
        self._missing_chunks = backlog.total
        claim = Claim(stage, backlog, tier, self, **options)
        self._claim: Claim | None = claim
        self._nesting = NestedRead(driver, claim)
        try:
            driver.replace([], [claim])
        except BaseException:
            self._nesting.end()
            raise
        if not backlog.total:
            self._end(None)

    def result(self, timeout: float | None = None) -> NDArray[Any]:
        """Wait for the array.

        Raises
        ------
        TimeoutError
            After `timeout` seconds. The request carries on.
        Cancelled
            If it was cancelled.
        ChunkplanError
            If a chunk failed.
        """
        deadline = time.monotonic() + (math.inf if timeout is None else timeout)
        polls = _polls()
        while not self.done():
            has_ended = self._ended.wait(min(deadline - time.monotonic(), next(polls)))
            if not has_ended and time.monotonic() >= deadline:
                raise TimeoutError(f"the read did not finish within {timeout} s")
        if self._error is not None:
            raise self._error
        return self._collector.array

    def done(self) -> bool:
        """Return whether the request has finished, failed or been cancelled."""
        try:
            self._nesting.find_waiters()
        except InputError as error:
            self._end(error)
        return self._ended.is_set()

    def cancel(self) -> bool:
        """Drop the work that nothing else wants. Return False if the request was done already."""
        return self._end(Cancelled("the request was cancelled"))

    def wait(self) -> NDArray[Any]:
        """Return the array of a request that nobody else has. Ctrl-C stops its work.

        Meanwhile this thread copies large regions, so that workers can start their next calls.
        """
        try:
            if not self.done():
                while (handed := self._next_handed()) is not None:
                    self._collect(*handed)
                    del handed
            return self.result()
        finally:
            self.cancel()
            # Its traceback has this request, and the cycle would keep the engine's chunks.
            self._error = None

    def receive(self, span: Box, outcome: Outcome) -> None:
        if isinstance(outcome, np.ndarray) and outcome.nbytes >= _MIN_HANDED_BYTES:
            with self._lock:
                is_free = self._is_waiter_free
                self._is_waiter_free = False
            if is_free:
                self._handed.put((span, outcome))
                return
        self._collect(span, outcome)

    def abort(self, error: BaseException) -> None:
        self._end(error)

    def _next_handed(self) -> tuple[Box, Outcome] | None:
        with self._lock:
            self._is_waiter_free = True
        polls = _polls()
        while True:
            with suppress(queue.Empty):
                return self._handed.get(timeout=next(polls))
            # It looks for a call that waits for this thread.
            self.done()

    def _collect(self, span: Box, outcome: Outcome) -> None:
        if not isinstance(outcome, BaseException):
            self._collector.take(span, outcome)
        with self._lock:
            self._missing_chunks -= span.size
            if isinstance(outcome, BaseException):
                self._failures.append(outcome)
            # An op that reads in a circle would otherwise fail once for every path.
            max_failures = 1 if self._nesting.is_awaited else _MAX_FAILED_CHUNKS
            is_over = not self._missing_chunks or len(self._failures) >= max_failures
            error = self._failures[0] if self._failures else None
        if is_over:
            self._end(error)

    def _end(self, error: BaseException | None) -> bool:
        with self._lock:
            # Letting go of the claim also breaks the cycle that would keep the array alive.
            claim = self._claim
            self._claim = None
            self._failures = []
        if claim is None:
            return False
        self._error = error
        if error is not None:
            self._driver.replace([claim], [])
        self._nesting.end()
        self._ended.set()
        self._handed.put(None)
        return True


class DeferredRequest(Request):
    """A request that starts once a thread of its own has seen some passes through."""

    def __init__(self, prepare: Callable[[Check], None], start: Callable[[], Request]) -> None:
        self._lock = threading.Lock()
        self._settled = threading.Event()
        self._outcome: Request | BaseException | None = None
        """The request proper, or why there will be none."""

        def run() -> None:
            try:
                prepare(self._check_wanted)
                request = start()
            except BaseException as error:
                self._settle(error)
            else:
                if not self._settle(request):
                    request.cancel()

        in_thread(run)

    def result(self, timeout: float | None = None) -> NDArray[Any]:
        began = time.monotonic()
        request = self._request(timeout)
        return request.result(timeout and max(began + timeout - time.monotonic(), 0))

    def done(self) -> bool:
        outcome = self._outcome
        return outcome.done() if isinstance(outcome, Request) else outcome is not None

    def cancel(self) -> bool:
        if self._settle(Cancelled("the request was cancelled")):
            return True
        return isinstance(self._outcome, Request) and self._outcome.cancel()

    def wait(self) -> NDArray[Any]:
        try:
            return self._request(None).wait()
        finally:
            self.cancel()

    def _request(self, timeout: float | None) -> Request:
        deadline = time.monotonic() + (math.inf if timeout is None else timeout)
        while not self._settled.wait(min(deadline - time.monotonic(), _POLL_SECONDS)):
            if time.monotonic() >= deadline:
                raise TimeoutError(f"the read did not finish within {timeout} s")
        if isinstance(self._outcome, BaseException):
            raise self._outcome
        assert self._outcome is not None
        return self._outcome

    def _settle(self, outcome: Request | BaseException) -> bool:
        with self._lock:
            is_first = self._outcome is None
            self._outcome = self._outcome or outcome
        self._settled.set()
        return is_first

    def _check_wanted(self) -> None:
        if self._outcome is not None:
            raise Cancelled("the request was cancelled")


def in_thread(work: Callable[[], None]) -> None:
    """Start a thread that counts as the caller's own, should that be running an op."""
    name = f"{threading.current_thread().name} (pass)"
    threading.Thread(None, contextvars.copy_context().run, name, [work], daemon=True).start()


def finish_pass(driver: Driver, stage: Stage, tier: Tier, check_cancelled: Check) -> None:
    """Go over the chunks that a pass has left, and merge its parts. A stopped pass keeps those."""
    work = pass_work(stage)
    summary = work.summary
    check_pass(summary.chunks, stage.name)
    # An op that reads must make its own claim, to which it lends its worker.
    turn = summary.turns[tier] if cancel_check.get() is None else threading.Lock()
    while not turn.acquire(timeout=_PASS_POLL_SECONDS):
        check_cancelled()
    try:
        check_cancelled()
        backlog = Backlog.streamed(stage, summary.missing().spans())
        request = Request(driver, stage, backlog, NoVoxels(), tier)
        try:
            # A claim of another tier may finish it first.
            while summary.missing():
                check_cancelled()
                with suppress(TimeoutError):
                    request.result(_PASS_POLL_SECONDS)
        finally:
            request.cancel()
        try:
            work.merge()
        except MemoryError:
            raise ChunkError(f"{stage.name} found more objects than memory holds") from None
    finally:
        turn.release()


def _polls() -> Iterator[float]:
    """Yield the length in seconds of each wait in turn."""
    seconds = _FIRST_POLL_SECONDS
    while True:
        yield seconds
        seconds = min(2 * seconds, _POLL_SECONDS)


class Collector(Protocol):
    """Takes regions as they arrive, on any thread, so that none has to stay held."""

    array: NDArray[Any]

    def take(self, span: Box, voxels: NDArray[Any]) -> None: ...


class NoVoxels:
    """The collector of a pass, whose jobs give no voxels."""

    array: NDArray[Any] = np.empty(0)

    def take(self, span: Box, voxels: NDArray[Any]) -> None:
        pass


class Mosaic:
    """The usual collector, which copies each region to its place in a new array."""

    def __init__(self, stage: Stage, box: Box) -> None:
        self.array = _allocate(box, stage.dtype)
        self._grid = stage.grid
        self._box = box

    def take(self, span: Box, voxels: NDArray[Any]) -> None:
        given = self._grid.span_box(span)
        part = intersect(given, self._box)
        self.array[slices_within(part, self._box)] = voxels[slices_within(part, given)]


def _allocate(box: Box, dtype: np.dtype[Any]) -> NDArray[Any]:
    size = box.size * dtype.itemsize
    if size <= _MAX_UNCHECKED_BYTES or size <= memory_limit().bytes:
        with suppress(MemoryError):
            return np.empty(box.shape, dtype)
    raise InputError(
        f"the box {box} is {size / 1e9:,.1f} GB, more than this machine's memory can take "
        f"(of {memory_limit()}); read a smaller box or a coarser level, or use to_dask"
    )
