"""Calibration in the attributes of a plain zarr or HDF5 array, as common writers spell it."""

from __future__ import annotations

import re
from collections.abc import Mapping, Sequence
from typing import Any

from chunkplan._formats.metadata import Axis, axes_named, calibration_of, described
from chunkplan._formats.raw import MOST_COLOURS
from chunkplan._formats.stored import Level
from chunkplan._formats.voxels import Voxels
from chunkplan._grid import default_axes

NAMES = (
    "_ARRAY_DIMENSIONS",
    "axis_names",
    "axes",
    "voxel_size",
    "resolution",
    "offset",
    "units",
    "unit",
    "element_size_um",
)


def first_of(attributes: Mapping[str, Any], *names: str) -> Any:
    return next((attributes[name] for name in names if attributes.get(name) is not None), None)


def _list_of(attributes: Mapping[str, Any], name: str) -> list[Any] | None:
    value = attributes.get(name)
    return value if isinstance(value, list) else None


def plain_level(voxels: Voxels, attributes: Mapping[str, Any], names: Any = None) -> Level:
    """`names` are the axes' own, if the format has a place for them."""
    ndim = len(voxels.shape)
    if (transform := cosem_transform(attributes, ndim)) is not None:
        return Level(voxels, described(voxels, *transform))
    if names is None or not any(names):
        names = first_of(attributes, "_ARRAY_DIMENSIONS", "axis_names", "axes")
    fiji_sizes = _list_of(attributes, "element_size_um")
    if isinstance(names, str):
        names = re.findall(r"\w+" if re.search(r"\W", names) else r"\w", names)
    if names is None and fiji_sizes and ndim > len(fiji_sizes) and voxels.shape[-1] <= MOST_COLOURS:
        names = [*default_axes(ndim - 1), "c"]
    axes = axes_named(names if isinstance(names, list | tuple) else None, ndim)
    # One number alone is as likely a camera's baseline, or its bit depth.
    sizes = attributes.get("voxel_size") or _list_of(attributes, "resolution")
    units = first_of(attributes, "units", "unit") if sizes else None
    calibration = calibration_of(axes, sizes, _list_of(attributes, "offset"), units)
    if fiji_sizes:
        # Fiji writes z, y and x, whatever axes the array has.
        calibration |= calibration_of("zyx"[-len(fiji_sizes) :], fiji_sizes, None, "um")
    return Level(voxels, described(voxels, axes, calibration))


def cosem_transform(
    attributes: Mapping[str, Any], ndim: int
) -> tuple[Sequence[str], dict[str, Axis]] | None:
    """The axes in C order, and their calibration."""
    transform = attributes.get("transform")
    if not isinstance(transform, dict) or len(transform.get("scale") or ()) != ndim:
        return None
    named = axes_named(transform.get("axes"), ndim)
    calibration = calibration_of(named, *map(transform.get, ("scale", "translate", "units")))
    # Writers list x first or last, and often do not say which. The array has it last.
    is_x_first = transform.get("ordering", transform.get("order")) == "F" or named[0] == "x"
    return named[::-1] if is_x_first else named, calibration
