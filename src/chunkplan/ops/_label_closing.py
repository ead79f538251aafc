"""Close each object of a labelling alone.

A voxel's boxes may hold any number of labels, so this is no separable filter. It goes object by
object, on the CPU.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from chunkplan._devices import Array, Gathering, Session
from chunkplan._graph.kernel_op import Site
from chunkplan._graph.op import Op
from chunkplan._graph.regrid import Regrid
from chunkplan._graph.step import Step
from chunkplan._grid import Box, Shape
from chunkplan._grid.box import grow, intersect, slices_within, whole

# For sorting a block's labels, and for their numbers.
_WORK_BYTES_PER_VOXEL = 32


class LabelClosing(Step):
    can_use_gpu = False

    def __init__(self, op: Op, site: Site, sides: Shape, *, keeps_objects: bool) -> None:
        """Unless it `keeps_objects`, it gives only what closing adds."""
        self.op = op
        self.gives = site.info
        self.halo = tuple(side - 1 for side in sides)
        self.regrid = Regrid((1,) * len(sides))
        self._sides = sides
        self._mode = "constant" if site.padding == "zero" else "nearest"
        self._keeps_objects = keeps_objects

    def work_bytes(self, result: Shape) -> int:
        block = grow(whole(result), self.halo)
        inside = math.prod(map(min, block.shape, self.gives.shape))
        return 2 * block.size * self.gives.dtype.itemsize + inside * _WORK_BYTES_PER_VOXEL

    def run(
        self,
        blocks: Array | Gathering,
        boxes: Sequence[Box],
        session: Session,
        others: Sequence[Gathering],
    ) -> Array:
        results = np.zeros((len(boxes), *boxes[0].shape), self.gives.dtype)
        volume = whole(self.gives.shape)
        for result, block, box in zip(results, session.read(blocks), boxes, strict=True):
            read = grow(box, self.halo)
            inside = intersect(read, volume)
            wanted = intersect(box, volume)
            closed = self._closed(block[slices_within(inside, read)])
            result[slices_within(wanted, box)] = closed[slices_within(wanted, inside)]
        return results

    def _closed(self, labels: NDArray[Any]) -> NDArray[Any]:
        from scipy import ndimage

        result = np.zeros_like(labels)
        ids = np.unique(labels)
        places = ndimage.find_objects(np.searchsorted(ids, labels) + 1)
        # The least label comes last, and so wins.
        for label, place in zip(ids[::-1], places[::-1], strict=True):
            if label:
                near = tuple(
                    slice(max(span.start - side, 0), span.stop + side)
                    for span, side in zip(place, self._sides, strict=True)
                )
                own = labels[near] == label
                closed = ndimage.grey_closing(own.view(np.uint8), self._sides, mode=self._mode)
                is_free = (labels[near] == 0) | (own & self._keeps_objects)
                result[near][is_free & (closed != 0)] = label
        return result
