"""Make deep shards from planes so large that the memory budget cannot hold one shard's worth.

Each shard would read all of its planes again. So a slab of shards is computed a few planes at a
time into a temporary file, from which its shards are then taken one by one.
"""

from __future__ import annotations

import itertools
import tempfile
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from chunkplan._export.feed import Feed
from chunkplan._grid import Box, ChunkGrid, Index
from chunkplan._grid.box import intersect, points, slices_within, whole


def layer_depth(feed: Feed, shards: ChunkGrid, held_bytes: float) -> int | None:
    """How many planes to compute at a time; None if whole shards are no worse."""
    axes, one = feed.stage.axes, (1,) * len(shards.shape)
    if "z" not in axes:
        return None
    z = axes.index("z")
    footprint = feed.footprint(shards)
    counts = shards.covering(whole(shards.shape)).stop
    neighbours = tuple(
        min(n, 2) if letter in "yx" else 1 for letter, n in zip(axes, counts, strict=True)
    )
    shares_input = neighbours != one and footprint(neighbours) < 1.5 * footprint(one)
    if footprint(one) <= held_bytes or not shares_input:
        return None
    depth = feed.stage.grid.chunks[z]

    def needs(planes: int) -> int:
        return feed.footprint(ChunkGrid(shards.shape, _with(shards.chunks, z, planes)))(one)

    while 2 * depth < shards.chunks[z] and needs(2 * depth) <= held_bytes / 2:
        depth *= 2
    return depth if depth < shards.chunks[z] and needs(depth) < footprint(one) else None


def spooled(
    feed: Feed,
    shards: ChunkGrid,
    span: Box,
    depth: int,
    folder: Path,
    is_finished: Callable[[Index], bool],
    on_voxels: Callable[[int], None],
) -> Iterator[tuple[Index, NDArray[Any]]]:
    """The shards of `span` that are not finished, each with its voxels."""
    axes = feed.stage.axes
    # Colours that are stored together are read together.
    sides = [
        stop if letter in "yx" or (letter == "c" and tile > 1) else 1
        for letter, stop, tile in zip(axes, span.stop, feed.stage.grid.chunks, strict=True)
    ]
    slabs = ChunkGrid(span.stop, tuple(sides))
    for slab in map(slabs.box, points(slabs.covering(span))):
        boxes = {s: shards.box(s) for s in points(intersect(slab, span)) if not is_finished(s)}
        if boxes:
            yield from _through_file(feed, boxes, depth, folder, on_voxels)


def _through_file(
    feed: Feed, boxes: dict[Index, Box], depth: int, folder: Path, on_voxels: Callable[[int], None]
) -> Iterator[tuple[Index, NDArray[Any]]]:
    z = feed.stage.axes.index("z")
    first = next(iter(boxes.values()))
    cuts = [*range(first.start[z], first.stop[z], depth), first.stop[z]]
    parts: dict[Index, list[tuple[Box, int]]] = {shard: [] for shard in boxes}
    with tempfile.TemporaryFile(dir=folder) as file:
        for (start, stop), (shard, box) in itertools.product(
            itertools.pairwise(cuts), boxes.items()
        ):
            part = Box(_with(box.start, z, start), _with(box.stop, z, stop))
            voxels = np.ascontiguousarray(feed.read(part))
            parts[shard].append((part, file.tell()))
            file.write(voxels.data)
            on_voxels(part.size)
        for shard, box in boxes.items():
            feed.check_stopped()
            array = np.empty(box.shape, voxels.dtype)
            for part, position in parts[shard]:
                file.seek(position)
                content = np.frombuffer(file.read(part.size * array.itemsize), array.dtype)
                array[slices_within(part, box)] = content.reshape(part.shape)
            yield shard, array


def _with(values: Index, axis: int, value: int) -> Index:
    return (*values[:axis], value, *values[axis + 1 :])
