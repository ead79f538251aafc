"""A job is a box of chunks, and no result, plan or fault shows it."""

import gc
import threading
from collections import Counter

import numpy as np
import pytest
from scipy import ndimage

import chunkplan as cp
from chunkplan import ops
from chunkplan._devices import Piece
from chunkplan._graph import op_stage
from chunkplan._schedule import costs
from chunkplan._schedule.claims import Backlog, Claim, Tier
from tests.support import invariants
from tests.support.probes import (
    TIMEOUT,
    Gate,
    assert_reads_as_planned,
    maximum,
    probe,
    wait_until,
    watched,
)
from tests.support.reference import noise
from tests.support.simulation import Simulation

DATA = noise((37, 150, 170))


def dilated(array):
    return ndimage.maximum_filter(array, 3, mode="nearest")


@pytest.mark.usefixtures("no_stalls")
def test_small_chunks_take_few_reads_and_calls_and_stay_held(device, make_engine):
    source = cp.open(DATA.copy(), chunks=4)
    regions = watched(source)
    p = cp.Pipeline(source, [ops.Dilate(3)], 8, engine=make_engine(device, workers=2))
    np.testing.assert_array_equal(assert_reads_as_planned(p), dilated(DATA))
    stats = p.stats()
    assert stats["source"].blocks == 10 * 38 * 43 > 500 * len(regions)
    assert stats["dilate"].mean_batch > 20
    assert not p.plan().stages[-1].compute
    invariants.check_at_rest(p.engine)


@pytest.mark.parametrize("chain", [[], [ops.Scale(2)]])
def test_a_result_never_aliases_the_cache_or_the_source(engine, chain):
    data = DATA.copy()
    p = cp.Pipeline(cp.open(data, chunks=64), chain, engine=engine)
    expected = (first := p.read()).copy()
    first[...] = 0
    second = p.read()
    data[...] = 0
    np.testing.assert_array_equal(second, expected)
    assert not p.read().any()


@pytest.mark.parametrize("seed", range(4))
def test_reads_that_overlap_compute_just_what_is_missing(engine, seed):
    random = np.random.default_rng(seed)
    expected = dilated(DATA)
    p = cp.Pipeline(cp.open(DATA, chunks=(5, 7, 9)), [ops.Dilate(3)], (4, 16, 8), engine=engine)
    for _ in range(8):
        start = random.integers(0, DATA.shape)
        box = tuple(map(slice, start, random.integers(start + 1, np.add(DATA.shape, 1))))
        np.testing.assert_array_equal(assert_reads_as_planned(p, 0, box), expected[box])


@pytest.mark.usefixtures("no_stalls")
def test_a_bad_chunk_fails_only_those_that_are_made_from_it(engine):
    source = cp.open(DATA[0], chunks=5)
    regions = watched(source, bad=(52, 77))
    p = cp.Pipeline(source, [ops.Dilate(3)], 10, engine=engine)
    with pytest.raises(cp.ChunkplanError, match=r"bad sector.*chunk \(10, 15\) of source"):
        p.read()
    first, last = p.plan().stages
    assert first.failed == first.compute == {(10, 15)}
    assert last.failed == last.compute == {(4, 7), (4, 8), (5, 7), (5, 8)}
    assert len(regions) < 40
    del source.read_regions
    np.testing.assert_array_equal(assert_reads_as_planned(p), dilated(DATA[0]))


@pytest.mark.usefixtures("no_stalls")
def test_a_source_that_fails_everywhere_is_given_up_early(engine):
    source = cp.open(np.zeros((600, 600), "u1"), chunks=2)
    calls = []
    source.read_regions = lambda *_: calls.append(1) or 1 / 0
    with pytest.raises(cp.ChunkplanError, match="ZeroDivisionError"):
        cp.Pipeline(source, engine=engine).read()
    assert len(calls) < 3000


def test_regions_from_a_larger_budget_are_given_up_for_a_smaller_one(make_engine):
    engine = make_engine(workers=1)
    source = cp.open(DATA, chunks=8)
    cp.Pipeline(source, engine=engine).read()
    engine.backend.configure(memory=300_000)
    p = cp.Pipeline(source, [maximum(1)], 24, engine=engine)
    np.testing.assert_array_equal(p.read(), dilated(DATA) + 1)
    assert engine.stats().peak_bytes <= 300_000


@pytest.mark.parametrize(
    ("tier", "longest"), [(Tier.SCREEN, 0.05), (Tier.BACKGROUND, 0.05), (Tier.READ, 1)]
)
@pytest.mark.parametrize("per_block", [0.0001, 0.004, 0.04])
def test_a_region_is_halved_until_its_call_is_short(engine, tier, longest, per_block):
    p = cp.Pipeline(cp.open(np.zeros((640, 640), "u1"), chunks=16), [ops.Scale(2)], 16)
    simulation = Simulation(seconds=lambda call: 0.0002 + per_block * call.blocks)
    seconds = [simulation.seconds(call) for call in simulation.read(p, tier=tier)]
    # One call tries two blocks, to tell the overhead.
    assert sorted(seconds)[-2] <= longest
    assert max(seconds) > min(longest / 4, 100 * per_block)


@pytest.mark.usefixtures("no_stalls")
def test_beside_a_window_a_read_takes_storage_in_a_view_s_regions(engine):
    # Of an array that has been read before, the check for edits would be counted too.
    source = cp.open(DATA.copy(), chunks=8)
    source.pace = source.pace._replace(call_bytes=16 * 8**3 * DATA.itemsize)
    regions = watched(source)
    p = cp.Pipeline(source, engine=engine)
    invariants.Watcher(p, 0, np.s_[:1, :1, :1], "SCREEN")
    np.testing.assert_array_equal(p.read(), DATA)
    assert 8 * 8**3 < max(DATA[region].size for region in regions) <= 16 * 8**3


def test_a_plane_on_screen_does_not_spare_all_the_regions_that_it_cuts(make_engine):
    data = noise((64, 128, 128), np.uint8)
    engine = make_engine(workers=1)
    source = cp.open(data, chunks=(2, 32, 32))
    raw = cp.Pipeline(source, engine=engine)
    raw.read()
    assert invariants.Watcher(raw, 0, np.s_[31:33], "SCREEN").ended.wait(TIMEOUT)
    engine.backend.configure(memory=data.nbytes + 50_000)
    p = cp.Pipeline(source, [ops.Dilate(3)], engine=engine)
    behind = invariants.Watcher(p, 0, None, "BACKGROUND")
    assert behind.ended.wait(TIMEOUT)
    assert behind.error is None


def test_a_fragmented_cache_is_admitted_a_window_at_a_time(engine):
    p = cp.Pipeline(cp.open(np.zeros((80, 80), "u1"), chunks=1), engine=engine)
    simulation = Simulation()
    for y, x in np.ndindex(40, 40):
        stage, box = p.stage_for(0, np.s_[2 * y, 2 * x])
        piece = Piece(box, np.zeros((1, 1), "u1"))
        simulation.state.cache.add(stage, box, piece, 0.0, None)
    stage, box = p.stage_for(0, None)
    simulation.state.submit(Claim(stage, Backlog.of_box(stage, box), Tier.READ, None))
    assert len(simulation.state.advance().deliveries) < 400
    assert 0 < len(list(simulation.state.jobs)) < 400


@pytest.mark.usefixtures("no_stalls")
def test_a_batched_op_still_gets_single_blocks_between_regions(engine):
    gate = Gate()
    chain = [ops.Dilate(3), probe(gate, batch=8), ops.Dilate(3)]
    p = cp.Pipeline(cp.open(DATA[0], chunks=10), chain, 10, engine=engine)
    np.testing.assert_array_equal(assert_reads_as_planned(p), dilated(dilated(DATA[0]) + 1))
    assert {box.shape for call in gate.calls for box in call} == {(10, 10)}
    assert max(gate.sizes) == 8


@pytest.mark.usefixtures("no_stalls")
def test_a_long_read_through_a_batched_op_takes_its_inputs_in_regions(engine):
    source = cp.open(DATA[0], chunks=5)
    regions = watched(source)
    p = cp.Pipeline(source, [ops.Dilate(3), maximum(1, batch=8)], 5, engine=engine)
    np.testing.assert_array_equal(assert_reads_as_planned(p), dilated(dilated(DATA[0])) + 1)
    assert len(regions) < 30 * 34 / 10
    assert p.stats()["max"].mean_batch > 7


@pytest.mark.usefixtures("no_stalls")
def test_a_reduction_goes_by_regions_and_counts_each_voxel_once(device, make_engine):
    source = cp.open(DATA, chunks=4)
    box = np.s_[3:30, 11:149, 2:]
    regions = watched(source)
    p = cp.Pipeline(source, [ops.Dilate(3)], 8, engine=make_engine(device, workers=2))
    assert p.reduce(0, box, "sum") == dilated(DATA)[box].sum()
    assert len(regions) < 30


VOXELS = np.arange(49 * 51, dtype="f4").reshape(49, 51)
CHUNKS = 25 * 26


def negated(engine, seen, bad=None):
    class Negate(cp.Op):
        def apply_batch(self, blocks, boxes):
            seen.append((blocks.shape, boxes[0].start))
            if boxes[0].start == bad:
                raise ValueError("bad block")
            return -blocks

    return cp.Pipeline(VOXELS, [Negate()], chunks=2, engine=engine)


@pytest.fixture(params=[60, 0], ids=["whole", "overdue"])
def region_sizes(request, monkeypatch):
    """With every op taken to be quick, whatever the machine is doing."""
    sizes = []
    run = op_stage.OpWork.run
    monkeypatch.setattr(op_stage.OpWork, "run", lambda w, b: sizes.append(b.size) or run(w, b))
    monkeypatch.setattr(costs, "_QUICK_SECONDS", 60)
    monkeypatch.setattr(costs, "_BLOCKWISE_SECONDS", 600)
    monkeypatch.setattr(op_stage, "_OVERDUE_SECONDS", request.param)
    return sizes


def test_an_op_of_one_block_a_call_cannot_tell_that_it_is_in_a_region(engine, region_sizes):
    p = negated(engine, seen := [])
    np.testing.assert_array_equal(p.read(0), -VOXELS)
    assert max(region_sizes) > 1
    shapes = {(1, 2, 2): 24 * 25, (1, 1, 2): 25, (1, 2, 1): 24, (1, 1, 1): 1}
    assert Counter(shape for shape, _ in seen) == shapes
    assert p.stats()["negate"].batch_sizes == {1: CHUNKS}
    invariants.check_at_rest(engine)


@pytest.mark.parametrize("padding", ["edge", "zero"])
def test_its_blocks_have_their_halos_beside_built_in_ops(engine, region_sizes, padding):
    other = cp.Pipeline(DATA[1], engine=engine)
    chain = [ops.Dilate(3), maximum(2), ops.Subtract(other), maximum(1)]
    whole, cut = (cp.Pipeline(DATA[0], chain, n, padding, engine=engine) for n in (200, 7))
    np.testing.assert_array_equal(cut.read(), whole.read())
    assert max(region_sizes) > 1


def test_its_bad_block_fails_alone_and_nothing_runs_twice(engine, region_sizes):
    p = negated(engine, seen := [], bad=(2, 4))
    with pytest.raises(cp.ChunkplanError, match=r"bad block.*chunk \(1, 2\)"):
        p.read(0)
    assert max(region_sizes) > 1
    assert len(seen) == len(set(seen)) == CHUNKS
    assert list(p.plan(0).stages[-1].compute) == [(1, 2)]
    invariants.check_at_rest(engine)


@pytest.mark.parametrize(("seconds", "least", "most"), [(0.0002, 20, 50), (0.003, 1, 1)])
def test_it_gets_regions_only_if_it_is_quick(engine, seconds, least, most):
    calls = Simulation(seconds=lambda call: seconds * call.blocks).read(negated(engine, []))
    assert least <= max(call.blocks for call in calls) <= most


def test_an_engine_s_threads_start_with_it_and_end_when_it_is_dropped():
    others = set(threading.enumerate())
    engine = cp.Engine("cpu", workers=2)
    own = set(threading.enumerate()) - others
    cp.Pipeline(cp.open(DATA, chunks=16), [ops.Dilate(3)], engine=engine).read()
    assert set(threading.enumerate()) - others == own
    del engine
    wait_until(lambda: gc.collect() < 0 or not any(thread.is_alive() for thread in own))
