"""`StoredSource`, which every reader of files returns, and the attributes of plain arrays.

A plain zarr, HDF5 or N5 array has no standard for its calibration, so `plain_level` knows how
xarray, COSEM, Fiji and ilastik spell it.
"""

from __future__ import annotations

import math
import re
import time
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from chunkplan._errors import SourceError
from chunkplan._formats import metadata
from chunkplan._formats.metadata import RGB, Axis, array_info, channel, number, text_of
from chunkplan._formats.server import Forbidden
from chunkplan._formats.voxels import REMOTE_PACE, Region, Voxels
from chunkplan._graph.keys import fresh_token
from chunkplan._graph.source import Allocator, Channel, Files, Source, StyledChannel, Version
from chunkplan._grid import ArrayInfo, Index
from chunkplan._grid.info import channel_count
from chunkplan._secrets import redacted

_FIJI_COUNTS = {"t": "numFrames", "z": "numSlices", "c": "numChannels"}
ATTRIBUTES = frozenset(
    {"_ARRAY_DIMENSIONS", "axis_names", "axes", "voxel_size", "resolution", "offset"}
    | {"units", "unit", "element_size_um"}
    | {"pixelWidth", "pixelHeight", "pixelDepth", "pixelUnit", "xUnit", "frameInterval"}
    | {"xOrigin", "yOrigin", "zOrigin", *_FIJI_COUNTS.values()}
    | {"axistags", "axis_units", "display_mode", "channel_names", "drange"}
)
"""The names of the attributes that are read here."""


class StoredLevel(NamedTuple):
    """One level of a stored pyramid: how to read its voxels, and their description."""

    voxels: Voxels
    info: ArrayInfo


class StoredSource(Source):
    """A source whose levels are `Voxels`, finest first."""

    def __init__(
        self,
        name: str,
        format_name: str,
        levels: Sequence[StoredLevel],
        channels: Sequence[Channel] = (),
        notes: Sequence[str] = (),
        *,
        files: Files,
    ) -> None:
        self.files = files
        self.opened_ns = time.time_ns()
        self.name = text_of(name)
        self.format = format_name
        self.notes = tuple(map(redacted, notes))
        self.voxels, self.infos = zip(*self._usable(levels), strict=True)
        self.storage = tuple(each.chunks if each.is_chunked else None for each in self.voxels)
        self.channels = matching_channels(channels, self.infos[0])
        # Chunks can be rewritten with no trace in the metadata, so no two openings share any.
        self.token = fresh_token()
        self.version = Version()
        self.pace = self.voxels[0].pace
        self.is_remote = self.voxels[0].pace == REMOTE_PACE

    def _usable(self, levels: Sequence[StoredLevel]) -> Sequence[StoredLevel]:
        """Refuse a pyramid that is past a limit, and cut it where its dtype changes."""
        metadata.check_levels(len(levels))
        finest = levels[0].info
        for depth, (voxels, info) in enumerate(levels):
            metadata.shrink_factors(finest.shape, info.shape)
            decoded = math.prod(voxels.chunks) * info.dtype.itemsize
            if voxels.is_chunked and decoded > metadata.MAX_DECODED_BYTES:
                raise SourceError(
                    f"one of its chunks, of shape {voxels.chunks}, is {decoded / 2**30:,.1f} GiB "
                    f"once decoded, and the limit is {metadata.MAX_DECODED_BYTES >> 30} GiB"
                )
            if info.dtype != finest.dtype:
                self.notes += (f"Levels from {depth} on are left out: they are {info.dtype}.",)
                return levels[:depth]
        return levels

    def read_regions(
        self, level: int, regions: Sequence[Region], empty: Allocator = np.empty
    ) -> list[NDArray[Any]]:
        voxels: Voxels = self.voxels[level]

        def unless_forbidden(chunk: Index) -> NDArray[Any] | None:
            try:
                return voxels.read([voxels.region_of(chunk)])[0]
            except Forbidden:
                return None

        try:
            return voxels.read(regions, empty)
        except Forbidden as error:
            if not self.forbidden_is_empty:
                raise Forbidden(
                    f"{error}. A server that forbids listing says this of absent chunks too. If "
                    "you may read all of this store, open it with forbidden_is_empty=True "
                    "(--forbidden-is-empty, or the box under Source in the widget)"
                ) from error
        return voxels.gather(regions, unless_forbidden, empty)


def matching_channels(channels: Sequence[Channel], info: ArrayInfo) -> tuple[Channel, ...]:
    """Return the channels if they say anything and the array has as many, or else none."""
    count = channel_count(info)
    says_anything = any(any(each) or getattr(each, "window", None) for each in channels)
    return tuple(channels) if len(channels) == count and says_anything else ()


def missing_levels_note(paths: Sequence[str]) -> list[str]:
    """Return a note on levels that are listed but absent, as after a partial download."""
    return [f"Its levels {', '.join(paths)} are listed, but are not there."] * bool(paths)


def plain_level(
    voxels: Voxels, attributes: Mapping[str, Any], names: Any, notes: list[str]
) -> StoredLevel:
    """Describe an array by its attributes. `names` are its axes', if the format stores them."""
    ndim = len(voxels.shape)
    if (transform := cosem_transform(attributes, ndim)) is not None:
        return StoredLevel(voxels, array_info(voxels, *transform))
    if "pixelWidth" in attributes and (fiji := fiji_axes(attributes, ndim)):
        return StoredLevel(voxels, array_info(voxels, fiji, fiji_calibration(attributes)))
    if names is None or not any(names):
        names = first_of(attributes, "_ARRAY_DIMENSIONS", "axis_names", "axes")
    if isinstance(names, str):
        names = re.findall(r"\w+" if re.search(r"\W", names) else r"\w", names)
    # One number alone is as likely a camera's baseline, or its bit depth.
    sizes = attributes.get("voxel_size") or _list_of(attributes, "resolution")
    units = first_of(attributes, "units", "unit") if sizes else None
    if (tags := _ilastik_tags(attributes, ndim, notes)) is not None:
        names, sizes, units = tags
    element_size = _list_of(attributes, "element_size_um")
    if names is None and element_size:
        if ndim > len(element_size) and voxels.shape[-1] <= len(RGB):
            names = "tzyxc"[-ndim:]
    elif names is None and not (isinstance(sizes, list) and len(sizes) == ndim):
        names = metadata.colour_axes(voxels.shape, voxels.dtype)
    axes = metadata.axes_named(names if isinstance(names, list | tuple | str) else None, ndim)
    calibration = metadata.calibration_of(axes, sizes, _list_of(attributes, "offset"), units)
    if "pixelWidth" in attributes:
        calibration |= fiji_calibration(attributes)
    if element_size:
        # Fiji's HDF5 plugin writes z, y and x, whatever axes the array has.
        spatial = "zyx"[-len(element_size) :]
        calibration |= metadata.calibration_of(spatial, element_size, None, "um")
    shown_as = str(attributes.get("display_mode"))
    info = array_info(voxels, axes, calibration)
    info = metadata.as_labels(
        info, shown_as == "random-colortable", is_mask=shown_as == "binary-mask"
    )
    return StoredLevel(voxels, info)


def first_of(attributes: Mapping[str, Any], *names: str) -> Any:
    return next((attributes[name] for name in names if attributes.get(name) is not None), None)


def _list_of(attributes: Mapping[str, Any], name: str) -> list[Any] | None:
    value = attributes.get(name)
    return value if isinstance(value, list) else None


def cosem_transform(
    attributes: Mapping[str, Any], ndim: int
) -> tuple[Sequence[str], dict[str, Axis]] | None:
    """Return the axes in C order and their calibration, if there is a COSEM `transform`."""
    transform = attributes.get("transform")
    if not isinstance(transform, dict) or len(transform.get("scale") or ()) != ndim:
        return None
    named = metadata.axes_named(transform.get("axes"), ndim)
    sizes, offsets, units = map(transform.get, ("scale", "translate", "units"))
    calibration = metadata.calibration_of(named, sizes, offsets, units)
    # Writers list x first or last, and often do not say which. The array has it last.
    is_x_first = transform.get("ordering", transform.get("order")) == "F" or named[0] == "x"
    return named[::-1] if is_x_first else named, calibration


def fiji_axes(attributes: Mapping[str, Any], ndim: int) -> tuple[str, ...] | None:
    """Return the axes, or None if Fiji's counts do not fit. It may leave out those of 1."""
    counts = {letter: number(attributes.get(key), 1) for letter, key in _FIJI_COUNTS.items()}
    keeps_all = ndim == len(counts) + 2
    axes = (*(letter for letter, count in counts.items() if count > 1 or keeps_all), "y", "x")
    return axes if len(axes) == ndim else None


def fiji_calibration(attributes: Mapping[str, Any]) -> dict[str, Axis]:
    unit = first_of(attributes, "pixelUnit", "unit", "xUnit")
    sizes = [number(attributes.get(f"pixel{side}"), 1) for side in ("Depth", "Height", "Width")]
    origins = [number(attributes.get(f"{letter}Origin"), 0) for letter in "zyx"]
    offsets = [0.0 - origin * size for origin, size in zip(origins, sizes, strict=True)]
    interval = Axis(number(attributes.get("frameInterval"), 0), 0.0, "s")
    return metadata.calibration_of("zyx", sizes, offsets, unit) | {"t": interval}


def _ilastik_tags(
    attributes: Mapping[str, Any], ndim: int, notes: list[str]
) -> tuple[list[Any], list[Any], list[Any]] | None:
    """Return the axes' names, sizes and units in C order, if there are usable `axistags`."""
    if "axistags" not in attributes:
        return None
    try:
        tags = _document(attributes["axistags"])["axes"]
        if len(tags) != ndim:
            raise SourceError(f"they name {len(tags)} axes, but it has {ndim}")
        units = _document(attributes.get("axis_units") or {})
        return (
            [tag["key"] for tag in tags],
            [number(tag.get("resolution"), 0) for tag in tags],
            [units.get(tag["key"]) or tag.get("unit") for tag in tags],
        )
    except (SourceError, LookupError, TypeError) as error:
        notes.append(f"Its axistags are left out: {error}.")
        return None


def _document(value: Any) -> dict[str, Any]:
    value = value[0] if isinstance(value, list) else value
    return value if isinstance(value, dict) else metadata.parse_json(value, "their text")


def ilastik_channels(attributes: Mapping[str, Any], info: ArrayInfo) -> Sequence[Channel]:
    if not attributes.keys() & {"display_mode", "channel_names", "drange"}:
        return ()
    count = channel_count(info)
    if attributes.get("display_mode") == "rgba" and count in (3, 4):
        channels = RGB[:count]
    else:
        channels = tuple(map(channel, _list_of(attributes, "channel_names") or [None] * count))
    ends = tuple(number(each, 0) for each in _list_of(attributes, "drange") or ())
    # It is 0 to 255 for any bytes, even if they are only ones and twos.
    if len(ends) != 2 or ends[0] >= ends[1] or ends == (0, 255):
        return channels
    return [StyledChannel(each.name, each.color, ends) for each in channels]
