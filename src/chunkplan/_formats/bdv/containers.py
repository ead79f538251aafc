"""Where BigDataViewer keeps each setup, time point and level."""

from __future__ import annotations

import functools
import re
from abc import ABC, abstractmethod
from collections.abc import Iterable
from pathlib import Path
from typing import Any

import numpy as np

from chunkplan._errors import SourceError
from chunkplan._formats import limits
from chunkplan._formats.assembled import Picked
from chunkplan._formats.bdv.xml import Description, Setup
from chunkplan._formats.metadata import text_of
from chunkplan._formats.n5 import dataset as n5
from chunkplan._formats.place import OnDisk, Place, paths_of
from chunkplan._formats.stored import StoredSource
from chunkplan._formats.voxels import Voxels
from chunkplan._formats.zarr import ome
from chunkplan._formats.zarr.node import node_at
from chunkplan._graph.source import Files

_VIEWS_KEPT = 256


class Container(ABC):
    format_name: str

    @abstractmethod
    def factors(self, setup: int) -> list[list[float]]:
        """Per level, x first."""

    @abstractmethod
    def voxels(self, setup: int, time: int, level: int) -> Voxels: ...

    @abstractmethod
    def files(self, setups: Iterable[int]) -> Files: ...


def _numbered(names: Iterable[str], prefix: str) -> list[int]:
    return sorted(int(m[1]) for name in names if (m := re.fullmatch(rf"{prefix}(\d+)", name)))


class InHdf5(Container):
    format_name = "HDF5"
    INNER = re.compile(r"t(?P<time>\d+)(?:/s(?P<setup>\d+)(?:/(?P<level>\d+)(?:/cells)?)?)?")

    def __init__(self, path: Path, dtype: str = "uint16") -> None:
        """`dtype` is what the voxels are unless a setup declares it."""
        from chunkplan._formats.hdf5.opening import opened

        self._path, self._open = path, functools.partial(opened, path)
        self._dtype = dtype

    @staticmethod
    def claims(file: Any) -> bool:
        return any(f"s{n:02}/resolutions" in file for n in _numbered(file, "s")[:1])

    def factors(self, setup: int) -> list[list[float]]:
        with self._open() as file:
            factors: list[list[float]] = self._entry(file, f"s{setup:02}/resolutions")[()].tolist()
        return factors

    def voxels(self, setup: int, time: int, level: int) -> Voxels:
        from chunkplan._formats.hdf5.dataset import DatasetVoxels

        name = f"t{time:05}/s{setup:02}/{level}/cells"
        with self._open() as file:
            dataset = self._entry(file, name)
            declared = self._entry(file, f"s{setup:02}").attrs.get("dataType", self._dtype)
            stored, meant = dataset.dtype, np.dtype(text_of(np.ravel(declared)[0]).lower())
            # Java has no unsigned integers, so it stores their bits as signed ones.
            is_unsigned = (stored.kind, meant.kind, stored.itemsize) == ("i", "u", meant.itemsize)
            return DatasetVoxels(self._path, name, dataset, dtype=meant if is_unsigned else None)

    def description(self) -> Description:
        """As much as can be told without the XML file."""
        with self._open() as file:
            setups, times = _numbered(file, "s"), _numbered(file, "t")
        return Description(OnDisk(self._path), "hdf5", [_alone(each) for each in setups], times)

    def files(self, setups: Iterable[int]) -> Files:
        from chunkplan._formats.hdf5.links import linked_files

        return Files((self._path,), linked=functools.partial(linked_files, self._path))

    def _entry(self, file: Any, name: str) -> Any:
        if (entry := file.get(name)) is None:
            raise SourceError(f"{self._path}/{name} is missing")
        return entry


class InN5(Container):
    format_name = "N5"
    INNER = re.compile(r"setup(?P<setup>\d+)(?:/timepoint(?P<time>\d+)(?:/s(?P<level>\d+))?)?")

    def __init__(self, place: Place) -> None:
        self._place = place
        self._cached_voxels = functools.lru_cache(_VIEWS_KEPT)(self._voxels)

    def is_valid(self) -> bool:
        first = (_numbered(self._place.folders(), "setup") or [0])[0]
        return "downsamplingFactors" in (self._setup(first).json(n5.FILE) or {})

    def factors(self, setup: int) -> list[list[float]]:
        if (attributes := self._setup(setup).json(n5.FILE)) is None:
            raise SourceError(f"{self._setup(setup) / n5.FILE} is missing")
        return list(attributes["downsamplingFactors"])

    def voxels(self, setup: int, time: int, level: int) -> Voxels:
        return self._cached_voxels(setup, time, level)

    def description(self) -> Description:
        numbers = _counted(self._place, "setup", n5.FILE)
        times = _counted(self._setup(numbers[0]), "timepoint", f"s0/{n5.FILE}")
        setups = []
        for number in numbers:
            attributes = self._view(number, times[0]).json(n5.FILE) or {}
            setups.append(_alone(number, attributes.get("resolution", ())))
        return Description(self._place, "n5", setups, times)

    def files(self, setups: Iterable[int]) -> Files:
        return Files(paths_of(map(self._setup, setups)), around=paths_of([self._place]))

    def _voxels(self, setup: int, time: int, level: int) -> Voxels:
        place = self._view(setup, time) / f"s{level}"
        if (attributes := place.json(n5.FILE)) is None:
            raise SourceError(f"{place} is missing")
        return n5.voxels_of(place, attributes)

    def _setup(self, number: int) -> Place:
        return _padded_or_not(self._place, "setup", number, 2)

    def _view(self, setup: int, time: int) -> Place:
        return _padded_or_not(self._setup(setup), "timepoint", time, 5)


class _InImages(Container):
    """Each view is a channel and a time point of a pyramid that another reader opens."""

    @abstractmethod
    def _view(self, setup: int, time: int | None) -> tuple[StoredSource, list[int]]:
        """Its image, and its position on the axes before z. With no `time`, any of the setup."""

    def factors(self, setup: int) -> list[list[float]]:
        infos = self._view(setup, None)[0]._infos
        by_letter = [dict(zip(info.axes, info.voxel_size, strict=True)) for info in infos]
        sizes = np.array([[each.get(letter, 1.0) for letter in "xyz"] for each in by_letter])
        return list((sizes / sizes[0]).round(9).tolist())

    def voxels(self, setup: int, time: int, level: int) -> Voxels:
        image, position = self._view(setup, time)
        info = image.info(level)
        others = [axis for axis, letter in enumerate(info.axes) if letter not in "zyx"]
        held = dict(zip(others[::-1], position[::-1], strict=False))
        if any(index >= info.shape[axis] for axis, index in held.items()):
            raise SourceError(f"{image._name} has no time point {time} of setup {setup}")
        spatial = [info.axes.index(letter) if letter in info.axes else None for letter in "zyx"]
        return Picked(image._voxels[level], spatial, held)


class InZarr(_InImages):
    format_name = "OME-Zarr"

    def __init__(self, description: Description) -> None:
        self._place = description.container
        self._groups = description.groups
        self._image = functools.lru_cache(_VIEWS_KEPT)(self._open)

    def files(self, setups: Iterable[int]) -> Files:
        wanted = set(setups)
        paths = {path for (setup, _), (path, _) in self._groups.items() if setup in wanted}
        images = paths_of(self._place / path for path in sorted(paths))
        return Files(images, around=paths_of([self._place]))

    def _view(self, setup: int, time: int | None) -> tuple[StoredSource, list[int]]:
        if time is None:
            time = min((t for s, t in self._groups if s == setup), default=0)
        if (setup, time) not in self._groups:
            raise SourceError(f"its XML gives no image for time point {time} of setup {setup}")
        path, indices = self._groups[setup, time]
        return self._image(path), indices[::-1]

    def _open(self, path: str) -> StoredSource:
        if (group := node_at(self._place / path)) is None or not ome.is_image(group):
            raise SourceError(f"{self._place / path} is missing, or is no OME-Zarr image")
        return ome.open_image(group)


class InImaris(_InImages):
    format_name = "Imaris"

    def __init__(self, path: Path) -> None:
        from chunkplan._formats.hdf5 import imaris
        from chunkplan._formats.hdf5.opening import opened

        with opened(path) as file:
            self._image = imaris.open_image(path, file, "DataSet")

    def files(self, setups: Iterable[int]) -> Files:
        return self._image._files

    def _view(self, setup: int, time: int | None) -> tuple[StoredSource, list[int]]:
        return self._image, [time or 0, setup]


def _counted(folder: Place, word: str, file: str) -> list[int]:
    listed = _numbered(folder.folders(), word)
    return listed or list(folder.numbered(f"{word}{{}}/{file}", limits.MOST_SEARCHED)) or [0]


def _padded_or_not(folder: Place, word: str, number: int, digits: int) -> Place:
    """The format's description pads these numbers, and its writers do not."""
    padded = folder / f"{word}{number:0{digits}}"
    is_padded = isinstance(padded, OnDisk) and padded.path.is_dir()
    return padded if is_padded else folder / f"{word}{number}"


def _alone(number: int, sizes: Iterable[float] = ()) -> Setup:
    """Nothing says that it is a channel of the same volume as the others."""
    return Setup(number, others=(("setup", str(number)),), sizes=tuple(sizes))
