"""A file or a folder, on disk or on a server."""

from __future__ import annotations

import os
import posixpath
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextvars import copy_context
from dataclasses import dataclass
from pathlib import Path
from typing import Any, TypeVar

from chunkplan._errors import ChunkError, SourceError
from chunkplan._formats import limits
from chunkplan._formats.download import Download
from chunkplan._formats.remote import Forbidden, Unauthorized
from chunkplan._formats.server import Server
from chunkplan._formats.voxels import DECODED_IN_CALL, REMOTE
from chunkplan._graph.versions import is_collecting

_T = TypeVar("_T")
_R = TypeVar("_R")
STORE_SUFFIXES = (".zarr", ".n5")
_NOT_A_FILE = (FileNotFoundError, NotADirectoryError, IsADirectoryError)
_PROBES_PER_ROUND = 8
_SLOW_METADATA_SECONDS = 1


class Place(ABC):
    pace = DECODED_IN_CALL
    """For chunks that are fetched and decoded one by one."""

    @abstractmethod
    def __truediv__(self, name: str) -> Place: ...

    @property
    @abstractmethod
    def parts(self) -> tuple[str, ...]: ...

    @abstractmethod
    def metadata(self) -> bytes | None:
        """A small file's content, or None if there is no such file."""

    @abstractmethod
    def folders(self) -> list[str]:
        """The names of the folders inside, as far as they can be listed."""

    def expect(self, *names: str) -> None:  # noqa: B027
        """Ask early for metadata that may be needed, so that the answers come side by side."""

    def each(self, work: Callable[[_T], _R], items: Iterable[_T]) -> list[_R]:
        """Do work that reads metadata, side by side where that helps."""
        return list(map(work, items))

    @property
    def name(self) -> str:
        return self.parts[-1]

    def ancestors(self, most: int) -> Iterator[tuple[Place, str]]:
        """The folders above, nearest first, each with the path from it to here."""
        for depth in range(1, min(most, len(self.parts) - 1) + 1):
            yield self / "/".join([".."] * depth), "/".join(self.parts[-depth:])

    def json(self, name: str) -> dict[str, Any] | None:
        content = (self / name).metadata()
        return None if content is None else limits.parsed_json(content, self / name)

    def numbered(self, pattern: str, most: int) -> range:
        """The numbers from 0 for which a metadata file exists. A server cannot be listed."""
        for count in range(most + 2):
            if count % _PROBES_PER_ROUND == 0:
                self.expect(*map(pattern.format, range(count, count + _PROBES_PER_ROUND)))
            if (self / pattern.format(count)).metadata() is None:
                break
        return range(count)

    @property
    def title(self) -> str:
        """Members are often just numbered, so it starts at the store's own name."""
        stores = [i for i, part in enumerate(self.parts) if part.lower().endswith(STORE_SUFFIXES)]
        named = [i for i, part in enumerate(self.parts) if len(part) > 2 and not part.isdigit()]
        return "/".join(self.parts[(stores or named or [-1])[-1] :])


@dataclass(frozen=True)
class OnDisk(Place):
    path: Path

    def __truediv__(self, name: str) -> OnDisk:
        path = self.path / name
        return OnDisk(Path(os.path.normpath(path)) if ".." in name else path)

    def __str__(self) -> str:
        return str(self.path)

    @property
    def parts(self) -> tuple[str, ...]:
        return self.path.parts

    def metadata(self) -> bytes | None:
        if not self.path.is_file():
            return None
        limits.check_size(self.path.stat().st_size, self)
        return self.path.read_bytes()

    def fetch(self, span: slice = slice(None)) -> bytes | None:
        """None if it is absent. A negative start counts from the end."""
        try:
            with self.path.open("rb") as file:
                start, stop, _ = span.indices(os.fstat(file.fileno()).st_size)
                file.seek(start)
                return file.read(max(stop - start, 0))
        except _NOT_A_FILE:
            if self.path.is_symlink():
                raise ChunkError(f"{self} is a link to a file that is not there") from None
            return None

    def folders(self) -> list[str]:
        try:
            with os.scandir(self.path) as entries:
                return [e.name for e in entries if e.is_dir() and not e.name.startswith(".")]
        except (*_NOT_A_FILE, PermissionError):
            return []


@dataclass(frozen=True)
class OnServer(Place):
    server: Server
    key: str
    pace = REMOTE

    def __truediv__(self, name: str) -> OnServer:
        return OnServer(self.server, posixpath.normpath(f"/{self.key}/{name}").lstrip("/"))

    def __str__(self) -> str:
        return self.server.url(self.key)

    @property
    def parts(self) -> tuple[str, ...]:
        return (self.server.host.rpartition("@")[2], *filter(None, self.key.split("/")))

    def expect(self, *names: str) -> None:
        for name in names:
            (self / name).first_download()

    def first_download(self) -> Download:
        """Of a metadata file, for this opening."""
        if (download := self.server.metadata.get(self.key)) is None:
            download = self.server.metadata[self.key] = self.server.download(self.key)
        return download

    def metadata(self) -> bytes | None:
        download = self.first_download()
        try:
            download.future.exception(timeout=_SLOW_METADATA_SECONDS)
        except TimeoutError:
            # tensorstore tells a size only when all has arrived.
            limits.check_size(self.server.size_of(self.key), self)
        content = None
        try:
            content = download.result().content
        except (Forbidden, Unauthorized) as error:
            self.server.refusal = str(error)
        finally:
            # Some metadata is read with the chunks, which can be retried.
            if content is None and is_collecting():
                self.server.metadata.pop(self.key, None)
        limits.check_size(len(content or b""), self)
        return content

    def folders(self) -> list[str]:
        return self.server.folders_in(self.key)

    def each(self, work: Callable[[_T], _R], items: Iterable[_T]) -> list[_R]:
        pool = ThreadPoolExecutor(REMOTE.slots, "chunkplan-opener")
        try:
            futures = [pool.submit(copy_context().run, work, item) for item in items]
            return [future.result() for future in futures]
        finally:
            pool.shutdown(cancel_futures=True)


def paths_of(places: Iterable[Place]) -> tuple[Path, ...]:
    """Of those that are on disk."""
    return tuple(place.path for place in places if isinstance(place, OnDisk))


def on_disk(place: Place, what: str) -> Path:
    if not isinstance(place, OnDisk):
        raise SourceError(f"{what} is read from disk only; download it, or mount its folder")
    return place.path
