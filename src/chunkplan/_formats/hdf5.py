"""HDF5 and Imaris files."""

from __future__ import annotations

import contextlib
import copy
import glob
import math
import os
import re
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from functools import partial
from pathlib import Path
from typing import Any

import h5py
import imagecodecs
import numpy as np
from numpy.typing import NDArray

from chunkplan._errors import ChunkError, SourceError, describe
from chunkplan._formats import metadata
from chunkplan._formats.metadata import (
    Axis,
    channel,
    described,
    downsampled,
    number,
    only,
    summary,
    text_of,
)
from chunkplan._formats.raw import DataFile, RawVoxels, bands, watch_file
from chunkplan._formats.stored import NAMES, Level, StoredSource, channels_of, plain_level
from chunkplan._formats.voxels import COPIED, Region, Stack, Voxels, decoded_as
from chunkplan._graph.source import Allocator, Channel, Files, Member
from chunkplan._grid import Index, Shape

# --- Open an HDF5 file for one read.

# The engine has its own. Without one, HDF5 reads just the wanted part of an uncompressed chunk.
_NO_CHUNK_CACHE = {"rdcc_nbytes": 0}


def opened(path: Path) -> Any:
    """Files are open only while they are read, so that others can lock or replace them."""
    try:
        return h5py.File(path, "r", **_NO_CHUNK_CACHE)
    except OSError as error:
        if "lock" not in str(error):
            raise
    # Network drives often have no locks.
    return h5py.File(path, "r", locking=False, **_NO_CHUNK_CACHE)


# --- The other files that an HDF5 file refers to.


def files_on_the_way(path: Path, name: str) -> set[Path]:
    """Those that lead to a dataset, and those that hold its voxels."""
    found: set[Path] = set()
    _follow(path, name, found, set())
    return found


def files_of(dataset: Any) -> set[Path]:
    """Those that hold an open dataset's voxels."""
    found: set[Path] = set()
    _look_into(dataset, found, set())
    return found


def linked_files(path: Path) -> set[Path]:
    """Wherever its external links lead, and theirs. No dataset is opened, as there may be many."""
    found = {path.resolve()}
    waiting = [path]
    for each in waiting:
        for other in _linked_from(each):
            if other.resolve() not in found:
                found.add(other.resolve())
                waiting.append(other)
    return found


def check_other_files(dataset: Any, *, looks_inside: bool = False) -> list[Path]:
    """HDF5 gives the fill value for whatever has gone from them. It returns their paths."""
    paths = [Path(name) for name, _, _ in dataset.external or ()]
    for name, offset, size in dataset.external or ():
        length = Path(name).stat().st_size if Path(name).is_file() else 0
        if length < offset + min(size, dataset.nbytes):
            raise SourceError(
                f"{Path(name).absolute()}, which holds {dataset.name}, is missing or cut short"
            )
    if not dataset.is_virtual:
        return paths
    own = Path(dataset.file.filename)
    wanted = defaultdict(set)
    for each in dataset.virtual_sources():
        if "%" not in each.file_name + each.dset_name:
            wanted[dataset.file.filename if each.file_name == "." else each.file_name].add(
                each.dset_name
            )
    for name, inner in wanted.items():
        gone = [name] if (path := next(iter(_located(name, own)), None)) is None else []
        if path is not None and looks_inside:
            with opened(path) as file:
                gone = [f"{name}/{each}" for each in inner if each not in file]
        if gone:
            raise SourceError(f"{gone[0]}, which holds part of {dataset.name}, is missing")
        paths += filter(None, [path])
    return paths


def _linked_from(path: Path) -> Iterator[Path]:
    names: set[bytes] = set()
    with opened(path) as file:
        links = file.id.links

        def note(name: bytes, info: Any) -> None:
            if info.type == h5py.h5l.TYPE_EXTERNAL:
                names.add(links.get_val(name)[0])

        links.visit(note, info=True)
    for name in names:
        yield from _located(name.decode(errors="surrogateescape"), path)


def _follow(path: Path, name: str, found: set[Path], seen: set[tuple[Path, str]]) -> None:
    if (path.resolve(), name) in seen:
        return
    seen.add((path.resolve(), name))
    found.add(path)
    with opened(path) as entry:
        for part in filter(None, name.split("/")):
            if not isinstance(entry, h5py.Group) or (entry := entry.get(part)) is None:
                return
            found.add(Path(entry.file.filename))
        if isinstance(entry, h5py.Dataset):
            _look_into(entry, found, seen)


def _look_into(dataset: Any, found: set[Path], seen: set[tuple[Path, str]]) -> None:
    own = Path(dataset.file.filename)
    found.update((own, *(Path(name) for name, _, _ in dataset.external or ())))
    parts = dataset.virtual_sources() if dataset.is_virtual else ()
    for file, name in {(each.file_name, each.dset_name) for each in parts}:
        for path in [own] if file == "." else _located(file, own):
            _follow(path, name, found, seen)


def _located(name: str, referrer: Path) -> list[Path]:
    """Where HDF5 looks. In the name of a virtual dataset's file, %b is any number."""
    for path in (referrer.parent / name, Path(name), referrer.parent / Path(name).name):
        if path.is_file():
            return [path]
        pattern = glob.escape(path.name).replace("%b", "[0-9]*")
        if "%b" in name and (paths := list(path.parent.glob(pattern))):
            return paths
    return []


# --- The voxels of an HDF5 dataset.

_MIN_PLANE_BYTES = 4096
_SHUFFLE = 2
# By filter number. h5py decodes one chunk at a time in the whole process, and lacks most of these.
_CODECS = {1: "deflate", 32001: "blosc", 32004: "lz4h5", 32015: "zstd"}


class DatasetVoxels(Voxels):
    def __init__(
        self, path: Path, name: str, dataset: Any, shape: Shape | None = None, dtype: Any = None
    ) -> None:
        """`shape` crops the dataset, and `dtype` says what its bits really are."""
        if dataset.dtype.kind not in "biufc":
            raise SourceError(f"{name} is no image: voxels must be numbers, not {dataset.dtype}")
        if not (dataset.shape and dataset.size) or 0 in (shape or ()):
            raise SourceError(f"{name} is no image: its shape is {shape or dataset.shape or ()}")
        self._path = path
        self._name = name
        self._stored = dataset.shape, dataset.dtype.newbyteorder("=")
        self.shape = tuple(map(min, shape or dataset.shape, dataset.shape))
        self.dtype = np.dtype(dtype or self._stored[1])
        filters = _filters(dataset)
        self.is_chunked = bool(filters) or dataset.is_virtual
        self.chunks = bands(self.shape, self.dtype.itemsize)
        if dataset.chunks is not None and _unit_of(dataset) == dataset.chunks:
            self.chunks = dataset.chunks
        if not self.is_chunked:
            self.pace = COPIED
        _check_filters(filters)
        check_other_files(dataset, looks_inside=True)
        self._raw = _raw(dataset, f"{path}/{name}")

    def named(self, name: str) -> DatasetVoxels:
        """Another dataset of the file, which must be like this one when it is read."""
        other = copy.copy(self)
        other._name = name
        other._raw = None
        return other

    def read(self, regions: Sequence[Region], empty: Allocator = np.empty) -> list[NDArray[Any]]:
        what = f"{self._path}/{self._name}"
        watch_file(self._path)
        if self._raw is not None:
            return [array.view(self.dtype) for array in self._raw.read(regions, empty)]
        with opened(self._path) as file:
            if not isinstance(dataset := file.get(self._name), h5py.Dataset):
                raise ChunkError(f"{what} is missing")
            # A link may lead to another file.
            watch_file(dataset.file.filename)
            shape = dataset.shape
            dtype = dataset.dtype.newbyteorder("=")
            is_smaller = len(shape) != len(self.shape) or any(map(int.__lt__, shape, self.shape))
            if is_smaller or dtype != self._stored[1] or (shape != self.shape == self._stored[0]):
                raise ChunkError(f"{what} is {shape} {dtype}, not {self.shape} {self._stored[1]}")
            arrays = _Reading(dataset, what).read(regions, empty)
        return [array.view(self.dtype) for array in arrays]


class _Reading(Voxels):
    """A dataset while its file is open."""

    def __init__(self, dataset: Any, what: str) -> None:
        self._dataset = dataset
        self._what = what
        self._stored = dataset.dtype
        self.shape = dataset.shape
        self.dtype = self._stored.newbyteorder("=")
        self.chunks = dataset.chunks and _unit_of(dataset)
        self._filters = _filters(dataset)

    def read(self, regions: Sequence[Region], empty: Allocator = np.empty) -> list[NDArray[Any]]:
        dataset = self._dataset
        if self.chunks is not None:
            is_ours = self._filters and _is_direct(dataset) and _are_known(self._filters)
            return self.gathered(regions, self._decoded if is_ours else self._by_h5py, empty)
        if (raw := _raw(dataset, self._what)) is not None:
            return raw.read(regions, empty)
        for path in check_other_files(dataset):
            watch_file(path)
        return [np.ascontiguousarray(dataset[region], self.dtype) for region in regions]

    def _decoded(self, chunk: Index) -> NDArray[Any]:
        size = math.prod(self.chunks) * self.dtype.itemsize
        try:
            skipped, data = self._dataset.id.read_direct_chunk(
                tuple(map(int.__mul__, chunk, self.chunks))
            )
            for position, filter_id in reversed(list(enumerate(self._filters))):
                if skipped >> position & 1:
                    continue
                if filter_id == _SHUFFLE:
                    data = _unshuffled(data, self.dtype.itemsize)
                else:
                    data = getattr(imagecodecs, f"{_CODECS[filter_id]}_decode")(data, out=size)
            return decoded_as(data, self._stored, self.chunks, self._what)
        except (RuntimeError, ValueError, OSError, MemoryError, ChunkError):
            # The library tells an absent chunk from a corrupt one.
            return self._by_h5py(chunk)

    def _by_h5py(self, chunk: Index) -> NDArray[Any]:
        try:
            return np.asarray(self._dataset[self.region_of(chunk)])
        except (OSError, RuntimeError) as error:
            cause = (
                describe(error)
                if all(map(h5py.h5z.filter_avail, self._filters))
                else "it does not decode"
            )
            start = (axis.start for axis in self.region_of(chunk))
            stored = tuple(map(int.__floordiv__, start, self._dataset.chunks))
            raise ChunkError(f"chunk {stored} of {self._what} is corrupt: {cause}") from error


def _is_direct(dataset: Any) -> bool:
    """HDF5 converts voxels of an odd precision as it reads, and a writer may not have flushed."""
    own_type = h5py.h5t.py_create(dataset.dtype, logical=True)
    return bool(dataset.id.get_type() == own_type and dataset.file.mode == "r")


def _raw(dataset: Any, what: str) -> RawVoxels | None:
    """If it lies in one piece. Reading that needs no HDF5, which takes longer to open the file."""
    offset = dataset.id.get_offset()
    if not (offset and dataset.id.get_storage_size() and _is_direct(dataset)):
        return None
    file = DataFile(Path(os.fsdecode(h5py.h5f.get_name(dataset.id))))
    return RawVoxels(file.open, offset, dataset.shape, dataset.dtype, what)


def _unit_of(dataset: Any) -> Shape:
    """What is read at once: a chunk, or just a plane of one if it needs no decoding."""
    chunks: Shape = dataset.chunks
    plane = tuple(map(min, chunks, bands(chunks, dataset.dtype.itemsize)))
    is_worthwhile = math.prod(plane) * dataset.dtype.itemsize >= _MIN_PLANE_BYTES
    return plane if is_worthwhile and not _filters(dataset) else chunks


def _unshuffled(data: Any, itemsize: int) -> NDArray[Any]:
    planes = np.frombuffer(data, np.uint8).reshape(itemsize, -1)
    voxels = np.empty(planes.shape[::-1], np.uint8)
    # Several times faster than copying the transpose.
    for byte, plane in enumerate(planes):
        voxels[:, byte] = plane
    return voxels.reshape(-1)


def _filters(dataset: Any) -> list[int]:
    settings = dataset.id.get_create_plist()
    return [settings.get_filter(i)[0] for i in range(settings.get_nfilters())]


def _are_known(filters: Sequence[int]) -> bool:
    return all(each in _CODECS or each == _SHUFFLE for each in filters)


def _check_filters(filters: Sequence[int]) -> None:
    if _are_known(filters):
        return
    if not all(map(h5py.h5z.filter_avail, filters)):
        with contextlib.suppress(ImportError):
            import hdf5plugin  # noqa: F401
    if lacking := [each for each in filters if not h5py.h5z.filter_avail(each)]:
        raise SourceError(
            f"it needs HDF5 filter {lacking[0]}, which `pip install hdf5plugin` may bring"
        )


# --- Imaris 5.5 files.

_INNER = re.compile(
    r"(?:DataSet(?P<image>\d*)(?:/ResolutionLevel (?P<level>\d+)"
    r"(?:/TimePoint (?P<time>\d+)(?:/Channel (?P<channel>\d+)(?:/Data)?)?)?)?)?"
)


def claims(file: Any, inner: str) -> bool:
    return "DataSet/ResolutionLevel 0/TimePoint 0" in file and bool(_INNER.fullmatch(inner))


def open_image(path: Path, file: Any, inner: str) -> StoredSource:
    names = [name for name in file if re.fullmatch(r"DataSet\d*", name)]
    chosen = inner or only([Member(name, f"{path}/{name}") for name in names], path).name
    if chosen not in file or (match := _INNER.fullmatch(chosen)) is None:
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
    arrays = [
        _voxels(path, file, f"{root}/ResolutionLevel {r}", times, channels, image if r == 0 else {})
        for r in resolutions
    ]
    finest = described(arrays[0], "tczyx", _extents(image, arrays[0].shape[2:]))
    # Every level spans the same extent.
    levels = [
        Level(each, downsampled(finest, each, np.divide(finest.shape, each.shape).tolist()))
        for each in arrays[int(match["level"] or 0) :]
    ]
    looks = [_channel(info.get(f"Channel {c}")) for c in channels]
    files = Files((path,), chosen, linked=partial(linked_files, path))
    return StoredSource(f"{path.name}/{inner}".rstrip("/"), "Imaris", levels, looks, files=files)


def _numbers(group: Any, word: str) -> list[int]:
    """From 0 to the highest, so that one that is missing fails rather than shifts the rest."""
    found = (re.fullmatch(rf"{word} (\d{{1,6}})", name) for name in group)
    return list(range(1 + max((int(each[1]) for each in found if each), default=0)))


def _voxels(
    path: Path,
    file: Any,
    level: str,
    times: Sequence[int],
    channels: Sequence[int],
    image: Mapping[str, str],
) -> Voxels:
    def group_at(index: Sequence[int]) -> str:
        return f"{level}/TimePoint {times[index[0]]}/Channel {channels[index[1]]}"

    name = f"{group_at((0, 0))}/Data"
    if (dataset := file.get(name)) is None:
        raise SourceError(f"its {name} is missing, or is in a file that is")
    # The data are padded to whole chunks.
    sizes = _texts(file[group_at((0, 0))])
    shape = tuple(
        int(number(sizes.get(f"ImageSize{axis}", image.get(axis)), stored))
        for axis, stored in zip("ZYX", dataset.shape, strict=True)
    )
    first = DatasetVoxels(path, name, dataset, shape)
    return Stack((len(times), len(channels)), first, lambda i: first.named(f"{group_at(i)}/Data"))


def _extents(image: Mapping[str, str], shape: Sequence[int]) -> dict[str, Axis]:
    calibration = {}
    for position, (letter, side) in enumerate(zip("xyz", shape[::-1], strict=True)):
        low, high = (
            number(image.get(f"Ext{end}{position}", "").replace(",", "."), 0.0)
            for end in ("Min", "Max")
        )
        size = (high - low) / side
        # The extents are the outer faces of the first and the last voxel.
        calibration[letter] = Axis(size, low + size / 2, text_of(image.get("Unit")) or "um")
    return calibration


def _channel(group: Any) -> Channel:
    values = _texts(group)
    name = values.get("Name", "")
    return channel(
        None if name == "(name not specified)" else name, values.get("Color", "").split()
    )


def _texts(group: Any) -> dict[str, str]:
    """Attributes are arrays of single characters."""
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


# --- The images in an HDF5 file.

# HDF5's own convention for colour images.
_INTERLACED = {"INTERLACE_PIXEL": "yxc", "INTERLACE_PLANE": "cyx"}


def file_open_image(path: Path, file: Any, inner: str) -> StoredSource:
    if claims(file, inner):
        return open_image(path, file, inner)
    if (found := file.get(inner) if inner else file) is None:
        names = ", ".join(name for name, _ in _images(file, ""))
        raise SourceError(f"there is no {inner} in {path.name}, which has: {names or 'no image'}")
    if isinstance(found, h5py.Group):
        members = [Member(name, f"{path}/{name}", what) for name, what in _images(found, inner)]
        inner = only(members, path / inner).name
    if not isinstance(dataset := file.get(inner), h5py.Dataset):
        raise SourceError(f"{inner} is not a dataset, or is a link to one that is missing")
    files = Files((path,), inner.strip("/"), linked=partial(files_on_the_way, path, inner))
    voxels = DatasetVoxels(path, inner, dataset)
    return _source(f"{path.name}/{inner}", voxels, dataset.attrs, files)


def _source(name: str, voxels: Voxels, stored: Any, files: Files) -> StoredSource:
    keys = NAMES | {"DIMENSION_LABELS", "INTERLACE_MODE"}
    values = {key: _plain(stored[key]) for key in stored if key in keys}
    names = values.get("DIMENSION_LABELS") or _INTERLACED.get(str(values.get("INTERLACE_MODE")))
    notes: list[str] = []
    level = plain_level(voxels, values, names, notes)
    channels = channels_of(values, level.info)
    format_name = "ilastik HDF5" if "axistags" in values else "HDF5"
    return StoredSource(name, format_name, [level], channels, notes, files=files)


def _plain(value: Any) -> Any:
    value = value.tolist() if isinstance(value, np.ndarray | np.generic) else value
    return value.decode(errors="replace") if isinstance(value, bytes) else value


def _images(top: Any, prefix: str) -> Iterator[tuple[str, str]]:
    """Each one's path, and what it is. Unlike `visititems`, it follows links to other files."""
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
                yield path, summary(member.shape, member.dtype)
            seen.add(member)


def _is_image(member: Any) -> bool:
    is_numbers = isinstance(member, h5py.Dataset) and member.dtype.kind in "biufc"
    return bool(is_numbers and member.ndim > 1 and member.size)
