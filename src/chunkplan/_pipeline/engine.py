"""The engine: one cache, one scheduler and one device, shared by pipelines."""

from __future__ import annotations

import numbers
import os
import threading
from typing import Self

from chunkplan._errors import InputError
from chunkplan._pipeline.backend import Backend, EngineStats
from chunkplan._pipeline.binding import Datasets
from chunkplan._pipeline.memory import budget_for
from chunkplan._public import Public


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
