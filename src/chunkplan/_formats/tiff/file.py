"""The images in a TIFF file."""

from __future__ import annotations

import functools
import itertools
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
from chunkplan._formats.tiff.pyramids import BY_PAGES, Pyramid, pyramids_in
from chunkplan._formats.tiff.series import Layout, voxels_of
from chunkplan._formats.voxels import Voxels
from chunkplan._graph.source import Channel, Files, Member

_FORMATS = {"ome": "OME-TIFF", "imagej": "ImageJ TIFF", "svs": "Aperio TIFF", "lsm": "Zeiss LSM"}
_PALETTE, _MIN_IS_WHITE = 3, 0
# Padding that a writer may leave after the last plane.
_SLACK_BYTES = 64
# Past this, ScanImage's own offsets overflow.
_MOST_CLASSIC_BYTES = 2**31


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

    def as_source(self, name: str, notes: Sequence[str] = ()) -> StoredSource:
        finest = described(self.arrays[0], self.axes, self.calibration)
        levels = [Level(each, downsampled(finest, each)) for each in self.arrays]
        notes = [*self.notes, *notes]
        return StoredSource(name, self.format, levels, self.channels, notes, files=self.files)


def files_with(path: Path) -> set[Path]:
    """It and any others that hold one image with it."""
    with _opened(path) as (tif, ome):
        paths = {path}
        if ome is not None and _spans_files(ome):
            paths |= {path.parent / each.get("FileName", path.name) for each in ome.iter("UUID")}
        elif tif.is_mmstack or tif.is_ndtiff:
            pages = (page for each in tif.series for page in each if page is not None)
            paths |= {Path(page.parent.filehandle.path) for page in pages}
        return {each.resolve() for each in paths if each.is_file()}


def _files_named_by(path: Path) -> set[Path]:
    """With the one that holds its OME-XML."""
    with tifffile.TiffFile(path) as tif:
        ome = _ome_xml(tif.ome_metadata) if tif.is_ome else None
    links = () if ome is None else ome.iterfind("BinaryOnly")
    companions = (path.parent / link.get("MetadataFile", "") for link in links)
    return files_with(path) | set(filter(Path.is_file, companions))


def _spans_files(ome: Element) -> bool:
    return len({each.text for each in ome.iter("UUID")}) > 1


def _confuses_files(ome: Element) -> bool:
    """tifffile tells files by their UUID, and would read the same one for all of these."""
    return len(
        {each.get("FileName") for each in ome.iter("UUID")} - {None}
    ) > 1 and not _spans_files(ome)


def read_image(path: Path, inner: str = "", *, alone: bool = False) -> TiffImage:
    """`inner` is an image's number. If `alone`, other files that this one names are left out."""
    with _opened(path, alone=alone) as (tif, ome):
        _check_complete(tif)
        number, (levels, pixels, _), held = _chosen(path, pyramids_in(tif, ome), inner)
        limits.check_levels(len(levels))
        series, layout = levels[0], Layout(levels[0])
        return TiffImage(
            _FORMATS.get(series.kind, "TIFF"),
            [voxels_of(level, held) for level in levels if Layout(level).axes == layout.axes],
            layout.axes,
            calibration_of(tif, series.keyframe, pixels),
            channels_of(tif, series.keyframe, pixels),
            layout.guessed,
            list(_notes(tif, series, None if alone else pixels)),
            Files((path,), str(number), linked=functools.partial(_files_named_by, path)),
        )


def _chosen(
    path: Path, pyramids: Sequence[Pyramid], inner: str
) -> tuple[int, Pyramid, dict[int, int]]:
    every = ((each, held) for each in pyramids for held in Layout(each.levels[0]).images())
    images = list(itertools.islice(every, limits.MOST_SEARCHED))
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
    imagej, folder = tif.imagej_metadata or {}, Path(tif.filehandle.dirname)
    if series.kind in BY_PAGES and imagej.get("images", 1) > len(tif.pages):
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


def first_file_of(companion: Path) -> Path:
    """A TIFF file that an OME-XML companion file names."""
    root = limits.parsed_xml(OnDisk(companion).metadata() or b"", companion)
    for name in filter(None, (each.get("FileName") for each in root.iter("UUID"))):
        if (companion.parent / name).is_file():
            return companion.parent / name
    raise SourceError("none of the TIFF files that it names is there")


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
        if ome is not None and ((alone and _spans_files(ome)) or _confuses_files(ome)):
            options = {"is_ome": False, "is_mmstack": False, "is_imagej": False}
        elif tif.is_shaped and _is_appended(tif.series):
            options["is_shaped"] = False
        elif tif.is_scanimage and not tif.is_bigtiff and tif.filehandle.size < _MOST_CLASSIC_BYTES:
            # tifffile reckons where the pages are, and may lose the last.
            options["is_scanimage"] = False
        elif "omexml" not in options:
            yield tif, ome
            return
    with tifffile.TiffFile(path, **options) as tif:
        yield tif, ome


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


def _check_complete(tif: Any) -> None:
    """tifffile takes a file that is cut short for one with fewer planes."""
    kinds = (*BY_PAGES, "scanimage") if tif.is_bigtiff else BY_PAGES
    if not tif.series or (series := tif.series[0]).kind not in kinds:
        return
    count, handle = len(tif.pages), tif.filehandle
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
