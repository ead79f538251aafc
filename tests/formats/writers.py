"""Files that several tests need."""

import json
import subprocess
import sys

import h5py
import numpy as np
import pytest
import zarr

import chunkplan as cp
from tests.support.reference import noise

DATA = noise((2, 10, 24, 20), np.uint16)
AXES = [
    {"name": "Dye", "type": "channel"},
    *({"name": name, "type": "space", "unit": "nanometer"} for name in "zyx"),
]


def transforms(scale, translation):
    return [{"type": "scale", "scale": scale}, {"type": "translation", "translation": translation}]


def write_group(path, version, attributes):
    group = zarr.open_group(path, mode="a", zarr_format=2 if version == "0.4" else 3)
    group.attrs.update(
        attributes if version == "0.4" else {"ome": {"version": version} | attributes}
    )
    return group


def write_ome(path, version, extra=None, **changes):
    image = {
        "version": version,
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
    group = write_group(path, version, {"multiscales": [image]} | (extra or {}))
    for name, data in (("full", DATA), ("small/er", DATA[:, :, ::2, ::2])):
        group.create_array(name, data=data, chunks=(1, 4, 8, 8))
    return path


def write_imaris(path, data, suffix=""):
    """Padded to whole chunks, and with every attribute an array of characters."""

    def describe(group, **values):
        for name, value in values.items():
            group.attrs[name] = np.frombuffer(str(value).encode(), "S1")

    with h5py.File(path, "a") as file:
        for level, voxels in enumerate((data, data[..., ::2, ::2])):
            for t, c in np.ndindex(data.shape[:2]):
                group = file.create_group(
                    f"DataSet{suffix}/ResolutionLevel {level}/TimePoint {t}/Channel {c}"
                )
                describe(
                    group,
                    **dict(
                        zip(
                            ("ImageSizeZ", "ImageSizeY", "ImageSizeX"),
                            voxels.shape[2:],
                            strict=True,
                        )
                    ),
                )
                padded = np.pad(voxels[t, c], [(0, -side % 8) for side in voxels.shape[2:]])
                group.create_dataset("Data", data=padded, chunks=(8, 8, 8), compression="gzip")
        info = file.create_group(f"DataSetInfo{suffix}")
        extents = {
            "ExtMin0": -5,
            "ExtMax0": 0,
            "ExtMin1": 10,
            "ExtMax1": 21,
            "ExtMin2": 0,
            "ExtMax2": 6,
        }
        describe(info.create_group("Image"), Unit="µm", **extents)
        describe(info.create_group("Channel 0"), Name="Kern é", Color="0.000 0.000 1.000")
        describe(info.create_group("Channel 1"), Name="(name not specified)", Color="1 0.5 0")


def edit_json(path, **changes):
    """An ellipsis removes its key."""
    content = (json.loads(path.read_text()) if path.exists() else {}) | changes
    path.write_text(json.dumps({key: value for key, value in content.items() if value is not ...}))


def members_of(target):
    """What `open` takes for each image that the error lists."""
    with pytest.raises(cp.ChunkplanError, match=r"holds \d+ images") as caught:
        cp.open(target)
    assert all(member.name in str(caught.value) for member in caught.value.members)
    return {member.name: member.target for member in caught.value.members}


def overwrite(path, offset, content):
    with path.open("r+b") as file:
        file.seek(offset)
        file.write(content)


def sum_in_another_process(target, before="pass"):
    code = f"import sys, chunkplan; {before}; print(chunkplan.Pipeline(sys.argv[1]).read().sum())"
    ran = subprocess.run([sys.executable, "-c", code, target], capture_output=True, text=True)
    assert ran.returncode == 0, ran.stderr
    return int(ran.stdout)
