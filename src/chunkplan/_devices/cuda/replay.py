"""Replay a script that keeps coming back as a CUDA graph, if that measures faster."""

from __future__ import annotations

import threading
import time
from collections import OrderedDict
from collections.abc import Hashable
from contextlib import suppress
from typing import Any

import numpy as np

from chunkplan._devices.blocks import Array
from chunkplan._devices.cuda.conduit import Conduit
from chunkplan._devices.cuda.device import Cuda
from chunkplan._devices.cuda.kernel import milliseconds_of, race
from chunkplan._devices.cuda.script import Script
from chunkplan._devices.device import Report

_PLAYS_BEFORE_TRIAL = 2
# Or graphs that do not all fit would be tried and evicted in turn for ever.
_PLAYS_AFTER_EVICTION = 500
# A graph saves microseconds per launch, which is nothing beside work that takes this long.
_MOST_MILLISECONDS = 2.0
_MOST_SCRIPTS_KEPT = 256


class Graph:
    """A graph freezes its pointers and keeps nothing alive, so this owns all that it touches."""

    def __init__(self, cupy: Any, conduit: Conduit, script: Script) -> None:
        self.nbytes, self._stream = script.nbytes, conduit.stream
        self._words = cupy.empty(script.size, np.int64)
        self._arrays = {i: buffer.allocate(cupy) for i, buffer in enumerate(script.buffers)}
        self._stream.begin_capture()
        try:
            self.result = script.play(cupy, self._words, self._arrays)
            """Overwritten by the next replay."""
        finally:
            self._graph = self._stream.end_capture()

    def replay(self, words: Array) -> Array:
        self._words.data.copy_from_device_async(words.data, words.nbytes, self._stream)
        self._graph.launch(self._stream)
        return self.result


class Replays:
    """Each stream has graphs of its own, so no two calls ever share a graph's buffers."""

    def __init__(self, cuda: Cuda) -> None:
        self._cuda, self._cupy, self._lock = cuda, cuda.xp, threading.Lock()
        self._known: OrderedDict[Hashable, Graph | int | None] = OrderedDict()
        """The plays so far, and after the trial a graph, or None where launches won."""
        self.held_bytes = 0

    def graph_for(
        self, conduit: Conduit, script: Script, words: Array, most_bytes: int, report: Report
    ) -> Graph | None:
        """`script` must make all its buffers itself. `most_bytes` is for all graphs together."""
        fills = any(buffer.fill is not None for buffer in script.buffers)
        if len(script.launches) < 2 or fills or script.bound or script.nbytes > most_bytes:
            return None
        key = (conduit, script.signature)
        known = self._known.get(key, 0)
        if known == _PLAYS_BEFORE_TRIAL:
            start = time.perf_counter()
            known = self._trial(conduit, script, words)
            report.setup_seconds += time.perf_counter() - start
        elif isinstance(known, int):
            known += 1
        with self._lock:
            self.held_bytes += _bytes(known) - _bytes(self._known.pop(key, None))
            self._known[key] = known
        self.evict_down_to(most_bytes)
        return known if isinstance(known, Graph) else None

    def evict_down_to(self, held_bytes: int) -> None:
        with self._lock:
            while len(self._known) > _MOST_SCRIPTS_KEPT:
                self.held_bytes -= _bytes(self._known.popitem(last=False)[1])
            while self.held_bytes > held_bytes:
                key = next(key for key, known in self._known.items() if isinstance(known, Graph))
                self.held_bytes -= _bytes(self._known[key])
                self._known[key] = -_PLAYS_AFTER_EVICTION

    def _trial(self, conduit: Conduit, script: Script, words: Array) -> Graph | None:
        def launches() -> None:
            script.play(self._cupy, words, {})

        if milliseconds_of(self._cupy, launches) > _MOST_MILLISECONDS:
            return None
        graph = None
        # Memory may be short, or another thread may void the capture by waiting for the device.
        with suppress(Exception), self._cuda.capturing():
            graph = Graph(self._cupy, conduit, script)
        if graph is None:
            return None
        times = race(self._cupy, {"launches": launches, "graph": lambda: graph.replay(words)})
        return graph if times["graph"] < times["launches"] else None


def _bytes(known: Graph | int | None) -> int:
    return known.nbytes if isinstance(known, Graph) else 0
