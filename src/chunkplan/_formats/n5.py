"""An N5 dataset, pyramid or set of channels."""

from __future__ import annotations

import math
import re
import struct
from collections.abc import Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from chunkplan._errors import ChunkError, SourceError, describe
from chunkplan._formats.metadata import (
    MAX_LEVELS,
    Axis,
    axes_named,
    axes_of,
    calibration_of,
    check_levels,
    composed,
    described,
    downsampled,
    number,
)
from chunkplan._formats.place import OnDisk, Place, paths_of
from chunkplan._formats.stored import (
    Level,
    StoredSource,
    channels_of,
    cosem_transform,
    fiji_axes,
    fiji_calibration,
    first_of,
    missing_levels,
    plain_level,
)
from chunkplan._formats.tensor import (
    ChunkStore,
    Decoder,
    DiskStore,
    Keys,
    ServedVoxels,
    TensorVoxels,
    chunk_store,
)
from chunkplan._formats.voxels import Region, Stack, Voxels, decoded_as, shape_of
from chunkplan._graph.source import Allocator, Files
from chunkplan._grid import ArrayInfo, Index

# --- The voxels of an N5 dataset, in C order.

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
_LZ4_MAGIC = b"LZ4Block"
_LZ4_HEADER = struct.Struct("<8sBiiI")
_LZ4_STORED = 0x10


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
        header = struct.Struct(f">HH{len(chunk)}I")
        least = shape_of(self.region_of(chunk))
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
    blocks = []
    at = 0
    while size > 0:
        magic, method, stored, decoded, _ = _LZ4_HEADER.unpack_from(content, at)
        if magic != _LZ4_MAGIC or not 0 < decoded <= size or stored < 0:
            raise ValueError("an LZ4 block's header is not valid")
        at += _LZ4_HEADER.size + stored
        block = content[at - stored : at]
        blocks.append(block if method & 0xF0 == _LZ4_STORED else lz4_decode(block, out=decoded))
        size -= decoded
    return b"".join(blocks)


# --- An N5 dataset's axes and voxel size, in each dialect's own words. All of them put x first.

INHERITED = ("pixelResolution", "resolution", "offset", "units", "axes")
"""What a group's attributes say for all the datasets in it."""


def transform_of(image: dict[str, Any], entry: dict[str, Any]) -> Any:
    """A level of `multiscales` as COSEM would describe it. Fiji writes OME-NGFF's there."""
    if not (own := entry.get("coordinateTransformations")) or not (axes := axes_of(image)):
        return entry.get("transform")
    scale, translate = composed([*own, *(image.get("coordinateTransformations") or ())], len(axes))
    names, units = ([axis.get(key) for axis in axes] for key in ("name", "unit"))
    return {"axes": names, "scale": scale, "translate": translate, "units": units}


def infos_of(arrays: Sequence[Voxels], attributes: Sequence[Mapping[str, Any]]) -> list[ArrayInfo]:
    """For the levels of one pyramid, finest first."""
    ndim = len(arrays[0].shape)
    axes = (cosem_transform(attributes[0], ndim) or [_axes(attributes[0], ndim)])[0]
    shared = _calibration(attributes[0], axes)
    infos: list[ArrayInfo] = []
    for voxels, own in zip(arrays, attributes, strict=True):
        calibration = _calibration(own, axes) or shared
        factors = _factors(own, ndim)
        # A resolution is that of the full-size data, unless each level gives its own.
        is_scaled = _sizes(calibration) != _sizes(shared) and not (
            factors and "pixelResolution" in own
        )
        if (transform := cosem_transform(own, ndim)) is not None:
            info = described(voxels, *transform)
        elif infos and not (calibration and (is_scaled or factors)):
            first = _factors(attributes[0], ndim) or [1.0] * len(factors)
            info = downsampled(infos[0], voxels, list(map(float.__truediv__, factors, first)))
        else:
            info = described(voxels, axes, calibration)
            info = replace(info, units=infos[0].units) if infos and not any(info.units) else info
            info = downsampled(info, voxels, factors) if factors and not is_scaled else info
        infos.append(info)
    return infos


def _sizes(calibration: Mapping[str, Axis]) -> list[float]:
    return [axis.size for axis in calibration.values()]


def _factors(attributes: Mapping[str, Any], ndim: int) -> list[float]:
    factors = attributes.get("downsamplingFactors")
    is_usable = isinstance(factors, list) and len(factors) <= ndim
    return [number(each, 1.0) for each in _c_order(factors) or ()] if is_usable else []


def _axes(attributes: Mapping[str, Any], ndim: int) -> tuple[str, ...]:
    if "pixelWidth" in attributes:
        return axes_named(fiji_axes(attributes, ndim), ndim)
    return axes_named(_c_order(attributes.get("axes")), ndim)


def _calibration(attributes: Mapping[str, Any], axes: Sequence[str]) -> dict[str, Axis]:
    if "pixelWidth" in attributes:
        return fiji_calibration(attributes)
    sizes = first_of(attributes, "pixelResolution", "resolution", "res")
    units = attributes.get("units")
    if isinstance(sizes, dict):
        units = sizes.get("unit")
        sizes = sizes.get("dimensions")
    offsets = first_of(attributes, "offset", "off")
    return calibration_of(axes, *map(_c_order, (sizes, offsets, units)))


def _c_order(values: Any) -> Any:
    return values[::-1] if isinstance(values, list) else values


# --- An N5 dataset, pyramid or set of channels.

_MAX_CHANNELS = 256
_TIME_LAPSE = list("xyzt")


def is_image(place: Place) -> bool:
    """A dataset or a pyramid. Groups need not have attributes."""
    attributes = place.json(FILE)
    if is_dataset(attributes) or (attributes or {}).get("multiscales"):
        return True
    return is_dataset(place.json(f"s0/{FILE}"))


def open_image(place: Place) -> StoredSource:
    """A dataset that is one level of a pyramid brings the coarser levels."""
    datasets = _datasets(place)
    notes = []
    if place in datasets:
        try:
            if place in (siblings := _datasets(place / "..")):
                datasets = siblings
            elif not is_dataset(group := (place / "..").json(FILE) or {}):
                datasets[place] = _inherited(group) | datasets[place]
        except (SourceError, ChunkError) as error:
            notes.append(f"The metadata of the group above is left out: {error}.")
    first = place if place in datasets else next(iter(datasets))
    if not is_dataset(datasets[first]):
        raise SourceError(f"there is no N5 dataset at {first}")
    present = {each: own for each, own in datasets.items() if is_dataset(own)}
    coarser = list(datasets)[list(datasets).index(first) :]
    notes += missing_levels([each.name for each in coarser if each not in present])
    levels = _levels(present)[list(present).index(first) :]
    if len(levels) == 1 and "axistags" in present[first]:
        # ilastik lists the axes in C order, even in N5.
        levels = [plain_level(levels[0].voxels, present[first], None, notes)]
    channels = channels_of(present[first], levels[0].info)
    files = _files([each for each in coarser if each in present], around=place)
    return StoredSource(place.title, "N5", levels, channels, notes, files=files)


def open_channels(place: Place) -> StoredSource | None:
    """n5-viewer's c0, c1 and so on, if they lie on one grid and nothing else is beside them."""
    names = [f"c{i}" for i in place.numbered(f"c{{}}/s0/{FILE}", _MAX_CHANNELS)]
    if not names or not set(place.folders()) <= set(names):
        return None
    if len(names) == 1:
        return open_image(place / names[0])
    listed = place.each(lambda name: _datasets(place / name), names)
    if not all(is_dataset(own) for datasets in listed for own in datasets.values()):
        return None
    pyramids = list(map(_levels, listed))
    grids = {tuple(level.info for level in pyramid) for pyramid in pyramids}
    if len(grids) > 1 or "c" in pyramids[0][0].info.axes:
        return None
    levels = list(map(_stacked, zip(*pyramids, strict=True)))
    files = _files([each for datasets in listed for each in datasets], around=place)
    return StoredSource(place.title, "N5", levels, files=files)


def _files(datasets: Sequence[Place], around: Place) -> Files:
    """With the attributes of the groups just above."""
    above = dict.fromkeys(paths_of(each / ".." / FILE for each in (*datasets, around)))
    return Files((*paths_of(datasets), *filter(Path.is_file, above)), around=paths_of([around]))


def _stacked(channels: Sequence[Level]) -> Level:
    first, info = channels[0]
    voxels = Stack((len(channels),), first, lambda index: channels[index[0]].voxels)
    axes = map(Axis, info.voxel_size, info.offset, info.units)
    return Level(
        voxels, described(voxels, ("c", *info.axes), dict(zip(info.axes, axes, strict=True)))
    )


def _datasets(place: Place) -> dict[Place, dict[str, Any]]:
    """Finest first, each with its attributes and what the groups above say of it."""
    group = place.json(FILE) or {}
    if is_dataset(group):
        return {place: group}
    if is_channel := re.fullmatch(r"c\d+", place.name):
        group = ((place / "..").json(FILE) or {}) | group
    if group.get("multiscales"):
        image = group["multiscales"][0]
    else:
        numbers = place.numbered(f"s{{}}/{FILE}", MAX_LEVELS)
        if isinstance(place, OnDisk):
            listed = (int(name[1:]) for name in place.folders() if re.fullmatch(r"s1?\d", name))
            numbers = range(max(len(numbers), 1 + max(listed, default=-1)))
        image = {"datasets": [{"path": f"s{i}"} for i in numbers]}
    check_levels(len(image["datasets"]))
    place.expect(*(f"{each['path']}/{FILE}" for each in image["datasets"]))
    scales = dict(enumerate(first_of(group, "scales", "downsamplingFactors") or ()))
    datasets = {}
    for level, entry in enumerate(image["datasets"]):
        own = (place / entry["path"]).json(FILE) or {}
        shared = _inherited(group)
        shared |= {
            "downsamplingFactors": scales.get(level),
            "transform": transform_of(image, entry),
        }
        if is_channel and len(own.get("dimensions", ())) == len(_TIME_LAPSE):
            shared.setdefault("axes", _TIME_LAPSE)
        datasets[place / entry["path"]] = shared | own
    return datasets


def _inherited(group: dict[str, Any]) -> dict[str, Any]:
    return {key: group[key] for key in INHERITED if key in group}


def _levels(datasets: dict[Place, dict[str, Any]]) -> list[Level]:
    arrays = [voxels_of(place, attributes) for place, attributes in datasets.items()]
    return list(map(Level, arrays, infos_of(arrays, list(datasets.values()))))
