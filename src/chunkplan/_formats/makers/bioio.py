"""Any format for which a bioio reader is installed."""

from __future__ import annotations

from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np
from bioio import BioImage
from bioio_base.exceptions import UnsupportedFileFormatError
from dask.base import compute
from numpy.typing import NDArray

from chunkplan._formats.makers.planes import Image, Series, chosen
from chunkplan._formats.metadata import Axis, channel, number
from chunkplan._formats.raw import DataFile
from chunkplan._formats.stored import StoredSource
from chunkplan._formats.voxels import Region, Voxels
from chunkplan._graph.source import Allocator


class _Level(Voxels):
    def __init__(self, file: DataFile, array: Any, image: Image) -> None:
        series = image.series
        held = {name: index for name, index in image.held.items() if name not in series.shown}
        if series.colours > 1:
            held["c"] = image.held["c"]
        self._file = file
        self._array = array[tuple(held.get(name, slice(None)) for name in series.sizes)]
        self.shape = self._array.shape
        self.chunks = self._array.chunksize
        self.dtype = array.dtype.newbyteorder("=")

    def read(self, regions: Sequence[Region], empty: Allocator = np.empty) -> list[NDArray[Any]]:
        with self._file.open():
            parts = compute(*(self._array[each] for each in regions), scheduler="synchronous")
        return [np.array(part, self.dtype, order="C") for part in parts]


def open_file(path: Path, inner: str) -> StoredSource | None:
    """None if no reader takes it."""
    file = DataFile(path)
    try:
        library = BioImage(path)
    except UnsupportedFileFormatError:
        return None
    every = []
    for index, name in enumerate(library.scenes):
        library.set_scene(index)
        sizes = {letter.lower(): size for letter, size in library.dims.items()}
        colours = sizes.pop("s", 1)
        every.append(Series(name, sizes, library.dtype, colours))
    image = chosen(path, inner, every)
    library.set_scene(image.series_number)
    lengths = zip("zyx", library.physical_pixel_sizes, strict=True)
    calibration = {letter: Axis(number(size, 0), 0, "um") for letter, size in lengths}
    if interval := library.time_interval:
        calibration["t"] = Axis(interval.total_seconds(), 0, "s")
    # It makes up a name for a channel that has none.
    names = [None if name.startswith("Channel:") else name for name in library.channel_names]
    levels = []
    for level in library.resolution_levels:
        library.set_resolution_level(level)
        array = library.dask_data
        is_one_sample = array.ndim > len(image.series.sizes) and image.series.colours == 1
        levels.append(_Level(file, array[..., 0] if is_one_sample else array, image))
    format_name = type(library.reader).__module__.partition(".")[0].replace("_", "-")
    return image.as_source(format_name, levels, calibration, list(map(channel, names)))
