"""A folder, a glob or a list of TIFF files as one image."""

from __future__ import annotations

import bisect
import contextlib
import functools
import itertools
import math
import os
from collections.abc import Iterator, Sequence
from pathlib import Path

from chunkplan._errors import ChunkError, SourceError, describe
from chunkplan._formats.metadata import SeveralImages, only_member
from chunkplan._formats.stored import StoredSource
from chunkplan._formats.tiff import names
from chunkplan._formats.tiff.file import TiffImage, read_image
from chunkplan._formats.tiff.names import BY_NUMBERS, FileSet, matching
from chunkplan._formats.tiff.pages import files_with
from chunkplan._formats.voxels import Picked, Stack, Voxels, check_like, slab
from chunkplan._graph.source import Channel, Files, Member
from chunkplan._grid import Index, Shape

_MAX_FILES_CACHED = 256


def open_folder(folder: Path, paths: Sequence[Path], *, by_numbers: bool = False) -> StoredSource:
    """Open a folder's files as one image, or offer them apart unless they plainly are one."""
    paths = names.naturally(paths)
    if len(paths) == 1 or len(_files_with(paths[0])) > 1:
        return _single(_chosen(list(_first_of_each_set(paths)), folder))
    sets = names.sets_by_numbers(paths, folder) if by_numbers else _sets(paths, folder)
    stack = _FileStack(_only_set(sets, folder))
    try:
        is_one_image = stack.is_split(is_chosen=False) or stack.ends_agree()
    except SeveralImages:
        is_one_image = False
    return stack.as_source(folder.name) if is_one_image else _single(_chosen(paths, folder))


def open_subfolders(folder: Path) -> StoredSource | None:
    """Open subfolders that are each a channel or a time point. Offer any others apart."""
    found = {
        each: [path for path in each.iterdir() if names.is_plane(path)]
        for each in names.naturally(list(folder.iterdir()))
        if each.is_dir() and not each.name.startswith(".") and os.access(each, os.R_OK)
    }
    if not (found := {each: paths for each, paths in found.items() if paths}):
        return None
    paths = [path for each in found.values() for path in each]
    if len(found) > 1:
        sets = names.sets_of(paths, folder)
        # The subfolders themselves must be told apart by an axis that the names give.
        labels = names.sets_of([each / "0.tif" for each in found], folder)
        if any(each.letters and "" not in each.letters for each in labels):
            return open_files(folder.name, _only_set(sets, folder))
    subfolder = _chosen(list(found), folder)
    return open_folder(subfolder, found[subfolder])


def open_matching(folder: Path, pattern: str) -> StoredSource:
    by_numbers = pattern.endswith(BY_NUMBERS)
    if by_numbers:
        pattern = pattern.removesuffix(BY_NUMBERS).rstrip("/")
    if not (paths := matching(folder, pattern or "*")):
        raise SourceError("no such file or folder, and no TIFF file matches it as a pattern")
    if not pattern:
        return open_folder(folder, paths, by_numbers=True)
    sets = names.sets_by_numbers(paths, folder) if by_numbers else _sets(paths, folder, pattern)
    notes = []
    if len(sets) > 1:
        # Each well is a sample of its own, whatever the pattern.
        if any(each.is_well for each in sets):
            _only_set(sets, folder)
        if len(sets) < len(paths):
            notes.append(f"The names make {len(sets)} series, but are all stacked in their order.")
        sets = [names.in_order(names.naturally(paths), pattern)._replace(by_numbers=by_numbers)]
    return open_files(f"{folder.name}/{pattern}", sets[0], notes)


def open_files(name: str, files: FileSet, notes: Sequence[str] = ()) -> StoredSource:
    """Open files that the user has chosen, which are stacked whatever they are."""
    paths = list(files.paths.values())
    own = _files_with(paths[0])
    if own == {path.resolve() for path in paths}:
        return _single(paths[0])
    stack = _FileStack(files)
    notes = list(notes)
    if len(own) > 1 and stack.first.guessed:
        notes.append("These are not the files of one OME set, so its axes are left out.")
    if not (stack.is_split(is_chosen=True) or stack.ends_agree()):
        notes.append(f"{paths[-1].name} is not like {paths[0].name} in shape or voxel size.")
    return stack.as_source(name, notes)


def _sets(paths: Sequence[Path], folder: Path, pattern: str = "") -> list[FileSet]:
    acquisitions = names.acquisitions_of(paths, folder)
    with contextlib.suppress(Exception):  # A file that is unreadable is named later.
        if acquisitions and read_image(paths[0], alone=True).scan:
            return acquisitions
    return names.sets_of(paths, folder, pattern)


def _only_set(sets: Sequence[FileSet], folder: Path) -> FileSet:
    members = []
    for each in sets:
        count = f"{len(each.paths):,} files" if len(each.paths) > 1 else ""
        members.append(Member(each.pattern, str(folder / each.pattern), count))
    only_member(members, folder)
    return sets[0]


def _single(path: Path) -> StoredSource:
    return read_image(path).as_source(f"{path.parent.name}/{path.name}")


def _chosen(paths: Sequence[Path], folder: Path) -> Path:
    return Path(only_member([Member(path.name, str(path)) for path in paths], folder).target)


def _first_of_each_set(paths: Sequence[Path]) -> Iterator[Path]:
    seen: set[Path] = set()
    for path in paths:
        if path.resolve() not in seen:
            yield path
            with contextlib.suppress(SourceError):
                seen |= _files_with(path)


def _files_with(path: Path) -> set[Path]:
    with _naming(path):
        return files_with(path)


@contextlib.contextmanager
def _naming(path: Path, error_type: type[Exception] = SourceError) -> Iterator[None]:
    """Name the file in whatever tifffile raises, which has errors of many types."""
    try:
        yield
    except Exception as error:
        if isinstance(error, SeveralImages) and error_type is SourceError:
            raise
        raise error_type(f"{path} is not readable: {describe(error)}") from error


class _FileStack:
    """A set of files as one image.

    Few are opened: the first, the last and one of each channel. The rest are checked when read.
    """

    def __init__(self, files: FileSet) -> None:
        self._files = files
        self._paths = list(files.paths.values())
        self._cached = functools.lru_cache(_MAX_FILES_CACHED)(
            lambda path, _: read_image(path, alone=True)
        )
        self._lengths: list[int] = []
        """The frames in each file of a recording that was split."""

    @property
    def first(self) -> TiffImage:
        return self._image_in(self._paths[0])

    def ends_agree(self) -> bool:
        first = self.first
        try:
            last = self._image_in(self._paths[-1])
        except Exception:  # It fails when it is read, and may be being written.
            return True
        return first.arrays[0].shape == last.arrays[0].shape and _pixel(first) == _pixel(last)

    def is_split(self, *, is_chosen: bool) -> bool:
        """Say whether each file goes on where the last one ends. If so, they will be joined.

        Recording software fills each file but the last. Chosen files may have any lengths.
        """
        files = self._files
        if files.by_numbers or files.letters[-1:] != ("",):
            return False
        if len(self._paths) == 1 or _missing(files):
            return False
        first = self._pages_in(self._paths[0])
        if first.axes[0] not in "tz" or first.axes[0] in files.letters:
            return False
        if len(files.letters) > 1 if first.scan else self.ends_agree():
            return False
        line = [path for at, path in files.paths.items() if at[:-1] == next(iter(files.paths))[:-1]]
        size = line[0].stat().st_size
        # One of the first's size is taken to be like it, until it is read.
        images = [first if p.stat().st_size == size else self._pages_in(p) for p in line[:-1]]
        images.append(self._pages_in(line[-1]))
        frame = first.arrays[0].shape[1:]
        if any(
            each.arrays[0].shape not in (frame, (each.arrays[0].shape[0], *frame))
            or _pixel(each) != _pixel(first)
            or _scanned_as(each) != _scanned_as(first)
            for each in images
        ):
            return False
        lengths = [_frames(each.arrays[0], frame).shape[0] for each in images]
        if first.scan and not self._pages_in(line[1]).scan.before:  # type: ignore[union-attr]
            # Acquisitions of their own, of which any may stop within a volume.
            volume = first.scan.volume_frames * len(first.scan.channels)
            lengths = [length - length % volume or length for length in lengths]
        is_filled = len(set(lengths[:-1])) == 1 and lengths[-1] < lengths[0]
        is_timed = first.axes[0] == "t"
        if first.scan or is_chosen or (is_filled and (len(line) > 2 or is_timed)):
            self._lengths = lengths
        return bool(self._lengths)

    def as_source(self, name: str, notes: Sequence[str] = ()) -> StoredSource:
        files = self._files
        notes = list(notes)
        first = self._pages_in(self._paths[0]) if self._lengths else self.first
        named = files.letters[:-1] if self._lengths else files.letters
        if self._lengths and first.axes[0] in first.guessed and "t" not in (*named, *first.axes):
            first = first._replace(axes=("t", *first.axes[1:]), guessed=first.guessed[1:])
        letters, own = _letters(named, first, notes)
        order = sorted(range(len(letters)), key=lambda axis: "tcz".index(letters[axis]))
        stacks = [self._stack(level, voxels) for level, voxels in enumerate(first.arrays)]
        image = first._replace(
            format=f"{len(self._paths):,} TIFF files",
            arrays=[Picked(each, [*order, *range(len(order), len(each.shape))]) for each in stacks],
            axes=(*(letters[axis] for axis in order), *own),
            channels=self._channels(letters.index("c")) if "c" in letters else first.channels,
            files=Files(tuple(self._paths)),
        )
        notes += files.notes
        if files.by_numbers:
            notes.append("It is stacked by the numbers in its names alone, as release 0.1.0 did.")
        if missing := _missing(files):
            notes.append(f"{missing:,} file(s) are missing, and their chunks will fail.")
        is_recording = bool(first.scan and self._pages_in(self._paths[-1]).scan.before)  # type: ignore[union-attr]
        guess = ""
        if "" in files.letters and files.pattern and not is_recording:
            is_joined = bool(self._lengths)
            how = f"Joining them along {own[0]}" if is_joined else f"Stacking them as {letters[-1]}"
            guess = (
                f"{how} is a guess: the names {files.pattern} do not say that these "
                f"{len(self._paths):,} files are one image. If they are separate samples, open "
                f"them singly, such as {self._paths[0].name}."
            )
        source = image.as_source(name, [*notes, guess] if guess else notes)
        source.guess = guess
        return source

    def _pages_in(self, path: Path) -> TiffImage:
        with _naming(path):
            return self._read(path)

    def _read(self, path: Path) -> TiffImage:
        status = path.stat()
        return self._cached(path, (status.st_size, status.st_mtime_ns))

    def _image_in(self, path: Path) -> TiffImage:
        image = self._pages_in(path)
        return image._replace(scan=None) if self._files.by_numbers else image.unfolded()

    def _channels(self, axis: int) -> list[Channel]:
        """Name each channel as its own file does, or else as that file's name does."""
        paths = {at[axis]: path for at, path in reversed(self._files.paths.items())}
        channels = []
        for number, at in enumerate(sorted(paths)):
            own = Channel()
            # Where the first file says nothing, no other is opened.
            if len(self.first.channels) == 1 and any(self.first.channels[0]):
                with contextlib.suppress(Exception):
                    (own,) = self._image_in(paths[at]).channels
            named = self._files.channels[number] if number < len(self._files.channels) else None
            channels.append(Channel(own.name or named, own.color))
        return channels

    def _stack(self, level: int, first: Voxels) -> Voxels:
        files = self._files
        positions = files.positions
        starts = [0, *itertools.accumulate(self._lengths)]
        is_flat = bool(self._lengths) or files.by_numbers

        def file_at(index: Index) -> tuple[TiffImage, Path]:
            numbers = tuple(each[i] for each, i in zip(positions, index, strict=True))
            if (path := files.paths.get(numbers)) is None:
                which = ", ".join(map(str, numbers))
                raise ChunkError(f"there is no file {files.pattern} for {which}")
            with _naming(path, ChunkError):
                image = self._read(path)
                return image if is_flat else image.unfolded(), path

        def part_at(index: Index) -> Voxels:
            image, path = file_at(index)
            return check_like(_level(image, level, path), first, path)

        def frame_at(index: Index) -> Voxels:
            number = bisect.bisect(starts, index[-1]) - 1
            image, path = file_at((*index[:-1], number))
            frames = _frames(_level(image, level, path), first.shape[1:])
            count = frames.shape[0]
            expected = self._lengths[number]
            if count < expected or (count > expected and not image.scan):
                raise ChunkError(f"{path} has {count} frames, not {expected}")
            if (scan := image.scan) and (opening := self._pages_in(self._paths[0]).scan):
                due = opening.before + starts[number] // len(scan.channels)
                if (scan.before - due) % scan.volume_frames:
                    raise ChunkError(f"{path} does not go on where the file before it ends")
            return check_like(slab(frames, index[-1] - starts[number]), slab(first, 0), path)

        counts = tuple(map(len, positions))
        if self._lengths:
            return Stack((*counts[:-1], starts[-1]), slab(first, 0), frame_at)
        return Stack(counts, first, part_at)


def _level(image: TiffImage, level: int, path: Path) -> Voxels:
    if level >= len(image.arrays):
        raise ChunkError(f"{path} has no level {level}, as the first file has")
    return image.arrays[level]


def _frames(voxels: Voxels, frame: Shape) -> Voxels:
    """Give a file of one frame an axis of frames."""
    return Picked(voxels, [None, *range(len(frame))]) if voxels.shape == frame else voxels


def _pixel(image: TiffImage) -> dict[str, float]:
    return {letter: axis.size for letter, axis in image.calibration.items() if letter in "yx"}


def _scanned_as(image: TiffImage) -> object:
    return image.scan and image.scan._replace(before=0)


def _missing(files: FileSet) -> int:
    return math.prod(map(len, files.positions)) - len(files.paths)


def _letters(
    named: Sequence[str], first: TiffImage, notes: list[str]
) -> tuple[list[str], list[str]]:
    """Return letters for the names' numbers and for a file's own axes. Guesses give way."""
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
