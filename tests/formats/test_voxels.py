"""Any region of any arrangement, and huge chunks in bounded memory."""

import h5py
import numpy as np
import pytest
import tifffile
from hypothesis import given
from hypothesis import strategies as st

import chunkplan as cp
from chunkplan._formats.raw import DataFile, RawVoxels
from chunkplan._formats.voxels import Picked, Stack, Voxels
from tests.support.allocations import traced
from tests.support.probes import WatchedArray
from tests.support.reference import noise

DATA = np.arange(3 * 7 * 9 * 2000, dtype=np.uint32).reshape(3, 7, 9, 2000)


def regions(shape):
    def axis(length):
        ends = st.lists(st.integers(0, length - 1), min_size=2, max_size=2).map(sorted)
        return st.builds(
            lambda e, step: slice(e[0], e[1] + 1, step), ends, st.sampled_from([None, 2, 5])
        )

    return st.lists(st.tuples(*map(axis, shape)), min_size=1, max_size=3)


class InChunks(Voxels):
    def __init__(self, data):
        self.data, self.shape, self.dtype, self.chunks = data, data.shape, data.dtype, (2, 4, 300)

    def read(self, regions, empty=np.empty):
        return self.gather(regions, lambda chunk: self.data[self.region_of(chunk)], empty)


@given(st.data())
def test_stacked_and_rearranged_chunks_are_read_as_numpy_slices(data):
    stack = Stack((3,), InChunks(DATA[0]), lambda index: InChunks(DATA[index]))
    picked = Picked(stack, (3, None, 0, 2), held={1: 4}, repeats={1: 5})
    expected = DATA[:, 4].transpose(2, 0, 1)[:, None].repeat(5, 1)
    wanted = data.draw(regions(expected.shape))
    for region, result in zip(wanted, picked.read(wanted), strict=True):
        np.testing.assert_array_equal(result, expected[region], strict=True)


def test_raw_voxels_are_read_as_numpy_slices(tmp_path):
    (tmp_path / "a").write_bytes(b"header" + DATA.astype(">u4").tobytes())
    raw = RawVoxels(DataFile(tmp_path / "a"), 6, DATA.shape, np.dtype(">u4"), "a")

    @given(regions(DATA.shape))
    def check(wanted):
        for region, result in zip(wanted, raw.read(wanted), strict=True):
            np.testing.assert_array_equal(result, DATA[region], strict=True)

    check()


def pan_and_zoom(path, box):
    with cp.Engine("cpu", "8MB") as engine:
        p = cp.Pipeline(path, engine=engine)
        return traced(lambda: (p.read(0, box), p.read(p.num_levels - 1)))


@pytest.mark.parametrize("suffix", ["tif", "h5"])
@pytest.mark.parametrize("is_compressed", [False, True])
def test_a_chunk_larger_than_the_budget_pans_and_zooms(tmp_path, alone, suffix, is_compressed):
    data, path = np.tile(noise((100, 6000)), (60, 1)), tmp_path / f"a.{suffix}"
    if suffix == "tif":
        tifffile.imwrite(
            path, data, rowsperstrip=6000, compression="zstd" if is_compressed else None
        )
    else:
        options = {"chunks": data.shape, "compression": "gzip", "compression_opts": 0}
        with h5py.File(path, "w") as file:
            file.create_dataset("a", data=data, **options if is_compressed else {})
    box = np.s_[2900:3100, 2900:3100]
    (near, far), peak = alone(pan_and_zoom, path, box)
    np.testing.assert_array_equal(near, data[box])
    np.testing.assert_array_equal(far, data[::16, ::16])
    # One at a time is decoded, and an uncompressed one never is.
    assert peak < 16e6 + 2 * data.nbytes * is_compressed


def test_the_parts_of_a_huge_chunk_share_one_call_and_are_charged_for_it(make_engine):
    data = np.zeros((6000, 6000), np.uint8)
    engine = make_engine(memory="200MB")
    p = cp.Pipeline(WatchedArray(data, data.shape), engine=engine)
    p.read()
    assert p.stats()["source"].batch_sizes == {2: 1}
    assert 3 * data.nbytes <= engine.stats().peak_bytes <= 200e6
