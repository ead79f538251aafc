"""Turn what files say about axes, sizes and channels into `ArrayInfo`."""

from __future__ import annotations

import json
import math
import re
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import replace
from typing import Any, NamedTuple, TypeAlias
from xml.etree import ElementTree
from xml.etree.ElementTree import Element

import numpy as np

from chunkplan._errors import SourceError
from chunkplan._formats.voxels import Voxels
from chunkplan._graph.source import Channel, Member
from chunkplan._grid import ArrayInfo, Shape, default_axes
from chunkplan._secrets import redacted

# --- Parse metadata, refusing what is too large to be an image's.

MAX_METADATA_BYTES = 64 * 2**20
MAX_NESTING = 64
MAX_LEVELS = 64
MAX_DECODED_BYTES = 2 * 2**30
MAX_SEARCHED = 20_000
"""Groups and arrays that are looked at for the images in a container."""


class Malformed(SourceError):
    """A document does not parse, as opposed to being past a limit."""


def check_size(size: int, what: object) -> None:
    if size > MAX_METADATA_BYTES:
        raise SourceError(f"{what} is over {MAX_METADATA_BYTES >> 20} MiB, the limit for metadata")


def check_levels(count: int) -> None:
    if count > MAX_LEVELS:
        raise SourceError(f"it has {count:,} levels, and the limit is {MAX_LEVELS}")


def parsed_json(text: bytes | str, what: object) -> dict[str, Any]:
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


class _BoundedTree(ElementTree.TreeBuilder):
    """Drops namespaces, which differ between versions of one schema."""

    def __init__(self, what: object) -> None:
        super().__init__()
        self._what = what
        self._depth = 0

    def start(self, tag: str, attrs: dict[str, str], /) -> ElementTree.Element:
        self._depth += 1
        if self._depth > MAX_NESTING:
            raise _too_deep(self._what)
        return super().start(tag.rpartition("}")[2], attrs)

    def end(self, tag: str, /) -> ElementTree.Element:
        self._depth -= 1
        return super().end(tag.rpartition("}")[2])


def parsed_xml(text: bytes | str, what: object) -> ElementTree.Element:
    check_size(len(text), what)
    try:
        return ElementTree.fromstring(text, ElementTree.XMLParser(target=_BoundedTree(what)))
    except ElementTree.ParseError as error:
        raise Malformed(f"{what} is not valid XML: {error}") from None


def _too_deep(what: object) -> SourceError:
    return SourceError(f"{what} nests more than {MAX_NESTING} deep, the limit for metadata")


# --- Choose among the images of a file that holds several.

_MAX_NAMES_LISTED = 20


class SeveralImages(SourceError):
    members: Sequence[Member] = ()


def only(members: Sequence[Member], container: object) -> Member:
    """The image that a container stands for, if it has just one."""
    if len(members) == 1:
        return members[0]
    if not members:
        raise SourceError("there is no image in it")
    error = SeveralImages(
        f"{redacted(str(container))} holds {len(members):,} images: {listed(members)}. "
        f"Open one of them, such as {redacted(members[0].target)}"
    )
    error.members = members
    raise error


def listed(members: Sequence[Member]) -> str:
    names = ", ".join(
        f"{each.name} ({each.detail})" if each.detail else each.name
        for each in members[:_MAX_NAMES_LISTED]
    )
    return names + ", and more that `chunkplan info` lists" * (len(members) > _MAX_NAMES_LISTED)


def summary(shape: Sequence[int], dtype: object) -> str:
    return f"{'×'.join(map(str, shape))} {dtype}"


# --- Turn what files say about axes, sizes and channels into `ArrayInfo`.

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
_MAX_NAME_CHARACTERS = 200
_MIN_RGB_SIDE = 31
RGB = tuple(
    map(Channel, ("red", "green", "blue", "alpha"), ("#ff0000", "#00ff00", "#0000ff", None))
)


class Axis(NamedTuple):
    size: float = 1.0
    offset: float = 0.0
    unit: str | None = None


Calibration: TypeAlias = Mapping[str, Axis]
"""By the axis's letter."""


def letter_for(name: object) -> str:
    return _LETTERS.get(text_of(name).lower().strip("^ "), "")


def axes_named(names: Iterable[object] | None, ndim: int) -> tuple[str, ...]:
    """The letters that `names` stand for. Unknown ones get those that are left, as if unnamed."""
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
    """The axes of an array that names none, if napari would take it for RGB or RGBA."""
    is_colour = len(shape) > 2 and shape[-1] in (3, 4) and min(shape[-3:-1]) >= _MIN_RGB_SIDE
    return tuple("tzyxc"[-len(shape) :]) if is_colour and dtype.kind != "b" else None


def calibration_of(
    axes: Sequence[str], sizes: Any = None, offsets: Any = None, units: Any = None
) -> dict[str, Axis]:
    """Each may be one value, or one per axis, per spatial axis or for a plane."""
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


def described(voxels: Voxels, axes: Sequence[str], calibration: Calibration) -> ArrayInfo:
    return calibrated(
        plain_info(voxels.shape, voxels.dtype, voxels.chunks, tuple(axes)), calibration
    )


def calibrated(info: ArrayInfo, calibration: Calibration) -> ArrayInfo:
    """A size of zero means that it is unknown."""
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
    """A level whose voxels each cover `factors` of the finest's on the last axes."""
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


def shrink_factors(finest: Shape, shape: Shape) -> tuple[float, ...]:
    """How much coarser a level is, judged by shapes that may have been rounded either way."""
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


def number(value: Any, default: float) -> float:
    try:
        result = float(value)
    except (TypeError, ValueError, OverflowError):
        return default
    return result if math.isfinite(result) else default


def text_of(value: Any) -> str:
    """A name from a file, on one line and of a length that fits a window."""
    text = value.decode(errors="replace") if isinstance(value, bytes) else str(value or "")
    return " ".join(text[:_MAX_NAME_CHARACTERS].replace("\0", "").split())


def channel(name: Any = None, color: Any = None) -> Channel:
    """`color` is hexadecimal text, or red, green and blue from 0 to 1."""
    if isinstance(color, list | tuple) and len(color) >= 3:
        color = "".join(f"{round(255 * min(max(number(c, 0), 0), 1)):02x}" for c in color[:3])
    match = re.fullmatch(r"#?([0-9a-f]{6})(?:[0-9a-f]{2})?", text_of(color).lower())
    return Channel(text_of(name) or None, match and f"#{match[1]}")


# --- OME-NGFF's axes and coordinate transformations, which zarr and N5 may both have.

_TYPES = {"t": "time", "c": "channel"} | dict.fromkeys("zyx", "space")


def axes_of(image: dict[str, Any]) -> list[dict[str, Any]]:
    """Version 0.3 has only their names."""
    return [axis if isinstance(axis, dict) else {"name": axis} for axis in image.get("axes") or ()]


def letters_of(axes: Sequence[dict[str, Any]], ndim: int) -> tuple[str, ...]:
    """Names are free text, so an axis's type decides; the spec puts spatial axes last."""
    names = [letter_for(axis["name"]) for axis in axes]
    types = [
        axis.get("type") or _TYPES.get(name, "") for axis, name in zip(axes, names, strict=True)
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


def composed(
    transforms: Sequence[dict[str, Any]], ndim: int, load: Callable[[str], Any] | None = None
) -> tuple[list[float], list[float]]:
    """The voxel size and the offset. `load` reads values that are stored at a path."""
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


# --- What OME-XML says of an image's voxels and channels.


def ome_xml_calibration_of(pixels: Element) -> dict[str, Axis]:
    names = {letter: (f"PhysicalSize{letter.upper()}", "µm") for letter in "zyx"}
    return {
        letter: Axis(number(pixels.get(name), 0), 0.0, text_of(pixels.get(f"{name}Unit", unit)))
        for letter, (name, unit) in (names | {"t": ("TimeIncrement", "s")}).items()
        if pixels.get(name)
    }


def channels_of(pixels: Element) -> list[Channel]:
    return list(map(_channel, pixels.iterfind("Channel")))


def plane_counts(pixels: Element) -> dict[str, int]:
    """Along Z, C and T, slowest first. The samples of an RGB channel share a plane."""
    first = pixels.find("Channel")
    samples = 1 if first is None else int(first.get("SamplesPerPixel", 1))
    return {
        code: max(int(pixels.get(f"Size{code}", 1)) // (samples if code == "C" else 1), 1)
        for code in pixels.get("DimensionOrder", "XYZCT")[:1:-1]
    }


def stored_planes(pixels: Element) -> Iterator[tuple[int, range]]:
    """Each run of planes that an OME-TIFF says it has, with its first page."""
    counts = plane_counts(pixels)
    total = math.prod(counts.values())
    for data in pixels.iterfind("TiffData"):
        first = 0
        for code, count in counts.items():
            first = first * count + int(data.get(f"First{code}", 0))
        planes = int(data.get("PlaneCount", data.get("NumPlanes", "IFD" in data.attrib)))
        yield int(data.get("IFD", 0)), range(first, first + planes if planes else total)


def _channel(element: Element) -> Channel:
    """A colour is RGBA in a signed integer."""
    packed = element.get("Color")
    colour = packed and f"{int(number(packed, -1)) % 2**32:08x}"
    return channel(element.get("Name") or element.get("Fluor"), colour)


# --- The axes, calibration and channels that an xarray array's coordinates give.

_MAX_AXES = 5
# In voxels. Coordinates may have been rounded, or stored as float32.
_MAX_DEVIATION = 0.1


def is_labelled(array: Any) -> bool:
    return all(hasattr(array, name) for name in ("dims", "coords", "variable"))


def levels_in(target: Any) -> Sequence[Any]:
    """A tree's children are levels, and a dataset stands for its one image."""
    if hasattr(target, "data_vars") and getattr(target, "children", None):
        levels = [level for child in target.children.values() for level in levels_in(child)]
        return sorted(levels, key=lambda level: -level.size)
    if hasattr(target, "data_vars"):
        images = {name: each for name, each in target.data_vars.items() if each.ndim > 1}
        if len(images) != 1:
            raise SourceError(f"the dataset has the images {list(images)}; give one of them")
        target = list(images.values())
    return list(map(_fitted, target if isinstance(target, Sequence) else [target]))


def _fitted(array: Any) -> Any:
    """Readers give every image all the axes that they know, which may be more than ours."""
    if not is_labelled(array):
        return array
    letters = [letter for letter in map(letter_for, array.dims) if letter]
    if array.ndim <= _MAX_AXES and len(set(letters)) == len(letters):
        return array
    return array.squeeze(
        [
            name
            for name, length in array.sizes.items()
            if length == 1 and letter_for(name) not in ("y", "x")
        ]
    )


def voxels_in(array: Any) -> Any:
    """`data` would load an array that xarray reads lazily from a file."""
    return (
        array.data
        if array.chunks or getattr(array.variable, "_in_memory", False)
        else array.variable
    )


def labelled_calibration_of(array: Any, axes: Sequence[str], notes: list[str]) -> dict[str, Axis]:
    calibration: dict[str, Axis] = {}
    for name, letter in zip(array.dims, axes, strict=True):
        if letter != "c" and name in array.coords:
            calibration |= along(letter, name, array.coords[name], array.coords[name].attrs, notes)
    return calibration


def along(
    letter: str, name: object, coordinates: Any, attributes: Mapping[str, Any], notes: list[str]
) -> dict[str, Axis]:
    """One axis's calibration, or nothing."""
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
    if not np.abs(values - line).max() < _MAX_DEVIATION * abs(step):
        notes.append(f"The coordinates of {name} are not evenly spaced, and are left out.")
        return {}
    if step < 0:
        notes.append(f"The coordinates of {name} descend; the image is not mirrored for it.")
    return {letter: Axis(float(f"{abs(step):.13g}"), line[0], unit or None)}


def labelled_channels_of(array: Any, axes: Sequence[str]) -> list[Channel]:
    name = dict(zip(axes, array.dims, strict=True)).get("c")
    return (
        [channel(str(each)) for each in array.coords[name].values] if name in array.coords else []
    )
