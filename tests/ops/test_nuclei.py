"""The demo's network."""

import numpy as np
import pytest
from scipy import ndimage, signal, special

import chunkplan as cp
from chunkplan import ops
from chunkplan.ops._nuclei import WEIGHTS_FILE, FindNuclei

# Not a whole number of blocks, nor of patches.
SMALL = "synthetic://cells?shape=2,150,203"


def reference(plane, sensitivity=0):
    """Of a whole plane of level 0, in integers."""
    height, width = plane.shape
    padded = np.pad(plane.astype(int), [(12, 12 + -side % 4) for side in plane.shape], "edge")
    channels = np.array([padded[y::4, x::4] for y, x in np.ndindex(4, 4)])
    with np.load(WEIGHTS_FILE) as stored:
        for kernel, bias in zip(stored["kernels"][0], stored["biases"][0], strict=True):
            taps = kernel.transpose(3, 2, 0, 1).astype(int)
            sums = [signal.correlate(channels, each, "valid", "direct")[0] for each in taps]
            channels = np.clip(np.array(sums) // 64 + bias[:, None, None], 0, 255)
    result = np.empty_like(padded[12:-12, 12:-12])
    for channel, (y, x) in zip(channels, np.ndindex(4, 4), strict=True):
        result[y::4, x::4] = channel
    return np.rint(255 * special.expit((result[:height, :width] - 127.5) / 16 + sensitivity))


@pytest.fixture(params=["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def engine(request, make_engine):
    """The stand-in for CuPy multiplies no matrices."""
    if request.param == "cuda":
        request.getfixturevalue("real_gpu")
    return make_engine(request.param, workers=2)


@pytest.mark.parametrize(("max_batch", "sensitivity"), [(1, 0), (5, 0), (64, 1.5)])
def test_any_batch_gives_the_bits_of_the_whole_plane(engine, max_batch, sensitivity):
    planes = cp.Pipeline(SMALL, engine=engine).read()
    p = cp.Pipeline(SMALL, [FindNuclei(sensitivity, max_batch)], engine=engine)
    np.testing.assert_array_equal(p.read(), [reference(each, sensitivity) for each in planes])
    stats = p.stats()["find_nuclei"]
    assert (max(stats.batch_sizes), stats.device) == (min(max_batch, 24), engine.device)


def test_it_passes_verify_and_a_box_of_the_terabyte_exports(engine, tmp_path):
    p = cp.Pipeline("synthetic://cells", [ops.Gaussian(1), FindNuclei()], engine=engine)
    box = np.s_[2047:2049, 8200:8330, 8210:8350]
    assert cp.verify(p, box=box).ok
    # A GPU server need not have zarr.
    stores = pytest.importorskip("tests.export.stores")
    stores.assert_holds(cp.export(p, tmp_path / "out.zarr", box=box, levels=1), [p.read(0, box)])


@pytest.mark.parametrize("level", range(4))
def test_it_finds_the_bright_objects_of_a_volume_that_it_never_saw(engine, level):
    source, step = cp.open("synthetic://cells"), 2**level
    finest = cp.Pipeline(source, engine=engine).read(0, np.s_[2048, :512, :512]).squeeze()
    bright = (ndimage.median_filter(finest, 3) > 55)[::step, ::step]
    p = cp.Pipeline(source, [ops.Gaussian(1), FindNuclei()], engine=engine)
    found = p.read(level, np.s_[2048 // step, : 512 // step, : 512 // step]).squeeze() > 127
    assert (found & bright).sum() > 0.9 * (found | bright).sum()


def test_where_nuclei_are_smaller_than_a_voxel_it_gives_their_share(engine):
    source = cp.open("synthetic://cells")
    p = cp.Pipeline(source, [FindNuclei()], engine=engine)
    finest = cp.Pipeline(source, engine=engine).read(0, np.s_[2048, 2048:3072, :2048]) > 55
    shares = finest.reshape(1024, 2, -1).mean(axis=(0, 2))
    assert shares[1] > 2 * shares[0]
    for level in (4, 6):
        side = 1024 >> level
        coarse = p.read(level, np.s_[2 * side, 2 * side : 3 * side, : 2 * side]) / 255
        assert coarse.reshape(side, 2, -1).mean(axis=(0, 2)) == pytest.approx(shares, rel=0.1)
