"""An N5 dataset, pyramid or set of channels."""

from __future__ import annotations

import re
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from chunkplan._errors import ChunkError, SourceError
from chunkplan._formats import limits
from chunkplan._formats.assembled import Stack
from chunkplan._formats.attributes import channels_of, first_of, plain_level
from chunkplan._formats.metadata import Axis, described
from chunkplan._formats.n5.calibration import INHERITED, infos_of, transform_of
from chunkplan._formats.n5.dataset import FILE, is_dataset, voxels_of
from chunkplan._formats.place import OnDisk, Place, paths_of
from chunkplan._formats.stored import Level, StoredSource, missing_levels
from chunkplan._graph.source import Files

_MOST_CHANNELS = 256
_TIME_LAPSE = list("xyzt")


def is_image(place: Place) -> bool:
    """A dataset or a pyramid. Groups need not have attributes."""
    attributes = place.json(FILE)
    if is_dataset(attributes) or (attributes or {}).get("multiscales"):
        return True
    return is_dataset(place.json(f"s0/{FILE}"))


def open_image(place: Place) -> StoredSource:
    """A dataset that is one level of a pyramid brings the coarser levels."""
    datasets, notes = _datasets(place), []
    if place in datasets:
        try:
            if place in (siblings := _datasets(place / "..")):
                datasets = siblings
            elif not is_dataset(group := (place / "..").json(FILE) or {}):
                datasets[place] = _inherited(group) | datasets[place]
        except (SourceError, ChunkError) as error:
            notes.append(f"The metadata of the group above is left out: {error}.")
    first = place if place in datasets else next(iter(datasets))
    if not is_dataset(datasets[first]):
        raise SourceError(f"there is no N5 dataset at {first}")
    present = {each: own for each, own in datasets.items() if is_dataset(own)}
    coarser = list(datasets)[list(datasets).index(first) :]
    notes += missing_levels([each.name for each in coarser if each not in present])
    levels = _levels(present)[list(present).index(first) :]
    if len(levels) == 1 and "axistags" in present[first]:
        # ilastik lists the axes in C order, even in N5.
        levels = [plain_level(levels[0].voxels, present[first], None, notes)]
    channels = channels_of(present[first], levels[0].info)
    files = _files([each for each in coarser if each in present], around=place)
    return StoredSource(place.title, "N5", levels, channels, notes, files=files)


def open_channels(place: Place) -> StoredSource | None:
    """n5-viewer's c0, c1 and so on, if they lie on one grid and nothing else is beside them."""
    names = [f"c{i}" for i in place.numbered(f"c{{}}/s0/{FILE}", _MOST_CHANNELS)]
    if not names or not set(place.folders()) <= set(names):
        return None
    if len(names) == 1:
        return open_image(place / names[0])
    listed = place.each(lambda name: _datasets(place / name), names)
    if not all(is_dataset(own) for datasets in listed for own in datasets.values()):
        return None
    pyramids = list(map(_levels, listed))
    grids = {tuple(level.info for level in pyramid) for pyramid in pyramids}
    if len(grids) > 1 or "c" in pyramids[0][0].info.axes:
        return None
    levels = list(map(_stacked, zip(*pyramids, strict=True)))
    files = _files([each for datasets in listed for each in datasets], around=place)
    return StoredSource(place.title, "N5", levels, files=files)


def _files(datasets: Sequence[Place], around: Place) -> Files:
    """With the attributes of the groups just above."""
    above = dict.fromkeys(paths_of(each / ".." / FILE for each in (*datasets, around)))
    return Files((*paths_of(datasets), *filter(Path.is_file, above)), around=paths_of([around]))


def _stacked(channels: Sequence[Level]) -> Level:
    first, info = channels[0]
    voxels = Stack((len(channels),), first, lambda index: channels[index[0]].voxels)
    axes = map(Axis, info.voxel_size, info.offset, info.units)
    return Level(
        voxels, described(voxels, ("c", *info.axes), dict(zip(info.axes, axes, strict=True)))
    )


def _datasets(place: Place) -> dict[Place, dict[str, Any]]:
    """Finest first, each with its attributes and what the groups above say of it."""
    group = place.json(FILE) or {}
    if is_dataset(group):
        return {place: group}
    if is_channel := re.fullmatch(r"c\d+", place.name):
        group = ((place / "..").json(FILE) or {}) | group
    if group.get("multiscales"):
        image = group["multiscales"][0]
    else:
        numbers = place.numbered(f"s{{}}/{FILE}", limits.MOST_LEVELS)
        if isinstance(place, OnDisk):
            listed = (int(name[1:]) for name in place.folders() if re.fullmatch(r"s1?\d", name))
            numbers = range(max(len(numbers), 1 + max(listed, default=-1)))
        image = {"datasets": [{"path": f"s{i}"} for i in numbers]}
    limits.check_levels(len(image["datasets"]))
    place.expect(*(f"{each['path']}/{FILE}" for each in image["datasets"]))
    scales = dict(enumerate(first_of(group, "scales", "downsamplingFactors") or ()))
    datasets = {}
    for level, entry in enumerate(image["datasets"]):
        own = (place / entry["path"]).json(FILE) or {}
        shared = _inherited(group)
        shared |= {
            "downsamplingFactors": scales.get(level),
            "transform": transform_of(image, entry),
        }
        if is_channel and len(own.get("dimensions", ())) == len(_TIME_LAPSE):
            shared.setdefault("axes", _TIME_LAPSE)
        datasets[place / entry["path"]] = shared | own
    return datasets


def _inherited(group: dict[str, Any]) -> dict[str, Any]:
    return {key: group[key] for key in INHERITED if key in group}


def _levels(datasets: dict[Place, dict[str, Any]]) -> list[Level]:
    arrays = [voxels_of(place, attributes) for place, attributes in datasets.items()]
    return list(map(Level, arrays, infos_of(arrays, list(datasets.values()))))
