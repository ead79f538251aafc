"""A snapshot of a view's plan and statistics, taken off the GUI thread."""

from __future__ import annotations

import functools
import threading
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace

from chunkplan._errors import describe
from chunkplan._graph.explain import Explanation
from chunkplan._graph.plan import Plan, StagePlan
from chunkplan._graph.stage import Stage
from chunkplan._grid import ArrayInfo, Box, ChunkSet, Shape
from chunkplan._grid.box import hull
from chunkplan._pipeline.backend import (
    Backend,
    Claim,
    EngineStats,
    Outcome,
    StageStats,
    Tier,
    claim_on_box,
)
from chunkplan._pipeline.pipeline import Pipeline
from chunkplan._viewer.overlay.colouring import Colouring, Painted, Pick, by_state, facts_about
from chunkplan._viewer.overlay.drawing import Canvas, Drawing, Painter
from chunkplan._viewer.screen import Screen
from chunkplan._viewer.target import Quiver
from chunkplan._wording import count_text

# --- A part of the volume that the user asks about, and may have computed in the background.


@dataclass(frozen=True)
class Region:
    box: Box
    """In voxels of the finest level."""
    level: int = 0

    def at_level(self, pipeline: Pipeline) -> Box:
        return scaled(self.box, pipeline.info().shape, pipeline.info(self.level).shape)

    def stage(self, pipeline: Pipeline, depths: Mapping[int, int]) -> Stage:
        """Tiled for a view with these `depths` on its hidden axes, so that it can use them."""
        shape = pipeline.info(self.level).shape
        is_plane = len(shape) - len(depths) <= 2
        like = [min(depths.get(axis, side), side) for axis, side in enumerate(shape)]
        box = Box([0] * len(shape), like) if is_plane else self.at_level(pipeline)
        return pipeline.stage_for(self.level, box)[0]


def scaled(box: Box, shape: Shape, to_shape: Shape) -> Box:
    """All that `box` touches of a level of `to_shape`."""
    sides = list(zip(box.start, box.stop, shape, to_shape, strict=True))
    return Box(
        [start * new // old for start, _, old, new in sides],
        [-(-stop * new // old) for _, stop, old, new in sides],
    )


def drawn_box(
    info: ArrayInfo, view: Box, axes: Sequence[int], bounds: Mapping[int, tuple[float, float]]
) -> Box:
    """The `view`, or `bounds` on its displayed `axes`, made as deep as it is wide."""
    start = list(view.start)
    stop = list(view.stop)
    for axis, (low, high) in bounds.items():
        start[axis], stop[axis] = max(round(low), 0), min(round(high) + 1, info.shape[axis])
    width = min((stop[axis] - start[axis]) * info.voxel_size[axis] for axis in axes)
    for axis, (letter, side) in enumerate(zip(info.axes, info.shape, strict=True)):
        if letter in "zyx" and axis not in axes:
            depth = min(max(round(width / info.voxel_size[axis]), 1), side)
            start[axis] = min(max((start[axis] + stop[axis] - depth) // 2, 0), side - depth)
            stop[axis] = start[axis] + depth
    return Box(start, list(map(max, start, stop)))


class Run:
    """Computes a box into the cache, behind all that is on screen."""

    def __init__(
        self, backend: Backend, stage: Stage, box: Box, on_progress: Callable[[], None]
    ) -> None:
        self.total = stage.covering(box).size
        self.finished = 0
        self.failed = 0
        self.error: str | None = None
        """Of the first chunk that failed."""
        self.stopped: str | None = None
        """Why it ended early."""
        self._backend = backend
        self._stage = stage
        self._box = box
        self._on_progress = on_progress
        self._lock = threading.Lock()
        self._claims: list[Claim] = []

    @property
    def is_under_way(self) -> bool:
        return self.stopped is None and self.finished < self.total

    def stop(self, why: str) -> None:
        """Follow it with `catch_up`."""
        if self.is_under_way:
            self.stopped = why

    def catch_up(self) -> None:
        """Claim or release, as it now should. It takes the scheduler's lock."""
        if self.is_under_way and not self._claims:
            self._claims = [claim_on_box(self._stage, self._box, Tier.BACKGROUND, self)]
            try:
                self._backend.claim(self._claims)
            except Exception as error:
                self.abort(error)
        elif not self.is_under_way:
            claims = self._claims
            self._claims = []
            self._backend.release(claims)
        self._on_progress()

    def receive(self, span: Box, outcome: Outcome) -> None:
        with self._lock:
            if isinstance(outcome, BaseException):
                self.failed += span.size
                self.error = self.error or describe(outcome)
            self.finished += span.size
        self._on_progress()

    def abort(self, error: BaseException) -> None:
        self._claims = []
        self.stop(describe(error))
        self._on_progress()


# --- A snapshot of a view's plan and statistics, taken off the GUI thread.


@dataclass(frozen=True)
class PlanOptions:
    """What the user has asked to see."""

    stage_name: str | None = None
    """None for the output."""
    colouring: Colouring = Colouring.STATE
    region: Region | None = None
    """To be planned in place of what is on screen."""
    selected: Pick | None = None


@dataclass(frozen=True)
class PlanSnapshot:
    pipeline: Pipeline
    plan: Plan | None
    """Of the plan_options's region, or else of what is on screen."""
    stats: dict[str, StageStats]
    engine: EngineStats
    drawing: Drawing | None
    explanation: Explanation
    quiver: Quiver | None
    plan_options: PlanOptions = field(default_factory=PlanOptions)
    counts: Mapping[str, tuple[int, ...]] = field(default_factory=dict)
    """For each stage of the plan, how many chunks are in each of `looks.STATES`."""
    painted: Painted | None = None
    selection: Sequence[str] = ()
    """What is known of the selected chunk."""
    on_screen: Plan | None = None


@dataclass(frozen=True)
class Read:
    """Boxes of one stage."""

    pipeline: Pipeline
    stage: Stage
    parts: Sequence[Box]
    is_large: bool = False

    @classmethod
    def on(cls, screens: Sequence[Screen]) -> Read | None:
        """Channels at another level than the first are left out."""
        targets = [t for each in screens if (t := each.target) is not None and not each.is_paused]
        if not targets:
            return None
        frame = targets[0].frame
        parts = [each.box for each in targets if each.frame.stage.key == frame.stage.key]
        return cls(frame.window.pipeline, frame.stage, parts)

    @property
    def box(self) -> Box:
        return functools.reduce(hull, self.parts)

    @property
    def solid(self) -> Read:
        """With no hidden channel between its parts."""
        is_solid = sum(part.size for part in self.parts) >= self.box.size
        return self if is_solid else replace(self, parts=self.parts[:1])

    @property
    def finest_box(self) -> Box:
        return scaled(self.box, self.stage.grid.shape, self.pipeline.info().shape)

    def plan(self, back_to: str | None = None) -> Plan:
        names = self.pipeline.node.names
        backend = self.pipeline.engine.backend
        return backend.plan(
            self.stage, self.box, names, back_to, self.parts, is_large=self.is_large
        )

    def stage_of(self, plan: StagePlan) -> Stage:
        return next(stage for stage in self.stage.upstream if stage.key == plan.key)


def take_snapshot(
    screens: Sequence[Screen],
    pipeline: Pipeline,
    plan_options: PlanOptions,
    depths: Mapping[int, int],
    canvas: Canvas | None,
    painter: Painter,
) -> PlanSnapshot:
    """There is a drawing only with a `canvas`. `depths` are the view's on its hidden axes."""
    backend = pipeline.engine.backend
    read = Read.on(screens)
    on_screen = read
    plan = None
    counts = {}
    drawing = None
    painted = None
    if plan_options.region is not None:
        box = plan_options.region.at_level(pipeline)
        read = Read(pipeline, plan_options.region.stage(pipeline, depths), [box], is_large=True)
    selection, reads = _selection(plan_options.selected, pipeline)
    if read is not None:
        plan = read.plan()
        for each in plan.stages:
            counts[each.name] = tuple(
                len(s) for _, s in by_state(read.stage_of(each), each, backend)
            )
        if canvas is not None and on_screen is not None:
            shown = _shown(read, plan, plan_options.stage_name)
            painted, drawing = painter.paint(
                canvas,
                pipeline,
                on_screen.finest_box,
                read.stage.info,
                (read.stage_of(shown), shown) if shown else None,
                plan_options,
                reads,
            )
    arrows = next((screen.arrows for screen in screens if screen.arrows is not None), None)
    return PlanSnapshot(
        pipeline,
        plan,
        pipeline.stats(),
        pipeline.engine.stats(),
        drawing,
        pipeline.explain(0 if plan is None else min(plan.level, pipeline.num_levels - 1)),
        None if arrows is None else arrows.quiver(),
        plan_options,
        counts,
        painted,
        selection,
        plan if read is on_screen else on_screen.plan() if on_screen else None,
    )


def _shown(read: Read, plan: Plan, name: str | None) -> StagePlan | None:
    """With all that it holds under the view, even where later stages no longer ask for that."""
    if name in (None, plan.stages[-1].name):
        return plan.stages[-1]
    stage = next((each for each in plan.stages if each.name == name), None)
    whole = next((each for each in read.plan(back_to=name).stages if each.name == name), None)
    if whole is None:
        return stage
    none = ChunkSet()
    stage = stage or replace(whole, compute=none, running=none, failed=none)
    return replace(stage, held=whole.held.without(stage.compute))


def _selection(pick: Pick | None, pipeline: Pipeline) -> tuple[list[str], list[StagePlan]]:
    """What is known of a chunk, and all that it is made from."""
    if pick is None:
        return [], []
    backend = pipeline.engine.backend
    reads = backend.made_from(pick.stage, pick.index, pipeline.node.names)
    lines = [f"Reads {count_text(len(each.asked), 'chunk')} of {each.name}" for each in reads]
    return [*facts_about(pick, backend), *lines[::-1]], reads
