"""Run an export on dask.distributed, and start or join a cluster for it.

A task is a group of shards, and a bounded number are submitted at a time. Workers read and write
the stores themselves. Only the client writes the journal.
"""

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
from functools import partial
from multiprocessing import resource_tracker
from pathlib import Path
from typing import TYPE_CHECKING, Any, TypeVar, cast

from chunkplan._errors import ChunkplanError, ExportError, InputError, describe
from chunkplan._export.layout import Layout, Round
from chunkplan._export.stream import (
    POLL_SECONDS,
    Footprint,
    LocalRunner,
    ResultReader,
    ShardStream,
    with_axis,
)
from chunkplan._export.workspace import Journal, Token
from chunkplan._grid import Box, ChunkGrid, Shape
from chunkplan._grid.box import in_halves, points
from chunkplan._pipeline.backend import Tier
from chunkplan._pipeline.engine import usable_cores
from chunkplan._pipeline.memory import memory_limit
from chunkplan._pipeline.pipeline import Pipeline, reopened
from chunkplan._pipeline.worker import Payload, make_room_for_dask, worker_threads

if TYPE_CHECKING:
    from distributed import Client, Future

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
_COUNT_SECONDS = 5.0
_GATHER_SECONDS = 5.0
# With no worker, it says so at the second count, and then twice a minute.
_IDLE_COUNTS_TOLD = 2
_IDLE_COUNTS_RETOLD = 6
_TOKEN_SECONDS = 0.5
_FAILURES = ("error", "cancelled")
_ENDS = ("finished", *_FAILURES)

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


class ClusterRunner(LocalRunner):
    """Does an export's computing on the workers of a dask client."""

    def __init__(self, reader: ResultReader, client: Client) -> None:
        super().__init__(reader)
        self._client = client
        # Or workers would use chunks that they hold from an earlier export.
        self._payload = Payload(reopened(reader.pipeline))
        self._sent: Future | None = None
        self._counted_at = -math.inf
        self._counted = [1]
        self._idle_counts = 0

    def engine_count(self) -> int:
        return len(self._threads())

    def call(self, function: Callable[..., _T], *arguments: Any) -> _T:
        with _explained():
            future = self._submit(function, arguments)
            try:
                while True:
                    self.reader.check_cancelled()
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

    def write_shards(
        self, round_: Round, journal: Journal, token: Token, on_voxels: Callable[[int], None]
    ) -> None:
        # Shards are reported as events, which unlike a task's result outlive their worker.
        topic = f"chunkplan-export-{token.text}-{round_.numbers[0]}"
        events: queue.SimpleQueue[Any] = queue.SimpleQueue()
        under_way: set[Future] = set()

        def take_events(seconds: float) -> None:
            with suppress(queue.Empty):
                while True:
                    written = events.get(timeout=seconds)
                    seconds = 0
                    if written and not journal.is_finished(round_, shard := tuple(written[0])):
                        journal.finish(round_, shard, written[1])
                        on_voxels(round_.box(shard).size)

        groups = self._groups(round_, journal)
        shared = (journal.writer.place, journal.writer.layout, round_, journal.file, topic)
        with _explained():
            self._client.subscribe_topic(topic, lambda event: events.put(event[1]))
            try:
                while True:
                    self.reader.check_cancelled()
                    window = max(_MIN_WINDOW, _WINDOW_PER_THREAD * sum(self._threads()))
                    while len(under_way) < window and (span := next(groups, None)):
                        under_way.add(future := self._submit(_write_group, (span, *shared), token))
                        future.add_done_callback(lambda _: events.put(None))
                    if not under_way:
                        return
                    take_events(POLL_SECONDS)
                    for future in [each for each in under_way if each.status in _ENDS]:
                        if future.status in _FAILURES:
                            future.result()
                        future.release()
                        under_way.remove(future)
            finally:
                for future in under_way:
                    future.release()
                take_events(0)
                with suppress(Exception):
                    self._client.unsubscribe_topic(topic)

    def _groups(self, round_: Round, journal: Journal) -> Iterator[Box]:
        """Yield the span of each task, but for those whose shards are all finished."""
        span = round_.span
        stream = ShardStream(self.reader, journal.writer.place, journal.writer.layout, round_)
        max_shards = min(
            _MAX_SHARDS_PER_TASK,
            span.size // (_TASKS_PER_THREAD * sum(self._threads())),
            max(span.size // _MIN_TASKS, _SMALL_TASK),
        )
        grid = ChunkGrid(span.shape, group_shape(span.shape, stream.footprint, max_shards))
        for group in map(grid.span_box, in_halves(grid.covering(span), (1,) * len(span.shape), 1)):
            if not all(journal.is_finished(round_, shard) for shard in points(group)):
                yield group

    def _submit(
        self, function: Callable[..., Any], arguments: tuple[Any, ...], token: Token | None = None
    ) -> Future:
        if self._sent is None:
            # As a task's result, which unlike scattered data outlives the worker that holds it.
            self._sent = self._client.submit(_itself, self._payload, pure=False)
        # A partial keeps arguments from dask, which would take tuples and lists apart.
        task = partial(_run_task, function, arguments, self.reader.level, self.reader.box, token)
        return self._client.submit(task, self._sent, key=f"chunkplan-export-{uuid.uuid4().hex}")

    def _threads(self) -> list[int]:
        """Return the threads of each worker. Workers come and go, and it warns when none works."""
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


def group_shape(counts: Shape, footprint: Footprint, max_shards: int) -> Shape:
    """Return the shape of a group of shards that share as much of their input as they can."""
    shape = (1,) * len(counts)
    while True:
        doubled = (with_axis(shape, axis, min(2 * shape[axis], n)) for axis, n in enumerate(counts))
        larger = [each for each in doubled if each != shape and math.prod(each) <= max_shards]
        if not larger:
            return shape
        shape = min(larger, key=lambda each: footprint(each) / math.prod(each))


def _itself(payload: Payload[Pipeline]) -> Payload[Pipeline]:
    return payload


def _run_task(
    function: Callable[..., _T],
    arguments: tuple[Any, ...],
    level: int,
    box: Box,
    token: Token | None,
    payload: Payload[Pipeline],
) -> _T:
    """Call a function on a worker, for as long as `token`, if given, is current."""
    from distributed import get_worker

    address = get_worker().address
    checked_at = -math.inf

    def check_token() -> None:
        nonlocal checked_at
        if token is None or time.monotonic() - checked_at < _TOKEN_SECONDS:
            return
        if not token.is_current:
            raise ExportError(
                f"the worker {address} does not see this run in {token.file.parent}; "
                "workers need the same file system as the client"
            )
        checked_at = time.monotonic()

    try:
        check_token()
        return function(
            ResultReader(payload.opened(), level, box, Tier.READ, check_token), *arguments
        )
    finally:
        make_room_for_dask()


def _write_group(
    reader: ResultReader,
    span: Box,
    folder: Path,
    layout: Layout,
    round_: Round,
    file: Path,
    topic: str,
) -> None:
    """Write a span of shards on a worker, and report each as an event. `file` is the journal."""
    from distributed import get_worker

    log_event = partial(get_worker().log_event, topic)
    stream = ShardStream(reader, folder, layout, round_, worker_threads())
    # A task that is run again, after its worker died, leaves out what that one finished.
    with Journal(file, stream.writer) as journal:
        stream.write(span, partial(journal.is_finished, round_), lambda *shard: log_event(shard))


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


# Starting and joining a cluster


@contextmanager
def local_cluster(workers: int, threads: int | None = None) -> Iterator[Client]:
    """Start worker processes that listen on loopback only, and end with this process.

    They admit only those who have this cluster's own TLS key, which is made anew each time. By
    default they share the cores evenly. The client does not become dask's default.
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
    """Join the scheduler at `address`, such as ``tcp://host:8786``, and leave it running."""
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
    """Block Ctrl-C in this thread and all that it starts, so that it reaches only the client."""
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
