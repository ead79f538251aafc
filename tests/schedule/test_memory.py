import gc
import weakref

import numpy as np
import pytest

import chunkplan as cp
from chunkplan import ops
from tests.support.allocations import traced
from tests.support.probes import Apply, Gate, maximum, maximum_reference, probe, virtual, wait_until
from tests.support.reference import assert_close, gaussian, noise


@pytest.mark.parametrize("chunks", [None, 16])
def test_a_request_larger_than_the_budget_streams_through_it(make_engine, chunks):
    engine = make_engine(memory="2MB")
    data = noise((96, 128, 128))
    p = cp.Pipeline(cp.open(data, chunks=32), [ops.Gaussian(1)], chunks, engine=engine)
    assert_close(p.read(), gaussian(data, 1))
    stats = engine.stats()
    assert 1_000_000 < stats.peak_bytes <= stats.budget_bytes == 2_000_000
    assert stats.evictions > 0


def peak_beside_the_result(budget_bytes):
    chain = [ops.Gaussian(2, truncate=2), maximum(1, batch=8), ops.Threshold(3)]
    sevens = np.broadcast_to(np.uint8(7), (128, 128, 256))
    with cp.Engine("cpu", budget_bytes) as engine:
        p = cp.Pipeline(cp.open(sevens, chunks=32), chain, engine=engine)
        p.read(0, np.s_[:32, :32, :32])
        result, peak = traced(p.read)
    assert result.all()
    return peak - result.nbytes


def test_the_budget_bounds_what_is_really_allocated(alone):
    assert alone(peak_beside_the_result, 8_000_000) <= 8_000_000


def test_a_chunk_whose_ancestry_is_larger_than_the_budget_stays_inside_it(make_engine):
    engine = make_engine(memory=11_000)
    data = noise((200, 200))
    p = cp.Pipeline(
        cp.open(data, chunks=16), [maximum(1, slots=1) for _ in range(3)], 16, engine=engine
    )
    box = np.s_[96:112, 96:112]
    assert sum(len(stage.compute) for stage in p.plan(0, box).stages) * 16 * 16 > 20_000
    expected = maximum_reference(maximum_reference(maximum_reference(data, 1), 1), 1)
    np.testing.assert_array_equal(p.read(0, box), expected[box])
    assert engine.stats().peak_bytes <= 11_000


def test_a_block_larger_than_the_budget_runs_alone(make_engine):
    gate = Gate()
    data = noise((64, 64))
    p = cp.Pipeline(data, [maximum(1, gate, batch=4, slots=2)], 32, engine=make_engine(memory=500))
    np.testing.assert_array_equal(p.read(), maximum_reference(data, 1))
    assert (gate.sizes, gate.most_inside) == ([1] * 4, 1)


def test_the_least_recently_used_chunk_goes_first(make_engine):
    p = cp.Pipeline(cp.open(noise((10, 90)), chunks=10), engine=make_engine(memory=850))
    for i in (0, 1, 2, 3, 4, 5, 6, 7, 0, 8):
        p.read(0, np.s_[:, 10 * i])
    assert p.plan().stages[0].compute == {(0, 1)}


def costly(seconds):
    return probe(Gate(), batch=4, cost=(0.0, seconds))


@pytest.mark.usefixtures("no_stalls")
def test_model_output_outlives_thresholded_tiles(make_engine):
    engine = make_engine(memory="1MB")
    source = cp.open(noise((640, 640)), chunks=64)
    model = cp.Pipeline(source, [costly(0.5)], engine=engine)
    model.read()
    for low in range(10):
        cp.Pipeline(model, [ops.Threshold(low)], 64).read()
        cp.Pipeline(cp.open(noise((640, 640)) + low + 1), [ops.Threshold(9)], engine=engine).read()
    assert engine.stats().evictions > 1000
    assert model.stats()["probe"].blocks == len(model.plan().stages[-1].held) == 100


@pytest.mark.usefixtures("no_stalls")
def test_model_output_that_has_overflowed_the_cache_still_outlives_them(make_engine):
    engine = make_engine(memory="1MB")
    source = cp.open(noise((1280, 1280)), chunks=64)
    model = cp.Pipeline(source, [costly(50.0)], engine=engine)
    for y in range(0, 1280, 64):
        model.read(0, np.s_[y])
    for low in range(5):
        cp.Pipeline(source, [ops.Threshold(low)], 64, engine=engine).read()
    assert len(model.plan().stages[-1].held) * 64 * 64 > 450_000


@pytest.mark.usefixtures("no_stalls")
def test_of_two_chunks_that_cost_the_same_the_larger_goes_first(make_engine):
    engine = make_engine(memory=100_000)
    small, large = (
        cp.Pipeline(cp.open(noise((side, side * 40)), chunks=side), [costly(0.5)], engine=engine)
        for side in (8, 64)
    )
    small.read()
    large.read()
    assert len(small.plan().stages[-1].held) == 40 > len(large.plan().stages[-1].held)


@pytest.mark.usefixtures("no_stalls")
def test_old_model_output_leaves_room_for_the_view_and_goes_in_the_end(make_engine):
    engine = make_engine(memory=40_000)
    source = cp.open(noise((20, 4000)), chunks=20)
    old = cp.Pipeline(source, [costly(50.0)], engine=engine)
    for x in range(0, 4000, 20):
        old.read(0, np.s_[:, x])
    assert len(old.plan().stages[-1].held) > 70
    view = cp.Pipeline(source, [costly(10.0)], engine=engine)
    box = np.s_[:, :100]
    view.read(0, box)
    assert not view.plan(0, box).stages[-1].compute
    assert len(old.plan().stages[-1].held) > 50
    for _ in range(6):
        view.read()
    assert not old.plan().stages[-1].held


def test_a_lone_block_over_the_budget_that_fails_says_so(make_engine):
    def needs_too_much(block):
        raise MemoryError

    p = cp.Pipeline(noise((64, 64)), [Apply(needs_too_much)], 64, engine=make_engine(memory=500))
    with pytest.raises(
        cp.ChunkplanError, match=r"MemoryError.*needs 12,288 bytes, and the memory budget is 500"
    ):
        p.read()


def test_a_huge_request_makes_few_jobs_at_a_time(engine, gate):
    p = cp.Pipeline(virtual((4000, 4000), (100, 100)), [probe(gate)], 4, engine=engine)
    request = p.request()
    assert engine.stats().jobs < 1000
    request.cancel()


def test_a_result_is_freed_without_the_garbage_collector(engine):
    gc.disable()
    try:
        result = weakref.ref(cp.Pipeline(noise((40, 40)), [maximum(1)], 8, engine=engine).read())
        wait_until(lambda: result() is None)
    finally:
        gc.enable()


def test_a_read_larger_than_the_machine_is_refused(engine):
    with pytest.raises(
        cp.ChunkplanError, match=r"1,000,000\.0 GB, more than this machine's memory"
    ):
        cp.Pipeline(virtual((10**5,) * 3, (64,) * 3), engine=engine).read()


def test_an_absurd_halo_is_refused(engine):
    volume = virtual((10**5,) * 3, (64,) * 3)
    with pytest.raises(cp.ChunkplanError, match=r"halo is \(40000, 40000, 40000\)"):
        cp.Pipeline(volume, [ops.Gaussian(1e4)], engine=engine).read(0, (0, 0, 0))


@pytest.mark.parametrize(("sigma", "memory", "most_reads"), [(2, "16MB", 2), (4, "8MB", 8)])
@pytest.mark.usefixtures("no_stalls")
def test_whole_stored_planes_stream_inside_the_budget(make_engine, sigma, memory, most_reads):
    engine = make_engine(memory=memory)
    array = virtual((100, 512, 512), (1, 512, 512), np.uint16)
    p = cp.Pipeline(array, [ops.Gaussian(sigma)], engine=engine)
    box = np.s_[20:84, :96, :96]
    planned = len(p.plan(0, box).stages[0].compute)
    assert (p.read(0, box) == 7).all()
    assert engine.stats().peak_bytes <= engine.stats().budget_bytes
    assert len(array.gate.calls) <= most_reads * planned
