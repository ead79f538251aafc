"""What a read would do: the chunks of each stage that it needs, and the dispatches that it runs.

The plan is a walk from a box back through the stages. The scheduler makes its jobs with the same
step, `Stage.needs`, so the plan is the schedule.
"""

from __future__ import annotations

import math
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence, Set
from dataclasses import dataclass, field, replace
from typing import NamedTuple, Protocol

from chunkplan._devices import Device, Piece, Retry
from chunkplan._errors import ChunkError, InputError
from chunkplan._graph.geometry import MAX_CHUNKS_PLANNED
from chunkplan._graph.kernel_op import FormulaOp
from chunkplan._graph.node import Node
from chunkplan._graph.op_node import OpNode
from chunkplan._graph.stage import POOLED_PREFIX, GuidedInput, Stage
from chunkplan._graph.steps import CompiledStep, Link
from chunkplan._grid import ArrayInfo, Box, ChunkSet, Index, Shape
from chunkplan._grid.box import at
from chunkplan._kernels.program import images_behind
from chunkplan._public import Public

# Reads that depend on values are followed chunk by chunk, and a plan must stay quick.
_MAX_CHUNKS_FOLLOWED = 4096


@dataclass(frozen=True)
class StagePlan(Public):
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
    compute_bytes : int
        The size of the chunks in `compute`.
    seconds : float or None
        How long they would keep the stage busy; None until it has been measured.
    """

    __all__ = (
        "asked",
        "chunks",
        "compute",
        "compute_bytes",
        "failed",
        "held",
        "name",
        "running",
        "seconds",
    )

    name: str
    chunks: Shape
    asked: ChunkSet
    held: ChunkSet
    compute: ChunkSet
    running: ChunkSet
    failed: ChunkSet
    compute_bytes: int
    seconds: float | None
    info: ArrayInfo = field(repr=False)
    key: str = field(repr=False, compare=False)


@dataclass(frozen=True)
class Plan:
    """What reading `box` at `level` would take, at the moment when the plan was made.

    Attributes
    ----------
    stages : tuple of StagePlan
        First to output. Stages that nothing is asked of, because a later one holds all that
        it is asked for, are left out.
    level : int
    box : Box
        In voxels of the level.
    stops : str or None
        Why the walk could not go further, else None. What lies beyond is in no set or figure.
    seconds : float or None
        An estimate, or None until each stage with work to do has been measured.
    read_bytes : int
        What would be read from the source, once decoded.
    hold_bytes : int
        The size of all the chunks that are asked for, held already or not. If that is over the
        budget, the read streams.
    """

    level: int
    box: Box
    stages: tuple[StagePlan, ...]
    stops: str | None
    seconds: float | None
    read_bytes: int
    hold_bytes: int


class Forecast(NamedTuple):
    """How long one stage's share of a read would take."""

    seconds: float
    """The time until its last call would end, were its inputs held."""
    core_seconds: float
    """The time of its calls, shared among all the workers."""
    call_seconds: float
    """The time of its smallest call."""


class Progress(Protocol):
    """What the engine knows of each stage's chunks."""

    def held_among(self, stage: Stage, chunks: ChunkSet) -> ChunkSet: ...
    def running(self, stage: Stage) -> ChunkSet: ...
    def failed(self, stage: Stage) -> Set[Index]: ...
    def lookup(self, stage_key: str, span: Box) -> Sequence[Piece]: ...
    def forecast(self, stage: Stage, chunks: int, waits: bool) -> Forecast | None: ...


def plan_read(
    output: Stage,
    box: Box,
    progress: Progress,
    names: Mapping[str, str],
    back_to: str | None = None,
    parts: Sequence[Box] = (),
) -> Plan:
    """Plan the read of `box`, or only of its `parts`. `names` has each stage's name by lineage.

    With `back_to`, the plan is made as if the stages after the one of that name held nothing.
    """
    first = {lineage for lineage, name in names.items() if name == back_to}
    later = (s for s in output.upstream if any(each.lineage in first for each in s.upstream[:-1]))
    as_empty = {stage.key for stage in later} if first else set()
    walked, stops = _walk(output, parts or [box], progress, names, as_empty)
    stages: list[StagePlan] = []
    forecasts: list[Forecast | None] = []
    read_bytes = 0
    hold_bytes = 0
    for stage, plan in reversed(walked):
        if plan.compute:
            waits = any(before.compute for before in stages)
            forecasts.append(forecast := progress.forecast(stage, len(plan.compute), waits))
            plan = replace(plan, seconds=None if forecast is None else forecast.seconds)
        stages.append(plan)
        hold_bytes += _bytes(stage, plan.asked)
        read_bytes += 0 if stage.inputs else plan.compute_bytes * stage.work.stored_per_voxel
    return Plan(
        output.level,
        box,
        tuple(stages),
        "; ".join(stops) or None,
        _total(forecasts),
        read_bytes,
        hold_bytes,
    )


def made_from(
    stage: Stage, chunk: Index, progress: Progress, names: Mapping[str, str]
) -> list[StagePlan]:
    """Return all that one chunk is made from, held or not, first stage first."""
    every = {each.key for each in stage.upstream}
    walked, _ = _walk(stage, [stage.grid.box(chunk)], progress, names, every, with_passes=False)
    return [plan for _, plan in reversed(walked[1:])]


def _walk(
    output: Stage,
    boxes: Sequence[Box],
    progress: Progress,
    names: Mapping[str, str],
    as_empty: Set[str],
    *,
    with_passes: bool = True,
) -> tuple[list[tuple[Stage, StagePlan]], list[str]]:
    """Walk from the output to the sources. Return each stage's plan, and why the walk stopped.

    Stages whose keys are in `as_empty` count as holding nothing. A pass holds the chunks that it
    has been over.
    """
    spans: dict[str, list[Box]] = defaultdict(list, {output.key: [*map(output.covering, boxes)]})
    found: dict[str, tuple[Stage, StagePlan]] = {}
    for stage in output.pending_passes if with_passes else ():
        assert stage.work.summary is not None
        spans[stage.key] += stage.work.summary.chunks.spans()
    stops = []
    for stage in reversed(output.with_passes):
        if stage.key not in spans:
            continue
        if sum(span.size for span in spans[stage.key]) > MAX_CHUNKS_PLANNED:
            raise InputError(
                f"the box takes over 2^62 chunks of {stage.name}; plan a smaller box or a coarser "
                "level"
            )
        asked = ChunkSet.of_spans(spans[stage.key])
        if stage.work.summary is not None:
            held = asked.without(stage.work.summary.missing())
        else:
            held = ChunkSet() if stage.key in as_empty else progress.held_among(stage, asked)
        compute = asked.without(held)
        running = compute.within(progress.running(stage))
        failed = compute.among(progress.failed(stage))
        sets = (asked, held, compute, running, failed)
        name = _unused(stage_name(stage, names), stage.level, found.keys())
        size = _bytes(stage, compute)
        plan = StagePlan(name, stage.grid.chunks, *sets, size, 0.0, stage.info, stage.key)
        found[name] = stage, plan
        for span in compute.spans():
            for each, needed in stage.needs(span):
                spans[each.key].append(needed)
        if stage.guided is not None and compute:
            reached, why = _follow(stage, stage.guided, compute, progress)
            if reached:
                spans[stage.guided.stage.key] += reached
            if why:
                stops.append(f"what {name} reads {why}")
    return list(found.values()), stops


def stage_name(stage: Stage, names: Mapping[str, str]) -> str:
    """Return a stage's name in plans. `names` are by lineage."""
    if stage.work.is_pooled:
        return POOLED_PREFIX + stage_name(stage.inputs[0], names).removeprefix(POOLED_PREFIX)
    return names.get(stage.lineage, stage.name)


def _unused(name: str, level: int, taken: Set[str]) -> str:
    """Make a name unique. A node has several stages in a plan if several levels are read."""
    if name in taken:
        name += f" at level {level}"
    while name in taken:
        name += "'"
    return name


def _follow(
    stage: Stage, guided: GuidedInput, chunks: ChunkSet, progress: Progress
) -> tuple[set[Box], str]:
    """Return the spans that `chunks` read of the guided input, and why there may be more."""
    if len(chunks) > _MAX_CHUNKS_FOLLOWED:
        limit = f"{_MAX_CHUNKS_FOLLOWED:,}"
        return set(), f"depends on its field, and is followed for at most {limit} chunks at once"
    reached = set()
    unknown = 0
    refusal = ""
    for chunk in chunks:
        try:
            for each, span in stage.needs(at(chunk)):
                if len(progress.held_among(each, ChunkSet.of_spans([span]))) < span.size:
                    raise Retry
            reached.add(guided.stage.covering(guided.reach(chunk, progress.lookup).box))
        except Retry:
            unknown += 1
        except ChunkError as error:
            refusal = f"is refused: {error}"
    if unknown:
        share = f"{unknown:,} of {len(chunks):,}"
        return reached, f"depends on its field's values, which are not held for {share} chunks"
    return reached, refusal


def _bytes(stage: Stage, chunks: ChunkSet) -> int:
    return sum(map(stage.span_bytes, chunks.spans()))


def _total(forecasts: list[Forecast | None]) -> float | None:
    """Estimate a read's time. Stages overlap, so it is the slowest after one call of each other.

    It is longer if there are too few workers for that.
    """
    known = [each for each in forecasts if each is not None]
    if len(known) < len(forecasts):
        return None
    calls = math.fsum(each.call_seconds for each in known)
    slowest = max((each.seconds + (calls - each.call_seconds) for each in known), default=0.0)
    return max(slowest, math.fsum(each.core_seconds for each in known))


@dataclass(frozen=True)
class Dispatch(Public):
    """Ops that run as one, with no buffer between them.

    Attributes
    ----------
    ops : tuple of str
        Their names.
    why : str or None
        Why its first op could not join the dispatch before. None for the first dispatch.
    stage : str
        Its name in plans and statistics.
    passes : int or None
        Its passes over a block: a filter may take one per axis, and a GPU may run the last two in
        one launch. None for an opaque op.
    """

    __all__ = ("ops", "passes", "stage", "why")

    ops: tuple[str, ...]
    why: str | None
    stage: str
    passes: int | None = None
    _shared_calls: tuple[str, ...] = field(default=(), repr=False)
    """How each helper that holds a loop and is called more than once is emitted."""

    def report(self, number: int) -> str:
        passes = f" ({self.passes} passes)" if (self.passes or 0) > 1 else ""
        notes = (note for note in (self.why, *self._shared_calls) if note)
        return "\n   ".join([f"{number}. {' + '.join(self.ops)}{passes}", *notes])


@dataclass(frozen=True)
class Explanation:
    """What `Pipeline.explain` returns. Print it for a report.

    Attributes
    ----------
    groups : tuple of Dispatch
        First to last.
    dropped : tuple of str
        The ops that need no dispatch: they compute nothing, or nothing uses their result.
    """

    groups: tuple[Dispatch, ...]
    dropped: tuple[str, ...]

    def __str__(self) -> str:
        lines = [group.report(number) for number, group in enumerate(self.groups, 1)]
        if self.dropped:
            lines.append(f"Nothing to compute: {', '.join(self.dropped)}")
        return "\n".join(lines) or "No ops"


def explain(output: Node, level: int, device: Device) -> Explanation:
    """List the dispatches that compute a level of `output` on `device`."""
    groups: list[Dispatch] = []
    dropped: list[str] = []
    level = output.true_level(level)
    for node in output.upstream:
        stage = output.names[node.lineage]
        own_level = node.true_level(min(level, node.num_levels - 1))
        if node.ops and not isinstance(node, OpNode):
            groups.append(Dispatch((node.name,), f"{node.name} has a kernel of its own", stage, 1))
        for step in node.steps_at(own_level) if isinstance(node, OpNode) else ():
            if not isinstance(step, CompiledStep):
                why = (
                    "is opaque: it is not a kernel" if step.is_opaque else "has kernels of its own"
                )
                groups.append(Dispatch((step.op.name,), f"{step.op.name} {why}", stage))
            else:
                needed = set(images_behind(step.links[-1].gives))
                links = [link for link in step.links if link.images and link.gives in needed]
                dropped += [link.op.name for link in step.links if link not in links]
                for members in _fused_runs(links, step.fuses):
                    why = _why(members[0], groups[-1], stage) if groups else ""
                    groups.append(_dispatch(members, why, stage, step, device))
    return Explanation((*(replace(g, why=None) for g in groups[:1]), *groups[1:]), tuple(dropped))


def _fused_runs(links: list[Link], fuses: bool) -> Iterator[list[Link]]:
    """Cut a chain's links into those of each dispatch."""
    start = 0
    for i, link in enumerate(links):
        if i and (link.reads_neighbours or not fuses):
            yield links[start:i]
            start = i
    if links:
        yield links[start:]


def _why(link: Link, before: Dispatch, stage: str) -> str:
    """Say why an op starts a dispatch, and does not join the one `before`."""
    name = link.op.name
    last = before.ops[-1]
    if link.op.op_changes_grid and link.reads_neighbours:
        return f"{name} changes the grid"
    if link.reads_neighbours:
        why = f"{name} reads neighbours of what {last} computes"
        if isinstance(link.op, FormulaOp):
            why += f", at {link.op.op_formula(link.takes.dtype).neighbour_read}"
        return why
    if before.passes is None:
        return f"{name} follows {last}, which is opaque"
    if before.stage != stage:
        return f"{name} is in a new stage, so the result of {last} is held"
    return "fusion is turned off"


def _dispatch(
    links: list[Link], why: str, stage: str, chain: CompiledStep, device: Device
) -> Dispatch:
    images = {image for link in links for image in link.images}
    templates = [each.template for each in chain.program.passes if each.origin in images]
    shared = tuple(
        f"calls to {', '.join(sorted(set(names.values())))}: {device.shared_calls(template)}"
        for template in templates
        if (names := template.shareable)
    )
    return Dispatch(tuple(link.op.name for link in links), why, stage, len(templates), shared)
