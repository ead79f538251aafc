"""The images in an HDF5 file."""

from __future__ import annotations

from collections.abc import Iterator
from pathlib import Path
from typing import Any

import h5py
import numpy as np

from chunkplan._errors import SourceError
from chunkplan._formats import attributes, limits
from chunkplan._formats.hdf5 import imaris
from chunkplan._formats.hdf5.dataset import DatasetVoxels, opened
from chunkplan._formats.metadata import axes_named, calibration_of, described, text_of
from chunkplan._formats.stored import Level, StoredSource, only, summary
from chunkplan._graph.source import Member


def open_file(path: Path, inner: str) -> StoredSource:
    with opened(path) as file:
        if imaris.claims(file, inner):
            return imaris.open_image(path, file, inner)
        if (found := file.get(inner or "/")) is None:
            names = ", ".join(name for name, _ in _images(file, ""))
            raise SourceError(
                f"there is no {inner} in {path.name}, which has: {names or 'no image'}"
            )
        if isinstance(found, h5py.Group):
            members = [
                Member(name, f"{path}/{name}", summary(each.shape, each.dtype))
                for name, each in _images(found, inner)
            ]
            inner = only(members, path / inner).name
        if not isinstance(dataset := file[inner], h5py.Dataset):
            raise SourceError(f"{inner} is not a dataset")
        voxels = DatasetVoxels(path, inner, dataset)
        name = f"{path.name}/{inner}"
        if "axistags" in dataset.attrs:
            return StoredSource(name, "ilastik HDF5", [_tagged(voxels, dataset.attrs["axistags"])])
        values = {
            key: _plain(dataset.attrs[key]) for key in attributes.NAMES if key in dataset.attrs
        }
        level = attributes.plain_level(
            voxels, values, _plain(dataset.attrs.get("DIMENSION_LABELS"))
        )
        return StoredSource(name, "HDF5", [level])


def _plain(value: Any) -> Any:
    value = value.tolist() if isinstance(value, np.ndarray | np.generic) else value
    return text_of(value) if isinstance(value, bytes) else value


def _tagged(voxels: DatasetVoxels, text: Any) -> Level:
    tags = limits.parsed_json(text, "its axistags")["axes"]
    if len(tags) != len(voxels.shape):
        raise SourceError(f"its axistags name {len(tags)} axes, but its shape is {voxels.shape}")
    axes = axes_named([tag["key"] for tag in tags], len(tags))
    sizes, units = ([tag.get(key) for tag in tags] for key in ("resolution", "unit"))
    return Level(voxels, described(voxels, axes, calibration_of(axes, sizes, None, units)))


def _images(top: Any, prefix: str) -> Iterator[tuple[str, Any]]:
    """Unlike `visititems`, it follows links to other files."""
    from natsort import natsorted

    seen, groups, count = {top}, [(prefix, top)], 0
    for path, group in groups:
        count += len(group)
        if count > limits.MOST_SEARCHED or path.count("/") >= limits.MOST_NESTING:
            raise SourceError(
                f"the search for images stops at {limits.MOST_SEARCHED:,} entries or "
                f"{limits.MOST_NESTING} nested groups; add the dataset's name to the path"
            )
        for name in natsorted(group, key=str):
            try:
                member = group[name]
            except (KeyError, RuntimeError, OSError):
                # A link that leads nowhere.
                continue
            if member in seen:
                continue
            seen.add(member)
            if isinstance(member, h5py.Group):
                groups.append((f"{path}/{name}".lstrip("/"), member))
            elif (
                isinstance(member, h5py.Dataset)
                and member.ndim > 1
                and member.dtype.kind in "biufc"
                and member.size
            ):
                yield f"{path}/{name}".lstrip("/"), member
