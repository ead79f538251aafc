import operator

import numpy as np
import pytest

import chunkplan as cp
from chunkplan import ops
from tests.support.probes import assert_reads_as_planned
from tests.support.reference import assert_close, gaussian, noise

A, B = noise((9, 20, 70)), noise((9, 20, 70), np.uint16, seed=1)
ARITHMETIC = {
    ops.Add: operator.add,
    ops.Subtract: operator.sub,
    ops.Multiply: operator.mul,
    ops.Divide: operator.truediv,
}


@pytest.mark.parametrize("op", ARITHMETIC)
def test_arithmetic_is_numpy_s_in_float32(engine, op):
    result = cp.Pipeline(A, [op(cp.open(B, chunks=7))], (4, 8, 33), engine=engine).read()
    with np.errstate(all="ignore"):
        np.testing.assert_array_equal(
            result, ARITHMETIC[op](np.float32(A), np.float32(B)), strict=True
        )


def test_unsigned_voxels_do_not_wrap_and_float64_stays(engine):
    low, high = (np.full(3, value, np.uint16) for value in (100, 300))
    assert cp.Pipeline(low, [ops.Subtract(high)], engine=engine).read().tolist() == [-200] * 3
    result = cp.Pipeline(low, [ops.Subtract(np.full(3, 1e-9))], engine=engine).read()
    assert result.tolist() == [100 - 1e-9] * 3


def test_a_mask_keeps_dtype_and_kind(engine):
    labels = cp.open(B.astype(np.uint64) + 2**60, kind="label")
    mask = cp.Pipeline(A, [ops.Threshold(60)], engine=engine)
    p = cp.Pipeline(labels, [ops.Mask(mask, fill=7)], engine=engine)
    assert p.info().kind == "label"
    np.testing.assert_array_equal(p.read(), np.where(A >= 60, B + np.uint64(2**60), 7), strict=True)
    nans = cp.Pipeline(np.float32(A), [ops.Mask(A > 60, np.nan)], engine=engine).read()
    np.testing.assert_array_equal(nans, np.where(A > 60, A, np.nan))
    with pytest.raises(cp.ChunkplanError, match="fill is -1, which uint8 cannot hold"):
        cp.Pipeline(A, [ops.Mask(mask, -1)], engine=engine)


@pytest.mark.parametrize(("padding", "mode"), [("edge", "nearest"), ("zero", "constant")])
def test_it_fuses_between_filters_and_no_bit_depends_on_that(make_engine, device, padding, mode):
    chain = [ops.Gaussian(1), ops.Subtract(B), ops.Mask(A > 9), ops.Gaussian(0.7), ops.Add(A)]
    whole = cp.Pipeline(A, chain, padding=padding, engine=make_engine(device))
    assert [group.ops for group in whole.explain().groups] == [
        ("gaussian", "subtract", "mask"),
        ("gaussian", "add"),
    ]
    masked = (gaussian(A, 1, mode=mode) - B) * (A > 9)
    assert_close(whole.read(), gaussian(masked, 0.7, mode=mode) + A)
    apart = cp.Pipeline(A, chain, (2, 7, 30), padding, engine=make_engine(device, fuse=False))
    np.testing.assert_array_equal(apart.read(), whole.read())
    assert whole.reduce(0, np.s_[1:5], "max") == apart.read()[1:5].max()


def test_a_reduction_and_a_coarser_grid_take_further_inputs_too(engine):
    half = cp.Pipeline(B, [ops.Downsample(2)], engine=engine)
    p = cp.Pipeline(A, [ops.Downsample(2), ops.Subtract(half)], engine=engine)
    total = p.reduce()
    assert [*p.stats()][-1] == "downsample+subtract"
    own = cp.Pipeline(A, [ops.Downsample(2)], engine=engine)
    np.testing.assert_array_equal(p.read(), own.read() - half.read())
    assert total == p.read().sum(dtype=float)


def test_the_plan_covers_every_branch_and_counts_a_shared_chunk_once(engine):
    source = cp.open(A, chunks=5)
    smooth = cp.Pipeline(source, [ops.Gaussian(0.5)], engine=engine)
    wide = cp.Pipeline(smooth, [ops.Mean(3)], 6, engine=engine)
    p = cp.Pipeline(wide, [ops.Subtract(smooth), ops.Divide(cp.open(B + 1)), ops.Add(source)])
    box = np.s_[4:5, :9, 30:41]
    names = [stage.name for stage in p.plan(0, box).stages]
    assert names == ["source", "gaussian", "mean", "source (2)", "subtract+divide+add"]
    result = assert_reads_as_planned(p, 0, box)
    np.testing.assert_array_equal(result, ((wide.read() - smooth.read()) / (B + 1) + A)[box])


def test_many_diamonds_are_planned_at_once(engine):
    p = cp.Pipeline(np.ones((4, 4), np.float32), engine=engine)
    for _ in range(40):
        p = cp.Pipeline(cp.Pipeline(p, [ops.Scale(3)]), [ops.Subtract(p)])
    assert len(p.plan().stages) == 81
    assert (p.read() == 2.0**40).all()


@pytest.mark.parametrize(
    ("other", "text"),
    [
        (cp.open(B[:, :, 1:]), r"zyx \(9, 20, 69\)"),
        (cp.open(B[0]), r"yx \(20, 70\)"),
        (cp.open(B, axes="zxy"), "zxy"),
        (cp.open(B, voxel_size=(2, 1, 1)), r"voxel_size \(2, 1, 1\)"),
        (cp.open(np.stack([B, B])), "czyx"),
    ],
)
def test_grids_that_do_not_match_are_an_error_that_gives_both(other, text):
    with pytest.raises(
        cp.ChunkplanError, match=rf"input is zyx \(9, 20, 70\).*add's other .*{text}"
    ):
        cp.Pipeline(A, [ops.Add(other)])


def test_the_same_grid_in_other_units_matches():
    own = cp.open(A, voxel_size=0.5, units="um")
    cp.Pipeline(own, [ops.Add(cp.open(B, voxel_size=500, units="nm"))])
    with pytest.raises(cp.ChunkplanError, match="do not match"):
        cp.Pipeline(own, [ops.Add(cp.open(B, voxel_size=0.5, units="nm"))])


@pytest.mark.parametrize(
    ("other", "cause"),
    [(3, "use Scale"), (None, "choose an image"), ("absent.tif", "add's other: cannot open")],
)
def test_what_is_no_image_is_refused(other, cause):
    with pytest.raises(cp.ChunkplanError, match=cause):
        cp.Pipeline(A, [ops.Add(other)])


@pytest.mark.parametrize("axes", ["czyx", "zyxc", "tzyx"])
def test_an_input_with_no_channels_or_times_is_repeated(engine, axes):
    at = 0 if axes[-1] == "x" else -1
    data = np.stack([A, A // 2, A // 3], at)
    p = cp.Pipeline(cp.open(data, axes), [ops.Subtract(B)], 8, engine=engine)
    np.testing.assert_array_equal(p.read(), np.float32(data) - np.expand_dims(B, at))


def test_pyramids_that_differ_are_put_on_the_first_one_s_levels(engine):
    rows, columns = np.indices((4, 41, 51), np.float32)[1:]
    data = 100 * rows + columns
    own = cp.open([0 * data, 0 * data[:, 1::2, 1::2], 0 * data[:, 1::4, 1::4]])
    other = cp.open([data, data[::2, ::4, ::4]])
    p = cp.Pipeline(own, [ops.Add(other)], 7, engine=engine)
    np.testing.assert_array_equal(p.read(1), data[:, 1::2, 1::2])
    np.testing.assert_array_equal(p.read(2), data[:, 2::4, 2::4])


class Weighted(cp.Op):
    halo = 1

    weights: cp.Pipeline
    offset: cp.Pipeline | None = None

    def apply(self, block, weights, offset):
        return (
            np.roll(block, 1, -1) // 2
            + np.roll(weights, -1, -1) // 2
            + (0 if offset is None else offset)
        )


@pytest.mark.parametrize("settings", [{}, {"batch": 4}])
def test_an_op_of_one_s_own_gets_a_block_for_each_field_that_apply_names(engine, settings):
    weights = cp.Pipeline(A[::-1], engine=engine)
    op = type("Own", (Weighted,), settings | {"__module__": __name__})(weights)
    p = cp.Pipeline(A, [op, ops.Dilate(3)], 8, engine=engine)
    padded, other = (np.pad(each, 1, "edge")[1:-1, 1:-1] for each in (A, A[::-1]))
    summed = padded[..., :-2] // 2 + other[..., 2:] // 2
    expected = cp.Pipeline(summed, [ops.Dilate(3)], engine=engine).read()
    np.testing.assert_array_equal(assert_reads_as_planned(p), expected)
    again = cp.Pipeline(
        A, [type(op)(cp.Pipeline(weights.source, engine=engine)), ops.Dilate(3)], 8, engine=engine
    )
    assert not again.plan().stages[-1].compute
