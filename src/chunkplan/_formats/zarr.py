"""zarr v2 and v3 arrays on disk, and OME-Zarr images made of them, through tensorstore."""

from __future__ import annotations

import json
import os
import re
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from numpy.typing import NDArray

from chunkplan._errors import ChunkError, InputError, SourceError, describe
from chunkplan._formats import ome
from chunkplan._formats.metadata import axes_named, plain_info
from chunkplan._formats.overrides import Overrides
from chunkplan._graph.keys import fresh_token
from chunkplan._graph.source import Source
from chunkplan._grid import ArrayInfo

_MOST_NAMES_LISTED = 12


class ZarrSource(Source):
    # tensorstore decodes on threads of its own, so a few calls keep every core busy.
    _batch = 16

    def __init__(self, path: Path, overrides: Overrides) -> None:
        self._name = _name(path)
        # Chunks can be rewritten with no trace in the metadata, so no two openings share any.
        self._token = fresh_token()
        self._slots = max(2, (os.cpu_count() or 1) // 4)
        try:
            attributes = _attributes(path)
            if _is_array(path):
                self._stores = [_open_array(path)]
                infos = [_info(self._stores[0], attributes.get("_ARRAY_DIMENSIONS"))]
            elif ome.is_image(attributes):
                self._stores = [_open_array(path / name) for name in ome.level_paths(attributes)]
                is_label = path.parent.name == "labels"
                infos = ome.described([_info(s, None) for s in self._stores], attributes, is_label)
            else:
                raise SourceError(_not_an_image(path, attributes))
        except (InputError, LookupError, TypeError, ValueError, AttributeError, OSError) as error:
            raise SourceError(f"cannot open {path}: {_cause(error)}") from error
        self._infos = overrides.applied(infos, has_chunks=True)

    def _read(self, level: int, regions: Sequence[tuple[slice, ...]]) -> list[NDArray[Any]]:
        reads = [self._stores[level][region].read() for region in regions]
        try:
            return [read.result() for read in reads]
        except ValueError as error:
            raise ChunkError(_cause(error)) from error


def is_zarr(path: Path) -> bool:
    return any((path / name).is_file() for name in ("zarr.json", ".zarray", ".zgroup", ".zattrs"))


def _name(path: Path) -> str:
    """Members are often just numbered, so the name starts at the store's own."""
    root = next((each for each in (path, *path.parents) if not is_zarr(each.parent)), path)
    return path.relative_to(root.parent).as_posix()


def _json(file: Path) -> dict[str, Any]:
    if not file.is_file():
        return {}
    try:
        content = json.loads(file.read_bytes())
    except (ValueError, RecursionError) as error:
        raise SourceError(f"{file} is not valid JSON: {error}") from None
    if not isinstance(content, dict):
        raise SourceError(f"{file} holds no JSON object")
    return content


def _attributes(path: Path) -> dict[str, Any]:
    attributes = _json(path / "zarr.json").get("attributes") or _json(path / ".zattrs")
    return dict(attributes.get("ome", attributes))


def _is_array(path: Path) -> bool:
    return (path / ".zarray").is_file() or _json(path / "zarr.json").get("node_type") == "array"


def _open_array(path: Path) -> Any:
    import tensorstore

    if not _is_array(path):
        raise SourceError(f"there is no zarr array at {path}")
    spec: dict[str, Any] = {"driver": "zarr3", "kvstore": {"driver": "file", "path": f"{path}/"}}
    assumes_metadata = False
    if not (path / "zarr.json").is_file():
        spec["driver"] = "zarr"
        metadata = _json(path / ".zarray")
        if not metadata.get("dimension_separator") and _nests_chunks(path):
            # Old writers nested chunks without saying so; read as declared, they are all zeros.
            spec["metadata"], assumes_metadata = metadata | {"dimension_separator": "/"}, True
    try:
        return tensorstore.open(
            spec, read=True, open=True, assume_metadata=assumes_metadata
        ).result()
    except ValueError as error:
        raise SourceError(
            f"cannot open {path}: {_cause(error)}. If zarr-python reads it, open the array with "
            "that and pass it instead of the path"
        ) from error


def _nests_chunks(path: Path) -> bool:
    with os.scandir(path) as entries:
        first = next((e for e in entries if re.fullmatch(r"\d+(\.\d+)*", e.name)), None)
        return first is not None and first.is_dir()


def _info(store: Any, names: Sequence[str] | None) -> ArrayInfo:
    axes = axes_named(names or store.domain.labels, store.ndim)
    chunks = store.chunk_layout.read_chunk.shape
    return plain_info(store.shape, store.dtype.numpy_dtype, chunks, axes)


def _not_an_image(path: Path, attributes: dict[str, Any]) -> str:
    names = ome.member_paths(attributes) or sorted(
        child.name for child in path.iterdir() if child.is_dir() and is_zarr(child)
    )
    if not names:
        return f"{path} is a zarr group with no image in it"
    listed = ", ".join(names[:_MOST_NAMES_LISTED]) + ", ..." * (len(names) > _MOST_NAMES_LISTED)
    return f"{path} is a zarr group, not an image; open one of its members: {listed}"


def _cause(error: Exception) -> str:
    if isinstance(error, KeyError):
        return f"its metadata lacks {error}"
    # tensorstore ends each message with its whole spec and its own source lines.
    return re.split(r" \[(?:tensorstore_spec|source locations)", describe(error))[0]
