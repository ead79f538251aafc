"""Where each op's time went. A clock that only the test moves makes the figures exact."""

import json
import pickle
import time

import numpy as np
import pytest

import chunkplan as cp
from chunkplan._devices import cpu, device
from chunkplan._schedule.stats import Saving
from tests.support.probes import TIMEOUT, Apply, Gate, WatchedArray, maximum, probe, wait_until
from tests.support.reference import noise
from tests.support.row import ROW, cells, loaded


class Clock:
    now = 0.0

    def slowed(self, function, seconds):
        def slow(*arguments):
            self.now += seconds
            return function(*arguments)

        return slow


@pytest.fixture
def clock(monkeypatch):
    clock = Clock()
    monkeypatch.setattr(time, "perf_counter", lambda: clock.now)
    return clock


def test_time_is_split_into_queue_input_compute_and_output(engine, clock, monkeypatch):
    gate = Gate()
    p = loaded(engine, probe(gate, batch=4))
    gate.enter = clock.slowed(gate.enter, 20)
    monkeypatch.setattr(device.Gathering, "on_host", clock.slowed(device.Gathering.on_host, 3))
    monkeypatch.setattr(cpu, "cut_out", clock.slowed(cpu.cut_out, 1))
    p.read(0, cells(0, 8))
    stats = p.stats()["probe"]
    assert stats.times_by_size == {1: (48, 3, 20, 1), 4: (0 + 24, 6, 40, 2)}
    times = stats.times
    assert (times.queue, times.input, times.compute, times.output) == (72, 9, 60, 3)
    assert (stats.seconds, stats.device) == (72, "cpu")
    assert stats.cost == pytest.approx((24, 0), abs=1e-6)


def test_statistics_cannot_be_changed_but_print_and_travel_as_plain_values(engine):
    p = loaded(engine, probe(Gate(), batch=16))
    p.read()
    stats = p.stats()["probe"]
    for table in (stats.batch_sizes, stats.times_by_size, stats.blocks_by_interval):
        with pytest.raises(TypeError, match="cannot be changed"):
            table[1] = 1
        with pytest.raises(TypeError, match="cannot be changed"):
            table.clear()
    assert (repr(stats.batch_sizes), json.dumps(stats.batch_sizes)) == ("{16: 1}", '{"16": 1}')
    assert pickle.loads(pickle.dumps(stats)) == stats


def test_old_statistics_are_forgotten_but_not_those_of_a_stage_at_work(engine, gate, monkeypatch):
    monkeypatch.setattr("chunkplan._schedule.jobs._MAX_STAGES_REMEMBERED", 3)
    busy = loaded(engine, probe(gate, slots=1))
    request = busy.request()
    gate.wait_for_calls(1)
    others = [cp.Pipeline(ROW + number, engine=engine) for number in range(1, 6)]
    for other in others:
        other.read()
    gate.open()
    request.result(TIMEOUT)
    assert busy.stats()["probe"].blocks == 16
    assert [other.stats()["source"].calls for other in others] == [0, 0, 0, 1, 1]


def test_reading_storage_is_input(engine, clock):
    array = WatchedArray(ROW, ROW.shape)
    array.gate.enter = clock.slowed(array.gate.enter, 2)
    p = cp.Pipeline(array, engine=engine)
    p.read()
    assert p.stats()["source"].times == (0, 2, 0, 0)


def test_halo_overhead_is_the_context_read_per_voxel_of_result(engine):
    p = loaded(engine, maximum(1))
    p.read()
    assert p.stats()["max"].halo_overhead == (6 * 6 - 4 * 4) / (4 * 4)
    assert p.stats()["source"].halo_overhead == 0


def test_work_that_ends_after_it_left_the_view_is_counted(engine, gate, clock):
    p = loaded(engine, probe(gate, batch=4))
    view = p.request(0, cells(0, 3))
    still_wanted = p.request(0, cells(3))
    gate.wait_for_calls(1)
    view.cancel()
    clock.now += 8
    gate.open()
    still_wanted.result(TIMEOUT)
    wait_until(lambda: engine.stats().jobs == 0)
    stats = p.stats()["probe"]
    assert (stats.unwanted_blocks, stats.unwanted_seconds) == (3, 6)


def test_a_compile_is_counted_once_and_is_no_part_of_compute_or_cost(engine, clock, monkeypatch):
    @cp.kernel
    def seen_nowhere_else(x):
        return x * 3.0625 + 17

    source = loaded(engine, Apply(np.copy), noise((4, 4))).source
    monkeypatch.setattr(cpu, "build", clock.slowed(cpu.build, 7))
    p = cp.Pipeline(source, [seen_nowhere_else()], engine=engine)
    p.read()
    stats = p.stats()["seen_nowhere_else"]
    assert (stats.compile_seconds, stats.seconds) == (7, 0)
    alike = loaded(engine, seen_nowhere_else(), noise((4, 4), seed=1))
    assert 0 < alike.plan().seconds < 1e-6
    alike.read()
    assert alike.stats()["seen_nowhere_else"].compile_seconds == 0


def timed(clock, overhead, per_block, *, first=0, **settings):
    """An op whose calls take that long, and its first call `first` seconds more."""
    gate = Gate()

    def enter(boxes):
        clock.now += overhead + per_block * len(boxes) + first * (not gate.calls)
        gate.calls.append(boxes)

    gate.enter = enter
    return probe(gate, **settings)


def test_time_saved_is_unknown_until_warm_calls_of_two_sizes_have_run(engine, clock):
    p = loaded(engine, timed(clock, 10, 1, first=7, batch=4))
    p.read(0, cells(0, 7))
    assert p.stats()["probe"].saved_seconds is None
    p.read(0, cells(8))
    assert p.stats()["probe"].saved_seconds == pytest.approx(9 * 11 - (21 + 14 + 11))


@pytest.mark.parametrize(
    ("overhead", "buckets", "count", "saved"),
    [(10, (1, 8), 7, 7 * 11 - 18), (0, (8,), 3, 3 * 1 - 8), (10, (1,), 3, 0)],
)
def test_padding_counts_against_the_time_saved(engine, clock, overhead, buckets, count, saved):
    p = loaded(engine, timed(clock, overhead, 1, buckets=buckets, cost=(overhead, 1)))
    p.read(0, cells(0, count - 1))
    assert p.stats()["probe"].saved_seconds == saved


def test_a_batch_that_raised_saved_nothing(engine, clock):
    p = loaded(engine, timed(clock, 10, 1, bad=[(0, 4)], batch=2, cost=(10, 1)))
    with pytest.raises(cp.ChunkplanError, match="bad block"):
        p.read(0, cells(0, 1))
    assert p.stats()["probe"].saved_seconds == 0


def test_one_slow_early_call_does_not_inflate_the_time_saved_for_good(make_engine, clock):
    gate = Gate()
    delays = iter([0, 0, 6])

    def enter(boxes):
        clock.now += 2 + len(boxes) + next(delays, 0)

    gate.enter = enter
    p = loaded(make_engine(workers=1), probe(gate, batch=8), noise((4, 4 * 900)))
    for first in range(0, 900, 9):
        p.read(0, cells(first))
        p.read(0, cells(first + 1, first + 8))
    assert p.stats()["probe"].saved_seconds == pytest.approx(100 * 7 * 2, rel=0.12)


def test_work_that_computes_is_priced_by_its_thread_s_clock_however_long_it_waits():
    saving = Saving(None)
    random = np.random.default_rng(0)
    sizes = [6, 8, 16, 20, 64, 64] * 10
    for turn, size in enumerate(sizes):
        cpu = 0.0015 + 0.0005 * size
        waits = 0 if turn == 4 else random.uniform(0.02, 0.2)
        saving.add(size, size, cpu + waits, cpu, is_warm=True)
    assert saving.seconds == pytest.approx(0.0015 * (sum(sizes) - len(sizes)))


def test_waits_that_hit_small_calls_do_not_pass_for_time_saved(make_engine, clock):
    gate = Gate()
    waits = iter([0, 0, 1, 0, 1, 0, 0, 0])

    def enter(boxes):
        clock.now += len(boxes) + next(waits)

    gate.enter = enter
    p = loaded(make_engine(workers=1), probe(gate, batch=3))
    for first in range(0, 16, 4):
        p.read(0, cells(first))
        p.read(0, cells(first + 1, first + 3))
    assert p.stats()["probe"].batch_sizes == {1: 4, 3: 4}
    assert p.stats()["probe"].saved_seconds == 0
