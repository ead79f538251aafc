"""The voxels of an HDF5 dataset."""

from __future__ import annotations

import contextlib
import copy
import math
import os
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import h5py
import imagecodecs
import numpy as np
from numpy.typing import NDArray

from chunkplan._errors import ChunkError, SourceError, describe
from chunkplan._formats.hdf5.links import check_other_files
from chunkplan._formats.hdf5.opening import opened
from chunkplan._formats.raw import DataFile, RawVoxels, bands
from chunkplan._formats.voxels import COPIED, Region, Voxels, decoded_as
from chunkplan._formats.watch import watch_file
from chunkplan._graph.source import Allocator
from chunkplan._grid import Index, Shape

_LEAST_PLANE_BYTES = 4096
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
        self._path, self._name = path, name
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
            shape, dtype = dataset.shape, dataset.dtype.newbyteorder("=")
            is_smaller = len(shape) != len(self.shape) or any(map(int.__lt__, shape, self.shape))
            if is_smaller or dtype != self._stored[1] or (shape != self.shape == self._stored[0]):
                raise ChunkError(f"{what} is {shape} {dtype}, not {self.shape} {self._stored[1]}")
            arrays = _Reading(dataset, what).read(regions, empty)
        return [array.view(self.dtype) for array in arrays]


class _Reading(Voxels):
    """A dataset while its file is open."""

    def __init__(self, dataset: Any, what: str) -> None:
        self._dataset, self._what, self._stored = dataset, what, dataset.dtype
        self.shape, self.dtype = dataset.shape, self._stored.newbyteorder("=")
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
            for position, number in reversed(list(enumerate(self._filters))):
                if skipped >> position & 1:
                    continue
                if number == _SHUFFLE:
                    data = _unshuffled(data, self.dtype.itemsize)
                else:
                    data = getattr(imagecodecs, f"{_CODECS[number]}_decode")(data, out=size)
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
    is_worthwhile = math.prod(plane) * dataset.dtype.itemsize >= _LEAST_PLANE_BYTES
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
