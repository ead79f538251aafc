"""A snapshot of a view's plan and statistics, taken off the GUI thread."""

from __future__ import annotations

from dataclasses import dataclass, replace

import numpy as np

from chunkplan._graph.explain import Explanation
from chunkplan._graph.plan import Plan, StagePlan
from chunkplan._grid import ArrayInfo, ChunkSet
from chunkplan._pipeline.pipeline import Pipeline
from chunkplan._schedule.stats import EngineStats, StageStats
from chunkplan._viewer.arrows import Quiver
from chunkplan._viewer.overlay.cells import Geometry
from chunkplan._viewer.overlay.drawing import Drawing, draw
from chunkplan._viewer.screen import Screen
from chunkplan._viewer.target import Target

# What a view is taken to span until the canvas says.
_NOMINAL_PIXELS = 700


@dataclass(frozen=True)
class Survey:
    pipeline: Pipeline
    plan: Plan | None
    stats: dict[str, StageStats]
    engine: EngineStats
    drawing: Drawing | None
    explanation: Explanation
    quiver: Quiver | None


@dataclass(frozen=True)
class OverlayWish:
    stage_name: str | None
    """None for the output."""
    axes: tuple[int, ...]
    voxels_per_pixel: dict[int, float]


def take_survey(screen: Screen, pipeline: Pipeline, wish: OverlayWish | None) -> Survey:
    target, arrows, plan, drawing = screen.target, screen.arrows, None, None
    if target is not None:
        plan = target.plan()
        if wish is not None and (stage := _shown(target, plan, wish.stage_name)) is not None:
            drawing = _drawing(plan, stage, pipeline, wish)
    explanation = pipeline.explain(0 if plan is None else min(plan.level, pipeline.num_levels - 1))
    stats, quiver = pipeline.stats(), None if arrows is None else arrows.quiver()
    return Survey(pipeline, plan, stats, pipeline.engine.stats(), drawing, explanation, quiver)


def _shown(target: Target, plan: Plan, name: str | None) -> StagePlan | None:
    """With all that it holds under the view, even where later stages no longer ask for that."""
    if name in (None, plan.stages[-1].name):
        return plan.stages[-1]
    stage = next((each for each in plan.stages if each.name == name), None)
    whole = next((each for each in target.plan(back_to=name).stages if each.name == name), None)
    if whole is None:
        return stage
    none = ChunkSet()
    stage = stage or replace(whole, compute=none, running=none, failed=none)
    return replace(stage, held=whole.held.without(stage.compute))


def _drawing(plan: Plan, stage: StagePlan, pipeline: Pipeline, wish: OverlayWish) -> Drawing | None:
    finest = pipeline.info(0)
    shape = tuple(finest.shape[axis] for axis in wish.axes)
    sizes = np.take(finest.voxel_size, wish.axes)
    nominal = (sizes * shape).max() / _NOMINAL_PIXELS / sizes
    own, level = stage._info, plan.stages[-1]._info
    if any(finest.axes[axis] not in own.axes for axis in wish.axes):
        return None
    own_axes = tuple(own.axes.index(finest.axes[axis]) for axis in wish.axes)
    geometry = Geometry(
        axes=wish.axes,
        level_shape=tuple(level.shape[axis] for axis in wish.axes),
        shape=shape,
        voxels_per_pixel=tuple(map(wish.voxels_per_pixel.get, wish.axes, nominal.tolist())),
        stage_axes=own_axes,
        stage_shape=tuple(
            _length(own, a, level, b) for a, b in zip(own_axes, wish.axes, strict=True)
        ),
    )
    return draw(stage, geometry, plan.box)


def _length(stage: ArrayInfo, axis: int, level: ArrayInfo, level_axis: int) -> float:
    """How many of a stage's voxels span the level, of which a coarser grid's last may overhang."""
    ratio = level.voxel_size[level_axis] / stage.voxel_size[axis]
    length = level.shape[level_axis] * ratio
    # A field may have other units, or no calibration.
    return length if abs(length - stage.shape[axis]) <= max(ratio, 1) else stage.shape[axis]
