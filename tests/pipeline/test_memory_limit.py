"""The budget fits the machine, the container and the job, and a dropped engine gives it back."""

import gc
import subprocess
import sys
import threading
import weakref

import numpy as np
import pytest

import chunkplan as cp
from chunkplan._pipeline import worker
from chunkplan._schedule import driver
from tests.support.probes import Gate, probe, virtual, wait_until

GIB = 2**30
NO_LIMIT = 2**63 - 4096
CGROUPS = {
    "v2 container": ("0::/", {"memory.max": 2 * GIB}),
    "v2 job": (
        "0::/slurm/job_1/step_0",
        {"slurm/job_1/memory.max": 2 * GIB, "slurm/job_1/step_0/memory.max": "max"},
    ),
    "v1 container": ("5:cpu:/x\n4:memory:/docker/ab", {"memory/memory.limit_in_bytes": 2 * GIB}),
    "v1 job": (
        "4:blkio,memory:/slurm/job_1\n0::/",
        {
            "memory/memory.limit_in_bytes": NO_LIMIT,
            "memory/slurm/job_1/memory.limit_in_bytes": 2 * GIB,
            "memory/slurm/job_2/memory.limit_in_bytes": GIB,
        },
    ),
}
SLURM = {
    "per node": {"SLURM_MEM_PER_NODE": "2048"},
    "per CPU": {"SLURM_MEM_PER_CPU": "512", "SLURM_CPUS_ON_NODE": "4"},
}


@pytest.fixture
def limit_to_2_gib(machine, monkeypatch):
    def limit(how="v2 container"):
        own, files = CGROUPS.get(how, ("0::/", {}))
        for name, text in {"own": own, **files}.items():
            (machine / name).parent.mkdir(parents=True, exist_ok=True)
            (machine / name).write_text(f"{text}\n")
        for name, value in SLURM.get(how, {}).items():
            monkeypatch.setenv(name, value)

    return limit


@pytest.mark.parametrize("how", [*CGROUPS, *SLURM])
def test_the_default_is_half_of_a_limit_and_more_than_it_is_refused(
    limit_to_2_gib, make_engine, how
):
    limit_to_2_gib(how)
    engine = make_engine()
    assert engine.stats().budget_bytes == GIB
    assert make_engine(memory="2GiB").stats().budget_bytes == 2 * GIB
    with pytest.raises(cp.ChunkplanError, match=r"more than the 2\.1\d* GB that this .*job"):
        make_engine(memory="4GB")
    with pytest.raises(cp.ChunkplanError, match=r"3\.0 GB, more than .* the 2\.1"):
        cp.Pipeline(virtual((3000, 1000, 1000), (64,) * 3), engine=engine).request()


@pytest.mark.parametrize("text", ["0", "", "2G", "-1"])
def test_with_no_limit_the_default_is_4_gb(machine, make_engine, monkeypatch, text):
    monkeypatch.setenv("SLURM_MEM_PER_NODE", text)
    assert make_engine().stats().budget_bytes == 4 * 10**9


ULIMIT = """
import os
import resource
import psutil
import chunkplan as cp

os.cpu_count = lambda: 2
for kind in (resource.RLIMIT_DATA, resource.RLIMIT_AS):
    before = resource.getrlimit(kind)
    resource.setrlimit(kind, (psutil.Process().memory_info().vms + 2 * 10**9, before[1]))
    with cp.Engine("cpu", workers=1) as engine:
        assert 4 * 10**8 < engine.stats().budget_bytes < 6 * 10**8
    resource.setrlimit(kind, before)
"""


@pytest.mark.skipif(sys.platform != "linux", reason="only Linux enforces them")
def test_the_default_fits_what_a_ulimit_leaves():
    subprocess.run([sys.executable, "-c", ULIMIT], check=True)


def test_the_impossible_is_refused_and_changes_nothing(machine, make_engine):
    engine = make_engine()
    for set_budget in (cp.Engine, engine.backend.configure):
        with pytest.raises(cp.ChunkplanError, match="more than the 16 GB that this machine has"):
            set_budget(memory="1000TB")
    assert engine.stats().budget_bytes == 4 * 10**9


def test_a_worker_keeps_to_its_own_limit(limit_to_2_gib, monkeypatch):
    limit_to_2_gib()
    monkeypatch.setattr(worker, "_process", worker._Process())
    monkeypatch.setattr(worker, "_own_limit_bytes", worker._own_limit_bytes.__wrapped__)
    with worker.worker_engine(worker.Wishes("cpu", 8 * 10**9, True)) as engine:
        assert engine.stats().budget_bytes == GIB


DATA = np.ones((64, 64), np.float32)


def read(engine):
    cp.Pipeline(DATA, [cp.ops.Gaussian(1)], engine=engine).read()


def fail(engine):
    with pytest.raises(cp.ChunkplanError, match="bad block"):
        cp.Pipeline(DATA, [probe(Gate(), bad=[(0, 0)])], 32, engine=engine).read()


def name(engine):
    cp.Pipeline(DATA, [cp.ops.Gaussian(1)], name="kept", engine=engine).read()


@pytest.mark.parametrize(("use", "max_left"), [(read, 0), (fail, 1), (name, 1)])
def test_dropped_engines_free_their_chunks_and_threads(monkeypatch, use, max_left):
    """One that is in a cycle, as with a named pipeline, lasts until the next is made."""
    monkeypatch.setattr(driver, "_MAX_UNCOLLECTED_BYTES", -1 if max_left else 2**60)
    before = set(threading.enumerate())
    caches = weakref.WeakSet()
    gc.disable()
    try:
        for _ in range(4 if max_left else 12):
            engine = cp.Engine("cpu", workers=2)
            use(engine)
            assert engine.stats().held_bytes
            caches.add(engine.backend._driver.state.cache)
            wait_until(lambda threads=engine.backend._driver._threads: not threads.unfinished_tasks)
            del engine
        assert len(caches) <= max_left
    finally:
        gc.enable()
    gc.collect()
    wait_until(lambda: set(threading.enumerate()) <= before)
