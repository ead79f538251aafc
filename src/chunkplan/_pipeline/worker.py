"""The one engine that all tasks in a worker's process share, and the pipelines open on it."""

from __future__ import annotations

import functools
import math
import os
import sys
import threading
from collections.abc import Callable
from typing import Any, NamedTuple

from chunkplan._pipeline.engine import Engine
from chunkplan._pipeline.memory import memory_limit
from chunkplan._pipeline.pipeline import Pipeline
from chunkplan._pipeline.trimming import resident_bytes, trim

_PIPELINES_KEPT = 4
# dask spills a worker's results from 60% of its limit, pauses it at 80% and kills it at 95%.
_SHARE_OF_LIMIT, _CROWDED_SHARE = 0.5, 0.7


class Wishes(NamedTuple):
    """What a client's engine asks of a worker's."""

    device: str
    budget_bytes: int
    fuses: bool

    @classmethod
    def of(cls, engine: Engine) -> Wishes:
        # dask-cuda makes each worker's own GPU its first.
        device = engine._wanted_device.partition(":")[0]
        return cls(device, engine._resources.budget_bytes, engine._fuses)


class _Process:
    def __init__(self) -> None:
        # A pipeline may hold another's dask array, and open that while it is being built.
        self.lock = threading.RLock()
        self.engine: Engine | None = None
        self.pipelines: dict[str, Pipeline] = {}
        """All are on `engine`. The one that was used last comes last."""
        self.threads, self.limit_bytes = 1, 0
        """As a task last saw them: the engine's own threads cannot ask dask."""


_process = _Process()
if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=lambda: _Process.__init__(_process))


def worker_threads() -> int:
    """The threads of the dask worker that runs this task; 1 outside one."""
    worker = _dask_worker()
    return 1 if worker is None else int(worker.state.nthreads)


def worker_engine(wishes: Wishes) -> Engine:
    """Set up as the latest caller wishes, as far as the worker allows."""
    with _process.lock:
        if (worker := _dask_worker()) is not None:
            # A cluster of threads has all its workers in one process.
            live = [w for w in list(worker._instances) if w.status.name in ("running", "paused")]
            _process.threads = sum(each.state.nthreads for each in {worker, *live})
            _process.limit_bytes = worker.memory_manager.memory_limit or 0
        device, budget_bytes, fuses = wishes
        # dask may have been given no limit, or one that overlooks the job's.
        limit_bytes = min(_process.limit_bytes or math.inf, _own_limit_bytes())
        budget_bytes = min(budget_bytes, int(limit_bytes * _SHARE_OF_LIMIT))
        engine, threads = _process.engine, _process.threads
        if (
            engine is None
            or engine._driver.is_closed
            or (engine._driver.workers, engine._fuses) != (threads, fuses)
        ):
            # The old one is not closed: running tasks finish on it, and then it is collected.
            engine = _process.engine = Engine(device, budget_bytes, threads, fuse=fuses)
            _process.pipelines.clear()
        elif Wishes.of(engine) != (device, budget_bytes, fuses):
            engine._configure(device, budget_bytes)
        return engine


def kept_pipeline(key: str, wishes: Wishes, build: Callable[[Engine], Pipeline]) -> Pipeline:
    with _process.lock:
        engine, kept = worker_engine(wishes), _process.pipelines
        pipeline = kept[key] = kept.pop(key) if key in kept else build(engine)
        if len(kept) > _PIPELINES_KEPT:
            del kept[next(iter(kept))]
        return pipeline


def make_room_for_dask() -> None:
    """After each task. dask cannot spill held chunks, so a worker that it paused would stay so."""
    engine, most_bytes = _process.engine, _CROWDED_SHARE * _process.limit_bytes
    if engine is not None and 0 < most_bytes < resident_bytes():
        trim()
        if most_bytes < resident_bytes():
            engine._driver.clear()
            trim()


@functools.cache
def _own_limit_bytes() -> int:
    return memory_limit().bytes


def _dask_worker() -> Any:
    if (distributed := sys.modules.get("distributed")) is None:
        return None
    try:
        return distributed.get_worker()
    except ValueError:
        return None
