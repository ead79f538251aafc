"""The walk from a box back through the stages. The scheduler's jobs come from it too."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Set
from dataclasses import dataclass
from typing import Protocol

from chunkplan._graph.stage import Stage
from chunkplan._grid import Box, ChunkSet, Index, Shape


@dataclass(frozen=True)
class StagePlan:
    """What a read asks of one stage. The sets hold chunk indices.

    Attributes
    ----------
    name : str
    chunks : tuple of int
        The shape of a chunk, in voxels of the level.
    asked, held, compute : set
        `asked` is split between `held` and `compute`.
    running, failed : set
        Subsets of `compute`. Reading a failed chunk again retries it.
    """

    name: str
    chunks: Shape
    asked: ChunkSet
    held: ChunkSet
    compute: ChunkSet
    running: ChunkSet
    failed: ChunkSet


@dataclass(frozen=True)
class Plan:
    """What reading `box` at `level` would take, at the moment when the plan was made.

    Attributes
    ----------
    stages : tuple of StagePlan
        First to output. Stages that nothing is asked of, because a later one holds all that
        it is asked for, are left out.
    stops : str or None
        Why the walk could not go further, else None.
    seconds : float or None
        An estimate, or None until each stage with work to do has been measured.
    """

    level: int
    box: Box
    stages: tuple[StagePlan, ...]
    stops: str | None
    seconds: float | None


class Progress(Protocol):
    """What the engine knows of each stage's chunks."""

    def held(self, stage: Stage) -> Set[Index]: ...
    def running(self, stage: Stage) -> Set[Index]: ...
    def failed(self, stage: Stage) -> Set[Index]: ...
    def seconds_for(self, stage: Stage, chunks: int) -> float | None: ...


def needs(stage: Stage, first: Index, last: Index) -> list[tuple[Stage, Box]]:
    """The span of each input's chunks that the chunks from `first` to `last` are made from.

    A stage's reads move in step with its chunks, so two corners answer for all between them.
    """
    boxes = stage.reads(first)
    if last != first:
        boxes = tuple(Box(a.start, b.stop) for a, b in zip(boxes, stage.reads(last), strict=True))
    return [(each, each.covering(box)) for each, box in zip(stage.inputs, boxes, strict=True)]


def plan_read(output: Stage, box: Box, progress: Progress) -> Plan:
    spans: dict[str, list[Box]] = defaultdict(list, {output.key: [output.covering(box)]})
    stages: list[StagePlan] = []
    seconds: float | None = 0.0
    for stage in reversed(output.upstream):
        if stage.key not in spans:
            continue
        asked = ChunkSet.of_spans(spans[stage.key])
        held = asked.among(progress.held(stage))
        compute = asked.without(held)
        running = compute.among(progress.running(stage))
        failed = compute.among(progress.failed(stage))
        stages.append(
            StagePlan(stage.name, stage.grid.chunks, asked, held, compute, running, failed)
        )
        for span in compute.spans():
            for each, needed in needs(stage, span.start, tuple(i - 1 for i in span.stop)):
                spans[each.key].append(needed)
        more = progress.seconds_for(stage, len(compute)) if compute else 0.0
        seconds = None if seconds is None or more is None else seconds + more
    return Plan(output.level, box, tuple(reversed(stages)), None, seconds)
