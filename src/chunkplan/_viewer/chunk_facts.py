"""Find the chunk under the pointer, and say what is known of it."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import numpy as np

from chunkplan._graph.plan import StagePlan
from chunkplan._graph.stage import Stage
from chunkplan._grid import Box, ChunkSet, Index
from chunkplan._grid.box import at, intersect
from chunkplan._schedule.driver import Driver
from chunkplan._viewer.overlay.cells import Lattice
from chunkplan._wording import duration_text, shape_text, size_text

_RAY_POINTS = 200


@dataclass(frozen=True)
class Pick:
    name: str
    stage: Stage
    index: Index
    lattice: Lattice


@dataclass(frozen=True)
class Painted:
    """The stage that the overlay shows."""

    stage: Stage
    plan: StagePlan
    lattice: Lattice
    view: Box
    """In voxels of the finest level."""

    def pick_along(self, start: Mapping[int, float], ahead: Mapping[int, float]) -> Pick | None:
        """In 3D, on the line through two points."""
        axes, origin = list(start), np.array([*start.values()])
        step = np.array([ahead[axis] for axis in axes]) - origin
        sides = np.take([self.view.start, self.view.stop], axes, axis=1) - 0.5
        crossings = np.sort((sides - origin) / np.where(step == 0, 1e-30, step), axis=0)
        near, far = crossings[0].max(), crossings[1].min()
        along = np.linspace(near, far, _RAY_POINTS)[1:-1] if near < far else ()
        return self.pick([dict(zip(axes, origin + each * step, strict=True)) for each in along])

    def pick(self, ray: Sequence[Mapping[int, float]]) -> Pick | None:
        """The chunk whose state shows. `ray` is points on the displayed axes, nearest first."""
        plan, columns = self.plan, dict.fromkeys(map(self._column, ray))
        centre = (np.add(self.view.start, self.view.stop) - 1) / 2
        middle = self._column(dict(enumerate(centre))).start
        for chunks in (plan.failed, plan.running, plan.compute, plan.held):
            for column in columns:
                if (index := self._nearest(chunks, column, middle)) is not None:
                    return Pick(plan.name, self.stage, index, self.lattice)
        return None

    def _column(self, point: Mapping[int, float]) -> Box:
        start, stop = [0] * len(self.plan.chunks), list(self.stage.grid.shape)
        for axis, position in point.items():
            if (own := self.lattice.stage_axes[axis]) is not None:
                start[own] = int((position + 0.5) // self.lattice.sides[axis])
                stop[own] = start[own] + 1
        return Box(start, stop)

    def _nearest(self, chunks: ChunkSet, column: Box, middle: Index) -> Index | None:
        found = [
            tuple(min(max(i, a), b - 1) for i, a, b in zip(middle, s.start, s.stop, strict=True))
            for span in chunks.spans()
            if (s := intersect(span, column)).size
        ]
        return min(found, key=lambda index: _distance(index, middle), default=None)


def facts_about(pick: Pick, driver: Driver) -> list[str]:
    """Lines of text. It takes the scheduler's lock."""
    stage, index = pick.stage, pick.index
    with driver.inspect() as state:
        held = state.held(stage).get(index)
        call = next((c for c, own in state.running_calls(stage).items() if index in own), None)
        error, forecast = state.error(stage, index), state.forecast(stage, 1, False)
        is_queued = state.is_queued(stage, index)
    box = stage.grid.box(index)
    lines = [
        f"Chunk {index} of {pick.name}, level {stage.level}",
        f"{shape_text(box.shape)} voxels, {size_text(stage.span_bytes(at(index)))}",
    ]
    if held is not None:
        made = held.made
        whole = f"{duration_text(made.seconds)} on {made.device}"
        return [
            *lines,
            "State: held" + ", prefetched" * made.is_prefetch,
            f"Cost: {duration_text(made.seconds / made.batch_size)}",
            f"Batch: {made.batch_size} in call {made.call:,} ({whole})",
        ]
    cost = "not measured yet" if forecast is None else f"about {duration_text(forecast.seconds)}"
    if call is not None:
        batch = f"Batch: {call.blocks // call.op_calls} in call {call.number:,}"
        return [*lines, "State: running", f"Cost: {cost}", batch]
    if error is not None:
        return [*lines, "State: failed", f"Error: {error}"]
    return [*lines, "State: to compute" + ", queued" * is_queued, f"Cost: {cost}"]


def _distance(a: Index, b: Index) -> int:
    return sum(abs(i - j) for i, j in zip(a, b, strict=True))
