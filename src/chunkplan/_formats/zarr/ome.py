"""An OME-Zarr image, up to version 0.5."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from chunkplan._errors import SourceError
from chunkplan._formats import limits
from chunkplan._formats.metadata import (
    axes_named,
    calibration_of,
    channel,
    described,
    letter_for,
    shrink_factors,
    text_of,
)
from chunkplan._formats.stored import Level, StoredSource
from chunkplan._formats.voxels import Voxels
from chunkplan._formats.zarr.array import voxels_of
from chunkplan._formats.zarr.node import Node, node_at
from chunkplan._graph.source import Member

_TYPES = {"t": "time", "c": "channel"} | dict.fromkeys("zyx", "space")


def is_image(group: Node) -> bool:
    return group.array is None and bool(group.ome.get("multiscales"))


def level_of(group: Node, path: str) -> tuple[int, int] | None:
    """Which of the group's pyramids has an array at `path`, and as which level."""
    for pyramid, image in enumerate(group.ome["multiscales"]):
        for level, dataset in enumerate(image["datasets"]):
            if group.place / str(dataset["path"]) == group.place / path:
                return pyramid, level
    return None


def open_image(group: Node, pyramid: int = 0, first_level: int = 0) -> StoredSource:
    image = group.ome["multiscales"][pyramid]
    version = text_of(group.ome.get("version") or image.get("version"))
    if "coordinateSystems" in image:
        raise SourceError(
            f"it is OME-Zarr {version}, whose coordinate systems are not supported; "
            "open one of its arrays, and give the voxel size"
        )
    if not (datasets := image["datasets"]):
        raise SourceError("its multiscales list no datasets")
    limits.check_levels(len(datasets))
    group.place.expect("labels/zarr.json" if group.version == 3 else "labels/.zattrs")
    arrays = group.place.each(lambda dataset: _array(group, dataset["path"]), datasets)
    levels, notes = _described(group, image, arrays)
    if others := len(group.ome["multiscales"]) - 1:
        notes.append(f"It has {others} more pyramid(s); open one by the path of its finest array.")
    title = (group.place / datasets[first_level]["path"] if first_level else group.place).title
    channels = [
        channel(each.get("label"), each.get("color"))
        for each in (group.ome.get("omero") or {}).get("channels") or ()
    ]
    source = StoredSource(
        title, f"OME-Zarr {version}".strip(), levels[first_level:], channels, notes
    )
    source._labels = _labels(group)
    return source


def _array(group: Node, path: object) -> Voxels:
    place = group.place / str(path).lstrip("/")
    node = node_at(place, group.version)
    if node is None or node.array is None:
        raise SourceError(f"there is no zarr array at {place}")
    return voxels_of(place, node.version, node.array)


def _labels(group: Node) -> tuple[Member, ...]:
    place = group.place / "labels"
    node = node_at(place, group.version)
    names = [] if node is None else node.ome.get("labels") or place.folders()
    return tuple(Member(text_of(name), str(place / str(name))) for name in names)


def _described(
    group: Node, image: dict[str, Any], arrays: Sequence[Voxels]
) -> tuple[list[Level], list[str]]:
    finest = arrays[0]
    notes: list[str] = []
    ndim = len(finest.shape)
    axes = [axis if isinstance(axis, dict) else {"name": axis} for axis in image.get("axes") or ()]
    if axes and len(axes) != ndim:
        raise SourceError(f"its metadata names {len(axes)} axes, but its shape is {finest.shape}")
    letters, units = _letters(axes, ndim), [axis.get("unit") for axis in axes]
    is_label = "image-label" in group.ome or group.place.parts[-2:-1] == ("labels",)
    levels = []
    for voxels, dataset in zip(arrays, image["datasets"], strict=True):
        factors = shrink_factors(finest.shape, voxels.shape)
        # Before 0.4 there were no transformations, but COSEM had one of its own.
        older = dataset.get("transform") or {}
        own = dataset.get("coordinateTransformations") or [
            {"type": "scale", "scale": older.get("scale", factors)},
            {"type": "translation", "translation": older.get("translate", [0] * ndim)},
        ]
        size, offset = _composed(
            group, [*own, *(image.get("coordinateTransformations") or ())], ndim
        )
        if min(size) < 0 and not notes:
            notes.append("A scale is negative; the image is not mirrored for it.")
        info = described(
            voxels, letters, calibration_of(letters, size, offset, units or older.get("units"))
        )
        if is_label and info.dtype.kind in "iu":
            info = replace(info, kind="label")
        levels.append(Level(voxels, info))
    return levels, notes


def _letters(axes: Sequence[dict[str, Any]], ndim: int) -> tuple[str, ...]:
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


def _composed(
    group: Node, transforms: Sequence[dict[str, Any]], ndim: int
) -> tuple[tuple[float, ...], tuple[float, ...]]:
    size, offset = np.ones(ndim), np.zeros(ndim)
    for transform in transforms:
        kind = transform["type"]
        if kind == "identity":
            continue
        if kind not in ("scale", "translation"):
            raise SourceError(f"its coordinate transformation {transform} is not supported")
        if kind in transform:
            values = np.asarray(transform[kind], float)
        else:
            stored = _array(group, transform["path"])
            values = stored.read([(slice(0, ndim),)])[0] if stored.shape == (ndim,) else np.empty(0)
        if values.shape != (ndim,):
            raise SourceError(f"its {kind} {transform} does not have {ndim} values")
        if kind == "scale":
            size, offset = size * values, offset * values
        else:
            offset = offset + values
    return tuple(size), tuple(offset)
