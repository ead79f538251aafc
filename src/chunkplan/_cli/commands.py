"""The commands that inspect, view, export and verify an image."""

from __future__ import annotations

import enum
import inspect
import json
import math
import signal
import sys
from collections.abc import Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext
from pathlib import Path
from typing import Annotated, Any

import numpy as np
import typer
from pydantic.fields import FieldInfo

from chunkplan._cli import arguments
from chunkplan._cli.arguments import (
    BOX,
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
    SourceOrRecipe,
    Units,
    VoxelSize,
    note,
    option,
    parse_box,
    parse_sides,
    pipeline_from,
    print_table,
    switch,
)
from chunkplan._errors import DeviceError, InputError, Occupied, describe
from chunkplan._export import terminal
from chunkplan._export.cluster import connected, local_cluster
from chunkplan._export.job import Export
from chunkplan._export.options import Options
from chunkplan._export.verify import middle_of
from chunkplan._export.verify import verify as verify_box
from chunkplan._formats.metadata import SeveralImages
from chunkplan._formats.overrides import parse_overrides
from chunkplan._graph.kernel_op import KernelOp
from chunkplan._graph.op import Op
from chunkplan._graph.op_stage import batch_limit
from chunkplan._graph.plan import Plan
from chunkplan._graph.source import Member, Source
from chunkplan._grid import ArrayInfo, Box
from chunkplan._grid.box import whole
from chunkplan._pipeline.backend import Times
from chunkplan._pipeline.catalogue import all_ops, format_value
from chunkplan._pipeline.engine import Engine
from chunkplan._pipeline.memory import budget_for
from chunkplan._pipeline.open import open_with
from chunkplan._pipeline.pipeline import Pipeline
from chunkplan._wording import printable, shape_text, size_text
from chunkplan.ops import BlockMatch, Warp

# --- `chunkplan info`.


def info(
    source: arguments.ArgumentsSource,
    axes: arguments.Axes = None,
    voxel_size: arguments.VoxelSize = None,
    units: arguments.Units = None,
    forbidden_is_empty: arguments.Forbidden = False,
) -> None:
    """Print what a source's metadata says, or the images in a container."""
    try:
        opened = open_with(source, parse_overrides(axes, voxel_size, units, forbidden_is_empty))
    except SeveralImages as error:
        _print_members(error.members)
        raise InputError(f"it holds {len(error.members):,} images; give one of them") from None
    _print_source(opened)


def _print_source(source: Source) -> None:
    finest = source.info()
    size = size_text(math.prod(finest.shape) * finest.dtype.itemsize)
    print_table(
        f"{source.name}: {source.format}, {finest.dtype} {finest.kind}, {size}",
        ("axis", "unit", "length", "voxel size", "offset"),
        (
            (letter, unit or "-", f"{length:,}", f"{side:.6g}", f"{offset:.6g}")
            for letter, unit, length, side, offset in zip(
                finest.axes,
                finest.units,
                finest.shape,
                finest.voxel_size,
                finest.offset,
                strict=True,
            )
        ),
        text_columns=2,
    )
    print_table(
        "",
        ("level", "shape", "chunks", "voxel size"),
        (
            (
                str(level),
                shape_text(each.shape),
                shape_text(each.chunks),
                " × ".join(f"{side:.6g}" for side in each.voxel_size),
            )
            for level, each in enumerate(source.infos)
        ),
    )
    if source.channels:
        rows = (
            (str(i), name or "-", colour or "-") for i, (name, colour) in enumerate(source.channels)
        )
        print_table("", ("channel", "name", "colour"), rows, text_columns=3)
    if source.labels:
        print_table("", ("labels", "open it as"), (each[:2] for each in source.labels), 2)
    for text in source.notes:
        print(f"\nNote: {printable(text)}")


def _print_members(members: Sequence[Member]) -> None:
    rows = ((each.name, each.detail, each.target) for each in members)
    print_table(f"{len(members):,} images:", ("name", "what it is", "open it as"), rows, 3)


# --- What `chunkplan ops` says of each op.

# The class cannot tell: the setting is a property or a field, and so follows the parameters.
_VARIES = "varies"
_DEVICES = {"cpu": ["cpu"], "any": ["cpu", "cuda"], _VARIES: _VARIES}


def print_ops(*, as_json: bool) -> None:
    described = []
    for name, cls in all_ops().items():
        try:
            described.append(_described(name, cls))
        except Exception as error:
            print(printable(f"skipped the op {name!r}: {describe(error)}"), file=sys.stderr)
    if as_json:
        print(json.dumps(described, indent=2))
        return
    settings = ("halo", "overlap", "slots", "batch", "buckets", "devices")
    print_table(
        "Use one as --op name:parameter=value. An auto batch or slots is the engine's choice.",
        ("op", "parameters", *settings),
        (
            (
                op["name"],
                ", ".join(map(_usage, op["parameters"])),
                *(_cell(op[each]) for each in settings),
            )
            for op in described
        ),
        text_columns=2,
    )


def _described(name: str, cls: type[Op]) -> dict[str, Any]:
    batch, buckets, slots = (_setting(cls, each) for each in ("batch", "buckets", "slots"))
    if not isinstance(buckets, list) and buckets != _VARIES:
        raise InputError(f"its buckets must be a tuple, not {buckets}")
    batch = _VARIES if _VARIES in (batch, buckets) else batch_limit(batch, buckets)
    if (devices := _DEVICES.get(device := _setting(cls, "device"))) is None:
        raise InputError(f"its device must be 'cpu' or 'any', not {device!r}")
    return {
        "name": name,
        "summary": inspect.cleandoc(cls.__doc__ or "").partition("\n")[0],
        "parameters": [_parameter(*item) for item in cls.model_fields.items()],
        "halo": _halo(cls),
        "overlap": _setting(cls, "overlap"),
        "slots": slots or (1 if batch and not cls.op_uses_all_workers else None),
        "batch": batch or (None if issubclass(cls, KernelOp | Warp) else 1),
        "buckets": buckets,
        "devices": devices,
    }


def _setting(cls: type[Op], name: str) -> Any:
    if name in cls.model_fields or hasattr(value := getattr(cls, name), "__get__"):
        return _VARIES
    return _plain(value)


def _halo(cls: type[Op]) -> Any:
    if issubclass(cls, BlockMatch | Warp):
        return _VARIES
    if not issubclass(cls, KernelOp) or cls.halo is not KernelOp.halo:
        return _setting(cls, "halo")
    if cls.op_is_pointwise or cls.op_changes_grid:
        return 0
    return _VARIES if cls._reach is None else list(cls._reach)


def _parameter(name: str, field: FieldInfo) -> dict[str, Any]:
    is_required = field.is_required()
    default = None if is_required else field.default
    if field.default_factory is not None:
        takes_others = field.default_factory_takes_validated_data
        default = _VARIES if takes_others else field.get_default(call_default_factory=True)
    return {
        "name": name,
        "required": is_required,
        "default": _plain(default),
        "description": field.description,
    }


def _plain(value: Any) -> Any:
    """As strict JSON can hold it, which is without infinity or NaN."""
    text = json.dumps(value, skipkeys=True, default=_stand_in)
    return json.loads(text, parse_constant=lambda name: str(float(name)))


def _stand_in(value: Any) -> Any:
    if isinstance(value, np.ndarray | np.generic):
        return value.tolist()
    return value.value if isinstance(value, enum.Enum) else getattr(value, "__name__", str(value))


def _cell(setting: Any) -> str:
    return "auto" if setting is None else format_value(setting).rstrip(",") or "-"


def _usage(parameter: dict[str, Any]) -> str:
    if parameter["required"]:
        return str(parameter["name"])
    return f"{parameter['name']}={format_value(parameter['default']) or 'none'}"


# --- `chunkplan plan`.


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
    read = size_text(plan.read_bytes)
    held = size_text(plan.hold_bytes)
    print(f"It reads {read}, and its chunks take {held}.")
    if plan.stops:
        print(printable(f"The plan stops short: {plan.stops}."))


# --- `chunkplan export`.

_INTERRUPTED = 130


def export(
    source: arguments.SourceOrRecipe,
    destination: Annotated[
        str,
        typer.Argument(
            metavar="DESTINATION",
            help="result.ome.zarr, result.ome.tif or image.ome.zarr/labels/NAME.",
        ),
    ],
    op: arguments.Ops = None,
    recipe: arguments.RecipeFile = None,
    level: arguments.Level = 0,
    box: arguments.BoxText = None,
    overwrite: Annotated[
        bool, switch("--overwrite", "Replace an earlier export, once this one is finished.")
    ] = False,
    dry_run: Annotated[bool, switch("--dry-run", "Print the plan, and write nothing.")] = False,
    ome_version: Annotated[
        str, option("VERSION", "OME-Zarr 0.5, or 0.4, which has no shards.")
    ] = "0.5",
    pyramid_levels: Annotated[
        int | None,
        option("N", "How many levels to write. By default, until no side is over 256 voxels."),
    ] = None,
    chunks: Annotated[
        str | None, option("SHAPE", "The shape of the stored chunks, such as 64,64,64.")
    ] = None,
    shards: Annotated[
        str | None, option("SHAPE", "The voxels in each file: a multiple of the chunks' shape.")
    ] = None,
    verify_chunks: Annotated[
        int | None, option("N", "Check N chunks for seams; 0 turns the usual check off.")
    ] = None,
    workers: Annotated[int | None, option("N", "Run on N local dask worker processes.")] = None,
    scheduler: Annotated[
        str | None, option("ADDRESS", "Run on the workers of this dask scheduler.")
    ] = None,
    device: arguments.Device = "auto",
    memory: Annotated[
        str | None,
        option("SIZE", f"{arguments.MEMORY} {arguments.USUAL_MEMORY} Each worker has its own."),
    ] = None,
    axes: arguments.Axes = None,
    voxel_size: arguments.VoxelSize = None,
    units: arguments.Units = None,
    forbidden_is_empty: arguments.Forbidden = False,
) -> None:
    """Write the result as OME-Zarr or OME-TIFF. If it is stopped, the same command resumes it."""
    overrides = parse_overrides(axes, voxel_size, units, forbidden_is_empty)
    sides = parse_sides(chunks, "--chunks"), parse_sides(shards, "--shards")
    options = Options(
        level, parse_box(box), overwrite, ome_version, pyramid_levels, *sides, verify_chunks
    )
    cluster = _cluster(workers, scheduler)
    console = terminal.console_for(stderr=False)
    with Engine(device, memory) as engine:
        pipeline = pipeline_from(source, recipe, op or (), overrides, engine)
        with _stopping_cleanly(), cluster as client:
            job = Export(pipeline, destination, options, client=client)
            if dry_run:
                terminal.print_outline(job.outline(), console)
            else:
                terminal.run_shown(job, console)


def _cluster(workers: int | None, scheduler: str | None) -> AbstractContextManager[Any]:
    if workers is not None and scheduler is not None:
        raise InputError("give --workers or --scheduler, not both")
    if scheduler is not None:
        return connected(scheduler)
    return nullcontext() if workers is None else local_cluster(workers)


@contextmanager
def _stopping_cleanly() -> Iterator[None]:
    """A batch system sends SIGTERM when time is up, which then acts as Ctrl-C does."""
    before = signal.signal(signal.SIGTERM, signal.default_int_handler)
    try:
        yield
    except KeyboardInterrupt:
        print("Stopped. The same command resumes the export.", file=sys.stderr)
        raise typer.Exit(_INTERRUPTED) from None
    except Occupied as error:
        raise Occupied(str(error).replace("overwrite to ", "add --overwrite to ")) from None
    finally:
        signal.signal(signal.SIGTERM, before)


# --- The command that reads a box under two chunkings.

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


# --- `chunkplan view` and `chunkplan demo`.

_REMEMBERED = "By default, what was last chosen in the widget."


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
    with _engine(device, memory, fuse=not no_fuse) as engine:
        pipeline = pipeline_from(source, recipe, op or (), overrides, engine)
        from chunkplan._viewer.app import App

        window = App(pipeline)
        if screenshot is None:
            window.run()
            return
        window.settle()
        window.screenshot(screenshot)
        _print_stats(window.view.pipeline, screenshot)
        if window.view.question:
            print(window.view.question)
        window.close()


def demo(screenshot: Screenshot = None) -> None:
    """Open napari on a terabyte of synthetic nuclei. With --screenshot, it pans by itself first."""
    _check_screenshot(screenshot)
    from chunkplan._viewer.app import check_display

    check_display()
    from chunkplan._viewer.app import open_demo, tour

    window = open_demo()
    if screenshot is None:
        window.run()
        return
    tour(window, screenshot)
    _print_stats(window.view.pipeline, screenshot)
    window.close()


def _engine(device: str | None, memory: str | None, *, fuse: bool) -> Engine:
    """What is not given is what the widget remembers."""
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


def _check_screenshot(path: Path | None) -> None:
    if path is not None and path.suffix.lower() != ".png":
        raise InputError(f"a screenshot's name must end in .png, unlike {path}")
    if path is not None and not path.parent.is_dir():
        raise InputError(f"cannot write {path}: there is no folder {path.parent}")


def _print_stats(pipeline: Pipeline, screenshot: Path) -> None:
    from chunkplan._viewer.widgets.batches_tab import saving_text, total_saved

    by_stage = pipeline.stats()
    device = pipeline.engine.backend.resources.device
    print_table(
        f"Wrote {screenshot}. Batch statistics on {device.summary}:",
        ("stage", "calls", "blocks", "mean batch", "dropped", "unwanted", "failed", "size×calls"),
        (
            (
                name,
                f"{stats.calls:,}",
                f"{stats.blocks:,}",
                f"{stats.mean_batch:.1f}",
                *(f"{count:,}" for count in (stats.dropped, stats.unwanted_blocks, stats.failed)),
                " ".join(f"{size}×{calls}" for size, calls in stats.batch_sizes.items()),
            )
            for name, stats in by_stage.items()
        ),
    )
    print_table(
        "Seconds, summed over calls, and work beyond the chunks themselves:",
        ("stage", *Times._fields, "compile", "saved", "padding", "halo"),
        (
            (
                name,
                *(f"{seconds:,.2f}" for seconds in (*stats.times, stats.compile_seconds)),
                "unknown" if stats.saved_seconds is None else f"{stats.saved_seconds:,.2f}",
                f"{stats.padding_waste:.0%}",
                f"+{stats.halo_overhead:,.0%}",
            )
            for name, stats in by_stage.items()
        ),
    )
    if (total := total_saved(by_stage.values())) is not None:
        print(f"Batching {saving_text(total)} against one block a call, where the cost is known.")
