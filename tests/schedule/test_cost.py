"""The cost model, on a simulated clock."""

import itertools

import numpy as np
import pytest

import chunkplan as cp
from chunkplan import ops
from chunkplan._schedule import costs
from chunkplan._schedule.costs import LinearFit
from tests.support.probes import Gate, probe
from tests.support.simulation import Simulation

SOURCE = cp.open(np.zeros((128, 128 * 4000), np.uint8), chunks=(128, 128 * 4000))


@cp.kernel
def repeated(x, turns: float):
    for _ in range(int(turns)):
        x = x * 0.5 + 1
    return x


def pipeline(op, chunks=128):
    return cp.Pipeline(SOURCE, [op], chunks, engine=cp.Engine("cpu"))


@pytest.fixture
def lone_chunks(monkeypatch):
    """As when a batched op reads the stage."""
    monkeypatch.setattr(costs, "_MAX_REGION_BYTES", 0)


def views(count):
    """Boxes of `count` chunks that do not overlap."""
    return (np.s_[:, 128 * i : 128 * (i + count)] for i in itertools.count(0, count))


def linear(overhead, per_block):
    return lambda call: overhead + per_block * call.batch.size


@pytest.mark.parametrize("noise", [0, 0.1])
def test_the_fit_finds_the_overhead_and_the_cost_per_block(noise):
    line = LinearFit()
    rng = np.random.default_rng(0)
    for size in [1, 8, 32] * 10:
        line.add(size, (0.02 + 0.001 * size) * (1 + noise * rng.uniform(-1, 1)))
    assert line.cost == pytest.approx((0.02, 0.001), rel=2 * noise + 1e-9)


def test_a_long_run_of_one_size_keeps_the_overhead_and_follows_a_slowdown():
    line = LinearFit()
    for size in [1, 8] + [32] * 500:
        line.add(size, 0.02 + 0.001 * size)
    for _ in range(200):
        line.add(32, 2 * 0.052)
    assert line.cost == pytest.approx((0.04, 0.002), rel=1e-3)


def test_a_stall_hardly_moves_the_fit_but_a_lasting_change_does():
    line = LinearFit()
    for seconds in [0.01] * 40 + [1.0] * 2:
        line.add(4, seconds)
    assert line.cost.of(4) < 0.013
    for _ in range(30):
        line.add(4, 1.0)
    assert line.cost.of(4) > 0.7


@pytest.mark.parametrize("seconds", [(0.5, 0.1), (0.001, 1.0), (0.0, 0.0)])
def test_noise_never_makes_a_cost_negative(seconds):
    line = LinearFit()
    line.add(4, seconds[0])
    line.add(8, seconds[1])
    assert min(line.cost) >= 0 < max(line.cost)


def test_warm_up_is_left_out_for_each_bucket_and_for_calls_that_start_together():
    def seconds(call):
        first = seen.setdefault(call.batch.size, call.started_at)
        return linear(0.02, 0.001)(call) + 5 * (call.started_at == first)

    seen = {}
    p = pipeline(probe(Gate(), buckets=(1, 16), slots=2))
    simulation = Simulation(workers=2, seconds=seconds)
    boxes = views(33)
    for box in itertools.islice(boxes, 4):
        simulation.read(p, box)
    assert simulation.state.stats(p.node.lineage).cost == pytest.approx((0.02, 0.001))


def test_waiting_for_a_compile_is_left_out():
    def seconds(call):
        call.batch.report.setup_seconds = 3.0
        return 3.01

    p = pipeline(probe(Gate()))
    simulation = Simulation(seconds=seconds)
    boxes = views(5)
    simulation.read(p, next(boxes))
    assert simulation.plan(p, next(boxes)).seconds == pytest.approx(0.05)


def test_each_block_shape_and_device_has_a_cost_of_its_own():
    op = probe(Gate())
    simulation = Simulation()
    simulation.read(pipeline(op), next(views(3)))
    assert simulation.plan(pipeline(op)).seconds > 0
    assert simulation.plan(pipeline(op, 64)).seconds is None
    stage, _ = pipeline(op).stage_for(0, None)
    assert simulation.state.costs.timings(stage, "cuda:0").cold.largest == 0


def test_an_edit_keeps_a_built_in_op_s_cost_unless_it_changes_the_work():
    simulation = Simulation()
    simulation.read(pipeline(ops.Gaussian(2)), next(views(3)))
    assert simulation.plan(pipeline(ops.Gaussian(2.01))).seconds > 0
    assert simulation.plan(pipeline(ops.Gaussian(5))).seconds is None
    for op in (ops.Threshold(3), repeated(2)):
        simulation.read(pipeline(op), next(views(3)))
    assert simulation.plan(pipeline(ops.Threshold(4.5))).seconds > 0
    assert simulation.plan(pipeline(repeated(60))).seconds is None


@pytest.mark.parametrize(
    ("overhead", "per_block", "least", "most"),
    [
        # Just large enough to amortise the overhead.
        (0.0005, 0.001, 9, 10),
        # As large as a call of 50 ms allows.
        (0.010, 0.002, 19, 20),
        (0.001, 0.2, 1, 1),
        # The overhead alone is longer than that.
        (0.2, 0.004, 49, 50),
        (0.02, 0.00001, 128, 128),
    ],
)
def test_a_built_in_op_chooses_its_batch_size(overhead, per_block, least, most, lone_chunks):
    simulation = Simulation(seconds=linear(overhead, per_block))
    calls = simulation.read(pipeline(ops.Scale(2)), next(views(1500)))
    sizes = [call.blocks for call in calls]
    assert sizes[0] == 1
    assert least <= np.median(sizes[len(sizes) // 2 :]) <= most


def test_a_built_in_op_s_batch_fits_the_memory(lone_chunks):
    p = cp.Pipeline(cp.open(np.zeros((128, 128 * 500), np.uint8), chunks=128), [ops.Scale(2)], 128)
    simulation = Simulation(budget := 4 * 2**20, seconds=linear(0.02, 0.00001))
    assert 4 < max(len(call.jobs) for call in simulation.read(p)) < 128
    assert simulation.state.cache.peak_bytes <= budget


def test_a_view_is_shared_among_the_workers():
    simulation = Simulation(workers=4, seconds=linear(0.001, 0.001))
    boxes = views(16)
    p = pipeline(ops.Scale(2))
    for box in itertools.islice(boxes, 8):
        start = simulation.state.now
        simulation.read(p, box)
    assert simulation.state.now - start < 0.4 * 0.017


@pytest.mark.parametrize("workers", [1, 4])
@pytest.mark.parametrize(
    "op", [ops.Scale(2), probe(Gate()), probe(Gate(), batch=32), probe(Gate(), buckets=(4, 32))]
)
def test_a_plan_foresees_the_time_of_a_larger_read(op, workers):
    p = pipeline(op)
    simulation = Simulation(workers=workers, seconds=linear(0.02, 0.002))
    for box in itertools.islice(views(36), 3):
        simulation.read(p, box)
    box = np.s_[:, 128 * 1000 : 128 * 1300]
    foreseen = simulation.plan(p, box).seconds
    start = simulation.state.now
    simulation.read(p, box)
    assert foreseen == pytest.approx(simulation.state.now - start, rel=0.15)


@pytest.mark.parametrize(
    ("chain", "workers", "warm", "count"),
    [
        # The last round is not full.
        ([probe(Gate())], 8, 9, 9),
        ([probe(Gate(), batch=8, slots=2)], 2, 9, 17),
        # Stages overlap in a large read, and not in a small one.
        *(([probe(Gate(), name=n, slots=1) for n in "abc"], w, 1, 40) for w in (1, 2, 4)),
        ([probe(Gate(), name=n, slots=1) for n in "abc"], 2, 40, 1),
    ],
)
def test_a_plan_foresees_how_its_calls_overlap(chain, workers, warm, count):
    p = cp.Pipeline(SOURCE, chain, 128, engine=cp.Engine("cpu"))
    simulation = Simulation(workers=workers, seconds=linear(0.02, 0.002))
    for box in itertools.islice(views(warm), 3):
        simulation.read(p, box)
    box = np.s_[:, 128 * 1000 : 128 * (1000 + count)]
    foreseen = simulation.plan(p, box).seconds
    start = simulation.state.now
    simulation.read(p, box)
    assert foreseen == pytest.approx(simulation.state.now - start, rel=0.1)
