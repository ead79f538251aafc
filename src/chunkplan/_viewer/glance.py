"""The engine's progress, for a plan too large to make under the scheduler's lock."""

from __future__ import annotations

from collections.abc import Sequence, Set

from chunkplan._devices import Piece
from chunkplan._graph.plan import Forecast
from chunkplan._graph.stage import Stage
from chunkplan._grid import Box, ChunkSet, Index
from chunkplan._schedule.driver import Driver


class Glance:
    """It is copied stage by stage, so that no work is held up for long."""

    def __init__(self, driver: Driver) -> None:
        self._driver = driver
        self._held: dict[str, ChunkSet] = {}
        with driver.inspect() as state:
            self._lookup = state.lookup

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
        return self._lookup(stage_key, span)

    def forecast(self, stage: Stage, chunks: int, waits: bool) -> Forecast | None:
        with self._driver.inspect() as state:
            return state.forecast(stage, chunks, waits)
