"""Where an export may go: never onto what it reads, or onto anything but an export."""

from __future__ import annotations

import functools
import os
import re
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

from chunkplan._errors import ExportError, InputError
from chunkplan._export import labels
from chunkplan._export.litter import LITTER
from chunkplan._files import names_tiff, promised_format
from chunkplan._formats import address
from chunkplan._pipeline.recipe import recorded
from chunkplan._secrets import redacted

_IN_GROUP = re.compile(rf"zarr\.json|\.zattrs|\.zgroup|\.zmetadata|{LITTER}")
_IN_ARRAY = re.compile(rf"zarr\.json|\.zarray|\.zattrs|c|\d+|{LITTER}")


def check_format(name: str) -> None:
    """Other programs go by a name's ending, which must not promise what is not there."""
    if (ending := promised_format(name)) not in (None, ".zarr", ".tif", ".tiff"):
        stem = name.partition(".")[0] or "result"
        raise ExportError(
            f"an export is OME-Zarr or OME-TIFF, and cannot be written as {ending}; "
            f"call it {stem}.ome.zarr or {stem}.ome.tif instead of {name}"
        )


def located(path: object) -> Path:
    """The real path, which need not exist."""
    if not isinstance(path, str | bytes | os.PathLike) or "\0" in (name := os.fsdecode(path)):
        raise InputError(f"an export's path cannot be {path!r}")
    if not (name := address.cleaned(name)):
        raise InputError("the export's path is empty")
    if (local := address.local_path(name)) is None:
        url = redacted(name, is_address=True)
        raise InputError(f"an export goes to a folder on disk, unlike {url}; upload it afterwards")
    check_format(local.name)
    real = Path(os.path.realpath(local))
    if (image := labels.image_of(local.absolute())) is not None and local.name != "..":
        # Its folder of labels may be a link to another drive.
        real = Path(os.path.realpath(image), labels.FOLDER, local.name)
    if names_tiff(real.name) != names_tiff(local.name):
        raise ExportError(f"{local} is a link to {real}, which is named as another format")
    if "\\" in real.as_posix():
        raise InputError(f"an export's path cannot have a backslash in a name, as {real} has")
    if os.path.ismount(real):
        raise ExportError(f"{real} is a whole drive; export to a new folder inside it")
    return real


def check_apart(folder: Path, inputs: Iterable[Path]) -> None:
    """By what the file system says, since names may differ in case or go through a mount."""
    own, around = _identity(folder), set(map(_identity, folder.parents)) - {None}
    identity_of = functools.cache(_identity)
    for each in inputs:
        if own is not None and own in (_identity(each), *map(identity_of, each.parents)):
            relation = "is" if own == _identity(each) else f"holds {each},"
            raise ExportError(f"{folder} {relation} an input of this pipeline; export elsewhere")
        if _identity(each) in around:
            raise ExportError(
                f"{folder} is inside {each}, an input of this pipeline; export elsewhere"
            )


def export_at(folder: Path, *, replaces_any_file: bool = False) -> dict[str, Any] | None:
    """The record of the finished export there; None if nothing is. Anything else is refused."""
    if not os.path.lexists(folder):
        return None
    if names_tiff(folder.name):
        return _tiff_at(folder, replaces_any_file)
    if not folder.is_dir():
        raise ExportError(f"{folder} is a file, which an export never replaces")
    if all(re.fullmatch(LITTER, each.name) for each in folder.iterdir()):
        return None
    if (record := recorded.record_in(folder)) is None:
        raise ExportError(f"{folder} is not empty and is not an export, so it is never replaced")
    if record["version"] > recorded.VERSION:
        raise ExportError(f"{folder} was exported by a later release; upgrade to replace it")
    if (foreign := next(_foreign(folder, record), None)) is not None:
        raise ExportError(
            f"{folder} holds {foreign.relative_to(folder)}, which no export wrote, so it is "
            "never replaced; move that out first"
        )
    return record


def check_has_no_labels(folder: Path) -> None:
    """An export that has gained labels is still finished, but they would go with it."""
    if os.path.lexists(folder / labels.FOLDER):
        raise ExportError(
            f"{folder} holds labels, which were added later and would be lost, so it is never "
            f"replaced; move its folder {labels.FOLDER} out first, or export under another name"
        )


def _tiff_at(file: Path, replaces_any_file: bool) -> dict[str, Any] | None:
    if not file.is_file():
        raise ExportError(f"{file} is not a file, so a TIFF never replaces it")
    record = recorded.record_in(file)
    if record is not None and record["version"] <= recorded.VERSION:
        return record
    if replaces_any_file:
        return None
    if record is not None:
        raise ExportError(f"{file} was exported by a later release; upgrade to replace it")
    raise ExportError(
        f"{file} is not an export, or has been changed since, so it is never replaced; delete it, "
        "or export under another name"
    )


def _foreign(folder: Path, record: dict[str, Any]) -> Iterator[Path]:
    count = record.get("levels")
    levels = range(count if isinstance(count, int) else 0)
    for entry in folder.iterdir():
        if (
            re.fullmatch("0|[1-9][0-9]*", entry.name)
            and int(entry.name) in levels
            and entry.is_dir()
        ):
            yield from (each for each in entry.iterdir() if not _IN_ARRAY.fullmatch(each.name))
        elif not _IN_GROUP.fullmatch(entry.name) and entry.name != labels.FOLDER:
            yield entry


def _identity(path: Path) -> object:
    try:
        status = path.stat()
    except OSError:
        return None
    # Some network drives give every file the number 0.
    return (status.st_dev, status.st_ino) if status.st_ino else os.path.normcase(path)
