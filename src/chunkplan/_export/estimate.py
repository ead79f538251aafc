"""How long an export would take and how large it would be, from a few chunks at its centre."""

from __future__ import annotations

import time
from typing import NamedTuple

from chunkplan._export.feed import Feed
from chunkplan._export.layout import Layout, restored
from chunkplan._export.store import store_at
from chunkplan._grid import Box
from chunkplan._grid.box import intersect, whole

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
    arrays = store_at(None, restored(finest.info, layout.version, [choice]), 1)
    began = time.perf_counter()
    arrays.write(0, whole(voxels.shape), voxels)
    compressing = (
        (time.perf_counter() - began) * layout.nbytes / voxels.nbytes / feed.driver.workers
    )
    share = min(arrays.bytes_in_memory(0) / voxels.nbytes, 1.0)
    return Estimate(None if seconds is None else seconds + compressing, share)
