"""The engine: one cache, one scheduler and one device, shared by pipelines."""

from __future__ import annotations

import numbers
import os
import threading
import weakref
from collections.abc import Callable
from typing import TYPE_CHECKING, Self

from chunkplan._errors import InputError
from chunkplan._pipeline.backend import Backend, EngineStats
from chunkplan._pipeline.memory import budget_for
from chunkplan._public import Public

if TYPE_CHECKING:
    from chunkplan._pipeline.pipeline import Pipeline

SCHEME = "dataset://"

listeners: list[Callable[[], None]] = []
"""These are called after a name has been given to a pipeline, on the thread that did it."""
_of_all_engines: weakref.WeakValueDictionary[int, Datasets] = weakref.WeakValueDictionary()


class Engine(Public):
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

    __all__ = ("close", "device", "stats")

    backend: Backend
    datasets: Datasets

    def __init__(
        self,
        device: str = "auto",
        memory: str | int | None = None,
        workers: int | None = None,
        *,
        fuse: bool = True,
    ) -> None:
        if workers is None:
            workers = usable_cores()
        if not isinstance(workers, numbers.Integral) or workers < 1:
            raise InputError(f"workers must be a whole number of at least 1, not {workers!r}")
        self.backend = Backend(device, budget_for(memory), int(workers), fuses=bool(fuse))
        self.datasets = Datasets()

    @property
    def device(self) -> str:
        """The device in use, "cpu" or "cuda:N". With "auto", this waits for the choice."""
        return self.backend.resources.device.wait().name

    def stats(self) -> EngineStats:
        """Return its memory and work, as of now."""
        return self.backend.stats()

    def close(self) -> None:
        """Fail pending requests, wait briefly for running calls and free the cache."""
        self.backend.close()
        self.datasets.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def __repr__(self) -> str:
        budget = self.backend.resources.budget_bytes / 1e6
        return f"<Engine on {self.backend.resources.device.summary}, {budget:,.0f} MB>"


_default: Engine | None = None
_default_lock = threading.Lock()


def default_engine() -> Engine:
    """Return the engine that pipelines share unless they are given one."""
    global _default
    with _default_lock:
        if _default is None or _default.backend.settings.is_closed:
            _default = Engine()
        return _default


def usable_cores() -> int:
    if hasattr(os, "sched_getaffinity"):
        return len(os.sched_getaffinity(0))
    return os.cpu_count() or 1


class Datasets:
    """The names under which an engine's pipelines can be read, as ``dataset://name``."""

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

    def items(self) -> list[tuple[str, Pipeline]]:
        with self._lock:
            return list(self._named.items())

    def check(self, name: str, pipeline: Pipeline) -> None:
        """Refuse to give a pipeline a name that it reads."""
        if (path := pipeline.bound.path_to(self, name)) is not None:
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
        """Stop keeping a pipeline alive. Its names then last only while something else has it."""
        with self._lock:
            self._kept = {name: each for name, each in self._kept.items() if each is not pipeline}

    def unused(self, name: str) -> str:
        """Return `name`, with a number after it if it is taken."""
        candidates = (f"{name} {number}" if number > 1 else name for number in range(1, 2**31))
        return next(each for each in candidates if self.get(each) is None)

    def close(self) -> None:
        _of_all_engines.pop(id(self), None)
        self._kept = {}


def latest_with(name: str) -> Datasets | None:
    """Return the names of the open engine that has this one, and that named anything last."""
    return next((each for each in list(_of_all_engines.values())[::-1] if each.get(name)), None)
