"""The figures that an export shows before it starts. They take a few chunks, and no pass."""

from __future__ import annotations

import math
import shutil
import time
from dataclasses import replace
from typing import Any

import numpy as np
from numpy.typing import NDArray

from chunkplan._export import passes
from chunkplan._export.layout import Layout
from chunkplan._export.ome_tiff import tile_shape
from chunkplan._export.options import TIFF, ExportPlan
from chunkplan._export.resume import Decision
from chunkplan._export.stream import ResultReader, open_writer, wait_for
from chunkplan._export.workspace import Journal, Workspace
from chunkplan._graph.stage import Stage
from chunkplan._grid import Box
from chunkplan._grid.box import intersect, whole
from chunkplan._wording import count_text, duration_text, shape_text, size_text

# The cost model leaves out a stage's first calls, so each try computes a few chunks more.
_MAX_TRIES = 4


def plan_of(workspace: Workspace, decision: Decision) -> ExportPlan:
    """Work out an export's plan."""
    path = workspace.destination
    if decision.is_done:
        row = "Result", "This same export is there, finished."
        return ExportPlan(path, (row,), (), is_resumed=False, is_done=True)
    layout = decision.layout
    runner = decision.runner
    reader = runner.reader
    plan = reader.plan()
    done_share = 0.0
    if (state := decision.resumed) is not None:
        writer = open_writer(workspace.image(state), layout)
        with Journal(workspace.journal_file(state), writer) as journal:
            done_share = journal.finished_bytes() / layout.nbytes
    left_share = 1 - done_share
    about = "about " if done_share else ""
    writes = size_text(layout.nbytes)
    copies = 2 if layout.format == TIFF else 1
    free_bytes = shutil.disk_usage(next(each for each in path.parents if each.is_dir())).free
    if pending := passes.pending_of(reader.stage):
        # A pass goes over all of the volume, however much of the export is finished.
        own_bytes = left_share * passes.source_bytes(
            reader.stage, [reader.stage.covering(reader.box)]
        )
        again = passes.bytes_read_again(plan, pending, int(own_bytes), runner.held_bytes)
        reads = "up to " * bool(again) + size_text(plan.read_bytes + again)
        seconds = runner.call(_estimate_without_passes, plan.read_bytes + again)
        takes = "about {} or more, as a pass cannot be timed before it starts"
        writes += " before it is compressed"
    else:
        reads = about + size_text(left_share * plan.read_bytes)
        seconds, stored_bytes = runner.call(_estimate, layout)
        seconds = seconds and seconds * left_share
        takes = "about {}"
        writes += f", about {size_text(stored_bytes)} compressed"
        if (needed_bytes := stored_bytes * (copies - done_share)) > free_bytes:
            decision = decision.with_warning(
                f"It may not fit: it needs about {size_text(needed_bytes)} more. If the disk "
                "fills, make room and run it again."
            )
    if seconds is None:
        takes = "not known yet"
    else:
        takes = takes.format(duration_text(max(seconds / runner.engine_count(), 1)))
    output = plan.stages[-1]
    held = f", {len(output.held):,} held" if output.held else ""
    rows = _layout_rows(layout) | passes.pass_rows(pending)
    rows |= {
        "Chunks": f"{about}{math.ceil(left_share * len(output.compute)):,} to compute{held}",
        "Reads": reads + " or more" * bool(plan.stops),
        "Writes": writes,
        "Needs": "Twice that, until the file is put together" if copies > 1 else "",
        "Finished": f"{math.floor(100 * done_share)}%, by an earlier run" if done_share else "",
        "Time": takes,
        "Free disk": size_text(free_bytes),
    }
    shown = tuple((label, text) for label, text in rows.items() if text)
    warnings = decision.warnings + passes.pass_warnings(pending)
    return ExportPlan(path, shown, warnings, is_resumed=state is not None)


def _layout_rows(layout: Layout) -> dict[str, str]:
    finest = layout.levels[0]
    info = finest.info
    name = "OME-TIFF" if layout.format == TIFF else f"OME-Zarr {layout.format}"
    rows = {
        "Result": f"{shape_text(info.shape)} ({''.join(info.axes)}), {info.dtype} {info.kind}",
        "Format": f"{name}, {count_text(len(layout.levels), 'level')}",
    }
    if layout.format == TIFF:
        return rows | {"Tiles": shape_text(tile_shape(info))}
    if layout.format == "0.4":
        return rows | {"Files": f"Chunks of {shape_text(info.chunks)}"}
    shards = f"{math.prod(finest.counts):,} of {shape_text(finest.shards)}"
    return rows | {"Shards": f"{shards}, in chunks of {shape_text(info.chunks)}"}


def _estimate(reader: ResultReader, layout: Layout) -> tuple[float | None, float]:
    """Return an export's seconds on one engine, if known, and its bytes on disk."""
    seconds, voxels = _sample(reader, reader.stage, reader.box)
    finest = layout.levels[0]
    writer = open_writer(None, Layout(layout.format, (replace(finest, shards=finest.info.chunks),)))
    began = time.perf_counter()
    writer.write(0, whole(voxels.shape), voxels)
    samples = layout.nbytes / voxels.nbytes
    if seconds is not None:
        seconds += (time.perf_counter() - began) * samples / reader.backend.settings.workers
    return seconds, min(writer.measured_bytes() * samples, layout.nbytes)


def _estimate_without_passes(reader: ResultReader, read_bytes: int) -> float | None:
    """Return the seconds on one engine, if known, that the first pass's input takes in all."""
    stage = passes.pending_of(reader.stage)[0].reads[0].stage
    seconds, _ = _sample(reader, stage, stage.volume)
    once_bytes = passes.source_bytes(stage, [stage.covering(stage.volume)])
    return seconds and seconds * read_bytes / max(once_bytes, 1)


def _sample(reader: ResultReader, stage: Stage, box: Box) -> tuple[float | None, NDArray[Any]]:
    """Compute a few chunks at a box's centre. Return the box's seconds, if known, and those chunks.

    They stay held for the export to use.
    """
    tile = stage.grid.chunks
    longest = max(range(len(tile)), key=lambda axis: box.shape[axis] / tile[axis])
    start = [
        (origin + length // 2) // side * side
        for origin, length, side in zip(box.start, box.shape, tile, strict=True)
    ]
    stop = [first + side for first, side in zip(start, tile, strict=True)]
    for attempt in range(_MAX_TRIES):
        request = reader.backend.read(stage, intersect(Box(start, stop), box), tier=reader.tier)
        voxels = wait_for(request, reader.check_cancelled)
        if (seconds := reader.backend.plan(stage, box, {}).seconds) is not None and attempt:
            break
        start[longest] -= tile[longest] << attempt
        stop[longest] += tile[longest] << attempt
    return seconds, voxels.view(np.uint8) if voxels.dtype.kind == "b" else voxels
