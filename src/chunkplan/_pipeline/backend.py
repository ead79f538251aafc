"""The interface through which pipelines, the viewer and the exporter use an engine.

Work goes in as claims and reads. What comes back is a snapshot, which never changes.
"""

from __future__ import annotations

import math
import queue
import threading
import time
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence, Set
from contextlib import contextmanager, suppress
from dataclasses import replace
from typing import Any, NamedTuple, Protocol

import numpy as np
from numpy.typing import NDArray

from chunkplan._devices import DeviceChoice, Piece, Placements, Remote
from chunkplan._errors import Cancelled, ChunkplanError, InputError
from chunkplan._graph.plan import Forecast, Plan, StagePlan, made_from, plan_read
from chunkplan._graph.stage import Resources, Stage
from chunkplan._grid import Box, ChunkSet, Index, Shape
from chunkplan._grid.box import at, intersect, slices_within
from chunkplan._kernels.cache import compile_count
from chunkplan._pipeline.memory import budget_for, memory_limit
from chunkplan._public import Public
from chunkplan._schedule.cache import FinishedCall
from chunkplan._schedule.claims import Backlog, Claim, Outcome, Receiver, Tier
from chunkplan._schedule.costs import Cost
from chunkplan._schedule.driver import Driver, NestedRead, collect_dropped_engines, part_of
from chunkplan._schedule.state import State
from chunkplan._schedule.stats import (
    INTERVAL_SECONDS,
    INTERVALS_KEPT,
    EngineStats,
    FrozenDict,
    StageStats,
    TimedCall,
    Times,
)

__all__ = [
    "INTERVALS_KEPT",
    "INTERVAL_SECONDS",
    "Backend",
    "ChunkStatus",
    "Claim",
    "Collector",
    "Cost",
    "EngineSettings",
    "EngineStats",
    "FinishedCall",
    "Outcome",
    "Request",
    "StageStats",
    "Tier",
    "TimedCall",
    "Times",
    "claim_on_box",
    "claim_on_chunks",
]

# A read finishes its good chunks, so that a retry has only the bad ones to compute.
# Past this many bad ones it gives up.
_MAX_FAILED_CHUNKS = 256
# Waking the thread that waits for a read costs more than copying a smaller chunk.
_MIN_HANDED_BYTES = 2**20
# A Ctrl-C that comes just before a wait, or to another thread, does not end that wait.
_POLL_SECONDS = 0.2
# A call that waits for this thread is found only between waits, so the first are short.
_FIRST_POLL_SECONDS = 0.01
# Finding the limit reads several files, which a small read would notice.
_MAX_UNCHECKED_BYTES = 2**27


class EngineSettings(NamedTuple):
    """How an engine is set."""

    wanted_device: str
    """The device as it was asked for: "auto", "cpu", "cuda" or "cuda:N"."""
    budget_bytes: int
    workers: int
    fuses: bool
    is_paused: bool
    is_closed: bool


class RunningCall(NamedTuple):
    """A call that is under way."""

    number: int
    batch_size: int
    chunks: ChunkSet


class ChunkStatus(NamedTuple):
    """What an engine knows of one chunk."""

    made: FinishedCall | None
    """The call that computed it, if it is held."""
    running: RunningCall | None
    error: str | None
    is_queued: bool
    forecast: Forecast | None


def claim_on_box(stage: Stage, box: Box, tier: Tier, receiver: Receiver) -> Claim:
    """Return a claim on the chunks that a box of voxels touches, centre first."""
    return Claim(stage, Backlog.of_box(stage, box), tier, receiver)


def claim_on_chunks(
    stage: Stage,
    chunks: Iterable[Index],
    towards: Box,
    tier: Tier,
    receiver: Receiver,
    shown: Box | None = None,
) -> Claim:
    """Return a claim on chunks, nearest to the centre of `towards` first.

    The span `shown` counts as on screen until the claim is released.
    """
    backlog = Backlog(stage, ChunkSet.of_indices(chunks).spans(), towards)
    return Claim(stage, backlog, tier, receiver, shown)


class Backend:
    """An engine's cache, scheduler and device, in this process. Any thread may use it.

    Only `settings`, `resources`, `last_event_at` and `peek` take no lock, so the GUI thread uses
    no others.
    """

    def __init__(self, device: str, budget_bytes: int, workers: int, *, fuses: bool) -> None:
        collect_dropped_engines()
        choice = DeviceChoice(device, budget_bytes)
        self.resources = Resources(budget_bytes, choice, Placements(choice))
        """What stages are built with. `configure` replaces it."""
        self._wanted_device = str(device).lower()
        self._fuses = fuses
        self._compiles_before = compile_count()
        self._driver = Driver(budget_bytes, workers, choice)
        self._configuring = threading.Lock()

    # Work

    def claim(self, claims: Sequence[Claim], replacing: Sequence[Claim] = ()) -> None:
        """Start on the claims. Jobs that they share with those they replace carry on."""
        self._driver.replace(replacing, claims)

    def release(self, claims: Sequence[Claim]) -> None:
        """Drop the work that only these claims want."""
        self._driver.replace(claims, [])

    def read(
        self,
        stage: Stage,
        box: Box,
        collector: Collector | None = None,
        tier: Tier = Tier.READ,
        **options: Any,
    ) -> Request:
        """Start to read a box, by default into a new array. `options` are fields of `Claim`."""
        return Request(self._driver, stage, box, collector or Mosaic(stage, box), tier, **options)

    def peek(self, stage: Stage, index: Index) -> NDArray[Any] | None:
        """Return a chunk if it is held on the host."""
        if (held := self._driver.state.cache.get(stage.key, index)) is None:
            return None
        box, chunk = held.piece
        array = chunk.host if isinstance(chunk, Remote) else chunk
        return None if array is None else part_of(array, box, stage.held_box(at(index)))

    # Plans and chunks

    def plan(
        self,
        stage: Stage,
        box: Box,
        names: Mapping[str, str],
        back_to: str | None = None,
        parts: Sequence[Box] = (),
        *,
        is_large: bool = False,
    ) -> Plan:
        """Return `plan_read` as of now. A large plan lets work go on while it is made."""
        if is_large:
            return plan_read(stage, box, _StagewiseProgress(self._driver), names, back_to, parts)
        with self._driver.inspect() as state:
            return plan_read(stage, box, state, names, back_to, parts)

    def made_from(self, stage: Stage, index: Index, names: Mapping[str, str]) -> list[StagePlan]:
        """Return all that one chunk is made from, held or not, first stage first."""
        return made_from(stage, index, _StagewiseProgress(self._driver), names)

    def held(self, stage: Stage, among: Iterable[Box]) -> dict[Box, FinishedCall]:
        """Return the held regions that overlap some spans, and the call that made each."""
        with self._driver.inspect() as state:
            regions = state.held(stage)
        found = (each for span in among for each in regions.overlapping(span))
        return FrozenDict((each.span, each.made) for each in found)

    def running(self, stage: Stage) -> tuple[RunningCall, ...]:
        """Return a stage's calls that are under way."""
        with self._driver.inspect() as state:
            return _running_calls(state, stage)

    def chunk_status(self, stage: Stage, index: Index) -> ChunkStatus:
        """Return what is known of one chunk."""
        with self._driver.inspect() as state:
            held = state.held(stage).get(index)
            lane = state.jobs.lanes.get(stage.key)
            calls = _running_calls(state, stage)
            return ChunkStatus(
                made=None if held is None else held.made,
                running=next((call for call in calls if index in call.chunks), None),
                error=state.jobs.failures.get(stage.key, {}).get(index),
                is_queued=lane is not None and index in lane.jobs,
                forecast=state.forecast(stage, 1, False),
            )

    def coverage(self, lineage: str) -> tuple[tuple[Shape, tuple[Box, ...]], ...]:
        """Return a node's held spans at level 0, for each shape of chunk that has any."""
        with self._driver.inspect() as state:
            held = [
                (stage.chunk_shape, stage.regions.regions())
                for stage in state.cache.stages.values()
                if stage.lineage == lineage and stage.level == 0 and not state.is_stale(stage)
            ]
        return tuple((chunks, tuple(each.span for each in regions)) for chunks, regions in held)

    # Statistics

    @property
    def last_event_at(self) -> float:
        """The `time.perf_counter` at which anything last happened in the scheduler."""
        return self._driver.state.now

    def screen_count(self) -> int:
        """Return how many claims have chunks on screen."""
        with self._driver.inspect() as state:
            return sum(map(len, state.cache.screens.values()))

    def stats(self) -> EngineStats:
        """Return the engine's memory and work."""
        gpu = self.resources.device.gpu
        with self._driver.inspect() as state:
            return EngineStats(
                budget_bytes=state.cache.budget_bytes,
                held_bytes=state.cache.held_bytes,
                peak_bytes=state.cache.peak_bytes,
                evictions=state.cache.evictions,
                jobs=sum(len(lane.jobs) for lane in state.jobs.lanes.values()),
                compiles=compile_count() - self._compiles_before,
                device_bytes=gpu.cache.held_bytes if gpu else 0,
                uploaded_bytes=gpu.bus.uploaded_bytes if gpu else 0,
                downloaded_bytes=gpu.bus.downloaded_bytes if gpu else 0,
                notices=self.resources.device.notices,
            )

    def stage_stats(self, names: Mapping[str, str]) -> dict[str, StageStats]:
        """Return batch statistics by stage name. `names` are by lineage."""
        with self._driver.inspect() as state:
            return FrozenDict((name, state.stats(lineage)) for lineage, name in names.items())

    # Settings and memory

    @property
    def settings(self) -> EngineSettings:
        """How the engine is set now."""
        return EngineSettings(
            self._wanted_device,
            self.resources.budget_bytes,
            self._driver.state.slots.workers,
            self._fuses,
            self._driver.state.is_paused,
            self._driver.is_closed,
        )

    def configure(self, device: str | None = None, memory: str | int | None = None) -> None:
        """Change the device or the budget. It may take seconds, and changes nothing if it raises.

        Reads under way end on the device that they began on, and idle work there is aborted.
        """
        with self._configuring:
            if self._driver.is_closed:
                raise ChunkplanError("the engine is closed")
            old = self.resources
            budget_bytes = old.budget_bytes if memory is None else budget_for(memory)
            wanted = self._wanted_device if device is None else str(device).lower()
            if device is None or wanted == self._wanted_device:
                new = replace(old, budget_bytes=budget_bytes)
            else:
                choice = DeviceChoice(device, budget_bytes)
                choice.wait()
                old.device.wait()
                has_moved = choice.gpu is not None or old.device.gpu is not None
                new = Resources(budget_bytes, choice, Placements(choice), old.epoch + has_moved)
            self.resources = new
            self._wanted_device = wanted
            self._driver.device = new.device
            self._driver.send(lambda state: state.configure(budget_bytes, new.epoch))
            new.device.set_budget(budget_bytes)
            if new.device is not old.device:
                old.device.close()

    def pause(self, is_paused: bool) -> None:
        """Start no call while paused, except for reads that a program waits for."""
        self._driver.send(lambda state: state.pause(is_paused))

    def clear(self) -> None:
        """Forget failures, and every held chunk that no job is about to read."""
        self._driver.send(State.clear)
        self.resources.device.free()

    def forget(self, stage_key: str, span: Box, is_spent: Callable[[Box], bool]) -> None:
        """Drop the held regions in a span that the caller will not need again."""
        with self._driver.inspect() as state:
            state.forget(stage_key, span, is_spent)

    @contextmanager
    def lending(self, size_bytes: int) -> Iterator[None]:
        """Leave part of the budget to the caller's own buffers, inside a ``with``."""
        try:
            self._driver.send(lambda state: state.lend(size_bytes))
            yield
        finally:
            self._driver.send(lambda state: state.lend(-size_bytes))

    def close(self) -> None:
        """Fail pending reads, wait briefly for running calls and free the cache."""
        self._driver.stop()
        self._driver.join()
        self.resources.device.close()


def _running_calls(state: State, stage: Stage) -> tuple[RunningCall, ...]:
    return tuple(
        RunningCall(call.number, call.blocks // call.op_calls, ChunkSet.of_spans(call.batch.spans))
        for call in state.slots.calls
        if call.stage.key == stage.key
    )


class _StagewiseProgress:
    """The scheduler's progress, copied a stage at a time so that its lock is never held long."""

    def __init__(self, driver: Driver) -> None:
        self._driver = driver
        self._held: dict[str, ChunkSet] = {}

    def held_among(self, stage: Stage, chunks: ChunkSet) -> ChunkSet:
        if stage.key not in self._held:
            with self._driver.inspect() as state:
                regions = state.held(stage).regions()
            self._held[stage.key] = ChunkSet.of_spans(each.span for each in regions)
        return chunks.within(self._held[stage.key])

    def running(self, stage: Stage) -> ChunkSet:
        with self._driver.inspect() as state:
            return state.running(stage)

    def failed(self, stage: Stage) -> Set[Index]:
        with self._driver.inspect() as state:
            return set(state.failed(stage))

    def lookup(self, stage_key: str, span: Box) -> Sequence[Piece]:
        return self._driver.state.lookup(stage_key, span)

    def forecast(self, stage: Stage, chunks: int, waits: bool) -> Forecast | None:
        with self._driver.inspect() as state:
            return state.forecast(stage, chunks, waits)


class Request(Public):
    """What `Pipeline.request` returns. Any thread may use it."""

    __all__ = ("cancel", "done", "result")

    def __init__(
        self,
        driver: Driver,
        stage: Stage,
        box: Box,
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
        backlog = Backlog.of_box(stage, box, driver.state.cache.budget_bytes)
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
