"""Compiled kernels: those that this process has ready, and those on disk."""

from __future__ import annotations

import contextlib
import hashlib
import os
import threading
import time
import uuid
from collections.abc import Callable, Hashable, Iterator
from pathlib import Path
from typing import Any, TypeVar

import platformdirs

from chunkplan._digest import digest

_T = TypeVar("_T")
_CHECKSUM_BYTES = 32

spares_interpreter = threading.Event()
"""Set once a window is open. From then on numba compiles in a child process."""

_ready: dict[Hashable, Any] = {}
_building: dict[Hashable, threading.Lock] = {}
_unclaimed_seconds: dict[Hashable, float] = {}
_compiling = threading.Lock()
_compiles = 0


def kernel_for(key: Hashable, build: Callable[[], _T]) -> _T:
    """Build a kernel once, however many workers ask for it at the same time."""
    if key not in _ready:
        with _building.setdefault(key, threading.Lock()):
            if key not in _ready:
                start = time.perf_counter()
                built = build()
                _unclaimed_seconds[key] = time.perf_counter() - start
                _ready[key] = built
    kernel: _T = _ready[key]
    return kernel


def ready(key: Hashable) -> Any:
    """The kernel, or None if it has not been built. It never waits."""
    return _ready.get(key)


def claim_seconds(key: Hashable) -> float:
    """How long the kernel took to compile or load. Only the first to ask is told."""
    return _unclaimed_seconds.pop(key, 0.0)


@contextlib.contextmanager
def compiling() -> Iterator[None]:
    """Around each compile. They take turns, while kernels that are on disk load regardless."""
    global _compiles
    with _compiling:
        yield
        _compiles += 1


def is_compiling() -> bool:
    return _compiling.locked()


def compile_count() -> int:
    return _compiles


def load(key: object) -> bytes | None:
    """None if the entry is missing or damaged in any way: it may be run as machine code."""
    try:
        entry = (_folder() / digest(key)).read_bytes()
    except OSError:
        return None
    content = entry[_CHECKSUM_BYTES:]
    return content if entry[:_CHECKSUM_BYTES] == _checksum(key, content) else None


def store(key: object, content: bytes) -> None:
    """Other processes see all of the entry or none. Failing to write it is no error."""
    partial = _folder() / f"{uuid.uuid4().hex}.part"
    try:
        partial.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
        partial.write_bytes(_checksum(key, content) + content)
        partial.replace(partial.with_name(digest(key)))
    except OSError:
        with contextlib.suppress(OSError):
            partial.unlink()


def _checksum(key: object, content: bytes) -> bytes:
    return hashlib.blake2b(digest(key).encode() + content, digest_size=_CHECKSUM_BYTES).digest()


def _folder() -> Path:
    chosen = os.environ.get("CHUNKPLAN_CACHE_DIR")
    return Path(chosen or platformdirs.user_cache_dir("chunkplan", appauthor=False), "kernels")


def _start_afresh() -> None:
    _building.clear()
    _compiling.release()


if hasattr(os, "register_at_fork"):
    # A child that is forked in mid-compile would find numba's own lock held for ever.
    os.register_at_fork(
        before=_compiling.acquire, after_in_parent=_compiling.release, after_in_child=_start_afresh
    )
