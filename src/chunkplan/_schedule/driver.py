"""Runs the state machine's instructions on threads."""

from __future__ import annotations

import atexit
import math
import os
import queue
import threading
import time
import weakref
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from contextvars import ContextVar
from functools import partial
from typing import Any

from numpy.typing import NDArray

from chunkplan._devices import DeviceChoice, Remote, Retry
from chunkplan._errors import ChunkError, ChunkplanError, describe
from chunkplan._graph.cancel import cancel_check
from chunkplan._grid import Index
from chunkplan._kernels.cpu import child
from chunkplan._schedule.state import Instructions, State
from chunkplan._schedule.work import Call, Claim, Delivery, Outcome, Tier

# Threads start on demand and leave when idle, so an engine at rest has none.
_IDLE_SECONDS = 1.0
# A call that does not poll `cancelled` is not waited for past this.
_CLOSE_SECONDS = 5.0

_running: ContextVar[tuple[Driver, Call] | None] = ContextVar("running", default=None)
_drivers: weakref.WeakSet[Driver] = weakref.WeakSet()


class Driver:
    def __init__(self, budget_bytes: int, workers: int, device: DeviceChoice) -> None:
        self.budget_bytes, self.workers, self._device = budget_bytes, workers, device
        self.is_closed, self._closed_at = False, math.inf
        self.start_afresh()
        _drivers.add(self)

    def start_afresh(self) -> None:
        self._state = State(self.budget_bytes, self.workers)
        self.is_paused = False
        self._fault: str | None = None
        """What broke the state machine. No event reaches it after that."""
        self._lock = threading.Lock()
        self._handoff: queue.SimpleQueue[Call | None] = queue.SimpleQueue()
        self._threads: set[threading.Thread] = set()
        self._idle_threads = 0
        """Those waiting on `_handoff`, less the calls that are in it."""

    @contextmanager
    def inspect(self) -> Iterator[State]:
        """Hold the state still while reading it."""
        with self._lock:
            yield self._state

    @property
    def stirred_at(self) -> float:
        """When the latest event came. It takes no lock."""
        return self._state.now

    def peek(self, stage_key: str, index: Index) -> NDArray[Any] | None:
        """A chunk that is held on the host. It takes no lock, so the GUI thread may call it."""
        if (held := self._state.cache.get(stage_key, index)) is None:
            return None
        return held.chunk.host if isinstance(held.chunk, Remote) else held.chunk

    def replace(self, old: Sequence[Claim], new: Sequence[Claim]) -> None:
        """Submit `new` and then release `old`, so that jobs common to both carry on."""
        if self._own_call() is not None:
            for claim in new:
                claim.tier = Tier.NESTED

        def event() -> None:
            if new and self.is_closed:
                raise ChunkplanError("the engine is closed")
            for claim in new:
                self._state.submit(claim)
                for stage in claim.stage.upstream:
                    if (preparation := stage.preparation()) is not None:
                        self._start("chunkplan-compiler", self._prepare, preparation)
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

    def forget(self, stage_key: str, indices: Sequence[Index]) -> None:
        self._handle(lambda: self._state.forget(stage_key, indices))

    def configure(self, budget_bytes: int, device: DeviceChoice, epoch: int) -> None:
        def event() -> None:
            self.budget_bytes, self._device = budget_bytes, device
            self._state.set_budget(budget_bytes)
            self._state.set_epoch(epoch)

        self._handle(event)

    @contextmanager
    def waiting(self) -> Iterator[None]:
        """Around a wait for chunks. A call that waits lends its worker, or both could hang."""
        call = self._own_call()
        if call is not None:
            self._handle(lambda: self._state.set_blocked(call, True))
        try:
            yield
        finally:
            if call is not None:
                self._handle(lambda: self._state.set_blocked(call, False))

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
            for _ in range(self._idle_threads):
                self._handoff.put(None)
            self._idle_threads = 0
        for claim in claims:
            claim.receiver.abort(ChunkplanError("the engine was closed"))

    def _join(self) -> None:
        """The wait counts from the first close, so that closing again adds none."""
        with self._lock:
            threads = self._threads - {threading.current_thread()}
        for thread in threads:
            thread.join(max(0.0, self._closed_at + _CLOSE_SECONDS - time.monotonic()))

    def _own_call(self) -> Call | None:
        running = _running.get()
        return running[1] if running is not None and running[0] is self else None

    def _handle(self, event: Callable[[], None] | None, *, keeps_one: bool = False) -> Call | None:
        """Apply an event and carry out what follows. A worker keeps one call for itself."""
        while True:
            with self._lock:
                if self._fault is not None:
                    return None
                self._state.now = time.perf_counter()
                if event is not None:
                    event()
                todo: Instructions = self._state.advance()
                if self.is_closed:
                    self._state.clear()
                kept = todo.calls.pop(0) if keeps_one and todo.calls and not todo.has_more else None
                for call in todo.calls:
                    self._hand_off(call)
            lost = [each for each in todo.deliveries if not _deliver(each)]
            for claim, error in todo.aborts:
                claim.receiver.abort(error)
            if lost:
                self._handle(partial(self._state.chunks_lost, lost))
            if not todo.has_more:
                return kept
            event = None

    def _hand_off(self, call: Call) -> None:
        self._handoff.put(call)
        if self._idle_threads:
            self._idle_threads -= 1
            return
        self._start("chunkplan-worker", self._work)

    def _start(self, name: str, work: Callable[..., None], *arguments: Any) -> None:
        thread = threading.Thread(target=work, args=arguments, name=name, daemon=True)
        self._threads.add(thread)
        thread.start()

    def _prepare(self, preparation: Callable[[], None]) -> None:
        # The first call meets the same error, and reports it with its chunk.
        with suppress(Exception):
            preparation()
        with self._lock:
            self._threads.discard(threading.current_thread())

    def _work(self) -> None:
        while (call := self._next_call()) is not None:
            try:
                while call is not None:
                    call = self._handle(self._run(call), keeps_one=True)
            except Exception as error:
                self._break_down(error)
            with self._lock:
                if self.is_closed:
                    break
                self._idle_threads += 1
        with self._lock:
            self._threads.discard(threading.current_thread())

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

    def _next_call(self) -> Call | None:
        while True:
            try:
                return self._handoff.get(timeout=_IDLE_SECONDS)
            except queue.Empty:
                with self._lock:
                    if self._handoff.empty() and self._idle_threads:
                        self._idle_threads -= 1
                        return None

    def _run(self, call: Call) -> Callable[[], None]:
        """Run a call, and return the event that reports it."""
        _running.set((self, call))
        cancel_check.set(call.should_stop)
        start = time.perf_counter()
        try:
            return partial(self._state.call_finished, call, call.stage.run(call.batch))
        except Retry:
            # Not the error itself, whose frames hold GPU memory that the next try may need.
            return partial(self._state.call_raised, call, Retry())
        except BaseException as error:  # Even SystemExit must end its call.
            return partial(self._state.call_raised, call, error)
        finally:
            call.batch.report.seconds = time.perf_counter() - start
            _running.set(None)
            cancel_check.set(None)


def _deliver(delivery: Delivery) -> bool:
    """False if the chunk was on a GPU that has been lost."""
    claim, index, given = delivery
    outcome: Outcome
    try:
        outcome = given.fetch() if isinstance(given, Remote) else given
    except Retry:
        return False
    except Exception as error:
        outcome = ChunkError(f"cannot download chunk {index}: {describe(error)}")
    try:
        claim.receiver.receive(index, outcome)
    except Exception as error:
        # Such as a lack of memory. It is no reason for other claims to go without.
        claim.receiver.abort(ChunkError(f"cannot deliver chunk {index}: {describe(error)}"))
    return True


@atexit.register
def _close_all() -> None:
    drivers = list(_drivers)
    for driver in drivers:
        driver._stop()
    child.dismiss()
    # A thread still inside a kernel when the interpreter goes down can crash the process.
    with suppress(KeyboardInterrupt):
        for driver in drivers:
            driver._join()


def _start_all_afresh() -> None:
    # A forked child has none of the threads that its drivers remember.
    for driver in list(_drivers):
        driver.start_afresh()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_start_all_afresh)
