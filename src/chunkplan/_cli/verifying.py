"""The command that reads a box under two chunkings."""

from __future__ import annotations

from typing import Annotated

import typer

from chunkplan._cli.arguments import (
    BOX,
    Axes,
    Device,
    Forbidden,
    Level,
    Memory,
    Ops,
    RecipeFile,
    SourceOrRecipe,
    Units,
    VoxelSize,
    option,
)
from chunkplan._cli.assemble import pipeline_from
from chunkplan._cli.parse import parse_box
from chunkplan._export.checking.regions import middle_of
from chunkplan._export.checking.verify import verify as verify_box
from chunkplan._formats.overrides import parse_overrides
from chunkplan._grid import ArrayInfo, Box
from chunkplan._grid.box import whole
from chunkplan._pipeline.engine import Engine
from chunkplan._wording import printable

# Room on each spatial axis for a new seam in a network's blocks, wherever the box lies.
_USUAL_SIDES = {"t": 1, "c": 4, "z": 96, "y": 192, "x": 192}


def verify(
    source: SourceOrRecipe,
    op: Ops = None,
    recipe: RecipeFile = None,
    level: Level = 0,
    box: Annotated[str | None, option("SLICES", f"{BOX} By default, a box at the centre.")] = None,
    tolerance: Annotated[float, option("NUMBER", "The largest difference that passes.")] = 0.0,
    device: Device = "auto",
    memory: Memory = None,
    axes: Axes = None,
    voxel_size: VoxelSize = None,
    units: Units = None,
    forbidden_is_empty: Forbidden = False,
) -> None:
    """Read a box under two chunkings, to find a missing halo. The status is 1 if they differ."""
    overrides = parse_overrides(axes, voxel_size, units, forbidden_is_empty)
    with Engine(device, memory) as engine:
        pipeline = pipeline_from(source, recipe, op or (), overrides, engine)
        region = _centre(pipeline.info(level)) if box is None else parse_box(box)
        verification = verify_box(pipeline, level, region, tolerance=tolerance)
    print(printable(str(verification)))
    if not verification:
        raise typer.Exit(1)


def _centre(info: ArrayInfo) -> Box:
    return middle_of(whole(info.shape), tuple(_USUAL_SIDES[letter] for letter in info.axes))
