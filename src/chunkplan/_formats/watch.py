"""Notice that a file on disk has changed since its source's version began."""

from __future__ import annotations

import os
import time
from collections.abc import Callable, Iterable
from contextlib import suppress
from functools import partial

from chunkplan._errors import Changed, ChunkError
from chunkplan._graph.versions import Version, current_evidence
from chunkplan._secrets import redacted

_ABSENT = (FileNotFoundError, NotADirectoryError)


def changed(what: object) -> Changed:
    name = redacted(str(what), is_address=True)
    return Changed(f"{name} has changed since it was opened; open it again")


def gone(what: object) -> ChunkError:
    return ChunkError(f"{redacted(str(what), is_address=True)} is no longer there")


def watch_file(path: str | os.PathLike[str]) -> None:
    """Check a file that must be there: now, after this read, and before its chunks are reused."""
    evidence = current_evidence()
    name = os.fspath(path)
    evidence.files[name] = check = partial(_check_file, name, evidence.version)
    check()


def watch_chunk_files(key: object, paths: Callable[[], Iterable[str]]) -> None:
    """Check files that may be absent, after this read and before its chunks are reused."""
    evidence = current_evidence()
    evidence.files[key] = _ChunkFiles(paths, evidence.version.since_ns).check


def _check_file(path: str, version: Version) -> None:
    try:
        status = os.stat(path)  # noqa: PTH116
    except _ABSENT:
        raise gone(path) from None
    # A file that was moved here with its folder is old by the clock.
    stamp = status.st_size, status.st_mtime_ns
    if version.first_seen(path, stamp) != stamp or _is_newer(status, version.since_ns):
        raise changed(path)


class _ChunkFiles:
    def __init__(self, paths: Callable[[], Iterable[str]], since_ns: int) -> None:
        self._paths = paths
        self._since_ns = since_ns
        self._stamp: int | None = None
        """As they were when first checked. It shows a change even if their clock is behind ours."""

    def check(self) -> None:
        stamp = 0
        absent: set[str] = set()
        for path in self._paths():
            try:
                status = os.stat(path)  # noqa: PTH116
            except _ABSENT:
                self._check_above(path, absent)
                continue
            if _is_newer(status, self._since_ns):
                raise changed(path)
            stamp += status.st_mtime_ns + status.st_size
        if self._stamp not in (None, stamp):
            raise changed(os.path.commonpath(list(self._paths())))
        self._stamp = stamp

    def _check_above(self, path: str, done: set[str]) -> None:
        """The time of the nearest folder that is there shows a deletion."""
        while (path := os.path.dirname(path)) not in done:  # noqa: PTH120
            done.add(path)
            with suppress(*_ABSENT):
                if _is_newer(os.stat(path), self._since_ns):  # noqa: PTH116
                    raise changed(path)
                return


def _is_newer(status: os.stat_result, since_ns: int) -> bool:
    """A copy may keep an old mtime. A time in the future is another clock's, and says nothing."""
    if status.st_ctime_ns <= since_ns and status.st_mtime_ns <= since_ns:
        return False
    now_ns = time.time_ns()
    return since_ns < status.st_ctime_ns <= now_ns or since_ns < status.st_mtime_ns <= now_ns
