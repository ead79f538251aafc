import threading

import numpy as np

import chunkplan as cp
from chunkplan._pipeline.request import Mosaic, Request
from tests.support.probes import TIMEOUT, wait_until
from tests.support.reference import noise


def test_the_thread_that_waits_copies_a_large_chunk_and_a_worker_the_next(make_engine, monkeypatch):
    voxels = noise((3, 1024, 1024)).astype("u1")
    engine = make_engine(workers=1)
    takers = {}
    others_done = threading.Event()
    take = Mosaic.take
    receive = Request.receive
    caller = threading.current_thread()

    def received(request, index, chunk):
        wait_until(lambda: takers or request._is_waiter_free)
        receive(request, index, chunk)

    def taken(mosaic, index, chunk):
        takers[index] = threading.current_thread()
        if takers[index] is caller:
            assert others_done.wait(TIMEOUT)
        take(mosaic, index, chunk)
        if len(takers) == 3:
            others_done.set()

    monkeypatch.setattr(Request, "receive", received)
    monkeypatch.setattr(Mosaic, "take", taken)
    p = cp.Pipeline(voxels, [cp.ops.Clip(0, 255)], (1, 1024, 1024), engine=engine)
    np.testing.assert_array_equal(p.read(), voxels)
    assert list(takers.values()).count(caller) == 1
