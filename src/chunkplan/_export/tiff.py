"""An export as OME-TIFF: its tiles, its OME-XML, and the file that is made of its shards."""

from __future__ import annotations

import contextlib
import fnmatch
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
from dataclasses import replace
from pathlib import Path
from typing import Any, TypeAlias
from xml.etree.ElementTree import Element, SubElement, tostring

import numpy as np
from numpy.typing import NDArray

from chunkplan._errors import ExportError, InputError, describe
from chunkplan._export.layout import Layout, Level
from chunkplan._export.options import Options, spec_unit
from chunkplan._formats.metadata import RGB
from chunkplan._formats.place import local_path
from chunkplan._formats.tiff.exported import tag_for
from chunkplan._graph.kernel_op import length_ratio, short_unit
from chunkplan._graph.limits import checked_sides
from chunkplan._graph.node import SourceNode
from chunkplan._graph.source import Channel, Selection, Source, checksum
from chunkplan._grid import ArrayInfo, Box, ChunkGrid, Index, Shape
from chunkplan._grid.box import intersect, points, slices_within, whole
from chunkplan._pipeline.display import is_colour, is_rgb
from chunkplan._pipeline.pipeline import Pipeline
from chunkplan._secrets import redacted

# --- The compressed tiles of an OME-TIFF export: in shards while it runs, and then in the file.
#
# A shard's file has `_MAGIC`, an `_ENTRY` for each of its tiles in C order, and then the tiles.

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


# --- An export as OME-TIFF: its tiles' shape, its OME-XML, and the file that is made of its shards.

# A shard of 32 MiB then holds whole tiles of level 1 for 64 planes.
_TILE_SIDE = 256
_MAX_TILE_SIDE = 4096
# OME's sizes are Java's integers.
_MAX_SIZE = 2**31 - 1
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


def check_is_no_plane(file: Path, pipeline: Pipeline) -> None:
    """In a folder of planes, or under a glob, it would be part of the source from then on."""
    for node in pipeline.node.upstream:
        origin = node.source.origin if isinstance(node, SourceNode) else None
        while origin is not None and isinstance(origin.target, Selection):
            origin = origin.target.source.origin
        if origin and isinstance(origin.target, str) and (path := local_path(origin.target)):
            folder, pattern = (path, "*") if path.is_dir() else (path.parent, path.name)
            is_named = fnmatch.fnmatch(file.name, pattern.replace("#", "[0-9]*"))
            if is_named and not path.is_file() and folder.resolve() == file.parent:
                raise ExportError(
                    f"{file} would become one of the planes of {path}, an input of this pipeline; "
                    "export to another folder"
                )


def with_tiles(
    options: Options, info: ArrayInfo, channels: Sequence[Channel], source: Source
) -> Options:
    """With the chunks that are TIFF's tiles. It refuses what OME-TIFF cannot hold."""
    if info.dtype.kind == "c" or info.dtype.name in ("int64", "uint64"):
        raise InputError(
            f"Fiji and QuPath read no OME-TIFF of {info.dtype}; end the pipeline with a Cast to a "
            "dtype that holds its values, such as uint32 or float64, or export it as .ome.zarr"
        )
    if max(math.prod(along(info.shape, info.axes, "tcz")), *info.shape) > _MAX_SIZE:
        raise InputError(
            f"an OME-TIFF has at most {_MAX_SIZE:,} planes, rows or columns; export a box, or as "
            ".ome.zarr"
        )
    samples = _samples(info, channels, source)
    given = _TILE_SIDE if options.chunks is None else options.chunks
    sides = checked_sides(given, info.axes, "chunks")
    if isinstance(given, numbers.Integral):
        sides = _with(sides, info.axes, z=1)
    is_plane = along(sides, info.axes, "tzc") in ((1, 1, 1), (1, 1, samples))
    tile = along(sides, info.axes, "yx", TILE_STEP)
    if not is_plane or any(side % TILE_STEP or side > _MAX_TILE_SIDE for side in tile):
        raise InputError(
            f"the chunks of a TIFF are its tiles: one plane, with sides that are multiples of "
            f"{TILE_STEP} up to {_MAX_TILE_SIDE}, unlike {given}"
        )
    shards = options.shards
    if shards is not None and samples > 1:
        shards = _with(checked_sides(shards, info.axes, "shards"), info.axes, c=samples)
    return replace(options, chunks=_with(sides, info.axes, c=samples), shards=shards)


def _with(sides: Shape, axes: tuple[str, ...], **changes: int) -> Shape:
    return tuple(map(changes.get, axes, sides))


def _samples(info: ArrayInfo, channels: Sequence[Channel], source: Source) -> int:
    """Of a pixel: 3 or 4 for RGB. Three dyes or classes have names, or are not bytes."""
    (count,) = along(info.shape, info.axes, "c")
    if count not in (3, 4) or info.kind != "image" or info.dtype.name not in ("uint8", "uint16"):
        return 1
    if channels:
        has_colour = [each.name for each in channels] == [each.name for each in RGB[:count]]
    else:
        are_classes = is_rgb(source.info()) and not is_colour(source)
        has_colour = info.dtype.name == "uint8" and is_rgb(info) and not are_classes
    return int(count) if has_colour else 1


def assemble(
    file: Path,
    folder: Path,
    layout: Layout,
    name: str,
    channels: Sequence[Channel],
    record: dict[str, Any],
    on_copied: Callable[[float], None],
) -> None:
    """Copy the tiles in `folder` as they are. `on_copied` gets their voxels' bytes, and may raise.

    The file is on the disk when this returns, and is deleted if it raises.
    """
    import tifffile

    finest = layout.levels[0].info
    description = _ome_xml(finest, name, channels)
    first_page = {
        "description": description,
        "extratags": [tag_for(description, finest, record)],
        "subifds": len(layout.levels) - 1,
        "software": "napari-chunkplan",
    }
    coarser_page = {"subfiletype": 1, "software": False}
    try:
        with file.open("wb", buffering=2**20) as stream:
            with tifffile.TiffWriter(stream, bigtiff=True, byteorder="<", ome=False) as tif:
                for number, level in enumerate(layout.levels):
                    codec = Codec(level.info)
                    has_colour = codec.samples > 1
                    planes = math.prod(along(finest.shape, finest.axes, "tcz")) // codec.samples
                    plane = along(level.info.shape, finest.axes, "yxc" if has_colour else "yx")
                    tiles = _in_page_order(folder, layout, number, on_copied)
                    with contextlib.closing(tiles):
                        tif.write(
                            tiles,
                            shape=(planes, *plane),
                            dtype=codec.dtype,
                            photometric="rgb" if has_colour else "minisblack",
                            planarconfig="contig" if has_colour else None,
                            tile=codec.tile,
                            compression="adobe_deflate",
                            predictor=codec.has_predictor,
                            metadata=None,
                            **(coarser_page if number else first_page),
                        )
            stream.flush()
            os.fsync(stream.fileno())
    except BaseException:
        file.unlink(missing_ok=True)
        raise


def _in_page_order(
    folder: Path, layout: Layout, number: int, on_copied: Callable[[float], None]
) -> Generator[bytes]:
    level = layout.levels[number]
    axes = level.info.axes
    counts = tuple(
        -(-side // chunk) for side, chunk in zip(level.info.shape, level.info.chunks, strict=True)
    )
    *row_counts, columns = along(counts, axes, "tczyx")
    places = ["tczyx".index(letter) for letter in axes]
    with Tiles(folder, layout, 1).from_shards(number) as tile_at:
        for row in itertools.product(*map(range, row_counts)):
            on_copied(level.nbytes / math.prod(row_counts))
            for column in range(columns):
                yield tile_at(tuple(map((*row, column).__getitem__, places)))


def has_all_pages(file: Path, layout: Layout) -> bool:
    """Whether it still has its last tile, which is at its very end."""
    import tifffile

    finest = layout.levels[0].info
    planes = math.prod(along(finest.shape, finest.axes, "tcz")) // Codec(finest).samples
    try:
        with tifffile.TiffFile(file, is_ome=False) as tif:
            page: Any = tif.pages[planes - 1]
            page = page.pages[len(layout.levels) - 2] if len(layout.levels) > 1 else page
            return bool(page.dataoffsets[-1] + page.databytecounts[-1] <= tif.filehandle.size)
    except Exception:  # tifffile has many for a damaged file.
        return False


def _ome_xml(info: ArrayInfo, name: str, channels: Sequence[Channel]) -> bytes:
    codec = Codec(info)
    sizes = dict(zip("TCZYX", along(info.shape, info.axes, "tczyx"), strict=True))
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
        spelt, ratio = spec_unit(axis.lower(), unit)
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
