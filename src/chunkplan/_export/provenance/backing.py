"""The local files behind another library's array. No voxel is read, and no library imported."""

from __future__ import annotations

import contextlib
import json
import mmap
from collections.abc import Iterator
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from chunkplan._export.provenance.canonical import name_of
from chunkplan._graph.source import Files

# What a tensorstore's spec says of which voxels it shows, rather than of how it fetches them.
_CHOOSING = (
    *("driver", "transform", "field", "scale_index", "dtype"),
    *("downsample_factors", "downsample_method"),
)


class Backing(NamedTuple):
    files: Files
    is_sure: bool = True
    """False if its voxels could change with no trace in those files."""


def backing_of(array: Any) -> Backing | None:
    kinds = set(map(name_of, type(array).__mro__))
    # It may be closed, or from a version that keeps these things elsewhere.
    with contextlib.suppress(Exception):
        if isinstance(array, np.ndarray):
            return _mapped(array)
        if kinds & {"zarr.Array", "zarr.AsyncArray"}:
            return _zarr(array)
        if "h5py.Dataset" in kinds:
            return _hdf5(array)
        if "tensorstore.TensorStore" in kinds:
            return _tensorstore(array)
        if "xarray.Variable" in kinds and not array._in_memory and not array.chunks:
            path = Path(array.encoding["source"]).absolute()
            return Backing(Files((path,)), is_sure=False) if path.is_file() else None
    return None


def _mapped(array: Any) -> Backing | None:
    """A view's own `offset` is that of the map that it was cut from."""
    whole = array
    while whole is not None and not isinstance(getattr(whole, "base", None), mmap.mmap):
        whole = getattr(whole, "base", None)
    if not isinstance(whole, np.memmap) or not (path := Path(whole.filename or "")).is_file():
        return None
    offset = whole.offset + array.ctypes.data - whole.ctypes.data
    part = json.dumps([offset, array.dtype.str, array.shape, array.strides])
    # Writing to a map does not always touch the file's time.
    return Backing(Files((path,), part), is_sure=whole.mode == "r")


def _zarr(array: Any) -> Backing | None:
    store = array.store
    while hasattr(store, "_store"):
        store = store._store
    is_local = "file" in getattr(getattr(store, "fs", None), "protocol", ("file",))
    root = getattr(store, "root", None) or store.path
    if not is_local or not isinstance(root, str | Path):
        return None
    if (root := Path(root).absolute()).is_file():
        return Backing(Files((root,), array.path))
    path = root / array.path
    has_metadata = any((path / name).is_file() for name in ("zarr.json", ".zarray"))
    return Backing(Files((path,))) if has_metadata else None


def _hdf5(dataset: Any) -> Backing | None:
    from chunkplan._formats.hdf5.links import files_of

    file = dataset.file
    if not (path := Path(file.filename).absolute()).is_file():
        return None
    files = Files((path,), dataset.name.strip("/"), linked=partial(files_of, dataset))
    return Backing(files, is_sure=file.mode == "r")


def _tensorstore(store: Any) -> Backing | None:
    # The spec of one in memory would hold all its voxels.
    if store.kvstore is None:
        return None
    spec, choices = store.spec(minimal_spec=True).to_json(), []
    for layer in _layers(spec):
        choices.append({key: layer[key] for key in _CHOOSING if key in layer})
    keys = list(_layers(store.kvstore.spec().to_json()))
    if keys[-1]["driver"] != "file":
        return None
    choices += [{"path": each.get("path")} for each in keys[:-1]]
    files = Files((Path(keys[-1]["path"]).absolute(),), json.dumps(choices, sort_keys=True))
    return Backing(files, is_sure=store.transaction is None)


def _layers(spec: Any) -> Iterator[dict[str, Any]]:
    while isinstance(spec, dict):
        yield spec
        spec = spec.get("base")
