"""Open a source."""

from __future__ import annotations

import os
import re
from collections.abc import Sequence
from pathlib import Path
from typing import Any
from urllib.parse import urlsplit

from chunkplan._errors import InputError, SourceError
from chunkplan._formats.arrays import ArraySource
from chunkplan._formats.overrides import Overrides
from chunkplan._formats.synthetic import CellsSource
from chunkplan._formats.zarr import ZarrSource, is_zarr
from chunkplan._graph.source import Source
from chunkplan._grid import Kind


def open(  # noqa: A001
    target: Any,
    axes: str | Sequence[str] | None = None,
    voxel_size: float | Sequence[float] | None = None,
    units: str | Sequence[str | None] | None = None,
    chunks: int | Sequence[int] | None = None,
    kind: Kind | None = None,
) -> Source:
    """Open a volume, reading only its metadata.

    Parameters
    ----------
    target : str, path, array-like or list of array-likes
        An OME-Zarr or zarr folder, ``"synthetic://cells?shape=4096,16384,16384"``, anything
        with `shape`, `dtype` and slicing, or a pyramid of such arrays, finest first.
    axes : str, optional
        Letters from ``t c z y x``. An array that names none ends in ``z y x``.
    voxel_size, units, chunks : optional
        One value, one per spatial axis or one per axis. They override the metadata.
    kind : {"image", "label", "mask"}, optional
    """
    return open_with(target, Overrides(axes, voxel_size, units, chunks, kind))


def open_with(target: Any, overrides: Overrides) -> Source:
    if isinstance(target, Source):
        if any(value is not None for value in vars(overrides).values()):
            raise InputError("this source is open already; open its path or array to change it")
        return target
    if isinstance(target, str | os.PathLike):
        return _open_named(os.fspath(target), overrides)
    return ArraySource(target if isinstance(target, Sequence) else [target], overrides)


def _open_named(name: str, overrides: Overrides) -> Source:
    if match := re.match(r"(\w[\w+.-]+)://", name):
        scheme = match[1].lower()
        try:
            url = urlsplit(name)
        except ValueError as error:
            raise SourceError(f"cannot open {name}: {error}") from None
        if scheme == "synthetic":
            return CellsSource(name, overrides)
        if scheme != "file":
            raise SourceError(f"cannot open {name}: {scheme}:// is not supported")
        from urllib.request import url2pathname

        name = url2pathname(url.path)
    try:
        path = Path(name).expanduser().resolve()
        exists = bool(name) and path.exists()
        is_store = exists and is_zarr(path)
    except (OSError, ValueError, RuntimeError) as error:
        raise SourceError(f"cannot open {name}: {error}") from error
    if not exists:
        raise SourceError(f"cannot open {name}: no such file or folder")
    if not is_store:
        raise SourceError(
            f"cannot open {name}: it is not a zarr or OME-Zarr folder. "
            "Open other formats in napari and choose the layer in the widget"
        )
    return ZarrSource(path, overrides)
