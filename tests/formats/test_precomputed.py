"""Volumes written by neuroglancer-scripts and by tensorstore."""

import json
from gzip import decompress

import numpy as np
import pytest
import tensorstore
from neuroglancer_scripts.file_accessor import FileAccessor
from neuroglancer_scripts.precomputed_io import get_IO_for_new_dataset

import chunkplan as cp
from tests.formats.writers import edit_json
from tests.support.reference import noise


def write(path, data, encoding="raw", **layout):
    """Two scales, the coarser listed first, in chunks that cut x in two."""
    levels = {"coarse": data[:, :, ::2, ::2], "fine": data}
    scales = [
        {
            "key": key,
            "size": list(level.shape[:0:-1]),
            "resolution": [side, side, 40],
            "voxel_offset": [0, 0, 0],
            "chunk_sizes": [[16, 32, 32]],
            "encoding": encoding,
            "compressed_segmentation_block_size": [8, 8, 8],
        }
        for (key, level), side in zip(levels.items(), (8, 4), strict=True)
    ]
    kind = "segmentation" if "segmentation" in encoding else "image"
    info = {"type": kind, "data_type": data.dtype.name, "num_channels": len(data), "scales": scales}
    writer = get_IO_for_new_dataset(info, FileAccessor(path, **layout))
    for key, level in levels.items():
        _, depth, rows, columns = level.shape
        for x in range(0, columns, 16):
            box = (x, min(x + 16, columns), 0, rows, 0, depth)
            writer.write_chunk(level[..., x : x + 16].copy(), key, box)
    return writer


@pytest.mark.parametrize(
    ("encoding", "dtype", "channels"),
    [("raw", "u2", 2), ("jpeg", "u1", 1), ("compressed_segmentation", "u8", 1)],
)
@pytest.mark.parametrize("flat", [True, False])
@pytest.mark.parametrize("gzip", [True, False])
def test_each_encoding_and_layout(tmp_path, server, read, encoding, dtype, channels, flat, gzip):
    writer = write(tmp_path, noise((channels, 6, 24, 20), dtype), encoding, flat=flat, gzip=gzip)
    parts = [writer.read_chunk("fine", (*x, 0, 24, 0, 6)) for x in ((0, 16), (16, 20))]
    for target in (tmp_path, f"precomputed://{server.url}"):
        source = cp.open(target)
        np.testing.assert_array_equal(read(source), np.concatenate(parts, -1), strict=True)
    info = source.info(1)
    assert (info.axes, info.voxel_size, info.units[1]) == (tuple("czyx"), (1, 40, 8, 8), "nm")
    assert info.kind == ("label" if dtype == "u8" else "image")
    assert cp.open(tmp_path / "coarse").info() == info
    chunk = next(
        path for path in (tmp_path / "fine").rglob("*") if path.is_file() and "0-16" in str(path)
    )
    chunk.write_bytes(chunk.read_bytes()[: chunk.stat().st_size // 2])
    with pytest.raises(cp.ChunkplanError, match=r"fine/0-16.0-24.0-6.* is corrupt"):
        read(tmp_path)


SHARDING = {
    "@type": "neuroglancer_uint64_sharded_v1",
    "hash": "identity",
    "preshift_bits": 1,
    "minishard_bits": 1,
    "shard_bits": 1,
    "data_encoding": "gzip",
    "minishard_index_encoding": "gzip",
}


@pytest.mark.parametrize("scale", [{}, {"encoding": "png"}, {"sharding": SHARDING}], ids=str)
def test_an_offset_volume_with_absent_chunks(tmp_path, server, read, scale):
    scale = {
        "size": [20, 24, 6],
        "chunk_size": [8, 8, 4],
        "resolution": [4, 5, 40],
        "voxel_offset": [-3, 100, 7],
    } | scale
    volume = {"type": "image", "data_type": "uint8", "num_channels": 1}
    spec = {
        "driver": "neuroglancer_precomputed",
        "multiscale_metadata": volume,
        "scale_metadata": scale,
    }
    store = (
        tensorstore.open(spec | {"kvstore": f"file://{tmp_path}/"}, create=True)
        .result()
        .translate_to[0]
        .T
    )
    data = noise((1, 6, 24, 20))
    data[:, :, 8:16] = 0
    store[:] = data
    for target in (tmp_path, server.url):
        np.testing.assert_array_equal(read(target), data)
        assert cp.open(target).info().offset == (0, 300, 502.5, -10)


def test_an_encoding_that_we_lack_is_named(tmp_path, caplog):
    write(tmp_path, noise((1, 6, 24, 20)))
    coarse, fine = json.loads((tmp_path / "info").read_text())["scales"]
    edit_json(tmp_path / "info", scales=[fine, coarse | {"encoding": "jxl"}])
    assert cp.open(tmp_path).num_levels == 1
    assert "'jxl' is not supported" in caplog.text
    edit_json(tmp_path / "info", scales=[fine | {"encoding": "compresso"}])
    with pytest.raises(cp.ChunkplanError, match="'compresso' is not supported"):
        cp.open(tmp_path)


def test_a_mesh_folder_is_not_a_volume(tmp_path):
    edit_json(tmp_path / "info", **{"@type": "neuroglancer_legacy_mesh"})
    with pytest.raises(cp.ChunkplanError, match=r"not that of a precomputed volume.*legacy_mesh"):
        cp.open(tmp_path)


def test_compressed_and_plain_chunks_may_be_mixed(tmp_path, server, read):
    data = noise((1, 6, 24, 20))
    write(tmp_path, data, flat=True, gzip=True)
    packed = tmp_path / "fine/16-20_0-24_0-6.gz"
    packed.with_suffix("").write_bytes(decompress(packed.read_bytes()))
    packed.unlink()
    for target in (tmp_path, server.url):
        source = cp.open(target)
        read(source, 0, np.s_[..., :16])
        np.testing.assert_array_equal(read(source), data)


def test_every_scale_starts_at_the_centre_of_its_first_voxel(tmp_path):
    write(tmp_path, noise((1, 6, 24, 20)))
    coarse, fine = json.loads((tmp_path / "info").read_text())["scales"]
    scales = [fine | {"voxel_offset": [10, 10, 10]}, coarse | {"voxel_offset": [5, 5, 10]}]
    edit_json(tmp_path / "info", scales=scales)
    source = cp.open(tmp_path)
    assert [source.info(i).offset for i in (0, 1)] == [(0, 420, 42, 42), (0, 420, 44, 44)]


def test_a_hidden_scale_opens_only_by_its_own_name(tmp_path, read):
    data = noise((1, 6, 24, 20))
    write(tmp_path, data)
    coarse, fine = json.loads((tmp_path / "info").read_text())["scales"]
    edit_json(tmp_path / "info", scales=[fine, coarse | {"hidden": True}])
    assert cp.open(tmp_path).num_levels == 1
    edit_json(tmp_path / "info", scales=[fine | {"hidden": True}, coarse])
    np.testing.assert_array_equal(read(tmp_path), data[..., ::2, ::2])
    np.testing.assert_array_equal(read(tmp_path / "fine"), data)
