"""What a BigDataViewer XML file says."""

from __future__ import annotations

import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from urllib.parse import unquote
from xml.etree.ElementTree import Element

import numpy as np

from chunkplan._errors import ChunkError, SourceError
from chunkplan._formats import address, limits
from chunkplan._formats.metadata import Axis, calibration_of, text_of
from chunkplan._formats.place import OnDisk, Place
from chunkplan._formats.server import SCHEMES

_CONTAINERS = ("hdf5", "n5", "zarr")
"""What loaders call the element that names their container."""
_MOST_TIME_POINTS = 10**6
_MOST_FILES_TRIED = 32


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
        affine, sizes = self.affine(times), np.array(self.sizes or (1.0,) * 3)
        scale, shift = np.diag(affine)[:3], affine[:3, 3]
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
    root = limits.parsed_xml(place.metadata() or b"", place)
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
    if follows_urls and address.scheme_of(path) in SCHEMES:
        container = address.located(path)[0]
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
    for name in names[:_MOST_FILES_TRIED]:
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
    if not 0 < (count := sum(map(len, spans))) <= _MOST_TIME_POINTS:
        raise SourceError(f"it has {count:,} time points, not 1 to {_MOST_TIME_POINTS:,}")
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
