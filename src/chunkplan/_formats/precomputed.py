"""Neuroglancer precomputed volumes, sharded or not."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from chunkplan._errors import ChunkError, SourceError, describe
from chunkplan._formats import metadata
from chunkplan._formats.metadata import array_info
from chunkplan._formats.place import OnDisk, Place, paths_of
from chunkplan._formats.stored import StoredLevel, StoredSource
from chunkplan._formats.tensor import ChunkStore, Decoder, Fetched, KeyEncoding, chunk_store
from chunkplan._formats.voxels import Region, Voxels, array_from_bytes, shape_of
from chunkplan._graph.source import Allocator, Files, current_evidence
from chunkplan._grid import Box, Index, Shape
from chunkplan._grid.box import points

FILE = "info"
_DRIVER = "neuroglancer_precomputed"
_BLOCK_SIZE = "compressed_segmentation_block_size"
_GZIP_START = b"\x1f\x8b"
_ENCODINGS = ("raw", "jpeg", "png", "compressed_segmentation")
# CloudVolume and neuroglancer-scripts compress files on disk, and add a suffix for it.
_SUFFIXES = {
    "": None,
    ".gz": "gzip",
    ".br": "brotli",
    ".zstd": "zstd",
    ".xz": "lzma",
    ".bz2": "bz2",
}
_HASHES = ("identity", "murmurhash3_x86_128")
_CODECS = {"raw": None, "gzip": "gzip"}
_ENTRY_BYTES = 16
_WORD = 0xFFFFFFFF


def is_volume(place: Place) -> bool:
    """Say whether a folder's `info` is JSON, as any folder may have a file of that name."""
    content = (place / FILE).metadata()
    return content is not None and content.lstrip(b"\xef\xbb\xbf \t\r\n").startswith(b"{")


def level_of(volume: Place, path: str) -> int | None:
    """Return the level whose folder is at `path`, if `volume` is a volume and has one there."""
    scales = _scales(volume.json(FILE) or {}) if is_volume(volume) else []
    places = [volume / scale["key"] for scale in scales]
    return places.index(volume / path) if volume / path in places else None


def open_volume(place: Place, first_level: int | None = None) -> StoredSource:
    """Open a volume. A hidden scale is left out, unless it is `first_level`."""
    volume = place.json(FILE) or {}
    if not (scales := _scales(volume)):
        kind = volume.get("@type") or "no scales"
        raise SourceError(f"its info is not that of a precomputed volume, but has {kind}")
    metadata.check_levels(len(scales))
    notes = []
    levels: list[StoredLevel] = []
    places = [place / FILE]
    shown = [
        scale
        for level, scale in enumerate(scales)
        if level == first_level or (level >= (first_level or 0) and not scale.get("hidden"))
    ]
    for scale in shown or scales:
        if (encoding := str(scale["encoding"]).lower()) not in _ENCODINGS:
            known = ", ".join(_ENCODINGS)
            lack = f"encoding {encoding!r} is not supported; those that are: {known}"
            if not levels:
                raise SourceError(f"its {lack}")
            notes.append(f"The scale {scale['key']} is left out: its {lack}.")
            continue
        store = chunk_store(place / scale["key"], place / FILE)
        voxels = _ScaleVoxels(store, volume, scale | {"encoding": encoding})
        size = np.array(scale["resolution"][::-1], float)
        # `voxel_offset` is that of the first voxel's corner.
        offset = size * scale.get("voxel_offset", [0, 0, 0])[::-1] + size / 2
        info = array_info(voxels, "czyx", metadata.calibration_of("zyx", size, offset, "nm"))
        levels.append(
            StoredLevel(voxels, metadata.as_labels(info, volume.get("type") == "segmentation"))
        )
        places.append(place / scale["key"])
    title = f"{place.title}/{scales[first_level]['key']}" if first_level else place.title
    files = Files(paths_of(places), around=paths_of([place]))
    return StoredSource(title, "Neuroglancer precomputed", levels, notes=notes, files=files)


def _scales(volume: dict[str, Any]) -> list[dict[str, Any]]:
    return sorted(volume.get("scales") or (), key=lambda scale: np.prod(scale["resolution"]))


class _ScaleVoxels(Voxels):
    """One scale. tensorstore only decodes it, as it would take other file names for absent."""

    def __init__(self, store: ChunkStore, volume: dict[str, Any], scale: dict[str, Any]) -> None:
        self._store = store
        self._scale = scale
        self.pace = store.place.pace
        channels = volume.get("num_channels", 1)
        self.shape = (channels, *scale["size"][::-1])
        self.chunks = (channels, *scale["chunk_sizes"][0][::-1])
        self.dtype = np.dtype(str(volume["data_type"]).lower())
        self._spellings = [(joint, suffix) for suffix in _SUFFIXES for joint in "_/"]
        """Each is what joins a name's ranges, and its suffix. The last that was found is first."""
        self._decoders: dict[Shape, Decoder] = {}
        self._shards = None
        if sharding := scale.get("sharding"):
            counts = [-(-n // side) for n, side in zip(self.shape, self.chunks, strict=True)]
            self._shards = _Shards(store, sharding, counts[:0:-1])
        self.folders = store.folders(self.shape, self.chunks, self._names_under)

    def read(self, regions: Sequence[Region], empty: Allocator = np.empty) -> list[NDArray[Any]]:
        return self.gather(regions, self._fetch, empty)

    def _fetch(self, chunk: Index) -> NDArray[Any] | None:
        region = self.region_of(chunk)
        found = self._shards.fetch(chunk[:0:-1]) if self._shards else self._fetch_file(region)
        if found is None:
            return None
        place = self._store.place / found.key
        shape = shape_of(region)
        if self._scale["encoding"] == "raw":
            return array_from_bytes(found.content, self.dtype.newbyteorder("<"), shape, place)
        if shape not in self._decoders:
            self._decoders[shape] = self._decoder(shape)
        return self._decoders[shape].decode(found.content, place)

    def _names_under(self, span: Box) -> Iterable[str]:
        if self._shards:
            return {self._shards.locate(chunk[:0:-1])[0] for chunk in points(span)}
        return (key for chunk in points(span) for key in self._keys_of(self.region_of(chunk)))

    def _keys_of(self, region: Region) -> dict[str, tuple[str, str]]:
        """Return each name that a chunk's file may have, with its spelling."""
        axes = zip(region[:0:-1], self._scale.get("voxel_offset", [0] * 3), strict=True)
        ranges = [f"{axis.start + origin}-{axis.stop + origin}" for axis, origin in axes]
        return {joint.join(ranges) + suffix: (joint, suffix) for joint, suffix in self._spellings}

    def _fetch_file(self, region: Region) -> Fetched | None:
        keys = self._keys_of(region)
        if (found := self._store.fetch(list(keys))) is None:
            return None
        key, content = found
        spelling = keys[key]
        place = self._store.place / key
        others = [each for each in keys.values() if each != spelling]
        if not isinstance(place, OnDisk):
            # Each costs a request, so only those are kept that one writer may mix.
            others = [each for each in others if each in ((spelling[0], ""), (spelling[0], ".gz"))]
        self._spellings = [spelling, *others]
        # A server may have had the transfer undo the compression.
        codec = _SUFFIXES[spelling[1]]
        if codec == "gzip" and not isinstance(place, OnDisk) and content[:2] != _GZIP_START:
            return found
        return Fetched(key, _decompress(content, codec, place))

    def _decoder(self, shape: Shape) -> Decoder:
        channels, *sides = shape
        size = sides[::-1]
        scale = {"key": "chunk", "size": size, "chunk_size": size, "resolution": [1, 1, 1]}
        scale["encoding"] = self._scale["encoding"]
        if scale["encoding"] == "compressed_segmentation":
            scale[_BLOCK_SIZE] = self._scale[_BLOCK_SIZE]
        volume = {"type": "image", "data_type": self.dtype.name, "num_channels": channels}
        spec = {"driver": _DRIVER, "multiscale_metadata": volume, "scale_metadata": scale}
        key = "chunk/" + "_".join(f"0-{side}" for side in size)
        return Decoder(spec, KeyEncoding(is_x_first=True), key)


class _Shards:
    """The shard files of a scale. Chunks are indexed x first, and `counts` says how many."""

    def __init__(self, store: ChunkStore, sharding: dict[str, Any], counts: Sequence[int]) -> None:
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

    def locate(self, chunk: Index) -> tuple[str, int, int]:
        """Return the name of a chunk's shard file, its minishard and its own number."""
        number = self._morton_code(chunk)
        hashed = number >> self._preshift_bits
        hashed = _murmur(hashed) if self._is_hashed else hashed
        shard, minishard = divmod(hashed, 2**self._minishard_bits)
        key = f"{shard % 2**self._shard_bits:0{-(-self._shard_bits // 4)}x}.shard"
        return key, minishard, number

    def fetch(self, chunk: Index) -> Fetched | None:
        key, minishard, number = self.locate(chunk)
        name = self._store.place, key, minishard
        index = current_evidence().cached(name, lambda: self._minishard(key, minishard))
        if index is None or not (found := np.flatnonzero(index[0] == number)).size:
            return None
        content = self._store.part(key, *index[1:, found[0]].tolist())
        return Fetched(key, _decompress(content, self._data_codec, self._store.place / key))

    def _morton_code(self, chunk: Index) -> int:
        """Interleave the bits of an index, skipping an axis whose bits have run out."""
        bits = [
            position >> bit & 1
            for bit in range(max(self._bits))
            for position, count in zip(chunk, self._bits, strict=True)
            if bit < count
        ]
        return sum(bit << place for place, bit in enumerate(bits))

    def _minishard(self, key: str, minishard: int) -> NDArray[Any] | None:
        """Return three rows: its chunks' numbers, their offsets in the file and their sizes."""
        place = self._store.place / key
        first = minishard * _ENTRY_BYTES
        if (entry := self._store.fetch([key], slice(first, first + _ENTRY_BYTES))) is None:
            return None
        start, stop = array_from_bytes(entry.content, "<u8", (2,), place).tolist()
        if start == stop:
            return None
        if start > stop:
            raise ChunkError(f"{place} is corrupt: a minishard ends before it starts")
        base = _ENTRY_BYTES << self._minishard_bits
        content = self._store.part(key, base + start, stop - start)
        content = _decompress(content, self._index_codec, place)
        steps, gaps, sizes = array_from_bytes(content, "<u8", (3, len(content) // 24), place)
        return np.stack([np.cumsum(steps), base + np.cumsum(gaps + sizes) - sizes, sizes])


def _decompress(content: bytes, codec: str | None, what: object) -> bytes:
    import imagecodecs

    try:
        return getattr(imagecodecs, f"{codec}_decode")(content) if codec else content
    except Exception as error:  # Each codec has errors of its own.
        raise ChunkError(f"{what} is corrupt: {describe(error)}") from error


def _murmur(number: int) -> int:
    """Return the low half of MurmurHash3_x86_128 of eight bytes, with a seed of 0."""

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
