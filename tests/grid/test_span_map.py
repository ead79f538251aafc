from dataclasses import dataclass

import numpy as np
import pytest

from chunkplan._grid import Box, ChunkSet, SpanMap
from chunkplan._grid.box import halves, points


@dataclass(eq=False)
class Item:
    span: Box


@pytest.mark.parametrize("seed", range(6))
def test_it_finds_what_an_array_of_owners_does(seed):
    random = np.random.default_rng(seed)
    shape = [(3000,), (70, 50), (20, 18, 14)][seed % 3]
    spans = [Box([0] * len(shape), shape)]
    for _ in range(60):
        if spans[-1].size > 1:
            spans += random.permutation(halves(spans.pop(), random.random(len(shape)))).tolist()
        spans.insert(random.integers(len(spans)), spans.pop())
    items = [Item(span) for span in spans]
    found, owners = SpanMap(items), np.full(shape, None)
    for item in items[::3]:
        found.remove(item)
    for item in set(items) - set(items[::3]):
        owners[item.span.slices] = item
    assert dict(found) == {i: each for i, each in np.ndenumerate(owners) if each}
    assert len(found) == np.count_nonzero(owners)
    for _ in range(40):
        start = random.integers(0, shape)
        span = Box(start.tolist(), random.integers(start + 1, np.add(shape, 1)).tolist())
        expected = set(owners[span.slices].flat) - {None}
        assert sorted(found.overlapping(span), key=id) == sorted(expected, key=id)
        assert set(found.among(ChunkSet.of_spans([span]))) == {i for i in points(span) if owners[i]}
        assert found.get(span.start) is owners[span.start]
