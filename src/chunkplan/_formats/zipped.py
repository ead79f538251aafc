"""A store in a zip file, such as OME-Zarr's .ozx, read where it lies."""

from __future__ import annotations

import os
import posixpath
import struct
import zipfile
from collections import defaultdict
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path

from chunkplan._errors import ChunkError, SourceError, describe
from chunkplan._formats import limits
from chunkplan._formats.place import Place
from chunkplan._formats.raw import DataFile

# Before each entry: a signature, and the lengths of its name and of its extra fields.
_HEADER = struct.Struct("<4s22xHH")
START = b"PK\3\4"
_ENCRYPTED = 1


class Archive:
    """The list of entries is read once. The file is open only while one of them is read."""

    def __init__(self, path: Path) -> None:
        self.path = path
        self._file = DataFile(path)
        try:
            with zipfile.ZipFile(path) as archive:
                listed = archive.infolist()
        except zipfile.BadZipFile:
            raise SourceError("it is a zip file that is cut short or damaged") from None
        # Of entries with one name, the last is the newest.
        self.entries = {
            each.filename.replace("\\", "/").removeprefix("./"): each for each in listed
        }

    @cached_property
    def folders(self) -> dict[str, set[str]]:
        """The folders in each folder."""
        folders = defaultdict(set)
        for path in {name.rpartition("/")[0] for name in self.entries}:
            while path:
                path, _, name = path.rpartition("/")
                if not name.startswith((".", "__MACOSX")):
                    folders[path].add(name)
        return dict(folders)

    def read(self, key: str, span: slice = slice(None)) -> bytes | None:
        """None if it is absent. A negative start counts from the end."""
        with self._file.open() as file:
            if (entry := self.entries.get(key)) is None:
                return None
            if entry.flag_bits & _ENCRYPTED:
                raise ChunkError(f"{self.path}/{key} is encrypted; unpack the zip file first")
            start, stop, _ = span.indices(entry.file_size)
            try:
                file.seek(entry.header_offset)
                signature, *lengths = _HEADER.unpack(file.read(_HEADER.size))
                if signature != START:
                    raise zipfile.BadZipFile("its header is not there")
                file.seek(sum(lengths), os.SEEK_CUR)
                if entry.compress_type == zipfile.ZIP_STORED and stop - start < entry.file_size:
                    # For a part of a shard, zipfile would read all that lies before it.
                    file.seek(start, os.SEEK_CUR)
                    return file.read(max(stop - start, 0))
                with zipfile.ZipExtFile(file, "r", entry) as content:
                    content.seek(start)
                    return content.read(max(stop - start, 0))
            except Exception as error:  # Each compression has errors of its own.
                raise ChunkError(f"{self.path}/{key} is not readable: {describe(error)}") from error


@dataclass(frozen=True)
class InZip(Place):
    archive: Archive
    key: str = ""

    def __truediv__(self, name: str) -> InZip:
        return InZip(self.archive, posixpath.normpath(f"/{self.key}/{name}").lstrip("/"))

    def __str__(self) -> str:
        return str(self.archive.path / self.key)

    @property
    def parts(self) -> tuple[str, ...]:
        return (self.archive.path.name, *filter(None, self.key.split("/")))

    def metadata(self) -> bytes | None:
        if (entry := self.archive.entries.get(self.key)) is None:
            return None
        limits.check_size(entry.file_size, self)
        return self.archive.read(self.key)

    def folders(self) -> list[str]:
        return list(self.archive.folders.get(self.key, ()))
