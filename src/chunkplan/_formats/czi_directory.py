"""Check a CZI file's directory of tiles against the copy of its entry that each tile holds.

libCZI compares the two for a tile that it reads. But it never reads a tile for the place that
a damaged entry has left, and fills that place with zeros, as it does a mosaic's real gaps.
"""

from __future__ import annotations

import struct
import threading
from collections.abc import Iterable, Sequence
from io import FileIO
from typing import NamedTuple

import numpy as np

from chunkplan._errors import Cancelled, ChunkError, SourceError
from chunkplan._formats.raw import DataFile
from chunkplan._graph.op import cancelled

# A segment's name, and the bytes that are allocated to it and that it uses after this header.
_SEGMENT = struct.Struct("<16sqq")
# An entry's schema, pixel type, tile's offset, compression and number of dimensions.
_ENTRY = struct.Struct("<2siq4xi6xI")
# A dimension's name, start, size and stored size.
_DIMENSION = struct.Struct("<4sii4xi")
_SCHEMA = b"DV"
_TILE = b"ZISRAWSUBBLOCK\0\0"
_DIRECTORY_POINTER_OFFSET = 84
_FIRST_ENTRY_OFFSET = 128
_COPY_OFFSET = 48
# A tile's header with as many dimensions as libCZI allows, which is 40.
_MAX_HEADER_BYTES = _COPY_OFFSET + _ENTRY.size + 40 * _DIMENSION.size


class _Segment(NamedTuple):
    end: int
    """The offset of the next one."""
    entry: bytes | None
    """Its copy of its entry, if it is a tile."""


class Directory:
    """The entries of a file's tiles, in the order in which libCZI numbers them."""

    def __init__(self, file: DataFile) -> None:
        self._file = file
        self._lock = threading.Lock()
        self._entries: list[bytes] = []
        # The check of all tiles has passed this many, so one that was cancelled goes on from there.
        self._checked = 0
        self.is_sound = False
        """Whether all tiles have been checked, so that every gap is a real one."""
        with file.open() as stream:
            stream.seek(_DIRECTORY_POINTER_OFFSET)
            stream.seek(int.from_bytes(stream.read(8), "little"))
            _, allocated, used = _SEGMENT.unpack(stream.read(_SEGMENT.size))
            content = stream.read(max(min(used or allocated, file.size), 0))
        start = _FIRST_ENTRY_OFFSET
        for number in range(int.from_bytes(content[:4], "little")):
            if (entry := _entry_at(content, start)) is None:
                raise SourceError(f"it is damaged: its directory's entry {number} is unreadable")
            self._entries.append(entry)
            start += len(entry)
        self._has_more = content.startswith(_SCHEMA, start)

    def check_some(self, numbers: Iterable[int]) -> None:
        """Compare these tiles, the first and the last. One that is lost fails when it is read."""
        if self._has_more:
            # Its count of entries is too low, or this one is left from a tile that was deleted.
            self.check_all()
        with self._file.open() as stream:
            for number in sorted({0, len(self._entries) - 1, *numbers} if self._entries else ()):
                if copy := self._segment(stream, _offset(self._entries[number])).entry:
                    self._compare(number, copy)

    def check_all(self) -> None:
        """Raise unless each entry is as its tile has it, and no tile lacks an entry."""
        with self._lock, self._file.open() as stream:
            if self.is_sound:
                return
            offsets = list(map(_offset, self._entries))
            listed = set(offsets)
            self._check_unlisted(stream, 0, listed)
            for number in range(self._checked, len(offsets)):
                if cancelled():
                    raise Cancelled
                end, copy = self._segment(stream, offsets[number])
                if copy is None:
                    raise ChunkError(
                        f"it is cut short or damaged: tile {number} is not where its directory says"
                    )
                self._compare(number, copy)
                self._check_unlisted(stream, end, listed)
                self._checked = number + 1
            self.is_sound = True

    def _compare(self, number: int, copy: bytes) -> None:
        if copy == self._entries[number]:
            return
        listed = _fields(self._entries[number])
        own = _fields(copy)
        for name in listed | own:
            if listed.get(name) != own.get(name):
                raise ChunkError(
                    f"it is damaged: the {name} of tile {number} is {listed.get(name, 'absent')} "
                    f"in its directory, but {own.get(name, 'absent')} in the tile"
                )

    def _check_unlisted(self, stream: FileIO, offset: int, listed: set[int]) -> None:
        """Go through the segments from `offset` up to the next tile that has an entry."""
        while offset not in listed and offset < self._file.size:
            end, copy = self._segment(stream, offset)
            # One that was written again elsewhere leaves no gap.
            if copy and _fields(copy) not in map(_fields, self._entries):
                raise ChunkError(f"it is damaged: its directory omits the tile at byte {offset:,}")
            offset = end

    def _segment(self, stream: FileIO, offset: int) -> _Segment:
        """Return the segment at `offset`. If there is none, nothing follows it either."""
        if not 0 <= offset <= self._file.size - _SEGMENT.size:
            return _Segment(self._file.size, None)
        stream.seek(offset)
        name, allocated, _ = _SEGMENT.unpack_from(header := stream.read(_MAX_HEADER_BYTES))
        if allocated < 0 or not name.startswith((b"ZISRAW", b"DELETED")):
            return _Segment(self._file.size, None)
        copy = _entry_at(header, _COPY_OFFSET) if name == _TILE else None
        return _Segment(offset + _SEGMENT.size + allocated, copy)


def _entry_at(content: bytes, start: int) -> bytes | None:
    if start + _ENTRY.size > len(content):
        return None
    schema, _, _, _, dimensions = _ENTRY.unpack_from(content, start)
    end = start + _ENTRY.size + dimensions * _DIMENSION.size
    return content[start:end] if schema == _SCHEMA and end <= len(content) else None


def _offset(entry: bytes) -> int:
    return int(_ENTRY.unpack_from(entry)[2])


def _fields(entry: bytes) -> dict[str, int]:
    """Return what libCZI compares. A sound file's two copies may differ in the rest."""
    _, pixel_type, _, compression, _ = _ENTRY.unpack_from(entry)
    fields = {"pixel type": pixel_type, "compression": compression}
    for name, start, size, stored in _DIMENSION.iter_unpack(entry[_ENTRY.size :]):
        letter = chr(name[0]).upper()
        fields[letter] = start
        if letter in "XY":
            fields |= {f"size in {letter}": size, f"stored size in {letter}": stored}
    return fields


def has_gap(edges: Sequence[int], top: int, left: int, bottom: int, right: int) -> bool:
    """Return whether part of a box is under no tile. `edges` has the same four of each tile."""
    if len(edges) == 4:
        return edges[0] > top or edges[1] > left or edges[2] < bottom or edges[3] < right
    every = np.asarray(edges, np.int64).reshape(-1, 4)
    tops, lefts, bottoms, rights = every.T
    tiles = every[(tops < bottom) & (lefts < right) & (bottoms > top) & (rights > left)].tolist()
    tiles.sort(key=lambda tile: tile[1])
    # A gap's first row is the box's, or lies just under a tile.
    for row in {top, *(tile[2] for tile in tiles if tile[2] < bottom)}:
        reached = left
        for tile_top, tile_left, tile_bottom, tile_right in tiles:
            if tile_top <= row < tile_bottom and tile_left <= reached:
                reached = max(reached, tile_right)
        if reached < right:
            return True
    return False
