"""The cache: the regions that an engine holds, and the accounts of its memory budget."""

from __future__ import annotations

import math
from collections import OrderedDict
from collections.abc import Hashable, Iterable, Iterator
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np

from chunkplan._devices import Piece
from chunkplan._graph.stage import Stage
from chunkplan._grid import Box, Index, Shape, SpanMap
from chunkplan._grid.box import intersect

# A share of N is one Nth, here of the budget. The most recently used chunks keep theirs however
# cheap they are, or old results of a costly op would push out what is on screen.
_RECENT_SHARE = 4
# Work in flight leaves up to this share to chunks that cost this many times what its own do.
_PROTECTED_SHARE = 2
_PROTECTED_COST_RATIO = 8
# Room is made ahead for waiting jobs up to this share, which also covers their own objects.
_AHEAD_SHARE = 8
# Python's own objects for each held region get room too, up to a share.
_OBJECT_BYTES = 1024
_OBJECTS_SHARE = 32
# The scheduler's own take about this much however little is held. A tiny budget cannot spare it.
_MIN_OBJECTS_BYTES = 2**19
_TINY_BUDGET_BYTES = 2**22
_MIN_SECONDS_PER_BYTE = 1e-12
# A region is on screen if this share of it is. A plane through a large one would spare it all.
_SHOWN_SHARE = 4


class FinishedCall(NamedTuple):
    """The call that computed a chunk. All of a call's chunks share one."""

    call: int
    """Its serial number in the engine."""
    batch_size: int
    """Its blocks, without the padding that filled its bucket."""
    seconds: float
    """The time of the whole call, less any wait for a compile."""
    device: str
    is_prefetch: bool


@dataclass(slots=True, eq=False)
class HeldRegion:
    """The result of one job. It is pinned and evicted whole."""

    stage_key: str
    span: Box
    piece: Piece
    nbytes: int
    """Its size counts even while it is only on a GPU, so there is always room to fetch it."""
    made: FinishedCall
    pins: int = 0
    """How many jobs will read it. A pinned region is never evicted."""
    worth: float | None = None
    """The key of its queue in `Cache.aged`, if it is there."""


@dataclass(slots=True, eq=False)
class HeldStage:
    """The held regions of one stage. Unlike a `Stage`, it keeps no pipeline alive."""

    lineage: str
    level: int
    chunk_shape: Shape
    epoch: int | None
    regions: SpanMap[HeldRegion] = field(default_factory=SpanMap)
    nbytes: int = 0
    seconds_per_byte: float = 0.0
    """What its chunks would cost to compute again."""


class Cache:
    """Holds regions, and evicts them so that they and the running calls fit the budget.

    Past the recent ones, the next to go is the one whose age over its seconds per byte is
    greatest. So a region stays in proportion to its cost, and even the dearest goes in the end.
    Regions that are on screen do not age.
    """

    def __init__(self, budget_bytes: int) -> None:
        self.budget_bytes = budget_bytes
        self.held_bytes = 0
        self.pinned_bytes = 0
        """The part of `held_bytes` that cannot be evicted."""
        self.reserved_bytes = 0
        """The memory promised to the results and guided inputs of all jobs."""
        self.running_bytes = 0
        """The part of `reserved_bytes` that is for the results of running jobs."""
        self.working_bytes = 0
        """The memory promised to the blocks of running calls."""
        self.lent_bytes = 0
        """The memory taken by buffers outside the engine, such as an export's shards."""
        self.pooled_bytes = 0
        """The size of the pool's idle buffers. Room is left for them, as for waiting jobs."""
        self.peak_bytes = 0
        self.evictions = 0
        self.stages: dict[str, HeldStage] = {}
        """Exactly the stages that hold a region, by their key."""
        self.screens: dict[str, dict[Hashable, Box]] = {}
        """The spans that are on screen, by their stage's key and by who shows them."""
        self.shown: OrderedDict[HeldRegion, None] = OrderedDict()
        """The regions on screen. With `recent` and `aged`, exactly the regions with no pins."""
        self.shown_bytes = 0
        self.recent: OrderedDict[HeldRegion, None] = OrderedDict()
        """The regions that were used last, in the order of their use."""
        self.recent_bytes = 0
        self.aged: dict[float, OrderedDict[HeldRegion, int]] = {}
        """A queue, never empty, for each power of two of seconds per byte. Values are times."""
        self._aged_bytes = 0
        """The clock of those times: all the bytes that have ever entered `aged`."""
        self._region_count = 0

    def __iter__(self) -> Iterator[HeldRegion]:
        return (held for stage in self.stages.values() for held in stage.regions.regions())

    @property
    def free_bytes(self) -> int:
        """The memory that could still be promised, by evicting."""
        promised = self.reserved_bytes + self.working_bytes + self.lent_bytes
        return self.budget_bytes - self.pinned_bytes - promised

    @property
    def idle_bytes(self) -> int:
        """The memory that idle work could be promised, which evicts nothing on screen."""
        return self.free_bytes - self.shown_bytes

    def get(self, stage_key: str, index: Index) -> HeldRegion | None:
        """Return the region that holds a chunk. It needs no lock."""
        stage = self.stages.get(stage_key)
        return None if stage is None else stage.regions.get(index)

    def overlapping(self, stage_key: str, span: Box) -> list[HeldRegion]:
        """Return the regions that hold any of a span. It needs no lock."""
        stage = self.stages.get(stage_key)
        return [] if stage is None else stage.regions.overlapping(span)

    def protected_bytes(self, seconds_per_byte: float) -> int:
        """Return how much is held that is too costly to evict for work of this cost."""
        threshold = _PROTECTED_COST_RATIO * seconds_per_byte
        size = sum(
            each.nbytes for each in self.stages.values() if each.seconds_per_byte > threshold
        )
        objects = self.budget_bytes // _OBJECTS_SHARE if size else 0
        return min(size, self.budget_bytes // _PROTECTED_SHARE) + objects

    def add(
        self,
        stage: Stage,
        span: Box,
        piece: Piece,
        seconds_per_byte: float,
        made: FinishedCall,
        pins: int = 0,
    ) -> HeldRegion:
        """Hold a job's result, and make it read-only."""
        if isinstance(chunk := piece.chunk, np.ndarray):
            chunk.setflags(write=False)
        held = HeldRegion(stage.key, span, piece, chunk.nbytes, made, pins)
        if (entry := self.stages.get(stage.key)) is None:
            entry = HeldStage(stage.lineage, stage.level, stage.grid.chunks, stage.epoch)
            self.stages[stage.key] = entry
        entry.regions.add(held)
        entry.nbytes += held.nbytes
        entry.seconds_per_byte = seconds_per_byte
        self.held_bytes += held.nbytes
        self._region_count += 1
        if pins:
            self.pinned_bytes += held.nbytes
        else:
            self._enqueue(held)
        return held

    def discard(self, held: HeldRegion) -> None:
        """Remove a region that has no pins."""
        self._dequeue(held)
        entry = self.stages[held.stage_key]
        entry.regions.remove(held)
        entry.nbytes -= held.nbytes
        if not entry.regions:
            del self.stages[held.stage_key]
        self.held_bytes -= held.nbytes
        self._region_count -= 1

    def clear(self, stage_keys: Iterable[str]) -> None:
        """Discard those of the stages' regions that have no pins."""
        for key in list(stage_keys):
            for held in self.stages[key].regions.regions():
                if not held.pins:
                    self.discard(held)

    def show(self, stage_key: str, owner: Hashable, span: Box) -> None:
        """Count a span as on screen until its owner hides it."""
        self.screens.setdefault(stage_key, {})[owner] = span
        for held in self.overlapping(stage_key, span):
            self.touch(held)

    def hide(self, stage_key: str, owner: Hashable) -> None:
        if (span := self.screens.get(stage_key, {}).pop(owner, None)) is not None:
            if not self.screens[stage_key]:
                del self.screens[stage_key]
            for held in self.overlapping(stage_key, span):
                self.touch(held)

    def touch(self, held: HeldRegion) -> None:
        """Mark a region as the most recently used."""
        if not held.pins:
            self._dequeue(held)
            self._enqueue(held)

    def pin(self, held: HeldRegion) -> None:
        if not held.pins:
            self._dequeue(held)
            self.pinned_bytes += held.nbytes
        held.pins += 1

    def unpin(self, held: HeldRegion) -> None:
        held.pins -= 1
        if not held.pins:
            self._enqueue(held)
            self.pinned_bytes -= held.nbytes

    def make_room(self, *, is_awaited: bool) -> None:
        """Evict until running calls fit, and then for room to spare.

        Only work that `is_awaited` may push out what is on screen to have that spare room.
        """
        in_calls = self.running_bytes + self.working_bytes + self.lent_bytes
        ahead = min(self.reserved_bytes - self.running_bytes, self.budget_bytes // _AHEAD_SHARE)
        objects = min(_OBJECT_BYTES * self._region_count, self.budget_bytes // _OBJECTS_SHARE)
        if self.budget_bytes > _TINY_BUDGET_BYTES:
            objects = max(objects, _MIN_OBJECTS_BYTES)
        spare = max(ahead, self.pooled_bytes) + objects
        limit = self.budget_bytes - in_calls
        if self.held_bytes > limit - spare:
            self._evict(limit - spare, keeps_shown=not is_awaited)
            self._evict(limit, keeps_shown=False)
        self.peak_bytes = max(self.peak_bytes, self.held_bytes + in_calls)

    def _evict(self, max_held_bytes: int, *, keeps_shown: bool) -> None:
        if self.held_bytes <= max_held_bytes:
            return
        in_flight = self.pinned_bytes + self.running_bytes + self.working_bytes + self.lent_bytes
        self._age(self.budget_bytes // _RECENT_SHARE - in_flight)
        while self.held_bytes > max_held_bytes:
            # A view larger than the cache must leave room for the inputs of its next chunks.
            if not self.aged and self.shown and not keeps_shown:
                held = next(iter(self.shown))
            elif self.aged or self.recent:
                if not self.aged:
                    self._age(self.recent_bytes - 1)
                held = next(iter(self.aged[max(self.aged, key=self._staleness)]))
            else:
                return
            self.discard(held)
            self.evictions += held.span.size

    def _staleness(self, worth: float) -> float:
        return (self._aged_bytes - next(iter(self.aged[worth].values()))) / worth

    def _age(self, max_recent_bytes: int) -> None:
        while self.recent and self.recent_bytes > max_recent_bytes:
            held, _ = self.recent.popitem(last=False)
            self.recent_bytes -= held.nbytes
            cost = max(self.stages[held.stage_key].seconds_per_byte, _MIN_SECONDS_PER_BYTE)
            held.worth = 2.0 ** round(math.log2(cost))
            self.aged.setdefault(held.worth, OrderedDict())[held] = self._aged_bytes
            self._aged_bytes += held.nbytes

    def _enqueue(self, held: HeldRegion) -> None:
        spans = self.screens.get(held.stage_key)
        if spans and any(_is_shown(held.span, span) for span in spans.values()):
            self.shown[held] = None
            self.shown_bytes += held.nbytes
        else:
            self.recent[held] = None
            self.recent_bytes += held.nbytes

    def _dequeue(self, held: HeldRegion) -> None:
        if held in self.shown:
            del self.shown[held]
            self.shown_bytes -= held.nbytes
        elif held.worth is None:
            del self.recent[held]
            self.recent_bytes -= held.nbytes
        else:
            del self.aged[held.worth][held]
            if not self.aged[held.worth]:
                del self.aged[held.worth]
            held.worth = None


def _is_shown(region: Box, screen: Box) -> bool:
    return _SHOWN_SHARE * intersect(region, screen).size >= region.size
