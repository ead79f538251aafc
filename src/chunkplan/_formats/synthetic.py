"""``synthetic://cells``: fluorescent nuclei, drawn on demand at any size."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any
from urllib.parse import parse_qsl

import numpy as np
from numpy.typing import NDArray

from chunkplan._digest import digest
from chunkplan._errors import SourceError
from chunkplan._formats.place import url_parts
from chunkplan._graph.source import Allocator, Pace, Source
from chunkplan._grid import ArrayInfo, Shape, default_axes
from chunkplan._kernels.cpu.build import hand_written

_DEFAULTS = {"shape": "4096,16384,16384", "seed": "0"}
_VOXEL_MICROMETRES = 0.5
_CHUNKS = (8, 256, 256)
_COARSEST_SIDE = 256
_MAX_SIDE = 2**31 - 1


class CellsSource(Source):
    """A pyramid of nuclei, of the shape and with the seed that its URL gives."""

    name = "cells"
    pace = Pace(batch=4, call_bytes=2 * 2**20, slots=None, region_bytes=16 * 2**20)
    format = "synthetic"

    def __init__(self, url: str) -> None:
        shape, self.seed = _parsed(url)
        infos = [_level(shape, 1)]
        while max(infos[-1].shape) > _COARSEST_SIDE:
            infos.append(_level(shape, 2 ** len(infos)))
        self.infos = tuple(infos)
        self.storage = (None,) * len(infos)
        self.token = digest(self.name, self.seed, self.infos)

    def read_regions(
        self, level: int, regions: Sequence[tuple[slice, ...]], empty: Allocator = np.empty
    ) -> list[NDArray[Any]]:
        draw = hand_written("cells")
        arrays = []
        for region in regions:
            shape = tuple(axis.stop - axis.start for axis in region)
            z, y, x = (0, *(axis.start for axis in region))[-3:]
            array = empty(shape, np.dtype(np.uint8))
            place = np.array([*(1, *shape)[-3:], z, y, x], np.int64)
            draw.run(array.ctypes.data, place.ctypes.data, 2**level, self.seed)
            arrays.append(array)
        return arrays


def _parsed(url: str) -> tuple[Shape, int]:
    parts = url_parts(url)
    if parts.netloc.lower() != "cells" or parts.path.strip("/"):
        raise SourceError(f"there is no {url}; the synthetic volume is synthetic://cells")
    options = _DEFAULTS | dict(parse_qsl(parts.query, keep_blank_values=True))
    if unknown := options.keys() - _DEFAULTS.keys():
        raise SourceError(f"synthetic://cells takes shape and seed, not {min(unknown)!r}")
    try:
        shape = tuple(map(int, options["shape"].split(",")))
        seed = int(options["seed"])
    except ValueError:
        raise SourceError(f"shape and seed must be whole numbers in {url}") from None
    if len(shape) not in (2, 3) or not all(1 <= side <= _MAX_SIDE for side in shape):
        raise SourceError(f"shape must be 2 or 3 sizes from 1 to {_MAX_SIDE} in {url}")
    return shape, seed % 2**31


def _level(finest: Shape, factor: int) -> ArrayInfo:
    ndim = len(finest)
    return ArrayInfo(
        shape=tuple(-(-side // factor) for side in finest),
        dtype=np.dtype(np.uint8),
        chunks=_CHUNKS[-ndim:],
        axes=default_axes(ndim),
        voxel_size=(_VOXEL_MICROMETRES * factor,) * ndim,
        offset=(0.0,) * ndim,
        units=("micrometer",) * ndim,
    )
