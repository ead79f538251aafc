"""The arguments that commands share, and the pipeline that they describe."""

from __future__ import annotations

import re
import sys
from collections.abc import Iterable, Sequence
from dataclasses import replace
from pathlib import Path
from types import EllipsisType
from typing import Annotated, Any

import typer
from rich import box
from rich.console import Console
from rich.table import Table

from chunkplan._errors import InputError
from chunkplan._formats import place
from chunkplan._formats.overrides import Overrides
from chunkplan._graph.source import Source
from chunkplan._grid import BoxLike
from chunkplan._pipeline import recipe
from chunkplan._pipeline.catalogue import parse_op
from chunkplan._pipeline.engine import Engine
from chunkplan._pipeline.open import open_with
from chunkplan._pipeline.pipeline import Pipeline
from chunkplan._wording import printable

# --- Tables and notes for the terminal.

# In a pipe or a log nothing needs to be wrapped.
_UNLIMITED_COLUMNS = 200


def print_table(
    title: str, headings: Sequence[str], rows: Iterable[Sequence[str]], text_columns: int = 1
) -> None:
    console = Console(markup=False, highlight=False, emoji=False)
    if not console.is_terminal:
        console.width = _UNLIMITED_COLUMNS
    table = Table(box=box.SIMPLE_HEAD, show_edge=False)
    for number, heading in enumerate(headings):
        table.add_column(
            heading, justify="left" if number < text_columns else "right", overflow="fold"
        )
    for row in rows:
        table.add_row(*map(printable, row))
    console.print(printable(title))
    console.print(table)


def note(text: str) -> None:
    print(f"note: {printable(text)}", file=sys.stderr)


# --- The arguments and options that commands share.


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

ArgumentsSource = Annotated[str, typer.Argument(metavar="SOURCE", help=_SOURCE)]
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


# --- Boxes and shapes as people type them.


def parse_box(text: str | None) -> BoxLike:
    """NumPy's index syntax: ``96,512:1536,:``."""
    if text is None:
        return None
    try:
        return tuple(map(_item, text.strip().strip("[]()").split(",")))
    except (ValueError, TypeError):
        raise InputError(f"cannot read the box {text!r}; write it like 96,512:1536,:") from None


def _item(text: str) -> int | slice | EllipsisType:
    if text.strip() == "...":
        return ...
    if ":" not in text:
        return int(text)
    return slice(*(int(end) if end.strip() else None for end in text.split(":")))


def parse_sides(text: str | None, what: str) -> int | tuple[int, ...] | None:
    """``64``, or ``1,512,512``."""
    if text is None:
        return None
    try:
        sides = tuple(map(int, re.split("[,x×]", text.strip().strip("[]()"))))
    except ValueError:
        raise InputError(f"cannot read {what} {text!r}; write it like 64,128,128") from None
    return sides if len(sides) > 1 else sides[0]


# --- The pipeline that a command's arguments describe.


def pipeline_from(
    source: str, recipe_file: str | None, ops: Sequence[str], overrides: Overrides, engine: Engine
) -> Pipeline:
    added = [parse_op(text) for text in ops]
    is_recipe = place.cleaned(source).lower().endswith(recipe.SUFFIXES)
    if is_recipe and recipe_file is not None:
        raise InputError(f"with --recipe, SOURCE is the data, but {source!r} is a recipe too")
    if not is_recipe and recipe_file is None:
        return Pipeline(_opened(source, overrides), added, engine=engine)
    saved = recipe.read(source if recipe_file is None else recipe_file)
    if is_recipe:
        pipeline = saved.pipeline(engine, _own_source(saved, overrides, engine), "own")
    else:
        pipeline = saved.pipeline(engine, _opened(source, overrides))
    if added:
        return pipeline.with_ops([*pipeline.ops, *added])
    # With no ops, the window would show the file beneath the source, and not the source.
    while not pipeline.ops and isinstance(pipeline.source, Pipeline):
        pipeline = pipeline.source
    return pipeline


def _own_source(saved: recipe.Recipe, overrides: Overrides, engine: Engine) -> Source | Pipeline:
    # A flag that is absent does not undo what the recipe says.
    overrides = replace(overrides, forbidden_is_empty=overrides.forbidden_is_empty or None)
    if isinstance(source := saved.open_source(engine), Source):
        return open_with(source, overrides)
    if overrides.given:
        raise InputError("the recipe's source is a pipeline; override its file in the recipe")
    return source


def _opened(target: str, overrides: Overrides) -> Source:
    opened = open_with(target, overrides)
    for each in opened.notes:
        note(each)
    return opened
