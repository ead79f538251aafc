"""Where an export goes."""

from __future__ import annotations

import os
import re
from pathlib import Path

from chunkplan._errors import ExportError
from chunkplan._export.destination import check_format
from chunkplan._export.labels import FOLDER, is_in_zarr
from chunkplan._files import names_tiff
from chunkplan._formats.address import local_path
from chunkplan._graph.source import Selection, Source

ZARR_ENDING = ".ome.zarr"
TIFF_ENDING = ".ome.tif"
_ENDING = re.compile(r"(\.ome)?\.(zarr|tiff?)$", re.IGNORECASE)
_STORE_FILES = ("zarr.json", ".zgroup", ".zarray", "attributes.json", "info")
_MOST_LETTERS = 80


def checked_path(*parts: str, ending: str = ZARR_ENDING) -> Path:
    """A folder and a name, or a whole path, as they are typed. `ending` is for a bare name."""
    paths = [path for path in map(local_path, parts) if path is not None]
    if len(paths) < len(parts):
        raise ExportError("An export is written to a folder on disk, not to a URL.")
    path = Path(*paths)
    if not paths[-1].name or path.name in ("", ".."):
        raise ExportError("Give the export a name.")
    check_format(path.name)
    if not _ENDING.search(path.name) and not (ending == ZARR_ENDING and is_in_zarr(path)):
        path = path.with_name(path.name.removesuffix(".ome") + ending)
    return path.absolute()


def with_ending(name: str, ending: str) -> str:
    """A name that has no ending yet, or one of that format, stays as it is."""
    is_alike = ending and names_tiff(name) == names_tiff(ending)
    return name if is_alike else _ENDING.sub(ending, name)


def default_name(title: str, *, is_copy: bool) -> str:
    """A copy must not take the name of its source."""
    endings = r"(\.ome)?\.(zarr|n5|tiff?|h5|hdf5|ims|nd2|czi|lif|mrc|nii(\.gz)?)\b"
    bare = re.sub(endings, "", title, flags=re.IGNORECASE)
    words = "-".join(re.findall(r"\w+", bare))[:_MOST_LETTERS] or "export"
    return words + "-copy" * is_copy + ZARR_ENDING


def labels_folder(source: Source) -> Path | None:
    """Where its labels go, if it is an OME-Zarr image on disk. It looks at no disk."""
    target = source._origin and source._origin.target
    if isinstance(target, Selection):
        return labels_folder(target.source)
    if not source._format.startswith("OME-Zarr") or not source._files.around:
        return None
    image = source._files.around[0]
    return image.parent if image.parent.name == FOLDER else image / FOLDER


def folder_beside(source: Source) -> Path | None:
    """The folder that holds its file or its whole store, if that is writable. It reads the disk."""
    target = source._origin and source._origin.target
    if isinstance(target, Selection):
        return folder_beside(target.source)
    if not target or (path := local_path(target if isinstance(target, str) else target[0])) is None:
        return None
    if isinstance(target, tuple):
        # The folder of a stack of files is the source.
        path = path.parent
    try:
        # What follows is a member of a file, or a pattern.
        found = next(each for each in (path, *path.parents) if each.exists())
        outermost = [found, *filter(_is_store, found.parents)][-1]
    except (OSError, StopIteration):
        return None
    return outermost.parent if os.access(outermost.parent, os.W_OK) else None


def _is_store(folder: Path) -> bool:
    return folder.suffix in (".zarr", ".n5") or any((folder / n).is_file() for n in _STORE_FILES)
