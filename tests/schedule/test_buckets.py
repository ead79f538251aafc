"""Cutting waiting blocks into the cheapest calls."""

import functools

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import chunkplan as cp
from chunkplan._schedule.costs import Cost, cheapest_calls
from tests.support.probes import Gate, probe
from tests.support.reference import noise
from tests.support.row import loaded
from tests.support.simulation import Simulation

bucket_sets = st.sets(st.integers(1, 12), min_size=1, max_size=4).map(sorted).map(tuple)
# Whole numbers, so that equal costs compare equal.
costs = st.tuples(st.integers(0, 30), st.integers(0, 5)).map(lambda pair: Cost(*map(float, pair)))


def brute_force(count, sizes, cost):
    """Every way to take the next call's blocks, in any bucket that holds them."""

    @functools.cache
    def least(left):
        options = (
            cost.overhead + cost.per_block * size + least(left - taken)
            for size in sizes
            for taken in range(1, min(size, left) + 1)
        )
        return min(options, default=0.0)

    return [least(left) for left in range(count + 1)][-1]


@settings(max_examples=300)
@given(st.integers(1, 200), bucket_sets, st.integers(1, 14), costs)
def test_the_cut_costs_what_brute_force_finds(count, buckets, most, cost):
    sizes = [size for size in buckets if size <= most]
    calls = cheapest_calls(count, most, buckets, cost)
    assert set(calls) <= set(sizes or buckets[:1])
    if sizes:
        assert 0 <= sum(calls.elements()) - count < min(calls)
        assert sum(map(cost.of, calls.elements())) == brute_force(count, sizes, cost)
    else:
        assert calls.total() == -(-count // most)


@settings(max_examples=60)
@given(st.integers(1, 40), bucket_sets, costs, st.integers(1, 14))
def test_the_scheduler_runs_each_block_once_in_line_order_at_the_least_cost(
    count, buckets, cost, room
):
    gate = Gate()
    engine = cp.Engine("cpu")
    op = probe(gate, buckets=buckets, cost=cost, halo=(0, 1000))
    p = cp.Pipeline(cp.open(noise((1, count)), chunks=count), [op], 1, engine=engine)
    stage, _ = p.stage_for(0, None)
    simulation = Simulation(room * stage.work.block_bytes + 2 * count + 100)
    # As ready jobs are, when they arrive during a call.
    simulation.hold_inputs_and_queue(stage, line := [(0, i) for i in range(count)][::-1])
    calls = simulation.run(really=True)
    assert [index for call in calls for index in call.batch.chunks] == line
    assert gate.sizes == [call.batch.size for call in calls]
    if sizes := [size for size in buckets if size <= room]:
        assert set(gate.sizes) <= set(sizes)
        assert sum(map(cost.of, gate.sizes)) == brute_force(count, sizes, cost)
        if one_batch := [size for size in sizes if size >= count]:
            assert sum(map(cost.of, gate.sizes)) <= cost.of(one_batch[0])
    else:
        assert gate.sizes == [buckets[0]] * -(-count // buckets[0])


def test_a_block_too_large_for_the_memory_gets_a_call_of_its_own(make_engine):
    gate = Gate()
    data = noise((16, 48))
    p = cp.Pipeline(data, [probe(gate, buckets=(2, 4))], 16, engine=make_engine(memory=500))
    np.testing.assert_array_equal(p.read(), data + 1)
    assert p.stats()["probe"].batch_sizes == {1: 3}


def test_a_billion_blocks_are_cut_without_going_over_them():
    assert cheapest_calls(10**9 + 1, 64, (1, 32, 64), Cost(0.1, 1.0)) == {64: 10**9 // 64, 1: 1}
    source = cp.open(np.broadcast_to(np.uint8(0), (1, 10**9 + 1)), chunks=(1, 10**6))
    op = probe(Gate(), buckets=tuple(range(8, 1025, 8)), cost=(0.0, 1.0))
    assert cp.Pipeline(source, [op], 1).plan().stages[-1].seconds == 10**9 + 8


@pytest.mark.parametrize(
    ("count", "cost", "sizes", "padding"),
    [
        (33, (0.001, 0.01), [32, 1], 0),
        (31, (1.0, 0.01), [32], 1),
        (33, (1.0, 0.01), [64], 31),
        (33, None, [32, 1], 0),
        (31, None, [32], 1),
    ],
)
def test_padding_is_added_where_it_pays_and_then_discarded(engine, count, cost, sizes, padding):
    gate = Gate()
    data = noise((4, 4 * count))
    p = loaded(engine, probe(gate, buckets=(64, 1, 32), cost=cost), data)
    np.testing.assert_array_equal(p.read(), data + 1)
    assert gate.sizes == sizes
    stats = p.stats()["probe"]
    assert (stats.blocks, stats.padded_blocks) == (count, padding)
    assert stats.padding_waste == padding / sum(sizes)


def test_one_bad_block_fails_alone_although_every_call_is_padded(engine):
    gate = Gate()
    p = loaded(engine, probe(gate, bad={(0, 20)}, buckets=(4, 16)))
    with pytest.raises(cp.ChunkplanError, match="bad block"):
        p.read()
    assert (p.plan().stages[-1].failed, set(gate.sizes)) == ({(0, 5)}, {4, 16})


@pytest.mark.parametrize(("overhead", "sizes"), [(1.0, [64]), (0.0001, [32, 1, 1, 1])])
def test_a_measured_cost_decides_the_cut(overhead, sizes):
    source = cp.open(noise((1, 400)), chunks=400)
    p = cp.Pipeline(source, [probe(Gate(), buckets=(1, 32, 64))], 1, engine=cp.Engine("cpu"))
    simulation = Simulation(seconds=lambda call: overhead + 0.01 * call.batch.size)
    for start in range(0, 330, 33):
        simulation.read(p, np.s_[:, start : start + 33])
    simulation.read(p, np.s_[:, 330:331])
    simulation.read(p, np.s_[:, 331:332])
    assert [call.batch.size for call in simulation.read(p, np.s_[:, 365:])] == sizes


@pytest.mark.parametrize(
    ("count", "overhead", "per_block", "sizes"),
    [(5, 0.05, 0.0001, [32]), (20, 0.0, 0.005, [1] * 20), (31, 0.05, 0.0001, [32])],
)
def test_a_view_that_always_has_one_size_still_finds_its_best_cut(
    count, overhead, per_block, sizes
):
    source = cp.open(noise((1, 400)), chunks=400)
    p = cp.Pipeline(source, [probe(Gate(), buckets=(1, 32, 64))], 1, engine=cp.Engine("cpu"))
    simulation = Simulation(seconds=lambda call: overhead + per_block * call.batch.size)
    reads = [simulation.read(p, np.s_[:, i * count : (i + 1) * count]) for i in range(4)]
    assert [call.batch.size for call in reads[-1]] == sizes
