"""Held chunks and the memory budget."""

from __future__ import annotations

from collections import OrderedDict
from collections.abc import Set
from dataclasses import dataclass
from typing import Any

from numpy.typing import NDArray

from chunkplan._grid import Index


@dataclass(slots=True, eq=False)
class Held:
    stage_key: str
    index: Index
    array: NDArray[Any]
    pins: int = 0
    """How many jobs will read it. A pinned chunk is never evicted."""


class Cache:
    """Evicts the least recently used chunks so that held plus promised bytes fit the budget."""

    def __init__(self, budget_bytes: int) -> None:
        self.budget_bytes = budget_bytes
        self.held_bytes = 0
        self.pinned_bytes = 0
        """The part of `held_bytes` that cannot be evicted."""
        self.reserved_bytes = 0
        """Promised to the results of jobs."""
        self.working_bytes = 0
        """Promised to the blocks of running calls."""
        self.peak_bytes = 0
        self.evictions = 0
        self.stages: dict[str, dict[Index, Held]] = {}
        self.evictable: OrderedDict[Held, None] = OrderedDict()
        """Exactly the chunks with no pins, least recently used first."""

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

    def add(self, stage_key: str, index: Index, array: NDArray[Any]) -> Held:
        array.flags.writeable = False
        held = Held(stage_key, index, array)
        self.stages.setdefault(stage_key, {})[index] = held
        self.evictable[held] = None
        self.held_bytes += array.nbytes
        return held

    def touch(self, held: Held) -> None:
        if not held.pins:
            self.evictable.move_to_end(held)

    def pin(self, held: Held) -> None:
        if not held.pins:
            del self.evictable[held]
            self.pinned_bytes += held.array.nbytes
        held.pins += 1

    def unpin(self, held: Held) -> None:
        held.pins -= 1
        if not held.pins:
            self.evictable[held] = None
            self.pinned_bytes -= held.array.nbytes

    def make_room(self) -> None:
        promised = self.reserved_bytes + self.working_bytes
        self.evict_down_to(self.budget_bytes - promised)
        self.peak_bytes = max(self.peak_bytes, self.held_bytes + promised)

    def evict_down_to(self, held_bytes: int) -> None:
        while self.held_bytes > held_bytes and self.evictable:
            held, _ = self.evictable.popitem(last=False)
            chunks = self.stages[held.stage_key]
            del chunks[held.index]
            if not chunks:
                del self.stages[held.stage_key]
            self.held_bytes -= held.array.nbytes
            self.evictions += 1
