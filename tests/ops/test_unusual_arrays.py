"""Every op over every dtype, shape and layout.

Each pair of an op and a dtype compiles kernels, so most run only with CHUNKPLAN_LONG_TESTS=1.
"""

import math
import os
from collections.abc import Callable
from typing import NamedTuple

import numpy as np
import pytest
from numpy.lib.stride_tricks import sliding_window_view
from scipy import ndimage

import chunkplan as cp
from chunkplan import ops
from tests.support import networks
from tests.support.arrays import COMPLEX_DTYPES, REAL_DTYPES, layouts, swapped, voxels
from tests.support.reference import first_maxima, resampled, texture

IS_LONG = os.environ.get("CHUNKPLAN_LONG_TESTS") == "1"
SHAPE, CHUNKS = (2, 5, 9, 35), (1, 3, 5, 33)
THIN_SHAPES = [(1, 1, 9, 35), (2, 5, 1, 35), (1, 5, 9, 1), (2, 1, 1, 1), (1, 1, 1, 1)]
SPACE = (1, 2, 3)
SIGMA, BOX, SHIFT = 0.5, (2, 3, 3), (0.25, -1.75, 1)


def windows(x, sides=BOX, *, is_mirrored=False):
    """Each voxel's box, on a last axis. SciPy's filters round 64-bit integers, and misplace NaN."""
    margins = [((side - is_mirrored) // 2, (side - 1 + is_mirrored) // 2) for side in sides]
    padded = np.pad(x, [(0, 0), *margins], "edge")
    return sliding_window_view(padded, sides, SPACE).reshape(*x.shape, -1)


def eroded(x):
    return windows(x).min(-1)


def dilated(x):
    return windows(x, is_mirrored=True).max(-1)


def excess(a, b):
    if a.dtype.kind in "iu":
        return np.minimum(a.astype(object) - b.astype(object), np.iinfo(a.dtype).max)
    return a ^ b if a.dtype == bool else np.float64(a) - b


def smooth(x, sigma=SIGMA, order=0):
    return ndimage.gaussian_filter(np.float64(x), sigma, order, mode="nearest", axes=SPACE)


def derivatives(x, order):
    return np.array([smooth(x, order=orders) for orders in order * np.eye(3, dtype=int)])


def inverted(x):
    return 1 - np.float64(x) if x.dtype.kind == "f" else ~x


def as_int16(x):
    return np.clip(np.rint(np.nan_to_num(np.float64(x))), -(2**15), 2**15 - 1)


def pooled(x):
    factors = np.minimum(BOX, x.shape[1:])
    padded = np.pad(x, [(0, 0), *((0, f - 1) for f in factors)], "edge")
    boxes = sliding_window_view(padded, factors, SPACE)[:, *(np.s_[::f] for f in factors)]
    means = boxes.mean((-3, -2, -1), float)
    return means > 0.5 if x.dtype == bool else means


def shifted(x):
    """SciPy gives a neighbour the weight 0, and so spreads NaN along an axis with a whole shift."""
    moved = np.pad(x, [(0, 0)] * 3 + [(0, SHIFT[2])], "edge")[..., SHIFT[2] :]
    planes = np.moveaxis(moved, 3, 1).reshape(-1, *x.shape[1:3])
    field, order = np.reshape(SHIFT[:2], (2, 1, 1)), int(x.dtype != bool)
    results = np.array([resampled(plane, field, order) for plane in planes])
    return np.moveaxis(results.reshape(len(x), -1, *x.shape[1:3]), 1, 3)


def near(x):
    """A second input. Integers differ in their last bit, which float32 would not tell."""
    return np.flip(x) if x.dtype.kind in "bfc" else x ^ 1


def exactly(operation):
    """As far as float64 goes."""
    return lambda x: operation(np.float64(x), np.float64(near(x)))


@cp.kernel
def step_up(x):
    return max(x[0, 1] - x, 0.0)


def hysteresis(x):
    return np.array([ndimage.binary_propagation(each >= 60, mask=each >= 0.5) for each in x])


def real(dtype):
    return np.float64 if dtype == np.float64 else np.float32


def kept(dtype):
    return dtype


def kept_unless_half(dtype):
    return real(dtype) if dtype.kind == "f" else dtype


def real_unless_bool(dtype):
    return dtype if dtype.kind == "b" else real(dtype)


class Case(NamedTuple):
    make: Callable
    """From a second input on the same grid."""
    reference: Callable
    gives: Callable
    """The result's dtype."""
    sums: bool = False
    """Its rounding is in proportion to the largest voxel, and not to each result."""


def linear(op, reference):
    return Case(lambda _: op, reference, real, sums=True)


def choosing(op, reference):
    return Case(lambda _: op, reference, kept)


def pointwise(op, formula):
    return Case(lambda _: op, lambda x: formula(np.float64(x)), real)


def masking(op, reference):
    return Case(lambda _: op, reference, lambda _: np.uint8)


CASES = {
    "Gaussian": linear(ops.Gaussian(SIGMA), smooth),
    "Mean": linear(ops.Mean(BOX), lambda x: windows(x).mean(-1, float)),
    "Median": choosing(ops.Median(BOX), lambda x: np.sort(windows(x))[..., math.prod(BOX) // 2]),
    "DifferenceOfGaussians": linear(
        ops.DifferenceOfGaussians(SIGMA, 0.6), lambda x: smooth(x) - smooth(x, 0.6)
    ),
    "LaplacianOfGaussian": linear(ops.LaplacianOfGaussian(SIGMA), lambda x: sum(derivatives(x, 2))),
    "GradientMagnitude": linear(
        ops.GradientMagnitude(SIGMA), lambda x: np.sqrt(sum(derivatives(x, 1) ** 2))
    ),
    "UnsharpMask": linear(ops.UnsharpMask(SIGMA, 0.5), lambda x: x + 0.5 * (x - smooth(x))),
    "Erode": choosing(ops.Erode(BOX), eroded),
    "Dilate": choosing(ops.Dilate(BOX), dilated),
    "Open": choosing(ops.Open(BOX), lambda x: dilated(eroded(x))),
    "Close": choosing(ops.Close(BOX), lambda x: eroded(dilated(x))),
    "TopHat": Case(
        lambda _: ops.TopHat(BOX), lambda x: excess(x, dilated(eroded(x))), kept_unless_half
    ),
    "TopHat dark": Case(
        lambda _: ops.TopHat(BOX, dark=True),
        lambda x: excess(eroded(dilated(x)), x),
        kept_unless_half,
    ),
    "LocalMaxima": masking(
        ops.LocalMaxima(BOX, 0.5), lambda x: first_maxima(x, (1, *BOX)) & (x > 0.5)
    ),
    "Threshold": masking(ops.Threshold(0.5, 60), lambda x: (x >= 0.5) & (x <= 60)),
    "Hysteresis": masking(ops.Hysteresis(0.5, 60), hysteresis),
    "Scale": pointwise(ops.Scale(0.5, -3), lambda x: x * 0.5 - 3),
    "Clip": pointwise(ops.Clip(0.5, 60), lambda x: np.clip(x, 0.5, 60)),
    "Gamma": pointwise(ops.Gamma(0.75), lambda x: np.sign(x) * abs(x) ** 0.75),
    "Invert": Case(lambda _: ops.Invert(), inverted, kept_unless_half),
    "Invert maximum": pointwise(ops.Invert(100), lambda x: 100 - x),
    "Normalize": pointwise(ops.Normalize(2, 12), lambda x: (x - 2) / 10),
    "Normalize clip": pointwise(
        ops.Normalize(2, 12, clip=True), lambda x: np.clip((x - 2) / 10, 0, 1)
    ),
    "Cast": Case(lambda _: ops.Cast("int16"), as_int16, lambda _: np.int16),
    "SelectChannel": choosing(ops.SelectChannel(0), lambda x: x[0]),
    "Downsample": Case(lambda _: ops.Downsample(BOX), pooled, real_unless_bool, sums=True),
    "Add": Case(ops.Add, exactly(np.add), real),
    "Subtract": Case(ops.Subtract, exactly(np.subtract), real),
    "Multiply": Case(ops.Multiply, exactly(np.multiply), real),
    "Divide": Case(ops.Divide, exactly(np.divide), real),
    "Mask": Case(lambda other: ops.Mask(other, 1), lambda x: np.where(near(x), x, True), kept),
    "Warp": Case(
        lambda _: ops.Warp(np.float32(SHIFT).reshape(3, 1, 1, 1)),
        shifted,
        real_unless_bool,
        sums=True,
    ),
    "wrap": choosing(
        ops.wrap(lambda block: np.roll(block, 1, -1), 1), lambda x: windows(x, (1, 1, 3))[..., 0]
    ),
    "kernel": pointwise(step_up(), lambda x: np.maximum(windows(x, (1, 1, 3))[..., 2] - x, 0)),
}
"""By the op's name, and then the parameter that makes it another formula."""
TESTED_APART = {"BlockMatch", "Model"}
SPACED = {"sampling": (1.0, 1.3, 1.7)}
"""No two voxels nearby are then equally far from a third, but for mirror images."""


def sized(mask):
    labels = ndimage.label(mask)[0]
    return mask * (np.bincount(labels.ravel())[labels] >= 3)


def cleared(mask):
    """An axis of one voxel has no faces."""
    labels = ndimage.label(mask)[0]
    faces = [labels.take([0, -1], axis).ravel() for axis, n in enumerate(mask.shape) if n > 1]
    return mask * ~np.isin(labels, np.concatenate([[0], *faces]))


def filled(mask):
    return ndimage.binary_fill_holes(mask.squeeze()).reshape(mask.shape) if mask.size > 1 else mask


def distances(mask):
    """It is the limit where there is no background."""
    return ndimage.distance_transform_edt(mask, **SPACED).clip(0, 2) if not mask.all() else 2 * mask


def expanded(mask):
    return ndimage.distance_transform_edt(~mask, **SPACED) <= 1.5 if mask.any() else mask


def clumps(mask):
    """At a distance that spans the volume, each clump has one peak."""
    return ndimage.label(mask)[0]


OBJECT_CASES = {
    "Label": (ops.Label(), clumps, np.uint32),
    "SplitTouching": (ops.SplitTouching(40), clumps, np.uint32),
    "SizeFilter": (ops.SizeFilter(3), sized, None),
    "ClearBorder": (ops.ClearBorder(), cleared, None),
    "FillHoles": (ops.FillHoles(), filled, None),
    "Distance": (ops.Distance("2 um"), distances, np.float32),
    "ExpandLabels": (ops.ExpandLabels("1.5 um"), expanded, None),
}
"""Each op, its result for one time point of a mask, and its dtype unless that is kept."""
USUAL = {
    "b1": ("TopHat", "Invert", "Downsample"),
    "i4": ("Subtract", "Hysteresis"),
    "f2": ("Gaussian", "Open", "TopHat", "Threshold", "Cast", "SelectChannel", "Mask", "wrap"),
}
PAIRS = [(n, t) for t in REAL_DTYPES for n in CASES if IS_LONG or n in USUAL.get(t, ())]
long_only = pytest.mark.skipif(not IS_LONG, reason="needs CHUNKPLAN_LONG_TESTS=1")


DEVICES = ["cpu", *["emulated_gpu"] * IS_LONG, pytest.param("real_gpu", marks=pytest.mark.gpu)]
on_devices = pytest.mark.parametrize("device", DEVICES, indirect=True)


def result_of(engine, name, data, other, chunks=CHUNKS):
    p = cp.Pipeline(data, [CASES[name].make(other)], chunks, engine=engine)
    result = p.read()
    assert (result.shape, result.dtype) == (p.info().shape, p.info().dtype)
    return result


def assert_is_right(result, name, data, box=...):
    case = CASES[name]
    with np.errstate(all="ignore"):
        expected = case.reference(data)[box].astype(case.gives(data.dtype))
    if case.gives is kept or expected.dtype.kind != "f":
        np.testing.assert_array_equal(result, expected, strict=True)
        return
    if name in ("LaplacianOfGaussian", "Warp"):
        # Beside an infinite voxel, the order of the terms decides between infinity and NaN.
        result, expected = (np.where(np.isfinite(x), x, np.nan) for x in (result, expected))
    precision = 8 * np.finfo(expected.dtype).eps
    largest = abs(np.float64(data[np.isfinite(data)])).max(initial=0) * case.sums
    np.testing.assert_allclose(result, expected, precision, precision * largest, strict=True)


def test_no_op_is_left_out():
    names = {name.split()[0] for name in (*CASES, *OBJECT_CASES)}
    assert names | TESTED_APART == {*ops.__all__, "kernel"}


@pytest.mark.parametrize("dtype", ["b1", "u1", "i2", "u8"] if IS_LONG else ["b1"])
@pytest.mark.parametrize("name", OBJECT_CASES)
def test_an_op_on_objects_takes_any_mask(make_engine, tmp_path, name, dtype):
    op, reference, gives = OBJECT_CASES[name]
    engine = make_engine()

    def result(data):
        source = cp.open(data, "tzyx", voxel_size=SPACED["sampling"], units="um", kind="mask")
        return cp.Pipeline(source, [op], CHUNKS, engine=engine).read()

    for shape in (*THIN_SHAPES, SHAPE):
        share = 0.7 if name in ("FillHoles", "Distance") else 0.2
        mask = np.random.default_rng(0).random(shape) < share
        expected = np.array([reference(each) for each in mask]).astype(gives or dtype)
        found = result(mask.astype(dtype))
        if name == "SplitTouching":
            # It numbers objects in an order of its own.
            pairs = {*zip(np.indices(shape)[0].flat, found.flat, expected.flat, strict=True)}
            assert len(pairs) == len({p[:2] for p in pairs}) == len({p[::2] for p in pairs})
        else:
            np.testing.assert_allclose(found, expected, 1e-6, strict=True)
    for layout, view in layouts(mask.astype(dtype), tmp_path).items():
        assert result(view).tobytes() == found.tobytes(), layout


@on_devices
@pytest.mark.parametrize(("name", "dtype"), PAIRS)
def test_an_op_equals_its_reference_whatever_the_dtype_and_shape(engine, name, dtype):
    for shape in (SHAPE, *THIN_SHAPES):
        for is_finite in (True, False)[: 1 + dtype.startswith("f")]:
            data = voxels(dtype, shape, is_finite=is_finite)
            assert_is_right(result_of(engine, name, data, near(data)), name, data)


@on_devices
@pytest.mark.parametrize(("name", "dtype"), PAIRS if IS_LONG else [("Mask", "f2"), ("wrap", "f2")])
def test_no_bit_depends_on_how_the_inputs_lie_in_memory(engine, tmp_path_factory, name, dtype):
    data = voxels(dtype, SHAPE)
    views, others = (layouts(each, tmp_path_factory.mktemp("a")) for each in (data, near(data)))
    expected = result_of(engine, name, data, near(data), None).tobytes()
    for layout, view in views.items():
        assert result_of(engine, name, view, others[layout], None).tobytes() == expected, layout
        assert view.astype(dtype).tobytes() == data.tobytes()
    repeated = np.broadcast_to(data[:1, :, :1], SHAPE)
    results = [result_of(engine, name, x, x, None) for x in (repeated, repeated.copy())]
    assert results[0].tobytes() == results[1].tobytes()


@long_only
@on_devices
@pytest.mark.parametrize("dtype", REAL_DTYPES)
@pytest.mark.parametrize("name", ["Gaussian", "Mean", "Median", "Erode", "Dilate"])
def test_zeros_pad_any_dtype_and_any_thin_axis(engine, name, dtype):
    for shape in (SHAPE, THIN_SHAPES[1], THIN_SHAPES[-1]):
        data = voxels(dtype, shape)
        p = cp.Pipeline(data, [CASES[name].make(None)], CHUNKS, "zero", engine=engine)
        padded = np.pad(data, [(0, 0)] + [(2, 2)] * 3)
        assert_is_right(p.read(), name, padded, np.s_[:, 2:-2, 2:-2, 2:-2])


@long_only
@on_devices
@pytest.mark.parametrize(
    ("dtype", "other_dtype"), list(zip(REAL_DTYPES, REAL_DTYPES[5:] + REAL_DTYPES[:5], strict=True))
)
def test_two_inputs_may_differ_in_dtype(engine, dtype, other_dtype):
    data, other = voxels(dtype, SHAPE), voxels(other_dtype, SHAPE, 1)
    gives = np.promote_types(real(data.dtype), real(other.dtype))
    with np.errstate(invalid="ignore"):
        expected = (np.float64(data) - np.float64(other)).astype(gives)
    np.testing.assert_array_equal(result_of(engine, "Subtract", data, other), expected, strict=True)
    expected = np.where(other != 0, data, True)
    np.testing.assert_array_equal(result_of(engine, "Mask", data, other), expected, strict=True)


@on_devices
@pytest.mark.parametrize("dtype", REAL_DTYPES if IS_LONG else ["f2"])
def test_statistics_take_any_array(engine, tmp_path, dtype):
    for is_finite in (True, False)[: 1 + dtype.startswith("f")]:
        data = voxels(dtype, SHAPE, is_finite=is_finite)
        values, finite = data.ravel().tolist(), np.float64(data[np.isfinite(data)])
        exact_sum = math.fsum if is_finite and dtype.startswith("f") else sum
        expected = {
            "sum": exact_sum(values),
            "min": data.min().item(),
            "max": data.max().item(),
            "count_nonzero": np.count_nonzero(data),
        }
        for layout, view in layouts(data, tmp_path).items():
            p = cp.Pipeline(view, engine=engine)
            np.testing.assert_equal({k: p.reduce(0, None, k) for k in expected}, expected, layout)
        counts, _ = p.reduce(0, None, "histogram", bins=4, range=(0, 128))
        assert counts.tolist() == np.histogram(finite, 4, (0, 128))[0].tolist()
        found = ops.Normalize.from_percentiles(p, 10, 90)
        for c, channel in enumerate(data):
            ends = np.percentile(np.float64(channel[np.isfinite(channel)]), [10, 90])
            np.testing.assert_allclose([found.low[c], found.high[c]], ends, 1e-12)


@pytest.mark.parametrize("fill", [0.1, 1e5])
def test_a_fill_is_rounded_to_a_half_whether_or_not_the_next_op_is_fused(make_engine, fill):
    data, keep = np.float16([1, 2]), np.uint8([1, 0])
    with np.errstate(over="ignore"):
        expected = 2 * np.float32(np.float16([1, fill]))
    p = cp.Pipeline(data, [ops.Mask(keep, fill), ops.Scale(2)], engine=make_engine())
    np.testing.assert_array_equal(p.read(), expected, strict=True)


def test_a_fill_that_is_no_float_is_refused():
    with pytest.raises(cp.ChunkplanError, match="which float32 cannot hold"):
        cp.Pipeline(np.float32([1]), [ops.Mask(np.uint8([1]), 10**400)])


@pytest.mark.parametrize("dtype", ["u1", "i8", "u8"])
def test_blocks_that_overlap_do_not_wrap_at_the_ends_of_the_range(make_engine, dtype):
    class Overlapping(cp.Op):
        overlap = 2

        def apply(self, block):
            return block

    data = np.repeat(np.array([np.iinfo(dtype).min, np.iinfo(dtype).max], dtype), 9)
    result = cp.Pipeline(data, [Overlapping()], 4, engine=make_engine()).read()
    np.testing.assert_allclose(np.float64(result), np.float64(data), rtol=1e-15)


def test_a_long_double_keeps_its_dtype_but_only_a_float64_s_precision(make_engine):
    data = np.arange(1, 5, dtype=np.longdouble).reshape(2, 2) / 3
    p = cp.Pipeline(cp.open(data, axes="cx"), [ops.SelectChannel(1)], engine=make_engine())
    np.testing.assert_array_equal(p.read(), np.longdouble(np.float64(data[1])), strict=True)


@on_devices
def test_true_is_1_whatever_its_byte(engine):
    data = np.uint8([0, 255, 1, 2]).view(bool)
    assert cp.Pipeline(data, engine=engine).read().tobytes() == bytes([0, 1, 1, 1])
    assert cp.Pipeline(data, [ops.Scale(2)], engine=engine).read().tolist() == [0, 2, 2, 2]


@pytest.mark.parametrize("dtype", COMPLEX_DTYPES)
@pytest.mark.parametrize("name", CASES)
def test_complex_voxels_are_passed_on_or_refused(make_engine, name, dtype):
    data, engine = voxels(dtype, SHAPE), make_engine()
    if name in ("SelectChannel", "wrap"):
        assert_is_right(result_of(engine, name, swapped(data), None), name, data)
        return
    with pytest.raises(cp.ChunkplanError, match=f"needs real voxels, not {data.dtype}"):
        result_of(engine, name, data, data.real)
    if {"other", "mask"} & type(CASES[name].make(data)).model_fields.keys():
        with pytest.raises(cp.ChunkplanError, match=f"needs real voxels, not {data.dtype}"):
            result_of(engine, name, data.real, data)


def spanning(values, dtype):
    """Stretched over most of the dtype's range."""
    shares, dtype = (np.float64(values) - values.min()) / np.ptp(values), np.dtype(dtype)
    if dtype.kind == "b":
        return shares > 0.5
    low, high = (-6e4, 6e4) if dtype.kind == "f" else (np.iinfo(dtype).min, np.iinfo(dtype).max)
    return (0.99 * (low + shares * (high - low))).astype(dtype)


@long_only
@pytest.mark.parametrize("dtype", REAL_DTYPES)
def test_block_match_finds_a_shift_in_any_array(engine, tmp_path, dtype):
    moving = spanning(texture((1, 48, 48)), dtype)
    if dtype.startswith("f"):
        moving[0, 2, 2:5] = np.nan, np.inf, -np.inf
    fixed = swapped(np.roll(moving, (-2, 1), (1, 2)))

    def field(moving, fixed=fixed):
        return cp.Pipeline(moving, [ops.BlockMatch(fixed, 12, 3)], engine=engine).read()

    found = field(moving)
    assert np.isfinite(found).all()
    assert abs(found[:, 0, 1:-1, 1:-1].T - (0, 2, -1)).max() < 1e-3
    for layout, view in layouts(moving, tmp_path).items():
        assert field(view).tobytes() == found.tobytes(), layout
    assert field(moving[:, 9:10, 9:10], fixed[:, 9:10, 9:10]).tolist() == [[[[0]]]] * 3


@long_only
@pytest.mark.parametrize("dtype", REAL_DTYPES)
def test_a_field_may_be_any_array(engine, tmp_path, dtype):
    image = texture((9, 35))
    field = (voxels("i1", (2, 9, 35)) % 4 - 2 * (dtype[0] in "if")).astype(dtype)
    expected = resampled(image, np.float64(field))
    for layout, view in layouts(field, tmp_path).items():
        result = cp.Pipeline(image, [ops.Warp(view)], (5, 33), engine=engine).read()
        np.testing.assert_array_equal(result, expected, layout)


@long_only
@pytest.mark.parametrize("dtype", [each for each in REAL_DTYPES if each[0] != "f"])
def test_labels_are_warped_and_pooled_without_a_change_of_value(engine, dtype):
    labels = voxels(dtype, (4, 6))
    source = cp.open(swapped(labels).repeat(2, 0).repeat(2, 1), kind="label")
    chain = [ops.Warp(np.float32([2.25, -0.25]).reshape(2, 1, 1)), ops.Downsample(2)]
    result = cp.Pipeline(source, chain, 3, engine=engine).read()
    np.testing.assert_array_equal(result, labels[[1, 2, 3, 3]], strict=True)


@pytest.mark.parametrize("dtype", REAL_DTYPES if IS_LONG else ["f8"])
def test_a_model_takes_any_array(make_engine, tmp_path, dtype):
    pytest.importorskip("onnxruntime")
    path, engine = networks.convolutions(tmp_path / "a.onnx", channels=(1, 2)), make_engine()
    for shape in (SHAPE[1:], (1, 9, 1)):
        data = voxels(dtype, shape)
        if dtype == "f8":
            data.flat[0] = 1e300
        with np.errstate(over="ignore"):
            expected = networks.run_whole(path, data[None], 1)
        largest = abs(expected[np.isfinite(expected)]).max(initial=0)
        for view in layouts(data, tmp_path).values():
            result = cp.Pipeline(view, [ops.Model(path, 1, 16)], engine=engine).read()
            np.testing.assert_allclose(result, expected, 0, 1e-6 * largest, strict=True)


def test_ops_with_inputs_of_their_own_refuse_complex_voxels(tmp_path):
    data = voxels("c8", (2, 9, 9))
    refusal = pytest.raises(cp.ChunkplanError, match="needs real voxels, not complex64")
    for source, op in [
        (data, ops.BlockMatch(data.real)),
        (data.real, ops.BlockMatch(data)),
        (data[0].real, ops.Warp(data)),
    ]:
        with refusal:
            cp.Pipeline(source, [op])
    pytest.importorskip("onnxruntime")
    with refusal:
        cp.Pipeline(data, [ops.Model(networks.convolutions(tmp_path / "a.onnx"), 2)])
