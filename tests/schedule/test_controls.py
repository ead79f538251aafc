"""Pausing, clearing and reconfiguring an engine, and what it can tell of its chunks."""

import gc
import weakref

import numpy as np
import pytest

import chunkplan as cp
from chunkplan._errors import DeviceError, InputError
from chunkplan._pipeline.backend import Tier
from tests.support.probes import TIMEOUT, Apply, Gate, WatchedArray, probe, wait_until
from tests.support.reference import noise
from tests.support.row import ROW, Inbox, cells, held, loaded


def test_a_pause_lets_calls_finish_and_starts_none(engine, gate):
    p = loaded(engine, probe(gate, slots=1))
    inbox = Inbox(p, Tier.SCREEN, cells(0, 3))
    gate.wait_for_calls(1)
    engine.backend.pause(True)
    gate.open()
    wait_until(lambda: inbox.chunks)
    stats = p.stats()["probe"]
    assert (stats.calls, stats.running, stats.queued, engine.backend.settings.is_paused) == (
        1,
        0,
        3,
        True,
    )
    engine.backend.pause(False)
    wait_until(lambda: len(inbox.chunks) == 4)


def test_a_paused_engine_delivers_held_chunks_from_behind_any_number_to_compute(engine):
    p = loaded(engine, probe(Gate()), noise((4, 4000)))
    p.read(0, cells(0))
    engine.backend.pause(True)
    assert Inbox(p, Tier.SCREEN).chunks == [(0, 0)]


def test_a_read_goes_on_in_a_pause_and_takes_no_paused_job_along(engine):
    calls = Gate()
    inner = loaded(engine, probe(calls, batch=16))
    outer = loaded(engine, Apply(lambda block: inner.read(0, cells(5))))
    engine.backend.pause(True)
    inbox = Inbox(inner, Tier.SCREEN)
    np.testing.assert_array_equal(outer.request(0, cells(0)).result(TIMEOUT), ROW[cells(5)] + 1)
    assert calls.starts == [(0, 20)]
    wait_until(lambda: inbox.chunks == [(0, 5)])


def test_clear_drops_failures_and_all_that_no_job_will_read(engine, gate):
    p = loaded(engine, probe(gate, bad=[(0, 0)]))
    gate.open()
    with pytest.raises(cp.ChunkplanError):
        p.read(0, cells(0, 3))
    gate.shut()
    request = p.request(0, cells(9))
    engine.backend.clear()
    source, output = p.plan().stages
    assert (list(source.held), len(output.held), len(output.failed)) == ([(0, 9)], 0, 0)
    gate.open()
    np.testing.assert_array_equal(request.result(TIMEOUT), ROW[cells(9)] + 1)


def test_the_engine_tells_which_call_makes_a_chunk_and_why_one_failed(engine, gate):
    p = loaded(engine, probe(gate, batch=3, bad=[(0, 60)]))
    stage, box = p.stage_for(0, None)
    request = p.request(0, cells(0, 2))
    inbox = Inbox(p, Tier.PREFETCH, cells(2, 4))
    everything = [stage.covering(box)]
    (call,) = engine.backend.running(stage)
    assert (call.batch_size, call.chunks) == (3, {(0, 0), (0, 1), (0, 2)})
    assert not engine.backend.held(stage, everything)
    gate.open()
    request.result(TIMEOUT)
    wait_until(lambda: len(inbox.chunks) == 3)
    with pytest.raises(cp.ChunkplanError) as raised:
        p.read(0, cells(15))
    made = {span.start: each for span, each in engine.backend.held(stage, everything).items()}
    assert made[0, 0] is made[0, 2]
    assert made[0, 0]._replace(seconds=0) == (call.number, 3, 0, "cpu", False)
    assert made[0, 3]._replace(seconds=0) == (call.number + 1, 2, 0, "cpu", True)
    assert made[0, 3].seconds > 0
    assert engine.backend.chunk_status(stage, (0, 15)).error == str(raised.value)
    assert engine.backend.chunk_status(stage, (0, 0)).error is None


def test_the_tilings_that_are_held_outlive_their_pipeline_without_keeping_it(engine):
    array = WatchedArray(noise((40, 40, 40)), (20, 20, 20))
    p = cp.Pipeline(array, [probe(Gate())], engine=engine)
    alive = weakref.ref(array)
    p.read(0, 3)
    p.read()
    lineage = p.node.lineage
    del p, array
    wait_until(lambda: alive() is None or (gc.collect() and False))
    (plane, spans), (volume, _) = engine.backend.coverage(lineage)
    assert (plane, volume) == ((1, 40, 40), (40, 40, 40))
    assert spans == (cp.Box((3, 0, 0), (4, 1, 1)),)


def test_coverage_leaves_out_coarser_levels(engine):
    p = cp.Pipeline([ROW, ROW[::2, ::2]], engine=engine)
    p.read(1)
    assert not engine.backend.coverage(p.node.lineage)


def test_a_smaller_budget_takes_effect_while_a_read_is_under_way(engine, gate):
    data = noise((64, 640))
    p = cp.Pipeline(held(engine, data, 16), [probe(gate)], 16, engine=engine)
    request = p.request()
    gate.wait_for_calls(2)
    engine.backend.configure(memory="10kB")
    assert 2_000 < engine.stats().held_bytes <= engine.stats().budget_bytes == 10_000
    gate.open()
    np.testing.assert_array_equal(request.result(TIMEOUT), data + 1)
    assert engine.stats().peak_bytes <= 10_000


@pytest.mark.parametrize("change", [{"memory": "1GB"}, {"device": "CPU"}, {"device": "auto"}])
def test_a_change_that_alters_no_result_keeps_the_chunks(engine, monkeypatch, change):
    monkeypatch.setattr("chunkplan._devices.choice._has_cupy", lambda: False)
    p = loaded(engine, probe(Gate()))
    p.read()
    engine.backend.configure(**change)
    assert not p.plan().stages[-1].compute
    assert engine.backend.settings.wanted_device == change.get("device", "cpu").lower()


@pytest.mark.parametrize(
    ("device", "memory", "error"),
    [("tpu", "1GB", InputError), ("auto", "lots", InputError), ("cuda", "1GB", DeviceError)],
)
def test_a_change_that_fails_changes_nothing(engine, monkeypatch, device, memory, error):
    monkeypatch.setattr("chunkplan._devices.choice._has_cupy", lambda: False)
    before = engine.backend.resources
    with pytest.raises(error):
        engine.backend.configure(device, memory)
    assert engine.backend.resources is before
    assert (engine.backend.settings.wanted_device, engine.stats().budget_bytes) == (
        "cpu",
        4 * 10**9,
    )
