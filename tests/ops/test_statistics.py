import numpy as np
import pytest
from skimage.filters import threshold_otsu

import chunkplan as cp
from chunkplan import ops
from tests.support.probes import Gate, probe


def test_normalising_uses_one_frozen_statistic(engine):
    data = np.tile(100 * np.arange(16, dtype=np.uint16), (8, 1))
    raw = cp.Pipeline(cp.open(data, chunks=8), engine=engine)
    op = ops.Normalize.from_percentiles(raw, 0, 100)
    assert op == ops.Normalize(0, 1500)
    p = cp.Pipeline(raw, [op], 8)
    halves = [p.read(0, np.s_[:, :8]), p.read(0, np.s_[:, 8:])]
    np.testing.assert_array_equal(np.hstack(halves)[3], np.arange(16, dtype=np.float32) / 15)


@pytest.mark.parametrize("dtype", ["int8", "uint16", "int64", "float32", "float64"])
def test_percentiles_equal_numpy_s(engine, dtype):
    data = np.random.default_rng(0).normal(20 if dtype != "uint16" else 900, 25, (30, 40))
    data = (data * (1e9 if dtype == "int64" else 1)).astype(dtype)
    data[:9] = 0
    if dtype.startswith("float"):
        data[-1, -3:] = np.nan, np.inf, -np.inf
    p, inside = cp.Pipeline(data, [], 16, engine=engine), data[:, 3:]
    op = ops.Normalize.from_percentiles(p, 2.5, 99.3, box=np.s_[:, 3:])
    expected = np.percentile(inside[np.isfinite(inside)].astype(float), [2.5, 99.3])
    assert [op.low, op.high] == pytest.approx(expected, rel=1e-12)


@pytest.mark.parametrize("dtype", ["uint8", "int16", "float32"])
def test_otsu_s_mask_is_scikit_image_s(engine, dtype):
    random = np.random.default_rng(0)
    data = np.concatenate([random.normal(60, 12, 3000), random.normal(130, 25, 900)]).astype(dtype)
    p = cp.Pipeline(data, engine=engine)
    mask = cp.Pipeline(p, [ops.Threshold.otsu(p)]).read()
    differing = mask != (data > threshold_otsu(data, nbins=2**16))
    # For floats, scikit-image splits a bin at its centre.
    assert differing.sum() <= (dtype == "float32")


@pytest.mark.parametrize(
    ("find", "data", "cause"),
    [
        (ops.Threshold.otsu, np.full(5, 7), "every voxel is 7"),
        (ops.Threshold.otsu, np.full(5, np.nan), "no finite voxel"),
        (ops.Normalize.from_percentiles, np.full(5, np.inf), "no finite voxel"),
        (ops.Normalize.from_percentiles, np.full(5, 7), "are both 7"),
        (lambda p: ops.Normalize.from_percentiles(p, 60, 40), np.arange(5), "must rise"),
        (lambda p: ops.Threshold.otsu(p, box=np.s_[:0]), np.arange(5), "is empty"),
        (lambda p: ops.Threshold.otsu(p.read()), np.arange(5), "not from a ndarray"),
    ],
)
def test_a_statistic_that_does_not_exist_says_why(make_engine, find, data, cause):
    with pytest.raises(cp.ChunkplanError, match=cause):
        find(cp.Pipeline(data, engine=make_engine()))


@pytest.mark.parametrize(
    ("dtype", "dark", "bright"), [("f4", 1000, 1001), ("f2", 1000, 1100), ("f8", -1e308, 1e308)]
)
def test_two_values_are_told_apart_at_any_precision(make_engine, dtype, dark, bright):
    p = cp.Pipeline(np.array([dark, dark, dark, bright, bright], dtype), engine=make_engine())
    assert cp.Pipeline(p, [ops.Threshold.otsu(p)]).read().tolist() == [0, 0, 0, 1, 1]
    assert ops.Normalize.from_percentiles(p, 0, 62.5).high == dark / 2 + bright / 2


def test_partial_results_are_not_held(make_engine):
    data, engine = np.arange(4096, dtype=np.float32), make_engine()
    ops.Normalize.from_percentiles(cp.Pipeline(data, [ops.Scale(2)], 64, engine=engine))
    assert engine.stats().held_bytes == 2 * data.nbytes


def test_a_pooled_level_is_sampled_all_over_where_it_is_computed(make_engine):
    data = np.random.default_rng(0).integers(0, 100, (2, 1200, 1200), np.uint16)
    data[0, 600:] += 100
    data[1, :, 600:] += 1000
    found = []
    for _ in range(2):
        gate = Gate()
        p = cp.Pipeline(
            cp.open(data, "cyx"), [probe(gate, pinned_level=0)], 40, engine=make_engine()
        )
        found.append(ops.Normalize.from_percentiles(p, 10, 90, level=2))
        assert len(gate.starts) <= 2 * 64
    assert found[0] == found[1]
    # Means of 16 voxels would give 44 and 156.
    for c in range(2):
        ends = found[0].low[c], found[0].high[c]
        assert ends == pytest.approx(np.percentile(data[c] + 1, [10, 90]), abs=3)
    assert ops.Threshold.otsu(p, level=2, box=np.s_[1]).low == 101


def test_a_coarse_level_gives_the_threshold_of_full_resolution(make_engine):
    """Its own voxels are means, in which small bright objects fade."""
    spots = np.random.default_rng(0).integers(0, 20, (256, 256), np.uint8)
    spots[::4, ::4] += 200
    pyramid = [spots, spots.reshape(64, 4, 64, 4).mean((1, 3)).astype(np.uint8)]
    p = cp.Pipeline(cp.open(pyramid), engine=make_engine())
    assert ops.Threshold.otsu(p, level=1) == ops.Threshold.otsu(p) == ops.Threshold(20)
    assert ops.Normalize.from_percentiles(p, 0, 100, level=1).high == spots.max()
