"""What a view finds out about the user's own ops, in the background."""

import threading

import numpy as np
import pytest

import chunkplan as cp
from chunkplan import ops
from chunkplan._viewer import op_check
from chunkplan._viewer.notices import badge_of
from tests.support.canvas import shown
from tests.support.probes import Gate, maximum
from tests.support.reference import noise

pytestmark = pytest.mark.usefixtures("no_prefetch")
DATA = noise((128, 128), np.uint8)


@pytest.fixture(autouse=True)
def _soon(monkeypatch, _no_op_check):
    monkeypatch.setattr(op_check, "INTERVAL_MILLISECONDS", 10)


def test_seams_are_told_once_and_noted_until_they_are_mended(
    viewer, engine, until, settle, notices
):
    threads = set()

    def normalised(block, by):
        threads.add(threading.current_thread())
        return (block - block.mean()) * by

    def showing(op):
        return cp.Pipeline(DATA, [op], 32, engine=engine)

    op = ops.wrap(normalised, 0, dtype="f4", by=1)
    view = cp.show(showing(op), viewer)
    until(lambda: "Seams: normalised" in badge_of(viewer).text())
    assert badge_of(viewer).isVisible()
    (notice,) = notices
    assert all(each in notice for each in ("normalised leaves seams", "halo", "verify_chunks=0"))
    notices.clear()
    view.pipeline = showing(type(op)(by=2))
    until(lambda: view._op_check.ops_with_seams)
    assert threading.main_thread() not in threads

    view.pipeline = showing(maximum(1))
    until(lambda: view._op_check._check._settled)
    settle(view)
    assert not badge_of(viewer).isVisible()


def test_the_check_waits_for_the_view_and_the_view_not_for_it(viewer, engine, until, qtbot):
    gate = Gate(is_open=False)
    view = cp.show(cp.Pipeline(DATA, [maximum(1, gate, block=64, slots=1)], engine=engine), viewer)
    qtbot.wait(50)
    for _ in range(4):
        gate.let_one_through()
    until(lambda: view.done and len(gate.calls) == 5)
    assert sorted(gate.starts[:4]) == [(-1, -1), (-1, 63), (63, -1), (63, 63)]
    viewer.layers.clear()
    until(lambda: not view._op_check._thread.is_alive())
    gate.open()


def test_a_view_follows_a_changed_value_but_not_an_op_that_changes_itself(
    viewer, engine, until, settle
):
    gain = 2
    op = ops.wrap(lambda block: block * np.float32(gain), 0, dtype="f4")
    settle(view := cp.show(cp.Pipeline(DATA, [op], 32, engine=engine), viewer))
    for gain in (3, 4, 2):
        until(lambda gain=gain: view.done and (shown(view)[0] == DATA * float(gain)).all())

    calls = []
    op = ops.wrap(lambda block: calls.append(1) or block + 0 * len(calls), 0)
    view.pipeline = cp.Pipeline(DATA, [op], 32, engine=engine)
    until(lambda: not view._op_check._check.follows_values)
    settle(view)
    np.testing.assert_array_equal(shown(view)[0], DATA)
