import numpy as np
from hypothesis import given, settings
from hypothesis import strategies as st

import chunkplan as cp
from chunkplan import ops
from tests.support.allocations import traced
from tests.support.probes import (
    Gate,
    WatchedArray,
    maximum,
    maximum_reference,
    probe,
    virtual,
)
from tests.support.reference import noise

DATA = noise((9, 21, 17))
chunk_shapes = st.tuples(*[st.integers(3, 9)] * 3)
boxes = st.tuples(
    *[
        st.lists(st.integers(0, n), min_size=2, max_size=2).map(lambda e: slice(*sorted(e)))
        for n in DATA.shape
    ]
)
stage_ends = st.sampled_from([{"cache": True}, {"batch": 4}, {"slots": 1}, {"block": (4, 7, 5)}])


@settings(max_examples=120)
@given(
    storage=chunk_shapes,
    chunks=st.none() | chunk_shapes,
    stages=st.lists(st.tuples(st.integers(0, 4), stage_ends), max_size=3),
    padding=st.sampled_from(["edge", "zero"]),
    reads=st.lists(boxes, min_size=1, max_size=4),
)
def test_a_read_computes_exactly_what_the_plan_said(storage, chunks, stages, padding, reads):
    array, expected = WatchedArray(DATA, storage), DATA
    gates = {f"op{i}": Gate() for i in range(len(stages))}
    chain = [maximum(r, gates[n], name=n, **end) for n, (r, end) in zip(gates, stages, strict=True)]
    for radius, _ in stages:
        expected = maximum_reference(expected, radius, padding)
    halos = {op.name: op.halo for op in chain}
    gates["source"] = array.gate

    def computed(name, shape):
        if name == "source":
            starts = [[axis.start for axis in key] for key in array.gate.calls]
        else:
            starts = [np.add(start, halos[name]) for start in gates[name].starts]
        return sorted(tuple(np.floor_divide(start, shape)) for start in starts)

    with cp.Engine("cpu") as engine:
        p = cp.Pipeline(array, chain, chunks, padding, engine=engine)
        for box in reads:
            plan = {stage.name: stage for stage in p.plan(0, box).stages}
            assert not any(gate.calls for gate in gates.values())
            np.testing.assert_array_equal(p.read(0, box), expected[box])
            for name, stage in plan.items():
                assert stage.held | stage.compute == stage.asked
                assert not stage.held & stage.compute
                assert computed(name, stage.chunks) == list(stage.compute)
                gates[name].calls.clear()
            assert not any(gate.calls for gate in gates.values())


def test_stages_come_first_to_output_with_their_halos(engine):
    chain = [ops.Gaussian(1), ops.Threshold(3), probe(Gate(), batch=2), ops.Threshold(1)]
    p = cp.Pipeline(cp.open(noise((64, 64)), chunks=16), chain, 8, engine=engine)
    plan = p.plan(0, np.s_[16:24, 24:32])
    assert [(s.name, s.chunks, set(s.compute)) for s in plan.stages] == [
        ("source", (16, 16), {(0, 1), (0, 2), (1, 1), (1, 2)}),
        ("gaussian+threshold", (8, 8), {(2, 3)}),
        ("probe", (8, 8), {(2, 3)}),
        ("threshold", (8, 8), {(2, 3)}),
    ]
    assert (plan.stops, plan.seconds) == (None, None)


def test_it_stops_at_a_stage_that_holds_all_that_it_is_asked_for(engine):
    first = maximum(1, cache=True)
    cp.Pipeline(DATA, [first, ops.Threshold(5)], 8, engine=engine).read()
    plan = cp.Pipeline(DATA, [first, ops.Threshold(6)], 8, engine=engine).plan()
    assert [(s.name, len(s.held), len(s.compute)) for s in plan.stages] == [
        ("max", 18, 0),
        ("threshold", 0, 18),
    ]


def test_running_chunks_are_among_those_to_compute(engine, gate):
    p = cp.Pipeline(noise((8, 24)), [probe(gate, slots=1)], 8, engine=engine)
    p.request()
    gate.wait_for_calls(1)
    stage = p.plan().stages[-1]
    assert (stage.running, len(stage.compute)) == ({(0, 1)}, 3)


def test_seconds_come_from_a_declared_cost(engine):
    source = cp.open(noise((8, 80)))
    cp.Pipeline(source, engine=engine).read()
    p = cp.Pipeline(source, [probe(Gate(), batch=4, cost=(2.0, 0.5))], 8, engine=engine)
    assert p.plan().seconds == 3 * 2.0 + 10 * 0.5


def test_seconds_count_each_bucket_s_padding(engine):
    source = cp.open(noise((1, 64)), chunks=1)
    cp.Pipeline(source, engine=engine).read()
    p = cp.Pipeline(source, [probe(Gate(), buckets=(1, 32, 64), cost=(2.0, 0.5))], engine=engine)
    assert p.plan(0, np.s_[:, :31]).seconds == 2.0 + 32 * 0.5
    assert p.plan(0, np.s_[:, :33]).stages[-1].seconds == 2 * 2.0 + 33 * 0.5


def test_a_plan_gives_the_bytes_that_it_will_read_and_hold(engine):
    array = WatchedArray(noise((20, 30), np.uint16), (8, 8))
    p = cp.Pipeline(array, [ops.Gaussian(0.25)], 10, engine=engine)
    p.read(0, np.s_[:10, :10])
    plan, before = p.plan(), engine.stats().held_bytes
    array.gate.calls.clear()
    p.read()
    assert plan.read_bytes == sum(array.array[key].nbytes for key in array.gate.calls) == 688
    # Only the chunk that was held already reads the first source chunk.
    assert plan.hold_bytes == engine.stats().held_bytes - 8 * 8 * 2
    assert sum(stage.compute_bytes for stage in plan.stages) == engine.stats().held_bytes - before
    assert (p.plan().read_bytes, p.plan().hold_bytes) == (0, 20 * 30 * 4)


def test_a_subsampled_level_reads_all_of_the_storage_under_it(engine):
    p = cp.Pipeline(virtual((2048, 2048), (64, 64)), engine=engine)
    assert (p.plan(2).read_bytes, p.plan(2).hold_bytes) == (2048**2, 512**2)


def test_seconds_are_known_once_measured(engine):
    p = cp.Pipeline(cp.open(noise((8, 80)), chunks=8), [maximum(0)], 8, engine=engine)
    p.read(0, np.s_[:, :8])
    assert (
        0 == p.plan(0, np.s_[:, :8]).seconds < p.plan(0, np.s_[:, :24]).seconds < p.plan().seconds
    )


def cost_of_a_petabyte():
    """The source's chunks that are asked for and held, and the peak of bytes."""
    array = virtual((10**5,) * 3, (64,) * 3)
    view = np.s_[50_000, 50_000:50_064, 50_000:50_064]
    chain = [ops.Gaussian(1), ops.Threshold(3)]

    def look():
        p = cp.Pipeline(array, chain, engine=engine)
        assert p.to_dask()[view].compute().all()
        return p.plan().stages[0]

    with cp.Engine("cpu", workers=2) as engine:
        # Imports and compiles are not to be counted.
        cp.Pipeline(array, chain, engine=engine).to_dask()[view].compute()
        source, peak = traced(look)
    return len(source.asked), len(source.held), peak


def test_nothing_costs_memory_per_chunk_of_the_volume(alone):
    asked, held, peak = alone(cost_of_a_petabyte)
    assert asked == 1563**3
    assert 0 < held <= 72
    assert peak < 30e6
