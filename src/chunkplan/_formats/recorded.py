"""The record that an export keeps of itself: in a zarr's attributes, or in a TIFF's private tag.

The tag is JSON, and holds the exact calibration too.
"""

from __future__ import annotations

import json
import zlib
from pathlib import Path
from typing import Any

from chunkplan._errors import ChunkplanError, InputError
from chunkplan._files import names_tiff
from chunkplan._formats.metadata import Axis
from chunkplan._formats.place import OnDisk
from chunkplan._formats.voxels import Picked
from chunkplan._formats.zarr import node_at
from chunkplan._grid import ArrayInfo

KEY = "chunkplan"
VERSION = 1
_TAG = 65111
_TAG_VERSION = 1
_FIELDS = ("axes", "voxel_size", "offset", "units", "kind")


def record_in(path: Path) -> dict[str, Any] | None:
    """Return an export's record, or None if the path is not an export."""
    try:
        if names_tiff(path.name) and path.is_file():
            record = _record_in_tiff(path)
        else:
            node = node_at(OnDisk(path))
            record = None if node is None else node.attributes.get(KEY)
    except (ChunkplanError, OSError, TypeError, ValueError):
        return None
    return record if isinstance(record, dict) and isinstance(record.get("version"), int) else None


def recipe_in(path: Path) -> str | None:
    """Return the text of an export's recipe, or None if the path is not an export."""
    if (record := record_in(path)) is None:
        return None
    if not isinstance(text := record.get("recipe"), str):
        raise InputError(f"the export {path} has no recipe: {record.get('left_out')}")
    return text


def tag_for(description: bytes, info: ArrayInfo, record: dict[str, Any]) -> tuple[Any, ...]:
    """Return the tag as an item of tifffile's `extratags`."""
    note = {
        "version": _TAG_VERSION,
        "description": zlib.crc32(description),
        "image": {name: getattr(info, name) for name in _FIELDS},
        "record": record,
    }
    return _TAG, "s", 0, json.dumps(note, allow_nan=False), True


def _record_in_tiff(file: Path) -> Any:
    """Return the record of an exported file, or None if it is no export."""
    with file.open("rb") as stream:
        if stream.read(4) != b"II+\0":
            return None
    import tifffile

    try:
        with tifffile.TiffFile(file, is_ome=False) as tif:
            return _note_in(tif).get("record")
    except Exception:  # tifffile has many for a damaged file.
        return None


def restored(image: Any, tif: Any) -> Any:
    """Return a file's `TiffImage` with the axes and calibration that it was exported with."""
    if (noted := _note_in(tif).get("image")) is None:
        return image
    axes, sizes, offsets, units, kind = (noted[name] for name in _FIELDS)
    order = [image.axes.index(letter) if letter in image.axes else None for letter in axes]
    return image._replace(
        arrays=[Picked(each, order) for each in image.arrays],
        axes=tuple(axes),
        calibration=dict(zip(axes, map(Axis, sizes, offsets, units), strict=True)),
        kind=kind,
    )


def _note_in(tif: Any) -> dict[str, Any]:
    """Return the tag's content, or nothing if it is absent or the OME-XML has been edited."""
    page = tif.pages.first
    try:
        note = json.loads(page.tags.valueof(_TAG))
        is_current = note["description"] == zlib.crc32(page.description.encode())
        return dict(note) if is_current and note["version"] == _TAG_VERSION else {}
    except (TypeError, ValueError, LookupError):
        return {}
