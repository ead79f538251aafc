"""The voxels of an N5 dataset, in C order."""

from __future__ import annotations

import math
import struct
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from chunkplan._errors import ChunkError, SourceError, describe
from chunkplan._formats.chunk_store import ChunkStore, DiskStore, chunk_store
from chunkplan._formats.place import Place
from chunkplan._formats.tensor import Decoder, Keys, ServedVoxels, TensorVoxels
from chunkplan._formats.voxels import Region, Voxels, decoded_as, shape_of
from chunkplan._graph.source import Allocator
from chunkplan._grid import Index

FILE = "attributes.json"
_KEYS = Keys(is_x_first=True)
# Decoding needs no other settings, and tensorstore rejects some.
_COMPRESSIONS: dict[str, dict[str, Any]] = {
    "raw": {},
    "gzip": {},
    "bzip2": {},
    "xz": {},
    "zstd": {},
    "blosc": {"cname": "lz4", "clevel": 5, "shuffle": 0},
}
# lz4-java starts each block with a magic word, a method, two lengths and a checksum.
_LZ4_MAGIC, _LZ4_HEADER, _LZ4_STORED = b"LZ4Block", struct.Struct("<8sBiiI"), 0x10


def is_dataset(attributes: Mapping[str, Any] | None) -> bool:
    return attributes is not None and "dimensions" in attributes and "dataType" in attributes


def voxels_of(place: Place, attributes: Mapping[str, Any]) -> Voxels:
    if attributes.get("isLabelMultiset"):
        raise SourceError("its voxels are Paintera label multisets, which are not supported")
    compression = attributes.get("compression") or {
        "type": attributes.get("compressionType", "raw")
    }
    kind = compression["type"]
    store = chunk_store(place, place / FILE)
    if kind == "lz4":
        return _Lz4Voxels(store, attributes)
    if kind not in _COMPRESSIONS:
        raise SourceError(f"its N5 compression {kind!r} is not supported")
    settings = _COMPRESSIONS[kind] | ({"useZlib": True} if compression.get("useZlib") else {})
    metadata = {key: attributes[key] for key in ("dimensions", "blockSize", "dataType")}
    metadata["compression"] = {"type": kind, **settings}
    if isinstance(store, DiskStore):
        return TensorVoxels(store, {"driver": "n5", "metadata": metadata}, _KEYS)
    shape = Decoder({"driver": "n5", "metadata": metadata}, "", is_x_first=True).array.shape
    spec = {"driver": "n5", "metadata": metadata | {"dimensions": metadata["blockSize"]}}
    decoder = Decoder(spec, _KEYS.of([0] * len(shape)), is_x_first=True)
    return ServedVoxels(store, shape, decoder, lambda chunk: store.fetch([_KEYS.of(chunk)]))


class _Lz4Voxels(Voxels):
    """One of N5's own compressions, which tensorstore lacks."""

    def __init__(self, store: ChunkStore, attributes: Mapping[str, Any]) -> None:
        self._store = store
        self.pace = store.place.pace
        self.shape = tuple(attributes["dimensions"][::-1])
        self.chunks = tuple(attributes["blockSize"][::-1])
        self.dtype = np.dtype(attributes["dataType"])

    def read(self, regions: Sequence[Region], empty: Allocator = np.empty) -> list[NDArray[Any]]:
        return self.gathered(regions, self._fetch, empty)

    def _fetch(self, chunk: Index) -> NDArray[Any] | None:
        if (found := self._store.fetch([_KEYS.of(chunk)])) is None:
            return None
        place = self._store.place / found.key
        content = found.content
        header, least = struct.Struct(f">HH{len(chunk)}I"), shape_of(self.region_of(chunk))
        try:
            mode, ndim, *sides = header.unpack_from(content)
            shape = tuple(sides[::-1])
            fits = all(a <= b <= c for a, b, c in zip(least, shape, self.chunks, strict=True))
            if (mode, ndim) != (0, len(chunk)) or not fits:
                raise ValueError(f"its header gives mode {mode} and shape {shape}")
            data = _lz4_decoded(content[header.size :], math.prod(shape) * self.dtype.itemsize)
        except (struct.error, ValueError, RuntimeError) as error:
            raise ChunkError(f"{place} is corrupt: {describe(error)}") from error
        return decoded_as(data, self.dtype.newbyteorder(">"), shape, place)


def _lz4_decoded(content: bytes, size: int) -> bytes:
    """Java writes a stream of blocks, and z5 a single one with no header."""
    from imagecodecs import lz4_decode

    if not content.startswith(_LZ4_MAGIC):
        return bytes(lz4_decode(content, out=size))
    blocks, at = [], 0
    while size > 0:
        magic, method, stored, decoded, _ = _LZ4_HEADER.unpack_from(content, at)
        if magic != _LZ4_MAGIC or not 0 < decoded <= size or stored < 0:
            raise ValueError("an LZ4 block's header is not valid")
        at += _LZ4_HEADER.size + stored
        block = content[at - stored : at]
        blocks.append(block if method & 0xF0 == _LZ4_STORED else lz4_decode(block, out=decoded))
        size -= decoded
    return b"".join(blocks)
