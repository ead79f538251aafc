"""The axes, calibration and channels that an xarray array's coordinates give."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np

from chunkplan._errors import SourceError
from chunkplan._formats.metadata import Axis, channel, text_of
from chunkplan._graph.source import Channel

# Coordinates may have been rounded, or stored as float32.
_EVEN_STEPS = 0.01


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
        return list(images.values())
    return target if isinstance(target, Sequence) else [target]


def voxels_in(array: Any) -> Any:
    """`data` would load an array that xarray reads lazily from a file."""
    return (
        array.data
        if array.chunks or getattr(array.variable, "_in_memory", False)
        else array.variable
    )


def calibration_of(array: Any, axes: Sequence[str], notes: list[str]) -> dict[str, Axis]:
    calibration = {}
    for name, letter in zip(array.dims, axes, strict=True):
        if letter == "c" or name not in array.coords:
            continue
        values, attributes = np.asarray(array.coords[name]), array.coords[name].attrs
        unit = text_of(attributes.get("units") or attributes.get("unit")) or None
        if values.dtype.kind in "mM":
            since = values[0] if values.dtype.kind == "M" else np.timedelta64(0)
            values, unit = (values - since) / np.timedelta64(1, "s"), "s"
        if values.dtype.kind not in "iuf":
            continue
        values = values.astype(float)
        step = (values[-1] - values[0]) / (len(values) - 1) if len(values) > 1 else 1.0
        if not np.allclose(np.diff(values), step, rtol=_EVEN_STEPS, atol=0) or not step:
            notes.append(f"The coordinates of {name} are not evenly spaced, and are left out.")
            continue
        if step < 0:
            notes.append(f"The coordinates of {name} descend; the image is not mirrored for it.")
        calibration[letter] = Axis(
            float(f"{abs(step):.13g}"), values[0], unit if len(values) > 1 else None
        )
    return calibration


def channels_of(array: Any, axes: Sequence[str]) -> list[Channel]:
    name = dict(zip(axes, array.dims, strict=True)).get("c")
    return (
        [channel(str(each)) for each in array.coords[name].values] if name in array.coords else []
    )
