"""BigDataViewer and BigStitcher datasets.

An XML file lists setups and time points, and names a container that has a pyramid, or view, for
each pair. Time points become a t axis, and setups that differ only in their channel a c axis.
"""

from __future__ import annotations

import functools
import re
from collections.abc import Callable, Iterable, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, NamedTuple
from urllib.parse import unquote
from xml.etree.ElementTree import Element

import numpy as np

from chunkplan._errors import ChunkError, SourceError
from chunkplan._formats import metadata, n5, zarr
from chunkplan._formats.metadata import Axis, array_info, channel, only_member, text_of
from chunkplan._formats.place import OnDisk, OnServer, Place, located, paths_of, scheme_of
from chunkplan._formats.server import SCHEMES
from chunkplan._formats.stored import StoredLevel, StoredSource
from chunkplan._formats.voxels import Picked, Stack, Voxels, check_like
from chunkplan._graph.source import Files, Member
from chunkplan._grid import Index

_CONTAINERS = ("hdf5", "n5", "zarr")
"""These are the loaders' tags for the element that names their container."""
_MAX_TIME_POINTS = 10**6
_MAX_FILES_TRIED = 32
_MAX_VIEWS_CACHED = 256
_N5_PATH = re.compile(r"setup(?P<setup>\d+)(?:/timepoint(?P<time>\d+)(?:/s(?P<level>\d+))?)?")
_HDF5_PATH = re.compile(r"t(?P<time>\d+)(?:/s(?P<setup>\d+)(?:/(?P<level>\d+)(?:/cells)?)?)?")


@dataclass(frozen=True)
class _Setup:
    """A channel of a tile, an angle or an illumination."""

    number: int
    name: str = ""
    channel: str = ""
    others: tuple[tuple[str, str], ...] = ()
    """Its tile, angle and whatever other attributes it has besides a channel."""
    sizes: tuple[float, ...] = ()
    """The voxel size, x first."""
    unit: str | None = None
    affines: dict[int, np.ndarray] = field(default_factory=dict)
    """Its registration at each time point."""

    def affine(self, times: Sequence[int]) -> np.ndarray:
        return next((self.affines[time] for time in times if time in self.affines), np.eye(4))

    def calibration(self, times: Sequence[int]) -> tuple[dict[str, Axis], bool]:
        """Return its calibration, and whether that is all that its registration does."""
        affine = self.affine(times)
        sizes = np.array(self.sizes or (1.0,) * 3)
        scale = np.diag(affine)[:3]
        shift = affine[:3, 3]
        if not ((scale > 0).all() and np.allclose(affine[:3, :3], np.diag(scale))):
            return metadata.calibration_of("zyx", sizes[::-1], None, self.unit), False
        if (sizes == 1).all():
            sizes = scale
        # A registration may be in any unit, so its shift is counted in voxels.
        offsets = shift / scale * sizes
        calibration = metadata.calibration_of("zyx", sizes[::-1], offsets[::-1], self.unit)
        is_steady = all(np.allclose(self.affines.get(time, affine), affine) for time in times)
        ratios = sizes / scale
        is_in_proportion = not self.affines or np.allclose(ratios, ratios[0], rtol=1e-3)
        return calibration, is_steady and is_in_proportion


class _Dataset(NamedTuple):
    """What the XML file says, or as much of that as a container tells without one."""

    container: Place
    kind: str
    """It is one of `_CONTAINERS`."""
    setups: list[_Setup]
    times: list[int]
    missing: frozenset[tuple[int, int]] = frozenset()
    """The setups and times that were never acquired."""
    xml: Place | None = None
    loader: Element = Element("ImageLoader")


class _Container(NamedTuple):
    """How to reach the views in one kind of container."""

    format_name: str
    factors: Callable[[int], list[list[float]]]
    """It returns how much coarser each level of a setup is, x first."""
    voxels: Callable[[int, int, int], Voxels]
    """It returns a view by setup, time point and level."""
    files: Callable[[list[int]], Files]
    """It returns the files of some setups."""


def open_file(path: Path, inner: str) -> StoredSource:
    return open_xml(OnDisk(path), inner)


def open_xml(place: Place, inner: str) -> StoredSource:
    dataset = _read_xml(place)
    source = _open(place, dataset, inner)
    if isinstance(dataset.container, OnServer):
        source.server = dataset.container.server
    return source


def open_hdf5(path: Path, file: Any, inner: str) -> StoredSource | None:
    """Open an HDF5 container, or return None if it is none or `inner` is no view of one."""
    if inner and not (_N5_PATH.fullmatch(inner) or _HDF5_PATH.fullmatch(inner)):
        return None
    numbers = _numbered(file, "s")
    if not (numbers and f"s{numbers[0]:02}/resolutions" in file):
        return None
    place = OnDisk(path)
    alone = _Dataset(place, "hdf5", list(map(_lone_setup, numbers)), _numbered(file, "t"))
    return _open(place, _xml_beside(place) or alone, inner)


def open_n5(place: Place, inner: str) -> StoredSource | None:
    """Open an N5 container, or return None if it is none or `inner` is no view of one."""
    if inner and not _N5_PATH.fullmatch(inner):
        return None
    first = _n5_group(place, (_numbered(place.folders(), "setup") or [0])[0])
    if "downsamplingFactors" not in (first.json(n5.FILE) or {}):
        return None
    if (dataset := _xml_beside(place)) is None:
        times = _counted(first, "timepoint", f"s0/{n5.FILE}")
        setups = []
        for setup in _counted(place, "setup", n5.FILE):
            attributes = _n5_group(place, setup, times[0]).json(n5.FILE) or {}
            setups.append(_lone_setup(setup, attributes.get("resolution", ())))
        dataset = _Dataset(place, "n5", setups, times)
    return _open(place, dataset, inner)


def _open(place: Place, dataset: _Dataset, inner: str) -> StoredSource:
    container = _container(dataset)
    setups = dataset.setups
    times = dataset.times
    first_level = 0
    if inner:
        if (match := _N5_PATH.fullmatch(inner) or _HDF5_PATH.fullmatch(inner)) is None:
            examples = "setup0, setup0/timepoint0 or setup0/timepoint0/s1"
            raise SourceError(f"{inner} is not like {examples}")
        times = [t for t in times if match["time"] is None or t == int(match["time"])]
        setups = [s for s in setups if match["setup"] is None or s.number == int(match["setup"])]
        first_level = int(match["level"] or 0)
    setups = [s for s in setups if any((s.number, t) not in dataset.missing for t in times)]
    if not setups:
        raise SourceError(f"there is no {inner or 'image'} in {place.name}")
    views = _Views(container, dataset.missing, setups, times)
    if len(setups) > 1 and not views.are_channels():
        names = {f"setup{each.number}": each.name for each in setups}
        only_member([Member(key, str(place / key), name) for key, name in names.items()], place)
    if not (levels := views.levels()[first_level:]):
        raise SourceError(f"there is no {inner} in {place.name}")
    notes = []
    if not all(each.calibration(times)[1] for each in setups):
        notes = ["Its registration turns or stretches it, or changes with time; that is left out."]
    numbers = [each.number for each in setups]
    files = container.files(numbers)
    files = files._replace(
        paths=files.paths + paths_of(filter(None, [dataset.xml])),
        part=f"setups {numbers} times {list(times)} level {first_level}",
    )
    name = f"{place.name}/{inner}".rstrip("/")
    format_name = f"BigDataViewer {container.format_name}"
    channels = [channel(each.channel) for each in setups]
    return StoredSource(name, format_name, levels, channels, notes, files=files)


class _Views(NamedTuple):
    """The views of some setups at some time points."""

    container: _Container
    missing: frozenset[tuple[int, int]]
    setups: list[_Setup]
    times: list[int]

    def are_channels(self) -> bool:
        """Say whether the setups differ only in their channel, and so lie on one grid."""
        setups = self.setups
        places = {(s.others, s.sizes, s.unit, s.affine(self.times).tobytes()) for s in setups}
        if len(places) > 1 or len({each.channel for each in setups}) < len(setups):
            return False
        factors = [self.container.factors(each.number) for each in setups]
        arrays = {(view.shape, view.dtype) for view in (self._first(each, 0) for each in setups)}
        return len(arrays) == 1 and factors.count(factors[0]) == len(factors)

    def levels(self) -> list[StoredLevel]:
        factors = self.container.factors(self.setups[0].number)
        metadata.check_levels(len(factors))
        axes = "t" * (len(self.times) > 1) + "c" * (len(self.setups) > 1) + "zyx"
        arrays = [self._stack(level, axes) for level in range(len(factors))]
        full = array_info(arrays[0], axes, self.setups[0].calibration(self.times)[0])
        return [
            StoredLevel(voxels, metadata.downsampled(full, voxels, own[::-1]))
            for voxels, own in zip(arrays, factors, strict=True)
        ]

    def _first(self, setup: _Setup, level: int) -> Voxels:
        time = next(t for t in self.times if (setup.number, t) not in self.missing)
        return self.container.voxels(setup.number, time, level)

    def _stack(self, level: int, axes: str) -> Voxels:
        first = self._first(self.setups[0], level)
        if axes == "zyx":
            return first

        def view_at(index: Index) -> Voxels | None:
            setup = self.setups[index[1]].number
            time = self.times[index[0]]
            if (setup, time) in self.missing:
                return None
            view = self.container.voxels(setup, time, level)
            return check_like(view, first, f"time point {time} of setup {setup}")

        stack = Stack((len(self.times), len(self.setups)), first, view_at)
        return Picked(stack, list(map("tczyx".index, axes)))


# The XML file


def _read_xml(place: Place, *, follows_urls: bool = True) -> _Dataset:
    root = metadata.parse_xml(place.metadata() or b"", place)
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
    return _Dataset(container, kind, setups, _times(sequence), missing, place, loader)


def _xml_beside(container: Place) -> _Dataset | None:
    """Read the XML file beside a container, which need not have the same name."""
    folder = container / ".."
    names = [f"{container.name.rpartition('.')[0]}.xml", "dataset.xml"]
    if isinstance(folder, OnDisk):
        names += sorted(each.name for each in folder.path.glob("*.[xX][mM][lL]"))
    for name in names[:_MAX_FILES_TRIED]:
        with suppress(SourceError, ChunkError, LookupError, ValueError, OSError):
            if (dataset := _read_xml(folder / name, follows_urls=False)).container == container:
                return dataset
    return None


def _path(text: str | None) -> str:
    path = (text or ".").strip().replace("\\", "/")
    if path.startswith("file:"):
        return unquote(re.sub(r"^file:(//(?=/))?(/(?=[A-Za-z]:))?", "", path))
    return path


def _setup(
    element: Element, channels: dict[str | None, str], registrations: list[Element]
) -> _Setup:
    attributes = {each.tag: text_of(each.text) for each in element.iterfind("attributes/*")}
    channel = attributes.pop("channel", "")
    name = text_of(element.findtext("name"))
    own = channels.get(channel, "")
    return _Setup(
        number=int(element.findtext("id", "")),
        name=name,
        channel=own if own and own != channel else name or channel,
        others=tuple(sorted(attributes.items())),
        sizes=tuple(map(float, element.findtext("voxelSize/size", "").split())),
        unit=element.findtext("voxelSize/unit"),
        affines={int(each.attrib["timepoint"]): _affine(each) for each in registrations},
    )


def _lone_setup(number: int, sizes: Iterable[float] = ()) -> _Setup:
    """Return a setup of which nothing says that it is a channel of one volume with others."""
    return _Setup(number, others=(("setup", str(number)),), sizes=tuple(sizes))


def _affine(registration: Element) -> np.ndarray:
    """Compose a registration's transforms, of which the last is applied first."""
    total = np.eye(4)
    for each in registration.iterfind(".//affine"):
        rows = np.array((each.text or "").split(), float).reshape(3, 4)
        total = total @ np.vstack([rows, [0, 0, 0, 1]])
    return total


def _times(sequence: Element) -> list[int]:
    if (element := sequence.find("Timepoints")) is None:
        return [0]
    if element.get("type") == "range":
        spans = [range(int(element.findtext("first", "")), int(element.findtext("last", "")) + 1)]
    elif element.get("type") == "pattern":
        pattern = element.findtext("integerpattern", "")
        ends = re.findall(r"(\d+)(?:\s*-\s*(\d+)(?:\s*:\s*(\d+))?)?", pattern)
        spans = [range(int(low), int(high or low) + 1, int(step or 1)) for low, high, step in ends]
    else:
        times = (int(each.text or "") for each in element.iter("id"))
        spans = [range(time, time + 1) for time in times]
    if not 0 < (count := sum(map(len, spans))) <= _MAX_TIME_POINTS:
        raise SourceError(f"it has {count:,} time points, not 1 to {_MAX_TIME_POINTS:,}")
    return sorted({time for span in spans for time in span})


# Containers


def _container(dataset: _Dataset) -> _Container:
    place = dataset.container
    if dataset.kind == "n5":
        return _in_n5(place)
    if dataset.kind == "zarr":
        return _in_zarr(place, dataset.loader)
    if not isinstance(place, OnDisk):
        raise SourceError("HDF5 is read from disk only; download it, or mount its folder")
    loader = dataset.loader.get("format")
    if loader == "bdv.imaris":
        return _in_imaris(place.path)
    return _in_hdf5(place.path, "uint64" if loader == "bdv.hdf5.ulong" else "uint16")


def _in_hdf5(path: Path, default_dtype: str) -> _Container:
    from chunkplan._formats import hdf5

    def entry(file: Any, name: str) -> Any:
        if (found := file.get(name)) is None:
            raise SourceError(f"{path}/{name} is missing")
        return found

    def factors(setup: int) -> list[list[float]]:
        with hdf5.open_h5(path) as file:
            return list(entry(file, f"s{setup:02}/resolutions")[()].tolist())

    def voxels(setup: int, time: int, level: int) -> Voxels:
        name = f"t{time:05}/s{setup:02}/{level}/cells"
        with hdf5.open_h5(path) as file:
            dataset = entry(file, name)
            declared = entry(file, f"s{setup:02}").attrs.get("dataType", default_dtype)
            stored = dataset.dtype
            meant = np.dtype(text_of(np.ravel(declared)[0]).lower())
            # Java has no unsigned integers, so it stores their bits as signed ones.
            is_unsigned = (stored.kind, meant.kind, stored.itemsize) == ("i", "u", meant.itemsize)
            return hdf5.DatasetVoxels(path, name, dataset, dtype=meant if is_unsigned else None)

    files = Files((path,), linked=functools.partial(hdf5.linked_files, path))
    return _Container("HDF5", factors, voxels, lambda _: files)


def _in_n5(place: Place) -> _Container:
    def factors(setup: int) -> list[list[float]]:
        group = _n5_group(place, setup)
        if (attributes := group.json(n5.FILE)) is None:
            raise SourceError(f"{group / n5.FILE} is missing")
        return list(attributes["downsamplingFactors"])

    @functools.lru_cache(_MAX_VIEWS_CACHED)
    def voxels(setup: int, time: int, level: int) -> Voxels:
        array = _n5_group(place, setup, time) / f"s{level}"
        if (attributes := array.json(n5.FILE)) is None:
            raise SourceError(f"{array} is missing")
        return n5.voxels_of(array, attributes)

    def files(setups: list[int]) -> Files:
        return Files(paths_of(_n5_group(place, each) for each in setups), around=paths_of([place]))

    return _Container("N5", factors, voxels, files)


def _in_zarr(place: Place, loader: Element) -> _Container:
    groups = {}
    # BigStitcher has had two spellings, and `indicies` is its own.
    for each in loader.iterfind("zgroups/zgroup"):
        key = int(each.attrib["setup"]), int(each.get("tp") or each.attrib["timepoint"])
        path = _path(each.get("path") or each.findtext("path")).lstrip("/")
        groups[key] = path, list(map(int, re.findall(r"\d+", each.get("indicies", ""))))

    @functools.lru_cache(_MAX_VIEWS_CACHED)
    def image_at(path: str) -> StoredSource:
        if (group := zarr.node_at(place / path)) is None or not zarr.is_image(group):
            raise SourceError(f"{place / path} is missing, or is no OME-Zarr image")
        return zarr.open_image(group)

    def view(setup: int, time: int | None) -> tuple[StoredSource, list[int]]:
        if time is None:
            time = min((t for s, t in groups if s == setup), default=0)
        if (setup, time) not in groups:
            raise SourceError(f"its XML gives no image for time point {time} of setup {setup}")
        path, indices = groups[setup, time]
        return image_at(path), indices[::-1]

    def files(setups: list[int]) -> Files:
        paths = {path for (setup, _), (path, _) in groups.items() if setup in setups}
        return Files(paths_of(place / path for path in sorted(paths)), around=paths_of([place]))

    return _in_images("OME-Zarr", view, files)


def _in_imaris(path: Path) -> _Container:
    from chunkplan._formats import hdf5

    with hdf5.open_h5(path) as file:
        image = hdf5.open_imaris(path, file, "DataSet")
    return _in_images("Imaris", lambda setup, t: (image, [t or 0, setup]), lambda _: image.files)


def _in_images(
    format_name: str,
    view: Callable[[int, int | None], tuple[StoredSource, list[int]]],
    files: Callable[[list[int]], Files],
) -> _Container:
    """Return a container whose views are parts of images that another reader opens.

    `view` takes a setup and a time point, or None for any. It returns an image, and a position on
    the axes before z.
    """

    def factors(setup: int) -> list[list[float]]:
        infos = view(setup, None)[0].infos
        by_letter = [dict(zip(info.axes, info.voxel_size, strict=True)) for info in infos]
        sizes = np.array([[each.get(letter, 1.0) for letter in "xyz"] for each in by_letter])
        return list((sizes / sizes[0]).round(9).tolist())

    def voxels(setup: int, time: int, level: int) -> Voxels:
        image, position = view(setup, time)
        info = image.info(level)
        others = [axis for axis, letter in enumerate(info.axes) if letter not in "zyx"]
        held = dict(zip(others[::-1], position[::-1], strict=False))
        if any(index >= info.shape[axis] for axis, index in held.items()):
            raise SourceError(f"{image.name} has no time point {time} of setup {setup}")
        spatial = [info.axes.index(letter) if letter in info.axes else None for letter in "zyx"]
        return Picked(image.voxels[level], spatial, held)

    return _Container(format_name, factors, voxels, files)


def _n5_group(place: Place, *setup_and_time: int) -> Place:
    # The format's description pads these numbers, and its writers do not.
    for word, digits, value in zip(("setup", "timepoint"), (2, 5), setup_and_time, strict=False):
        padded = place / f"{word}{value:0{digits}}"
        is_padded = isinstance(padded, OnDisk) and padded.path.is_dir()
        place = padded if is_padded else place / f"{word}{value}"
    return place


def _numbered(names: Iterable[str], prefix: str) -> list[int]:
    return sorted(int(m[1]) for name in names if (m := re.fullmatch(rf"{prefix}(\d+)", name)))


def _counted(folder: Place, word: str, file: str) -> list[int]:
    listed = _numbered(folder.folders(), word)
    return listed or list(folder.numbered(f"{word}{{}}/{file}", metadata.MAX_SEARCHED)) or [0]
