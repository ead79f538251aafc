"""The voxels of a TIFF page. tifffile parses and decodes, and only the bytes needed are read."""

from __future__ import annotations

import math
from collections.abc import Sequence
from io import FileIO
from typing import Any

import numpy as np
import tifffile
from numpy.typing import NDArray

from chunkplan._errors import ChunkError, SourceError, describe
from chunkplan._formats.raw import BAND_BYTES, DataFile, RawVoxels
from chunkplan._formats.tiff.appearance import check_colours, coloured
from chunkplan._formats.voxels import Region, Voxels
from chunkplan._graph.source import Allocator
from chunkplan._grid import Index

_JPEG, _END_OF_JPEG = (7, 34892, 33007), b"\xff\xd9"
_UNCOMPRESSED = 1
_DIFFERENCES = 2
# Strips can be one row high, so several make a chunk.
_STRIPS_BYTES = BAND_BYTES // 4


def check_decodable(keyframe: Any) -> None:
    """While the file is open, as the decoder may have tags to load."""
    if not keyframe.dataoffsets:
        raise SourceError("it is cut short or corrupt: a page does not say where its pixels are")
    if keyframe.dtype is None:
        raise SourceError(f"its {keyframe.bitspersample}-bit samples are not supported")
    try:
        tifffile.TIFF.DECOMPRESSORS[keyframe.compression]
    except KeyError as error:
        raise SourceError(f"its compression is not supported: {error.args[0]}") from None
    check_colours(keyframe)
    keyframe.init_decode()


def page_voxels(file: DataFile, page: Any, number: int, offset: int | None = None) -> Voxels:
    """With tifffile's five axes: separate samples, depth, y, x and interleaved samples.

    `offset` places a plane that is laid out like `page`, but has no page of its own.
    """
    keyframe, what = page.keyframe, f"page {number} of {file.path}"
    starts, counts = page.dataoffsets, page.databytecounts
    if offset is None and keyframe.is_final and starts and starts[0]:
        is_whole = len(starts) == 1 or starts[-1] + counts[-1] == starts[0] + keyframe.nbytes
        offset = starts[0] if is_whole else None
    if offset is None:
        return coloured(_Segments(file, page, what), keyframe)
    stored = keyframe.dtype.newbyteorder(keyframe.parent.byteorder)
    raw = RawVoxels(file.open, offset, keyframe.shaped, stored, what, interleaved=True)
    return coloured(raw, keyframe)


class _Segments(Voxels):
    """Tiles or strips, each decoded on its own."""

    def __init__(self, file: DataFile, page: Any, what: str) -> None:
        keyframe = self._keyframe = page.keyframe
        self._file, self._page, self._what = file, page, what
        self.shape, self.dtype, self.fill = keyframe.shaped, keyframe.dtype, keyframe.nodata
        *_, rows, columns, samples = self.shape
        if keyframe.is_tiled:
            self._segment = (
                1,
                keyframe.tiledepth,
                keyframe.tilelength,
                keyframe.tilewidth,
                samples,
            )
            self.chunks = self._segment
        else:
            height = min(keyframe.rowsperstrip, rows)
            count = max(_STRIPS_BYTES // (height * columns * samples * self.dtype.itemsize), 1)
            self._segment = (1, 1, height, columns, samples)
            self.chunks = (1, 1, min(count * height, rows), columns, samples)
        self._counts = [-(-n // side) for n, side in zip(self.shape, self._segment, strict=True)]

    def read(self, regions: Sequence[Region], empty: Allocator = np.empty) -> list[NDArray[Any]]:
        with self._file.open() as file:
            return self.gathered(
                regions, lambda index: self._fetch(file, index), empty, self._segment
            )

    def _fetch(self, file: FileIO, index: Index) -> NDArray[Any] | None:
        page, keyframe, number = self._page, self._keyframe, 0
        for i, count in zip(index, self._counts, strict=True):
            number = number * count + i
        what = f"{'tile' if keyframe.is_tiled else 'strip'} {number} of {self._what}"
        if number >= min(len(page.dataoffsets), len(page.databytecounts)):
            raise ChunkError(f"{what} is not in the page's list")
        offset, size = page.dataoffsets[number], page.databytecounts[number]
        # Some writers give an absent tile the offset of the next.
        if not size and (keyframe.is_tiled or not offset):
            return None
        if not (offset and size):
            raise ChunkError(f"{what} is corrupt: it has no bytes")
        if offset + size > self._file.size:
            raise ChunkError(f"{what} is cut short: the file ends before it does")
        file.seek(offset)
        data = file.read(size)
        try:
            tables = {"jpegtables": page.jpegtables, "jpegheader": keyframe.jpegheader}
            segment: NDArray[Any] = keyframe.decode(data, number, **tables)[0][np.newaxis]
            is_whole = self._is_whole(data, segment, index)
        except Exception as error:  # Each codec has errors of its own.
            raise ChunkError(f"{what} is corrupt: {describe(error)}") from error
        if not is_whole:
            raise ChunkError(f"{what} is corrupt: it holds too few pixels")
        return segment

    def _is_whole(self, data: bytes, segment: NDArray[Any], index: Index) -> bool:
        """libjpeg pads a segment that stops early, and so do newer versions of tifffile."""
        keyframe = self._keyframe
        if keyframe.compression in _JPEG:
            return keyframe.jpegheader is not None or data.rfind(_END_OF_JPEG) >= 0
        is_bytes = keyframe.compression not in tifffile.TIFF.IMAGE_COMPRESSIONS
        if (
            not is_bytes
            or keyframe.bitspersample != 8 * self.dtype.itemsize
            or keyframe.fillorder != 1
        ):
            return True
        # Padding shows as the fill value, or through a predictor as a repeated one.
        *before, last = segment[0, -1, -1, -2:, -1]
        if keyframe.predictor <= _DIFFERENCES and last not in (
            self.fill,
            *before * (keyframe.predictor - 1),
        ):
            return True
        if keyframe.compression != _UNCOMPRESSED:
            full = math.prod(self._segment) * self.dtype.itemsize
            data = tifffile.TIFF.DECOMPRESSORS[keyframe.compression](data, out=full)
        rows = min(segment.shape[2], self.shape[2] - index[2] * self._segment[2])
        return bool(memoryview(data).nbytes >= segment.nbytes // segment.shape[2] * rows)
