"""Arrays that tensorstore decodes."""

from __future__ import annotations

import itertools
import math
import os
from collections.abc import Callable, Sequence
from functools import lru_cache, partial
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from chunkplan._errors import ChunkError, SourceError
from chunkplan._formats.chunk_store import ChunkStore, DiskStore
from chunkplan._formats.remote import Late, awaited, cause, load_tensorstore
from chunkplan._formats.voxels import Region, Voxels, shape_of
from chunkplan._formats.watch import watch_chunk_files
from chunkplan._graph.source import Allocator, Pace
from chunkplan._graph.versions import spread
from chunkplan._grid import Index, Shape
from chunkplan._grid.strided import positions
from chunkplan._secrets import redacted

# tensorstore decodes on threads of its own, so a few calls keep every core busy.
_ON_DISK = Pace(8, 8 * 2**20, max(2, (os.cpu_count() or 1) // 4), 64 * 2**20)
# Below this, handing tensorstore a buffer costs more than it saves.
_MIN_BUFFER_BYTES = 2**20
# A decoder's last chunk is left in it up to this size, as deleting it costs more.
_MAX_BYTES_LEFT = 2**15
# A network drive answers late, so reads wait side by side.
_FILE_READS_AT_ONCE = 16
# Of a region's files at least this many are checked, and one for each so many bytes.
_MIN_FILES_CHECKED = 64
_BYTES_PER_FILE_CHECKED = 2**15


class Unsupported(SourceError):
    """tensorstore does not take this array's metadata."""


class Keys(NamedTuple):
    """How the file of a chunk or a shard is named."""

    prefix: str = ""
    separator: str = "/"
    is_x_first: bool = False

    def of(self, index: Sequence[object]) -> str:
        return self.prefix + self.separator.join(map(str, index[:: -1 if self.is_x_first else 1]))


def _opened(spec: dict[str, Any], is_x_first: bool) -> Any:
    """The metadata in `spec` is taken as it is, and the array's own is not read."""
    try:
        opening = load_tensorstore().open(spec, open=True, assume_metadata=True)
        array = awaited(opening, "the array").translate_to[0]
    except (ChunkError, ValueError) as error:
        raise Unsupported(str(error)) from error
    return array.T if is_x_first else array


class TensorVoxels(Voxels):
    """On disk, where tensorstore reads whole regions."""

    pace = _ON_DISK

    def __init__(self, store: DiskStore, spec: dict[str, Any], keys: Keys) -> None:
        if "\\" in store.place.path.as_posix():
            raise Unsupported("tensorstore takes the backslash in its path for a separator")
        at_once = max(_FILE_READS_AT_ONCE, os.cpu_count() or 1)
        spec = spec | {
            "kvstore": {"driver": "file", "path": f"{store.place}/"},
            "context": {"file_io_concurrency": {"limit": at_once}},
        }
        self._store = store
        self._keys = keys
        self._array = array = _opened(spec, keys.is_x_first)
        self._file_shape = array.chunk_layout.write_chunk.shape
        self.shape = array.shape
        self.dtype = array.dtype.numpy_dtype
        self.chunks = array.chunk_layout.read_chunk.shape
        self.fill = 0 if array.fill_value is None else array.fill_value

    def read(self, regions: Sequence[Region], empty: Allocator = np.empty) -> list[NDArray[Any]]:
        self._store.watch()
        for region in regions:
            size = math.prod(shape_of(region)) * self.dtype.itemsize
            watch_region(str(self._store.place), self._keys, self._file_shape, region, size)
        started = [self._start(region, empty) for region in regions]
        arrays = []
        for (future, array), region in zip(started, regions, strict=True):
            read = awaited(future, _ChunkName(self._store, self.chunks, region))
            arrays.append(read if array is None else array)
        return arrays

    def _start(self, region: Region, empty: Allocator) -> tuple[Any, NDArray[Any] | None]:
        """The read's future, and the array that it fills unless it makes its own."""
        tensorstore = load_tensorstore()
        part, shape = self._array[region], shape_of(region)
        if math.prod(shape) * self.dtype.itemsize < _MIN_BUFFER_BYTES:
            return part.read(), None
        array = empty(shape, self.dtype)
        target = tensorstore.array(array, copy=False, write=True)
        return target.write(part.translate_to[0]).commit, array


def watch_region(folder: str, keys: Keys, file_shape: Shape, region: Region, size: int) -> None:
    """Check the files under a region of `size` bytes."""
    count = max(_MIN_FILES_CHECKED, size // _BYTES_PER_FILE_CHECKED)
    ranges = tuple(map(positions, region))
    watch_chunk_files((folder, ranges), partial(_paths, folder, keys, file_shape, ranges, count))


@lru_cache(maxsize=64)
def _paths(
    folder: str, keys: Keys, file_shape: Shape, ranges: tuple[range, ...], count: int
) -> list[str]:
    """Of over `count` files a sample, and the folders, which show every file that is replaced."""
    axes = [
        sorted({at // side for at in along})
        if along.step > side
        else range(along[0] // side, along[-1] // side + 1)
        for along, side in zip(ranges, file_shape, strict=True)
    ]
    *outer, inner = [list(map(str, each)) for each in axes[:: -1 if keys.is_x_first else 1]]
    start = f"{folder}/{keys.prefix}"
    rows = [start + keys.separator.join([*row, ""]) for row in itertools.product(*outer)]
    total = len(rows) * len(inner)
    folders = dict.fromkeys(row.rpartition("/")[0] for row in rows) if total > count else ()
    files = (rows[n // len(inner)] + inner[n % len(inner)] for n in spread(range(total), count))
    return [*folders, *files]


class _ChunkName(NamedTuple):
    """Names a chunk for an error, at no cost unless there is one."""

    store: ChunkStore
    chunks: Shape
    region: Region

    def __str__(self) -> str:
        index = (axis.start // side for axis, side in zip(self.region, self.chunks, strict=True))
        return f"chunk {tuple(index)} of {self.store.place}"


class _FileName(NamedTuple):
    store: ChunkStore
    key: str

    def __str__(self) -> str:
        return str(self.store.place / self.key)


class Decoder:
    """Decodes a chunk's bytes, as an array in memory that is just that chunk."""

    def __init__(self, spec: dict[str, Any], key: str, *, is_x_first: bool = False) -> None:
        self._open = partial(_opened, spec | {"kvstore": "memory://"}, is_x_first)
        self._key = key
        self.array = self._open()
        self._idle = [self.array]

    def decoded(self, content: bytes, what: object) -> NDArray[Any]:
        try:
            array = self._idle.pop()
        except IndexError:
            array = self._open()
        kvstore = array.kvstore
        try:
            kvstore[self._key] = content
            return np.asarray(array.read().result())
        except ValueError as error:
            reason = cause(error).rpartition(f'{self._key}": ')[2]
            raise ChunkError(redacted(f"{what} is corrupt: {reason}")) from None
        finally:
            if len(content) > _MAX_BYTES_LEFT:
                del kvstore[self._key]
            self._idle.append(array)


class ServedVoxels(Voxels):
    """On a server, from which each chunk is fetched on its own."""

    def __init__(
        self,
        store: ChunkStore,
        shape: Shape,
        decoder: Decoder,
        fetch: Callable[[Index], tuple[str, bytes] | None],
    ) -> None:
        """`fetch` gives a chunk's key and bytes."""
        self._store = store
        self._decoder = decoder
        self._fetch = fetch
        self.shape = shape
        self.dtype = decoder.array.dtype.numpy_dtype
        self.chunks = decoder.array.shape
        self.fill = 0 if decoder.array.fill_value is None else decoder.array.fill_value
        self.pace = store.place.pace

    def read(self, regions: Sequence[Region], empty: Allocator = np.empty) -> list[NDArray[Any]]:
        return self.gathered(regions, self._chunk, empty)

    def _chunk(self, chunk: Index) -> NDArray[Any] | None:
        try:
            found = self._fetch(chunk)
        except Late as late:
            raise Late(f"chunk {chunk} of {self._store.place}", late.seconds) from None
        if found is None:
            return None
        return self._decoder.decoded(found[1], _FileName(self._store, found[0]))
