"""Containers written by z5."""

import shutil
import struct

import imagecodecs
import numpy as np
import pytest
import z5py

import chunkplan as cp
from tests.formats.writers import edit_json, members_of, transforms
from tests.support.reference import noise

VOLUME = noise((10, 24, 20), np.uint16) * 300
LEVELS = {"s0": VOLUME, "s1": VOLUME[:, ::2, ::2]}


def write(path, datasets, compression="gzip"):
    file = z5py.File(str(path), "a", use_zarr_format=False)
    for name, data in datasets.items():
        file.create_dataset(name, data=data.copy(), chunks=(4, 8, 8), compression=compression)


@pytest.mark.parametrize("compression", ["raw", "gzip", "bzip2", "xz", "blosc", "lz4"])
def test_each_compression_is_read_and_a_torn_block_is_named(tmp_path, server, read, compression):
    write(tmp_path / "a.n5", {"raw": VOLUME}, compression)
    (tmp_path / "a.n5/raw/2/0/0").unlink()
    expected = VOLUME.copy()
    expected[:4, :8, 16:] = 0
    for target in (tmp_path / "a.n5", f"{server.url}/a.n5/raw"):
        np.testing.assert_array_equal(read(target), expected, strict=True)
    block = tmp_path / "a.n5/raw/0/1/2"
    block.write_bytes(block.read_bytes()[:-20])
    with pytest.raises(cp.ChunkplanError, match="raw/0/1/2"):
        read(tmp_path / "a.n5")


def test_java_s_stream_of_lz4_blocks(tmp_path, read):
    data = VOLUME[:4, :8, :8]
    write(tmp_path / "a.n5", {"raw": data}, "lz4")
    voxels = data.astype(">u2").tobytes()
    blocks = [
        (0x20, imagecodecs.lz4_encode(voxels[:300]), 300),
        (0x10, voxels[300:], 212),
        (0x10, b"", 0),
    ]
    stream = b"".join(
        b"LZ4Block" + struct.pack("<Biii", method, len(block), size, 0) + block
        for method, block, size in blocks
    )
    (tmp_path / "a.n5/raw/0/0/0").write_bytes(struct.pack(">HH3I", 0, 3, 8, 8, 4) + stream)
    np.testing.assert_array_equal(read(tmp_path / "a.n5"), data)


RESOLUTION = {"pixelResolution": {"dimensions": [0.1, 0.2, 3], "unit": "um"}}
FACTORS = {"downsamplingFactors": [2, 2, 1]}


# As Fiji writes it, x first.
NGFF = {
    "multiscales": [
        {
            "axes": [{"name": name, "type": "space", "unit": "um"} for name in "xyz"],
            "datasets": [
                {"path": "s0", "coordinateTransformations": transforms([0.1, 0.2, 3], [0, 0, 0])},
                {
                    "path": "s1",
                    "coordinateTransformations": transforms([0.2, 0.4, 3], [0.05, 0.1, 0]),
                },
            ],
        }
    ]
}


def cosem(scale, translate):
    return {
        "transform": {
            "axes": list("zyx"),
            "scale": scale,
            "translate": translate,
            "units": ["um"] * 3,
        }
    }


@pytest.mark.parametrize(
    ("group", "fine", "coarse"),
    [
        ({}, RESOLUTION, RESOLUTION | FACTORS),
        ({}, RESOLUTION, FACTORS),
        ({}, RESOLUTION, {}),
        (NGFF, {}, {}),
        (
            {},
            {"resolution": [0.1, 0.2, 3], "units": ["um"] * 3},
            {"resolution": [0.1, 0.2, 3]} | FACTORS,
        ),
        (RESOLUTION | {"scales": [[1, 1, 1], [2, 2, 1]]}, {}, {}),
        ({"resolution": [0.1, 0.2, 3], "units": ["um"] * 3, "axes": list("xyz")}, {}, FACTORS),
        ({}, cosem([3, 0.2, 0.1], [0, 0, 0]), cosem([3, 0.4, 0.2], [0, 0.1, 0.05])),
        (
            {
                "multiscales": [
                    {
                        "datasets": [
                            {"path": "s0"} | cosem([3, 0.2, 0.1], [0, 0, 0]),
                            {"path": "s1"} | cosem([3, 0.4, 0.2], [0, 0.1, 0.05]),
                        ]
                    }
                ]
            },
            {},
            {},
        ),
    ],
)
def test_each_dialect_gives_the_same_pyramid(tmp_path, server, read, group, fine, coarse):
    write(tmp_path / "a.n5", LEVELS)
    for name, attributes in {"": group, "s0": fine, "s1": coarse}.items():
        edit_json(tmp_path / "a.n5" / name / "attributes.json", **attributes)
    for root in (tmp_path, server.url):
        source = cp.open(f"{root}/a.n5")
        assert source.info().voxel_size == (3, 0.2, 0.1)
        info = source.info(1)
        assert (info.voxel_size, info.units) == ((3, 0.4, 0.2), ("um",) * 3)
        assert info.offset == pytest.approx((0, 0.1, 0.05))
        assert cp.open(f"{root}/a.n5/s1").info() == info
        np.testing.assert_array_equal(read(source, 1), LEVELS["s1"])


def test_n5_viewer_s_channels_are_one_image(tmp_path, server, read):
    write(tmp_path / "a.n5", {f"c{c}/{s}": data + c for c in (0, 1) for s, data in LEVELS.items()})
    edit_json(tmp_path / "a.n5/attributes.json", **RESOLUTION)
    for root in (tmp_path, server.url):
        source = cp.open(f"{root}/a.n5")
        assert (source.info(1).axes, source.info(1).voxel_size) == (tuple("czyx"), (1, 3, 0.4, 0.2))
        np.testing.assert_array_equal(read(source), [VOLUME, VOLUME + 1])
    shutil.rmtree(tmp_path / "a.n5/c1/s1")
    assert list(members_of(tmp_path / "a.n5")) == ["c0", "c1"]


def test_groups_need_no_attributes(tmp_path):
    write(tmp_path / "a.n5", {"em/raw/s0": VOLUME, "labels/ids": VOLUME})
    for group in ("", "em", "em/raw", "labels"):
        (tmp_path / "a.n5" / group / "attributes.json").unlink(missing_ok=True)
    assert list(members_of(tmp_path / "a.n5")) == ["em/raw", "labels/ids"]


@pytest.mark.parametrize(
    ("changes", "cause"),
    [({"compression": {"type": "jpeg"}}, "'jpeg'"), ({"isLabelMultiset": True}, "multisets")],
)
def test_what_is_not_supported_is_named(tmp_path, changes, cause):
    write(tmp_path / "a.n5", {"raw": VOLUME})
    edit_json(tmp_path / "a.n5/raw/attributes.json", **changes)
    with pytest.raises(cp.ChunkplanError, match=cause):
        cp.open(tmp_path / "a.n5")


def test_n5_viewer_s_fourth_axis_is_time(tmp_path):
    for channel in ("c0", "c1"):
        z5py.File(str(tmp_path / "a.n5"), "a").create_dataset(
            f"{channel}/s0", data=np.ones((5, 4, 6, 8))
        )
    edit_json(tmp_path / "a.n5/attributes.json", **RESOLUTION)
    info = cp.open(tmp_path / "a.n5").info()
    assert (info.axes, info.voxel_size) == (tuple("ctzyx"), (1, 1, 3, 0.2, 0.1))


def test_the_finest_level_may_itself_be_downsampled(tmp_path):
    write(tmp_path / "a.n5", LEVELS)
    factors = [[2, 2, 1], [4, 4, 1]]
    edit_json(tmp_path / "a.n5/attributes.json", resolution=[4, 4, 40], downsamplingFactors=factors)
    source = cp.open(tmp_path / "a.n5")
    assert [source.info(level).voxel_size for level in (0, 1)] == [(40, 8, 8), (40, 16, 16)]


def test_a_partial_download_keeps_its_calibration(tmp_path, caplog):
    write(tmp_path / "a.n5", {"s0": VOLUME})
    edit_json(tmp_path / "a.n5/attributes.json", **NGFF)
    assert cp.open(tmp_path / "a.n5").info().voxel_size == (3, 0.2, 0.1)
    assert "s1 are listed" in caplog.text


def test_a_dataset_takes_what_its_group_says(tmp_path):
    write(tmp_path / "a.n5", {"raw": VOLUME, "s1": VOLUME})
    edit_json(tmp_path / "a.n5/attributes.json", scales=[[1, 1, 1], [2, 2, 1]], **RESOLUTION)
    sizes = [cp.open(tmp_path / "a.n5" / name).info().voxel_size for name in ("raw", "s1")]
    assert sizes == [(3, 0.2, 0.1), (3, 0.4, 0.2)]
