import itertools

import numpy as np
import pytest

from chunkplan._grid import Box, ChunkGrid
from chunkplan._grid.box import in_halves


def halved(start, stop, weights):
    sides = np.subtract(stop, start)
    if sides.prod() <= 1:
        return list(itertools.product(*map(range, start, stop)))
    axis = np.argmax((sides > 1) * sides * weights)
    low, high = list(stop), list(start)
    low[axis] = high[axis] = (start[axis] + stop[axis]) // 2
    return halved(start, low, weights) + halved(high, stop, weights)


@pytest.mark.parametrize("seed", range(10))
def test_nearby_chunks_come_half_by_half(seed):
    random = np.random.default_rng(seed)
    start = random.integers(0, 50, seed % 4 + 1)
    stop, weights = start + random.integers(0, 12, len(start)), 0.1 + random.random(len(start))
    found = in_halves(Box(start.tolist(), stop.tolist()), weights.tolist(), 1)
    assert [span.start for span in found] == halved(start, stop, weights)


def test_the_pieces_of_a_box_fill_it():
    voxels, grid = np.arange(70).reshape(7, 10), ChunkGrid((7, 10), (3, 4))
    box, filled = Box((2, 4), (7, 9)), np.zeros((5, 5), int)
    for index, part, place in grid.pieces(box, box):
        filled[place] += voxels[grid.box(index).slices][part]
    np.testing.assert_array_equal(filled, voxels[box.slices])
