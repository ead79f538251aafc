"""One of tifffile's series as voxels with our axes."""

from __future__ import annotations

import contextlib
import itertools
import math
from collections.abc import Callable, Container, Iterator
from pathlib import Path
from typing import Any

import numpy as np

from chunkplan._errors import ChunkError, SourceError
from chunkplan._formats.assembled import Picked, Stack
from chunkplan._formats.raw import DataFile
from chunkplan._formats.tiff.pages import check_decodable, page_voxels
from chunkplan._formats.tiff.runs import Run
from chunkplan._formats.voxels import Voxels
from chunkplan._grid import Index, Shape

# tifffile's codes, each with the letters that it may take. The rest tell images apart.
_LETTERS = {"X": "x", "Y": "y", "Z": "z", "T": "t", "C": "c", "S": "c"}
_LESSER_LETTERS = {"E": "ct", "H": "tc", "I": "zct", "Q": "zct"}


class Layout:
    """Which of a series' axes are ours, and which tell its images apart, as stage positions do."""

    def __init__(self, series: Any) -> None:
        self.codes, self.shape = series.axes.upper(), series.shape
        if not _ends_in_its_page(self.codes, self.shape, series.keyframe):
            count = math.prod(self.shape) // series.keyframe.size
            self.codes = "I" * (count > 1) + series.keyframe.axes
            self.shape = (count,) * (count > 1) + series.keyframe.shape
        self.letters: dict[int, str] = {}
        for choices in (_LETTERS, _LESSER_LETTERS):
            for axis, code in reversed(list(enumerate(self.codes))):
                wanted = choices.get(code, "")
                if code == "Q" and "X" in self.codes[:axis]:
                    wanted = wanted and "czt"
                if free := [each for each in wanted if each not in self.letters.values()]:
                    self.letters[axis] = free[0]
        self.samples: int | None = None
        """The axis of colour samples, if there is one of channels too. The two become one."""
        if "C" in self.codes and "S" in self.codes:
            self.samples = self.codes.index("S")
            self.letters.pop(self.samples, None)
            self.letters[self.codes.index("C")] = "c"
        self.letters = dict(sorted(self.letters.items()))
        self._apart = [
            a for a in range(len(self.shape)) if a not in self.letters and a != self.samples
        ]

    @property
    def axes(self) -> tuple[str, ...]:
        return tuple(self.letters.values())

    @property
    def guessed(self) -> list[str]:
        return [letter for axis, letter in self.letters.items() if self.codes[axis] in "IQ"]

    def images(self) -> Iterator[dict[int, int]]:
        for index in itertools.product(*(range(self.shape[axis]) for axis in self._apart)):
            yield dict(zip(self._apart, index, strict=True))


def _ends_in_its_page(codes: str, shape: Shape, keyframe: Any) -> bool:
    """Not if it was reshaped across its pages, or its axes have names that tell nothing."""
    page = [side for side in keyframe.shaped if side > 1]
    sides = [side for side in shape if side > 1]
    return sides[len(sides) - len(page) :] == page and "X" in codes


def voxels_of(series: Any, held: dict[int, int], left_out: Container[int] = ()) -> Voxels:
    """While the file is open. `held` is one of its layout's images.

    The planes in `left_out` were never stored, and are the fill value.
    """
    layout = Layout(series)
    whole = _whole(series, layout, left_out)
    if (samples := layout.samples) is None:
        return Picked(whole, list(layout.letters), held)
    channels, count = layout.codes.index("C"), layout.shape[samples]
    rest = [axis for axis in layout.letters if axis != channels]

    def colour_at(index: Index) -> Voxels:
        return Picked(
            whole, rest, held | dict(zip((channels, samples), divmod(index[0], count), strict=True))
        )

    merged = Stack((layout.shape[channels] * count,), colour_at((0,)), colour_at)
    return Picked(merged, [[channels, *rest].index(axis) for axis in layout.letters])


def _whole(series: Any, layout: Layout, left_out: Container[int]) -> Voxels:
    keyframe, shape = series.keyframe, layout.shape
    depth = next(n for n in range(len(shape) + 1) if math.prod(shape[n:]) == keyframe.size)
    own = iter(axis for axis, side in enumerate(keyframe.shaped) if side > 1)
    axes = [next(own) if side > 1 else None for side in shape[depth:]]
    page_at = _pages(series)

    def part_at(index: Index) -> Voxels | None:
        number = int(np.ravel_multi_index(index, shape[:depth])) if index else 0
        return None if number in left_out else Picked(page_at(number), axes)

    first = Picked(page_voxels(_file_of(keyframe), keyframe, 0), axes)
    return Stack(shape[:depth], first, part_at)


def _pages(series: Any) -> Callable[[int], Voxels]:
    keyframe = series.keyframe
    check_decodable(keyframe)
    if start := series.dataoffset:
        file = _file_of(keyframe)
        return lambda number: page_voxels(file, keyframe, number, start + number * keyframe.nbytes)
    if isinstance(series, Run):
        file = _file_of(keyframe)

        def parsed_at(number: int) -> Voxels:
            file.check()
            return page_voxels(file, series.page_at(number), number)

        return parsed_at
    pages: list[Any] = []
    # The planes that a file cut short still has can be read.
    with contextlib.suppress(IndexError):
        pages.extend(series)
    present = [page for page in pages if page is not None]
    files = {each: _file_of(page) for each, page in {page.parent: page for page in present}.items()}
    for other in {id(page.keyframe): page.keyframe for page in present}.values():
        if (other.shaped, other.dtype) != (keyframe.shaped, keyframe.dtype):
            raise SourceError(f"{other.parent.filename} has pages of another shape or dtype")
        check_decodable(other)

    def page_at(number: int) -> Voxels:
        if number >= len(pages) or (page := pages[number]) is None:
            raise ChunkError(
                f"plane {number} is missing from {keyframe.parent.filehandle.path}: "
                "its file is cut short, or is not there"
            )
        return page_voxels(files[page.parent], page, number)

    return page_at


def _file_of(page: Any) -> DataFile:
    return DataFile(Path(page.parent.filehandle.path))
