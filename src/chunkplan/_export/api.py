"""`chunkplan.export`."""

from __future__ import annotations

import os
from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING

from chunkplan._export.job import Export
from chunkplan._export.values import Options
from chunkplan._grid import BoxLike
from chunkplan._pipeline.pipeline import Pipeline

if TYPE_CHECKING:
    from distributed import Client


def export(
    pipeline: Pipeline,
    path: str | os.PathLike[str],
    level: int = 0,
    box: BoxLike = None,
    client: Client | None = None,
    overwrite: bool = False,
    *,
    ome_version: str = "0.5",
    levels: int | None = None,
    chunks: int | Sequence[int] | None = None,
    shards: int | Sequence[int] | None = None,
    verify_chunks: int | None = None,
    progress: bool | None = None,
) -> Path:
    """Write a pipeline's result as OME-Zarr or OME-TIFF. If it is interrupted, call it again.

    If this same export is there already, finished, nothing is written.

    Parameters
    ----------
    pipeline : Pipeline
    path : str or path
        On disk. A name that ends in .tif or .tiff gives an OME-TIFF file. Any other gives an
        OME-Zarr folder, unless it promises another format. It appears only once it is finished.
        ``image.ome.zarr/labels/NAME`` adds labels or a mask to that image, in its version and
        with its levels.
    level : int, default 0
    box : slices or Box, optional
        In voxels of the level. By default all of it.
    client : distributed.Client, optional
        Compute on its workers, which must see the same files.
    overwrite : bool, default False
        Replace an earlier export, or discard an unfinished one of something else. Nothing but an
        export is ever replaced.
    ome_version : {"0.5", "0.4"}, default "0.5"
        Of OME-Zarr. Only 0.5 has shards.
    levels : int, optional
        By default, until no side is over 256 voxels.
    chunks, shards : int or tuple of int, optional
        Of the stored arrays, in voxels and in the pipeline's order of axes. By default chunks of
        about 64**3 voxels, in shards of about 32 MiB. A TIFF's chunks are its tiles, by default
        256 x 256, and its shards are only what it resumes from.
    verify_chunks : int, optional
        Wrapped functions, op classes and models are checked for seams before anything is written.
        0 turns that off. A larger number checks that many places, and as many written chunks.
    progress : bool, optional
        Show the plan and a progress bar. By default only in a terminal or a notebook.

    Returns
    -------
    Path
        The finished folder or file.
    """
    from chunkplan._export import terminal

    options = Options(level, box, overwrite, ome_version, levels, chunks, shards, verify_chunks)
    job, console = Export(pipeline, path, options, client=client), terminal.console_for(stderr=True)
    if progress is None:
        progress = console.is_terminal or console.is_jupyter
    return terminal.run_shown(job, console) if progress else job.run()
