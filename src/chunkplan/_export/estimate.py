"""How long an export would take and how large it would be, from a few chunks at its centre."""

from __future__ import annotations

import math
import shutil
import time
from pathlib import Path
from typing import NamedTuple

from chunkplan._export.feed import Feed
from chunkplan._export.layout import Layout, restored
from chunkplan._export.store import Arrays
from chunkplan._graph.plan import Plan
from chunkplan._grid import Box
from chunkplan._grid.box import intersect, whole
from chunkplan._wording import count_text, duration_text, shape_text, size_text

# The cost model leaves out a stage's first calls, so each try computes a few chunks more.
_TRIES = 4


class Estimate(NamedTuple):
    seconds: float | None
    """On one engine."""
    stored_share: float
    """Bytes on disk per byte of voxels."""


def estimated(feed: Feed, layout: Layout) -> Estimate:
    """What it computes stays held, for the export to use."""
    tile, shape = feed.stage.grid.chunks, feed.box.shape
    longest = max(range(len(shape)), key=lambda axis: shape[axis] / tile[axis])
    centre = feed.stage.grid.box(
        tuple((a + n // 2) // side for a, n, side in zip(feed.box.start, shape, tile, strict=True))
    )
    start = [a - origin for a, origin in zip(centre.start, feed.box.start, strict=True)]
    stop = [a + side for a, side in zip(start, tile, strict=True)]
    for attempt in range(_TRIES):
        voxels = feed.read(intersect(Box(start, stop), whole(shape)))
        if (seconds := feed.plan().seconds) is not None and attempt:
            break
        start[longest] -= tile[longest] << attempt
        stop[longest] += tile[longest] << attempt
    finest = layout.levels[0]
    choice = {"factors": finest.factors, "chunks": finest.info.chunks, "shards": finest.info.chunks}
    arrays = Arrays(None, restored(finest.info, layout.version, [choice]), 1)
    began = time.perf_counter()
    arrays.write(0, whole(voxels.shape), voxels)
    compressing = (
        (time.perf_counter() - began) * layout.nbytes / voxels.nbytes / feed.driver.workers
    )
    share = min(arrays.bytes_in_memory(0) / voxels.nbytes, 1.0)
    return Estimate(None if seconds is None else seconds + compressing, share)


def outline_rows(
    layout: Layout, plan: Plan, estimate: Estimate, done_share: float, engines: int, free: int
) -> tuple[tuple[str, str], ...]:
    finest, output = layout.levels[0], plan.stages[-1]
    info, left, about = finest.info, 1 - done_share, "about " * bool(done_share)
    held = f", {len(output.held):,} held" * bool(output.held)
    shards = f"{math.prod(finest.counts):,} of {shape_text(finest.shards)}"
    files = f"{shards}, in chunks of " if layout.version == "0.5" else "Chunks of "
    seconds = None if estimate.seconds is None else max(estimate.seconds * left / engines, 1)
    compressed = size_text(layout.nbytes * estimate.stored_share)
    rows = {
        "Result": f"{shape_text(info.shape)} ({''.join(info.axes)}), {info.dtype} {info.kind}",
        "Format": f"OME-Zarr {layout.version}, {count_text(len(layout.levels), 'level')}",
        "Shards" if layout.version == "0.5" else "Files": files + shape_text(info.chunks),
        "Chunks": f"{about}{math.ceil(left * len(output.compute)):,} to compute{held}",
        "Reads": about + size_text(left * plan.read_bytes) + " or more" * bool(plan.stops),
        "Writes": f"{size_text(layout.nbytes)}, about {compressed} compressed",
        "Finished": f"{math.floor(100 * done_share)}%, by an earlier run" if done_share else "",
        "Time": "not known yet" if seconds is None else f"about {duration_text(seconds)}",
        "Free disk": size_text(free),
    }
    return tuple((label, text) for label, text in rows.items() if text)


def free_bytes(path: Path) -> int:
    return shutil.disk_usage(next(each for each in path.parents if each.is_dir())).free
