"""Asking again for what is on screen."""

import numpy as np
import pytest

import chunkplan as cp
from tests.support.eye import Eye
from tests.support.probes import Gate, WatchedArray, probe
from tests.support.reference import noise

DATA = noise((64, 64))


@pytest.fixture
def watch():
    eyes = []

    def start(pipeline):
        eyes.append(Eye(pipeline))
        eyes[-1].visit()
        return eyes[-1]

    yield start
    for eye in eyes:
        eye.screen.close()


class Flaky(WatchedArray):
    is_broken = True

    def __getitem__(self, key):
        if self.is_broken and key[0].start == key[1].start == 0:
            raise OSError("the disk is away")
        return super().__getitem__(key)


def test_retry_computes_the_failed_chunks_and_no_others(watch, engine):
    array, calls = Flaky(DATA, (32, 32)), Gate()
    eye = watch(cp.Pipeline(array, [probe(calls)], 16, engine=engine))
    for is_broken in (True, False):
        assert "the disk is away" in str(eye.screen.viewport.frame.failure)
        array.is_broken = is_broken
        eye.screen.retry()
        eye.rest()
    assert eye.screen.viewport.frame.failure is None
    np.testing.assert_array_equal(eye.pixels, DATA + 1)
    assert len(calls.starts) == 16


def test_recompute_keeps_the_picture_until_it_has_another(watch, engine, gate):
    gate.open()
    array = WatchedArray(DATA.copy(), (32, 32))
    eye = watch(cp.Pipeline(array, [probe(gate)], 32, engine=engine))
    gate.shut()
    array.array = DATA[::-1]
    engine.backend.clear()
    eye.screen.recompute()
    gate.wait_for_calls(5)
    assert not eye.screen.is_complete
    np.testing.assert_array_equal(eye.pixels, DATA + 1)
    gate.open()
    eye.rest()
    np.testing.assert_array_equal(eye.pixels, DATA[::-1] + 1)


def test_recompute_takes_the_chunks_that_suit_a_new_budget(watch, engine):
    eye = watch(cp.Pipeline(DATA, [probe(Gate())], engine=engine))
    engine.backend.configure(memory=10_000)
    eye.screen.recompute()
    eye.rest()
    assert eye.screen.viewport.span.size > 1
    np.testing.assert_array_equal(eye.pixels, DATA + 1)
