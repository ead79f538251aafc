"""A snapshot of a view's plan and statistics, taken off the GUI thread."""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np

from chunkplan._graph.explain import Explanation
from chunkplan._graph.plan import Plan
from chunkplan._pipeline.pipeline import Pipeline
from chunkplan._schedule.stats import EngineStats, StageStats
from chunkplan._viewer.overlay.cells import Geometry
from chunkplan._viewer.overlay.drawing import Drawing, draw
from chunkplan._viewer.screen import Screen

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


@dataclass(frozen=True)
class OverlayWish:
    stage_name: str
    axes: tuple[int, ...]
    voxels_per_pixel: dict[int, float]


def take_survey(screen: Screen, pipeline: Pipeline, wish: OverlayWish | None) -> Survey:
    plan = screen.plan()
    drawing = None if plan is None or wish is None else _drawing(plan, pipeline, wish)
    explanation = pipeline.explain(0 if plan is None else plan.level)
    return Survey(pipeline, plan, pipeline.stats(), pipeline.engine.stats(), drawing, explanation)


def _drawing(plan: Plan, pipeline: Pipeline, wish: OverlayWish) -> Drawing | None:
    stage = next((stage for stage in plan.stages if stage.name == wish.stage_name), None)
    if stage is None:
        return None
    finest = pipeline.info(0)
    shape = tuple(finest.shape[axis] for axis in wish.axes)
    sizes = np.take(finest.voxel_size, wish.axes)
    nominal = (sizes * shape).max() / _NOMINAL_PIXELS / sizes
    own = next(n for n in pipeline._node.upstream if n.name == stage.name).info(plan.level)
    own_axes = tuple(own.axes.index(finest.axes[axis]) for axis in wish.axes)
    geometry = Geometry(
        axes=wish.axes,
        level_shape=tuple(pipeline.info(plan.level).shape[axis] for axis in wish.axes),
        shape=shape,
        voxels_per_pixel=tuple(map(wish.voxels_per_pixel.get, wish.axes, nominal.tolist())),
        stage_axes=own_axes,
        stage_shape=tuple(own.shape[axis] for axis in own_axes),
    )
    return draw(stage, geometry, plan.box)
