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
from chunkplan._grid import ArrayInfo, Box, ChunkSet, Index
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
    with driver.inspect() as state:
        made = state.made(stage)
    ahead = ChunkSet.of_indices(i for i in plan.held if (m := made.get(i)) and m.is_prefetch)
    waiting = plan.compute.without(plan.running).without(plan.failed)
    return tuple(enumerate([plan.held.without(ahead), ahead, waiting, plan.running, plan.failed]))


class CallColours:
    """A call keeps its colour, and calls that are first seen together get different ones."""

    def __init__(self) -> None:
        self._looks: dict[int, int] = {}
        self._next = itertools.cycle(looks.CALLS)

    def of(self, stage: Stage, plan: StagePlan, driver: Driver) -> Coloured:
        with driver.inspect() as state:
            made = state.made(stage)
            calls = {i: c.number for i in plan.running if (c := state.running_call(stage, i))}
        calls |= {i: each.call for i in plan.held if (each := made.get(i))}
        if len(self._looks) > _CALLS_REMEMBERED:
            self._looks = {n: self._looks[n] for n in self._looks.keys() & calls.values()}
        for number in sorted(set(calls.values()) - self._looks.keys()):
            self._looks[number] = next(self._next)
        chunks: dict[int, list[Index]] = defaultdict(list)
        for index, number in calls.items():
            chunks[self._looks[number]].append(index)
        coloured = [(look, ChunkSet.of_indices(chunks[look])) for look in sorted(chunks)]
        return ((looks.NO_CALL, plan.compute), *coloured)


def coverage(
    node: Node, finest: ArrayInfo, view: Box, axes: Sequence[int], driver: Driver
) -> list[Marks]:
    """Where `node` holds full-resolution chunks of any tiling. `view` is in voxels of `finest`."""
    with driver.inspect() as state:
        held = [(t.grid.chunks, list(state.held(t))) for t in state.stages_held(node.lineage, 0)]
    elsewhere, here = [], []
    for chunks, listed in held:
        lattice, indices = Lattice.of(node.info(0), chunks, finest, finest), np.array(listed)
        is_here = np.ones(len(indices), bool)
        for axis, (own, side) in enumerate(zip(lattice.stage_axes, lattice.sides, strict=True)):
            if own is not None and axis not in axes:
                starts = indices[:, own] * side
                is_here &= (starts < view.stop[axis]) & (starts + side > view.start[axis])
                indices[:, own] = 0
        near, every = (
            ChunkSet.of_indices(map(tuple, np.unique(each, axis=0).tolist()))
            for each in (indices[is_here], indices)
        )
        elsewhere.append(Marks(lattice, ((looks.ELSEWHERE, every.without(near)),)))
        here.append(Marks(lattice, ((looks.COVERED, near),)))
    return [*elsewhere, *here]
