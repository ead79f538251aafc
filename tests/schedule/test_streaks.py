"""A quick op's calls start together, and neither the op nor the user can tell."""

from collections import Counter

import numpy as np
import pytest

import chunkplan as cp
from chunkplan._graph import device_stage
from chunkplan._schedule import sizing
from chunkplan._schedule.state import State
from tests.support import invariants
from tests.support.simulation import Simulation

VOXELS = np.arange(49 * 51, dtype="f4").reshape(49, 51)
CHUNKS = 25 * 26


def pipeline(engine, seen, bad=None):
    class Negate(cp.Op):
        def apply_batch(self, blocks, boxes):
            seen.append((blocks.shape, boxes[0].start))
            if boxes[0].start == bad:
                raise ValueError("bad block")
            return -blocks

    return cp.Pipeline(VOXELS, [Negate()], chunks=2, engine=engine)


@pytest.fixture(params=[60, 0], ids=["whole", "cut short"])
def streaks(request, monkeypatch):
    """Their lengths, with every op taken to be quick whatever the machine is doing."""
    lengths, begin = [], State._begin

    def counted(state, stage, jobs):
        lengths.extend([len(jobs)] * stage.takes_streaks)
        return begin(state, stage, jobs)

    monkeypatch.setattr(State, "_begin", counted)
    monkeypatch.setattr(sizing, "_QUICK_SECONDS", 60)
    monkeypatch.setattr(sizing, "STREAK_SECONDS", 600)
    monkeypatch.setattr(device_stage, "STREAK_SECONDS", request.param)
    return lengths


def test_each_block_has_one_call_of_its_own_shape(engine, streaks):
    p = pipeline(engine, seen := [])
    np.testing.assert_array_equal(p.read(0), -VOXELS)
    assert max(streaks) > 1
    shapes = {(1, 2, 2): 24 * 25, (1, 1, 2): 25, (1, 2, 1): 24, (1, 1, 1): 1}
    assert Counter(shape for shape, _ in seen) == shapes
    assert p.stats()["negate"].batch_sizes == {1: CHUNKS}
    invariants.check_at_rest(engine)


def test_a_bad_block_fails_alone_and_nothing_runs_twice(engine, streaks):
    p = pipeline(engine, seen := [], bad=(14, 16))
    with pytest.raises(cp.ChunkplanError, match=r"bad block.*chunk \(7, 8\)"):
        p.read(0)
    assert max(streaks) > 1
    assert len(seen) == len(set(seen)) == CHUNKS
    assert list(p.plan(0).stages[-1].compute) == [(7, 8)]
    invariants.check_at_rest(engine)


@pytest.mark.parametrize(("seconds", "longest"), [(0.00001, 64), (0.0002, 10), (0.001, 1)])
def test_a_streak_is_as_long_as_the_op_is_quick(engine, seconds, longest):
    simulation = Simulation(seconds=lambda call: seconds * len(call.jobs))
    calls = simulation.read(pipeline(engine, []))
    assert max(len(call.jobs) for call in calls) == longest
