"""Zarr arrays, and OME-Zarr images up to version 0.6."""

from __future__ import annotations

import contextlib
import functools
import math
import os
import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import Any
from xml.etree.ElementTree import Element

from chunkplan._errors import ChunkError, SourceError
from chunkplan._formats import metadata as ome_xml
from chunkplan._formats.metadata import (
    MAX_SEARCHED,
    Axis,
    along,
    axes_of,
    calibrated,
    calibration_of,
    channel,
    check_levels,
    composed,
    described,
    downsampled,
    letters_of,
    number,
    parsed_xml,
    shrink_factors,
    text_of,
)
from chunkplan._formats.place import OnDisk, Place, paths_of
from chunkplan._formats.stored import Level, StoredSource, channels_of, missing_levels, plain_level
from chunkplan._formats.tensor import (
    ChunkStore,
    Decoder,
    DiskStore,
    Keys,
    ServedVoxels,
    TensorVoxels,
    Unsupported,
    chunk_store,
)
from chunkplan._formats.voxels import Voxels
from chunkplan._graph.source import Channel, Files, Member, StyledChannel
from chunkplan._grid import ArrayInfo, Index

# --- A zarr array's or group's metadata, in either version.

FILES = ("zarr.json", ".zarray", ".zattrs", ".zgroup")


@dataclass(frozen=True)
class Node:
    place: Place
    version: int
    array: dict[str, Any] | None
    """None for a group."""
    attributes: dict[str, Any]

    @property
    def ome(self) -> dict[str, Any]:
        """From 0.5 on these have a key of their own, though not every writer uses it for all."""
        own = self.attributes.get("ome")
        return self.attributes | own if isinstance(own, dict) else self.attributes


def node_at(place: Place, version: int | None = None) -> Node | None:
    """With the `version` of the group above, fewer files are asked for."""
    place.expect(*{3: FILES[:1], 2: FILES[1:], None: FILES}[version])
    if version != 2 and (metadata := place.json("zarr.json")) is not None:
        array = metadata if metadata.get("node_type") == "array" else None
        return Node(place, 3, array, dict(metadata.get("attributes") or {}))
    array = place.json(".zarray")
    attributes = place.json(".zattrs")
    if array is None and attributes is None and place.json(".zgroup") is None:
        return node_at(place) if version == 2 else None
    return Node(place, 2, array, attributes or {})


def consolidated_paths(group: Node) -> list[str]:
    """Every path below a group that keeps a list of them."""
    if group.version == 3:
        listing = (group.place.json("zarr.json") or {}).get("consolidated_metadata") or {}
        return list(listing.get("metadata", ()))
    keys = (group.place.json(".zmetadata") or {}).get("metadata", ())
    return sorted({key.rpartition("/")[0] for key in keys} - {""})


# --- The voxels of a zarr array.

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
    from chunkplan._formats.zarr_codecs import ZarrPythonVoxels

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


# --- The coordinate systems of OME-Zarr 0.6.

_APPLIED = {"identity", "scale", "translation"}


def without_systems(image: dict[str, Any], notes: list[str]) -> dict[str, Any]:
    """A pyramid's metadata as 0.5 has it: one list of axes, and plain lists of transformations.

    The levels lead to one system. If the only way on from there scales or shifts, it is taken.
    """
    systems = {each["name"]: each["axes"] for each in image["coordinateSystems"]}
    name = _name(image["datasets"][0]["coordinateTransformations"][-1]["output"])
    if name not in systems:
        raise SourceError(f"its levels lead to the coordinate system {name!r}, which it lacks")
    others = list(image.get("coordinateTransformations") or ())
    shared: list[dict[str, Any]] = []
    while len(onward := [each for each in others if _name(each.get("input")) == name]) == 1:
        steps = list(_steps(onward))
        target = _name(onward[0].get("output"))
        if target not in systems or not {step["type"] for step in steps} <= _APPLIED:
            break
        others.remove(onward[0])
        shared += steps
        name = target
    if kinds := sorted({step["type"] for step in _steps(others)} - {"identity"}):
        notes.append(f"It is placed in {name!r}, without its further {', '.join(kinds)}.")
    datasets = [
        each | {"coordinateTransformations": list(_steps(each["coordinateTransformations"]))}
        for each in image["datasets"]
    ]
    return {"axes": systems[name], "datasets": datasets, "coordinateTransformations": shared}


def _name(end: Any) -> Any:
    """Of a transformation's input or output; None if that is another image's. Drafts had text."""
    if isinstance(end, dict):
        return None if end.get("path") else end.get("name")
    return end


def _steps(transforms: Sequence[dict[str, Any]]) -> Iterator[dict[str, Any]]:
    for each in transforms:
        yield from _steps(each["transformations"]) if each["type"] == "sequence" else [each]


# --- An OME-Zarr image, up to version 0.6.

_OME_XML = "../OME/METADATA.ome.xml"


def is_image(group: Node) -> bool:
    return group.array is None and bool(group.ome.get("multiscales"))


def level_of(group: Node, path: str) -> tuple[int, int] | None:
    """Which of the group's pyramids has an array at `path`, and as which level."""
    for pyramid, image in enumerate(group.ome["multiscales"]):
        for level, dataset in enumerate(image["datasets"]):
            if group.place / str(dataset["path"]) == group.place / path:
                return pyramid, level
    return None


def open_image(group: Node, pyramid: int = 0, first_level: int = 0) -> StoredSource:
    image = group.ome["multiscales"][pyramid]
    version = text_of(group.ome.get("version") or image.get("version"))
    if not (datasets := image["datasets"]):
        raise SourceError("its multiscales list no datasets")
    check_levels(len(datasets))
    group.place.expect("labels/zarr.json" if group.version == 3 else "labels/.zattrs")
    paths = [str(dataset["path"]) for dataset in datasets]
    arrays = group.place.each(lambda path: _array(group, path), paths)
    if arrays[first_level] is None:
        raise SourceError(f"there is no zarr array at {group.place / paths[first_level]}")
    present = {level: voxels for level, voxels in enumerate(arrays) if voxels is not None}
    notes = missing_levels([p for i, p in enumerate(paths) if i > first_level and i not in present])
    if image.get("coordinateSystems"):
        image = without_systems(image, notes)
    levels = _described(group, image, present, notes)
    channels = _channels(group)
    places = [group.place / ("zarr.json" if group.version == 3 else ".zattrs")]
    places += [group.place / paths[level].lstrip("/") for level in present if level >= first_level]
    if "coordinateTransformations" not in datasets[0] and (pixels := _pixels(group)) is not None:
        places.append(group.place / _OME_XML)
        finest = described(
            levels[0].voxels, levels[0].info.axes, ome_xml.ome_xml_calibration_of(pixels)
        )
        levels = [Level(voxels, downsampled(finest, voxels)) for voxels, _ in levels]
        channels = channels or ome_xml.channels_of(pixels)
    if others := len(group.ome["multiscales"]) - 1:
        notes.append(f"It has {others} more pyramid(s); open one by the path of its finest array.")
    labels = _labels(group, notes)
    title = (group.place / paths[first_level] if first_level else group.place).title
    levels = levels[list(present).index(first_level) :]
    files = Files(paths_of(places), around=paths_of([group.place]))
    format_name = f"OME-Zarr {version}".strip()
    source = StoredSource(title, format_name, levels, channels, notes, files=files)
    source.labels = labels
    return source


def _exported(group: Node) -> dict[str, Any]:
    """What it records if it is an export of ours."""
    record = group.attributes.get("chunkplan")
    return record if isinstance(record, dict) else {}


def _channels(group: Node) -> list[Channel]:
    record = _exported(group)
    # An export has to give other readers some window, but the screen can find a better one.
    has_windows = not record or record.get("keeps_windows")
    channels: list[Channel] = []
    for each in (group.ome.get("omero") or {}).get("channels") or ():
        given = each.get("window") if has_windows and isinstance(each.get("window"), dict) else {}
        start, end = (number(given.get(key), math.nan) for key in ("start", "end"))
        name, colour = channel(each.get("label"), each.get("color"))
        window = (start, end) if start < end else None
        channels.append(StyledChannel(name, colour, window, each.get("active") is not False))
    return channels


def _array(group: Node, path: str) -> Voxels | None:
    node = node_at(group.place / path.lstrip("/"), group.version)
    if node is None or node.array is None:
        return None
    return voxels_of(node.place, node.version, node.array)


def _labels(group: Node, notes: list[str]) -> tuple[Member, ...]:
    place = group.place / "labels"
    try:
        node = node_at(place, group.version)
    except SourceError as error:
        notes.append(f"Its labels are left out: {error}.")
        return ()
    names = [] if node is None else node.ome.get("labels") or place.folders()
    names = [name for name in names if not str(name).endswith(".partial")]
    return tuple(Member(text_of(name), str(place / str(name))) for name in names)


def _pixels(group: Node) -> Element | None:
    """Before 0.4, bioformats2raw kept the calibration only in its OME-XML."""
    place = group.place / _OME_XML
    if not group.place.name.isdecimal() or (content := place.metadata()) is None:
        return None
    return parsed_xml(content, place).find(f"Image[{int(group.place.name) + 1}]/Pixels")


def _described(
    group: Node, image: dict[str, Any], arrays: dict[int, Voxels], notes: list[str]
) -> list[Level]:
    shape = next(iter(arrays.values())).shape
    axes = axes_of(image)
    if axes and len(axes) != len(shape):
        raise SourceError(f"its metadata names {len(axes)} axes, but its shape is {shape}")
    letters = letters_of(axes, len(shape))
    units = [axis.get("unit") for axis in axes]
    is_label = (
        "image-label" in group.ome
        or group.place.parts[-2:-1] == ("labels",)
        or _exported(group).get("kind") in ("label", "mask")
    )

    def load(path: str) -> Any:
        stored = _array(group, path)
        return (
            stored.read([(slice(0, len(shape)),)])[0]
            if stored and stored.shape == (len(shape),)
            else ()
        )

    levels = []
    is_mirrored = False
    for level, voxels in arrays.items():
        dataset = image["datasets"][level]
        factors = shrink_factors(shape, voxels.shape)
        # Before 0.4 there were no transformations, but COSEM had one of its own.
        older = dataset.get("transform") or {}
        own = dataset.get("coordinateTransformations") or [
            {"type": "scale", "scale": older.get("scale", factors)},
            {"type": "translation", "translation": older.get("translate", [0] * len(shape))},
        ]
        transforms = [*own, *(image.get("coordinateTransformations") or ())]
        size, offset = composed(transforms, len(shape), load)
        is_mirrored |= min(size) < 0
        calibration = calibration_of(letters, size, offset, units or older.get("units"))
        info = described(voxels, letters, calibration)
        if is_label and info.dtype.kind in "iu":
            info = replace(info, kind="label")
        levels.append(Level(voxels, info))
    notes += ["A scale is negative; the image is not mirrored for it."] * is_mirrored
    return levels


# --- What a place in a zarr store stands for: an image, one of its levels or a collection.

# How far above an array its image may be.
_MAX_LEVEL_DEPTH = 3
_MAX_COORDINATES = 2**20
# What Bio-Formats calls the pictures that a scanner stores beside a slide.
_BESIDE_A_SLIDE = re.compile(r"(label|macro|macro mask|overview|thumbnail)( image)?", re.IGNORECASE)


def open_array(node: Node) -> StoredSource:
    """An array that is one level of an image brings its calibration and the coarser levels."""
    assert node.array is not None
    notes: list[str] = []
    file = "zarr.json" if node.version == 3 else ".zattrs"
    above = list(node.place.ancestors(_MAX_LEVEL_DEPTH))
    for place, _ in above:
        place.expect(file)
    for place, path in above:
        try:
            group = node_at(place, node.version) if (place / file).metadata() else None
            if group and is_image(group) and (found := level_of(group, path)):
                return open_image(group, *found)
        except (
            SourceError,
            ChunkError,
            LookupError,
            TypeError,
            ValueError,
            AttributeError,
        ) as error:
            notes.append(f"The metadata of {place.name} is left out: {error}.")
    voxels = voxels_of(node.place, node.version, node.array)
    names = node.array.get("dimension_names") or node.attributes.get("_ARRAY_DIMENSIONS") or ()
    info = plain_level(voxels, node.attributes, names, notes).info
    places = [node.place]
    if len(names) == len(info.axes) and info.voxel_size == (1,) * len(names):
        info = calibrated(info, found_axes := _coordinates(node, names, info, notes))
        places += [node.place / ".." / names[info.axes.index(letter)] for letter in found_axes]
    levels = [Level(voxels, info)]
    files = Files(paths_of(places))
    channels = channels_of(node.attributes, info)
    format_name = f"zarr v{node.version}"
    return StoredSource(node.place.title, format_name, levels, channels, notes, files=files)


def _coordinates(
    array: Node, names: Sequence[str], info: ArrayInfo, notes: list[str]
) -> dict[str, Axis]:
    """xarray keeps them beside the array, each under its dimension's name."""
    calibration: dict[str, Axis] = {}
    for name, letter, length in zip(names, info.axes, info.shape, strict=True):
        if letter == "c" or not name or length > _MAX_COORDINATES:
            continue
        try:
            node = node_at(array.place / ".." / name, array.version)
            if node is None or node.array is None or node.array["shape"] != [length]:
                continue
            values = voxels_of(node.place, node.version, node.array).read([(slice(0, length),)])[0]
        except (SourceError, ChunkError) as error:
            notes.append(f"The coordinates of {name} are left out: {error}.")
            continue
        calibration |= along(letter, name, values, node.attributes, notes)
    return calibration


def declared_members(group: Node) -> list[Member] | None:
    """The images of a plate, a well, a scene, a labels group or a bioformats2raw root."""
    attributes = group.ome
    if "plate" in attributes:
        wells = [str(well["path"]) for well in attributes["plate"]["wells"]]
        if len(wells) > MAX_SEARCHED:
            raise SourceError(f"it has {len(wells):,} wells; the limit is {MAX_SEARCHED:,}")
        fields = group.place.each(lambda well: _fields(group, well), wells)
        paths = [path for each in fields for path in each]
    elif "well" in attributes:
        paths = [str(image["path"]) for image in attributes["well"]["images"]]
    elif "bioformats2raw.layout" in attributes:
        return _series(group)
    elif "scene" in attributes and not group.place.folders():
        transforms = attributes["scene"]["coordinateTransformations"]
        ends = [each[end] for each in transforms for end in ("input", "output")]
        paths = list({end["path"] for end in ends if isinstance(end, dict) and end.get("path")})
    elif isinstance(attributes.get("labels"), list):
        paths = list(map(str, attributes["labels"]))
    else:
        return None
    from natsort import natsorted

    return [
        Member(path, str(group.place / path))
        for path in natsorted(paths)
        if _may_exist(group.place / path)
    ]


def _may_exist(place: Place) -> bool:
    return not isinstance(place, OnDisk) or place.path.is_dir()


def _fields(plate: Node, well: str) -> list[str]:
    node = node_at(plate.place / well, plate.version)
    images = node.ome.get("well", {}).get("images", ()) if node else ()
    return [f"{well}/{image['path']}" for image in images]


def _series(root: Node) -> list[Member]:
    """Those that `OME` lists, or else those numbered from 0 with no gap; of a slide, the scans."""

    @functools.cache
    def xml_names() -> dict[str, str]:
        place = root.place / "OME/METADATA.ome.xml"
        images = parsed_xml(place.metadata() or "<OME/>", place).iterfind("Image")
        return {str(number): text_of(each.get("Name")) for number, each in enumerate(images)}

    def member(path: str) -> Member | None:
        node = node_at(root.place / path, root.version)
        if node is None or not is_image(node):
            return None
        # Early versions have the names only in the OME-XML.
        name = text_of(node.ome["multiscales"][0].get("name"))
        name = name or (xml_names().get(path, "") if len(paths) > 1 else "")
        return Member(path, str(node.place), name)

    listing = node_at(root.place / "OME", root.version)
    if not (paths := listing.ome.get("series", ()) if listing else ()):
        pattern = "{}/zarr.json" if root.version == 3 else "{}/.zattrs"
        paths = root.place.numbered(pattern, MAX_SEARCHED)
    series = list(filter(None, root.place.each(member, map(str, paths[:MAX_SEARCHED]))))
    return [each for each in series if not _BESIDE_A_SLIDE.fullmatch(each.detail)] or series
