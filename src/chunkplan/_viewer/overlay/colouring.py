"""The three ways to colour a stage's chunks: by state, by call, and by what is held in full."""

from __future__ import annotations

import enum
import itertools
from collections import defaultdict
from collections.abc import Sequence

import numpy as np

from chunkplan._graph.node import Node
from chunkplan._graph.plan import StagePlan
from chunkplan._graph.stage import Stage
from chunkplan._grid import ArrayInfo, Box, ChunkSet
from chunkplan._schedule.cache import Held
from chunkplan._schedule.driver import Driver
from chunkplan._viewer.overlay import looks
from chunkplan._viewer.overlay.cells import Lattice, Marks

Coloured = tuple[tuple[int, ChunkSet], ...]
_CALLS_REMEMBERED = 4096


class Colouring(enum.Enum):
    STATE = "by state"
    CALL = "by call"
    COVERAGE = "coverage"


def by_state(stage: Stage, plan: StagePlan, driver: Driver) -> Coloured:
    """A set for each of `looks.STATES`. No two overlap."""
    regions = (each for each in _held_regions(stage, plan, driver) if each.made.is_prefetch)
    ahead = plan.held.within(ChunkSet.of_spans(each.span for each in regions))
    waiting = plan.compute.without(plan.running).without(plan.failed)
    return tuple(enumerate([plan.held.without(ahead), ahead, waiting, plan.running, plan.failed]))


def _held_regions(stage: Stage, plan: StagePlan, driver: Driver) -> set[Held]:
    with driver.inspect() as state:
        held = state.held(stage)
    return {each for span in plan.held.spans() for each in held.overlapping(span)}


class CallColours:
    """A call keeps its colour, and calls that are first seen together get different ones."""

    def __init__(self) -> None:
        self._looks: dict[int, int] = {}
        self._next = itertools.cycle(looks.CALLS)

    def of(self, stage: Stage, plan: StagePlan, driver: Driver) -> Coloured:
        calls: dict[int, list[Box]] = defaultdict(list)
        with driver.inspect() as state:
            for call, chunks in state.running_calls(stage).items():
                if chunks := chunks.within(plan.running):
                    calls[call.number] += chunks.spans()
        for each in _held_regions(stage, plan, driver):
            calls[each.made.call].append(each.span)
        if len(self._looks) > _CALLS_REMEMBERED:
            self._looks = {n: self._looks[n] for n in self._looks.keys() & calls.keys()}
        for number in sorted(calls.keys() - self._looks.keys()):
            self._looks[number] = next(self._next)
        spans: dict[int, list[Box]] = defaultdict(list)
        for number, own in calls.items():
            spans[self._looks[number]] += own
        shown = ChunkSet.of_spans([*plan.held.spans(), *plan.running.spans()])
        coloured = [(look, shown.within(ChunkSet.of_spans(spans[look]))) for look in sorted(spans)]
        return ((looks.NO_CALL, plan.compute), *coloured)


def coverage(
    node: Node, finest: ArrayInfo, view: Box, axes: Sequence[int], driver: Driver
) -> list[Marks]:
    """Where `node` holds full-resolution chunks of any tiling. `view` is in voxels of `finest`."""
    with driver.inspect() as state:
        tilings = state.stages_held(node.lineage, 0)
        held = [(tiling.grid.chunks, state.held(tiling).regions()) for tiling in tilings]
    elsewhere, here = [], []
    for chunks, regions in held:
        lattice = Lattice.of(node.info(0), chunks, finest, finest)
        ends = np.array([(each.span.start, each.span.stop) for each in regions])
        is_here = np.ones(len(ends), bool)
        for axis, (own, side) in enumerate(zip(lattice.stage_axes, lattice.sides, strict=True)):
            if own is not None and axis not in axes:
                starts, stops = ends[:, :, own].T * side
                is_here &= (starts < view.stop[axis]) & (stops > view.start[axis])
                ends[:, :, own] = 0, 1
        near, every = (
            ChunkSet.of_spans(itertools.starmap(Box, np.unique(each, axis=0).tolist()))
            for each in (ends[is_here], ends)
        )
        elsewhere.append(Marks(lattice, ((looks.ELSEWHERE, every.without(near)),)))
        here.append(Marks(lattice, ((looks.COVERED, near),)))
    return [*elsewhere, *here]
