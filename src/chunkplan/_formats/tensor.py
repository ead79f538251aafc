"""Arrays that are stored as a file per chunk or shard, and decoded by tensorstore.

On disk tensorstore reads whole regions itself (`TensorVoxels`). From a server or a zip file a
`ChunkStore` fetches each chunk, and tensorstore only decodes it (`fetched_voxels`). An absent chunk
is the fill value only while the array's metadata is still there.
"""

from __future__ import annotations

import itertools
import math
import os
import threading
import time
from collections.abc import Callable, Iterable, Iterator, Sequence
from functools import lru_cache, partial
from http import HTTPStatus
from typing import Any, NamedTuple, TypeVar

import numpy as np
from numpy.typing import NDArray

from chunkplan._errors import ChunkError, SourceError
from chunkplan._formats.place import InZip, OnDisk, OnServer, Place, paths_of
from chunkplan._formats.raw import changed_error, gone_error, watch_chunk_files, watch_file
from chunkplan._formats.server import (
    Download,
    Forbidden,
    NoRanges,
    Reply,
    Server,
    TimedOut,
    cause,
    load_tensorstore,
    wait_for,
)
from chunkplan._formats.voxels import ChunkFolder, FetchedVoxels, Region, Voxels, shape_of
from chunkplan._graph.source import Allocator, Evidence, Pace, checksum, current_evidence, spread
from chunkplan._grid import Box, ChunkGrid, Index, Shape
from chunkplan._grid.box import points, positions
from chunkplan._secrets import redacted

_T = TypeVar("_T")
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
# While chunks arrive, a server's metadata and its first chunk are checked again this often.
_RECHECK_SECONDS = 5.0
_ABSENT = "absent"


class Unsupported(SourceError):
    """tensorstore does not take this array's metadata."""


class KeyEncoding(NamedTuple):
    """A `KeyEncoding` names the file of a chunk or a shard."""

    prefix: str = ""
    separator: str = "/"
    is_x_first: bool = False

    def of(self, index: Sequence[object]) -> str:
        return self.prefix + self.separator.join(map(str, index[:: -1 if self.is_x_first else 1]))

    def names_under(self, span: Box) -> Iterator[str]:
        return map(self.of, points(span))


class Fetched(NamedTuple):
    key: str
    content: bytes


class TensorVoxels(Voxels):
    """An array on disk, of which tensorstore reads whole regions."""

    pace = _ON_DISK

    def __init__(self, store: DiskStore, spec: dict[str, Any], keys: KeyEncoding) -> None:
        if "\\" in store.place.path.as_posix():
            raise Unsupported("tensorstore takes the backslash in its path for a separator")
        at_once = max(_FILE_READS_AT_ONCE, os.cpu_count() or 1)
        spec = spec | {
            "kvstore": {"driver": "file", "path": f"{store.place}/"},
            "context": {"file_io_concurrency": {"limit": at_once}},
        }
        self._store = store
        self._folder = str(store.place)
        self._keys = keys
        self._array = array = _open_tensorstore(spec, keys.is_x_first)
        self._file_shape = array.chunk_layout.write_chunk.shape
        self.shape = array.shape
        self.dtype = array.dtype.numpy_dtype
        self.chunks = array.chunk_layout.read_chunk.shape
        self.fill = 0 if array.fill_value is None else array.fill_value
        self.folders = store.folders(self.shape, self._file_shape, keys.names_under)

    def read(self, regions: Sequence[Region], empty: Allocator = np.empty) -> list[NDArray[Any]]:
        self._store.watch()
        for region in regions:
            size = math.prod(shape_of(region)) * self.dtype.itemsize
            watch_region(self._folder, self._keys, self._file_shape, region, size)
        started = [self._start(region, empty) for region in regions]
        arrays = []
        for (future, array), region in zip(started, regions, strict=True):
            chunk = (axis.start // side for axis, side in zip(region, self.chunks, strict=True))
            read = wait_for(future, f"chunk {tuple(chunk)} of {self._folder}")
            arrays.append(read if array is None else array)
        return arrays

    def _start(self, region: Region, empty: Allocator) -> tuple[Any, NDArray[Any] | None]:
        """Return the read's future, and the array that it fills unless it makes its own."""
        tensorstore = load_tensorstore()
        part = self._array[region]
        shape = shape_of(region)
        if math.prod(shape) * self.dtype.itemsize < _MIN_BUFFER_BYTES:
            return part.read(), None
        array = empty(shape, self.dtype)
        target = tensorstore.array(array, copy=False, write=True)
        return target.write(part.translate_to[0]).commit, array


def fetched_voxels(
    store: ChunkStore, decoder: Decoder, fetch: Callable[[Index], Fetched | None]
) -> Voxels:
    """Return the decoder's array, with the chunks that `fetch` finds in a store."""

    def decoded(chunk: Index) -> NDArray[Any] | None:
        try:
            found = fetch(chunk)
        except TimedOut as error:
            raise TimedOut(f"chunk {chunk} of {store.place}", error.seconds) from None
        return None if found is None else decoder.decode(found.content, store.place / found.key)

    array = decoder.array
    dtype = array.dtype.numpy_dtype
    fill = 0 if array.fill_value is None else array.fill_value
    return FetchedVoxels(array.shape, dtype, decoder.chunks, decoded, store.place.pace, fill)


class Decoder:
    """A `Decoder` decodes any chunk of an array, as the first chunk of a copy in memory.

    `first_key` is that chunk's key, if `keys` cannot spell it.
    """

    def __init__(self, spec: dict[str, Any], keys: KeyEncoding, first_key: str = "") -> None:
        self._open = partial(_open_tensorstore, spec | {"kvstore": "memory://"}, keys.is_x_first)
        self.array = self._open()
        self.chunks: Shape = self.array.chunk_layout.write_chunk.shape
        self._key = first_key or keys.of([0] * len(self.chunks))
        self._first_chunk = tuple(map(slice, map(min, self.chunks, self.array.shape)))
        self._idle = [self.array[self._first_chunk]]

    def decode(self, content: bytes, what: object) -> NDArray[Any]:
        try:
            array = self._idle.pop()
        except IndexError:
            array = self._open()[self._first_chunk]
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


def _open_tensorstore(spec: dict[str, Any], is_x_first: bool) -> Any:
    """Open an array by the metadata in `spec`, without reading the array's own."""
    try:
        opening = load_tensorstore().open(spec, open=True, assume_metadata=True)
        array = wait_for(opening, "the array").translate_to[0]
    except (ChunkError, ValueError) as error:
        raise Unsupported(str(error)) from error
    return array.T if is_x_first else array


def watch_region(
    folder: str, keys: KeyEncoding, file_shape: Shape, region: Region, size: int
) -> None:
    """Check the files under a region of `size` bytes, as `watch_chunk_files` does."""
    count = max(_MIN_FILES_CHECKED, size // _BYTES_PER_FILE_CHECKED)
    ranges = tuple(map(positions, region))
    watch_chunk_files((folder, ranges), partial(_paths, folder, keys, file_shape, ranges, count))


@lru_cache(maxsize=64)
def _paths(
    folder: str, keys: KeyEncoding, file_shape: Shape, ranges: tuple[range, ...], count: int
) -> list[str]:
    """Return a region's files, or past `count` a sample of them with their folders.

    A folder's time shows every file in it that is replaced.
    """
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


class ChunkStore:
    """The chunk files of one array. Subclasses notice changes, as a zip file does for itself."""

    def __init__(self, place: Place) -> None:
        self.place = place

    def fetch(self, keys: Sequence[str], span: slice = slice(None)) -> Fetched | None:
        """Return a span of the first of a chunk's possible keys that is there, or None.

        A negative start counts from the end.
        """
        for key in keys:
            if (content := (self.place / key).fetch(span)) is not None:
                return Fetched(key, content)
        return None

    def part(self, key: str, start: int, size: int) -> bytes:
        """Return the bytes that a shard's index points at."""
        found = self.fetch([key], slice(start, start + size))
        if found is None:
            raise changed_error(self.place / key)
        if len(found.content) != size:
            raise ChunkError(f"{self.place / key} is cut short")
        return found.content

    def folders(
        self, shape: Shape, file_shape: Shape, names_under: Callable[[Box], Iterable[str]]
    ) -> tuple[ChunkFolder, ...]:
        """Return the `Voxels.folders` of an array in this store: one on disk, and else none."""
        grid = ChunkGrid(shape, file_shape)
        return tuple(ChunkFolder(path, grid, names_under) for path in paths_of([self.place]))


def chunk_store(place: Place, metadata: Place) -> ChunkStore:
    """Return the store at `place`. `metadata` is the file that says how to read its chunks."""
    if isinstance(place, OnServer) and isinstance(metadata, OnServer):
        return _ServedStore(place, metadata)
    if isinstance(place, InZip):
        return ChunkStore(place)
    assert isinstance(place, OnDisk)
    assert isinstance(metadata, OnDisk)
    return DiskStore(place, metadata)


class DiskStore(ChunkStore):
    """Chunk files on disk, whose sizes and times show a change."""

    place: OnDisk

    def __init__(self, place: OnDisk, metadata: OnDisk) -> None:
        self.place = place
        self._metadata = metadata
        self._content = metadata.metadata()
        self._checked_since_ns = -1

    def watch(self) -> None:
        """Check the metadata before chunks are read. Its file is checked again after them."""
        watch_file(self._metadata.path)
        # Within a version it stays the same file, which `watch_file` sees to.
        if (since_ns := current_evidence().version.since_ns) != self._checked_since_ns:
            if self._metadata.metadata() != self._content:
                raise changed_error(self._metadata)
            self._checked_since_ns = since_ns

    def fetch(self, keys: Sequence[str], span: slice = slice(None)) -> Fetched | None:
        self.watch()
        found = super().fetch(keys, span)
        path = f"{self.place}/{keys[0] if found is None else found.key}"
        watch_chunk_files(path, lambda: [path])
        return found


class _ServedStore(ChunkStore):
    """Chunk files on a server, for which receipts are kept to show a change."""

    place: OnServer

    def __init__(self, place: OnServer, metadata: OnServer) -> None:
        self.place = place
        self._server = place.server
        self._folder = f"{place.key}/" if place.key else ""
        self._metadata = metadata
        self._probe: Download | None = metadata.first_download()
        """The latest download of the metadata, unless it failed."""
        self._opened = self._probe.result()
        self._rechecked_at = time.monotonic()
        self._lock = threading.Lock()

    def fetch(self, keys: Sequence[str], span: slice = slice(None)) -> Fetched | None:
        evidence = current_evidence()
        version = evidence.version
        probe = self._probe_since(max(version.doubted_at, time.monotonic() - _RECHECK_SECONDS))
        key, reply, refusal = self._first_of(keys, span)
        if reply.content is None:
            # An outage may end before the metadata is asked for, so the chunk is asked for twice.
            self._check_metadata(self._probe_since(time.monotonic()))
            if not all(map(self._is_absent, keys)):
                key, reply, refusal = self._first_of(keys, span)
        else:
            self._check_metadata(probe)
        for each in keys if reply.content is None else [key]:
            self._note(Receipt.of(self._server, self._folder + each, span, reply), evidence)
        if refusal is not None:
            raise refusal
        return None if reply.content is None else Fetched(key, reply.content)

    def _first_of(self, keys: Sequence[str], span: slice) -> tuple[str, Reply, Forbidden | None]:
        refusal = None
        for key in keys:
            try:
                reply = Download(self._server, self._folder + key, span).result()
            except Forbidden as error:
                refusal = refusal or error
                continue
            if reply.content is not None:
                return key, reply, None
        return keys[0], Reply(None), refusal

    def _is_absent(self, key: str) -> bool:
        status = self._server.status_of(self._folder + key)
        if status == HTTPStatus.NO_CONTENT:
            raise ChunkError(f"{redacted(str(self.place / key))}: No Content [HTTP code 204]")
        return status == HTTPStatus.NOT_FOUND

    def _note(self, receipt: Receipt, evidence: Evidence) -> None:
        version = evidence.version
        first = version.first_seen((self, receipt.key), receipt)
        # Another part of the file, such as a shard's index, may be of an earlier one.
        is_same_part = (first.start, first.stop) == (receipt.start, receipt.stop)
        if first.checksum != receipt.checksum if is_same_part else first.tag != receipt.tag:
            self._check(first)
        earliest = version.first_seen(self, receipt)
        if earliest is receipt:
            of_metadata = Receipt.of(self._server, self._metadata.key, slice(None), self._opened)
            version.receipts.append(of_metadata)
        elif (now := time.monotonic()) > self._rechecked_at + _RECHECK_SECONDS:
            self._rechecked_at = now
            self._check(earliest)
        evidence.requests[receipt[:4]] = partial(self._check, receipt)
        version.receipts.append(receipt)

    def _check(self, receipt: Receipt) -> None:
        if receipt.is_current(tag_of):
            return
        # An outage is no change.
        self._check_metadata(self._probe_since(time.monotonic()))
        if not receipt.is_current(tag_of):
            raise changed_error(self._server.url(receipt.key))

    def _probe_since(self, moment: float) -> Download:
        with self._lock:
            if self._probe is None or self._probe.begun_at < moment:
                self._probe = Download(self._server, self._metadata.key)
            return self._probe

    def _check_metadata(self, probe: Download) -> None:
        content = None
        try:
            content = probe.result().content
        except Forbidden as error:
            # It must not pass for the refusal of an absent chunk.
            raise ChunkError(f"the array may no longer be read: {error}") from None
        finally:
            if content is None:
                self._probe = None
        if content is None:
            raise gone_error(self._metadata)
        if content != self._opened.content:
            raise changed_error(self._metadata)


class Receipt(NamedTuple):
    """A `Receipt` records what a server sent for a span of a file."""

    server: Server
    key: str
    start: int | None
    stop: int | None
    tag: str | None
    checksum: int | None

    @classmethod
    def of(cls, server: Server, key: str, span: slice, reply: Reply) -> Receipt:
        if reply.content is None:
            return cls(server, key, span.start, span.stop, _ABSENT, None)
        return cls(server, key, span.start, span.stop, reply.tag, checksum(reply.content))

    def is_current(self, tag_now: Callable[[Server, str], str | None]) -> bool:
        """Say whether the server would send the same, by the tag or else by a download."""
        if self.tag is not None and tag_now(self.server, self.key) == self.tag:
            return True
        content = _download(self.server, self.key, slice(self.start, self.stop)).content
        return self.checksum == (None if content is None else checksum(content))


def tag_of(server: Server, key: str) -> str | None:
    """Ask a server for a file's current tag. Return None if it gives none."""
    try:
        reply = _download(server, key, slice(0, 1))
    except NoRanges:
        return None
    return _ABSENT if reply.content is None else reply.tag


def _download(server: Server, key: str, span: slice) -> Reply:
    try:
        return Download(server, key, span).result()
    except Forbidden:
        return Reply(None)
