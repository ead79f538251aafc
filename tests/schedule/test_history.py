"""The bounded history behind the plots of throughput and of time per call."""

import numpy as np
import pytest

import chunkplan as cp
from chunkplan._schedule.stats import CALLS_KEPT, INTERVALS_KEPT, Throughput
from tests.support.probes import Gate, probe, wait_until


def test_a_call_is_spread_over_the_intervals_that_it_spans():
    throughput = Throughput()
    throughput.add(8, 10.25, 11.25)
    throughput.add(3, 11.3, 11.4)
    throughput.add(1, 20.0, 20.0)
    assert throughput.blocks_by_interval == pytest.approx({20: 2, 21: 4, 22: 2 + 3, 40: 1})


def test_old_intervals_are_forgotten_and_the_latest_kept():
    throughput = Throughput()
    for second in range(1000):
        throughput.add(2, second, second + 1)
        assert len(throughput.blocks_by_interval) <= 2 * INTERVALS_KEPT
    assert all(throughput.blocks_by_interval[n] == 1 for n in range(2000 - INTERVALS_KEPT, 2000))


def test_a_call_of_years_fills_only_the_latest_intervals():
    throughput = Throughput()
    throughput.add(2 * 10**9, 0, 10**9)
    assert list(throughput.blocks_by_interval.values()) == pytest.approx([1] * INTERVALS_KEPT)


def test_only_the_latest_calls_are_kept_and_a_snapshot_stays_as_it_was(engine):
    count = CALLS_KEPT + 20
    p = cp.Pipeline(np.zeros((count, 4)), [probe(Gate(), batch=1)], chunks=(1, 4), engine=engine)
    p.read(0, np.s_[:5])
    early = p.stats()["probe"]
    p.read()
    for stats, calls in ((early, 5), (p.stats()["probe"], count)):
        assert len(stats.recent_calls) == min(calls, CALLS_KEPT)
        assert sum(stats.blocks_by_interval.values()) == pytest.approx(calls)


def test_recent_calls_are_those_that_the_cost_is_for(engine):
    source = cp.open(np.zeros((8, 8)))
    op = probe(Gate(), batch=1)
    for side, calls, recent in ((4, 4, 4), (8, 5, 1)):
        p = cp.Pipeline(source, [op], chunks=(side, side), engine=engine)
        p.read()
        stats = p.stats()["probe"]
        assert (stats.calls, len(stats.recent_calls)) == (calls, recent)


def test_a_call_is_timed_at_its_padded_size(engine):
    p = cp.Pipeline(np.zeros((4, 4)), [probe(Gate(), buckets=(4,))], chunks=(4, 4), engine=engine)
    p.read()
    stats = p.stats()["probe"]
    assert stats.batch_sizes == {1: 1}
    assert stats.recent_calls == ((4, pytest.approx(stats.seconds)),)


def test_a_call_that_stopped_early_is_not_timed(engine, gate):
    class Stops(cp.Op):
        name = "stops"

        def apply(self, block):
            gate.enter(None)
            assert cp.cancelled()
            raise cp.Cancelled

    p = cp.Pipeline(np.zeros((4, 4)), [Stops()], engine=engine)
    request = p.request()
    gate.wait_for_calls(1)
    request.cancel()
    gate.open()
    wait_until(lambda: p.stats()["stops"].calls)
    assert p.stats()["stops"].recent_calls == ()
