"""An array that tensorstore reads."""

from __future__ import annotations

import math
import os
from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from chunkplan._errors import ChunkError, SourceError
from chunkplan._formats.place import OnDisk, OnServer, Place
from chunkplan._formats.remote import awaited
from chunkplan._formats.voxels import Region, Voxels, shape_of
from chunkplan._graph.source import Allocator, Pace

# tensorstore decodes on threads of its own, so a few calls keep every core busy.
_ON_DISK = Pace(8, 8 * 2**20, max(2, (os.cpu_count() or 1) // 4), 64 * 2**20)
# Below this, handing tensorstore a buffer costs more than it saves.
_MIN_BUFFER_BYTES = 2**20


class Unsupported(SourceError):
    """tensorstore does not take this array's metadata."""


class TensorVoxels(Voxels):
    def __init__(self, place: Place, spec: dict[str, Any], *, is_x_first: bool = False) -> None:
        """If `spec` has metadata, the array's own is not read."""
        is_remote = isinstance(place, OnServer)
        # On disk nothing is cached, and on a server only for this opening.
        spec = spec | {"recheck_cached_data": False}
        try:
            opening = place.open_array(
                spec, read=True, open=True, assume_metadata="metadata" in spec
            )
            store = awaited(opening, place, place.timeout).translate_to[0]
        except (ChunkError, ValueError) as error:
            raise Unsupported(str(error)) from error
        self._place, self._store = place, store.T if is_x_first else store
        self.shape, self.dtype = self._store.shape, store.dtype.numpy_dtype
        self.chunks = self._store.chunk_layout.read_chunk.shape
        self.fill = 0 if store.fill_value is None else store.fill_value
        self.pace = place.pace if is_remote else _ON_DISK

    def read(self, regions: Sequence[Region], empty: Allocator = np.empty) -> list[NDArray[Any]]:
        started = [self._start(region, empty) for region in regions]
        arrays = []
        for (future, array), region in zip(started, regions, strict=True):
            read = awaited(future, _ChunkName(self, region), self._place.timeout)
            arrays.append(read if array is None else array)
        if isinstance(self._place, OnDisk):
            self._place.check_present()
        return arrays

    def _start(self, region: Region, empty: Allocator) -> tuple[Any, NDArray[Any] | None]:
        """The read's future, and the array that it fills unless it makes its own."""
        import tensorstore

        part, shape = self._store[region], shape_of(region)
        if math.prod(shape) * self.dtype.itemsize < _MIN_BUFFER_BYTES:
            return part.read(), None
        array = empty(shape, self.dtype)
        target = tensorstore.array(array, copy=False, write=True)
        return target.write(part.translate_to[0]).commit, array


class _ChunkName:
    """Names a chunk for an error, at no cost unless there is one."""

    def __init__(self, voxels: TensorVoxels, region: Region) -> None:
        self._voxels, self._region = voxels, region

    def __str__(self) -> str:
        index = (a.start // side for a, side in zip(self._region, self._voxels.chunks, strict=True))
        return f"chunk {tuple(index)} of {self._voxels._place}"
