"""What a place in a zarr store stands for: an image, one of its levels or a collection."""

from __future__ import annotations

import itertools

from chunkplan._errors import SourceError
from chunkplan._formats import limits
from chunkplan._formats.attributes import plain_level
from chunkplan._formats.metadata import text_of
from chunkplan._formats.place import OnDisk, Place
from chunkplan._formats.stored import StoredSource
from chunkplan._formats.zarr import ome
from chunkplan._formats.zarr.array import voxels_of
from chunkplan._formats.zarr.node import Node, node_at
from chunkplan._graph.source import Member

# How far above an array its image may be.
_MOST_LEVEL_DEPTH = 3
_SERIES_PER_ROUND = 16


def open_array(node: Node) -> StoredSource:
    """An array that is one level of an image brings its calibration and the coarser levels."""
    assert node.array is not None
    notes = []
    for place, _ in (above := list(node.place.ancestors(_MOST_LEVEL_DEPTH))):
        place.expect("zarr.json" if node.version == 3 else ".zattrs")
    for place, path in above:
        if (place / ("zarr.json" if node.version == 3 else ".zattrs")).metadata() is None:
            continue
        try:
            group = node_at(place, node.version)
            if group and ome.is_image(group) and (found := ome.level_of(group, path)):
                return ome.open_image(group, *found)
        except (SourceError, LookupError, TypeError, ValueError, AttributeError) as error:
            notes.append(f"The metadata of {place} is left out: {error}.")
    voxels = voxels_of(node.place, node.version, node.array)
    level = plain_level(voxels, node.attributes, node.array.get("dimension_names"))
    return StoredSource(node.place.title, f"zarr v{node.version}", [level], notes=notes)


def declared_members(group: Node) -> list[Member] | None:
    """The images of a plate, a well, a labels group or a bioformats2raw root."""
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
    """Those that `OME` lists, or else those numbered from 0 without a gap."""

    def member(path: str) -> Member | None:
        node = node_at(root.place / path, root.version)
        if node is None or not ome.is_image(node):
            return None
        return Member(path, str(node.place), text_of(node.ome["multiscales"][0].get("name")))

    listing = node_at(root.place / "OME", root.version)
    if listed := listing and listing.ome.get("series"):
        return list(filter(None, root.place.each(member, map(str, listed[: limits.MOST_SEARCHED]))))
    members: list[Member] = []
    for start in range(0, limits.MOST_SEARCHED, _SERIES_PER_ROUND):
        found = root.place.each(member, map(str, range(start, start + _SERIES_PER_ROUND)))
        members += filter(None, itertools.takewhile(bool, found))
        if not all(found):
            break
    return members
