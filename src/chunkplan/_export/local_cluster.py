"""A client of dask.distributed: on worker processes of its own, or of a running scheduler."""

from __future__ import annotations

import asyncio
import logging
import os
import signal
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, contextmanager
from multiprocessing import resource_tracker
from typing import TYPE_CHECKING, Any

from chunkplan._errors import ChunkplanError, InputError, describe
from chunkplan._pipeline.engine import usable_cores
from chunkplan._pipeline.memory import memory_limit

if TYPE_CHECKING:
    from distributed import Client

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
