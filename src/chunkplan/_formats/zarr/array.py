"""The voxels of a zarr array."""

from __future__ import annotations

import contextlib
import math
import os
import re
from collections.abc import Sequence
from functools import partial
from pathlib import Path
from typing import Any

from chunkplan._formats.chunk_store import ChunkStore, DiskStore, chunk_store
from chunkplan._formats.place import OnDisk, Place
from chunkplan._formats.tensor import Decoder, Keys, ServedVoxels, TensorVoxels, Unsupported
from chunkplan._formats.voxels import Voxels
from chunkplan._grid import Index

_NO_CHUNK = 2**64 - 1
_V2_FIELDS = ("zarr_format", "shape", "chunks", "dtype", "order", "fill_value")
_V3_EXTRAS = ("attributes", "dimension_names", "consolidated_metadata")


def voxels_of(place: Place, version: int, metadata: dict[str, Any]) -> Voxels:
    store = chunk_store(place, place / (".zarray" if version == 2 else "zarr.json"))
    separators = _separators(place, metadata) if version == 2 else ""
    # zarr-python says what is wrong with metadata that is not valid.
    with contextlib.suppress(Unsupported, LookupError, TypeError, AttributeError):
        if not isinstance(store, DiskStore):
            return (
                _served_v2(store, metadata, separators) if separators else _served(store, metadata)
            )
        # tensorstore takes a link whose file is not there for an absent chunk.
        if not _holds_links(store.place.path):
            if separators:
                return TensorVoxels(store, _v2_spec(metadata, separators), Keys("", separators))
            return TensorVoxels(store, _v3_spec(metadata), keys_of(metadata))
    from chunkplan._formats.zarr.fallback import ZarrPythonVoxels

    return ZarrPythonVoxels(store, metadata, separators)


def keys_of(metadata: dict[str, Any]) -> Keys:
    """Of a v3 array."""
    encoding = metadata.get("chunk_key_encoding") or {}
    is_v2 = encoding.get("name") == "v2"
    separator = (encoding.get("configuration") or {}).get("separator", "." if is_v2 else "/")
    return Keys("" if is_v2 else f"c{separator}", separator)


def _v3_spec(metadata: dict[str, Any]) -> dict[str, Any]:
    fields = {key: value for key, value in metadata.items() if key not in _V3_EXTRAS}
    return {"driver": "zarr3", "metadata": fields}


def _v3_decoder(metadata: dict[str, Any], chunks: Sequence[int], codecs: Any) -> Decoder:
    grid = {"name": "regular", "configuration": {"chunk_shape": chunks}}
    own = metadata | {"shape": chunks, "chunk_grid": grid, "codecs": codecs}
    return Decoder(_v3_spec(own), keys_of(metadata).of([0] * len(chunks)))


def _served(store: ChunkStore, metadata: dict[str, Any]) -> Voxels:
    keys = keys_of(metadata)
    outer = metadata["chunk_grid"]["configuration"]["chunk_shape"]
    # It checks the metadata.
    shape = Decoder(_v3_spec(metadata), "").array.shape
    names = [each["name"] for each in metadata["codecs"]]
    if "sharding_indexed" not in names:
        decoder = _v3_decoder(metadata, outer, metadata["codecs"])
        return ServedVoxels(store, shape, decoder, lambda chunk: store.fetch([keys.of(chunk)]))
    if len(names) > 1:
        raise Unsupported("its shards are inside other codecs")
    sharding = metadata["codecs"][0]["configuration"]
    decoder = _v3_decoder(metadata, sharding["chunk_shape"], sharding["codecs"])
    counts = [side // inner for side, inner in zip(outer, sharding["chunk_shape"], strict=True)]
    table = {"zarr_format": 3, "node_type": "array", "data_type": "uint64", "fill_value": 0}
    index_decoder = _v3_decoder(table, [*counts, 2], sharding["index_codecs"])
    checksums = sum(each["name"] == "crc32c" for each in sharding["index_codecs"])
    size = 16 * math.prod(counts) + 4 * checksums
    span = slice(0, size) if sharding.get("index_location") == "start" else slice(-size, None)

    def fetch(chunk: Index) -> tuple[str, bytes] | None:
        shard, inside = zip(*map(divmod, chunk, counts), strict=True)
        key = keys.of(shard)
        what = f"the index of {store.place / key}"
        index = store.index(key, span, partial(index_decoder.decoded, what=what))
        if index is None or index[inside][0] == _NO_CHUNK:
            return None
        return key, store.part(key, *index[inside].tolist())

    return ServedVoxels(store, shape, decoder, fetch)


def _served_v2(store: ChunkStore, metadata: dict[str, Any], separators: str) -> Voxels:
    """A server cannot be listed, so each separator is tried until one has found a chunk."""
    shape = Decoder(_v2_spec(metadata, "."), "").array.shape
    spec = _v2_spec(metadata | {"shape": metadata["chunks"]}, ".")
    decoder = Decoder(spec, ".".join("0" * len(shape)))

    def fetch(chunk: Index) -> tuple[str, bytes] | None:
        nonlocal separators
        spellings = {Keys("", each).of(chunk): each for each in separators}
        if (found := store.fetch(list(spellings))) is not None:
            separators = spellings[found.key]
        return found

    return ServedVoxels(store, shape, decoder, fetch)


def _holds_links(folder: Path) -> bool:
    """As git-annex leaves them. The first chunk stands for all."""
    entry = _first_key(folder)
    if entry is None or entry.is_dir(follow_symlinks=False):
        return entry is not None and _holds_links(Path(entry.path))
    return entry.is_symlink() and not entry.is_dir()


def _first_key(folder: Path) -> os.DirEntry[str] | None:
    with os.scandir(folder) as entries:
        return next((each for each in entries if re.fullmatch(r"(c|\d+)(\.\d+)*", each.name)), None)


def _v2_spec(metadata: dict[str, Any], separator: str) -> dict[str, Any]:
    compressor = metadata.get("compressor")
    fields = {key: metadata[key] for key in _V2_FIELDS if key in metadata} | {
        # Decoding needs none of the settings, some of which tensorstore rejects.
        "compressor": compressor and {"id": compressor["id"]},
        "filters": metadata.get("filters") or None,
        "dimension_separator": separator,
    }
    return {"driver": "zarr", "metadata": fields}


def _separators(place: Place, metadata: dict[str, Any]) -> str:
    """Those that the keys may have. Old writers nested chunks without saying so."""
    declared = metadata.get("dimension_separator")
    if not isinstance(place, OnDisk):
        return "/" if declared == "/" else "./"
    if (entry := _first_key(place.path)) is None:
        return str(declared or ".")
    return "/" if entry.is_dir() else "."
