"""OME-Zarr 0.4 and 0.5 metadata."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from chunkplan._errors import InputError
from chunkplan._formats.metadata import axes_named, shrink_factors
from chunkplan._grid import ArrayInfo

_TYPES = {"t": "time", "time": "time", "c": "channel", "channel": "channel"}
_TYPES |= dict.fromkeys("zyx", "space")


def is_image(attributes: dict[str, Any]) -> bool:
    return bool(attributes.get("multiscales"))


def level_paths(attributes: dict[str, Any]) -> list[str]:
    paths = [str(dataset["path"]) for dataset in attributes["multiscales"][0]["datasets"]]
    if not paths:
        raise InputError("its multiscales list no datasets")
    return paths


def member_paths(attributes: dict[str, Any]) -> list[str]:
    """A plate's wells, or a well's fields."""
    members = attributes.get("plate", {}).get("wells") or attributes.get("well", {}).get("images")
    return sorted(str(member["path"]) for member in members or ())


def described(
    levels: Sequence[ArrayInfo], attributes: dict[str, Any], is_label: bool
) -> list[ArrayInfo]:
    """The arrays' descriptions, completed from the image's metadata."""
    image, finest = attributes["multiscales"][0], levels[0]
    ndim = len(finest.shape)
    axes = [axis if isinstance(axis, dict) else {"name": axis} for axis in image.get("axes", ())]
    if axes and len(axes) != ndim:
        raise InputError(f"its metadata names {len(axes)} axes, but its shape is {finest.shape}")
    is_label = (is_label or "image-label" in attributes) and finest.dtype.kind in "iu"
    infos = []
    for level, dataset in zip(levels, image["datasets"], strict=True):
        factors = shrink_factors(finest.shape, level.shape)
        own = dataset.get("coordinateTransformations") or [{"type": "scale", "scale": factors}]
        size, offset = _composed([*own, *(image.get("coordinateTransformations") or ())], ndim)
        infos.append(
            replace(
                level,
                axes=_letters(axes, ndim),
                units=tuple(axis.get("unit") for axis in axes) or level.units,
                voxel_size=size,
                offset=offset,
                kind="label" if is_label else level.kind,
            )
        )
    return infos


def _letters(axes: Sequence[dict[str, Any]], ndim: int) -> tuple[str, ...]:
    """Names are free text, so an axis's type decides; the spec puts spatial axes last."""
    names = [str(axis["name"]).lower() for axis in axes]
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
        raise InputError(f"its axes {names} are not at most t, c and three spatial ones")
    return tuple(letters)


def _composed(
    transforms: Sequence[dict[str, Any]], ndim: int
) -> tuple[tuple[float, ...], tuple[float, ...]]:
    size, offset = np.ones(ndim), np.zeros(ndim)
    for transform in transforms:
        kind = transform["type"]
        if kind == "identity":
            continue
        if kind not in ("scale", "translation") or kind not in transform:
            raise InputError(f"its coordinate transformation {transform} is not supported")
        values = np.asarray(transform[kind], float)
        if values.shape != (ndim,):
            raise InputError(f"its {kind} {transform[kind]} does not have {ndim} values")
        if kind == "scale":
            size, offset = size * values, offset * values
        else:
            offset = offset + values
    return tuple(size), tuple(offset)
