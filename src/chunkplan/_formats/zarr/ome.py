"""An OME-Zarr image, up to version 0.6."""

from __future__ import annotations

import math
from dataclasses import replace
from typing import Any
from xml.etree.ElementTree import Element

from chunkplan._errors import SourceError
from chunkplan._formats import limits, ngff, ome_xml
from chunkplan._formats.metadata import (
    calibration_of,
    channel,
    described,
    downsampled,
    number,
    shrink_factors,
    text_of,
)
from chunkplan._formats.place import paths_of
from chunkplan._formats.stored import Level, StoredSource, missing_levels
from chunkplan._formats.voxels import Voxels
from chunkplan._formats.zarr.array import voxels_of
from chunkplan._formats.zarr.node import Node, node_at
from chunkplan._formats.zarr.systems import without_systems
from chunkplan._graph.source import Channel, Files, Member, StyledChannel

_OME_XML = "../OME/METADATA.ome.xml"


def is_image(group: Node) -> bool:
    return group.array is None and bool(group.ome.get("multiscales"))


def level_of(group: Node, path: str) -> tuple[int, int] | None:
    """Which of the group's pyramids has an array at `path`, and as which level."""
    for pyramid, image in enumerate(group.ome["multiscales"]):
        for level, dataset in enumerate(image["datasets"]):
            if group.place / str(dataset["path"]) == group.place / path:
                return pyramid, level
    return None


def open_image(group: Node, pyramid: int = 0, first_level: int = 0) -> StoredSource:
    image = group.ome["multiscales"][pyramid]
    version = text_of(group.ome.get("version") or image.get("version"))
    if not (datasets := image["datasets"]):
        raise SourceError("its multiscales list no datasets")
    limits.check_levels(len(datasets))
    group.place.expect("labels/zarr.json" if group.version == 3 else "labels/.zattrs")
    paths = [str(dataset["path"]) for dataset in datasets]
    arrays = group.place.each(lambda path: _array(group, path), paths)
    if arrays[first_level] is None:
        raise SourceError(f"there is no zarr array at {group.place / paths[first_level]}")
    present = {level: voxels for level, voxels in enumerate(arrays) if voxels is not None}
    notes = missing_levels([p for i, p in enumerate(paths) if i > first_level and i not in present])
    if image.get("coordinateSystems"):
        image = without_systems(image, notes)
    levels = _described(group, image, present, notes)
    channels = _channels(group)
    places = [group.place / ("zarr.json" if group.version == 3 else ".zattrs")]
    places += [group.place / paths[level].lstrip("/") for level in present if level >= first_level]
    if "coordinateTransformations" not in datasets[0] and (pixels := _pixels(group)) is not None:
        places.append(group.place / _OME_XML)
        finest = described(levels[0].voxels, levels[0].info.axes, ome_xml.calibration_of(pixels))
        levels = [Level(voxels, downsampled(finest, voxels)) for voxels, _ in levels]
        channels = channels or ome_xml.channels_of(pixels)
    if others := len(group.ome["multiscales"]) - 1:
        notes.append(f"It has {others} more pyramid(s); open one by the path of its finest array.")
    labels = _labels(group, notes)
    title = (group.place / paths[first_level] if first_level else group.place).title
    levels = levels[list(present).index(first_level) :]
    files = Files(paths_of(places), around=paths_of([group.place]))
    format_name = f"OME-Zarr {version}".strip()
    source = StoredSource(title, format_name, levels, channels, notes, files=files)
    source._labels = labels
    return source


def _exported(group: Node) -> dict[str, Any]:
    """What it records if it is an export of ours."""
    record = group.attributes.get("chunkplan")
    return record if isinstance(record, dict) else {}


def _channels(group: Node) -> list[Channel]:
    record = _exported(group)
    # An export has to give other readers some window, but the screen can find a better one.
    has_windows = not record or record.get("keeps_windows")
    channels: list[Channel] = []
    for each in (group.ome.get("omero") or {}).get("channels") or ():
        given = each.get("window") if has_windows and isinstance(each.get("window"), dict) else {}
        start, end = (number(given.get(key), math.nan) for key in ("start", "end"))
        name, colour = channel(each.get("label"), each.get("color"))
        window = (start, end) if start < end else None
        channels.append(StyledChannel(name, colour, window, each.get("active") is not False))
    return channels


def _array(group: Node, path: str) -> Voxels | None:
    node = node_at(group.place / path.lstrip("/"), group.version)
    if node is None or node.array is None:
        return None
    return voxels_of(node.place, node.version, node.array)


def _labels(group: Node, notes: list[str]) -> tuple[Member, ...]:
    place = group.place / "labels"
    try:
        node = node_at(place, group.version)
    except SourceError as error:
        notes.append(f"Its labels are left out: {error}.")
        return ()
    names = [] if node is None else node.ome.get("labels") or place.folders()
    names = [name for name in names if not str(name).endswith(".partial")]
    return tuple(Member(text_of(name), str(place / str(name))) for name in names)


def _pixels(group: Node) -> Element | None:
    """Before 0.4, bioformats2raw kept the calibration only in its OME-XML."""
    place = group.place / _OME_XML
    if not group.place.name.isdecimal() or (content := place.metadata()) is None:
        return None
    return limits.parsed_xml(content, place).find(f"Image[{int(group.place.name) + 1}]/Pixels")


def _described(
    group: Node, image: dict[str, Any], arrays: dict[int, Voxels], notes: list[str]
) -> list[Level]:
    shape, axes = next(iter(arrays.values())).shape, ngff.axes_of(image)
    if axes and len(axes) != len(shape):
        raise SourceError(f"its metadata names {len(axes)} axes, but its shape is {shape}")
    letters, units = ngff.letters_of(axes, len(shape)), [axis.get("unit") for axis in axes]
    is_label = (
        "image-label" in group.ome
        or group.place.parts[-2:-1] == ("labels",)
        or _exported(group).get("kind") in ("label", "mask")
    )

    def load(path: str) -> Any:
        stored = _array(group, path)
        return (
            stored.read([(slice(0, len(shape)),)])[0]
            if stored and stored.shape == (len(shape),)
            else ()
        )

    levels, is_mirrored = [], False
    for level, voxels in arrays.items():
        dataset, factors = image["datasets"][level], shrink_factors(shape, voxels.shape)
        # Before 0.4 there were no transformations, but COSEM had one of its own.
        older = dataset.get("transform") or {}
        own = dataset.get("coordinateTransformations") or [
            {"type": "scale", "scale": older.get("scale", factors)},
            {"type": "translation", "translation": older.get("translate", [0] * len(shape))},
        ]
        transforms = [*own, *(image.get("coordinateTransformations") or ())]
        size, offset = ngff.composed(transforms, len(shape), load)
        is_mirrored |= min(size) < 0
        calibration = calibration_of(letters, size, offset, units or older.get("units"))
        info = described(voxels, letters, calibration)
        if is_label and info.dtype.kind in "iu":
            info = replace(info, kind="label")
        levels.append(Level(voxels, info))
    notes += ["A scale is negative; the image is not mirrored for it."] * is_mirrored
    return levels
