"""Prefetch and background work give way to work that someone waits for."""

import numpy as np
import pytest

import chunkplan as cp
from chunkplan._grid.box import whole
from chunkplan._pipeline.backend import Tier
from tests.support.probes import TIMEOUT, Gate, WatchedArray, maximum, probe, virtual, wait_until
from tests.support.row import ROW, Inbox, cells, loaded

idle = pytest.mark.parametrize("tier", [Tier.PREFETCH, Tier.BACKGROUND])


@idle
def test_it_does_not_start_while_awaited_work_waits_for_its_input(engine, gate, tier):
    calls = Gate()
    slow = cp.Pipeline(WatchedArray(ROW, (4, 4), gate), [probe(calls)], 4, engine=engine)
    p = loaded(engine, probe(Gate()))
    request = slow.request(0, cells(0))
    inbox = Inbox(p, tier)
    assert engine.stats().jobs == 2
    gate.open()
    request.result(TIMEOUT)
    wait_until(lambda: len(inbox.chunks) == 16)


@idle
def test_it_gives_up_its_memory_and_its_place_in_batches(make_engine, gate, tier):
    engine = make_engine(memory=6000)
    p = cp.Pipeline(virtual((8, 8000), (8, 8)), [probe(gate, batch=4)], 8, engine=engine)
    inbox = Inbox(p, tier, np.s_[:, 800:2400])
    gate.wait_for_calls(1)
    wait_until(lambda: not p.stats()["source"].running)
    request = p.request(0, np.s_[:, :80])
    assert p.stats()["probe"].queued == 10
    wait_until(lambda: not p.stats()["source"].running + p.stats()["source"].queued)
    gate.open()
    request.result(TIMEOUT)
    assert [[box.start[1] < 80 for box in call] for call in gate.calls[1:4]] == [
        [True] * size for size in (4, 4, 2)
    ]
    wait_until(lambda: len(inbox.chunks) == 200)
    assert len(set(inbox.chunks)) == len(gate.starts) - 10 == 200
    assert not p.stats()["probe"].dropped


@pytest.mark.usefixtures("no_stalls")
def test_a_volume_of_a_billion_chunks_streams_past_what_is_on_screen(make_engine):
    engine = make_engine(memory=200_000, workers=2)
    p = cp.Pipeline(virtual((8000,) * 3, (8,) * 3), [maximum(1)], 8, engine=engine)
    view = np.s_[4000:4001, 4000:4064, 4000:4064]
    screen = Inbox(p, Tier.SCREEN, view)
    wait_until(lambda: len(screen.chunks) == 64)
    everything = Inbox(p, Tier.BACKGROUND)
    assert everything.claim.stage.covering(whole((8000,) * 3)).size == 10**9
    wait_until(lambda: len(everything.chunks) > 400)
    assert engine.stats().jobs < 400
    p.request(0, np.s_[-1:, -8:, -8:]).result(TIMEOUT)
    assert not p.plan(0, view).stages[-1].compute
    engine.backend.release([everything.claim])
    assert engine.stats().evictions > 400
    assert engine.stats().peak_bytes <= 200_000


@idle
def test_it_is_aborted_if_it_could_run_only_by_evicting_what_is_on_screen(make_engine, tier):
    engine = make_engine(memory=20_000)
    shown = cp.Pipeline(virtual((32, 512), (32, 32)), engine=engine)
    screen = Inbox(shown, Tier.SCREEN)
    wait_until(lambda: len(screen.chunks) == 16)
    p = cp.Pipeline(virtual((320, 320), (32, 32)), [maximum(1)], 32, engine=engine)
    inbox = Inbox(p, tier)
    wait_until(lambda: inbox.error)
    assert "too small to compute max beside what is on screen" in str(inbox.error)
    assert not shown.plan().stages[-1].compute


def test_background_work_takes_a_chunk_apart_as_a_read_would(make_engine):
    engine = make_engine(memory=12_000)
    chain = [maximum(4, cache=True)] * 3
    p = cp.Pipeline(virtual((160, 160), (16, 16)), chain, 16, engine=engine)
    screen = Inbox(p, Tier.SCREEN, np.s_[:1, :1])
    inbox = Inbox(p, Tier.BACKGROUND, np.s_[80:81, 80:81])
    wait_until(lambda: inbox.chunks or inbox.error)
    assert (screen.chunks, inbox.chunks) == ([(0, 0)], [(5, 5)])
    assert not p.plan(0, np.s_[:1, :1]).stages[-1].compute
