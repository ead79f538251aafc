"""What a finished export says of itself, in its group's attributes."""

from __future__ import annotations

from pathlib import Path
from typing import Any

from chunkplan._errors import ChunkplanError, InputError
from chunkplan._formats.place import OnDisk
from chunkplan._formats.zarr.node import node_at

KEY = "chunkplan"
VERSION = 1


def record_in(folder: Path) -> dict[str, Any] | None:
    """None unless the folder is an export."""
    try:
        node = node_at(OnDisk(folder))
    except (ChunkplanError, OSError, TypeError, ValueError):
        return None
    record = None if node is None else node.attributes.get(KEY)
    return record if isinstance(record, dict) and isinstance(record.get("version"), int) else None


def recipe_in(folder: Path) -> str | None:
    """None unless the folder is an export."""
    if (record := record_in(folder)) is None:
        return None
    if not isinstance(text := record.get("recipe"), str):
        raise InputError(f"the export {folder} has no recipe: {record.get('left_out')}")
    return text
