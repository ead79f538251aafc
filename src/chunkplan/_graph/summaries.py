"""What an engine keeps of its passes: the parts of those under way, and the values of the rest."""

from __future__ import annotations

import threading
import uuid
import weakref
from collections import OrderedDict, defaultdict
from collections.abc import Callable, Hashable, Mapping
from typing import Any

import numpy as np

from chunkplan._grid import ChunkSet, Index

# Summaries that no pipeline has any more are kept for a later one, up to these limits.
_MAX_KEPT = 64
_KEPT_SHARE = 1 / 4


class Summary:
    """The parts that a pass has so far, and then their merged value. Any thread may use it."""

    def __init__(self, chunks: ChunkSet) -> None:
        self.chunks = chunks
        self.token = uuid.uuid4().hex
        self.is_ready = False
        self.value: Any = None
        self.nbytes = 0
        self.turns: defaultdict[Hashable, threading.Lock] = defaultdict(threading.Lock)
        """Whoever runs the pass at some priority holds that lock, so that the others only wait."""
        self._parts: dict[Index, Any] = {}
        self._missing = chunks
        self._new: list[Index] = []
        """The chunks that have a part, but are still in `_missing`."""
        self._lock = threading.Lock()
        self._merging = threading.Lock()

    @property
    def share_done(self) -> float:
        return 1.0 if self.is_ready else len(self._parts) / max(len(self.chunks), 1)

    def missing(self) -> ChunkSet:
        """Return the chunks that the pass has yet to go over."""
        with self._lock:
            if self._new:
                self._missing = self._missing.without(ChunkSet.of_indices(self._new))
                self._new = []
            return self._missing

    def add(self, chunk: Index, part: object) -> None:
        with self._lock:
            if not self.is_ready and chunk not in self._parts:
                self._parts[chunk] = part
                self._new.append(chunk)
                self.nbytes += _bytes_of(part)

    def parts(self) -> dict[Index, Any]:
        """Return the parts that it has so far, for another process to merge."""
        with self._lock:
            return dict(self._parts)

    def merge(self, merge: Callable[[Mapping[Index, Any]], object]) -> None:
        """Merge the parts, unless that has been done. None may be missing."""
        with self._merging:
            with self._lock:
                parts = None if self.is_ready else dict(self._parts)
            if parts is not None:
                self.adopt(merge({chunk: parts[chunk] for chunk in self.chunks}))

    def adopt(self, value: object) -> None:
        """Take the merged value, which another process may have found."""
        with self._lock:
            self.value = value
            self.nbytes = _bytes_of(value)
            self._parts = {}
            self._new = []
            self._missing = ChunkSet()
            self.is_ready = True


class Summaries:
    """An engine's summaries: those that a stage has, and the latest others."""

    def __init__(self) -> None:
        self._live: weakref.WeakValueDictionary[str, Summary] = weakref.WeakValueDictionary()
        self._kept: OrderedDict[str, Summary] = OrderedDict()
        self._lock = threading.Lock()

    def of(self, key: str, chunks: ChunkSet, budget_bytes: int) -> Summary:
        """Return the summary with this key, which is new if there is none."""
        with self._lock:
            summary = self._live.setdefault(key, Summary(chunks))
            self._kept[key] = summary
            self._kept.move_to_end(key)
            # A slider makes many that never start, and those must not push out the finished.
            while len(self._kept) > _MAX_KEPT:
                empty = (name for name, each in self._kept.items() if not each.share_done)
                oldest = next((name for name in empty if name != key), next(iter(self._kept)))
                del self._kept[oldest]
            while sum(each.nbytes for each in self._kept.values()) > budget_bytes * _KEPT_SHARE:
                self._kept.popitem(last=False)
            return summary

    def clear(self) -> None:
        """Let go of the summaries that no stage has."""
        with self._lock:
            self._kept.clear()


def _bytes_of(value: object) -> int:
    if isinstance(value, tuple):
        return sum(map(_bytes_of, value))
    return value.nbytes if isinstance(value, np.ndarray) else 0
