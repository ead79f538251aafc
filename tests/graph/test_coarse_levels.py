"""A coarse level of a result is a picture of the result at full resolution."""

import numpy as np
import pytest
from scipy import ndimage

import chunkplan as cp
from chunkplan import ops
from tests.support.probes import Gate, assert_reads_as_planned, maximum, probe
from tests.support.reference import assert_close, gaussian, noise

SIDE = 1024
LOOKS_RIGHT = False


def means(data, factor):
    boxes = data.reshape([n for side in data.shape for n in (side // factor, factor)])
    return boxes.mean(tuple(range(1, boxes.ndim, 2)))


def averaged(data, count):
    return cp.open([means(data, 2**level).astype(data.dtype) for level in range(count)])


@pytest.fixture(scope="module")
def blobs():
    random = np.random.default_rng(0)
    spots = ndimage.gaussian_filter((random.random((SIDE, SIDE)) < 0.004).astype(float), 1.5)
    return (20 + 2500 * spots + random.normal(0, 3, spots.shape)).astype(np.float32)


MASKS = {
    "laplacian": [ops.LaplacianOfGaussian(2), ops.Scale(-1), ops.Threshold(2)],
    "wide laplacian": [ops.LaplacianOfGaussian(8), ops.Scale(-1), ops.Threshold(0.1)],
    "top hat": [ops.TopHat(5), ops.Threshold(25)],
    "difference": [ops.DifferenceOfGaussians(2), ops.Threshold(8)],
    "gaussian": [ops.Gaussian(2), ops.Threshold(60)],
    "wide gaussian": [ops.Gaussian(8), ops.Threshold(40)],
    "threshold": [ops.Threshold(120)],
    "edges": [ops.GradientMagnitude(4), ops.Threshold(3)],
    "spots": [ops.Gaussian(2), ops.LocalMaxima(5, 40)],
    "dilated": [ops.Threshold(150), ops.Dilate(5)],
    "clipped": [ops.Clip(150), ops.Gaussian(8), ops.Threshold(153)],
    "wrapped": [ops.wrap(lambda block: block > 120, 0, dtype=np.uint8, kind="mask")],
}


@pytest.mark.parametrize("chain", MASKS.values(), ids=MASKS)
def test_a_mask_keeps_its_share_at_every_level(make_engine, blobs, chain):
    p = cp.Pipeline(averaged(blobs, 6), chain, engine=make_engine())
    share = p.read().mean()
    assert 0.002 < share < 0.3
    # Fewer voxels than these cannot show such a share.
    levels = [level for level in range(1, 6) if share * (SIDE >> level) ** 2 > 30]
    assert len(levels) >= 3
    for level in levels:
        assert share / 1.5 < p.read(level).mean() < share * 1.5, level
        assert p.reduce(level, reduction="mean") == p.read(level).mean()


@pytest.mark.parametrize(
    ("chain", "coarsest"),
    [
        ([ops.Gaussian(1)], 3),
        ([ops.Mean(3), ops.Median(3), ops.Normalize(0, 9), ops.Gamma(2), ops.Invert(1)], 3),
        ([ops.Downsample(2), ops.UnsharpMask(1), ops.Scale(2), ops.Cast("float64")], 3),
        ([ops.Gaussian(4), ops.Threshold(1)], 1),
        ([ops.Gaussian(8), ops.Scale(2), ops.Threshold(1), ops.Gaussian(1)], 2),
        ([ops.Gaussian((1, 16)), ops.Threshold(1)], 0),
        ([ops.Gamma(2), ops.Gaussian(16), ops.Threshold(1)], 0),
        ([ops.LaplacianOfGaussian(8)], 2),
        ([ops.DifferenceOfGaussians(4, 32)], 1),
        ([ops.Normalize(0, 9, clip=True)], 0),
        ([ops.Threshold(1), ops.Gaussian(16)], 0),
        ([maximum(1)], 0),
        ([maximum(1, any_level=True)], 3),
    ],
)
def test_an_op_runs_at_the_coarsest_level_that_it_resolves(make_engine, chain, coarsest):
    source = averaged(noise((64, 64), np.float32), 4)
    plan = cp.Pipeline(source, chain, engine=make_engine()).plan(3)
    assert plan.read_bytes == 4 * (64 >> coarsest) ** 2


def test_an_image_is_averaged_and_a_mask_is_sampled_near_each_voxel_s_centre(engine, tmp_path):
    data = noise((16, 32, 32), np.float32)
    stored = cp.export(cp.Pipeline(data, engine=engine), tmp_path / "data.ome.zarr", levels=4)
    source = cp.open(stored)
    assert [source.info(level).offset[0] for level in range(4)] == [0, 0.5, 1.5, 3.5]
    image = cp.Pipeline(source, [ops.TopHat(3)], engine=engine)
    mask = cp.Pipeline(source, [ops.Threshold(100)], engine=engine)
    top_hat = ndimage.white_tophat(data, 3, mode="nearest")
    for level in (3, 2, 1):
        factor = 2**level
        assert_close(assert_reads_as_planned(image, level), means(top_hat, factor))
        near = (slice([0, 0, 2, 2][level], None, factor),) * 3
        np.testing.assert_array_equal(mask.read(level), data[near] >= 100)


def test_a_plane_of_a_mask_is_made_from_one_plane(make_engine):
    p = cp.Pipeline("synthetic://cells", [ops.Threshold(120)], engine=make_engine())
    threshold = p.plan(6, 20).stages[1]
    assert (threshold.name, threshold.compute_bytes) == ("threshold", 16384**2)


def test_a_flat_file_s_levels_are_samples_and_so_need_no_more_of_a_pointwise_op(make_engine):
    data, gate, engine = noise((2100, 600), np.float32), Gate(), make_engine()
    p = cp.Pipeline(data, [probe(gate), ops.Threshold(100)], engine=engine)
    np.testing.assert_array_equal(p.read(2), data[::4, ::4] + 1 >= 100)
    assert sum(box.size for call in gate.calls for box in call) == data[::4, ::4].size
    # Samples have all of the noise, which the filter would have averaged away.
    p = cp.Pipeline(data, [ops.Gaussian(8), ops.Threshold(100)], engine=engine)
    np.testing.assert_array_equal(p.read(2), p.read()[::4, ::4])
    p = cp.Pipeline(data, [ops.Erode(3)], engine=engine)
    assert_close(p.read(2), means(p.read(), 4))
    assert p.info(2).offset == (1.5, 1.5)


def test_a_kernel_that_comes_to_read_neighbours_leaves_the_coarse_levels(make_engine, monkeypatch):
    @cp.kernel
    def shifted(x):
        if LOOKS_RIGHT:
            return x[0, 1] + 1
        return x + 1

    data = noise((2048, 16), np.float32)
    p = cp.Pipeline(data, [shifted()], engine=make_engine())
    np.testing.assert_array_equal(p.read(1), data[::2, ::2] + 1)
    monkeypatch.setitem(globals(), "LOOKS_RIGHT", True)
    assert_close(p.read(1), means(p.read(), 2))


@pytest.mark.parametrize("shapes", [[(45, 50), (22, 25), (11, 12)], [(45, 60), (30, 40), (20, 27)]])
@pytest.mark.parametrize("last", [ops.Scale(), ops.Threshold(20)], ids=["image", "mask"])
def test_levels_keep_the_source_s_shapes_however_those_were_rounded(make_engine, shapes, last):
    rows = np.arange(45, dtype=np.float32)[:, None] * np.ones(shapes[0][1], np.float32)
    source = cp.open([rows, *(np.zeros(shape, np.float32) for shape in shapes[1:])])
    p = cp.Pipeline(source, [ops.Clip(0), last], engine=make_engine())
    for level, shape in enumerate(shapes):
        info = p.info(level)
        centres = np.broadcast_to(
            info.offset[0] + info.voxel_size[0] * np.arange(shape[0])[:, None], shape
        )
        if isinstance(last, ops.Scale):
            np.testing.assert_allclose(p.read(level), centres, atol=0.6 * info.voxel_size[0])
        else:
            is_clear = abs(centres - 19.5) > 0.6 * info.voxel_size[0]
            np.testing.assert_array_equal(p.read(level)[is_clear], centres[is_clear] > 19.5)


def test_no_bit_depends_on_how_the_ops_are_cut_or_on_the_budget(make_engine):
    source = averaged(noise((8, 64, 64), np.float32), 4)
    chain = [ops.Gaussian(1), ops.Threshold(100), ops.Gaussian(4), ops.Scale(3)]
    expected = cp.Pipeline(source, chain, engine=make_engine()).read(3)
    p = cp.Pipeline(source, engine=make_engine(memory=400_000))
    for op in chain:
        p = cp.Pipeline(p, [op], 16)
    np.testing.assert_array_equal(p.read(3), expected)


def test_a_further_input_is_pooled_on_its_own(make_engine):
    data = noise((64, 64), np.float32)
    source, engine = averaged(data, 3), make_engine()
    background = cp.Pipeline(source, [ops.Open(5)], engine=engine)
    rest = data - ndimage.grey_opening(data, 5, mode="nearest")
    p = cp.Pipeline(source, [ops.Subtract(background)], engine=engine)
    assert_close(p.read(2), means(rest, 4))
    p = cp.Pipeline(p, [ops.Gaussian(8), ops.Gamma(1)])
    assert_close(p.read(2), gaussian(means(rest, 4), 2))


def test_an_export_of_a_level_is_that_level(make_engine, blobs, tmp_path):
    p = cp.Pipeline(averaged(blobs, 4), MASKS["laplacian"], engine=make_engine())
    exported = cp.Pipeline(cp.export(p, tmp_path / "mask.ome.zarr", level=3))
    np.testing.assert_array_equal(exported.read(), p.read()[::8, ::8])
    assert exported.info().voxel_size == p.info(3).voxel_size
