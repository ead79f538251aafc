"""What a place in a zarr store stands for: an image, one of its levels or a collection."""

from __future__ import annotations

import functools
import re
from collections.abc import Sequence

from chunkplan._errors import ChunkError, SourceError
from chunkplan._formats import limits
from chunkplan._formats.attributes import channels_of, plain_level
from chunkplan._formats.labelled import along
from chunkplan._formats.metadata import Axis, calibrated, text_of
from chunkplan._formats.place import OnDisk, Place, paths_of
from chunkplan._formats.stored import Level, StoredSource
from chunkplan._formats.zarr import ome
from chunkplan._formats.zarr.array import voxels_of
from chunkplan._formats.zarr.node import Node, node_at
from chunkplan._graph.source import Files, Member
from chunkplan._grid import ArrayInfo

# How far above an array its image may be.
_MOST_LEVEL_DEPTH = 3
_MOST_COORDINATES = 2**20
# What Bio-Formats calls the pictures that a scanner stores beside a slide.
_BESIDE_A_SLIDE = re.compile(r"(label|macro|macro mask|overview|thumbnail)( image)?", re.IGNORECASE)


def open_array(node: Node) -> StoredSource:
    """An array that is one level of an image brings its calibration and the coarser levels."""
    assert node.array is not None
    notes: list[str] = []
    file = "zarr.json" if node.version == 3 else ".zattrs"
    above = list(node.place.ancestors(_MOST_LEVEL_DEPTH))
    for place, _ in above:
        place.expect(file)
    for place, path in above:
        try:
            group = node_at(place, node.version) if (place / file).metadata() else None
            if group and ome.is_image(group) and (found := ome.level_of(group, path)):
                return ome.open_image(group, *found)
        except (
            SourceError,
            ChunkError,
            LookupError,
            TypeError,
            ValueError,
            AttributeError,
        ) as error:
            notes.append(f"The metadata of {place.name} is left out: {error}.")
    voxels = voxels_of(node.place, node.version, node.array)
    names = node.array.get("dimension_names") or node.attributes.get("_ARRAY_DIMENSIONS") or ()
    info = plain_level(voxels, node.attributes, names, notes).info
    places = [node.place]
    if len(names) == len(info.axes) and info.voxel_size == (1,) * len(names):
        info = calibrated(info, found_axes := _coordinates(node, names, info, notes))
        places += [node.place / ".." / names[info.axes.index(letter)] for letter in found_axes]
    levels, files = [Level(voxels, info)], Files(paths_of(places))
    channels = channels_of(node.attributes, info)
    format_name = f"zarr v{node.version}"
    return StoredSource(node.place.title, format_name, levels, channels, notes, files=files)


def _coordinates(
    array: Node, names: Sequence[str], info: ArrayInfo, notes: list[str]
) -> dict[str, Axis]:
    """xarray keeps them beside the array, each under its dimension's name."""
    calibration: dict[str, Axis] = {}
    for name, letter, length in zip(names, info.axes, info.shape, strict=True):
        if letter == "c" or not name or length > _MOST_COORDINATES:
            continue
        try:
            node = node_at(array.place / ".." / name, array.version)
            if node is None or node.array is None or node.array["shape"] != [length]:
                continue
            values = voxels_of(node.place, node.version, node.array).read([(slice(0, length),)])[0]
        except (SourceError, ChunkError) as error:
            notes.append(f"The coordinates of {name} are left out: {error}.")
            continue
        calibration |= along(letter, name, values, node.attributes, notes)
    return calibration


def declared_members(group: Node) -> list[Member] | None:
    """The images of a plate, a well, a scene, a labels group or a bioformats2raw root."""
    attributes = group.ome
    if "plate" in attributes:
        wells = [str(well["path"]) for well in attributes["plate"]["wells"]]
        if len(wells) > limits.MOST_SEARCHED:
            raise SourceError(f"it has {len(wells):,} wells; the limit is {limits.MOST_SEARCHED:,}")
        fields = group.place.each(lambda well: _fields(group, well), wells)
        paths = [path for each in fields for path in each]
    elif "well" in attributes:
        paths = [str(image["path"]) for image in attributes["well"]["images"]]
    elif "bioformats2raw.layout" in attributes:
        return _series(group)
    elif "scene" in attributes and not group.place.folders():
        transforms = attributes["scene"]["coordinateTransformations"]
        ends = [each[end] for each in transforms for end in ("input", "output")]
        paths = list({end["path"] for end in ends if isinstance(end, dict) and end.get("path")})
    elif isinstance(attributes.get("labels"), list):
        paths = list(map(str, attributes["labels"]))
    else:
        return None
    from natsort import natsorted

    return [
        Member(path, str(group.place / path))
        for path in natsorted(paths)
        if _may_exist(group.place / path)
    ]


def _may_exist(place: Place) -> bool:
    return not isinstance(place, OnDisk) or place.path.is_dir()


def _fields(plate: Node, well: str) -> list[str]:
    node = node_at(plate.place / well, plate.version)
    images = node.ome.get("well", {}).get("images", ()) if node else ()
    return [f"{well}/{image['path']}" for image in images]


def _series(root: Node) -> list[Member]:
    """Those that `OME` lists, or else those numbered from 0 with no gap; of a slide, the scans."""

    @functools.cache
    def xml_names() -> dict[str, str]:
        place = root.place / "OME/METADATA.ome.xml"
        images = limits.parsed_xml(place.metadata() or "<OME/>", place).iterfind("Image")
        return {str(number): text_of(each.get("Name")) for number, each in enumerate(images)}

    def member(path: str) -> Member | None:
        node = node_at(root.place / path, root.version)
        if node is None or not ome.is_image(node):
            return None
        # Early versions have the names only in the OME-XML.
        name = text_of(node.ome["multiscales"][0].get("name"))
        name = name or (xml_names().get(path, "") if len(paths) > 1 else "")
        return Member(path, str(node.place), name)

    listing = node_at(root.place / "OME", root.version)
    if not (paths := listing.ome.get("series", ()) if listing else ()):
        pattern = "{}/zarr.json" if root.version == 3 else "{}/.zattrs"
        paths = root.place.numbered(pattern, limits.MOST_SEARCHED)
    series = list(filter(None, root.place.each(member, map(str, paths[: limits.MOST_SEARCHED]))))
    return [each for each in series if not _BESIDE_A_SLIDE.fullmatch(each.detail)] or series
