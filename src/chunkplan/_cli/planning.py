"""`chunkplan plan`."""

from __future__ import annotations

from typing import Annotated

from chunkplan._cli.arguments import (
    Axes,
    BoxText,
    Forbidden,
    Level,
    Memory,
    NoFuse,
    Ops,
    RecipeFile,
    SourceOrRecipe,
    Units,
    VoxelSize,
    switch,
)
from chunkplan._cli.assemble import pipeline_from
from chunkplan._cli.parse import parse_box
from chunkplan._cli.report import print_table
from chunkplan._formats.overrides import parse_overrides
from chunkplan._graph.plan import Plan
from chunkplan._pipeline.engine import Engine
from chunkplan._pipeline.pipeline import Pipeline
from chunkplan._wording import printable, shape_text, size_text


def plan(
    source: SourceOrRecipe,
    op: Ops = None,
    recipe: RecipeFile = None,
    level: Level = 0,
    box: BoxText = None,
    explain: Annotated[
        bool, switch("--explain", "Also print which ops are fused, and why the others are not.")
    ] = False,
    memory: Memory = None,
    no_fuse: NoFuse = False,
    axes: Axes = None,
    voxel_size: VoxelSize = None,
    units: Units = None,
    forbidden_is_empty: Forbidden = False,
) -> None:
    """Print the chunks that a read would take, stage by stage. Nothing is read or computed."""
    overrides = parse_overrides(axes, voxel_size, units, forbidden_is_empty)
    with Engine("cpu", memory, fuse=not no_fuse) as engine:
        pipeline = pipeline_from(source, recipe, op or (), overrides, engine)
        _print_plan(pipeline, pipeline.plan(level, parse_box(box)))
        if explain:
            print(f"\nDispatches:\n{printable(str(pipeline.explain(level)))}")


def _print_plan(pipeline: Pipeline, plan: Plan) -> None:
    info = pipeline.info(plan.level)
    print_table(
        f"Level {plan.level} of {shape_text(info.shape)} {''.join(info.axes)}, box {plan.box}",
        ("stage", "chunk shape", "asked", "held", "to compute"),
        (
            (s.name, shape_text(s.chunks), *(f"{len(c):,}" for c in (s.asked, s.held, s.compute)))
            for s in plan.stages
        ),
    )
    read, held = size_text(plan.read_bytes), size_text(plan.hold_bytes)
    print(f"It reads {read}, and its chunks take {held}.")
    if plan.stops:
        print(printable(f"The plan stops short: {plan.stops}."))
