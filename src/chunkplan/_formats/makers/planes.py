"""What the adapters share: the choice of an image, and voxels that are read a plane at a time."""

from __future__ import annotations

import itertools
import math
import zlib
from collections.abc import Callable, Sequence
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple, TypeAlias

import numpy as np
from numpy.typing import NDArray

from chunkplan._errors import Cancelled, ChunkError, SourceError
from chunkplan._formats import metadata
from chunkplan._formats.metadata import (
    RGB,
    Calibration,
    described,
    downsampled,
    only,
    summary,
    text_of,
)
from chunkplan._formats.raw import DataFile, RawVoxels, bands
from chunkplan._formats.stored import Level, StoredSource
from chunkplan._formats.voxels import COPIED, Region, Voxels, shape_of
from chunkplan._graph.op import cancelled
from chunkplan._graph.source import Allocator, Channel, Files, Member
from chunkplan._grid import Shape
from chunkplan._grid.box import positions

# --- Read parts of a gzipped file, which can only be decompressed from its start.

_GZIP = 16 + zlib.MAX_WBITS
_START_BYTES = 1024
_INPUT_BYTES = 2**17
_OUTPUT_BYTES = 2**19
# A checkpoint takes about 40 KiB.
_MAX_CHECKPOINTS = 512
_MIN_SPACING_BYTES = 2**21


def start_of(path: Path) -> tuple[bytes, bool]:
    """A file's first bytes, decompressed if need be, and whether they were."""
    with path.open("rb") as stream:
        start = stream.read(_START_BYTES)
        if not start.startswith(b"\x1f\x8b\x08"):
            return start, False
        try:
            content = start + stream.read(_INPUT_BYTES)
            return zlib.decompressobj(_GZIP).decompress(content, _START_BYTES), True
        except zlib.error as error:
            raise SourceError(f"it is gzipped, and damaged: {error}") from None


class _Checkpoint(NamedTuple):
    position: int
    file_position: int
    decoder: Any
    """Only its copies are used."""


class Gzipped:
    """Remembers the decoder's state along the way, so that a later read starts near its goal."""

    def __init__(self, file: DataFile, size: int) -> None:
        self._file = file
        self._size = size
        self._spacing = max(size // _MAX_CHECKPOINTS, _MIN_SPACING_BYTES)
        self._latest = _Checkpoint(0, 0, zlib.decompressobj(_GZIP))
        self._checkpoints = {0: self._latest}

    def read_into(self, offset: int, buffer: memoryview) -> None:
        known = (self._latest, *self._checkpoints.copy().values())
        position, file_position, decoder = max(
            (each for each in known if each.position <= offset), key=lambda each: each.position
        )
        decoder = decoder.copy()
        stop = offset + len(buffer)
        with self._file.open() as stream:
            # The checksum comes after the last voxel.
            while position < stop or (stop == self._size and not decoder.eof):
                if cancelled():
                    raise Cancelled
                if decoder.eof:
                    decoder = zlib.decompressobj(_GZIP)
                stream.seek(file_position)
                content = stream.read(_INPUT_BYTES)
                wanted = (offset if position < offset else stop) - position
                try:
                    part = decoder.decompress(
                        content, min(wanted, _OUTPUT_BYTES) if wanted > 0 else _OUTPUT_BYTES
                    )
                except zlib.error as error:
                    raise ChunkError(f"it is damaged: {error}") from None
                if not content and not part:
                    raise ChunkError("it is cut short: the file ends before the image does")
                if offset <= position < stop:
                    buffer[position - offset : position - offset + len(part)] = part
                position += len(part)
                left = decoder.unused_data if decoder.eof else decoder.unconsumed_tail
                file_position += len(content) - len(left)
                if (number := position // self._spacing) not in self._checkpoints:
                    self._checkpoints[number] = _Checkpoint(position, file_position, decoder.copy())
        self._latest = _Checkpoint(position, file_position, decoder)


# --- What the adapters share: the choice of an image, and voxels that are read a plane at a time.

Position: TypeAlias = dict[str, int]
"""An index along each dimension but the plane's two."""
ReadPlane: TypeAlias = Callable[[Position, slice, slice, Allocator], NDArray[Any]]
"""Gives some rows and columns of a plane, with red first, in memory that nothing else uses."""


class Series(NamedTuple):
    name: str
    sizes: dict[str, int]
    """A plane's two come last. Any that is not t, c, z, y or x tells images apart."""
    dtype: np.dtype[Any]
    colours: int = 1
    """The samples of an RGB pixel. They take the c axis, so channels then tell images apart."""

    @property
    def apart(self) -> list[str]:
        ours = set("tzyx" if self.colours > 1 else "tczyx")
        return [name for name, size in self.sizes.items() if name not in ours and size > 1]

    @property
    def shown(self) -> dict[str, int]:
        """The sizes of each of its images, by axis."""
        *outer, rows, columns = self.sizes
        names = [name for name in outer if self.sizes[name] > 1 and name not in self.apart]
        sizes = {name: self.sizes[name] for name in (*names, rows, columns)}
        return sizes | ({"c": self.colours} if self.colours > 1 else {})


class Image(NamedTuple):
    path: Path
    inner: str
    number: int
    series_number: int
    series: Series
    held: Position
    """Where it is along the dimensions that are not its axes."""

    def as_source(
        self,
        format_name: str,
        levels: Sequence[Voxels],
        calibration: Calibration,
        channels: Sequence[Channel] = (),
        notes: Sequence[str] = (),
        factors: Sequence[int] = (),
    ) -> StoredSource:
        """`factors` say how coarse each level is in y and x, where its shape may not."""
        axes = tuple(self.series.shown)
        finest = described(levels[0], axes, calibration)
        steps = [[factor if letter in "yx" else 1 for letter in axes] for factor in factors]
        infos = [
            finest,
            *map(partial(downsampled, finest), levels[1:], steps[1:] or itertools.repeat(())),
        ]
        return StoredSource(
            f"{self.path.name}/{self.inner}".rstrip("/"),
            format_name,
            list(map(Level, levels, infos)),
            RGB[: self.series.colours] if self.series.colours > 1 else channels,
            notes,
            files=Files((self.path,), str(self.number)),
        )


def chosen(path: Path, inner: str, every: Sequence[Series]) -> Image:
    """`inner` is an image's number. A file with one image needs none."""
    places = (
        (number, dict(zip(series.apart, index, strict=True)))
        for number, series in enumerate(every)
        for index in itertools.product(*(range(series.sizes[name]) for name in series.apart))
    )
    images = list(itertools.islice(places, metadata.MAX_SEARCHED))
    text = inner or "0"
    if not inner and len(images) != 1:
        details = enumerate(_detail(every[which], held) for which, held in images)
        only([Member(str(number), f"{path}/{number}", each) for number, each in details], path)
    if not (text.isdecimal() and int(text) < len(images)):
        raise SourceError(
            f"there is no image {text} in {path.name}; they are 0 to {len(images) - 1}"
        )
    which, held = images[int(text)]
    series = every[which]
    if min(series.sizes.values()) < 1:
        raise SourceError(f"it is damaged or empty: its sizes are {series.sizes}")
    return Image(path, inner, int(text), which, series, dict.fromkeys(series.sizes, 0) | held)


def _detail(series: Series, held: Position) -> str:
    where = [f"{name} {index}" for name, index in held.items()]
    shape = summary(list(series.shown.values()), series.dtype)
    return " ".join([text_of(series.name), *where, shape]).strip()


def check_length(file: DataFile, end: int) -> None:
    if file.size < end:
        raise SourceError(f"it is cut short: it has {file.size:,} bytes, and needs {end:,}")


class Planes(Voxels):
    def __init__(self, image: Image, read_plane: ReadPlane, tile: Shape | None = None) -> None:
        """`tile` is the rows and columns that are decoded together, if any are."""
        sizes = image.series.shown
        is_rgb = image.series.colours > 1
        self._outer = list(sizes)[: -2 - is_rgb]
        self._held = image.held
        self._read_plane = read_plane
        self.shape = tuple(sizes.values())
        self.dtype = image.series.dtype.newbyteorder("=")
        if tile is None:
            self.chunks = bands(self.shape, self.dtype.itemsize, is_rgb)
            self.is_chunked = False
            self.pace = COPIED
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
    """How the uncompressed planes of a file are laid out."""

    file: DataFile
    stored: np.dtype[Any]
    row_bytes: int
    samples: int = 1
    """Interleaved in each pixel."""

    def read(self, offset: int, rows: slice, columns: slice, empty: Allocator) -> NDArray[Any]:
        """With a last axis of samples."""
        shape = (rows.stop, self.row_bytes // self.stored.itemsize)
        voxels = RawVoxels(self.file.open, offset, shape, self.stored, self.file.path.name)
        if self.samples == 1:
            return voxels.read([(rows, columns)], empty)[0][..., np.newaxis]
        span = slice(columns.start * self.samples, columns.stop * self.samples)
        (array,) = voxels.read([(rows, span)], empty)
        return array.reshape(len(array), -1, self.samples)[:, :: columns.step]


class PackedPlanes(Planes):
    """Of a file that is a header and then all of its voxels, in C order."""

    def __init__(
        self,
        image: Image,
        file: DataFile,
        offset: int,
        is_gzipped: bool,
        scaling: tuple[float, float] | None = None,
    ) -> None:
        """`scaling` is a slope and an intercept, which make the voxels floats."""
        self._series = series = image.series
        self._offset = offset
        self._scaling = scaling
        *_, width = series.sizes.values()
        pixel_bytes = series.colours * series.dtype.itemsize
        self._raw = RawPlane(file, series.dtype, width * pixel_bytes, series.colours)
        end = offset + math.prod(series.sizes.values()) * pixel_bytes
        self._gzipped = Gzipped(file, end) if is_gzipped else None
        dtype = np.result_type(series.dtype, np.float32) if scaling else series.dtype
        super().__init__(image._replace(series=series._replace(dtype=dtype)), self._plane)
        if is_gzipped:
            # Reads side by side would each decompress all that lies before them.
            self.pace = self.pace._replace(slots=1)
        else:
            check_length(file, end)

    def _plane(self, at: Position, rows: slice, columns: slice, empty: Allocator) -> NDArray[Any]:
        raw = self._raw
        *_, height, width = self._series.sizes.values()
        start = self._offset + flat_index(at, self._series.sizes, -2) * height * raw.row_bytes
        if self._gzipped is None:
            pixels = raw.read(start, rows, columns, empty)
        else:
            band = empty((rows.stop - rows.start, width, raw.samples), raw.stored)
            buffer = band.reshape(-1).view(np.uint8).data
            self._gzipped.read_into(start + rows.start * raw.row_bytes, buffer)
            pixels = band[:: rows.step, columns]
        if self._scaling:
            pixels = pixels * np.float64(self._scaling[0]) + self._scaling[1]
        return pixels if raw.samples > 1 else pixels[..., 0]


def flat_index(position: Position, sizes: dict[str, int], count: int) -> int:
    """Along the first `count` dimensions, in C order."""
    index = 0
    for name in list(sizes)[:count]:
        index = index * sizes[name] + position[name]
    return index
