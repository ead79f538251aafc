"""Make a level from the one before: the mean for an image, the mode for labels and masks."""

from __future__ import annotations

import functools
import operator
from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from chunkplan._devices import CPU
from chunkplan._export.layout import Layout, Level
from chunkplan._export.store import Arrays
from chunkplan._graph.kernel_op import stored_as
from chunkplan._graph.keys import fresh_token
from chunkplan._graph.regrid import Regrid
from chunkplan._graph.source import Source
from chunkplan._grid import Box, Shape
from chunkplan._grid.box import intersect, whole
from chunkplan._kernels.image import Image
from chunkplan._kernels.library.pooling import pooled_alike
from chunkplan._kernels.program import Program


def pooled(voxels: NDArray[Any], level: Level) -> NDArray[Any]:
    """`voxels` are of the level before. At an odd end only those that exist count."""
    if voxels.dtype.kind == "c":
        parts = [pooled(part, level) for part in (voxels.real, voxels.imag)]
        return np.stack(parts, -1).view(voxels.dtype)[..., 0]
    if any(map(operator.mod, voxels.shape, level.factors)):
        ends = [(0, -side % f) for side, f in zip(voxels.shape, level.factors, strict=True)]
        voxels = np.pad(voxels, ends, "edge")
    program = _program(stored_as(voxels.dtype), level.factors, level.info.kind != "image")
    return np.asarray(CPU.run(program, voxels[None])[0], voxels.dtype)


@functools.lru_cache(maxsize=32)
def _program(dtype: np.dtype[Any], factors: Shape, by_mode: bool) -> Program:
    source = Image(dtype)
    return Program(source, pooled_alike(source, factors, by_mode=by_mode), factors)


class PooledSource(Source):
    """A level that is still to be written. As a source it takes its turn in the scheduler."""

    _format = "export"
    _slots = None

    def __init__(self, arrays: Arrays, layout: Layout, number: int) -> None:
        self._name, self._token = f"level {number - 1} of the export", fresh_token()
        self._arrays, self._finer, self._level = arrays, number - 1, layout.levels[number]
        self._finer_box = whole(layout.levels[number - 1].info.shape)
        self._infos, self._storage = (self._level.info,), (None,)

    def _read(self, level: int, regions: Sequence[tuple[slice, ...]]) -> list[NDArray[Any]]:
        boxes = (Box([a.start for a in each], [a.stop for a in each]) for each in regions)
        finer = map(Regrid(self._level.factors).source_box, boxes)
        return [
            pooled(self._arrays.read(self._finer, intersect(box, self._finer_box)), self._level)
            for box in finer
        ]
