"""HDF5 datasets, with ilastik's and Fiji's attributes, and Imaris files."""

from __future__ import annotations

import copy
import glob
import math
import os
import re
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import Any

import h5py
import imagecodecs
import numpy as np
from numpy.typing import NDArray

from chunkplan._errors import ChunkError, SourceError, describe
from chunkplan._formats import metadata
from chunkplan._formats.metadata import Axis, array_info, channel, number, only_member, text_of
from chunkplan._formats.raw import DataFile, RawVoxels, band_chunks, watch_file
from chunkplan._formats.stored import (
    ATTRIBUTES,
    StoredLevel,
    StoredSource,
    ilastik_channels,
    plain_level,
)
from chunkplan._formats.voxels import (
    UNCOMPRESSED_PACE,
    FetchedVoxels,
    Region,
    Stack,
    Voxels,
    array_from_bytes,
)
from chunkplan._graph.source import Allocator, Channel, Files, Member
from chunkplan._grid import Index, Shape

# The engine has its own. Without one, HDF5 reads just the wanted part of an uncompressed chunk.
_NO_CHUNK_CACHE = {"rdcc_nbytes": 0}
_MIN_PLANE_BYTES = 4096
_SHUFFLE = 2
# By filter number. h5py decodes one chunk at a time in the whole process, and lacks most of these.
_CODECS = {1: "deflate", 32001: "blosc", 32004: "lz4h5", 32015: "zstd"}
# HDF5's own convention for colour images.
_INTERLACED = {"INTERLACE_PIXEL": "yxc", "INTERLACE_PLANE": "cyx"}
_IMARIS_PATH = re.compile(
    r"(?:DataSet(?P<image>\d*)(?:/ResolutionLevel (?P<level>\d+)"
    r"(?:/TimePoint (?P<time>\d+)(?:/Channel (?P<channel>\d+)(?:/Data)?)?)?)?)?"
)


def open_h5(path: Path) -> Any:
    """Open a file for one read, so that others can lock or replace it in between."""
    try:
        return h5py.File(path, "r", **_NO_CHUNK_CACHE)
    except OSError as error:
        if "lock" not in str(error):
            raise
    # Network drives often have no locks.
    return h5py.File(path, "r", locking=False, **_NO_CHUNK_CACHE)


def open_image(path: Path, file: Any, inner: str) -> StoredSource:
    """Open the dataset at `inner` in an open file, or the one image in the group there."""
    if "DataSet/ResolutionLevel 0/TimePoint 0" in file and _IMARIS_PATH.fullmatch(inner):
        return open_imaris(path, file, inner)
    if (found := file.get(inner) if inner else file) is None:
        names = ", ".join(name for name, _ in _images(file, ""))
        raise SourceError(f"there is no {inner} in {path.name}, which has: {names or 'no image'}")
    if isinstance(found, h5py.Group):
        members = [Member(name, f"{path}/{name}", what) for name, what in _images(found, inner)]
        inner = only_member(members, path / inner).name
    if not isinstance(dataset := file.get(inner), h5py.Dataset):
        raise SourceError(f"{inner} is not a dataset, or is a link to one that is missing")
    voxels = DatasetVoxels(path, inner, dataset)
    keys = ATTRIBUTES | {"DIMENSION_LABELS", "INTERLACE_MODE"}
    values = {key: _plain(dataset.attrs[key]) for key in dataset.attrs if key in keys}
    axes = values.get("DIMENSION_LABELS") or _INTERLACED.get(str(values.get("INTERLACE_MODE")))
    notes: list[str] = []
    level = plain_level(voxels, values, axes, notes)
    channels = ilastik_channels(values, level.info)
    format_name = "ilastik HDF5" if "axistags" in values else "HDF5"
    files = Files((path,), inner.strip("/"), linked=partial(_files_to, path, inner, None))
    return StoredSource(f"{path.name}/{inner}", format_name, [level], channels, notes, files=files)


def _plain(value: Any) -> Any:
    value = value.tolist() if isinstance(value, np.ndarray | np.generic) else value
    return value.decode(errors="replace") if isinstance(value, bytes) else value


def _images(top: Any, prefix: str) -> Iterator[tuple[str, str]]:
    """Yield each image's path and summary. Unlike `visititems`, follow links to other files."""
    from natsort import natsorted

    seen = {top}
    groups = [(prefix, top)]
    count = 0
    for above, group in groups:
        count += len(group)
        if count > metadata.MAX_SEARCHED or above.count("/") >= metadata.MAX_NESTING:
            raise SourceError(
                f"the search for images stops at {metadata.MAX_SEARCHED:,} entries or "
                f"{metadata.MAX_NESTING} nested groups; add the dataset's name to the path"
            )
        for name in natsorted(group, key=str) if len(group) > 1 else group:
            path = f"{above}/{name}".lstrip("/")
            try:
                member = group[name]
            except (KeyError, RuntimeError, OSError):
                # It is listed, or a thumbnail beside it would pass for the file's one image.
                if isinstance(link := group.get(name, getlink=True), h5py.ExternalLink):
                    yield path, f"in {link.filename}, which is missing"
                continue
            if member not in seen and isinstance(member, h5py.Group):
                groups.append((path, member))
            elif member not in seen and _is_image(member):
                yield path, metadata.summary(member.shape, member.dtype)
            seen.add(member)


def _is_image(member: Any) -> bool:
    is_numbers = isinstance(member, h5py.Dataset) and member.dtype.kind in "biufc"
    return bool(is_numbers and member.ndim > 1 and member.size)


class DatasetVoxels(Voxels):
    """A dataset, whose file is opened for each read.

    `shape` crops the dataset, and `dtype` says what its bits really are.
    """

    def __init__(
        self, path: Path, name: str, dataset: Any, shape: Shape | None = None, dtype: Any = None
    ) -> None:
        if dataset.dtype.kind not in "biufc":
            raise SourceError(f"{name} is no image: voxels must be numbers, not {dataset.dtype}")
        if not (dataset.shape and dataset.size) or 0 in (shape or ()):
            raise SourceError(f"{name} is no image: its shape is {shape or dataset.shape or ()}")
        self._path = path
        self.name = name
        self._stored = dataset.shape, dataset.dtype.newbyteorder("=")
        self.shape = tuple(map(min, shape or dataset.shape, dataset.shape))
        self.dtype = np.dtype(dtype or self._stored[1])
        filters = _filters(dataset)
        self.is_chunked = bool(filters) or dataset.is_virtual
        self.chunks = band_chunks(self.shape, self.dtype.itemsize)
        if dataset.chunks is not None and _unit_of(dataset) == dataset.chunks:
            self.chunks = dataset.chunks
        if not self.is_chunked:
            self.pace = UNCOMPRESSED_PACE
        _check_filters(filters)
        _check_other_files(dataset, looks_inside=True)
        self.raw = _raw(dataset, f"{path}/{name}")

    def sibling(self, name: str) -> DatasetVoxels:
        """Return another dataset of the file, which must be like this one when it is read."""
        other = copy.copy(self)
        other.name = name
        other.raw = None
        return other

    def read(self, regions: Sequence[Region], empty: Allocator = np.empty) -> list[NDArray[Any]]:
        what = f"{self._path}/{self.name}"
        watch_file(self._path)
        if self.raw is not None:
            return [array.view(self.dtype) for array in self.raw.read(regions, empty)]
        with open_h5(self._path) as file:
            if not isinstance(dataset := file.get(self.name), h5py.Dataset):
                raise ChunkError(f"{what} is missing")
            # A link may lead to another file.
            watch_file(dataset.file.filename)
            shape = dataset.shape
            dtype = dataset.dtype.newbyteorder("=")
            is_smaller = len(shape) != len(self.shape) or any(map(int.__lt__, shape, self.shape))
            if is_smaller or dtype != self._stored[1] or (shape != self.shape == self._stored[0]):
                raise ChunkError(f"{what} is {shape} {dtype}, not {self.shape} {self._stored[1]}")
            arrays = _read(dataset, what, regions, empty)
        return [array.view(self.dtype) for array in arrays]


def _read(
    dataset: Any, what: str, regions: Sequence[Region], empty: Allocator
) -> list[NDArray[Any]]:
    """Read from an open dataset, without HDF5's own decoding where that can be done."""
    dtype = dataset.dtype.newbyteorder("=")
    if dataset.chunks is None:
        if (raw := _raw(dataset, what)) is not None:
            return raw.read(regions, empty)
        for path in _check_other_files(dataset):
            watch_file(path)
        return [np.ascontiguousarray(dataset[region], dtype) for region in regions]
    chunks = _unit_of(dataset)
    filters = _filters(dataset)
    stored = dataset.dtype
    is_ours = filters and _is_direct(dataset) and _are_known(filters)

    def fetch(chunk: Index) -> NDArray[Any]:
        start = tuple(map(int.__mul__, chunk, chunks))
        if is_ours:
            # If this fails, the library tells an absent chunk from a corrupt one.
            with suppress(RuntimeError, ValueError, OSError, MemoryError, ChunkError):
                skipped, data = dataset.id.read_direct_chunk(start)
                return _decode(skipped, data, filters, stored, chunks)
        try:
            region = tuple(slice(at, at + side) for at, side in zip(start, chunks, strict=True))
            return np.asarray(dataset[region])
        except (OSError, RuntimeError) as error:
            has_filters = all(map(h5py.h5z.filter_avail, filters))
            reason = describe(error) if has_filters else "it does not decode"
            index = tuple(map(int.__floordiv__, start, dataset.chunks))
            raise ChunkError(f"chunk {index} of {what} is corrupt: {reason}") from error

    return FetchedVoxels(dataset.shape, dtype, chunks, fetch).read(regions, empty)


def _decode(skipped: int, data: Any, filters: list[int], dtype: Any, shape: Shape) -> NDArray[Any]:
    """Undo a chunk's filters, but for those whose bit is set in `skipped`."""
    size = math.prod(shape) * dtype.itemsize
    for position, filter_id in reversed(list(enumerate(filters))):
        if skipped >> position & 1:
            continue
        if filter_id == _SHUFFLE:
            data = _unshuffled(data, dtype.itemsize)
        else:
            data = getattr(imagecodecs, f"{_CODECS[filter_id]}_decode")(data, out=size)
    return array_from_bytes(data, dtype, shape, "the chunk")


def _unshuffled(data: Any, itemsize: int) -> NDArray[Any]:
    planes = np.frombuffer(data, np.uint8).reshape(itemsize, -1)
    voxels = np.empty(planes.shape[::-1], np.uint8)
    # Several times faster than copying the transpose.
    for byte, plane in enumerate(planes):
        voxels[:, byte] = plane
    return voxels.reshape(-1)


def _is_direct(dataset: Any) -> bool:
    """Say whether the file's bytes are the voxels: flushed, and of no odd precision."""
    own_type = h5py.h5t.py_create(dataset.dtype, logical=True)
    return bool(dataset.id.get_type() == own_type and dataset.file.mode == "r")


def _raw(dataset: Any, what: str) -> RawVoxels | None:
    """Return a dataset that lies in one piece as raw voxels, which open faster than HDF5 does."""
    offset = dataset.id.get_offset()
    if not (offset and dataset.id.get_storage_size() and _is_direct(dataset)):
        return None
    file = DataFile(Path(os.fsdecode(h5py.h5f.get_name(dataset.id))))
    return RawVoxels(file, offset, dataset.shape, dataset.dtype, what)


def _unit_of(dataset: Any) -> Shape:
    """Return what is read at once: a chunk, or a plane of one if it needs no decoding."""
    chunks: Shape = dataset.chunks
    plane = tuple(map(min, chunks, band_chunks(chunks, dataset.dtype.itemsize)))
    is_worthwhile = math.prod(plane) * dataset.dtype.itemsize >= _MIN_PLANE_BYTES
    return plane if is_worthwhile and not _filters(dataset) else chunks


def _filters(dataset: Any) -> list[int]:
    settings = dataset.id.get_create_plist()
    return [settings.get_filter(i)[0] for i in range(settings.get_nfilters())]


def _are_known(filters: Sequence[int]) -> bool:
    return all(each in _CODECS or each == _SHUFFLE for each in filters)


def _check_filters(filters: Sequence[int]) -> None:
    if _are_known(filters):
        return
    if not all(map(h5py.h5z.filter_avail, filters)):
        with suppress(ImportError):
            import hdf5plugin  # noqa: F401
    if lacking := [each for each in filters if not h5py.h5z.filter_avail(each)]:
        raise SourceError(
            f"it needs HDF5 filter {lacking[0]}, which `pip install hdf5plugin` may bring"
        )


# The other files that a file refers to


def files_of(dataset: Any, seen: set[tuple[Path, str]] | None = None) -> set[Path]:
    """Return the files that hold an open dataset's voxels. `seen` guards against circles."""
    seen = set() if seen is None else seen
    own = Path(dataset.file.filename)
    found = {own, *(Path(name) for name, _, _ in dataset.external or ())}
    for file, name in _virtual_sources(dataset):
        for path in [own] if file == "." else _located(file, own):
            found |= _files_to(path, name, seen)
    return found


def _files_to(path: Path, name: str, seen: set[tuple[Path, str]] | None) -> set[Path]:
    """Return the files whose links lead to a dataset, and those that hold its voxels."""
    seen = set() if seen is None else seen
    if (path.resolve(), name) in seen:
        return set()
    seen.add((path.resolve(), name))
    found = {path}
    with open_h5(path) as entry:
        for part in filter(None, name.split("/")):
            if not isinstance(entry, h5py.Group) or (entry := entry.get(part)) is None:
                return found
            found.add(Path(entry.file.filename))
        return found | files_of(entry, seen) if isinstance(entry, h5py.Dataset) else found


def linked_files(path: Path) -> set[Path]:
    """Return the files that external links lead to, and theirs, opening no dataset."""
    found = {path.resolve()}
    waiting = [path]
    for each in waiting:
        for other in _linked_from(each):
            if other.resolve() not in found:
                found.add(other.resolve())
                waiting.append(other)
    return found


def _linked_from(path: Path) -> Iterator[Path]:
    names: set[bytes] = set()
    with open_h5(path) as file:
        links = file.id.links

        def note(name: bytes, info: Any) -> None:
            if info.type == h5py.h5l.TYPE_EXTERNAL:
                names.add(links.get_val(name)[0])

        links.visit(note, info=True)
    for name in names:
        yield from _located(name.decode(errors="surrogateescape"), path)


def _check_other_files(dataset: Any, *, looks_inside: bool = False) -> list[Path]:
    """Check and return a dataset's other files, as HDF5 takes a lost one for the fill value."""
    paths = []
    for name, offset, size in dataset.external or ():
        paths.append(path := Path(name))
        if (path.stat().st_size if path.is_file() else 0) < offset + min(size, dataset.nbytes):
            holder = f"{path.absolute()}, which holds {dataset.name}"
            raise SourceError(f"{holder}, is missing or cut short")
    wanted = defaultdict(set)
    for name, inner in _virtual_sources(dataset):
        if "%" not in name + inner:
            wanted[dataset.file.filename if name == "." else name].add(inner)
    for name, inners in wanted.items():
        found = _located(name, Path(dataset.file.filename))
        lost = [] if found else [name]
        if found and looks_inside:
            with open_h5(found[0]) as file:
                lost = [f"{name}/{each}" for each in inners if each not in file]
        if lost:
            raise SourceError(f"{lost[0]}, which holds part of {dataset.name}, is missing")
        paths += found
    return paths


def _virtual_sources(dataset: Any) -> list[tuple[str, str]]:
    parts = dataset.virtual_sources() if dataset.is_virtual else ()
    return list(dict.fromkeys((each.file_name, each.dset_name) for each in parts))


def _located(name: str, referrer: Path) -> list[Path]:
    """Find a file where HDF5 looks for it. In a virtual dataset's file name, %b is any number."""
    for path in (referrer.parent / name, Path(name), referrer.parent / Path(name).name):
        if path.is_file():
            return [path]
        pattern = glob.escape(path.name).replace("%b", "[0-9]*")
        if "%b" in name and (paths := list(path.parent.glob(pattern))):
            return paths
    return []


# Imaris


def open_imaris(path: Path, file: Any, inner: str) -> StoredSource:
    names = [name for name in file if re.fullmatch(r"DataSet\d*", name)]
    chosen = inner or only_member([Member(name, f"{path}/{name}") for name in names], path).name
    if chosen not in file or (match := _IMARIS_PATH.fullmatch(chosen)) is None:
        raise SourceError(f"there is no {inner} in {path.name}")
    root = f"DataSet{match['image']}"
    info = file.get(f"DataSetInfo{match['image']}", {})
    resolutions = _numbers(file[root], "ResolutionLevel")
    metadata.check_levels(len(resolutions))
    finest_group = file[f"{root}/ResolutionLevel 0"]
    times = [int(match["time"])] if match["time"] else _numbers(finest_group, "TimePoint")
    first_time = finest_group["TimePoint 0"]
    channels = [int(match["channel"])] if match["channel"] else _numbers(first_time, "Channel")
    image = _texts(info.get("Image"))

    def voxels_of(level: int) -> Voxels:
        def group_at(t: int, c: int) -> str:
            return f"{root}/ResolutionLevel {level}/TimePoint {times[t]}/Channel {channels[c]}"

        first = _cropped(path, file, group_at(0, 0), {} if level else image)
        counts = (len(times), len(channels))
        return Stack(counts, first, lambda index: first.sibling(f"{group_at(*index)}/Data"))

    arrays = list(map(voxels_of, resolutions))
    finest = array_info(arrays[0], "tczyx", _extents(image, arrays[0].shape[2:]))
    # Every level spans the same extent.
    levels = []
    for voxels in arrays[int(match["level"] or 0) :]:
        factors = np.divide(finest.shape, voxels.shape).tolist()
        levels.append(StoredLevel(voxels, metadata.downsampled(finest, voxels, factors)))
    looks = [_channel(info.get(f"Channel {c}")) for c in channels]
    files = Files((path,), chosen, linked=partial(linked_files, path))
    return StoredSource(f"{path.name}/{inner}".rstrip("/"), "Imaris", levels, looks, files=files)


def _numbers(group: Any, word: str) -> list[int]:
    """Count from 0 to the highest, so that a missing group fails rather than shifts the rest."""
    found = (re.fullmatch(rf"{word} (\d{{1,6}})", name) for name in group)
    return list(range(1 + max((int(each[1]) for each in found if each), default=0)))


def _cropped(path: Path, file: Any, group: str, image: Mapping[str, str]) -> DatasetVoxels:
    """Return a group's data without the padding that fills its last chunks."""
    if (dataset := file.get(f"{group}/Data")) is None:
        raise SourceError(f"its {group}/Data is missing, or is in a file that is")
    sizes = _texts(file[group])
    shape = tuple(
        int(number(sizes.get(f"ImageSize{axis}", image.get(axis)), stored))
        for axis, stored in zip("ZYX", dataset.shape, strict=True)
    )
    return DatasetVoxels(path, f"{group}/Data", dataset, shape)


def _extents(image: Mapping[str, str], shape: Sequence[int]) -> dict[str, Axis]:
    calibration = {}
    for position, (letter, side) in enumerate(zip("xyz", shape[::-1], strict=True)):
        ends = (image.get(f"Ext{end}{position}", "") for end in ("Min", "Max"))
        low, high = (number(each.replace(",", "."), 0.0) for each in ends)
        size = (high - low) / side
        # The extents are the outer faces of the first and the last voxel.
        calibration[letter] = Axis(size, low + size / 2, text_of(image.get("Unit")) or "um")
    return calibration


def _channel(group: Any) -> Channel:
    values = _texts(group)
    name = values.get("Name", "").replace("(name not specified)", "")
    return channel(name, values.get("Color", "").split())


def _texts(group: Any) -> dict[str, str]:
    """Return a group's attributes, which Imaris stores as arrays of single characters."""
    texts = {}
    for key in () if group is None else group.attrs:
        try:
            value = np.asarray(group.attrs[key])
        except OSError:
            continue
        if value.dtype.kind != "S":
            texts[key] = "".join(map(str, value.reshape(-1)))
            continue
        content = value.tobytes().rstrip(b"\0")
        try:
            texts[key] = content.decode().strip()
        except UnicodeDecodeError:
            texts[key] = content.decode("latin-1").strip()
    return texts
