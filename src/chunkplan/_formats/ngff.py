"""OME-NGFF's axes and coordinate transformations, which zarr and N5 may both have."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from chunkplan._errors import SourceError
from chunkplan._formats.metadata import axes_named, letter_for

_TYPES = {"t": "time", "c": "channel"} | dict.fromkeys("zyx", "space")


def axes_of(image: dict[str, Any]) -> list[dict[str, Any]]:
    """Version 0.3 has only their names."""
    return [axis if isinstance(axis, dict) else {"name": axis} for axis in image.get("axes") or ()]


def letters_of(axes: Sequence[dict[str, Any]], ndim: int) -> tuple[str, ...]:
    """Names are free text, so an axis's type decides; the spec puts spatial axes last."""
    names = [letter_for(axis["name"]) for axis in axes]
    types = [
        axis.get("type") or _TYPES.get(name, "") for axis, name in zip(axes, names, strict=True)
    ]
    spatial = [i for i, kind in enumerate(types) if kind == "space"]
    if not spatial:
        return axes_named(None, ndim)
    letters = [{"time": "t", "channel": "c"}.get(kind, "") for kind in types]
    # An axis of any other type is not spatial, and takes a letter that is left over.
    spare = [letter for letter in "tc" if letter not in letters]
    for i in reversed(range(ndim)):
        if not letters[i] and i not in spatial and spare:
            letters[i] = spare.pop()
    is_named = all(names[i] in ("z", "y", "x") for i in spatial)
    for i, default in zip(reversed(spatial), "xyz", strict=False):
        letters[i] = names[i] if is_named else default
    if len(set(letters) - {""}) != ndim:
        given = [axis["name"] for axis in axes]
        raise SourceError(f"its axes {given} are not at most t, c and three spatial ones")
    return tuple(letters)


def composed(
    transforms: Sequence[dict[str, Any]], ndim: int, load: Callable[[str], Any] | None = None
) -> tuple[list[float], list[float]]:
    """The voxel size and the offset. `load` reads values that are stored at a path."""
    size, offset = np.ones(ndim), np.zeros(ndim)
    for transform in transforms:
        kind = transform["type"]
        if kind == "identity":
            continue
        if kind not in ("scale", "translation"):
            raise SourceError(f"its coordinate transformation {transform} is not supported")
        given = load(transform["path"]) if load and kind not in transform else transform[kind]
        values = np.asarray(given, float)
        if values.shape != (ndim,):
            raise SourceError(f"its {kind} {transform} does not have {ndim} values")
        if kind == "scale":
            size, offset = size * values, offset * values
        else:
            offset = offset + values
    return size.tolist(), offset.tolist()
