"""The other files that an HDF5 file refers to."""

from __future__ import annotations

import glob
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import h5py

from chunkplan._formats.hdf5.dataset import opened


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
