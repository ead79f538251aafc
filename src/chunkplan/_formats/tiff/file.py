"""The images in one TIFF file, with their levels, calibration and channels."""

from __future__ import annotations

import functools
import itertools
import re
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any, NamedTuple
from xml.etree.ElementTree import Element

import numpy as np

from chunkplan._errors import SourceError
from chunkplan._formats import metadata
from chunkplan._formats.metadata import RGB, Axis, array_info, channel, number, text_of
from chunkplan._formats.recorded import restored
from chunkplan._formats.stored import StoredLevel, StoredSource
from chunkplan._formats.tiff import makers
from chunkplan._formats.tiff.pages import (
    Layout,
    LazySeries,
    files_named_by,
    first_file_of,
    is_transposed,
    open_tiff,
    upright,
    voxels_of,
)
from chunkplan._formats.voxels import Picked, Voxels
from chunkplan._graph.source import Channel, Files
from chunkplan._grid.info import Kind, short_unit

_FORMATS = {"ome": "OME-TIFF", "imagej": "ImageJ TIFF", "svs": "Aperio TIFF", "lsm": "Zeiss LSM"}
_BY_PAGES = ("generic", "uniform", "shaped", "svs")
"""For these kinds tifffile goes by the pages, with no metadata to say how many there are."""
_EXTRA = re.compile(r"(thumbnail|label|macro|overview|map|probability)( image)?", re.IGNORECASE)
_EXTRA_PAGE = re.compile(r"^(thumbnail|label|macro)\b", re.IGNORECASE | re.MULTILINE)
_MIN_IS_WHITE = 0
_PALETTE = 3
# RGB, and YCbCr, which is decoded to it.
_COLOUR_MODELS = (2, 6)
# Padding that a writer may leave after the last plane.
_SLACK_BYTES = 64
_RESOLUTION_UNITS = {2: "inch", 3: "cm", 4: "mm", 5: "um"}
_NO_UNIT = 1
_CM_PER_INCH = 2.54
# What software writes for screens and printers when it knows nothing.
_USUAL_DOTS_PER_INCH = (72, 96, 100, 120, 144, 150, 180, 200, 240, 300, 400, 600, 1200)
# Micro-Manager's mark of a pixel size that is unknown.
_UNKNOWN_DENSITY = 0xFFFFFFFF
# Where ImageJ's unit is not the tag's cm, only one is plausible outside this range of densities.
_DOUBTFUL_DENSITIES = (100, 1000)


def open_file(path: Path, inner: str) -> StoredSource:
    return read_image(path, inner).as_source(f"{path.name}/{inner}".rstrip("/"))


def open_companion(path: Path, inner: str) -> StoredSource:
    """Open the image that an OME-XML file describes."""
    image = read_image(first_file_of(path), inner)
    return image.as_source(f"{path.name}/{inner}".rstrip("/"))


class TiffImage(NamedTuple):
    """An image in a file. It becomes a source alone, or stacked with those of other files."""

    format: str
    arrays: Sequence[Voxels]
    """There is one for each level."""
    axes: tuple[str, ...]
    calibration: dict[str, Axis]
    channels: Sequence[Channel]
    guessed: Sequence[str]
    """The axes that the file does not name."""
    notes: Sequence[str]
    files: Files
    kind: Kind | None = None
    scan: makers.Scan | None = None
    """How ScanImage ordered its pages, until `unfolded` has made axes of them."""

    def unfolded(self) -> TiffImage:
        if self.scan is None:
            return self
        voxels, axes, notes = self.scan.unfolded(self.arrays[0])
        return self._replace(
            arrays=[voxels],
            axes=axes,
            calibration=self.calibration | self.scan.calibration,
            channels=self.scan.channels,
            guessed=(),
            notes=[*self.notes, *notes],
            scan=None,
        )

    def as_source(self, name: str, notes: Sequence[str] = ()) -> StoredSource:
        image = self.unfolded()
        calibration = image.calibration
        depth = calibration.get("z", Axis(0))
        if "z" in image.axes and not (depth.size and depth.unit):
            calibration = _in_micrometres(calibration)
        finest = array_info(image.arrays[0], image.axes, calibration)
        finest = replace(finest, kind=image.kind or finest.kind)
        levels = [StoredLevel(each, metadata.downsampled(finest, each)) for each in image.arrays]
        notes = [*image.notes, *notes]
        return StoredSource(name, image.format, levels, image.channels, notes, files=image.files)


def read_image(path: Path, inner: str = "", *, alone: bool = False) -> TiffImage:
    """Parse the image whose number is `inner`. If `alone`, leave out other files it names."""
    with open_tiff(path, alone=alone) as (tif, ome):
        _check_complete(tif)
        number, (levels, pixels, _), held = _chosen(path, _pyramids_in(tif, ome), inner)
        metadata.check_levels(len(levels))
        series = levels[0]
        keyframe = series.keyframe
        layout = Layout(series)
        own = makers.read_tags(tif, series)
        left_out = _left_out(series, pixels)
        arrays = [
            upright(voxels_of(level, held, left_out), layout.axes, keyframe)
            for level in levels
            if level is series or Layout(level).axes == layout.axes
        ]
        calibration = _calibration_of(tif, keyframe, pixels, own)
        if is_transposed(keyframe):
            calibration = {{"y": "x", "x": "y"}.get(k, k): v for k, v in calibration.items()}
        notes = [*own.notes, *_notes(tif, series, None if alone else pixels)]
        if left_out:
            notes.append(f"{len(left_out):,} of its planes were never stored, and are zeros.")
        image = TiffImage(
            _FORMATS.get(series.kind, "TIFF"),
            arrays,
            layout.axes,
            calibration,
            _channels_of(tif, keyframe, pixels, own),
            layout.guessed,
            notes,
            Files((path,), str(number), linked=functools.partial(files_named_by, path)),
        )
        is_flat = layout.axes == (*layout.guessed[:1], "y", "x")
        if is_flat and makers.is_scanimage(keyframe) and (layout.guessed or not tif.is_shaped):
            pages = arrays[0] if layout.guessed else Picked(arrays[0], [None, 0, 1])
            image = image._replace(arrays=[pages], axes=("z", "y", "x"), guessed=["z"])
            return image._replace(format="ScanImage TIFF", scan=makers.scan_of(tif))
        if own.pages_along and is_flat and layout.guessed:
            return image._replace(axes=(own.pages_along, "y", "x"), guessed=())
        return image if alone else restored(image, tif)


def _chosen(
    path: Path, pyramids: Sequence[_Pyramid], inner: str
) -> tuple[int, _Pyramid, dict[int, int]]:
    every = ((each, held) for each in pyramids for held in Layout(each.levels[0]).images())
    images = list(itertools.islice(every, metadata.MAX_SEARCHED))
    offered = ((i, _detail(*each)) for i, each in enumerate(images) if not each[0].is_extra)
    index = metadata.member_number(path, inner, len(images), offered)
    return index, *images[index]


def _detail(pyramid: _Pyramid, held: dict[int, int]) -> str:
    series = pyramid.levels[0]
    shape = [side for axis, side in enumerate(series.shape) if axis not in held]
    return f"{text_of(series.name)} {metadata.summary(shape, series.dtype)}".strip()


def _left_out(series: Any, pixels: Element | None) -> set[int]:
    """Return the planes that a sparse OME-TIFF does not list. One listed but absent is a fault."""
    if series.kind != "ome" or pixels is None or isinstance(series, LazySeries):
        return set()
    absent = {number for number, page in enumerate(series) if page is None}
    for _, planes in metadata.ome_xml_planes(pixels) if absent else ():
        absent.difference_update(planes)
    return absent


def _notes(tif: Any, series: Any, pixels: Element | None) -> Iterator[str]:
    imagej = tif.imagej_metadata or {}
    folder = Path(tif.filehandle.dirname)
    if series.kind in _BY_PAGES and "images" in imagej and imagej["images"] > len(tif.pages):
        yield f"Its description is of {imagej['images']} planes, but it has {len(tif.pages)}."
    if "cf" in imagej:
        yield "ImageJ shows its values through a calibration function, which is not applied."
    if series.keyframe.photometric in (_PALETTE, _MIN_IS_WHITE) and series.dtype.kind != "b":
        yield "Its values are as stored, without the palette or inversion that it asks for."
    files = () if pixels is None else pixels.iter("UUID")
    named = dict.fromkeys(each.get("FileName") for each in files)
    gone = [name for name in named if len(named) > 1 and name and not (folder / name).is_file()]
    if gone:
        yield f"{len(gone):,} of its files are missing, such as {gone[0]}; their planes will fail."


def _check_complete(tif: Any) -> None:
    """Refuse a file that is cut short, which tifffile takes for one with fewer planes."""
    series = tif.series[0] if tif.series else None
    if series is None or series.kind not in _BY_PAGES or isinstance(series, LazySeries):
        return
    count = len(tif.pages)
    handle = tif.filehandle
    is_one_array = series.dataoffset and series.kind == "shaped" and len(tif.series) == 1
    if is_one_array and len(series) > count:
        # Its planes are found without their pages, and those that are gone fail when read.
        return
    handle.seek(tif.pages.next_page_offset)
    is_broken = any(handle.read(tif.tiff.offsetsize))
    if tif.is_imagej and tif.imagej_metadata.get("images", 1) > count:
        # Its one page comes first, and then all the planes. Or the description is left over.
        page = tif.pages[count - 1]
        end = page.dataoffsets[-1] + page.databytecounts[-1]
        is_broken |= page.offset < end and abs(handle.size - end) > _SLACK_BYTES
    if is_broken:
        raise SourceError(f"it is cut short or corrupt: only {count:,} of its pages can be found")


# Which series are images, which their levels, and which only extras such as thumbnails


class _Pyramid(NamedTuple):
    """An image as tifffile's series, finest first, with its element in the OME-XML."""

    levels: list[Any]
    pixels: Element | None = None
    is_extra: bool = False


def _pyramids_in(tif: Any, ome: Element | None) -> list[_Pyramid]:
    if not (series := [each for each in tif.series if each.size]):
        return []
    first = series[0]
    pyramids = []
    if first.kind in _BY_PAGES and first.keyframe.is_tiled and not first.keyframe.subifds:
        levels = [level for each in series for level in each.levels]
        return _slide(levels, is_plain=first.kind == "shaped" and not tif.is_svs)
    for position, each in enumerate(series):
        is_minor = _EXTRA.fullmatch(each.name) or each.keyframe.is_reduced
        is_extra = each.size < first.size and is_minor
        pixels = _pixels(ome, each, position, len(series))
        # tifffile takes any page of half the size for a level.
        is_guess = each.kind == "generic" and not each.keyframe.subifds
        others = [level for level in each.levels[1:] if is_guess and not level.keyframe.is_reduced]
        levels = [level for level in each.levels if not any(level is other for other in others)]
        pyramids += [_Pyramid(levels, pixels, bool(is_extra)), *(_Pyramid([o]) for o in others)]
    return pyramids


def _slide(series: Sequence[Any], *, is_plain: bool) -> list[_Pyramid]:
    """Return a slide, whose levels are the tiled pages in proportion, and then the rest.

    A plain file from tifffile may hold any arrays, so there a level must say that it is one.
    """
    base, *rest = series
    levels = [base]
    others = {}
    for each in sorted(rest, key=lambda each: -each.size):
        page = each.keyframe
        # A thumbnail is in strips.
        is_minor = not page.is_tiled or _EXTRA_PAGE.search(page.description)
        is_extra = each.size < base.size and is_minor
        if not is_extra and _is_coarser(each, levels[-1]) and (page.is_reduced or not is_plain):
            levels.append(each)
        else:
            others[each] = bool(is_extra)
    is_slide = len(levels) > 1 or not is_plain
    extras = (s.keyframe.is_reduced or (is_extra and is_slide) for s, is_extra in others.items())
    rest = [_Pyramid([s], None, is_extra) for s, is_extra in zip(others, extras, strict=True)]
    return [_Pyramid(levels), *rest]


def _is_coarser(level: Any, finer: Any) -> bool:
    own, other = (dict(zip(each.axes, each.shape, strict=True)) for each in (level, finer))
    rows, columns, all_rows, all_columns = (each.pop(k, 0) for each in (own, other) for k in "YX")
    # Each side may have been rounded by a pixel.
    is_in_proportion = abs(rows * all_columns - columns * all_rows) <= all_rows + all_columns
    is_alike = (level.axes, level.dtype, own) == (finer.axes, finer.dtype, other)
    return bool(is_alike and is_in_proportion and columns < all_columns and rows <= all_rows)


def _pixels(ome: Element | None, series: Any, number: int, count: int) -> Element | None:
    """Find a series in the OME-XML, by name and size if tifffile has left some images out."""
    images = [] if ome is None else ome.findall("Image")
    if len(images) == count:
        return images[number].find("Pixels")
    of_its_width = f"Pixels[@SizeX='{series.keyframe.imagewidth}']"
    alike = [each for each in images if each.find(of_its_width) is not None]
    named = [each for each in alike if each.get("Name") == series.name]
    return next((each.find("Pixels") for each in (*named, *alike)), None)


# Voxel sizes and channels: from OME-XML, then the maker's tags, then the general ones


def _calibration_of(
    tif: Any, keyframe: Any, pixels: Element | None, own: makers.MakerTags
) -> dict[str, Axis]:
    declared = {} if pixels is None else metadata.ome_xml_calibration(pixels)
    if "x" in declared and not tif.is_micromanager:
        return declared
    general = _resolution_calibration(keyframe)
    if tif.is_imagej:
        general = _imagej_calibration(tif, keyframe)
    if tif.is_micromanager:
        # It fills in the OME-XML whether it knows the sizes or not.
        return general | declared | own.calibration
    return general | own.calibration | declared


def _in_micrometres(calibration: Mapping[str, Axis]) -> dict[str, Axis]:
    """Convert cm and inches, for a stack whose z has no unit and so counts in the others'."""
    converted = dict(calibration)
    for letter, (size, offset, unit) in calibration.items():
        if short_unit(unit) in ("cm", "in"):
            offset_um = makers.length(offset, unit, "um").size
            converted[letter] = makers.length(size, unit, "um")._replace(offset=offset_um)
    return converted


def _resolution_calibration(keyframe: Any) -> dict[str, Axis]:
    unit = _RESOLUTION_UNITS.get(keyframe.tags.valueof("ResolutionUnit", 2))
    densities = _densities(keyframe)

    def is_for_print(density: float) -> bool:
        if unit == "inch":
            return density <= max(_USUAL_DOTS_PER_INCH)
        return unit == "cm" and round(density * _CM_PER_INCH) in _USUAL_DOTS_PER_INCH

    if unit is None or 1 in densities.values() or any(map(is_for_print, densities.values())):
        return {}
    return {letter: Axis(1 / each, 0.0, unit) for letter, each in densities.items()}


def _densities(keyframe: Any) -> dict[str, float]:
    """Return the pixels per unit along y and x, where they are known."""
    ratios = {letter: keyframe.tags.valueof(f"{letter.upper()}Resolution") for letter in "yx"}
    return {
        letter: ratio[0] / ratio[1]
        for letter, ratio in ratios.items()
        if isinstance(ratio, tuple) and len(ratio) == 2 and all(ratio)
        if ratio != (_UNKNOWN_DENSITY, 1)
    }


def _imagej_calibration(tif: Any, keyframe: Any) -> dict[str, Axis]:
    imagej = tif.imagej_metadata

    def unit_in(*keys: str) -> str | None:
        text = next((text_of(imagej[key]) for key in keys if key in imagej), "")
        # The description is ASCII, so ImageJ escapes the micro sign.
        text = re.sub(r"\\u([0-9a-fA-F]{4})", lambda match: chr(int(match[1], 16)), text)
        return None if text in ("", "pixel", "pixels") else text

    densities = _densities(keyframe)
    sizes = {letter: 1 / density for letter, density in densities.items()}
    calibration: dict[str, Axis] = {}
    tagged = keyframe.tags.valueof("ResolutionUnit")
    unit = short_unit(unit_in("unit"))
    low, high = _DOUBTFUL_DENSITIES
    if "unit" not in imagej and tagged != _NO_UNIT:
        sizes = {}
        calibration = _resolution_calibration(keyframe)
    elif _RESOLUTION_UNITS.get(tagged) == "cm" and unit not in (None, "cm"):
        # Micro-Manager counts pixels per cm, and means the unit for z alone.
        density = min(densities.values(), default=0)
        if tif.is_micromanager or density >= low:
            sizes = {}
        if tif.is_micromanager or density >= high:
            in_cm = _resolution_calibration(keyframe)
            calibration = {k: makers.length(axis.size, "cm", unit) for k, axis in in_cm.items()}
    # ImageJ leaves out a spacing of 1, but no microscope steps by a centimetre.
    is_one = "slices" in imagej and sizes and unit not in ("cm", "in")
    if "spacing" in imagej or is_one:
        sizes["z"] = number(imagej.get("spacing"), 1.0)
    for letter, size in sizes.items():
        origin = number(imagej.get(f"{letter}origin"), 0.0)
        calibration[letter] = Axis(size, -origin * size + 0.0, unit_in(f"{letter}unit", "unit"))
    if "finterval" in imagej:
        calibration["t"] = Axis(number(imagej["finterval"], 0), 0.0, unit_in("tunit") or "s")
    return calibration


def _channels_of(
    tif: Any, keyframe: Any, pixels: Element | None, own: makers.MakerTags
) -> Sequence[Channel]:
    named = [] if pixels is None else metadata.ome_xml_channels(pixels)
    if not any(map(any, named)) and tif.is_imagej:
        named = _imagej_channels(tif.imagej_metadata)
    if len(own.channels) == len(named):
        named = [
            Channel(mine.name or other.name, mine.color or other.color)
            for mine, other in zip(own.channels, named, strict=True)
        ]
    elif own.channels:
        named = list(own.channels)
    is_colour = keyframe.photometric in _COLOUR_MODELS and keyframe.samplesperpixel <= len(RGB)
    if is_colour and not tif.is_lsm:
        colours = list(RGB[: keyframe.samplesperpixel])
        if len(named) <= 1 or (len(named) == len(colours) and not any(map(any, named))):
            return colours
        if len(named) != len(colours):
            return [
                channel(f"{each.name or i} {c.name}", c.color)
                for i, each in enumerate(named)
                for c in colours
            ]
    return named


def _imagej_channels(imagej: Mapping[str, Any]) -> list[Channel]:
    count = int(imagej.get("channels", 1))
    tables = np.reshape(imagej.get("LUTs", ()), (-1, 3, 256))
    colours = (tables[:, :, -1] / 255).tolist() if len(tables) == count else [None] * count
    # Labels belong to planes, so they name channels only where there is nothing else.
    labels = imagej.get("Labels")
    if not (isinstance(labels, list) and len(labels) == count > 1):
        labels = [None] * count
    return list(map(channel, labels, colours))
