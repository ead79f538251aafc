"""The driver: it feeds events to the state machine, and runs its instructions on threads.

It also tracks the reads that ops make for themselves, which `NestedRead` explains.
"""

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
from typing import Any, NamedTuple, TypeAlias

from numpy.typing import NDArray

from chunkplan._devices import DeviceChoice, Retry, on_host
from chunkplan._errors import ChunkError, ChunkplanError, InputError, describe
from chunkplan._graph.op import cancel_check
from chunkplan._grid import Box
from chunkplan._grid.box import slices_within
from chunkplan._kernels.cpu import build
from chunkplan._schedule.claims import Call, Claim, Delivery, Outcome, Tier
from chunkplan._schedule.state import Instructions, State

# Threads beside the workers: for storage reads, which take no core, and for a compile.
_SPARE_THREADS = 5
_MAX_FIRST_THREADS = 128
# After this long with no task, an engine frees its idle buffers.
_IDLE_SECONDS = 1.0
# A call that does not poll `cancelled` is not waited for past this.
_CLOSE_SECONDS = 5.0
_MAX_UNCOLLECTED_BYTES = 2**26

_MAX_NESTING_DEPTH = 32
# After this long with no event, stacks are searched for the call that waits for a read.
_STALL_SECONDS = 0.005
# Once the process has slept this long, a call that may be waiting is taken to.
_SLEEP_SECONDS = 1.0
_MAX_SLEEPING_CPU_FRACTION = 0.1
_SIGNALS = (threading.Event, queue.Queue, Future)
_WAITING_MODULES = ("threading", "queue", "concurrent.futures._base")

Event: TypeAlias = Callable[[State], None]


class _DriverCall(NamedTuple):
    driver: Driver
    call: Call


_drivers: weakref.WeakValueDictionary[int, Driver] = weakref.WeakValueDictionary()
_calls_by_thread: dict[int, _DriverCall] = {}
"""The running calls of all engines."""
_context_call: ContextVar[_DriverCall | None] = ContextVar("call", default=None)
_waits: list[tuple[Call, Claim]] = []
"""Each call, of any engine, that surely waits for a claim."""
_waits_lock = threading.Lock()
_min_held_bytes = 0
"""The least that all engines have been seen to hold since the last garbage collection."""


class Driver:
    """Owns an engine's `State`, the lock around it, and the threads that run its calls."""

    def __init__(self, budget_bytes: int, workers: int, device: DeviceChoice) -> None:
        self.device = device
        self.is_closed = False
        self._closed_at = math.inf
        self.reset(budget_bytes, workers, min(workers + _SPARE_THREADS, _MAX_FIRST_THREADS))
        _drivers[id(self)] = self

    def reset(self, budget_bytes: int, workers: int, threads: int) -> None:
        """Start with an empty state, a new lock and this many new threads."""
        self.state = State(budget_bytes, workers)
        """Without `inspect`, use only its plain numbers and what says that it needs no lock."""
        self._fault: str | None = None
        """What broke the state machine. No event reaches it after that."""
        self._lock = threading.Lock()
        self._threads = _ThreadPool(threads, partial(_trim_device, weakref.ref(self)))
        weakref.finalize(self, self._threads.stop).atexit = False

    @contextmanager
    def inspect(self) -> Iterator[State]:
        """Hold the state still, inside a ``with``."""
        with self._lock:
            yield self.state

    def replace(self, old: Sequence[Claim], new: Sequence[Claim]) -> None:
        """Submit the `new` claims and release the `old`. Jobs common to both carry on."""
        if _own_call() is not None:
            for claim in new:
                claim.tier = Tier.NESTED

        def event(state: State) -> None:
            if new and self.is_closed:
                raise ChunkplanError("the engine is closed")
            for claim in new:
                for stage in claim.stage.upstream:
                    if (preparation := stage.work.preparation()) is not None:
                        self._threads.submit(partial(_prepare, preparation))
            state.replace(old, new)

        self.send(event)
        if new and self._fault is not None:
            raise ChunkplanError(self._fault)

    def send(self, event: Event | None, *, keeps_one: bool = False) -> Call | None:
        """Apply an event, and carry out the instructions that follow.

        With `keeps_one`, one of the new calls is returned, for this thread to run.
        """
        while True:
            with self._lock:
                if self._fault is not None:
                    return None
                state = self.state
                state.now = time.perf_counter()
                if event is not None:
                    event(state)
                pool = self.device.buffers
                # Evicting makes more of them idle, so only those that will stay count.
                state.cache.pooled_bytes = min(pool.idle_bytes, pool.max_idle_bytes)
                try:
                    calls, deliveries, aborts, has_more = state.advance()
                except Exception as error:
                    calls, deliveries, aborts, has_more = self._break_down(error)
                if self.is_closed:
                    state.clear()
                kept = calls.pop(0) if keeps_one and calls and not has_more else None
                for call in calls:
                    self._threads.submit(partial(self._work, call))
            lost = [each for each in deliveries if not _deliver(each)]
            for claim, reason in aborts:
                claim.receiver.abort(reason)
            if lost:
                self.send(partial(State.deliveries_lost, deliveries=lost))
            if not has_more:
                return kept
            event = None

    def stop(self) -> None:
        """Abort every claim, empty the cache, and have the threads end after their calls."""
        with self._lock:
            self.is_closed = True
            self._closed_at = min(self._closed_at, time.monotonic())
            claims = [] if self._fault else self.state.claims
            for claim in claims:
                self.state.release(claim)
            self.state.clear()
            self._threads.stop()
        for claim in claims:
            claim.receiver.abort(ChunkplanError("the engine was closed"))

    def join(self) -> None:
        """Wait for the threads, until a few seconds after the first `stop`."""
        self._threads.join(self._closed_at + _CLOSE_SECONDS)

    def _work(self, call: Call | None) -> None:
        try:
            while call is not None:
                call = self.send(_run(self, call), keeps_one=True)
        except Exception as error:
            with self._lock:
                aborts = self._break_down(error).aborts
            for claim, stopped in aborts:
                claim.receiver.abort(stopped)

    def _break_down(self, error: Exception) -> Instructions:
        """Abort all that waits, since the state may be half changed. The lock must be held."""
        self._fault = f"the engine has stopped, and a new one is needed: {describe(error)}"
        aborts = []
        for claim in {*self.state.claims, *(each.claim for each in self.state.jobs.deliveries)}:
            stopped = ChunkplanError(self._fault)
            stopped.__cause__ = error
            aborts.append((claim, stopped))
        return Instructions([], [], aborts, has_more=False)


def _run(driver: Driver, call: Call) -> Event:
    """Run a call on this thread, and return the event that reports it."""
    thread = threading.get_ident()
    _calls_by_thread[thread] = own = _DriverCall(driver, call)
    _context_call.set(own)
    cancel_check.set(call.should_stop)
    start = time.perf_counter()
    cpu_start = time.thread_time()
    try:
        return partial(State.call_finished, call=call, chunks=call.stage.work.run(call.batch))
    except Retry:
        # Not the error itself, whose frames hold GPU memory that the next try may need.
        return partial(State.call_raised, call=call, error=Retry())
    except BaseException as error:  # Even SystemExit must end its call.
        return partial(State.call_raised, call=call, error=error)
    finally:
        call.batch.report.seconds = time.perf_counter() - start
        call.batch.report.cpu_seconds = time.thread_time() - cpu_start
        _calls_by_thread.pop(thread, None)
        _context_call.set(None)
        cancel_check.set(None)


def _deliver(delivery: Delivery) -> bool:
    """Hand a span to its receiver, and return False if it was on a GPU that has been lost."""
    claim, span, given = delivery
    outcome: Outcome
    if isinstance(given, BaseException):
        outcome = given
    else:
        try:
            outcome = part_of(on_host(given.chunk), given.box, claim.stage.held_box(span))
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


def part_of(array: NDArray[Any], held: Box, wanted: Box) -> NDArray[Any]:
    """Return the voxels `wanted` of an array that holds the voxels `held`, with no copy."""
    return array if wanted == held else array[slices_within(wanted, held)]


def _prepare(preparation: Callable[[], None]) -> None:
    # The first call meets the same error, and reports it with its chunk.
    with suppress(Exception):
        preparation()


def _trim_device(reference: weakref.ref[Driver]) -> None:
    if (driver := reference()) is not None:
        driver.device.trim()


class _ThreadPool:
    """Daemon threads that hold no reference to their engine while they are idle.

    A task never waits for a thread: if all are busy, as behind a slow server, one is added.
    `on_idle` is called once all have been without a task for a while.
    """

    def __init__(self, count: int, on_idle: Callable[[], None]) -> None:
        self.unfinished_tasks = 0
        self._on_idle = on_idle
        self._tasks: queue.SimpleQueue[Callable[[], None] | None] = queue.SimpleQueue()
        self._lock = threading.Lock()
        self._threads: list[threading.Thread] = []
        self._finished_at = 0.0
        for _ in range(count):
            self._add_thread()

    def submit(self, task: Callable[[], None]) -> None:
        with self._lock:
            if self.unfinished_tasks == len(self._threads):
                self._add_thread()
            self.unfinished_tasks += 1
        self._tasks.put(task)

    def stop(self) -> None:
        """End the threads after the tasks so far. It takes no lock, so a finalizer may call it."""
        self._tasks.put(None)

    def join(self, deadline: float) -> None:
        for thread in list(self._threads):
            if thread is not threading.current_thread():
                thread.join(max(0.0, deadline - time.monotonic()))

    def _add_thread(self) -> None:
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
                idle_seconds = time.monotonic() - self._finished_at
                if not self.unfinished_tasks and idle_seconds >= _IDLE_SECONDS:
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
                    self.unfinished_tasks -= 1
                    self._finished_at = time.monotonic()
            timeout = _IDLE_SECONDS


# Reads that ops make for themselves


class NestedRead:
    """Finds the running calls that wait for one claim, and whether the claim can ever end.

    A call that waits lends its worker and its slot, or the read might never get one. It may read
    from any engine, poll, or leave the read to another thread. Make this before the claim is
    submitted: it raises `InputError` if the claim needs the caller's own result.
    """

    def __init__(self, driver: Driver, claim: Claim) -> None:
        self.is_awaited = False
        """Whether a call surely waits for the claim."""
        self._driver = driver
        self._claim: Claim | None = claim
        self._waiters: dict[_DriverCall, bool] = {}
        """The calls that are blocked on it, and whether each wait is certain."""
        self._candidates: list[_DriverCall] = []
        """The calls that ran when it was made. No other can have had a thread make it."""
        self._searched_at = 0.0
        self._asleep_since = (0.0, 0.0)
        """A time by the clock, and by the process's CPU time."""
        thread = threading.current_thread()
        if (own := _own_call()) is not None:
            _record_wait(own.call, claim)
            self.is_awaited = True
            # It may have other work to do before it waits.
            self._block(own, claim, is_sure=False)
        elif thread is not threading.main_thread() and not thread.name.startswith("chunkplan-"):
            self._candidates = list(_calls_by_thread.copy().values())

    def find_waiters(self) -> None:
        """Block the calls for which this thread waits or polls. It raises on a circle of reads."""
        if (claim := self._claim) is None:
            return
        if (own := _own_call()) is not None:
            found = {own: True}
        elif self._candidates:
            found = self._search(claim)
        else:
            return
        for waiter, is_sure in found.items():
            if self._waiters.get(waiter) not in (True, is_sure):
                self._driver.send(partial(State.nest, claim=claim))
                self._block(waiter, claim, is_sure=is_sure)

    def end(self) -> None:
        """Unblock the calls that waited."""
        claim = self._claim
        self._claim = None
        self._candidates = []
        if claim is not None and (self.is_awaited or self._waiters):
            self._unblock_all(claim)

    def _block(self, waiter: _DriverCall, claim: Claim, *, is_sure: bool) -> None:
        if is_sure:
            _record_wait(waiter.call, claim)
            self.is_awaited = True
        waiter.driver.send(partial(State.block, call=waiter.call, claim=claim, is_sure=is_sure))
        with _waits_lock:
            self._waiters[waiter] = is_sure
        if self._claim is None:
            self._unblock_all(claim)

    def _unblock_all(self, claim: Claim) -> None:
        with _waits_lock:
            _waits[:] = [each for each in _waits if each[1] is not claim]
            waiters = self._waiters
            self._waiters = {}
        for driver, call in waiters:
            driver.send(partial(State.unblock, call=call, claim=claim))

    def _search(self, claim: Claim) -> dict[_DriverCall, bool]:
        """Return the calls that wait for this thread, once the engine has stalled."""
        now = time.perf_counter()
        event_at = self._driver.state.now
        is_known = any(self._waiters.copy().values())
        if is_known or now - max(event_at, self._searched_at) < _STALL_SECONDS:
            return {}
        self._searched_at = now
        running = _calls_by_thread.copy().items()
        calls = {thread: each for thread, each in running if each in self._candidates}
        is_asleep = self._has_slept(now, event_at)
        if found := _threads_waiting_for_this_one(calls):
            return {calls[thread]: is_sure or is_asleep for thread, is_sure in found.items()}
        own = [each for each in calls.values() if each.driver is self._driver]
        if not is_asleep or any(claim in job.claims for each in own for job in each.call.jobs):
            return {}
        return {each: False for each in own if each.call.stage.work.needs_core}

    def _has_slept(self, now: float, event_at: float) -> bool:
        """Return whether the engine has had no event for a while, and the process no work."""
        since, cpu_then = self._asleep_since
        if event_at < since and now - since < _SLEEP_SECONDS:
            return False
        cpu_now = time.process_time()
        self._asleep_since = (now, cpu_now)
        return event_at < since and cpu_now - cpu_then <= _MAX_SLEEPING_CPU_FRACTION * (now - since)


def _own_call() -> _DriverCall | None:
    """Return the call that this thread runs, or whose context it has, as dask's threads do."""
    own = _context_call.get()
    return own if own is not None and own in _calls_by_thread.copy().values() else None


def _record_wait(call: Call, claim: Claim) -> None:
    """Note a wait, or raise if the claim needs the call's own stage through any such waits."""
    with _waits_lock:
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
        if claim.depth <= _MAX_NESTING_DEPTH:
            _waits.append((call, claim))
            return
        doomed = _claims_on(call)
        for waiter, awaited in sorted(_waits, key=lambda wait: -wait[1].depth):
            if awaited in doomed:
                doomed |= _claims_on(waiter)
    message = (
        f"{call.stage.name} is the last of over {_MAX_NESTING_DEPTH} ops that each read a "
        "pipeline for themselves; does one of them read itself?"
    )
    # All at once. Each call on the way would be split and retried, and go as deep again.
    for each in sorted(doomed, key=lambda each: each.depth):
        if each.depth:
            each.receiver.abort(InputError(message))
    raise InputError(message)


def _claims_on(call: Call) -> set[Claim]:
    return {claim for job in call.jobs for claim in job.claims.copy()}


def _threads_waiting_for_this_one(threads: Collection[int]) -> dict[int, bool]:
    """Return those of the threads that may wait for this one, and whether each surely does.

    It is sure if one has this thread or its task's future at hand. One that waits on an event or
    a queue that this thread has may be waiting for something else. Python does not say who started
    a thread, or who handed it its work. Only the stacks do.
    """
    frames = sys._current_frames()  # noqa: SLF001
    theirs = [
        (thread, module, value)
        for thread in threads
        for module, value in _locals(frames.get(thread), _run.__code__)
        if issubclass(type(value), (threading.Thread, *_SIGNALS))
    ]
    del frames
    if not theirs:
        return {}
    ours = [value for _, value in _locals(sys._getframe(1))]  # noqa: SLF001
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
    """Yield the local values of each frame that is not chunkplan's, with its module's name."""
    while frame is not None and frame.f_code is not stop:
        module = str(frame.f_globals.get("__name__"))
        if not module.startswith("chunkplan."):
            for value in list(frame.f_locals.values()):
                # Such as the futures that `wait` was given.
                is_several = module in _WAITING_MODULES and type(value) in (set, list)
                yield from ((module, each) for each in (tuple(value) if is_several else [value]))
        frame = frame.f_back


# All the drivers of the process


def _all_drivers() -> list[Driver]:
    # Unlike a loop over the values, this is safe while another thread makes a driver.
    return [driver for each in _drivers.valuerefs() if (driver := each()) is not None]


def collect_dropped_engines() -> None:
    """Free the engines that only a cycle keeps, as a named pipeline does, once they hold much.

    Python cannot see their size. Without this, a loop that drops ten such engines of 100 MB each
    peaks at 1,003 MB, and with it at 344 MB.
    """
    global _min_held_bytes

    def held_bytes() -> int:
        return sum(driver.state.cache.held_bytes for driver in _all_drivers())

    _min_held_bytes = min(_min_held_bytes, held_bytes())
    if held_bytes() > _min_held_bytes + _MAX_UNCOLLECTED_BYTES:
        gc.collect()
        _min_held_bytes = held_bytes()


@atexit.register
def _stop_all() -> None:
    drivers = _all_drivers()
    for driver in drivers:
        driver.stop()
    build.dismiss()
    # A thread still inside a kernel when the interpreter goes down can crash the process.
    with suppress(KeyboardInterrupt):
        for driver in drivers:
            driver.join()


def _reset_after_fork() -> None:
    """Start afresh in a child, whose first read would wait for ever for its parent's threads."""
    global _waits_lock
    _waits_lock = threading.Lock()
    _waits.clear()
    _calls_by_thread.clear()
    _context_call.set(None)
    for driver in _all_drivers():
        driver.reset(driver.state.cache.budget_bytes, driver.state.slots.workers, threads=0)


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_reset_after_fork)
