"""What OME-XML says of an image's voxels and channels."""

from __future__ import annotations

import math
from collections.abc import Iterator
from xml.etree.ElementTree import Element

from chunkplan._formats.metadata import Axis, channel, number, text_of
from chunkplan._graph.source import Channel


def calibration_of(pixels: Element) -> dict[str, Axis]:
    names = {letter: (f"PhysicalSize{letter.upper()}", "µm") for letter in "zyx"}
    return {
        letter: Axis(number(pixels.get(name), 0), 0.0, text_of(pixels.get(f"{name}Unit", unit)))
        for letter, (name, unit) in (names | {"t": ("TimeIncrement", "s")}).items()
        if pixels.get(name)
    }


def channels_of(pixels: Element) -> list[Channel]:
    return list(map(_channel, pixels.iterfind("Channel")))


def plane_counts(pixels: Element) -> dict[str, int]:
    """Along Z, C and T, slowest first. The samples of an RGB channel share a plane."""
    first = pixels.find("Channel")
    samples = 1 if first is None else int(first.get("SamplesPerPixel", 1))
    return {
        code: max(int(pixels.get(f"Size{code}", 1)) // (samples if code == "C" else 1), 1)
        for code in pixels.get("DimensionOrder", "XYZCT")[:1:-1]
    }


def stored_planes(pixels: Element) -> Iterator[tuple[int, range]]:
    """Each run of planes that an OME-TIFF says it has, with its first page."""
    counts = plane_counts(pixels)
    total = math.prod(counts.values())
    for data in pixels.iterfind("TiffData"):
        first = 0
        for code, count in counts.items():
            first = first * count + int(data.get(f"First{code}", 0))
        planes = int(data.get("PlaneCount", data.get("NumPlanes", "IFD" in data.attrib)))
        yield int(data.get("IFD", 0)), range(first, first + planes if planes else total)


def _channel(element: Element) -> Channel:
    """A colour is RGBA in a signed integer."""
    packed = element.get("Color")
    colour = packed and f"{int(number(packed, -1)) % 2**32:08x}"
    return channel(element.get("Name") or element.get("Fluor"), colour)
