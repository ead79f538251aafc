"""Runs the state machine's instructions on threads."""

from __future__ import annotations

import atexit
import gc
import math
import os
import threading
import time
import weakref
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from contextvars import ContextVar
from functools import partial
from typing import Any, NamedTuple

from numpy.typing import NDArray

from chunkplan._devices import DeviceChoice, Remote, Retry, on_host
from chunkplan._errors import ChunkError, ChunkplanError, describe
from chunkplan._graph.cancel import cancel_check
from chunkplan._graph.stage import Stage
from chunkplan._grid import Box, Index
from chunkplan._grid.box import at, slices_within
from chunkplan._kernels.cpu import child
from chunkplan._schedule.job import Call, Claim, Delivery, Outcome, Tier
from chunkplan._schedule.state import Instructions, State
from chunkplan._schedule.threads import Threads

# Beside the workers: for storage reads, which take no core, and for a compile.
_SPARE_THREADS = 5
_MAX_FIRST_THREADS = 128
# A call that does not poll `cancelled` is not waited for past this.
_CLOSE_SECONDS = 5.0
_MAX_UNCOLLECTED_BYTES = 2**26


class Running(NamedTuple):
    driver: Driver
    call: Call


running: dict[int, Running] = {}
"""The calls of all engines, by their thread."""
_running: ContextVar[Running | None] = ContextVar("running", default=None)
_drivers: weakref.WeakValueDictionary[int, Driver] = weakref.WeakValueDictionary()
_least_held_bytes = 0
"""The least that all engines have been seen to hold since the last collection."""


class Driver:
    def __init__(self, budget_bytes: int, workers: int, device: DeviceChoice) -> None:
        self.budget_bytes, self.workers, self._device = budget_bytes, workers, device
        self.is_closed, self._closed_at = False, math.inf
        self.start_afresh(min(workers + _SPARE_THREADS, _MAX_FIRST_THREADS))
        _drivers[id(self)] = self

    def start_afresh(self, threads: int) -> None:
        self._state = State(self.budget_bytes, self.workers)
        self.is_paused = False
        self._fault: str | None = None
        """What broke the state machine. No event reaches it after that."""
        self._lock = threading.Lock()
        self._threads = Threads(threads, partial(_trim, weakref.ref(self)))
        weakref.finalize(self, self._threads.stop).atexit = False

    @contextmanager
    def inspect(self) -> Iterator[State]:
        """Hold the state still while reading it."""
        with self._lock:
            yield self._state

    @property
    def stirred_at(self) -> float:
        """When the latest event came. It takes no lock."""
        return self._state.now

    @property
    def held_bytes(self) -> int:
        """It takes no lock."""
        return self._state.cache.held_bytes

    def peek(self, stage: Stage, index: Index) -> NDArray[Any] | None:
        """A chunk that is held on the host. It takes no lock, so the GUI thread may call it."""
        if (held := self._state.cache.get(stage.key, index)) is None:
            return None
        array = held.chunk.host if isinstance(held.chunk, Remote) else held.chunk
        return None if array is None else _part(array, held.piece.box, stage.held_box(at(index)))

    def replace(self, old: Sequence[Claim], new: Sequence[Claim]) -> None:
        """Submit `new` and then release `old`, so that jobs common to both carry on."""
        if own_call() is not None:
            for claim in new:
                claim.tier = Tier.NESTED

        def event() -> None:
            if new and self.is_closed:
                raise ChunkplanError("the engine is closed")
            for claim in new:
                self._state.submit(claim)
                for stage in claim.stage.upstream:
                    if (preparation := stage.work.preparation()) is not None:
                        self._threads.submit(partial(_prepare, preparation))
            if old:
                self._state.admission.admit(self._state.admission.next_turn())
            for claim in old:
                self._state.release(claim)

        self._handle(event)
        if new and self._fault is not None:
            raise ChunkplanError(self._fault)

    def pause(self, is_paused: bool) -> None:
        """Start no call, except for reads that a program waits for. Held chunks are delivered."""

        def event() -> None:
            self.is_paused = is_paused
            self._state.pause(is_paused)

        self._handle(event)

    def clear(self) -> None:
        """Forget failures, and every held chunk that no job is about to read."""
        self._handle(self._state.clear)
        self._device.free()

    def trim(self) -> None:
        """Give back the buffers that wait to be used again."""
        self._device.trim()

    def forget(self, stage_key: str, span: Box, is_spent: Callable[[Box], bool]) -> None:
        with self._lock:
            self._state.forget(stage_key, span, is_spent)

    def configure(self, budget_bytes: int, device: DeviceChoice, epoch: int) -> None:
        def event() -> None:
            self.budget_bytes, self._device = budget_bytes, device
            self._state.set_budget(budget_bytes)
            self._state.set_epoch(epoch)

        self._handle(event)

    def nest(self, claim: Claim) -> None:
        self._handle(partial(self._state.nest, claim))

    def block(self, call: Call, claim: Claim, *, is_sure: bool) -> None:
        self._handle(partial(self._state.block, call, claim, is_sure=is_sure))

    def unblock(self, call: Call, claim: Claim) -> None:
        self._handle(partial(self._state.unblock, call, claim))

    @contextmanager
    def lending(self, size_bytes: int) -> Iterator[None]:
        """Leave part of the budget to the caller's own buffers."""
        state = self._state
        try:
            self._handle(lambda: state.lend(size_bytes))
            yield
        finally:
            self._handle(lambda: state.lend(-size_bytes))

    def close(self) -> None:
        self._stop()
        self._join()

    def _stop(self) -> None:
        with self._lock:
            self.is_closed, self._closed_at = True, min(self._closed_at, time.monotonic())
            claims = [] if self._fault else self._state.claims
            for claim in claims:
                self._state.release(claim)
            self._state.clear()
            self._threads.stop()
        for claim in claims:
            claim.receiver.abort(ChunkplanError("the engine was closed"))

    def _join(self) -> None:
        """The wait counts from the first close, so that closing again adds none."""
        self._threads.join(self._closed_at + _CLOSE_SECONDS)

    def _handle(self, event: Callable[[], None] | None, *, keeps_one: bool = False) -> Call | None:
        """Apply an event and carry out what follows. A worker keeps one call for itself."""
        while True:
            with self._lock:
                if self._fault is not None:
                    return None
                self._state.now = time.perf_counter()
                if event is not None:
                    event()
                pool = self._device.buffers
                # Evicting makes more of them idle, so only those that will stay count.
                self._state.cache.pooled_bytes = min(pool.idle_bytes, pool.max_idle_bytes)
                todo: Instructions = self._state.advance()
                if self.is_closed:
                    self._state.clear()
                kept = todo.calls.pop(0) if keeps_one and todo.calls and not todo.has_more else None
                for call in todo.calls:
                    self._threads.submit(partial(self._work, call))
            lost = [each for each in todo.deliveries if not _deliver(each)]
            for claim, error in todo.aborts:
                claim.receiver.abort(error)
            if lost:
                self._handle(partial(self._state.chunks_lost, lost))
            if not todo.has_more:
                return kept
            event = None

    def _work(self, call: Call | None) -> None:
        try:
            while call is not None:
                call = self._handle(self._run(call), keeps_one=True)
        except Exception as error:
            self._break_down(error)

    def _break_down(self, error: Exception) -> None:
        """The state may be half changed, so all that waits is told, rather than left to hang."""
        fault = f"the engine has stopped, and a new one is needed: {describe(error)}"
        with self._lock:
            self._fault = fault
            undelivered = (claim for claim, _, _ in self._state.jobs.deliveries)
            claims = {*self._state.claims, *undelivered}
        for claim in claims:
            stopped = ChunkplanError(fault)
            stopped.__cause__ = error
            claim.receiver.abort(stopped)

    def _run(self, call: Call) -> Callable[[], None]:
        """Run a call, and return the event that reports it."""
        thread = threading.get_ident()
        running[thread] = Running(self, call)
        _running.set(running[thread])
        cancel_check.set(call.should_stop)
        start = time.perf_counter()
        cpu_start = time.thread_time()
        try:
            return partial(self._state.call_finished, call, call.stage.work.run(call.batch))
        except Retry:
            # Not the error itself, whose frames hold GPU memory that the next try may need.
            return partial(self._state.call_raised, call, Retry())
        except BaseException as error:  # Even SystemExit must end its call.
            return partial(self._state.call_raised, call, error)
        finally:
            call.batch.report.seconds = time.perf_counter() - start
            call.batch.report.cpu_seconds = time.thread_time() - cpu_start
            running.pop(thread, None)
            _running.set(None)
            cancel_check.set(None)


def own_call() -> Running | None:
    """The call that this thread runs, or whose context it was handed, as dask's threads are."""
    own = _running.get()
    return own if own is not None and own in running.copy().values() else None


def free_dropped_engines() -> None:
    """Collect those that a cycle keeps, as a named pipeline does. Python cannot see their size."""
    global _least_held_bytes
    _least_held_bytes = min(_least_held_bytes, _held_bytes())
    if _held_bytes() > _least_held_bytes + _MAX_UNCOLLECTED_BYTES:
        gc.collect()
        _least_held_bytes = _held_bytes()


def _held_bytes() -> int:
    return sum(driver.held_bytes for driver in _all_drivers())


def _all_drivers() -> list[Driver]:
    """Unlike a loop over them, this is safe while another thread makes one."""
    return [driver for each in _drivers.valuerefs() if (driver := each()) is not None]


def _prepare(preparation: Callable[[], None]) -> None:
    # The first call meets the same error, and reports it with its chunk.
    with suppress(Exception):
        preparation()


def _trim(reference: weakref.ref[Driver]) -> None:
    if (driver := reference()) is not None:
        driver.trim()


def _deliver(delivery: Delivery) -> bool:
    """False if the chunks were on a GPU that has been lost."""
    claim, span, given = delivery
    outcome: Outcome
    if isinstance(given, BaseException):
        outcome = given
    else:
        try:
            outcome = _part(on_host(given.chunk), given.box, claim.stage.held_box(span))
        except Retry:
            return False
        except Exception as error:
            outcome = ChunkError(f"cannot download chunks {span}: {describe(error)}")
    try:
        claim.receiver.receive(span, outcome)
    except Exception as error:
        # Such as a lack of memory. It is no reason for other claims to go without.
        claim.receiver.abort(ChunkError(f"cannot deliver chunks {span}: {describe(error)}"))
    return True


def _part(array: NDArray[Any], held: Box, wanted: Box) -> NDArray[Any]:
    return array if wanted == held else array[slices_within(wanted, held)]


@atexit.register
def _close_all() -> None:
    drivers = _all_drivers()
    for driver in drivers:
        driver._stop()
    child.dismiss()
    # A thread still inside a kernel when the interpreter goes down can crash the process.
    with suppress(KeyboardInterrupt):
        for driver in drivers:
            driver._join()


def _start_all_afresh() -> None:
    # A forked child has none of the threads that its drivers remember.
    running.clear()
    _running.set(None)
    for driver in _all_drivers():
        driver.start_afresh(0)


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_start_all_afresh)
