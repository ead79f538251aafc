"""What a finished export says of itself, in its group's attributes or in a tag of its TIFF."""

from __future__ import annotations

from pathlib import Path
from typing import Any

from chunkplan._errors import ChunkplanError, InputError
from chunkplan._files import names_tiff
from chunkplan._formats.place import OnDisk
from chunkplan._formats.tiff import exported
from chunkplan._formats.zarr import node_at

KEY = "chunkplan"
VERSION = 1


def record_in(path: Path) -> dict[str, Any] | None:
    """Return an export's record, or None if the path is not an export."""
    try:
        if names_tiff(path.name) and path.is_file():
            record = exported.record_in(path)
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
