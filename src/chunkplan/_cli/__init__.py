"""The command line."""

from __future__ import annotations

import io
import sys
from pathlib import Path
from typing import Annotated

import typer

from chunkplan._cli import listing, report, sources
from chunkplan._cli.arguments import (
    DEVICE,
    MEMORY,
    Axes,
    BoxText,
    Device,
    Forbidden,
    Level,
    Memory,
    NoFuse,
    Ops,
    RecipeFile,
    Screenshot,
    Source,
    SourceOrRecipe,
    Units,
    VoxelSize,
    option,
    switch,
)
from chunkplan._cli.assemble import engine_for_view, pipeline_from
from chunkplan._cli.checkup import examine
from chunkplan._cli.exporting import export
from chunkplan._cli.parse import parse_box
from chunkplan._cli.verifying import verify
from chunkplan._errors import ChunkplanError, InputError
from chunkplan._formats.overrides import parse_overrides
from chunkplan._formats.stored import SeveralImages
from chunkplan._pipeline.engine import Engine
from chunkplan._pipeline.open import open_with
from chunkplan._wording import printable

_REMEMBERED = "By default, what was last chosen in the widget."

app = typer.Typer(
    help="Process huge volumes interactively: only what is on screen is computed.",
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
    context_settings={"help_option_names": ["-h", "--help"]},
)


@app.command()
def view(
    source: SourceOrRecipe,
    op: Ops = None,
    recipe: RecipeFile = None,
    screenshot: Screenshot = None,
    device: Annotated[str | None, option("NAME", f"{DEVICE} {_REMEMBERED}")] = None,
    memory: Annotated[str | None, option("SIZE", f"{MEMORY} {_REMEMBERED}")] = None,
    no_fuse: NoFuse = False,
    axes: Axes = None,
    voxel_size: VoxelSize = None,
    units: Units = None,
    forbidden_is_empty: Forbidden = False,
) -> None:
    """Open napari on a source, with the ops applied as you pan."""
    _check_screenshot(screenshot)
    overrides = parse_overrides(axes, voxel_size, units, forbidden_is_empty)
    with engine_for_view(device, memory, fuse=not no_fuse) as engine:
        pipeline = pipeline_from(source, recipe, op or (), overrides, engine)
        from chunkplan._viewer.app import App

        window = App(pipeline)
        if screenshot is None:
            window.run()
            return
        window.settle()
        window.screenshot(screenshot)
        report.print_stats(window.view.pipeline, screenshot)
        window.close()


@app.command()
def plan(
    source: SourceOrRecipe,
    op: Ops = None,
    recipe: RecipeFile = None,
    level: Level = 0,
    box: BoxText = None,
    explain: Annotated[
        bool, switch("--explain", "Also print which ops are fused, and why the others are not.")
    ] = False,
    memory: Memory = "4GB",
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
        report.print_plan(pipeline, pipeline.plan(level, parse_box(box)))
        if explain:
            print(f"\nDispatches:\n{printable(str(pipeline.explain(level)))}")


app.command()(export)
app.command()(verify)


@app.command()
def info(
    source: Source,
    axes: Axes = None,
    voxel_size: VoxelSize = None,
    units: Units = None,
    forbidden_is_empty: Forbidden = False,
) -> None:
    """Print what a source's metadata says, or the images in a container."""
    try:
        opened = open_with(source, parse_overrides(axes, voxel_size, units, forbidden_is_empty))
    except SeveralImages as error:
        sources.print_members(error.members)
        raise InputError(f"it holds {len(error.members):,} images; give one of them") from None
    sources.print_source(opened)


@app.command()
def demo(screenshot: Screenshot = None) -> None:
    """Open napari on a terabyte of synthetic nuclei. With --screenshot, it pans by itself first."""
    _check_screenshot(screenshot)
    from chunkplan._viewer.app import check_display

    check_display()
    from chunkplan._viewer.demo import open_demo, tour

    window = open_demo()
    if screenshot is None:
        window.run()
        return
    tour(window, screenshot)
    report.print_stats(window.view.pipeline, screenshot)
    window.close()


@app.command()
def ops(
    as_json: Annotated[bool, switch("--json", "Print JSON, with each description.")] = False,
) -> None:
    """List the ops, with their parameters and how each is batched."""
    listing.print_ops(as_json=as_json)


@app.command()
def doctor(device: Device = "auto") -> None:
    """Check this installation and its GPU. The status is 1 if something is wrong."""
    if not examine(device):
        raise typer.Exit(1)


def _check_screenshot(path: Path | None) -> None:
    if path is not None and path.suffix.lower() != ".png":
        raise InputError(f"a screenshot's name must end in .png, unlike {path}")
    if path is not None and not path.parent.is_dir():
        raise InputError(f"cannot write {path}: there is no folder {path.parent}")


def main() -> None:
    if isinstance(sys.stdout, io.TextIOWrapper):
        # A terminal may lack the letters of a name, or a unit's micro sign.
        sys.stdout.reconfigure(errors="replace")
    try:
        app(prog_name="chunkplan")
    except ChunkplanError as error:
        print(f"error: {printable(str(error))}", file=sys.stderr)
        sys.exit(1)
