"""Users keep the scripts that the widget writes, so the private names in those must stay."""

import numpy as np

import chunkplan as cp
from chunkplan._formats.overrides import Overrides, selected


def test_a_script_that_sets_offsets_and_axes_still_runs(engine):
    data = np.arange(24, dtype="u1").reshape(2, 3, 4)
    moved = Overrides(offset=(0, 5, 7)).over(cp.open(data, axes="cyx"))
    p = cp.Pipeline(selected(moved, channel=1, order="zxy", repeat={"z": 2}), engine=engine)
    assert p.info().offset == (0, 7, 5)
    np.testing.assert_array_equal(p.read(), [data[1].T] * 2)
