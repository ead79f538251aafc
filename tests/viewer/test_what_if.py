"""Planning, computing and rendering a region, driven by clicks and keys."""

import dask.array as da
import numpy as np
import pytest

import chunkplan as cp
from chunkplan import ops
from chunkplan._viewer.overlay import colouring
from tests.support.canvas import assert_shows_exact_values, look_at, looks_drawn, shown
from tests.support.probes import Gate, WatchedArray, probe, virtual
from tests.support.reference import noise
from tests.viewer.mouse import LEFT, Mouse, open_tab

pytestmark = pytest.mark.usefixtures("no_prefetch")


@pytest.fixture
def card(user):
    open_tab(user, "Plan")
    return user.widget.plan_tab.what_if


def region(view):
    return view.inspector.plan_options.region


def type_box(user, card, **ends):
    for letter, (first, last) in ends.items():
        user.enter(card.ends[letter][1], str(last))
        user.enter(card.ends[letter][0], str(first))


def test_a_drawn_box_is_planned_then_computed_for_scrolling_through(
    viewer, engine, user, card, qtbot, until
):
    gate, source = Gate(), cp.open(noise((40, 512, 512)), voxel_size=(10, 1, 1))
    view = cp.show(cp.Pipeline(source, [probe(gate)], engine=engine), viewer)
    user.wait()
    camera, calls = viewer.scene.camera.center, len(gate.calls)
    user.click(card.draw_button)
    Mouse(viewer, view.layers[0], qtbot).drag((19, 200, 300), (19, 100, 100))
    user.wait()
    box = region(view).box
    assert [*box.start, *box.stop] == pytest.approx([14, 100, 100, 24, 201, 301], abs=2.5)
    assert (viewer.scene.camera.center, viewer.scene.camera.mouse_pan) == (camera, True)
    assert len(looks_drawn(view)[colouring.REGION]) == 1

    type_box(user, card, z=(16, 25))
    assert card.cost.text().startswith("18 of 20 chunks to compute (1.2 MB)")
    assert user.widget.plan_tab.graph.cards["probe"].counts.text() == "2 held, 18 to compute"
    assert len(gate.calls) == calls
    user.click(card.compute_button)
    until(lambda: card.outcome.text() == "20 of 20 chunks done")
    until(lambda: card.cost.text() == "All held: 20 chunks.")
    user.click(card.done_button)
    assert (region(view), card.cost.isVisible()) == (None, False)
    look_at(viewer, (150, 200), 6)
    user.wait()
    gate.calls.clear()
    for plane in (16, 25):
        viewer.dims.set_current_step(0, plane)
        user.wait()
    assert not gate.calls
    assert_shows_exact_values(view)


def test_a_whole_petabyte_is_planned_at_any_level_and_its_run_can_be_cancelled(
    viewer, engine, gate, user, card, qtbot, until
):
    gate.open()
    p = cp.Pipeline(virtual((10**5,) * 3, (64,) * 3), [probe(gate, slots=1)], engine=engine)
    view = cp.show(p, viewer)
    look_at(viewer, (5000, 5000), 4)
    user.wait()
    calls = len(gate.calls)
    user.click(card.whole_button)
    assert f"of {10**5 * 391**2:,} chunks to compute (1 PB)" in card.cost.text()
    assert "only a part stays held" in card.cost.text()
    user.choose(card.level, card.level.itemText(1))
    user.wait()
    assert view.inspector.snapshot.plan.level == 1
    assert len(gate.calls) == calls

    gate.shut()
    user.click(card.compute_button)
    until(lambda: len(gate.calls) > calls)
    gate.let_one_through()
    until(lambda: card.outcome.text().startswith("1 of "))
    assert (card.progress.isVisible(), card.whole_button.isEnabled(), view.done) == (
        True,
        False,
        True,
    )
    user.click(card.cancel_button)
    # The GUI thread does not wait for the engine to hear of it. Only the call at the gate is left.
    until(lambda: engine.stats().jobs <= 1)
    gate.open()
    until(lambda: not engine.stats().jobs)
    assert card.outcome.text().endswith("stopped: cancelled")
    assert len(gate.calls) <= calls + 2

    user.click(card.compute_button)
    view.pipeline = cp.Pipeline(p.source, engine=engine)
    user.wait()
    until(lambda: not engine.stats().jobs)
    assert card.outcome.text().endswith("the pipeline was edited")


def test_failures_of_a_run_are_told_and_can_be_retried(viewer, engine, user, card, until):
    bad = {(0, 0, 0)}
    cp.show(cp.Pipeline(noise((5, 40, 40)), [probe(Gate(), bad=bad)], engine=engine), viewer)
    user.wait()
    user.click(card.view_button)
    user.click(card.compute_button)
    until(lambda: card.outcome.text().startswith("4 of 5 chunks done; 1 failed"))
    assert "bad block" in card.outcome.text()
    bad.clear()
    user.click(user.widget.plan_tab.retry_button)
    until(lambda: card.outcome.text() == "5 of 5 chunks done")


def test_a_close_up_hides_other_images_and_finds_its_time_point_whatever_is_displayed(
    viewer, engine, user, card
):
    other = WatchedArray(noise((2, 4, 9, 30, 30)), (1, 1, 1, 30, 30))
    raw = viewer.add_image(da.from_array(other, other.chunks), contrast_limits=(0, 99), rgb=False)
    data = noise((4, 9, 30, 30, 3))
    view = cp.show(cp.Pipeline(cp.open(data, "tzyxc"), [probe(Gate())], engine=engine), viewer)
    viewer.dims.order = order = (0, 2, 1, 3, 4)
    user.wait()
    user.click(card.whole_button)
    type_box(user, card, t=(3, 3))
    reads = len(other.gate.calls)
    user.click(card.close_up_button)
    np.testing.assert_array_equal(shown(view, 1)[0], data[3:] + 1)
    assert card.cost.text().startswith("All held")
    assert (raw.visible, len(other.gate.calls)) == (False, reads)
    viewer.layers.remove(view.layers[1])
    user.wait()
    assert (viewer.dims.ndisplay, viewer.dims.order) == (2, order)
    assert raw.visible
    assert_shows_exact_values(view)


def test_a_box_is_rendered_in_3d_at_full_resolution_within_the_limits(
    viewer, make_engine, user, card, qtbot
):
    data = np.broadcast_to(noise((2, 64, 1, 4096)), (2, 64, 4096, 4096))
    source = cp.open(data, voxel_size=(2, 0.5, 0.5), chunks=64)
    view = cp.show(cp.Pipeline(source, [probe(Gate())], engine=make_engine(memory="100MB")), viewer)
    whole = view.layers
    whole[0].visible, whole[1].translate = False, (5, 6, 7)
    look_at(viewer, (1000, 1000), 8)
    user.wait()
    point, centre = viewer.dims.point, viewer.scene.camera.center
    user.click(card.whole_button)
    user.click(card.close_up_button)
    assert "at most 2,048 voxels on a side" in card.error.text()
    type_box(user, card, y=(1000, 2999), x=(3000, 3999))
    user.click(card.close_up_button)
    assert "may take 50 MB" in card.error.text()
    assert (viewer.dims.ndisplay, card.close_up_button.isChecked()) == (2, False)

    type_box(user, card, c=(1, 1), z=(10, 49), y=(1000, 1049), x=(3000, 3059))
    user.click(card.close_up_button)
    close_up = view.layers[2]
    assert (viewer.dims.ndisplay, card.error.isVisible()) == (3, False)
    assert [layer.visible for layer in view.layers] == [False, False, True]
    np.testing.assert_array_equal(shown(view, 2)[0][0], data[1, 10:50, 1000:1050, 3000:3060] + 1)
    assert close_up.data_to_world((0, 0, 0)) == whole[1].data_to_world((10, 1000, 3000))
    assert viewer.scene.camera.center == pytest.approx(close_up.data_to_world((19.5, 24.5, 29.5)))
    assert looks_drawn(view)[colouring.HELD]

    for chain in ([ops.Threshold(51)], []):
        view.pipeline = cp.Pipeline(source, chain, engine=view.pipeline.engine)
        user.wait()
        part = data[1, 10:50, 1000:1050, 3000:3060]
        np.testing.assert_array_equal(shown(view, 2)[0][0], part >= 51 if chain else part)
    whole = view.layers[:2]
    qtbot.mouseClick(viewer.window._qt_viewer.viewerButtons.ndisplayButton, LEFT)
    user.wait()
    assert (view.layers, [layer.visible for layer in whole]) == (whole, [False, True])
    assert (card.close_up_button.isChecked(), viewer.dims.point[0]) == (False, point[0])
    assert viewer.scene.camera.center == pytest.approx(centre)
    assert_shows_exact_values(view)
