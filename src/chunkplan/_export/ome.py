"""The metadata that turns an export's arrays into an OME-Zarr image."""

from __future__ import annotations

import json
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np

from chunkplan._export.layout import Layout
from chunkplan._export.store import Arrays, array_metadata, as_stored, stored_axes
from chunkplan._files import replace_file
from chunkplan._graph.sizes import spelt_unit
from chunkplan._graph.source import Channel
from chunkplan._grid import ArrayInfo, Box
from chunkplan._pipeline.recipe import recorded
from chunkplan._secrets import redacted

_TYPES = {"t": "time", "c": "channel"} | dict.fromkeys("zyx", "space")
_TIMES = {
    spelling: names.split()[0]
    for names in (
        "picosecond ps",
        "nanosecond ns",
        "microsecond us µs μs",
        "millisecond ms msec",
        "second s sec",
        "minute min",
        "hour h hr",
        "day d",
    )
    for spelling in names.split()
}
_NO_UNITS = ("pixel", "pixels", "px", "voxel", "voxels", "frame", "frames")
_SAMPLE_SIDES = {"t": 1, "z": 64, "y": 256, "x": 256}


def write_metadata(
    folder: Path, layout: Layout, name: str, channels: Sequence[Channel], record: dict[str, Any]
) -> None:
    is_old = layout.version == "0.4"
    for number in range(len(layout.levels)):
        (folder / str(number)).mkdir(exist_ok=True)
        file = folder / str(number) / (".zarray" if is_old else "zarr.json")
        _write(file, array_metadata(layout, number))
    versioned = {"version": layout.version}
    ome: dict[str, Any] = {
        "multiscales": [_multiscale(layout, name) | (versioned if is_old else {})]
    }
    if layout.levels[0].info.kind != "image":
        ome["image-label"] = versioned if is_old else {}
    if channels:
        arrays = Arrays(folder, layout, 1)
        shown = [_channel(each, n, arrays, layout) for n, each in enumerate(channels)]
        ome["omero"] = {"channels": shown}
    if is_old:
        _write(folder / ".zattrs", ome | {recorded.KEY: record})
        _write(folder / ".zgroup", {"zarr_format": 2})
        return
    attributes = {"ome": versioned | ome, recorded.KEY: record}
    _write(folder / "zarr.json", {"zarr_format": 3, "node_type": "group", "attributes": attributes})


def _write(file: Path, content: dict[str, Any]) -> None:
    replace_file(file, json.dumps(content, indent=2, allow_nan=False).encode())


def _multiscale(layout: Layout, name: str) -> dict[str, Any]:
    finest = layout.levels[0].info
    units = as_stored(finest.units, finest.axes, None)
    of_labels = "mode" if layout.levels[0].taken is None else "nearest"
    return {
        "name": redacted(name, is_address=True),
        "axes": list(map(_axis, stored_axes(finest.axes), units)),
        "datasets": [
            {"path": str(number), "coordinateTransformations": _transformations(level.info)}
            for number, level in enumerate(layout.levels)
        ],
        "type": "mean" if finest.kind == "image" else of_labels,
        "metadata": {"description": "Each level is made from the one before."},
    }


def _axis(letter: str, unit: str | None) -> dict[str, str]:
    axis = {"name": letter, "type": _TYPES[letter]}
    if unit is None or letter == "c" or unit.lower() in _NO_UNITS:
        return axis
    if letter == "t":
        known = _TIMES.get(unit.lower()) or _TIMES.get(unit.lower().removesuffix("s"))
    else:
        known = spelt_unit(unit)
    return axis | {"unit": known or unit}


def _transformations(info: ArrayInfo) -> list[dict[str, Any]]:
    # Sums of decimals are off in their last bits.
    offset = [float(f"{each:.15g}") for each in info.offset]
    return [
        {"type": "scale", "scale": as_stored(info.voxel_size, info.axes, 1.0)},
        {"type": "translation", "translation": as_stored(offset, info.axes, 0.0)},
    ]


def _channel(channel: Channel, number: int, arrays: Arrays, layout: Layout) -> dict[str, Any]:
    """Readers need a window, which is that of the middle of the coarsest level."""
    info = layout.levels[-1].info
    sides = [min(_SAMPLE_SIDES.get(a, 1), n) for a, n in zip(info.axes, info.shape, strict=True)]
    start = [
        number if letter == "c" else (length - side) // 2
        for letter, length, side in zip(info.axes, info.shape, sides, strict=True)
    ]
    sample = arrays.read(len(layout.levels) - 1, Box(start, np.add(start, sides).tolist())).real
    finite = sample[np.isfinite(sample)]
    low, high = (float(finite.min()), float(finite.max())) if finite.size else (0.0, 1.0)
    high = high if high > low else low + 1
    limits = np.iinfo(info.dtype) if info.dtype.kind in "iu" else None
    least, most = (low, high) if limits is None else (float(limits.min), float(limits.max))
    return ({"label": channel.name} if channel.name else {}) | {
        "color": (channel.color or "#ffffff")[1:].upper(),
        "active": True,
        "window": {"start": low, "end": high, "min": least, "max": most},
    }
