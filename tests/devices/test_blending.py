"""A GPU blends overlapping blocks as the CPU does. `tests/graph/test_overlap.py` checks the CPU."""

import numpy as np
import pytest

from chunkplan._devices import DeviceChoice, HostSession, Piece, Placements, Report
from chunkplan._devices.routines import Blending
from chunkplan._grid import ChunkGrid
from chunkplan._grid.box import grow, intersect, points, whole


def random(rng, shape, dtype):
    if dtype.kind in "iu":
        limits = np.iinfo(dtype)
        return rng.choice(np.array([limits.min, 1, 100, limits.max], dtype), shape)
    values = rng.normal(size=shape) * 10.0 ** rng.integers(-6, 3, shape)
    if dtype.kind == "c":
        values = values + 1j * rng.normal(size=shape)
    return values > 0 if dtype.kind == "b" else values.astype(dtype)


@pytest.mark.parametrize(
    ("shape", "sides", "overlap", "dtype"),
    [
        ((9, 13, 14), (4, 5, 6), (0, 1, 2), "f4"),
        ((9, 13, 14), (4, 5, 6), (2, 3, 1), "f4"),
        ((23,), (3,), (7,), "f8"),
        ((20, 31), (8, 10), (2, 3), "f2"),
        ((20, 31), (8, 10), (2, 3), "c8"),
        ((20, 31), (8, 10), (2, 3), "bool"),
        ((20, 31), (8, 10), (2, 3), "i8"),
        ((2, 3, 9, 9), (1, 3, 4, 4), (0, 0, 1, 2), "u1"),
    ],
)
def test_both_devices_give_the_same_bits(cupy, shape, sides, overlap, dtype):
    rng = np.random.default_rng(0)
    dtype = np.dtype(dtype)
    grid = ChunkGrid(shape, sides)
    chunks = list(points(grid.covering(whole(shape))))
    boxes = {index: intersect(grow(grid.box(index), overlap), whole(shape)) for index in chunks}
    blocks = {index: Piece(box, random(rng, box.shape, dtype)) for index, box in boxes.items()}

    def blend(session):
        blending = Blending(grid, overlap, dtype)
        return blending.run(session, chunks[::-1], blocks.get, to_host=True, stays=False)

    expected = blend(HostSession(Report()))
    # With no budget, only what is read of each block goes up.
    for budget_bytes in (0, 2**20):
        placement = Placements(DeviceChoice("cuda", budget_bytes)).of("a", "a", can_use_gpu=True)
        results = placement.run(blend, Report(), None, is_alone=False)
        for result, wanted in zip(results, expected, strict=True):
            np.testing.assert_array_equal(result, wanted, strict=True)
