"""A `Place` is a file or a folder on disk, in a zip file or on a server. `located` finds one."""

from __future__ import annotations

import itertools
import os
import posixpath
import re
import string
import struct
import unicodedata
import zipfile
from abc import ABC, abstractmethod
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from contextvars import copy_context
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any, TypeVar
from urllib.parse import SplitResult, quote, unquote, urlsplit

from chunkplan._errors import ChunkError, SourceError, describe
from chunkplan._files import expanded
from chunkplan._formats.metadata import check_size, parse_json
from chunkplan._formats.raw import DataFile
from chunkplan._formats.server import SCHEMES, Download, Forbidden, Server, Unauthorized
from chunkplan._formats.voxels import DECODING_PACE, REMOTE_PACE
from chunkplan._graph.source import is_collecting

_T = TypeVar("_T")
_R = TypeVar("_R")
MAX_CHARACTERS = 8192
"""The longest path or URL. Neither file systems nor servers take more."""
STORE_SUFFIXES = (".zarr", ".n5")
_NOT_A_FILE = (FileNotFoundError, NotADirectoryError, IsADirectoryError)
_PROBES_PER_ROUND = 8
_SLOW_METADATA_SECONDS = 1
_SCHEME = re.compile(r"([a-z][\w+.-]+)://", re.IGNORECASE)
# How Neuroglancer says what a URL holds. We find that out for ourselves.
_FORMAT_HINT = re.compile(
    r"^(?:precomputed|zarr[23]?|n5)://|\|(?:zarr[23]?|n5|neuroglancer-precomputed):$"
)
_METADATA_FILE = re.compile(r"zarr\.json|\.z(array|attrs|group|metadata)|attributes\.json|info")
# Before each zip entry: a signature, and the lengths of its name and of its extra fields.
_ZIP_HEADER = struct.Struct("<4s22xHH")
ZIP_START = b"PK\3\4"
_ENCRYPTED = 1


class Place(ABC):
    """A file or a folder, which need not exist. `place / name` is another."""

    pace = DECODING_PACE
    """The pace for chunks here that are fetched and decoded one by one."""

    @abstractmethod
    def __truediv__(self, name: str) -> Place: ...

    @property
    @abstractmethod
    def parts(self) -> tuple[str, ...]: ...

    @abstractmethod
    def metadata(self) -> bytes | None:
        """Return a small file's content, or None if there is no such file."""

    @abstractmethod
    def fetch(self, span: slice = slice(None)) -> bytes | None:
        """Return a span of a file, or None if it is absent. The start may be negative."""

    @abstractmethod
    def folders(self) -> list[str]:
        """Return the names of the folders inside, as far as they can be listed."""

    def prefetch(self, *names: str) -> None:  # noqa: B027
        """Ask early for metadata that may be needed, so that the answers come side by side."""

    def each(self, work: Callable[[_T], _R], items: Iterable[_T]) -> list[_R]:
        """Call a function that reads metadata on each item, side by side where that helps."""
        return list(map(work, items))

    @property
    def name(self) -> str:
        return self.parts[-1]

    def ancestors(self, max_count: int) -> Iterator[tuple[Place, str]]:
        """Yield the folders above, nearest first, each with the path from it to here."""
        for depth in range(1, min(max_count, len(self.parts) - 1) + 1):
            yield self / "/".join([".."] * depth), "/".join(self.parts[-depth:])

    def json(self, name: str) -> dict[str, Any] | None:
        content = (self / name).metadata()
        return None if content is None else parse_json(content, self / name)

    def numbered(self, pattern: str, max_count: int) -> range:
        """Return the numbers from 0 for which a metadata file exists, with no listing."""
        for count in range(max_count + 2):
            if count % _PROBES_PER_ROUND == 0:
                self.prefetch(*map(pattern.format, range(count, count + _PROBES_PER_ROUND)))
            if (self / pattern.format(count)).metadata() is None:
                break
        return range(count)

    @property
    def title(self) -> str:
        """The name for a layer. It starts at the store's, as members are often just numbers."""
        stores = [i for i, part in enumerate(self.parts) if part.lower().endswith(STORE_SUFFIXES)]
        named = [i for i, part in enumerate(self.parts) if len(part) > 2 and not part.isdigit()]
        return "/".join(self.parts[(stores or named or [-1])[-1] :])


@dataclass(frozen=True)
class OnDisk(Place):
    """A place in the file system."""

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
        check_size(self.path.stat().st_size, self)
        return self.path.read_bytes()

    def fetch(self, span: slice = slice(None)) -> bytes | None:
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
    """A key on a web server or in a bucket."""

    server: Server
    key: str
    pace = REMOTE_PACE

    def __truediv__(self, name: str) -> OnServer:
        return OnServer(self.server, posixpath.normpath(f"/{self.key}/{name}").lstrip("/"))

    def __str__(self) -> str:
        return self.server.url(self.key)

    @property
    def parts(self) -> tuple[str, ...]:
        return (self.server.host.rpartition("@")[2], *filter(None, self.key.split("/")))

    def prefetch(self, *names: str) -> None:
        for name in names:
            (self / name).first_download()

    def first_download(self) -> Download:
        """Return the download of this metadata file, which is made once for an opening."""
        if (download := self.server.metadata.get(self.key)) is None:
            download = self.server.metadata[self.key] = Download(self.server, self.key)
        return download

    def metadata(self) -> bytes | None:
        download = self.first_download()
        try:
            download.future.exception(timeout=_SLOW_METADATA_SECONDS)
        except TimeoutError:
            # tensorstore tells a size only when all has arrived.
            check_size(self.server.size_of(self.key), self)
        content = None
        try:
            content = download.result().content
        except (Forbidden, Unauthorized) as error:
            self.server.refusal = str(error)
        finally:
            # Some metadata is read with the chunks, which can be retried.
            if content is None and is_collecting():
                self.server.metadata.pop(self.key, None)
        check_size(len(content or b""), self)
        return content

    def fetch(self, span: slice = slice(None)) -> bytes | None:
        return Download(self.server, self.key, span).result().content

    def folders(self) -> list[str]:
        return self.server.folders_in(self.key)

    def each(self, work: Callable[[_T], _R], items: Iterable[_T]) -> list[_R]:
        pool = ThreadPoolExecutor(REMOTE_PACE.slots, "chunkplan-opener")
        try:
            futures = [pool.submit(copy_context().run, work, item) for item in items]
            return [future.result() for future in futures]
        finally:
            pool.shutdown(cancel_futures=True)


@dataclass(frozen=True)
class InZip(Place):
    """A place in a zip file, such as OME-Zarr's .ozx, which is read without unpacking it."""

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
        check_size(entry.file_size, self)
        return self.fetch()

    def fetch(self, span: slice = slice(None)) -> bytes | None:
        return self.archive.read(self.key, span)

    def folders(self) -> list[str]:
        return list(self.archive.folders.get(self.key, ()))


class Archive:
    """A zip file. Its list of entries is read once, and it is open only during a read."""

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
        """The names of the folders in each folder."""
        folders = defaultdict(set)
        for path in {name.rpartition("/")[0] for name in self.entries}:
            while path:
                path, _, name = path.rpartition("/")
                if not name.startswith((".", "__MACOSX")):
                    folders[path].add(name)
        return dict(folders)

    def read(self, key: str, span: slice) -> bytes | None:
        with self._file.open() as file:
            if (entry := self.entries.get(key)) is None:
                return None
            if entry.flag_bits & _ENCRYPTED:
                raise ChunkError(f"{self.path}/{key} is encrypted; unpack the zip file first")
            start, stop, _ = span.indices(entry.file_size)
            try:
                file.seek(entry.header_offset)
                signature, *lengths = _ZIP_HEADER.unpack(file.read(_ZIP_HEADER.size))
                if signature != ZIP_START:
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


def paths_of(places: Iterable[Place]) -> tuple[Path, ...]:
    """Return the paths of those places that are on disk."""
    return tuple(place.path for place in places if isinstance(place, OnDisk))


def located(text: str) -> tuple[Place, str]:
    """Return the last place on a path that exists, and the rest: a member or a pattern."""
    if not text:
        raise SourceError("the path is empty")
    scheme = {"gcs": "gs"}.get(scheme_of(text), scheme_of(text))
    if scheme in SCHEMES:
        return _on_server(scheme, text)
    if (path := local_path(text)) is None:
        raise SourceError(f"{scheme}:// is not supported")
    return _on_disk(path.absolute())


def scheme_of(text: str) -> str:
    match = _SCHEME.match(text)
    return match[1].lower() if match else ""


def url_parts(text: str) -> SplitResult:
    try:
        return urlsplit(text)
    except ValueError:
        raise SourceError("what follows :// is not a valid name or address") from None


def cleaned(text: str) -> str:
    """Strip the quotes, spaces and format hints that copying may have put around a path."""
    bare = text.strip().strip("\"'")
    if bare != text and _exists(Path(text)):
        return text
    # Java writes a file URL with one slash.
    return re.sub(r"^file:/(?!/)", "file:///", _FORMAT_HINT.sub("", bare))


def local_path(text: str) -> Path | None:
    """Return the path that was typed, pasted or dropped, or None for a URL that is no file's."""
    text = cleaned(text)
    if scheme_of(text) == "file":
        from urllib.request import url2pathname

        host, slash, path = text[len("file://") :].partition("/")
        text = url2pathname(f"{'' if host in ('', 'localhost') else '//' + host}{slash}{path}")
    elif scheme_of(text):
        return None
    with suppress(UnicodeError):
        if b"\0" not in os.fsencode(text):
            return expanded(text)
    raise SourceError("the path has a character that no file's name can have")


def anchored(text: str) -> str:
    """Return the spelling of a path or URL that means the same from any working folder."""
    if (path := local_path(text)) is None:
        return cleaned(text)
    return str(path.resolve() if ".." in path.parts else path.absolute())


def _on_server(scheme: str, text: str) -> tuple[Place, str]:
    url = url_parts(text)
    if not url.netloc:
        raise SourceError("it names no host or bucket")
    is_web = scheme.startswith("http")
    key = unquote(url.path) if is_web else text.partition(url.netloc + "/")[2]
    # As a browser does. With a space in it, nothing would show where a URL ends in a message.
    query = quote(url.query * is_web, string.punctuation)
    root = OnServer(Server(scheme, url.netloc.replace(" ", "%20"), query), "")
    key, inner = re.fullmatch(r"(?is)(.*?(?:\.xml(?=/setup\d)|$))/?(.*)", key).groups()  # type: ignore[union-attr]
    return _holder(root / key), inner.strip("/")


def _on_disk(path: Path) -> tuple[Place, str]:
    path = path.resolve() if ".." in path.parts else path
    for known in (path, *path.parents):
        # macOS and its network drives keep accents apart from their letters.
        others = (Path(unicodedata.normalize(form, str(known))) for form in ("NFC", "NFD"))
        spellings = itertools.chain([known], others)
        if (found := next(filter(_exists, spellings), None)) is not None:
            inner = "/".join(path.parts[len(known.parts) :])
            return (OnDisk(found) if inner or found.is_dir() else _holder(OnDisk(found))), inner
    raise SourceError("no such file or folder")


def _exists(path: Path) -> bool:
    try:
        return path.exists()
    except (OSError, ValueError):
        return False


def _holder(place: Place) -> Place:
    """Return the array or group that a metadata file describes, or else the place itself."""
    if _METADATA_FILE.fullmatch(place.name):
        place = place / ".."
    if place.parts[-2:] == ("OME", "METADATA.ome.xml"):
        return place / "../.."
    return place / ".." if place.name == "OME" and place.json(".zgroup") is not None else place
