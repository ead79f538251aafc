"""Exports, as other tools read them."""

import pickle

import numpy as np
import pytest
import tifffile
import zarr
from scipy import ndimage

import chunkplan as cp
from chunkplan import ops
from tests.export.stores import (
    assert_holds,
    files_in,
    in_napari_ome_zarr,
    noise,
    ome_of,
    stopped,
    write_source,
)
from tests.formats.writers import DATA, write_ome

OMERO = {
    "channels": [
        {"label": "DAPI", "color": "0000FF", "active": True, "window": {"start": 9, "end": 900}},
        {"label": "GFP", "color": "00FF00", "active": False, "window": {"start": 5, "end": 50}},
    ]
}


def looks_of(path):
    return [(tuple(each.contrast_limits), each.visible) for each in in_napari_ome_zarr(path)]


@pytest.mark.parametrize(
    ("what", "version"),
    [("named mask", "0.5"), ("named mask", "0.4"), ("two masks", "0.5"), ("labels", "0.4")],
)
def test_a_mask_opens_visible_and_its_reader_writes_nothing(engine, tmp_path, version, what):
    image = write_ome(tmp_path / "image.zarr", version, {"omero": OMERO})
    source, steps = {
        "named mask": (image, [ops.SelectChannel("GFP"), ops.Threshold(100)]),
        "two masks": (image, [ops.Threshold(100)]),
        "labels": (cp.open(DATA[0], kind="label"), []),
    }[what]
    p = cp.Pipeline(source, steps, engine=engine)
    path = cp.export(p, tmp_path / "results" / "mask.ome.zarr", ome_version=version)
    before = files_in(tmp_path)
    layers = in_napari_ome_zarr(path)
    assert files_in(tmp_path) == before
    assert {(tuple(each.contrast_limits), each.visible) for each in layers} == {((0, 1), True)}
    np.testing.assert_array_equal(np.squeeze([each.data for each in layers]), p.read())
    assert cp.open(path).info().kind == ("label" if what == "labels" else "mask")


def test_windows_and_active_are_kept_where_the_values_are(engine, tmp_path):
    image = write_ome(tmp_path / "image.zarr", "0.4", {"omero": OMERO})

    def exported(name, steps, source=image, **options):
        p = cp.Pipeline(source, steps, engine=engine)
        return cp.export(p, tmp_path / name, **options)

    kept = [((9, 900), True), ((5, 50), False)]
    assert looks_of(copy := exported("copy", [])) == kept
    assert looks_of(exported("smooth", [ops.Gaussian(1)], copy)) == kept
    assert looks_of(exported("one", [ops.SelectChannel(1)])) == [((5, 50), True)]
    assert looks_of(exported("box", [], box=np.s_[1:])) == [((5, 50), True)]
    scaled = exported("scaled", [ops.Scale(-1)])
    assert looks_of(scaled) == [((-int(c.max()), -int(c.min())), True) for c in DATA]
    # Such a window is only a guess, and is not handed on.
    part = exported("part", [], scaled, box=np.s_[:1, :1, :1, :2])
    assert looks_of(part) == [(tuple(sorted(-DATA[0, 0, 0, :2].astype(int))), True)]
    sent = pickle.loads(pickle.dumps(cp.open(image).channels))
    assert [(each.window, each.is_active) for each in sent] == kept


@pytest.mark.parametrize("window", [{"start": 7, "end": 7}, {"start": "low"}, None, [0, 9]])
def test_a_window_that_says_nothing_is_found_from_the_voxels(engine, tmp_path, window):
    omero = {"channels": [{"color": "FF0000", "window": window}] * 2}
    p = cp.Pipeline(write_ome(tmp_path / "image.zarr", "0.5", {"omero": omero}), engine=engine)
    assert looks_of(cp.export(p, tmp_path / "out")) == [((c.min(), c.max()), True) for c in DATA]


@pytest.mark.parametrize("how", ["array", "tiff", "smoothed", "alpha", "16 bits"])
def test_rgb_keeps_its_hues(engine, tmp_path, how):
    photo = noise((8, 9, 3 + (how == "alpha")), "u2" if how == "16 bits" else "u1") // 2
    photo[..., 1] //= 3
    tifffile.imwrite(tmp_path / "photo.tif", photo, photometric="rgb")
    source = cp.open(photo, axes="yxc") if how == "array" else tmp_path / "photo.tif"
    p = cp.Pipeline(source, [ops.Gaussian(1)] * (how == "smoothed"), engine=engine)
    path = cp.export(p, tmp_path / "out")
    window = (photo.min(), photo.max()) if how == "16 bits" else (0, 255)
    assert looks_of(path) == [(window, True)] * 3 + [(window, False)] * (how == "alpha")
    colours = [each.colormap.colors[-1][:3] for each in in_napari_ome_zarr(path)]
    np.testing.assert_array_equal(colours[:3], np.eye(3))


@pytest.mark.parametrize(
    ("letter", "given", "unit", "factor"),
    [
        ("x", "Microns", "micrometer", 1),
        ("x", "Å", "angstrom", 1),
        ("x", "dm", "decimeter", 1),
        ("x", "kilometres", "kilometer", 1),
        ("x", "ft", "foot", 1),
        ("x", "thou", "micrometer", 25.4),
        ("x", "dam", "meter", 10),
        ("t", "msec", "millisecond", 1),
        ("t", "fs", "femtosecond", 1),
        ("t", "Hours", "hour", 1),
        ("t", "weeks", "day", 7),
        *(("x", each, None, 1) for each in ("pixel", "a.u.", "1/nm", "degree", "s", "ms")),
        *(("t", each, None, 1) for each in ("frames", "um", "Hz")),
    ],
)
def test_units_are_the_specs_or_are_left_out(engine, tmp_path, letter, given, unit, factor):
    at = "tyx".index(letter)
    units = [given if each == letter else None for each in "tyx"]
    source = cp.open(noise((4, 4, 4)), axes="tyx", voxel_size=(3, 3, 3), units=units)
    path = cp.export(cp.Pipeline(source, engine=engine), tmp_path / "o", box=np.s_[1:, 1:, 1:])
    (image,) = ome_of(path)["multiscales"]
    assert image["axes"][at].get("unit") == unit
    scale, translation = image["datasets"][0]["coordinateTransformations"]
    assert [scale["scale"][at], translation["translation"][at]] == pytest.approx([3 * factor] * 2)


class Planes:
    """It counts how often each plane is read."""

    def __init__(self, array):
        self.array = array
        self.shape, self.dtype, self.ndim = array.shape, array.dtype, array.ndim
        self.chunks = (1, *array.shape[1:])
        self.reads = np.zeros(len(array), int)

    def __getitem__(self, key):
        self.reads[key[0]] += 1
        return self.array[key]


@pytest.mark.parametrize(
    ("memory", "steps"),
    [("256MB", []), ("8MB", []), ("8MB", [ops.Dilate(3)])],
    ids=["64 planes fit", "they do not", "with a halo"],
)
def test_planes_are_exported_in_cubes_and_each_is_read_once(tmp_path, memory, steps):
    planes = Planes(noise((70, 300, 400), np.uint8) * np.uint16(3))
    with cp.Engine("cpu", memory) as engine:
        path = cp.export(cp.Pipeline(planes, steps, engine=engine), tmp_path / "out", levels=2)
    assert planes.reads.tolist() == [1] * 70
    stored = zarr.open_array(path / "0")
    assert stored.chunks == (64, 64, 64)
    expected = ndimage.maximum_filter(planes.array, 3) if steps else planes.array
    np.testing.assert_array_equal(stored, expected)


def test_planes_that_do_not_fit_resume_in_the_middle_of_a_slab(tmp_path, monkeypatch):
    array = noise((2, 20, 96, 100))
    source = write_source(tmp_path / "planes.zarr", array, (1, 1, 96, 100))
    options = {"chunks": 16, "shards": (1, 16, 32, 32), "levels": 1}
    with cp.Engine("cpu", "400kB") as engine:
        p = cp.Pipeline(source, engine=engine)
        stopped(monkeypatch, p, tmp_path / "out", **options)
        assert_holds(cp.export(p, tmp_path / "out", **options), [array])
