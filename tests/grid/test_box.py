import numpy as np
import pytest

import chunkplan as cp


def planned(box):
    return cp.Pipeline(np.zeros((4, 5, 6))).plan(0, box).box


@pytest.mark.parametrize(
    ("given", "start", "stop"),
    [
        (None, (0, 0, 0), (4, 5, 6)),
        (np.s_[1:3], (1, 0, 0), (3, 5, 6)),
        (np.s_[2, ..., -2:], (2, 0, 4), (3, 5, 6)),
        (np.s_[-1, :0], (3, 0, 0), (4, 0, 6)),
        (cp.Box([np.int64(1), 1, 1], np.array([2, 2, 2])), (1, 1, 1), (2, 2, 2)),
    ],
)
def test_a_box_may_be_written_in_several_ways(given, start, stop):
    assert planned(given) == cp.Box(start, stop)


@pytest.mark.parametrize(
    ("given", "cause"),
    [
        (np.s_[0:5], "outside the shape .* axis 0"),
        (np.s_[0, -9:], "outside the shape .* axis 1"),
        (4, "outside"),
        (cp.Box((-1, 0, 0), (1, 1, 1)), "outside"),
        (np.s_[3:1], "stops before it starts"),
        (np.s_[::2], "no step"),
        (np.s_[0, 0, 0, 0], "4 axes"),
        (cp.Box((0,), (1,)), "1 axes"),
        (cp.Box((0, 0, 0), (1, 1)), "differ in length"),
        (cp.Box((0, 0, 0), (1, 1, 1.5)), "whole numbers"),
        (np.s_[0.5:2], "whole numbers"),
        ((None, 1), "whole numbers"),
        ("all", "whole numbers"),
    ],
)
def test_a_bad_box_names_its_cause(given, cause):
    with pytest.raises(cp.ChunkplanError, match=cause):
        planned(given)
