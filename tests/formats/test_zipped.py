"""Stores in zip files."""

import zipfile

import numpy as np
import psutil
import pytest
import zarr

import chunkplan as cp
from tests.formats.writers import DATA, members_of, overwrite, write_group, write_ome


def pack(folder, path, prefix="", compression=zipfile.ZIP_STORED):
    with zipfile.ZipFile(path, "w", compression) as archive:
        for file in sorted(folder.rglob("*")):
            archive.write(file, prefix + file.relative_to(folder).as_posix())
    return path


@pytest.mark.parametrize(
    ("version", "prefix", "compression"),
    [("0.5", "", zipfile.ZIP_STORED), ("0.4", "a.zarr/", zipfile.ZIP_DEFLATED)],
)
def test_a_zipped_image_is_the_same_as_its_folder(tmp_path, read, version, prefix, compression):
    folder = write_ome(tmp_path / "a", version)
    write_group(folder / "labels", version, {"labels": ["cells"]})
    write_ome(folder / "labels/cells", version)
    path = pack(folder, tmp_path / "a.ozx", prefix, compression)
    source = cp.open(path)
    assert source.info(1) == cp.open(folder).info(1) == cp.open(path / prefix / "small/er").info()
    assert cp.open(source.labels[0].target).info().kind == "label"
    np.testing.assert_array_equal(read(source), DATA, strict=True)
    assert str(path) not in [file.path for file in psutil.Process().open_files()]


@pytest.mark.parametrize("compression", [zipfile.ZIP_STORED, zipfile.ZIP_DEFLATED])
@pytest.mark.filterwarnings("ignore:Duplicate name")
def test_shards_and_absent_chunks_in_a_zip_store(tmp_path, read, compression):
    path, expected = tmp_path / "a.zarr.zip", np.full_like(DATA[0], 7)
    expected[:4, :12] = DATA[0, :4, :12]
    with zarr.storage.ZipStore(path, mode="w", compression=compression) as store:
        options = {"chunks": (2, 4, 10), "shards": (4, 16, 20), "fill_value": 7}
        zarr.create_array(store, name="a", data=expected, **options).attrs["voxel_size"] = 2
        zarr.create_array(store, name="b/c", data=DATA)
    source = cp.open(members_of(path)["a"])
    assert source.info().voxel_size == (2, 2, 2)
    np.testing.assert_array_equal(read(source), expected)


def test_a_damaged_entry_fails_by_name(tmp_path, read):
    zarr.create_array(tmp_path / "a", data=DATA[0], chunks=(5, 24, 20), compressors=None)
    path = pack(tmp_path / "a", tmp_path / "a.zip")
    with zipfile.ZipFile(path) as archive:
        overwrite(path, archive.getinfo("c/1/0/0").header_offset + 200, b"torn")
    np.testing.assert_array_equal(read(path, 0, np.s_[:5]), DATA[0, :5])
    with pytest.raises(cp.ChunkplanError, match=r"a\.zip/c/1/0/0 is not readable.*CRC"):
        read(path)
    with pytest.raises(cp.ChunkplanError, match=r"a\.zip/b: "):
        cp.open(path / "b")


def test_a_zip_file_that_is_rewritten_is_read_anew(tmp_path, engine):
    array = zarr.create_array(tmp_path / "a", data=DATA[0], chunks=(5, 24, 20))
    p = cp.Pipeline(pack(tmp_path / "a", tmp_path / "a.zip"), engine=engine)
    p.read(0, np.s_[:5])
    array[:] = DATA[1]
    pack(tmp_path / "a", tmp_path / "a.zip")
    np.testing.assert_array_equal(p.read(), DATA[1])


def test_an_export_knows_the_zip_file_that_it_reads(tmp_path, engine):
    path = pack(write_ome(tmp_path / "a", "0.5"), tmp_path / "a.zarr")
    with pytest.raises(cp.ChunkplanError, match="is an input of this pipeline"):
        cp.export(cp.Pipeline(path, engine=engine), path, overwrite=True)
    assert zipfile.is_zipfile(path)
