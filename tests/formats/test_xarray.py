import dask.array as da
import numpy as np
import pytest
import xarray as xr

import chunkplan as cp
from tests.support.reference import noise

DATA = noise((3, 8, 10, 2), np.uint16)


def labelled(data=DATA, step=0.5):
    coordinates = {
        "time": np.datetime64("2020-01-01") + np.arange(3) * np.timedelta64(90, "s"),
        "y": ("y", 10 + step * np.arange(data.shape[1]), {"units": "um"}),
        "X": ("X", (0.1 * step * np.arange(data.shape[2])).astype("f4"), {"units": "um"}),
        "channel": ["DAPI", "GFP"],
    }
    return xr.DataArray(data, coordinates, list(coordinates), name="embryo")


@pytest.mark.parametrize(
    "wrap", [lambda a: a, lambda a: a.chunk({"y": 4}), xr.DataArray.to_dataset]
)
def test_names_and_coordinates_describe_it(read, wrap):
    source = cp.open(wrap(labelled()))
    info = source.info()
    assert (info.axes, info.units, info.offset) == (
        tuple("tyxc"),
        ("s", "um", "um", None),
        (0, 10, 0, 0),
    )
    assert info.voxel_size == pytest.approx((90, 0.5, 0.05, 1))
    assert ([each.name for each in source.channels], "embryo" in repr(source)) == (
        ["DAPI", "GFP"],
        True,
    )
    np.testing.assert_array_equal(read(source), DATA)


def test_dask_s_chunks_and_chosen_name_are_kept():
    assert cp.open(labelled().chunk({"y": 4})).info().chunks == (3, 4, 10, 2)
    assert "Source nuclei:" in repr(cp.open(da.from_array(DATA, name="nuclei")))


def test_a_tree_is_a_pyramid():
    levels = {"small": labelled(DATA[:, ::2, ::2], 1), "full": labelled()}
    source = cp.open(xr.DataTree.from_dict({name: a.to_dataset() for name, a in levels.items()}))
    assert [source.info(level).voxel_size[1] for level in (0, 1)] == [0.5, 1]


def test_an_array_that_xarray_reads_lazily_is_not_loaded(tmp_path, read):
    labelled().drop_vars("channel").to_zarr(
        tmp_path, zarr_format=2, encoding={"embryo": {"chunks": (1, 8, 10, 2)}}
    )
    (tmp_path / "embryo/2.0.0.0").write_text("torn")
    source = cp.open(xr.open_zarr(tmp_path, chunks=None))
    np.testing.assert_array_equal(read(source, 0, np.s_[:2]), DATA[:2])
    info = cp.open(tmp_path).info()
    assert (info.axes, info.voxel_size[:2], info.offset[1]) == (tuple("tyxc"), (90, 0.5), 10)


def test_uneven_coordinates_are_left_out_with_a_note(caplog):
    source = cp.open(xr.DataArray(np.ones((3, 4)), {"y": [0, 1, 5]}, ("y", "x")))
    assert source.info().voxel_size == (1, 1)
    assert "y are not evenly spaced" in caplog.text


def test_a_reader_s_spare_axes_are_dropped_and_rounded_coordinates_still_count():
    coordinates = {"X": (50000 + 0.108 * np.arange(500)).astype("f4")}
    info = cp.open(xr.DataArray(np.ones((1, 1, 2, 6, 500, 3)), coordinates, list("TCZYXS"))).info()
    assert (info.axes, info.shape) == (tuple("zyxc"), (2, 6, 500, 3))
    assert info.voxel_size[2] == pytest.approx(0.108, rel=1e-3)
