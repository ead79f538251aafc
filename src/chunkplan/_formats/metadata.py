"""Parse metadata within limits, and turn what it says of axes, sizes and channels into ours."""

from __future__ import annotations

import json
import math
import re
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any, NamedTuple, TypeAlias
from xml.etree import ElementTree
from xml.etree.ElementTree import Element

import numpy as np

from chunkplan._errors import SourceError
from chunkplan._formats.voxels import Voxels
from chunkplan._graph.source import Channel, Member
from chunkplan._grid import ArrayInfo, Shape, default_axes
from chunkplan._secrets import redacted

MAX_METADATA_BYTES = 64 * 2**20
MAX_NESTING = 64
MAX_LEVELS = 64
MAX_DECODED_BYTES = 2 * 2**30
MAX_SEARCHED = 20_000
"""The most groups and arrays that are looked at for the images in a container."""
_MAX_NAMES_LISTED = 20
_MAX_NAME_CHARACTERS = 200
_MAX_AXES = 5
_MIN_RGB_SIDE = 31
# Coordinates may have been rounded, or stored as float32.
_MAX_DEVIATION_VOXELS = 0.1
_LETTERS = {
    name: letter
    for letter, names in {
        "t": "t time timepoint timepoints frame frames",
        "c": "c ch channel channels band bands rgb rgba s color colour wavelength",
        "z": "z depth plane planes slice slices",
        "y": "y row rows height",
        "x": "x col cols column columns width",
    }.items()
    for name in names.split()
}
_NGFF_TYPES = {"t": "time", "c": "channel"} | dict.fromkeys("zyx", "space")
COLOURS = {"red": "ff0000", "green": "00ff00", "blue": "0000ff", "gray": "ffffff"}
COLOURS |= {"cyan": "00ffff", "magenta": "ff00ff", "yellow": "ffff00"}
RGB = tuple(
    map(Channel, ("red", "green", "blue", "alpha"), ("#ff0000", "#00ff00", "#0000ff", None))
)


class Axis(NamedTuple):
    """The calibration of one axis. A size of zero means that it is unknown."""

    size: float = 1.0
    offset: float = 0.0
    unit: str | None = None


Calibration: TypeAlias = Mapping[str, Axis]
"""A calibration has an `Axis` for each letter that it knows."""


class Malformed(SourceError):
    """A document does not parse, as opposed to being past a limit."""


class SeveralImages(SourceError):
    """A container holds several images, of which the user has to choose one."""

    members: Sequence[Member] = ()


def array_info(voxels: Voxels, axes: Sequence[str], calibration: Calibration) -> ArrayInfo:
    info = plain_info(voxels.shape, voxels.dtype, voxels.chunks, tuple(axes))
    return calibrated(info, calibration)


def calibrated(info: ArrayInfo, calibration: Calibration) -> ArrayInfo:
    sizes = list(info.voxel_size)
    offsets = list(info.offset)
    units = list(info.units)
    for axis, letter in enumerate(info.axes):
        if letter in calibration:
            size, offsets[axis], unit = calibration[letter]
            if 0 < abs(size) < math.inf:
                sizes[axis] = abs(size)
                units[axis] = unit
    return replace(info, voxel_size=tuple(sizes), offset=tuple(offsets), units=tuple(units))


def downsampled(finest: ArrayInfo, voxels: Voxels, factors: Sequence[float] = ()) -> ArrayInfo:
    """Describe a level whose voxels each cover `factors` of the finest's on the last axes."""
    factors = factors or shrink_factors(finest.shape, voxels.shape)
    factors = [*[1.0] * (len(finest.shape) - len(factors)), *factors]
    sizes = np.multiply(finest.voxel_size, factors)
    return replace(
        finest,
        shape=voxels.shape,
        dtype=voxels.dtype,
        chunks=voxels.chunks,
        voxel_size=tuple(sizes),
        offset=tuple(finest.offset + (sizes - finest.voxel_size) / 2),
    )


def plain_info(shape: Shape, dtype: Any, chunks: Shape, axes: tuple[str, ...]) -> ArrayInfo:
    ndim = len(shape)
    kind = "mask" if dtype == bool else "image"  # noqa: E721
    return ArrayInfo(shape, dtype, chunks, axes, (1.0,) * ndim, (0.0,) * ndim, (None,) * ndim, kind)  # type: ignore[arg-type]


def as_labels(info: ArrayInfo, is_label: bool, *, is_mask: bool = False) -> ArrayInfo:
    """Mark an array as labels, or a mask, if its file says so and its voxels are whole numbers."""
    if info.dtype.kind not in "iu" or not (is_label or is_mask):
        return info
    return replace(info, kind="mask" if is_mask else "label")


def shrink_factors(finest: Shape, shape: Shape) -> tuple[float, ...]:
    """Return how much coarser a level is, by shapes that may have been rounded either way."""
    if len(shape) != len(finest) or any(map(int.__gt__, shape, finest)):
        raise SourceError(
            f"a pyramid goes from finest to coarsest with the same axes, "
            f"but it has shape {finest} and then {shape}"
        )
    return tuple(map(_shrink_factor, finest, shape))


def _shrink_factor(full: int, side: int) -> float:
    ratio = full / side if side else 1
    below = 1 << (int(ratio).bit_length() - 1)
    for factor in (*sorted((below, 2 * below), key=lambda f: abs(f - ratio)), round(ratio)):
        if side in (full // factor, -(-full // factor)):
            return float(factor)
    return ratio


def letter_for(name: object) -> str:
    return _LETTERS.get(text_of(name).lower().strip("^ "), "")


def axes_named(names: Iterable[object] | None, ndim: int) -> tuple[str, ...]:
    """Return the letters that `names` stand for. Unknown names get those that are left."""
    default = default_axes(ndim)
    letters = [letter_for(name) for name in names or ()]
    if len(letters) != ndim:
        return default
    letters = ["" if letter in letters[:axis] else letter for axis, letter in enumerate(letters)]
    spare = [letter for letter in "tczyx" if letter not in letters]
    if not letters[-1] and "x" in letters and (others := [k for k in "ct" if k in spare]):
        # What follows x is most likely colours, and is best not taken for depth.
        letters[-1] = spare.pop(spare.index(others[0]))
    return tuple([letter or spare.pop() for letter in reversed(letters)][::-1])


def colour_axes(shape: Shape, dtype: np.dtype[Any]) -> tuple[str, ...] | None:
    """Return the axes of an array that names none, if napari would take it for RGB or RGBA."""
    is_colour = len(shape) > 2 and shape[-1] in (3, 4) and min(shape[-3:-1]) >= _MIN_RGB_SIDE
    return tuple("tzyxc"[-len(shape) :]) if is_colour and dtype.kind != "b" else None


def calibration_of(
    axes: Sequence[str], sizes: Any = None, offsets: Any = None, units: Any = None
) -> dict[str, Axis]:
    """Return a calibration from values given once, per axis, per spatial axis or for y and x."""
    by_letter = [_by_letter(values, axes) for values in (sizes, offsets, units)]
    size, offset, unit = by_letter
    return {
        letter: Axis(
            number(size.get(letter), 1.0),
            number(offset.get(letter), 0.0),
            text_of(unit.get(letter)) or None,
        )
        for letter in axes
        if any(letter in values for values in by_letter)
    }


def _by_letter(values: Any, axes: Sequence[str]) -> dict[str, Any]:
    spatial = [letter for letter in axes if letter in "zyx"]
    values = values.tolist() if isinstance(values, np.ndarray | np.generic) else values
    if isinstance(values, list | tuple):
        letters = axes if len(values) == len(axes) else spatial[-max(len(values), 2) :]
        return dict(zip(letters, values, strict=True)) if len(values) == len(letters) else {}
    return dict.fromkeys(spatial, values) if isinstance(values, int | float | str | bytes) else {}


def axis_from_coordinates(
    letter: str, name: object, coordinates: Any, attributes: Mapping[str, Any], notes: list[str]
) -> dict[str, Axis]:
    """Return one axis's calibration if its coordinates are evenly spaced, or else nothing."""
    values = np.asarray(coordinates)
    unit = text_of(attributes.get("units") or attributes.get("unit")).partition(" since ")[0]
    if values.dtype.kind in "mM":
        since = values[0] if values.dtype.kind == "M" else np.timedelta64(0)
        values = (values - since) / np.timedelta64(1, "s")
        unit = "s"
    if values.dtype.kind not in "iuf":
        return {}
    if len(values) == 1:
        return {letter: Axis(1.0, number(values[0], 0.0))}
    line, step = np.linspace(float(values[0]), float(values[-1]), len(values), retstep=True)
    if not np.abs(values - line).max() < _MAX_DEVIATION_VOXELS * abs(step):
        notes.append(f"The coordinates of {name} are not evenly spaced, and are left out.")
        return {}
    if step < 0:
        notes.append(f"The coordinates of {name} descend; the image is not mirrored for it.")
    return {letter: Axis(float(f"{abs(step):.13g}"), line[0], unit or None)}


def number(value: Any, default: float) -> float:
    try:
        result = float(value)
    except (TypeError, ValueError, OverflowError):
        return default
    return result if math.isfinite(result) else default


def text_of(value: Any) -> str:
    """Return a name from a file, on one line and of a length that fits a window."""
    text = value.decode(errors="replace") if isinstance(value, bytes) else str(value or "")
    return " ".join(text[:_MAX_NAME_CHARACTERS].replace("\0", "").split())


def channel(name: Any = None, color: Any = None) -> Channel:
    """Return a channel. `color` is hexadecimal text, or red, green and blue from 0 to 1."""
    if isinstance(color, list | tuple) and len(color) >= 3:
        color = "".join(f"{round(255 * min(max(number(c, 0), 0), 1)):02x}" for c in color[:3])
    match = re.fullmatch(r"#?([0-9a-f]{6})(?:[0-9a-f]{2})?", text_of(color).lower())
    return Channel(text_of(name) or None, match and f"#{match[1]}")


# Documents


def check_size(size: int, what: object) -> None:
    if size > MAX_METADATA_BYTES:
        raise SourceError(f"{what} is over {MAX_METADATA_BYTES >> 20} MiB, the limit for metadata")


def check_levels(count: int) -> None:
    if count > MAX_LEVELS:
        raise SourceError(f"it has {count:,} levels, and the limit is {MAX_LEVELS}")


def parse_json(text: bytes | str, what: object) -> dict[str, Any]:
    check_size(len(text), what)
    try:
        content = json.loads(text)
    except RecursionError:
        raise _too_deep(what) from None
    except ValueError as error:
        raise SourceError(f"{what} is not valid JSON: {error}") from None
    if not isinstance(content, dict):
        raise SourceError(f"{what} holds no JSON object")
    layer: list[Any] = [content]
    for _ in range(MAX_NESTING):
        inside = (each.values() if isinstance(each, dict) else each for each in layer)
        layer = [item for items in inside for item in items if isinstance(item, dict | list)]
        if not layer:
            return content
    raise _too_deep(what)


def parse_xml(text: bytes | str, what: object) -> Element:
    check_size(len(text), what)
    try:
        return ElementTree.fromstring(text, ElementTree.XMLParser(target=_BoundedTree(what)))
    except ElementTree.ParseError as error:
        raise Malformed(f"{what} is not valid XML: {error}") from None


class _BoundedTree(ElementTree.TreeBuilder):
    """A builder that limits nesting, and drops namespaces, which differ between versions."""

    def __init__(self, what: object) -> None:
        super().__init__()
        self._what = what
        self._depth = 0

    def start(self, tag: str, attrs: dict[str, str], /) -> Element:
        self._depth += 1
        if self._depth > MAX_NESTING:
            raise _too_deep(self._what)
        return super().start(tag.rpartition("}")[2], attrs)

    def end(self, tag: str, /) -> Element:
        self._depth -= 1
        return super().end(tag.rpartition("}")[2])


def _too_deep(what: object) -> SourceError:
    return SourceError(f"{what} nests more than {MAX_NESTING} deep, the limit for metadata")


# Containers of several images


def only_member(members: Sequence[Member], container: object) -> Member:
    """Return a container's one image, or raise `SeveralImages`."""
    if len(members) == 1:
        return members[0]
    if not members:
        raise SourceError("there is no image in it")
    error = SeveralImages(
        f"{redacted(str(container))} holds {len(members):,} images: {member_names(members)}. "
        f"Open one of them, such as {redacted(members[0].target)}"
    )
    error.members = members
    raise error


def member_number(path: Path, inner: str, count: int, offered: Iterable[tuple[int, str]]) -> int:
    """Return which of a file's `count` images `inner` names.

    With no `inner`, it is the only one `offered`. Those come as numbers and descriptions.
    """
    if not inner:
        members = [Member(str(index), f"{path}/{index}", detail) for index, detail in offered]
        inner = only_member(members, path).name
    if not (inner.isdecimal() and int(inner) < count):
        raise SourceError(f"there is no image {inner} in {path.name}; they are 0 to {count - 1}")
    return int(inner)


def member_names(members: Sequence[Member]) -> str:
    names = ", ".join(
        f"{each.name} ({each.detail})" if each.detail else each.name
        for each in members[:_MAX_NAMES_LISTED]
    )
    return names + ", and more that `chunkplan info` lists" * (len(members) > _MAX_NAMES_LISTED)


def summary(shape: Sequence[int], dtype: object) -> str:
    return f"{'×'.join(map(str, shape))} {dtype}"


def levels_in(target: Any) -> Sequence[Any]:
    """Return the arrays in a target. An xarray tree has levels, and a dataset its one image."""
    if hasattr(target, "data_vars") and getattr(target, "children", None):
        levels = [level for child in target.children.values() for level in levels_in(child)]
        return sorted(levels, key=lambda level: -level.size)
    if hasattr(target, "data_vars"):
        images = {name: each for name, each in target.data_vars.items() if each.ndim > 1}
        if len(images) != 1:
            raise SourceError(f"the dataset has the images {list(images)}; give one of them")
        target = list(images.values())
    return list(map(_squeezed, target if isinstance(target, Sequence) else [target]))


def _squeezed(array: Any) -> Any:
    """Drop an xarray array's axes of length 1 if it has more than ours, as readers give."""
    if not is_xarray(array):
        return array
    letters = [letter for letter in map(letter_for, array.dims) if letter]
    if array.ndim <= _MAX_AXES and len(set(letters)) == len(letters):
        return array
    outer = [name for name in array.dims if letter_for(name) not in ("y", "x")]
    return array.squeeze([name for name in outer if array.sizes[name] == 1])


def is_xarray(array: Any) -> bool:
    return all(hasattr(array, name) for name in ("dims", "coords", "variable"))


# OME-NGFF, which zarr and N5 may both have, and OME-XML, which zarr and TIFF may


def ngff_axes(image: dict[str, Any]) -> list[dict[str, Any]]:
    """Return a pyramid's axes as dicts. Version 0.3 has only their names."""
    return [axis if isinstance(axis, dict) else {"name": axis} for axis in image.get("axes") or ()]


def ngff_letters(axes: Sequence[dict[str, Any]], ndim: int) -> tuple[str, ...]:
    """Return the axes' letters. Names are free text, so an axis's type decides."""
    names = [letter_for(axis["name"]) for axis in axes]
    types = [
        axis.get("type") or _NGFF_TYPES.get(name, "")
        for axis, name in zip(axes, names, strict=True)
    ]
    spatial = [i for i, kind in enumerate(types) if kind == "space"]
    if not spatial:
        return axes_named(None, ndim)
    letters = [{"time": "t", "channel": "c"}.get(kind, "") for kind in types]
    # An axis of any other type is not spatial, and takes a letter that is left over.
    spare = [letter for letter in "tc" if letter not in letters]
    for i in reversed(range(ndim)):
        if not letters[i] and i not in spatial and spare:
            letters[i] = spare.pop()
    is_named = all(names[i] in ("z", "y", "x") for i in spatial)
    for i, default in zip(reversed(spatial), "xyz", strict=False):
        letters[i] = names[i] if is_named else default
    if len(set(letters) - {""}) != ndim:
        given = [axis["name"] for axis in axes]
        raise SourceError(f"its axes {given} are not at most t, c and three spatial ones")
    return tuple(letters)


def ngff_scale_and_offset(
    transforms: Sequence[dict[str, Any]], ndim: int, load: Callable[[str], Any] | None = None
) -> tuple[list[float], list[float]]:
    """Compose coordinate transformations. `load` reads values that are stored at a path."""
    size = np.ones(ndim)
    offset = np.zeros(ndim)
    for transform in transforms:
        kind = transform["type"]
        if kind == "identity":
            continue
        if kind not in ("scale", "translation"):
            raise SourceError(f"its coordinate transformation {transform} is not supported")
        given = load(transform["path"]) if load and kind not in transform else transform[kind]
        values = np.asarray(given, float)
        if values.shape != (ndim,):
            raise SourceError(f"its {kind} {transform} does not have {ndim} values")
        if kind == "scale":
            size = size * values
            offset = offset * values
        else:
            offset = offset + values
    return size.tolist(), offset.tolist()


def ome_xml_calibration(pixels: Element) -> dict[str, Axis]:
    names = {letter: (f"PhysicalSize{letter.upper()}", "µm") for letter in "zyx"}
    return {
        letter: Axis(number(pixels.get(name), 0), 0.0, text_of(pixels.get(f"{name}Unit", unit)))
        for letter, (name, unit) in (names | {"t": ("TimeIncrement", "s")}).items()
        if pixels.get(name)
    }


def ome_xml_channels(pixels: Element) -> list[Channel]:
    channels = []
    for element in pixels.iterfind("Channel"):
        # A colour is RGBA in a signed integer.
        packed = element.get("Color")
        colour = packed and f"{int(number(packed, -1)) % 2**32:08x}"
        channels.append(channel(element.get("Name") or element.get("Fluor"), colour))
    return channels


def ome_xml_plane_counts(pixels: Element) -> dict[str, int]:
    """Count the planes along Z, C and T, slowest first. RGB samples share a plane."""
    first = pixels.find("Channel")
    samples = 1 if first is None else int(first.get("SamplesPerPixel", 1))
    return {
        code: max(int(pixels.get(f"Size{code}", 1)) // (samples if code == "C" else 1), 1)
        for code in pixels.get("DimensionOrder", "XYZCT")[:1:-1]
    }


def ome_xml_planes(pixels: Element) -> Iterator[tuple[int, range]]:
    """Yield the first page and the planes of each run that an OME-TIFF says it has."""
    counts = ome_xml_plane_counts(pixels)
    total = math.prod(counts.values())
    for data in pixels.iterfind("TiffData"):
        first = 0
        for code, count in counts.items():
            first = first * count + int(data.get(f"First{code}", 0))
        planes = int(data.get("PlaneCount", data.get("NumPlanes", "IFD" in data.attrib)))
        yield int(data.get("IFD", 0)), range(first, first + planes if planes else total)
