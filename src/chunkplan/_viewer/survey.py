"""A snapshot of a view's plan and statistics, taken off the GUI thread."""

from __future__ import annotations

import functools
from collections.abc import Mapping, Sequence
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass, field, replace

from chunkplan._graph.explain import Explanation
from chunkplan._graph.plan import Plan, Progress, StagePlan, made_from, plan_read
from chunkplan._graph.stage import Stage
from chunkplan._grid import Box, ChunkSet
from chunkplan._grid.box import hull
from chunkplan._pipeline.pipeline import Pipeline
from chunkplan._schedule.stats import EngineStats, StageStats
from chunkplan._viewer.arrows import Quiver
from chunkplan._viewer.chunk_facts import Painted, Pick, facts_about
from chunkplan._viewer.glance import Glance
from chunkplan._viewer.overlay.colouring import Colouring, by_state
from chunkplan._viewer.overlay.drawing import Drawing
from chunkplan._viewer.overlay.painter import Canvas, Painter
from chunkplan._viewer.region import Region, scaled
from chunkplan._viewer.screen import Screen
from chunkplan._wording import count_text


@dataclass(frozen=True)
class Wish:
    """What the user has asked to see."""

    stage_name: str | None = None
    """None for the output."""
    colouring: Colouring = Colouring.STATE
    region: Region | None = None
    """To be planned in place of what is on screen."""
    selected: Pick | None = None


@dataclass(frozen=True)
class Survey:
    pipeline: Pipeline
    plan: Plan | None
    """Of the wish's region, or else of what is on screen."""
    stats: dict[str, StageStats]
    engine: EngineStats
    drawing: Drawing | None
    explanation: Explanation
    quiver: Quiver | None
    wish: Wish = field(default_factory=Wish)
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
        names, driver = self.pipeline._node.names, self.pipeline.engine._driver
        looking: AbstractContextManager[Progress]
        looking = nullcontext(Glance(driver)) if self.is_large else driver.inspect()
        with looking as progress:
            return plan_read(self.stage, self.box, progress, names, back_to, self.parts)

    def stage_of(self, plan: StagePlan) -> Stage:
        return next(stage for stage in self.stage.upstream if stage.key == plan._key)


def take_survey(
    screens: Sequence[Screen],
    pipeline: Pipeline,
    wish: Wish,
    depths: Mapping[int, int],
    canvas: Canvas | None,
    painter: Painter,
) -> Survey:
    """There is a drawing only with a `canvas`. `depths` are the view's on its hidden axes."""
    driver, read = pipeline.engine._driver, Read.on(screens)
    on_screen, plan, counts, drawing, painted = read, None, {}, None, None
    if wish.region is not None:
        box = wish.region.at_level(pipeline)
        read = Read(pipeline, wish.region.stage(pipeline, depths), [box], is_large=True)
    selection, reads = _selection(wish.selected, pipeline)
    if read is not None:
        plan = read.plan()
        for each in plan.stages:
            counts[each.name] = tuple(
                len(s) for _, s in by_state(read.stage_of(each), each, driver)
            )
        if canvas is not None and on_screen is not None:
            shown = _shown(read, plan, wish.stage_name)
            painted, drawing = painter.paint(
                canvas,
                pipeline,
                on_screen.finest_box,
                read.stage.info,
                (read.stage_of(shown), shown) if shown else None,
                wish,
                reads,
            )
    arrows = next((screen.arrows for screen in screens if screen.arrows is not None), None)
    return Survey(
        pipeline,
        plan,
        pipeline.stats(),
        pipeline.engine.stats(),
        drawing,
        pipeline.explain(0 if plan is None else min(plan.level, pipeline.num_levels - 1)),
        None if arrows is None else arrows.quiver(),
        wish,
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
    driver = pipeline.engine._driver
    reads = made_from(pick.stage, pick.index, Glance(driver), pipeline._node.names)
    lines = [f"Reads {count_text(len(each.asked), 'chunk')} of {each.name}" for each in reads]
    return [*facts_about(pick, driver), *lines[::-1]], reads
