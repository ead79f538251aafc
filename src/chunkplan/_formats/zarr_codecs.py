"""Zarr arrays whose codecs tensorstore lacks. Only this module imports zarr-python."""

from __future__ import annotations

import asyncio
import json
import warnings
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextvars import copy_context
from typing import Any

import numpy as np
from numpy.typing import NDArray
from zarr import AsyncArray
from zarr.abc.store import RangeByteRequest, SuffixByteRequest
from zarr.storage import MemoryStore, StorePath

from chunkplan._errors import ChunkError, ChunkplanError, SourceError, describe
from chunkplan._formats.tensor import ChunkStore
from chunkplan._formats.voxels import Region, Voxels
from chunkplan._graph.source import Allocator
from chunkplan._grid import Box, Index
from chunkplan._grid.box import points


class ZarrPythonVoxels(Voxels):
    """An array that zarr-python decodes. `separators` are those that v2 keys may have."""

    def __init__(self, store: ChunkStore, metadata: dict[str, Any], separators: str) -> None:
        place = store.place
        metadata = {key: value for key, value in metadata.items() if key != "attributes"}
        v2_codecs = [*(metadata.get("filters") or ()), metadata.get("compressor")]
        codecs = metadata.get("codecs") or v2_codecs
        outermost = next((each.get("id") or each.get("name") for each in codecs[::-1] if each), "")
        _prepare_codecs(json.dumps([metadata.get(k) for k in ("compressor", "filters", "codecs")]))
        if separators:
            metadata["dimension_separator"] = "."
        try:
            with warnings.catch_warnings():
                # They tell writers what other readers may lack.
                warnings.simplefilter("ignore")
                self._array = AsyncArray(metadata, StorePath(_Store(store, separators, outermost)))
        except Exception as error:
            raise SourceError(
                f"the zarr array at {place} is not readable: {describe(error)}"
            ) from error
        self._place = place
        self._separators = separators
        self.pace = place.pace
        self.shape = self._array.shape
        self.chunks = self._array.chunks
        stored = np.dtype(self._array.dtype)
        # NumPy's strings of any length have no byte order to set.
        self.dtype = stored if stored.isnative else stored.newbyteorder("=")
        self.fill = self._array.metadata.fill_value or 0
        self._file_shape = self._array.shards or self.chunks
        self.folders = store.folders(self.shape, self._file_shape, self._names_under)

    def read(self, regions: Sequence[Region], empty: Allocator = np.empty) -> list[NDArray[Any]]:
        try:
            asyncio.get_running_loop()
        except RuntimeError:
            pass
        else:
            # A thread can run only one loop, and a notebook's has its own.
            with ThreadPoolExecutor(1, "chunkplan-reader") as pool:
                return pool.submit(copy_context().run, self.read, regions, empty).result()
        with asyncio.Runner() as runner:
            return self.gather(regions, lambda chunk: runner.run(self._fetch(chunk)), empty)

    async def _fetch(self, chunk: Index) -> NDArray[Any]:
        region = self.region_of(chunk)
        try:
            return np.asarray(await self._array.getitem(region))
        except ChunkplanError:
            raise
        except Exception as error:
            sides = self._file_shape
            stored = tuple(axis.start // side for axis, side in zip(region, sides, strict=True))
            key = _spellings(self._array.metadata.encode_chunk_key(stored), self._separators)[0]
            raise ChunkError(f"{self._place / key} is corrupt: {describe(error)}") from error

    def _names_under(self, span: Box) -> Iterator[str]:
        for index in points(span):
            yield from _spellings(self._array.metadata.encode_chunk_key(index), self._separators)


class _Store(MemoryStore):  # type: ignore[misc]
    """A `ChunkStore` as zarr-python takes it. It may block: each read has its own event loop."""

    def __init__(self, store: ChunkStore, separators: str, codec: str) -> None:
        super().__init__(read_only=True)
        self._chunks = store
        self._separators = separators
        self._codec = codec

    async def get(self, key: str, prototype: Any = None, byte_range: Any = None) -> Any:
        if isinstance(byte_range, RangeByteRequest):
            span = slice(byte_range.start, byte_range.end)
        elif isinstance(byte_range, SuffixByteRequest):
            span = slice(-byte_range.suffix, None)
        else:
            span = slice(byte_range and byte_range.offset, None)
        found = self._chunks.fetch(_spellings(key, self._separators), span)
        if found is None:
            return None
        if _is_cut_short(found.content, self._codec):
            raise ChunkError(f"{self._chunks.place / found.key} is cut short")
        return prototype.buffer.from_bytes(found.content)


def _prepare_codecs(codecs: str) -> None:
    if "pickle" in codecs:
        raise SourceError(
            "its chunks are pickles, and reading one would run whatever code it holds"
        )
    if "imagecodecs_" in codecs:
        from imagecodecs.numcodecs import register_codecs

        register_codecs(verbose=False)


def _spellings(key: str, separators: str) -> list[str]:
    return [key.replace(".", separator) for separator in separators] or [key]


def _is_cut_short(content: bytes, codec: str) -> bool:
    """Check a chunk for the two decoders that would make up what is missing."""
    if codec.endswith("blosc"):
        return len(content) < max(int.from_bytes(content[12:16], "little"), 16)
    return codec.endswith("jpeg") and b"\xff\xd9" not in content
