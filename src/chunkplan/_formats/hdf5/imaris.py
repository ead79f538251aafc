"""Imaris 5.5 files."""

from __future__ import annotations

import re
from collections.abc import Mapping, Sequence
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

from chunkplan._errors import SourceError
from chunkplan._formats import limits
from chunkplan._formats.assembled import Stack
from chunkplan._formats.hdf5.dataset import DatasetVoxels
from chunkplan._formats.hdf5.links import linked_files
from chunkplan._formats.members import only
from chunkplan._formats.metadata import Axis, channel, described, downsampled, number, text_of
from chunkplan._formats.stored import Level, StoredSource
from chunkplan._formats.voxels import Voxels
from chunkplan._graph.source import Channel, Files, Member

_INNER = re.compile(
    r"(?:DataSet(?P<image>\d*)(?:/ResolutionLevel (?P<level>\d+)"
    r"(?:/TimePoint (?P<time>\d+)(?:/Channel (?P<channel>\d+)(?:/Data)?)?)?)?)?"
)


def claims(file: Any, inner: str) -> bool:
    return "DataSet/ResolutionLevel 0/TimePoint 0" in file and bool(_INNER.fullmatch(inner))


def open_image(path: Path, file: Any, inner: str) -> StoredSource:
    names = [name for name in file if re.fullmatch(r"DataSet\d*", name)]
    chosen = inner or only([Member(name, f"{path}/{name}") for name in names], path).name
    if chosen not in file or (match := _INNER.fullmatch(chosen)) is None:
        raise SourceError(f"there is no {inner} in {path.name}")
    root, info = f"DataSet{match['image']}", file.get(f"DataSetInfo{match['image']}", {})
    resolutions = _numbers(file[root], "ResolutionLevel")
    limits.check_levels(len(resolutions))
    finest_group = file[f"{root}/ResolutionLevel 0"]
    times = [int(match["time"])] if match["time"] else _numbers(finest_group, "TimePoint")
    first_time = finest_group["TimePoint 0"]
    channels = [int(match["channel"])] if match["channel"] else _numbers(first_time, "Channel")
    image = _texts(info.get("Image"))
    arrays = [
        _voxels(path, file, f"{root}/ResolutionLevel {r}", times, channels, image if r == 0 else {})
        for r in resolutions
    ]
    finest = described(arrays[0], "tczyx", _extents(image, arrays[0].shape[2:]))
    # Every level spans the same extent.
    levels = [
        Level(each, downsampled(finest, each, np.divide(finest.shape, each.shape).tolist()))
        for each in arrays[int(match["level"] or 0) :]
    ]
    looks = [_channel(info.get(f"Channel {c}")) for c in channels]
    files = Files((path,), chosen, linked=partial(linked_files, path))
    return StoredSource(f"{path.name}/{inner}".rstrip("/"), "Imaris", levels, looks, files=files)


def _numbers(group: Any, word: str) -> list[int]:
    """From 0 to the highest, so that one that is missing fails rather than shifts the rest."""
    found = (re.fullmatch(rf"{word} (\d{{1,6}})", name) for name in group)
    return list(range(1 + max((int(each[1]) for each in found if each), default=0)))


def _voxels(
    path: Path,
    file: Any,
    level: str,
    times: Sequence[int],
    channels: Sequence[int],
    image: Mapping[str, str],
) -> Voxels:
    def group_at(index: Sequence[int]) -> str:
        return f"{level}/TimePoint {times[index[0]]}/Channel {channels[index[1]]}"

    name = f"{group_at((0, 0))}/Data"
    if (dataset := file.get(name)) is None:
        raise SourceError(f"its {name} is missing, or is in a file that is")
    # The data are padded to whole chunks.
    sizes = _texts(file[group_at((0, 0))])
    shape = tuple(
        int(number(sizes.get(f"ImageSize{axis}", image.get(axis)), stored))
        for axis, stored in zip("ZYX", dataset.shape, strict=True)
    )
    first = DatasetVoxels(path, name, dataset, shape)
    return Stack((len(times), len(channels)), first, lambda i: first.named(f"{group_at(i)}/Data"))


def _extents(image: Mapping[str, str], shape: Sequence[int]) -> dict[str, Axis]:
    calibration = {}
    for position, (letter, side) in enumerate(zip("xyz", shape[::-1], strict=True)):
        low, high = (
            number(image.get(f"Ext{end}{position}", "").replace(",", "."), 0.0)
            for end in ("Min", "Max")
        )
        size = (high - low) / side
        # The extents are the outer faces of the first and the last voxel.
        calibration[letter] = Axis(size, low + size / 2, text_of(image.get("Unit")) or "um")
    return calibration


def _channel(group: Any) -> Channel:
    values = _texts(group)
    name = values.get("Name", "")
    return channel(
        None if name == "(name not specified)" else name, values.get("Color", "").split()
    )


def _texts(group: Any) -> dict[str, str]:
    """Attributes are arrays of single characters."""
    texts = {}
    for key in () if group is None else group.attrs:
        try:
            value = np.asarray(group.attrs[key])
        except OSError:
            continue
        if value.dtype.kind != "S":
            texts[key] = "".join(map(str, value.reshape(-1)))
            continue
        content = value.tobytes().rstrip(b"\0")
        try:
            texts[key] = content.decode().strip()
        except UnicodeDecodeError:
            texts[key] = content.decode("latin-1").strip()
    return texts
