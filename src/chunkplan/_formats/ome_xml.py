"""What OME-XML says of an image's voxels and channels."""

from __future__ import annotations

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


def _channel(element: Element) -> Channel:
    """A colour is RGBA in a signed integer."""
    packed = element.get("Color")
    colour = packed and f"{int(number(packed, -1)) % 2**32:08x}"
    return channel(element.get("Name") or element.get("Fluor"), colour)
