"""A folder, a glob or a list of TIFF files as one image."""

from __future__ import annotations

import functools
import itertools
import math
from collections.abc import Sequence
from pathlib import Path

from chunkplan._errors import ChunkError, SourceError, describe
from chunkplan._formats.stored import StoredSource, only
from chunkplan._formats.tiff import names
from chunkplan._formats.tiff.file import TiffImage, read_image, spans_files
from chunkplan._formats.tiff.names import Files
from chunkplan._formats.voxels import Picked, Stack, Voxels, checked_like
from chunkplan._graph.source import Member
from chunkplan._grid import Index

_FILES_KEPT = 256


def open_folder(folder: Path, paths: Sequence[Path], pattern: str = "") -> StoredSource:
    """`pattern` chose the paths, if the user gave one."""
    name = f"{folder.name}/{pattern}".rstrip("/")
    first = names.naturally(paths)[0]
    if len(paths) == 1 or (not pattern and spans_files(first)):
        return read_image(first, alone=bool(pattern)).as_source(f"{folder.name}/{first.name}")
    sets = names.sets_of(paths, folder)
    if len(sets) > 1 and pattern:
        note = f"The names make {len(sets)} series, which are stacked one after another."
        return open_files(name, names.in_order(names.naturally(paths)), notes=[note])
    only(
        [Member(s.pattern, str(folder / s.pattern), f"{len(s.paths):,} file(s)") for s in sets],
        folder,
    )
    return open_files(name, sets[0], None if pattern else folder)


def open_files(
    name: str, files: Files, folder: Path | None = None, notes: Sequence[str] = ()
) -> StoredSource:
    """Only the first and the last file are opened. The others are checked as they are read."""
    kept = functools.lru_cache(_FILES_KEPT)(lambda path, _: read_image(path, alone=True))

    def image_in(path: Path) -> TiffImage:
        status = path.stat()
        return kept(path, (status.st_size, status.st_mtime_ns))

    paths = list(files.paths.values())
    first = image_in(paths[0])
    if (
        folder is not None
        and files.pattern == "*"
        and image_in(paths[-1]).arrays[0].shape != first.arrays[0].shape
    ):
        only([Member(path.name, str(path)) for path in paths], folder)
    letters = _letters(files.letters, first.axes)
    order = sorted(range(len(letters)), key=lambda axis: "tcz".index(letters[axis]))

    def stacked(level: int) -> Voxels:
        def part_at(index: Index) -> Voxels:
            numbers = tuple(each[i] for each, i in zip(files.positions, index, strict=True))
            if (path := files.paths.get(numbers)) is None:
                raise ChunkError(f"there is no file {files.pattern} for the numbers {numbers}")
            try:
                part = image_in(path).arrays[level]
            except Exception as error:
                raise ChunkError(f"{path} is not readable: {describe(error)}") from error
            return checked_like(part, first.arrays[level], path)

        stack = Stack(tuple(map(len, files.positions)), first.arrays[level], part_at)
        return Picked(stack, [*order, *range(len(order), len(stack.shape))])

    image = first._replace(
        format=f"{len(paths):,} TIFF files",
        arrays=[stacked(level) for level in range(len(first.arrays))],
        axes=(*(letters[axis] for axis in order), *first.axes),
    )
    return image.as_source(name, [*notes, *_gaps(files)])


def _letters(named: Sequence[str], own: Sequence[str]) -> list[str]:
    spare = [letter for letter in "ztc" if letter not in own and letter not in named]
    if sum(not letter or letter in own for letter in named) > len(spare):
        raise SourceError(
            f"each file has axes {''.join(own)}, which leaves none to stack them along"
        )
    return [letter if letter and letter not in own else spare.pop(0) for letter in named]


def _gaps(files: Files) -> list[str]:
    notes = []
    for numbers in files.positions:
        steps = [b - a for a, b in itertools.pairwise(numbers)]
        if len(set(steps)) > 1:
            at = next(i for i, step in enumerate(steps) if step > min(steps))
            notes.append(
                f"The files' numbers jump from {numbers[at]} to {numbers[at + 1]}, "
                "but they are stacked evenly."
            )
    if missing := math.prod(map(len, files.positions)) - len(files.paths):
        notes.append(f"{missing:,} file(s) are missing, and their chunks will fail.")
    return notes
