"""The images in a TIFF file."""

from __future__ import annotations

import functools
import itertools
from collections.abc import Iterator, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any, NamedTuple
from xml.etree.ElementTree import Element

from chunkplan._errors import SourceError
from chunkplan._formats import limits, ome_xml
from chunkplan._formats.assembled import Picked
from chunkplan._formats.members import only, summary
from chunkplan._formats.metadata import Axis, described, downsampled, text_of
from chunkplan._formats.stored import Level, StoredSource
from chunkplan._formats.tiff import exported
from chunkplan._formats.tiff.appearance import is_transposed, upright
from chunkplan._formats.tiff.calibration import calibration_of, channels_of, in_micrometres
from chunkplan._formats.tiff.makers import facts_of
from chunkplan._formats.tiff.opening import files_named_by, opened
from chunkplan._formats.tiff.pyramids import BY_PAGES, Pyramid, pyramids_in
from chunkplan._formats.tiff.runs import Run
from chunkplan._formats.tiff.scanimage import Scan, is_scanimage, scan_of
from chunkplan._formats.tiff.series import Layout, voxels_of
from chunkplan._formats.voxels import Voxels
from chunkplan._graph.source import Channel, Files, Member
from chunkplan._grid.info import Kind

_FORMATS = {"ome": "OME-TIFF", "imagej": "ImageJ TIFF", "svs": "Aperio TIFF", "lsm": "Zeiss LSM"}
_PALETTE, _MIN_IS_WHITE = 3, 0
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
        limits.check_levels(len(levels))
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
        return image if alone else exported.restored(image, tif)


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
