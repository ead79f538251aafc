"""The step that matches windows of a fixed image in its input."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import numpy as np
from numpy.typing import NDArray

from chunkplan._devices import Array, Session, gpus_have
from chunkplan._devices.routines import Matching
from chunkplan._graph.geometry import channel_regrid
from chunkplan._graph.node import Node
from chunkplan._graph.op import Op, Site, cancelled
from chunkplan._graph.steps import Other, Step, level_on_grid, shrinks
from chunkplan._grid import ArrayInfo, Box, Shape
from chunkplan._grid.box import whole
from chunkplan._grid.info import UNKNOWN, spatial_axes
from chunkplan._kernels import matching

# A chunk of a field spans about this many voxels of the input, and at most this many nodes.
_CHUNK_VOXELS = 128
_MAX_NODES = 32


class MatchStep(Step):
    """The step of `BlockMatch`. Its result is a lattice of nodes, with a displacement at each."""

    def __init__(
        self, op: Op, site: Site, fixed: Node, sizes: tuple[Shape, Shape, Shape], min_score: float
    ) -> None:
        """`sizes` are the window, the search and the stride, on each of the input's axes."""
        info = site.info
        window, search, stride = sizes
        self.op = op
        self._min_score = min_score
        self._spatial = spatial_axes(info.axes)
        self._matching = Matching(self._zyx(window, 1), self._zyx(search, 0), self._zyx(stride, 1))
        self.routines = [self._matching]
        self._voxel = np.array(list(shrinks(info, site.finest).values()))
        """The size of a voxel in level-0 voxels, which a field counts at every level."""
        level, ratios = level_on_grid(fixed, site)
        skew = _origin(info, site.finest) - _origin(fixed.info(level), fixed.info(0))
        self._skew = np.array([0, 0, *skew / self._voxel * (ratios is None)][-3:])
        """The shift between the two levels' voxels, as when one is pooled and one subsampled."""
        regrid = channel_regrid(info, len(self._spatial), stride)
        # A window is centred on its cell, or half a voxel on where the two differ by an odd number.
        before = tuple((w - s) // 2 for w, s in zip(window, stride, strict=True))
        after = tuple(w - s - b for b, w, s in zip(before, window, stride, strict=True))
        margins = [radius + (radius > 0) for radius in search]
        self.others = [Other(fixed, site, regrid.with_margins(before, after))]
        self.regrid = regrid.with_margins(
            *(tuple(map(int.__add__, each, margins)) for each in (before, after))
        )
        gives = regrid.result_info(
            replace(info, kind="image", tracked_range=UNKNOWN), len(self._spatial)
        )
        offset = list(gives.offset)
        shape = list(gives.shape)
        chunks = list(gives.shape)
        for axis, own in enumerate(regrid.result_axes):
            if own is not None:
                offset[own] += (window[axis] - stride[axis]) % 2 / 2 * info.voxel_size[axis]
                # A window that is smaller than its cell must still start inside the volume.
                shape[own] = math.ceil((info.shape[axis] + min(before[axis], 0)) / stride[axis])
                nodes = min(max(_CHUNK_VOXELS // stride[axis], 1), _MAX_NODES)
                # Chunks are padded to one size, and a plane of the view needs few planes of nodes.
                even = math.ceil(shape[own] / math.ceil(shape[own] / nodes))
                chunks[own] = even if axis in self._spatial[-2:] else 1
        self.gives = replace(
            gives, shape=tuple(shape), dtype=np.dtype(np.float32), offset=tuple(offset)
        )
        self.halo = (0,) * len(chunks)
        self.usual_chunks = tuple(chunks)
        self._dtypes = (info.dtype, fixed.info(0).dtype)
        self.can_use_gpu = all(map(gpus_have, self._dtypes))

    def _zyx(self, values: Sequence[int], others: int) -> Shape:
        """Pick the values of the spatial axes, and fill them up to three with `others`."""
        return (*[others] * (3 - len(self._spatial)), *(values[axis] for axis in self._spatial))

    def work_bytes(self, result: Shape) -> int:
        regrids = (self.regrid, self.others[0].regrid)
        blocks = sum(
            regrid.input_box(whole(result)).size * (dtype.itemsize + 4)
            for regrid, dtype in zip(regrids, self._dtypes, strict=True)
        )
        # What is found, and then in float64 with the terms of its fit.
        found = math.prod(result) // len(self._spatial) * matching.FOUND_WORDS * 20
        return blocks + found + self._matching.scratch_bytes

    def run(
        self, blocks: Array, boxes: Sequence[Box], session: Session, others: Sequence[Array]
    ) -> Array:
        shape = list(boxes[0].shape)
        component = self.regrid.added
        assert component is not None
        nodes = (1, 1, *(shape[axis] for axis in spatial_axes(self.gives.axes)))[-3:]
        fixed, moving = (self._as_zyx(session.read(b)) for b in (others[0], blocks))
        inner = math.prod(shape[component + 1 :])
        field = matching.Field(self._min_score, self._skew, self._voxel, inner)
        shifts = self._matching.run(session, fixed, moving, nodes, field, cancelled)
        return shifts.reshape(len(boxes), *shape)

    def _as_zyx(self, blocks: Array) -> Array:
        """Reshape blocks to ``(n, z, y, x)``, with time points as further blocks."""
        return blocks.reshape(-1, *self._zyx(blocks.shape[1:], 1))


def _origin(info: ArrayInfo, finest: ArrayInfo) -> NDArray[Any]:
    """Return where a level's first voxel lies, in level-0 voxels along the spatial axes."""
    places = np.subtract(info.offset, finest.offset) / finest.voxel_size
    return np.take(places, spatial_axes(info.axes))
