"""Look through a container that does not say what is in it."""

from __future__ import annotations

from chunkplan._errors import SourceError
from chunkplan._formats import limits, precomputed
from chunkplan._formats.members import summary
from chunkplan._formats.n5 import dataset as n5
from chunkplan._formats.n5.image import is_image as is_n5_image
from chunkplan._formats.place import STORE_SUFFIXES, Place
from chunkplan._formats.zarr import ome
from chunkplan._formats.zarr.node import consolidated_paths, node_at
from chunkplan._formats.zipped import InZip
from chunkplan._graph.source import Member

_MOST_DEPTH = 8
_COLLECTIONS = ("plate", "well", "bioformats2raw.layout")
_GO_ON, _PASS_BY = "go on", "pass by"


def is_precomputed(place: Place) -> bool:
    """Any folder may have a file of that name."""
    content = (place / precomputed.FILE).metadata()
    return content is not None and content.lstrip(b"\xef\xbb\xbf \t\r\n").startswith(b"{")


def is_store(place: Place) -> bool:
    """Groups need not have metadata, so a name above counts too."""
    is_named = any(part.lower().endswith(STORE_SUFFIXES) for part in place.parts)
    is_named = is_named or isinstance(place, InZip)
    return is_named or node_at(place) is not None or place.json(n5.FILE) is not None


def images_in(top: Place) -> list[Member]:
    """An ordinary folder is only looked into one deep: it could be someone's whole disk."""
    from natsort import natsorted

    group = node_at(top)
    known: dict[str, list[str]] = {}
    for each in consolidated_paths(group) if group else ():
        known.setdefault(each.rpartition("/")[0], []).append(each)

    def inside(path: str) -> list[str]:
        listed = known.get(path, ())
        return list({*listed, *(f"{path}/{name}".lstrip("/") for name in (top / path).folders())})

    members, groups, count = [], [""], 0
    for _ in range(_MOST_DEPTH if is_store(top) else 1):
        paths = [path for each in top.each(inside, groups) for path in each]
        if (count := count + len(paths)) > limits.MOST_SEARCHED:
            raise SourceError(
                f"the search for images stops at {limits.MOST_SEARCHED:,} groups; "
                "add the image's name to the path"
            )
        found = dict(zip(paths, top.each(lambda path: _detail(top / path), paths), strict=True))
        groups = [path for path, detail in found.items() if detail == _GO_ON]
        members += [
            Member(path, str(top / path), detail)
            for path, detail in found.items()
            if detail not in (_GO_ON, _PASS_BY)
        ]
    return natsorted(members, key=lambda member: member.name)


def _detail(place: Place) -> str:
    """Lists, such as coordinates, are passed by. What is broken is listed, to fail when chosen."""
    try:
        if (node := node_at(place)) is not None:
            if node.array is not None:
                return _of_array(
                    node.array["shape"], node.array.get("dtype") or node.array["data_type"]
                )
            return "OME-Zarr" if ome.is_image(node) or node.ome.keys() & _COLLECTIONS else _GO_ON
        attributes = place.json(n5.FILE) or {}
        if n5.is_dataset(attributes):
            return _of_array(attributes["dimensions"][::-1], attributes["dataType"])
        if is_n5_image(place):
            return "N5 pyramid"
        if is_precomputed(place):
            return "precomputed" if (place.json(precomputed.FILE) or {}).get("scales") else _PASS_BY
    except (SourceError, LookupError, TypeError, ValueError, OSError):
        return "not readable"
    return _GO_ON


def _of_array(shape: list[int], dtype: object) -> str:
    return summary(shape, dtype) if len(shape) > 1 else _PASS_BY
