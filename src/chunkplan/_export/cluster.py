"""Run an export on dask.distributed: a task per group of shards, a bounded number at a time.

Workers read and write the stores themselves. Only the client writes the journal.
"""

from __future__ import annotations

import logging
import math
import queue
import time
import uuid
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple, TypeVar, cast

from chunkplan._errors import ChunkplanError, ExportError, describe
from chunkplan._export.feed import POLL_SECONDS, Feed
from chunkplan._export.journal import Journal
from chunkplan._export.order import group_shape
from chunkplan._export.stream import Round, Stream
from chunkplan._export.workspace import Token
from chunkplan._grid import Box, ChunkGrid, Index
from chunkplan._grid.box import in_halves, points
from chunkplan._pipeline.travel import Parcel, reopened
from chunkplan._pipeline.worker import make_room_for_dask, worker_threads
from chunkplan._schedule.job import Tier

if TYPE_CHECKING:
    from distributed import Client, Future

_T = TypeVar("_T")
_log = logging.getLogger("chunkplan")
# Larger groups share more halos, and smaller ones leave workers idle for less at the end.
_MOST_SHARDS_PER_TASK, _TASKS_PER_THREAD = 64, 4
# Workers may still be joining, so there are this many tasks unless each would be tiny.
_LEAST_TASKS, _SMALL_TASK = 256, 4
# A cluster that scales itself needs to see a backlog.
_WINDOW_PER_THREAD, _LEAST_WINDOW = 2, 8
_COUNT_SECONDS = _GATHER_SECONDS = 5.0
# With no worker, it says so at the second count, and then twice a minute.
_IDLE_COUNTS_TOLD = 2
_IDLE_COUNTS_RETOLD = 6
_TOKEN_SECONDS = 0.5
_FAILURES = ("error", "cancelled")
_ENDS = ("finished", *_FAILURES)


class _Part(NamedTuple):
    level: int
    box: Box


class _Task(NamedTuple):
    round_: Round
    span: Box
    journal: Path
    token: Token


class OnCluster:
    def __init__(self, feed: Feed, client: Client) -> None:
        self._feed, self._client, self._part = feed, client, _Part(feed.level, feed.box)
        # Or workers would use chunks that they hold from an earlier export.
        self._parcel = Parcel(reopened(feed.pipeline))
        self._sent: Future | None = None
        self._counted_at, self._counted, self._idle_counts = -math.inf, [1], 0

    @property
    def engines(self) -> int:
        return len(self._threads())

    def call(self, function: Callable[..., _T], *arguments: Any) -> _T:
        with _explained():
            future = self._submit(_called, function, arguments)
            try:
                while True:
                    self._feed.check_stopped()
                    self._threads()
                    if future.status in _FAILURES:
                        future.result()
                    # Its worker may die between finishing and being asked for the result.
                    with suppress(TimeoutError):
                        if future.status == "finished":
                            return cast(_T, future.result(_GATHER_SECONDS))
                    time.sleep(POLL_SECONDS / 4)
            finally:
                future.release()

    def pour(
        self, round_: Round, journal: Journal, token: Token, on_voxels: Callable[[int], None]
    ) -> None:
        """Shards are reported as events, which unlike a task's result outlive their worker."""
        news: queue.SimpleQueue[Any] = queue.SimpleQueue()
        under_way: set[Future] = set()

        def take_news(seconds: float) -> None:
            with suppress(queue.Empty):
                while True:
                    written, seconds = news.get(timeout=seconds), 0
                    if written and not journal.is_finished(round_, shard := tuple(written[0])):
                        journal.finish(round_, shard, written[1])
                        on_voxels(round_.box(shard).size)

        groups, topic = self._groups(round_, journal), _topic(token, round_)
        with _explained():
            self._client.subscribe_topic(topic, lambda event: news.put(event[1]))
            try:
                while True:
                    self._feed.check_stopped()
                    while len(under_way) < self._window() and (span := next(groups, None)):
                        task = _Task(round_, span, journal.file, token)
                        under_way.add(future := self._submit(_poured, task))
                        future.add_done_callback(lambda _: news.put(None))
                    if not under_way:
                        return
                    take_news(POLL_SECONDS)
                    for future in [each for each in under_way if each.status in _ENDS]:
                        if future.status in _FAILURES:
                            future.result()
                        future.release()
                        under_way.remove(future)
            finally:
                for future in under_way:
                    future.release()
                take_news(0)
                with suppress(Exception):
                    self._client.unsubscribe_topic(topic)

    def _groups(self, round_: Round, journal: Journal) -> Iterator[Box]:
        span, stream = round_.span, Stream(self._feed, round_)
        most = min(
            _MOST_SHARDS_PER_TASK,
            span.size // (_TASKS_PER_THREAD * sum(self._threads())),
            max(span.size // _LEAST_TASKS, _SMALL_TASK),
        )
        grid = ChunkGrid(span.shape, group_shape(span.shape, stream.footprint, most))
        for group in map(grid.span_box, in_halves(grid.covering(span), (1,) * len(span.shape), 1)):
            if not all(journal.is_finished(round_, shard) for shard in points(group)):
                yield group

    def _submit(self, function: Callable[..., Any], *arguments: Any) -> Future:
        if self._sent is None:
            # As a task's result, which unlike scattered data outlives the worker that holds it.
            self._sent = self._client.submit(_itself, self._parcel, pure=False)
        key = f"chunkplan-export-{uuid.uuid4().hex}"
        work = _Bound(function, (self._part, *arguments))
        return self._client.submit(work, self._sent, key=key)

    def _window(self) -> int:
        return max(_LEAST_WINDOW, _WINDOW_PER_THREAD * sum(self._threads()))

    def _threads(self) -> list[int]:
        """Of each worker. Workers come and go, and it warns when none is working."""
        if time.monotonic() - self._counted_at > _COUNT_SECONDS:
            with _explained():
                self._counted = list(self._client.nthreads().values()) or [1]
                workers = self._client.scheduler_info()["workers"].values()
            self._counted_at = time.monotonic()
            is_idle = not any(each.get("status") == "running" for each in workers)
            self._idle_counts = (self._idle_counts + 1) * is_idle
            if self._idle_counts % _IDLE_COUNTS_RETOLD == _IDLE_COUNTS_TOLD:
                why = "are paused, as they are short of memory" if workers else "have not started"
                _log.warning(
                    "the export is waiting for dask's workers, which %s. It can be stopped, "
                    "and resumed later",
                    why,
                )
        return self._counted


class _Bound:
    """It keeps arguments from dask, which would take tuples and lists apart."""

    def __init__(self, function: Callable[..., Any], arguments: tuple[Any, ...]) -> None:
        self._function, self._arguments = function, arguments

    def __call__(self, parcel: Parcel) -> Any:
        try:
            return self._function(parcel, *self._arguments)
        finally:
            make_room_for_dask()


def _itself(parcel: Parcel) -> Parcel:
    return parcel


def _called(parcel: Parcel, part: _Part, function: Callable[..., _T], arguments: Any) -> _T:
    return function(Feed(parcel.opened(), *part, Tier.READ, lambda: None), *arguments)


def _poured(parcel: Parcel, part: _Part, task: _Task) -> None:
    from distributed import get_worker

    round_, worker, checked_at = task.round_, get_worker(), -_TOKEN_SECONDS

    def check_wanted() -> None:
        nonlocal checked_at
        if time.monotonic() - checked_at < _TOKEN_SECONDS:
            return
        if not task.token.is_current:
            raise ExportError(
                f"the worker {worker.address} does not see this run in {task.token.file.parent}; "
                "workers need the same file system as the client"
            )
        checked_at = time.monotonic()

    def on_written(shard: Index, size_bytes: int) -> None:
        worker.log_event(_topic(task.token, round_), (shard, size_bytes))

    check_wanted()
    stream = Stream(Feed(parcel.opened(), *part, Tier.READ, check_wanted), round_, worker_threads())
    # A task that is run again, after its worker died, leaves out what that one finished.
    with Journal(task.journal, round_.folder, round_.layout) as journal:
        stream.pour(task.span, lambda shard: journal.is_finished(round_, shard), on_written)


def _topic(token: Token, round_: Round) -> str:
    return f"chunkplan-export-{token.text}-{round_.levels[0]}"


@contextmanager
def _explained() -> Iterator[None]:
    from concurrent.futures import CancelledError

    from distributed import KilledWorker

    try:
        yield
    except KilledWorker as error:
        raise ExportError(
            "workers died again and again on the same shards, perhaps for want of memory"
        ) from error
    except ChunkplanError:
        raise
    except (CancelledError, Exception) as error:
        raise ExportError(f"the cluster failed: {describe(error)}") from error
