from hypothesis import given
from hypothesis import strategies as st

from chunkplan._grid import Box, ChunkSet
from chunkplan._grid.box import points

sides = st.tuples(st.integers(0, 5), st.integers(0, 4)).map(lambda s: (s[0], s[0] + s[1]))
spans = st.lists(
    st.tuples(sides, sides, sides).map(lambda s: Box(*zip(*s, strict=True))), max_size=6
)


def plain(boxes):
    return {index for box in boxes for index in points(box)}


@given(spans, spans)
def test_it_behaves_as_a_set(a, b):
    first, second = ChunkSet.of_spans(a), ChunkSet.of_indices(plain(b))
    assert list(first) == sorted(plain(a))
    assert len(first) == len(plain(a))
    assert second == ChunkSet.of_spans(b)
    assert first.without(second) == plain(a) - plain(b)
    assert first.among(plain(b)) == plain(a) & plain(b)
    assert first | second == plain(a) | plain(b)
    assert all((i in first) == (i in plain(a)) for i in points(Box((-1, -1, -1), (9, 3, 9))))
    assert sorted(i for span in first.spans() for i in points(span)) == sorted(plain(a))


def test_a_huge_set_with_holes_stays_small():
    everything = ChunkSet.of_spans([Box((0, 0, 0), (10**5,) * 3)])
    rest = everything.without(ChunkSet.of_indices([(5, 5, 5), (70_000, 0, 9)]))
    assert len(rest) == 10**15 - 2
    assert (5, 5, 5) not in rest
    assert (5, 5, 6) in rest
    assert next(iter(rest)) == (0, 0, 0)


def test_an_index_of_another_length_is_not_a_member():
    chunks = ChunkSet.of_indices([(1, 2)])
    assert not any(index in chunks for index in [(1,), (1, 2, 0), 1, ()])
