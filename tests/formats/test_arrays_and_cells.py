import dask.array as da
import numpy as np
import pytest
import tensorstore
import zarr
from scipy import ndimage

import chunkplan as cp
from tests.support.probes import WatchedArray
from tests.support.reference import noise

DATA = noise((6, 20, 30), np.uint16)


@pytest.mark.parametrize(
    "wrap",
    [
        lambda a: a.astype(">u2"),
        np.asfortranarray,
        lambda a: a[::-1].copy()[::-1],
        lambda a: da.from_array(a, (2, 7, 30)),
        lambda a: zarr.create_array({}, data=a, chunks=(2, 7, 30)),
        tensorstore.array,
        lambda a: tensorstore.array(np.pad(a, 2))[2:8, 2:22, 2:32],
    ],
)
def test_any_array_like_is_a_source(engine, wrap):
    np.testing.assert_array_equal(cp.Pipeline(wrap(DATA), engine=engine).read(), DATA, strict=True)


def test_opening_reads_nothing_and_keeps_the_storage_chunks():
    array = WatchedArray(DATA, (2, 7, 30))
    assert (cp.open(array).info().chunks, array.gate.calls) == ((2, 7, 30), [])
    assert cp.open(da.from_array(DATA, (2, 7, 30))).info().chunks == (2, 7, 30)


@pytest.mark.parametrize("axes", ["x", "yx", "zyx", "czyx", "tczyx"])
def test_unnamed_axes_end_in_zyx(axes):
    assert cp.open(np.zeros((2,) * len(axes))).info().axes == tuple(axes)


def test_levels_rounded_either_way_have_whole_factors():
    source = cp.open([np.zeros(shape) for shape in [(27, 226, 99), (13, 113, 33), (6, 57, 11)]])
    assert [source.info(i).voxel_size for i in (1, 2)] == [(2, 2, 3), (4, 4, 9)]


def test_an_array_that_changed_is_fresh_once_reopened(engine):
    data = DATA.copy()
    cp.Pipeline(data, engine=engine).read()
    data[3, 4, 5] = 999
    np.testing.assert_array_equal(cp.Pipeline(data, engine=engine).read(), data)


@pytest.mark.parametrize(
    ("target", "options", "cause"),
    [
        (42, {}, "cannot open a int"),
        ([], {}, "at least one level"),
        (np.zeros((0, 3)), {}, "no voxels"),
        (np.zeros((1,) * 6), {}, "1 to 5 axes"),
        (np.array(["a"]), {}, "must be numbers"),
        ([DATA, DATA[0]], {}, "same axes"),
        ([DATA, DATA[::2].astype(float)], {}, "one dtype"),
        (DATA, {"axes": "yx"}, "does not fit the shape"),
        (DATA, {"axes": "zyy"}, "distinct letters"),
        (DATA, {"voxel_size": (1, 0, 1)}, "voxel_size must be positive"),
        (DATA, {"voxel_size": (1, 1)}, "voxel_size has 2 values"),
        (DATA, {"chunks": 0}, "chunks"),
        (DATA, {"kind": "photo"}, "kind must be"),
        (DATA / 2, {"kind": "label"}, "integer dtype"),
        ("ftp://localhost/a", {}, "ftp:// is not supported"),
        (da.ones(5)[da.ones(5) > 0], {}, "known shape"),
        ("synthetic://[cells", {}, "cannot open"),
        ("synthetic://blobs", {}, "synthetic://cells"),
        ("synthetic://cells?size=3", {}, "not 'size'"),
        ("synthetic://cells?shape=a,b", {}, "whole numbers"),
        ("synthetic://cells?shape=0,5,5", {}, "shape must be"),
    ],
)
def test_a_bad_source_names_its_cause(target, options, cause):
    with pytest.raises(cp.ChunkplanError, match=cause):
        cp.open(target, **options)


def test_cells_is_a_terabyte_pyramid():
    source = cp.open("synthetic://cells")
    assert np.prod(source.info().shape) > 10**12
    assert source.info(source.num_levels - 1).shape == (64, 256, 256)


@pytest.mark.parametrize("level", [0, 2, 5])
def test_cells_agree_wherever_chunks_are_cut(engine, level):
    box = np.s_[30:50, 100:400, 50:300]
    a, b = (
        cp.Pipeline(cp.open("synthetic://cells", chunks=chunks), engine=engine).read(level, box)
        for chunks in (None, (7, 33, 45))
    )
    np.testing.assert_array_equal(a, b)


def test_cells_are_separate_nuclei_that_levels_agree_on(engine):
    p = cp.Pipeline("synthetic://cells?shape=64,1024,1024", engine=engine)
    fine, coarse = p.read(0, 32)[0], p.read(1, 16)[0]
    labels, count = ndimage.label(ndimage.gaussian_filter(fine, 1) > 80)
    assert count > 200
    assert 100 < np.median(np.bincount(labels.ravel())[1:]) < 600
    assert np.corrcoef(fine[::2, ::2].ravel(), coarse.ravel())[0, 1] > 0.95
    other = cp.Pipeline("synthetic://cells?shape=64,1024,1024&seed=1", engine=engine).read(0, 32)
    assert np.corrcoef(fine.ravel(), other.ravel())[0, 1] < 0.3


@pytest.mark.parametrize(
    ("shape", "options", "axes"),
    [
        ((512, 512, 3), {}, "yxc"),
        ((2, 31, 31, 4), {}, "zyxc"),
        ((30, 512, 3), {}, "zyx"),
        ((512, 512, 3), {"axes": "zyx"}, "zyx"),
        ((512, 512, 3), {"kind": "label"}, "zyx"),
    ],
)
def test_an_array_is_rgb_where_napari_takes_it_for_that(shape, options, axes):
    source = cp.open(np.zeros(shape, np.uint8), **options)
    assert source.info().axes == tuple(axes)
    assert [each.name for each in source.channels[:3]] == ["red", "green", "blue"] * ("c" in axes)


@pytest.mark.parametrize(
    ("shape", "axes"), [((9, 8), "zyx"), ((3, 9, 8), "czyx"), ((32, 32, 3), "zyxc")]
)
def test_arrays_of_one_shape_are_a_stack(engine, shape, axes):
    data = noise((5, *shape))
    parts = [each.copy() for each in data]
    p = cp.Pipeline(parts, engine=engine)
    assert p.info().axes == tuple(axes)
    np.testing.assert_array_equal(p.read(0, np.s_[1:4, 2:3]), data[1:4, 2:3], strict=True)
    parts[2][:] = data[2] = 9
    np.testing.assert_array_equal(p.read(), data)


def test_a_pyramid_whose_last_axis_shrinks_is_not_rgb():
    volume = np.zeros((40, 40, 4), np.uint8)
    assert cp.open([volume, volume[::2, ::2, ::2]]).info().axes == tuple("zyx")
