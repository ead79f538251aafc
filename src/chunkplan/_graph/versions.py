"""Keep what is read of a source to one version of it.

A reader that notices a change raises `Changed`, which ends the version: nothing more is read for
it, and the source has to be opened again, under a new token.
"""

from __future__ import annotations

import threading
import time
from collections import OrderedDict, defaultdict, deque
from collections.abc import Callable, Hashable, Iterator, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass, field
from typing import Any, TypeVar

from chunkplan._errors import Changed
from chunkplan._grid import Box, SpanMap

_T = TypeVar("_T")
MAX_REMEMBERED = 2**14
"""Of each kind of thing that a version remembers. The oldest go first."""
_MAX_INDEX_BYTES = 32 * 2**20
_ENTRY_BYTES = 1024


@dataclass(eq=False)
class Evidence:
    """How to tell whether what one call read is still so. A check raises if it is not."""

    version: Version
    span: Box = field(default_factory=lambda: Box((), ()))
    files: dict[Hashable, Callable[[], None]] = field(default_factory=dict)
    """Checks that are quick."""
    requests: dict[Hashable, Callable[[], None]] = field(default_factory=dict)
    """Checks that ask a server."""
    checksums: list[tuple[Box, int]] = field(default_factory=list)
    """Of the voxels of an array in memory."""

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
        self._evidence: OrderedDict[tuple[str, Box], Evidence] = OrderedDict()
        self._unsorted: set[tuple[str, Box]] = set()
        """The keys of `_evidence` that are not yet in `_by_stage`."""
        self._by_stage: dict[str, SpanMap[Evidence]] = defaultdict(SpanMap)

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

    def remember(self, stage_key: str, evidence: Evidence) -> None:
        key = stage_key, evidence.span
        with self._lock:
            if self._evidence.setdefault(key, evidence) is evidence:
                self._unsorted.add(key)
            if len(self._evidence) > MAX_REMEMBERED:
                key, oldest = self._evidence.popitem(last=False)
                if key not in self._unsorted:
                    self._by_stage[key[0]].remove(oldest)
                self._unsorted.discard(key)

    def evidence_for(self, stage_key: str, span: Box) -> list[Evidence]:
        """For a read that begins. Sorting is left until now, as most sources are never asked."""
        with self._lock:
            while self._unsorted:
                key = self._unsorted.pop()
                self._by_stage[key[0]].add(self._evidence[key])
            return self._by_stage[stage_key].overlapping(span)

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
