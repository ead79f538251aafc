"""Invert and Cast go by the range that a chain came from."""

import re

import numpy as np
import pytest
from scipy import ndimage

import chunkplan as cp
from chunkplan import ops

BYTES = np.random.default_rng(0).integers(0, 256, (20, 30), np.uint8)
WORDS = BYTES.astype(np.uint16) * 16
FLOATS = BYTES / np.float32(255)
SMOOTH = ops.Gaussian(1)
UNIT = ops.Normalize(0, 4095)
SHIFT = ops.Warp(None, [[1, 0, 0.5], [0, 1, 0]])
MASK = BYTES > 99
OPAQUE = ops.wrap(np.sqrt, 0, dtype="float32")


@cp.kernel
def halved(x):
    return x / 2


def test_a_smoothed_byte_image_is_inverted_from_255(engine):
    chain = [SMOOTH, ops.Invert(), ops.Cast("uint8")]
    expected = 255 - ndimage.gaussian_filter(BYTES.astype(float), 1, mode="nearest")
    assert abs(cp.Pipeline(BYTES, chain, 16, engine=engine).read() - expected).max() < 0.501


def test_the_range_reaches_other_pipelines_and_every_level(make_engine):
    data, engine = np.tile(BYTES, (60, 1)), make_engine()
    smooth = cp.Pipeline(data, [SMOOTH], name="smooth", engine=engine)
    inverted = cp.Pipeline("dataset://smooth", [ops.Invert()], engine=engine)
    assert smooth.num_levels == 3
    for level in range(3):
        np.testing.assert_array_equal(inverted.read(level), 255 - smooth.read(level))

    class Pinned(ops.Gaussian):
        pinned_level = 0

    pooled = cp.Pipeline(data, [Pinned(1)], engine=engine)
    result = cp.Pipeline(pooled, [ops.Invert()]).read(2)
    np.testing.assert_allclose(result, 255 - pooled.read(2), atol=1e-4)


@pytest.mark.parametrize(
    ("data", "chain", "white"),
    [
        *(
            (BYTES, [SMOOTH, op], 255)
            for op in (
                *(ops.Mean(3), ops.Median(3), ops.UnsharpMask(1), ops.TopHat(3), ops.Open(3)),
                *(ops.Downsample(2), ops.Clip(10, 200), ops.Mask(BYTES), ops.Subtract(BYTES)),
            )
        ),
        (BYTES, [SHIFT], 255),
        (BYTES, [ops.Multiply(MASK)], 255),
        (MASK, [ops.Multiply(BYTES)], 255),
        (BYTES, [ops.Cast("float64")], 255),
        (BYTES, [ops.Scale(2)], 510),
        (BYTES, [ops.Scale(1 / 255)], 1),
        (BYTES, [ops.Gamma(2)], 255**2),
        (BYTES, [ops.Threshold(9), SMOOTH], 1),
        (BYTES, [ops.Threshold(9), ops.Scale(255)], 255),
        (BYTES, [ops.DifferenceOfGaussians(1), ops.Clip(-5, 20)], 15),
        (BYTES.astype("i1"), [SMOOTH], -1),
        (WORDS, [SMOOTH], 65535),
        (WORDS, [ops.Scale(1 / 4095)], 1),
        (WORDS, [ops.Invert(4095), SMOOTH], 4095),
        (WORDS, [UNIT, ops.GradientMagnitude(1)], 1),
        (WORDS, [OPAQUE, ops.Cast("uint8"), SHIFT], 255),
        (FLOATS, [SMOOTH], 1),
        (FLOATS, [OPAQUE, halved(), ops.Clip(0, 0.5)], 1),
        (FLOATS, [ops.Scale(1 / 255)], 1),
        (FLOATS, [ops.Scale(255)], 255),
    ],
)
def test_invert_mirrors_within_the_range_that_each_op_hands_on(make_engine, data, chain, white):
    # Unfused, the cases share most of their kernels.
    before = cp.Pipeline(data, chain, engine=make_engine(fuse=False))
    expected = white - before.read()
    np.testing.assert_array_equal(cp.Pipeline(before, [ops.Invert()]).read(), expected, strict=True)


@pytest.mark.parametrize(
    ("data", "op"),
    [
        *((BYTES, op) for op in (OPAQUE, halved(), ops.LaplacianOfGaussian(1), ops.Divide(BYTES))),
        (BYTES, ops.BlockMatch(BYTES, 8, 2)),
        (BYTES.astype("u4"), SMOOTH),
        (FLOATS, ops.Scale(3, -100)),
    ],
)
def test_invert_does_not_guess(data, op):
    with pytest.raises(cp.ChunkplanError, match=r"as in Invert\(4095\)"):
        cp.Pipeline(data, [op, ops.Invert()])
    assert cp.Pipeline(data, [op, ops.Invert(7)]).info().dtype == np.float32


@pytest.mark.parametrize(
    ("data", "chain", "fix"),
    [
        (WORDS, [UNIT], "Scale(255)"),
        (WORDS, [UNIT, SMOOTH, ops.Gamma(0.5), ops.Invert(), SHIFT], "Scale(255)"),
        (WORDS, [UNIT, ops.GradientMagnitude(1)], "Scale(255)"),
        (WORDS, [UNIT, ops.Multiply(MASK)], "Scale(255)"),
        (BYTES, [ops.Scale(1 / 255)], "Scale(255)"),
        (FLOATS, [ops.Clip(0, 1)], "Scale(255)"),
        (BYTES, [ops.Scale(-1)], "Normalize(-255, 0) and Scale(255)"),
        (WORDS, [ops.Invert()], "Scale(0.0038911)"),
        (WORDS, [ops.Scale(255 / 4095), ops.Invert()], "white as its maximum"),
        (WORDS, [ops.Invert(4095)], "Clip(0, 255)"),
        (WORDS, [UNIT, ops.Scale(65535)], "Clip(0, 255)"),
    ],
)
def test_a_cast_that_would_flatten_the_image_is_refused(data, chain, fix):
    with pytest.raises(cp.ChunkplanError, match=re.escape(fix)):
        cp.Pipeline(data, [*chain, ops.Cast("uint8")])


@pytest.mark.parametrize("chain", [[ops.Threshold(99)], [UNIT]], ids=["mask", "normalised"])
def test_a_product_with_a_normalised_image_is_not_flattened_either(chain):
    product = ops.Multiply(cp.Pipeline(WORDS, [UNIT]))
    with pytest.raises(cp.ChunkplanError, match=re.escape("Scale(255)")):
        cp.Pipeline(WORDS, [*chain, product, ops.Cast("uint8")])


@pytest.mark.parametrize(
    ("data", "chain"),
    [
        (WORDS, [UNIT, ops.Multiply(MASK), ops.Scale(255)]),
        (MASK, [ops.Multiply(MASK)]),
        (WORDS, [SMOOTH]),
        (WORDS, [UNIT, ops.Scale(255)]),
        (WORDS, [UNIT, ops.Scale(9999), ops.Clip(0, 255)]),
        (WORDS, [ops.Invert(), ops.TopHat(3)]),
        (BYTES, [ops.Subtract(BYTES), ops.Scale(-1)]),
        (BYTES, [ops.Threshold(9), SMOOTH]),
        (BYTES // 255, [ops.Invert(1)]),
        (FLOATS * 255, [SMOOTH]),
    ],
)
def test_a_cast_that_may_be_right_is_taken(data, chain):
    assert cp.Pipeline(data, [*chain, ops.Cast("uint8")]).info().dtype == np.uint8


def test_labels_are_narrowed_only_while_their_ids_fit(engine):
    labels = np.zeros((12, 40), np.int64)
    labels[2:5, 2:5], labels[6:9, 30:33] = 255, 256
    source, cast = cp.open(labels, kind="label"), ops.Cast("uint8")
    p = cp.Pipeline(source, [cast], 8, engine=engine)
    np.testing.assert_array_equal(p.read(0, np.s_[:, :16]), labels[:, :16])
    with pytest.raises(cp.ChunkplanError, match="uint8 cannot hold every label's ID"):
        p.read()
    kept = cp.Pipeline(source, [ops.Mask(labels < 256), cast, ops.Median((1, 3))], 8, engine=engine)
    np.testing.assert_array_equal(kept.read(), labels % 256)
