"""Held chunks and the memory budget."""

from __future__ import annotations

import math
from collections import OrderedDict
from collections.abc import Iterator, Set
from dataclasses import dataclass

import numpy as np

from chunkplan._devices import Chunk
from chunkplan._grid import Index

# The most recently used chunks keep this share of the budget however cheap they are, or old
# results of a costly op would push out what is on screen.
_RECENT_SHARE = 4
# Work in flight leaves up to this share to chunks that cost this many times what its own do.
_SPARED_SHARE, _DEARER = 2, 8
# Room is made ahead for waiting jobs up to this share, which also covers their own objects.
_AHEAD_SHARE = 8
# Python's own objects for each held chunk get room too, up to a share.
_OBJECT_BYTES, _OBJECTS_SHARE = 1024, 32
_LEAST_SECONDS_PER_BYTE = 1e-12


@dataclass(slots=True, eq=False)
class Held:
    stage_key: str
    index: Index
    chunk: Chunk
    nbytes: int
    """It counts even while the chunk is only on a GPU, so there is always room to fetch it."""
    pins: int = 0
    """How many jobs will read it. A pinned chunk is never evicted."""
    worth: float | None = None
    """The key of its queue in `Cache.aged`, if it is there."""


class Cache:
    """Evicts so that held chunks and running calls fit the budget.

    Past the recent ones, the next to go is the one whose age over its seconds per byte is
    greatest. So a chunk stays in proportion to its cost, and even the dearest goes in the end.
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
        self.peak_bytes = 0
        self.evictions = 0
        self.stages: dict[str, dict[Index, Held]] = {}
        self.seconds_per_byte: dict[str, float] = {}
        """For exactly the keys of `stages`."""
        self.recent: OrderedDict[Held, None] = OrderedDict()
        """Least recently used first. With `aged`, exactly the chunks that have no pins."""
        self.recent_bytes = 0
        self.aged: dict[float, OrderedDict[Held, int]] = {}
        """A queue, never empty, for each power of two of seconds per byte. Values are times."""
        self._time = 0
        """In bytes that have aged."""
        self._count = 0

    def __iter__(self) -> Iterator[Held]:
        return (held for chunks in self.stages.values() for held in chunks.values())

    @property
    def free_bytes(self) -> int:
        """What could still be promised, by evicting."""
        return self.budget_bytes - self.pinned_bytes - self.reserved_bytes - self.working_bytes

    def get(self, stage_key: str, index: Index) -> Held | None:
        """Safe to call from any thread, with no lock."""
        chunks = self.stages.get(stage_key)
        return None if chunks is None else chunks.get(index)

    def indices(self, stage_key: str) -> Set[Index]:
        return self.stages.get(stage_key, {}).keys()

    def spared_bytes(self, seconds_per_byte: float) -> int:
        """What work on chunks of this cost should not make room for itself by evicting."""
        dear = (
            self.stages[key]
            for key, cost in self.seconds_per_byte.items()
            if cost > _DEARER * seconds_per_byte
        )
        about = sum(len(chunks) * next(iter(chunks.values())).nbytes for chunks in dear)
        objects = self.budget_bytes // _OBJECTS_SHARE if about else 0
        return min(about, self.budget_bytes // _SPARED_SHARE) + objects

    def add(self, stage_key: str, index: Index, chunk: Chunk, seconds_per_byte: float) -> Held:
        if isinstance(chunk, np.ndarray):
            chunk.flags.writeable = False
        held = Held(stage_key, index, chunk, chunk.nbytes)
        self.stages.setdefault(stage_key, {})[index] = held
        self.seconds_per_byte[stage_key] = seconds_per_byte
        self.held_bytes += held.nbytes
        self._count += 1
        self._offer(held)
        return held

    def discard(self, held: Held) -> None:
        """Of a chunk with no pins."""
        self._withdraw(held)
        chunks = self.stages[held.stage_key]
        del chunks[held.index]
        if not chunks:
            del self.stages[held.stage_key], self.seconds_per_byte[held.stage_key]
        self.held_bytes -= held.nbytes
        self._count -= 1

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

    def make_room(self) -> None:
        in_calls = self.landing_bytes + self.working_bytes
        ahead = min(self.reserved_bytes - self.landing_bytes, self.budget_bytes // _AHEAD_SHARE)
        objects = _OBJECT_BYTES * self._count
        spare = ahead + min(objects, self.budget_bytes // _OBJECTS_SHARE)
        self.evict_down_to(self.budget_bytes - in_calls - spare)
        self.peak_bytes = max(self.peak_bytes, self.held_bytes + in_calls)

    def evict_down_to(self, held_bytes: int) -> None:
        if self.held_bytes <= held_bytes:
            return
        in_flight = self.pinned_bytes + self.landing_bytes + self.working_bytes
        self._age(self.budget_bytes // _RECENT_SHARE - in_flight)
        while self.held_bytes > held_bytes and (self.aged or self.recent):
            if not self.aged:
                self._age(self.recent_bytes - 1)
            self.discard(next(iter(self.aged[max(self.aged, key=self._staleness)])))
            self.evictions += 1

    def _staleness(self, worth: float) -> float:
        return (self._time - next(iter(self.aged[worth].values()))) / worth

    def _age(self, recent_bytes: int) -> None:
        while self.recent and self.recent_bytes > recent_bytes:
            held, _ = self.recent.popitem(last=False)
            self.recent_bytes -= held.nbytes
            cost = max(self.seconds_per_byte[held.stage_key], _LEAST_SECONDS_PER_BYTE)
            held.worth = 2.0 ** round(math.log2(cost))
            self.aged.setdefault(held.worth, OrderedDict())[held] = self._time
            self._time += held.nbytes

    def _offer(self, held: Held) -> None:
        self.recent[held] = None
        self.recent_bytes += held.nbytes

    def _withdraw(self, held: Held) -> None:
        if held.worth is None:
            del self.recent[held]
            self.recent_bytes -= held.nbytes
            return
        del self.aged[held.worth][held]
        if not self.aged[held.worth]:
            del self.aged[held.worth]
        held.worth = None
