"""A folder, a glob or a list of TIFF files as one image."""

from __future__ import annotations

import contextlib
import functools
import math
from collections.abc import Iterator, Sequence
from pathlib import Path

from chunkplan._errors import ChunkError, SourceError, describe
from chunkplan._formats.assembled import Picked, Stack, checked_like
from chunkplan._formats.members import SeveralImages, only
from chunkplan._formats.stored import StoredSource
from chunkplan._formats.tiff import names
from chunkplan._formats.tiff.file import TiffImage, read_image
from chunkplan._formats.tiff.names import FileSet
from chunkplan._formats.tiff.opening import files_with
from chunkplan._formats.voxels import Voxels
from chunkplan._graph.source import Files, Member
from chunkplan._grid import Index

_FILES_KEPT = 256


def open_folder(folder: Path, paths: Sequence[Path]) -> StoredSource:
    """Whatever does not plainly belong together is offered apart."""
    paths = names.naturally(paths)
    if len(paths) == 1 or len(_files_with(paths[0])) > 1:
        return _single(_chosen(list(_first_of_each_set(paths)), folder))
    sets = names.sets_of(paths, folder)
    counts = (f"{len(each.paths):,} files" * (len(each.paths) > 1) for each in sets)
    only(
        [Member(s.pattern, str(folder / s.pattern), n) for s, n in zip(sets, counts, strict=True)],
        folder,
    )
    planes = _Planes(sets[0])
    try:
        is_one_image = planes.ends_agree()
    except SeveralImages:
        is_one_image = False
    return planes.as_source(folder.name) if is_one_image else _single(_chosen(paths, folder))


def open_matching(folder: Path, pattern: str, paths: Sequence[Path]) -> StoredSource:
    sets, notes = names.sets_of(paths, folder), []
    if len(sets) > 1:
        if len(sets) < len(paths):
            notes.append(f"The names make {len(sets)} series, but are all stacked in their order.")
        sets = [names.in_order(names.naturally(paths))]
    return open_files(f"{folder.name}/{pattern}", sets[0], notes)


def open_files(name: str, files: FileSet, notes: Sequence[str] = ()) -> StoredSource:
    """The user has chosen them, so they are stacked whatever they are."""
    paths = list(files.paths.values())
    own = _files_with(paths[0])
    if own == {path.resolve() for path in paths}:
        return _single(paths[0])
    planes, notes = _Planes(files), list(notes)
    if len(own) > 1 and planes.first.guessed:
        notes.append("These are not the files of one OME set, so its axes are left out.")
    if not planes.ends_agree():
        notes.append(f"{paths[-1].name} is not like {paths[0].name} in shape or voxel size.")
    return planes.as_source(name, notes)


def _single(path: Path) -> StoredSource:
    return read_image(path).as_source(f"{path.parent.name}/{path.name}")


def _chosen(paths: Sequence[Path], folder: Path) -> Path:
    return Path(only([Member(path.name, str(path)) for path in paths], folder).target)


def _first_of_each_set(paths: Sequence[Path]) -> Iterator[Path]:
    seen: set[Path] = set()
    for path in paths:
        if path.resolve() not in seen:
            yield path
            with contextlib.suppress(SourceError):
                seen |= _files_with(path)


def _files_with(path: Path) -> set[Path]:
    try:
        return files_with(path)
    except Exception as error:  # tifffile has errors of many types.
        raise SourceError(f"{path} is not readable: {describe(error)}") from error


class _Planes:
    """Only the first and the last file are opened. The others are checked as they are read."""

    def __init__(self, files: FileSet) -> None:
        self._files, self._paths = files, list(files.paths.values())
        self._kept = functools.lru_cache(_FILES_KEPT)(lambda path, _: read_image(path, alone=True))

    @property
    def first(self) -> TiffImage:
        return self._image_in(self._paths[0])

    def ends_agree(self) -> bool:
        first = self.first
        try:
            last = self._image_in(self._paths[-1])
        except Exception:  # It fails when it is read, and may be being written.
            return True
        sizes = [
            {k: axis.size for k, axis in each.calibration.items() if k in "yx"}
            for each in (first, last)
        ]
        return first.arrays[0].shape == last.arrays[0].shape and sizes[0] == sizes[1]

    def as_source(self, name: str, notes: Sequence[str] = ()) -> StoredSource:
        first, notes = self.first, list(notes)
        letters, own = _letters(self._files.letters, first, notes)
        order = sorted(range(len(letters)), key=lambda axis: "tcz".index(letters[axis]))
        stacks = [self._stack(level, voxels) for level, voxels in enumerate(first.arrays)]
        image = first._replace(
            format=f"{len(self._paths):,} TIFF files",
            arrays=[Picked(each, [*order, *range(len(order), len(each.shape))]) for each in stacks],
            axes=(*(letters[axis] for axis in order), *own),
            files=Files(tuple(self._paths)),
        )
        return image.as_source(name, [*notes, *_doubts(self._files, letters)])

    def _image_in(self, path: Path) -> TiffImage:
        status = path.stat()
        return self._kept(path, (status.st_size, status.st_mtime_ns))

    def _stack(self, level: int, first: Voxels) -> Voxels:
        files, positions = self._files, self._files.positions

        def part_at(index: Index) -> Voxels:
            numbers = tuple(each[i] for each, i in zip(positions, index, strict=True))
            if (path := files.paths.get(numbers)) is None:
                raise ChunkError(
                    f"there is no file {files.pattern} for {', '.join(map(str, numbers))}"
                )
            try:
                part = self._image_in(path).arrays[level]
            except Exception as error:
                raise ChunkError(f"{path} is not readable: {describe(error)}") from error
            return checked_like(part, first, path)

        return Stack(tuple(map(len, positions)), first, part_at)


def _letters(
    named: Sequence[str], first: TiffImage, notes: list[str]
) -> tuple[list[str], list[str]]:
    """For the names' numbers, and for each file's own axes. What was only guessed gives way."""
    own = ["" if letter in named and letter in first.guessed else letter for letter in first.axes]
    letters = ["" if letter in own else letter for letter in named]
    spare = [letter for letter in "ztc" if letter not in (*own, *letters)]
    if (*letters, *own).count("") > len(spare):
        raise SourceError(
            f"each file has axes {''.join(first.axes)}, which leaves none to stack them along"
        )
    letters, own = ([letter or spare.pop(0) for letter in each] for each in (letters, own))
    for was, now in zip((*named, *first.axes), (*letters, *own), strict=True):
        if was not in ("", now):
            notes.append(
                f"Both the names and the files have an axis {was}, so one is called {now}."
            )
    return letters, own


def _doubts(files: FileSet, letters: Sequence[str]) -> Iterator[str]:
    yield from files.notes
    if "" in files.letters and files.pattern.count("#") > 1:
        yield f"The names {files.pattern} do not say what the axis {letters[-1]} is."
    if missing := math.prod(map(len, files.positions)) - len(files.paths):
        yield f"{missing:,} file(s) are missing, and their chunks will fail."
