"""The arguments and options that commands share."""

from __future__ import annotations

from pathlib import Path
from typing import Annotated, Any

import typer


def option(metavar: str, text: str, *names: str) -> Any:
    return typer.Option(*names, metavar=metavar, help=text)


def switch(name: str, text: str) -> Any:
    """It is off unless it is given, and has no opposite."""
    return typer.Option(name, help=text)


_SOURCE = "A path, URL or glob, or file.h5/name for an image in a container."
BOX = "Slices in voxels of the level, such as 96,512:1536,: (a plane, some rows, all columns)."
DEVICE = "auto, cpu, cuda or cuda:N."
MEMORY = "The memory budget, such as 8GB or 512MiB."
USUAL_MEMORY = "By default 4GB, or half of the memory if that is less."

Source = Annotated[str, typer.Argument(metavar="SOURCE", help=_SOURCE)]
SourceOrRecipe = Annotated[
    str, typer.Argument(metavar="SOURCE", help=f"{_SOURCE} Or a .yaml recipe that names its data.")
]
Ops = Annotated[
    list[str] | None,
    option(
        "OP",
        "An op, such as gaussian:sigma=2. Repeat it for a chain. `chunkplan ops` lists them.",
        "--op",
    ),
]
RecipeFile = Annotated[
    str | None, option("FILE", "A recipe to apply to SOURCE. Any --op comes after its ops.")
]
Level = Annotated[int, option("N", "The pyramid level to read; 0 is full resolution.")]
BoxText = Annotated[str | None, option("SLICES", f"{BOX} By default, everything.")]
Device = Annotated[str, option("NAME", DEVICE)]
Memory = Annotated[str | None, option("SIZE", f"{MEMORY} {USUAL_MEMORY}")]
NoFuse = Annotated[
    bool, switch("--no-fuse", "Run each op on its own. The result is the same, only slower.")
]
Axes = Annotated[str | None, option("LETTERS", "Override the source's axes, such as czyx.")]
VoxelSize = Annotated[
    str | None, option("SIZES", "Override the source's voxel size, such as 2,0.5,0.5.")
]
Units = Annotated[str | None, option("UNIT", "Override the unit of the voxel size, such as um.")]
Forbidden = Annotated[
    bool,
    switch("--forbidden-is-empty", "Take a chunk for which a server answers 403 as empty."),
]
Screenshot = Annotated[
    Path | None, option("FILE", "Save the window to this PNG file, print statistics and exit.")
]
