"""Write an export as OME-TIFF: compressed tiles in shards, which are at last copied into one file.

A shard's file has `_MAGIC`, an `_ENTRY` for each of its tiles in C order, and then the tiles.
"""

from __future__ import annotations

import functools
import itertools
import math
import numbers
import operator
import os
import re
import threading
import uuid
from collections.abc import Callable, Generator, Iterator, Sequence
from contextlib import ExitStack, closing, contextmanager
from dataclasses import replace
from pathlib import Path
from typing import IO, Any, TypeAlias
from xml.etree.ElementTree import Element, SubElement, tostring

import numpy as np
from numpy.typing import NDArray

from chunkplan._errors import ExportError, InputError, describe
from chunkplan._export.layout import Layout, Metadata, Writer, rounded_up
from chunkplan._export.ome_zarr import ome_unit
from chunkplan._export.options import Options
from chunkplan._formats.metadata import RGB
from chunkplan._formats.recorded import tag_for
from chunkplan._graph.geometry import checked_sides
from chunkplan._graph.source import Channel, Source, checksum
from chunkplan._grid import ArrayInfo, Box, Index, Shape
from chunkplan._grid.box import whole
from chunkplan._grid.info import length_ratio, short_unit
from chunkplan._pipeline.display import is_colour, is_rgb
from chunkplan._secrets import redacted

_TileReader: TypeAlias = Callable[[Index], bytes]

# TIFF wants a tile's sides to be multiples of this.
_TILE_STEP = 16
# A shard of 32 MiB then holds whole tiles of level 1 for 64 planes.
_TILE_SIDE = 256
_MAX_TILE_SIDE = 4096
# OME's sizes are Java's integers.
_MAX_SIZE = 2**31 - 1
_MAGIC = b"chunkplan tiles 1\n"
_ENTRY = np.dtype([("size", "<u4"), ("crc", "<u4")])
# OME has no float16, and QuPath does not read int8.
_WIDER = {"float16": "float32", "int8": "int16"}
# macOS allows a process 256.
_MAX_OPEN_FILES = 32
_SCHEMA = "http://www.openmicroscopy.org/Schemas/OME/2016-06"
_PIXEL_TYPES = {"float32": "float", "float64": "double"}
_TIME_UNITS = {
    "millisecond": "ms",
    "second": "s",
    "minute": "min",
    "hour": "h",
    "day": "d",
    "picosecond": "ps",
    "nanosecond": "ns",
    "microsecond": "µs",
}
_NOT_XML = re.compile("[\x00-\x1f\ud800-\udfff\ufffe\uffff]")


class OmeTiffWriter(Writer):
    """Writes a file for each shard. It is not synced: its checksums are checked before each use."""

    def __init__(self, place: Path | None, layout: Layout, threads: int, writes: bool) -> None:
        super().__init__(place, layout, threads, writes)
        self._codecs = [_TileCodec(level.info) for level in layout.levels]
        finest = layout.levels[0].info
        self._planes = (
            math.prod(_along(finest.shape, finest.axes, "tcz")) // self._codecs[0].samples
        )
        self._cores = threading.Semaphore(threads)
        self._only_measures = place is None
        self._measured_bytes = 0
        self._page_offsets: list[int] = []

    def write(self, number: int, box: Box, voxels: NDArray[Any]) -> None:
        level = self.layout.levels[number]
        encode = self._codecs[number].encode
        with self._cores:
            tiles = [encode(voxels[place]) for _, _, place in level.chunk_grid.pieces(box, box)]
        if self._only_measures:
            self._measured_bytes += sum(map(len, tiles))
            return
        entries = np.array([(len(tile), checksum(tile)) for tile in tiles], _ENTRY)
        (file,) = self.files_of(number, level.shard_grid.covering(box).start)
        # Never the workspace itself, which a worker that outlives its export would bring back.
        for folder in reversed(file.relative_to(self.place).parents[:-1]):
            (self.place / folder).mkdir(exist_ok=True)
        temporary = file.with_name(f".{uuid.uuid4().hex}.tmp")
        try:
            with temporary.open("xb", buffering=2**20) as stream:
                stream.writelines([_MAGIC, entries.tobytes(), *tiles])
            temporary.replace(file)
        finally:
            temporary.unlink(missing_ok=True)

    def read(self, number: int, box: Box) -> NDArray[Any]:
        level = self.layout.levels[number]
        grid = level.chunk_grid
        voxels = np.empty(box.shape, level.info.dtype)
        try:
            tiles = self._tiles_in_file if self.place.is_file() else self._tiles_in_shards
            with tiles(number) as tile_at:
                for index, part, place in grid.pieces(box, box):
                    chunk = self._codecs[number].decode(tile_at(index), grid.box(index).shape)
                    voxels[place] = chunk[part]
        except ExportError:
            raise
        except Exception as error:  # tifffile and the codec have errors of their own.
            raise ExportError(f"cannot read back the export: {describe(error)}") from error
        return voxels

    def files_of(self, number: int, shard: Index) -> list[Path]:
        return [self.place.joinpath(str(number), *map(str, shard))]

    def measured_bytes(self) -> int:
        return self._measured_bytes

    def finish(self, metadata: Metadata, on_copied: Callable[[float], None]) -> Path:
        """Copy the tiles as they are into one file, which is synced, or deleted on an error."""
        import tifffile

        file = self.place / "assembled"
        try:
            with file.open("wb", buffering=2**20) as stream:
                with tifffile.TiffWriter(stream, bigtiff=True, byteorder="<", ome=False) as tif:
                    for number in range(len(self.layout.levels)):
                        with closing(self._tiles_in_page_order(number, on_copied)) as tiles:
                            tif.write(tiles, **self._page_settings(number, metadata))
                stream.flush()
                os.fsync(stream.fileno())
        except BaseException:
            file.unlink(missing_ok=True)
            raise
        return file

    def is_finished(self) -> bool:
        """Return whether the file still has its last tile, which is at its very end."""
        import tifffile

        count = len(self.layout.levels)
        try:
            with tifffile.TiffFile(self.place, is_ome=False) as tif:
                page: Any = tif.pages[self._planes - 1]
                page = page.pages[count - 2] if count > 1 else page
                return bool(page.dataoffsets[-1] + page.databytecounts[-1] <= tif.filehandle.size)
        except Exception:  # tifffile has many for a damaged file.
            return False

    def _page_settings(self, number: int, metadata: Metadata) -> dict[str, Any]:
        """Return tifffile's arguments for the pages of a level."""
        info = self.layout.levels[number].info
        codec = self._codecs[number]
        has_colour = codec.samples > 1
        settings = {
            "shape": (self._planes, *_along(info.shape, info.axes, "yxc" if has_colour else "yx")),
            "dtype": codec.dtype,
            "photometric": "rgb" if has_colour else "minisblack",
            "planarconfig": "contig" if has_colour else None,
            "tile": codec.tile,
            "compression": "adobe_deflate",
            "predictor": codec.has_predictor,
            "metadata": None,
        }
        if number:
            return settings | {"subfiletype": 1, "software": False}
        description = _ome_xml(info, metadata.name, metadata.channels)
        return settings | {
            "description": description,
            "extratags": [tag_for(description, info, metadata.record)],
            "subifds": len(self.layout.levels) - 1,
            "software": "napari-chunkplan",
        }

    def _tiles_in_page_order(
        self, number: int, on_copied: Callable[[float], None]
    ) -> Generator[bytes]:
        level = self.layout.levels[number]
        axes = level.info.axes
        counts = level.chunk_grid.covering(whole(level.info.shape)).shape
        *row_counts, columns = _along(counts, axes, "tczyx")
        places = ["tczyx".index(letter) for letter in axes]
        with self._tiles_in_shards(number) as tile_at:
            for row in itertools.product(*map(range, row_counts)):
                on_copied(level.nbytes / math.prod(row_counts))
                for column in range(columns):
                    yield tile_at(tuple(map((*row, column).__getitem__, places)))

    @contextmanager
    def _tiles_in_shards(self, number: int) -> Iterator[_TileReader]:
        """Give the compressed tiles of a level, by their chunk's index and in any order."""
        level = self.layout.levels[number]
        per_shard = tuple(map(operator.floordiv, level.shards, level.info.chunks))
        shards: dict[Index, _ShardFile] = {}

        def tile_at(index: Index) -> bytes:
            key = tuple(map(operator.floordiv, index, per_shard))
            if key not in shards:
                if len(shards) == _MAX_OPEN_FILES:
                    shards.clear()
                    open_files.close()
                (file,) = self.files_of(number, key)
                span = level.chunk_grid.covering(level.shard_grid.box(key))
                shards[key] = _ShardFile(open_files.enter_context(file.open("rb", 0)), span)
            return shards[key].tile(index)

        with ExitStack() as open_files:
            yield tile_at

    @contextmanager
    def _tiles_in_file(self, number: int) -> Iterator[_TileReader]:
        import tifffile

        level = self.layout.levels[number]
        axes = level.info.axes
        span = level.chunk_grid.covering(whole(level.info.shape))
        *planes, columns = _along(span.shape, axes, "tczx")
        with tifffile.TiffFile(self.place, is_ome=False) as tif:
            handle = tif.filehandle
            self._page_offsets = self._page_offsets or [page.offset for page in tif.pages]

            @functools.lru_cache(1)
            def page_at(plane: Index) -> Any:
                handle.seek(self._page_offsets[np.ravel_multi_index(plane, planes)])
                page = tifffile.TiffPage(tif, 0)
                if number:
                    handle.seek(page.subifds[number - 1])
                    page = tifffile.TiffPage(tif, 0)
                if (page.imagelength, page.imagewidth) != _along(level.info.shape, axes, "yx"):
                    raise ValueError("a page has another shape")
                return page

            def tile_at(index: Index) -> bytes:
                page = page_at(_along(index, axes, "tcz", 0))
                row, column = _along(index, axes, "yx", 0)
                handle.seek(page.dataoffsets[row * columns + column])
                return bytes(handle.read(page.databytecounts[row * columns + column]))

            yield tile_at


class _ShardFile:
    """Reads tiles from a shard's open file, and checks each one's checksum."""

    def __init__(self, stream: IO[bytes], span: Box) -> None:
        self._stream = stream
        self._span = span
        size_bytes = len(_MAGIC) + span.size * _ENTRY.itemsize
        head = stream.read(size_bytes)
        if len(head) != size_bytes or not head.startswith(_MAGIC):
            raise ExportError(f"the shard {stream.name} is damaged")
        self._entries = np.frombuffer(head, _ENTRY, offset=len(_MAGIC)).reshape(span.shape)
        ends = size_bytes + self._entries["size"].cumsum(dtype=np.int64)
        self._ends = ends.reshape(span.shape)

    def tile(self, index: Index) -> bytes:
        at = tuple(map(operator.sub, index, self._span.start))
        size_bytes, crc = self._entries.item(at)
        self._stream.seek(self._ends.item(at) - size_bytes)
        content = self._stream.read(size_bytes)
        if not content or checksum(content) != crc:
            raise ExportError(f"the shard {self._stream.name} is damaged")
        return content


class _TileCodec:
    """Turns a chunk into a TIFF tile and back. A chunk's channels are the samples of RGB.

    Every reader has Deflate, and its stream ends in a checksum.
    """

    def __init__(self, info: ArrayInfo) -> None:
        self.tile = tile_shape(info)
        (self.samples,) = _along(info.chunks, info.axes, "c")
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
        rows, columns, _ = shape = _along(chunk.shape, self._axes, "yxc")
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
        rows, columns = _along(shape, self._axes, "yx")
        chunk = tile[:rows, :columns].reshape([shape[axis] for axis in self._order])
        return chunk.transpose(np.argsort(self._order))


def _deflated(tile: NDArray[Any]) -> bytes:
    """Compress with ISA-L, which is three to five times as fast as libdeflate or zlib."""
    from isal import isal_zlib

    return isal_zlib.compress(tile.data, 1)


def tile_shape(info: ArrayInfo) -> Shape:
    """Return the rows and columns of the tiles that hold a level's chunks."""
    return tuple(rounded_up(side, _TILE_STEP) for side in _along(info.chunks, info.axes, "yx"))


def with_tiles(
    options: Options, info: ArrayInfo, channels: Sequence[Channel], source: Source
) -> Options:
    """Return the options with chunks that are TIFF's tiles. Refuse what OME-TIFF cannot hold."""
    if info.dtype.kind == "c" or info.dtype.name in ("int64", "uint64"):
        raise InputError(
            f"Fiji and QuPath read no OME-TIFF of {info.dtype}; end the pipeline with a Cast to a "
            "dtype that holds its values, such as uint32 or float64, or export it as .ome.zarr"
        )
    if max(math.prod(_along(info.shape, info.axes, "tcz")), *info.shape) > _MAX_SIZE:
        raise InputError(
            f"an OME-TIFF has at most {_MAX_SIZE:,} planes, rows or columns; export a box, or as "
            ".ome.zarr"
        )
    samples = _samples(info, channels, source)
    given = _TILE_SIDE if options.chunks is None else options.chunks
    sides = checked_sides(given, info.axes, "chunks")
    if isinstance(given, numbers.Integral):
        sides = _with(sides, info.axes, z=1)
    is_plane = _along(sides, info.axes, "tzc") in ((1, 1, 1), (1, 1, samples))
    tile = _along(sides, info.axes, "yx", _TILE_STEP)
    if not is_plane or any(side % _TILE_STEP or side > _MAX_TILE_SIDE for side in tile):
        raise InputError(
            f"the chunks of a TIFF are its tiles: one plane, with sides that are multiples of "
            f"{_TILE_STEP} up to {_MAX_TILE_SIDE}, unlike {given}"
        )
    shards = options.shards
    if shards is not None and samples > 1:
        shards = _with(checked_sides(shards, info.axes, "shards"), info.axes, c=samples)
    return replace(options, chunks=_with(sides, info.axes, c=samples), shards=shards)


def _samples(info: ArrayInfo, channels: Sequence[Channel], source: Source) -> int:
    """Return a pixel's samples: 3 or 4 for RGB. Dyes or classes have names, or are not bytes."""
    (count,) = _along(info.shape, info.axes, "c")
    if count not in (3, 4) or info.kind != "image" or info.dtype.name not in ("uint8", "uint16"):
        return 1
    if channels:
        has_colour = [each.name for each in channels] == [each.name for each in RGB[:count]]
    else:
        are_classes = is_rgb(source.info()) and not is_colour(source)
        has_colour = info.dtype.name == "uint8" and is_rgb(info) and not are_classes
    return int(count) if has_colour else 1


def _ome_xml(info: ArrayInfo, name: str, channels: Sequence[Channel]) -> bytes:
    codec = _TileCodec(info)
    sizes = dict(zip("TCZYX", _along(info.shape, info.axes, "tczyx"), strict=True))
    root = Element("OME", xmlns=_SCHEMA, Creator="napari-chunkplan")
    name = _NOT_XML.sub("", redacted(name, is_address=True))
    pixels = SubElement(
        SubElement(root, "Image", ID="Image:0", Name=name),
        "Pixels",
        {f"Size{letter}": str(size) for letter, size in sizes.items()},
        ID="Pixels:0",
        DimensionOrder="XYZCT",
        Type=_PIXEL_TYPES.get(codec.dtype.name, codec.dtype.name),
        Interleaved=str(codec.samples > 1).lower(),
        BigEndian="false",
    )
    count = sizes["C"] // codec.samples
    for number, channel in enumerate(channels if len(channels) == count else [Channel()] * count):
        element = SubElement(pixels, "Channel", ID=f"Channel:0:{number}")
        element.set("SamplesPerPixel", str(codec.samples))
        if channel.name:
            element.set("Name", _NOT_XML.sub("", channel.name))
        # In black, a channel could not be seen.
        if channel.color and channel.color != "#000000":
            rgba = bytes.fromhex(f"{channel.color[1:]}ff")
            element.set("Color", str(int.from_bytes(rgba, "big", signed=True)))
    SubElement(pixels, "TiffData", IFD="0", PlaneCount=str(sizes["T"] * count * sizes["Z"]))
    # Without a unit, a size would be taken for micrometres, or for seconds.
    position = {}
    for axis, size, offset, unit in zip(
        map(str.upper, info.axes), info.voxel_size, info.offset, info.units, strict=True
    ):
        spelt, ratio = ome_unit(axis.lower(), unit)
        if spelt in _TIME_UNITS:
            pixels.set("TimeIncrement", f"{size * ratio:.15g}")
            pixels.set("TimeIncrementUnit", _TIME_UNITS[spelt])
        elif short_unit(spelt):
            ratio *= length_ratio(spelt, "um")
            pixels.set(f"PhysicalSize{axis}", f"{size * ratio:.15g}")
            pixels.set(f"PhysicalSize{axis}Unit", "µm")
            if offset:
                position[f"Position{axis}"] = f"{offset * ratio:.15g}"
                position[f"Position{axis}Unit"] = "µm"
    if position:
        SubElement(pixels, "Plane", position, TheT="0", TheC="0", TheZ="0")
    # Not ASCII: Bio-Formats breaks a reference such as &#181;, and then sees a plain TIFF.
    return f'<?xml version="1.0" encoding="UTF-8"?>{tostring(root, "unicode")}'.encode()


def _along(values: tuple[Any, ...], axes: tuple[str, ...], letters: str, absent: Any = 1) -> Any:
    """Pick the values of some axes, with `absent` for those that the array lacks."""
    return tuple(values[axes.index(each)] if each in axes else absent for each in letters)


def _with(sides: Shape, axes: tuple[str, ...], **changes: int) -> Shape:
    return tuple(map(changes.get, axes, sides))
