"""Read parts of a gzipped file, which can only be decompressed from its start."""

from __future__ import annotations

import zlib
from pathlib import Path
from typing import Any, NamedTuple

from chunkplan._errors import Cancelled, ChunkError, SourceError
from chunkplan._formats.raw import DataFile
from chunkplan._graph.cancel import cancelled

_GZIP = 16 + zlib.MAX_WBITS
_START_BYTES = 1024
_INPUT_BYTES = 2**17
_OUTPUT_BYTES = 2**19
# A checkpoint takes about 40 KiB.
_MAX_CHECKPOINTS = 512
_MIN_SPACING_BYTES = 2**21


def start_of(path: Path) -> tuple[bytes, bool]:
    """A file's first bytes, decompressed if need be, and whether they were."""
    with path.open("rb") as stream:
        start = stream.read(_START_BYTES)
        if not start.startswith(b"\x1f\x8b\x08"):
            return start, False
        try:
            content = start + stream.read(_INPUT_BYTES)
            return zlib.decompressobj(_GZIP).decompress(content, _START_BYTES), True
        except zlib.error as error:
            raise SourceError(f"it is gzipped, and damaged: {error}") from None


class _Checkpoint(NamedTuple):
    position: int
    file_position: int
    decoder: Any
    """Only its copies are used."""


class Gzipped:
    """Remembers the decoder's state along the way, so that a later read starts near its goal."""

    def __init__(self, file: DataFile, size: int) -> None:
        self._file = file
        self._size = size
        self._spacing = max(size // _MAX_CHECKPOINTS, _MIN_SPACING_BYTES)
        self._latest = _Checkpoint(0, 0, zlib.decompressobj(_GZIP))
        self._checkpoints = {0: self._latest}

    def read_into(self, offset: int, buffer: memoryview) -> None:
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
                try:
                    part = decoder.decompress(
                        content, min(wanted, _OUTPUT_BYTES) if wanted > 0 else _OUTPUT_BYTES
                    )
                except zlib.error as error:
                    raise ChunkError(f"it is damaged: {error}") from None
                if not content and not part:
                    raise ChunkError("it is cut short: the file ends before the image does")
                if offset <= position < stop:
                    buffer[position - offset : position - offset + len(part)] = part
                position += len(part)
                left = decoder.unused_data if decoder.eof else decoder.unconsumed_tail
                file_position += len(content) - len(left)
                if (number := position // self._spacing) not in self._checkpoints:
                    self._checkpoints[number] = _Checkpoint(position, file_position, decoder.copy())
        self._latest = _Checkpoint(position, file_position, decoder)
