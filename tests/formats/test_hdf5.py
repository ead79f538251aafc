"""Files written by h5py: plain, and laid out as ilastik and Imaris do."""

import json

import h5py
import hdf5plugin
import numpy as np
import pytest

import chunkplan as cp
from tests.formats.writers import members_of, overwrite, sum_in_another_process, write_imaris
from tests.support.probes import wait_until
from tests.support.reference import noise

VOLUME = noise((10, 24, 20), np.int16) * 200 - 9000
CHUNKS = {"chunks": (4, 8, 8), "fillvalue": 5}


@pytest.fixture
def path(tmp_path):
    return tmp_path / "a.h5"


def write(path, name, data, attributes=None, **options):
    with h5py.File(path, "a") as file:
        file.create_dataset(name, data=data, **options).attrs.update(attributes or {})


@pytest.mark.parametrize(
    "options",
    [
        {},
        {"dtype": ">i2"},
        CHUNKS,
        CHUNKS | {"compression": "gzip", "shuffle": True, "dtype": ">i2"},
        CHUNKS | {"compression": "gzip", "fletcher32": True},
        CHUNKS | {"compression": "lzf"},
        CHUNKS | {"scaleoffset": 0},
        CHUNKS | dict(hdf5plugin.LZ4()) | {"shuffle": True},
        CHUNKS | dict(hdf5plugin.Blosc()),
        CHUNKS | dict(hdf5plugin.Zstd()),
        CHUNKS | dict(hdf5plugin.Bitshuffle()),
    ],
    ids=str,
)
def test_each_layout_and_filter_is_read_as_h5py_reads_it(path, read, options):
    with h5py.File(path, "w", userblock_size=512) as file:
        dataset = file.create_dataset("g/image", VOLUME.shape, **{"dtype": "i2"} | options)
        dataset[:7] = VOLUME[:7]
        expected = dataset[:].astype("i2")
    np.testing.assert_array_equal(read(path), expected, strict=True)
    np.testing.assert_array_equal(read(cp.open(path, chunks=(3, 5, 7))), expected)


def test_of_uncompressed_chunks_only_the_plane_is_held(path, engine):
    data = noise((5, 100, 150), np.uint16)
    write(path, "a", data, chunks=(4, 64, 64))
    p = cp.Pipeline(path, engine=engine)
    np.testing.assert_array_equal(p.read(0, 3), data[3:4])
    assert engine.stats().held_bytes == data[3].nbytes


def test_lz4_needs_no_plugin(path):
    with h5py.File(path, "w") as file:
        file.create_dataset("a", (8, 8), "u1", chunks=(4, 8), fillvalue=2, **hdf5plugin.LZ4())[
            :4
        ] = 1
    assert sum_in_another_process(path, before="sys.modules['hdf5plugin'] = None") == 96


def test_a_filter_that_is_lacking_is_named(path):
    write(path, "a", None, shape=(8, 8), dtype="u1", compression=32999, allow_unknown_filter=True)
    with pytest.raises(cp.ChunkplanError, match="filter 32999"):
        cp.open(path)


@pytest.mark.parametrize("options", [{"compression": "gzip"}, {"fletcher32": True}])
def test_a_corrupt_chunk_fails_alone_and_by_name(path, engine, options):
    write(path, "a", VOLUME, **CHUNKS, **options)
    with h5py.File(path) as file:
        offset = file["a"].id.get_chunk_info_by_coord((4, 8, 0)).byte_offset
    whole = path.read_bytes()
    overwrite(path, offset + 60, b"torn")
    p = cp.Pipeline(path, engine=engine)
    with pytest.raises(cp.ChunkplanError, match=r"chunk \(1, 1, 0\) of .*a\.h5/a is corrupt"):
        p.read()
    assert p.plan().stages[0].compute == {(1, 1, 0)}
    path.write_bytes(whole)
    np.testing.assert_array_equal(p.read(), VOLUME)


def test_a_file_that_is_cut_short_is_never_read_as_zeros(path, read):
    write(path, "a", VOLUME)
    source = cp.open(path)
    path.write_bytes(path.read_bytes()[:-100])
    for target in (source, path):
        with pytest.raises(cp.ChunkplanError, match="truncated"):
            read(target)


def test_a_file_can_be_rewritten_while_it_is_open(path, read):
    write(path, "a", VOLUME)
    source = cp.open(path)
    read(source, 0, 0)
    with h5py.File(path, "w") as file:
        file["a"] = VOLUME[:, :5] + 1
        np.testing.assert_array_equal(read(path), VOLUME[:, :5] + 1)
    with pytest.raises(cp.ChunkplanError, match="has changed since it was opened"):
        read(source)


def test_several_images_are_listed_through_links_and_cycles(tmp_path, path, read):
    write(tmp_path / "other.h5", "far", VOLUME + 1)
    write(path, "group/raw", VOLUME)
    with h5py.File(path, "a") as file:
        file["linked"] = h5py.ExternalLink("other.h5", "/")
        file["group/loop"], file["dead"] = file["/"], h5py.SoftLink("/nothing")
        file["times"], file["names"] = np.arange(5), [[b"a"], [b"b"]]
    members = members_of(path)
    assert sorted(members) == ["group/raw", "linked/far"]
    np.testing.assert_array_equal(read(members["linked/far"]), VOLUME + 1)
    np.testing.assert_array_equal(read(path / "linked"), VOLUME + 1)
    with pytest.raises(cp.ChunkplanError, match=r"no group/cooked in a\.h5.*group/raw"):
        cp.open(path / "group/cooked")


def test_a_virtual_dataset_whose_file_has_gone_is_not_its_fill_value(tmp_path, path, read):
    write(tmp_path / "part.h5", "a", VOLUME)
    layout = h5py.VirtualLayout(VOLUME.shape, VOLUME.dtype)
    layout[:] = h5py.VirtualSource("part.h5", "a", VOLUME.shape)
    with h5py.File(path, "w") as file:
        file.create_virtual_dataset("a", layout)
    np.testing.assert_array_equal(read(path), VOLUME)
    source = cp.open(path)
    with h5py.File(tmp_path / "part.h5", "a") as file:
        file.move("a", "renamed")
    with pytest.raises(cp.ChunkplanError, match=r"part\.h5/a, which holds"):
        cp.open(path)
    (tmp_path / "part.h5").unlink()
    with pytest.raises(cp.ChunkplanError, match=r"part\.h5, which holds part of /a, is missing"):
        read(source)


def tags(**resolutions):
    return {
        "axistags": json.dumps(
            {"axes": [{"key": k, "resolution": r} for k, r in resolutions.items()]}
        )
    }


@pytest.mark.parametrize(
    ("attributes", "axes", "sizes", "units"),
    [
        ({"element_size_um": [2, 0.5, 0.25]}, "zyx", (2, 0.5, 0.25), "um"),
        ({"resolution": [40, 4, 4]}, "zyx", (40, 4, 4), None),
        (tags(x=0.5, y=0, c=0), "xyc", (0.5, 1, 1), None),
        (tags(z=0, y=0, x=0) | {"element_size_um": [2, 1, 1]}, "zyx", (2, 1, 1), "um"),
        (tags(t=0, z=0, y=0, x=0), "zyx", (1, 1, 1), None),
        ({"resolution": 16, "offset": 100, "units": "counts"}, "zyx", (1, 1, 1), None),
        (
            {"CLASS": "IMAGE", "INTERLACE_MODE": np.bytes_("INTERLACE_PIXEL")},
            "yxc",
            (1, 1, 1),
            None,
        ),
        ({"axes": "y, x, c"}, "yxc", (1, 1, 1), None),
        ({"DIMENSION_LABELS": ["t", "y", "x"]}, "tyx", (1, 1, 1), None),
    ],
)
def test_attributes_calibrate_it(path, attributes, axes, sizes, units):
    write(path, "a", VOLUME, attributes)
    info = cp.open(path).info()
    assert (info.axes, info.voxel_size, info.units) == (tuple(axes), sizes, (units,) * 3)
    assert not any(info.offset)


def test_imaris_is_cropped_and_stacked_in_numeric_order(tmp_path, read, engine):
    data, path = noise((11, 2, 3, 22, 20)), tmp_path / "a.ims"
    write_imaris(path, data)
    source = cp.open(path)
    info = source.info()
    assert (info.voxel_size, info.offset) == ((1, 1, 2, 0.5, 0.25), (0, 0, 1, 10.25, -4.875))
    assert source.info(1).offset == (0, 0, 1, 10.5, -4.75)
    assert (info.units[-1], source.info(1).voxel_size) == ("µm", (1, 1, 2, 1, 0.5))
    assert [each.color for each in source.channels] == ["#0000ff", "#ff8000"]
    assert [each.name for each in source.channels] == ["Kern é", None]
    np.testing.assert_array_equal(read(source), data)
    one = path / "DataSet/ResolutionLevel 1/TimePoint 3/Channel 1/Data"
    np.testing.assert_array_equal(read(one), data[3:4, 1:, :, ::2, ::2])
    with h5py.File(path, "a") as file:
        del file["DataSet/ResolutionLevel 0/TimePoint 4"]
    with pytest.raises(cp.ChunkplanError, match=r"TimePoint 4/Channel ./Data is missing"):
        read(path)
    # The read fails at its first bad chunk, while others may still have the file open.
    wait_until(lambda: not engine.stats().jobs)
    write_imaris(path, data[:1], suffix="1")
    np.testing.assert_array_equal(read(members_of(path)["DataSet1"]), data[:1])


def test_external_storage_that_is_cut_short_is_not_zeros(tmp_path, path, read):
    write(path, "a", VOLUME, external=[(str(tmp_path / "raw"), 0, VOLUME.nbytes)])
    np.testing.assert_array_equal(read(path), VOLUME)
    (tmp_path / "raw").write_bytes(VOLUME[:5].tobytes())
    with pytest.raises(cp.ChunkplanError, match="missing or cut short"):
        read(path)


def test_a_thumbnail_does_not_stand_in_for_a_dead_link(path):
    write(path, "thumb", VOLUME[0])
    with h5py.File(path, "a") as file:
        file["raw"] = h5py.ExternalLink("gone.h5", "/a")
    with pytest.raises(cp.ChunkplanError, match=r"raw \(in gone\.h5, which is missing"):
        cp.open(path)
