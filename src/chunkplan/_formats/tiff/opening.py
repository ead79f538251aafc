"""Open a TIFF file as its writer meant it, without parsing every page of a long one."""

from __future__ import annotations

import bisect
import functools
import json
import math
import struct
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any
from xml.etree.ElementTree import Element

import tifffile

from chunkplan._errors import ChunkError, SourceError, describe
from chunkplan._formats import metadata
from chunkplan._formats.place import OnDisk
from chunkplan._grid import Shape

# Past this, ScanImage's own offsets overflow.
_MAX_CLASSIC_BYTES = 2**31
_DESCRIPTION_TAG = 270
_MIN_PAGES = 16
_MIN_EVEN_STEPS = 12
_MAX_TAGS = 4096
_MAX_PAGES_CACHED = 256
# tifffile orders these makers' pages by rules of their own.
_OWN_ORDER = "lsm micromanager imagej fluoview stk sis svs scn qpi ndpi bif avs eer philips nih"


@contextmanager
def open_tiff(path: Path, *, alone: bool = False) -> Iterator[tuple[Any, Element | None]]:
    """Yield the `TiffFile` and its OME-XML, which may be in a companion file.

    If `alone`, other files that the OME-XML names are left out.
    """
    try:
        with _open_tiff(path, alone) as found:
            yield found
    except (struct.error, tifffile.TiffFileError) as error:
        raise SourceError(f"it is cut short or corrupt: {error}") from error


@contextmanager
def _open_tiff(path: Path, alone: bool) -> Iterator[tuple[Any, Element | None]]:
    # Gel scanners' series would have values other than their pages'.
    options: dict[str, Any] = {"is_mdgel": False, "is_scanimage": False}
    with tifffile.TiffFile(path, **options) as tif:
        if not tif.pages:
            raise SourceError("it has no pages, or is cut short")
        _check_description(tif)
        metadata.check_size(len(tif.pages.first.description), "its description")
        ome = _ome_xml(tif.ome_metadata) if tif.is_ome else None
        link = None if ome is None else ome.find("BinaryOnly")
        if link is not None and (text := _companion(path.parent / link.get("MetadataFile", ""))):
            ome = _ome_xml(text)
            options["omexml"] = text
        if tif.is_metaseries:
            # It has one of STK's tags, by which tifffile would find only its first page.
            tif.is_stk = False
        is_huge = not tif.is_bigtiff and tif.filehandle.size >= _MAX_CLASSIC_BYTES
        if ome is not None and ((alone and _spans_files(ome)) or _confuses_files(ome)):
            options = {"is_ome": False, "is_mmstack": False, "is_imagej": False}
        elif is_huge and tif.pages.first.is_scanimage:
            # tifffile reckons where the pages are.
            options["is_scanimage"] = True
        elif "omexml" not in options and (series := _lazy_series(tif, ome)) is not None:
            tif.series = [series]
            yield tif, ome
            return
        elif tif.is_shaped and _is_appended(tif.series):
            options["is_shaped"] = False
        elif "omexml" not in options:
            yield tif, ome
            return
    with tifffile.TiffFile(path, **options) as tif:
        yield tif, ome


def _check_description(tif: Any) -> None:
    """Refuse a file whose OME-XML is cut, as tifffile would go on without its axes and sizes."""
    handle = tif.filehandle
    tiff = tif.tiff
    handle.seek(tif.pages.first.offset)
    (count,) = struct.unpack(tiff.tagnoformat, handle.read(tiff.tagnosize))
    tags = struct.iter_unpack(tiff.tagheaderformat, handle.read(count * tiff.tagsize))
    for code, _, size, value in tags:
        (offset,) = struct.unpack(tiff.offsetformat, value)
        if code == _DESCRIPTION_TAG and size > len(value) and offset + size > handle.size:
            raise SourceError("it is cut short: the file ends before its description does")


def _ome_xml(text: str) -> Element | None:
    try:
        return metadata.parse_xml(text, "its OME-XML")
    except metadata.Malformed:
        # tifffile then goes by the pages.
        return None


def _companion(path: Path) -> str | None:
    if path.is_file() and path.suffix.lower().startswith((".tif", ".tf", ".btf")):
        with tifffile.TiffFile(path) as tif:
            text: str | None = tif.ome_metadata
            return text
    content = OnDisk(path).metadata()
    return None if content is None else content.decode("utf-8-sig")


def _spans_files(ome: Element) -> bool:
    return len({each.text for each in ome.iter("UUID")}) > 1


def _confuses_files(ome: Element) -> bool:
    """Say whether several files share a UUID, by which tifffile would take them for one."""
    names = {each.get("FileName") for each in ome.iter("UUID")} - {None}
    return len(names) > 1 and not _spans_files(ome)


def _is_appended(series: Sequence[Any]) -> bool:
    """Say whether the series are planes written one at a time, and so a stack."""
    kinds = {(each.shape, each.keyframe.shape, each.dtype, each.name) for each in series}
    return len(series) > len(kinds) == 1 and series[0].shape == series[0].keyframe.shape


def files_with(path: Path) -> set[Path]:
    """Return a file and any others that hold one image with it."""
    with open_tiff(path) as (tif, ome):
        paths = {path}
        if ome is not None and _spans_files(ome):
            paths |= {path.parent / each.get("FileName", path.name) for each in ome.iter("UUID")}
        elif tif.is_mmstack or tif.is_ndtiff:
            pages = (page for each in tif.series for page in each if page is not None)
            paths |= {Path(page.parent.filehandle.path) for page in pages}
        return {each.resolve() for each in paths if each.is_file()}


def files_named_by(path: Path) -> set[Path]:
    """Return the files that `files_with` does, and the one that holds their OME-XML."""
    with tifffile.TiffFile(path) as tif:
        ome = _ome_xml(tif.ome_metadata) if tif.is_ome else None
    links = () if ome is None else ome.iterfind("BinaryOnly")
    companions = (path.parent / link.get("MetadataFile", "") for link in links)
    return files_with(path) | set(filter(Path.is_file, companions))


def first_file_of(companion: Path) -> Path:
    """Return a TIFF file that an OME-XML companion file names."""
    root = metadata.parse_xml(OnDisk(companion).metadata() or b"", companion)
    for name in filter(None, (each.get("FileName") for each in root.iter("UUID"))):
        if (companion.parent / name).is_file():
            return companion.parent / name
    raise SourceError("none of the TIFF files that it names is there")


class LazySeries(tifffile.TiffPageSeries):  # type: ignore[misc]
    """A series whose pages are parsed when they are first read."""

    def __init__(
        self, keyframe: Any, offsets: list[int], shape: Shape, axes: str, kind: str, level: int = 0
    ) -> None:
        super().__init__([keyframe], shape, axes=axes, kind=kind, squeeze=kind != "shaped")
        self._offsets = offsets
        """The offsets of the pages that have been found so far."""
        self._level = level
        self.page_at = functools.lru_cache(_MAX_PAGES_CACHED)(self._page_at)
        self.dataoffset = None
        if keyframe.is_final and not level:
            start = keyframe.dataoffsets[0]
            last = self.page_at(len(offsets) - 1)
            if last.dataoffsets[0] == start + (len(offsets) - 1) * keyframe.nbytes:
                self.dataoffset = start

    def _page_at(self, number: int) -> Any:
        tif = self.keyframe.parent
        handle = tif.filehandle
        with handle.lock:
            was_closed = handle.closed
            handle.open()
            try:
                offset = self._offset_of(number)
                if self._level:
                    offset = tifffile.TiffFrame(tif, number, offset=offset).subifds[self._level - 1]
                return tifffile.TiffFrame(tif, number, offset=offset, keyframe=self.keyframe)
            except Exception as error:  # tifffile has errors of many types.
                what = f"page {number} of {handle.path}"
                raise ChunkError(f"{what} is corrupt: {describe(error)}") from error
            finally:
                if was_closed:
                    handle.close()

    def _offset_of(self, number: int) -> int:
        tif = self.keyframe.parent
        offsets = self._offsets
        if number + 1 < len(offsets) and _next_offset(tif, offsets[number]) != offsets[number + 1]:
            # It was skipped, and the pages are not evenly spaced after all.
            del offsets[1:]
        while len(offsets) <= number:
            following = _next_offset(tif, offsets[-1])
            if not following or _next_offset(tif, following) is None:
                raise ChunkError(f"the file is cut short after {len(offsets):,} pages")
            offsets.append(following)
        return offsets[number]


def _lazy_series(tif: Any, ome: Element | None) -> LazySeries | None:
    """Return a lazy series if the file is one image with many pages in order, or else None."""
    first = tif.pages.first
    if not first.size or any(getattr(tif, f"is_{maker}") for maker in _OWN_ORDER.split()):
        return None
    is_even = first.compression == tifffile.COMPRESSION.NONE
    if tif.is_ome and not tif.is_shaped:
        kind = "ome"
        if ome is None or (layout := _layout_by_ome(first, ome)) is None:
            return None
        count = math.prod(layout[0]) // first.size
        # It says how many pages it has, so those that take long to find can wait.
        offsets = _offsets(tif, may_skip=True) if is_even else [first.offset]
        if count < _MIN_PAGES or (is_even and len(offsets) != count):
            return None
    else:
        kind = "shaped"
        offsets = _offsets(tif, may_skip=is_even)
        if len(offsets) < _MIN_PAGES or first.subifds or tif.is_ome:
            return None
        if (layout := _layout_by_description(first, len(offsets))) is None:
            if not _are_alike(tif, offsets):
                return None
            kind = "uniform"
            layout = (len(offsets), *first.shape), f"I{first.axes}"
    # A lock that does nothing is the default.
    tif.filehandle.set_lock(True)
    shape, axes = layout
    series = LazySeries(first, offsets, shape, axes, kind)
    for level, offset in enumerate(first.subifds or (), 1):
        page = _page(tif, offset)
        smaller = (*shape[: -len(first.shape)], *page.shape)
        series.levels.append(LazySeries(page, offsets, smaller, axes, kind, level))
    return series


def _offsets(tif: Any, *, may_skip: bool) -> list[int]:
    """Return the offset of every page, or none if the list is broken.

    If it `may_skip`, bisection finds the last of pages that are evenly spaced.
    """
    offsets = [tif.pages.first.offset]
    step = 0
    even_steps = 0
    while following := _next_offset(tif, offsets[-1]):
        # A list that goes back may go in circles, which tifffile looks out for.
        if following <= offsets[-1] and len(offsets) > 1:
            return []
        even_steps = even_steps + 1 if following - offsets[-1] == step else 0
        step = following - offsets[-1]
        offsets.append(following)
        if may_skip and even_steps >= _MIN_EVEN_STEPS:
            offsets += _evenly_after(tif, following, step)
    return [] if following is None else offsets


def _evenly_after(tif: Any, offset: int, step: int) -> range:
    places = range(offset, tif.filehandle.size, step)
    end = bisect.bisect_left(places, True, key=lambda each: _next_offset(tif, each) != each + step)
    return places[1 : end + 1]


def _next_offset(tif: Any, offset: int) -> int | None:
    """Return the next page's offset: 0 after the last page, and None if no page is here."""
    handle = tif.filehandle
    tiff = tif.tiff
    try:
        handle.seek(offset)
        (count,) = struct.unpack(tiff.tagnoformat, handle.read(tiff.tagnosize))
        if not 0 < count <= _MAX_TAGS:
            return None
        handle.seek(offset + tiff.tagnosize + count * tiff.tagsize)
        return int(struct.unpack(tiff.offsetformat, handle.read(tiff.offsetsize))[0])
    except (struct.error, OSError, OverflowError, ValueError):
        return None


def _page(tif: Any, offset: int) -> Any:
    tif.filehandle.seek(offset)
    return tifffile.TiffPage(tif, 1)


def _are_alike(tif: Any, offsets: Sequence[int]) -> bool:
    """Say whether the pages are alike, by the ones that tifffile samples."""
    first = tif.pages.first
    pages = (_page(tif, offsets[number]) for number in (1, 7, -1))
    return all(
        (page.hash, page.shaped_description) == (first.hash, first.shaped_description)
        for page in pages
    )


def _layout_by_description(first: Any, count: int) -> tuple[Shape, str] | None:
    try:
        content = json.loads(first.shaped_description)
        shape = tuple(content["shape"])
    except (ValueError, KeyError, TypeError):
        return None
    depth = len(shape) - len(first.shape)
    axes = content.get("axes", "Q" * depth + first.axes)
    fits = shape[depth:] == first.shape and math.prod(shape[:depth]) == count
    return (shape, axes) if fits and len(axes) == len(shape) else None


def _layout_by_ome(first: Any, ome: Element) -> tuple[Shape, str] | None:
    images = ome.findall("Image/Pixels")
    files = {each.text for each in ome.iter("UUID")} | {ome.get("UUID")}
    if len(images) != 1 or len(files - {None}) > 1 or ome.find(".//Modulo") is not None:
        return None
    pixels = images[0]
    if [pixels.get(f"Size{k}") for k in "XY"] != [f"{first.imagewidth}", f"{first.imagelength}"]:
        return None
    sizes = metadata.ome_xml_plane_counts(pixels)
    reached = 0
    for page, planes in metadata.ome_xml_planes(pixels):
        if not page == planes.start == reached:
            return None
        reached = planes.stop
    if reached != math.prod(sizes.values()):
        return None
    return (*sizes.values(), *first.shape), "".join(sizes) + first.axes
