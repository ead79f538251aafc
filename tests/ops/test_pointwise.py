import numpy as np
import pytest

import chunkplan as cp
from chunkplan import ops
from tests.support.reference import noise

ODD = [np.nan, np.inf, -np.inf, 0, -0.5, 0.5, 1.5, 2.5, 254.5, 255.5, -128.5, 65535.5, 1e30, -1e30]
LARGE = [2.0**31, -(2.0**31), 2.0**32, 2.0**63, -(2.0**63), 2.0**64]


@pytest.mark.parametrize("dtype", ["uint8", "int16", "float32", "float64"])
def test_arithmetic_equals_numpy_to_the_bit(engine, dtype):
    data = (noise((3, 5, 37), float) - 30 * (dtype != "uint8")).astype(dtype)
    x = data.astype(np.float64 if dtype == "float64" else np.float32)
    for op, expected in [
        (ops.Scale(0.3, -7.1), x * 0.3 - 7.1),
        (ops.Clip(10.5, 70), np.clip(x, 10.5, 70)),
        (ops.Clip(high=70), np.minimum(x, 70)),
        (ops.Invert(4095), 4095 - x),
        (ops.Normalize(10, 73), (x - 10) / 63),
        (ops.Normalize(10, 73, clip=True), np.clip((x - 10) / 63, 0, 1)),
    ]:
        result = cp.Pipeline(data, [op], (2, 3, 20), engine=engine).read()
        np.testing.assert_array_equal(result, expected, strict=True)
    for gamma in (0.5, 1, 2.2):
        result = cp.Pipeline(data, [ops.Gamma(gamma)], engine=engine).read()
        np.testing.assert_allclose(result, np.sign(x) * np.abs(x) ** gamma, rtol=2e-7, strict=True)


def test_integers_neither_wrap_nor_lose_their_low_bits(engine):
    def shifted(data, offset):
        return cp.Pipeline(data, [ops.Scale(1, offset)], engine=engine).read().tolist()

    assert shifted(np.array([100], np.uint16), -300) == [-200]
    assert shifted(np.array([2**30 + 1], np.int32), -(2**30)) == [1]


def test_clip_passes_nan_on(engine):
    data = np.array([np.nan, -np.inf, np.inf], np.float32)
    result = cp.Pipeline(data, [ops.Clip(0, 1)], engine=engine).read()
    np.testing.assert_array_equal(result, [np.nan, 0, 1])


def test_invert_mirrors_each_kind_of_volume(engine):
    for data, kind, expected in [
        (np.array([0, 5], np.uint16), None, np.array([65535, 65530], np.uint16)),
        (np.array([-128, 5], np.int8), None, np.array([127, -6], np.int8)),
        (np.array([0, 0.25], np.float32), None, np.array([1, 0.75], np.float32)),
        (np.array([0, 1], np.uint8), "mask", np.array([1, 0], np.uint8)),
    ]:
        p = cp.Pipeline(cp.open(data, kind=kind), [ops.Invert()], engine=engine)
        np.testing.assert_array_equal(p.read(), expected, strict=True)
        assert p.info().kind == (kind or "image")


@pytest.mark.parametrize(
    ("source", "target"),
    [
        *(("float32", target) for target in ("uint8", "int8", "uint16", "int32", "uint64")),
        *(("float64", target) for target in ("uint32", "int64")),
        *[("int16", "uint8"), ("int8", "uint64"), ("uint64", "int64"), ("int64", "int16")],
    ],
)
def test_cast_rounds_and_saturates(engine, source, target):
    if source.startswith("float"):
        data = np.array(ODD + LARGE, source)
    else:
        data = np.array([np.iinfo(source).min, 0, 1, 127, np.iinfo(source).max], source)
    limits = np.iinfo(target)
    expected = [0 if x != x else round(min(max(x, limits.min), limits.max)) for x in data.tolist()]
    result = cp.Pipeline(data, [ops.Cast(np.dtype(target))], engine=engine).read()
    assert (result.dtype, result.tolist()) == (target, expected)


def test_cast_to_a_narrower_float_stays_finite(engine):
    data, most = np.array([1e300, -1e300, np.inf, np.nan, 0.1]), np.finfo(np.float32).max
    result = cp.Pipeline(data, [ops.Cast(np.float32)], engine=engine).read()
    np.testing.assert_array_equal(result, np.float32([most, -most, np.inf, np.nan, 0.1]))


@pytest.mark.parametrize(
    ("make", "cause"),
    [
        (lambda: ops.Cast("complex64"), "dtype cannot be 'complex64'"),
        (lambda: ops.Cast("pixel"), "dtype cannot be 'pixel'"),
        (lambda: ops.Clip(2, 1), "below low"),
        (lambda: ops.Normalize(1, 1), "must be above low"),
        (lambda: ops.Gamma(0), "gamma cannot be 0"),
        (lambda: ops.Scale(np.nan), "gain cannot be nan"),
    ],
)
def test_a_bad_parameter_is_named(make, cause):
    with pytest.raises(cp.ChunkplanError, match=cause):
        make()


@pytest.mark.parametrize("dtype", ["bool", "uint8", "int16", "uint64", "float16", "float32"])
def test_threshold_equals_numpy(engine, dtype):
    data = np.array([[0, 0.7, 1, 2, 3, 100, 254, 255]]).astype(dtype)
    for low, high in [(0.7, None), (1, 3), (2.5, 2.6), (-5, 0), (255.5, None), (-np.inf, 1e4)]:
        p = cp.Pipeline(data, [ops.Threshold(low, high)], engine=engine)
        expected = (data >= low) & (data <= (np.inf if high is None else high))
        np.testing.assert_array_equal(p.read(), expected.astype(np.uint8), strict=True)
        assert p.info().kind == "mask"


def test_threshold_is_exact_for_nan_and_for_large_labels(engine):
    floats = np.array([np.nan, np.inf, -np.inf, 1], np.float32)
    assert cp.Pipeline(floats, [ops.Threshold(0)], engine=engine).read().tolist() == [0, 1, 0, 1]
    labels, one = np.arange(3, dtype=np.uint64) + 2**63, 2**63 + 1
    assert cp.Pipeline(labels, [ops.Threshold(one, one)], engine=engine).read().tolist() == [
        0,
        1,
        0,
    ]
