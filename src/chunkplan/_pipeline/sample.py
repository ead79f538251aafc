"""The voxels that stand for a coarse level in statistics.

The level itself may cost all that lies under it. And means narrow a histogram, so a threshold that
is found in them is wrong for the finer level at which it runs.
"""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

import numpy as np
from numpy.typing import NDArray

from chunkplan._graph.detail import Detail
from chunkplan._graph.tiling import tile_for
from chunkplan._grid import Box, Shape
from chunkplan._grid.box import intersect, points
from chunkplan._pipeline.request import Request

if TYPE_CHECKING:
    from chunkplan._pipeline.pipeline import Pipeline

MAX_CHUNKS = 64
"""For each channel."""
_MAX_VOXELS = 2**23
_CHUNKS_AT_ONCE = 8
# Multiples of these, less their whole parts, cover a box evenly, and never fall in step with it.
_STEPS = np.sqrt([2, 3, 5, 7, 11])


def is_faithful(pipeline: Pipeline, level: int) -> bool:
    """Whether a level has the histogram of full resolution, and nothing in it is pooled."""
    if not level:
        return True
    has_detail = pipeline._node.detail(level) in (Detail.FULL, Detail.SAMPLED)
    return has_detail and not pipeline._stage_for(level, None)[0].is_pooled_upstream


def _level_to_sample(pipeline: Pipeline, level: int) -> int:
    """A chunk of a level that is not stored would be read from very many that are."""
    for each in range(level, 0, -1):
        root, own = pipeline._node.root_at(each)
        if own < root.source.num_levels and is_faithful(pipeline, each):
            return each
    return 0


def read_sample(
    pipeline: Pipeline,
    level: int,
    box: Box,
    wait: Callable[[Request], NDArray[Any]] = Request._wait,
) -> NDArray[Any]:
    """Voxels of some chunks that lie under `box`, in a row. They are the same each time."""
    finer = _level_to_sample(pipeline, level)
    info = pipeline.info(finer)
    under = _rescaled(box, pipeline.info(level).shape, info.shape)
    stage = pipeline._node.stage(finer, tile_for(info, box.shape), pipeline.engine._resources)
    parts = [intersect(stage.grid.box(index), under) for index in _spread(stage.covering(under))]
    step = math.ceil(sum(part.size for part in parts) / _MAX_VOXELS)
    # It must not keep to some of the columns, or to one colour.
    while math.gcd(step, math.prod(stage.grid.chunks)) > 1:
        step += 1
    voxels = []
    for first in range(0, len(parts), _CHUNKS_AT_ONCE):
        requests = [pipeline.request(finer, part) for part in parts[first:][:_CHUNKS_AT_ONCE]]
        try:
            voxels += [wait(request).flat[::step] for request in requests]
        finally:
            for request in requests:
                request.cancel()
    return np.concatenate(voxels)


def _rescaled(box: Box, shape: Shape, finer: Shape) -> Box:
    sides = list(zip(box.start, box.stop, shape, finer, strict=True))
    return Box(
        [start * new // old for start, _, old, new in sides],
        [-(-stop * new // old) for _, stop, old, new in sides],
    )


def _spread(span: Box) -> list[Shape]:
    if span.size <= MAX_CHUNKS:
        return list(points(span))
    shares = (0.5 + np.outer(range(MAX_CHUNKS), _STEPS[: len(span.shape)])) % 1
    indices = span.start + (shares * span.shape).astype(int)
    return sorted(set(map(tuple, indices.tolist())))
