"""N5 datasets, pyramids and channels, in each dialect's words. All of them list x first."""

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
from chunkplan._formats import metadata
from chunkplan._formats.metadata import Axis, array_info, number
from chunkplan._formats.place import OnDisk, Place, paths_of
from chunkplan._formats.stored import (
    StoredLevel,
    StoredSource,
    cosem_transform,
    fiji_axes,
    fiji_calibration,
    first_of,
    ilastik_channels,
    missing_levels_note,
    plain_level,
)
from chunkplan._formats.tensor import (
    ChunkStore,
    Decoder,
    DiskStore,
    KeyEncoding,
    TensorVoxels,
    chunk_store,
    fetched_voxels,
)
from chunkplan._formats.voxels import FetchedVoxels, Stack, Voxels, array_from_bytes
from chunkplan._graph.source import Files
from chunkplan._grid import ArrayInfo, Index

FILE = "attributes.json"
_INHERITED = ("pixelResolution", "resolution", "offset", "units", "axes")
"""These attributes of a group hold for all the datasets in it."""
_KEYS = KeyEncoding(is_x_first=True)
_MAX_CHANNELS = 256
_TIME_LAPSE = list("xyzt")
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


def is_image(place: Place) -> bool:
    """Say whether a place is a dataset or a pyramid, whose group need not have attributes."""
    attributes = place.json(FILE)
    if is_dataset(attributes) or (attributes or {}).get("multiscales"):
        return True
    return is_dataset(place.json(f"s0/{FILE}"))


def open_image(place: Place) -> StoredSource:
    """Open a pyramid or a dataset. One that is a level of a pyramid brings the coarser levels."""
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
    notes += missing_levels_note([each.name for each in coarser if each not in present])
    levels = _levels(present)[list(present).index(first) :]
    if len(levels) == 1 and "axistags" in present[first]:
        # ilastik lists the axes in C order, even in N5.
        levels = [plain_level(levels[0].voxels, present[first], None, notes)]
    channels = ilastik_channels(present[first], levels[0].info)
    files = _files([each for each in coarser if each in present], around=place)
    return StoredSource(place.title, "N5", levels, channels, notes, files=files)


def open_channels(place: Place) -> StoredSource | None:
    """Open n5-viewer's c0, c1 and so on, if they lie on one grid with nothing beside them."""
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
    """Return the datasets' folders, with the attributes of the groups just above."""
    above = dict.fromkeys(paths_of(each / ".." / FILE for each in (*datasets, around)))
    return Files((*paths_of(datasets), *filter(Path.is_file, above)), around=paths_of([around]))


def _stacked(channels: Sequence[StoredLevel]) -> StoredLevel:
    first, info = channels[0]
    voxels = Stack((len(channels),), first, lambda index: channels[index[0]].voxels)
    voxels.folders = tuple(folder for each in channels for folder in each.voxels.folders)
    axes = map(Axis, info.voxel_size, info.offset, info.units)
    calibration = dict(zip(info.axes, axes, strict=True))
    return StoredLevel(voxels, array_info(voxels, ("c", *info.axes), calibration))


def _datasets(place: Place) -> dict[Place, dict[str, Any]]:
    """Return a pyramid's datasets, finest first, with their own and inherited attributes."""
    group = place.json(FILE) or {}
    if is_dataset(group):
        return {place: group}
    if is_channel := re.fullmatch(r"c\d+", place.name):
        group = ((place / "..").json(FILE) or {}) | group
    if group.get("multiscales"):
        image = group["multiscales"][0]
    else:
        numbers = place.numbered(f"s{{}}/{FILE}", metadata.MAX_LEVELS)
        if isinstance(place, OnDisk):
            listed = (int(name[1:]) for name in place.folders() if re.fullmatch(r"s1?\d", name))
            numbers = range(max(len(numbers), 1 + max(listed, default=-1)))
        image = {"datasets": [{"path": f"s{i}"} for i in numbers]}
    metadata.check_levels(len(image["datasets"]))
    place.prefetch(*(f"{each['path']}/{FILE}" for each in image["datasets"]))
    scales = dict(enumerate(first_of(group, "scales", "downsamplingFactors") or ()))
    datasets = {}
    for level, entry in enumerate(image["datasets"]):
        own = (place / entry["path"]).json(FILE) or {}
        shared = _inherited(group)
        shared["downsamplingFactors"] = scales.get(level)
        shared["transform"] = _cosem_entry(image, entry)
        if is_channel and len(own.get("dimensions", ())) == len(_TIME_LAPSE):
            shared.setdefault("axes", _TIME_LAPSE)
        datasets[place / entry["path"]] = shared | own
    return datasets


def _inherited(group: dict[str, Any]) -> dict[str, Any]:
    return {key: group[key] for key in _INHERITED if key in group}


def _cosem_entry(image: dict[str, Any], entry: dict[str, Any]) -> Any:
    """Return a level's `transform` as COSEM would write it. Fiji writes OME-NGFF's there."""
    own = entry.get("coordinateTransformations")
    if not (own and (axes := metadata.ngff_axes(image))):
        return entry.get("transform")
    transforms = [*own, *(image.get("coordinateTransformations") or ())]
    scale, translate = metadata.ngff_scale_and_offset(transforms, len(axes))
    names, units = ([axis.get(key) for axis in axes] for key in ("name", "unit"))
    return {"axes": names, "scale": scale, "translate": translate, "units": units}


def _levels(datasets: dict[Place, dict[str, Any]]) -> list[StoredLevel]:
    arrays = [voxels_of(place, own) for place, own in datasets.items()]
    attributes = list(datasets.values())
    ndim = len(arrays[0].shape)
    axes = (cosem_transform(attributes[0], ndim) or [_axes(attributes[0], ndim)])[0]
    shared = _calibration(attributes[0], axes)
    infos: list[ArrayInfo] = []
    for voxels, own in zip(arrays, attributes, strict=True):
        calibration = _calibration(own, axes) or shared
        factors = _factors(own, ndim)
        # A resolution is that of the full-size data, unless each level gives its own.
        is_full_size = factors and "pixelResolution" in own
        is_scaled = _sizes(calibration) != _sizes(shared) and not is_full_size
        if (transform := cosem_transform(own, ndim)) is not None:
            info = array_info(voxels, *transform)
        elif infos and not (calibration and (is_scaled or factors)):
            first = _factors(attributes[0], ndim) or [1.0] * len(factors)
            relative = list(map(float.__truediv__, factors, first))
            info = metadata.downsampled(infos[0], voxels, relative)
        else:
            info = array_info(voxels, axes, calibration)
            info = replace(info, units=infos[0].units) if infos and not any(info.units) else info
            if factors and not is_scaled:
                info = metadata.downsampled(info, voxels, factors)
        infos.append(info)
    return list(map(StoredLevel, arrays, infos))


def _sizes(calibration: Mapping[str, Axis]) -> list[float]:
    return [axis.size for axis in calibration.values()]


def _factors(attributes: Mapping[str, Any], ndim: int) -> list[float]:
    factors = attributes.get("downsamplingFactors")
    is_usable = isinstance(factors, list) and len(factors) <= ndim
    return [number(each, 1.0) for each in _c_order(factors) or ()] if is_usable else []


def _axes(attributes: Mapping[str, Any], ndim: int) -> tuple[str, ...]:
    if "pixelWidth" in attributes:
        return metadata.axes_named(fiji_axes(attributes, ndim), ndim)
    return metadata.axes_named(_c_order(attributes.get("axes")), ndim)


def _calibration(attributes: Mapping[str, Any], axes: Sequence[str]) -> dict[str, Axis]:
    if "pixelWidth" in attributes:
        return fiji_calibration(attributes)
    sizes = first_of(attributes, "pixelResolution", "resolution", "res")
    units = attributes.get("units")
    if isinstance(sizes, dict):
        units = sizes.get("unit")
        sizes = sizes.get("dimensions")
    offsets = first_of(attributes, "offset", "off")
    return metadata.calibration_of(axes, *map(_c_order, (sizes, offsets, units)))


def _c_order(values: Any) -> Any:
    return values[::-1] if isinstance(values, list) else values


def voxels_of(place: Place, attributes: Mapping[str, Any]) -> Voxels:
    if attributes.get("isLabelMultiset"):
        raise SourceError("its voxels are Paintera label multisets, which are not supported")
    compression = attributes.get("compression")
    kind = compression["type"] if compression else attributes.get("compressionType", "raw")
    store = chunk_store(place, place / FILE)
    if kind == "lz4":
        return _lz4_voxels(store, attributes)
    if kind not in _COMPRESSIONS:
        raise SourceError(f"its N5 compression {kind!r} is not supported")
    fields = {key: attributes[key] for key in ("dimensions", "blockSize", "dataType")}
    fields["compression"] = {"type": kind, **_COMPRESSIONS[kind]}
    if compression and compression.get("useZlib"):
        fields["compression"]["useZlib"] = True
    spec = {"driver": "n5", "metadata": fields}
    if isinstance(store, DiskStore):
        return TensorVoxels(store, spec, _KEYS)
    return fetched_voxels(store, Decoder(spec, _KEYS), lambda chunk: store.fetch([_KEYS.of(chunk)]))


def _lz4_voxels(store: ChunkStore, attributes: Mapping[str, Any]) -> Voxels:
    """Return a dataset in LZ4, the one of N5's own compressions that tensorstore lacks."""
    full = tuple(attributes["dimensions"][::-1])
    chunks = tuple(attributes["blockSize"][::-1])
    dtype = np.dtype(attributes["dataType"])
    header = struct.Struct(f">HH{len(chunks)}I")

    def fetch(chunk: Index) -> NDArray[Any] | None:
        if (found := store.fetch([_KEYS.of(chunk)])) is None:
            return None
        place = store.place / found.key
        smallest = [min(side, n - i * side) for i, side, n in zip(chunk, chunks, full, strict=True)]
        try:
            mode, ndim, *sides = header.unpack_from(found.content)
            shape = tuple(sides[::-1])
            fits = all(a <= b <= c for a, b, c in zip(smallest, shape, chunks, strict=True))
            if (mode, ndim) != (0, len(chunk)) or not fits:
                raise ValueError(f"its header gives mode {mode} and shape {shape}")
            data = _lz4_decoded(found.content[header.size :], math.prod(shape) * dtype.itemsize)
        except (struct.error, ValueError, RuntimeError) as error:
            raise ChunkError(f"{place} is corrupt: {describe(error)}") from error
        return array_from_bytes(data, dtype.newbyteorder(">"), shape, place)

    voxels = FetchedVoxels(full, dtype, chunks, fetch, store.place.pace)
    voxels.folders = store.folders(full, chunks, _KEYS.names_under)
    return voxels


def _lz4_decoded(content: bytes, size: int) -> bytes:
    """Decode Java's stream of blocks, or z5's single block with no header."""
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
