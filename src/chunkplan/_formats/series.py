"""What the adapters in `makers.py` share: the images in a file, and ways to read their planes."""

from __future__ import annotations

import itertools
import math
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any, NamedTuple, TypeAlias

import numpy as np
from numpy.typing import NDArray

from chunkplan._errors import Cancelled, SourceError
from chunkplan._formats import metadata
from chunkplan._formats.metadata import RGB, Calibration, array_info, text_of
from chunkplan._formats.raw import DataFile, Gzipped, RawVoxels, band_chunks
from chunkplan._formats.stored import StoredLevel, StoredSource
from chunkplan._formats.voxels import UNCOMPRESSED_PACE, Picked, Region, Voxels, shape_of
from chunkplan._graph.op import cancelled
from chunkplan._graph.source import Allocator, Channel, Files
from chunkplan._grid import Shape
from chunkplan._grid.box import positions

Position: TypeAlias = dict[str, int]
"""A position has an index along each dimension but the plane's two."""
ReadPlane: TypeAlias = Callable[[Position, slice, slice, Allocator], NDArray[Any]]
"""A function that returns some rows and columns of a plane, red first, in memory of their own."""


class Series(NamedTuple):
    """An array in a file, which is several images if it has dimensions beyond ours."""

    name: str
    sizes: dict[str, int]
    """The plane's two dimensions come last."""
    dtype: np.dtype[Any]
    colours: int = 1
    """The samples of a pixel. If it is RGB they take the c axis, and channels tell images apart."""

    @property
    def apart(self) -> list[str]:
        """The dimensions that tell its images apart."""
        ours = set("tzyx" if self.colours > 1 else "tczyx")
        return [name for name, size in self.sizes.items() if name not in ours and size > 1]

    @property
    def shown(self) -> dict[str, int]:
        """The length of each axis of its images."""
        *outer, rows, columns = self.sizes
        names = [name for name in outer if self.sizes[name] > 1 and name not in self.apart]
        sizes = {name: self.sizes[name] for name in (*names, rows, columns)}
        return sizes | ({"c": self.colours} if self.colours > 1 else {})


class ChosenImage(NamedTuple):
    """The one image that was asked for, among those that a file holds."""

    path: Path
    inner: str
    number: int
    series_number: int
    series: Series
    held: Position
    """Its index along each dimension, which is 0 along its own axes."""

    def pick(self, whole: Voxels) -> Voxels:
        """Return its part of an array that has all the series' dimensions, and then colours."""
        axes = {name: axis for axis, name in enumerate(self.series.sizes)}
        held = {axes[name]: index for name, index in self.held.items()}
        if self.series.colours > 1:
            axes["c"] = len(axes)
        return Picked(whole, [axes[name] for name in self.series.shown], held)

    def as_source(
        self,
        format_name: str,
        levels: Sequence[Voxels],
        calibration: Calibration,
        channels: Sequence[Channel] = (),
        notes: Sequence[str] = (),
        factors: Sequence[int] = (),
    ) -> StoredSource:
        """Return the image as a source, given the voxels of each level, finest first.

        `factors` say how much each level has shrunk in y and x, where its shape may not tell.
        """
        axes = tuple(self.series.shown)
        finest = array_info(levels[0], axes, calibration)
        infos = [finest]
        for level, voxels in enumerate(levels[1:], 1):
            steps = [factors[level] if letter in "yx" else 1 for letter in axes] if factors else []
            infos.append(metadata.downsampled(finest, voxels, steps))
        return StoredSource(
            f"{self.path.name}/{self.inner}".rstrip("/"),
            format_name,
            list(map(StoredLevel, levels, infos)),
            RGB[: self.series.colours] if self.series.colours > 1 else channels,
            notes,
            files=Files((self.path,), str(self.number)),
        )


def choose_image(path: Path, inner: str, every: Sequence[Series]) -> ChosenImage:
    """Return the image whose number is `inner`. A file with one image needs none."""
    places = (
        (number, dict(zip(series.apart, index, strict=True)))
        for number, series in enumerate(every)
        for index in itertools.product(*(range(series.sizes[name]) for name in series.apart))
    )
    images = list(itertools.islice(places, metadata.MAX_SEARCHED))
    offered = enumerate(_detail(every[which], held) for which, held in images)
    index = metadata.member_number(path, inner, len(images), offered)
    which, held = images[index]
    series = every[which]
    if min(series.sizes.values()) < 1:
        raise SourceError(f"it is damaged or empty: its sizes are {series.sizes}")
    return ChosenImage(path, inner, index, which, series, dict.fromkeys(series.sizes, 0) | held)


def _detail(series: Series, held: Position) -> str:
    where = [f"{name} {index}" for name, index in held.items()]
    shape = metadata.summary(list(series.shown.values()), series.dtype)
    return " ".join([text_of(series.name), *where, shape]).strip()


class Planes(Voxels):
    """An image that a function reads a plane at a time."""

    def __init__(
        self, image: ChosenImage, read_plane: ReadPlane, tile: Shape | None = None
    ) -> None:
        """Take as `tile` the rows and columns that are decoded together, if any are."""
        sizes = image.series.shown
        is_rgb = image.series.colours > 1
        self._outer = list(sizes)[: -2 - is_rgb]
        self._held = image.held
        self._read_plane = read_plane
        self.shape = tuple(sizes.values())
        self.dtype = image.series.dtype.newbyteorder("=")
        if tile is None:
            self.chunks = band_chunks(self.shape, self.dtype.itemsize, is_rgb)
            self.is_chunked = False
            self.pace = UNCOMPRESSED_PACE
        else:
            sides = (*[1] * len(self._outer), *tile, image.series.colours)
            self.chunks = tuple(map(min, sides, self.shape))

    def read(self, regions: Sequence[Region], empty: Allocator = np.empty) -> list[NDArray[Any]]:
        return [self._read(region, empty) for region in regions]

    def _read(self, region: Region, empty: Allocator) -> NDArray[Any]:
        depth = len(self._outer)
        shape = shape_of(region)
        rows, columns, *colours = region[depth:]

        def plane(index: Sequence[int], empty: Allocator) -> NDArray[Any]:
            if cancelled():
                raise Cancelled
            position = self._held | dict(zip(self._outer, index, strict=True))
            return self._read_plane(position, rows, columns, empty)[:, :, *colours]

        indices = list(itertools.product(*map(positions, region[:depth])))
        if len(indices) == 1:
            return np.require(plane(indices[0], empty), self.dtype, ["C", "W"]).reshape(shape)
        array = empty(shape, self.dtype)
        for index, place in zip(indices, array.reshape(-1, *shape[depth:]), strict=True):
            place[...] = plane(index, np.empty)
        return array


class RawPlane(NamedTuple):
    """The layout of a file's uncompressed planes."""

    file: DataFile
    stored: np.dtype[Any]
    row_bytes: int
    samples: int = 1
    """The number that are interleaved in each pixel."""

    def read(self, offset: int, rows: slice, columns: slice, empty: Allocator) -> NDArray[Any]:
        """Return part of the plane at `offset`, with a last axis of samples."""
        shape = (rows.stop, self.row_bytes // self.stored.itemsize)
        voxels = RawVoxels(self.file, offset, shape, self.stored, self.file.path.name)
        if self.samples == 1:
            return voxels.read([(rows, columns)], empty)[0][..., np.newaxis]
        span = slice(columns.start * self.samples, columns.stop * self.samples)
        (array,) = voxels.read([(rows, span)], empty)
        return array.reshape(len(array), -1, self.samples)[:, :: columns.step]


def contiguous_voxels(image: ChosenImage, file: DataFile, offset: int, is_gzipped: bool) -> Voxels:
    """Return an image of a file that is a header and then all of its voxels, in C order."""
    series = image.series
    is_rgb = series.colours > 1
    shape = (*series.sizes.values(), *[series.colours] * is_rgb)
    end = offset + math.prod(shape) * series.dtype.itemsize
    stream = Gzipped(file, end) if is_gzipped else file
    whole = RawVoxels(stream, offset, shape, series.dtype, "the image", is_rgb)
    if is_gzipped:
        # Reads side by side would each decompress all that lies before them.
        whole.pace = whole.pace._replace(slots=1)
    else:
        check_length(file, end)
    return image.pick(whole)


def check_length(file: DataFile, end: int) -> None:
    if file.size < end:
        raise SourceError(f"it is cut short: it has {file.size:,} bytes, and needs {end:,}")
