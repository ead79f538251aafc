import math
from fractions import Fraction

import numpy as np
import pytest

import chunkplan as cp
from chunkplan import ops
from tests.support.probes import Gate, probe
from tests.support.reference import noise


@pytest.fixture
def engine(make_engine, device):
    return make_engine(device, workers=2)


def any_bits(dtype, shape=(5, 9, 41)):
    raw = np.random.default_rng(0).bytes(math.prod(shape) * np.dtype(dtype).itemsize)
    data = np.frombuffer(raw, dtype).reshape(shape).copy()
    if data.dtype.kind == "f":
        with np.errstate(invalid="ignore"):
            data[~(np.abs(data) < np.finfo(dtype).max / data.size)] = 0
    return data


@pytest.mark.parametrize("dtype", ["int8", "uint16", "uint32", "int64", "uint64", "f4", "f8"])
def test_reductions_are_exact(engine, dtype):
    data, box = any_bits(dtype), np.s_[1:, 2:7, 1:-3]
    values, p = data[box].ravel().tolist(), cp.Pipeline(data, [], (2, 4, 35), engine=engine)
    total = sum(map(Fraction, values))
    assert p.reduce(0, box, "sum") == (math.fsum(values) if data.dtype.kind == "f" else total)
    assert p.reduce(0, box, "mean") == float(total / len(values))
    assert (p.reduce(0, box, "min"), p.reduce(0, box, "max")) == (min(values), max(values))
    assert p.reduce(0, box, "count_nonzero") == np.count_nonzero(values)


def test_nan_and_infinity_act_as_in_numpy(engine):
    for values in ([1, np.nan, -2], [np.inf, 1], [-np.inf, 1], [np.inf, -np.inf], [3e38, 3e38]):
        data = np.array(values, np.float32)
        p = cp.Pipeline(data, [], 1, engine=engine)
        for name in ("sum", "mean", "min", "max", "count_nonzero"):
            with np.errstate(invalid="ignore"):
                np.testing.assert_equal(
                    p.reduce(0, None, name), getattr(np, name)(data.astype(float))
                )
    assert cp.Pipeline(np.full(2, 1e308), engine=engine).reduce() == np.inf


@pytest.mark.parametrize("dtype", ["uint8", "float32", "float64"])
def test_a_histogram_equals_numpy_s_even_on_its_edges(engine, dtype):
    data = (noise((20, 70)) / (1 if dtype == "uint8" else 10)).astype(dtype)
    p = cp.Pipeline(data, [], 33, engine=engine)
    for options in ({}, {"bins": 119}, {"bins": 70, "range": (0.1, 7.1)}, {"bins": 1}):
        counts, edges = p.reduce(0, None, "histogram", **options)
        expected = np.histogram(data, **{"bins": 256} | options)
        np.testing.assert_array_equal(counts, expected[0])
        np.testing.assert_array_equal(edges, expected[1], strict=True)


def test_a_histogram_leaves_out_what_is_not_finite(engine):
    p = cp.Pipeline(np.float32([np.nan, 1, np.inf, 3, 3, -np.inf]), engine=engine)
    counts, edges = p.reduce(0, None, "histogram", bins=2)
    assert (counts.tolist(), edges.tolist()) == ([1, 2], [1, 2, 3])


def test_a_sum_depends_on_neither_chunks_nor_fusion(make_engine, device):
    data, chain = any_bits("int16"), [ops.Gaussian(0.7), ops.Scale(0.37, 5)]
    expected = math.fsum(cp.Pipeline(data, chain, engine=make_engine(device)).read().ravel())
    for chunks, fuse in [(None, True), (4, True), ((2, 9, 13), False)]:
        p = cp.Pipeline(data, chain, chunks, engine=make_engine(device, fuse=fuse))
        assert p.reduce() == expected


def test_pointwise_ops_are_the_reduction_s_prologue(emulated_gpu, make_engine):
    data, engine = noise((40, 40)), make_engine("cuda")
    p = cp.Pipeline(data, [ops.Scale(2, 1), ops.Threshold(100)], engine=engine)
    emulated_gpu.launches.clear()
    assert p.reduce(0, None, "count_nonzero") == (data >= 50).sum()
    assert len(emulated_gpu.launches) == 1
    assert not p.plan().stages[-1].held


@pytest.mark.parametrize("settings", [{}, {"batch": 4}])
def test_held_chunks_are_not_computed_again(make_engine, settings):
    data, gate = noise((20, 20)), Gate()
    p = cp.Pipeline(data, [probe(gate, **settings)], 8, engine=make_engine())
    p.read()
    assert p.reduce(0, np.s_[3:], "max") == data[3:].max() + 1
    assert sum(gate.sizes) == 9


def test_a_volume_larger_than_the_budget_streams(make_engine):
    data, engine = noise((2, 64, 256, 256)), make_engine(memory="1MB")
    chain = [ops.SelectChannel(0), ops.Scale(2)]
    assert cp.Pipeline(cp.open(data, chunks=32), chain, engine=engine).reduce() == 2 * data[0].sum()
    assert engine.stats().peak_bytes <= 1e6


def test_a_failed_chunk_fails_the_reduction(make_engine):
    p = cp.Pipeline(noise((8, 8)), [probe(Gate(), bad={(4, 4)})], 4, engine=make_engine())
    with pytest.raises(cp.ChunkplanError, match="bad block"):
        p.reduce()


def test_an_empty_box_counts_nothing():
    p, empty = cp.Pipeline(noise((4, 4))), np.s_[:0]
    assert p.reduce(0, empty, "sum") == p.reduce(0, empty, "histogram")[0].sum() == 0


@pytest.mark.parametrize(
    ("arguments", "options", "cause"),
    [
        ((0, None, "median"), {}, "no reduction 'median'; there are sum, min"),
        ((0, np.s_[:0], "min"), {}, "is empty"),
        ((1,), {}, "no level 1"),
        ((), {"bins": 3}, "for a histogram"),
        ((0, None, "histogram"), {"bins": 0}, "bins must be"),
        ((0, None, "histogram"), {"range": (2, 1)}, r"cannot span the range \(2, 1\)"),
        ((0, None, "histogram"), {"range": 5}, "cannot span the range 5"),
    ],
)
def test_a_bad_argument_is_named(arguments, options, cause):
    with pytest.raises(cp.ChunkplanError, match=cause):
        cp.Pipeline(noise((4, 4))).reduce(*arguments, **options)


def test_it_computes_only_the_blocks_under_its_box(engine):
    gate, data = Gate(), noise((64, 64))
    p = cp.Pipeline(data, [probe(gate, bad=[(32, 32)], batch=4)], 16, engine=engine)
    assert p.reduce(0, np.s_[10:20, :5]) == (data[10:20, :5] + 1).sum()
    assert sorted(gate.starts) == [(0, 0), (16, 0)]
