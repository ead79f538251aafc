"""Run an export on dask.distributed: a task per group of shards, a bounded number at a time."""

from __future__ import annotations

import asyncio
import logging
import math
import os
import queue
import signal
import time
import uuid
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, contextmanager, suppress
from multiprocessing import resource_tracker
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple, TypeVar, cast

from chunkplan._errors import ChunkplanError, ExportError, InputError, describe
from chunkplan._export.layout import group_shape
from chunkplan._export.stream import POLL_SECONDS, Feed, Round, Stream
from chunkplan._export.workspace import Journal, Token
from chunkplan._grid import Box, ChunkGrid, Index
from chunkplan._grid.box import in_halves, points
from chunkplan._pipeline.backend import (
    Tier,
)
from chunkplan._pipeline.engine import usable_cores
from chunkplan._pipeline.memory import memory_limit
from chunkplan._pipeline.worker import Payload, make_room_for_dask, reopened, worker_threads

if TYPE_CHECKING:
    from distributed import Client, Future

# --- A client of dask.distributed: on worker processes of its own, or of a running scheduler.

_LOOPBACK = "127.0.0.1"
_INSTALL = "install napari-chunkplan with its extra 'cluster'"
_CONNECT_SECONDS = 10.0
# Nothing waits for what a worker is still computing, so after this it is killed.
_CLOSE_SECONDS = 1.0
_CONFIG: dict[str, Any] = {
    # With dask's threshold, glibc maps fresh pages for every chunk, which takes a third more time.
    "distributed.nanny.pre-spawn-environ.MALLOC_TRIM_THRESHOLD_": None,
    # These wake up to a hundred times a second, for a dashboard that there is not.
    "distributed.worker.profile.enabled": False,
    "distributed.admin.tick.interval": "1s",
    "distributed.admin.system-monitor.interval": "2s",
    # Pages over HTTP ask for no credentials, and would show the logs to every user of the machine.
    "distributed.scheduler.http.routes": [],
    "distributed.worker.http.routes": [],
}
# A worker that is not back 15 s after it died would be given up for good, and with the last one
# gone an export waits for ever. dask reads this at each death.
_PATIENCE = {"distributed.deploy.lost-worker-timeout": "365d"}


@contextmanager
def local_cluster(workers: int, threads: int | None = None) -> Iterator[Client]:
    """Worker processes that listen on loopback only, and end with this process however it ends.

    They admit only those who have this cluster's own TLS key, which is made anew each time.
    By default they share the cores evenly. The client does not become dask's default.
    """
    distributed = _distributed()
    if workers < 1 or (threads is not None and threads < 1):
        raise InputError("a cluster needs at least one worker, with at least one thread")
    threads = threads or max(usable_cores() // workers, 1)
    with ExitStack() as stack:
        # Leaving the pool waits for the start, so after a Ctrl-C there is a whole cluster to close.
        with ThreadPoolExecutor(1, initializer=_block_interrupts) as pool:
            cluster = pool.submit(_started, distributed, workers, threads, stack).result()
        yield stack.enter_context(_client_of(distributed, cluster))


@contextmanager
def connected(address: str) -> Iterator[Client]:
    """Of the scheduler at `address`, such as ``tcp://host:8786``. It is left running."""
    distributed = _distributed()
    with ExitStack() as stack:
        try:
            client = stack.enter_context(_client_of(distributed, address))
        except (OSError, ValueError, RuntimeError) as error:
            raise ChunkplanError(
                f"no dask scheduler answers at {address!r}: {describe(error)}"
            ) from error
        yield client


def _distributed() -> Any:
    try:
        import distributed
    except ImportError as error:
        raise ChunkplanError(f"a cluster needs dask.distributed; {_INSTALL}") from error
    return distributed


@contextmanager
def _client_of(distributed: Any, scheduler: Any) -> Iterator[Client]:
    # Used in a `with`, a client would be the current one for all of dask.
    client = distributed.Client(scheduler, timeout=_CONNECT_SECONDS, set_as_default=False)
    try:
        yield client
    finally:
        client.close()


def _block_interrupts() -> None:
    """Threads and processes inherit this, so a terminal's Ctrl-C reaches only the client."""
    if hasattr(signal, "pthread_sigmask"):
        # Starting it unblocks SIGINT, in whichever thread needs it first.
        resource_tracker.ensure_running()
        signal.pthread_sigmask(signal.SIG_BLOCK, {signal.SIGINT})


def _started(distributed: Any, workers: int, threads: int, stack: ExitStack) -> Any:
    import dask

    stack.enter_context(dask.config.set(_PATIENCE))
    before = set(os.environ)
    try:
        with dask.config.set(_CONFIG):
            cluster = distributed.LocalCluster(
                n_workers=workers,
                threads_per_worker=threads,
                # dask's own default overlooks a batch job's limit.
                memory_limit=memory_limit().bytes // workers,
                processes=True,
                host=_LOOPBACK,
                security=True,
                # The scheduler serves HTTP even with no dashboard, by default on port 8787.
                dashboard_address=f"{_LOOPBACK}:0",
                scheduler_kwargs={"dashboard": False},
                silence_logs=logging.CRITICAL,
            )
    except ImportError as error:
        raise ChunkplanError(f"the workers need cryptography; {_INSTALL}") from error
    except (OSError, RuntimeError) as error:
        raise ChunkplanError(f"the workers did not start: {describe(error)}") from error
    finally:
        # Nannies set their workers' variables in this process, anew for each that they start.
        for name in os.environ.keys() - before:
            del os.environ[name]
    stack.callback(cluster.close)
    stack.callback(cluster.sync, _close_workers, cluster)
    return cluster


async def _close_workers(cluster: Any) -> None:
    closing = [nanny.close(_CLOSE_SECONDS) for nanny in cluster.workers.values()]
    await asyncio.gather(*closing, return_exceptions=True)


# --- Run an export on dask.distributed: a task per group of shards, a bounded number at a time.
#
# Workers read and write the stores themselves. Only the client writes the journal.

_T = TypeVar("_T")
_log = logging.getLogger("chunkplan")
# Larger groups share more halos, and smaller ones leave workers idle for less at the end.
_MAX_SHARDS_PER_TASK = 64
_TASKS_PER_THREAD = 4
# Workers may still be joining, so there are this many tasks unless each would be tiny.
_MIN_TASKS = 256
_SMALL_TASK = 4
# A cluster that scales itself needs to see a backlog.
_WINDOW_PER_THREAD = 2
_MIN_WINDOW = 8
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
        self._feed = feed
        self._client = client
        self._part = _Part(feed.level, feed.box)
        # Or workers would use chunks that they hold from an earlier export.
        self._payload = Payload(reopened(feed.pipeline))
        self._sent: Future | None = None
        self._counted_at = -math.inf
        self._counted = [1]
        self._idle_counts = 0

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
                    written = news.get(timeout=seconds)
                    seconds = 0
                    if written and not journal.is_finished(round_, shard := tuple(written[0])):
                        journal.finish(round_, shard, written[1])
                        on_voxels(round_.box(shard).size)

        groups = self._groups(round_, journal)
        topic = _topic(token, round_)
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
        span = round_.span
        stream = Stream(self._feed, round_)
        most = min(
            _MAX_SHARDS_PER_TASK,
            span.size // (_TASKS_PER_THREAD * sum(self._threads())),
            max(span.size // _MIN_TASKS, _SMALL_TASK),
        )
        grid = ChunkGrid(span.shape, group_shape(span.shape, stream.footprint, most))
        for group in map(grid.span_box, in_halves(grid.covering(span), (1,) * len(span.shape), 1)):
            if not all(journal.is_finished(round_, shard) for shard in points(group)):
                yield group

    def _submit(self, function: Callable[..., Any], *arguments: Any) -> Future:
        if self._sent is None:
            # As a task's result, which unlike scattered data outlives the worker that holds it.
            self._sent = self._client.submit(_itself, self._payload, pure=False)
        key = f"chunkplan-export-{uuid.uuid4().hex}"
        work = _Bound(function, (self._part, *arguments))
        return self._client.submit(work, self._sent, key=key)

    def _window(self) -> int:
        return max(_MIN_WINDOW, _WINDOW_PER_THREAD * sum(self._threads()))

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
        self._function = function
        self._arguments = arguments

    def __call__(self, payload: Payload) -> Any:
        try:
            return self._function(payload, *self._arguments)
        finally:
            make_room_for_dask()


def _itself(payload: Payload) -> Payload:
    return payload


def _called(payload: Payload, part: _Part, function: Callable[..., _T], arguments: Any) -> _T:
    return function(Feed(payload.opened(), *part, Tier.READ, lambda: None), *arguments)


def _poured(payload: Payload, part: _Part, task: _Task) -> None:
    from distributed import get_worker

    round_ = task.round_
    worker = get_worker()
    checked_at = -_TOKEN_SECONDS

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
    stream = Stream(
        Feed(payload.opened(), *part, Tier.READ, check_wanted), round_, worker_threads()
    )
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
