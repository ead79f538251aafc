"""Open a long run of like pages without reading each, as tifffile would."""

from __future__ import annotations

import bisect
import functools
import json
import math
import struct
from collections.abc import Sequence
from typing import Any
from xml.etree.ElementTree import Element

import tifffile

from chunkplan._errors import ChunkError, describe
from chunkplan._formats import ome_xml
from chunkplan._grid import Shape

_MIN_PAGES = 16
_MIN_EVEN_STEPS = 12
_MAX_TAGS = 4096
_PAGES_KEPT = 256
# tifffile orders these makers' pages by rules of their own.
_OWN_ORDER = "lsm micromanager imagej fluoview stk sis svs scn qpi ndpi bif avs eer philips nih"


class Run(tifffile.TiffPageSeries):  # type: ignore[misc]
    """A series whose pages are parsed when they are first read."""

    def __init__(
        self,
        keyframe: Any,
        offsets: list[int],
        shape: Shape,
        axes: str,
        kind: str,
        level: int = 0,
    ) -> None:
        super().__init__([keyframe], shape, axes=axes, kind=kind, squeeze=kind != "shaped")
        self._offsets = offsets
        """Of the pages that have been found so far."""
        self._level = level
        self.page_at = functools.lru_cache(_PAGES_KEPT)(self._page_at)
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
                raise ChunkError(
                    f"page {number} of {handle.path} is corrupt: {describe(error)}"
                ) from error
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


def run_in(tif: Any, ome: Element | None) -> Run | None:
    """None unless the file is one image with its pages in order."""
    first = tif.pages.first
    if not first.size or any(getattr(tif, f"is_{maker}") for maker in _OWN_ORDER.split()):
        return None
    is_even = first.compression == tifffile.COMPRESSION.NONE
    if tif.is_ome and not tif.is_shaped:
        kind = "ome"
        if ome is None or (layout := _of_ome(first, ome)) is None:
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
        if (layout := _of_description(first, len(offsets))) is None:
            if not _are_alike(tif, offsets):
                return None
            kind = "uniform"
            layout = (len(offsets), *first.shape), f"I{first.axes}"
    # A lock that does nothing is the default.
    tif.filehandle.set_lock(True)
    shape, axes = layout
    run = Run(first, offsets, shape, axes, kind)
    for level, offset in enumerate(first.subifds or (), 1):
        page = _page(tif, offset)
        smaller = (*shape[: -len(first.shape)], *page.shape)
        run.levels.append(Run(page, offsets, smaller, axes, kind, level))
    return run


def _offsets(tif: Any, *, may_skip: bool) -> list[int]:
    """Of every page, or none if the list is broken.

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
    """Zero after the last page, and None if no page is there."""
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
    """By the pages that tifffile samples."""
    first = tif.pages.first
    pages = (_page(tif, offsets[number]) for number in (1, 7, -1))
    return all(
        (page.hash, page.shaped_description) == (first.hash, first.shaped_description)
        for page in pages
    )


def _of_description(first: Any, count: int) -> tuple[Shape, str] | None:
    try:
        content = json.loads(first.shaped_description)
        shape = tuple(content["shape"])
    except (ValueError, KeyError, TypeError):
        return None
    depth = len(shape) - len(first.shape)
    axes = content.get("axes", "Q" * depth + first.axes)
    fits = shape[depth:] == first.shape and math.prod(shape[:depth]) == count
    return (shape, axes) if fits and len(axes) == len(shape) else None


def _of_ome(first: Any, ome: Element) -> tuple[Shape, str] | None:
    images = ome.findall("Image/Pixels")
    files = {each.text for each in ome.iter("UUID")} | {ome.get("UUID")}
    if len(images) != 1 or len(files - {None}) > 1 or ome.find(".//Modulo") is not None:
        return None
    pixels = images[0]
    if (pixels.get("SizeX"), pixels.get("SizeY")) != (
        f"{first.imagewidth}",
        f"{first.imagelength}",
    ):
        return None
    sizes = ome_xml.plane_counts(pixels)
    reached = 0
    for page, planes in ome_xml.stored_planes(pixels):
        if not page == planes.start == reached:
            return None
        reached = planes.stop
    if reached != math.prod(sizes.values()):
        return None
    return (*sizes.values(), *first.shape), "".join(sizes) + first.axes
