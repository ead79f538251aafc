"""Leica LIF, through liffile."""

from __future__ import annotations

from pathlib import Path
from typing import Any, NamedTuple
from xml.etree.ElementTree import Element, ParseError

import liffile
from numpy.typing import NDArray

from chunkplan._errors import SourceError
from chunkplan._formats.makers.planes import (
    Planes,
    Position,
    RawPlane,
    Series,
    check_length,
    chosen,
)
from chunkplan._formats.metadata import Axis, channel, number
from chunkplan._formats.raw import DataFile
from chunkplan._formats.stored import StoredSource
from chunkplan._graph.source import Allocator, Channel

_DESCRIPTION = "Data/Image/ImageDescription"
_NAMES = {"1": "x", "2": "y", "3": "z", "4": "t", "5": "wavelength", "10": "tile"}
_UNITS = {"m": (1e6, "um"), "s": (1, "s")}
_COLOURS = {"red": "ff0000", "green": "00ff00", "blue": "0000ff", "gray": "ffffff"}
_COLOURS |= {"cyan": "00ffff", "magenta": "ff00ff", "yellow": "ffff00"}


class _Layout(NamedTuple):
    series: Series
    strides: dict[str, int]
    starts: list[int]
    """The offset of each channel, or of red, green and blue."""
    calibration: dict[str, Axis]
    channels: list[Channel]


def open_file(path: Path, inner: str) -> StoredSource:
    file = DataFile(path)
    try:
        with liffile.LifFile(path) as library:
            # It cannot decode the photon counts of FLIM.
            images = [each for each in library.images if not each.is_flim]
    except (liffile.LifFileError, ParseError, UnicodeError) as error:
        raise SourceError(f"it is cut short or damaged: {error}") from error
    layouts = list(map(_layout, images))
    image = chosen(path, inner, [each.series for each in layouts])
    series, strides, starts, calibration, channels = layouts[image.series_number]
    try:
        block = images[image.series_number].memory_block
    except KeyError:
        raise SourceError("it is cut short or damaged: the image's voxels are not in it") from None
    check_length(file, block.offset + block.size)
    last = max(starts) + sum((series.sizes[name] - 1) * step for name, step in strides.items())
    itemsize = series.dtype.itemsize
    if last + itemsize > block.size or min(*starts, *strides.values()) < 0:
        raise SourceError("it is damaged: the image is larger than its block of voxels")
    *outer, across, along = strides
    raw = RawPlane(file, series.dtype, strides[across], strides[along] // itemsize)

    def read(position: Position, rows: slice, columns: slice, empty: Allocator) -> NDArray[Any]:
        offset = block.offset + sum(position[name] * strides[name] for name in outer)
        if series.colours > 1:
            return raw.read(offset, rows, columns, empty)[..., [at // itemsize for at in starts]]
        start = starts[position["c"] if len(starts) > 1 else 0]
        sample = start % strides[along] if raw.samples > 1 else 0
        return raw.read(offset + start - sample, rows, columns, empty)[..., sample // itemsize]

    return image.as_source("Leica LIF", [Planes(image, read)], calibration, channels)


def _layout(image: Any) -> _Layout:
    """From the strides, since the library's shape hides padding and the order of colours."""
    described = image.xml_element.findall(f"{_DESCRIPTION}/Channels/ChannelDescription")
    described.sort(key=_stride)
    dimensions = image.xml_element.findall(f"{_DESCRIPTION}/Dimensions/DimensionDescription")
    names = _NAMES | ({"5": "c"} if len(described) == 1 else {})
    found: dict[str, tuple[int, int]] = {}
    calibration = {}
    for each in sorted(dimensions, key=_stride, reverse=True):
        name = names.get(each.attrib["DimID"], f"dimension{each.attrib['DimID']}")
        if (size := int(each.attrib["NumberOfElements"])) == 1 and name != "x":
            continue
        found[name + "'" * (name in found)] = size, _stride(each)
        if size > 1 and name != "c" and (known := _UNITS.get(each.get("Unit", ""))):
            # The length is from the first voxel to the last.
            step = number(each.get("Length"), 0) * known[0] / (size - 1)
            calibration[name] = Axis(step, 0, known[1])
    order = list(found)
    if len(order) < 2 or order[-2] not in ("t", "z", "y"):
        order.insert(-1, "y")
        found.setdefault("y", (1, max(size * step for size, step in found.values())))
    starts = list(map(_stride, described))
    tags = [each.get("ChannelTag", "") for each in described]
    is_rgb = sorted(tags) == ["1", "2", "3"] and starts[-1] < found[order[-1]][1]
    sizes = {name: found[name][0] for name in order}
    if is_rgb:
        starts = [starts[tags.index(tag)] for tag in "123"]
    elif len(starts) > 1:
        slower = [name for name in order[:-2] if found[name][1] > starts[1] - starts[0]]
        sizes = dict.fromkeys(slower, 0) | {"c": len(starts)} | sizes
    series = Series(image.path, sizes, image.dtype, 3 if is_rgb else 1)
    strides = {name: found[name][1] for name in order}
    return _Layout(series, strides, starts, calibration, list(map(_channel, described)))


def _stride(element: Element) -> int:
    return int(element.attrib["BytesInc"])


def _channel(element: Element) -> Channel:
    dye = element.findtext("ChannelProperty[Key='DyeName']/Value", "")
    return channel(dye.removeprefix("Leica/"), _COLOURS.get(element.get("LUTName", "").lower()))
