"""The engine's progress, for a plan too large to make under the scheduler's lock."""

from __future__ import annotations

from collections.abc import Set

from chunkplan._devices import Chunk
from chunkplan._graph.plan import Forecast
from chunkplan._graph.stage import Stage
from chunkplan._grid import Index
from chunkplan._schedule.driver import Driver


class Glance:
    """It is copied stage by stage, so that no work is held up for long."""

    def __init__(self, driver: Driver) -> None:
        self._driver = driver
        self._held: dict[str, Set[Index]] = {}
        with driver.inspect() as state:
            self._lookup = state.lookup

    def held(self, stage: Stage) -> Set[Index]:
        if stage.key not in self._held:
            with self._driver.inspect() as state:
                self._held[stage.key] = set(state.held(stage))
        return self._held[stage.key]

    def running(self, stage: Stage) -> Set[Index]:
        with self._driver.inspect() as state:
            return set(state.running(stage))

    def failed(self, stage: Stage) -> Set[Index]:
        with self._driver.inspect() as state:
            return set(state.failed(stage))

    def lookup(self, stage_key: str, index: Index) -> Chunk:
        return self._lookup(stage_key, index)

    def forecast(self, stage: Stage, chunks: int, waits: bool) -> Forecast | None:
        with self._driver.inspect() as state:
            return state.forecast(stage, chunks, waits)
