import math

import numpy as np
import pytest

import chunkplan as cp
from chunkplan._grid.box import points
from chunkplan._schedule.claims import Backlog


def spans_of(box, most):
    stage, box = cp.Pipeline(cp.open(np.zeros((200, 90)), chunks=(7, 4))).stage_for(0, box)
    backlog = Backlog.of_box(stage, box)
    spans = []
    while backlog:
        spans.append(backlog.peek(most))
        backlog.pop()
    return spans, stage.covering(box)


def test_lone_chunks_come_nearest_the_centre_first():
    spans, span = spans_of(np.s_[13:150, 5:60], 1)

    def distance(index):
        return math.dist(((index[0] + 0.5) * 7, (index[1] + 0.5) * 4), (81.5, 32.5))

    assert [each.start for each in spans] == sorted(points(span), key=distance)


@pytest.mark.parametrize("most", [2, 9, 100])
def test_regions_have_each_chunk_once_and_start_at_the_centre(most):
    spans, span = spans_of(np.s_[13:150, 5:60], most)
    assert sorted(index for each in spans for index in points(each)) == list(points(span))
    assert most / 3 < max(each.size for each in spans) <= most
    assert (11, 8) in points(spans[0])
