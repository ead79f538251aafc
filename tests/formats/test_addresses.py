"""Paths as people type or drop them, and formats from other packages."""

import unicodedata

import h5py
import numpy as np
import pytest
import tifffile

import chunkplan as cp
from tests.formats.writers import DATA, write_group, write_ome
from tests.support.packages import installed

NPY_FORMAT = r"""
import pathlib, numpy, chunkplan

def open_npy(target):
    if pathlib.Path(target).read_bytes().startswith(b"\x93NUMPY"):
        return chunkplan.open(numpy.load(target), voxel_size=2, units="um")

def ones(target):
    return [numpy.ones((8, 8)), numpy.ones((4, 4))] if "://" in target else None
"""


@pytest.mark.parametrize(
    "spell",
    [
        lambda path: f"{path}/",
        lambda path: f' "{path}"\n',
        lambda path: path.as_uri(),
        lambda path: path.as_uri().replace("///", "/"),
        lambda path: f"file://localhost{path}",
        lambda path: f"~/{path.parent.name}/{path.name}",
        lambda path: f"{path.parent.name}/../{path.parent.name}/{path.name}",
        lambda path: unicodedata.normalize("NFD", str(path)),
        bytes,
    ],
)
@pytest.mark.parametrize("name", ["CELLS.ZARR", "CELLS.TIF", "CELLS.H5", "no suffix"])
def test_a_path_works_however_it_is_spelt(tmp_path, read, monkeypatch, spell, name):
    monkeypatch.setenv("HOME", str(tmp_path))
    monkeypatch.chdir(tmp_path)
    path = tmp_path / "été [1] #2 100%" / name
    path.parent.mkdir()
    if name.endswith("ZARR"):
        write_ome(path, "0.4")
    elif name.endswith("H5"):
        with h5py.File(path, "w") as file:
            file["a"] = DATA
    else:
        tifffile.imwrite(path, DATA)
    np.testing.assert_array_equal(read(spell(path)), DATA)


@pytest.mark.parametrize(
    ("version", "name"),
    [("0.4", ".zattrs"), ("0.4", ".zgroup"), ("0.4", "full/.zarray"), ("0.5", "zarr.json")],
)
def test_a_metadata_file_stands_for_its_image(tmp_path, server, version, name):
    expected = cp.open(write_ome(tmp_path / "a", version)).info(1)
    for root in (tmp_path, server.url):
        assert cp.open(f"{root}/a/{name}").info(1) == expected


@pytest.mark.parametrize(
    ("name", "content", "cause"),
    [
        ("a.txt", b"text", "it is not zarr, N5"),
        ("a.tif", b"", "it is empty"),
        ("a.zarr.zip", b"PK\3\4", "zip file that is cut short"),
        ("a.tif", b"II*\0\xff\xff\0\0", "no pages, or is cut short"),
        ("a/.zarray", b"{", "not valid JSON"),
        ("a/zarr.json", b'{"node_type": "array"}', "not readable"),
        ("a/attributes.json", b'{"dimensions": 3, "dataType": "uint8"}', "lacks 'blockSize'"),
        ("nowhere.zarr", None, "nowhere.zarr: no such file"),
        ("*.tif", None, "no TIFF file matches"),
    ],
)
def test_what_is_not_an_image_is_named(tmp_path, name, content, cause):
    if content is not None:
        (tmp_path / name).parent.mkdir(exist_ok=True)
        (tmp_path / name).write_bytes(content)
    with pytest.raises(cp.ChunkplanError, match=cause):
        cp.open(tmp_path / name)


@pytest.fixture
def with_plugins(tmp_path):
    entry_points = {
        "broken": "absent_module:open",
        "npy": "npy_format:open_npy",
        "ones": "npy_format:ones",
        "tif": "npy_format:open_npy",
    }
    with installed(tmp_path, "chunkplan.formats", entry_points, npy_format=NPY_FORMAT):
        yield


@pytest.mark.usefixtures("with_plugins")
def test_other_packages_add_formats(tmp_path, read):
    np.save(tmp_path / "a.npy", DATA)
    for name in ("b.NPY", "c.unheard-of"):
        (tmp_path / name).write_bytes((tmp_path / "a.npy").read_bytes())
        source = cp.open(tmp_path / name, axes="tzyx")
        assert (source.info().axes[0], source.info().voxel_size) == ("t", (1, 2, 2, 2))
        np.testing.assert_array_equal(read(source), DATA)
    assert cp.open("ones://").num_levels == 2
    tifffile.imwrite(tmp_path / "declined.tif", DATA)
    np.testing.assert_array_equal(read(tmp_path / "declined.tif"), DATA)
    (tmp_path / "a.broken").touch()
    with pytest.raises(cp.ChunkplanError, match=r"format 'broken'.*absent_module"):
        cp.open(tmp_path / "a.broken")


def test_info_lists_channels_labels_and_members_as_plain_text(tmp_path, run):
    omero = {"channels": [{"label": "[red]\x1b[2Ja", "color": "0000FF"}, {}]}
    write_ome(tmp_path / "a.zarr", "0.4", extra={"omero": omero})
    write_group(tmp_path / "a.zarr/labels", "0.4", {"labels": ["cells"]})
    status, out, _ = run("info", str(tmp_path / "a.zarr"))
    rows = [line.split() for line in out.splitlines()]
    assert (status, "OME-Zarr 0.4" in out, "\x1b" in out) == (0, True, False)
    assert ["0", r"[red]\x1b[2Ja", "#0000ff"] in rows
    assert ["cells", str(tmp_path / "a.zarr/labels/cells")] in rows
    with h5py.File(tmp_path / "a.h5", "w") as file:
        file.update({f"image{number}": DATA for number in range(25)})
    status, out, err = run("info", str(tmp_path / "a.h5"))
    assert (status, "image24" in out, "holds 25 images" in err) == (1, True, True)


@pytest.mark.parametrize("typed", [" '{path}'\n", '"{url}"', "~/{name}"])
def test_a_path_is_cleaned_alike_wherever_it_is_typed(tmp_path, monkeypatch, engine, typed):
    from chunkplan._viewer.export import checked_path

    def spelt(name):
        return typed.format(path=tmp_path / name, url=(tmp_path / name).as_uri(), name=name)

    monkeypatch.setenv("HOME", str(tmp_path))
    for name in ("z 1.tif", "z 2.tif"):
        tifffile.imwrite(tmp_path / name, np.ones((4, 6), np.uint8))
    cp.Pipeline([spelt("z 1.tif"), spelt("z 2.tif")], engine=engine).save(spelt("my recipe.yaml"))
    assert (tmp_path / "my recipe.yaml").is_file()
    assert cp.Pipeline.load(spelt("my recipe.yaml"), engine).info().shape == (2, 4, 6)
    assert checked_path(spelt("a folder"), " out ") == tmp_path / "a folder" / "out.ome.zarr"
