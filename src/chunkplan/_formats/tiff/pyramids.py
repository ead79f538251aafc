"""Which of a TIFF file's series are images, which their levels, and which only extras."""

from __future__ import annotations

import re
from collections.abc import Sequence
from typing import Any, NamedTuple
from xml.etree.ElementTree import Element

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
    first, pyramids = series[0], []
    if first.kind in BY_PAGES and first.keyframe.is_tiled and not first.keyframe.subifds:
        levels = [level for each in series for level in each.levels]
        return _slide(levels, is_plain=first.kind == "shaped" and not tif.is_svs)
    for number, each in enumerate(series):
        is_extra = each.size < first.size and (
            _EXTRA.fullmatch(each.name) or each.keyframe.is_reduced
        )
        pixels = _pixels(ome, each, number, len(series))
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
    levels, others = [base], {}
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
