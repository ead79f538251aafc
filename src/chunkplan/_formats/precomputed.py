"""Neuroglancer precomputed volumes."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import numpy as np
from numpy.typing import NDArray

from chunkplan._errors import ChunkError, SourceError, describe
from chunkplan._formats import limits
from chunkplan._formats.metadata import calibration_of, described
from chunkplan._formats.place import OnDisk, Place, paths_of
from chunkplan._formats.remote import cause
from chunkplan._formats.stored import Level, StoredSource
from chunkplan._formats.tensor import TensorVoxels
from chunkplan._formats.voxels import Region, Voxels, decoded_as, shape_of
from chunkplan._graph.source import Allocator, Files
from chunkplan._grid import Index, Shape

FILE = "info"
_DRIVER = "neuroglancer_precomputed"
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


def level_of(volume: Place, path: str) -> int | None:
    scales = _scales(volume.json(FILE) or {})
    places = [volume / scale["key"] for scale in scales]
    return places.index(volume / path) if volume / path in places else None


def open_volume(place: Place, first_level: int = 0) -> StoredSource:
    volume = place.json(FILE) or {}
    if not (scales := _scales(volume)):
        kind = volume.get("@type") or "no scales"
        raise SourceError(f"its info is not that of a precomputed volume, but has {kind}")
    limits.check_levels(len(scales))
    finest, notes = np.array(scales[0]["resolution"][::-1], float), []
    levels: list[Level] = []
    places = [place / FILE]
    for scale in scales[first_level:]:
        if (encoding := str(scale["encoding"]).lower()) not in _ENCODINGS:
            lack = (
                f"encoding {encoding!r} is not supported; those that are: {', '.join(_ENCODINGS)}"
            )
            if not levels:
                raise SourceError(f"its {lack}")
            notes.append(f"The scale {scale['key']} is left out: its {lack}.")
            continue
        voxels: Voxels
        if scale.get("sharding"):
            spec = {"driver": _DRIVER, "scale_index": volume["scales"].index(scale)}
            voxels = TensorVoxels(place, spec, is_x_first=True)
        else:
            voxels = _ChunkFiles(place / scale["key"], volume, scale | {"encoding": encoding})
        size = np.array(scale["resolution"][::-1], float)
        # Scales share their corner, so a larger voxel's centre lies further in.
        offset = size * scale.get("voxel_offset", [0, 0, 0])[::-1] + (size - finest) / 2
        info = described(voxels, "czyx", calibration_of("zyx", size, offset, "nm"))
        if volume.get("type") == "segmentation" and info.dtype.kind in "iu":
            info = replace(info, kind="label")
        levels.append(Level(voxels, info))
        places.append(place / scale["key"])
    title = f"{place.title}/{scales[first_level]['key']}" if first_level else place.title
    files = Files(paths_of(places), around=paths_of([place]))
    return StoredSource(title, "Neuroglancer precomputed", levels, notes=notes, files=files)


def _scales(volume: dict[str, Any]) -> list[dict[str, Any]]:
    return sorted(volume.get("scales") or (), key=lambda scale: np.prod(scale["resolution"]))


class _ChunkFiles(Voxels):
    """A file per chunk. tensorstore knows one name for it, and takes any other for absent."""

    def __init__(self, place: Place, volume: dict[str, Any], scale: dict[str, Any]) -> None:
        self._place, self._scale, self.pace = place, scale, place.pace
        channels = volume.get("num_channels", 1)
        self.shape = (channels, *scale["size"][::-1])
        self.chunks = (channels, *scale["chunk_sizes"][0][::-1])
        self.dtype = np.dtype(str(volume["data_type"]).lower())
        self._spellings = [(joint, suffix) for suffix in _SUFFIXES for joint in "_/"]
        """Each is what joins a name's ranges, and its suffix. The last that was found is first."""

    def read(self, regions: Sequence[Region], empty: Allocator = np.empty) -> list[NDArray[Any]]:
        return self.gathered(regions, self._fetch, empty)

    def _fetch(self, chunk: Index) -> NDArray[Any] | None:
        import imagecodecs

        region = self.region_of(chunk)
        ranges = [
            f"{axis.start + origin}-{axis.stop + origin}"
            for axis, origin in zip(
                region[:0:-1], self._scale.get("voxel_offset", [0] * 3), strict=True
            )
        ]
        keys = {joint.join(ranges) + suffix: (joint, suffix) for joint, suffix in self._spellings}
        if (found := self._place.fetch_any(keys)) is None:
            return None
        key, content = found
        spelling, place = keys[key], self._place / key
        others = [each for each in keys.values() if each != spelling]
        if not isinstance(place, OnDisk):
            # Each costs a request, so only those are kept that one writer may mix.
            others = [each for each in others if each in ((spelling[0], ""), (spelling[0], ".gz"))]
        self._spellings = [spelling, *others]
        # A server may have had the transfer undo the compression.
        codec = _SUFFIXES[spelling[1]]
        is_unpacked = (
            codec == "gzip" and not isinstance(place, OnDisk) and content[:2] != _GZIP_START
        )
        try:
            if codec is not None and not is_unpacked:
                content = getattr(imagecodecs, f"{codec}_decode")(content)
            if self._scale["encoding"] != "raw":
                return self._decoded(content, shape_of(region))
        except Exception as error:
            raise ChunkError(f"{place} is corrupt: {cause(error) or describe(error)}") from error
        return decoded_as(content, self.dtype.newbyteorder("<"), shape_of(region), place)

    def _decoded(self, content: bytes, shape: Shape) -> NDArray[Any]:
        """Give tensorstore a volume in memory that is just this chunk."""
        import tensorstore

        channels, *sides = shape
        size = sides[::-1]
        scale = {"key": "chunk", "size": size, "chunk_size": size, "resolution": [1, 1, 1]}
        for name in ("encoding", "compressed_segmentation_block_size"):
            if name == "encoding" or self._scale["encoding"] == "compressed_segmentation":
                scale[name] = self._scale[name]
        volume = {"type": "image", "data_type": self.dtype.name, "num_channels": channels}
        spec = {"driver": _DRIVER, "multiscale_metadata": volume, "scale_metadata": scale}
        store = tensorstore.open(spec | {"kvstore": "memory://"}, create=True).result()
        store.kvstore["chunk/" + "_".join(f"0-{side}" for side in size)] = content
        return np.asarray(store.T.read().result())
