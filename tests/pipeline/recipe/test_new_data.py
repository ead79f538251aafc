"""A recipe on the next sample reads nothing of the last one."""

import numpy as np
import pytest

import chunkplan as cp
from chunkplan import ops
from tests.support.reference import noise

tifffile = pytest.importorskip("tifffile")
h5py = pytest.importorskip("h5py")

NEW = noise((3, 8, 9), seed=1).astype(np.float32)
UNMIXING = """
source: {path: old.tif, channel: 1}
ops: [subtract: {other: {path: old.tif, channel: 0}}]
"""


@pytest.fixture
def load(engine, tmp_path, monkeypatch):
    """The old file is not there, so nothing can come from it."""
    monkeypatch.chdir(tmp_path)
    tifffile.imwrite("new.tif", NEW, imagej=True, metadata={"axes": "CYX"})

    def loaded(text, source="new.tif"):
        (tmp_path / "r.yaml").write_text(f"version: 1\n{text}")
        return cp.Pipeline.load("r.yaml", engine, source=source)

    return loaded


@pytest.mark.parametrize(
    "text",
    [
        UNMIXING,
        "source: dataset://a\nops: [subtract: dataset://b]\n"
        "inputs: {a: {path: old.tif, channel: 1}, b: {path: ./old.tif, channel: 0}}",
        "source: {source: old.tif, ops: [select_channel: 1]}\n"
        "ops: [subtract: {other: {source: old.tif, ops: [select_channel: 0]}}]",
    ],
)
def test_each_channel_comes_from_the_new_file(load, engine, text):
    whole = cp.open("new.tif")
    for data in ("new.tif", cp.open(NEW, "cyx"), cp.Pipeline(whole), cp.open(whole, channel=2)):
        np.testing.assert_array_equal(load(text, data).read(), NEW[1] - NEW[0])
    doubled = cp.Pipeline(whole, [ops.Scale(2)], name="doubled", engine=engine)
    for data in (doubled, "dataset://doubled"):
        np.testing.assert_array_equal(load(text, data).read(), 2 * (NEW[1] - NEW[0]))


def test_on_the_command_line_too(load, run):
    load(UNMIXING)
    assert run("export", "new.tif", "out.zarr", "--recipe", "r.yaml", "--device", "cpu")[0] == 0
    np.testing.assert_array_equal(cp.Pipeline("out.zarr").read(), NEW[1] - NEW[0])


def test_data_of_one_channel_is_that_channel_or_is_refused(load):
    tifffile.imwrite("plane.tif", NEW[2])
    alone = "source: {path: old.tif, channel: 1}"
    np.testing.assert_array_equal(load(alone, NEW[2]).read(), NEW[2])
    for text, data in ((alone, "plane.tif"), (UNMIXING, NEW[2])):
        with pytest.raises(cp.ChunkplanError, match=r"line \d: there is no channel to choose"):
            load(text, data)


def test_a_file_of_its_own_stays(load):
    tifffile.imwrite("old.tif.flat.tif", NEW[2])
    loaded = load("source: {path: old.tif, channel: 1}\nops: [subtract: old.tif.flat.tif]")
    np.testing.assert_array_equal(loaded.read(), NEW[1] - NEW[2])


@pytest.mark.parametrize(
    ("old", "mask", "new", "plane"),
    [
        ("old.h5/a/raw", "old.h5/a/mask", "new.h5/b/raw", 1),
        ("old.h5/a/raw", "old.h5/flat", "new.h5/b/raw", 2),
        ("old.h5/raw", "old.h5/flat", "new.h5/b/raw", 2),
    ],
)
def test_another_image_of_the_same_file_follows(load, old, mask, new, plane):
    with h5py.File("new.h5", "w") as file:
        file["b/raw"], file["b/mask"], file["flat"] = NEW
    text = f"source: {old}\nops: [subtract: {mask}]"
    np.testing.assert_array_equal(load(text, new).read(), NEW[0] - NEW[plane])
    with pytest.raises(cp.ChunkplanError, match="give the new data as a file too"):
        load(text, NEW[0])


def test_the_labels_of_an_image_follow_it(load, server):
    cp.export(cp.Pipeline(NEW[0]), "new.zarr")
    cp.export(cp.Pipeline(cp.open(NEW[1].astype(np.uint16), kind="label")), "new.zarr/labels/cells")
    for new in ("new.zarr", f"{server.url}/new.zarr?key=1"):
        loaded = load("source: old.zarr\nops: [subtract: old.zarr/labels/cells]", new)
        np.testing.assert_array_equal(loaded.read(), NEW[0] - NEW[1].astype(np.uint16))


def test_what_was_said_of_the_old_file_only_fills_gaps(load):
    said = "axes: cyx, voxel_size: 2, units: um, offset: [0, 5, 5], forbidden_is_empty: true"
    text = f"source: {{path: old.tif, {said}, channel: 1}}"
    tifffile.imwrite("bare.tif", NEW, photometric="minisblack")
    own = {"axes": "CYX", "unit": "um"}
    tifffile.imwrite("own.tif", NEW, imagej=True, resolution=(4, 4), metadata=own)
    for data, size in (("bare.tif", 2), ("own.tif", 0.25), (cp.open("bare.tif", voxel_size=3), 3)):
        loaded = load(text, data)
        np.testing.assert_array_equal(loaded.read(), NEW[1])
        assert (loaded.info().voxel_size, loaded.info().offset) == ((size, size), (0, 0))
        assert all(loaded.info().units)
        assert not loaded.root.forbidden_is_empty


def test_it_is_not_saved_without_a_source_that_an_input_must_follow(load):
    with pytest.raises(cp.ChunkplanError, match="same file as the source"):
        load(UNMIXING).save("again.yaml", with_source=False)
