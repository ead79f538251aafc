"""Compute parts of an export again, and compare them with what is written."""

from __future__ import annotations

import heapq
import math
import random
from collections.abc import Callable, Iterable, Iterator
from contextlib import suppress
from typing import Any

import numpy as np
from numpy.typing import NDArray

from chunkplan import ops
from chunkplan._errors import ExportError
from chunkplan._export.checking.verify import recheck
from chunkplan._export.feed import Feed
from chunkplan._export.journal import Journal
from chunkplan._export.store import store_at
from chunkplan._export.stream import Round
from chunkplan._graph.op_node import OpNode
from chunkplan._grid import ChunkGrid, Index
from chunkplan._grid.box import points, whole

_MOST_SHARDS = 4
_SHARDS_PER_SAMPLE = 4
# A network's floats may depend this much on the size of its batch.
_ROUNDING = 1e-5
# Chunks are drawn this many times over, since one of a single value shows no seam.
_DRAWS = 8
_CORRECTED = (
    *(ops.LaplacianOfGaussian, ops.GradientMagnitude, ops.Invert, ops.LocalMaxima, ops.Model),
    *(ops.Median, ops.Erode, ops.Dilate, ops.Open, ops.Close, ops.TopHat),
)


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
    sample = dict.fromkeys([shard for _, shard in (*fullest, *drawn)][:count])
    # A damaged shard says nothing of the pipeline.
    arrays = store_at(first.folder, first.layout, 1)
    return [shard for shard in sample if arrays.is_readable(first.levels, shard)]


def is_corrected(feed: Feed) -> bool:
    """Whether 0.1.0 may have given another result."""
    nodes = (each for each in feed.pipeline._node.upstream if isinstance(each, OpNode))
    if any(isinstance(op, _CORRECTED) for each in nodes for op in each.group.ops):
        return True
    info = feed.stage.info
    has_wide_means = info.kind == "image" and info.dtype.name in ("int64", "uint64")
    return has_wide_means or any(each.level for each in feed.stage.upstream)


def with_flat_chunks(journal: Journal, check_cancelled: Callable[[], None]) -> Iterator[Index]:
    """Of the finished shards of level 0. 0.1.0 took a source that had gone for its fill value."""
    first = journal.rounds[0]
    info = first.layout.levels[0].info
    grid = ChunkGrid(info.shape, info.chunks)
    arrays = store_at(first.folder, first.layout, 1)
    for shard, size_bytes in journal.finished(first):
        check_cancelled()
        boxes = map(grid.box, points(grid.covering(first.box(shard))))
        # A damaged shard is written again in any case.
        with suppress(ExportError):
            is_whole = first.bytes_on_disk(shard) == size_bytes
            if is_whole and any(_is_flat(arrays.read(0, box)) for box in boxes):
                yield shard


def _is_flat(voxels: NDArray[Any]) -> bool:
    return bool((voxels == voxels.flat[0]).all() or np.isnan(voxels).all())


def are_reproduced(feed: Feed, first: Round, shards: Iterable[Index]) -> bool:
    arrays = store_at(first.folder, first.layout, feed.threads)
    for box in map(first.box, shards):
        try:
            written = arrays.read(0, box)
        except ExportError:
            return False
        if not is_close(written, feed.read(box)):
            return False
    return True


def is_close(written: NDArray[Any], again: NDArray[Any]) -> bool:
    if np.array_equal(written, again, equal_nan=written.dtype.kind in "fc"):
        return True
    if written.dtype.kind not in "fc":
        return False
    peak = np.abs(written).max(initial=0, where=np.isfinite(written))
    return bool(np.allclose(written, again, 0, _ROUNDING * float(peak), equal_nan=True))


def verify_chunks(feed: Feed, first: Round, count: int) -> list[str]:
    """Under another chunking. It returns what could not be checked, and raises on a difference."""
    arrays, info = store_at(first.folder, first.layout, feed.threads), first.layout.levels[0].info
    grid = ChunkGrid(info.shape, info.chunks)
    span = grid.covering(whole(info.shape))
    drawn = random.Random(0).sample(range(span.size), min(_DRAWS * count, span.size))
    boxes = [grid.box(tuple(map(int, np.unravel_index(each, span.shape)))) for each in drawn]

    def is_flat(number: int) -> bool:
        feed.check_stopped()
        return _is_flat(arrays.read(0, boxes[number]))

    unchecked: list[str] = []
    for number in sorted(range(len(boxes)), key=is_flat)[:count]:
        feed.check_stopped()
        box = boxes[number]
        found = recheck(feed.pipeline, feed.level, feed.placed(box), arrays.read(0, box))
        if not found.ok:
            raise ExportError(f"a written chunk failed its check. {found}")
        unchecked += found.unchecked
    return list(dict.fromkeys(unchecked))
