import functools

import numpy as np
import pytest
from scipy import ndimage

import chunkplan as cp
from chunkplan import ops
from tests.support.reference import noise

DATA = noise((20, 30))


def test_a_function_with_a_halo_equals_the_whole_array_s_result(engine):
    op = ops.wrap(ndimage.percentile_filter, halo=2, percentile=30, size=5)
    p = cp.Pipeline(DATA, [ops.Invert(), op, ops.Invert()], 7, engine=engine)
    expected = ~ndimage.percentile_filter(~DATA, 30, 5, mode="nearest")
    np.testing.assert_array_equal(p.read(), expected, strict=True)
    assert (op.name, dict(op)) == ("percentile_filter", {"percentile": 30, "size": 5})


def test_functions_and_parameters_never_share_chunks(make_engine):
    engine, first = make_engine(), ops.wrap(lambda block, by: block + by, 0, by=1)
    for op, added in [
        (first, 1),
        (type(first)(by=2), 2),
        (ops.wrap(functools.partial(np.add, 3), 0), 3),
        (ops.wrap(functools.partial(np.add, 4), 0), 4),
    ]:
        np.testing.assert_array_equal(cp.Pipeline(DATA, [op], engine=engine).read(), DATA + added)


def test_a_function_runs_on_a_coarse_level_only_if_it_says_so(engine):
    fine, coarse = np.full((8, 8), 3.0), np.full((4, 4), 5.0)
    for any_level, expected in [(False, 9), (True, 25)]:
        op = ops.wrap(np.square, 0, any_level=any_level)
        assert (cp.Pipeline(cp.open([fine, coarse]), [op], engine=engine).read(1) == expected).all()


def test_a_new_dtype_must_be_declared(make_engine):
    source, engine = cp.open(DATA, kind="label"), make_engine()
    with pytest.raises(cp.ChunkplanError, match=r"uint8 cannot hold.*wrap\(\.\.\., dtype=\)"):
        cp.Pipeline(source, [ops.wrap(np.sqrt, 0)], engine=engine).read()
    p = cp.Pipeline(source, [ops.wrap(np.sqrt, 0, dtype="f4")], engine=engine)
    np.testing.assert_array_equal(p.read(), np.sqrt(DATA))
    assert p.info().kind == "image"


@pytest.mark.parametrize(
    ("make", "cause"),
    [
        (lambda: ops.wrap("sobel", 1), "takes a function"),
        (lambda: ops.wrap(np.abs, -1), "halo must be whole"),
        (lambda: ops.wrap(np.abs, 0, dtype="big"), "not a dtype"),
        (lambda: ops.wrap(np.abs, 0, batch=3), "cannot have a field 'batch'"),
    ],
)
def test_a_bad_argument_is_named(make, cause):
    with pytest.raises(cp.ChunkplanError, match=cause):
        cp.Pipeline(DATA, [make()])


@pytest.mark.parametrize("chunks", [None, (2, 8, 2, 8), (1, 5, 3, 16)])
def test_channels_and_times_go_one_by_one_whatever_the_chunks(make_engine, chunks):
    data = noise((2, 12, 3, 16))
    for halo, size in [(1, (1, 3, 1, 3)), ((1, 1, 0, 1), (3, 3, 1, 3))]:
        op = ops.wrap(ndimage.median_filter, halo, size=3)
        result = cp.Pipeline(cp.open(data, "tycx"), [op], chunks, engine=make_engine()).read()
        np.testing.assert_array_equal(result, ndimage.median_filter(data, size, mode="nearest"))
