"""The images in a TIFF file, with their levels and calibration."""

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
from chunkplan._formats import metadata as ome_xml
from chunkplan._formats.metadata import (
    MAX_SEARCHED,
    RGB,
    Axis,
    channel,
    check_levels,
    described,
    downsampled,
    number,
    only,
    summary,
    text_of,
)
from chunkplan._formats.stored import Level, StoredSource
from chunkplan._formats.tiff.exported import restored
from chunkplan._formats.tiff.makers import Facts, Scan, facts_of, is_scanimage, length, scan_of
from chunkplan._formats.tiff.opening import Run, files_named_by, opened
from chunkplan._formats.tiff.pages import Layout, is_transposed, upright, voxels_of
from chunkplan._formats.voxels import Picked, Voxels
from chunkplan._graph.kernel_op import short_unit
from chunkplan._graph.source import Channel, Files, Member
from chunkplan._grid.info import Kind

# --- Voxel sizes and channels: from OME-XML, then the maker's tags, then the general ones.

_RESOLUTION_UNITS = {2: "inch", 3: "cm", 4: "mm", 5: "um"}
_NO_UNIT = 1
_CM_PER_INCH = 2.54
# What software writes for screens and printers when it knows nothing.
_USUAL_DOTS_PER_INCH = (72, 96, 100, 120, 144, 150, 180, 200, 240, 300, 400, 600, 1200)
# Micro-Manager's mark of a pixel size that is unknown.
_UNKNOWN_DENSITY = 0xFFFFFFFF
# Where ImageJ's unit is not the tag's cm, only one is plausible outside this range of densities.
_DOUBTFUL_DENSITIES = (100, 1000)
_COLOUR_MODELS = (2, 6)
"""RGB, and YCbCr, which is decoded to it."""


def calibration_of(tif: Any, keyframe: Any, pixels: Element | None, own: Facts) -> dict[str, Axis]:
    """`pixels` is the series' element in the OME-XML."""
    declared = {} if pixels is None else ome_xml.ome_xml_calibration_of(pixels)
    if tif.is_micromanager:
        # It fills in the OME-XML whether it knows the sizes or not.
        return _general(tif, keyframe) | declared | own.calibration
    if "x" in declared:
        return declared
    return _general(tif, keyframe) | own.calibration | declared


def in_micrometres(calibration: Mapping[str, Axis]) -> dict[str, Axis]:
    """For a stack whose z has no unit, and so counts in that of the other axes."""
    return {
        letter: length(axis.size, axis.unit, "um")._replace(
            offset=length(axis.offset, axis.unit, "um").size
        )
        if short_unit(axis.unit) in ("cm", "in")
        else axis
        for letter, axis in calibration.items()
    }


def _general(tif: Any, keyframe: Any) -> dict[str, Axis]:
    return _of_imagej(tif, keyframe) if tif.is_imagej else _of_tags(keyframe)


def _of_tags(keyframe: Any) -> dict[str, Axis]:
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
    """Pixels per unit."""
    ratios = {letter: keyframe.tags.valueof(f"{letter.upper()}Resolution") for letter in "yx"}
    return {
        letter: ratio[0] / ratio[1]
        for letter, ratio in ratios.items()
        if isinstance(ratio, tuple) and len(ratio) == 2 and all(ratio)
        if ratio != (_UNKNOWN_DENSITY, 1)
    }


def _of_imagej(tif: Any, keyframe: Any) -> dict[str, Axis]:
    metadata = tif.imagej_metadata

    def unit_in(*keys: str) -> str | None:
        text = next((text_of(metadata[key]) for key in keys if key in metadata), "")
        # The description is ASCII, so ImageJ escapes the micro sign.
        text = re.sub(r"\\u([0-9a-fA-F]{4})", lambda match: chr(int(match[1], 16)), text)
        return None if text in ("", "pixel", "pixels") else text

    densities = _densities(keyframe)
    sizes = {letter: 1 / density for letter, density in densities.items()}
    calibration: dict[str, Axis] = {}
    tagged = keyframe.tags.valueof("ResolutionUnit")
    unit = short_unit(unit_in("unit"))
    low, high = _DOUBTFUL_DENSITIES
    if "unit" not in metadata and tagged != _NO_UNIT:
        sizes = {}
        calibration = _of_tags(keyframe)
    elif _RESOLUTION_UNITS.get(tagged) == "cm" and unit not in (None, "cm"):
        # Micro-Manager counts pixels per cm, and means the unit for z alone.
        density = min(densities.values(), default=0)
        if tif.is_micromanager or density >= low:
            sizes = {}
        if tif.is_micromanager or density >= high:
            calibration = {
                k: length(axis.size, "cm", unit) for k, axis in _of_tags(keyframe).items()
            }
    # ImageJ leaves out a spacing of 1, but no microscope steps by a centimetre.
    is_one = "slices" in metadata and sizes and unit not in ("cm", "in")
    if "spacing" in metadata or is_one:
        sizes["z"] = number(metadata.get("spacing"), 1.0)
    for letter, size in sizes.items():
        origin = number(metadata.get(f"{letter}origin"), 0.0)
        calibration[letter] = Axis(size, -origin * size + 0.0, unit_in(f"{letter}unit", "unit"))
    if "finterval" in metadata:
        calibration["t"] = Axis(number(metadata["finterval"], 0), 0.0, unit_in("tunit") or "s")
    return calibration


def channels_of(tif: Any, keyframe: Any, pixels: Element | None, own: Facts) -> Sequence[Channel]:
    named = [] if pixels is None else ome_xml.channels_of(pixels)
    if not any(map(any, named)) and tif.is_imagej:
        named = _imagej_channels(tif.imagej_metadata)
    if len(own.channels) == len(named):
        named = [
            Channel(mine.name or other.name, mine.color or other.color)
            for mine, other in zip(own.channels, named, strict=True)
        ]
    elif own.channels:
        named = list(own.channels)
    if (
        keyframe.photometric in _COLOUR_MODELS
        and keyframe.samplesperpixel <= len(RGB)
        and not tif.is_lsm
    ):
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


def _imagej_channels(metadata: Mapping[str, Any]) -> list[Channel]:
    count = int(metadata.get("channels", 1))
    tables = np.reshape(metadata.get("LUTs", ()), (-1, 3, 256))
    colours = (tables[:, :, -1] / 255).tolist() if len(tables) == count else [None] * count
    # Labels belong to planes, so they name channels only where there is nothing else.
    labels = metadata.get("Labels")
    if not (isinstance(labels, list) and len(labels) == count > 1):
        labels = [None] * count
    return list(map(channel, labels, colours))


# --- Which of a TIFF file's series are images, which their levels, and which only extras.

BY_PAGES = ("generic", "uniform", "shaped", "svs")
"""Kinds for which tifffile goes by the pages alone, with no metadata to say how many there are."""
_EXTRA = re.compile(r"(thumbnail|label|macro|overview|map|probability)( image)?", re.IGNORECASE)
_EXTRA_PAGE = re.compile(r"^(thumbnail|label|macro)\b", re.IGNORECASE | re.MULTILINE)


class Pyramid(NamedTuple):
    levels: list[Any]
    pixels: Element | None = None
    is_extra: bool = False


def pyramids_in(tif: Any, ome: Element | None) -> list[Pyramid]:
    if not (series := [each for each in tif.series if each.size]):
        return []
    first = series[0]
    pyramids = []
    if first.kind in BY_PAGES and first.keyframe.is_tiled and not first.keyframe.subifds:
        levels = [level for each in series for level in each.levels]
        return _slide(levels, is_plain=first.kind == "shaped" and not tif.is_svs)
    for position, each in enumerate(series):
        is_extra = each.size < first.size and (
            _EXTRA.fullmatch(each.name) or each.keyframe.is_reduced
        )
        pixels = _pixels(ome, each, position, len(series))
        # tifffile takes any page of half the size for a level.
        is_guess = each.kind == "generic" and not each.keyframe.subifds
        others = [level for level in each.levels[1:] if is_guess and not level.keyframe.is_reduced]
        levels = [level for level in each.levels if not any(level is other for other in others)]
        pyramids += [Pyramid(levels, pixels, bool(is_extra)), *(Pyramid([o]) for o in others)]
    return pyramids


def _slide(series: Sequence[Any], *, is_plain: bool) -> list[Pyramid]:
    """Its levels are the tiled pages in proportion. A thumbnail is in strips.

    A plain file from tifffile may hold any arrays, so there a level must say that it is one.
    """
    base, *rest = series
    levels = [base]
    others = {}
    for each in sorted(rest, key=lambda each: -each.size):
        page = each.keyframe
        is_extra = each.size < base.size and (
            not page.is_tiled or _EXTRA_PAGE.search(page.description)
        )
        if not is_extra and _is_coarser(each, levels[-1]) and (page.is_reduced or not is_plain):
            levels.append(each)
        else:
            others[each] = bool(is_extra)
    is_slide = len(levels) > 1 or not is_plain
    return [
        Pyramid(levels),
        *(
            Pyramid([s], None, s.keyframe.is_reduced or (extra and is_slide))
            for s, extra in others.items()
        ),
    ]


def _is_coarser(level: Any, finer: Any) -> bool:
    own, other = (dict(zip(each.axes, each.shape, strict=True)) for each in (level, finer))
    rows, columns, all_rows, all_columns = (each.pop(k, 0) for each in (own, other) for k in "YX")
    # Each side may have been rounded by a pixel.
    is_in_proportion = abs(rows * all_columns - columns * all_rows) <= all_rows + all_columns
    is_alike = (level.axes, level.dtype, own) == (finer.axes, finer.dtype, other)
    return bool(is_alike and is_in_proportion and columns < all_columns and rows <= all_rows)


def _pixels(ome: Element | None, series: Any, number: int, count: int) -> Element | None:
    """tifffile leaves out images that it cannot read, so they are then matched by name and size."""
    images = [] if ome is None else ome.findall("Image")
    if len(images) == count:
        return images[number].find("Pixels")
    alike = [
        each
        for each in images
        if each.find(f"Pixels[@SizeX='{series.keyframe.imagewidth}']") is not None
    ]
    named = [each for each in alike if each.get("Name") == series.name]
    return next((each.find("Pixels") for each in (*named, *alike)), None)


# --- The images in a TIFF file.

_FORMATS = {"ome": "OME-TIFF", "imagej": "ImageJ TIFF", "svs": "Aperio TIFF", "lsm": "Zeiss LSM"}
_PALETTE = 3
_MIN_IS_WHITE = 0
# Padding that a writer may leave after the last plane.
_SLACK_BYTES = 64


class TiffImage(NamedTuple):
    format: str
    arrays: Sequence[Voxels]
    """One per level."""
    axes: tuple[str, ...]
    calibration: dict[str, Axis]
    channels: Sequence[Channel]
    guessed: Sequence[str]
    """Those of its axes that the file does not name."""
    notes: Sequence[str]
    files: Files
    kind: Kind | None = None
    scan: Scan | None = None
    """How its pages are yet to be unfolded."""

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
            calibration = in_micrometres(calibration)
        finest = described(image.arrays[0], image.axes, calibration)
        finest = replace(finest, kind=image.kind or finest.kind)
        levels = [Level(each, downsampled(finest, each)) for each in image.arrays]
        notes = [*image.notes, *notes]
        return StoredSource(name, image.format, levels, image.channels, notes, files=image.files)


def read_image(path: Path, inner: str = "", *, alone: bool = False) -> TiffImage:
    """`inner` is an image's number. If `alone`, other files that this one names are left out."""
    with opened(path, alone=alone) as (tif, ome):
        _check_complete(tif)
        number, (levels, pixels, _), held = _chosen(path, pyramids_in(tif, ome), inner)
        check_levels(len(levels))
        series = levels[0]
        keyframe = series.keyframe
        layout = Layout(series)
        own = facts_of(tif, series)
        left_out = _left_out(series, pixels)
        arrays = [
            upright(voxels_of(level, held, left_out), layout.axes, keyframe)
            for level in levels
            if level is series or Layout(level).axes == layout.axes
        ]
        calibration = calibration_of(tif, keyframe, pixels, own)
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
            channels_of(tif, keyframe, pixels, own),
            layout.guessed,
            notes,
            Files((path,), str(number), linked=functools.partial(files_named_by, path)),
        )
        is_flat = layout.axes == (*layout.guessed[:1], "y", "x")
        if is_flat and is_scanimage(keyframe) and (layout.guessed or not tif.is_shaped):
            pages = arrays[0] if layout.guessed else Picked(arrays[0], [None, 0, 1])
            return image._replace(
                format="ScanImage TIFF",
                arrays=[pages],
                axes=("z", "y", "x"),
                guessed=["z"],
                scan=scan_of(tif),
            )
        if own.pages_along and is_flat and layout.guessed:
            return image._replace(axes=(own.pages_along, "y", "x"), guessed=())
        return image if alone else restored(image, tif)


def _left_out(series: Any, pixels: Element | None) -> set[int]:
    """The planes of a sparse OME-TIFF. One that it lists but lacks is a fault instead."""
    if series.kind != "ome" or pixels is None or isinstance(series, Run):
        return set()
    absent = {number for number, page in enumerate(series) if page is None}
    for _, planes in ome_xml.stored_planes(pixels) if absent else ():
        absent.difference_update(planes)
    return absent


def _chosen(
    path: Path, pyramids: Sequence[Pyramid], inner: str
) -> tuple[int, Pyramid, dict[int, int]]:
    every = ((each, held) for each in pyramids for held in Layout(each.levels[0]).images())
    images = list(itertools.islice(every, MAX_SEARCHED))
    if not inner:
        numbers = [i for i, (each, _) in enumerate(images) if not each.is_extra]
        members = [Member(str(i), f"{path}/{i}", _detail(*images[i])) for i in numbers]
        inner = only(members, path).name
    if not (inner.isdecimal() and int(inner) < len(images)):
        raise SourceError(
            f"there is no image {inner} in {path.name}; they are 0 to {len(images) - 1}"
        )
    return int(inner), *images[int(inner)]


def _notes(tif: Any, series: Any, pixels: Element | None) -> Iterator[str]:
    imagej = tif.imagej_metadata or {}
    folder = Path(tif.filehandle.dirname)
    if series.kind in BY_PAGES and "images" in imagej and imagej["images"] > len(tif.pages):
        yield f"Its description is of {imagej['images']} planes, but it has {len(tif.pages)}."
    if "cf" in imagej:
        yield "ImageJ shows its values through a calibration function, which is not applied."
    if series.keyframe.photometric in (_PALETTE, _MIN_IS_WHITE) and series.dtype.kind != "b":
        yield "Its values are as stored, without the palette or inversion that it asks for."
    named = dict.fromkeys(
        () if pixels is None else (each.get("FileName") for each in pixels.iter("UUID"))
    )
    if len(named) > 1 and (
        gone := [name for name in named if name and not (folder / name).is_file()]
    ):
        yield f"{len(gone):,} of its files are missing, such as {gone[0]}; their planes will fail."


def _check_complete(tif: Any) -> None:
    """tifffile takes a file that is cut short for one with fewer planes."""
    if not tif.series or (series := tif.series[0]).kind not in BY_PAGES or isinstance(series, Run):
        return
    count = len(tif.pages)
    handle = tif.filehandle
    if (
        series.dataoffset
        and series.kind == "shaped"
        and len(tif.series) == 1
        and len(series) > count
    ):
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


def _detail(pyramid: Pyramid, held: dict[int, int]) -> str:
    series = pyramid.levels[0]
    shape = [side for axis, side in enumerate(series.shape) if axis not in held]
    return f"{text_of(series.name)} {summary(shape, series.dtype)}".strip()
