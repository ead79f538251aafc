"""Compute parts of an export again, and compare them with what is written."""

from __future__ import annotations

import heapq
import math
import random
from collections.abc import Sequence

import numpy as np

from chunkplan._errors import ExportError
from chunkplan._export.checking.verify import recheck
from chunkplan._export.feed import Feed
from chunkplan._export.journal import Journal
from chunkplan._export.store import Arrays
from chunkplan._export.stream import Round
from chunkplan._grid import ChunkGrid, Index
from chunkplan._grid.box import whole

_MOST_SHARDS = 4
_SHARDS_PER_SAMPLE = 4
# A network's floats may depend this much on the size of its batch.
_ROUNDING = 1e-5
# Chunks are drawn this many times over, since one of a single value shows no seam.
_DRAWS = 8


def sample_of(journal: Journal) -> list[Index]:
    """Of the finished shards of level 0: the fullest, which says most, and some others."""
    first, draw, intact = journal.rounds[0], random.Random(0), 0
    fullest: list[tuple[int, Index]] = []
    drawn: list[tuple[float, Index]] = []
    for shard, size_bytes in journal.finished(first):
        if first.bytes_on_disk(shard) == size_bytes:
            intact += 1
            fullest = heapq.nlargest(1, [*fullest, (size_bytes, shard)], key=lambda each: each[0])
            drawn = heapq.nlargest(_MOST_SHARDS - 1, [*drawn, (draw.random(), shard)])
    count = min(_MOST_SHARDS, math.ceil(intact / _SHARDS_PER_SAMPLE))
    return list(dict.fromkeys([shard for _, shard in (*fullest, *drawn)][:count]))


def are_reproduced(feed: Feed, first: Round, shards: Sequence[Index]) -> bool:
    arrays = Arrays(first.folder, first.layout, feed.threads)
    for box in map(first.box, shards):
        try:
            written = arrays.read(0, box)
        except ExportError:
            return False
        again = feed.read(box)
        if np.array_equal(written, again, equal_nan=written.dtype.kind in "fc"):
            continue
        if written.dtype.kind not in "fc":
            return False
        peak = np.abs(written).max(initial=0, where=np.isfinite(written))
        if not np.allclose(written, again, 0, _ROUNDING * float(peak), equal_nan=True):
            return False
    return True


def verify_chunks(feed: Feed, first: Round, count: int) -> list[str]:
    """Under another chunking. It returns what could not be checked, and raises on a difference."""
    arrays, info = Arrays(first.folder, first.layout, feed.threads), first.layout.levels[0].info
    grid = ChunkGrid(info.shape, info.chunks)
    span = grid.covering(whole(info.shape))
    drawn = random.Random(0).sample(range(span.size), min(_DRAWS * count, span.size))
    boxes = [grid.box(tuple(map(int, np.unravel_index(each, span.shape)))) for each in drawn]

    def is_flat(number: int) -> bool:
        feed.check_stopped()
        voxels = arrays.read(0, boxes[number])
        return bool((voxels == voxels.flat[0]).all())

    unchecked: list[str] = []
    for number in sorted(range(len(boxes)), key=is_flat)[:count]:
        feed.check_stopped()
        box = boxes[number]
        found = recheck(feed.pipeline, feed.level, feed.placed(box), arrays.read(0, box))
        if not found.ok:
            raise ExportError(f"a written chunk failed its check. {found}")
        unchecked += found.unchecked
    return list(dict.fromkeys(unchecked))
