"""How much memory this process may use, and the budgets that follow from that."""

from __future__ import annotations

import ctypes
import math
import numbers
import os
import re
import sys
import time
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path, PurePosixPath
from typing import Any, NamedTuple

from chunkplan._errors import InputError
from chunkplan._wording import size_text

_USUAL_BUDGET_BYTES = 4 * 10**9
_MIN_DEFAULT_BYTES = 32 * 10**6
_MAX_BYTES = 2**63
# Address space for the compiler and the readers, and for each thread's stack and heap.
_RESERVED_BYTES = 800 * 10**6
_RESERVED_BYTES_PER_CORE = 80 * 10**6
_SIZE = re.compile(r"((?:\d+(?:\.\d*)?|\.\d+)(?:e\+?\d+)?)\s*(?:([kmgt])(i?))?b?")
_OWN_CGROUPS = Path("/proc/self/cgroup")
_CGROUPS = Path("/sys/fs/cgroup")
# Pages that are given back cost time to get again, so a process may grow this much between trims.
_TRIM_SLACK_BYTES = 64 * 2**20
_TRIM_CHECK_SECONDS = 0.25


class Limit(NamedTuple):
    """A limit on memory, and the words that say where it comes from."""

    bytes: int
    origin: str

    def __str__(self) -> str:
        return f"the {size_text(self.bytes)} that {self.origin}"


def memory_limit() -> Limit:
    """Return the least of the limits of the machine, container, batch job and process."""
    import psutil

    machine = Limit(psutil.virtual_memory().total, "this machine has")
    return min([machine, *_cgroup_limits(), *_slurm_limits(), *_process_limits()])


def budget_for(memory: object) -> int:
    """Return the bytes of an engine's `memory`, or its default for None, within the limit."""
    limit = memory_limit()
    if memory is None:
        # The other half is for Python, its libraries, and the arrays that reads return.
        room_bytes = min(limit.bytes, _unmapped_bytes())
        return max(min(_USUAL_BUDGET_BYTES, room_bytes // 2), _MIN_DEFAULT_BYTES)
    if (size := parse_bytes(memory)) > limit.bytes:
        raise InputError(
            f"memory of {size_text(size)} is more than {limit}; give at most about half of that"
        )
    return size


def parse_bytes(memory: object) -> int:
    """Return the bytes of a number, or of text such as "4GB" or "512MiB"."""
    count: Any = math.nan
    if isinstance(memory, str) and (match := _SIZE.fullmatch(memory.strip().lower())):
        power = " kmgt".index(match[2] or " ")
        count = float(match[1]) * (1024 if match[3] else 1000) ** power
    elif isinstance(memory, numbers.Real) and not isinstance(memory, bool):
        count = memory
    if not 1 <= count < _MAX_BYTES:
        raise InputError(
            f"memory must be a positive size such as '4GB' or '512MiB', not {memory!r}"
        )
    return int(count)


def _cgroup_limits() -> Iterator[Limit]:
    """Yield the limits of our control groups and their ancestors, up to a container's own."""
    try:
        lines = _OWN_CGROUPS.read_text(errors="replace").splitlines()
    except OSError:
        return
    for line in lines:
        controllers, _, path = line.partition(":")[2].partition(":")
        if not controllers:
            root = _CGROUPS
            name = "memory.max"
        elif "memory" in controllers.split(","):
            root = _CGROUPS / "memory"
            name = "memory.limit_in_bytes"
        else:
            continue
        group = PurePosixPath(path.lstrip("/"))
        for folder in (group, *group.parents):
            # With no limit, the file is missing or says "max".
            with suppress(OSError, ValueError):
                size = int((root / folder / name).read_text())
                yield Limit(size, "this container or job may use")


def _slurm_limits() -> Iterator[Limit]:
    """Yield a SLURM job's limit, which may have no cgroup. It is in MiB, and 0 means none."""
    per_node, per_cpu, cpus = (
        int(text) if (text := os.environ.get(f"SLURM_{name}", "")).isdecimal() else 0
        for name in ("MEM_PER_NODE", "MEM_PER_CPU", "CPUS_ON_NODE")
    )
    if mebibytes := per_node or per_cpu * cpus:
        yield Limit(mebibytes * 2**20, "this SLURM job may use")


def _process_limits() -> Iterator[Limit]:
    """Yield the limits of `ulimit`, which only Linux enforces."""
    if sys.platform == "linux":
        import resource

        for kind in (resource.RLIMIT_AS, resource.RLIMIT_DATA):
            if (size := resource.getrlimit(kind)[0]) > 0:
                yield Limit(size, "ulimit allows this process")


def _unmapped_bytes() -> int:
    """Return what a ulimit leaves. It also counts address space that is never touched."""
    import psutil

    if not (limits := [limit.bytes for limit in _process_limits()]):
        return _MAX_BYTES
    coming_bytes = _RESERVED_BYTES + _RESERVED_BYTES_PER_CORE * (os.cpu_count() or 1)
    return min(limits) - int(psutil.Process().memory_info().vms) - coming_bytes


def resident_bytes() -> int:
    import psutil

    return int(psutil.Process().memory_info().rss)


def trim() -> None:
    """Give back to the system the freed memory that glibc keeps for each thread."""
    if sys.platform == "linux" and hasattr(library := ctypes.CDLL(None), "malloc_trim"):
        library.malloc_trim(0)


class Trimmer:
    """Keeps a long export near its budget, by calling `trim` whenever the process has grown.

    Without it, an export of 11 GB with 16 workers and a budget of 512 MB peaks at 813 MB and ends
    at 734 MB. With it, that is 663 MB and 428 MB. For 2 GB it makes no difference.
    """

    def __init__(self) -> None:
        self._trimmed_bytes = resident_bytes()
        self._checked_at = time.monotonic()

    def trim_if_grown(self) -> None:
        if time.monotonic() - self._checked_at < _TRIM_CHECK_SECONDS:
            return
        self._checked_at = time.monotonic()
        if resident_bytes() > self._trimmed_bytes + _TRIM_SLACK_BYTES:
            trim()
            self._trimmed_bytes = resident_bytes()
