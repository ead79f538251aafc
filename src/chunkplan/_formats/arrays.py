"""Any array-like, or a pyramid or a stack of them."""

from __future__ import annotations

import math
import operator
import re
import time
import weakref
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import numpy as np
from numpy.typing import NDArray

from chunkplan._digest import digest
from chunkplan._errors import SourceError
from chunkplan._formats import labelled
from chunkplan._formats.backing import Watcher
from chunkplan._formats.metadata import (
    RGB,
    axes_named,
    calibrated,
    colour_axes,
    letter_for,
    plain_info,
    shrink_factors,
    text_of,
)
from chunkplan._formats.overrides import Overrides
from chunkplan._formats.stored import fitting
from chunkplan._formats.voxels import Region, shape_of
from chunkplan._graph.keys import array_token, fresh_token, identity
from chunkplan._graph.source import Allocator, Origin, Pace, Source
from chunkplan._graph.versions import Version
from chunkplan._grid import ArrayInfo, Shape
from chunkplan._grid.strided import positions
from chunkplan._secrets import redacted

# Up to this size, an array that is opened twice is compared by content and shares its chunks.
_MOST_BYTES_HASHED = 16 * 2**20
_IN_MEMORY = Pace(batch=128, slots=2, region_bytes=64 * 2**20)
_PACES = {
    # dask goes over its whole graph for each compute, so few and large ones are best.
    "dask": Pace(batch=128, call_bytes=16 * 2**20, region_bytes=16 * 2**20),
    **dict.fromkeys(("h5py", "tensorstore", "zarr"), Pace(region_bytes=16 * 2**20)),
}
"""By the array's library. Any other array is asked for a chunk at a time."""
_versions: dict[int, dict[str, Version]] = {}


class ArraySource(Source):
    def __init__(self, arrays: Sequence[Any], overrides: Overrides) -> None:
        if not arrays:
            raise SourceError("a pyramid needs at least one level")
        for array in arrays:
            if not is_array_like(array):
                raise SourceError(
                    f"cannot open a {type(array).__name__}: give a path, a URL, an array "
                    "(anything with shape, dtype and slicing) or a list of arrays"
                )
        given, self._arrays = arrays, tuple(map(_sliceable, arrays))
        arrays = self._arrays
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
            raise SourceError(
                f"a {what} has one dtype, not {list(dict.fromkeys(map(str, dtypes)))}"
            )
        may_be_rgb = not any(names) and overrides.axes is None and overrides.kind in (None, "image")
        # Colours are as many at every level.
        may_be_rgb &= len({shape[-1:] for shape in shapes}) == 1
        is_rgb = may_be_rgb and colour_axes(shapes[0], dtypes[0]) is not None
        if self._is_stack:
            names = ["", *names]
            shapes = [(len(arrays), *shapes[0])]
            chunks = [chunks[0] and (1, *chunks[0])]
        axes = axes_named(colour_axes(shapes[0], dtypes[0]) if is_rgb else names, len(shapes[0]))
        own_axes = axes[self._is_stack :]
        infos: list[ArrayInfo] = []
        notes = [
            f"Its axis {name} is called {letter}."
            for name, letter in zip(names, axes, strict=False)
            if letter_for(name) not in ("", letter)
        ]
        for array, dtype, shape, chunk_shape in zip(given, dtypes, shapes, chunks, strict=False):
            factors = shrink_factors(shapes[0], shape)
            info = plain_info(shape, dtype, chunk_shape or shape, axes)
            if infos:
                sizes = tuple(np.multiply(infos[0].voxel_size, factors))
                info = replace(info, voxel_size=sizes, offset=infos[0].offset, units=infos[0].units)
            if labelled.is_labelled(array):
                info = calibrated(info, labelled.calibration_of(array, own_axes, notes))
            infos.append(info)
        self._infos = overrides.applied(infos, has_chunks=all(chunks))
        self._origin = Origin(None, Overrides().applied(infos, has_chunks=all(chunks)))
        self._format = type(given[0]).__name__
        self._name = _own_name(given[0]) or f"{self._format} {shapes[0]}"
        self._notes = tuple(dict.fromkeys(notes))
        if labelled.is_labelled(given[0]):
            channels = fitting(labelled.channels_of(given[0], own_axes), infos[0])
            self._channels = overrides.channels_left(channels, infos[0], self._infos[0])
        elif is_rgb and dtypes[0] == np.uint8:
            self._channels = RGB[: shapes[0][-1]]
        is_large = self._is_stack and math.prod(shapes[0]) * dtypes[0].itemsize > _MOST_BYTES_HASHED
        self._contents = [fresh_token() if is_large else _token(array) for array in arrays]
        self._token = digest(self._contents, self._infos)
        self._storage, self._opened_ns = tuple(chunks), time.time_ns()
        self._is_in_memory = any(
            isinstance(getattr(each, "_data", each), np.ndarray) for each in arrays
        )
        self._watchers = list(map(Watcher, arrays))
        self._version = _version_of(arrays[0], digest(self._contents))
        if self._version.ending is not None:
            # It was edited and changed back, and chunks from between may be held.
            self._token = fresh_token()
            self._version = Version()
        if all(type(array) is np.ndarray for array in arrays):
            self._pace = _IN_MEMORY
        else:
            library = "dask" if _is_dask(arrays[0]) else type(arrays[0]).__module__
            self._pace = _PACES.get(library.partition(".")[0], Pace())

    def _may_be_edited(self) -> bool:
        """In place, since it was opened. Only of a small NumPy array can that be ruled out."""
        pairs = zip(self._arrays, self._contents, strict=True)
        return any(isinstance(each, np.ndarray) and _token(each) != was for each, was in pairs)

    def _read(
        self, level: int, regions: Sequence[tuple[slice, ...]], empty: Allocator = np.empty
    ) -> list[NDArray[Any]]:
        if not self._is_stack:
            return self._read_array(level, regions, empty)
        stacks = [empty(shape_of(region), self._infos[0].dtype) for region in regions]
        for stack, region in zip(stacks, regions, strict=True):
            for place, number in enumerate(positions(region[0])):
                stack[place] = self._read_array(number, [region[1:]], np.empty)[0]
        return stacks

    def _read_array(
        self, number: int, regions: Sequence[Region], empty: Allocator
    ) -> list[NDArray[Any]]:
        array = self._arrays[number]
        dtype = self._infos[0].dtype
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


def is_array_like(thing: object) -> bool:
    return all(hasattr(thing, name) for name in ("shape", "dtype", "__getitem__"))


def _sliceable(array: Any) -> Any:
    if labelled.is_labelled(array):
        return labelled.voxels_in(array)
    # A slice of a tensorstore keeps its parent's coordinates.
    return array.translate_to[0] if hasattr(array, "translate_to") else array


def _axis_names(array: Any) -> list[object]:
    """xarray has names, h5py objects with labels, and tensorstore a domain."""
    names = getattr(array, "dims", None) or getattr(getattr(array, "domain", None), "labels", ())
    return [getattr(name, "label", name) for name in names]


def _own_name(array: Any) -> str:
    """dask ends a name that nobody chose with a hash."""
    name = getattr(array, "name", None)
    return (
        redacted(text_of(name), is_address=True).strip("/")
        if isinstance(name, str) and not re.search("[0-9a-f]{32}$", name)
        else ""
    )


def _is_dask(array: Any) -> bool:
    return hasattr(array, "__dask_graph__") and array.__dask_graph__() is not None


def _on_host(part: Any) -> NDArray[Any]:
    return np.asarray(part.get() if hasattr(part, "__cuda_array_interface__") else part)


def _chunks_of(array: Any) -> Shape | None:
    """zarr and h5py give a shape, dask and xarray every size, tensorstore a layout."""
    layout = getattr(array, "chunk_layout", None)
    chunks = layout.read_chunk.shape if layout is not None else getattr(array, "chunks", None)
    if not isinstance(chunks, tuple | list) or len(chunks) != len(array.shape):
        return None
    sides = [max(side) if isinstance(side, tuple) else side for side in chunks]
    return tuple(map(int, sides)) if all(sides) else None


def _version_of(array: Any, contents: str) -> Version:
    """Openings of one array that share their chunks must share the evidence for them too."""
    if type(array) is not np.ndarray or array.nbytes > _MOST_BYTES_HASHED:
        return Version()
    if id(array) not in _versions:
        weakref.finalize(array, _versions.pop, id(array), None)
    return _versions.setdefault(id(array), {}).setdefault(contents, Version())


def _token(array: Any) -> str:
    # An array can change, so a second opening must not be served the first one's chunks.
    if type(array) is np.ndarray and array.nbytes <= _MOST_BYTES_HASHED:
        return identity(array) + array_token(array)
    return fresh_token()
