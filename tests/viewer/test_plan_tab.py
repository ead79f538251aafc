"""The Plan tab, driven by clicks and keys."""

import numpy as np
import pytest
from qtpy.QtCore import QPoint, Qt
from qtpy.QtWidgets import QToolTip

import chunkplan as cp
from chunkplan import ops
from chunkplan._viewer.notices import badge_of
from chunkplan._viewer.overlay import colouring
from tests.support.canvas import (
    assert_shows_exact_values,
    look_at,
    looks_drawn,
    painted,
    states_on_canvas,
)
from tests.support.probes import Gate, maximum, probe, virtual
from tests.support.reference import noise
from tests.viewer.mouse import LEFT, Mouse, open_tab


@pytest.fixture
def tab(user):
    open_tab(user, "Plan")
    return user.widget.plan_tab


def starts(view, look):
    """The first voxel of each cell of a look."""
    return sorted(tuple(int(np.ceil(x)) for x in low) for low, _ in looks_drawn(view).get(look, ()))


def test_the_graph_shows_each_stage_and_a_click_puts_it_in_the_overlay(
    viewer, engine, gate, user, tab, until, qtbot
):
    raw = cp.Pipeline(noise((64, 64)), engine=engine)
    op = probe(gate, batch=6, cost=(1.0, 0.5))
    view = cp.show(cp.Pipeline(raw, [op, ops.Subtract(raw)], 16), viewer)
    cards = lambda: tab.graph.cards  # noqa: E731
    until(lambda: "probe" in cards() and "running" in cards()["probe"].counts.text())
    assert sorted(tab.graph.edges) == [
        ("probe", "subtract"),
        ("source", "probe"),
        ("source", "subtract"),
    ]
    card = cards()["probe"]
    assert card.counts.text() == "10 to compute, 6 running"
    assert card.bar.counts == (0, 0, 10, 6, 0)
    assert card.to_go.text() == "4.1 kB, 11 s to go"
    assert card.dispatches.text() == "1. probe"
    assert cards()["source"].counts.text() == "1 held, 0 to compute"
    assert "Full resolution" in user.widget.status.text()
    assert "to go" in user.widget.status.text()

    qtbot.mouseClick(card, LEFT)
    until(lambda: view.overlay and painted(view) and painted(view).name == "probe")
    qtbot.keyClick(cards()["source"], Qt.Key.Key_Space)
    until(lambda: painted(view).name == "source")
    assert tab.graph.chosen == "source"
    gate.open()
    user.wait()
    assert (cards()["subtract"].counts.text(), card.counts.text()) == (
        "16 held, 0 to compute",
        "not needed",
    )
    assert user.widget.status.text() == "Full resolution · done · CPU"
    user.click(tab.overlay_box)
    assert len(viewer.layers) == 1


def test_the_graph_says_why_each_dispatch_starts(viewer, engine, tab, until):
    chain = [ops.Gaussian(2), ops.Gamma(0.5), ops.Erode(3)]
    engine.backend.pause(True)
    cp.show(cp.Pipeline(noise((6, 90, 100)), chain, engine=engine), viewer)
    until(lambda: len(tab.graph.cards) == 2)
    assert [*tab.graph.cards.values()][1].dispatches.text().splitlines() == [
        "1. gaussian + gamma (3 passes)",
        "2. erode (3 passes)",
        "   erode reads neighbours of what gamma computes",
    ]


@pytest.mark.parametrize("order", [(0, 1, 2), (0, 2, 1)])
def test_a_chunk_tells_its_story_and_shows_what_it_reads(
    viewer, engine, user, tab, until, qtbot, notices, order
):
    source = cp.open(noise((3, 120, 160)), chunks=(1, 20, 20), voxel_size=(2, 0.5, 0.7))
    bad = probe(Gate(), bad={(1, 0, 0)}, batch=1)
    chain = [maximum(1, batch=1), bad]
    view = cp.show(cp.Pipeline(source, chain, (1, 40, 40), engine=engine), viewer)
    view.overlay, view.layers[0].rotate, viewer.dims.order = True, 20, order
    viewer.reset_view()
    user.wait()
    assert "bad block" in notices.pop()
    mouse = Mouse(viewer, view.layers[0], qtbot)
    mouse.rest_on((1, 20, 20))
    until(lambda: "State: failed" in QToolTip.text() and "bad block" in QToolTip.text())
    mouse.rest_on((1, 60, 100))
    until(lambda: "Chunk (1, 1, 2) of probe" in QToolTip.text())
    assert all(word in QToolTip.text() for word in ("State: held", "Cost: ", "Batch: 1 in call"))
    QToolTip.hideText()

    mouse.click((1, 60, 100))
    user.wait()
    assert starts(view, colouring.SELECTED) == starts(view, colouring.READ) == [(40, 80)]
    assert tab.selection.text().splitlines()[-2:] == [
        "Reads 1 chunk of max",
        "Reads 48 chunks of source",
    ]
    user.click(tab.graph.cards["source"])
    assert starts(view, colouring.READ) == [
        (y, x) for y in (20, 40, 60, 80) for x in (60, 80, 100, 120)
    ]
    mouse.drag((1, 60, 100), (1, 70, 110))
    user.wait()
    assert starts(view, colouring.SELECTED) == [(40, 80)]
    mouse.click((1, -8, 60))
    user.wait()
    assert (starts(view, colouring.SELECTED), tab.selection.isVisible()) == ([], False)


def test_a_click_in_3d_selects_the_nearest_chunk(viewer, engine, user, tab, qtbot):
    view = cp.show(cp.Pipeline(noise((60, 60, 60)), [probe(Gate())], 20, engine=engine), viewer)
    view.overlay, viewer.dims.ndisplay = True, 3
    user.wait()
    canvas = Mouse(viewer, view.layers[0], qtbot).canvas
    qtbot.mouseClick(canvas, LEFT, pos=canvas.rect().center() + QPoint(3, 3))
    user.wait()
    nearest = 0 if viewer.scene.camera.view_direction[0] > 0 else 2
    assert tab.selection.text().startswith(f"Chunk ({nearest}, 1, 1) of probe")


@pytest.mark.usefixtures("no_prefetch")
def test_chunks_of_one_call_share_a_colour(viewer, engine, user, tab):
    gate = Gate()
    view = cp.show(cp.Pipeline(noise((64, 64)), [probe(gate, batch=6)], 16, engine=engine), viewer)
    user.wait()
    user.choose(tab.colouring, "by call")
    user.wait()
    drawn = sorted(starts(view, look) for look in looks_drawn(view))
    assert drawn == sorted(sorted(box.start for box in call) for call in gate.calls)
    assert len(drawn) == 3
    assert "call" in tab.legend.text()


@pytest.mark.usefixtures("no_prefetch")
def test_coverage_shows_where_full_resolution_is_held(viewer, engine, user, tab):
    levels = [virtual((8, 2**20 >> i, 2**20 >> i), (1, 256, 256)) for i in range(13)]
    p = cp.Pipeline(levels, [probe(Gate(), any_level=True)], engine=engine)
    view = cp.show(p, viewer)
    view.layers[0].opacity = 0
    p.read(0, np.s_[3:4, 256_000:256_100, 512_000:512_100])
    p.read(0, np.s_[5:8, 768_000:768_100, 256_000:256_100])
    user.wait()
    user.choose(tab.colouring, "coverage")
    user.wait()
    assert view.plan.level > 8
    assert starts(view, colouring.COVERED) == [(256_000, 512_000)]
    assert starts(view, colouring.ELSEWHERE) == [(768_000, 256_000)]
    # A 4,000th of the width, and still to be seen.
    assert (viewer.layers[-1].data == colouring.shade(colouring.COVERED, colouring.LINE)).sum() >= 8
    viewer.dims.set_current_step(0, 6)
    user.wait()
    assert starts(view, colouring.COVERED) == [(768_000, 256_000)]


@pytest.mark.usefixtures("no_prefetch")
def test_pause_retry_and_clear(viewer, engine, user, tab, until, qtbot, notices):
    gate, bad = Gate(), {(2, 0, 0)}
    p = cp.Pipeline(noise((9, 64, 64)), [probe(gate, bad=bad)], (1, 32, 32), engine=engine)
    view = cp.show(p, viewer)
    user.wait()
    qtbot.mouseClick(tab.pause_button, LEFT)
    until(lambda: "Paused" in badge_of(viewer).text())
    gate.calls.clear()
    viewer.dims.set_current_step(0, 2)
    until(lambda: tab.graph.cards["probe"].counts.text() == "0 held, 4 to compute")
    until(lambda: not view.refresh_timer.is_ticking)
    assert (gate.calls, view.done, "paused" in user.widget.status.text()) == ([], False, True)
    assert not tab.retry_button.isEnabled()

    user.click(tab.pause_button)
    assert "bad block" in notices.pop()
    assert tab.graph.cards["probe"].counts.text() == "3 held, 1 failed"
    bad.clear()
    gate.calls.clear()
    user.click(tab.retry_button)
    assert (gate.starts, tab.retry_button.isEnabled()) == ([(2, 0, 0)], False)
    assert_shows_exact_values(view)

    gate.calls.clear()
    user.click(tab.clear_button)
    until(lambda: len(gate.starts) == 4)
    user.wait()
    assert not p.plan(0, np.s_[4:5]).stages[-1].held
    assert_shows_exact_values(view)


def test_closing_the_widget_ends_a_pause(viewer, engine, user, tab, until, qtbot):
    cp.show(cp.Pipeline(noise((9, 64, 64)), engine=engine), viewer)
    user.wait()
    qtbot.mouseClick(tab.pause_button, LEFT)
    until(lambda: engine.backend.settings.is_paused)
    viewer.layers.clear()
    qtbot.wait(20)
    assert (tab.pause_button.isEnabled(), tab.pause_button.isChecked()) == (True, True)
    hooks = len(viewer.mouse_move_callbacks)
    viewer.window.remove_dock_widget(user.widget)
    user.widget.deleteLater()
    until(lambda: not engine.backend.settings.is_paused)
    assert len(viewer.mouse_move_callbacks) == hooks - 1


def test_a_flat_image_is_recoloured_in_3d(viewer, engine, user, tab):
    view = cp.show(cp.Pipeline(noise((64, 64)), [probe(Gate())], engine=engine), viewer)
    view.overlay, viewer.dims.ndisplay = True, 3
    user.wait()
    user.choose(tab.colouring, "by call")
    user.wait()
    assert colouring.shade(colouring.CALLS[0], colouring.LINE) in viewer.layers[-1].data


def test_prefetched_chunks_have_their_own_colour(viewer, engine, user, tab, until):
    p = cp.Pipeline(np.zeros((2000, 2000), np.uint8), [probe(Gate())], 32, engine=engine)
    view = cp.show(p, viewer)
    view.overlay, view.layers[0].opacity = True, 0
    look_at(viewer, (1000, 1000), 2)
    user.wait()
    until(lambda: not view.live.screen.is_prefetching)
    assert states_on_canvas(viewer) == {"held"}
    look_at(viewer, (1000, 1064), 2)
    user.wait()
    assert states_on_canvas(viewer) == {"held", "prefetched"}
    assert "prefetched" in tab.graph.cards["probe"].counts.text()

    open_tab(user, "Engine")
    user.click(user.widget.engine_tab.prefetch_box)
    assert not view.live.screen.prefetches


def test_the_batches_tab_and_the_overlay_show_the_same_stage(viewer, engine, user, tab, until):
    view = cp.show(
        cp.Pipeline(noise((64, 64)), [probe(Gate(), batch=6)], 16, engine=engine), viewer
    )
    user.wait()
    user.click(tab.graph.cards["source"])
    open_tab(user, "Batches")
    assert user.widget.batches_tab.chosen == "source"
    until(lambda: user.widget.batches_tab.table.currentRow() == 0)
    user.widget.batches_tab.table.selectRow(1)
    until(lambda: painted(view).name == "probe" == user.widget.batches_tab.chosen)


def test_a_new_budget_and_the_loss_of_a_gpu_leave_the_view_exact(
    emulated_gpu, make_engine, viewer, user, until
):
    p = cp.Pipeline(noise((6, 90, 100)), [ops.Gaussian(1)], engine=make_engine("cuda"))
    view = cp.show(p, viewer)
    user.wait()
    until(lambda: user.widget.status.text().endswith("GPU"))
    assert not user.widget.notices.isVisible()
    emulated_gpu.gpu.is_lost = True
    view.pipeline = cp.Pipeline(p.source, [ops.Gaussian(2)], engine=p.engine)
    user.wait()
    until(lambda: "cudaErrorLaunchFailure" in user.widget.notices.text())
    assert user.widget.status.text().endswith("CPU")
    open_tab(user, "Engine")
    user.enter(user.widget.engine_tab.memory_field, "20 MB")
    until(lambda: not user.widget.engine_tab.changes)
    user.wait()
    assert p.engine.stats().budget_bytes == 20e6
    assert_shows_exact_values(view)


def test_on_a_small_screen_no_tab_is_clipped_and_the_image_has_most_of_the_width(
    viewer, engine, user, tab
):
    viewer.window.resize(1366, 768)
    op = probe(Gate(), name="an_op_with_a_name_far_longer_than_the_dock_is_wide", cache=True)
    source = virtual((40, 10**6, 10**6), (1, 256, 256))
    cp.show(cp.Pipeline(source, [op, op], engine=engine), viewer)
    look_at(viewer, (5000, 5000), 4)
    user.wait()
    user.click(tab.what_if.whole_button)
    for title in ("Pipeline", "Plan", "Batches", "Engine", "Measure", "Export"):
        open_tab(user, title)
        user.wait()
        area = user.widget.tabs.currentWidget()
        assert area.widget().minimumSizeHint().width() <= area.viewport().width()
        assert viewer.window.geometry()[2:] == (1366, 768)
        assert viewer.canvas.size[1] > 1366 / 2
