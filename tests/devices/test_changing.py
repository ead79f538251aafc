"""An engine whose device is changed while it works."""

import gc

import numpy as np
import pytest

import chunkplan as cp
from chunkplan._pipeline.backend import Tier
from tests.support.probes import TIMEOUT, wait_until
from tests.support.row import ROW, Inbox, held


def telling(engine, gate):
    """Its result is 1 where it was computed on a GPU, and 0 elsewhere."""

    class Tells(cp.Op):
        device = "any"
        slots = 1

        def apply(self, block):
            gate.enter(None)
            return block * 0 + (not isinstance(block, np.ndarray))

    return cp.Pipeline(held(engine, ROW, 16), [Tells()], 16, engine=engine)


@pytest.mark.parametrize(("old", "new"), [("cpu", "cuda"), ("cuda", "cpu")])
def test_no_read_mixes_two_devices_and_the_old_one_is_freed(cupy, make_engine, gate, old, new):
    engine = make_engine(old)
    p = telling(engine, gate)
    before = p.request()
    background = Inbox(p, Tier.BACKGROUND)
    gate.let_one_through()
    gate.wait_for_calls(2)
    engine.backend.configure(new)
    after = p.request()
    gate.open()
    assert (before.result(TIMEOUT) == (old == "cuda")).all()
    assert (after.result(TIMEOUT) == (new == "cuda")).all()
    assert (p.read() == (new == "cuda")).all()
    assert "device was changed" in str(background.error)
    # The source's chunks, and one result.
    wait_until(lambda: engine.stats().held_bytes == 2 * ROW.nbytes)
    assert (engine.device.startswith(new), p.stats()["source"].blocks) == (True, 4)
    if new == "cpu":
        pool = cupy.get_default_memory_pool()
        wait_until(lambda: not pool.used_bytes() or (gc.collect() and False))


def test_clearing_and_a_smaller_budget_free_the_gpu(cupy, make_engine, gate):
    gate.open()
    engine = make_engine("cuda")
    p = telling(engine, gate)
    for free in (engine.backend.clear, lambda: engine.backend.configure(memory=1)):
        p.read()
        assert engine.stats().device_bytes
        free()
        assert (engine.stats().device_bytes, engine.stats().held_bytes) == (0, 0)
