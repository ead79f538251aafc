"""Zarr arrays of versions 2 and 3, and OME-Zarr images and collections up to version 0.6."""

from __future__ import annotations

import contextlib
import functools
import math
import os
import re
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any
from xml.etree.ElementTree import Element

from numpy.typing import NDArray

from chunkplan._errors import ChunkError, SourceError
from chunkplan._formats import metadata
from chunkplan._formats.metadata import Axis, array_info, channel, number, text_of
from chunkplan._formats.place import OnDisk, Place, paths_of
from chunkplan._formats.stored import (
    StoredLevel,
    StoredSource,
    ilastik_channels,
    missing_levels_note,
    plain_level,
)
from chunkplan._formats.tensor import (
    ChunkStore,
    Decoder,
    DiskStore,
    Fetched,
    KeyEncoding,
    TensorVoxels,
    Unsupported,
    chunk_store,
    fetched_voxels,
)
from chunkplan._formats.voxels import Voxels
from chunkplan._graph.source import Channel, Files, Member, StyledChannel, current_evidence
from chunkplan._grid import ArrayInfo, Index

FILES = ("zarr.json", ".zarray", ".zattrs", ".zgroup")
_NO_CHUNK = 2**64 - 1
_SHARD_INDEX = {"zarr_format": 3, "node_type": "array", "data_type": "uint64", "fill_value": 0}
_V2_FIELDS = ("zarr_format", "shape", "chunks", "dtype", "order", "fill_value")
_V3_EXTRAS = ("attributes", "dimension_names", "consolidated_metadata")
_APPLIED_TRANSFORMS = {"identity", "scale", "translation"}
_OME_XML = "../OME/METADATA.ome.xml"
# How far above an array its image may be.
_MAX_LEVEL_DEPTH = 3
_MAX_COORDINATES = 2**20
# What Bio-Formats calls the pictures that a scanner stores beside a slide.
_BESIDE_A_SLIDE = re.compile(r"(label|macro|macro mask|overview|thumbnail)( image)?", re.IGNORECASE)
_BAD_METADATA = (SourceError, ChunkError, LookupError, TypeError, ValueError, AttributeError)


@dataclass(frozen=True)
class Node:
    """The metadata of a zarr array or group."""

    place: Place
    version: int
    array: dict[str, Any] | None
    """It is None for a group."""
    attributes: dict[str, Any]

    @property
    def ome(self) -> dict[str, Any]:
        """The OME attributes. From 0.5 on they have a key, which not every writer uses for all."""
        own = self.attributes.get("ome")
        return self.attributes | own if isinstance(own, dict) else self.attributes


def node_at(place: Place, version: int | None = None) -> Node | None:
    """Return the array or group at a place. With its group's `version`, less is asked for."""
    place.prefetch(*{3: FILES[:1], 2: FILES[1:], None: FILES}[version])
    if version != 2 and (content := place.json("zarr.json")) is not None:
        array = content if content.get("node_type") == "array" else None
        return Node(place, 3, array, dict(content.get("attributes") or {}))
    array = place.json(".zarray")
    attributes = place.json(".zattrs")
    if array is None and attributes is None and place.json(".zgroup") is None:
        return node_at(place) if version == 2 else None
    return Node(place, 2, array, attributes or {})


def consolidated_paths(group: Node) -> list[str]:
    """Return every path below a group, if it keeps a list of them."""
    if group.version == 3:
        listing = (group.place.json("zarr.json") or {}).get("consolidated_metadata") or {}
        return list(listing.get("metadata", ()))
    keys = (group.place.json(".zmetadata") or {}).get("metadata", ())
    return sorted({key.rpartition("/")[0] for key in keys} - {""})


def is_image(group: Node) -> bool:
    return group.array is None and bool(group.ome.get("multiscales"))


def open_image(group: Node, pyramid: int = 0, first_level: int = 0) -> StoredSource:
    """Open one of a group's pyramids as an OME-Zarr image, from `first_level` on."""
    image = group.ome["multiscales"][pyramid]
    version = text_of(group.ome.get("version") or image.get("version"))
    if not (datasets := image["datasets"]):
        raise SourceError("its multiscales list no datasets")
    metadata.check_levels(len(datasets))
    group.place.prefetch("labels/zarr.json" if group.version == 3 else "labels/.zattrs")
    paths = [str(dataset["path"]) for dataset in datasets]
    arrays = group.place.each(lambda path: _array(group, path), paths)
    if arrays[first_level] is None:
        raise SourceError(f"there is no zarr array at {group.place / paths[first_level]}")
    present = {level: voxels for level, voxels in enumerate(arrays) if voxels is not None}
    absent = [path for i, path in enumerate(paths) if i > first_level and i not in present]
    notes = missing_levels_note(absent)
    if image.get("coordinateSystems"):
        image = _as_version_05(image, notes)
    levels = _levels(group, image, present, notes)
    channels = _channels(group)
    places = [group.place / ("zarr.json" if group.version == 3 else ".zattrs")]
    places += [group.place / paths[level].lstrip("/") for level in present if level >= first_level]
    if "coordinateTransformations" not in datasets[0] and (pixels := _pixels(group)) is not None:
        places.append(group.place / _OME_XML)
        calibration = metadata.ome_xml_calibration(pixels)
        finest = array_info(levels[0].voxels, levels[0].info.axes, calibration)
        levels = [StoredLevel(voxels, metadata.downsampled(finest, voxels)) for voxels, _ in levels]
        channels = channels or metadata.ome_xml_channels(pixels)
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


def open_array(node: Node) -> StoredSource:
    """Open an array. One that is a level of an image brings its calibration and coarser levels."""
    assert node.array is not None
    notes: list[str] = []
    file = "zarr.json" if node.version == 3 else ".zattrs"
    above = list(node.place.ancestors(_MAX_LEVEL_DEPTH))
    for place, _ in above:
        place.prefetch(file)
    for place, path in above:
        try:
            group = node_at(place, node.version) if (place / file).metadata() else None
            if group and is_image(group) and (found := _level_of(group, path)):
                return open_image(group, *found)
        except _BAD_METADATA as error:
            notes.append(f"The metadata of {place.name} is left out: {error}.")
    voxels = _voxels(node)
    names = node.array.get("dimension_names") or node.attributes.get("_ARRAY_DIMENSIONS") or ()
    info = plain_level(voxels, node.attributes, names, notes).info
    places = [node.place]
    if len(names) == len(info.axes) and info.voxel_size == (1,) * len(names):
        info = metadata.calibrated(info, found_axes := _coordinates(node, names, info, notes))
        places += [node.place / ".." / names[info.axes.index(letter)] for letter in found_axes]
    levels = [StoredLevel(voxels, info)]
    files = Files(paths_of(places))
    channels = ilastik_channels(node.attributes, info)
    format_name = f"zarr v{node.version}"
    return StoredSource(node.place.title, format_name, levels, channels, notes, files=files)


def _level_of(group: Node, path: str) -> tuple[int, int] | None:
    """Return which of a group's pyramids has an array at `path`, and as which level."""
    for pyramid, image in enumerate(group.ome["multiscales"]):
        for level, dataset in enumerate(image["datasets"]):
            if group.place / str(dataset["path"]) == group.place / path:
                return pyramid, level
    return None


def _levels(
    group: Node, image: dict[str, Any], arrays: dict[int, Voxels], notes: list[str]
) -> list[StoredLevel]:
    shape = next(iter(arrays.values())).shape
    axes = metadata.ngff_axes(image)
    if axes and len(axes) != len(shape):
        raise SourceError(f"its metadata names {len(axes)} axes, but its shape is {shape}")
    letters = metadata.ngff_letters(axes, len(shape))
    units = [axis.get("unit") for axis in axes]
    kind = _export_record(group).get("kind")
    is_label = (
        "image-label" in group.ome or group.place.parts[-2:-1] == ("labels",) or kind == "label"
    )

    def load(path: str) -> Any:
        stored = _array(group, path)
        whole = (slice(0, len(shape)),)
        return stored.read([whole])[0] if stored and stored.shape == (len(shape),) else ()

    levels = []
    is_mirrored = False
    for level, voxels in arrays.items():
        dataset = image["datasets"][level]
        factors = metadata.shrink_factors(shape, voxels.shape)
        # Before 0.4 there were no transformations, but COSEM had one of its own.
        older = dataset.get("transform") or {}
        own = dataset.get("coordinateTransformations") or [
            {"type": "scale", "scale": older.get("scale", factors)},
            {"type": "translation", "translation": older.get("translate", [0] * len(shape))},
        ]
        transforms = [*own, *(image.get("coordinateTransformations") or ())]
        size, offset = metadata.ngff_scale_and_offset(transforms, len(shape), load)
        is_mirrored |= min(size) < 0
        calibration = metadata.calibration_of(letters, size, offset, units or older.get("units"))
        info = array_info(voxels, letters, calibration)
        # As labels, all objects of a mask would be one.
        info = metadata.as_labels(info, is_label, is_mask=kind == "mask")
        levels.append(StoredLevel(voxels, info))
    notes += ["A scale is negative; the image is not mirrored for it."] * is_mirrored
    return levels


def _as_version_05(image: dict[str, Any], notes: list[str]) -> dict[str, Any]:
    """Rewrite a 0.6 pyramid as 0.5 has it: one list of axes, and plain transformations.

    The levels lead to one system. If the only way on from there scales or shifts, it is taken.
    """
    systems = {each["name"]: each["axes"] for each in image["coordinateSystems"]}
    name = _system_name(image["datasets"][0]["coordinateTransformations"][-1]["output"])
    if name not in systems:
        raise SourceError(f"its levels lead to the coordinate system {name!r}, which it lacks")
    others = list(image.get("coordinateTransformations") or ())
    shared: list[dict[str, Any]] = []
    while len(onward := [each for each in others if _system_name(each.get("input")) == name]) == 1:
        steps = list(_steps(onward))
        target = _system_name(onward[0].get("output"))
        if target not in systems or not {step["type"] for step in steps} <= _APPLIED_TRANSFORMS:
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


def _system_name(end: Any) -> Any:
    """Return the system at one end, or None if it is in another image. Drafts had plain text."""
    if isinstance(end, dict):
        return None if end.get("path") else end.get("name")
    return end


def _steps(transforms: Sequence[dict[str, Any]]) -> Iterator[dict[str, Any]]:
    for each in transforms:
        yield from _steps(each["transformations"]) if each["type"] == "sequence" else [each]


def _export_record(group: Node) -> dict[str, Any]:
    """Return what an export of ours records in its group, or nothing."""
    record = group.attributes.get("chunkplan")
    return record if isinstance(record, dict) else {}


def _channels(group: Node) -> list[Channel]:
    record = _export_record(group)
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
    return None if node is None or node.array is None else _voxels(node)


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
    """Find an image in the OME-XML, where bioformats2raw kept the calibration before 0.4."""
    place = group.place / _OME_XML
    if not group.place.name.isdecimal() or (content := place.metadata()) is None:
        return None
    return metadata.parse_xml(content, place).find(f"Image[{int(group.place.name) + 1}]/Pixels")


def _coordinates(
    array: Node, names: Sequence[str], info: ArrayInfo, notes: list[str]
) -> dict[str, Axis]:
    """Read the coordinates that xarray keeps beside an array, under its dimensions' names."""
    calibration: dict[str, Axis] = {}
    for name, letter, length in zip(names, info.axes, info.shape, strict=True):
        if letter == "c" or not name or length > _MAX_COORDINATES:
            continue
        try:
            node = node_at(array.place / ".." / name, array.version)
            if node is None or node.array is None or node.array["shape"] != [length]:
                continue
            values = _voxels(node).read([(slice(0, length),)])[0]
        except (SourceError, ChunkError) as error:
            notes.append(f"The coordinates of {name} are left out: {error}.")
            continue
        calibration |= metadata.axis_from_coordinates(letter, name, values, node.attributes, notes)
    return calibration


# Collections


def declared_members(group: Node) -> list[Member] | None:
    """List the images of a plate, well, scene, labels group or bioformats2raw root, or None."""
    attributes = group.ome
    if "plate" in attributes:
        wells = [str(well["path"]) for well in attributes["plate"]["wells"]]
        if len(wells) > metadata.MAX_SEARCHED:
            raise SourceError(
                f"it has {len(wells):,} wells; the limit is {metadata.MAX_SEARCHED:,}"
            )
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

    places = {path: group.place / path for path in natsorted(paths)}
    return [Member(path, str(place)) for path, place in places.items() if _may_exist(place)]


def _may_exist(place: Place) -> bool:
    return not isinstance(place, OnDisk) or place.path.is_dir()


def _fields(plate: Node, well: str) -> list[str]:
    node = node_at(plate.place / well, plate.version)
    images = node.ome.get("well", {}).get("images", ()) if node else ()
    return [f"{well}/{image['path']}" for image in images]


def _series(root: Node) -> list[Member]:
    """List the series that `OME` names, or else those numbered from 0; of a slide, the scans."""

    @functools.cache
    def xml_names() -> dict[str, str]:
        place = root.place / "OME/METADATA.ome.xml"
        images = metadata.parse_xml(place.metadata() or "<OME/>", place).iterfind("Image")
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
        paths = root.place.numbered(pattern, metadata.MAX_SEARCHED)
    series = list(filter(None, root.place.each(member, map(str, paths[: metadata.MAX_SEARCHED]))))
    return [each for each in series if not _BESIDE_A_SLIDE.fullmatch(each.detail)] or series


# Voxels


def _voxels(node: Node) -> Voxels:
    """Return an array's voxels, through tensorstore if it can and else through zarr-python."""
    assert node.array is not None
    array = node.array
    store = chunk_store(node.place, node.place / (".zarray" if node.version == 2 else "zarr.json"))
    separators = _separators(node.place, array) if node.version == 2 else ""
    # zarr-python says what is wrong with metadata that is not valid.
    with contextlib.suppress(Unsupported, LookupError, TypeError, AttributeError):
        keys = KeyEncoding("", separators[0]) if separators else v3_keys(array)
        spec = _v2_spec(array, keys.separator) if separators else _v3_spec(array)
        if not isinstance(store, DiskStore):
            decoder = Decoder(spec, keys)
            if any(each["name"] == "sharding_indexed" for each in array.get("codecs", ())):
                return _fetched_from_shards(store, array)
            return fetched_voxels(store, decoder, _fetcher(store, keys, separators))
        # tensorstore takes a link whose file is not there for an absent chunk.
        if not _holds_links(store.place.path):
            return TensorVoxels(store, spec, keys)
    from chunkplan._formats.zarr_codecs import ZarrPythonVoxels

    return ZarrPythonVoxels(store, array, separators)


def v3_keys(array: dict[str, Any]) -> KeyEncoding:
    encoding = array.get("chunk_key_encoding") or {}
    is_v2 = encoding.get("name") == "v2"
    separator = (encoding.get("configuration") or {}).get("separator", "." if is_v2 else "/")
    return KeyEncoding("" if is_v2 else f"c{separator}", separator)


def _v3_spec(array: dict[str, Any]) -> dict[str, Any]:
    fields = {key: value for key, value in array.items() if key not in _V3_EXTRAS}
    return {"driver": "zarr3", "metadata": fields}


def _v2_spec(array: dict[str, Any], separator: str) -> dict[str, Any]:
    compressor = array.get("compressor")
    fields = {key: array[key] for key in _V2_FIELDS if key in array} | {
        # Decoding needs none of the settings, some of which tensorstore rejects.
        "compressor": compressor and {"id": compressor["id"]},
        "filters": array.get("filters") or None,
        "dimension_separator": separator,
    }
    return {"driver": "zarr", "metadata": fields}


def _fetcher(
    store: ChunkStore, keys: KeyEncoding, separators: str
) -> Callable[[Index], Fetched | None]:
    """Fetch chunks, trying each v2 separator until one has worked, as a server cannot be listed."""
    encodings = [keys._replace(separator=each) for each in separators] or [keys]

    def fetch(chunk: Index) -> Fetched | None:
        nonlocal encodings
        spellings = {each.of(chunk): each for each in encodings}
        if (found := store.fetch(list(spellings))) is not None:
            encodings = [spellings[found.key]]
        return found

    return fetch


def _fetched_from_shards(store: ChunkStore, array: dict[str, Any]) -> Voxels:
    """Return a sharded array of which only the indexes and the chunks wanted are fetched."""
    if len(array["codecs"]) > 1:
        raise Unsupported("its shards are inside other codecs")
    keys = v3_keys(array)
    sharding = array["codecs"][0]["configuration"]
    outer = array["chunk_grid"]["configuration"]["chunk_shape"]
    counts = [side // inner for side, inner in zip(outer, sharding["chunk_shape"], strict=True)]

    def decoder(fields: dict[str, Any], chunks: list[int], codecs: Any) -> Decoder:
        grid = {"name": "regular", "configuration": {"chunk_shape": chunks}}
        spec = _v3_spec(fields | {"chunk_grid": grid, "codecs": codecs})
        return Decoder(spec, v3_keys(fields))

    table = _SHARD_INDEX | {"shape": [*counts, 2]}
    index_decoder = decoder(table, [*counts, 2], sharding["index_codecs"])
    checksums = sum(each["name"] == "crc32c" for each in sharding["index_codecs"])
    size = 16 * math.prod(counts) + 4 * checksums
    span = slice(0, size) if sharding.get("index_location") == "start" else slice(-size, None)

    def load_index(key: str) -> NDArray[Any] | None:
        if (found := store.fetch([key], span)) is None:
            return None
        return index_decoder.decode(found.content, f"the index of {store.place / key}")

    def fetch(chunk: Index) -> Fetched | None:
        shard, inside = zip(*map(divmod, chunk, counts), strict=True)
        key = keys.of(shard)
        # It would otherwise travel again with every chunk.
        index = current_evidence().cached((store.place, key), lambda: load_index(key))
        if index is None or index[inside][0] == _NO_CHUNK:
            return None
        return Fetched(key, store.part(key, *index[inside].tolist()))

    return fetched_voxels(store, decoder(array, sharding["chunk_shape"], sharding["codecs"]), fetch)


def _separators(place: Place, array: dict[str, Any]) -> str:
    """Return the separators that v2 keys may have. Old writers nested chunks without saying so."""
    declared = array.get("dimension_separator")
    if not isinstance(place, OnDisk):
        return "/" if declared == "/" else "./"
    if (entry := _first_key(place.path)) is None:
        return str(declared or ".")
    return "/" if entry.is_dir() else "."


def _holds_links(folder: Path) -> bool:
    """Say whether the first chunk is a link, as git-annex leaves them all."""
    entry = _first_key(folder)
    if entry is None or entry.is_dir(follow_symlinks=False):
        return entry is not None and _holds_links(Path(entry.path))
    return entry.is_symlink() and not entry.is_dir()


def _first_key(folder: Path) -> os.DirEntry[str] | None:
    with os.scandir(folder) as entries:
        return next((each for each in entries if re.fullmatch(r"(c|\d+)(\.\d+)*", each.name)), None)
