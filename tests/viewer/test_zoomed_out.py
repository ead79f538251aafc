"""Views of levels that are made from a finer one."""

import numpy as np
import pytest
from scipy import ndimage

import chunkplan as cp
from chunkplan import ops
from chunkplan._viewer import frame, screen
from chunkplan._viewer.notices import badge_of
from tests.support.canvas import assert_shows_exact_values, look_at, shown
from tests.support.probes import maximum, virtual
from tests.support.reference import noise
from tests.viewer.mouse import open_tab

pytestmark = pytest.mark.usefixtures("no_prefetch")


@pytest.fixture
def ask_after(monkeypatch):
    def set_seconds(seconds):
        for module in (frame, screen):
            monkeypatch.setattr(module, "ASK_AFTER_SECONDS", seconds)

    return set_seconds


def on_canvas(viewer, point):
    """The colours around a point of the image."""
    picture, camera = viewer.screenshot(flash=False)[..., :3], viewer.scene.camera
    middle = np.array(picture.shape[:2]) / 2
    y, x = (middle + np.subtract(point, camera.center[-2:]) * camera.zoom).astype(int)
    return picture[y - 15 : y + 15, x - 15 : x + 15].astype(int)


def test_a_costly_view_shows_the_source_dimmed_and_stops_until_it_is_confirmed(
    viewer, user, settle, until, engine, gate, notices, ask_after, monkeypatch
):
    ask_after(0.3)
    # A compile puts the question off. So does this, until a busy machine has begun the first call.
    is_compiling = screen.is_compiling
    monkeypatch.setattr(screen, "is_compiling", lambda: is_compiling() or not gate.calls)
    data = np.zeros((2048, 2048), np.uint8)
    data[:, 1024:] = 100
    source = cp.open([data, data[::2, ::2], data[::4, ::4]], chunks=256)
    chain = [maximum(1, gate, slots=1, cost=(0, 1), block=256), ops.Threshold(50)]
    settle(view := cp.show(cp.Pipeline(source, engine=engine), viewer))
    view.pipeline = p = cp.Pipeline(source, chain, engine=engine)
    user.wait()
    level = view.plan.level
    assert level > 0
    assert "64 chunks of max" in view.question
    until(lambda: notices)
    assert view.question in notices.pop()
    until(user.widget.confirm_button.isVisible)
    open_tab(user, "Plan")
    graph = user.widget.plan_tab.graph
    until(lambda: [*graph.cards] == ["source", "max", "threshold", "pyramid:threshold"])

    assert not shown(view)[0].any()
    assert "not computed" in badge_of(viewer).text()
    assert [layer.name for layer in viewer.layers][1:] == [f"not computed: {view.layers[0].name}"]
    dark, bright = (on_canvas(viewer, (1024, x)) for x in (500, 1500))
    assert 0 < np.median(dark) < 30 < np.median(bright) < 128
    assert len(np.unique(dark)) > 1, "it is hatched"

    gate.open()
    until(lambda: not engine.stats().jobs)
    (first,) = gate.starts
    assert all(511 <= start < 1536 for start in first), "it begins in the middle"
    view.live.screen.confirm(p.node.lineage, level - 1)
    user.wait()
    assert (len(gate.calls), bool(view.question)) == (1, True)

    zoom = viewer.scene.camera.zoom
    ask_after(3600)
    look_at(viewer, (100, 100), 4)
    user.wait()
    assert (view.question, len(gate.calls), len(viewer.layers)) == (None, 2, 1)
    assert_shows_exact_values(view)

    gate.shut()
    ask_after(0.3)
    look_at(viewer, (1024, 1024), zoom)
    user.wait()
    assert view.question
    gate.open()
    user.click(user.widget.confirm_button)
    assert (view.question, len(gate.calls), len(viewer.layers)) == (None, 64, 1)
    until(user.widget.confirm_button.isHidden)
    expected = ndimage.maximum_filter(data, 3)[:: 2**level, :: 2**level] > 50
    pixels, _, box = shown(view)
    np.testing.assert_array_equal(pixels, expected[box])


def test_the_dimmed_layer_covers_only_what_is_not_computed_and_goes_with_its_view(
    viewer, until, engine, gate
):
    source = cp.open(virtual((3, 2048, 2048), (1, 512, 512)), voxel_size=(3, 0.5, 0.5))
    p = cp.Pipeline(source, [maximum(1, gate, slots=1, block=(1, 512, 512))], engine=engine)
    view = cp.show(p, viewer)
    extent = viewer.layers.extent.world.copy()
    until(lambda: gate.calls)
    gate.let_one_through()
    until(lambda: len(viewer.layers) == 2 and not viewer.layers[1].data.all())
    dimmed = viewer.layers[1]
    _, y, x = np.add(gate.starts[0], 1)
    clear = np.argwhere(dimmed.data == 0)
    corners = [dimmed.data_to_world(each)[1:] for each in (clear.min(0), clear.max(0))]
    np.testing.assert_allclose(corners, np.array([(y, x), (y + 511, x + 511)]) / 2, atol=2)
    np.testing.assert_allclose(viewer.layers.extent.world, extent)
    viewer.layers.remove(view.layers[0])
    until(lambda: not viewer.layers)
    gate.open()


@pytest.mark.usefixtures("no_stalls")
def test_a_cheap_view_does_not_ask_and_shows_the_share_of_full_resolution(
    viewer, settle, engine, ask_after
):
    ask_after(frame.ASK_AFTER_SECONDS)
    data = noise((2048, 2048))
    p = cp.Pipeline(data, [ops.TopHat(5), ops.Threshold(150)], engine=engine)
    settle(view := cp.show(p, viewer))
    share = (ndimage.white_tophat(data, 5) >= 150).mean()
    assert (view.plan.level > 0, view.question, len(viewer.layers)) == (True, None, 1)
    assert shown(view)[0].mean() == pytest.approx(share, rel=0.05)
