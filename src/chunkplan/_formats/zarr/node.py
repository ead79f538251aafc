"""A zarr array's or group's metadata, in either version."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

from chunkplan._formats.place import Place

FILES = ("zarr.json", ".zarray", ".zattrs", ".zgroup")


@dataclass(frozen=True)
class Node:
    place: Place
    version: int
    array: dict[str, Any] | None
    """None for a group."""
    attributes: dict[str, Any]

    @property
    def ome(self) -> dict[str, Any]:
        """From 0.5 on these have a key of their own, though not every writer uses it for all."""
        own = self.attributes.get("ome")
        return self.attributes | own if isinstance(own, dict) else self.attributes


def node_at(place: Place, version: int | None = None) -> Node | None:
    """With the `version` of the group above, fewer files are asked for."""
    place.expect(*{3: FILES[:1], 2: FILES[1:], None: FILES}[version])
    if version != 2 and (metadata := place.json("zarr.json")) is not None:
        array = metadata if metadata.get("node_type") == "array" else None
        return Node(place, 3, array, dict(metadata.get("attributes") or {}))
    array, attributes = place.json(".zarray"), place.json(".zattrs")
    if array is None and attributes is None and place.json(".zgroup") is None:
        return node_at(place) if version == 2 else None
    return Node(place, 2, array, attributes or {})


def consolidated_paths(group: Node) -> list[str]:
    """Every path below a group that keeps a list of them."""
    if group.version == 3:
        listing = (group.place.json("zarr.json") or {}).get("consolidated_metadata") or {}
        return list(listing.get("metadata", ()))
    keys = (group.place.json(".zmetadata") or {}).get("metadata", ())
    return sorted({key.rpartition("/")[0] for key in keys} - {""})
