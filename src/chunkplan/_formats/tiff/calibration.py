"""Voxel sizes and channels: from OME-XML, then the maker's tags, then the general ones."""

from __future__ import annotations

import re
from collections.abc import Mapping, Sequence
from typing import Any
from xml.etree.ElementTree import Element

import numpy as np

from chunkplan._formats import ome_xml
from chunkplan._formats.metadata import RGB, Axis, channel, number, text_of
from chunkplan._formats.tiff.makers import Facts, length
from chunkplan._graph.sizes import short_unit
from chunkplan._graph.source import Channel

_RESOLUTION_UNITS = {2: "inch", 3: "cm", 4: "mm", 5: "um"}
_NO_UNIT = 1
_CM_PER_INCH = 2.54
# What software writes for screens and printers when it knows nothing.
_USUAL_DOTS_PER_INCH = (72, 96, 100, 120, 144, 150, 180, 200, 240, 300, 400, 600, 1200)
# Micro-Manager's mark of a pixel size that is unknown.
_UNKNOWN_DENSITY = 0xFFFFFFFF
# Where ImageJ's unit is not the tag's cm, only one is plausible outside this range of densities.
_DOUBTFUL_DENSITIES = (100, 1000)
_COLOUR_MODELS = (2, 6)
"""RGB, and YCbCr, which is decoded to it."""


def calibration_of(tif: Any, keyframe: Any, pixels: Element | None, own: Facts) -> dict[str, Axis]:
    """`pixels` is the series' element in the OME-XML."""
    declared = {} if pixels is None else ome_xml.calibration_of(pixels)
    if tif.is_micromanager:
        # It fills in the OME-XML whether it knows the sizes or not.
        return _general(tif, keyframe) | declared | own.calibration
    if "x" in declared:
        return declared
    return _general(tif, keyframe) | own.calibration | declared


def in_micrometres(calibration: Mapping[str, Axis]) -> dict[str, Axis]:
    """For a stack whose z has no unit, and so counts in that of the other axes."""
    return {
        letter: length(axis.size, axis.unit, "um")._replace(
            offset=length(axis.offset, axis.unit, "um").size
        )
        if short_unit(axis.unit) in ("cm", "in")
        else axis
        for letter, axis in calibration.items()
    }


def _general(tif: Any, keyframe: Any) -> dict[str, Axis]:
    return _of_imagej(tif, keyframe) if tif.is_imagej else _of_tags(keyframe)


def _of_tags(keyframe: Any) -> dict[str, Axis]:
    unit = _RESOLUTION_UNITS.get(keyframe.tags.valueof("ResolutionUnit", 2))
    densities = _densities(keyframe)

    def is_for_print(density: float) -> bool:
        if unit == "inch":
            return density <= max(_USUAL_DOTS_PER_INCH)
        return unit == "cm" and round(density * _CM_PER_INCH) in _USUAL_DOTS_PER_INCH

    if unit is None or 1 in densities.values() or any(map(is_for_print, densities.values())):
        return {}
    return {letter: Axis(1 / each, 0.0, unit) for letter, each in densities.items()}


def _densities(keyframe: Any) -> dict[str, float]:
    """Pixels per unit."""
    ratios = {letter: keyframe.tags.valueof(f"{letter.upper()}Resolution") for letter in "yx"}
    return {
        letter: ratio[0] / ratio[1]
        for letter, ratio in ratios.items()
        if isinstance(ratio, tuple) and len(ratio) == 2 and all(ratio)
        if ratio != (_UNKNOWN_DENSITY, 1)
    }


def _of_imagej(tif: Any, keyframe: Any) -> dict[str, Axis]:
    metadata = tif.imagej_metadata

    def unit_in(*keys: str) -> str | None:
        text = next((text_of(metadata[key]) for key in keys if key in metadata), "")
        # The description is ASCII, so ImageJ escapes the micro sign.
        text = re.sub(r"\\u([0-9a-fA-F]{4})", lambda match: chr(int(match[1], 16)), text)
        return None if text in ("", "pixel", "pixels") else text

    densities = _densities(keyframe)
    sizes = {letter: 1 / density for letter, density in densities.items()}
    calibration: dict[str, Axis] = {}
    tagged = keyframe.tags.valueof("ResolutionUnit")
    unit = short_unit(unit_in("unit"))
    low, high = _DOUBTFUL_DENSITIES
    if "unit" not in metadata and tagged != _NO_UNIT:
        sizes = {}
        calibration = _of_tags(keyframe)
    elif _RESOLUTION_UNITS.get(tagged) == "cm" and unit not in (None, "cm"):
        # Micro-Manager counts pixels per cm, and means the unit for z alone.
        density = min(densities.values(), default=0)
        if tif.is_micromanager or density >= low:
            sizes = {}
        if tif.is_micromanager or density >= high:
            calibration = {
                k: length(axis.size, "cm", unit) for k, axis in _of_tags(keyframe).items()
            }
    # ImageJ leaves out a spacing of 1, but no microscope steps by a centimetre.
    is_one = "slices" in metadata and sizes and unit not in ("cm", "in")
    if "spacing" in metadata or is_one:
        sizes["z"] = number(metadata.get("spacing"), 1.0)
    for letter, size in sizes.items():
        origin = number(metadata.get(f"{letter}origin"), 0.0)
        calibration[letter] = Axis(size, -origin * size + 0.0, unit_in(f"{letter}unit", "unit"))
    if "finterval" in metadata:
        calibration["t"] = Axis(number(metadata["finterval"], 0), 0.0, unit_in("tunit") or "s")
    return calibration


def channels_of(tif: Any, keyframe: Any, pixels: Element | None, own: Facts) -> Sequence[Channel]:
    named = [] if pixels is None else ome_xml.channels_of(pixels)
    if not any(map(any, named)) and tif.is_imagej:
        named = _imagej_channels(tif.imagej_metadata)
    if len(own.channels) == len(named):
        named = [
            Channel(mine.name or other.name, mine.color or other.color)
            for mine, other in zip(own.channels, named, strict=True)
        ]
    elif own.channels:
        named = list(own.channels)
    if (
        keyframe.photometric in _COLOUR_MODELS
        and keyframe.samplesperpixel <= len(RGB)
        and not tif.is_lsm
    ):
        colours = list(RGB[: keyframe.samplesperpixel])
        if len(named) <= 1 or (len(named) == len(colours) and not any(map(any, named))):
            return colours
        if len(named) != len(colours):
            return [
                channel(f"{each.name or i} {c.name}", c.color)
                for i, each in enumerate(named)
                for c in colours
            ]
    return named


def _imagej_channels(metadata: Mapping[str, Any]) -> list[Channel]:
    count = int(metadata.get("channels", 1))
    tables = np.reshape(metadata.get("LUTs", ()), (-1, 3, 256))
    colours = (tables[:, :, -1] / 255).tolist() if len(tables) == count else [None] * count
    # Labels belong to planes, so they name channels only where there is nothing else.
    labels = metadata.get("Labels")
    if not (isinstance(labels, list) and len(labels) == count > 1):
        labels = [None] * count
    return list(map(channel, labels, colours))
