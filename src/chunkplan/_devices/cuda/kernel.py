"""Compile CUDA source, and time variants against each other."""

from __future__ import annotations

import json
import os
import sys
import tempfile
import threading
from collections.abc import Callable, Mapping
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

from chunkplan._kernels import cache
from chunkplan._kernels.cuda import ENTRY, OPTIONS, cuda_source
from chunkplan._kernels.cuda.arguments import Launch
from chunkplan._kernels.cuda.groups import Variant

_TIMED_RUNS = 3


def choose_cupy_cache() -> None:
    """Ours, which is bounded, unless the user has chosen one.

    CuPy makes its cache's folder as it is imported, and raises if it cannot.
    """
    if "cupy" in sys.modules:
        return
    try:
        if folder := os.environ.get("CUPY_CACHE_DIR"):
            Path(folder).mkdir(parents=True, exist_ok=True)
        else:
            os.environ["CUPY_CACHE_DIR"] = str(cache.private_folder())
    except (OSError, RuntimeError):
        os.environ.update(CUPY_CACHE_DIR=tempfile.gettempdir(), CUPY_CACHE_IN_MEMORY="1")


class CudaKernel:
    """Sharing a helper can be far faster or far slower, and only timing both tells which."""

    def __init__(self, cupy: Any, model: str, variant: Variant) -> None:
        self._cupy, self._choosing = cupy, threading.Lock()
        sources = {"inline": cuda_source(variant)}
        if variant.last.template.shareable:
            sources["shared"] = cuda_source(variant, shares_calls=True)
        self._key = (model, sources)
        self.milliseconds: dict[str, float] | None = None
        """Each variant's time, once both have been timed on this model of GPU."""
        if len(sources) > 1 and (stored := cache.load(self._key)) is not None:
            self.milliseconds = json.loads(stored)
            sources = {self.winner: sources[self.winner]}
        self._variants = {name: _compiled(cupy, source, ENTRY) for name, source in sources.items()}

    @property
    def winner(self) -> str:
        times = self.milliseconds or {"inline": 0.0}
        return min(times, key=times.__getitem__)

    def launch(self, launch: Launch, words: Any, *buffers: Any) -> None:
        if self.milliseconds is None and len(self._variants) > 1:
            target, *operands = buffers
            # Not on the real target: a reduction would count everything several times.
            spare = self._cupy.full(target.shape, 0, target.dtype)
            self._choose(launch, words, spare, *operands)
        self._run(self.winner, launch, words, *buffers)

    def _run(self, name: str, launch: Launch, *arrays: Any) -> None:
        arguments = (launch.arguments, *arrays)
        self._variants[name](launch.grid, launch.block, arguments, shared_mem=launch.shared_bytes)

    def _choose(self, *launch: Any) -> None:
        with self._choosing:
            if self.milliseconds is None:
                runs = {name: partial(self._run, name, *launch) for name in self._variants}
                self.milliseconds = race(self._cupy, runs)
                cache.store(self._key, json.dumps(self.milliseconds).encode())


class Bound(NamedTuple):
    """A generated kernel with its arguments, as a script launches it."""

    kernel: CudaKernel
    laid_out: Launch

    def launch(self, grid: Any, block: Any, words: Any, *buffers: Any) -> None:
        self.kernel.launch(self.laid_out, words, *buffers)


class HandWritten:
    def __init__(self, cupy: Any, source: str, name: str) -> None:
        self._kernel = _compiled(cupy, source, name)

    def launch(self, grid: Any, block: Any, words: Any, *buffers: Any) -> None:
        self._kernel(grid, block, (words, *buffers))


def race(cupy: Any, runs: Mapping[str, Callable[[], object]]) -> dict[str, float]:
    """The best time of each, in milliseconds. They take turns."""
    rounds = [[milliseconds_of(cupy, run) for run in runs.values()] for _ in range(_TIMED_RUNS)]
    return dict(zip(runs, map(min, zip(*rounds, strict=True)), strict=True))


def milliseconds_of(cupy: Any, run: Callable[[], object]) -> float:
    """On the current stream, the gaps between launches included."""
    stream, start, end = cupy.cuda.get_current_stream(), cupy.cuda.Event(), cupy.cuda.Event()
    # Launches that queue up behind earlier work would show no gaps.
    stream.synchronize()
    start.record(stream)
    run()
    end.record(stream)
    end.synchronize()
    return float(cupy.cuda.get_elapsed_time(start, end))


def _compiled(cupy: Any, source: str, name: str) -> Any:
    kernel = cupy.RawKernel(source, name, options=OPTIONS)
    with cache.compiling():
        try:
            kernel.compile()
        except OSError:
            # CuPy checks its own cache for damage, but raises if it cannot write to it.
            os.environ["CUPY_CACHE_IN_MEMORY"] = "1"
            kernel.compile()
    return kernel
