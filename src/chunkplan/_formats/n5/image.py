"""An N5 dataset, pyramid or set of channels, with its calibration."""

from __future__ import annotations

import itertools
import re
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

from chunkplan._formats import limits
from chunkplan._formats.attributes import cosem_transform, first_of
from chunkplan._formats.metadata import (
    Axis,
    axes_named,
    calibration_of,
    described,
    downsampled,
    number,
)
from chunkplan._formats.n5.dataset import FILE, is_dataset, voxels_of
from chunkplan._formats.place import Place
from chunkplan._formats.stored import Level, StoredSource
from chunkplan._formats.voxels import Stack, Voxels
from chunkplan._grid import ArrayInfo

_PROBES_PER_ROUND = 8
_MOST_CHANNELS = 256
# What a group's attributes say for all the datasets in it.
_INHERITED = ("pixelResolution", "resolution", "offset", "units", "axes")


class _Dataset(NamedTuple):
    place: Place
    attributes: dict[str, Any]


def is_image(place: Place) -> bool:
    """A dataset or a pyramid. Groups need not have attributes."""
    attributes = place.json(FILE)
    if is_dataset(attributes) or (attributes or {}).get("multiscales"):
        return True
    return is_dataset(place.json(f"s0/{FILE}"))


def has_channels(place: Place) -> bool:
    """n5-viewer's c0, c1 and so on, with nothing else beside them."""
    is_alone = all(re.fullmatch(r"c\d+", name) for name in place.folders())
    return is_alone and is_dataset(place.json(f"c0/s0/{FILE}"))


def open_image(place: Place) -> StoredSource:
    datasets, first = _datasets(place), 0
    if is_dataset(place.json(FILE)):
        for group, _ in place.ancestors(1):
            siblings = _datasets(group) if not is_dataset(group.json(FILE)) else []
            if place in (places := [each.place for each in siblings]):
                datasets, first = siblings, places.index(place)
    return StoredSource(place.title, "N5", _levels(datasets)[first:])


def open_channels(place: Place) -> StoredSource | None:
    """None if the channels do not lie on one grid."""
    names = _numbered(place, "c{}/s0", _MOST_CHANNELS)
    pyramids = place.each(lambda name: _levels(_datasets(place / name / "..")), names)
    if len(pyramids) == 1:
        return StoredSource(place.title, "N5", pyramids[0])
    if (
        "c" in pyramids[0][0].info.axes
        or len({tuple(level.info for level in p) for p in pyramids}) > 1
    ):
        return None
    return StoredSource(place.title, "N5", list(map(_stacked, zip(*pyramids, strict=True))))


def _stacked(channels: Sequence[Level]) -> Level:
    first, info = channels[0]
    voxels = Stack((len(channels),), first, lambda index: channels[index[0]].voxels)
    calibration = dict(
        zip(info.axes, map(Axis, info.voxel_size, info.offset, info.units), strict=True)
    )
    return Level(voxels, described(voxels, ("c", *info.axes), calibration))


def _numbered(place: Place, pattern: str, most: int) -> list[str]:
    """The datasets that count up from 0. A server cannot be listed, so they are asked for."""
    names: list[str] = []
    for count in range(most + 1):
        if count % _PROBES_PER_ROUND == 0:
            ahead = range(count, count + _PROBES_PER_ROUND)
            place.expect(*(f"{pattern.format(i)}/{FILE}" for i in ahead))
        if not is_dataset(place.json(f"{pattern.format(count)}/{FILE}")):
            break
        names.append(pattern.format(count))
    return names


def _datasets(place: Place) -> list[_Dataset]:
    """Finest first, each with what the groups above say of it."""
    group = place.json(FILE) or {}
    if is_dataset(group):
        return [_Dataset(place, group)]
    if re.fullmatch(r"c\d+", place.name):
        group = ((place / "..").json(FILE) or {}) | group
    if group.get("multiscales"):
        listed = group["multiscales"][0]["datasets"]
    else:
        listed = [{"path": name} for name in _numbered(place, "s{}", limits.MOST_LEVELS)]
    limits.check_levels(len(listed))
    place.expect(*(f"{each['path']}/{FILE}" for each in listed))
    scales = first_of(group, "scales", "downsamplingFactors") or ()
    datasets = []
    for entry, factors in zip(
        listed, itertools.chain(scales, itertools.repeat(None)), strict=False
    ):
        own = (place / entry["path"]).json(FILE) or {}
        shared = {key: group[key] for key in _INHERITED if key in group}
        shared |= {
            "downsamplingFactors": factors if isinstance(factors, list) else None,
            "transform": entry.get("transform"),
        }
        datasets.append(_Dataset(place / entry["path"], shared | own))
    return datasets


def _levels(datasets: Sequence[_Dataset]) -> list[Level]:
    arrays = [voxels_of(*dataset) for dataset in datasets]
    finest = _described(arrays[0], datasets[0].attributes, None)
    return [
        Level(voxels, _described(voxels, attributes, finest) if number else finest)
        for number, (voxels, (_, attributes)) in enumerate(zip(arrays, datasets, strict=True))
    ]


def _described(
    voxels: Voxels, attributes: Mapping[str, Any], finest: ArrayInfo | None
) -> ArrayInfo:
    ndim = len(voxels.shape)
    if (transform := cosem_transform(attributes, ndim)) is not None:
        return described(voxels, *transform)
    axes = finest.axes if finest else _axes(attributes, ndim)
    calibration = _calibration(attributes, axes)
    info = described(voxels, axes, calibration)
    factors = _c_order(attributes.get("downsamplingFactors"))
    if isinstance(factors, list) and len(factors) <= ndim and not isinstance(factors[0], list):
        # The resolution is then that of the full-size data, unless this level has its own.
        is_own = finest is not None and calibration and info.voxel_size != finest.voxel_size
        if not is_own or "pixelResolution" in attributes:
            base = info if calibration or finest is None else finest
            return downsampled(base, voxels, [number(each, 1.0) for each in factors])
    if finest is None or (calibration and info.voxel_size != finest.voxel_size):
        return info
    return downsampled(finest, voxels)


def _axes(attributes: Mapping[str, Any], ndim: int) -> tuple[str, ...]:
    if "pixelWidth" in attributes:
        # Fiji's own exporter leaves out those of x, y, c, z and t that have one position.
        counts = {"t": "numFrames", "z": "numSlices", "c": "numChannels"}
        names = [letter for letter, key in counts.items() if number(attributes.get(key), 1) > 1]
        return axes_named([*names, "y", "x"], ndim)
    return axes_named(_c_order(attributes.get("axes")), ndim)


def _calibration(attributes: Mapping[str, Any], axes: Sequence[str]) -> dict[str, Axis]:
    if "pixelWidth" in attributes:
        sides = [attributes.get(key) for key in ("pixelDepth", "pixelHeight", "pixelWidth")]
        return calibration_of(
            "zyx", sides, None, first_of(attributes, "pixelUnit", "unit", "xUnit")
        )
    sizes = first_of(attributes, "pixelResolution", "resolution", "res")
    units = attributes.get("units")
    if isinstance(sizes, dict):
        units = sizes.get("unit")
        sizes = sizes.get("dimensions")
    offsets = first_of(attributes, "offset", "off")
    return calibration_of(axes, *map(_c_order, (sizes, offsets, units)))


def _c_order(values: Any) -> Any:
    return values[::-1] if isinstance(values, list) and values else None if values == [] else values
