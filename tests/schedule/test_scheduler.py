"""The scheduler's rules, through the public API and real threads."""

import os
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import chunkplan as cp
from chunkplan._pipeline.backend import Tier, claim_on_box
from tests.support.probes import (
    TIMEOUT,
    Apply,
    Gate,
    WatchedArray,
    maximum,
    maximum_reference,
    probe,
    wait_until,
)
from tests.support.reference import noise
from tests.support.row import ROW, cells, loaded


def test_blocks_that_arrive_during_a_call_form_the_next_batches(engine, gate):
    p = loaded(engine, probe(gate, batch=8))
    requests = [p.request(0, cells(0))]
    gate.wait_for_calls(1)
    requests += [p.request(0, cells(i)) for i in range(1, 16)]
    gate.open()
    np.testing.assert_array_equal(np.hstack([r.result(TIMEOUT) for r in requests]), ROW + 1)
    assert gate.sizes == [1, 8, 7]
    stats = p.stats()["probe"]
    assert (stats.calls, stats.blocks, stats.batch_sizes) == (3, 16, {1: 1, 7: 1, 8: 1})
    assert (stats.mean_batch, stats.queued, stats.running) == (16 / 3, 0, 0)


def test_blocks_at_the_edge_batch_with_the_rest(engine):
    gate = Gate()
    data = noise((10, 11))
    result = loaded(engine, maximum(1, gate, batch=16), data).read()
    np.testing.assert_array_equal(result, maximum_reference(data, 1))
    assert gate.sizes == [9]
    assert {box.shape for box in gate.calls[0]} == {(6, 6)}


def test_a_free_slot_does_not_wait_for_input(engine, gate):
    calls = Gate()
    p = cp.Pipeline(WatchedArray(ROW, (4, 4), gate), [probe(calls, batch=16)], engine=engine)
    request = p.request(0, cells(0, 3))
    gate.let_one_through()
    calls.wait_for_calls(1)
    assert calls.sizes == [1]
    gate.open()
    request.result(TIMEOUT)


def test_buckets_are_the_only_batch_sizes(engine):
    gate = Gate()
    result = loaded(engine, probe(gate, buckets=(2, 8))).read(0, cells(0, 10))
    np.testing.assert_array_equal(result, ROW[cells(0, 10)] + 1)
    assert gate.sizes == [8, 8]


def test_a_job_is_computed_once_however_many_claim_it(engine, gate):
    p = loaded(engine, probe(gate))
    requests = [p.request(0, cells(0, 5)), p.request(0, cells(3, 8)), p.request(0, cells(0, 8))]
    requests[0].cancel()
    gate.open()
    np.testing.assert_array_equal(requests[2].result(TIMEOUT), ROW[cells(0, 8)] + 1)
    assert sorted(gate.starts) == [(0, 4 * i) for i in range(9)]
    assert p.stats()["probe"].dropped == 0


@pytest.mark.parametrize(
    ("settings", "at_once"), [({}, 4), ({"slots": 2}, 2), ({"batch": 2}, 1), ({"slots": 9}, 4)]
)
def test_slots_and_workers_limit_calls_at_once(make_engine, gate, settings, at_once):
    p = loaded(make_engine(workers=4), probe(gate, **settings))
    request = p.request()
    gate.wait_for_calls(at_once)
    gate.open()
    request.result(TIMEOUT)
    assert gate.most_inside == at_once


def test_slots_are_shared_between_levels(engine, gate):
    p = loaded(engine, probe(gate, slots=1, any_level=True), [ROW, ROW[::2, ::2]])
    p.request(0, cells(0))
    p.request(1, cells(0))
    stats = p.stats()["probe"]
    assert (stats.running, stats.queued) == (1, 1)


class Ignore:
    def receive(self, span, outcome):
        pass

    def abort(self, error):
        pass


def test_order_is_tier_then_level_then_claim_then_centre(engine, gate):
    p = loaded(engine, probe(gate, slots=1, any_level=True), [ROW, ROW[::2, ::2]])

    def claim(tier, level, box):
        engine.backend.claim([claim_on_box(*p.stage_for(level, box), tier, Ignore())])

    claim(Tier.SCREEN, 0, cells(0))
    claim(Tier.BACKGROUND, 0, cells(15))
    claim(Tier.PREFETCH, 0, cells(14))
    claim(Tier.SCREEN, 1, cells(7))
    claim(Tier.SCREEN, 0, cells(10, 12))
    claim(Tier.SCREEN, 0, cells(2))
    claim(Tier.PREVIEW, 1, cells(5))
    gate.open()
    gate.wait_for_calls(9)
    assert [x // 4 for _, x in gate.starts] == [0, 5, 11, 10, 12, 2, 7, 14, 15]


def test_a_job_takes_the_place_of_its_earliest_live_claim(engine, gate):
    p = loaded(engine, probe(gate, slots=1))
    _, early, *later = (p.request(0, cells(i)) for i in (0, 1, 2, 1))
    early.cancel()
    gate.open()
    [request.result(TIMEOUT) for request in later]
    assert gate.starts == [(0, 0), (0, 8), (0, 4)]


def test_cancelling_drops_waiting_jobs_and_their_inputs_but_keeps_a_running_call(engine, gate):
    later = Gate()
    first = loaded(engine, probe(gate, slots=1))
    p = cp.Pipeline(first, [probe(later, name="later")], 4)
    request = p.request()
    gate.wait_for_calls(1)
    assert request.cancel()
    assert request.done()
    with pytest.raises(cp.Cancelled):
        request.result()
    gate.open()
    wait_until(lambda: engine.stats().jobs == 0)
    assert (p.stats()["probe"].dropped, p.stats()["later"].dropped) == (15, 16)
    assert (len(gate.calls), later.calls) == (1, [])
    assert len(first.plan().stages[-1].held) == 1


def polling(gate, seen, on_cancel):
    class Polling(cp.Op):
        batch = 4

        def apply_batch(self, blocks, boxes):
            for _ in range(2):
                gate.enter(boxes)
                seen.append(cp.cancelled())
                if seen[-1]:
                    gate.enter(boxes)
                    return on_cancel(blocks)
            return blocks + 1

    return Polling()


def stop(blocks):
    raise cp.Cancelled


def test_cancelled_is_true_only_once_no_block_is_wanted(engine, gate):
    seen = []
    p = loaded(engine, polling(gate, seen, stop))
    both = p.request(0, cells(0, 1))
    one = p.request(0, cells(1))
    both.cancel()
    gate.let_one_through()
    gate.wait_for_calls(2)
    one.cancel()
    gate.open()
    wait_until(lambda: engine.stats().jobs == 0)
    assert seen == [False, True]
    stats = p.stats()["polling"]
    assert (stats.dropped, stats.failed) == (2, 0)
    assert not cp.cancelled()


@pytest.mark.parametrize("on_cancel", [stop, np.zeros_like])
def test_a_block_that_is_wanted_again_as_its_call_stops_is_run_again(engine, gate, on_cancel):
    p = loaded(engine, polling(gate, [], on_cancel))
    p.request(0, cells(0)).cancel()
    gate.let_one_through()
    gate.wait_for_calls(2)
    again = p.request(0, cells(0))
    gate.open()
    np.testing.assert_array_equal(again.result(TIMEOUT), ROW[cells(0)] + 1)


def test_an_op_that_cancels_itself_fails_instead_of_looping(engine):
    with pytest.raises(cp.ChunkplanError, match="Cancelled"):
        loaded(engine, Apply(stop)).read()


class Faults:
    def __init__(self, starts):
        self.starts = starts

    def __contains__(self, start):
        return start in self.starts

    def cache_token(self):
        """A fault that passes does not make it another op."""


def test_one_bad_block_fails_alone_and_is_retried_by_the_next_read(engine):
    gate = Gate()
    bad = {(0, 20)}
    p = loaded(engine, probe(gate, bad=Faults(bad), batch=16))
    with pytest.raises(
        cp.ChunkplanError, match=r"probe raised RuntimeError: bad block.*\(0, 5\)"
    ) as e:
        p.read()
    assert isinstance(e.value.__cause__, RuntimeError)
    stage = p.plan().stages[-1]
    assert (stage.failed, stage.compute, len(stage.held)) == ({(0, 5)}, {(0, 5)}, 15)
    assert p.stats()["probe"].failed == 1
    assert len(gate.calls) <= 10
    bad.clear()
    gate.calls.clear()
    np.testing.assert_array_equal(p.read(), ROW + 1)
    assert gate.starts == [(0, 20)]
    assert not p.plan().stages[-1].failed


def test_a_failed_chunk_is_never_a_halo(engine):
    p = cp.Pipeline(loaded(engine, probe(Gate(), bad={(0, 20)})), [maximum(1)], 4)
    with pytest.raises(cp.ChunkplanError, match="bad block"):
        p.read()
    assert p.plan().stages[-1].failed == {(0, 4), (0, 5), (0, 6)}


def test_even_system_exit_only_fails_its_chunk(engine):
    def leave(block):
        raise SystemExit(3)

    with pytest.raises(cp.ChunkplanError, match="SystemExit"):
        loaded(engine, Apply(leave)).read()


def test_slow_reads_take_no_worker(make_engine, gate):
    engine = make_engine(workers=1)
    cp.Pipeline(WatchedArray(ROW, (4, 4), gate), engine=engine).request()
    gate.wait_for_calls(2)
    np.testing.assert_array_equal(loaded(engine, probe(Gate())).request().result(TIMEOUT), ROW + 1)


def test_a_timeout_leaves_the_request_running(engine, gate):
    request = loaded(engine, probe(gate)).request()
    with pytest.raises(TimeoutError):
        request.result(0.01)
    assert not request.done()
    gate.open()
    np.testing.assert_array_equal(request.result(TIMEOUT), ROW + 1)
    assert not request.cancel()


@pytest.mark.parametrize("memory", [100, "1MB"])
def test_an_op_may_read_from_its_own_engine(make_engine, memory):
    engine = make_engine(workers=1, memory=memory)
    inner = cp.Pipeline(cp.open(ROW, chunks=4), [maximum(1)], 4, engine=engine)

    class AddInner(cp.Op):
        def apply_at(self, block, box):
            return block + inner.read(0, box)

    result = cp.Pipeline(ROW, [AddInner()], 8, engine=engine).request().result(TIMEOUT)
    np.testing.assert_array_equal(result, ROW + maximum_reference(ROW, 1))


def test_closing_fails_what_is_pending_and_ends_the_threads(gate, monkeypatch):
    monkeypatch.setattr("chunkplan._schedule.driver._CLOSE_SECONDS", TIMEOUT)
    engine = cp.Engine("cpu")
    p = loaded(engine, probe(gate, slots=1))
    request = p.request()
    gate.wait_for_calls(1)
    closing = threading.Thread(target=engine.close)
    closing.start()
    with pytest.raises(cp.ChunkplanError, match="closed"):
        request.result(TIMEOUT)
    gate.open()
    closing.join(TIMEOUT)
    assert not any(thread.is_alive() for thread in gate.threads)
    assert (engine.stats().held_bytes, engine.stats().jobs, len(gate.calls)) == (0, 0, 1)
    with pytest.raises(cp.ChunkplanError, match="closed"):
        p.read()


def test_many_threads_under_a_small_budget_get_exact_results(make_engine):
    engine = make_engine(memory="20kB", workers=3)
    data = noise((200, 200))
    p = cp.Pipeline(cp.open(data, chunks=12), [maximum(2, batch=5), maximum(1)], 10, engine=engine)
    expected = maximum_reference(maximum_reference(data, 2), 1)

    def use(seed):
        rng = np.random.default_rng(seed)
        y, x = rng.integers(0, 160, 2)
        request = p.request(0, np.s_[y : y + 40, x : x + 40])
        if rng.random() > 0.4 or not request.cancel():
            np.testing.assert_array_equal(request.result(TIMEOUT), expected[y : y + 40, x : x + 40])

    with ThreadPoolExecutor(8) as pool:
        list(pool.map(use, range(200)))
    wait_until(lambda: engine.stats().jobs == 0)
    assert engine.stats().peak_bytes <= 20_000


def test_slots_hold_across_an_edit(engine, gate):
    class Model(cp.Op):
        batch = 4
        gain: int

        def apply_batch(self, blocks, boxes):
            gate.enter(boxes)
            return blocks

    pipelines = [loaded(engine, Model(gain)) for gain in (1, 2)]
    requests = [p.request() for p in pipelines]
    assert [p.stats()["model"].running for p in pipelines] == [4, 0]
    gate.open()
    assert all(request.result(TIMEOUT).any() for request in requests)


def test_an_op_may_read_a_pipeline_that_needs_its_own_slot(engine):
    class Recursive(cp.Op):
        batch = 2
        depth: int

        def apply_at(self, block, box):
            return block + (inner.read(0, box) if self.depth else 1)

    inner = loaded(engine, Recursive(0))
    result = loaded(engine, Recursive(1)).request().result(TIMEOUT)
    np.testing.assert_array_equal(result, 2 * ROW + 1)


@pytest.mark.skipif(not hasattr(os, "fork"), reason="it forks")
def test_a_forked_child_can_read():
    script = """
import os, numpy as np, chunkplan as cp
p = cp.Pipeline(cp.open(np.ones((8, 8)), chunks=4))
p.read(0, np.s_[:4])
if os.fork() == 0:
    os._exit(int(p.request().result(120).sum()))
print(os.waitstatus_to_exitcode(os.wait()[1]))
"""
    assert subprocess.check_output([sys.executable, "-c", script], text=True) == "64\n"


@pytest.mark.usefixtures("no_stalls")
def test_a_long_read_keeps_its_source_calls_large_behind_an_op_that_takes_one_block():
    class Copy(cp.Op):
        def apply(self, block):
            return block

    voxels = np.arange(2000, dtype="f4").reshape(40, 50)
    with cp.Engine("cpu") as engine:
        p = cp.Pipeline(cp.open(voxels, chunks=1), [Copy()], chunks=1, engine=engine)
        np.testing.assert_array_equal(p.read(0), voxels)
        assert p.stats()["source"].mean_batch >= 32
