"""Calibration in the attributes of a plain zarr or HDF5 array, as common writers spell it."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any

from chunkplan._formats.metadata import Axis, axes_named, calibration_of, described
from chunkplan._formats.stored import Level
from chunkplan._formats.voxels import Voxels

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


def plain_level(voxels: Voxels, attributes: Mapping[str, Any], names: Any = None) -> Level:
    """`names` are the axes' own, if the format has a place for them."""
    ndim = len(voxels.shape)
    if (transform := cosem_transform(attributes, ndim)) is not None:
        return Level(voxels, described(voxels, *transform))
    if names is None or not any(names):
        names = first_of(attributes, "_ARRAY_DIMENSIONS", "axis_names", "axes")
    axes = axes_named(names if isinstance(names, list | tuple | str) else None, ndim)
    calibration = calibration_of(
        axes,
        first_of(attributes, "voxel_size", "resolution"),
        attributes.get("offset"),
        first_of(attributes, "units", "unit")
        if first_of(attributes, "voxel_size", "resolution") is not None
        else None,
    )
    if isinstance(sizes := attributes.get("element_size_um"), list):
        # Fiji writes z, y and x, whatever axes the array has.
        calibration |= calibration_of("zyx"[-len(sizes) :], sizes, None, "um")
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
