"""Chains that keep coming back replay as CUDA graphs, where that measures faster."""

import numpy as np
import pytest

import chunkplan as cp
from chunkplan import ops
from chunkplan._devices.cuda import replay
from tests.support.reference import assert_close, gaussian, noise

DATA = noise((24, 16, 32))
TILES = (1, 16, 8)


@pytest.fixture
def replays(monkeypatch):
    """Decides the race, which is still run, and counts the replays since."""
    real_race, real_replay, made = replay.race, replay.Graph.replay, []

    def rig(*, winner, milliseconds=0.1):
        def race(cupy, runs):
            times = {name: float(name != winner) for name in real_race(cupy, runs)}
            made.clear()
            return times

        monkeypatch.setattr(replay, "race", race)
        monkeypatch.setattr(replay, "milliseconds_of", lambda cupy, run: milliseconds)
        monkeypatch.setattr(replay.Graph, "replay", lambda *a: made.append(1) or real_replay(*a))
        return made

    return rig


class Whole(ops.Gaussian):
    """Each plane is one call, whatever has been measured."""

    buckets = (4,)


def scroll(engine, chain, planes=range(24)):
    source = cp.open(DATA, chunks=DATA.shape)
    p = cp.Pipeline(source, chain, TILES, engine=engine)
    return np.concatenate([p.read(0, np.s_[z]) for z in planes])


@pytest.mark.parametrize(
    ("winner", "milliseconds", "count"), [("graph", 0.1, 22), ("launches", 0.1, 0), ("graph", 9, 0)]
)
def test_a_graph_is_used_only_where_it_wins(
    cupy, make_engine, replays, winner, milliseconds, count
):
    made = replays(winner=winner, milliseconds=milliseconds)
    assert_close(scroll(make_engine("cuda"), [Whole(1)]), gaussian(DATA, 1))
    assert len(made) == count


def test_a_replay_is_one_launch_and_serves_new_parameters(emulated_gpu, make_engine, replays):
    made, engine = replays(winner="graph"), make_engine("cuda")
    scroll(engine, [Whole(1)], range(3))
    made.clear(), emulated_gpu.gpu.log.clear()
    assert_close(scroll(engine, [Whole(1.1)], [5]), gaussian(DATA, 1.1)[5:6])
    kinds = [kind for kind, _, _ in emulated_gpu.gpu.log]
    assert kinds == ["upload", "device copy", "graph", "download"]


@pytest.mark.parametrize("padding", ["edge", "zero"])
def test_replayed_results_that_stay_on_the_device_are_not_overwritten(
    cupy, make_engine, replays, padding
):
    class Opening(ops.Open):
        buckets = (4,)

    made, chain = replays(winner="graph"), [Opening(3), Whole(1)]
    on_gpu, on_cpu = (
        cp.Pipeline(DATA, chain, TILES, padding, engine=make_engine(each, workers=1)).read()
        for each in ("cuda", "cpu")
    )
    np.testing.assert_array_equal(on_gpu, on_cpu)
    assert len(made) > 10


def test_a_capture_that_fails_costs_only_the_graph(emulated_gpu, make_engine, replays, monkeypatch):
    real = emulated_gpu.cuda.Stream.end_capture

    def voided(stream):
        real(stream)
        raise RuntimeError("cudaErrorStreamCaptureInvalidated")

    monkeypatch.setattr(emulated_gpu.cuda.Stream, "end_capture", voided)
    made, engine = replays(winner="graph"), make_engine("cuda")
    assert_close(scroll(engine, [Whole(1)]), gaussian(DATA, 1))
    assert (made, engine.stats().notices) == ([], ())


def test_graphs_that_do_not_all_fit_are_not_tried_again_and_again(
    emulated_gpu, make_engine, replays, monkeypatch
):
    replays(winner="graph")
    trials, race = [], replay.race
    monkeypatch.setattr(replay, "race", lambda *given: trials.append(1) or race(*given))
    engine = make_engine("cuda", memory="200kB")
    for turn in range(12):
        for sigma in (1, 1.25, 1.5):
            scroll(engine, [Whole(sigma)], [turn])
    assert len(trials) == 3
    assert 0 < engine._resources.device.gpu._replays.held_bytes <= 50_000
