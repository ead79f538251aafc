"""Open a TIFF file as its writer meant it, and find the other files of its image."""

from __future__ import annotations

import struct
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any
from xml.etree.ElementTree import Element

import tifffile

from chunkplan._errors import SourceError
from chunkplan._formats import limits
from chunkplan._formats.place import OnDisk
from chunkplan._formats.tiff.runs import run_in

# Past this, ScanImage's own offsets overflow.
_MAX_CLASSIC_BYTES = 2**31
_DESCRIPTION_TAG = 270


@contextmanager
def opened(path: Path, *, alone: bool = False) -> Iterator[tuple[Any, Element | None]]:
    """With its OME-XML, which may be in a companion file."""
    try:
        with _opened(path, alone) as found:
            yield found
    except (struct.error, tifffile.TiffFileError) as error:
        raise SourceError(f"it is cut short or corrupt: {error}") from error


@contextmanager
def _opened(path: Path, alone: bool) -> Iterator[tuple[Any, Element | None]]:
    # Gel scanners' series would have values other than their pages'.
    options: dict[str, Any] = {"is_mdgel": False, "is_scanimage": False}
    with tifffile.TiffFile(path, **options) as tif:
        if not tif.pages:
            raise SourceError("it has no pages, or is cut short")
        _check_description(tif)
        limits.check_size(len(tif.pages.first.description), "its description")
        ome = _ome_xml(tif.ome_metadata) if tif.is_ome else None
        link = None if ome is None else ome.find("BinaryOnly")
        if link is not None and (text := _companion(path.parent / link.get("MetadataFile", ""))):
            ome, options["omexml"] = _ome_xml(text), text
        if tif.is_metaseries:
            # It has one of STK's tags, by which tifffile would find only its first page.
            tif.is_stk = False
        is_huge = not tif.is_bigtiff and tif.filehandle.size >= _MAX_CLASSIC_BYTES
        if ome is not None and ((alone and _spans_files(ome)) or _confuses_files(ome)):
            options = {"is_ome": False, "is_mmstack": False, "is_imagej": False}
        elif is_huge and tif.pages.first.is_scanimage:
            # tifffile reckons where the pages are.
            options["is_scanimage"] = True
        elif "omexml" not in options and (run := run_in(tif, ome)) is not None:
            tif.series = [run]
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
    """OME-XML often comes last. If it is cut, tifffile goes on without its axes and sizes."""
    handle = tif.filehandle
    tiff = tif.tiff
    handle.seek(tif.pages.first.offset)
    (count,) = struct.unpack(tiff.tagnoformat, handle.read(tiff.tagnosize))
    tags = struct.iter_unpack(tiff.tagheaderformat, handle.read(count * tiff.tagsize))
    for code, _, size, value in tags:
        (offset,) = struct.unpack(tiff.offsetformat, value)
        if code == _DESCRIPTION_TAG and size > len(value) and offset + size > handle.size:
            raise SourceError("it is cut short: the file ends before its description does")


def files_with(path: Path) -> set[Path]:
    """It and any others that hold one image with it."""
    with opened(path) as (tif, ome):
        paths = {path}
        if ome is not None and _spans_files(ome):
            paths |= {path.parent / each.get("FileName", path.name) for each in ome.iter("UUID")}
        elif tif.is_mmstack or tif.is_ndtiff:
            pages = (page for each in tif.series for page in each if page is not None)
            paths |= {Path(page.parent.filehandle.path) for page in pages}
        return {each.resolve() for each in paths if each.is_file()}


def files_named_by(path: Path) -> set[Path]:
    """With the one that holds its OME-XML."""
    with tifffile.TiffFile(path) as tif:
        ome = _ome_xml(tif.ome_metadata) if tif.is_ome else None
    links = () if ome is None else ome.iterfind("BinaryOnly")
    companions = (path.parent / link.get("MetadataFile", "") for link in links)
    return files_with(path) | set(filter(Path.is_file, companions))


def first_file_of(companion: Path) -> Path:
    """A TIFF file that an OME-XML companion file names."""
    root = limits.parsed_xml(OnDisk(companion).metadata() or b"", companion)
    for name in filter(None, (each.get("FileName") for each in root.iter("UUID"))):
        if (companion.parent / name).is_file():
            return companion.parent / name
    raise SourceError("none of the TIFF files that it names is there")


def _spans_files(ome: Element) -> bool:
    return len({each.text for each in ome.iter("UUID")}) > 1


def _confuses_files(ome: Element) -> bool:
    """tifffile tells files by their UUID, and would read the same one for all of these."""
    return len(
        {each.get("FileName") for each in ome.iter("UUID")} - {None}
    ) > 1 and not _spans_files(ome)


def _ome_xml(text: str) -> Element | None:
    try:
        return limits.parsed_xml(text, "its OME-XML")
    except limits.Malformed:
        # tifffile then goes by the pages.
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
