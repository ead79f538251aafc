"""The axes, calibration and channels that an xarray array's coordinates give."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from chunkplan._errors import SourceError
from chunkplan._formats.metadata import Axis, channel, letter_for, number, text_of
from chunkplan._graph.source import Channel

_MOST_AXES = 5
# In voxels. Coordinates may have been rounded, or stored as float32.
_MOST_DEVIATION = 0.1


def is_labelled(array: Any) -> bool:
    return all(hasattr(array, name) for name in ("dims", "coords", "variable"))


def levels_in(target: Any) -> Sequence[Any]:
    """A tree's children are levels, and a dataset stands for its one image."""
    if hasattr(target, "data_vars") and getattr(target, "children", None):
        levels = [level for child in target.children.values() for level in levels_in(child)]
        return sorted(levels, key=lambda level: -level.size)
    if hasattr(target, "data_vars"):
        images = {name: each for name, each in target.data_vars.items() if each.ndim > 1}
        if len(images) != 1:
            raise SourceError(f"the dataset has the images {list(images)}; give one of them")
        target = list(images.values())
    return list(map(_fitted, target if isinstance(target, Sequence) else [target]))


def _fitted(array: Any) -> Any:
    """Readers give every image all the axes that they know, which may be more than ours."""
    if not is_labelled(array):
        return array
    letters = [letter for letter in map(letter_for, array.dims) if letter]
    if array.ndim <= _MOST_AXES and len(set(letters)) == len(letters):
        return array
    return array.squeeze(
        [
            name
            for name, length in array.sizes.items()
            if length == 1 and letter_for(name) not in ("y", "x")
        ]
    )


def voxels_in(array: Any) -> Any:
    """`data` would load an array that xarray reads lazily from a file."""
    return (
        array.data
        if array.chunks or getattr(array.variable, "_in_memory", False)
        else array.variable
    )


def calibration_of(array: Any, axes: Sequence[str], notes: list[str]) -> dict[str, Axis]:
    calibration: dict[str, Axis] = {}
    for name, letter in zip(array.dims, axes, strict=True):
        if letter != "c" and name in array.coords:
            calibration |= along(letter, name, array.coords[name], array.coords[name].attrs, notes)
    return calibration


def along(
    letter: str, name: object, coordinates: Any, attributes: Mapping[str, Any], notes: list[str]
) -> dict[str, Axis]:
    """One axis's calibration, or nothing."""
    values = np.asarray(coordinates)
    unit = text_of(attributes.get("units") or attributes.get("unit")).partition(" since ")[0]
    if values.dtype.kind in "mM":
        since = values[0] if values.dtype.kind == "M" else np.timedelta64(0)
        values, unit = (values - since) / np.timedelta64(1, "s"), "s"
    if values.dtype.kind not in "iuf":
        return {}
    if len(values) == 1:
        return {letter: Axis(1.0, number(values[0], 0.0))}
    line, step = np.linspace(float(values[0]), float(values[-1]), len(values), retstep=True)
    if not np.abs(values - line).max() < _MOST_DEVIATION * abs(step):
        notes.append(f"The coordinates of {name} are not evenly spaced, and are left out.")
        return {}
    if step < 0:
        notes.append(f"The coordinates of {name} descend; the image is not mirrored for it.")
    return {letter: Axis(float(f"{abs(step):.13g}"), line[0], unit or None)}


def channels_of(array: Any, axes: Sequence[str]) -> list[Channel]:
    name = dict(zip(axes, array.dims, strict=True)).get("c")
    return (
        [channel(str(each)) for each in array.coords[name].values] if name in array.coords else []
    )
