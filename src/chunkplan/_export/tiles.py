"""The compressed tiles of an OME-TIFF export: in shards while it runs, and then in the file.

A shard's file has `_MAGIC`, an `_ENTRY` for each of its tiles in C order, and then the tiles.
"""

from __future__ import annotations

import contextlib
import functools
import math
import operator
import threading
import uuid
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any, TypeAlias

import numpy as np
from numpy.typing import NDArray

from chunkplan._errors import ExportError, describe
from chunkplan._export.layout import Layout, Level
from chunkplan._graph.versions import checksum
from chunkplan._grid import ArrayInfo, Box, ChunkGrid, Index
from chunkplan._grid.box import intersect, points, slices_within, whole

TileReader: TypeAlias = Callable[[Index], bytes]

TILE_STEP = 16
"""TIFF wants a tile's sides to be multiples of this."""
_MAGIC = b"chunkplan tiles 1\n"
_ENTRY = np.dtype([("size", "<u4"), ("crc", "<u4")])
# OME has no float16, and QuPath does not read int8.
_WIDER = {"float16": "float32", "int8": "int16"}
# macOS allows a process 256.
_MAX_OPEN_FILES = 32


def shard_file(folder: Path, number: int, shard: Index) -> Path:
    return folder.joinpath(str(number), *map(str, shard))


def along(values: tuple[Any, ...], axes: tuple[str, ...], letters: str, absent: Any = 1) -> Any:
    return tuple(values[axes.index(each)] if each in axes else absent for each in letters)


class Codec:
    """Between a chunk of a level and a TIFF tile. A chunk's channels are the samples of RGB.

    Every reader has Deflate, and its stream ends in a checksum.
    """

    def __init__(self, info: ArrayInfo) -> None:
        rows, columns, self.samples = along(info.chunks, info.axes, "yxc")
        self.tile = tuple(-(-side // TILE_STEP) * TILE_STEP for side in (rows, columns))
        self.dtype = np.dtype(_WIDER.get(info.dtype.name, info.dtype.name)).newbyteorder("<")
        # Differences help intensities. Bio-Formats has no predictor for floats.
        self.has_predictor = info.kind == "image" and info.dtype.kind in "iu"
        self._axes = info.axes
        self._order = [info.axes.index(each) for each in "tzyxc" if each in info.axes]
        self._shape = (*self.tile, self.samples)

    @functools.cached_property
    def _blank(self) -> bytes:
        return _deflated(np.zeros(self._shape, self.dtype))

    def encode(self, chunk: NDArray[Any]) -> bytes:
        rows, columns, _ = shape = along(chunk.shape, self._axes, "yxc")
        tile = np.zeros(self._shape, self.dtype)
        tile[:rows, :columns] = chunk.transpose(self._order).reshape(shape)
        if not tile.view(np.uint8).max():
            return self._blank
        if not self.has_predictor:
            return _deflated(tile)
        # As one long row, which is faster, and then the first column is put right.
        differences = np.empty_like(tile)
        row = tile.reshape(-1)
        step = self.samples
        np.subtract(row[step:], row[:-step], out=differences.reshape(-1)[step:])
        differences[:, 0] = tile[:, 0]
        return _deflated(differences)

    def decode(self, content: bytes, shape: tuple[int, ...]) -> NDArray[Any]:
        import imagecodecs

        size_bytes = math.prod(self._shape) * self.dtype.itemsize
        tile = np.frombuffer(imagecodecs.deflate_decode(content, out=size_bytes), self.dtype)
        tile = tile.reshape(self._shape)
        if self.has_predictor:
            tile = imagecodecs.delta_decode(tile, axis=1)
        rows, columns = along(shape, self._axes, "yx")
        chunk = tile[:rows, :columns].reshape([shape[axis] for axis in self._order])
        return chunk.transpose(np.argsort(self._order))


def _deflated(tile: NDArray[Any]) -> bytes:
    """ISA-L is three to five times as fast as libdeflate or zlib, for about the same size."""
    from isal import isal_zlib

    return isal_zlib.compress(tile.data, 1)


class Tiles:
    """What `Arrays` is for zarr. `place` is a folder of shards, or the finished file."""

    def __init__(self, place: Path | None, layout: Layout, threads: int) -> None:
        self._place = place
        self._levels = layout.levels
        self._codecs = [Codec(level.info) for level in layout.levels]
        self._cores = threading.Semaphore(threads)
        self._unwritten_bytes = 0
        self._page_offsets: list[int] = []

    def write(self, level: int, box: Box, voxels: NDArray[Any]) -> None:
        """Of a whole shard. It is not synced: its checksums are checked before it is used."""
        grid = _chunk_grid(self._levels[level])
        with self._cores:
            tiles = [
                self._codecs[level].encode(voxels[slices_within(intersect(chunk, box), box)])
                for chunk in map(grid.box, points(grid.covering(box)))
            ]
        if self._place is None:
            self._unwritten_bytes += sum(map(len, tiles))
            return
        entries = np.array([(len(tile), checksum(tile)) for tile in tiles], _ENTRY)
        file = shard_file(self._place, level, self._levels[level].grid.covering(box).start)
        # Never the workspace itself, which a worker that outlives its export would bring back.
        for folder in reversed(file.relative_to(self._place).parents[:-1]):
            (self._place / folder).mkdir(exist_ok=True)
        temporary = file.with_name(f".{uuid.uuid4().hex}.tmp")
        try:
            with temporary.open("xb", buffering=2**20) as stream:
                stream.writelines([_MAGIC, entries.tobytes(), *tiles])
            temporary.replace(file)
        finally:
            temporary.unlink(missing_ok=True)

    def bytes_in_memory(self, level: int) -> int:
        return self._unwritten_bytes

    def is_readable(self, levels: range, shard: Index) -> bool:
        try:
            for number in levels:
                self.read(number, self._levels[number].grid.box(shard))
        except ExportError:
            return False
        return True

    def read(self, level: int, box: Box) -> NDArray[Any]:
        assert self._place is not None
        grid = _chunk_grid(self._levels[level])
        voxels = np.empty(box.shape, self._levels[level].info.dtype)
        try:
            reader = self._from_file if self._place.is_file() else self.from_shards
            with reader(level) as tile_at:
                for index in points(grid.covering(box)):
                    chunk = grid.box(index)
                    part = intersect(chunk, box)
                    decoded = self._codecs[level].decode(tile_at(index), chunk.shape)
                    voxels[slices_within(part, box)] = decoded[slices_within(part, chunk)]
        except ExportError:
            raise
        except Exception as error:  # tifffile and the codec have errors of their own.
            raise ExportError(f"cannot read back the export: {describe(error)}") from error
        return voxels

    @contextlib.contextmanager
    def from_shards(self, number: int) -> Iterator[TileReader]:
        """Tiles as they are stored, by their chunk's index, in any order."""
        assert self._place is not None
        folder = self._place
        level = self._levels[number]
        per_shard = tuple(map(operator.floordiv, level.shards, level.info.chunks))
        shards: dict[Index, _Shard] = {}

        def close_all() -> None:
            while shards:
                shards.popitem()[1].close()

        def tile_at(index: Index) -> bytes:
            key = tuple(map(operator.floordiv, index, per_shard))
            if key not in shards:
                if len(shards) == _MAX_OPEN_FILES:
                    close_all()
                span = _chunk_grid(level).covering(level.grid.box(key))
                shards[key] = _Shard(shard_file(folder, number, key), span)
            return shards[key].tile(index)

        try:
            yield tile_at
        finally:
            close_all()

    @contextlib.contextmanager
    def _from_file(self, number: int) -> Iterator[TileReader]:
        import tifffile

        level = self._levels[number]
        axes = level.info.axes
        span = _chunk_grid(level).covering(whole(level.info.shape))
        planes = along(span.shape, axes, "tcz")
        (columns,) = along(span.shape, axes, "x")
        with tifffile.TiffFile(self._place, is_ome=False) as tif:
            handle = tif.filehandle
            self._page_offsets = self._page_offsets or [page.offset for page in tif.pages]

            @functools.lru_cache(1)
            def page_at(plane: Index) -> Any:
                handle.seek(self._page_offsets[np.ravel_multi_index(plane, planes)])
                page = tifffile.TiffPage(tif, 0)
                if number:
                    handle.seek(page.subifds[number - 1])
                    page = tifffile.TiffPage(tif, 0)
                if (page.imagelength, page.imagewidth) != along(level.info.shape, axes, "yx"):
                    raise ValueError("a page has another shape")
                return page

            def tile_at(index: Index) -> bytes:
                page = page_at(along(index, axes, "tcz", 0))
                row, column = along(index, axes, "yx", 0)
                handle.seek(page.dataoffsets[row * columns + column])
                return bytes(handle.read(page.databytecounts[row * columns + column]))

            yield tile_at


def _chunk_grid(level: Level) -> ChunkGrid:
    return ChunkGrid(level.info.shape, level.info.chunks)


class _Shard:
    def __init__(self, file: Path, span: Box) -> None:
        self._file = file
        self._span = span
        self._stream = file.open("rb", buffering=0)
        size_bytes = len(_MAGIC) + span.size * _ENTRY.itemsize
        head = self._stream.read(size_bytes)
        if len(head) != size_bytes or not head.startswith(_MAGIC):
            self.close()
            raise ExportError(f"the shard {file} is damaged")
        self._entries = np.frombuffer(head, _ENTRY, offset=len(_MAGIC)).reshape(span.shape)
        ends = size_bytes + self._entries["size"].cumsum(dtype=np.int64)
        self._ends = ends.reshape(span.shape)

    def tile(self, index: Index) -> bytes:
        at = tuple(map(operator.sub, index, self._span.start))
        size_bytes, crc = self._entries.item(at)
        self._stream.seek(self._ends.item(at) - size_bytes)
        content = self._stream.read(size_bytes)
        if not content or checksum(content) != crc:
            raise ExportError(f"the shard {self._file} is damaged")
        return content

    def close(self) -> None:
        self._stream.close()
