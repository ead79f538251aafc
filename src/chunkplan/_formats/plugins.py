"""The formats that other packages add."""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Iterable
from importlib import metadata
from importlib.util import find_spec
from pathlib import Path
from typing import Any

from chunkplan._errors import ChunkplanError, SourceError, describe
from chunkplan._formats.address import local_path, scheme_of
from chunkplan._formats.place import OnDisk, Place
from chunkplan._graph.source import Files, Source

_GROUP = "chunkplan.formats"


@functools.cache
def installed() -> tuple[metadata.EntryPoint, ...]:
    return tuple(metadata.entry_points(group=_GROUP))


def named_for(text: str) -> list[metadata.EntryPoint]:
    """Those whose name is the scheme or a suffix. No other package need be imported for it."""
    name = text.lower().rstrip("/\\")
    return [
        entry
        for entry in installed()
        if (word := entry.name.lower().lstrip(".")) == scheme_of(text) or name.endswith(f".{word}")
    ]


def any_other(text: str) -> Any:
    """For what nothing else knows. A format that fails on it is taken to decline."""
    for entry in installed():
        with contextlib.suppress(ChunkplanError):
            if (
                entry not in named_for(text)
                and (opened := first_to_open(text, [entry])) is not None
            ):
                return opened
    return None


def through_bioio(place: Place, inner: str) -> Source | None:
    """The last resort. bioio is slow to import, and reads nothing without a reader."""
    is_file = isinstance(place, OnDisk) and place.path.is_file()
    if not (is_file and find_spec("bioio") and metadata.entry_points(group="bioio.readers")):
        return None
    from chunkplan._formats.makers.bioio import open_file

    return open_file(Path(str(place)), inner)


def files_at(text: str) -> Files:
    """What a format is taken to read. The path may go on inside a file."""
    if (path := local_path(text)) is None:
        return Files()
    path = path.absolute()
    with contextlib.suppress(OSError, ValueError):
        if path.exists():
            return Files((path,))
        for file in filter(Path.is_file, path.parents):
            return Files((file,), path.relative_to(file).as_posix())
    return Files()


def first_to_open(text: str, entries: Iterable[metadata.EntryPoint]) -> Any:
    """An array, a list of arrays or a source; None if all of them decline."""
    for entry in entries:
        try:
            if (opened := entry.load()(text)) is not None:
                return opened
        except ChunkplanError:
            raise
        except (Exception, SystemExit) as error:
            raise SourceError(
                f"the format {entry.name!r} ({entry.value}) failed: {describe(error)}"
            ) from error
    return None
