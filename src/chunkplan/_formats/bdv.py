"""BigDataViewer and BigStitcher datasets."""

from __future__ import annotations

import functools
import re
from abc import ABC, abstractmethod
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any
from urllib.parse import unquote
from xml.etree.ElementTree import Element

import numpy as np

from chunkplan._errors import ChunkError, SourceError
from chunkplan._formats import metadata, n5, zarr
from chunkplan._formats.metadata import (
    Axis,
    calibration_of,
    channel,
    described,
    downsampled,
    only,
    text_of,
)
from chunkplan._formats.place import OnDisk, OnServer, Place, located, on_disk, paths_of, scheme_of
from chunkplan._formats.server import SCHEMES
from chunkplan._formats.stored import Level, StoredSource
from chunkplan._formats.voxels import Picked, Stack, Voxels, checked_like
from chunkplan._formats.zarr import node_at
from chunkplan._graph.source import Files, Member
from chunkplan._grid import Index

# --- What a BigDataViewer XML file says.

_CONTAINERS = ("hdf5", "n5", "zarr")
"""What loaders call the element that names their container."""
_MAX_TIME_POINTS = 10**6
_MAX_FILES_TRIED = 32


@dataclass(frozen=True)
class Setup:
    number: int
    name: str = ""
    channel: str = ""
    others: tuple[tuple[str, str], ...] = ()
    """Its tile, angle and whatever else it has besides a channel."""
    sizes: tuple[float, ...] = ()
    """x first."""
    unit: str | None = None
    affines: dict[int, np.ndarray] = field(default_factory=dict)
    """By time point."""

    def affine(self, times: Sequence[int]) -> np.ndarray:
        return next((self.affines[time] for time in times if time in self.affines), np.eye(4))

    def placed(self, times: Sequence[int]) -> tuple[dict[str, Axis], bool]:
        """Its calibration, and whether that is all that its registration does."""
        affine = self.affine(times)
        sizes = np.array(self.sizes or (1.0,) * 3)
        scale = np.diag(affine)[:3]
        shift = affine[:3, 3]
        if not ((scale > 0).all() and np.allclose(affine[:3, :3], np.diag(scale))):
            return calibration_of("zyx", sizes[::-1], None, self.unit), False
        if (sizes == 1).all():
            sizes = scale
        # A registration may be in any unit, so its shift is counted in voxels.
        calibration = calibration_of("zyx", sizes[::-1], (shift / scale * sizes)[::-1], self.unit)
        is_steady = all(np.allclose(self.affines.get(time, affine), affine) for time in times)
        is_in_proportion = not self.affines or np.allclose(
            sizes / scale, sizes[0] / scale[0], rtol=1e-3
        )
        return calibration, is_steady and is_in_proportion


@dataclass(frozen=True)
class Description:
    container: Place
    kind: str
    """hdf5, n5 or zarr."""
    setups: list[Setup]
    times: list[int]
    missing: frozenset[tuple[int, int]] = frozenset()
    """Setups and times that were never acquired."""
    file: Place | None = None
    """The XML file, if there is one."""
    loader: str = ""
    groups: dict[tuple[int, int], tuple[str, list[int]]] = field(default_factory=dict)
    """By setup and time, the path of a view's OME-Zarr image, and its channel and time in that."""


def read(place: Place, *, follows_urls: bool = True) -> Description:
    root = metadata.parsed_xml(place.metadata() or b"", place)
    if root.tag != "SpimData" or (sequence := root.find("SequenceDescription")) is None:
        raise SourceError("it is XML, but not BigDataViewer's")
    loader = next(sequence.iterfind("ImageLoader"), Element("ImageLoader"))
    kind = next((each for each in _CONTAINERS if loader.find(each) is not None), None)
    if kind is None:
        raise SourceError(
            f"its image loader is {loader.get('format', '')!r}, and only those of HDF5, N5 and "
            "OME-Zarr are supported; resave it as one of these"
        )
    path = _path(loader.findtext(kind))
    if bucket := text_of(loader.findtext("s3bucket")):
        path = f"s3://{bucket}/{path.lstrip('/')}"
    if follows_urls and scheme_of(path) in SCHEMES:
        container = located(path)[0]
    else:
        container = place / ".." / _path(root.findtext("BasePath")) / path
    if isinstance(container, OnDisk) and not container.path.exists():
        # An absolute path from another machine.
        moved = (place / "..") / container.name
        if not (isinstance(moved, OnDisk) and moved.path.exists()):
            raise SourceError(f"its voxels are in {container}, which is missing")
        container = moved
    registrations: dict[str | None, list[Element]] = {}
    for each in root.iterfind("ViewRegistrations/ViewRegistration"):
        registrations.setdefault(each.get("setup"), []).append(each)
    channels = {
        each.findtext("id"): text_of(each.findtext("name"))
        for each in sequence.iterfind("ViewSetups/Attributes/Channel")
    }
    setups = [
        _setup(each, channels, registrations.get(text_of(each.findtext("id")), []))
        for each in sequence.iterfind(".//ViewSetup")
    ]
    missing = frozenset(
        (int(each.attrib["setup"]), int(each.attrib["timepoint"]))
        for each in sequence.iterfind("MissingViews/*")
    )
    groups = dict(map(_group, loader.iterfind("zgroups/zgroup")))
    times = _times(sequence)
    return Description(
        container, kind, setups, times, missing, place, loader.get("format", ""), groups
    )


def _group(element: Element) -> tuple[tuple[int, int], tuple[str, list[int]]]:
    """BigStitcher has had two spellings, and `indicies` is its own."""
    time = element.get("tp") or element.attrib["timepoint"]
    path = _path(element.get("path") or element.findtext("path")).lstrip("/")
    indices = list(map(int, re.findall(r"\d+", element.get("indicies", ""))))
    return (int(element.attrib["setup"]), int(time)), (path, indices)


def describing(container: Place) -> Description | None:
    """From the XML file beside a container, which need not have the same name."""
    folder = container / ".."
    names = [f"{container.name.rpartition('.')[0]}.xml", "dataset.xml"]
    if isinstance(folder, OnDisk):
        names += sorted(each.name for each in folder.path.glob("*.[xX][mM][lL]"))
    for name in names[:_MAX_FILES_TRIED]:
        try:
            description = read(folder / name, follows_urls=False)
        except (SourceError, ChunkError, LookupError, ValueError, OSError):
            continue
        if description.container == container:
            return description
    return None


def _path(text: str | None) -> str:
    path = (text or ".").strip().replace("\\", "/")
    if path.startswith("file:"):
        return unquote(re.sub(r"^file:(//(?=/))?(/(?=[A-Za-z]:))?", "", path))
    return path


def _setup(
    element: Element, channels: dict[str | None, str], registrations: list[Element]
) -> Setup:
    attributes = {each.tag: text_of(each.text) for each in element.iterfind("attributes/*")}
    channel = attributes.pop("channel", "")
    name = text_of(element.findtext("name"))
    own = channels.get(channel, "")
    return Setup(
        number=int(element.findtext("id", "")),
        name=name,
        channel=own if own and own != channel else name or channel,
        others=tuple(sorted(attributes.items())),
        sizes=tuple(map(float, element.findtext("voxelSize/size", "").split())),
        unit=element.findtext("voxelSize/unit"),
        affines={int(each.attrib["timepoint"]): _affine(each) for each in registrations},
    )


def _affine(registration: Element) -> np.ndarray:
    """The transform that is listed last is applied first."""
    total = np.eye(4)
    for each in registration.iterfind(".//affine"):
        rows = np.array((each.text or "").split(), float).reshape(3, 4)
        total = total @ np.vstack([rows, [0, 0, 0, 1]])
    return total


def _times(sequence: Element) -> list[int]:
    if (element := sequence.find("Timepoints")) is None:
        return [0]
    spans = list(_spans(element))
    if not 0 < (count := sum(map(len, spans))) <= _MAX_TIME_POINTS:
        raise SourceError(f"it has {count:,} time points, not 1 to {_MAX_TIME_POINTS:,}")
    return sorted({time for span in spans for time in span})


def _spans(element: Element) -> Iterator[range]:
    if element.get("type") == "range":
        yield range(int(element.findtext("first", "")), int(element.findtext("last", "")) + 1)
    elif element.get("type") == "pattern":
        pattern = element.findtext("integerpattern", "")
        for first, last, step in re.findall(r"(\d+)(?:\s*-\s*(\d+)(?:\s*:\s*(\d+))?)?", pattern):
            yield range(int(first), int(last or first) + 1, int(step or 1))
    else:
        yield from (
            range(int(each.text or ""), int(each.text or "") + 1) for each in element.iter("id")
        )


# --- Where BigDataViewer keeps each setup, time point and level.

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
        from chunkplan._formats.hdf5 import opened

        self._path = path
        self._open = functools.partial(opened, path)
        self._dtype = dtype

    @staticmethod
    def claims(file: Any) -> bool:
        return any(f"s{n:02}/resolutions" in file for n in _numbered(file, "s")[:1])

    def factors(self, setup: int) -> list[list[float]]:
        with self._open() as file:
            factors: list[list[float]] = self._entry(file, f"s{setup:02}/resolutions")[()].tolist()
        return factors

    def voxels(self, setup: int, time: int, level: int) -> Voxels:
        from chunkplan._formats.hdf5 import DatasetVoxels

        name = f"t{time:05}/s{setup:02}/{level}/cells"
        with self._open() as file:
            dataset = self._entry(file, name)
            declared = self._entry(file, f"s{setup:02}").attrs.get("dataType", self._dtype)
            stored = dataset.dtype
            meant = np.dtype(text_of(np.ravel(declared)[0]).lower())
            # Java has no unsigned integers, so it stores their bits as signed ones.
            is_unsigned = (stored.kind, meant.kind, stored.itemsize) == ("i", "u", meant.itemsize)
            return DatasetVoxels(self._path, name, dataset, dtype=meant if is_unsigned else None)

    def description(self) -> Description:
        """As much as can be told without the XML file."""
        with self._open() as file:
            setups = _numbered(file, "s")
            times = _numbered(file, "t")
        return Description(OnDisk(self._path), "hdf5", [_alone(each) for each in setups], times)

    def files(self, setups: Iterable[int]) -> Files:
        from chunkplan._formats.hdf5 import linked_files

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
        infos = self._view(setup, None)[0].infos
        by_letter = [dict(zip(info.axes, info.voxel_size, strict=True)) for info in infos]
        sizes = np.array([[each.get(letter, 1.0) for letter in "xyz"] for each in by_letter])
        return list((sizes / sizes[0]).round(9).tolist())

    def voxels(self, setup: int, time: int, level: int) -> Voxels:
        image, position = self._view(setup, time)
        info = image.info(level)
        others = [axis for axis, letter in enumerate(info.axes) if letter not in "zyx"]
        held = dict(zip(others[::-1], position[::-1], strict=False))
        if any(index >= info.shape[axis] for axis, index in held.items()):
            raise SourceError(f"{image.name} has no time point {time} of setup {setup}")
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
        if (group := node_at(self._place / path)) is None or not zarr.is_image(group):
            raise SourceError(f"{self._place / path} is missing, or is no OME-Zarr image")
        return zarr.open_image(group)


class InImaris(_InImages):
    format_name = "Imaris"

    def __init__(self, path: Path) -> None:
        from chunkplan._formats import hdf5
        from chunkplan._formats.hdf5 import opened

        with opened(path) as file:
            self._image = hdf5.open_image(path, file, "DataSet")

    def files(self, setups: Iterable[int]) -> Files:
        return self._image.files

    def _view(self, setup: int, time: int | None) -> tuple[StoredSource, list[int]]:
        return self._image, [time or 0, setup]


def _counted(folder: Place, word: str, file: str) -> list[int]:
    listed = _numbered(folder.folders(), word)
    return listed or list(folder.numbered(f"{word}{{}}/{file}", metadata.MAX_SEARCHED)) or [0]


def _padded_or_not(folder: Place, word: str, number: int, digits: int) -> Place:
    """The format's description pads these numbers, and its writers do not."""
    padded = folder / f"{word}{number:0{digits}}"
    is_padded = isinstance(padded, OnDisk) and padded.path.is_dir()
    return padded if is_padded else folder / f"{word}{number}"


def _alone(number: int, sizes: Iterable[float] = ()) -> Setup:
    """Nothing says that it is a channel of the same volume as the others."""
    return Setup(number, others=(("setup", str(number)),), sizes=tuple(sizes))


# --- Setups and time points as one image.


def is_inner(inner: str) -> bool:
    """Whether a path inside a file picks a setup, a time point or a level."""
    return not inner or any(each.INNER.fullmatch(inner) for each in (InHdf5, InN5))


def open_xml(place: Place, inner: str) -> StoredSource:
    description = read(place)
    source = _opened(place, description, _container(description), inner)
    if isinstance(description.container, OnServer):
        source.server = description.container.server
    return source


def _container(description: Description) -> Container:
    if description.kind == "n5":
        return InN5(description.container)
    if description.kind == "zarr":
        return InZarr(description)
    path = on_disk(description.container, "HDF5")
    if description.loader == "bdv.imaris":
        return InImaris(path)
    return InHdf5(path, "uint64" if description.loader == "bdv.hdf5.ulong" else "uint16")


def open_container(place: Place, container: InHdf5 | InN5, inner: str) -> StoredSource:
    description = describing(place) or container.description()
    return _opened(place, description, _container(description), inner)


def _opened(
    place: Place, description: Description, container: Container, inner: str
) -> StoredSource:
    setups = description.setups
    times = description.times
    first_level = 0
    if inner:
        match = InN5.INNER.fullmatch(inner) or InHdf5.INNER.fullmatch(inner)
        if match is None:
            raise SourceError(
                f"{inner} is not like setup0, setup0/timepoint0 or setup0/timepoint0/s1"
            )
        times = [t for t in times if match["time"] is None or t == int(match["time"])]
        setups = [s for s in setups if match["setup"] is None or s.number == int(match["setup"])]
        first_level = int(match["level"] or 0)
    acquired = [s for s in setups if any((s.number, t) not in description.missing for t in times)]
    if not acquired:
        raise SourceError(f"there is no {inner or 'image'} in {place.name}")
    views = _Views(container, description, times)
    if len(acquired) > 1 and not views.are_channels(acquired):
        names = [f"setup{each.number}" for each in acquired]
        only(
            [Member(n, str(place / n), each.name) for n, each in zip(names, acquired, strict=True)],
            place,
        )
    if not (levels := views.levels(acquired)[first_level:]):
        raise SourceError(f"there is no {inner} in {place.name}")
    notes = ["Its registration turns or stretches it, or changes with time; that is left out."]
    numbers = [each.number for each in acquired]
    files = container.files(numbers)
    files = files._replace(
        paths=files.paths + paths_of(filter(None, [description.file])),
        part=f"setups {numbers} times {list(times)} level {first_level}",
    )
    return StoredSource(
        f"{place.name}/{inner}".rstrip("/"),
        f"BigDataViewer {container.format_name}",
        levels,
        [channel(each.channel) for each in acquired],
        notes * (not all(each.placed(times)[1] for each in acquired)),
        files=files,
    )


class _Views:
    def __init__(
        self, container: Container, description: Description, times: Sequence[int]
    ) -> None:
        self._container = container
        self._missing = description.missing
        self._times = times

    def are_channels(self, setups: Sequence[Setup]) -> bool:
        """Whether they differ in nothing else, and so lie on one grid."""
        places = {
            (each.others, each.sizes, each.unit, each.affine(self._times).tobytes())
            for each in setups
        }
        if len(places) > 1 or len({each.channel for each in setups}) < len(setups):
            return False
        factors = [self._container.factors(each.number) for each in setups]
        arrays = {(view.shape, view.dtype) for view in (self._first(each, 0) for each in setups)}
        return len(arrays) == 1 and factors.count(factors[0]) == len(factors)

    def levels(self, setups: Sequence[Setup]) -> list[Level]:
        factors = self._container.factors(setups[0].number)
        metadata.check_levels(len(factors))
        axes = "t" * (len(self._times) > 1) + "c" * (len(setups) > 1) + "zyx"
        arrays = [self._stack(setups, level, axes) for level in range(len(factors))]
        full = described(arrays[0], axes, setups[0].placed(self._times)[0])
        return [
            Level(voxels, downsampled(full, voxels, own[::-1]))
            for voxels, own in zip(arrays, factors, strict=True)
        ]

    def _first(self, setup: Setup, level: int) -> Voxels:
        time = next(t for t in self._times if (setup.number, t) not in self._missing)
        return self._container.voxels(setup.number, time, level)

    def _stack(self, setups: Sequence[Setup], level: int, axes: str) -> Voxels:
        first = self._first(setups[0], level)
        if axes == "zyx":
            return first

        def view_at(index: Index) -> Voxels | None:
            setup = setups[index[1]].number
            time = self._times[index[0]]
            if (setup, time) in self._missing:
                return None
            view = self._container.voxels(setup, time, level)
            return checked_like(view, first, f"time point {time} of setup {setup}")

        stack = Stack((len(self._times), len(setups)), first, view_at)
        return Picked(stack, list(map("tczyx".index, axes)))
