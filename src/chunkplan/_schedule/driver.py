"""Run the state machine's instructions on threads."""

from __future__ import annotations

import atexit
import gc
import math
import os
import queue
import sys
import threading
import time
import weakref
from collections.abc import Callable, Collection, Iterator, Sequence
from concurrent.futures import Future
from contextlib import contextmanager, suppress
from contextvars import ContextVar
from functools import partial
from types import CodeType, FrameType
from typing import Any, NamedTuple

from numpy.typing import NDArray

from chunkplan._devices import DeviceChoice, Remote, Retry, on_host
from chunkplan._errors import ChunkError, ChunkplanError, InputError, describe
from chunkplan._graph.op import cancel_check
from chunkplan._graph.stage import Stage
from chunkplan._grid import Box, Index
from chunkplan._grid.box import at, slices_within
from chunkplan._kernels.cpu import build
from chunkplan._schedule.claims import Call, Claim, Delivery, Outcome, Tier
from chunkplan._schedule.state import Instructions, State

# --- An engine's threads. They start with it, and hold no reference to it while they are idle.

_IDLE_SECONDS = 1.0


class Threads:
    """A task never waits for a thread: if all are busy, as behind a slow server, one is added."""

    def __init__(self, count: int, on_idle: Callable[[], None]) -> None:
        """`on_idle` is called once all have been without a task for a while."""
        self._on_idle = on_idle
        self._tasks: queue.SimpleQueue[Callable[[], None] | None] = queue.SimpleQueue()
        self._lock = threading.Lock()
        self._threads: list[threading.Thread] = []
        self._unfinished = 0
        self._finished_at = 0.0
        for _ in range(count):
            self._add()

    def submit(self, task: Callable[[], None]) -> None:
        with self._lock:
            if self._unfinished == len(self._threads):
                self._add()
            self._unfinished += 1
        self._tasks.put(task)

    def stop(self) -> None:
        """Once the tasks so far are done. It takes no lock, so a finalizer may call it."""
        self._tasks.put(None)

    def join(self, deadline: float) -> None:
        for thread in list(self._threads):
            if thread is not threading.current_thread():
                thread.join(max(0.0, deadline - time.monotonic()))

    def _add(self) -> None:
        thread = threading.Thread(target=self._serve, name="chunkplan-worker", daemon=True)
        thread.start()
        self._threads.append(thread)

    def _serve(self) -> None:
        timeout = None
        while True:
            try:
                task = self._tasks.get(timeout=timeout)
            except queue.Empty:
                timeout = None
                if not self._unfinished and time.monotonic() - self._finished_at >= _IDLE_SECONDS:
                    self._on_idle()
                continue
            if task is None:
                self.stop()
                return
            try:
                task()
            finally:
                del task
                with self._lock:
                    self._unfinished -= 1
                    self._finished_at = time.monotonic()
            timeout = _IDLE_SECONDS


# --- Runs the state machine's instructions on threads.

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
        self.budget_bytes = budget_bytes
        self.workers = workers
        self._device = device
        self.is_closed = False
        self._closed_at = math.inf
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
            self.budget_bytes = budget_bytes
            self._device = device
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
            self.is_closed = True
            self._closed_at = min(self._closed_at, time.monotonic())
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
    build.dismiss()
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


# --- Reads that ops make for themselves: which calls wait for each, and whether it can ever end.
#
# A call that waits lends its worker and its slot, or the read might never get one. It may read from
# any engine, poll, or leave the read to another thread.

_MAX_DEPTH = 32
# After this long with no event, stacks are searched for the call that waits.
_STALL_SECONDS = 0.005
# Once the process has slept this long, a call that may be waiting is taken to.
_SLEEP_SECONDS = 1.0
_MAX_SLEEPING_CPU_SHARE = 0.1
_SIGNALS = (threading.Event, queue.Queue, Future)
_WAITING_MODULES = ("threading", "queue", "concurrent.futures._base")

_lock = threading.Lock()
_waits: list[tuple[Call, Claim]] = []


class Waiters:
    """The calls that wait for one claim."""

    def __init__(self, driver: Driver) -> None:
        self.has_call = False
        """Whether one surely does."""
        self._driver = driver
        self._claim: Claim | None = None
        self._calls: dict[Running, bool] = {}
        """And whether each is sure."""
        self._earlier: list[Running] = []
        """Those that ran when it was made. No other can have had a thread make it."""
        self._searched_at = 0.0
        self._asleep_since = (0.0, 0.0)
        """By the clock, and by the process's CPU time."""

    def begin(self, claim: Claim) -> None:
        """Before it is submitted. Raises if it could never end."""
        self._claim = claim
        if (own := own_call()) is not None:
            _record(own.call, claim)
            self.has_call = True
            # It may have other work to do before it waits.
            self._add(own, claim, is_sure=False)
        elif _may_work_for_an_op(threading.current_thread()):
            self._earlier = list(running.copy().values())

    def note(self) -> None:
        """On a thread that waits or polls, now and then. Raises if the claim could never end."""
        if (claim := self._claim) is None:
            return
        if (own := own_call()) is not None:
            found = {own: True}
        elif self._earlier:
            found = self._search(claim)
        else:
            return
        for each, is_sure in found.items():
            if self._calls.get(each) not in (True, is_sure):
                self._driver.nest(claim)
                self._add(each, claim, is_sure=is_sure)

    def end(self) -> None:
        claim = self._claim
        self._claim = None
        self._earlier = []
        if claim is not None and (self.has_call or self._calls):
            self._resume(claim)

    def _add(self, waiter: Running, claim: Claim, *, is_sure: bool) -> None:
        if is_sure:
            _record(waiter.call, claim)
            self.has_call = True
        waiter.driver.block(waiter.call, claim, is_sure=is_sure)
        with _lock:
            self._calls[waiter] = is_sure
        if self._claim is None:
            self._resume(claim)

    def _resume(self, claim: Claim) -> None:
        with _lock:
            _waits[:] = [each for each in _waits if each[1] is not claim]
            calls = self._calls
            self._calls = {}
        for each in calls:
            each.driver.unblock(each.call, claim)

    def _search(self, claim: Claim) -> dict[Running, bool]:
        now = time.perf_counter()
        stirred_at = self._driver.stirred_at
        is_known = any(self._calls.copy().values())
        if is_known or now - max(stirred_at, self._searched_at) < _STALL_SECONDS:
            return {}
        self._searched_at = now
        calls = {thread: each for thread, each in running.copy().items() if each in self._earlier}
        is_asleep = self._has_slept(now, stirred_at)
        if found := _threads_waiting_for_this_one(calls):
            return {calls[thread]: is_sure or is_asleep for thread, is_sure in found.items()}
        own = [each for each in calls.values() if each.driver is self._driver]
        if not is_asleep or any(claim in job.claims for each in own for job in each.call.jobs):
            return {}
        return {each: False for each in own if each.call.stage.work.needs_core}

    def _has_slept(self, now: float, stirred_at: float) -> bool:
        """Whether the engine has had no event for a while, and the process has done no work."""
        since, cpu_then = self._asleep_since
        if stirred_at < since and now - since < _SLEEP_SECONDS:
            return False
        cpu_now = time.process_time()
        self._asleep_since = (now, cpu_now)
        return stirred_at < since and cpu_now - cpu_then <= _MAX_SLEEPING_CPU_SHARE * (now - since)


def _may_work_for_an_op(thread: threading.Thread) -> bool:
    return thread is not threading.main_thread() and not thread.name.startswith("chunkplan-")


def _record(call: Call, claim: Claim) -> None:
    """Raises if the claim needs the call's own stage, through any number of such reads."""
    with _lock:
        claims = {claim}
        while claims:
            keys = {stage.key for each in claims for stage in each.stage.upstream}
            if call.stage.key in keys:
                raise InputError(
                    f"{call.stage.name} reads its own result, so it would wait for itself; "
                    "read the pipeline that comes before it"
                )
            claims = {awaited for waiter, awaited in _waits if waiter.stage.key in keys}
        claim.depth = 1 + max((each.depth for each in _claims_on(call)), default=0)
        if claim.depth <= _MAX_DEPTH:
            _waits.append((call, claim))
            return
        doomed = _claims_on(call)
        for waiter, awaited in sorted(_waits, key=lambda wait: -wait[1].depth):
            if awaited in doomed:
                doomed |= _claims_on(waiter)
    message = (
        f"{call.stage.name} is the last of over {_MAX_DEPTH} ops that each read a pipeline for "
        "themselves; does one of them read itself?"
    )
    # All at once. Each call on the way would be split and retried, and go as deep again.
    for each in sorted(doomed, key=lambda each: each.depth):
        if each.depth:
            each.receiver.abort(InputError(message))
    raise InputError(message)


def _claims_on(call: Call) -> set[Claim]:
    return {claim for job in call.jobs for claim in job.claims.copy()}


def _threads_waiting_for_this_one(threads: Collection[int]) -> dict[int, bool]:
    """Surely, those that have this thread or its task's future at hand.

    Those that wait on an event or a queue that it has may be waiting for something else.
    Python does not say who started a thread, or who handed it its work. Only the stacks do.
    """
    frames = sys._current_frames()
    theirs = [
        (thread, module, value)
        for thread in threads
        for module, value in _locals(frames.get(thread), Driver._run.__code__)
        if issubclass(type(value), (threading.Thread, *_SIGNALS))
    ]
    del frames
    if not theirs:
        return {}
    ours = [value for _, value in _locals(sys._getframe(1))]
    work_items = (each for each in ours if type(each).__name__ == "_WorkItem")
    own = {id(threading.current_thread()), *(id(getattr(each, "future", 0)) for each in work_items)}
    signals = {id(each) for each in ours if issubclass(type(each), _SIGNALS)}
    found = {
        thread: False
        for thread, module, value in theirs
        if id(value) in signals and module in _WAITING_MODULES
    }
    return found | {thread: True for thread, _, value in theirs if id(value) in own}


def _locals(frame: FrameType | None, stop: CodeType | None = None) -> Iterator[tuple[str, Any]]:
    """Of each frame that is not ours, with its module's name."""
    while frame is not None and frame.f_code is not stop:
        module = str(frame.f_globals.get("__name__"))
        if not module.startswith("chunkplan."):
            for value in list(frame.f_locals.values()):
                # Such as the futures that `wait` was given.
                is_several = module in _WAITING_MODULES and type(value) in (set, list)
                yield from ((module, each) for each in (tuple(value) if is_several else [value]))
        frame = frame.f_back


def _start_afresh() -> None:
    global _lock
    _lock = threading.Lock()
    _waits.clear()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_start_afresh)
