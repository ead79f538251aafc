import numpy as np
import pytest

import chunkplan as cp
from chunkplan import ops
from tests.support.probes import maximum, maximum_reference
from tests.support.reference import assert_close, gaussian, noise


@pytest.mark.parametrize(
    "dtype", ["bool", "uint8", ">u2", "int32", "float16", "float32", "float64"]
)
def test_gaussian_equals_scipy_for_each_dtype(engine, dtype):
    data = noise((9, 20, 33), dtype) if dtype != "bool" else noise((9, 20, 33)) > 60
    result = cp.Pipeline(data, [ops.Gaussian(1.3)], 8, engine=engine).read()
    assert result.dtype == (np.float64 if dtype == "float64" else np.float32)
    assert_close(result, gaussian(data, 1.3))
    if dtype == "float64":
        np.testing.assert_allclose(result, gaussian(data, 1.3), rtol=1e-13)


@pytest.mark.parametrize(
    ("shape", "sigma", "reference_sigma"),
    [
        ((3000,), 2.1, 2.1),
        ((1, 40), 2, 2),
        ((7, 16, 16), 3, 3),
        ((7, 16, 16), (0, 0.4, 1.8), (0, 0.4, 1.8)),
        ((7, 16, 16), 0, 0),
        ((2, 3, 5, 9, 8), 1, (0, 0, 1, 1, 1)),
    ],
)
@pytest.mark.parametrize(("padding", "mode"), [("edge", "nearest"), ("zero", "constant")])
def test_gaussian_equals_scipy_for_each_shape(engine, shape, sigma, reference_sigma, padding, mode):
    data = noise(shape)
    chunks = (1, 16, 16) if len(shape) == 3 and sigma != 3 else None
    result = cp.Pipeline(data, [ops.Gaussian(sigma, 3)], chunks, padding, engine=engine).read()
    assert result.dtype == np.float32
    assert_close(result, gaussian(data, reference_sigma, 3, mode))


@pytest.mark.parametrize(("padding", "mode"), [("edge", "nearest"), ("zero", "constant")])
def test_borders_are_padded_before_each_op(engine, padding, mode):
    data = noise((40, 40, 40))
    p = cp.Pipeline(data, [ops.Gaussian(1), ops.Gaussian(2)], 16, padding, engine=engine)
    assert_close(p.read(), gaussian(gaussian(data, 1, mode=mode), 2, mode=mode))


def test_an_op_for_the_cpu_may_sit_between_built_in_ones(engine):
    data = noise((20, 30))
    p = cp.Pipeline(data, [ops.Gaussian(1), maximum(2), ops.Gaussian(1)], 8, engine=engine)
    assert_close(p.read(), gaussian(maximum_reference(gaussian(data, 1), 2), 1))


def test_bits_do_not_depend_on_chunks_batches_fusion_order_or_cache(make_engine, device):
    class Alone(ops.Gaussian):
        batch = 3

    data = np.random.default_rng(0).normal(0, 1000, (11, 37, 70)).astype(np.float32)
    chain = [ops.Gaussian(1.4), ops.Gaussian(0.7)]
    expected = cp.Pipeline(data, chain, engine=make_engine(device)).read()
    for each, chunks, memory in [
        (chain, (5, 7, 9), "1GB"),
        (chain, (11, 19, 33), "300kB"),
        ([Alone(1.4), Alone(0.7)], (4, 37, 17), "1GB"),
    ]:
        p = cp.Pipeline(data, each, chunks, engine=make_engine(device, memory=memory))
        np.testing.assert_array_equal(p.read(), expected)
    p = cp.Pipeline(data, chain, engine=make_engine(device))
    for z in (10, 0, 5):
        np.testing.assert_array_equal(p.read(0, z)[0], expected[z])


def test_a_flat_region_keeps_its_exact_value(engine):
    for sigma in (0.8, 1.5, 2, 3.3):
        chain = [ops.Gaussian(sigma), ops.Threshold(255, 255)]
        assert cp.Pipeline(np.full((5, 9, 20), 255, np.uint8), chain, engine=engine).read().all()


def test_flat_floats_of_any_size_keep_their_value(engine):
    values = np.float32([1e-45, -3e-39, 0.1, 1 / 3, -12345.678, 1.6e38])
    data = np.broadcast_to(values[:, None, None], (6, 9, 40))
    result = cp.Pipeline(data, [ops.Gaussian(2, per_plane=True)], engine=engine).read()
    np.testing.assert_array_equal(result, data)


def test_the_greatest_float_is_smoothed_as_in_scipy(engine):
    data = noise((30, 60), np.float32)
    data[5, 5] = np.finfo(np.float32).max
    data[20, 40] = np.finfo(np.float32).min
    assert_close(cp.Pipeline(data, [ops.Gaussian(1)], engine=engine).read(), gaussian(data, 1))


def test_nan_and_infinity_spread_as_in_scipy(engine):
    data = noise((30, 60), np.float32)
    data[5, 5], data[20, 30], data[5, 50] = np.nan, np.inf, -np.inf
    assert_close(cp.Pipeline(data, [ops.Gaussian(1.2)], engine=engine).read(), gaussian(data, 1.2))


def test_a_physical_sigma_follows_voxel_size_and_level(engine):
    data = noise((8, 30, 30))
    source = cp.open([data, data[:, ::3, ::3]], voxel_size=(0.3, 0.1, 0.1), units="micron")
    for sigma in ("0.3 um", "300nm", "0.3 µm", (1, "0.3 Micrometres", 3)):
        p = cp.Pipeline(source, [ops.Gaussian(sigma)], engine=engine)
        assert_close(p.read(0), gaussian(data, (1, 3, 3)))
        assert_close(p.read(1), gaussian(data[:, ::3, ::3], 1))


def test_colours_are_not_mixed(engine):
    data = noise((20, 20, 3))
    result = cp.Pipeline(cp.open(data, "yxc"), [ops.Gaussian(2)], engine=engine).read()
    assert_close(result, gaussian(data, (2, 2, 0)))
