"""`chunkplan export`."""

from __future__ import annotations

import signal
import sys
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from typing import Annotated, Any

import typer

from chunkplan._cli import arguments
from chunkplan._cli.arguments import option, switch
from chunkplan._cli.assemble import pipeline_from
from chunkplan._cli.parse import parse_box, parse_sides
from chunkplan._errors import InputError, Occupied
from chunkplan._export import terminal
from chunkplan._export.job import Export
from chunkplan._export.local_cluster import connected, local_cluster
from chunkplan._export.values import Options
from chunkplan._formats.overrides import parse_overrides
from chunkplan._pipeline.engine import Engine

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
    cluster, console = _cluster(workers, scheduler), terminal.console_for(stderr=False)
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
