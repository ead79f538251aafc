"""Ask the engine about a view's plan, chunks and statistics, for the overlay and the tabs.

Whatever takes the scheduler's lock here runs off the GUI thread, which sees only a `PlanSnapshot`.
"""

from __future__ import annotations

import contextlib
import enum
import functools
import itertools
from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from chunkplan._errors import ChunkplanError
from chunkplan._graph.node import OBJECTS_PREFIX
from chunkplan._graph.plan import Explanation, Plan, StagePlan, stage_name
from chunkplan._graph.stage import Stage, pyramid_name
from chunkplan._graph.summary import pass_work
from chunkplan._grid import ArrayInfo, Box, ChunkSet, Index, Shape
from chunkplan._grid.box import at, hull, intersect
from chunkplan._pipeline.backend import Backend, EngineStats, StageStats
from chunkplan._pipeline.pipeline import Pipeline
from chunkplan._viewer.overlay import colouring
from chunkplan._viewer.overlay.colouring import Area, Canvas, Drawing, Lattice, Marks, Scene
from chunkplan._viewer.sampling import Quiver
from chunkplan._viewer.screen import Screen
from chunkplan._wording import count_text, duration_text, shape_text, size_text

_MAX_CALLS_REMEMBERED = 4096
_RAY_POINTS = 200


class Colouring(enum.Enum):
    STATE = "by state"
    CALL = "by call"
    COVERAGE = "coverage"


class PlanOptions(NamedTuple):
    """What the user has asked to see of the plan."""

    stage_name: str | None = None
    """The stage in the overlay and the plots, or None for the output."""
    colouring: Colouring = Colouring.STATE
    region: Region | None = None
    """A region to plan in place of what is on screen."""
    selected: Pick | None = None


class PlanSnapshot(NamedTuple):
    """A view's plan and statistics at one moment."""

    pipeline: Pipeline
    options: PlanOptions
    plan: Plan | None
    """The plan of the options' region, or else of what is on screen."""
    on_screen: Plan | None
    counts: Mapping[str, tuple[int, ...]]
    """For each stage of `plan`, the number of chunks in each of `colouring.STATES`."""
    selection: Sequence[str]
    """Lines of text about the selected chunk."""
    stats: dict[str, StageStats]
    engine: EngineStats
    explanation: Explanation
    quiver: Quiver | None
    drawing: Drawing | None
    painted: Painted | None
    graph: Graph
    passes: Sequence[Plan] = ()
    """The plan of each pass that the final result awaits, in order. Its last stage is the pass."""


class Graph(NamedTuple):
    """The stages of a plan by name, each after its inputs, whether or not it asks for them."""

    names: list[str]
    edges: list[tuple[str, str]]
    """From an input to the stage that reads it."""

    @classmethod
    def of(cls, pipeline: Pipeline, read: StageBoxes | None, plan: Plan | None) -> Graph:
        stages = read.stage.upstream if read else ()
        if any(each.name.startswith(OBJECTS_PREFIX) for each in stages):
            return cls._of_stages(stages, stage_names(pipeline))
        names = pipeline.node.names
        nodes = pipeline.node.upstream
        edges = [(names[i.lineage], names[node.lineage]) for node in nodes for i in node.inputs]
        planned = {stage.name for stage in plan.stages} if plan else set()
        listed = list(names.values())
        for name in names.values():
            if (pyramid := pyramid_name(name)) in planned:
                listed.insert(listed.index(name) + 1, pyramid)
                edges = [(pyramid if each == name else each, reader) for each, reader in edges]
                edges.append((name, pyramid))
        return cls(listed, edges)

    @classmethod
    def _of_stages(cls, stages: Sequence[Stage], names: Mapping[str, str]) -> Graph:
        """Return the graph of stages that do not match the pipeline's nodes one to one."""
        own = {each.key: stage_name(each, names) for each in stages}
        pairs = ((own[source.key], own[each.key]) for each in stages for source in each.inputs)
        edges = dict.fromkeys((source, reader) for source, reader in pairs if source != reader)
        return cls(list(dict.fromkeys(own.values())), list(edges))


def stage_names(pipeline: Pipeline) -> dict[str, str]:
    """Return the name of each stage that a pipeline may have, by its lineage."""
    return pipeline.node.names | pipeline.node.side_names


def pending_passes(pipeline: Pipeline) -> list[Stage]:
    """Return the passes that an exact read would make first."""
    return pipeline.stage_for(0, None)[0].pending_passes


def pass_plans(pipeline: Pipeline) -> list[Plan]:
    """Plan each of `pending_passes`, together with those before it that it needs."""
    names = stage_names(pipeline)
    plans = []
    for stage in pending_passes(pipeline):
        chunks = pass_work(stage).summary.chunks
        parts = list(map(stage.grid.span_box, chunks.spans()))
        plans.append(
            pipeline.engine.backend.plan(stage, stage.volume, names, None, parts, is_large=True)
        )
    return plans


class Sampler:
    """Takes one view's snapshots, on one thread. It remembers its drawing and its calls' styles."""

    def __init__(self) -> None:
        self._drawing: Drawing | None = None
        self._call_styles: dict[int, int] = {}
        self._next_styles = itertools.cycle(colouring.CALLS)

    def snapshot(
        self,
        screens: Sequence[Screen],
        pipeline: Pipeline,
        options: PlanOptions,
        depths: Mapping[int, int],
        canvas: Canvas | None,
    ) -> PlanSnapshot:
        """Take a snapshot, which has a drawing if there is a `canvas` to draw on."""
        backend = pipeline.engine.backend
        on_screen = StageBoxes.on_screens(screens)
        read = on_screen if options.region is None else options.region.read(pipeline, depths)
        selection: list[str] = []
        sources: list[StagePlan] = []
        if (pick := options.selected) is not None:
            sources = backend.made_from(pick.stage, pick.chunk, stage_names(pipeline))
            selection = pick.describe(backend)
            for each in reversed(sources):
                selection.append(f"Reads {count_text(len(each.asked), 'chunk')} of {each.name}")
        plan = None if read is None else read.plan()
        graph = Graph.of(pipeline, read, plan)
        passes: list[Plan] = []
        # One that is too large to plan says so when it is run.
        with contextlib.suppress(ChunkplanError):
            passes = pass_plans(pipeline) if pipeline.awaits_census else []
        own_plans = {each.stages[-1].name: each.stages[-1] for each in passes}
        counts = {name: tuple(map(len, _pass_by_state(each))) for name, each in own_plans.items()}
        # Provisional stages and passes come and go.
        name = options.stage_name if options.stage_name in graph.names else None
        drawing = None
        painted = None
        if read is not None and plan is not None:
            for each in plan.stages:
                counts[each.name] = tuple(map(len, _by_state(read.stage_of(each), each, backend)))
            if canvas is not None and on_screen is not None:
                view = on_screen.finest_box
                if options.stage_name in own_plans:
                    marks = [_pass_marks(own_plans[options.stage_name], view, canvas, pipeline)]
                else:
                    shown = options._replace(stage_name=name)
                    painted, marks = self._stage_marks(read, plan, shown, view, canvas)
                if pick is not None:
                    marks += _selection_marks(pick, sources, name, read)
                drawing = self._draw(marks, options.region, view, canvas, pipeline.info())
        arrows = next((screen.arrows for screen in screens if screen.arrows is not None), None)
        return PlanSnapshot(
            pipeline,
            options,
            plan,
            plan if read is on_screen else on_screen.plan() if on_screen else None,
            counts,
            selection,
            pipeline.stats(),
            pipeline.engine.stats(),
            pipeline.explain(0 if plan is None else min(plan.level, pipeline.num_levels - 1)),
            None if arrows is None else arrows.quiver(),
            drawing,
            painted,
            graph,
            passes,
        )

    def _draw(
        self, marks: list[Marks], region: Region | None, view: Box, canvas: Canvas, info: ArrayInfo
    ) -> Drawing:
        """Return the same drawing as last time if nothing has changed, so it is not shown again."""
        last = self._drawing
        area = Area.around(view, canvas, info, last.scene.area if last else None)
        scene = Scene(area, marks, region.box if region else None)
        self._drawing = last if last and last.scene == scene else colouring.draw(scene)
        return self._drawing

    def _stage_marks(
        self, read: StageBoxes, plan: Plan, options: PlanOptions, view: Box, canvas: Canvas
    ) -> tuple[Painted | None, list[Marks]]:
        backend = read.pipeline.engine.backend
        if options.colouring is Colouring.COVERAGE:
            return None, _coverage(read.pipeline, options.stage_name, view, canvas.axes)
        if (shown := _stage_to_show(read, plan, options.stage_name)) is None:
            return None, []
        painted = Painted(read.stage_of(shown), shown, read.lattice(shown), view)
        if options.colouring is Colouring.CALL:
            chunks = self._by_call(painted.stage, shown, backend)
        else:
            chunks = list(enumerate(_by_state(painted.stage, shown, backend)))
        return painted, [Marks(painted.lattice, chunks)]

    def _by_call(
        self, stage: Stage, plan: StagePlan, backend: Backend
    ) -> list[tuple[int, ChunkSet]]:
        calls: dict[int, list[Box]] = defaultdict(list)
        for call in backend.running(stage):
            if chunks := call.chunks.within(plan.running):
                calls[call.number] += chunks.spans()
        for span, made in backend.held(stage, plan.held.spans()).items():
            calls[made.call].append(span)
        # A call keeps its colour, and calls that are first seen together get different ones.
        styles = self._call_styles
        if len(styles) > _MAX_CALLS_REMEMBERED:
            styles = self._call_styles = {n: styles[n] for n in styles.keys() & calls.keys()}
        spans: dict[int, list[Box]] = defaultdict(list)
        for number in sorted(calls):
            if number not in styles:
                styles[number] = next(self._next_styles)
            spans[styles[number]] += calls[number]
        shown = ChunkSet.of_spans([*plan.held.spans(), *plan.running.spans()])
        called = [(style, shown.within(ChunkSet.of_spans(spans[style]))) for style in sorted(spans)]
        return [(colouring.NO_CALL, plan.compute), *called]


class Region(NamedTuple):
    """A box, in level-0 voxels, and the level at which the user wants it."""

    box: Box
    level: int = 0

    def at_level(self, pipeline: Pipeline) -> Box:
        return _scaled(self.box, pipeline.info().shape, pipeline.info(self.level).shape)

    def read(self, pipeline: Pipeline, depths: Mapping[int, int]) -> StageBoxes:
        """Return its read, in the chunks of a view that has these `depths` on its hidden axes."""
        shape = pipeline.info(self.level).shape
        box = self.at_level(pipeline)
        view = Box([0] * len(shape), [min(depths.get(a, n), n) for a, n in enumerate(shape)])
        is_plane = len(shape) - len(depths) <= 2
        stage, _ = pipeline.stage_for(self.level, view if is_plane else box, provisional=True)
        return StageBoxes(pipeline, stage, [box], is_large=True)


class StageBoxes(NamedTuple):
    """Boxes of a pipeline's last stage, which can be planned."""

    pipeline: Pipeline
    stage: Stage
    parts: Sequence[Box]
    is_large: bool = False

    @classmethod
    def on_screens(cls, screens: Sequence[Screen]) -> StageBoxes | None:
        """Return what is on screen, but for channels that are at another level than the first."""
        viewports = [
            t for each in screens if (t := each.viewport) is not None and not each.is_paused
        ]
        if not viewports:
            return None
        frame = viewports[0].frame
        parts = [each.box for each in viewports if each.frame.stage.key == frame.stage.key]
        return cls(frame.pipeline, frame.stage, parts)

    @property
    def box(self) -> Box:
        return functools.reduce(hull, self.parts)

    @property
    def finest_box(self) -> Box:
        return _scaled(self.box, self.stage.grid.shape, self.pipeline.info().shape)

    @property
    def solid(self) -> StageBoxes:
        """The same read, or its first part if a hidden channel lies between its parts."""
        is_solid = sum(part.size for part in self.parts) >= self.box.size
        return self if is_solid else self._replace(parts=self.parts[:1])

    def plan(self, back_to: str | None = None) -> Plan:
        names = stage_names(self.pipeline)
        return self.pipeline.engine.backend.plan(
            self.stage, self.box, names, back_to, self.parts, is_large=self.is_large
        )

    def stage_of(self, plan: StagePlan) -> Stage:
        return next(stage for stage in self.stage.with_passes if stage.key == plan.key)

    def lattice(self, plan: StagePlan) -> Lattice:
        return Lattice.of(plan.info, plan.chunks, self.stage.info, self.pipeline.info())


class Painted(NamedTuple):
    """The stage that the overlay shows, and what is on screen, in level-0 voxels."""

    stage: Stage
    plan: StagePlan
    lattice: Lattice
    view: Box

    def pick_along(self, start: Mapping[int, float], ahead: Mapping[int, float]) -> Pick | None:
        """Return the chunk that shows in 3D, on the line through two points."""
        axes = list(start)
        origin = np.array([*start.values()])
        step = np.array([ahead[axis] for axis in axes]) - origin
        sides = np.take([self.view.start, self.view.stop], axes, axis=1) - 0.5
        crossings = np.sort((sides - origin) / np.where(step == 0, 1e-30, step), axis=0)
        near = crossings[0].max()
        far = crossings[1].min()
        along = np.linspace(near, far, _RAY_POINTS)[1:-1] if near < far else ()
        return self.pick([dict(zip(axes, origin + each * step, strict=True)) for each in along])

    def pick(self, ray: Sequence[Mapping[int, float]]) -> Pick | None:
        """Return the chunk that shows on a `ray` of points on the displayed axes, nearest first."""
        plan = self.plan
        columns = dict.fromkeys(map(self._column, ray))
        centre = (np.add(self.view.start, self.view.stop) - 1) / 2
        middle = self._column(dict(enumerate(centre))).start
        for chunks in (plan.failed, plan.running, plan.compute, plan.held):
            for column in columns:
                if spans := [s for span in chunks.spans() if (s := intersect(span, column)).size]:
                    indices = [np.clip(middle, s.start, np.subtract(s.stop, 1)) for s in spans]
                    nearest = min(indices, key=lambda index: abs(index - middle).sum())
                    return Pick(plan.name, self.stage, tuple(nearest.tolist()), self.lattice)
        return None

    def _column(self, point: Mapping[int, float]) -> Box:
        """Return the span of all the chunks behind a point."""
        start = [0] * len(self.plan.chunks)
        stop = list(self.stage.grid.shape)
        for axis, position in point.items():
            if (own := self.lattice.stage_axes[axis]) is not None:
                start[own] = int((position + 0.5) // self.lattice.sides[axis])
                stop[own] = start[own] + 1
        return Box(start, stop)


class Pick(NamedTuple):
    """A chunk that the user has pointed at."""

    stage_name: str
    stage: Stage
    chunk: Index
    lattice: Lattice

    def describe(self, backend: Backend) -> list[str]:
        """Return lines of text about the chunk's size, state and cost."""
        name, stage, chunk, _ = self
        made, call, error, is_queued, forecast = backend.chunk_status(stage, chunk)
        lines = [
            f"Chunk {chunk} of {name}, level {stage.level}",
            f"{shape_text(stage.grid.box(chunk).shape)} voxels, "
            f"{size_text(stage.span_bytes(at(chunk)))}",
        ]
        if made is not None:
            whole = f"{duration_text(made.seconds)} on {made.device}"
            return [
                *lines,
                "State: held" + ", prefetched" * made.is_prefetch,
                f"Cost: {duration_text(made.seconds / made.batch_size)}",
                f"Batch: {made.batch_size} in call {made.call:,} ({whole})",
            ]
        cost = f"about {duration_text(forecast.seconds)}" if forecast else "not measured yet"
        if call is not None:
            batch = f"Batch: {call.batch_size} in call {call.number:,}"
            return [*lines, "State: running", f"Cost: {cost}", batch]
        if error is not None:
            return [*lines, "State: failed", f"Error: {error}"]
        return [*lines, "State: to compute" + ", queued" * is_queued, f"Cost: {cost}"]


def _stage_to_show(read: StageBoxes, plan: Plan, name: str | None) -> StagePlan | None:
    """Return a stage's plan, with all that it holds in view, even if no later stage needs that."""
    if name in (None, plan.stages[-1].name):
        return plan.stages[-1]
    stage = next((each for each in plan.stages if each.name == name), None)
    whole = next((each for each in read.plan(back_to=name).stages if each.name == name), None)
    if whole is None:
        return stage
    none = ChunkSet()
    stage = stage or replace(whole, compute=none, running=none, failed=none)
    return replace(stage, held=whole.held.without(stage.compute))


def _by_state(stage: Stage, plan: StagePlan, backend: Backend) -> list[ChunkSet]:
    """Return the chunks in each of `colouring.STATES`. No two sets overlap."""
    regions = backend.held(stage, plan.held.spans())
    spans = (span for span, made in regions.items() if made.is_prefetch)
    prefetched = plan.held.within(ChunkSet.of_spans(spans))
    waiting = plan.compute.without(plan.running).without(plan.failed)
    return [plan.held.without(prefetched), prefetched, waiting, plan.running, plan.failed]


def _pass_by_state(plan: StagePlan) -> list[ChunkSet]:
    """Return a pass's chunks in each of `colouring.STATES`. It holds those that it has done."""
    waiting = plan.compute.without(plan.running).without(plan.failed)
    return [plan.held, ChunkSet(), waiting, plan.running, plan.failed]


def _pass_marks(plan: StagePlan, view: Box, canvas: Canvas, pipeline: Pipeline) -> Marks:
    """Mark a pass's chunks in the plane of `view`. Those behind it would hide its progress."""
    lattice = Lattice.of(plan.info, plan.chunks, pipeline.info(), pipeline.info())
    start = [0] * len(plan.chunks)
    stop = list(plan.info.shape)
    for axis, (own, side) in enumerate(zip(lattice.stage_axes, lattice.sides, strict=True)):
        if own is not None and axis not in canvas.axes:
            start[own] = int(view.start[axis] // side)
            stop[own] = int((view.stop[axis] - 1) // side) + 1
    here = ChunkSet.of_spans([Box(start, stop)])
    return Marks(lattice, list(enumerate(each.within(here) for each in _pass_by_state(plan))))


def _coverage(pipeline: Pipeline, name: str | None, view: Box, axes: Sequence[int]) -> list[Marks]:
    """Mark where a stage holds level-0 chunks of any shape: in the plane of `view`, or another."""
    output = pipeline.node
    node = next((each for each in output.upstream if output.names[each.lineage] == name), output)
    finest = pipeline.info()
    elsewhere = []
    here = []
    for chunks, spans in pipeline.engine.backend.coverage(node.lineage):
        lattice = Lattice.of(node.info(0), chunks, finest, finest)
        ends = np.array([(span.start, span.stop) for span in spans])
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
        elsewhere.append(Marks(lattice, [(colouring.ELSEWHERE, every.without(near))]))
        here.append(Marks(lattice, [(colouring.COVERED, near)]))
    return [*elsewhere, *here]


def _selection_marks(
    pick: Pick, sources: Sequence[StagePlan], name: str | None, read: StageBoxes
) -> list[Marks]:
    """Mark a chunk, and what it reads of the stage `name`, or else of its own inputs."""
    inputs = {each.key for each in pick.stage.inputs}
    shown = [each for each in sources if each.name == name]
    shown = shown or [each for each in sources if each.key in inputs]
    marks = [Marks(read.lattice(each), [(colouring.READ, each.asked)]) for each in shown]
    return [*marks, Marks(pick.lattice, [(colouring.SELECTED, ChunkSet.of_indices([pick.chunk]))])]


def _scaled(box: Box, shape: Shape, to_shape: Shape) -> Box:
    """Return all that a box of a level of `shape` touches in a level of `to_shape`."""
    sides = list(zip(box.start, box.stop, shape, to_shape, strict=True))
    return Box(
        [start * new // old for start, _, old, new in sides],
        [-(-stop * new // old) for _, stop, old, new in sides],
    )
