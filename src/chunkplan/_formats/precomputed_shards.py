"""Find a chunk in the shards of a Neuroglancer precomputed volume."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from chunkplan._errors import ChunkError, SourceError, describe
from chunkplan._formats.chunk_store import ChunkStore, Found
from chunkplan._formats.voxels import decoded_as
from chunkplan._graph.versions import current_evidence
from chunkplan._grid import Index

_HASHES = ("identity", "murmurhash3_x86_128")
_CODECS = {"raw": None, "gzip": "gzip"}
_ENTRY_BYTES = 16
_WORD = 0xFFFFFFFF


class Shards:
    def __init__(self, store: ChunkStore, sharding: dict[str, Any], counts: Sequence[int]) -> None:
        """`counts` are those of the chunks, x first."""
        if sharding["hash"] not in _HASHES:
            raise SourceError(f"its shards' hash {sharding['hash']!r} is not supported")
        self._store = store
        self._is_hashed = sharding["hash"] != "identity"
        self._preshift_bits = int(sharding["preshift_bits"])
        self._minishard_bits = int(sharding["minishard_bits"])
        self._shard_bits = int(sharding["shard_bits"])
        if not (0 <= self._minishard_bits <= 32 and 0 <= self._shard_bits <= 64):
            raise SourceError("its numbers of shards and minishards are not valid")
        self._index_codec = _CODECS[sharding.get("minishard_index_encoding", "raw")]
        self._data_codec = _CODECS[sharding.get("data_encoding", "raw")]
        self._bits = [(count - 1).bit_length() for count in counts]

    def fetch(self, chunk: Index) -> Found | None:
        """`chunk` is x first."""
        number = self._morton_code(chunk)
        hashed = number >> self._preshift_bits
        hashed = _murmur(hashed) if self._is_hashed else hashed
        shard, minishard = divmod(hashed, 2**self._minishard_bits)
        key = f"{shard % 2**self._shard_bits:0{-(-self._shard_bits // 4)}x}.shard"
        name = self._store.place, key, minishard
        index = current_evidence().cached(name, lambda: self._minishard(key, minishard))
        if index is None or not (found := np.flatnonzero(index[0] == number)).size:
            return None
        content = self._store.part(key, *index[1:, found[0]].tolist())
        return Found(key, decompressed(content, self._data_codec, self._store.place / key))

    def _morton_code(self, chunk: Index) -> int:
        """An axis whose bits have run out is skipped."""
        bits = [
            position >> bit & 1
            for bit in range(max(self._bits))
            for position, count in zip(chunk, self._bits, strict=True)
            if bit < count
        ]
        return sum(bit << place for place, bit in enumerate(bits))

    def _minishard(self, key: str, minishard: int) -> NDArray[Any] | None:
        """Rows of its chunks' numbers, their offsets in the file and their sizes."""
        place = self._store.place / key
        first = minishard * _ENTRY_BYTES
        if (entry := self._store.fetch([key], slice(first, first + _ENTRY_BYTES))) is None:
            return None
        start, stop = decoded_as(entry.content, "<u8", (2,), place).tolist()
        if start == stop:
            return None
        if start > stop:
            raise ChunkError(f"{place} is corrupt: a minishard ends before it starts")
        base = _ENTRY_BYTES << self._minishard_bits
        content = self._store.part(key, base + start, stop - start)
        content = decompressed(content, self._index_codec, place)
        steps, gaps, sizes = decoded_as(content, "<u8", (3, len(content) // 24), place)
        return np.stack([np.cumsum(steps), base + np.cumsum(gaps + sizes) - sizes, sizes])


def decompressed(content: bytes, codec: str | None, what: object) -> bytes:
    import imagecodecs

    try:
        return getattr(imagecodecs, f"{codec}_decode")(content) if codec else content
    except Exception as error:  # Each codec has errors of its own.
        raise ChunkError(f"{what} is corrupt: {describe(error)}") from error


def _murmur(number: int) -> int:
    """The low half of MurmurHash3_x86_128 of eight bytes, with a seed of 0."""

    def scrambled(word: int, before: int, turn: int, after: int) -> int:
        word = word * before & _WORD
        return (word << turn | word >> 32 - turn) * after & _WORD

    def mixed(word: int) -> int:
        word = (word ^ word >> 16) * 0x85EBCA6B & _WORD
        word = (word ^ word >> 13) * 0xC2B2AE35 & _WORD
        return word ^ word >> 16

    def added(words: list[int]) -> list[int]:
        total = sum(words) & _WORD
        return [total, *(word + total & _WORD for word in words[1:])]

    low = scrambled(number & _WORD, 0x239B961B, 15, 0xAB0E9789)
    high = scrambled(number >> 32, 0xAB0E9789, 16, 0x38B34AE5)
    words = added(list(map(mixed, added([low ^ 8, high ^ 8, 8, 8]))))
    return words[0] | words[1] << 32
