"""The command line: its commands, and the pipeline that their arguments describe."""

from __future__ import annotations

import io
import re
import signal
import sys
from collections.abc import Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext
from dataclasses import replace
from pathlib import Path
from types import EllipsisType
from typing import Annotated, Any, cast, get_args

import typer

from chunkplan._cli import reports
from chunkplan._cli.checkup import examine
from chunkplan._cli.reports import note
from chunkplan._cli.tables import TableRequest
from chunkplan._errors import ChunkplanError, DeviceError, InputError, Occupied
from chunkplan._export.cluster import connected, local_cluster
from chunkplan._export.job import Export
from chunkplan._export.options import ExportPlan, Options, open_console, print_plan
from chunkplan._export.seam_check import middle_of
from chunkplan._export.verify import verify
from chunkplan._formats import place
from chunkplan._formats.metadata import SeveralImages
from chunkplan._formats.overrides import Overrides, parse_overrides
from chunkplan._graph.source import Source
from chunkplan._grid import BoxLike, Kind
from chunkplan._grid.box import whole
from chunkplan._pipeline import recipe
from chunkplan._pipeline.catalogue import parse_op
from chunkplan._pipeline.engine import Engine
from chunkplan._pipeline.memory import budget_for
from chunkplan._pipeline.open import open_with
from chunkplan._pipeline.pipeline import Pipeline
from chunkplan._wording import printable

_INTERRUPTED_STATUS = 130
# What `verify` reads by default. It has room for a new seam in a network's blocks.
_VERIFIED_SIDES = {"t": 1, "c": 4, "z": 96, "y": 192, "x": 192}

_SOURCE_HELP = "A path, URL or glob, or file.h5/name for an image in a container."
_BOX_HELP = (
    "Slices in voxels of the level, such as 96,512:1536,: (a plane, some rows, all columns)."
)
_DEVICE_HELP = "auto, cpu, cuda or cuda:N."
_MEMORY_HELP = "The memory budget, such as 8GB or 512MiB."
_USUAL_MEMORY_HELP = "By default 4GB, or half of the memory if that is less."
_REMEMBERED_HELP = "By default, what was last chosen in the widget."


def _option(metavar: str, text: str, *names: str) -> Any:
    return typer.Option(*names, metavar=metavar, help=text)


def _switch(name: str, text: str) -> Any:
    """Return an option that is off unless it is given, and has no opposite."""
    return typer.Option(name, help=text)


SourceText = Annotated[str, typer.Argument(metavar="SOURCE", help=_SOURCE_HELP)]
SourceOrRecipe = Annotated[
    str,
    typer.Argument(metavar="SOURCE", help=f"{_SOURCE_HELP} Or a .yaml recipe that names its data."),
]
Ops = Annotated[
    list[str] | None,
    _option(
        "OP",
        "An op, such as gaussian:sigma=2. Repeat it for a chain. `chunkplan ops` lists them.",
        "--op",
    ),
]
RecipeFile = Annotated[
    str | None, _option("FILE", "A recipe to apply to SOURCE. Any --op comes after its ops.")
]
Level = Annotated[int, _option("N", "The pyramid level to read; 0 is full resolution.")]
BoxText = Annotated[str | None, _option("SLICES", f"{_BOX_HELP} By default, everything.")]
Device = Annotated[str, _option("NAME", _DEVICE_HELP)]
Memory = Annotated[str | None, _option("SIZE", f"{_MEMORY_HELP} {_USUAL_MEMORY_HELP}")]
NoFuse = Annotated[
    bool, _switch("--no-fuse", "Run each op on its own. The result is the same, only slower.")
]
Axes = Annotated[str | None, _option("LETTERS", "Override the source's axes, such as czyx.")]
VoxelSize = Annotated[
    str | None, _option("SIZES", "Override the source's voxel size, such as 2,0.5,0.5.")
]
Units = Annotated[str | None, _option("UNIT", "Override the unit of the voxel size, such as um.")]
Forbidden = Annotated[
    bool,
    _switch("--forbidden-is-empty", "Take a chunk for which a server answers 403 as empty."),
]
Workers = Annotated[int | None, _option("N", "Run on N local dask worker processes.")]
Scheduler = Annotated[str | None, _option("ADDRESS", "Run on the workers of this dask scheduler.")]
WorkerMemory = Annotated[
    str | None, _option("SIZE", f"{_MEMORY_HELP} {_USUAL_MEMORY_HELP} Each worker has its own.")
]
DryRun = Annotated[bool, _switch("--dry-run", "Print the plan, and write nothing.")]
Intensity = Annotated[
    str | None, _option("PATH", "The image to measure the objects in. By default, the source.")
]
Screenshot = Annotated[
    Path | None, _option("FILE", "Save the window to this PNG file, print statistics and exit.")
]

app = typer.Typer(
    help="Process huge volumes interactively: only what is on screen is computed.",
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
    context_settings={"help_option_names": ["-h", "--help"]},
)


def main() -> None:
    if isinstance(sys.stdout, io.TextIOWrapper):
        # A terminal may lack the letters of a name, or a unit's micro sign.
        sys.stdout.reconfigure(errors="replace")
    try:
        app(prog_name="chunkplan")
    except ChunkplanError as error:
        print(f"error: {printable(str(error))}", file=sys.stderr)
        sys.exit(1)


@app.command()
def view(
    source: SourceOrRecipe,
    op: Ops = None,
    recipe: RecipeFile = None,
    screenshot: Screenshot = None,
    device: Annotated[str | None, _option("NAME", f"{_DEVICE_HELP} {_REMEMBERED_HELP}")] = None,
    memory: Annotated[str | None, _option("SIZE", f"{_MEMORY_HELP} {_REMEMBERED_HELP}")] = None,
    no_fuse: NoFuse = False,
    axes: Axes = None,
    voxel_size: VoxelSize = None,
    units: Units = None,
    forbidden_is_empty: Forbidden = False,
) -> None:
    """Open napari on a source, with the ops applied as you pan."""
    _check_screenshot(screenshot)
    overrides = parse_overrides(axes, voxel_size, units, forbidden_is_empty)
    with _engine(device, memory, fuse=not no_fuse) as engine:
        pipeline = pipeline_from(source, recipe, op or (), overrides, engine)
        from chunkplan._viewer.app import App

        window = App(pipeline)
        if screenshot is None:
            window.run()
            return
        window.settle()
        window.screenshot(screenshot)
        reports.print_stats(window.view.pipeline, screenshot)
        if window.view.question:
            print(window.view.question)
        window.close()


@app.command()
def plan(
    source: SourceOrRecipe,
    op: Ops = None,
    recipe: RecipeFile = None,
    level: Level = 0,
    box: BoxText = None,
    explain: Annotated[
        bool, _switch("--explain", "Also print which ops are fused, and why the others are not.")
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
        reports.print_plan(pipeline, pipeline.plan(level, parse_box(box)))
        if explain:
            print(f"\nDispatches:\n{printable(str(pipeline.explain(level)))}")


@app.command()
def export(
    source: SourceOrRecipe,
    destination: Annotated[
        str,
        typer.Argument(
            metavar="DESTINATION",
            help="result.ome.zarr, result.ome.tif or image.ome.zarr/labels/NAME.",
        ),
    ],
    op: Ops = None,
    recipe: RecipeFile = None,
    level: Level = 0,
    box: BoxText = None,
    overwrite: Annotated[
        bool, _switch("--overwrite", "Replace an earlier export, once this one is finished.")
    ] = False,
    dry_run: DryRun = False,
    table: Annotated[
        str | None, _option("FILE", "Also measure the objects, into this .csv or .parquet file.")
    ] = None,
    intensity: Intensity = None,
    ome_version: Annotated[
        str, _option("VERSION", "OME-Zarr 0.5, or 0.4, which has no shards.")
    ] = "0.5",
    pyramid_levels: Annotated[
        int | None,
        _option("N", "How many levels to write. By default, until no side is over 256 voxels."),
    ] = None,
    chunks: Annotated[
        str | None, _option("SHAPE", "The shape of the stored chunks, such as 64,64,64.")
    ] = None,
    shards: Annotated[
        str | None, _option("SHAPE", "The voxels in each file: a multiple of the chunks' shape.")
    ] = None,
    verify_chunks: Annotated[
        int | None, _option("N", "Check N chunks for seams; 0 turns the usual check off.")
    ] = None,
    workers: Workers = None,
    scheduler: Scheduler = None,
    device: Device = "auto",
    memory: WorkerMemory = None,
    axes: Axes = None,
    voxel_size: VoxelSize = None,
    units: Units = None,
    forbidden_is_empty: Forbidden = False,
) -> None:
    """Write the result as OME-Zarr or OME-TIFF. If it is stopped, the same command resumes it."""
    overrides = parse_overrides(axes, voxel_size, units, forbidden_is_empty)
    sides = parse_sides(chunks, "--chunks"), parse_sides(shards, "--shards")
    options = Options(
        level, parse_box(box), overwrite, ome_version, pyramid_levels, *sides, verify_chunks
    )
    if intensity is not None and table is None:
        raise InputError("--intensity names the image for --table; give that too")
    cluster = _cluster(workers, scheduler)
    console = open_console(stderr=False)
    with Engine(device, memory) as engine:
        pipeline = pipeline_from(source, recipe, op or (), overrides, engine)
        request = None

        def show(plan: ExportPlan) -> None:
            print_plan(plan if request is None else request.added_to(plan), console)

        with _stopping_cleanly("The same command resumes the export."):
            if table is not None:
                request = TableRequest(
                    pipeline, table, intensity, overrides, level, options.box, overwrite=overwrite
                )
                request.check_apart_from(destination)
            with cluster as client:
                job = Export(pipeline, destination, options, client=client)
                if dry_run:
                    show(job.dry_run())
                    return
                job.run_shown(console, show)
                if request is not None:
                    request.write(client, console)


@app.command()
def measure(
    source: SourceOrRecipe,
    table: Annotated[str, typer.Argument(metavar="TABLE", help="cells.csv or cells.parquet.")],
    op: Ops = None,
    recipe: RecipeFile = None,
    intensity: Intensity = None,
    level: Level = 0,
    box: BoxText = None,
    overwrite: Annotated[
        bool, _switch("--overwrite", "Replace an earlier table, once this one is finished.")
    ] = False,
    dry_run: DryRun = False,
    workers: Workers = None,
    scheduler: Scheduler = None,
    device: Device = "auto",
    memory: WorkerMemory = None,
    kind: Annotated[
        str | None, _option("KIND", "Take the source as label or mask, if its file does not say.")
    ] = None,
    axes: Axes = None,
    voxel_size: VoxelSize = None,
    units: Units = None,
    forbidden_is_empty: Forbidden = False,
) -> None:
    """Measure the objects of labels or a mask, and write a table with a row for each."""
    overrides = parse_overrides(axes, voxel_size, units, forbidden_is_empty)
    if kind not in (None, *get_args(Kind)):
        raise InputError(f"--kind must be image, label or mask, not {kind!r}")
    overrides = replace(overrides, kind=cast("Kind | None", kind))
    cluster = _cluster(workers, scheduler)
    console = open_console(stderr=False)
    with Engine(device, memory) as engine, _stopping_cleanly("No table was written."):
        pipeline = pipeline_from(source, recipe, op or (), overrides, engine)
        if not pipeline.ops and pipeline.info().kind == "image" and pipeline.info().dtype != bool:
            raise InputError(
                "measure needs a mask or labels, but the source is an image; add an op such as "
                "--op threshold:low=120 or, if it is labels or a mask, --kind label or --kind mask"
            )
        request = TableRequest(
            pipeline, table, intensity, overrides, level, parse_box(box), overwrite=overwrite
        )
        with cluster as client:
            if dry_run:
                request.job(client).print_plan(console)
            else:
                request.write(client, console)


@app.command("verify")
def verify_command(
    source: SourceOrRecipe,
    op: Ops = None,
    recipe: RecipeFile = None,
    level: Level = 0,
    box: Annotated[
        str | None, _option("SLICES", f"{_BOX_HELP} By default, a box at the centre.")
    ] = None,
    tolerance: Annotated[float, _option("NUMBER", "The largest difference that passes.")] = 0.0,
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
        result = pipeline.info(level)
        sides = tuple(_VERIFIED_SIDES[letter] for letter in result.axes)
        region = middle_of(whole(result.shape), sides) if box is None else parse_box(box)
        verification = verify(pipeline, level, region, tolerance=tolerance)
    print(printable(str(verification)))
    if not verification:
        raise typer.Exit(1)


@app.command()
def info(
    source: SourceText,
    axes: Axes = None,
    voxel_size: VoxelSize = None,
    units: Units = None,
    forbidden_is_empty: Forbidden = False,
) -> None:
    """Print what a source's metadata says, or the images in a container."""
    try:
        opened = open_with(source, parse_overrides(axes, voxel_size, units, forbidden_is_empty))
    except SeveralImages as error:
        reports.print_members(error.members)
        raise InputError(f"it holds {len(error.members):,} images; give one of them") from None
    reports.print_source(opened)


@app.command()
def demo(screenshot: Screenshot = None) -> None:
    """Open napari on a terabyte of synthetic nuclei. With --screenshot, it pans by itself first."""
    _check_screenshot(screenshot)
    from chunkplan._viewer.app import check_display, open_demo, tour

    check_display()
    window = open_demo()
    if screenshot is None:
        window.run()
        return
    tour(window, screenshot)
    reports.print_stats(window.view.pipeline, screenshot)
    window.close()


@app.command()
def ops(
    as_json: Annotated[bool, _switch("--json", "Print JSON, with each description.")] = False,
) -> None:
    """List the ops, with their parameters and how each is batched."""
    reports.print_ops(as_json=as_json)


@app.command()
def doctor(device: Device = "auto") -> None:
    """Check this installation and its GPU. The status is 1 if something is wrong."""
    if not examine(device):
        raise typer.Exit(1)


def pipeline_from(
    source: str, recipe_file: str | None, ops: Sequence[str], overrides: Overrides, engine: Engine
) -> Pipeline:
    """Return the pipeline of a source or a recipe, with any `--op` after its own ops."""
    added = [parse_op(text) for text in ops]
    is_recipe = place.cleaned(source).lower().endswith(recipe.SUFFIXES)
    if is_recipe and recipe_file is not None:
        raise InputError(f"with --recipe, SOURCE is the data, but {source!r} is a recipe too")
    if not is_recipe and recipe_file is None:
        return Pipeline(_opened(source, overrides), added, engine=engine)
    saved = recipe.read(source if recipe_file is None else recipe_file, Pipeline)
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


def _own_source(
    saved: recipe.Recipe[Pipeline], overrides: Overrides, engine: Engine
) -> Source | Pipeline:
    """Open the source that a recipe names, with the command's overrides."""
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


def parse_box(text: str | None) -> BoxLike:
    """Read a box in NumPy's index syntax, such as ``96,512:1536,:``."""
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
    """Read a shape, such as ``64`` or ``1,512,512``."""
    if text is None:
        return None
    try:
        sides = tuple(map(int, re.split("[,x×]", text.strip().strip("[]()"))))
    except ValueError:
        raise InputError(f"cannot read {what} {text!r}; write it like 64,128,128") from None
    return sides if len(sides) > 1 else sides[0]


def _engine(device: str | None, memory: str | None, *, fuse: bool) -> Engine:
    """Return an engine for the viewer. What is not given is what the widget remembers."""
    from chunkplan._viewer.preferences import remembered

    usual = remembered()
    budget: str | int | None = memory
    if memory is None:
        try:
            budget = budget_for(usual.memory)
        except InputError as error:
            note(f"the remembered memory cannot be used: {error}")
    try:
        return Engine(usual.device if device is None else device, budget, fuse=fuse)
    except DeviceError as error:
        if device is not None:
            raise
        note(f"the remembered device, {usual.device}, cannot be used: {error}")
        return Engine("auto", budget, fuse=fuse)


def _cluster(workers: int | None, scheduler: str | None) -> AbstractContextManager[Any]:
    if workers is not None and scheduler is not None:
        raise InputError("give --workers or --scheduler, not both")
    if scheduler is not None:
        return connected(scheduler)
    return nullcontext() if workers is None else local_cluster(workers)


@contextmanager
def _stopping_cleanly(advice: str) -> Iterator[None]:
    """Treat SIGTERM, which a batch system sends when time is up, as Ctrl-C. Say how to go on."""
    before = signal.signal(signal.SIGTERM, signal.default_int_handler)
    try:
        yield
    except KeyboardInterrupt:
        print(f"Stopped. {advice}", file=sys.stderr)
        raise typer.Exit(_INTERRUPTED_STATUS) from None
    except Occupied as error:
        raise Occupied(str(error).replace("overwrite to ", "add --overwrite to ")) from None
    finally:
        signal.signal(signal.SIGTERM, before)


def _check_screenshot(path: Path | None) -> None:
    if path is not None and path.suffix.lower() != ".png":
        raise InputError(f"a screenshot's name must end in .png, unlike {path}")
    if path is not None and not path.parent.is_dir():
        raise InputError(f"cannot write {path}: there is no folder {path.parent}")
