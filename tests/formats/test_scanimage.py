"""Each page holds its own number, so that its place shows."""

import numpy as np
import pytest
import tifffile

import chunkplan as cp
from tests.formats.writers import members_of

FAST = {
    "hChannels.channelSave": "[1;3]",
    "hChannels.channelName": "{'GCaMP' 'Channel 2' 'tdTomato'}",
    "hChannels.channelMergeColor": "{'green' 'blue' 'red'}",
    "hFastZ.enable": "true",
    "hFastZ.discardFlybackFrames": "true",
    "hFastZ.numDiscardFlybackFrames": 1,
    "hStackManager.numSlices": 3,
    "hStackManager.framesPerSlice": 1,
    "hStackManager.zs": "[0 -5 -10]",
    "hRoiManager.scanFramePeriod": 0.05,
    "hRoiManager.imagingFovUm": "[-8 -6;8 -6;8 6;-8 6]",
    "objectiveResolution": 40,
}
SINCE_2020 = {
    "hChannels.channelSave": "[1 2]",
    "hStackManager.enable": "true",
    "hStackManager.stackMode": "'fast'",
    "hStackManager.numSlices": 9,
    "hStackManager.actualNumSlices": 3,
    "hStackManager.numFramesPerVolume": 3,
    "hStackManager.numFramesPerVolumeWithFlyback": 4,
}
OLDER = {
    "channelsSave": "[1;2]",
    "stackNumSlices": 3,
    "fastZEnable": 1,
    "fastZDiscardFlybackFrames": 1,
    "fastZNumDiscardFrames": 1,
}


def record(path, prefix, header, pages, first=0):
    lines = "".join(f"{prefix}.{key} = {value}\n" for key, value in header.items())
    with tifffile.TiffWriter(path, bigtiff=prefix == "SI") as tif:
        for page in range(first, first + pages):
            counter = f"frameNumbers = {page // 2 + 1:9}\n"
            texts = {
                "SI": {"software": lines, "description": counter},
                "state.acq": {"description": lines.replace(" = ", "=").replace("\n", "\r")},
            }.get(prefix, {"description": counter + lines})
            tif.write(np.full((4, 8), page, np.int16), metadata=None, **texts)


def volumes(count):
    """Of three slices and a flyback frame, in two channels."""
    return np.arange(count * 8).reshape(count, 4, 2)[:, :3]


def slow(slices, repeats):
    return np.arange(slices * repeats * 2).reshape(slices, repeats, 2).swapaxes(0, 1)


THREE = {"numberOfChannelsSave": 2, "numberOfFrames": 5, "numberOfZSlices": 1}
SLOW = FAST | {"hFastZ.enable": "false", "hStackManager.framesPerSlice": 4}


@pytest.mark.parametrize(
    ("prefix", "header", "pages", "axes", "expected"),
    [
        ("state.acq", THREE, 10, "tc", np.arange(10).reshape(5, 2)),
        ("state.acq", THREE, 2, "c", np.arange(2)),
        ("state.acq", THREE | {"numberOfZSlices": 3}, 30, "tzc", slow(3, 5)),
        ("state.acq", THREE | {"numberOfZSlices": 3, "averaging": 1}, 6, "zc", slow(3, 1)[0]),
        ("scanimage.SI4", OLDER, 16, "tzc", volumes(2)),
        ("scanimage.SI5", OLDER, 14, "tzc", volumes(2)),
        ("scanimage.SI", FAST, 16, "tzc", volumes(2)),
        ("SI", FAST, 26, "tzc", volumes(3)),
        ("SI", SLOW, 24, "tzc", slow(3, 4)),
        ("SI", SLOW, 18, "tzc", slow(2, 4)),
        ("SI", SLOW | {"hScan2D.logAverageFactor": 2}, 12, "tzc", slow(3, 2)),
        ("SI", SINCE_2020, 16, "tzc", volumes(2)),
        ("SI", SINCE_2020 | {"hStackManager.enable": "false"}, 6, "tc", np.arange(6).reshape(3, 2)),
        (
            "SI",
            {"hChannels.channelSave": 2, "hStackManager.framesPerSlice": "Inf"},
            3,
            "t",
            range(3),
        ),
    ],
)
def test_pages_become_frames_slices_and_channels(
    tmp_path, read, prefix, header, pages, axes, expected
):
    record(tmp_path / "a.tif", prefix, header, pages)
    source = cp.open(tmp_path / "a.tif")
    assert source.info().axes == tuple(axes + "yx")
    np.testing.assert_array_equal(read(source)[..., 0, 0], expected)


def test_sizes_and_channels(tmp_path):
    record(tmp_path / "a.tif", "SI", FAST, 16)
    source = cp.open(tmp_path / "a.tif")
    assert source.info().voxel_size == (0.2, 5, 1, 3, 2)
    assert source.info().units == ("s", "um", None, "um", "um")
    assert source.channels == (("GCaMP", "#00ff00"), ("tdTomato", "#ff0000"))
    doubtful = {"objectiveResolution": 15, "hStackManager.zs": "[0 5 50]"}
    record(tmp_path / "b.tif", "SI", FAST | doubtful, 16)
    assert cp.open(tmp_path / "b.tif").info().units == ("s", None, None, None, None)


def test_a_recording_goes_on_across_files_that_end_within_a_volume(tmp_path, read):
    for acquisition in (1, 2, 3, 4):
        for part, (first, pages) in enumerate([(0, 10), (10, 10), (20, 4)], 1):
            record(tmp_path / f"a_{acquisition:05}_{part:05}.tif", "SI", FAST, pages, first)
    members = members_of(tmp_path)
    assert list(members) == [f"a_0000{acquisition}_#.tif" for acquisition in (1, 2, 3, 4)]
    source = cp.open(members["a_00002_#.tif"])
    assert not source.notes
    np.testing.assert_array_equal(read(source)[..., 0, 0], volumes(3))
    np.testing.assert_array_equal(
        read(tmp_path / "*.tif")[..., 0, 0], np.tile(volumes(3), (4, 1, 1))
    )


def test_a_later_file_alone_starts_at_its_first_whole_volume(tmp_path, read, caplog):
    record(tmp_path / "a.tif", "SI", FAST, 22, first=10)
    np.testing.assert_array_equal(read(tmp_path / "a.tif")[..., 0, 0], volumes(4)[2:])
    assert "6 of its pages make no whole volume" in caplog.text


def test_trials_that_stop_within_a_volume_do_not_shift_the_next(tmp_path, read):
    for trial, pages in enumerate([10, 20, 8]):
        record(tmp_path / f"a_{trial:05}.tif", "SI", FAST, pages)
    expected = np.concatenate([volumes(1), volumes(2), volumes(1)])
    np.testing.assert_array_equal(read(tmp_path)[..., 0, 0], expected)


def test_a_file_that_is_lost_from_a_recording_does_not_shift_the_slices(tmp_path, read):
    for part in (0, 1, 3):
        record(tmp_path / f"a_00001_{part:05}.tif", "SI", FAST, 10, 10 * part)
    with pytest.raises(cp.ChunkplanError, match=r"00003\.tif does not go on where"):
        read(tmp_path)
