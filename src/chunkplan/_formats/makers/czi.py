"""Zeiss CZI, through pylibCZIrw, which composes the tiles of a mosaic."""

from __future__ import annotations

import functools
import math
import threading
from collections import defaultdict
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any
from xml.etree import ElementTree

import numpy as np
from numpy.typing import NDArray
from pylibCZIrw.czi import CziReader

from chunkplan._errors import ChunkError, SourceError
from chunkplan._formats import metadata
from chunkplan._formats.makers.planes import Image, Planes, Position, Series, chosen
from chunkplan._formats.metadata import Axis, channel, number
from chunkplan._formats.raw import DataFile
from chunkplan._formats.stored import StoredSource
from chunkplan._formats.voxels import COPIED, Region
from chunkplan._graph.source import Allocator, Channel

_PIXELS = {
    "Gray8": ("u1", 1),
    "Gray16": ("u2", 1),
    "Gray32Float": ("f4", 1),
    "Bgr24": ("u1", 3),
    "Bgr48": ("u2", 3),
}
_NAMES = {"V": "view", "I": "illumination", "R": "rotation", "H": "phase", "B": "block"}
_NAMES |= {"T": "t", "C": "c", "Z": "z"}
_DIMENSIONS = "Metadata/Information/Image/Dimensions"
# Of a pyramid's tile. A thinner one is rounded too much to show its level.
_MIN_TELLING_SIDE = 64


class _Library(CziReader):  # type: ignore[misc]
    # Its own copies every bitmap, only to look at its shape.
    _get_array_from_bitmap = staticmethod(np.asarray)


class _Reader:
    """Reads that overlap share one opening, which goes through the list of all tiles."""

    def __init__(self, path: Path) -> None:
        self.file = DataFile(path)
        self._lock = threading.Lock()
        self._users = 0
        self._library: Any = None

    @contextmanager
    def opened(self) -> Iterator[Any]:
        with self._lock:
            if not self._users:
                self._library = _Library(str(self.file.path))
            self._users += 1
        try:
            yield self._library
        finally:
            with self._lock:
                self._users -= 1
                if not self._users:
                    self._library.close()
                    self._library = None


class _Scene:
    """The tiles of one scene that have one type of pixel."""

    def __init__(self) -> None:
        self.planes: set[tuple[tuple[str, int], ...]] = set()
        self.boxes: set[tuple[int, int, int, int]] = set()
        self.factors = {1}
        self.is_compressed = False

    def add(self, coordinates: dict[str, int], tile: Any) -> None:
        self.is_compressed |= tile.compressionModeRaw != 0
        box = tile.logicalRect
        stored = tile.physicalSize
        if box.w == stored.w and box.h == stored.h:
            self.planes.add(tuple(coordinates.items()))
            self.boxes.add((box.y, box.x, box.h, box.w))
        elif (side := max(stored.w, stored.h)) >= _MIN_TELLING_SIDE:
            ratio = max(box.w, box.h) / side
            self.factors.add(_nearest_factor(ratio))

    def indices(self) -> dict[str, list[int]]:
        """By the library's dimension. They need not start at 0."""
        found = defaultdict(set)
        for key, index in {pair for plane in self.planes for pair in plane}:
            found[key].add(index)
        return {
            key: sorted(found[key]) if key not in "TZ" else _without_gaps(found[key])
            for key in _NAMES
            if key in found
        }

    def bounds(self) -> tuple[int, int, int, int]:
        """Top, left, height and width."""
        top = min(box[0] for box in self.boxes)
        left = min(box[1] for box in self.boxes)
        bottom = max(y + height for y, _, height, _ in self.boxes)
        right = max(x + width for _, x, _, width in self.boxes)
        return top, left, bottom - top, right - left


@functools.lru_cache
def _nearest_factor(ratio: float) -> int:
    """Each level of a pyramid is a half or a third of the last."""
    factors: list[int] = [base**n for base in (2, 3) for n in range(16)]
    return min(factors, key=lambda factor: abs(factor - ratio))


def _without_gaps(indices: set[int]) -> list[int]:
    if max(indices) - min(indices) > 2**24:
        raise SourceError("it is damaged: its planes' numbers are out of range")
    return list(range(min(indices), max(indices) + 1))


class _Level(Planes):
    def __init__(
        self, reader: _Reader, image: Image, index: int | None, scene: _Scene, factor: int
    ) -> None:
        self._reader = reader
        self._scene = index
        self._indices = scene.indices()
        self._factor = factor
        self._top, self._left, height, width = scene.bounds()
        sizes = {"y": max(height // factor, 1), "x": max(width // factor, 1)}
        series = image.series._replace(sizes=image.series.sizes | sizes)
        super().__init__(
            image._replace(series=series), self._plane, max(b[2:] for b in scene.boxes)
        )
        if not scene.is_compressed:
            self.pace = COPIED

    def read(self, regions: Sequence[Region], empty: Allocator = np.empty) -> list[NDArray[Any]]:
        read = super().read
        try:
            with self._reader.file.open(), self._reader.opened():
                if self._factor == 1:
                    return read(regions, empty)
                # How the library rounds a tile's place depends on the box, so the boxes are fixed.
                return self.gathered(regions, lambda i: read([self.region_of(i)])[0], empty)
        except RuntimeError as error:
            raise ChunkError(f"it is cut short, damaged or not supported: {error}") from error

    def _plane(self, position: Position, rows: slice, columns: slice, _: Allocator) -> NDArray[Any]:
        factor = self._factor
        y, x = (factor * axis.start for axis in (rows, columns))
        height, width = (factor * (axis.stop - axis.start) for axis in (rows, columns))
        with self._reader.opened() as library:
            pixels: NDArray[Any] = library.read(
                (self._left + x, self._top + y, width, height),
                {key: each[position[_NAMES[key]]] for key, each in self._indices.items()},
                self._scene,
                # It rounds the size down, in single precision.
                min((1 + 1e-6) / factor, 1),
            )
        pixels = pixels[:: rows.step, :: columns.step]
        return pixels[..., 0] if pixels.shape[-1] == 1 else pixels[..., ::-1]


def open_file(path: Path, inner: str) -> StoredSource:
    reader = _Reader(path)
    scenes: dict[tuple[int | None, str], _Scene] = defaultdict(_Scene)

    def note(_: int, tile: Any) -> bool:
        coordinates = tile.coordinate.to_dict()
        scenes[coordinates.pop("S", None), tile.pixelType.name].add(coordinates, tile)
        return True

    try:
        with reader.opened() as library:
            library.enumerate_subblocks(note)
            metadata.check_size(len(text := library.raw_metadata), "its metadata")
        root = ElementTree.fromstring(text)
    except (RuntimeError, ElementTree.ParseError) as error:
        raise SourceError(f"it is cut short or damaged: {error}") from error
    keys = sorted((key for key in scenes if scenes[key].boxes), key=lambda key: key[0] or 0)
    if scenes and not keys:
        raise SourceError("none of its tiles is stored at the image's scale, as in PALM")
    image = chosen(path, inner, [_series(root, *key, scenes[key]) for key in keys])
    index, _ = key = keys[image.series_number]
    factors = sorted(scenes[key].factors)
    blank = math.prod(map(len, scenes[key].indices().values())) - len(scenes[key].planes)
    return image.as_source(
        "Zeiss CZI",
        [_Level(reader, image, index, scenes[key], factor) for factor in factors],
        _calibration(root),
        [_channel(root, each) for each in scenes[key].indices().get("C", [0])],
        [f"{blank:,} of its planes were not recorded, and are 0."] * (blank > 0),
        factors,
    )


def _series(root: ElementTree.Element, index: int | None, pixel: str, scene: _Scene) -> Series:
    if pixel not in _PIXELS:
        raise SourceError(f"its pixels are {pixel}, which is not supported")
    dtype, colours = _PIXELS[pixel]
    sizes = {_NAMES[key]: len(each) for key, each in scene.indices().items()}
    sizes["y"], sizes["x"] = scene.bounds()[2:]
    named = root.find(f"{_DIMENSIONS}/S/Scenes/Scene[@Index='{index}']")
    return Series("" if named is None else named.get("Name", ""), sizes, np.dtype(dtype), colours)


def _calibration(root: ElementTree.Element) -> dict[str, Axis]:
    """Lengths are in metres, whatever unit they are shown in."""
    calibration = {
        each.get("Id", "").lower(): Axis(number(each.findtext("Value"), 0) * 1e6, 0, "um")
        for each in root.iterfind("Metadata/Scaling/Items/Distance")
        if each.get("Id") in ("X", "Y", "Z")
    }
    seconds = number(root.findtext(f"{_DIMENSIONS}/T/Positions/Interval/Increment"), 0)
    return calibration | {"t": Axis(seconds, 0, "s")}


def _channel(root: ElementTree.Element, index: int) -> Channel:
    """A colour is #AARRGGBB."""
    places = ("Metadata/DisplaySetting", _DIMENSIONS)
    found = [e for at in places for e in root.findall(f"{at}/Channels/Channel")[index : index + 1]]
    name = next(filter(None, (each.get("Name") for each in reversed(found))), None)
    colour = next(filter(None, (each.findtext("Color") for each in found)), "")
    return channel(name, colour[-6:])
