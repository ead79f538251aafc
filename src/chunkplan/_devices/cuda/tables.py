"""The tables that tell the gather and pad kernels where a batch lies."""

from __future__ import annotations

from collections.abc import Mapping
from itertools import product
from typing import TypeAlias

import numpy as np
from numpy.typing import NDArray

from chunkplan._devices.blocks import Borders, Gathering
from chunkplan._grid import Index, Shape
from chunkplan._kernels.cuda_blocks import header
from chunkplan._kernels.ir import DType

Words: TypeAlias = NDArray[np.int64]


class GatherTable:
    """Its length depends on shapes alone, so that a graph can be replayed with another."""

    def __init__(self, gathering: Gathering) -> None:
        grid, block = gathering.grid, gathering.boxes[0].shape
        starts = np.array([box.start for box in gathering.boxes], np.int64)
        sides, volume = np.array(grid.chunks, np.int64), np.array(grid.shape, np.int64)
        first = np.maximum(starts, 0) // sides
        stops = np.array([box.stop for box in gathering.needed or gathering.boxes], np.int64)
        stop = -(-np.minimum(stops, volume) // sides)
        corner, spans = first * sides, stop - first
        self.indices: list[Index] = []
        """The chunks that each block touches, block after block."""
        for low, high in zip(first.tolist(), stop.tolist(), strict=True):
            self.indices += product(*map(range, low, high))
        most = grid.most_touched(block)
        self._is_used = np.arange(most) < spans.prod(axis=1)[:, None]
        ends = np.minimum(stop * sides, volume) - corner
        self._places = np.hstack([starts - corner, ends, spans])
        self.shape = (len(starts), *block)
        record_words, pads_zeros = 3 * len(block) + most, gathering.padding == "zero"
        self._header = [*header(self.shape, gathering.dtype, pads_zeros, record_words), *sides]
        self.size = len(self._header) + len(starts) * record_words

    def words(self, addresses: Mapping[Index, int]) -> Words:
        filled = np.zeros(self._is_used.shape, np.int64)
        filled[self._is_used] = list(map(addresses.__getitem__, self.indices))
        return np.concatenate([self._header, np.hstack([self._places, filled]).reshape(-1)])


def pad_table(borders: Borders, shape: Shape, dtype: DType) -> Words | None:
    """For a batch of this shape. None if it is all inside the volume."""
    starts = np.array([box.start for box in borders.boxes], np.int64) - borders.margin(shape[1:])
    low, high = -starts, np.array(borders.volume, np.int64) - 1 - starts
    if (low <= 0).all() and (high + 1 >= shape[1:]).all():
        return None
    opening = header(shape, dtype, borders.padding == "zero", 2 * starts.shape[1])
    return np.concatenate([opening, np.hstack([low, high]).reshape(-1)])
