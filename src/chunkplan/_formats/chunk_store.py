"""The chunk files of one array. An absent one counts only while the array's metadata is there."""

from __future__ import annotations

import threading
import time
from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from functools import partial
from http import HTTPStatus
from typing import NamedTuple, TypeVar

from chunkplan._errors import ChunkError
from chunkplan._formats.download import Download, Reply
from chunkplan._formats.place import OnDisk, OnServer, Place
from chunkplan._formats.remote import Forbidden, NoRanges
from chunkplan._formats.server import Server
from chunkplan._formats.watch import changed, gone, watch_chunk_files, watch_file
from chunkplan._formats.zipped import InZip
from chunkplan._graph.versions import Evidence, checksum, current_evidence
from chunkplan._secrets import redacted

_T = TypeVar("_T")
# While chunks arrive, a server's metadata and its first chunk are checked again this often.
_RECHECK_SECONDS = 5.0
_ABSENT = "absent"


class Found(NamedTuple):
    key: str
    content: bytes


class ChunkStore(ABC):
    place: Place

    @abstractmethod
    def fetch(self, keys: Sequence[str], span: slice = slice(None)) -> Found | None:
        """The first of a chunk's possible keys that is there, or None if the chunk is absent.

        A negative start counts from the end.
        """

    def part(self, key: str, start: int, size: int) -> bytes:
        """Bytes that a shard's index points at."""
        found = self.fetch([key], slice(start, start + size))
        if found is None:
            raise changed(self.place / key)
        if len(found.content) != size:
            raise ChunkError(f"{self.place / key} is cut short")
        return found.content

    def index(self, key: str, span: slice, decode: Callable[[bytes], _T]) -> _T | None:
        """A shard's index, which would otherwise travel again with every chunk."""

        def load() -> _T | None:
            found = self.fetch([key], span)
            return None if found is None else decode(found.content)

        return current_evidence().cached((self.place, key, span.start, span.stop), load)


def chunk_store(place: Place, metadata: Place) -> ChunkStore:
    """`metadata` is the file that says how the chunks in `place` are to be read."""
    if isinstance(place, OnServer) and isinstance(metadata, OnServer):
        return _ServedStore(place, metadata)
    if isinstance(place, InZip):
        return _ZipStore(place)
    assert isinstance(place, OnDisk)
    assert isinstance(metadata, OnDisk)
    return DiskStore(place, metadata)


class DiskStore(ChunkStore):
    place: OnDisk

    def __init__(self, place: OnDisk, metadata: OnDisk) -> None:
        self.place = place
        self._metadata = metadata
        self._content = metadata.metadata()
        self._checked_since_ns = -1

    def watch(self) -> None:
        """Before chunks are read. The metadata's file is checked again after them."""
        watch_file(self._metadata.path)
        # Within a version it stays the same file, which `watch_file` sees to.
        if (since_ns := current_evidence().version.since_ns) != self._checked_since_ns:
            if self._metadata.metadata() != self._content:
                raise changed(self._metadata)
            self._checked_since_ns = since_ns

    def fetch(self, keys: Sequence[str], span: slice = slice(None)) -> Found | None:
        self.watch()
        found = None
        for key in keys:
            if (content := (self.place / key).fetch(span)) is not None:
                found = Found(key, content)
                break
        path = f"{self.place}/{keys[0] if found is None else found.key}"
        watch_chunk_files(path, lambda: [path])
        return found


class _ZipStore(ChunkStore):
    place: InZip

    def __init__(self, place: InZip) -> None:
        self.place = place

    def fetch(self, keys: Sequence[str], span: slice = slice(None)) -> Found | None:
        for key in keys:
            if (content := self.place.archive.read((self.place / key).key, span)) is not None:
                return Found(key, content)
        return None


class Receipt(NamedTuple):
    """What a server sent for some bytes of a file."""

    server: Server
    key: str
    start: int | None
    stop: int | None
    tag: str | None
    checksum: int | None

    @classmethod
    def of(cls, server: Server, key: str, span: slice, reply: Reply) -> Receipt:
        if reply.content is None:
            return cls(server, key, span.start, span.stop, _ABSENT, None)
        return cls(server, key, span.start, span.stop, reply.tag, checksum(reply.content))

    def is_current(self, tag_now: Callable[[Server, str], str | None]) -> bool:
        """By its tag, or where that does not say so by downloading it again."""
        if self.tag is not None and tag_now(self.server, self.key) == self.tag:
            return True
        content = _asked(self.server, self.key, slice(self.start, self.stop)).content
        return self.checksum == (None if content is None else checksum(content))


def tag_of(server: Server, key: str) -> str | None:
    try:
        reply = _asked(server, key, slice(0, 1))
    except NoRanges:
        return None
    return _ABSENT if reply.content is None else reply.tag


def _asked(server: Server, key: str, span: slice) -> Reply:
    try:
        return server.download(key, span).result()
    except Forbidden:
        return Reply(None)


class _ServedStore(ChunkStore):
    place: OnServer

    def __init__(self, place: OnServer, metadata: OnServer) -> None:
        self.place = place
        self._server = place.server
        self._folder = f"{place.key}/" if place.key else ""
        self._metadata = metadata
        self._probe: Download | None = metadata.first_download()
        """The latest download of the metadata, unless it failed."""
        self._opened = self._probe.result()
        self._rechecked_at = time.monotonic()
        self._lock = threading.Lock()

    def fetch(self, keys: Sequence[str], span: slice = slice(None)) -> Found | None:
        evidence = current_evidence()
        version = evidence.version
        probe = self._probe_since(max(version.doubted_at, time.monotonic() - _RECHECK_SECONDS))
        key, reply, refusal = self._first_of(keys, span)
        if reply.content is None:
            # An outage may end before the metadata is asked for, so the chunk is asked for twice.
            self._check_metadata(self._probe_since(time.monotonic()))
            if not all(map(self._is_absent, keys)):
                key, reply, refusal = self._first_of(keys, span)
        else:
            self._check_metadata(probe)
        for each in keys if reply.content is None else [key]:
            self._note(Receipt.of(self._server, self._folder + each, span, reply), evidence)
        if refusal is not None:
            raise refusal
        return None if reply.content is None else Found(key, reply.content)

    def _first_of(self, keys: Sequence[str], span: slice) -> tuple[str, Reply, Forbidden | None]:
        refusal = None
        for key in keys:
            try:
                reply = self._server.download(self._folder + key, span).result()
            except Forbidden as error:
                refusal = refusal or error
                continue
            if reply.content is not None:
                return key, reply, None
        return keys[0], Reply(None), refusal

    def _is_absent(self, key: str) -> bool:
        status = self._server.status_of(self._folder + key)
        if status == HTTPStatus.NO_CONTENT:
            raise ChunkError(f"{redacted(str(self.place / key))}: No Content [HTTP code 204]")
        return status == HTTPStatus.NOT_FOUND

    def _note(self, receipt: Receipt, evidence: Evidence) -> None:
        version = evidence.version
        first = version.first_seen((self, receipt.key), receipt)
        # Another part of the file, such as a shard's index, may be of an earlier one.
        is_same_part = (first.start, first.stop) == (receipt.start, receipt.stop)
        if first.checksum != receipt.checksum if is_same_part else first.tag != receipt.tag:
            self._check(first)
        earliest = version.first_seen(self, receipt)
        if earliest is receipt:
            version.receipts.append(
                Receipt.of(self._server, self._metadata.key, slice(None), self._opened)
            )
        elif (now := time.monotonic()) > self._rechecked_at + _RECHECK_SECONDS:
            self._rechecked_at = now
            self._check(earliest)
        evidence.requests[receipt[:4]] = partial(self._check, receipt)
        version.receipts.append(receipt)

    def _check(self, receipt: Receipt) -> None:
        if receipt.is_current(tag_of):
            return
        # An outage is no change.
        self._check_metadata(self._probe_since(time.monotonic()))
        if not receipt.is_current(tag_of):
            raise changed(self._server.url(receipt.key))

    def _probe_since(self, moment: float) -> Download:
        with self._lock:
            if self._probe is None or self._probe.begun_at < moment:
                self._probe = self._server.download(self._metadata.key)
            return self._probe

    def _check_metadata(self, probe: Download) -> None:
        content = None
        try:
            content = probe.result().content
        except Forbidden as error:
            # It must not pass for the refusal of an absent chunk.
            raise ChunkError(f"the array may no longer be read: {error}") from None
        finally:
            if content is None:
                self._probe = None
        if content is None:
            raise gone(self._metadata)
        if content != self._opened.content:
            raise changed(self._metadata)
