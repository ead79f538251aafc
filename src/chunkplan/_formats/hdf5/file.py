"""The images in an HDF5 file."""

from __future__ import annotations

from collections.abc import Iterator
from functools import partial
from pathlib import Path
from typing import Any

import h5py
import numpy as np

from chunkplan._errors import SourceError
from chunkplan._formats import attributes, limits
from chunkplan._formats.hdf5 import imaris
from chunkplan._formats.hdf5.dataset import DatasetVoxels
from chunkplan._formats.hdf5.links import files_on_the_way
from chunkplan._formats.members import only, summary
from chunkplan._formats.stored import StoredSource
from chunkplan._formats.voxels import Voxels
from chunkplan._graph.source import Files, Member

# HDF5's own convention for colour images.
_INTERLACED = {"INTERLACE_PIXEL": "yxc", "INTERLACE_PLANE": "cyx"}


def open_image(path: Path, file: Any, inner: str) -> StoredSource:
    if imaris.claims(file, inner):
        return imaris.open_image(path, file, inner)
    if (found := file.get(inner) if inner else file) is None:
        names = ", ".join(name for name, _ in _images(file, ""))
        raise SourceError(f"there is no {inner} in {path.name}, which has: {names or 'no image'}")
    if isinstance(found, h5py.Group):
        members = [Member(name, f"{path}/{name}", what) for name, what in _images(found, inner)]
        inner = only(members, path / inner).name
    if not isinstance(dataset := file.get(inner), h5py.Dataset):
        raise SourceError(f"{inner} is not a dataset, or is a link to one that is missing")
    files = Files((path,), inner.strip("/"), linked=partial(files_on_the_way, path, inner))
    voxels = DatasetVoxels(path, inner, dataset)
    return _source(f"{path.name}/{inner}", voxels, dataset.attrs, files)


def _source(name: str, voxels: Voxels, stored: Any, files: Files) -> StoredSource:
    keys = attributes.NAMES | {"DIMENSION_LABELS", "INTERLACE_MODE"}
    values = {key: _plain(stored[key]) for key in stored if key in keys}
    names = values.get("DIMENSION_LABELS") or _INTERLACED.get(str(values.get("INTERLACE_MODE")))
    notes: list[str] = []
    level = attributes.plain_level(voxels, values, names, notes)
    channels = attributes.channels_of(values, level.info)
    format_name = "ilastik HDF5" if "axistags" in values else "HDF5"
    return StoredSource(name, format_name, [level], channels, notes, files=files)


def _plain(value: Any) -> Any:
    value = value.tolist() if isinstance(value, np.ndarray | np.generic) else value
    return value.decode(errors="replace") if isinstance(value, bytes) else value


def _images(top: Any, prefix: str) -> Iterator[tuple[str, str]]:
    """Each one's path, and what it is. Unlike `visititems`, it follows links to other files."""
    from natsort import natsorted

    seen, groups, count = {top}, [(prefix, top)], 0
    for above, group in groups:
        count += len(group)
        if count > limits.MOST_SEARCHED or above.count("/") >= limits.MOST_NESTING:
            raise SourceError(
                f"the search for images stops at {limits.MOST_SEARCHED:,} entries or "
                f"{limits.MOST_NESTING} nested groups; add the dataset's name to the path"
            )
        for name in natsorted(group, key=str) if len(group) > 1 else group:
            path = f"{above}/{name}".lstrip("/")
            try:
                member = group[name]
            except (KeyError, RuntimeError, OSError):
                # It is listed, or a thumbnail beside it would pass for the file's one image.
                if isinstance(link := group.get(name, getlink=True), h5py.ExternalLink):
                    yield path, f"in {link.filename}, which is missing"
                continue
            if member not in seen and isinstance(member, h5py.Group):
                groups.append((path, member))
            elif member not in seen and _is_image(member):
                yield path, summary(member.shape, member.dtype)
            seen.add(member)


def _is_image(member: Any) -> bool:
    is_numbers = isinstance(member, h5py.Dataset) and member.dtype.kind in "biufc"
    return bool(is_numbers and member.ndim > 1 and member.size)
