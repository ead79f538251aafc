"""Stores written by zarr-python, and public ones written by other tools."""

import hashlib
import json

import numpy as np
import pytest
import zarr

import chunkplan as cp
from tests.support.reference import CORPUS, needs_corpus, noise

DATA = noise((2, 10, 24, 20), np.uint16)
AXES = [
    {"name": "Dye", "type": "channel"},
    *({"name": name, "type": "space", "unit": "nanometer"} for name in "zyx"),
]


def transforms(scale, translation):
    return [{"type": "scale", "scale": scale}, {"type": "translation", "translation": translation}]


def write_ome(path, version, **changes):
    group = zarr.open_group(path, mode="w", zarr_format=2 if version == "0.4" else 3)
    for name, data in (("full", DATA), ("small/er", DATA[:, :, ::2, ::2])):
        group.create_array(name, data=data, chunks=(1, 4, 8, 8))
    image = {
        "axes": AXES,
        "datasets": [
            {"path": "full", "coordinateTransformations": transforms([1, 4, 1, 1], [0, 8, 0, 0])},
            {
                "path": "small/er",
                "coordinateTransformations": transforms([1, 4, 2, 2], [0, 8, 0.5, 0.5]),
            },
        ],
        "coordinateTransformations": transforms([1, 10, 10, 10], [0, 0, 0, -3]),
    } | changes
    if version == "0.4":
        group.attrs["multiscales"] = [image | {"version": version}]
    else:
        group.attrs["ome"] = {"version": version, "multiscales": [image]}
    return path


@pytest.mark.parametrize("version", ["0.4", "0.5"])
def test_ome_zarr_gives_its_pyramid_and_calibration(tmp_path, engine, version):
    source = cp.open(write_ome(tmp_path / "é x.zarr", version))
    assert source.num_levels == 2
    assert source.info(1) == cp.ArrayInfo(
        shape=(2, 10, 12, 10),
        dtype=np.uint16,
        chunks=(1, 4, 8, 8),
        axes="czyx",
        voxel_size=(1, 40, 20, 20),
        offset=(0, 80, 5, 2),
        units=(None, "nanometer", "nanometer", "nanometer"),
    )
    p = cp.Pipeline(source, engine=engine)
    np.testing.assert_array_equal(p.read(0), DATA)
    np.testing.assert_array_equal(p.read(1), DATA[:, :, ::2, ::2])


def test_overrides_reach_every_level(tmp_path):
    source = cp.open(write_ome(tmp_path / "a", "0.5"), "tzyx", (2, 0.5, 0.5), "um", kind="label")
    info = source.info(1)
    assert (info.axes, info.voxel_size, info.kind) == (tuple("tzyx"), (1, 2, 1, 1), "label")
    assert info.units == (None, "um", "um", "um")


@pytest.mark.parametrize(
    "options",
    [
        {"zarr_format": 2},
        {"zarr_format": 2, "order": "F", "dtype": ">u2"},
        {"zarr_format": 3, "dimension_names": list("tzyx")},
        {"zarr_format": 3, "shards": (2, 8, 16, 16)},
    ],
)
def test_plain_zarr_is_read_with_absent_chunks_as_the_fill_value(tmp_path, engine, options):
    options = {
        "dtype": "u2",
        "shape": DATA.shape,
        "chunks": (1, 4, 8, 8),
        "fill_value": 9,
    } | options
    zarr.create_array(tmp_path / "a", **options)[0] = DATA[0]
    p = cp.Pipeline((tmp_path / "a").as_uri(), engine=engine)
    np.testing.assert_array_equal(
        p.read(), np.stack([DATA[0], np.full_like(DATA[0], 9)]), strict=True
    )
    assert p.info().chunks == (1, 4, 8, 8)
    assert p.info().axes[0] == ("t" if "dimension_names" in options else "c")


@pytest.mark.parametrize("separator", [".", "/"])
@pytest.mark.parametrize("is_declared", [True, False])
def test_chunk_keys_never_give_silent_zeros(tmp_path, engine, separator, is_declared):
    keys = {"name": "v2", "separator": separator}
    sevens = np.full((8, 8), 7, np.uint8)
    zarr.create_array(tmp_path, data=sevens, chunks=(4, 4), zarr_format=2, chunk_key_encoding=keys)
    if not is_declared:
        metadata = json.loads((tmp_path / ".zarray").read_text())
        del metadata["dimension_separator"]
        (tmp_path / ".zarray").write_text(json.dumps(metadata))
    np.testing.assert_array_equal(cp.Pipeline(tmp_path, engine=engine).read(), sevens)


def test_a_corrupt_chunk_fails_alone_and_names_its_file(tmp_path, engine):
    zarr.create_array(tmp_path, data=DATA[0, 0], chunks=(8, 8))
    (tmp_path / "c/1/2").write_bytes(b"torn")
    p = cp.Pipeline(tmp_path, engine=engine)
    with pytest.raises(cp.ChunkplanError, match="c/1/2"):
        p.read()
    assert p.plan().stages[0].compute == {(1, 2)}


def test_a_store_that_is_rewritten_is_fresh_once_reopened(tmp_path, engine):
    array = zarr.create_array(tmp_path, data=DATA[0, 0])
    cp.Pipeline(tmp_path, engine=engine).read()
    array[:] = 5
    assert (cp.Pipeline(tmp_path, engine=engine).read() == 5).all()


@pytest.mark.parametrize(
    ("changes", "cause"),
    [
        ({"datasets": [{"path": "gone"}]}, "no zarr array at .*gone"),
        ({"datasets": [{}]}, "lacks 'path'"),
        ({"datasets": []}, "no datasets"),
        ({"datasets": [{"path": "small/er"}, {"path": "full"}]}, "finest to coarsest"),
        ({"axes": AXES[1:]}, "names 3 axes"),
        ({"coordinateTransformations": [{"type": "scale", "scale": [2]}]}, "4 values"),
        ({"coordinateTransformations": [{"type": "affine"}]}, "affine.* not supported"),
    ],
)
def test_bad_metadata_is_named(tmp_path, changes, cause):
    with pytest.raises(cp.ChunkplanError, match=cause):
        cp.open(write_ome(tmp_path / "a", "0.5", **changes))


def test_what_is_not_an_image_is_named(tmp_path):
    zarr.open_group(tmp_path / "group", mode="w").create_array("raw", data=DATA)
    (tmp_path / "torn").mkdir()
    (tmp_path / "torn/.zarray").write_text("{")
    (tmp_path / "a.txt").touch()
    for name, cause in [
        ("group", "open one of its members: raw"),
        ("torn", "cannot open|not valid JSON"),
        ("a.txt", "not a zarr"),
        ("nowhere.zarr", "nowhere.zarr: no such file"),
    ]:
        with pytest.raises(cp.ChunkplanError, match=cause):
            cp.open(tmp_path / name)


@needs_corpus
@pytest.mark.parametrize(
    "name",
    [
        "single-plane-hcs.zarr/E/07/0",
        "simple_0.4",
        "zarrjava_v0.5",
        "zarrjava_v0.5/labels/nuclei",
        "sharded_index_start",
        "syto.zarr",
    ],
)
def test_public_stores_match_their_manifest(engine, name):
    (entry,) = [e for e in json.loads((CORPUS / "manifest.json").read_text()) if e["path"] == name]
    source = cp.open(CORPUS / name)
    info = source.info()
    assert [list(source.info(i).shape) for i in range(source.num_levels)] == entry["shapes"]
    assert (info.dtype, info.kind) == (entry["dtype"], "label" if "labels" in name else "image")
    for field in ("axes", "voxel_size", "units"):
        assert entry[field] in (None, list(getattr(info, field)))
    voxels = cp.Pipeline(source, engine=engine).read()
    assert hashlib.sha256(voxels.tobytes()).hexdigest() == entry["sha256"]


@pytest.mark.parametrize(
    ("first", "second"),
    [({"name": "t"}, {"name": "c"}), ({"name": "phase", "type": "other"}, AXES[0])],
)
def test_an_axis_with_no_known_type_never_becomes_spatial(tmp_path, first, second):
    path = write_ome(tmp_path / "a", "0.4", axes=[first, second, *AXES[2:]])
    assert cp.open(path).info().axes == tuple("tcyx")
