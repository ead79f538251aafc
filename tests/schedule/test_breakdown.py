"""A fault outside any op ends reads with an error, and never leaves them waiting."""

from dataclasses import replace

import numpy as np
import pytest

import chunkplan as cp
from chunkplan._graph.geometry import Halo
from chunkplan._pipeline.request import Mosaic
from chunkplan._schedule.cache import Cache
from chunkplan._schedule.costs import Costs
from tests.support.probes import TIMEOUT, probe
from tests.support.reference import noise


def out_of_memory(*arguments):
    raise MemoryError


def test_a_chunk_that_cannot_be_delivered_fails_only_its_own_read(engine, monkeypatch):
    voxels = noise((8, 8))
    p = cp.Pipeline(voxels, chunks=4, engine=engine)
    with monkeypatch.context() as patch:
        patch.setattr(Mosaic, "take", out_of_memory)
        with pytest.raises(cp.ChunkplanError, match=r"cannot deliver.*MemoryError"):
            p.request(0).result(TIMEOUT)
    np.testing.assert_array_equal(p.read(0), voxels)


def test_a_fault_in_the_scheduler_ends_this_read_and_refuses_the_next(monkeypatch):
    monkeypatch.setattr(Costs, "measure", out_of_memory)
    with cp.Engine("cpu") as engine:
        p = cp.Pipeline(noise((8, 8)), chunks=4, engine=engine)
        for _ in range(2):
            with pytest.raises(cp.ChunkplanError, match=r"engine has stopped.*MemoryError"):
                p.request(0).result(TIMEOUT)


def test_a_fault_on_the_thread_of_one_read_ends_another_that_waits(gate, monkeypatch):
    with cp.Engine("cpu") as engine:
        waiting = cp.Pipeline(noise((8, 8)), [probe(gate)], engine=engine).request()
        gate.wait_for_calls(1)
        monkeypatch.setattr(Cache, "make_room", lambda *_, **__: out_of_memory())
        for read in (cp.Pipeline(noise((4, 4)), engine=engine).read, lambda: waiting.result(0)):
            with pytest.raises(cp.ChunkplanError, match=r"engine has stopped.*MemoryError"):
                read()
        gate.open()


def test_a_call_that_reads_what_was_not_asked_for_fails_rather_than_spins(engine):
    p = cp.Pipeline(cp.open(noise((8, 8)), chunks=4), [cp.ops.Mean(3)], chunks=4, engine=engine)
    stage, box = p.stage_for(0, np.s_[:4, :4])
    stage = replace(stage, reads=[stage.reads[0]._replace(mapping=Halo((0, 0)))])
    with pytest.raises(cp.ChunkplanError, match="is not held"):
        engine.backend.read(stage, box).result(TIMEOUT)
