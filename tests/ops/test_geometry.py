import numpy as np
import pytest
from scipy import stats

import chunkplan as cp
from chunkplan import ops
from tests.support.probes import Gate, maximum, maximum_reference, probe, virtual
from tests.support.reference import assert_close, gaussian, noise


def boxes(data, factors, mode="edge"):
    """Each box's voxels, along a last axis."""
    padded = np.pad(data, [(0, -n % f) for n, f in zip(data.shape, factors, strict=True)], mode)
    windows = np.lib.stride_tricks.sliding_window_view(padded, factors)
    windows = windows[tuple(slice(None, None, factor) for factor in factors)]
    return windows.reshape(*windows.shape[: data.ndim], -1)


@pytest.mark.parametrize("dtype", ["uint8", "float64"])
def test_downsampling_an_image_takes_means(engine, dtype):
    for shape, axes, factor, factors, chunks, padding in [
        ((7, 20, 75), "zyx", 2, (2, 2, 2), None, "edge"),
        ((7, 20, 23), "zyx", (3, 2, 5), (3, 2, 5), (1, 4, 1), "zero"),
        ((200,), "x", 3, (3,), 40, "edge"),
        ((9, 11, 3), "yxc", 2, (2, 2, 1), None, "edge"),
        ((2, 1, 8, 9), "czyx", 4, (1, 1, 4, 4), None, "zero"),
        ((4, 5), "yx", 1, (1, 1), None, "edge"),
    ]:
        data = noise(shape, dtype)
        p = cp.Pipeline(
            cp.open(data, axes), [ops.Downsample(factor)], chunks, padding, engine=engine
        )
        expected = boxes(data, factors, {"zero": "constant"}.get(padding, padding)).mean(-1)
        assert_close(p.read(), expected)
        assert p.read().dtype == (np.float64 if dtype == "float64" else np.float32)


@pytest.mark.parametrize("dtype", ["uint8", "uint64"])
def test_downsampling_labels_takes_the_commonest_and_then_the_least(engine, dtype):
    small = noise((5, 9, 70)) // 40
    data = (small.astype(dtype) + np.iinfo(dtype).max // 2).astype(dtype)
    for factors in [(2, 2, 2), (3, 4, 2)]:
        p = cp.Pipeline(cp.open(data, kind="label"), [ops.Downsample(factors)], engine=engine)
        expected = stats.mode(boxes(small, factors), -1).mode.astype(dtype) + data.min()
        np.testing.assert_array_equal(p.read(), expected, strict=True)
        assert p.info().kind == "label"


def test_downsampling_keeps_the_volume_in_place_at_every_level():
    data = noise((6, 40, 40))
    source = cp.open([data, data[:, ::2, ::2]], voxel_size=(2, 0.35, 0.35), units="um")
    for op in (ops.Downsample(2, per_plane=True), ops.Downsample("0.75 um")):
        p = cp.Pipeline(source, [op])
        assert (p.info(0).shape, p.info(1).shape) == ((6, 20, 20), (6, 10, 10))
        assert p.info(0).voxel_size == (2, 0.7, 0.7)
        assert p.info(0).offset == (0, 0.175, 0.175)
        assert p.info(1).voxel_size == (2, 1.4, 1.4)


def test_ops_on_both_sides_of_a_downsample_see_their_own_grids(engine):
    data = noise((45, 50))
    source = cp.open([data, data[::2, ::2]])
    chain = [ops.Gaussian(1), ops.Downsample(3), ops.Gaussian(2), maximum(1, any_level=True)]
    for level, voxels in enumerate([data, data[::2, ::2]]):
        scale = source.info(0).voxel_size / np.array(source.info(level).voxel_size)
        small = boxes(gaussian(voxels, scale), (3, 3)).mean(-1)
        result = cp.Pipeline(source, chain, 4, engine=engine).read(level)
        assert_close(result, maximum_reference(gaussian(small, 2 * scale), 1))


def test_a_read_computes_exactly_the_plan_across_changes_of_grid(make_engine):
    source = cp.open(noise((3, 8, 64, 64)), chunks=(1, 4, 16, 16))
    chain = [probe(Gate(), batch=2), ops.SelectChannel(1), ops.Mean(3), ops.Downsample(4)]
    p, box = cp.Pipeline(source, chain, 4, engine=make_engine()), np.s_[:1, 4:8, 9:]
    planned = {stage.name: len(stage.compute) for stage in p.plan(0, box).stages}
    assert {index[0] for index in p.plan(0, box).stages[0].asked} == {1}
    p.read(0, box)
    assert {name: stats.blocks for name, stats in p.stats().items()} == planned


def test_a_large_downsample_streams_within_the_budget(make_engine):
    data, engine = noise((2, 64, 256, 256)), make_engine(memory="2MB")
    p = cp.Pipeline(
        cp.open(data, chunks=32), [ops.SelectChannel(1), ops.Downsample(8)], engine=engine
    )
    assert_close(p.read(), boxes(data[1], (8, 8, 8)).mean(-1))
    assert engine.stats().peak_bytes <= 2e6


def test_planning_a_downsample_costs_nothing_per_chunk():
    p = cp.Pipeline(virtual((10**5,) * 3, (64,) * 3), [ops.Downsample(4)])
    assert len(p.plan().stages[0].asked) == 1563**3


@pytest.mark.parametrize("axes", ["czyx", "zcyx", "zyxc"])
def test_selecting_a_channel_drops_its_axis(engine, axes):
    data = noise((3, 4, 5, 6))
    source, expected = cp.open(data, axes, units="um"), data.take(2, axes.index("c"))
    p = cp.Pipeline(source, [ops.SelectChannel(2)], (2, 2, 2, 2), engine=engine)
    np.testing.assert_array_equal(p.read(), expected, strict=True)
    assert p.info().axes == tuple("zyx")
    p = cp.Pipeline(source, [ops.SelectChannel(2), ops.Gaussian("1 um")], engine=engine)
    assert_close(p.read(), gaussian(expected, 1))


def test_a_channel_that_is_not_there_is_named():
    with pytest.raises(cp.ChunkplanError, match="no channel 2; they are 0 to 1"):
        cp.Pipeline(noise((2, 3, 3, 3)), [ops.SelectChannel(2)])
    with pytest.raises(cp.ChunkplanError, match="the axes are zyx"):
        cp.Pipeline(noise((3, 3, 3)), [ops.SelectChannel(0)])


def test_a_filter_after_a_downsample_pools_each_voxel_once(make_engine):
    source, engine = cp.open(noise((128,) * 3), chunks=32), make_engine(memory="4MB")
    p = cp.Pipeline(source, [ops.Downsample(8), ops.Scale(2), ops.Gaussian(4)], engine=engine)
    p.read()
    assert list(p.stats()) == ["source", "downsample+scale", "gaussian"]
    assert p.stats()["source"].blocks == 64
    assert cp.Pipeline("synthetic://cells", [ops.Downsample(16), ops.Gaussian(20)]).plan(0, 9)


def test_a_large_factor_keeps_to_the_budget(make_engine):
    engine = make_engine(memory="4MB")
    p = cp.Pipeline(virtual((256,) * 3, (64,) * 3), [ops.Downsample(64)], engine=engine)
    assert (p.read() == 7).all()
    assert engine.stats().peak_bytes <= 4e6


def test_the_mode_of_large_boxes_of_many_labels(make_engine):
    data = noise((16, 16, 16)).repeat(4, 0).repeat(4, 1).repeat(4, 2)
    p = cp.Pipeline(cp.open(data, kind="label"), [ops.Downsample(32)], engine=make_engine())
    np.testing.assert_array_equal(p.read(), stats.mode(boxes(data, (32,) * 3), -1).mode)
