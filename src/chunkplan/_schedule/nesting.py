"""Reads that ops make for themselves: which calls wait for each, and whether it can ever end.

A call that waits lends its worker and its slot, or the read might never get one. It may read from
any engine, poll, or leave the read to another thread.
"""

from __future__ import annotations

import os
import queue
import sys
import threading
import time
from collections.abc import Collection, Iterator
from concurrent.futures import Future
from types import CodeType, FrameType
from typing import Any

from chunkplan._errors import InputError
from chunkplan._schedule.driver import Driver, Running, own_call, running
from chunkplan._schedule.job import Call, Claim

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
        claim, self._claim = self._claim, None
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
            calls, self._calls = self._calls, {}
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
