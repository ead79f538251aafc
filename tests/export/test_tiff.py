"""OME-TIFF exports, read back by tifffile and checked against OME's schema."""

import functools
import json
import signal
from importlib.util import find_spec
from pathlib import Path

import h5py
import numpy as np
import pytest
import tifffile

import chunkplan as cp
from chunkplan import ops
from chunkplan._export.job import Export
from chunkplan._export.ome_tiff import OmeTiffWriter
from chunkplan._export.options import Options
from chunkplan._export.workspace import Workspace
from tests.export.stores import halved, noise, write_source
from tests.export.test_resuming import POSIX, Times, computed, partial_of, start
from tests.support.probes import TIMEOUT

LAYOUT = {"chunks": 16, "shards": 32, "levels": 3}
ARRAY = noise((128, 40))


@functools.cache
def schema():
    import xmlschema

    return xmlschema.XMLSchema(Path(find_spec("ome_types").origin).with_name("ome-2016-06.xsd"))


def pixels_of(path):
    with tifffile.TiffFile(path) as tif:
        schema().validate(tif.ome_metadata)
        # Bio-Formats would not take it for OME-XML.
        assert "&#" not in tif.ome_metadata
        return tifffile.xml2dict(tif.ome_metadata)["OME"]["Image"]["Pixels"]


def levels_of(path):
    with tifffile.TiffFile(path) as tif:
        assert (tif.is_bigtiff, tif.is_ome, len(tif.series)) == (True, True, 1)
        levels = tif.series[0].levels
        assert len(tif.pages.first.subifds or ()) == len(levels) - 1
        assert all(each.keyframe.is_tiled and each.keyframe.compression == 8 for each in levels)
        return [level.asarray() for level in levels]


def assert_holds(path, array, factors=(2, 2)):
    levels = levels_of(path)
    assert len(levels) == 3
    for level in levels:
        np.testing.assert_array_equal(level, array, strict=True)
        array = halved(array, factors)


def described(info):
    return info.shape, info.axes, info.voxel_size, info.offset, info.units, info.kind


@pytest.fixture
def out(tmp_path):
    return tmp_path / "out.ome.tif"


@pytest.fixture
def source(tmp_path):
    return write_source(tmp_path / "source.zarr", ARRAY, (8, 8))


@pytest.fixture
def times(make_engine, source):
    return lambda factor=2: cp.Pipeline(source, [Times(factor)], 8, engine=make_engine())


def test_a_calibrated_series_with_channels(engine, tmp_path, out):
    array = noise((2, 2, 3, 35, 50))
    array[0, 1] = 0
    metadata = {
        "axes": "TCZYX",
        "Channel": {"Name": ["DAPI <1>", "GFP µ"], "Color": [65535, -16776961]},
    }
    tifffile.imwrite(tmp_path / "in.ome.tif", array, metadata=metadata, photometric="minisblack")
    source = cp.open(
        tmp_path / "in.ome.tif",
        voxel_size=(5, 1, 2, 250, 500),
        units=("ms", None, "um", "nm", "nm"),
    )
    p = cp.Pipeline(source, engine=engine)
    assert cp.export(p, out, box=np.s_[:, :, :, 2:], **LAYOUT) == out
    assert_holds(out, array[..., 2:, :], (1, 1, 1, 2, 2))
    pixels = pixels_of(out)
    assert [pixels[f"PhysicalSize{axis}"] for axis in "ZYX"] == [2, 0.25, 0.5]
    assert {pixels[f"PhysicalSize{axis}Unit"] for axis in "ZYX"} == {"µm"}
    assert (pixels["TimeIncrement"], pixels["TimeIncrementUnit"]) == (5, "ms")
    assert pixels["Plane"]["PositionY"] == 0.5
    for key, values in metadata["Channel"].items():
        assert [each[key] for each in pixels["Channel"]] == values
    again = cp.open(out)
    assert (again.channels, again.num_levels) == (source.channels, 3)
    assert (again.info().voxel_size, again.info().units) == (p.info().voxel_size, p.info().units)
    assert (again.info().offset[3], again.info(1).voxel_size[2:]) == (500, (2, 500, 1000))
    assert sorted(each.name for each in tmp_path.iterdir()) == ["in.ome.tif", "out.ome.tif"]


@pytest.mark.parametrize(
    ("axes", "shape", "dtype", "stored"),
    [
        ("zcyx", (2, 3, 20, 33), "float32", "float32"),
        ("xyz", (33, 20, 3), "int32", "int32"),
        ("tczyx", (1, 1, 1, 20, 33), "float16", "float32"),
        ("yxc", (20, 33, 2), "int8", "int16"),
        ("zx", (4, 33), "float64", "float64"),
        ("yx", (33, 1), "uint32", "uint32"),
        ("x", (40,), "uint8", "uint8"),
        ("yx", (20, 33), "bool", "uint8"),
    ],
)
def test_it_opens_as_it_was(engine, out, report, axes, shape, dtype, stored):
    array = (noise(shape, int) - 125).astype(dtype)
    p = cp.Pipeline(cp.open(array, axes=axes, voxel_size=0.3), engine=engine)
    again = cp.Pipeline(cp.export(p, out, **LAYOUT), engine=engine)
    np.testing.assert_array_equal(again.read(), array.astype(stored), strict=True)
    assert (described(again.info()), again.num_levels) == (described(p.info()), 3)
    # A size with no unit would be taken for micrometres.
    assert "PhysicalSizeX" not in pixels_of(out)
    assert "Nothing to do" in report(p, out, **LAYOUT)


@pytest.mark.parametrize("samples", [3, 4])
def test_colour_is_interleaved(engine, out, samples):
    array = noise((2, 35, 50, samples), np.uint8)
    p = cp.Pipeline(cp.open(array, axes="tyxc"), engine=engine)
    assert_holds(cp.export(p, out, **LAYOUT), array, (1, 2, 2, 1))
    assert pixels_of(out)["Channel"]["SamplesPerPixel"] == samples
    with tifffile.TiffFile(out) as tif:
        assert (tif.series[0].axes, tif.pages.first.photometric.name) == ("TYXS", "RGB")
    again = cp.export(cp.Pipeline(out, engine=engine), out.with_name("AGAIN.TIFF"), **LAYOUT)
    assert_holds(again, array, (1, 2, 2, 1))


def test_classes_that_are_stored_last_are_no_colours(engine, tmp_path, out):
    array = noise((35, 50, 4), np.uint8)
    with h5py.File(tmp_path / "probabilities.h5", "w") as file:
        tags = json.dumps({"axes": [{"key": key} for key in "yxc"]})
        file.create_dataset("exported_data", data=array).attrs["axistags"] = tags
    cp.export(cp.Pipeline(tmp_path / "probabilities.h5", engine=engine), out)
    np.testing.assert_array_equal(tifffile.imread(out), np.moveaxis(array, -1, 0))


def test_a_black_channel_gets_no_colour(engine, tmp_path, out):
    metadata = {"axes": "YX", "Channel": {"Name": "phase", "Color": 255}}
    tifffile.imwrite(tmp_path / "in.ome.tif", noise((35, 50)), metadata=metadata)
    cp.export(cp.Pipeline(tmp_path / "in.ome.tif", engine=engine), out)
    assert {"Name", "Color"} & set(pixels_of(out)["Channel"]) == {"Name"}


def test_masks_and_labels_keep_their_kind_and_are_sampled(engine, source, out):
    p = cp.Pipeline(source, [ops.Threshold(100)], engine=engine)
    assert cp.open(cp.export(p, out, **LAYOUT)).info().kind == "mask"
    np.testing.assert_array_equal(levels_of(out)[1], ARRAY[::2, ::2] >= 100)
    assert cp.Pipeline.load(out).ops == p.ops
    labels = cp.Pipeline(cp.open(ARRAY, kind="label"), engine=engine)
    assert cp.open(cp.export(labels, out, overwrite=True, **LAYOUT)).info().kind == "label"
    np.testing.assert_array_equal(levels_of(out)[2], ARRAY[2::4, 2::4])


def test_the_default_pyramid_halves_y_and_x_alone(engine, out):
    source = cp.open(noise((300, 2, 600), np.uint8), voxel_size=(1, 9, 1))
    shapes = [each.shape for each in levels_of(cp.export(cp.Pipeline(source, engine=engine), out))]
    assert [shape[-1] for shape in shapes] == [600, 300, 150]
    assert {shape[0] for shape in shapes} == {300}


@pytest.mark.parametrize(
    ("dtype", "options", "message"),
    [
        ("int64", {}, "no OME-TIFF of int64; end the pipeline with a Cast"),
        ("complex64", {}, "no OME-TIFF of complex64"),
        ("uint8", {"chunks": 20}, "multiples of 16"),
        ("uint8", {"chunks": (2, 16, 16)}, "one plane"),
        ("uint8", {"ome_version": "0.4"}, "names a TIFF"),
    ],
)
def test_what_it_cannot_hold_is_refused_before_any_work(engine, out, dtype, options, message):
    p = cp.Pipeline(noise((2, 8, 8), dtype), engine=engine)
    with pytest.raises(cp.ChunkplanError, match=message):
        cp.export(p, out, **options)
    assert not list(out.parent.iterdir())


def test_an_edit_of_its_ome_xml_counts_and_is_kept(engine, out):
    p = cp.Pipeline(cp.open(ARRAY, voxel_size=0.5, units="um"), engine=engine)
    text = tifffile.tiffcomment(cp.export(p, out))
    tifffile.tiffcomment(out, text.replace('"0.5"', '"0.7"').encode())
    assert cp.open(out).info().voxel_size == (0.7, 0.7)
    with pytest.raises(cp.ChunkplanError, match="changed since, so it is never replaced"):
        cp.export(p, out, overwrite=True)


def test_nothing_but_an_export_is_replaced(times, engine, tmp_path, out):
    tifffile.imwrite(out, ARRAY, bigtiff=True)
    (tmp_path / "folder.tif").mkdir()
    before = out.read_bytes()
    for path, message in ((out, "is not an export"), (tmp_path / "folder.tif", "is not a file")):
        with pytest.raises(cp.ChunkplanError, match=message):
            cp.export(times(), path, overwrite=True)
    with pytest.raises(cp.ChunkplanError, match="is an input"):
        Export(
            cp.Pipeline(out, engine=engine), out, Options(overwrite=True, replaces_any_file=True)
        ).run()
    assert out.read_bytes() == before


def test_it_never_joins_the_planes_of_its_source(engine, tmp_path):
    for z in range(2):
        tifffile.imwrite(tmp_path / f"z{z}.tif", ARRAY)
    for target, name in (("", "out.tif"), ("z*.tif", "z.ome.tif"), ("z#.tif", "z9.tif")):
        p = cp.Pipeline(tmp_path / target, engine=engine)
        with pytest.raises(cp.ChunkplanError, match="would become one of the planes"):
            cp.export(p, tmp_path / name)
    assert tifffile.imread(cp.export(p, tmp_path / "out.tif")).shape == (2, *ARRAY.shape)


@pytest.mark.parametrize("damage", ["cut", "flipped"])
def test_a_finished_one_is_checked(times, out, damage):
    whole = cp.export(times(), out, **LAYOUT).read_bytes()
    cp.export(p := times(), out, **LAYOUT)
    assert computed(p) == 0
    with pytest.raises(cp.ChunkplanError, match=r"its recipe is another.*; overwrite to replace"):
        cp.export(times(3), out, **LAYOUT)
    out.write_bytes(whole[:-9] + (b"" if damage == "cut" else bytes(9)))
    with pytest.raises(cp.ChunkplanError, match=r"it is damaged.*; overwrite to replace"):
        cp.export(times(), out, **LAYOUT)
    assert cp.export(times(), out, overwrite=True, **LAYOUT).read_bytes() == whole


def test_it_resumes_and_keeps_the_old_file_meanwhile(times, out, monkeypatch):
    old = cp.export(times(3), out, **LAYOUT).read_bytes()
    options = LAYOUT | {"overwrite": True, "verify_chunks": 0}
    with monkeypatch.context() as patch:
        patch.setenv("STOP_AT", "96")
        patch.setenv("STOP_BY", "raising")
        with pytest.raises(cp.ChunkplanError, match="are kept in"):
            cp.export(times(), out, **options)
    assert out.read_bytes() == old
    (shard,) = partial_of(out).glob("image-*/0/0/0")
    shard.write_bytes(shard.read_bytes()[:-9] + bytes(9))
    # A shard of the first column has 16 blocks, and one of the second has 4.
    kept = sum(4 if each.name == "1" else 16 for each in shard.parents[1].glob("*/*")) - 16
    assert_holds(cp.export(p := times(), out, **options), ARRAY * 2)
    assert computed(p) == 80 - kept < 80
    assert not partial_of(out).exists()


def test_a_shard_that_is_damaged_before_it_is_copied_stops_it(times, out, monkeypatch):
    finish = OmeTiffWriter.finish

    def damaging(writer, *arguments):
        shard = writer.place / "0/3/1"
        shard.write_bytes(shard.read_bytes()[:-9] + bytes(9))
        return finish(writer, *arguments)

    with monkeypatch.context() as patch:
        patch.setattr(OmeTiffWriter, "finish", damaging)
        with pytest.raises(cp.ChunkplanError, match=r"is damaged\. Finished shards are kept"):
            cp.export(times(), out, **LAYOUT)
    assert not out.exists()
    assert not list(partial_of(out).rglob("assembled"))
    assert_holds(cp.export(times(), out, **LAYOUT), ARRAY * 2)


def test_a_stop_just_after_the_rename_leaves_nothing_behind(times, out, monkeypatch):
    commit = Workspace.commit

    def stopping(*arguments):
        commit(*arguments)
        raise KeyboardInterrupt

    monkeypatch.setattr(Workspace, "commit", stopping)
    with pytest.raises(KeyboardInterrupt):
        cp.export(times(), out, **LAYOUT)
    assert_holds(cp.export(times(), out, **LAYOUT), ARRAY * 2)
    assert not partial_of(out).exists()


@POSIX
def test_a_kill_while_the_file_is_put_together_loses_nothing(times, source, out):
    prelude = (
        f"LAYOUT = {LAYOUT}; import os; from chunkplan._export.job import Export; "
        "rows = iter(range(99)); "
        "Export._on_copied = lambda *_: next(rows) == 9 and os.kill(os.getpid(), 9)"
    )
    with start(source, out, prelude) as process:
        assert process.wait(TIMEOUT) == -signal.SIGKILL
    assert not out.exists()
    assert list(partial_of(out).rglob("assembled"))
    assert_holds(cp.export(p := times(), out, verify_chunks=0, **LAYOUT), ARRAY * 2)
    assert computed(p) == 0


def test_a_row_of_more_shards_than_files_may_be_open(engine, out):
    array = noise((17, 16 * 40))
    cp.export(cp.Pipeline(array, engine=engine), out, chunks=16, shards=(32, 16), levels=1)
    np.testing.assert_array_equal(tifffile.imread(out), array)


def test_the_command(run, source, out):
    arguments = ("export", source, str(out), "--op", "threshold:low=100", "--device", "cpu")
    status, printed, _ = run(*arguments, "--dry-run")
    assert (status, "OME-TIFF, 1 level" in printed, out.exists()) == (0, True, False)
    assert run(*arguments)[0] == 0
    np.testing.assert_array_equal(tifffile.imread(out), ARRAY >= 100)
    assert "Nothing to do" in run(*arguments)[1]
