import dask
import dask.array as da
import numpy as np
import pytest

import chunkplan as cp
from chunkplan._pipeline import dask_array
from tests.support.probes import Gate, maximum, maximum_reference, probe
from tests.support.reference import noise

DATA = noise((9, 20, 30))
EXPECTED = maximum_reference(DATA, 1)


@pytest.fixture
def array(engine, monkeypatch):
    monkeypatch.setattr(dask_array, "_BLOCK_BYTES", 500)
    array = cp.Pipeline(cp.open(DATA, chunks=4), [maximum(1)], 4, engine=engine).to_dask()
    assert array.npartitions > 8
    return array


@pytest.mark.parametrize(
    "key",
    [
        np.s_[:],
        np.s_[3],
        np.s_[-1, 3:99, ..., -7:],
        np.s_[2, 3, 4],
        np.s_[5:2],
        np.s_[::2, ::-3],
        np.s_[None, 1],
        np.s_[-2, ..., 17:2:-4],
        np.s_[4:4:2, None, 3:9:2],
        np.s_[:, 3, np.arange(30) % 4 == 1],
        np.s_[:, [1, 5, 2]],
    ],
)
def test_indexing_equals_numpy_by_every_route(array, key):
    part = array[key]
    assert isinstance(part, da.Array)
    for result in (part.compute(), np.asarray(part), dask.compute(part)[0], (part + 0).compute()):
        np.testing.assert_array_equal(result, EXPECTED[key], strict=True)


def test_slices_of_slices_compose(array):
    np.testing.assert_array_equal(array[1:, 3:][2][..., 5:11][-4:], EXPECTED[3, -4:, 5:11])
    with pytest.raises(IndexError):
        array[2:5][3]


def test_everything_else_is_ordinary_dask(array):
    assert array.mean().compute() == pytest.approx(EXPECTED.mean())
    np.testing.assert_array_equal(array.map_blocks(np.square).rechunk(7).T, np.square(EXPECTED).T)
    array[0] = 5
    assert (array[0].compute() == 5).all()
    assert (array.compute()[0] == 5).all()


def test_slicing_reads_nothing_and_a_plane_computes_one_plane(engine):
    gate = Gate()
    plane = cp.Pipeline(noise((40, 64, 64)), [probe(gate)], engine=engine).to_dask()[:, 5:][20]
    assert not gate.calls
    np.asarray(plane)
    assert gate.calls == [[cp.Box((20, 0, 0), (21, 64, 64))]]


def test_batches_fill_under_dask(engine):
    gate = Gate()
    p = cp.Pipeline(noise((64, 64)), [probe(gate, batch=32)], 8, engine=engine)
    p.to_dask().sum().compute()
    assert gate.sizes == [32, 32]


def test_a_failure_is_an_exception(engine):
    array = cp.Pipeline(DATA, [probe(Gate(), bad={(0, 0, 0)})], engine=engine).to_dask()
    with pytest.raises(cp.ChunkplanError, match="bad block"):
        array.sum().compute()


def test_it_can_be_a_source_in_its_own_engine(make_engine):
    engine = make_engine(workers=1, memory="20kB")
    inner = cp.Pipeline(DATA, [maximum(1)], 8, engine=engine).to_dask()
    outer = cp.Pipeline(cp.open(inner + 1, chunks=8), [maximum(1)], 8, engine=engine)
    np.testing.assert_array_equal(outer.request().result(60), maximum_reference(EXPECTED + 1, 1))


def test_a_plane_with_steps_computes_one_plane(engine):
    gate = Gate()
    cp.Pipeline(noise((40, 64, 64)), [probe(gate)], engine=engine).to_dask()[5, ::2, ::2].compute()
    assert gate.starts == [(5, 0, 0)]


@pytest.mark.parametrize("axes", ["czyx", "zcyx", "zyxc"])
def test_the_array_has_no_axis_that_an_op_dropped(engine, axes):
    data = noise((3, 4, 5, 6))
    p = cp.Pipeline(cp.open(data, axes), [cp.ops.SelectChannel(2)], (2, 2, 2, 2), engine=engine)
    np.testing.assert_array_equal(p.to_dask()[1:].compute(), data.take(2, axes.index("c"))[1:])
