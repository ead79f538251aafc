"""Keep what is read of a source to one version of it.

A reader that notices a change raises `Changed`, which ends the version: nothing more is read for
it, and the source has to be opened again, under a new token.
"""

from __future__ import annotations

import functools
import threading
import time
from collections import OrderedDict, deque
from collections.abc import Callable, Hashable, Iterator, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass, field
from typing import Any, TypeVar

import numpy as np

from chunkplan._errors import Changed
from chunkplan._grid import Box
from chunkplan._grid.box import hull

_T = TypeVar("_T")
MAX_REMEMBERED = 2**14
"""Of each kind of thing that a version remembers. The oldest go first."""
_MAX_INDEX_BYTES = 32 * 2**20
_ENTRY_BYTES = 1024


@dataclass(eq=False)
class Evidence:
    """How to tell whether what one call read is still so. A check raises if it is not."""

    version: Version
    files: dict[Hashable, Callable[[], None]] = field(default_factory=dict)
    """Checks that are quick."""
    requests: dict[Hashable, Callable[[], None]] = field(default_factory=dict)
    """Checks that ask a server."""

    def cached(self, key: Hashable, load: Callable[[], _T]) -> _T:
        """Load a shard's index once for a version, however many threads want it."""
        entry = self.version.index_entry(key)
        with entry.lock:
            if entry.evidence is None:
                with collecting(self.version) as own:
                    entry.value = load()
                entry.evidence = own
                self.version.count_index(entry)
        self.files |= entry.evidence.files
        self.requests |= entry.evidence.requests
        value: _T = entry.value
        return value


@dataclass
class _IndexEntry:
    lock: threading.Lock = field(default_factory=threading.Lock)
    value: Any = None
    evidence: Evidence | None = None
    nbytes: int = 0


class _Log:
    """A record for each of a stage's latest calls, in a ring. A repeated call keeps its first."""

    def __init__(self, ndim: int) -> None:
        self._bounds = np.empty((MAX_REMEMBERED, 2, ndim), np.int64)
        self._records: dict[int, Any] = {}
        self._slots: OrderedDict[Hashable, int] = OrderedDict()

    def add(self, spans: Sequence[Box], record: Any) -> None:
        if (key := tuple((each.start, each.stop) for each in spans)) in self._slots:
            return
        is_full = len(self._slots) == MAX_REMEMBERED
        slot = self._slots.popitem(last=False)[1] if is_full else len(self._slots)
        around = functools.reduce(hull, spans)
        self._slots[key] = slot
        self._bounds[slot] = around.start, around.stop
        self._records[slot] = record

    def under(self, span: Box) -> list[Any]:
        bounds = self._bounds[: len(self._slots)]
        overlap = ((bounds[:, 0] < span.stop) & (bounds[:, 1] > span.start)).all(1)
        return [self._records[slot] for slot in np.flatnonzero(overlap).tolist()]


class Version:
    """A source as it has been since it was opened. Sources that show the same voxels share one."""

    def __init__(self) -> None:
        self.since_ns = time.time_ns()
        self.ending: str | None = None
        """What proved that it is over."""
        self.doubted_at = 0.0
        """When a read last began. A server's metadata is asked for again then."""
        self.receipts: deque[Any] = deque(maxlen=MAX_REMEMBERED)
        """For what servers have sent. An export takes them out."""
        self._lock = threading.Lock()
        self._firsts: OrderedDict[Hashable, Any] = OrderedDict()
        self._indexes: OrderedDict[Hashable, _IndexEntry] = OrderedDict()
        self._index_bytes = 0
        self._logs: dict[str, _Log] = {}

    def __reduce__(self) -> tuple[type[Version], tuple[()]]:
        """Another process holds none of its chunks."""
        return Version, ()

    @contextmanager
    def guarding(self) -> Iterator[None]:
        """It raises if the version has ended, and ends it if a change is noticed inside."""
        if self.ending is not None:
            raise Changed(self.ending)
        try:
            yield
        except Changed as error:
            self.ending = self.ending or str(error)
            raise

    def first_seen(self, key: Hashable, value: _T) -> _T:
        with self._lock:
            first: _T = self._firsts.setdefault(key, value)
            if len(self._firsts) > MAX_REMEMBERED:
                self._firsts.popitem(last=False)
        return first

    def remember(self, stage_key: str, spans: Sequence[Box], record: Any) -> None:
        with self._lock:
            if stage_key not in self._logs:
                self._logs[stage_key] = _Log(len(spans[0].start))
            self._logs[stage_key].add(spans, record)

    def records_under(self, stage_key: str, span: Box) -> list[Any]:
        with self._lock:
            return self._logs[stage_key].under(span) if stage_key in self._logs else []

    def index_entry(self, key: Hashable) -> _IndexEntry:
        with self._lock:
            entry = self._indexes.setdefault(key, _IndexEntry())
            self._indexes.move_to_end(key)
        return entry

    def count_index(self, entry: _IndexEntry) -> None:
        with self._lock:
            entry.nbytes = getattr(entry.value, "nbytes", 0) + _ENTRY_BYTES
            self._index_bytes += entry.nbytes
            while self._index_bytes > _MAX_INDEX_BYTES and len(self._indexes) > 1:
                self._index_bytes -= self._indexes.popitem(last=False)[1].nbytes


_evidence: ContextVar[Evidence | None] = ContextVar("evidence", default=None)


@contextmanager
def collecting(version: Version) -> Iterator[Evidence]:
    """Readers that run inside add their checks to it."""
    token = _evidence.set(evidence := Evidence(version))
    try:
        yield evidence
    finally:
        _evidence.reset(token)


def current_evidence() -> Evidence:
    """What is read while a source is opened is not held, so nobody keeps that evidence."""
    return _evidence.get() or Evidence(Version())


def is_collecting() -> bool:
    return _evidence.get() is not None


def checksum(content: Any) -> int:
    # It is several times as fast as zlib's.
    from imagecodecs import deflate_crc32

    return int(deflate_crc32(content))


def spread(items: Sequence[_T], count: int) -> Sequence[_T]:
    """At most `count` of them, evenly, with the first and the last."""
    if len(items) <= count:
        return items
    return [items[step * (len(items) - 1) // (count - 1)] for step in range(count)]
