"""An export as OME-TIFF: its tiles' shape, its OME-XML, and the file that is made of its shards."""

from __future__ import annotations

import contextlib
import fnmatch
import itertools
import math
import numbers
import os
import re
from collections.abc import Callable, Generator, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any
from xml.etree.ElementTree import Element, SubElement, tostring

from chunkplan._errors import ExportError, InputError
from chunkplan._export.layout import Layout
from chunkplan._export.tiles import TILE_STEP, Codec, Tiles, along
from chunkplan._export.units import spec_unit
from chunkplan._export.values import Options
from chunkplan._formats.address import local_path
from chunkplan._formats.metadata import RGB
from chunkplan._formats.tiff import exported
from chunkplan._graph.limits import checked_sides
from chunkplan._graph.node import SourceNode
from chunkplan._graph.sizes import length_ratio, short_unit
from chunkplan._graph.source import Channel, Selection, Source
from chunkplan._grid import ArrayInfo, Shape
from chunkplan._pipeline.display import is_colour, is_rgb
from chunkplan._pipeline.pipeline import Pipeline
from chunkplan._secrets import redacted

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
    for node in pipeline._node.upstream:
        origin = node.source._origin if isinstance(node, SourceNode) else None
        while origin is not None and isinstance(origin.target, Selection):
            origin = origin.target.source._origin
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
        "extratags": [exported.tag_for(description, finest, record)],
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
