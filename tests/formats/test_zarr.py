"""Stores written by zarr-python."""

import shutil

import numcodecs
import numpy as np
import pytest
import zarr
from imagecodecs.numcodecs import Jpeg, register_codecs

import chunkplan as cp
from tests.formats.writers import (
    AXES,
    DATA,
    edit_json,
    members_of,
    transforms,
    write_group,
    write_ome,
)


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
    assert cp.open(source, "ctyx").info(1).units == (None, None, "um", "um")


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
@pytest.mark.parametrize("compressor", [numcodecs.Zlib(), numcodecs.LZ4()], ids=repr)
@pytest.mark.parametrize("where", ["disk", "404", "403"])
def test_chunk_keys_never_give_silent_zeros(
    tmp_path, server, read, separator, is_declared, compressor, where
):
    sevens = np.full((8, 8), 7, np.uint8)
    sevens[:4, :4] = 0
    keys = {"name": "v2", "separator": separator}
    zarr.create_array(
        tmp_path,
        data=sevens,
        chunks=(4, 4),
        zarr_format=2,
        chunk_key_encoding=keys,
        compressors=compressor,
    )
    if not is_declared:
        edit_json(tmp_path / ".zarray", dimension_separator=...)
    server.absent = 403 if where == "403" else 404
    source = cp.open(tmp_path if where == "disk" else server.url, forbidden_is_empty=where == "403")
    assert not read(source, 0, np.s_[:4, :4]).any()
    np.testing.assert_array_equal(read(source), sevens)


def test_a_corrupt_chunk_fails_alone_and_names_its_file(tmp_path, engine):
    zarr.create_array(tmp_path, data=DATA[0, 0], chunks=(8, 8))
    (tmp_path / "c/1/2").write_bytes(b"torn")
    p = cp.Pipeline(tmp_path, engine=engine)
    with pytest.raises(cp.ChunkplanError, match="c/1/2"):
        p.read()
    assert p.plan().stages[0].compute == {(1, 2)}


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


@pytest.mark.parametrize(
    ("first", "second"),
    [({"name": "t"}, {"name": "c"}), ({"name": "phase", "type": "other"}, AXES[0])],
)
def test_an_axis_with_no_known_type_never_becomes_spatial(tmp_path, first, second):
    path = write_ome(tmp_path / "a", "0.4", axes=[first, second, *AXES[2:]])
    assert cp.open(path).info().axes == tuple("tcyx")


@pytest.mark.parametrize(
    "options",
    [
        {"zarr_format": 2, "compressors": numcodecs.Zstd(checksum=True)},
        {"zarr_format": 2, "compressors": numcodecs.LZMA(), "order": "F", "dtype": ">u2"},
        {"zarr_format": 2, "filters": [numcodecs.Delta("u2")]},
        {"zarr_format": 2, "filters": [numcodecs.Shuffle(2)], "compressors": numcodecs.LZ4()},
        {"compressors": {"name": "numcodecs.lz4", "configuration": {}}},
        {"compressors": {"name": "numcodecs.zlib", "configuration": {}}, "shards": (1, 8, 16, 16)},
    ],
    ids=str,
)
@pytest.mark.filterwarnings("ignore:Numcodecs codecs are not in")
def test_what_zarr_python_reads_is_read(tmp_path, server, read, options):
    options = {"dtype": "u2", "fill_value": 9} | options
    array = zarr.create_array(tmp_path, shape=DATA.shape, chunks=(1, 4, 8, 8), **options)
    array[0] = DATA[0]
    for target in (tmp_path, server.url):
        np.testing.assert_array_equal(read(target), array[:].astype("u2"), strict=True)
    key = next(key for key in ("0.0.0.0", "c/0/0/0/0") if (tmp_path / key).exists())
    (tmp_path / key).write_bytes((tmp_path / key).read_bytes()[:-9])
    with pytest.raises(cp.ChunkplanError, match=key):
        read(tmp_path)


def test_settings_that_tensorstore_rejects_do_not_matter(tmp_path, read):
    zarr.create_array(tmp_path, data=DATA, zarr_format=2, compressors=numcodecs.Blosc())
    codec = {"id": "blosc", "cname": "lz4", "clevel": 5, "shuffle": 1, "typesize": 2}
    edit_json(tmp_path / ".zarray", compressor=codec, filters=[], written_by="a script")
    np.testing.assert_array_equal(read(tmp_path), DATA)


@pytest.mark.parametrize(("codec", "cause"), [("pickle", "pickles"), ("novel", "novel")])
def test_a_codec_that_cannot_be_used_is_named(tmp_path, codec, cause):
    zarr.create_array(tmp_path, data=DATA, zarr_format=2)
    edit_json(tmp_path / ".zarray", compressor={"id": codec})
    with pytest.raises(cp.ChunkplanError, match=cause):
        cp.open(tmp_path)


@pytest.mark.parametrize(
    ("attributes", "axes", "sizes", "offset"),
    [
        ({"_ARRAY_DIMENSIONS": ["time", "z", "y", "x"]}, "tzyx", (1, 1, 1, 1), (0, 0, 0, 0)),
        ({"_ARRAY_DIMENSIONS": ["z", "y", "x", "dye"]}, "zyxc", (1, 1, 1, 1), (0, 0, 0, 0)),
        ({"voxel_size": [40, 4, 2], "offset": [80, 0, -2]}, "czyx", (1, 40, 4, 2), (0, 80, 0, -2)),
        (
            {"axis_names": ["z", "c^", "y", "x"], "resolution": [3, 2, 1]},
            "zcyx",
            (3, 1, 2, 1),
            None,
        ),
        ({"resolution": "high", "offset": {"a": 1}, "axes": 3}, "czyx", (1, 1, 1, 1), (0, 0, 0, 0)),
    ],
)
def test_a_plain_array_s_attributes_calibrate_it(tmp_path, attributes, axes, sizes, offset):
    zarr.create_array(tmp_path, data=DATA, zarr_format=2, attributes=attributes)
    info = cp.open(tmp_path).info()
    assert (info.axes, info.voxel_size) == (tuple(axes), sizes)
    assert offset in (None, info.offset)


@pytest.mark.parametrize("version", ["0.4", "0.5"])
def test_channels_have_names_and_colours(tmp_path, version):
    omero = {"channels": [{"label": "DAPI", "color": "0000FF"}, {"color": "green"}]}
    source = cp.open(write_ome(tmp_path / "a", version, extra={"omero": omero}))
    assert source.channels == (("DAPI", "#0000ff"), (None, None))
    assert cp.open(source, axes="tzyx").channels == ()


def test_a_transformation_may_be_stored_as_an_array(tmp_path):
    stored = [{"type": "identity"}, {"type": "scale", "path": "sizes"}]
    path = write_ome(tmp_path / "a", "0.4", coordinateTransformations=stored)
    zarr.open_group(path).create_array("sizes", data=np.array([1, 0.5, 3, 3]))
    assert cp.open(path).info(1).voxel_size == (1, 2, 6, 6)


def test_before_0_4_levels_are_scaled_by_their_shapes(tmp_path):
    datasets = [{"path": "full"}, {"path": "small/er"}]
    changes = {"axes": list("czyx"), "datasets": datasets, "coordinateTransformations": None}
    assert cp.open(write_ome(tmp_path / "a", "0.4", **changes)).info(1).voxel_size == (1, 1, 2, 2)


@pytest.mark.parametrize("version", ["0.4", "0.5"])
def test_one_level_keeps_its_calibration_and_the_coarser_levels(tmp_path, server, version):
    whole = cp.open(write_ome(tmp_path / "a", version))
    for root in (tmp_path, server.url):
        assert cp.open(f"{root}/a/full").num_levels == 2
        assert cp.open(f"{root}/a/small/er").info() == whole.info(1)


def test_an_array_opens_although_its_image_does_not(tmp_path, read, caplog):
    path = write_ome(tmp_path / "a", "0.5", coordinateTransformations=[{"type": "affine"}])
    with pytest.raises(cp.ChunkplanError, match=r"affine.* is not supported"):
        cp.open(path)
    np.testing.assert_array_equal(read(path / "full"), DATA)
    assert "is left out" in caplog.text


@pytest.mark.parametrize("version", ["0.4", "0.5"])
def test_a_bioformats2raw_root_opens_its_one_image_or_lists_them(tmp_path, server, read, version):
    write_group(tmp_path, version, {"bioformats2raw.layout": 3})
    write_ome(tmp_path / "0", version)
    for root in (tmp_path, server.url):
        np.testing.assert_array_equal(read(root), DATA)
    for number in range(1, 18):
        shutil.copytree(tmp_path / "0", tmp_path / str(number))
    for root in (tmp_path, server.url):
        assert list(members_of(root)) == list(map(str, range(18)))
    write_group(tmp_path / "OME", version, {"series": ["3", "1"]})
    assert list(members_of(server.url)) == ["3", "1"]


@pytest.mark.parametrize("version", ["0.4", "0.5"])
def test_a_plate_lists_the_fields_that_exist_in_order(tmp_path, server, read, version):
    wells = [{"path": path} for path in ("B/10", "A/1", "B/2")]
    write_group(tmp_path, version, {"plate": {"wells": wells}})
    for well, fields in {"B/10": ["0"], "B/2": ["1", "0"]}.items():
        write_group(tmp_path / well, version, {"well": {"images": [{"path": f} for f in fields]}})
        for field in fields:
            write_ome(tmp_path / well / field, version)
    for root in (tmp_path, server.url):
        members = members_of(root)
        assert list(members) == ["B/2/0", "B/2/1", "B/10/0"]
        np.testing.assert_array_equal(read(members["B/2/1"]), DATA)
        np.testing.assert_array_equal(read(f"{root}/B/10"), DATA)


def test_labels_are_labels(tmp_path):
    write_ome(tmp_path, "0.5")
    write_group(tmp_path / "labels", "0.5", {"labels": ["cells"]})
    write_ome(tmp_path / "labels/cells", "0.5")
    kinds = [cp.open(tmp_path / path).info().kind for path in ("", "labels", "labels/cells/full")]
    assert kinds == ["image", "label", "label"]


@pytest.mark.parametrize("zarr_format", [2, 3])
@pytest.mark.filterwarnings("ignore:Consolidated metadata")
def test_a_group_stands_for_its_one_image(tmp_path, server, read, zarr_format):
    group = zarr.open_group(tmp_path, mode="w", zarr_format=zarr_format)
    with pytest.raises(cp.ChunkplanError, match="no image in it"):
        cp.open(tmp_path)
    group.create_array("volumes/raw", data=DATA)
    group.create_array("z", data=np.arange(10))
    np.testing.assert_array_equal(read(tmp_path), DATA)
    group.create_array("volumes/labels/ids", data=DATA)
    zarr.consolidate_metadata(tmp_path)
    for root in (tmp_path, server.url):
        assert list(members_of(root)) == ["volumes/labels/ids", "volumes/raw"]


@pytest.mark.parametrize("codec", [numcodecs.Blosc(), Jpeg()], ids=repr)
def test_decoders_that_would_make_up_the_rest_do_not_get_to(tmp_path, read, codec):
    register_codecs(verbose=False)
    filters = [numcodecs.Delta("u1")] if codec.codec_id == "blosc" else None
    data = np.random.default_rng(0).integers(0, 256, (64, 64), "u1")
    array = zarr.create_array(
        tmp_path, data=data, zarr_format=2, filters=filters, compressors=codec
    )
    np.testing.assert_array_equal(read(tmp_path), array[:])
    (tmp_path / "0.0").write_bytes((tmp_path / "0.0").read_bytes()[:2000])
    with pytest.raises(cp.ChunkplanError, match=r"0\.0 is cut short"):
        read(tmp_path)


@pytest.mark.parametrize("gone", ["a", "a/full"])
def test_a_store_that_has_gone_is_not_its_fill_value(tmp_path, read, gone):
    source = cp.open(write_ome(tmp_path / "a", "0.5"))
    (tmp_path / gone).rename(tmp_path / "b")
    with pytest.raises(cp.ChunkplanError, match="no longer there"):
        read(source)


def test_a_link_whose_content_was_never_fetched_is_not_an_absent_chunk(tmp_path, read):
    zarr.create_array(tmp_path / "a", data=DATA[0, 0], chunks=(12, 20))
    for row in "01":
        chunk = tmp_path / f"a/c/{row}/0"
        chunk.symlink_to(chunk.rename(tmp_path / row))
    np.testing.assert_array_equal(read(tmp_path / "a"), DATA[0, 0])
    (tmp_path / "1").unlink()
    with pytest.raises(cp.ChunkplanError, match="c/1/0 is a link"):
        read(tmp_path / "a")


def test_a_backslash_in_a_folder_s_name(tmp_path, read):
    write_ome(tmp_path / "a", "0.5").rename(tmp_path / "a\\b")
    np.testing.assert_array_equal(read(tmp_path / "a\\b"), DATA)


def test_missing_levels_and_broken_labels_are_noted(tmp_path, read, caplog):
    expected = cp.open(write_ome(tmp_path / "a", "0.4")).info(1)
    shutil.copytree(tmp_path / "a", tmp_path / "b", ignore=shutil.ignore_patterns("full"))
    assert cp.open(tmp_path / "b/small/er").info() == expected
    shutil.rmtree(tmp_path / "a/small")
    (tmp_path / "a/labels").mkdir()
    (tmp_path / "a/labels/.zattrs").touch()
    np.testing.assert_array_equal(read(tmp_path / "a"), DATA)
    assert "small/er are listed, but are not there" in caplog.text
    assert "labels are left out" in caplog.text
    with pytest.raises(cp.ChunkplanError, match="no such file or folder; a has full"):
        cp.open(tmp_path / "a/typo")


def test_an_old_bioformats2raw_series_is_calibrated_by_its_ome_xml(tmp_path):
    write_group(tmp_path, "0.4", {"bioformats2raw.layout": 3})
    datasets = [{"path": "full"}, {"path": "small/er"}]
    write_ome(tmp_path / "0", "0.4", axes=None, datasets=datasets, coordinateTransformations=None)
    (tmp_path / "OME").mkdir()
    pixels = (
        '<Pixels PhysicalSizeX="0.2" PhysicalSizeY="0.3"><Channel Name="a"/><Channel/></Pixels>'
    )
    (tmp_path / "OME/METADATA.ome.xml").write_text(f"<OME><Image>{pixels}</Image></OME>")
    source = cp.open(tmp_path / "OME/METADATA.ome.xml")
    assert (source.info(1).voxel_size, source.channels[0].name) == ((1, 1, 0.6, 0.4), "a")


@pytest.mark.parametrize("in_xml", [False, True])
def test_a_slide_opens_without_its_label_and_macro_images(tmp_path, server, in_xml):
    write_group(tmp_path, "0.4", {"bioformats2raw.layout": 3})
    names = ["label image", "20x", "macro image"]
    for number, name in enumerate(names):
        write_ome(tmp_path / str(number), "0.4", name=None if in_xml else name)
    if in_xml:
        (tmp_path / "OME").mkdir()
        images = "".join(f'<Image Name="{name}"/>' for name in names)
        (tmp_path / "OME/METADATA.ome.xml").write_text(f"<OME>{images}</OME>")
    for root in (tmp_path, server.url):
        assert repr(cp.open(root)) == repr(cp.open(f"{root}/1")) != repr(cp.open(f"{root}/2"))


def write_with_systems(path, onward, end=lambda key, value: {key: value}):
    def leading(source, target, steps):
        return [{"type": "sequence", "transformations": steps, "input": source, "output": target}]

    own, world = end("name", "own"), end("name", "world")
    levels = {
        "full": transforms([1, 4, 1, 1], [0, 8, 0, 0]),
        "small/er": transforms([1, 4, 2, 2], [0, 8, 0.5, 0.5]),
    }
    pixels = [axis | {"unit": None} for axis in AXES]
    return write_ome(
        path,
        "0.6",
        axes=None,
        coordinateSystems=[{"name": "world", "axes": AXES}, {"name": "own", "axes": pixels}],
        datasets=[
            {"path": name, "coordinateTransformations": leading(end("path", name), own, steps)}
            for name, steps in levels.items()
        ],
        coordinateTransformations=leading(own, world, onward),
    )


@pytest.mark.parametrize("end", [lambda key, value: {key: value}, lambda _, value: value])
def test_ome_zarr_0_6_is_placed_as_0_5_is(tmp_path, read, caplog, end):
    path = write_with_systems(tmp_path / "a", transforms([1, 10, 10, 10], [0, 0, 0, -3]), end)
    source, older = cp.open(path), cp.open(write_ome(tmp_path / "b", "0.5"))
    assert [source.info(0), source.info(1)] == [older.info(0), older.info(1)]
    assert cp.open(path / "small/er").info() == older.info(1)
    assert not caplog.text
    np.testing.assert_array_equal(read(source), DATA)


def test_a_rotation_in_ome_zarr_0_6_is_left_out_with_a_note(tmp_path, caplog):
    turn = {"type": "rotation", "rotation": np.eye(4)[[0, 1, 3, 2]].tolist()}
    info = cp.open(write_with_systems(tmp_path, [turn])).info(1)
    assert (info.voxel_size, info.offset) == ((1, 4, 2, 2), (0, 8, 0.5, 0.5))
    assert not any(info.units)
    assert "without its further rotation" in caplog.text


def test_a_scene_lists_its_images(tmp_path, server):
    moves = [
        {"type": "identity", "input": {"path": name, "name": "own"}, "output": {"name": "stage"}}
        for name in "ba"
    ]
    write_group(tmp_path, "0.6", {"scene": {"coordinateTransformations": moves}})
    for name in "ab":
        write_with_systems(tmp_path / name, [])
    for root in (tmp_path, server.url):
        assert list(members_of(root)) == ["a", "b"]
