"""The interface through which pipelines, the viewer and the exporter use an engine.

Work goes in as claims and reads. What comes back is a snapshot, which never changes.
"""

from __future__ import annotations

import threading
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence, Set
from contextlib import contextmanager
from dataclasses import replace
from functools import partial
from typing import Any, NamedTuple

from numpy.typing import NDArray

from chunkplan._devices import DeviceChoice, Piece, Placements, Remote
from chunkplan._errors import Cancelled, ChunkplanError
from chunkplan._graph.plan import Forecast, Plan, StagePlan, made_from, plan_read
from chunkplan._graph.stage import Resources, Stage
from chunkplan._graph.summaries import Summaries
from chunkplan._grid import Box, ChunkSet, Index, Shape
from chunkplan._grid.box import at
from chunkplan._kernels.cache import compile_count
from chunkplan._pipeline.memory import budget_for
from chunkplan._pipeline.request import (
    Check,
    Collector,
    DeferredRequest,
    Mosaic,
    Request,
    finish_pass,
    in_thread,
)
from chunkplan._schedule.cache import FinishedCall
from chunkplan._schedule.claims import Backlog, Claim, Outcome, Receiver, Tier
from chunkplan._schedule.costs import Cost
from chunkplan._schedule.driver import Driver, collect_dropped_engines, part_of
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

# Holding a cheap result fills as much new memory again as its reader gets, to save next to nothing.
_MAX_CHEAP_HELD_BYTES = 64 * 2**20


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
        self.resources = Resources(budget_bytes, choice, Placements(choice), Summaries())
        """What stages are built with. `configure` replaces it."""
        self._wanted_device = str(device).lower()
        self._fuses = fuses
        self._compiles_before = compile_count()
        self._driver = Driver(budget_bytes, workers, choice)
        self._configuring = threading.Lock()

    # Work

    def claim(self, claims: Sequence[Claim], replacing: Sequence[Claim] = ()) -> None:
        """Start on the claims. Jobs that they share with those they replace carry on.

        A claim whose stage needs a pass starts that, at its own tier, and then waits for it.
        """
        waiting = [each for each in claims if each.stage.pending_passes]
        self._driver.replace(replacing, [each for each in claims if each not in waiting])
        for claim in waiting:
            in_thread(partial(self._claim_after_passes, claim))

    def _claim_after_passes(self, claim: Claim) -> None:
        def check_wanted() -> None:
            if claim.is_released:
                raise Cancelled("the claim was released")

        try:
            self.summarise(claim.stage.passes, claim.tier, check_wanted)
            self._driver.replace([], [claim])
        except Exception as error:
            if not claim.is_released:
                claim.receiver.abort(error)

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
        taker = collector or Mosaic(stage, box)
        if stage.work.is_cheap and box.size * stage.dtype.itemsize > _MAX_CHEAP_HELD_BYTES:
            options.setdefault("keeps", False)

        def start() -> Request:
            backlog = Backlog.of_box(stage, box, self._driver.state.cache.budget_bytes)
            return Request(self._driver, stage, backlog, taker, tier, **options)

        if not (box.size and (passes := stage.pending_passes)):
            return start()
        return DeferredRequest(partial(self.summarise, passes, tier), start)

    def summarise(self, passes: Sequence[Stage], tier: Tier, check_cancelled: Check) -> None:
        """Finish passes in turn, and wait for them. Their summaries tell how far they are."""
        for stage in passes:
            if stage.is_pending:
                finish_pass(self._driver, stage, tier, check_cancelled)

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
                epoch = old.epoch + has_moved
                new = Resources(budget_bytes, choice, Placements(choice), old.summaries, epoch)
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
        self.resources.summaries.clear()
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
