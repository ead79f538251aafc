"""A read in progress."""

from __future__ import annotations

import math
import queue
import threading
import time
from collections.abc import Iterator
from contextlib import suppress
from typing import Any, Protocol

import numpy as np
from numpy.typing import NDArray

from chunkplan._errors import Cancelled, InputError
from chunkplan._graph.stage import Stage
from chunkplan._grid import Box
from chunkplan._grid.box import intersect, slices_within
from chunkplan._pipeline.memory import memory_limit
from chunkplan._schedule.backlog import Backlog
from chunkplan._schedule.driver import Driver
from chunkplan._schedule.job import Claim, Outcome, Tier
from chunkplan._schedule.nesting import Waiters

# A read finishes its good chunks, so that a retry has only the bad ones to compute.
# Past this many bad ones it gives up.
_MOST_FAILED_CHUNKS = 256
# Waking the thread that waits for a read costs more than copying a smaller chunk.
_LEAST_HANDED_BYTES = 2**20
# A Ctrl-C that comes just before a wait, or to another thread, does not end that wait.
_POLL_SECONDS = 0.2
# A call that waits for this thread is found only between waits, so the first are short.
_FIRST_POLL_SECONDS = 0.01
# Finding the limit reads several files, which a small read would notice.
_MAX_UNCHECKED_BYTES = 2**27


class Collector(Protocol):
    """Takes regions as they arrive, on any thread, so that none has to stay held."""

    array: NDArray[Any]

    def take(self, span: Box, voxels: NDArray[Any]) -> None: ...


class Mosaic:
    """Copies each region to its place."""

    def __init__(self, stage: Stage, box: Box) -> None:
        self.array, self._grid, self._box = _allocate(box, stage.dtype), stage.grid, box

    def take(self, span: Box, voxels: NDArray[Any]) -> None:
        given = self._grid.span_box(span)
        part = intersect(given, self._box)
        self.array[slices_within(part, self._box)] = voxels[slices_within(part, given)]


class Request:
    """What `Pipeline.request` returns. Any thread may use it."""

    def __init__(
        self,
        driver: Driver,
        stage: Stage,
        box: Box,
        collector: Collector,
        tier: Tier = Tier.READ,
        **options: Any,
    ) -> None:
        """`options` are fields of its `Claim`."""
        self._collector = collector
        self._assembly = assembly = _Assembly(driver, stage.covering(box).size, collector)
        backlog = Backlog.of_box(stage, box, driver.budget_bytes)
        assembly.begin(Claim(stage, backlog, tier, assembly, **options))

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
            has_ended = self._assembly.ended.wait(min(deadline - time.monotonic(), next(polls)))
            if not has_ended and time.monotonic() >= deadline:
                raise TimeoutError(f"the read did not finish within {timeout} s")
        if self._assembly.error is not None:
            raise self._assembly.error
        return self._collector.array

    def _wait(self) -> NDArray[Any]:
        """For a caller that alone has the request, so that Ctrl-C stops its work."""
        try:
            if not self.done():
                self._assembly.lend_a_hand()
            return self.result()
        finally:
            self.cancel()
            # Its traceback has this request, and the cycle would keep the engine's chunks.
            self._assembly.error = None

    def done(self) -> bool:
        """Whether it has finished, failed or been cancelled."""
        self._assembly.note_waiters()
        return self._assembly.ended.is_set()

    def cancel(self) -> bool:
        """Drop the work that nothing else wants. False if the request was done already."""
        return self._assembly.end(Cancelled("the request was cancelled"))


class _Assembly:
    def __init__(self, driver: Driver, count: int, collector: Collector) -> None:
        self.error: BaseException | None = None
        self.ended = threading.Event()
        self._driver, self._collector = driver, collector
        self._lock = threading.Lock()
        self._missing = count
        self._failures: list[BaseException] = []
        self._waiters = Waiters(driver)
        self._claims: list[Claim] | None = None
        self._handed: queue.SimpleQueue[tuple[Box, Outcome] | None] = queue.SimpleQueue()
        self._has_free_hand = False
        """Then `_handed` is empty. So at most one region waits outside the cache."""

    def begin(self, claim: Claim) -> None:
        self._claims, is_empty = [claim], not self._missing
        self._waiters.begin(claim)
        try:
            self._driver.replace([], [claim])
        except BaseException:
            self._waiters.end()
            raise
        if is_empty:
            self.end(None)

    def note_waiters(self) -> None:
        """By a thread that waits for the read, or polls it."""
        try:
            self._waiters.note()
        except InputError as error:
            self.end(error)

    def lend_a_hand(self) -> None:
        """Until the end, copy chunks on this thread, so that workers can start their next calls."""
        while True:
            with self._lock:
                self._has_free_hand = True
            if (handed := self._next_handed()) is None:
                return
            self._take(*handed)
            del handed

    def _next_handed(self) -> tuple[Box, Outcome] | None:
        polls = _polls()
        while True:
            with suppress(queue.Empty):
                return self._handed.get(timeout=next(polls))
            self.note_waiters()

    def receive(self, span: Box, outcome: Outcome) -> None:
        if isinstance(outcome, np.ndarray) and outcome.nbytes >= _LEAST_HANDED_BYTES:
            with self._lock:
                is_free, self._has_free_hand = self._has_free_hand, False
            if is_free:
                self._handed.put((span, outcome))
                return
        self._take(span, outcome)

    def _take(self, span: Box, outcome: Outcome) -> None:
        if not isinstance(outcome, BaseException):
            self._collector.take(span, outcome)
        with self._lock:
            self._missing -= span.size
            if isinstance(outcome, BaseException):
                self._failures.append(outcome)
            # An op that reads in a circle would otherwise fail once for every path.
            most = 1 if self._waiters.has_call else _MOST_FAILED_CHUNKS
            is_over = not self._missing or len(self._failures) >= most
            error = self._failures[0] if self._failures else None
        if is_over:
            self.end(error)

    def abort(self, error: BaseException) -> None:
        self.end(error)

    def end(self, error: BaseException | None) -> bool:
        with self._lock:
            # Letting go of the claim also breaks the cycle that would keep the array alive.
            claims, self._claims = self._claims, None
            self._failures = []
        if claims is None:
            return False
        self.error = error
        if error is not None:
            self._driver.replace(claims, [])
        self._waiters.end()
        self.ended.set()
        self._handed.put(None)
        return True


def _polls() -> Iterator[float]:
    seconds = _FIRST_POLL_SECONDS
    while True:
        yield seconds
        seconds = min(2 * seconds, _POLL_SECONDS)


def _allocate(box: Box, dtype: np.dtype[Any]) -> NDArray[Any]:
    size = box.size * dtype.itemsize
    if size <= _MAX_UNCHECKED_BYTES or size <= memory_limit().bytes:
        with suppress(MemoryError):
            return np.empty(box.shape, dtype)
    raise InputError(
        f"the box {box} is {size / 1e9:,.1f} GB, more than this machine's memory can take "
        f"(of {memory_limit()}); read a smaller box or a coarser level, or use to_dask"
    )
