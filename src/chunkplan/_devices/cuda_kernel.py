"""A template compiled for a GPU, in the faster of its variants."""

from __future__ import annotations

import json
import os
import sys
import tempfile
import threading
from collections.abc import Callable
from pathlib import Path
from typing import Any

from chunkplan._kernels import cache
from chunkplan._kernels.cuda import ENTRY, OPTIONS, cuda_source
from chunkplan._kernels.template import Template

_TIMED_RUNS = 3


def allow_for_read_only_cache() -> None:
    """CuPy makes its cache's folder as it is imported, and raises if it cannot."""
    if "cupy" in sys.modules:
        return
    try:
        folder = os.environ.get("CUPY_CACHE_DIR") or Path.home() / ".cupy" / "kernel_cache"
        Path(folder).mkdir(parents=True, exist_ok=True)
    except (OSError, RuntimeError):
        os.environ.update(CUPY_CACHE_DIR=tempfile.gettempdir(), CUPY_CACHE_IN_MEMORY="1")


class CudaKernel:
    """Sharing a helper can be far faster or far slower, and only timing both tells which."""

    def __init__(self, cupy: Any, model: str, template: Template) -> None:
        self._cupy, self._choosing = cupy, threading.Lock()
        sources = {"inline": cuda_source(template)}
        if template.shareable:
            sources["shared"] = cuda_source(template, shares_calls=True)
        self._key = (model, sources)
        self.milliseconds: dict[str, float] | None = None
        """Each variant's time, once both have been timed on this model of GPU."""
        if len(sources) > 1 and (stored := cache.load(self._key)) is not None:
            self.milliseconds = json.loads(stored)
            sources = {self.winner: sources[self.winner]}
        self._variants = {name: self._compiled(source) for name, source in sources.items()}

    @property
    def winner(self) -> str:
        times = self.milliseconds or {"inline": 0.0}
        return min(times, key=times.__getitem__)

    def launch(self, grid: Any, block: Any, frame: Any, target: Any, *operands: Any) -> None:
        if self.milliseconds is None and len(self._variants) > 1:
            # Not on the real target: a reduction would count everything several times.
            spare = self._cupy.full(target.shape, 0, target.dtype)
            self._choose(lambda kernel: kernel(grid, block, (frame, spare, *operands)))
        self._variants[self.winner](grid, block, (frame, target, *operands))

    def _choose(self, run: Callable[[Any], None]) -> None:
        with self._choosing:
            if self.milliseconds is not None:
                return
            times: dict[str, list[float]] = {name: [] for name in self._variants}
            for _ in range(_TIMED_RUNS):
                for name, kernel in self._variants.items():
                    start, end = self._cupy.cuda.Event(), self._cupy.cuda.Event()
                    start.record()
                    run(kernel)
                    end.record()
                    end.synchronize()
                    times[name].append(self._cupy.cuda.get_elapsed_time(start, end))
            self.milliseconds = {name: min(each) for name, each in times.items()}
            cache.store(self._key, json.dumps(self.milliseconds).encode())

    def _compiled(self, source: str) -> Any:
        kernel = self._cupy.RawKernel(source, ENTRY, options=OPTIONS)
        with cache.compiling():
            try:
                kernel.compile()
            except OSError:
                # CuPy checks its own cache for damage, but raises if it cannot write to it.
                os.environ["CUPY_CACHE_IN_MEMORY"] = "1"
                kernel.compile()
        return kernel
