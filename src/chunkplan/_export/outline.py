"""The figures that an export shows before it starts."""

from __future__ import annotations

import math
import shutil
from pathlib import Path

from chunkplan._export.estimate import Estimate
from chunkplan._export.layout import Layout
from chunkplan._export.tiles import Codec
from chunkplan._export.values import TIFF
from chunkplan._graph.plan import Plan
from chunkplan._wording import count_text, duration_text, shape_text, size_text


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
    is_tiff = layout.version == TIFF
    name = "OME-TIFF" if is_tiff else f"OME-Zarr {layout.version}"
    stored = {"Shards" if layout.version == "0.5" else "Files": files + shape_text(info.chunks)}
    rows = {
        "Result": f"{shape_text(info.shape)} ({''.join(info.axes)}), {info.dtype} {info.kind}",
        "Format": f"{name}, {count_text(len(layout.levels), 'level')}",
        **({"Tiles": shape_text(Codec(info).tile)} if is_tiff else stored),
        "Chunks": f"{about}{math.ceil(left * len(output.compute)):,} to compute{held}",
        "Reads": about + size_text(left * plan.read_bytes) + " or more" * bool(plan.stops),
        "Writes": f"{size_text(layout.nbytes)}, about {compressed} compressed",
        "Needs": "Twice that, until the file is put together" * is_tiff,
        "Finished": f"{math.floor(100 * done_share)}%, by an earlier run" if done_share else "",
        "Time": "not known yet" if seconds is None else f"about {duration_text(seconds)}",
        "Free disk": size_text(free),
    }
    return tuple((label, text) for label, text in rows.items() if text)


def free_bytes(path: Path) -> int:
    return shutil.disk_usage(next(each for each in path.parents if each.is_dir())).free
