"""The metadata that turns an export's arrays into an OME-Zarr image."""

from __future__ import annotations

import json
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np

from chunkplan._export.layout import Layout
from chunkplan._export.store import Arrays, array_metadata, as_stored, stored_axes
from chunkplan._export.units import spec_unit
from chunkplan._files import replace_file
from chunkplan._formats.metadata import RGB
from chunkplan._graph.regrid import Regrid
from chunkplan._graph.source import StyledChannel
from chunkplan._grid import ArrayInfo, Box
from chunkplan._grid.info import channel_count
from chunkplan._pipeline.recipe import recorded
from chunkplan._secrets import redacted

_TYPES = {"t": "time", "c": "channel"} | dict.fromkeys("zyx", "space")
_SAMPLE_SIDES = {"t": 1, "z": 64, "y": 256, "x": 256}


def write_metadata(
    folder: Path,
    layout: Layout,
    name: str,
    channels: Sequence[StyledChannel],
    record: dict[str, Any],
    image_levels: Sequence[ArrayInfo],
) -> None:
    """`image_levels` are those of the image that it is labels of, if any."""
    is_old = layout.version == "0.4"
    for number in range(len(layout.levels)):
        (folder / str(number)).mkdir(exist_ok=True)
        file = folder / str(number) / (".zarray" if is_old else "zarr.json")
        _write(file, array_metadata(layout, number))
    versioned = {"version": layout.version}
    own_version = versioned if is_old else {}
    infos = (
        _placed_on(image_levels, layout) if image_levels else [each.info for each in layout.levels]
    )
    ome: dict[str, Any] = {"multiscales": [_multiscale(layout, infos, name) | own_version]}
    info = layout.levels[0].info
    # Outside an image, `image-label` makes napari-ome-zarr write a group's metadata two folders up
    # and hide the layer. Together with `omero`, it makes that reader fail.
    if image_levels:
        ome["image-label"] = own_version | {"source": {"image": "../../"}}
    elif channels or info.kind != "image":
        channels = channels or [StyledChannel()] * channel_count(info)
        ome["omero"] = _omero(folder, layout, channels)
    keeps_windows = bool(channels) and all(each.window for each in channels)
    record = record | {"kind": info.kind, "keeps_windows": keeps_windows}
    if is_old:
        _write(folder / ".zattrs", ome | {recorded.KEY: record})
        _write(folder / ".zgroup", {"zarr_format": 2})
        return
    attributes = {"ome": versioned | ome, recorded.KEY: record}
    _write(folder / "zarr.json", {"zarr_format": 3, "node_type": "group", "attributes": attributes})


def _write(file: Path, content: dict[str, Any]) -> None:
    replace_file(file, json.dumps(content, indent=2, allow_nan=False).encode())


def _placed_on(image_levels: Sequence[ArrayInfo], layout: Layout) -> list[ArrayInfo]:
    """Each level lies as the image's does, unless no whole factor gave it that shape."""
    infos: list[ArrayInfo] = []
    for level, model in zip(layout.levels, image_levels, strict=True):
        is_alike = level.info.shape == model.shape
        infos.append(model if is_alike else Regrid(level.factors).result_info(infos[-1]))
    return infos


def _multiscale(layout: Layout, infos: Sequence[ArrayInfo], name: str) -> dict[str, Any]:
    finest = infos[0]
    units, factors = zip(*map(spec_unit, finest.axes, finest.units), strict=True)
    stored = zip(stored_axes(finest.axes), as_stored(units, finest.axes, None), strict=True)
    of_labels = "mode" if layout.levels[0].taken is None else "nearest"
    return {
        "name": redacted(name, is_address=True),
        "axes": [
            {"name": letter, "type": _TYPES[letter]} | ({"unit": unit} if unit else {})
            for letter, unit in stored
        ],
        "datasets": [
            {"path": str(number), "coordinateTransformations": _transformations(info, factors)}
            for number, info in enumerate(infos)
        ],
        "type": "mean" if layout.levels[0].info.kind == "image" else of_labels,
        "metadata": {"description": "Each level is made from the one before."},
    }


def _transformations(info: ArrayInfo, factors: Sequence[float]) -> list[dict[str, Any]]:
    scale = np.multiply(info.voxel_size, factors).tolist()
    # Sums of decimals are off in their last bits.
    offset = [float(f"{each:.15g}") for each in np.multiply(info.offset, factors)]
    return [
        {"type": "scale", "scale": as_stored(scale, info.axes, 1.0)},
        {"type": "translation", "translation": as_stored(offset, info.axes, 0.0)},
    ]


def _omero(folder: Path, layout: Layout, channels: Sequence[StyledChannel]) -> dict[str, Any]:
    """Readers need a colour and a window for each channel."""
    info = layout.levels[0].info
    if info.kind != "image":
        # Shown as an image, it would otherwise be 1 out of 255, which is black.
        windows = [(0.0, 1.0)] * len(channels)
    else:
        arrays = Arrays(folder, layout, 1)
        windows = [each.window or _sampled(arrays, layout, n) for n, each in enumerate(channels)]
        if tuple(channels[:3]) == RGB[:3] and channels[0].window is None:
            # A window for each would change the hues.
            windows[:3] = [(float(np.min(windows[:3])), float(np.max(windows[:3])))] * 3
    limits = np.iinfo(info.dtype) if info.dtype.kind in "iu" else None
    is_any_active = any(each.is_active for each in channels)
    shown = []
    for channel, (start, end) in zip(channels, windows, strict=True):
        least, most = (start, end) if limits is None else (float(limits.min), float(limits.max))
        colour = "#ffffff" if channel.color in (None, "#000000") else str(channel.color)
        shown.append(
            ({"label": channel.name} if channel.name else {})
            | {
                "color": colour[1:].upper(),
                "active": channel.is_active or not is_any_active,
                "window": {
                    "start": start,
                    "end": end,
                    "min": min(least, start),
                    "max": max(most, end),
                },
            }
        )
    return {"channels": shown}


def _sampled(arrays: Arrays, layout: Layout, channel: int) -> tuple[float, float]:
    """The range of values in the middle of the coarsest level."""
    info = layout.levels[-1].info
    sides = [min(_SAMPLE_SIDES.get(a, 1), n) for a, n in zip(info.axes, info.shape, strict=True)]
    start = [
        channel if letter == "c" else (length - side) // 2
        for letter, length, side in zip(info.axes, info.shape, sides, strict=True)
    ]
    sample = arrays.read(len(layout.levels) - 1, Box(start, np.add(start, sides).tolist())).real
    finite = sample[np.isfinite(sample)]
    low, high = (float(finite.min()), float(finite.max())) if finite.size else (0.0, 1.0)
    return low, high if high > low else low + 1
