"""Held chunks and the memory budget."""

from __future__ import annotations

import math
from collections import OrderedDict
from collections.abc import Hashable, Iterable, Iterator
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from chunkplan._devices import Chunk, Piece
from chunkplan._graph.stage import Stage
from chunkplan._grid import Box, ChunkGrid, Index, SpanMap
from chunkplan._grid.box import intersect

# --- What is remembered of where held chunks came from. None of it keeps a pipeline alive.


class Made(NamedTuple):
    """The call that computed a chunk. All of a call's chunks share one."""

    call: int
    """Its serial number in the engine."""
    batch_size: int
    """Without the padding that filled its bucket."""
    seconds: float
    """Of the whole call, less any wait for a compile."""
    device: str
    is_prefetch: bool


class Tiling(NamedTuple):
    """A stage that holds chunks."""

    key: str
    lineage: str
    level: int
    grid: ChunkGrid
    epoch: int | None


# --- Held chunks and the memory budget.

# The most recently used chunks keep this share of the budget however cheap they are, or old
# results of a costly op would push out what is on screen.
_RECENT_SHARE = 4
# Work in flight leaves up to this share to chunks that cost this many times what its own do.
_SPARED_SHARE = 2
_DEARER = 8
# Room is made ahead for waiting jobs up to this share, which also covers their own objects.
_AHEAD_SHARE = 8
# Python's own objects for each held region get room too, up to a share.
_OBJECT_BYTES = 1024
_OBJECTS_SHARE = 32
_MIN_SECONDS_PER_BYTE = 1e-12
# A region is on screen if this share of it is. A plane through a large one would spare it all.
_SHOWN_SHARE = 4


@dataclass(slots=True, eq=False)
class Held:
    """The result of one job. It is pinned and evicted whole."""

    stage_key: str
    span: Box
    piece: Piece
    nbytes: int
    """It counts even while the chunk is only on a GPU, so there is always room to fetch it."""
    made: Made
    pins: int = 0
    """How many jobs will read it. A pinned chunk is never evicted."""
    worth: float | None = None
    """The key of its queue in `Cache.aged`, if it is there."""

    @property
    def chunk(self) -> Chunk:
        return self.piece.chunk


class Cache:
    """Evicts so that held chunks and running calls fit the budget.

    Past the recent ones, the next to go is the one whose age over its seconds per byte is
    greatest. So a chunk stays in proportion to its cost, and even the dearest goes in the end.
    Chunks that are on screen do not age.
    """

    def __init__(self, budget_bytes: int) -> None:
        self.budget_bytes = budget_bytes
        self.held_bytes = 0
        self.pinned_bytes = 0
        """The part of `held_bytes` that cannot be evicted."""
        self.reserved_bytes = 0
        """Promised to the results of jobs."""
        self.landing_bytes = 0
        """The part of `reserved_bytes` whose jobs are running."""
        self.working_bytes = 0
        """Promised to the blocks of running calls."""
        self.lent_bytes = 0
        """Taken by buffers outside the engine, such as an export's shards."""
        self.pooled_bytes = 0
        """Of buffers that wait to be used again. Room is left for them, as for waiting jobs."""
        self.peak_bytes = 0
        self.evictions = 0
        self.stages: dict[str, SpanMap[Held]] = {}
        self.stage_bytes: dict[str, int] = {}
        self.seconds_per_byte: dict[str, float] = {}
        self.tilings: dict[str, Tiling] = {}
        """All three for exactly the keys of `stages`."""
        self.screens: dict[str, dict[Hashable, Box]] = {}
        """The spans that are on screen, by their stage's key and by who shows them."""
        self.shown: OrderedDict[Held, None] = OrderedDict()
        """The regions on screen that have no pins."""
        self.shown_bytes = 0
        self.recent: OrderedDict[Held, None] = OrderedDict()
        """Least recently used first. With `aged` and `shown`, exactly the chunks with no pins."""
        self.recent_bytes = 0
        self.aged: dict[float, OrderedDict[Held, int]] = {}
        """A queue, never empty, for each power of two of seconds per byte. Values are times."""
        self._time = 0
        """In bytes that have aged."""
        self._count = 0

    def __iter__(self) -> Iterator[Held]:
        return (held for chunks in self.stages.values() for held in chunks.regions())

    @property
    def free_bytes(self) -> int:
        """What could still be promised, by evicting."""
        promised = self.reserved_bytes + self.working_bytes + self.lent_bytes
        return self.budget_bytes - self.pinned_bytes - promised

    @property
    def idle_bytes(self) -> int:
        """What could still be promised without evicting what is on screen."""
        return self.free_bytes - self.shown_bytes

    def get(self, stage_key: str, index: Index) -> Held | None:
        """Safe to call from any thread, with no lock."""
        chunks = self.stages.get(stage_key)
        return None if chunks is None else chunks.get(index)

    def overlapping(self, stage_key: str, span: Box) -> list[Held]:
        """Likewise."""
        chunks = self.stages.get(stage_key)
        return [] if chunks is None else chunks.overlapping(span)

    def spared_bytes(self, seconds_per_byte: float) -> int:
        """What work on chunks of this cost should not make room for itself by evicting."""
        about = sum(
            self.stage_bytes[key]
            for key, cost in self.seconds_per_byte.items()
            if cost > _DEARER * seconds_per_byte
        )
        objects = self.budget_bytes // _OBJECTS_SHARE if about else 0
        return min(about, self.budget_bytes // _SPARED_SHARE) + objects

    def add(
        self,
        stage: Stage,
        span: Box,
        piece: Piece,
        seconds_per_byte: float,
        made: Made,
        pins: int = 0,
    ) -> Held:
        if isinstance(chunk := piece.chunk, np.ndarray):
            chunk.setflags(write=False)
        key = stage.key
        size = chunk.nbytes
        if (chunks := self.stages.get(key)) is None:
            self.tilings[key] = Tiling(key, stage.lineage, stage.level, stage.grid, stage.epoch)
            chunks = self.stages[key] = SpanMap()
        chunks.add(held := Held(key, span, piece, size, made, pins))
        self.stage_bytes[key] = self.stage_bytes.get(key, 0) + size
        self.seconds_per_byte[key] = seconds_per_byte
        self.held_bytes += size
        self._count += 1
        if pins:
            self.pinned_bytes += size
        else:
            self._offer(held)
        return held

    def discard(self, held: Held) -> None:
        """Of a chunk with no pins."""
        self._withdraw(held)
        key = held.stage_key
        self.stages[key].remove(held)
        self.stage_bytes[key] -= held.nbytes
        if not self.stages[key]:
            del self.stages[key], self.stage_bytes[key]
            del self.seconds_per_byte[key], self.tilings[key]
        self.held_bytes -= held.nbytes
        self._count -= 1

    def clear(self, stage_keys: Iterable[str]) -> None:
        """Discard those of the stages' chunks that have no pins."""
        chunks = (held for key in stage_keys for held in self.stages[key].regions())
        for held in [held for held in chunks if not held.pins]:
            self.discard(held)

    def show(self, stage_key: str, owner: Hashable, span: Box) -> None:
        self.screens.setdefault(stage_key, {})[owner] = span
        self._touch_all(stage_key, span)

    def hide(self, stage_key: str, owner: Hashable) -> None:
        if (span := self.screens.get(stage_key, {}).pop(owner, None)) is not None:
            if not self.screens[stage_key]:
                del self.screens[stage_key]
            self._touch_all(stage_key, span)

    def touch(self, held: Held) -> None:
        if not held.pins:
            self._withdraw(held)
            self._offer(held)

    def pin(self, held: Held) -> None:
        if not held.pins:
            self._withdraw(held)
            self.pinned_bytes += held.nbytes
        held.pins += 1

    def unpin(self, held: Held) -> None:
        held.pins -= 1
        if not held.pins:
            self._offer(held)
            self.pinned_bytes -= held.nbytes

    def make_room(self, *, is_awaited: bool) -> None:
        """Only work that `is_awaited` may push out what is on screen to have room to spare."""
        in_calls = self.landing_bytes + self.working_bytes + self.lent_bytes
        ahead = min(self.reserved_bytes - self.landing_bytes, self.budget_bytes // _AHEAD_SHARE)
        objects = _OBJECT_BYTES * self._count
        spare = max(ahead, self.pooled_bytes) + min(objects, self.budget_bytes // _OBJECTS_SHARE)
        most = self.budget_bytes - in_calls
        if self.held_bytes > most - spare:
            self._evict(most - spare, spares_shown=not is_awaited)
            self._evict(most, spares_shown=False)
        self.peak_bytes = max(self.peak_bytes, self.held_bytes + in_calls)

    def _evict(self, held_bytes: int, *, spares_shown: bool) -> None:
        if self.held_bytes <= held_bytes:
            return
        in_flight = self.pinned_bytes + self.landing_bytes + self.working_bytes + self.lent_bytes
        self._age(self.budget_bytes // _RECENT_SHARE - in_flight)
        while self.held_bytes > held_bytes:
            # A view larger than the cache must leave room for the inputs of its next chunks.
            if not self.aged and self.shown and not spares_shown:
                held = next(iter(self.shown))
            elif self.aged or self.recent:
                if not self.aged:
                    self._age(self.recent_bytes - 1)
                held = next(iter(self.aged[max(self.aged, key=self._staleness)]))
            else:
                return
            self.discard(held)
            self.evictions += held.span.size

    def _touch_all(self, stage_key: str, span: Box) -> None:
        for held in self.overlapping(stage_key, span):
            self.touch(held)

    def _staleness(self, worth: float) -> float:
        return (self._time - next(iter(self.aged[worth].values()))) / worth

    def _age(self, recent_bytes: int) -> None:
        while self.recent and self.recent_bytes > recent_bytes:
            held, _ = self.recent.popitem(last=False)
            self.recent_bytes -= held.nbytes
            cost = max(self.seconds_per_byte[held.stage_key], _MIN_SECONDS_PER_BYTE)
            held.worth = 2.0 ** round(math.log2(cost))
            self.aged.setdefault(held.worth, OrderedDict())[held] = self._time
            self._time += held.nbytes

    def _offer(self, held: Held) -> None:
        spans = self.screens.get(held.stage_key)
        if spans and any(_is_shown(held.span, span) for span in spans.values()):
            self.shown[held] = None
            self.shown_bytes += held.nbytes
            return
        self.recent[held] = None
        self.recent_bytes += held.nbytes

    def _withdraw(self, held: Held) -> None:
        if held in self.shown:
            del self.shown[held]
            self.shown_bytes -= held.nbytes
            return
        if held.worth is None:
            del self.recent[held]
            self.recent_bytes -= held.nbytes
            return
        del self.aged[held.worth][held]
        if not self.aged[held.worth]:
            del self.aged[held.worth]
        held.worth = None


def _is_shown(region: Box, screen: Box) -> bool:
    return _SHOWN_SHARE * intersect(region, screen).size >= region.size
