"""Read voxels that lie uncompressed in a file, and notice when a file changes."""

from __future__ import annotations

import itertools
import math
import os
import time
from collections.abc import Callable, Iterable, Sequence
from contextlib import suppress
from functools import partial
from io import FileIO
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from chunkplan._errors import Changed, ChunkError
from chunkplan._formats.voxels import COPIED, Region, Voxels, shape_of
from chunkplan._graph.source import Allocator, Version, current_evidence
from chunkplan._grid import Shape
from chunkplan._grid.box import positions
from chunkplan._secrets import redacted

# --- Notice that a file on disk has changed since its source's version began.

_ABSENT = (FileNotFoundError, NotADirectoryError)


def changed(what: object) -> Changed:
    name = redacted(str(what), is_address=True)
    return Changed(f"{name} has changed since it was opened; open it again")


def gone(what: object) -> ChunkError:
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
    evidence.files[key] = _ChunkFiles(paths, evidence.version.since_ns).check


def _check_file(path: str, version: Version) -> None:
    try:
        status = os.stat(path)  # noqa: PTH116
    except _ABSENT:
        raise gone(path) from None
    # A file that was moved here with its folder is old by the clock.
    stamp = status.st_size, status.st_mtime_ns
    if version.first_seen(path, stamp) != stamp or _is_newer(status, version.since_ns):
        raise changed(path)


class _ChunkFiles:
    def __init__(self, paths: Callable[[], Iterable[str]], since_ns: int) -> None:
        self._paths = paths
        self._since_ns = since_ns
        self._stamp: int | None = None
        """As they were when first checked. It shows a change even if their clock is behind ours."""

    def check(self) -> None:
        stamp = 0
        absent: set[str] = set()
        for path in self._paths():
            try:
                status = os.stat(path)  # noqa: PTH116
            except _ABSENT:
                self._check_above(path, absent)
                continue
            if _is_newer(status, self._since_ns):
                raise changed(path)
            stamp += status.st_mtime_ns + status.st_size
        if self._stamp not in (None, stamp):
            raise changed(os.path.commonpath(list(self._paths())))
        self._stamp = stamp

    def _check_above(self, path: str, done: set[str]) -> None:
        """The time of the nearest folder that is there shows a deletion."""
        while (path := os.path.dirname(path)) not in done:  # noqa: PTH120
            done.add(path)
            with suppress(*_ABSENT):
                if _is_newer(os.stat(path), self._since_ns):  # noqa: PTH116
                    raise changed(path)
                return


def _is_newer(status: os.stat_result, since_ns: int) -> bool:
    """A copy may keep an old mtime. A time in the future is another clock's, and says nothing."""
    if status.st_ctime_ns <= since_ns and status.st_mtime_ns <= since_ns:
        return False
    now_ns = time.time_ns()
    return since_ns < status.st_ctime_ns <= now_ns or since_ns < status.st_mtime_ns <= now_ns


# --- Voxels that lie in a file uncompressed, in C order.

BAND_BYTES = 2**20
"""Rows are read in bands of about this size."""
_MAX_BAND_WIDTH = 2048
MAX_COLOURS = 4
# A seek and a read take about as long as copying this much.
_READ_COSTS_BYTES = 16 * 2**10
_MAX_SCRATCH_BYTES = 8 * 2**20


class DataFile:
    """A file whose offsets were noted, and which must therefore stay as it was.

    It is opened for each read, so that nothing keeps others from replacing it.
    """

    def __init__(self, path: Path) -> None:
        self.path = path
        self._stamp = self._current_stamp()
        self.size = self._stamp[0]

    def check(self) -> None:
        watch_file(self.path)
        if self._current_stamp() != self._stamp:
            raise changed(self.path)

    def open(self) -> FileIO:
        self.check()
        return FileIO(self.path)

    def _current_stamp(self) -> tuple[int, int]:
        status = self.path.stat()
        return status.st_size, status.st_mtime_ns


def _read_into(file: FileIO, offset: int, buffer: NDArray[Any], what: object) -> None:
    """Fill a contiguous array. A memory map would crash on a file that is cut short."""
    rest = buffer.reshape(-1).view(np.uint8).data
    file.seek(offset)
    while rest.nbytes:
        if not (count := file.readinto(rest)):
            raise ChunkError(f"{what} is cut short: the file ends before it does")
        rest = rest[count:]


def bands(shape: Shape, itemsize: int, interleaved: bool | None = None) -> Shape:
    """Chunks that take few reads: wide, and one plane deep. Colours stored last stay together."""
    if interleaved is None:
        interleaved = len(shape) > 2 and shape[-1] <= MAX_COLOURS
    colours = shape[-1:] if interleaved else ()
    *outer, width = shape[: len(shape) - len(colours)]
    if not outer:
        return (min(width, BAND_BYTES),)
    width = min(width, _MAX_BAND_WIDTH)
    rows = 1 << max(BAND_BYTES // (width * itemsize * math.prod(colours)), 1).bit_length() - 1
    return (*[1] * (len(outer) - 1), min(rows, outer[-1]), width, *colours)


class RawVoxels(Voxels):
    is_chunked = False
    pace = COPIED

    def __init__(
        self,
        open_file: Callable[[], FileIO],
        offset: int,
        shape: Shape,
        stored: np.dtype[Any],
        what: str,
        interleaved: bool | None = None,
    ) -> None:
        self._open_file = open_file
        self._offset = offset
        self._stored = stored
        self._what = what
        self.shape = shape
        self.dtype = stored.newbyteorder("=")
        self.chunks = bands(shape, stored.itemsize, interleaved)
        self._strides = [stored.itemsize * math.prod(shape[i + 1 :]) for i in range(len(shape))]

    def read(self, regions: Sequence[Region], empty: Allocator = np.empty) -> list[NDArray[Any]]:
        with self._open_file() as file:
            return [self._read(file, region, empty) for region in regions]

    def _read(self, file: FileIO, region: Region, empty: Allocator) -> NDArray[Any]:
        array = empty(shape_of(region), self._stored)
        steps = [
            positions(a).step * stride for a, stride in zip(region, self._strides, strict=True)
        ]
        first = self._offset + sum(map(int.__mul__, (a.start for a in region), self._strides))
        depth, span = _cheapest_runs(array.shape, steps, array.itemsize)
        is_dense = span == math.prod(array.shape[depth:]) * array.itemsize
        scratch = np.empty(0 if is_dense else span, np.uint8)
        for index in itertools.product(*map(range, array.shape[:depth])):
            at: Any = (*index, ...)
            run = array[at]
            offset = first + sum(map(int.__mul__, index, steps))
            _read_into(file, offset, run if is_dense else scratch, self._what)
            if not is_dense:
                run[...] = np.ndarray(run.shape, self._stored, scratch, strides=steps[depth:])
        return array if self._stored.isnative else array.byteswap(inplace=True).view(self.dtype)


def _cheapest_runs(shape: Shape, steps: Sequence[int], itemsize: int) -> tuple[int, int]:
    """How many leading axes to loop over, and the bytes that each turn then reads."""
    options = []
    for depth in range(len(shape) + 1):
        span = itemsize + sum(
            (n - 1) * s for n, s in zip(shape[depth:], steps[depth:], strict=True)
        )
        if span <= max(_MAX_SCRATCH_BYTES, math.prod(shape[depth:]) * itemsize):
            options.append((math.prod(shape[:depth]) * (_READ_COSTS_BYTES + span), depth, span))
    return min(options)[1:]
