"""The names, sizes and times of the files that a source reads."""

from __future__ import annotations

import contextlib
import hashlib
import os
import re
import stat
import time
from collections.abc import Iterable
from pathlib import Path
from typing import NamedTuple

from chunkplan._export.litter import LITTER
from chunkplan._export.provenance.canonical import Check, Form, hashed, real_path
from chunkplan._graph.source import Files

# Besides litter, what editors and writers keep. It is no part of a source, but is never deleted.
_IGNORED = re.compile(rf"{LITTER}|\.ipynb_checkpoints|\.nfs[0-9a-f]+|.*\.__lock|.*\.partial")
_ENTRIES_PER_CHECK = 256


def paths_in(files: Files) -> list[Path]:
    """As they were named, in an order that is the same in every process."""
    linked: set[Path] = set()
    # A file that has gone, or is broken, shows in its stamp and fails when it is read.
    with contextlib.suppress(Exception):
        linked = set(map(real_path, files.linked() if files.linked else ()))
    return [*files.paths, *sorted(linked and linked - set(map(real_path, files.paths)))]


class _Stamp(NamedTuple):
    form: Form
    changed_ns: int


class FilePrinter:
    def __init__(self, check: Check) -> None:
        self._check = check
        self._stamps: dict[Path, _Stamp] = {}
        self.is_stale = False

    def form(self, files: Files, opened_ns: int = 0) -> Form:
        paths = paths_in(files)
        stamps = [self._stamp(real_path(path)) for path in paths]
        changes = [_replaced_ns(files, paths), *(each.changed_ns for each in stamps)]
        self.is_stale |= 0 < opened_ns < max(changes)
        return [hashed([each.form for each in stamps]), files.part]

    def _stamp(self, path: Path) -> _Stamp:
        if path not in self._stamps:
            walk = _Walk(self._check)
            walk.add(path, "")
            if not path.exists():
                with contextlib.suppress(OSError):
                    walk.changed_ns = _changed_ns(path.parent.stat())
            self._stamps[path] = _Stamp([str(path), f"{walk.total:x}"], walk.changed_ns)
        return self._stamps[path]


class _Walk:
    """Sums a hash per file, which needs neither an order nor a list of them."""

    def __init__(self, check: Check) -> None:
        self._check, self._count = check, 0
        self._inside: set[Path] = set()
        """The real paths of the folders that are being listed."""
        self.total = self.changed_ns = 0

    def add(self, entry: Path | os.DirEntry[str], name: str) -> None:
        if self._count % _ENTRIES_PER_CHECK == 0:
            self._check()
        self._count += 1
        try:
            status = entry.stat()
        except OSError:
            self._count_in(name, "missing")
            return
        if stat.S_ISDIR(status.st_mode):
            self._add_folder(Path(entry), name, status, is_link=entry.is_symlink())
        else:
            self._count_in(name, f"{status.st_size} {status.st_mtime_ns}")
            self.changed_ns = max(self.changed_ns, _changed_ns(status))

    def _add_folder(self, path: Path, name: str, status: os.stat_result, *, is_link: bool) -> None:
        path = real_path(path) if is_link else path
        # A link upwards would go in circles, or take in all that lies beside the store.
        if is_link and any(each.is_relative_to(path) for each in self._inside):
            return
        self._inside.add(path)
        littered_ns = 0
        with contextlib.ExitStack() as stack:
            try:
                entries: Iterable[os.DirEntry[str]] = stack.enter_context(os.scandir(path))
            except OSError:
                entries = ()
                self._count_in(name, "unreadable")
            for entry in entries:
                if _IGNORED.fullmatch(entry.name) is None:
                    self.add(entry, f"{name}/{entry.name}")
                else:
                    with contextlib.suppress(OSError):
                        littered_ns = max(littered_ns, _changed_ns(entry.stat()))
        self._inside.remove(path)
        # Only the folder's time shows that a chunk was deleted.
        if littered_ns < _changed_ns(status):
            self.changed_ns = max(self.changed_ns, _changed_ns(status))

    def _count_in(self, name: str, state: str) -> None:
        line = os.fsencode(f"{name}\0{state}")
        self.total = (self.total + int.from_bytes(hashlib.sha256(line).digest())) % 2**256


def _changed_ns(status: os.stat_result) -> int:
    """A copy may keep an old mtime. One in the future would make every opening stale."""
    now = time.time_ns()
    return max(each for each in (0, status.st_mtime_ns, status.st_ctime_ns) if each <= now)


def _replaced_ns(files: Files, paths: list[Path]) -> int:
    """When a link on the way last changed, or another store was moved into this one's place."""
    latest = 0
    for path in {*paths, *files.around, *(each for p in files.paths for each in p.parents)}:
        with contextlib.suppress(OSError):
            status = path.lstat()
            is_moved = path in files.around and status.st_ctime_ns != status.st_mtime_ns
            if is_moved or stat.S_ISLNK(status.st_mode):
                latest = max(latest, _changed_ns(status))
    return latest
