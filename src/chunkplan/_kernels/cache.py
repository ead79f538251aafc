"""Compiled kernels: those that this process has ready, and those on disk."""

from __future__ import annotations

import contextlib
import hashlib
import os
import re
import stat
import threading
import time
import uuid
from collections import OrderedDict
from collections.abc import Callable, Hashable, Iterator
from pathlib import Path
from typing import Any, TypeVar

import platformdirs

from chunkplan._digest import digest

_T = TypeVar("_T")
_CHECKSUM_BYTES = 32
_MAX_READY = 512
_MAX_DISK_BYTES = 128 * 2**20
# A smaller file counts as this much, which bounds their number too.
_MIN_FILE_BYTES = 32 * 2**10
_COMPILES_PER_PRUNING = 64
# Ours, those that a killed process was writing, and CuPy's.
_ENTRY_NAME = re.compile(r"[0-9a-f]{32}(\.part)?|\w+\.cubin")

spares_interpreter = threading.Event()
"""Set when a window opens. From then on numba compiles in a child process, and spares the GIL."""

_ready: OrderedDict[Hashable, Any] = OrderedDict()
"""The kernels in memory, the least recently used first."""
_building: dict[Hashable, threading.Lock] = {}
_unclaimed_seconds: dict[Hashable, float] = {}
_compiling = threading.Lock()
_compiles = 0


def kernel_for(key: Hashable, build: Callable[[], _T]) -> _T:
    """Build a kernel once, however many workers ask for it at the same time.

    Only the latest are kept, so whoever keeps a kernel's address must keep the kernel too.
    """
    kernel: _T | None = ready(key)
    if kernel is not None:
        return kernel
    try:
        with _building.setdefault(key, threading.Lock()):
            if (kernel := ready(key)) is None:
                start = time.perf_counter()
                kernel = build()
                _unclaimed_seconds[key] = time.perf_counter() - start
                _ready[key] = kernel
    finally:
        _building.pop(key, None)
    if len(_ready) > _MAX_READY:
        _unclaimed_seconds.pop(_ready.popitem(last=False)[0], None)
    return kernel


def ready(key: Hashable) -> Any:
    """Return the kernel, or None if it has not been built. It never waits."""
    try:
        _ready.move_to_end(key)
    except KeyError:
        return None
    return _ready.get(key)


def claim_seconds(key: Hashable) -> float:
    """Return how long the kernel took to compile or load, to the first who asks, and then 0."""
    return _unclaimed_seconds.pop(key, 0.0)


@contextlib.contextmanager
def compiling() -> Iterator[None]:
    """Wrap each compile. Compiles take turns, while kernels that are on disk load regardless."""
    global _compiles
    with _compiling:
        if _compiles % _COMPILES_PER_PRUNING == 0:
            _prune()
        yield
        _compiles += 1


def is_compiling() -> bool:
    return _compiling.locked()


def compile_count() -> int:
    return _compiles


def load(key: object) -> bytes | None:
    """Return an entry, or None if it is missing, damaged or open to others: it is run as code."""
    path = _folder() / digest(key)
    try:
        with path.open("rb") as file:
            if not _is_private(os.fstat(file.fileno())):
                return None
            entry = file.read()
    except OSError:
        return None
    with contextlib.suppress(OSError):
        os.utime(path)
    content = entry[_CHECKSUM_BYTES:]
    return content if entry[:_CHECKSUM_BYTES] == _checksum(key, content) else None


def store(key: object, content: bytes) -> None:
    """Write an entry, of which other processes see all or none. Failing to write is no error."""
    partial = _folder() / f"{uuid.uuid4().hex}.part"
    try:
        private_folder()
        partial.touch(mode=0o600, exist_ok=False)
        partial.write_bytes(_checksum(key, content) + content)
        partial.replace(partial.with_name(digest(key)))
    except OSError:
        with contextlib.suppress(OSError):
            partial.unlink()


def private_folder() -> Path:
    """Make the cache's folder and close it to other users, or raise `OSError`."""
    folder = _folder()
    folder.mkdir(mode=0o700, parents=True, exist_ok=True)
    if not _is_private(folder.stat()):
        folder.chmod(0o700)
    if not _is_private(folder.stat()):
        raise PermissionError(f"{folder} is open to other users")
    return folder


def _is_private(status: os.stat_result) -> bool:
    if not hasattr(os, "geteuid"):
        # Windows has no such modes, and a user's cache folder is private there.
        return True
    return status.st_uid == os.geteuid() and not status.st_mode & (stat.S_IRWXG | stat.S_IRWXO)


def _prune() -> None:
    """Delete the entries that were used longest ago. Other processes may be doing the same."""
    entries = []
    with contextlib.suppress(OSError):
        for path in _folder().iterdir():
            with contextlib.suppress(OSError):
                if _ENTRY_NAME.fullmatch(path.name):
                    status = path.stat()
                    entries.append((status.st_mtime, status.st_size, path))
    kept_bytes = 0
    for _, size, path in sorted(entries, reverse=True):
        kept_bytes += max(size, _MIN_FILE_BYTES)
        if kept_bytes > _MAX_DISK_BYTES:
            with contextlib.suppress(OSError):
                path.unlink()


def _checksum(key: object, content: bytes) -> bytes:
    return hashlib.blake2b(digest(key).encode() + content, digest_size=_CHECKSUM_BYTES).digest()


def _folder() -> Path:
    chosen = os.environ.get("CHUNKPLAN_CACHE_DIR")
    return Path(chosen or platformdirs.user_cache_dir("chunkplan", appauthor=False), "kernels")


def _start_afresh() -> None:
    _building.clear()
    _compiling.release()


if hasattr(os, "register_at_fork"):
    # A process forked in mid-compile, as by multiprocessing, would hang at its first kernel: this
    # lock and numba's would be held for ever. So a fork waits for the compile to end.
    os.register_at_fork(
        before=_compiling.acquire, after_in_parent=_compiling.release, after_in_child=_start_afresh
    )
