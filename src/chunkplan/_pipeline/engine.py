"""The engine: one cache, one scheduler and one device, shared by pipelines."""

from __future__ import annotations

import ctypes
import math
import numbers
import os
import queue
import re
import sys
import threading
import time
import weakref
from collections.abc import Callable, Iterator
from contextlib import suppress
from dataclasses import replace
from pathlib import Path, PurePosixPath
from typing import TYPE_CHECKING, Any, NamedTuple, Protocol, Self

import numpy as np
from numpy.typing import NDArray

from chunkplan._devices import DeviceChoice, Placements
from chunkplan._errors import Cancelled, ChunkplanError, InputError
from chunkplan._graph.stage import Resources, Stage
from chunkplan._grid import Box
from chunkplan._grid.box import intersect, slices_within
from chunkplan._kernels.cache import compile_count
from chunkplan._schedule.claims import Backlog, Claim, Outcome, Tier
from chunkplan._schedule.driver import Driver, Waiters, free_dropped_engines
from chunkplan._schedule.stats import EngineStats
from chunkplan._wording import size_text

if TYPE_CHECKING:
    from chunkplan._pipeline.pipeline import Pipeline

# --- How much memory this process may use, and the budgets that follow from that.

_USUAL_BUDGET_BYTES = 4 * 10**9
_MIN_DEFAULT_BYTES = 32 * 10**6
_MAX_BYTES = 2**63
# Address space for the compiler and the readers, and for each thread's stack and heap.
_RESERVED_BYTES = 800 * 10**6
_RESERVED_BYTES_PER_CORE = 80 * 10**6
_SIZE = re.compile(r"((?:\d+(?:\.\d*)?|\.\d+)(?:e\+?\d+)?)\s*(?:([kmgt])(i?))?b?")
_OWN_CGROUPS = Path("/proc/self/cgroup")
_CGROUPS = Path("/sys/fs/cgroup")


class Limit(NamedTuple):
    bytes: int
    origin: str

    def __str__(self) -> str:
        return f"the {size_text(self.bytes)} that {self.origin}"


def memory_limit() -> Limit:
    """The least of the machine's, the container's, the batch job's and the process's."""
    import psutil

    machine = Limit(psutil.virtual_memory().total, "this machine has")
    return min([machine, *_cgroup_limits(), *_slurm_limits(), *_process_limits()])


def budget_for(memory: object) -> int:
    """The bytes of an engine's `memory`, which must be within the limit."""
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
    """A group's ancestors limit it too. In a container, the root is the container's own group."""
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
    """A site may enforce them with no cgroup. They are in MiB, and 0 is all of the node."""
    per_node, per_cpu, cpus = (
        int(text) if (text := os.environ.get(f"SLURM_{name}", "")).isdecimal() else 0
        for name in ("MEM_PER_NODE", "MEM_PER_CPU", "CPUS_ON_NODE")
    )
    if mebibytes := per_node or per_cpu * cpus:
        yield Limit(mebibytes * 2**20, "this SLURM job may use")


def _process_limits() -> Iterator[Limit]:
    """Only Linux holds allocations to them."""
    if sys.platform == "linux":
        import resource

        for kind in (resource.RLIMIT_AS, resource.RLIMIT_DATA):
            if (size := resource.getrlimit(kind)[0]) > 0:
                yield Limit(size, "ulimit allows this process")


def _unmapped_bytes() -> int:
    """A ulimit also counts what libraries and threads have reserved and never touched."""
    import psutil

    if not (limits := [limit.bytes for limit in _process_limits()]):
        return _MAX_BYTES
    coming_bytes = _RESERVED_BYTES + _RESERVED_BYTES_PER_CORE * (os.cpu_count() or 1)
    return min(limits) - int(psutil.Process().memory_info().vms) - coming_bytes


# --- Give freed memory back to the system.
#
# glibc keeps what a thread allocated for that thread's later use. Chunks are decoded on many, so in
# a long run the process would grow to several times what it holds.

_SLACK_BYTES = 64 * 2**20
_LOOK_SECONDS = 0.25


def resident_bytes() -> int:
    import psutil

    return int(psutil.Process().memory_info().rss)


def trim() -> None:
    if sys.platform == "linux" and hasattr(library := ctypes.CDLL(None), "malloc_trim"):
        library.malloc_trim(0)


class Trimmer:
    def __init__(self) -> None:
        self._trimmed_bytes = resident_bytes()
        self._looked_at = time.monotonic()

    def trim_if_grown(self) -> None:
        """Not always, since pages that are given back cost time to get again."""
        if time.monotonic() - self._looked_at < _LOOK_SECONDS:
            return
        self._looked_at = time.monotonic()
        if resident_bytes() > self._trimmed_bytes + _SLACK_BYTES:
            trim()
            self._trimmed_bytes = resident_bytes()


# --- A read in progress.

# A read finishes its good chunks, so that a retry has only the bad ones to compute.
# Past this many bad ones it gives up.
_MAX_FAILED_CHUNKS = 256
# Waking the thread that waits for a read costs more than copying a smaller chunk.
_MIN_HANDED_BYTES = 2**20
# A Ctrl-C that comes just before a wait, or to another thread, does not end that wait.
_POLL_SECONDS = 0.2
# A call that waits for this thread is found only between waits, so the first are short.
_FIRST_POLL_SECONDS = 0.01
# Finding the limit reads several files, which a small read would notice.
_MAX_UNCHECKED_BYTES = 2**27


class Collector(Protocol):
    """Takes regions as they arrive, on any thread, so that none has to stay held."""

    array: NDArray[Any]

    def take(self, span: Box, voxels: NDArray[Any]) -> None: ...


class Mosaic:
    """Copies each region to its place."""

    def __init__(self, stage: Stage, box: Box) -> None:
        self.array = _allocate(box, stage.dtype)
        self._grid = stage.grid
        self._box = box

    def take(self, span: Box, voxels: NDArray[Any]) -> None:
        given = self._grid.span_box(span)
        part = intersect(given, self._box)
        self.array[slices_within(part, self._box)] = voxels[slices_within(part, given)]


class Request:
    """What `Pipeline.request` returns. Any thread may use it."""

    def __init__(
        self,
        driver: Driver,
        stage: Stage,
        box: Box,
        collector: Collector,
        tier: Tier = Tier.READ,
        **options: Any,
    ) -> None:
        """`options` are fields of its `Claim`."""
        self._collector = collector
        self._assembly = assembly = _Assembly(driver, stage.covering(box).size, collector)
        backlog = Backlog.of_box(stage, box, driver.budget_bytes)
        assembly.begin(Claim(stage, backlog, tier, assembly, **options))

    def result(self, timeout: float | None = None) -> NDArray[Any]:
        """Wait for the array.

        Raises
        ------
        TimeoutError
            After `timeout` seconds. The request carries on.
        Cancelled
            If it was cancelled.
        ChunkplanError
            If a chunk failed.
        """
        deadline = time.monotonic() + (math.inf if timeout is None else timeout)
        polls = _polls()
        while not self.done():
            has_ended = self._assembly.ended.wait(min(deadline - time.monotonic(), next(polls)))
            if not has_ended and time.monotonic() >= deadline:
                raise TimeoutError(f"the read did not finish within {timeout} s")
        if self._assembly.error is not None:
            raise self._assembly.error
        return self._collector.array

    def _wait(self) -> NDArray[Any]:
        """For a caller that alone has the request, so that Ctrl-C stops its work."""
        try:
            if not self.done():
                self._assembly.lend_a_hand()
            return self.result()
        finally:
            self.cancel()
            # Its traceback has this request, and the cycle would keep the engine's chunks.
            self._assembly.error = None

    def done(self) -> bool:
        """Whether it has finished, failed or been cancelled."""
        self._assembly.note_waiters()
        return self._assembly.ended.is_set()

    def cancel(self) -> bool:
        """Drop the work that nothing else wants. False if the request was done already."""
        return self._assembly.end(Cancelled("the request was cancelled"))


class _Assembly:
    def __init__(self, driver: Driver, count: int, collector: Collector) -> None:
        self.error: BaseException | None = None
        self.ended = threading.Event()
        self._driver = driver
        self._collector = collector
        self._lock = threading.Lock()
        self._missing = count
        self._failures: list[BaseException] = []
        self._waiters = Waiters(driver)
        self._claims: list[Claim] | None = None
        self._handed: queue.SimpleQueue[tuple[Box, Outcome] | None] = queue.SimpleQueue()
        self._has_free_hand = False
        """Then `_handed` is empty. So at most one region waits outside the cache."""

    def begin(self, claim: Claim) -> None:
        self._claims = [claim]
        is_empty = not self._missing
        self._waiters.begin(claim)
        try:
            self._driver.replace([], [claim])
        except BaseException:
            self._waiters.end()
            raise
        if is_empty:
            self.end(None)

    def note_waiters(self) -> None:
        """By a thread that waits for the read, or polls it."""
        try:
            self._waiters.note()
        except InputError as error:
            self.end(error)

    def lend_a_hand(self) -> None:
        """Until the end, copy chunks on this thread, so that workers can start their next calls."""
        while True:
            with self._lock:
                self._has_free_hand = True
            if (handed := self._next_handed()) is None:
                return
            self._take(*handed)
            del handed

    def _next_handed(self) -> tuple[Box, Outcome] | None:
        polls = _polls()
        while True:
            with suppress(queue.Empty):
                return self._handed.get(timeout=next(polls))
            self.note_waiters()

    def receive(self, span: Box, outcome: Outcome) -> None:
        if isinstance(outcome, np.ndarray) and outcome.nbytes >= _MIN_HANDED_BYTES:
            with self._lock:
                is_free = self._has_free_hand
                self._has_free_hand = False
            if is_free:
                self._handed.put((span, outcome))
                return
        self._take(span, outcome)

    def _take(self, span: Box, outcome: Outcome) -> None:
        if not isinstance(outcome, BaseException):
            self._collector.take(span, outcome)
        with self._lock:
            self._missing -= span.size
            if isinstance(outcome, BaseException):
                self._failures.append(outcome)
            # An op that reads in a circle would otherwise fail once for every path.
            most = 1 if self._waiters.has_call else _MAX_FAILED_CHUNKS
            is_over = not self._missing or len(self._failures) >= most
            error = self._failures[0] if self._failures else None
        if is_over:
            self.end(error)

    def abort(self, error: BaseException) -> None:
        self.end(error)

    def end(self, error: BaseException | None) -> bool:
        with self._lock:
            # Letting go of the claim also breaks the cycle that would keep the array alive.
            claims = self._claims
            self._claims = None
            self._failures = []
        if claims is None:
            return False
        self.error = error
        if error is not None:
            self._driver.replace(claims, [])
        self._waiters.end()
        self.ended.set()
        self._handed.put(None)
        return True


def _polls() -> Iterator[float]:
    seconds = _FIRST_POLL_SECONDS
    while True:
        yield seconds
        seconds = min(2 * seconds, _POLL_SECONDS)


def _allocate(box: Box, dtype: np.dtype[Any]) -> NDArray[Any]:
    size = box.size * dtype.itemsize
    if size <= _MAX_UNCHECKED_BYTES or size <= memory_limit().bytes:
        with suppress(MemoryError):
            return np.empty(box.shape, dtype)
    raise InputError(
        f"the box {box} is {size / 1e9:,.1f} GB, more than this machine's memory can take "
        f"(of {memory_limit()}); read a smaller box or a coarser level, or use to_dask"
    )


# --- The names under which an engine's pipelines can be read, as ``dataset://name``.

SCHEME = "dataset://"

listeners: list[Callable[[], None]] = []
"""Called after a name has been given to a pipeline, on the thread that did it."""
_of_all_engines: weakref.WeakValueDictionary[int, Datasets] = weakref.WeakValueDictionary()


class Datasets:
    def __init__(self) -> None:
        self.changes = 0
        self._named: weakref.WeakValueDictionary[str, Pipeline] = weakref.WeakValueDictionary()
        self._kept: dict[str, Pipeline] = {}
        """A name keeps its pipeline alive, until a view that showed it lets go."""
        self._lock = threading.RLock()

    def get(self, name: str) -> Pipeline | None:
        return self._named.get(name)

    def __getitem__(self, name: str) -> Pipeline:
        if (pipeline := self.get(name)) is not None:
            return pipeline
        known = f"it has {', '.join(map(repr, self._named))}" if self._named else "it has none"
        elsewhere = "; another engine has one" * (latest_with(name) is not None)
        raise InputError(f"this engine has no pipeline named {name!r} ({known}){elsewhere}")

    def check(self, name: str, pipeline: Pipeline) -> None:
        """Refuse a name that the pipeline reads."""
        if (path := pipeline._bound.path_to(self, name)) is not None:
            steps = " -> ".join(SCHEME + each for each in (name, *path))
            raise InputError(f"the pipeline {name!r} would read itself, in the cycle {steps}")

    def publish(self, name: str, pipeline: Pipeline) -> None:
        with self._lock:
            self.check(name, pipeline)
            self._named[name] = self._kept[name] = pipeline
            self.changes += 1
        _of_all_engines.pop(id(self), None)
        _of_all_engines[id(self)] = self
        for listener in list(listeners):
            listener()

    def let_go(self, pipeline: Pipeline) -> None:
        """Its names then last only as long as something else has it."""
        with self._lock:
            self._kept = {name: each for name, each in self._kept.items() if each is not pipeline}

    def unused(self, name: str) -> str:
        candidates = (f"{name} {number}" if number > 1 else name for number in range(1, 2**31))
        return next(each for each in candidates if self.get(each) is None)

    def close(self) -> None:
        _of_all_engines.pop(id(self), None)
        self._kept = {}


def latest_with(name: str) -> Datasets | None:
    """Among open engines, the one with this name that named anything last."""
    return next((each for each in list(_of_all_engines.values())[::-1] if each.get(name)), None)


# --- The engine: one cache, one scheduler and one device, shared by pipelines.


class Engine:
    """Runs pipelines and holds their chunks. Closing it, or dropping it, frees them.

    Parameters
    ----------
    device : str, default "auto"
        "cpu", "cuda" or "cuda:N". "auto" takes a GPU that works, and otherwise the CPU.
    memory : str or int, optional
        The budget for held chunks and work in flight: bytes, or text such as "512MiB". By default
        4 GB, or half of what the machine, container or job allows if that is less. A budget of
        more than it allows is refused.
    workers : int, optional
        The most calls computing at once. By default, one per core.
    fuse : bool, default True
        With False, every op is a dispatch of its own. Results are the same, only slower.
    """

    _resources: Resources
    _driver: Driver
    _compiles_before: int
    _configuring: threading.Lock

    def __init__(
        self,
        device: str = "auto",
        memory: str | int | None = None,
        workers: int | None = None,
        *,
        fuse: bool = True,
    ) -> None:
        self._fuses = bool(fuse)
        self._wanted_device = str(device).lower()
        self._datasets = Datasets()
        if workers is None:
            workers = usable_cores()
        if not isinstance(workers, numbers.Integral) or workers < 1:
            raise InputError(f"workers must be a whole number of at least 1, not {workers!r}")
        free_dropped_engines()
        self._compiles_before = compile_count()
        choice = DeviceChoice(device, budget_bytes := budget_for(memory))
        self._resources = Resources(budget_bytes, choice, Placements(choice))
        self._driver = Driver(self._resources.budget_bytes, int(workers), choice)
        self._configuring = threading.Lock()

    @property
    def device(self) -> str:
        """The device in use, "cpu" or "cuda:N". With "auto", this waits for the choice."""
        return self._resources.device.wait().name

    def stats(self) -> EngineStats:
        """Memory and work, as of now."""
        gpu = self._resources.device.gpu
        with self._driver.inspect() as state:
            return EngineStats(
                budget_bytes=state.cache.budget_bytes,
                held_bytes=state.cache.held_bytes,
                peak_bytes=state.cache.peak_bytes,
                evictions=state.cache.evictions,
                jobs=sum(len(lane.jobs) for lane in state.jobs.lanes.values()),
                compiles=compile_count() - self._compiles_before,
                device_bytes=gpu.held_bytes if gpu else 0,
                uploaded_bytes=gpu.bus.uploaded_bytes if gpu else 0,
                downloaded_bytes=gpu.bus.downloaded_bytes if gpu else 0,
                notices=self._resources.device.notices,
            )

    def close(self) -> None:
        """Fail pending requests, wait briefly for running calls and free the cache."""
        self._driver.close()
        self._datasets.close()
        self._resources.device.close()

    def _configure(self, device: str | None = None, memory: str | int | None = None) -> None:
        """Change the engine in place. It may take seconds, and changes nothing if it raises.

        Reads under way end on the device that they began on, and idle work there is aborted.
        """
        with self._configuring:
            if self._driver.is_closed:
                raise ChunkplanError("the engine is closed")
            old = self._resources
            budget_bytes = old.budget_bytes if memory is None else budget_for(memory)
            wanted = self._wanted_device if device is None else str(device).lower()
            if device is None or wanted == self._wanted_device:
                new = replace(old, budget_bytes=budget_bytes)
            else:
                choice = DeviceChoice(device, budget_bytes)
                choice.wait()
                old.device.wait()
                has_moved = choice.gpu is not None or old.device.gpu is not None
                new = Resources(budget_bytes, choice, Placements(choice), old.epoch + has_moved)
            self._resources = new
            self._wanted_device = wanted
            self._driver.configure(budget_bytes, new.device, new.epoch)
            new.device.set_budget(budget_bytes)
            if new.device is not old.device:
                old.device.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def __repr__(self) -> str:
        budget = self._resources.budget_bytes / 1e6
        return f"<Engine on {self._resources.device.summary}, {budget:,.0f} MB>"


_default: Engine | None = None
_default_lock = threading.Lock()


def default_engine() -> Engine:
    global _default
    with _default_lock:
        if _default is None or _default._driver.is_closed:
            _default = Engine()
        return _default


def usable_cores() -> int:
    if hasattr(os, "sched_getaffinity"):
        return len(os.sched_getaffinity(0))
    return os.cpu_count() or 1
