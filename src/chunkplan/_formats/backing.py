"""The store behind another library's array. No voxel is read."""

from __future__ import annotations

import contextlib
import json
import math
import mmap
from collections.abc import Iterator, Sequence
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from chunkplan._formats.remote import awaited, load_tensorstore
from chunkplan._formats.tensor import Keys, watch_region
from chunkplan._formats.voxels import Region, shape_of
from chunkplan._formats.watch import gone, watch_file
from chunkplan._formats.zarr.array import keys_of
from chunkplan._graph.source import Files
from chunkplan._graph.versions import current_evidence
from chunkplan._grid import Shape

# What a tensorstore's spec says of which voxels it shows, rather than of how it fetches them.
_CHOOSING = (
    *("driver", "transform", "field", "scale_index", "dtype"),
    *("downsample_factors", "downsample_method"),
)
_METADATA = {
    "zarr3": "zarr.json",
    "zarr": ".zarray",
    "n5": "attributes.json",
    "neuroglancer_precomputed": "info",
}
"""By tensorstore's name for the format."""
_STEPS_PER_AXIS = 4
_REMOTE_STORES = {"zarr.FsspecStore", "zarr.ObjectStore"}


class Backing(NamedTuple):
    files: Files
    is_sure: bool = True
    """False if its voxels could change with no trace in those files."""


class _Layout(NamedTuple):
    keys: Keys
    file_shape: Shape
    itemsize: int
    shape: Shape
    is_whole: bool
    """False for a crop or a transposition, whose voxels' places do not tell their files."""


def backing_of(array: Any) -> Backing | None:
    kinds = _kinds_of(array)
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


class Watcher:
    """Checks the store behind an array, whose library would take one that has gone for zeros."""

    def __init__(self, array: Any) -> None:
        self._array = array
        self._is_zarr = "zarr.Array" in _kinds_of(array)
        self._is_tensorstore = "tensorstore.TensorStore" in _kinds_of(array)
        self._wrapped = list(map(Watcher, _wrapped_by(array)))
        backing = None if isinstance(array, np.ndarray) else backing_of(array)
        self._path = path = backing.files.paths[0] if backing else None
        files = [path / name for name in _METADATA.values()] if path else []
        self._metadata = next(filter(Path.is_file, files), None)
        self._layout = _layout_of(array) if self._metadata else None

    def __reduce__(self) -> tuple[type[Watcher], tuple[Any]]:
        """An array may reach a worker as another kind."""
        return Watcher, (self._array,)

    def watch(self, regions: Sequence[Region] | None) -> None:
        """Before they are read. None stands for regions that are not known."""
        for each in self._wrapped:
            # Which part of it dask or xarray reads can be told only if they keep its shape.
            is_alike = getattr(each._array, "shape", None) == getattr(self._array, "shape", ())
            each.watch(regions if is_alike else None)
        if self._is_tensorstore:
            load_tensorstore()
        if self._metadata is not None:
            watch_file(self._metadata)
            if (layout := self._layout) is not None:
                folder = str(self._path)
                for region in regions if regions and layout.is_whole else ():
                    size = math.prod(shape_of(region)) * layout.itemsize
                    watch_region(folder, layout.keys, layout.file_shape, region, size)
                if regions is None or not layout.is_whole:
                    watch_region(folder, layout.keys, layout.file_shape, _all_over(layout.shape), 0)
        # A file that is open stays readable when it is moved.
        elif self._path is not None and self._path.is_file():
            watch_file(self._path)
        elif self._is_zarr and _kinds_of(self._array.store) & _REMOTE_STORES:
            current_evidence().files[self] = partial(_check_remote_zarr, self._array)
        elif self._is_tensorstore and self._array.kvstore is not None:
            current_evidence().files[self] = partial(_check_remote_tensorstore, self._array)


def _wrapped_by(array: Any) -> list[Any]:
    """The arrays that one of dask or xarray reads."""
    if type(array).__module__.startswith("xarray."):
        inner = (getattr(array, name, None) for name in ("_data", "array", "_array"))
        return [each for each in inner if each is not None][:1]
    layers = getattr(getattr(array, "dask", None), "layers", {})
    return [layers[name].get(name) for name in layers if str(name).startswith("original-")]


def _all_over(shape: Shape) -> Region:
    return tuple(slice(0, side, max(1, (side - 1) // _STEPS_PER_AXIS)) for side in shape)


def _layout_of(array: Any) -> _Layout | None:
    is_whole = True
    if "tensorstore.TensorStore" in _kinds_of(array):
        spec = array.spec().to_json()
        driver = spec["driver"]
        if driver not in ("zarr3", "zarr", "n5"):
            return None
        metadata = spec["metadata"]
        is_whole = not ("output" in spec.pop("transform", {}) or any(array.origin))
        array = load_tensorstore().Spec(spec)
        file_shape, dtype = array.chunk_layout.write_chunk.shape, array.dtype.numpy_dtype
    elif "zarr.Array" in _kinds_of(array):
        driver = "zarr" if array.metadata.zarr_format == 2 else "zarr3"
        metadata = array.metadata.to_dict()
        file_shape, dtype = array.shards or array.chunks, array.dtype
    else:
        return None
    separator = "/" if driver == "n5" else metadata.get("dimension_separator", ".")
    keys = keys_of(metadata) if driver == "zarr3" else Keys("", separator)
    return _Layout(keys, file_shape, dtype.itemsize, array.shape, is_whole)


def _check_remote_zarr(array: Any) -> None:
    from zarr.core.sync import sync

    metadata = array.store_path / (".zarray" if array.metadata.zarr_format == 2 else "zarr.json")
    if not sync(metadata.exists()):
        raise gone(f"the zarr array {array.name}")


def _check_remote_tensorstore(array: Any) -> None:
    if array.kvstore.spec().to_json()["driver"] not in ("http", "s3", "gcs"):
        return
    name = _METADATA.get(array.spec(minimal_spec=True).to_json()["driver"])
    if name and awaited(array.kvstore.read(name), name).state != "value":
        raise gone(array.kvstore.url)


def _kinds_of(thing: object) -> set[str]:
    """Each class by its package and its name."""
    return {f"{each.__module__.partition('.')[0]}.{each.__name__}" for each in type(thing).__mro__}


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
