"""What Fiji and ilastik write means the same in HDF5, zarr and N5."""

import json

import h5py
import pytest
import zarr

import chunkplan as cp
from tests.formats.writers import edit_json


def in_hdf5(path, shape, attributes):
    with h5py.File(path, "w") as file:
        file.create_dataset("a", shape, "u1").attrs.update(attributes)


def in_zarr(path, shape, attributes):
    zarr.create_array(path, shape=shape, dtype="u1", attributes=attributes, zarr_format=2)


def in_n5(path, shape, attributes):
    path.mkdir()
    own = {"dimensions": shape[::-1], "blockSize": shape[::-1], "dataType": "uint8"}
    edit_json(path / "attributes.json", **own, **attributes)


@pytest.fixture(params=[in_hdf5, in_zarr, in_n5])
def opened(request, tmp_path):
    def write_and_open(shape, **attributes):
        request.param(tmp_path / "a", shape, attributes)
        return cp.open(tmp_path / "a")

    return write_and_open


@pytest.mark.parametrize(
    ("counts", "axes"),
    [((1, 5, 2), "zcyx"), ((4, 1, 1), "tyx"), ((1, 1, 2), "cyx"), ((4, 5, 2), "tzcyx")],
)
def test_fiji_s_counts_name_the_axes(opened, counts, axes):
    info = opened(
        (*(count for count in counts if count > 1), 8, 6),
        **dict(zip(("numFrames", "numSlices", "numChannels"), counts, strict=True)),
        pixelWidth=0.25,
        pixelHeight=0.5,
        pixelDepth=2.0,
        pixelUnit="micron",
        frameInterval=30.0,
        xOrigin=-8.0,
    ).info()
    sizes = {"t": 30, "z": 2, "c": 1, "y": 0.5, "x": 0.25}
    assert (info.axes, info.voxel_size) == (tuple(axes), tuple(map(sizes.get, axes)))
    assert (info.offset[-1], info.units[-1]) == (2, "micron")


def axistags(**sizes):
    return json.dumps({"axes": [{"key": key, "resolution": size} for key, size in sizes.items()]})


def test_ilastik_s_units_and_objects(opened):
    info = opened(
        (2, 8, 6, 1),
        axistags=axistags(t=5, x=0.5, y=0.25, c=0),
        axis_units=json.dumps({"t": "sec", "x": "μm", "y": "nm", "c": ""}),
        display_mode="random-colortable",
    ).info()
    assert (info.axes, info.voxel_size) == (tuple("txyc"), (5, 0.5, 0.25, 1))
    assert (info.units, info.kind) == (("sec", "μm", "nm", None), "label")


@pytest.mark.parametrize(
    ("attributes", "names"),
    [
        ({"display_mode": "rgba"}, ["red", "green", "blue"]),
        ({"display_mode": "grayscale", "channel_names": ["a", "b", "c"]}, ["a", "b", "c"]),
    ],
)
def test_ilastik_s_channels(opened, attributes, names):
    source = opened((8, 6, 3), axistags=axistags(y=0, x=0, c=0), **attributes)
    assert [each.name for each in source.channels] == names


@pytest.mark.parametrize("write", [in_hdf5, in_zarr])
def test_a_stored_picture_that_names_no_axes_is_rgb(tmp_path, write):
    write(tmp_path / "a", (64, 64, 3), {})
    write(tmp_path / "b", (64, 64, 3), {"resolution": [4, 4, 40]})
    assert ["".join(cp.open(tmp_path / name).info().axes) for name in "ab"] == ["yxc", "zyx"]


def test_ilastik_s_range_is_the_window(opened):
    source = opened((8, 6, 2), axistags=axistags(y=0, x=0, c=0), drange=[0, 100])
    assert [each.window for each in source.channels] == [(0, 100)] * 2


def test_ilastik_s_binary_mask_is_a_mask_and_not_one_label(opened):
    source = opened((8, 6), axistags=axistags(y=0, x=0), display_mode="binary-mask")
    assert source.info().kind == "mask"
