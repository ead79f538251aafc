"""Files on disk: notice when one changes, and read the voxels that lie in it as they are."""

from __future__ import annotations

import itertools
import math
import os
import time
import zlib
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager, nullcontext, suppress
from functools import partial
from io import FileIO
from pathlib import Path
from typing import Any, NamedTuple, TypeAlias

import numpy as np
from numpy.typing import NDArray

from chunkplan._errors import Cancelled, Changed, ChunkError, SourceError
from chunkplan._formats.voxels import UNCOMPRESSED_PACE, Region, Voxels, shape_of
from chunkplan._graph.op import cancelled
from chunkplan._graph.source import Allocator, Version, current_evidence
from chunkplan._grid import Shape
from chunkplan._grid.box import positions
from chunkplan._secrets import redacted

BAND_BYTES = 2**20
"""Rows are read in bands of about this size."""
_MAX_BAND_WIDTH = 2048
_MAX_COLOURS = 4
_MAX_SCRATCH_BYTES = 8 * 2**20
_ABSENT = (FileNotFoundError, NotADirectoryError)
_GZIP = 16 + zlib.MAX_WBITS
_START_BYTES = 1024
_INPUT_BYTES = 2**17
_OUTPUT_BYTES = 2**19
# A checkpoint takes about 40 KiB.
_MAX_CHECKPOINTS = 512
_MIN_SPACING_BYTES = 2**21
ReadInto: TypeAlias = Callable[[int, memoryview], None]
"""A function that fills a buffer from an offset, or raises `EOFError`."""


class RawVoxels(Voxels):
    """An array that lies in a file from `offset` on, in C order and with no encoding."""

    is_chunked = False
    pace = UNCOMPRESSED_PACE

    def __init__(
        self,
        file: DataFile | Gzipped,
        offset: int,
        shape: Shape,
        stored: np.dtype[Any],
        what: str,
        interleaved: bool | None = None,
    ) -> None:
        self._file = file
        self._offset = offset
        self._stored = stored
        self._what = what
        self.shape = shape
        self.dtype = stored.newbyteorder("=")
        self.chunks = band_chunks(shape, stored.itemsize, interleaved)
        self._strides = [stored.itemsize * math.prod(shape[i + 1 :]) for i in range(len(shape))]

    def read(self, regions: Sequence[Region], empty: Allocator = np.empty) -> list[NDArray[Any]]:
        try:
            with self._file.reading() as read_into:
                return [self._read(read_into, region, empty) for region in regions]
        except EOFError:
            raise ChunkError(f"{self._what} is cut short: the file ends before it does") from None

    def _read(self, read_into: ReadInto, region: Region, empty: Allocator) -> NDArray[Any]:
        array = empty(shape_of(region), self._stored)
        steps = list(map(int.__mul__, (positions(axis).step for axis in region), self._strides))
        first = self._offset + sum(map(int.__mul__, (a.start for a in region), self._strides))
        depth, span = _cheapest_runs(array.shape, steps, array.itemsize, self._file.read_cost_bytes)
        is_dense = span == math.prod(array.shape[depth:]) * array.itemsize
        scratch = np.empty(0 if is_dense else span, np.uint8)
        for index in itertools.product(*map(range, array.shape[:depth])):
            at: Any = (*index, ...)
            run = array[at]
            offset = first + sum(map(int.__mul__, index, steps))
            read_into(offset, (run if is_dense else scratch).reshape(-1).view(np.uint8).data)
            if not is_dense:
                run[...] = np.ndarray(run.shape, self._stored, scratch, strides=steps[depth:])
        return array if self._stored.isnative else array.byteswap(inplace=True).view(self.dtype)


def _cheapest_runs(shape: Shape, steps: list[int], itemsize: int, cost: int) -> tuple[int, int]:
    """Return how many leading axes to loop over, and the bytes that each turn reads."""
    options = []
    for depth in range(len(shape) + 1):
        inner = zip(shape[depth:], steps[depth:], strict=True)
        span = itemsize + sum((count - 1) * step for count, step in inner)
        if span <= max(_MAX_SCRATCH_BYTES, math.prod(shape[depth:]) * itemsize):
            options.append((math.prod(shape[:depth]) * (cost + span), depth, span))
    return min(options)[1:]


def band_chunks(shape: Shape, itemsize: int, interleaved: bool | None = None) -> Shape:
    """Return chunks that take few reads: wide, one plane deep, and with a pixel's colours."""
    if interleaved is None:
        interleaved = len(shape) > 2 and shape[-1] <= _MAX_COLOURS
    colours = shape[-1:] if interleaved else ()
    *outer, width = shape[: len(shape) - len(colours)]
    if not outer:
        return (min(width, BAND_BYTES),)
    width = min(width, _MAX_BAND_WIDTH)
    rows = 1 << max(BAND_BYTES // (width * itemsize * math.prod(colours)), 1).bit_length() - 1
    return (*[1] * (len(outer) - 1), min(rows, outer[-1]), width, *colours)


class DataFile:
    """A file whose offsets were noted, and which must therefore stay as it was.

    It is opened for each read, so that nothing keeps others from replacing it.
    """

    read_cost_bytes = 16 * 2**10
    """A seek and a read take about as long as copying this much."""

    def __init__(self, path: Path) -> None:
        self.path = path
        self._stamp = self._current_stamp()
        self.size = self._stamp[0]

    def check(self) -> None:
        watch_file(self.path)
        if self._current_stamp() != self._stamp:
            raise changed_error(self.path)

    def open(self) -> FileIO:
        self.check()
        return FileIO(self.path)

    @contextmanager
    def reading(self) -> Iterator[ReadInto]:
        # A memory map would crash on a file that is cut short.
        def read_into(offset: int, buffer: memoryview) -> None:
            stream.seek(offset)
            while buffer.nbytes:
                if not (count := stream.readinto(buffer)):
                    raise EOFError
                buffer = buffer[count:]

        with self.open() as stream:
            yield read_into

    def _current_stamp(self) -> tuple[int, int]:
        status = self.path.stat()
        return status.st_size, status.st_mtime_ns


class _Checkpoint(NamedTuple):
    position: int
    file_position: int
    decoder: Any
    """It stays as it is, and only its copies are used."""


class Gzipped:
    """A gzipped file of `size` bytes once decompressed.

    It remembers the decoder's state along the way, so that a later read starts near its goal.
    """

    read_cost_bytes = _OUTPUT_BYTES

    def __init__(self, file: DataFile, size: int) -> None:
        self._file = file
        self._size = size
        self._spacing = max(size // _MAX_CHECKPOINTS, _MIN_SPACING_BYTES)
        self._latest = _Checkpoint(0, 0, zlib.decompressobj(_GZIP))
        self._checkpoints = {0: self._latest}

    def reading(self) -> nullcontext[ReadInto]:
        return nullcontext(self._read_into)

    def _read_into(self, offset: int, buffer: memoryview) -> None:
        known = (self._latest, *self._checkpoints.copy().values())
        position, file_position, decoder = max(
            (each for each in known if each.position <= offset), key=lambda each: each.position
        )
        decoder = decoder.copy()
        stop = offset + len(buffer)
        with self._file.open() as stream:
            # The checksum comes after the last voxel.
            while position < stop or (stop == self._size and not decoder.eof):
                if cancelled():
                    raise Cancelled
                if decoder.eof:
                    decoder = zlib.decompressobj(_GZIP)
                stream.seek(file_position)
                content = stream.read(_INPUT_BYTES)
                wanted = (offset if position < offset else stop) - position
                limit = min(wanted, _OUTPUT_BYTES) if wanted > 0 else _OUTPUT_BYTES
                try:
                    part = decoder.decompress(content, limit)
                except zlib.error as error:
                    raise ChunkError(f"it is damaged: {error}") from None
                if not content and not part:
                    raise EOFError
                if offset <= position < stop:
                    buffer[position - offset : position - offset + len(part)] = part
                position += len(part)
                left = decoder.unused_data if decoder.eof else decoder.unconsumed_tail
                file_position += len(content) - len(left)
                if (number := position // self._spacing) not in self._checkpoints:
                    self._checkpoints[number] = _Checkpoint(position, file_position, decoder.copy())
        self._latest = _Checkpoint(position, file_position, decoder)


def start_of(path: Path) -> tuple[bytes, bool]:
    """Return a file's first bytes, decompressed if it is gzipped, and whether it is."""
    with path.open("rb") as stream:
        start = stream.read(_START_BYTES)
        if not start.startswith(b"\x1f\x8b\x08"):
            return start, False
        try:
            content = start + stream.read(_INPUT_BYTES)
            return zlib.decompressobj(_GZIP).decompress(content, _START_BYTES), True
        except zlib.error as error:
            raise SourceError(f"it is gzipped, and damaged: {error}") from None


# Noticing a change


def changed_error(what: object) -> Changed:
    name = redacted(str(what), is_address=True)
    return Changed(f"{name} has changed since it was opened; open it again")


def gone_error(what: object) -> ChunkError:
    return ChunkError(f"{redacted(str(what), is_address=True)} is no longer there")


def watch_file(path: str | os.PathLike[str]) -> None:
    """Check a file that must be there: now, after this read, and before its chunks are reused."""
    evidence = current_evidence()
    name = os.fspath(path)
    evidence.files[name] = check = partial(_check_file, name, evidence.version)
    check()


def watch_chunk_files(key: object, paths: Callable[[], Iterable[str]]) -> None:
    """Check files that may be absent, after this read and before its chunks are reused."""
    evidence = current_evidence()
    since_ns = evidence.version.since_ns
    # It shows a change even if the files' clock is behind ours.
    first_stamp: int | None = None

    def check() -> None:
        nonlocal first_stamp
        stamp = 0
        folders: set[str] = set()
        for path in paths():
            try:
                status = os.stat(path)  # noqa: PTH116
            except _ABSENT:
                _check_folder_above(path, since_ns, folders)
                continue
            if _is_newer(status, since_ns):
                raise changed_error(path)
            stamp += status.st_mtime_ns + status.st_size
        if first_stamp not in (None, stamp):
            raise changed_error(os.path.commonpath(list(paths())))
        first_stamp = stamp

    evidence.files[key] = check


def _check_file(path: str, version: Version) -> None:
    try:
        status = os.stat(path)  # noqa: PTH116
    except _ABSENT:
        raise gone_error(path) from None
    # A file that was moved here with its folder is old by the clock.
    stamp = status.st_size, status.st_mtime_ns
    if version.first_seen(path, stamp) != stamp or _is_newer(status, version.since_ns):
        raise changed_error(path)


def _check_folder_above(path: str, since_ns: int, checked: set[str]) -> None:
    # The time of the nearest folder that is there shows a deletion.
    while (path := os.path.dirname(path)) not in checked:  # noqa: PTH120
        checked.add(path)
        with suppress(*_ABSENT):
            if _is_newer(os.stat(path), since_ns):  # noqa: PTH116
                raise changed_error(path)
            return


def _is_newer(status: os.stat_result, since_ns: int) -> bool:
    # A copy may keep an old mtime. A time in the future is another clock's, and says nothing.
    if status.st_ctime_ns <= since_ns and status.st_mtime_ns <= since_ns:
        return False
    now_ns = time.time_ns()
    return since_ns < status.st_ctime_ns <= now_ns or since_ns < status.st_mtime_ns <= now_ns
