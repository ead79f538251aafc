"""The names, sizes and times of the files that a source reads."""

from __future__ import annotations

import contextlib
import hashlib
import itertools
import json
import os
import re
import stat
import sys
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
        self.as_version_1 = False
        """Whether a consolidated `zarr.json` counts by its size and time, as other files do."""

    def form(self, files: Files, opened_ns: int = 0) -> Form:
        paths = paths_in(files)
        stamps = [self._stamp(real_path(path)) for path in paths]
        changes = [_replaced_ns(files, paths), *(each.changed_ns for each in stamps)]
        self.is_stale |= 0 < opened_ns < max(changes)
        return [hashed([each.form for each in stamps]), files.part]

    def _stamp(self, path: Path) -> _Stamp:
        if path not in self._stamps:
            self._check()
            walk = _Walk(self._check)
            walk.add([path], "")
            if not path.exists():
                with contextlib.suppress(OSError):
                    walk.changed_ns = _changed_ns(path.parent.stat())
            content = None if self.as_version_1 else _consolidated_form(path)
            form = [str(path), content or f"{walk.total:x}"]
            self._stamps[path] = _Stamp(form, walk.changed_ns)
        return self._stamps[path]


def _consolidated_form(path: Path) -> str | None:
    """A group that lists its members is written again when it gains labels, and is no other."""
    if path.name != "zarr.json":
        return None
    with contextlib.suppress(OSError, ValueError):
        content = json.loads(path.read_bytes())
        if isinstance(content, dict) and content.pop("consolidated_metadata", None):
            return hashed(json.dumps(content, sort_keys=True))
    return None


class _Walk:
    """Sums a hash per file, which needs neither an order nor a list of them.

    Its loop over files is the only work in Python that an export does for each stored chunk.
    """

    def __init__(self, check: Check) -> None:
        self._check = check
        self._inside: set[str] = set()
        """The real paths of the folders that are being listed."""
        self.total = 0
        self.changed_ns = 0

    def add(self, entries: Iterable[Path | os.DirEntry[str]], folder: str) -> None:
        """`folder` is how their names start; the first path has none."""
        lines, times = [], [0]
        for entry in entries:
            name = folder and folder + entry.name
            try:
                status = entry.stat()
            except OSError:
                lines.append(f"{name}\0missing")
                continue
            if stat.S_ISDIR(status.st_mode):
                self._add_folder(os.fspath(entry), name, status, is_link=entry.is_symlink())
            else:
                lines.append(f"{name}\0{status.st_size} {status.st_mtime_ns}")
                times += status.st_mtime_ns, status.st_ctime_ns
        self._count_in(lines)
        self.changed_ns = max(self.changed_ns, _latest_ns(times))

    def _add_folder(self, path: str, name: str, status: os.stat_result, *, is_link: bool) -> None:
        if is_link:
            path = str(real_path(Path(path)))
            # A link upwards would go in circles, or take in all that lies beside the store.
            if any(Path(each).is_relative_to(path) for each in self._inside):
                return
        self._inside.add(path)
        littered_ns = 0
        try:
            listing = os.scandir(path)
        except OSError:
            self._count_in([f"{name}\0unreadable"])
        else:
            with listing:
                while entries := list(itertools.islice(listing, _ENTRIES_PER_CHECK)):
                    self._check()
                    # Most names are a chunk's number, which is quicker to tell.
                    litter = [
                        e for e in entries if not e.name.isdigit() and _IGNORED.fullmatch(e.name)
                    ]
                    self.add([e for e in entries if e not in litter], f"{name}/")
                    for entry in litter:
                        with contextlib.suppress(OSError):
                            littered_ns = max(littered_ns, _changed_ns(entry.stat()))
        self._inside.remove(path)
        # Only the folder's time shows that a chunk was deleted.
        if littered_ns < (changed_ns := _changed_ns(status)):
            self.changed_ns = max(self.changed_ns, changed_ns)

    def _count_in(self, lines: list[str]) -> None:
        encoding, errors = sys.getfilesystemencoding(), sys.getfilesystemencodeerrors()
        digests = [hashlib.sha256(line.encode(encoding, errors)).digest() for line in lines]
        self.total = sum(map(int.from_bytes, digests), self.total) % 2**256


def _changed_ns(status: os.stat_result) -> int:
    """A copy may keep an old mtime."""
    return _latest_ns([0, status.st_mtime_ns, status.st_ctime_ns])


def _latest_ns(times: list[int]) -> int:
    """One in the future would make every opening stale."""
    return max(filter(time.time_ns().__ge__, times))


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
