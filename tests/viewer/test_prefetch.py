"""What a screen asks for beyond what it shows."""

import gc
import weakref

import numpy as np
import pytest

import chunkplan as cp
from chunkplan._viewer import prefetch
from tests.support.eye import Eye
from tests.support.probes import Gate, WatchedArray, maximum, probe, virtual, wait_until
from tests.support.reference import noise

pytestmark = pytest.mark.usefixtures("no_stalls")

MIDDLE = slice(64, 128)


@pytest.fixture
def calls():
    return Gate()


@pytest.fixture
def watch(engine, monkeypatch):
    monkeypatch.setattr(prefetch, "_REST_SECONDS", 0)
    eyes = []

    def start(data, *ops, chunks=None, engine=engine):
        eyes.append(Eye(cp.Pipeline(data, ops, chunks, engine=engine)))
        return eyes[-1]

    yield start
    for eye in eyes:
        eye.screen.close()


def stack(planes=200):
    return virtual((planes, 16, 16), (1, 16, 16))


def wide():
    return virtual((100, 256, 256), (1, 16, 16))


def planes(gate):
    return [start[0] for start in gate.starts]


def jobs(engine):
    return engine.stats().jobs


@pytest.mark.parametrize("visits", [[100], [99, 100], [0, 19, 20], [10, 50, 51], [10, 50, 120]])
def test_a_first_view_a_jump_or_one_step_is_no_reason_to_look_ahead(watch, calls, visits):
    eye = watch(stack(), probe(calls))
    for z in visits:
        eye.visit(z)
    assert planes(calls) == visits


@pytest.mark.parametrize("stride", [1, -1, 3, -20])
def test_steady_steps_are_held_before_they_are_taken(watch, calls, stride):
    eye = watch(stack(2000), probe(calls, slots=1))
    visits = range(1000, 1000 + 14 * stride, stride)
    assert [eye.visit(z) for z in visits] == [False] * 3 + [True] * 11
    # Each once, nearest first, and no further than 32 steps.
    assert sorted(planes(calls), key=lambda z: z * stride) == [
        *range(1000, 1000 + (14 + 32) * stride, stride)
    ]
    assert not jobs(eye.pipeline.engine)


def test_an_uneven_drag_gets_every_plane(watch, calls):
    eye = watch(stack(), probe(calls))
    assert [eye.visit(z) for z in (0, 2, 5, 6, 9, 11, 15)] == [False] * 3 + [True] * 4


def test_it_turns_round_with_the_user(watch, calls, gate):
    eye = watch(stack(), probe(gate, slots=1))
    gate.open()
    for z in (100, 101, 102):
        eye.visit(z)
    gate.shut()
    eye.look(103)
    gate.wait_for_calls(8)
    eye.look(102)
    eye.catch_up()
    gate.open()
    eye.rest()
    assert sorted(planes(gate)[8:]) == [98, 99]


def test_it_follows_the_axis_last_moved(watch, calls):
    eye = watch(cp.open(virtual((30, 30, 8, 8), (1, 1, 8, 8)), axes="tzyx"), probe(calls))
    for t, z in [(0, 0), (0, 1), (0, 2), (1, 2), (2, 2)]:
        calls.calls.clear()
        eye.visit(t, z)
    assert sorted(start[:2] for start in calls.starts) == [(t, 2) for t in range(2, 7)]


def test_it_stops_at_the_end_of_the_volume(watch, calls):
    eye = watch(stack(5), probe(calls))
    for z in (0, 1, 2, 3):
        eye.visit(z)
    assert sorted(planes(calls)) == [0, 1, 2, 3, 4]


def test_thick_slices_and_coarse_levels_get_the_chunks_that_they_will_ask_for(watch):
    data = noise((120, 32, 32))
    eye = watch([data, data[::2, ::2, ::2]], maximum(1))
    held = [eye.visit(slice(z, z + 5), level=1) for z in range(0, 40, 2)]
    assert all(held[3:])
    np.testing.assert_array_equal(eye.pixels, eye.pipeline.read(1, np.s_[38:43]))


def test_the_next_storage_chunks_are_read_as_the_view_enters_these(watch, calls):
    array = virtual((256, 16, 16), (64, 16, 16))
    eye = watch(array, probe(calls))
    for z in range(44, 65):
        eye.visit(z)
    assert [key[0].start for key in array.gate.calls] == [0, 64, 128]


def test_the_ring_is_computed_after_the_view_and_in_batches_of_its_own(watch, calls):
    eye = watch(wide(), probe(calls, batch=64), chunks=(1, 16, 16))
    eye.visit(5, MIDDLE, MIDDLE)
    inside = [[min(b.start[1:]) >= 64 and max(b.stop[1:]) <= 128 for b in c] for c in calls.calls]
    assert [each for call in inside for each in call] == [True] * 16 + [False] * 20
    assert all(len(set(call)) == 1 for call in inside)
    assert eye.prefetch_changes
    assert eye.visit(5, slice(50, 114), slice(80, 144))


def test_the_ring_comes_first_in_a_pan_and_planes_do_in_a_scroll(watch, calls, engine):
    source = cp.open(wide())
    cp.Pipeline(source, engine=engine).read(0, np.s_[:20])
    eye = watch(source, probe(calls, slots=1), chunks=(1, 16, 16))
    for z in (0, 1, 2):
        calls.calls.clear()
        eye.visit(z, MIDDLE, MIDDLE)
    assert planes(calls) == [2] * 16 + sorted([3, 4, 5, 6] * 16) + [2] * 20
    calls.calls.clear()
    eye.visit(2, MIDDLE, slice(80, 144))
    assert planes(calls) == [2] * 6 + [3] * 4 + [4] * 4
    assert {x for _, _, x in calls.starts[:6]} == {144}


def test_a_scroll_has_no_ring_until_it_rests(watch, calls, engine, monkeypatch):
    monkeypatch.setattr(prefetch, "_REST_SECONDS", 3600)
    eye = watch(wide(), probe(calls), chunks=(1, 16, 16))
    for z in range(5):
        eye.look(z, MIDDLE, MIDDLE)
        eye.catch_up()
        wait_until(lambda: not jobs(engine))
    assert [planes(calls).count(z) for z in range(6)] == [36, 36, 16, 16, 16, 16]
    assert eye.screen.is_prefetching


def test_the_view_is_complete_without_it_and_waits_for_one_call_at_most(watch, gate):
    eye = watch(wide(), probe(gate, slots=1), chunks=(1, 16, 16))
    eye.look(5, slice(16, 32), slice(16, 32))
    gate.let_one_through()
    gate.wait_for_calls(2)
    wait_until(lambda: eye.screen.is_complete)
    assert eye.screen.is_prefetching
    other = watch(eye.pipeline.source, *eye.pipeline.ops, chunks=(1, 16, 16))
    other.screen.prefetches = False
    other.look(50, MIDDLE, MIDDLE)
    other.catch_up()
    gate.open()
    eye.rest()
    assert planes(gate) == [5] * 2 + [50] * 16 + [5] * 7


@pytest.mark.parametrize("how", ["turned off", "hidden", "closed"])
def test_it_stops_at_once(watch, gate, engine, how):
    eye = watch(wide(), probe(gate, slots=1), chunks=(1, 16, 16))
    eye.look(5, slice(16, 32), slice(16, 32))
    gate.let_one_through()
    gate.wait_for_calls(2)
    if how == "turned off":
        eye.screen.prefetches = False
    else:
        eye.screen.pause(True) if how == "hidden" else eye.screen.close()
    wait_until(lambda: not eye.screen.is_prefetching)
    gate.open()
    wait_until(lambda: not jobs(engine))
    assert len(gate.calls) == 2


def test_it_starts_when_it_is_turned_on(watch, calls):
    eye = watch(wide(), probe(calls), chunks=(1, 16, 16))
    eye.screen.prefetches = False
    eye.visit(5, MIDDLE, MIDDLE)
    assert len(calls.starts) == 16
    eye.screen.prefetches = True
    eye.rest()
    assert len(calls.starts) == 36


def test_there_is_none_in_3d(watch, calls):
    eye = watch(cp.open(virtual((30, 8, 8, 8), (1, 8, 8, 8)), axes="tzyx"), probe(calls))
    for t in range(4):
        eye.visit(t, shown=3)
    assert planes(calls) == [0, 1, 2, 3]


def test_there_is_none_that_would_need_a_question(watch, calls):
    eye = watch(stack_of_levels(), probe(calls, pinned_level=0, cost=(0, 1), batch=64))
    # Its four chunks take four seconds, and the ring's would take 32.
    eye.visit(0, slice(512, 768), slice(512, 768), level=1)
    assert eye.screen.question is None
    assert len(calls.starts) == 4


def stack_of_levels():
    return [virtual((4, side, side), (1, 256, 256)) for side in (4096, 2048)]


def test_a_slow_op_is_not_run_far_ahead(watch, calls):
    eye = watch(stack(), probe(calls, cost=(0, 6)))
    for z in range(3):
        eye.visit(z)
    assert sorted(planes(calls)) == [0, 1, 2, 3, 4]


def test_a_failure_ends_it_quietly_and_is_not_tried_again(watch, calls, engine):
    eye = watch(stack(), probe(calls, bad=[(7, 0, 0)], slots=1))
    for z in range(7):
        eye.visit(z)
        assert eye.screen.viewport.frame.failure is None
        wait_until(lambda: not jobs(engine))
    assert planes(calls).count(7) == 1
    eye.visit(7)
    assert "bad block" in str(eye.screen.viewport.frame.failure)


def test_what_lies_beyond_a_failure_is_given_up(watch, calls, engine):
    eye = watch(stack(), probe(calls, bad=[(3, 0, 0)], slots=1))
    cp.Pipeline(eye.pipeline.source, engine=engine).read()
    for z in range(3):
        eye.visit(z)
    wait_until(lambda: not jobs(engine))
    # The next call has started by the time that the failure is delivered.
    assert planes(calls) == [0, 1, 2, 3, 4]


@pytest.mark.parametrize("memory", [6_000, 14_000, 60_000])
def test_it_keeps_to_a_share_of_the_budget_and_spares_every_view(watch, make_engine, calls, memory):
    engine = make_engine(memory=memory, workers=2)
    still, moving = (watch(wide(), probe(calls), chunks=(1, 16, 16), engine=engine) for _ in "ab")
    still.visit(90, slice(16, 48), slice(16, 48))
    for z in range(30):
        moving.visit(z, slice(16, 32), slice(16, 32))
        assert not still.screen.viewport.plan().stages[-1].compute
        assert not moving.screen.viewport.plan().stages[-1].compute
    ahead = {z for z in planes(calls) if 30 <= z < 90}
    # A plane takes a chunk of each stage, and each screen has an eighth of the budget.
    assert len(ahead) == memory // 8 // 512
    assert engine.stats().peak_bytes <= memory


def test_a_closed_screen_lets_go_of_its_source(engine, calls):
    array = WatchedArray(noise((50, 16, 16)), (1, 16, 16))
    eye, alive = Eye(cp.Pipeline(array, [probe(calls)], engine=engine)), weakref.ref(array)
    for z in range(4):
        eye.look(z)
    eye.screen.close()
    del array, eye.pipeline
    wait_until(lambda: alive() is None or (gc.collect() and False))
