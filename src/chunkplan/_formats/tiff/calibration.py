"""Voxel sizes and channels, in each TIFF dialect's own words."""

from __future__ import annotations

import re
from collections.abc import Mapping
from typing import Any
from xml.etree.ElementTree import Element

import numpy as np

from chunkplan._formats import ome_xml
from chunkplan._formats.metadata import RGB, Axis, channel, number, text_of
from chunkplan._graph.source import Channel

_RESOLUTION_UNITS = {2: "inch", 3: "cm", 4: "mm", 5: "um"}
_NO_UNIT = 1
_PER_INCH = {"inch": 1.0, "cm": 2.54}
# What software writes for screens and printers when it knows nothing.
_USUAL_DOTS_PER_INCH = (72, 96, 100, 120, 144, 150, 180, 200, 240, 300, 400, 600, 1200)
_COLOUR_MODELS = (2, 6)
"""RGB, and YCbCr, which is decoded to it."""


def calibration_of(tif: Any, keyframe: Any, pixels: Element | None) -> dict[str, Axis]:
    """`pixels` is the series' element in the OME-XML."""
    if pixels is not None and pixels.get("PhysicalSizeX"):
        return ome_xml.calibration_of(pixels)
    others = {} if pixels is None else ome_xml.calibration_of(pixels)
    if tif.is_imagej:
        return _of_imagej(tif.imagej_metadata, keyframe) | others
    if tif.is_lsm:
        sizes = (number(tif.lsm_metadata.get(f"VoxelSize{axis}"), 0) * 1e6 for axis in "ZYX")
        interval = Axis(number(tif.lsm_metadata.get("TimeIntervall"), 0), 0.0, "s")
        spatial = {letter: Axis(size, 0.0, "um") for letter, size in zip("zyx", sizes, strict=True)}
        return spatial | {"t": interval}
    if tif.is_stk and (stk := tif.stk_metadata).get("SpatialCalibration"):
        sides = (
            np.ravel(stk.get(key, 0))[0] for key in ("ZDistance", "YCalibration", "XCalibration")
        )
        unit = text_of(stk.get("CalibrationUnits")) or None
        return {k: Axis(number(side, 0), 0.0, unit) for k, side in zip("zyx", sides, strict=True)}
    if match := re.search(r"\bMPP\s*=\s*(\d+(?:[.,]\d+)?)", keyframe.description):
        return dict.fromkeys("yx", Axis(float(match[1].replace(",", ".")), 0.0, "um"))
    return _of_tags(keyframe) | others


def _of_tags(keyframe: Any) -> dict[str, Axis]:
    unit, densities = (
        _RESOLUTION_UNITS.get(keyframe.tags.valueof("ResolutionUnit", 2)),
        _densities(keyframe),
    )
    dots = (round(each * _PER_INCH.get(unit or "", 0)) for each in densities.values())
    if (
        unit is None
        or 1 in densities.values()
        or any(each in _USUAL_DOTS_PER_INCH for each in dots)
    ):
        return {}
    return {letter: Axis(1 / each, 0.0, unit) for letter, each in densities.items()}


def _densities(keyframe: Any) -> dict[str, float]:
    """Pixels per unit."""
    ratios = {letter: keyframe.tags.valueof(f"{letter.upper()}Resolution") for letter in "yx"}
    return {
        letter: ratio[0] / ratio[1]
        for letter, ratio in ratios.items()
        if isinstance(ratio, tuple) and len(ratio) == 2 and all(ratio)
    }


def _of_imagej(metadata: Mapping[str, Any], keyframe: Any) -> dict[str, Axis]:
    def unit_in(*keys: str) -> str | None:
        text = next((text_of(metadata[key]) for key in keys if key in metadata), "")
        # The description is ASCII, so ImageJ escapes the micro sign.
        text = re.sub(r"\\u([0-9a-fA-F]{4})", lambda match: chr(int(match[1], 16)), text)
        return None if text in ("", "pixel", "pixels") else text

    sizes = {letter: 1 / density for letter, density in _densities(keyframe).items()}
    calibration: dict[str, Axis] = {}
    if "unit" not in metadata and keyframe.tags.valueof("ResolutionUnit") != _NO_UNIT:
        sizes, calibration = {}, _of_tags(keyframe)
    if "spacing" in metadata or "slices" in metadata:
        sizes["z"] = number(metadata.get("spacing"), 1.0)
    for letter, size in sizes.items():
        unit = unit_in(f"{letter}unit", "unit")
        origin = number(metadata.get(f"{letter}origin"), 0.0)
        calibration[letter] = Axis(size, -origin * size + 0.0, unit)
    if "finterval" in metadata:
        calibration["t"] = Axis(number(metadata["finterval"], 0), 0.0, unit_in("tunit") or "s")
    return calibration


def channels_of(tif: Any, keyframe: Any, pixels: Element | None) -> list[Channel]:
    named = [] if pixels is None else ome_xml.channels_of(pixels)
    if (
        keyframe.photometric in _COLOUR_MODELS
        and keyframe.samplesperpixel <= len(RGB)
        and not tif.is_lsm
    ):
        colours = list(RGB[: keyframe.samplesperpixel])
        if len(named) <= 1:
            return colours
        if len(named) != len(colours):
            return [
                channel(f"{each.name or i} {c.name}", c.color)
                for i, each in enumerate(named)
                for c in colours
            ]
    if tif.is_imagej and not any(map(any, named)):
        return _imagej_channels(tif.imagej_metadata)
    if tif.is_lsm:
        looks = tif.lsm_metadata.get("ChannelColors", {})
        colours = [np.divide(each, 255).tolist() for each in looks.get("Colors", ())]
        return list(map(channel, looks.get("ColorNames") or [None] * len(colours), colours))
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
