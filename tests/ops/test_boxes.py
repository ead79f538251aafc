"""Box ops on labels, on ties, and with boxes that are too small or far too large."""

import numpy as np
import pytest
from scipy import ndimage

import chunkplan as cp
from chunkplan import ops
from tests.support.reference import boxes, first_maxima, noise

MODES = {"edge": "nearest", "zero": "constant"}
BOX_OPS = [ops.Mean, ops.Median, ops.Erode, ops.Dilate, ops.Open, ops.Close, ops.TopHat]
BOX_OPS += [ops.LocalMaxima]


def objects(shape, seed=0):
    """Touching cells with gaps, holes and specks of one in another."""
    rng = np.random.default_rng(seed)
    seeds = np.where(rng.random(shape) < 0.02, rng.integers(1, 9, shape), 0)
    cells = seeds[tuple(ndimage.distance_transform_edt(seeds == 0, return_indices=True)[1])]
    cells = np.where(rng.random(shape) < 0.04, rng.integers(1, 9, shape), cells)
    return np.where((rng.random(shape) < 0.06) | (cells == 5), 0, cells).astype(np.int32)


def each_alone(function, labels, size, padding):
    result = np.zeros_like(labels)
    for label in np.unique(labels[labels != 0])[::-1]:
        mask = function((labels == label).astype(np.uint8), size, mode=MODES[padding])
        result[(mask > 0) & np.isin(labels, (0, label))] = label
    return result


def nearest(labels, size, padding):
    windows, offsets = boxes(labels, size, "constant", is_mirrored=True)
    ranks = np.where(windows != 0, (offsets**2).sum(1) * 100 + windows, 10**9)
    return np.take_along_axis(windows, ranks.argmin(-1)[..., None], -1)[..., 0]


def commonest(labels, size, padding):
    windows, _ = boxes(labels, size, "edge" if padding == "edge" else "constant")
    return np.argmax([(windows == label).sum(-1) for label in range(labels.max() + 1)], 0)


def opened(*given):
    return each_alone(ndimage.grey_opening, *given)


def closed(*given):
    return each_alone(ndimage.grey_closing, *given)


OF_LABELS = {
    "dilate": (ops.Dilate, nearest),
    "erode": (ops.Erode, lambda *given: each_alone(ndimage.grey_erosion, *given)),
    "open": (ops.Open, opened),
    "close": (ops.Close, closed),
    "median": (ops.Median, commonest),
    "top hat": (ops.TopHat, lambda x, *more: x - opened(x, *more)),
    "dark top hat": (
        lambda size: ops.TopHat(size, dark=True),
        lambda x, *more: closed(x, *more) * (x == 0),
    ),
}


@pytest.mark.parametrize("name", OF_LABELS)
def test_labels_are_treated_object_by_object(engine, name):
    make, reference = OF_LABELS[name]
    labels = objects((5, 14, 37))
    source = cp.open(labels, "zyx", kind="label")
    for size, chunks, padding in [
        ((2, 3, 3), (2, 5, 33), "edge"),
        ((3, 4, 5), None, "edge"),
        ((2, 2, 3), 9, "zero"),
        ((12, 2, 2), 9, "edge"),
    ]:
        p = cp.Pipeline(source, [make(size)], chunks, padding, engine=engine)
        expected = reference(labels, size, padding)
        assert expected.any()
        assert (p.info().kind, p.info().dtype) == ("label", labels.dtype)
        np.testing.assert_array_equal(p.read(), expected)


def test_closing_labels_joins_a_chain(engine):
    labels = objects((5, 14, 37))
    chain = [ops.Dilate(2), ops.Close(3), ops.Threshold(3), ops.Close(2)]
    p = cp.Pipeline(cp.open(labels, kind="label"), chain, 9, engine=engine)
    mask = closed(nearest(labels, (2, 2, 2), "edge"), 3, "edge") >= 3
    np.testing.assert_array_equal(p.read(), ndimage.grey_closing(mask, 2, mode="nearest"))
    assert p.reduce(reduction="sum") == p.read().sum()


def test_a_label_grows_into_background_only_and_as_far_as_the_middle_of_a_gap(engine):
    top = 2**64 - 1
    source = cp.open(np.uint64([0, 0, 1, top, 0, 0, 0, 2, 0, 0, 1, 0, 0, 0]), kind="label")
    result = cp.Pipeline(source, [ops.Dilate(5)], 3, engine=engine).read()
    assert result.tolist() == [1, 1, 1, top, top, 2, 2, 2, 2, 1, 1, 1, 1, 0]


def test_a_saturated_spot_is_one_maximum_at_the_borders_too(engine):
    spots = np.zeros((41, 41, 41))
    spots[::10, ::10, ::10] = 1e5
    data = np.minimum(ndimage.gaussian_filter(spots, 1.2, mode="constant"), 255).astype(np.uint8)
    assert (data == 255).sum() > 1000
    for chunks in (None, (10, 21, 33)):
        result = cp.Pipeline(data, [ops.LocalMaxima(5, 100)], chunks, engine=engine).read()
        assert result.sum() == 125
        np.testing.assert_array_equal(result, first_maxima(data, (5, 5, 5)) & (data > 100))


def test_nan_is_no_spot_and_hides_none(engine):
    data = np.float32([1, 2, 9, np.nan, np.nan, np.nan, 3, 1, 0, np.nan, 0, 0])
    result = cp.Pipeline(data, [ops.LocalMaxima(3)], 4, engine=engine).read()
    assert np.flatnonzero(result).tolist() == [2, 6]


def test_a_tie_in_a_box_goes_to_its_first_voxel(engine):
    data = noise((5, 9, 37)) // 30
    for size, chunks in [((3, 3, 3), (2, 4, 33)), ((2, 4, 5), 3), ((99, 2, 2), None)]:
        for padding in MODES:
            p = cp.Pipeline(data, [ops.LocalMaxima(size)], chunks, padding, engine=engine)
            np.testing.assert_array_equal(p.read(), first_maxima(data, size) & (data > 0))


@pytest.mark.parametrize("op", BOX_OPS)
def test_a_physical_size_of_one_voxel_is_refused(op):
    data = noise((4, 8, 8))
    source = cp.open([data, data[:, ::2, ::2]], voxel_size=(5, 2, 2), units="um")
    for size in ("3 um", (1, "1 um", "3.9 um")):
        with pytest.raises(cp.ChunkplanError, match="comes to one voxel, of 5 x 2 x 2 um"):
            cp.Pipeline(source, [op(size)])
    assert cp.Pipeline(source, [op("4 um")]).info(1).shape == (4, 4, 4)
    # The only axis that it spans has nothing to filter.
    with pytest.raises(cp.ChunkplanError, match="comes to one voxel, of 2 x 2 um"):
        cp.Pipeline(cp.open(data[:1], voxel_size=(1, 2, 2), units="um"), [op("3 um")])


@pytest.mark.parametrize("padding", MODES)
@pytest.mark.parametrize(
    ("op", "function"),
    [
        (ops.Mean, ndimage.uniform_filter),
        (ops.Median, ndimage.median_filter),
        (ops.Erode, ndimage.grey_erosion),
        (ops.Dilate, ndimage.grey_dilation),
        (ops.Open, ndimage.grey_opening),
        (ops.Close, ndimage.grey_closing),
    ],
)
def test_a_box_far_longer_than_an_axis_equals_scipy(engine, op, function, padding):
    data = noise((3, 4, 35))
    for size in [(40, 3, 2), (6, 9, 3), (7, 8, 2), (5, 2, 101)]:
        result = cp.Pipeline(data, [op(size)], (2, 3, 33), padding, engine=engine).read()
        expected = function(np.float64(data), size, mode=MODES[padding])
        np.testing.assert_allclose(result, expected, rtol=1e-6)


@pytest.mark.parametrize("op", BOX_OPS)
def test_a_halo_costs_no_more_than_the_volume_under_it(make_engine, op):
    data = noise((4, 6, 6))
    size = 39 if op is ops.Median else 10**6
    engine = make_engine()
    assert cp.Pipeline(data, [op(size)], engine=engine).read().shape == data.shape
    assert engine.stats().peak_bytes < 500 * data.nbytes
