"""The other files that an HDF5 file refers to."""

from __future__ import annotations

import glob
from collections import defaultdict
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import h5py

from chunkplan._errors import SourceError
from chunkplan._formats.hdf5.opening import opened


def files_on_the_way(path: Path, name: str) -> set[Path]:
    """Those that lead to a dataset, and those that hold its voxels."""
    found: set[Path] = set()
    _follow(path, name, found, set())
    return found


def files_of(dataset: Any) -> set[Path]:
    """Those that hold an open dataset's voxels."""
    found: set[Path] = set()
    _look_into(dataset, found, set())
    return found


def linked_files(path: Path) -> set[Path]:
    """Wherever its external links lead, and theirs. No dataset is opened, as there may be many."""
    found, waiting = {path.resolve()}, [path]
    for each in waiting:
        for other in _linked_from(each):
            if other.resolve() not in found:
                found.add(other.resolve())
                waiting.append(other)
    return found


def check_other_files(dataset: Any, *, looks_inside: bool = False) -> list[Path]:
    """HDF5 gives the fill value for whatever has gone from them. It returns their paths."""
    paths = [Path(name) for name, _, _ in dataset.external or ()]
    for name, offset, size in dataset.external or ():
        length = Path(name).stat().st_size if Path(name).is_file() else 0
        if length < offset + min(size, dataset.nbytes):
            raise SourceError(
                f"{Path(name).absolute()}, which holds {dataset.name}, is missing or cut short"
            )
    if not dataset.is_virtual:
        return paths
    own, wanted = Path(dataset.file.filename), defaultdict(set)
    for each in dataset.virtual_sources():
        if "%" not in each.file_name + each.dset_name:
            wanted[dataset.file.filename if each.file_name == "." else each.file_name].add(
                each.dset_name
            )
    for name, inner in wanted.items():
        gone = [name] if (path := next(iter(_located(name, own)), None)) is None else []
        if path is not None and looks_inside:
            with opened(path) as file:
                gone = [f"{name}/{each}" for each in inner if each not in file]
        if gone:
            raise SourceError(f"{gone[0]}, which holds part of {dataset.name}, is missing")
        paths += filter(None, [path])
    return paths


def _linked_from(path: Path) -> Iterator[Path]:
    names: set[bytes] = set()
    with opened(path) as file:
        links = file.id.links

        def note(name: bytes, info: Any) -> None:
            if info.type == h5py.h5l.TYPE_EXTERNAL:
                names.add(links.get_val(name)[0])

        links.visit(note, info=True)
    for name in names:
        yield from _located(name.decode(errors="surrogateescape"), path)


def _follow(path: Path, name: str, found: set[Path], seen: set[tuple[Path, str]]) -> None:
    if (path.resolve(), name) in seen:
        return
    seen.add((path.resolve(), name))
    found.add(path)
    with opened(path) as entry:
        for part in filter(None, name.split("/")):
            if not isinstance(entry, h5py.Group) or (entry := entry.get(part)) is None:
                return
            found.add(Path(entry.file.filename))
        if isinstance(entry, h5py.Dataset):
            _look_into(entry, found, seen)


def _look_into(dataset: Any, found: set[Path], seen: set[tuple[Path, str]]) -> None:
    own = Path(dataset.file.filename)
    found.update((own, *(Path(name) for name, _, _ in dataset.external or ())))
    parts = dataset.virtual_sources() if dataset.is_virtual else ()
    for file, name in {(each.file_name, each.dset_name) for each in parts}:
        for path in [own] if file == "." else _located(file, own):
            _follow(path, name, found, seen)


def _located(name: str, referrer: Path) -> list[Path]:
    """Where HDF5 looks. In the name of a virtual dataset's file, %b is any number."""
    for path in (referrer.parent / name, Path(name), referrer.parent / Path(name).name):
        if path.is_file():
            return [path]
        pattern = glob.escape(path.name).replace("%b", "[0-9]*")
        if "%b" in name and (paths := list(path.parent.glob(pattern))):
            return paths
    return []
