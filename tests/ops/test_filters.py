import numpy as np
import pytest
from scipy import ndimage

import chunkplan as cp
from chunkplan import ops
from tests.support.reference import (
    CORPUS,
    assert_close,
    first_maxima,
    gaussian,
    needs_corpus,
    noise,
)

MODES = {"edge": "nearest", "zero": "constant"}


def spread(size, others, axes):
    """`size` on the spatial axes."""
    sides = iter(np.broadcast_to(size, sum(letter in "zyx" for letter in axes)).tolist())
    return [next(sides) if letter in "zyx" else others for letter in axes]


def by_sigma(function):
    def reference(data, sigma, mode, axes):
        sigmas = spread(sigma, 0, axes)
        used = [axis for axis, each in enumerate(sigmas) if each]
        return function(data.astype(float), [sigmas[axis] for axis in used], mode=mode, axes=used)

    return reference


def by_size(function, dtype=None):
    def reference(data, size, mode, axes):
        sizes = spread(size, 1, axes)
        return function(data.astype(dtype or data.dtype), size=sizes, mode=mode)

    return reference


def fitted_curvature(data, sigmas, mode, axes, along):
    """Of the parabola that fits best under the bell."""
    others = [0 if axis == along else sigma for axis, sigma in zip(axes, sigmas, strict=True)]
    sigma = sigmas[list(axes).index(along)]
    steps = np.arange(-(radius := max(int(4 * sigma + 0.5), 1)), radius + 1)
    weights = 2 * np.polyfit(steps, np.eye(len(steps)), 2, w=np.exp(-((steps / sigma) ** 2) / 4))[0]
    smooth = ndimage.gaussian_filter(data, others, mode=mode, axes=axes)
    return ndimage.correlate1d(smooth, weights, along, mode=mode)


def laplacian(data, sigmas, mode, axes):
    if min(sigmas) < 0.8:
        # SciPy then gives mostly the negated image.
        return sum(fitted_curvature(data, sigmas, mode, axes, along) for along in axes)
    orders = 2 * np.eye(len(axes), dtype=int)
    return sum(ndimage.gaussian_filter(data, sigmas, o, mode=mode, axes=axes) for o in orders)


def gradient(data, sigmas, mode, axes):
    orders = np.eye(len(axes), dtype=int)
    parts = [ndimage.gaussian_filter(data, sigmas, o, mode=mode, axes=axes) for o in orders]
    return np.linalg.norm(parts, axis=0)


def difference(data, sigmas, **options):
    narrow = ndimage.gaussian_filter(data, sigmas, **options)
    return narrow - ndimage.gaussian_filter(data, np.multiply(sigmas, 1.6), **options)


def unsharp(data, sigmas, **options):
    return data + 0.7 * (data - ndimage.gaussian_filter(data, sigmas, **options))


def spots(data, size, mode):
    return (first_maxima(data, size) & (data > 90)).astype(np.uint8)


LINEAR = {
    "difference": (ops.DifferenceOfGaussians, by_sigma(difference)),
    "laplacian": (ops.LaplacianOfGaussian, by_sigma(laplacian)),
    "gradient": (ops.GradientMagnitude, by_sigma(gradient)),
    "unsharp": (lambda size, **more: ops.UnsharpMask(size, 0.7, **more), by_sigma(unsharp)),
    "mean": (ops.Mean, by_size(ndimage.uniform_filter, float)),
}
RANK = {
    "median": (ops.Median, by_size(ndimage.median_filter)),
    "erode": (ops.Erode, by_size(ndimage.grey_erosion)),
    "dilate": (ops.Dilate, by_size(ndimage.grey_dilation)),
    "open": (ops.Open, by_size(ndimage.grey_opening)),
    "close": (ops.Close, by_size(ndimage.grey_closing)),
    "top hat": (ops.TopHat, by_size(ndimage.white_tophat)),
    "dark top hat": (
        lambda size, **more: ops.TopHat(size, dark=True, **more),
        by_size(ndimage.black_tophat),
    ),
    "spots": (lambda size, **more: ops.LocalMaxima(size, 90, **more), by_size(spots)),
}
FILTERS = LINEAR | RANK


def check(engine, name, data, size, axes="zyx", chunks=None, padding="edge", **options):
    make, reference = FILTERS[name]
    p = cp.Pipeline(cp.open(data, axes), [make(size, **options)], chunks, padding, engine=engine)
    if options.get("per_plane"):
        size = (int(name in RANK or name == "mean"), *np.broadcast_to(size, 2))
    result, expected = p.read(), reference(data, size, MODES[padding], axes)
    assert result.dtype == p.info().dtype
    if name in RANK:
        np.testing.assert_array_equal(result, expected.astype(result.dtype))
        assert result.dtype == (np.uint8 if name == "spots" else data.dtype.newbyteorder("="))
    else:
        assert result.dtype == (np.float64 if data.dtype == np.float64 else np.float32)
        precision = 1e-13 if data.dtype == np.float64 else 1e-6
        largest = max(np.abs(expected).max(), data.max())
        np.testing.assert_allclose(result, expected, rtol=0, atol=precision * largest)


@pytest.mark.parametrize("dtype", ["uint8", ">i2", "float32", "float64"])
@pytest.mark.parametrize("name", FILTERS)
def test_a_filter_equals_scipy_for_each_dtype(engine, name, dtype):
    data = (noise((6, 11, 37), float) - 20 * (dtype != "uint8")).astype(dtype)
    check(engine, name, data, 1 if name in LINEAR and name != "mean" else 4, chunks=(4, 8, 33))


@pytest.mark.parametrize("name", FILTERS)
def test_a_filter_equals_scipy_for_each_shape_chunking_and_padding(engine, name):
    for shape, axes, size, chunks, padding in [
        ((300,), "x", 5, 70, "edge"),
        ((300,), "x", 4, None, "zero"),
        ((1, 40), "yx", 5, None, "edge"),
        ((40, 1), "yx", 4, 9, "zero"),
        ((7, 12, 12), "zyx", (2, 1, 4), (1, 12, 12), "edge"),
        ((7, 12, 12), "zyx", (2, 1, 4), 5, "zero"),
        ((9, 10, 3), "yxc", (1, 4), (4, 4, 3), "edge"),
        ((2, 5, 2, 6, 7), "tzcyx", (2, 1, 4), None, "edge"),
    ]:
        if name in LINEAR and name != "mean":
            size = tuple(np.divide(size, 4)) if isinstance(size, tuple) else size / 4
        if "top hat" not in name or padding == "edge":
            check(engine, name, noise(shape), size, axes, chunks, padding)


@pytest.mark.parametrize("name", FILTERS)
def test_per_plane_leaves_z_alone(engine, name):
    check(engine, name, noise((3, 12, 12)), 4, per_plane=True)
    check(engine, name, noise((3, 12, 12)), (4, 2), per_plane=True)
    make = FILTERS[name][0]
    p = cp.Pipeline(cp.open(noise((9, 12, 12)), chunks=(1, 12, 12)), [make(4, per_plane=True)])
    assert len(p.plan(0, 5).stages[0].asked) == 1


def test_the_derivative_filters_are_scipy_s_own(engine):
    data = noise((8, 14, 15))
    for op, function in [
        (ops.LaplacianOfGaussian, ndimage.gaussian_laplace),
        (ops.GradientMagnitude, ndimage.gaussian_gradient_magnitude),
    ]:
        # A narrower Laplacian of SciPy's is mostly the negated image.
        for sigma in (1.2, (0.1, 0.6, 2) if op is ops.GradientMagnitude else (0.8, 1, 2)):
            expected = function(data.astype(float), sigma, mode="nearest")
            assert_close(cp.Pipeline(data, [op(sigma)], 6, engine=engine).read(), expected)


@pytest.mark.parametrize(
    ("dtype", "size"),
    [("uint8", 3), ("float32", 3), ("int16", (1, 5, 5)), ("uint64", (1, 2, 3)), ("int64", 4)],
)
def test_a_median_covers_the_whole_range_of_its_dtype(engine, dtype, size):
    raw = np.random.default_rng(0).bytes(5 * 9 * 40 * np.dtype(dtype).itemsize)
    data = np.frombuffer(raw, dtype).reshape(5, 9, 40)
    sides = np.broadcast_to(size, 3)
    padded = np.pad(data, [(side // 2, (side - 1) // 2) for side in sides], "edge")
    windows = np.lib.stride_tricks.sliding_window_view(padded, sides).reshape(*data.shape, -1)
    result = cp.Pipeline(data, [ops.Median(size)], engine=engine).read()
    np.testing.assert_array_equal(result, np.sort(windows)[..., sides.prod() // 2], strict=True)


def test_a_halo_wider_than_a_chunk(engine):
    data = noise((7, 16, 16), np.uint16) * 500
    source = cp.open(data, chunks=(1, 16, 16))
    result = cp.Pipeline(source, [ops.Median(5)], (1, 16, 16), engine=engine).read()
    np.testing.assert_array_equal(result, ndimage.median_filter(data, 5, mode="nearest"))


def test_a_laplacian_of_integers_is_signed(engine):
    data = np.zeros((33, 33), np.uint16)
    data[16, 16] = 1000
    result = cp.Pipeline(data, [ops.LaplacianOfGaussian(2)], engine=engine).read()
    assert result[16, 16] == pytest.approx(-19.9, abs=0.01)


def test_a_mean_of_integers_rounds_its_ties_to_even(engine):
    data = np.repeat([0, 1, 0, 1, 1, 0, 1], [7, 3, 3, 9, 1, 6, 8]).astype(np.uint8)
    sums = np.convolve(np.pad(data, (3, 2), "edge"), np.ones(6, int), "valid")
    assert (sums == 3).any()
    result = cp.Pipeline(data, [ops.Mean(6), ops.Cast("uint8")], 5, engine=engine).read()
    np.testing.assert_array_equal(result, sums > 3)


def test_a_large_mean_does_not_overflow(engine):
    data = np.full((2, 3), 65535, np.uint16)
    assert (cp.Pipeline(data, [ops.Mean(200)], engine=engine).read() == 65535).all()


def test_nan_spreads_through_morphology_and_ranks_last_in_a_median(engine):
    data = np.array([5, 1, np.nan, 2, 9, 3, -np.inf, 4], np.float32)

    def result(op):
        return cp.Pipeline(data, [op], engine=engine).read()

    nan, inf = np.nan, np.inf
    np.testing.assert_array_equal(result(ops.Erode(3)), [1, nan, nan, nan, 2, -inf, -inf, -inf])
    np.testing.assert_array_equal(result(ops.Dilate(3)), [5, nan, nan, nan, 9, 9, 4, 4])
    np.testing.assert_array_equal(result(ops.Median(3)), [5, 5, 2, 9, 3, 3, 3, 4])


def test_a_top_hat_saturates(engine):
    data = np.array([-30000, -30000, 30000, -30000, -30000], np.int16)
    assert cp.Pipeline(data, [ops.TopHat(3)], engine=engine).read().tolist() == [0, 0, 32767, 0, 0]
    # Closing against zeros darkens the border, which SciPy's unsigned subtraction would wrap.
    p = cp.Pipeline(
        np.full(5, 9, np.uint8), [ops.TopHat(3, dark=True)], None, "zero", engine=engine
    )
    assert not p.read().any()


@pytest.mark.parametrize("dtype", ["bool", "float16"])
def test_rank_filters_keep_dtypes_that_kernels_lack(engine, dtype):
    data = (noise((9, 9)) // 60).astype(dtype)
    result = cp.Pipeline(data, [ops.Dilate(2), ops.Erode(2)], engine=engine).read()
    expected = ndimage.grey_closing(data.astype(int), 2, mode="nearest").astype(dtype)
    np.testing.assert_array_equal(result, expected, strict=True)


def test_a_box_follows_voxel_size_and_level(engine):
    data = noise((6, 30, 30))
    source = cp.open([data, data[:, ::2, ::2]], voxel_size=(0.5, 0.1, 0.1), units="um")
    for size, at_level in [("1 um", [(2, 10, 10), (2, 5, 5)]), (5, [5, (5, 3, 3)])]:
        p = cp.Pipeline(source, [ops.Median(size)], engine=engine)
        for level, voxels in enumerate([data, data[:, ::2, ::2]]):
            expected = ndimage.median_filter(voxels, at_level[level], mode="nearest")
            np.testing.assert_array_equal(p.read(level), expected)


def test_bits_of_a_long_chain_depend_on_neither_chunks_nor_fusion(make_engine, device):
    data = np.random.default_rng(0).normal(50, 30, (9, 21, 45)).astype(np.float32)
    chain = [
        *(ops.UnsharpMask(0.8), ops.Gamma(0.8), ops.Scale(1.3, 0.1), ops.Open(2)),
        *(ops.Mean(3), ops.Scale(0.7, 3), ops.GradientMagnitude(0.6), ops.Normalize(0.1, 3)),
    ]
    expected = cp.Pipeline(data, chain, engine=make_engine(device)).read()
    for chunks, fuse in [((4, 9, 33), True), ((9, 21, 7), False)]:
        p = cp.Pipeline(data, chain, chunks, engine=make_engine(device, fuse=fuse))
        assert p.read().tobytes() == expected.tobytes()


def test_a_subclass_may_change_what_a_filter_does(engine):
    class Raised(ops.Gaussian):
        def apply(self, block):
            return super().apply(block) + 100

    data = noise((9, 12, 3))
    p = cp.Pipeline(cp.open(data, "yxc", (2, 1, 1), "um"), [Raised("2 um")], 5, engine=engine)
    assert_close(p.read(), gaussian(data, (1, 2, 0)) + 100)


def test_a_filter_states_its_halo_and_can_be_applied_to_a_block():
    assert (ops.Gaussian(2).halo, ops.Open(5).halo, ops.Median((1, 3, 4)).halo) == (8, 4, (0, 1, 2))
    data = noise((20, 20))
    assert_close(ops.Gaussian(1).apply(data), gaussian(data, 1)[4:-4, 4:-4])


@pytest.mark.parametrize(
    ("make", "cause"),
    [
        (lambda: ops.Median(2.5), "must be whole and at least 1"),
        (lambda: ops.Gaussian(10**400), "must be finite"),
        (lambda: ops.Mean(np.array(0.5)), "must be whole"),
        (lambda: ops.Erode(0), "must be whole and at least 1"),
        (lambda: ops.Mean(10**9), "size is over 1,048,576 voxels"),
        (lambda: ops.Gaussian(10**6), "halo is over 1,048,576 voxels"),
        (lambda: ops.Mean((3, 3, 3, 3)), "must be 1 on the c axis"),
        (lambda: ops.LaplacianOfGaussian(0), "must be above 0"),
        (lambda: ops.Mean(3, True), "per_plane only by name"),
    ],
)
def test_a_bad_size_is_named(make, cause):
    with pytest.raises(cp.ChunkplanError, match=cause):
        cp.Pipeline(noise((2, 4, 4, 4)), [make()])


@needs_corpus
def test_real_nuclei_equal_scipy(make_engine):
    source = cp.Pipeline(CORPUS / "syto.zarr", engine=make_engine())
    data, axes = source.read(), "".join(source.info().axes)
    expected = by_size(ndimage.white_tophat)(
        by_size(ndimage.median_filter)(data, (1, 3, 3), "nearest", axes), 9, "nearest", axes
    )
    result = cp.Pipeline(source, [ops.Median(3, per_plane=True), ops.TopHat(9)]).read()
    np.testing.assert_array_equal(result, expected)


def test_a_gradient_s_square_neither_overflows_nor_vanishes(engine):
    for height in (1e25, 1e-25):
        data = np.float32([0, 0, 0, height, 0, 0, 0])
        expected = ndimage.gaussian_gradient_magnitude(data.astype(float), 1, mode="nearest")
        assert_close(cp.Pipeline(data, [ops.GradientMagnitude(1)], engine=engine).read(), expected)
