"""Make a level from the one before: the mean for an image, a sample for labels and masks."""

from __future__ import annotations

import functools
import math
from collections.abc import Sequence
from contextlib import suppress
from typing import Any

import numpy as np
from numpy.typing import NDArray

from chunkplan._devices import (
    Borders,
    Gathering,
    Piece,
    Report,
    Retry,
    Session,
    gpus_have,
    on_host,
)
from chunkplan._export.layout import Layout, Level
from chunkplan._export.store import Store
from chunkplan._graph.kernel_op import stored_as
from chunkplan._graph.keys import fresh_token
from chunkplan._graph.regrid import Regrid
from chunkplan._graph.source import Allocator, Pace, Source
from chunkplan._graph.work import Resources
from chunkplan._grid import Box, Shape
from chunkplan._grid.box import intersect, whole
from chunkplan._kernels.image import Image
from chunkplan._kernels.library.pooling import pooled_alike
from chunkplan._kernels.program import Program

# Making a region of a level reads eight times as much of the one before.
_MAX_REGION_BYTES = 2 * 2**20
_REGION_SHARE = 256
# The kernels sum eight voxels in a float64.
_MAX_EXACT = 2**50


class Pooling:
    """On the engine's device."""

    def __init__(self, resources: Resources, dtype: np.dtype[Any]) -> None:
        self.budget_bytes = resources.budget_bytes
        self._placement = resources.placements.of(
            f"pyramid {dtype}", "the export's pyramid", can_use_gpu=gpus_have(dtype)
        )

    def pooled(self, voxels: NDArray[Any], level: Level) -> NDArray[Any]:
        """`voxels` are of the level before. At an odd end only those that exist count."""
        if level.taken is not None:
            return _sample(voxels, level.factors, level.taken)
        if voxels.dtype.kind == "c":
            parts = [self.pooled(part.copy(), level) for part in (voxels.real, voxels.imag)]
            return np.stack(parts, -1).view(voxels.dtype)[..., 0]
        is_wide = voxels.dtype.kind in "iu" and voxels.itemsize == 8 and level.info.kind == "image"
        if is_wide and max(int(voxels.max()), -int(voxels.min())) > _MAX_EXACT:
            return _wide_mean(voxels, level.factors)
        program = _program(stored_as(voxels.dtype), level.factors, level.info.kind != "image")
        shape = tuple(-(-side // f) for side, f in zip(voxels.shape, level.factors, strict=True))
        block = Regrid(level.factors).input_box(whole(shape))
        pieces = [Piece(whole(voxels.shape), np.ascontiguousarray(voxels))]
        gathering = Gathering(
            [block], voxels.shape, lambda _: pieces, "edge", (1, *block.shape), voxels.dtype
        )

        def work(session: Session) -> NDArray[Any]:
            session.device.prepare(program)
            blocks = session.run(program, gathering, Borders([whole(shape)], shape, "edge"))
            (chunk,) = session.split(blocks, [shape], is_ours=True, to_host=True, stays=False)
            return np.asarray(on_host(chunk), voxels.dtype)

        while True:
            # It is raised only once the pooling has moved to the CPU.
            with suppress(Retry):
                return self._placement.run(work, Report(), None, is_alone=True)


def _sample(voxels: NDArray[Any], factors: Shape, taken: Shape) -> NDArray[Any]:
    for axis, (factor, first) in enumerate(zip(factors, taken, strict=True)):
        if factor > 1:
            voxels = voxels.take(
                np.arange(0, voxels.shape[axis], factor) + first, axis, mode="clip"
            )
    return voxels


def _wide_mean(voxels: NDArray[Any], factors: Shape) -> NDArray[Any]:
    """In integers, rounded to even. Quotients and remainders are summed apart, to fit."""
    ends = [(0, -side % factor) for side, factor in zip(voxels.shape, factors, strict=True)]
    padded = np.pad(voxels, ends, "edge")
    boxes = padded.reshape(
        [n for s, f in zip(padded.shape, factors, strict=True) for n in (s // f, f)]
    )
    inner = tuple(range(1, boxes.ndim, 2))
    count = math.prod(factors)
    carry, rest = np.divmod((boxes % count).sum(inner), count)
    floor = (boxes // count).sum(inner) + carry
    return np.asarray(floor + (2 * rest + floor % 2 > count))


@functools.lru_cache(maxsize=32)
def _program(dtype: np.dtype[Any], factors: Shape, by_mode: bool) -> Program:
    source = Image(dtype)
    return Program(source, pooled_alike(source, factors, by_mode=by_mode), factors)


class PooledSource(Source):
    """A level that is still to be written. As a source it takes its turn in the scheduler."""

    _format = "export"

    def __init__(self, arrays: Store, layout: Layout, number: int, pooling: Pooling) -> None:
        region_bytes = min(_MAX_REGION_BYTES, pooling.budget_bytes // _REGION_SHARE)
        self._pace = Pace(slots=None, region_bytes=region_bytes)
        self._pooling = pooling
        self._name, self._token = f"level {number - 1} of the export", fresh_token()
        self._arrays, self._finer, self._level = arrays, number - 1, layout.levels[number]
        self._finer_box = whole(layout.levels[number - 1].info.shape)
        self._infos, self._storage = (self._level.info,), (None,)

    def _read(
        self, level: int, regions: Sequence[tuple[slice, ...]], empty: Allocator = np.empty
    ) -> list[NDArray[Any]]:
        boxes = (Box([a.start for a in each], [a.stop for a in each]) for each in regions)
        return list(map(self.pooled, boxes))

    def pooled(self, box: Box) -> NDArray[Any]:
        finer = intersect(Regrid(self._level.factors).input_box(box), self._finer_box)
        return self._pooling.pooled(self._arrays.read(self._finer, finer), self._level)
