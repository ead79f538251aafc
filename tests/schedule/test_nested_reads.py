"""An op that reads for itself gets its voxels or an error, however it waits."""

import itertools
import queue
import threading
from concurrent.futures import ThreadPoolExecutor, wait

import numpy as np
import pytest

import chunkplan as cp
from chunkplan._schedule import driver
from tests.support.probes import TIMEOUT, Apply, maximum, maximum_reference, probe, wait_until

DATA = np.arange(16)


def directly(pipeline):
    return pipeline.read()


def polling(pipeline):
    request = pipeline.request()
    wait_until(request.done)
    return request.result()


def outcome_of(pipeline):
    try:
        return pipeline.read()
    except cp.ChunkplanError as error:
        return error


def raised(outcome):
    if isinstance(outcome, Exception):
        raise outcome
    return outcome


def joining(pipeline):
    outcomes = []
    thread = threading.Thread(target=lambda: outcomes.append(outcome_of(pipeline)))
    thread.start()
    thread.join(TIMEOUT)
    return raised(outcomes[0])


def through_a_queue(pipeline):
    outcomes = queue.Queue()
    threading.Thread(target=lambda: outcomes.put(outcome_of(pipeline))).start()
    return raised(outcomes.get(timeout=TIMEOUT))


def in_a_pool(pipeline):
    with ThreadPoolExecutor(1) as pool:
        return wait([pool.submit(polling, pipeline)], TIMEOUT).done.pop().result()


WAYS = [directly, polling, joining, through_a_queue, in_a_pool]


class Reading(cp.Op):
    slots = 1
    name = "reading"
    number: int

    def apply(self, block):
        return block + (READS[self.number]()[:1] if self.number in READS else 1)


READS = {}


@pytest.fixture(autouse=True)
def _no_reads():
    yield
    READS.clear()


@pytest.fixture(autouse=True)
def _quick_guesses(monkeypatch):
    monkeypatch.setattr(driver, "_SLEEP_SECONDS", 0.01)
    monkeypatch.setattr(driver, "_MAX_SLEEPING_CPU_FRACTION", 99)


def reading(number, engine):
    return cp.Pipeline(DATA, [Reading(number)], 8, engine=engine)


@pytest.mark.parametrize("memory", [100, "1MB"])
@pytest.mark.parametrize("way", WAYS)
def test_an_op_gets_the_only_worker_and_its_own_slot_for_a_read(make_engine, way, memory):
    engine = make_engine(workers=1, memory=memory)
    READS[0] = lambda: way(reading(1, engine))
    np.testing.assert_array_equal(reading(0, engine).request().result(TIMEOUT), DATA + 1)


@pytest.mark.parametrize("way", WAYS)
def test_an_op_that_reads_its_own_pipeline_fails(engine, way):
    READS[0] = lambda: way(reading(0, engine))
    with pytest.raises(cp.ChunkplanError, match="reading reads its own result"):
        reading(0, engine).request().result(TIMEOUT)
    np.testing.assert_array_equal(reading(1, engine).read(), DATA + 1)


@pytest.mark.parametrize("engines", [1, 2])
def test_ops_that_read_each_other_fail(make_engine, engines):
    made = [make_engine(workers=1) for _ in range(engines)]
    READS.update({0: lambda: reading(1, made[-1]).read(), 1: lambda: reading(0, made[0]).read()})
    for request in (reading(0, made[0]).request(), reading(1, made[-1]).request()):
        with pytest.raises(cp.ChunkplanError, match="reads its own result"):
            request.result(TIMEOUT)


def test_a_read_may_come_back_through_another_engine(make_engine):
    first = make_engine(workers=1)
    second = make_engine(workers=1)
    READS.update({0: lambda: reading(1, second).read(), 1: lambda: reading(2, first).read()})
    np.testing.assert_array_equal(reading(0, first).request().result(TIMEOUT), DATA + 1)


def test_an_op_that_reads_ever_new_pipelines_fails(engine, monkeypatch):
    monkeypatch.setattr(driver, "_MAX_NESTING_DEPTH", 6)
    READS.update({n: lambda n=n: reading(n + 1, engine).read() for n in range(99)})
    with pytest.raises(cp.ChunkplanError, match="over 6 ops that each read"):
        reading(0, engine).request().result(TIMEOUT)
    wait_until(lambda: not engine.stats().jobs)


def test_an_op_that_reduces_its_own_pipeline_fails_without_trying_every_path(engine):
    """Each reduction is a new stage, and a call that fails is tried again in halves."""

    calls = itertools.count()
    p = cp.Pipeline(DATA, [Reading(0)], 8, engine=engine)
    READS[0] = lambda: (next(calls), np.array([p.reduce()]))[1]
    with pytest.raises(cp.ChunkplanError, match="read"):
        p.request().result(TIMEOUT)
    wait_until(lambda: not engine.stats().jobs)
    assert next(calls) < 1000


def test_an_op_may_wait_for_a_request_that_was_made_elsewhere(make_engine, gate):
    engine = make_engine(workers=1)
    requests = []
    READS[0] = lambda: (gate.enter(0), requests[0].result())[1]
    outer = reading(0, engine).request()
    gate.wait_for_calls(1)
    requests.append(reading(1, engine).request())
    gate.open()
    np.testing.assert_array_equal(outer.result(TIMEOUT), DATA + 1)


def test_an_op_gets_a_worker_even_if_no_stack_shows_that_it_waits(make_engine):
    engine = make_engine(workers=1)
    inner = cp.Pipeline(DATA, [maximum(1)], 8, engine=engine)

    def add_inner(block):
        outcomes = queue.SimpleQueue()
        threading.Thread(target=lambda: outcomes.put(inner.read())).start()
        return block + outcomes.get(timeout=TIMEOUT)

    result = cp.Pipeline(DATA, [Apply(add_inner)], engine=engine).request().result(TIMEOUT)
    np.testing.assert_array_equal(result, DATA + maximum_reference(DATA, 1))


def test_a_slow_op_is_not_run_twice_at_once_for_a_thread_that_waits(make_engine, gate):
    engine = make_engine(workers=1)
    p = cp.Pipeline(DATA, [probe(gate, batch=1, slots=2)], 8, engine=engine)
    first = p.request(0, np.s_[:8])
    gate.wait_for_calls(1)
    with ThreadPoolExecutor(1) as pool:
        second = pool.submit(p.read, 0, np.s_[8:])
        wait_until(lambda: engine.backend._driver.state.slots.blocked_calls)
        assert p.stats()["probe"].running == 1
        gate.open()
    np.testing.assert_array_equal([*first.result(TIMEOUT), *second.result()], DATA + 1)
    assert gate.most_inside == 1


def test_an_op_may_wait_on_a_queue_that_its_reader_also_has(engine, monkeypatch):
    """Such as a pool of models."""
    looks = []
    note = driver.NestedRead.find_waiters
    monkeypatch.setattr(
        driver.NestedRead, "find_waiters", lambda self: (note(self), looks.append(self))
    )
    models = queue.Queue()
    READS[0] = lambda: models.get(timeout=TIMEOUT)

    def read(models):
        return reading(0, engine).read(0, np.s_[:8])

    with ThreadPoolExecutor(1) as pool:
        result = pool.submit(read, models)
        wait_until(lambda: len(looks) > 4 or result.done())
        models.put(np.ones(1, DATA.dtype))
    np.testing.assert_array_equal(result.result(), DATA[:8] + 1)
