"""The engine: one cache, one scheduler and one device, shared by pipelines."""

from __future__ import annotations

import numbers
import os
import threading
from dataclasses import replace
from typing import Self

from chunkplan._devices import DeviceChoice, Placements
from chunkplan._errors import ChunkplanError, InputError
from chunkplan._graph.work import Resources
from chunkplan._kernels.cache import compile_count
from chunkplan._pipeline.datasets import Datasets
from chunkplan._pipeline.memory import budget_for
from chunkplan._schedule.driver import Driver, free_dropped_engines
from chunkplan._schedule.stats import EngineStats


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
        self._fuses, self._wanted_device, self._datasets = (
            bool(fuse),
            str(device).lower(),
            Datasets(),
        )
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
            self._resources, self._wanted_device = new, wanted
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
