"""Run passes and exports on dask.distributed, and start or join a cluster for that.

A task is a span of a pass or a group of shards, and a bounded number are submitted at a time.
Workers read and write the stores themselves. Only the client merges parts, and writes the journal.
"""

from __future__ import annotations

import asyncio
import logging
import math
import os
import queue
import signal
import threading
import time
import uuid
import warnings
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import replace
from functools import partial
from multiprocessing import resource_tracker
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple, TypeVar

from chunkplan._errors import Cancelled, ChunkplanError, ExportError, InputError, describe
from chunkplan._export.layout import Layout, Round
from chunkplan._export.options import ProgressMeter
from chunkplan._export.passes import make_passes, pending_of
from chunkplan._export.provenance import Check
from chunkplan._export.stream import (
    POLL_SECONDS,
    Footprint,
    LocalRunner,
    ResultReader,
    ShardStream,
    wait_for,
    with_axis,
)
from chunkplan._export.workspace import Journal, ReadLog, Token
from chunkplan._graph.stage import Stage
from chunkplan._graph.summaries import Summaries
from chunkplan._graph.summary import PassWork, pass_work
from chunkplan._grid import Box, ChunkGrid, Index, Shape
from chunkplan._grid.box import in_halves, points
from chunkplan._pipeline.backend import Tier
from chunkplan._pipeline.engine import usable_cores
from chunkplan._pipeline.memory import memory_limit
from chunkplan._pipeline.pipeline import Pipeline, reopened_together
from chunkplan._pipeline.request import NoVoxels
from chunkplan._pipeline.worker import Found, Payload, Place, make_room_for_dask, worker_threads

if TYPE_CHECKING:
    from distributed import Client, Future

_T = TypeVar("_T")
_log = logging.getLogger("chunkplan")
# Larger groups share more halos, and smaller ones leave workers idle for less at the end.
_MAX_SHARDS_PER_TASK = 64
_MAX_CHUNKS_PER_TASK = 32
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


def check_is_client(client: object) -> None:
    if client is not None and not hasattr(client, "subscribe_topic"):
        raise InputError(f"client must be a dask.distributed Client, not {client!r}")


class Task(NamedTuple):
    """What a function is given on a worker."""

    pipelines: list[Pipeline]
    stage: Stage
    """It has every summary that the client had when it submitted the task."""
    check_cancelled: Check


class Workers:
    """The workers of a dask client, for one stage of some pipelines.

    `build` makes that stage from the pipelines on a worker. Each summary that is ready goes to the
    workers once, and later tasks wait for it, so no worker makes a pass by itself.
    """

    def __init__(
        self,
        client: Client,
        pipelines: Sequence[Pipeline],
        stage: Stage,
        build: Callable[..., Stage],
    ) -> None:
        self._client = client
        # Or workers would use chunks that they hold from an earlier run.
        self._payloads = [Payload(each) for each in reopened_together(pipelines)]
        self._places = Place.all_of(stage)
        self._build = build
        self._sent: dict[Payload[Pipeline] | Place, Future] = {}
        self._counted_at = -math.inf
        self._counted = [1]
        self._idle_counts = 0

    @property
    def window(self) -> int:
        """The most tasks to have under way."""
        return max(_MIN_WINDOW, _WINDOW_PER_THREAD * sum(self.threads()))

    def submit(self, function: Callable[[Task], Any], token: Token | None = None) -> Future:
        """Have a worker call a function, for as long as `token`, if given, is current."""
        for payload in self._payloads:
            if payload not in self._sent:
                self._sent[payload] = self._send(payload)
        for place, stage in self._places.items():
            if place not in self._sent and not stage.is_pending:
                self._sent[place] = self._send(Found.of(place, stage))
        # A partial keeps arguments from dask, which would take tuples and lists apart.
        task = partial(_run_task, function, self._build, token)
        key = f"chunkplan-export-{uuid.uuid4().hex}"
        return self._client.submit(task, *self._sent.values(), key=key)

    def results(
        self, functions: Iterator[Callable[[Task], _T]], poll: Check, token: Token | None = None
    ) -> Iterator[_T]:
        """Yield what each function returns on a worker, in any order. `poll` raises to stop."""
        under_way: set[Future] = set()
        has_news = threading.Event()
        with _explained():
            try:
                while True:
                    poll()
                    window = self.window
                    while len(under_way) < window and (function := next(functions, None)):
                        under_way.add(future := self.submit(function, token))
                        future.add_done_callback(lambda _: has_news.set())
                    if not under_way:
                        return
                    has_news.wait(POLL_SECONDS)
                    has_news.clear()
                    for future in [each for each in under_way if each.status in _ENDS]:
                        if future.status in _FAILURES:
                            future.result()
                        # Its worker may die between finishing and being asked for the result.
                        with suppress(TimeoutError):
                            yield future.result(_GATHER_SECONDS)
                            future.release()
                            under_way.remove(future)
            finally:
                for future in under_way:
                    future.release()

    def gather(
        self, stage: Stage, poll: Check, image: Path | None = None, token: Token | None = None
    ) -> None:
        """Add its missing parts to a pass. What workers read joins the read log of `image`."""
        place = next(place for place, each in self._places.items() if each is stage)
        summary = pass_work(stage).summary
        missing = summary.missing()
        even_share = len(missing) // (_TASKS_PER_THREAD * sum(self.threads()))
        max_chunks = min(max(even_share, 1), _MAX_CHUNKS_PER_TASK)
        spans = (
            s for each in missing.spans() for s in in_halves(each, stage.cut_weights, max_chunks)
        )
        for parts in self.results(
            (partial(_parts_of, place, s, image) for s in spans), poll, token
        ):
            for chunk, part in parts.items():
                summary.add(chunk, part)

    def threads(self) -> list[int]:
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
                    "it is waiting for dask's workers, which %s. An export can be stopped, and "
                    "resumed later",
                    why,
                )
        return self._counted

    def _send(self, thing: object) -> Future:
        """Send something as a task's result, which unlike scattered data outlives its worker."""
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", "Sending large graph")
            return self._client.submit(_itself, thing, pure=False)


class ClusterRunner(LocalRunner):
    """Does an export's computing on the workers of a dask client."""

    def __init__(self, reader: ResultReader, meter: ProgressMeter, client: Client) -> None:
        super().__init__(reader, meter)
        self._client = client
        build = partial(_result_stage, reader.level, reader.box)
        self._workers = Workers(client, [reader.pipeline], reader.stage, build)

    @property
    def held_bytes(self) -> int:
        # Another worker may get the same chunks next time.
        return 0

    def engine_count(self) -> int:
        return len(self._workers.threads())

    def call(self, function: Callable[..., _T], *arguments: Any) -> _T:
        tasks = iter([self._with_reader(function, *arguments)])
        (result,) = self._workers.results(tasks, self.reader.check_cancelled)
        return result

    def make_passes(
        self,
        image: Path | None = None,
        token: Token | None = None,
        on_made: Callable[[], None] = lambda: None,
    ) -> None:
        reader = self.reader
        gather = partial(self._workers.gather, image=image, token=token)
        pending = pending_of(reader.stage)
        make_passes(
            pending,
            reader.backend,
            reader.tier,
            self._meter,
            reader.check_cancelled,
            gather,
            on_made,
        )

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
                    window = self._workers.window
                    while len(under_way) < window and (span := next(groups, None)):
                        write = self._with_reader(_write_group, span, *shared)
                        under_way.add(future := self._workers.submit(write, token))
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
            span.size // (_TASKS_PER_THREAD * sum(self._workers.threads())),
            max(span.size // _MIN_TASKS, _SMALL_TASK),
        )
        grid = ChunkGrid(span.shape, group_shape(span.shape, stream.footprint, max_shards))
        for group in map(grid.span_box, in_halves(grid.covering(span), (1,) * len(span.shape), 1)):
            if not all(journal.is_finished(round_, shard) for shard in points(group)):
                yield group

    def _with_reader(self, function: Callable[..., _T], *arguments: Any) -> Callable[[Task], _T]:
        return partial(_call_with_reader, function, arguments, self.reader.level, self.reader.box)


def group_shape(counts: Shape, footprint: Footprint, max_shards: int) -> Shape:
    """Return the shape of a group of shards that share as much of their input as they can."""
    shape = (1,) * len(counts)
    while True:
        doubled = (with_axis(shape, axis, min(2 * shape[axis], n)) for axis, n in enumerate(counts))
        larger = [each for each in doubled if each != shape and math.prod(each) <= max_shards]
        if not larger:
            return shape
        shape = min(larger, key=lambda each: footprint(each) / math.prod(each))


def _itself(thing: _T) -> _T:
    return thing


def _run_task(
    function: Callable[[Task], _T],
    build: Callable[..., Stage],
    token: Token | None,
    *sent: Payload[Pipeline] | Found,
) -> _T:
    """Call a function on a worker, while it is wanted and `token`, if given, is current."""
    from distributed import get_worker

    worker = get_worker()
    key = worker.get_current_task()
    checked_at = -math.inf

    def check_cancelled() -> None:
        nonlocal checked_at
        if token is None:
            # dask cannot stop a task that has started.
            if getattr(worker.state.tasks.get(key), "state", None) == "cancelled":
                raise Cancelled("the task was cancelled")
            return
        if time.monotonic() - checked_at < _TOKEN_SECONDS:
            return
        if not token.is_current:
            raise ExportError(
                f"the worker {worker.address} does not see this run in {token.file.parent}; "
                "workers need the same file system as the client"
            )
        checked_at = time.monotonic()

    try:
        check_cancelled()
        pipelines = [each.opened() for each in sent if isinstance(each, Payload)]
        stage = build(*pipelines)
        for each in sent:
            if isinstance(each, Found):
                each.give_to(stage)
        return function(Task(pipelines, stage, check_cancelled))
    finally:
        make_room_for_dask()


def _result_stage(level: int, box: Box, pipeline: Pipeline) -> Stage:
    return pipeline.stage_for(level, box)[0]


def _call_with_reader(
    function: Callable[..., _T], arguments: tuple[Any, ...], level: int, box: Box, task: Task
) -> _T:
    reader = ResultReader(task.pipelines[0], level, box, Tier.READ, task.check_cancelled)
    return function(reader, *arguments)


def _parts_of(place: Place, span: Box, image: Path | None, task: Task) -> dict[Index, Any]:
    """Go over a span of a pass on a worker, and return the parts. The worker keeps none."""
    pipeline = task.pipelines[0]
    backend = pipeline.engine.backend
    shared = place.among(task.stage)
    resources = replace(backend.resources, summaries=Summaries())
    work = PassWork(pass_work(shared).survey, shared.name, shared.reads, resources)
    stage = replace(shared, key=work.key, work=work)
    request = backend.read(stage, stage.grid.span_box(span), NoVoxels())
    wait_for(request, task.check_cancelled)
    if image is not None:
        ReadLog(pipeline, image).save()
    return work.summary.parts()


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
            "workers died again and again on the same chunks, perhaps for want of memory"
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
