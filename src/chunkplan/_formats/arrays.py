"""Other libraries' arrays as sources: one, a pyramid or a stack, and the stores behind them."""

from __future__ import annotations

import contextlib
import json
import math
import mmap
import operator
import re
import time
import weakref
from collections.abc import Iterator, Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from chunkplan._digest import digest
from chunkplan._errors import SourceError
from chunkplan._formats import metadata, zarr
from chunkplan._formats.metadata import RGB, Axis, channel, text_of
from chunkplan._formats.overrides import Overrides
from chunkplan._formats.raw import gone_error, watch_file
from chunkplan._formats.server import load_tensorstore, wait_for
from chunkplan._formats.stored import matching_channels
from chunkplan._formats.tensor import KeyEncoding, watch_region
from chunkplan._formats.voxels import ChunkFolder, Region, shape_of
from chunkplan._graph.keys import array_token, fresh_token, identity
from chunkplan._graph.source import (
    Allocator,
    Channel,
    Files,
    Origin,
    Pace,
    Source,
    Version,
    current_evidence,
)
from chunkplan._grid import ArrayInfo, ChunkGrid, Shape
from chunkplan._grid.box import positions
from chunkplan._secrets import redacted

# Up to this size, an array that is opened twice is compared by content and shares its chunks.
_MAX_BYTES_HASHED = 16 * 2**20
_IN_MEMORY = Pace(batch=128, slots=2, region_bytes=64 * 2**20)
_PACES = {
    # dask goes over its whole graph for each compute, so few and large ones are best.
    "dask": Pace(batch=128, call_bytes=16 * 2**20, region_bytes=16 * 2**20),
    **dict.fromkeys(("h5py", "tensorstore", "zarr"), Pace(region_bytes=16 * 2**20)),
}
"""These go by the array's library. Any other array is asked for a chunk at a time."""
# What a tensorstore's spec says of which voxels it shows, rather than of how it fetches them.
_SELECTING_KEYS = (
    *("driver", "transform", "field", "scale_index", "dtype"),
    *("downsample_factors", "downsample_method"),
)
_METADATA_FILES = {
    "zarr3": "zarr.json",
    "zarr": ".zarray",
    "n5": "attributes.json",
    "neuroglancer_precomputed": "info",
}
"""These go by tensorstore's name for the format."""
_STEPS_PER_AXIS = 4
_REMOTE_STORES = {"zarr.FsspecStore", "zarr.ObjectStore"}
_versions: dict[int, dict[str, Version]] = {}


class ArraySource(Source):
    """A source over anything with `shape`, `dtype` and slicing, or over a list of such."""

    def __init__(self, arrays: Sequence[Any], overrides: Overrides) -> None:
        if not arrays:
            raise SourceError("a pyramid needs at least one level")
        for array in arrays:
            if not all(hasattr(array, name) for name in ("shape", "dtype", "__getitem__")):
                raise SourceError(
                    f"cannot open a {type(array).__name__}: give a path, a URL, an array "
                    "(anything with shape, dtype and slicing) or a list of arrays"
                )
        given = arrays
        self.arrays = arrays = tuple(map(_sliceable, given))
        try:
            shapes = [tuple(map(operator.index, array.shape)) for array in arrays]
            dtypes = [np.dtype(getattr(a.dtype, "numpy_dtype", a.dtype)) for a in arrays]
        except TypeError:
            raise SourceError(
                "an array needs a known shape and a NumPy dtype, "
                f"not {arrays[0].shape} and {arrays[0].dtype}"
            ) from None
        chunks = [_chunks_of(array) for array in arrays]
        names = _axis_names(given[0])
        self._is_stack = len(arrays) > 1 and len(set(shapes)) == 1
        if len(set(dtypes)) > 1:
            what = "stack" if self._is_stack else "pyramid"
            found = list(dict.fromkeys(map(str, dtypes)))
            raise SourceError(f"a {what} has one dtype, not {found}")
        may_be_rgb = not any(names) and overrides.axes is None and overrides.kind in (None, "image")
        # Colours are as many at every level.
        may_be_rgb &= len({shape[-1:] for shape in shapes}) == 1
        is_rgb = may_be_rgb and metadata.colour_axes(shapes[0], dtypes[0]) is not None
        if self._is_stack:
            names = ["", *names]
            shapes = [(len(arrays), *shapes[0])]
            chunks = [chunks[0] and (1, *chunks[0])]
        letters = metadata.colour_axes(shapes[0], dtypes[0]) if is_rgb else names
        axes = metadata.axes_named(letters, len(shapes[0]))
        own_axes = axes[self._is_stack :]
        infos: list[ArrayInfo] = []
        notes = [
            f"Its axis {name} is called {letter}."
            for name, letter in zip(names, axes, strict=False)
            if metadata.letter_for(name) not in ("", letter)
        ]
        for array, dtype, shape, chunk_shape in zip(given, dtypes, shapes, chunks, strict=False):
            factors = metadata.shrink_factors(shapes[0], shape)
            info = metadata.plain_info(shape, dtype, chunk_shape or shape, axes)
            if infos:
                sizes = tuple(np.multiply(infos[0].voxel_size, factors))
                info = replace(info, voxel_size=sizes, offset=infos[0].offset, units=infos[0].units)
            if metadata.is_xarray(array):
                info = metadata.calibrated(info, _xarray_calibration(array, own_axes, notes))
            infos.append(info)
        self.infos = overrides.applied(infos, has_chunks=all(chunks))
        self.origin = Origin(None, Overrides().applied(infos, has_chunks=all(chunks)))
        self.format = type(given[0]).__name__
        self.name = _own_name(given[0]) or f"{self.format} {shapes[0]}"
        self.notes = tuple(dict.fromkeys(notes))
        if metadata.is_xarray(given[0]):
            channels = matching_channels(_xarray_channels(given[0], own_axes), infos[0])
            self.channels = overrides.channels_left(channels, infos[0], self.infos[0])
        elif is_rgb and dtypes[0] == np.uint8:
            self.channels = RGB[: shapes[0][-1]]
        is_large = self._is_stack and math.prod(shapes[0]) * dtypes[0].itemsize > _MAX_BYTES_HASHED
        self.contents = [fresh_token() if is_large else _token(array) for array in arrays]
        self.token = digest(self.contents, self.infos)
        self.storage = tuple(chunks)
        self.opened_ns = time.time_ns()
        self.is_in_memory = any(
            isinstance(getattr(each, "_data", each), np.ndarray) for each in arrays
        )
        self._watchers = list(map(_Watcher, arrays))
        self.version = _version_of(arrays[0], digest(self.contents))
        if self.version.ending is not None:
            # It was edited and changed back, and chunks from between may be held.
            self.token = fresh_token()
            self.version = Version()
        if all(type(array) is np.ndarray for array in arrays):
            self.pace = _IN_MEMORY
        else:
            library = "dask" if _is_dask(arrays[0]) else type(arrays[0]).__module__
            self.pace = _PACES.get(library.partition(".")[0], Pace())

    def may_be_edited(self) -> bool:
        """Say whether a NumPy array may have been edited. Only a small one can be ruled out."""
        pairs = zip(self.arrays, self.contents, strict=True)
        return any(isinstance(each, np.ndarray) and _token(each) != was for each, was in pairs)

    def read_regions(
        self, level: int, regions: Sequence[tuple[slice, ...]], empty: Allocator = np.empty
    ) -> list[NDArray[Any]]:
        if not self._is_stack:
            return self._read_array(level, regions, empty)
        stacks = [empty(shape_of(region), self.infos[0].dtype) for region in regions]
        for stack, region in zip(stacks, regions, strict=True):
            for place, number in enumerate(positions(region[0])):
                stack[place] = self._read_array(number, [region[1:]], np.empty)[0]
        return stacks

    def _read_array(
        self, number: int, regions: Sequence[Region], empty: Allocator
    ) -> list[NDArray[Any]]:
        array = self.arrays[number]
        dtype = self.infos[0].dtype
        self._watchers[number].watch(regions)
        parts = [array[region] for region in regions]
        if _is_dask(array):
            from dask.base import compute

            # The engine already reads side by side, and must know which thread is waiting.
            parts = list(compute(*parts, scheduler="synchronous"))
        copies = []
        for part in map(_on_host, parts):
            copies.append(empty(part.shape, dtype))
            copies[-1][...] = part
        return copies


def _sliceable(array: Any) -> Any:
    if metadata.is_xarray(array):
        # `data` would load an array that xarray reads lazily from a file.
        is_lazy = not (array.chunks or getattr(array.variable, "_in_memory", False))
        return array.variable if is_lazy else array.data
    # A slice of a tensorstore keeps its parent's coordinates.
    return array.translate_to[0] if hasattr(array, "translate_to") else array


def _axis_names(array: Any) -> list[object]:
    """Return xarray's dimensions, h5py's labels or the labels of tensorstore's domain."""
    names = getattr(array, "dims", None) or getattr(getattr(array, "domain", None), "labels", ())
    return [getattr(name, "label", name) for name in names]


def _own_name(array: Any) -> str:
    name = getattr(array, "name", None)
    # dask ends a name that nobody chose with a hash.
    if not isinstance(name, str) or re.search("[0-9a-f]{32}$", name):
        return ""
    return redacted(text_of(name), is_address=True).strip("/")


def _xarray_calibration(array: Any, axes: Sequence[str], notes: list[str]) -> dict[str, Axis]:
    calibration: dict[str, Axis] = {}
    for name, letter in zip(array.dims, axes, strict=True):
        if letter != "c" and name in array.coords:
            values = array.coords[name]
            calibration |= metadata.axis_from_coordinates(letter, name, values, values.attrs, notes)
    return calibration


def _xarray_channels(array: Any, axes: Sequence[str]) -> list[Channel]:
    name = dict(zip(axes, array.dims, strict=True)).get("c")
    labels = array.coords[name].values if name in array.coords else ()
    return [channel(str(each)) for each in labels]


def _is_dask(array: Any) -> bool:
    return hasattr(array, "__dask_graph__") and array.__dask_graph__() is not None


def _on_host(part: Any) -> NDArray[Any]:
    return np.asarray(part.get() if hasattr(part, "__cuda_array_interface__") else part)


def _chunks_of(array: Any) -> Shape | None:
    """Return the chunk shape from zarr's or h5py's shape, dask's sizes or tensorstore's layout."""
    layout = getattr(array, "chunk_layout", None)
    chunks = layout.read_chunk.shape if layout is not None else getattr(array, "chunks", None)
    if not isinstance(chunks, tuple | list) or len(chunks) != len(array.shape):
        return None
    sides = [max(side) if isinstance(side, tuple) else side for side in chunks]
    return tuple(map(int, sides)) if all(sides) else None


def _version_of(array: Any, contents: str) -> Version:
    """Return one version for all openings of an array that share their chunks."""
    if type(array) is not np.ndarray or array.nbytes > _MAX_BYTES_HASHED:
        return Version()
    if id(array) not in _versions:
        weakref.finalize(array, _versions.pop, id(array), None)
    return _versions.setdefault(id(array), {}).setdefault(contents, Version())


def _token(array: Any) -> str:
    # An array can change, so a second opening must not be served the first one's chunks.
    if type(array) is np.ndarray and array.nbytes <= _MAX_BYTES_HASHED:
        return identity(array) + array_token(array)
    return fresh_token()


# The store behind an array. No voxel is read to find it.


class Backing(NamedTuple):
    """The files that hold an array's voxels."""

    files: Files
    is_sure: bool = True
    """It is false if the voxels could change with no trace in those files."""


def backing_of(array: Any) -> Backing | None:
    kinds = _kinds_of(array)
    # It may be closed, or from a version that keeps these things elsewhere.
    with contextlib.suppress(Exception):
        if isinstance(array, np.ndarray):
            return _memmap_backing(array)
        if kinds & {"zarr.Array", "zarr.AsyncArray"}:
            return _zarr_backing(array)
        if "h5py.Dataset" in kinds:
            return _hdf5_backing(array)
        if "tensorstore.TensorStore" in kinds:
            return _tensorstore_backing(array)
        if "xarray.Variable" in kinds and not array._in_memory and not array.chunks:  # noqa: SLF001
            path = Path(array.encoding["source"]).absolute()
            return Backing(Files((path,)), is_sure=False) if path.is_file() else None
    return None


def chunk_folder_of(array: Any) -> ChunkFolder | None:
    """Return the folder of a zarr array that zarr-python or tensorstore shows as it is stored."""
    if (backing := backing_of(array)) is None:
        return None
    path = backing.files.paths[0]
    # tensorstore shows N5 with x first, so its spans would not be those of our own reader.
    is_zarr = any((path / name).is_file() for name in ("zarr.json", ".zarray"))
    if not is_zarr or (layout := _layout_of(array)) is None or not layout.is_whole:
        return None
    return ChunkFolder(path, ChunkGrid(layout.shape, layout.file_shape), layout.keys.names_under)


def _kinds_of(thing: object) -> set[str]:
    """Name an object's classes by package, such as "zarr.Array", without importing any."""
    return {f"{each.__module__.partition('.')[0]}.{each.__name__}" for each in type(thing).__mro__}


def _memmap_backing(array: Any) -> Backing | None:
    whole = array
    while whole is not None and not isinstance(getattr(whole, "base", None), mmap.mmap):
        whole = getattr(whole, "base", None)
    if not isinstance(whole, np.memmap) or not (path := Path(whole.filename or "")).is_file():
        return None
    # A view's own `offset` is that of the map that it was cut from.
    offset = whole.offset + array.ctypes.data - whole.ctypes.data
    part = json.dumps([offset, array.dtype.str, array.shape, array.strides])
    # Writing to a map does not always touch the file's time.
    return Backing(Files((path,), part), is_sure=whole.mode == "r")


def _zarr_backing(array: Any) -> Backing | None:
    store = array.store
    while hasattr(store, "_store"):
        store = store._store  # noqa: SLF001
    is_local = "file" in getattr(getattr(store, "fs", None), "protocol", ("file",))
    root = getattr(store, "root", None) or store.path
    if not is_local or not isinstance(root, str | Path):
        return None
    if (root := Path(root).absolute()).is_file():
        return Backing(Files((root,), array.path))
    path = root / array.path
    has_metadata = any((path / name).is_file() for name in ("zarr.json", ".zarray"))
    return Backing(Files((path,))) if has_metadata else None


def _hdf5_backing(dataset: Any) -> Backing | None:
    from chunkplan._formats.hdf5 import files_of

    file = dataset.file
    if not (path := Path(file.filename).absolute()).is_file():
        return None
    files = Files((path,), dataset.name.strip("/"), linked=partial(files_of, dataset))
    return Backing(files, is_sure=file.mode == "r")


def _tensorstore_backing(store: Any) -> Backing | None:
    # The spec of one in memory would hold all its voxels.
    if store.kvstore is None:
        return None
    spec = store.spec(minimal_spec=True).to_json()
    choices = [{key: each[key] for key in _SELECTING_KEYS if key in each} for each in _layers(spec)]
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


class _Watcher:
    """A `_Watcher` checks an array's store, as its library takes a lost one for zeros."""

    def __init__(self, array: Any) -> None:
        self.array = array
        self._is_zarr = "zarr.Array" in _kinds_of(array)
        self._is_tensorstore = "tensorstore.TensorStore" in _kinds_of(array)
        self._wrapped = list(map(_Watcher, _wrapped_by(array)))
        backing = None if isinstance(array, np.ndarray) else backing_of(array)
        self._path = path = backing.files.paths[0] if backing else None
        files = [path / name for name in _METADATA_FILES.values()] if path else []
        self._metadata = next(filter(Path.is_file, files), None)
        self._layout = _layout_of(array) if self._metadata else None

    def __reduce__(self) -> tuple[type[_Watcher], tuple[Any]]:
        """Look at the array anew in a worker, which may get it as another kind."""
        return _Watcher, (self.array,)

    def watch(self, regions: Sequence[Region] | None) -> None:
        """Check the store before regions are read. None stands for regions that are not known."""
        for each in self._wrapped:
            # Which part of it dask or xarray reads can be told only if they keep its shape.
            is_alike = getattr(each.array, "shape", None) == getattr(self.array, "shape", ())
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
        elif self._is_zarr and _kinds_of(self.array.store) & _REMOTE_STORES:
            current_evidence().files[self] = partial(_check_remote_zarr, self.array)
        elif self._is_tensorstore and self.array.kvstore is not None:
            current_evidence().files[self] = partial(_check_remote_tensorstore, self.array)


def _wrapped_by(array: Any) -> list[Any]:
    """Return the arrays that an array of dask or xarray reads."""
    if type(array).__module__.startswith("xarray."):
        inner = (getattr(array, name, None) for name in ("_data", "array", "_array"))
        return [each for each in inner if each is not None][:1]
    layers = getattr(getattr(array, "dask", None), "layers", {})
    return [layers[name].get(name) for name in layers if str(name).startswith("original-")]


def _all_over(shape: Shape) -> Region:
    """Return a strided region that samples the whole of an array."""
    return tuple(slice(0, side, max(1, (side - 1) // _STEPS_PER_AXIS)) for side in shape)


class _Layout(NamedTuple):
    """How an array's voxels are spread over chunk files."""

    keys: KeyEncoding
    file_shape: Shape
    itemsize: int
    shape: Shape
    is_whole: bool
    """It is false for a crop or a transposition, whose voxels' places do not tell their files."""


def _layout_of(array: Any) -> _Layout | None:
    is_whole = True
    if "tensorstore.TensorStore" in _kinds_of(array):
        spec = array.spec().to_json()
        driver = spec["driver"]
        if driver not in ("zarr3", "zarr", "n5"):
            return None
        fields = spec["metadata"]
        is_whole = not ("output" in spec.pop("transform", {}) or any(array.origin))
        array = load_tensorstore().Spec(spec)
        file_shape = array.chunk_layout.write_chunk.shape
        dtype = array.dtype.numpy_dtype
    elif "zarr.Array" in _kinds_of(array):
        driver = "zarr" if array.metadata.zarr_format == 2 else "zarr3"
        fields = array.metadata.to_dict()
        file_shape = array.shards or array.chunks
        dtype = array.dtype
    else:
        return None
    separator = "/" if driver == "n5" else fields.get("dimension_separator", ".")
    keys = zarr.v3_keys(fields) if driver == "zarr3" else KeyEncoding("", separator)
    return _Layout(keys, file_shape, dtype.itemsize, array.shape, is_whole)


def _check_remote_zarr(array: Any) -> None:
    from zarr.core.sync import sync

    file = array.store_path / (".zarray" if array.metadata.zarr_format == 2 else "zarr.json")
    if not sync(file.exists()):
        raise gone_error(f"the zarr array {array.name}")


def _check_remote_tensorstore(array: Any) -> None:
    if array.kvstore.spec().to_json()["driver"] not in ("http", "s3", "gcs"):
        return
    name = _METADATA_FILES.get(array.spec(minimal_spec=True).to_json()["driver"])
    if name and wait_for(array.kvstore.read(name), name).state != "value":
        raise gone_error(array.kvstore.url)
