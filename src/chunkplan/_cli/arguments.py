"""The arguments and options that commands share."""

from __future__ import annotations

from pathlib import Path
from typing import Annotated

import typer

Source = Annotated[
    str, typer.Argument(help="A path, URL or glob; file.h5/name for an image in a container.")
]
SourceOrRecipe = Annotated[
    str,
    typer.Argument(
        help="A path, URL or glob; file.h5/name for an image in a container; or a .yaml recipe."
    ),
]
RecipeFile = Annotated[
    str | None,
    typer.Option(metavar="FILE", help="A recipe to apply to SOURCE. Any --op comes after its ops."),
]
Axes = Annotated[str | None, typer.Option(help="Override the axes, such as czyx.")]
VoxelSize = Annotated[str | None, typer.Option(help="Override the voxel size, such as 2,0.5,0.5.")]
Units = Annotated[str | None, typer.Option(help="Override the units, such as um.")]
Forbidden = Annotated[
    bool, typer.Option("--forbidden-is-empty", help="Take a chunk that answers 403 as absent.")
]
Ops = Annotated[
    list[str] | None,
    typer.Option("--op", help="An op, such as gaussian:sigma=2. Repeat it for a chain."),
]
Level = Annotated[int, typer.Option(help="0 is full resolution.")]
BoxText = Annotated[
    str | None, typer.Option(help="Such as 96,512:1536,512:1536. By default, everything.")
]
Device = Annotated[str, typer.Option(help="auto, cpu, cuda or cuda:N.")]
Memory = Annotated[str, typer.Option(help="The memory budget.")]
Fuse = Annotated[bool, typer.Option(help="Run consecutive ops as one dispatch where they can.")]
Screenshot = Annotated[
    Path | None, typer.Option(help="Save the window to this PNG file, print statistics and exit.")
]
