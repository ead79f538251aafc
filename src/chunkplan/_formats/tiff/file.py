"""The images in a TIFF file."""

from __future__ import annotations

import itertools
import math
import re
import struct
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any, NamedTuple
from xml.etree.ElementTree import Element

import tifffile

from chunkplan._errors import SourceError
from chunkplan._formats import limits
from chunkplan._formats.metadata import Axis, described, downsampled, text_of
from chunkplan._formats.place import OnDisk
from chunkplan._formats.stored import Level, StoredSource, only, summary
from chunkplan._formats.tiff.calibration import calibration_of, channels_of
from chunkplan._formats.tiff.series import Layout, voxels_of
from chunkplan._formats.voxels import Voxels
from chunkplan._graph.source import Channel, Member

_FORMATS = {"ome": "OME-TIFF", "imagej": "ImageJ TIFF", "svs": "Aperio TIFF", "lsm": "Zeiss LSM"}
# Kinds for which tifffile goes by the pages alone, with no metadata to say how many there are.
_BY_PAGES = ("generic", "uniform", "shaped", "svs")
_AUXILIARY = re.compile(r"(thumbnail|label|macro|overview|map|probability)( image)?", re.IGNORECASE)
_AUXILIARY_PAGE = re.compile(r"^(thumbnail|label|macro)\b", re.IGNORECASE | re.MULTILINE)


class TiffImage(NamedTuple):
    format: str
    arrays: Sequence[Voxels]
    """One per level."""
    axes: tuple[str, ...]
    calibration: dict[str, Axis]
    channels: Sequence[Channel]

    def as_source(self, name: str, notes: Sequence[str] = ()) -> StoredSource:
        finest = described(self.arrays[0], self.axes, self.calibration)
        levels = [Level(each, downsampled(finest, each)) for each in self.arrays]
        return StoredSource(name, self.format, levels, self.channels, notes)


class _Pyramid(NamedTuple):
    levels: list[Any]
    pixels: Element | None = None
    is_auxiliary: bool = False


def spans_files(path: Path) -> bool:
    """Whether it is one of a set of files that together hold an image."""
    with _opened(path) as (tif, _):
        return any(each.is_multifile or each.keyframe.parent is not tif for each in tif.series)


def read_image(path: Path, inner: str = "", *, alone: bool = False) -> TiffImage:
    """`inner` is an image's number. If `alone`, other files that this one names are left out."""
    with _opened(path, alone=alone) as (tif, ome):
        _check_complete(tif)
        images = list(
            itertools.islice(
                (
                    (each, held)
                    for each in _pyramids(tif, ome)
                    for held in Layout(each.levels[0]).images()
                ),
                limits.MOST_SEARCHED,
            )
        )
        if not inner:
            members = {
                Member(str(i), f"{path}/{i}", _detail(each.levels[0])): each.is_auxiliary
                for i, (each, _) in enumerate(images)
            }
            inner = only(
                [each for each in members if not members[each]] or list(members), path
            ).name
        if not (inner.isdecimal() and int(inner) < len(images)):
            raise SourceError(
                f"there is no image {inner} in {path.name}; they are 0 to {len(images) - 1}"
            )
        (levels, pixels, _), held = images[int(inner)]
        limits.check_levels(len(levels))
        series, axes = levels[0], Layout(levels[0]).axes
        return TiffImage(
            _FORMATS.get(series.kind, "TIFF"),
            [voxels_of(level, held) for level in levels if Layout(level).axes == axes],
            axes,
            calibration_of(tif, series.keyframe, pixels),
            channels_of(tif, series.keyframe, pixels),
        )


def first_file_of(companion: Path) -> Path:
    """A TIFF file that an OME-XML companion file names."""
    root = limits.parsed_xml(OnDisk(companion).metadata() or b"", companion)
    names = (each.get("FileName") for each in root.iter("UUID"))
    if (
        path := next(
            (companion.parent / n for n in names if n and (companion.parent / n).is_file()), None
        )
    ) is None:
        raise SourceError("none of the TIFF files that it names is there")
    return path


@contextmanager
def _opened(path: Path, *, alone: bool = False) -> Iterator[tuple[Any, Element | None]]:
    """With its OME-XML, which may be in a companion file."""
    # Gel scanners' series would have values other than their pages'.
    options: dict[str, Any] = {"is_mdgel": False}
    with tifffile.TiffFile(path, **options) as tif:
        if not tif.pages:
            raise SourceError("it has no pages, or is cut short")
        limits.check_size(len(tif.pages.first.description), "its description")
        ome = _ome_xml(tif.ome_metadata) if tif.is_ome else None
        link = None if ome is None else ome.find("BinaryOnly")
        if link is not None and (text := _companion(path.parent / link.get("MetadataFile", ""))):
            ome, options["omexml"] = _ome_xml(text), text
        if alone and ome is not None and len({each.text for each in ome.iter("UUID")}) > 1:
            options = {"is_ome": False, "is_mmstack": False, "is_imagej": False}
        elif tif.is_shaped and _is_appended(tif.series):
            options["is_shaped"] = False
        elif "omexml" not in options:
            yield tif, ome
            return
    with tifffile.TiffFile(path, **options) as tif:
        yield tif, ome


def _ome_xml(text: str) -> Element | None:
    try:
        return limits.parsed_xml(text, "its OME-XML")
    except SourceError as error:
        # tifffile then goes by the pages.
        if "limit" in str(error):
            raise
        return None


def _companion(path: Path) -> str | None:
    if path.is_file() and path.suffix.lower().startswith((".tif", ".tf", ".btf")):
        with tifffile.TiffFile(path) as tif:
            text: str | None = tif.ome_metadata
            return text
    content = OnDisk(path).metadata()
    return None if content is None else content.decode("utf-8-sig")


def _is_appended(series: Sequence[Any]) -> bool:
    """Planes that were written one at a time are a stack, not as many images."""
    kinds = {(each.shape, each.keyframe.shape, each.dtype, each.name) for each in series}
    return len(series) > len(kinds) == 1 and series[0].shape == series[0].keyframe.shape


def _check_complete(tif: Any) -> None:
    """tifffile takes a file that is cut short for one with fewer planes."""
    if not tif.series or tif.series[0].kind not in _BY_PAGES:
        return
    count, handle = len(tif.pages), tif.filehandle
    handle.seek(tif.pages.next_page_offset)
    link = handle.read(tif.tiff.offsetsize)
    is_broken = (
        len(link) == tif.tiff.offsetsize and struct.unpack(tif.tiff.offsetformat, link)[0] > 0
    )
    series = tif.series[0]
    if (
        series.dataoffset
        and series.kind == "shaped"
        and len(tif.series) == 1
        and len(series) > count
    ):
        # Its planes are found without their pages, and those that are gone fail when read.
        return
    if tif.is_imagej and tif.imagej_metadata.get("images", 1) > count:
        is_broken |= handle.size > (count + 1) * series.keyframe.nbytes
    if is_broken:
        raise SourceError(f"it is cut short or corrupt: only {count:,} of its pages can be found")


def _pyramids(tif: Any, ome: Element | None) -> list[_Pyramid]:
    series = [each for each in tif.series if math.prod(each.shape)]
    if not series:
        return []
    if (
        series[0].kind in _BY_PAGES
        and series[0].keyframe.is_tiled
        and not series[0].keyframe.subifds
    ):
        return _slide(
            [level for each in series for level in each.levels],
            is_plain=series[0].kind == "shaped" and not tif.is_svs,
        )
    return [
        _Pyramid(
            list(each.levels),
            _pixels(ome, each, number, len(series)),
            number > 0
            and (bool(_AUXILIARY.fullmatch(each.name)) or each.keyframe.is_reduced)
            and each.size < series[0].size,
        )
        for number, each in enumerate(series)
    ]


def _slide(series: Sequence[Any], *, is_plain: bool) -> list[_Pyramid]:
    """Its levels are the tiled pages in proportion. A thumbnail is in strips."""
    base, *rest = series
    pyramid, others = [base], []
    for each in sorted(rest, key=lambda each: -each.size):
        page = each.keyframe
        is_extra = each.size < base.size and (
            not page.is_tiled or bool(_AUXILIARY_PAGE.search(page.description))
        )
        if not is_extra and _is_coarser(each, pyramid[-1]) and (page.is_reduced or not is_plain):
            pyramid.append(each)
        else:
            others.append(
                _Pyramid(
                    [each],
                    None,
                    page.is_reduced or (is_extra and (len(pyramid) > 1 or not is_plain)),
                )
            )
    return [_Pyramid(pyramid), *others]


def _is_coarser(level: Any, finer: Any) -> bool:
    if (level.axes, level.dtype) != (finer.axes, finer.dtype):
        return False
    plane = [level.axes.find(code) for code in "YX"]
    if any(
        a != b
        for i, (a, b) in enumerate(zip(level.shape, finer.shape, strict=True))
        if i not in plane
    ):
        return False
    (rows, columns), (all_rows, all_columns) = (
        [each.shape[i] for i in plane] for each in (level, finer)
    )
    # Each side may have been rounded by a pixel.
    is_in_proportion = abs(rows * all_columns - columns * all_rows) <= all_rows + all_columns
    return bool(columns < all_columns and rows <= all_rows and is_in_proportion)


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


def _detail(series: Any) -> str:
    return f"{text_of(series.name)} {summary(series.shape, series.dtype)}".strip()
